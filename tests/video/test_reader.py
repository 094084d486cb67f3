"""Video files: the frames a player shows, or an error that names the cause."""

import csv
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.encodings import (
    ENCODINGS,
    FRAME_COUNT,
    OPEN_GOP,
    SIZE,
    VPX,
    copy_byte_range,
    read_frame_numbers,
)
from tests.helpers.numbered_videos import (
    RED,
    create_numbered_frame,
    read_cell_color,
    read_frame_number,
    write_frames,
    write_numbered_video,
)
from vidinterp.errors import InputError
from vidinterp.video import container, decoder, decoder_process, packet_index
from vidinterp.video import reader as video_module
from vidinterp.video.reader import Video, open_video


@pytest.fixture
def in_process(monkeypatch):
    """Decode in this process, where patches take effect."""
    monkeypatch.setattr(
        video_module, "decode_in_subprocess", lambda path, read, items: iter(read(items))
    )


@pytest.fixture
def decoded_frames(monkeypatch, in_process):
    """Return a list that records the tag of every decoded frame."""
    frames = []
    decode_packet = packet_index.decode_packet

    def record_frames(*args):
        output = decode_packet(*args)
        frames.extend(frame.pts for frame in output)
        return output

    monkeypatch.setattr(decoder, "decode_packet", record_frames)
    monkeypatch.setattr(packet_index, "decode_packet", record_frames)
    return frames


def decode_sequentially(path):
    with av.open(str(path)) as file:
        return np.stack([f.to_ndarray(format="rgb24", threads=1) for f in file.decode(video=0)])


@pytest.mark.slow
def test_video_reads_or_rejects_unusual_files(data, subtests):
    with (data / "odd_videos/expected.csv").open(encoding="utf-8") as file:
        cases = list(csv.DictReader(file))
    assert len(cases) == 44
    for case in cases:
        path = data / "odd_videos" / case["file"]
        with subtests.test(case["file"]):
            if case["action"] == "refuse":
                with pytest.raises(InputError, match=case["file"]):
                    Video(path)
                continue
            video, frame_count, first = Video(path), int(case["frames"]), int(case["first_index"])
            frames = video.frames(range(len(video)))
            assert frames.shape == (frame_count, int(case["height"]), int(case["width"]), 3)
            assert [read_frame_number(frame) for frame in frames] == list(
                range(first, first + frame_count)
            )
            for i in range(0, frame_count, 3):
                assert np.array_equal(video.frames([i])[0], frames[i])
            if case["kind"] not in {"grayscale", "gif"}:
                assert read_cell_color(frames[0], 4, 0) == pytest.approx(RED, abs=6)


@pytest.mark.slow
def test_frames_equal_sequential_decode_for_real_clips(data):
    clips = sorted((data / "kinetics").glob("*/*.mp4"))[::20]
    clips += [data / "kinetics/drop_kicking/-RZMVIDmEoU_000175_000185.mp4"]  # pixels of 3232:3195
    for path in [*clips, min((data / "ucf101_24").rglob("*.avi"))]:
        expected, video = decode_sequentially(path), Video(path)
        indices = np.linspace(0, len(expected) - 1, 23).astype(int)
        assert len(video) == len(expected)
        assert np.array_equal(video.frames(indices), expected[indices])


@pytest.mark.slow
@pytest.mark.parametrize("file_name", ENCODINGS)
def test_frames_equal_sequential_decode_for_any_indices(get_video_path, file_name):
    video, expected = (
        Video(get_video_path(file_name)),
        decode_sequentially(get_video_path(file_name)),
    )
    assert [read_frame_number(frame) for frame in expected[::37]] == list(range(0, FRAME_COUNT, 37))
    assert len(video) == FRAME_COUNT
    assert video.fps == pytest.approx(24, rel=0.01)
    assert video.times == pytest.approx(np.arange(FRAME_COUNT) / 24, abs=0.011)
    rng = np.random.default_rng(0)
    index_lists = [range(FRAME_COUNT), [FRAME_COUNT - 1], [239], [240], [241], [0, 143, 287]]
    for indices in index_lists + [rng.integers(FRAME_COUNT, size=size) for size in (2, 5, 40)]:
        assert np.array_equal(video.frames(indices), expected[indices]), indices


@pytest.mark.slow
@pytest.mark.parametrize("file_name", sorted(ENCODINGS.keys() - {"intra_refresh.mp4", "anim.gif"}))
def test_stream_seeks_to_distant_frame(get_video_path, file_name, decoded_frames):
    video = Video(get_video_path(file_name))
    decoded_frames.clear()
    assert read_frame_numbers(video, [280]) == [280]
    assert len(decoded_frames) < 60


@pytest.mark.parametrize("file_name", ["h264.mp4", "h264.mkv", "h264.ts", "hevc.mov", "vp9.webm"])
def test_video_decodes_one_frame_on_open(get_video_path, file_name, decoded_frames):
    video_module._load_cached_index.cache_clear()
    Video(get_video_path(file_name))
    assert len(decoded_frames) == 1


def test_stream_skips_nonreference_frames(get_video_path, decoded_frames):
    assert read_frame_numbers(
        Video(get_video_path("h264.mp4")), range(23, FRAME_COUNT, 24)
    ) == list(range(23, FRAME_COUNT, 24))
    assert len(decoded_frames) < 0.7 * FRAME_COUNT


@pytest.mark.slow
def test_frames_equal_sequential_decode_when_threaded(tmp_path):
    options = OPEN_GOP | {"g": "8", "preset": "veryfast"}
    path = write_numbered_video(tmp_path / "hd.mp4", 30, size=(1280, 720), options=options)
    indices = [1, 2, 15, 26, 29]
    assert np.array_equal(Video(path).frames(indices), decode_sequentially(path)[indices])


def test_frames_are_exact_when_keyframe_flags_are_false(get_video_path, tmp_path):
    # Without its table of sync samples, an MP4 claims that every frame is a keyframe.
    source = write_numbered_video(tmp_path / "a.mp4", 150, codec="libvpx-vp9", options=VPX)
    for name, original in [("vp9.mp4", source), ("h264.mp4", get_video_path("h264.mp4"))]:
        path = tmp_path / name
        path.write_bytes(original.read_bytes().replace(b"stss", b"free"))
        assert np.array_equal(Video(path).frames([7, 130]), decode_sequentially(original)[[7, 130]])


@pytest.mark.slow
@pytest.mark.parametrize("file_name", ["h264.ts", "mpeg2.ts", "raw.h264"])
@pytest.mark.parametrize(("start", "unit"), [(0.21, 188), (0.3, 188), (0.37, 1)])
def test_video_starts_at_first_keyframe_when_start_is_missing(
    get_video_path, tmp_path, file_name, start, unit
):
    video = Video(
        copy_byte_range(get_video_path(file_name), tmp_path / file_name, start, unit=unit)
    )
    frames = video.frames(range(100))
    first = read_frame_number(frames[0])
    assert 0 < first < 150
    assert np.array_equal(
        frames, decode_sequentially(get_video_path(file_name))[first : first + 100]
    )
    # The end is that of a sequential decode. FFmpeg 9 can lose three frames of a raw stream.
    with av.open(str(video.path)) as file:
        for packet in file.demux(video=0):
            with suppress(av.InvalidDataError):
                for frame in packet.decode():
                    last = read_frame_number(frame.to_ndarray(format="rgb24", threads=1))
    assert read_frame_numbers(video, [len(video) - 1]) == [last]
    assert last >= FRAME_COUNT - 4


@pytest.mark.slow
def test_video_reads_concatenated_recordings_in_order(tmp_path):
    parts = [write_numbered_video(tmp_path / f"{i}.ts", 130, size=SIZE, first=i) for i in (0, 130)]
    joined = tmp_path / "joined.ts"
    joined.write_bytes(b"".join(part.read_bytes() for part in parts))
    assert read_frame_numbers(Video(joined)) == list(range(260))
    assert read_frame_numbers(Video(joined, 10, 10.1)) == [240, 241, 242]


def test_stream_raises_when_bytes_are_zeroed(get_video_path, tmp_path):
    content = bytearray(get_video_path("h264.mp4").read_bytes())
    content[4000:6000] = bytes(2000)
    (tmp_path / "hole.mp4").write_bytes(content)
    with pytest.raises(InputError, match="damaged at or before frame"):
        list(Video(tmp_path / "hole.mp4").stream())


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_apply_rotation_and_mirroring(tmp_path, quarter_turns, mirrored):
    # A player rotates the stored frame counterclockwise and then mirrors it; this undoes both.
    upright = create_numbered_frame(5)
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -quarter_turns)
    path = write_frames(
        tmp_path / "phone.mov",
        [stored] * 2,
        prepare=lambda stream: stream.set_display_rotation(90 * quarter_turns, hflip=mirrored),
    )
    video = Video(path)
    assert (video.width, video.height, read_frame_numbers(video)) == (160, 96, [5, 5])


@pytest.mark.slow
@given(
    st.integers(0, FRAME_COUNT - 1),
    st.integers(1, 400),
    st.sampled_from(["h264.mkv", "open_gop.mp4"]),
)
def test_segment_includes_start_and_excludes_end(get_video_path, first, length, file_name):
    video = Video(get_video_path(file_name), first / 24, (first + length) / 24)
    last = min(first + length, FRAME_COUNT) - 1
    assert (video.offset, len(video)) == (first, last - first + 1)
    assert [read_frame_number(frame) for frame in video.frames([len(video) - 1, 0])] == [
        last,
        first,
    ]
    assert video.times[0] == pytest.approx(first / 24, abs=1e-3)


def test_segment_follows_timestamps_when_frame_rate_varies(tmp_path):
    path = write_numbered_video(tmp_path / "a.mp4", 8, rate=10, ticks=[0, 1, 2, 3, 10, 20, 21, 30])
    assert read_frame_numbers(Video(path, 0.25, 2.1)) == [3, 4, 5]
    assert Video(path).fps == pytest.approx(7 / 3)


def test_keyframes_are_relative_to_segment(get_video_path):
    assert Video(get_video_path("h264.mp4")).keyframes.tolist() == list(range(0, FRAME_COUNT, 24))
    assert Video(get_video_path("h264.mp4"), 1.5, 4).keyframes.tolist() == [0, 12, 36]


def test_fps_is_exact_for_ntsc(tmp_path):
    path = write_numbered_video(tmp_path / "a.mkv", 30, rate=Fraction(30000, 1001))
    assert Video(path).fps == 30000 / 1001


def test_segments_share_index_until_file_changes(tmp_path, decoded_frames):
    path = write_numbered_video(tmp_path / "a.mp4", 48)
    rows = pd.DataFrame({"path": path, "start": [np.nan, 0.5, 1], "end": [0.5, 1, np.nan]})
    assert [len(open_video(row)) for _, row in rows.iterrows()] == [12, 12, 24]
    assert len(decoded_frames) == 1
    stale = Video(path)
    write_numbered_video(path, 10, first=500)
    assert read_frame_numbers(Video(path)) == list(range(500, 510))
    with pytest.raises(InputError):
        stale.frames([20])


@pytest.mark.parametrize(("start", "end"), [(13, None), (2, 2), (3, 1), (-1, 2)])
def test_video_rejects_segment_out_of_range(get_video_path, start, end):
    with pytest.raises(InputError, match="has no segment"):
        Video(get_video_path("h264.mp4"), start, end)


@pytest.mark.parametrize("indices", [[-1], [FRAME_COUNT], range(10**15), [1.5], [True], [[1, 2]]])
def test_frames_rejects_invalid_index(get_video_path, indices):
    with pytest.raises(InputError, match=r"has no frame|integers"):
        Video(get_video_path("h264.mp4")).frames(indices)


def test_frames_returns_empty_array_for_no_indices(get_video_path):
    assert Video(get_video_path("h264.mp4")).frames([]).shape == (0, 48, 80, 3)


def test_video_accepts_relative_name_with_colon(tmp_path, monkeypatch):
    write_numbered_video(tmp_path / "take:1.mp4", 3)
    monkeypatch.chdir(tmp_path)
    assert read_frame_numbers(Video("take:1.mp4")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
        (
            "list.m3u8",
            "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
        ),
    ],
)
def test_video_rejects_playlist(tmp_path, name, text):
    write_numbered_video(tmp_path / "other.ts", 12)
    (tmp_path / name).write_text(text)
    assert len(decode_sequentially(tmp_path / name)) == 12
    with pytest.raises(InputError, match="not a video file"):
        Video(tmp_path / name)


def test_video_rejects_missing_file_or_pipe(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        Video(tmp_path / "gone.mp4")
    os.mkfifo(tmp_path / "pipe.mp4")
    with pytest.raises(InputError, match="empty"):
        Video(tmp_path / "pipe.mp4")


@pytest.mark.usefixtures("in_process")
def test_video_enforces_size_limits(get_video_path, tmp_path, monkeypatch):
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W9000 H9000 F25:1 C420\nFRAME\n")
    with pytest.raises(InputError, match="9000×9000 are over the limit"):
        Video(tmp_path / "huge.y4m")
    monkeypatch.setattr(container, "MAX_FRAMES", 100)
    for file_name in ("h264.mp4", "live.mkv"):
        with pytest.raises(InputError, match="over the limit of 100 frames"):
            Video(copy_byte_range(get_video_path(file_name), tmp_path / file_name))


@pytest.mark.slow
def test_stream_uses_constant_memory(tmp_path):
    def get_resident_bytes():
        return sum(process.memory_info().rss for process in processes)

    frames = [create_numbered_frame(0, (640, 360))] * 400  # 276 MB in all
    video = Video(write_frames(tmp_path / "a.mp4", frames, options={"preset": "ultrafast"}))
    processes = [psutil.Process(), psutil.Process(decoder_process._idle_decoders[-1].process.pid)]
    sizes = [get_resident_bytes() for _ in video.stream()]
    assert len(sizes) == 400
    assert max(sizes) - sizes[20] < 20e6


@pytest.mark.slow
def test_video_is_thread_safe_after_pickling(get_video_path):
    video = pickle.loads(pickle.dumps(Video(get_video_path("open_gop.mp4"))))
    indices = list(range(0, FRAME_COUNT, 13))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: read_frame_numbers(video, [i])[0], indices)) == indices


@pytest.mark.slow
def test_video_reads_in_worker_forked_during_stream(get_video_path):
    script = (
        "import multiprocessing, sys; from vidinterp import Video\n"
        "def read(i): return Video(sys.argv[1]).frames([i]).shape\n"
        "running = Video(sys.argv[1]).stream(); next(running)\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: print(pool.apply(read, [9]))"
    )
    command = [sys.executable, "-c", script, get_video_path("h264.mp4")]
    assert subprocess.check_output(command, text=True, timeout=120).strip() == "(1, 48, 80, 3)"
