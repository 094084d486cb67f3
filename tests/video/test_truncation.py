"""Complete files are read, and truncated ones are rejected, also if they declare no length."""

from types import SimpleNamespace

import av
import numpy as np
import pytest

from tests.helpers.encodings import copy_byte_range, read_frame_numbers
from tests.helpers.numbered_videos import (
    create_numbered_frame,
    read_frame_number,
    write_numbered_video,
)
from vidinterp.errors import InputError
from vidinterp.video import reader as video_module
from vidinterp.video.reader import Video

FRAME_COUNT = 20
# The muxer, the codec, the pixel format and the muxer's options
FORMATS = {
    "apng": ("apng", "apng", "rgb24", {}),
    "avi": ("avi", "mpeg4", "yuv420p", {}),
    "dv": ("dv", "dvvideo", "yuv420p", {}),
    "flv": ("flv", "flv", "yuv420p", {}),
    "gif": ("gif", "gif", "rgb8", {}),
    "ivf": ("ivf", "libvpx", "yuv420p", {}),
    "m2ts": ("mpegts", "libx264", "yuv420p", {"mpegts_m2ts_mode": "1"}),
    "mjpeg": ("mjpeg", "mjpeg", "yuvj420p", {}),
    "mkv": ("matroska", "mpeg4", "yuv420p", {}),
    "mp4": ("mp4", "mpeg4", "yuv420p", {"movflags": "frag_keyframe+empty_moov"}),
    "mpg": ("mpeg", "mpeg1video", "yuv420p", {}),
    "mxf": ("mxf", "mpeg2video", "yuv420p", {}),
    "nut": ("nut", "mpeg4", "yuv420p", {}),
    "ogv": ("ogg", "libvpx", "yuv420p", {}),
    "ts": ("mpegts", "mpeg2video", "yuv420p", {}),
    "vob": ("vob", "mpeg2video", "yuv420p", {}),
    "wmv": ("asf", "wmv2", "yuv420p", {"packet_size": "512"}),
    "y4m": ("yuv4mpegpipe", "rawvideo", "yuv420p", {}),
}


@pytest.fixture(autouse=True)
def decode_in_process(monkeypatch):
    monkeypatch.setattr(
        video_module, "decode_in_subprocess", lambda path, read, items: iter(read(items))
    )


def encode_to_pipe(suffix, **stream_tags):
    """Return the bytes that FFmpeg writes to an output that cannot seek."""
    muxer, codec, pixel_format, options = FORMATS[suffix]
    size, chunks = (720, 576) if suffix == "dv" else (160, 96), []
    pipe = SimpleNamespace(write=lambda data: chunks.append(bytes(data)) or len(data))
    with av.open(pipe, "w", format=muxer, container_options=options) as container:
        stream = container.add_stream(codec, 25)
        stream.metadata.update(stream_tags)
        context = stream.codec_context
        (context.width, context.height), context.pix_fmt = size, pixel_format
        context.thread_count = 1
        for index in range(FRAME_COUNT):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(create_numbered_frame(index, size))
            )
            frame = frame.reformat(format=pixel_format, threads=1)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return b"".join(chunks)


def decode_content(path, content):
    path.write_bytes(content)
    return read_frame_numbers(Video(path))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_piped_file_is_read_when_complete_and_rejected_when_truncated(tmp_path, suffix):
    content = encode_to_pipe(suffix)
    assert decode_content(tmp_path / f"complete.{suffix}", content) == [*range(FRAME_COUNT)]
    for fraction in (0.557, 0.727, 0.853):
        (path := tmp_path / f"{fraction}.{suffix}").write_bytes(
            content[: int(fraction * len(content))]
        )
        with pytest.raises(InputError, match="truncated"):
            Video(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "suffix", ["apng", "gif", "m2ts", "mkv", "mp4", "mpg", "mxf", "ogv", "ts", "wmv"]
)
@pytest.mark.parametrize("padding", [bytes(100), b"\r\n"], ids=["zeros", "newline"])
def test_padding_after_a_complete_file_is_accepted(tmp_path, suffix, padding):
    (path := tmp_path / f"a.{suffix}").write_bytes(encode_to_pipe(suffix) + padding)
    assert len(Video(path)) == FRAME_COUNT


def test_ogv_is_rejected_when_it_ends_on_a_page_boundary(tmp_path):
    content = encode_to_pipe("ogv")
    with pytest.raises(InputError, match="truncated"):
        decode_content(tmp_path / "a.ogv", content[: content.rindex(b"OggS")])


def test_piped_matroska_is_read_when_it_declares_the_duration_of_its_source(tmp_path):
    content = encode_to_pipe("mkv", DURATION="00:01:00.000000000")
    assert decode_content(tmp_path / "a.mkv", content) == [*range(FRAME_COUNT)]
    with av.open(tmp_path / "a.mkv") as container:
        assert container.duration == 60_000_000


@pytest.mark.slow
@pytest.mark.parametrize("file_name", ["h264.ts", "mpeg2.ts", "raw.hevc"])
def test_video_reads_recording_that_ends_on_packet_boundary(get_video_path, tmp_path, file_name):
    for i, end in enumerate(np.linspace(0.5, 0.6, 12)):
        video = Video(
            copy_byte_range(
                get_video_path(file_name), tmp_path / f"{i}{file_name}", end=end, unit=188
            )
        )
        frames = video.frames(range(len(video) - 10, len(video)))
        assert read_frame_number(frames[0]) == len(video) - 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "file_name",
    ["dash.mp4", "h264.mkv", "h264.flv", "h264.avi", "mpeg4.avi", "vp9.webm", "wmv2.wmv"],
)
@pytest.mark.parametrize("end", [0.5, 0.7])
def test_video_rejects_truncated_file(get_video_path, tmp_path, file_name, end):
    with pytest.raises(InputError, match="truncated"):
        Video(copy_byte_range(get_video_path(file_name), tmp_path / file_name, end=end))


@pytest.mark.parametrize("suffix", [".flv", ".mkv"])
def test_video_detects_truncation_when_timestamps_start_late(tmp_path, suffix):
    complete = write_numbered_video(tmp_path / f"a{suffix}", 96, ticks=range(2400, 2496))
    assert read_frame_numbers(Video(complete, 0, 0.1)) == [0, 1, 2]
    with pytest.raises(InputError, match="truncated, with"):
        Video(copy_byte_range(complete, tmp_path / f"b{suffix}", end=0.7))


@pytest.mark.parametrize("suffix", [".flv", ".mkv", ".avi", ".wmv", ".ts"])
@pytest.mark.parametrize("frame_count", [1, 2, 3])
def test_video_accepts_shortest_files_at_low_frame_rate(tmp_path, suffix, frame_count):
    assert read_frame_numbers(
        Video(write_numbered_video(tmp_path / f"a{suffix}", frame_count, rate=1))
    ) == [*range(frame_count)]


def test_video_accepts_file_without_last_frame(tmp_path):
    path = tmp_path / "a.mp4"
    write_numbered_video(path, 48, options={"bf": "0"}, muxer={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[:-5])
    assert read_frame_numbers(Video(path)) == list(range(47))


@pytest.mark.parametrize("suffix", [".mkv", ".flv", ".mp4"])
def test_video_accepts_audio_longer_than_video(tmp_path, suffix):
    def add_audio(stream):
        audio = stream.container.add_stream("aac", 22050)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 66150), np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = 22050, 0
        stream.container.mux(audio.encode(frame) + audio.encode())

    assert len(Video(write_numbered_video(tmp_path / f"a{suffix}", 12, prepare=add_audio))) == 12
