"""Mapping Label Studio's frame numbers and percentages to a file's frames and pixels.

The tool has no notion of a file's frames. Since version 1.17, for its frame f it seeks the browser
to (f - 1) / rate seconds, rounded to 2 ms, plus 2 ms. The rate is the one in the labeling config,
or else 24. The browser's clock is the container's, in which the first frame may be after 0.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vidinterp.annotations.formats.keyframes import Box
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.errors import InputError

type Json = dict[str, Any]
BROWSER_SUFFIXES = (".m4v", ".mov", ".mp4", ".ogv", ".webm")
DEFAULT_RATE = 24.0
_TICK_SECONDS = 0.002


class CoordinateMapper(NamedTuple):
    """Converts between the tool's frame numbers and percentages and a file's frames and pixels."""

    width: float
    height: float
    fps: float
    times: np.ndarray | None = None  # of the file's frames in seconds, if the file exists

    def shift_times(self, start_seconds: float) -> "CoordinateMapper":
        """Return the mapper for a browser that shows frame 0 at `start_seconds`."""
        return self if self.times is None else self._replace(times=self.times + start_seconds)

    def get_frame_index(self, number: int, rate: float) -> int:
        """Return the index of the file's frame that the tool displays as its frame `number`."""
        seconds = (math.floor((number - 1) / rate / _TICK_SECONDS + 0.5) + 1) * _TICK_SECONDS
        if self.times is None or seconds >= self.times[-1]:
            times = np.zeros(1) if self.times is None else self.times
            excess = int((seconds - times[-1]) * self.fps)
            # The tool rounds a video's length up, and shows the last frame again.
            return len(times) - 1 + (0 if self.times is not None and excess == 1 else excess)
        index = int(np.searchsorted(self.times, seconds, side="right")) - 1
        return max(index, 0) if number >= 1 else index  # Frame 0 is displayed before its time too.

    def get_frame_number(self, frame: int, rate: float) -> int:
        """Return the tool's first frame number that displays the file's `frame`."""
        if self.times is None:
            return frame + 1
        return max(0, math.ceil((self.times[frame] - _TICK_SECONDS / 2) * rate - 1e-9)) + 1

    def select_rate(self) -> float:
        """Return a rate at which the tool reaches every frame: `fps`, unless that varies."""
        times = np.zeros(1) if self.times is None else self.times
        regular_times = (round(times[0] * self.fps) + np.arange(len(times))) / self.fps
        if len(times) == 1 or np.abs(times - regular_times).max() < _TICK_SECONDS / 2:
            return self.fps
        return float(math.ceil(1 / max(np.diff(times).min() - 2 * _TICK_SECONDS, _TICK_SECONDS)))

    def convert_to_pixels(self, keyframe: dict[str, float]) -> Box:
        x, y, w, h = (float(keyframe[name]) / 100 for name in ("x", "y", "width", "height"))
        # Dragging an edge past its opposite leaves a negative size.
        (x1, x2), (y1, y2) = sorted((x, x + w)), sorted((y, y + h))
        corners = (x1 * self.width, y1 * self.height, x2 * self.width, y2 * self.height)
        return [round(corner, 6) for corner in corners]

    def convert_to_percent(self, box: Box) -> dict[str, float]:
        x1, y1, x2, y2 = box
        x, y = 100 / self.width, 100 / self.height
        return {"x": x1 * x, "y": y1 * y, "width": (x2 - x1) * x, "height": (y2 - y1) * y}


def create_coordinate_mapper(resolver: VideoResolver, video: str) -> CoordinateMapper:
    """Return the mapper of `video`, from its file or else from the manifest's columns."""
    if metadata := resolver.get_metadata(video):
        return CoordinateMapper(metadata.width, metadata.height, metadata.fps, metadata.times)
    (values,) = resolver.get_manifest_numbers([video], ["width", "height", "fps"])
    if not (values > 0).all():
        hint = "Pass a manifest that locates it, or that has width, height and fps columns."
        path = resolver.get_path(video)
        raise InputError(f"Label Studio counts in percent and seconds, so {path} is needed. {hint}")
    return CoordinateMapper(*values.tolist())


def get_start_seconds(resolver: VideoResolver, video: str, played_name: str) -> float:
    """Return the browser's time at frame 0 when it plays the file `played_name`.

    A copy in another container is taken to start at 0, as FFmpeg makes it.
    """
    metadata, suffix = resolver.get_metadata(video), Path(played_name).suffix.lower()
    is_original = suffix == Path(resolver.get_path(video)).suffix.lower()
    is_played = is_original and suffix in (*BROWSER_SUFFIXES, ".mkv")
    return max(metadata.first_timestamp_seconds, 0) if metadata and is_played else 0


def infer_rate(keyframes: Sequence[Json], region: Json, file_fps: float) -> float:
    """Return the rate that the keyframes are numbered at.

    The tool saves `time` as frame / rate. Scripts also write (frame - 1) / rate, and round it.
    """
    timed = [k for k in keyframes if k.get("time") or (k.get("time") == 0 and k["frame"] == 1)]
    frames, times = (np.array([k[name] for k in timed], float) for name in ("frame", "time"))
    duration, frame_count = (float(region.get(name) or 0) for name in ("duration", "framesCount"))
    has_length = duration > 0 and frame_count > 0
    if times.any():
        last = frames.argmax()  # the least affected by rounding
        estimates = [(float(frames[last] - shift) / float(times[last]), shift) for shift in (0, 1)]
    else:
        estimates = [(frame_count / duration if has_length else DEFAULT_RATE, 0)]
    if not 0 < estimates[0][0] < math.inf:
        raise ValueError(f"frame and time give {estimates[0][0]} frames per second")

    def compute_error(hypothesis: tuple[float, int]) -> float:
        rate, shift = hypothesis
        errors = np.abs((frames - shift) / rate - times) if rate > 0 else [math.inf]
        return round(float(np.max(errors, initial=0)), 6)

    # A common rate is exact where it fits, unlike an estimate from a rounded time.
    decimals = next((d for d in range(2, 6) if np.array_equal(times.round(d), times)), 6)
    has_evidence = has_length or times.any()
    candidates = [(file_fps, 0), (DEFAULT_RATE, 0), (file_fps, 1)] if has_evidence else []
    candidates += [(round(rate), shift) for rate, shift in estimates]
    fitting = [
        (rate, shift)
        for rate, shift in candidates
        if compute_error((rate, shift)) <= 0.51 * 10**-decimals
        and (not has_length or abs(rate * duration - frame_count) <= 1.5)
    ]
    if fitting:
        return min(fitting, key=lambda hypothesis: compute_error(hypothesis) > 0)[0]
    return min(estimates, key=compute_error)[0]
