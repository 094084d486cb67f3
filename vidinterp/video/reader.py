"""Reading frames by index from a video file or an image sequence."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.errors import InputError
from vidinterp.utils.concurrency import capture_input_error, map_concurrently
from vidinterp.utils.files import PathLike
from vidinterp.video.decoder import decode_frames
from vidinterp.video.decoder_process import decode_in_subprocess
from vidinterp.video.image_sequence import list_image_sequence, read_images
from vidinterp.video.packet_index import DEFAULT_FPS, PacketIndex, build_index
from vidinterp.video.rgb_conversion import DisplayGeometry

VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".asf", ".avi", ".divx", ".dv", ".f4v", ".flv", ".gif", ".ivf", ".m2ts"}
    | {".m2v", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts"}
    | {".vob", ".webm", ".wmv", ".y4m", ".264", ".265", ".h264", ".h265", ".hevc", ".mjpeg"}
    | {".3gp2", ".3gpp", ".apng", ".av1", ".avc", ".dav", ".dif", ".dvr-ms", ".h263", ".ismv"}
    | {".m1v", ".m2p", ".m2t", ".mj2", ".mjpg", ".mk3d", ".mod", ".mp2v", ".mpe", ".mpv", ".nut"}
    | {".obu", ".ogg", ".ogm", ".qt", ".rm", ".rmvb", ".tod", ".trp", ".vc1", ".vro", ".wtv"}
    | {".xvid"}
)
# Many files and tools round times to a millisecond, which must not move a segment by a frame.
_ROUNDING_SECONDS = 0.0005 + 1e-9


class Video:
    """Read the frames of a video by index, as a player displays them.

    Decoding runs in subprocesses. A `Video` is thread-safe and can be pickled.

    Args:
        path: A video file, or a directory of numbered images.
        start: Keep the frames with `start` <= t, in seconds from the file's first frame.
        end: Keep the frames with t < `end`. A directory takes neither `start` nor `end`.

    Attributes:
        width: The displayed width in pixels.
        height: The displayed height in pixels.
        fps: The frame rate of the whole file.
        offset: The index of this segment's frame 0 in the whole file.
        times: float [frames], each frame's time in the whole file, in seconds.
        keyframes: The ascending indices that are fastest to seek to. Always includes 0.
        geometry: The transposition and flips from the stored frame to the displayed one.
        first_timestamp_seconds: The container's timestamp of the file's frame 0.

    Raises:
        InputError: `path` is missing, truncated or not a video, or the segment has no frame.

    Example:
        >>> video = vi.Video("match.mp4", start=600, end=610)
        >>> first, last = video.frames([0, len(video) - 1])
    """

    def __init__(self, path: PathLike, start: float | None = None, end: float | None = None):
        self.path = Path(path).expanduser().absolute()
        start, end = _resolve_seconds(start, 0), _resolve_seconds(end, math.inf)
        try:
            times, keys = self._open_images(start, end) if self.path.is_dir() else self._open_file()
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}.") from error
        first, stop = np.searchsorted(times, np.array([start, end]) - _ROUNDING_SECONDS)
        if start < 0 or first >= stop:
            problem = f"has no segment from start={start:g} to end={end:g}"
            raise InputError(f"{self.path}: {problem}. Its frames are at 0 to {times[-1]:g} s.")
        self.width, self.height = self.geometry.width, self.geometry.height
        self.offset, self.times = int(first), times[first:stop]
        self.keyframes = np.union1d([first], keys[(first < keys) & (keys < stop)]) - first

    def __len__(self) -> int:
        return len(self.times)

    def __repr__(self) -> str:
        shape = f"{len(self)} frames of {self.width}×{self.height} at {self.fps:.5g} fps"
        return f"<Video {str(self.path)!r}: {shape}>"

    def frames(self, indices: Iterable[int]) -> np.ndarray:
        """Decode frames into one array.

        Args:
            indices: Frame indices from 0, in any order, with or without repeats.

        Returns:
            uint8 [len(indices), height, width, 3] RGB.

        Raises:
            InputError: An index is out of range, or the file is damaged.
        """
        requested = self._validate_indices(indices)
        frames = np.empty((len(requested), self.height, self.width, 3), np.uint8)
        for index, frame in self.stream(requested):
            frames[requested == index] = frame
        return frames

    def stream(self, indices: Iterable[int] | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Decode frames one at a time, in constant memory.

        Args:
            indices: Frame indices from 0. By default, all.

        Yields:
            (index, uint8 [height, width, 3] RGB) for each distinct index, in ascending order.

        Raises:
            InputError: An index is out of range, or the file is damaged.
        """
        requested = np.arange(len(self)) if indices is None else self._validate_indices(indices)
        requested = np.unique(requested)
        items = self._decoder_items[requested + self.offset]
        frames = decode_in_subprocess(self.path, self._decode, items)
        yield from zip(map(int, requested), frames, strict=True)

    def _open_file(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the time of every frame, and the indices of the keyframes."""
        stat = self.path.stat()
        if not self.path.is_file() or not stat.st_size:
            raise InputError(f"{self.path}: is empty. Copy or download it again.")
        index = _load_cached_index(self.path, (stat.st_ino, stat.st_size, stat.st_ctime_ns))
        self.geometry, self.first_timestamp_seconds = index.geometry, index.first_timestamp_seconds
        self._decode: Callable[[Any], Iterator[np.ndarray]] = partial(decode_frames, index)
        self.fps, self._decoder_items = index.fps, np.arange(len(index.times))
        return index.times, index.frame_indices[index.keyframe_packets]

    def _open_images(self, start: float, end: float) -> tuple[np.ndarray, np.ndarray]:
        if (start, end) != (0, math.inf):
            raise InputError(
                f"{self.path}: a directory of images has no frame rate, so start and end in "
                "seconds are ambiguous. Put the segment's frames in a separate directory."
            )
        files = list_image_sequence(self.path)
        size = next(decode_in_subprocess(self.path, read_images, files[:1])).shape[1::-1]
        self.geometry, self.first_timestamp_seconds = DisplayGeometry(size[0], size[1], size), 0.0
        self._decode = partial(read_images, size=size)
        self.fps, self._decoder_items = DEFAULT_FPS, np.array(files)
        return np.arange(len(files)) / self.fps, np.arange(len(files))

    def _validate_indices(self, indices: Iterable[int]) -> np.ndarray:
        if isinstance(indices, range):
            indices = indices[: len(self) + 1]  # A longer range has an invalid index among these.
        array = np.array(list(indices))
        if array.size and (array.dtype.kind not in "iu" or array.ndim != 1):
            raise InputError(f"{self.path}: indices must be a flat list of integers.")
        if (invalid := array[(array < 0) | (array >= len(self))]).size:
            problem = f"has no frame {invalid[0]}. Its frames are 0 to {len(self) - 1}."
            raise InputError(f"{self.path}: {problem}")
        return array.astype(np.int64)


def open_video(row: Mapping[str, Any]) -> Video:
    """Open the video or segment of a manifest's row."""
    return Video(row["path"], row.get("start"), row.get("end"))


def count_frames(videos: pd.DataFrame) -> list[int]:
    """Return each video's frame count, or raise one error that lists the unreadable videos."""
    count = partial(capture_input_error, lambda row: len(open_video(row)))
    results: list[Any] = map_concurrently(count, videos.to_dict("records"), "Counting frames")
    if errors := [str(result) for result in results if isinstance(result, InputError)]:
        summary = f"Cannot read {len(errors):,} of the {len(videos):,} videos."
        summary += " Repair them or remove them from the manifest:"
        raise InputError("\n  ".join([summary, *errors[:20], *["..."] * (len(errors) > 20)]))
    return results


@lru_cache(maxsize=64)
def _load_cached_index(path: Path, file_version: tuple[int, ...]) -> PacketIndex:
    """Build one index for all segments of a file. `file_version` is only a cache key."""
    return next(decode_in_subprocess(path, partial(map, build_index), [path]))


def _resolve_seconds(value: float | None, default: float) -> float:
    return default if value is None or math.isnan(value) else float(value)
