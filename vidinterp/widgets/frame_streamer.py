"""Decoding the frames that the browser requests, off the kernel's main thread."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vidinterp.widgets.frame_source import EncodedFrame, FrameSource

type BatchCallback = Callable[[str, FrameSource, dict[int, EncodedFrame]], None]

_CACHE_SIZE = 200  # frames
_BATCH_SECONDS = 0.04
_MAX_SKIPPED_FRAMES = 30  # Decoding this many frames costs about as much as a seek.


class FrameStreamer:
    """Calls `on_batch(viewer_id, source, encoded frames by index)` with images of one `kind`."""

    def __init__(self, kind: str, on_batch: BatchCallback, on_error: Callable) -> None:
        self._kind, self._on_batch, self._on_error = kind, on_batch, on_error
        self._requests: dict[str, tuple[FrameSource, list[int]]] = {}
        self._executor = ThreadPoolExecutor(1, f"vidinterp-{kind}")
        self._cache: OrderedDict[tuple[str, int], EncodedFrame] = OrderedDict()
        self._stream: Iterator[tuple[int, np.ndarray]] = iter(())
        self._stream_key, self._stream_indices = "", deque[int]()  # of the frames yet to be read

    def request_frames(self, viewer_id: str, source: FrameSource, indices: Sequence[int]) -> None:
        """Replace the viewer's previous request by `indices`, which are in order of priority."""
        valid_indices = [index for index in indices if 0 <= index < source.frame_count]
        self._requests[viewer_id] = source, valid_indices[:_CACHE_SIZE]
        self._executor.submit(self._serve_request, viewer_id)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _serve_request(self, viewer_id: str) -> None:
        if viewer_id not in self._requests:  # Only this thread removes requests.
            return
        source, indices = self._requests.pop(viewer_id)
        batch: dict[int, EncodedFrame] = {}
        deadline = 0.0
        try:
            for position, index in enumerate(indices):
                batch[index] = self._get_encoded_frame(source, index, indices[position:])
                is_stale = viewer_id in self._requests
                if is_stale or time.monotonic() > deadline or position == len(indices) - 1:
                    self._on_batch(viewer_id, source, batch)
                    batch, deadline = {}, time.monotonic() + _BATCH_SECONDS
                if is_stale:
                    return
        except Exception as error:
            self._on_batch(viewer_id, source, batch)
            self._stream_key = ""
            self._on_error(error)

    def _get_encoded_frame(self, source: FrameSource, index: int, queue: list[int]) -> EncodedFrame:
        """Cache frames, because consecutive requests overlap and going back would cost a seek."""
        key = source.cache_key, index
        if key not in self._cache:
            pixels = self._decode_frame(source, index, queue)
            self._cache[key] = source.encode_frame(index, pixels, self._kind)
            if len(self._cache) > _CACHE_SIZE:
                self._cache.popitem(last=False)
        return self._cache[key]

    def _decode_frame(self, source: FrameSource, index: int, queue: list[int]) -> np.ndarray:
        """Read frame `index` from the open stream, or from a new one that also covers `queue`."""
        assert source.video is not None
        is_in_stream = self._stream_key == source.cache_key and index in self._stream_indices
        if not is_in_stream or self._stream_indices.index(index) > _MAX_SKIPPED_FRAMES:
            # A stream of full frames runs to the end, because the next request will continue it.
            indices = range(index, source.frame_count) if self._kind == "frames" else set(queue)
            self._stream_indices = deque(sorted(i for i in indices if i >= index))
            self._stream = source.video.stream(list(self._stream_indices))
            self._stream_key = source.cache_key
        while self._stream_indices.popleft() != index:
            next(self._stream)
        return next(self._stream)[1]
