"""Running SAM 2 from each label across the unlabeled frames on either side of it."""

import heapq
import zlib
from collections.abc import Callable, Iterator
from itertools import pairwise, repeat
from math import isqrt
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS, NO_BOX, find_track_spans
from vidinterp.models.sam2.tracker import VideoTracker
from vidinterp.utils.log import track_progress

type ProgressCallback = Callable[[int, int], object]  # receives the finished and total step counts

MAX_LOGIT = 8  # Stored logits are clipped to it, which makes them compress well.
_LOGIT_SCALE = 4


class Sweep:
    """An object's results on `frames`, which start on its label and may end on the next one."""

    def __init__(self, row_index: int, frames: range) -> None:
        self.row_index, self.frames = row_index, frames  # the label's row in the tracks table
        self.boxes = np.full((len(frames), 4), np.nan)  # of the masks; NaN where one is empty
        self.ious, self.object_logits = np.zeros((2, len(frames)))  # the model's scores
        self._logits: list[bytes] = []

    def record_steps(
        self, tracker: VideoTracker, load_prompt: Callable[[int], np.ndarray], keep_logits: bool
    ) -> Iterator[None]:
        """Fill in the results, and yield after each step."""
        size = tracker.video.width, tracker.video.height
        steps = tracker.follow_object(load_prompt(self.row_index), self.frames)
        for index, (logits, *scores) in enumerate(steps):
            self.boxes[index] = find_mask_box(logits) * np.tile(size, 2)
            self.ious[index], self.object_logits[index] = scores
            if keep_logits:
                quantized = (logits.clip(-MAX_LOGIT, MAX_LOGIT) * _LOGIT_SCALE).round()
                self._logits.append(zlib.compress(quantized.astype(np.int8).tobytes()))
            yield

    def get_logits(self, frame: int) -> np.ndarray:
        """Return float32 [h, w], if `record_steps` kept the logits."""
        values = np.frombuffer(zlib.decompress(self._logits[self.frames.index(frame)]), np.int8)
        return values.reshape(isqrt(len(values)), -1) / np.float32(_LOGIT_SCALE)


class Gap(NamedTuple):
    """Consecutive unlabeled `frames` of a track, with a sweep from each neighboring label."""

    track: Any
    frames: range
    sweeps: list[Sweep]  # If there are two, the first runs forward.


def find_gaps(tracks: pd.DataFrame, frame_count: int) -> list[Gap]:
    """Return the gaps of one video's `tracks`: the frames that `interpolate_boxes` fills."""
    gaps, labeled_frames = [], tracks["frame"].tolist()
    for track, row_indices, start, stop in find_track_spans(tracks, frame_count):
        rows = {labeled_frames[row]: row for row in row_indices.tolist()}
        for before, after in pairwise([start - 1, *rows, stop]):
            frames = range(before + (before not in rows), after + (after in rows))
            sweeps = [Sweep(rows[f[0]], f) for f in (frames, frames[::-1]) if f[0] in rows]
            if after - before > 1:
                gaps.append(Gap(track, range(before + 1, after), sweeps))
    return gaps


def run_sweeps(
    tracks: pd.DataFrame,
    tracker: VideoTracker,
    gaps: list[Gap],
    load_mask_prompt: Callable[[int], np.ndarray] | None = None,
    *,
    keep_logits: bool = False,
    on_progress: ProgressCallback | None = None,
) -> None:
    """Fill in the sweeps of `gaps`, from the box of each label's row or else from its mask.

    All sweeps of one direction advance together, so a frame's features are used while they are
    cached, and only the sweeps that cover that frame hold a memory.
    """
    load_prompt = load_mask_prompt or tracks[BOX_COLUMNS].to_numpy(float).__getitem__
    sweeps = [sweep for gap in gaps for sweep in gap.sweeps]
    steps = [sweep.record_steps(tracker, load_prompt, keep_logits) for sweep in sweeps]
    # A step's sort key is its frame, or for a backward sweep its frame mirrored past the end.
    keys = range(2 * len(tracker.video))
    schedules = []
    for index, frames in enumerate(sweep.frames for sweep in sweeps):
        start = frames[0] if frames.step > 0 else keys[-1 - frames[0]]
        schedules.append(zip(range(start, start + len(frames)), repeat(index), frames))
    total, merged = sum(len(sweep.frames) for sweep in sweeps), heapq.merge(*schedules)
    schedule = merged if on_progress else track_progress(merged, "Tracking", "step", total=total)
    for count, (_, index, frame) in enumerate(schedule, 1):
        next(steps[index])
        if frame == sweeps[index].frames[-1]:
            next(steps[index], None)  # Frees the sweep's memory.
        if on_progress:
            on_progress(count, total)


def find_mask_box(logits: np.ndarray) -> np.ndarray:
    """Return the box of the positive `logits` [h, w], in fractions of the frame, or NaN."""
    mask = cv2.resize(logits, None, fx=4, fy=4) > 0
    # A row or column with a single pixel is noise.
    columns, rows = (np.flatnonzero(np.count_nonzero(mask, axis) > 1) for axis in (0, 1))
    if not (len(columns) and len(rows)):
        return np.array(NO_BOX)
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) / len(mask)
