"""A decoder that crashes or hangs fails only one video, and no process outlives its parent."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

import vidinterp as vi
from tests.helpers import decoder_faults
from tests.helpers.numbered_videos import read_frame_number, write_numbered_video
from vidinterp.runs.job import execute_job
from vidinterp.runs.records import Record
from vidinterp.video import decoder_process, reader

pytestmark = pytest.mark.slow


@pytest.fixture
def write_video(tmp_path, monkeypatch):
    """Return a function that writes a numbered video, whose name selects a decoder fault."""
    for name in ("build_index", "decode_frames"):
        monkeypatch.setattr(reader, name, getattr(decoder_faults, name))
    monkeypatch.setattr(decoder_process, "_idle_decoders", deque())
    first_numbers = iter(range(0, 1000, 100))
    yield lambda name, frame_count=12, **options: write_numbered_video(
        tmp_path / f"{name}.mp4", frame_count, first=next(first_numbers), **options
    )
    for decoder in decoder_process._idle_decoders:
        decoder.process.kill()


def read_frame_numbers(frames):
    return [read_frame_number(frame) for _, frame in frames]


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("The condition is still false after 60 s.")


def test_decoder_crash_fails_only_its_video(write_video, tmp_path):
    def compute(row, frames):
        frame_numbers = read_frame_numbers(frames)
        return Record({"frame": range(len(frame_numbers)), "uncertainty": frame_numbers}, {})

    for name in ("a", "crash", "crash-at-open", "exception", "z"):
        write_video(name)
    videos, run_directory = vi.read_manifest(tmp_path), tmp_path / "run"
    execute_job(
        run_directory,
        "uncertainty",
        {},
        videos,
        lambda row: vi.Video(row["path"]).stream(),
        compute,
    )
    run = vi.open_run(run_directory)
    assert run.frames["uncertainty"].tolist() == [*range(12), *range(400, 412)]
    causes = dict(run.failures.to_numpy())
    assert "crash.mp4: the decoder crashed (Segmentation fault" in causes["crash.mp4"]
    assert "the decoder crashed" in causes["crash-at-open.mp4"]
    assert "unexpected" in causes["exception.mp4"]


def test_decoder_is_killed_after_timeout(write_video, monkeypatch):
    video, other = vi.Video(write_video("hang")), vi.Video(write_video("other"))
    frames = video.stream()
    assert read_frame_numbers(next(frames) for _ in range(5)) == [0, 1, 2, 3, 4]
    with monkeypatch.context() as patch:
        patch.setattr(decoder_process, "PROGRESS_TIMEOUT_SECONDS", 0.5)
        with pytest.raises(vi.InputError, match=r"hang\.mp4: the decoder hung"):
            next(frames)
    assert read_frame_numbers(other.stream([7])) == [107]


def test_decoder_sends_heartbeat_during_slow_decode(write_video):
    video, decoder = (
        vi.Video(write_video("slow", options={"bf": "0"})),
        decoder_process._idle_decoders[-1],
    )
    receive_reply, replies = decoder._receive_reply, []
    decoder._receive_reply = lambda request: replies.append(receive_reply(request)) or replies[-1]
    assert read_frame_numbers(video.stream([11])) == [11]
    assert len(replies) > 3  # Each reply resets the timeout.


def test_stream_resumes_when_decoder_is_killed(write_video):
    video = vi.Video(write_video("a", frame_count=90))
    process, frames = decoder_process._idle_decoders[-1].process, video.stream()
    first = next(frames)
    process.kill()
    assert read_frame_numbers([first, *frames]) == list(range(90))


def test_closed_streams_reuse_one_decoder_without_stale_frames(write_video):
    videos = [vi.Video(write_video(name, frame_count=90)) for name in "ab"]
    for start in range(20):
        frames = videos[start % 2].stream(range(start, 90))
        assert read_frame_numbers([next(frames)]) == [start % 2 * 100 + start]
        frames.close()
    assert len(decoder_process._idle_decoders) == 1


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_decoder_exits_when_job_is_stopped_during_hang(write_video, tmp_path, stop_signal):
    script, marker = tmp_path / "no_main_guard.py", write_video("hang").with_suffix(".pid")
    script.write_text(
        "import signal, vidinterp as vi\n"
        "from tests.helpers import decoder_faults\n"
        "from vidinterp.utils.concurrency import prefetch_streams\n"
        "from vidinterp.video import decoder_process, reader\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "reader.decode_frames = decoder_faults.decode_frames\n"
        "decoder_process.PROGRESS_TIMEOUT_SECONDS = 1000\n"
        "jobs = prefetch_streams(['hang.mp4'], lambda path: [vi.Video(path).frames([7])])\n"
        "try: [list(items) for _, items in jobs]\n"
        "except KeyboardInterrupt: pass"
    )
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(decoder_faults.__file__).parents[2]), *sys.path])
    }
    job = subprocess.Popen(
        [sys.executable, script], cwd=tmp_path, env=env, stderr=subprocess.PIPE, process_group=0
    )
    wait_until(lambda: marker.exists() and marker.read_text())
    decoder = psutil.Process(int(marker.read_text()))
    os.killpg(job.pid, stop_signal)
    assert job.communicate(timeout=60)[1] == b""
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: decoder.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.usefixtures("write_video")
def test_decoder_does_not_execute_package_init():
    # The subprocess evaluates each expression.
    expressions = [
        "hasattr(__import__('vidinterp'), 'Video')",
        "{'torch', 'pandas'} & __import__('sys').modules.keys()",
    ]
    results = decoder_process.decode_in_subprocess(Path(), partial(map, eval), expressions)
    assert list(results) == [False, set()]
