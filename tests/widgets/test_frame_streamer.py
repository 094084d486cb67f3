import io
import queue
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import vidinterp as vi
from tests.helpers.numbered_videos import read_frame_number, write_numbered_video
from vidinterp.widgets.frame_source import FrameSource
from vidinterp.widgets.frame_streamer import FrameStreamer


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("streamer") / "a.mp4"
    return vi.Video(write_numbered_video(path, 300, options={"g": "40"}))


def create_streamer(size="frames", after_batch=lambda: None):
    """Return a streamer, and a function that returns the frame numbers that it has delivered."""
    results = queue.Queue()

    def on_batch(viewer, source, batch):
        for frame, (jpeg, _) in batch.items():
            results.put((frame, read_frame_number(Image.open(io.BytesIO(jpeg)))))
        after_batch()

    def receive_until(last_frame):
        numbers = []
        while not numbers or numbers[-1] != last_frame:
            result = results.get(timeout=60)
            if isinstance(result, Exception):
                raise result
            assert result[0] == result[1]
            numbers.append(result[1])
        return numbers

    return FrameStreamer(size, on_batch, results.put), receive_until


@pytest.mark.slow
@settings(max_examples=20)
@given(
    size=st.sampled_from(["frames", "thumbnails"]),
    requests=st.lists(
        st.lists(st.integers(0, 299), min_size=1, max_size=6, unique=True), max_size=4
    ),
)
def test_streamer_delivers_frames_in_requested_order(video, size, requests):
    (streamer, receive_until), source = create_streamer(size), FrameSource("a", 300, video)
    for frames in requests:
        streamer.request_frames("viewer", source, frames)
        assert receive_until(frames[-1]) == frames
    streamer.close()


def test_request_cancels_only_same_viewers_requests(video):
    proceed, source = threading.Event(), FrameSource("a", 300, video)
    streamer, receive_until = create_streamer(after_batch=proceed.wait)
    streamer.request_frames("first", source, range(100))
    receive_until(0)
    streamer.request_frames("second", source, [120, 121])
    streamer.request_frames("first", source, range(150, 200))
    streamer.request_frames("first", source, [250, 251, 999])
    proceed.set()
    assert receive_until(251) == [1, 120, 121, 250, 251]


def test_overlapping_requests_reuse_stream(video, monkeypatch):
    streams, stream = [], video.stream
    monkeypatch.setattr(video, "stream", lambda frames: streams.append(frames) or stream(frames))
    (streamer, receive_until), source = create_streamer(), FrameSource("a", 300, video)
    for start in (0, 15, 30):
        streamer.request_frames("viewer", source, range(start, start + 20))
        receive_until(start + 19)
    assert len(streams) == 1


def test_streamer_reports_error_and_continues(video, tmp_path):
    broken = vi.Video(write_numbered_video(tmp_path / "b.mp4", 5))
    broken.path.unlink()
    streamer, receive_until = create_streamer()
    streamer.request_frames("viewer", FrameSource("b", 5, broken), [1])
    with pytest.raises(vi.InputError, match=r"b\.mp4"):
        receive_until(1)
    streamer.request_frames("viewer", FrameSource("a", 300, video), [7])
    assert receive_until(7) == [7]
