"""Propagation of one video's drawn masks or boxes with SAM 2, to a mask on every frame."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import cv2
import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS, NO_BOX
from vidinterp.annotations.mask_png import MaskSource, list_object_ids, load_mask, resize_mask
from vidinterp.labeling.propagation.fusion import fuse_sweeps
from vidinterp.labeling.propagation.sweeps import Gap, Sweep, find_gaps, run_sweeps
from vidinterp.models.sam2.tracker import Tracker, VideoTracker
from vidinterp.video.reader import Video

type TrackedMask = tuple[int, np.ndarray, float]  # frame, uint8 [h, w] object ids, confidence


def track_masks(
    video: Video,
    labels: Mapping[int, MaskSource],
    tracker: Tracker,
    frames: Iterable[int] | None = None,
    size: tuple[int, int] | None = None,
) -> Iterator[TrackedMask]:
    """Yield the masks of the distinct `frames`, ascending; by default all.

    `size` (width, height) defaults to the video's. A frame's confidence is the lowest of its
    objects', and NaN if it is unlabeled and no object is tracked on it. An object is followed up
    to the next label, as in `interpolate_masks`.
    """
    video_size = video.width, video.height
    rows: list[tuple[Any, ...]] = []
    for frame in sorted(labels):
        mask = load_mask(labels[frame], video_size)
        rows += [(frame, n, *_find_box(mask == n)) for n in list_object_ids(mask)]
    # A mask holds all objects of its frame, so the others are absent from it.
    drawn = {row[:2] for row in rows}
    keys = product(labels, {row[1] for row in rows})
    rows += [(*key, *NO_BOX) for key in keys if key not in drawn]
    tracks = pd.DataFrame(rows, columns=["frame", "track", *BOX_COLUMNS]).astype({"frame": int})

    def load_prompt(row_index: int) -> np.ndarray:
        frame, object_id, *_ = rows[row_index]
        return load_mask(labels[frame], video_size) == object_id

    frames = range(len(video)) if frames is None else sorted(set(frames))
    gaps = [gap for gap in find_gaps(tracks, len(video)) if _has_overlap(gap.frames, frames)]
    video_tracker, size = VideoTracker(tracker, video), size or video_size
    for frame, mask, confidence in _fill_gaps(
        tracks, video_tracker, gaps, load_prompt, frames, size
    ):
        if frame in labels:
            yield frame, resize_mask(load_mask(labels[frame], video_size), size), 1.0
        else:
            yield frame, mask, confidence


def segment_tracks(tracks: pd.DataFrame, video: Video, tracker: Tracker) -> Iterator[TrackedMask]:
    """Yield every frame's mask, from one video's boxes. Their `track` is an object id."""
    gaps = find_gaps(tracks, len(video))
    for row_index in np.flatnonzero(tracks["x1"].notna()).tolist():  # These need a mask too.
        frames = range(frame := tracks["frame"].iloc[row_index], frame + 1)
        gaps.append(Gap(tracks["track"].iloc[row_index], frames, [Sweep(row_index, frames)]))
    size, labeled_frames = (video.width, video.height), set(tracks["frame"])
    masks = _fill_gaps(tracks, VideoTracker(tracker, video), gaps, None, range(len(video)), size)
    for frame, mask, confidence in masks:
        is_labeled_empty = frame in labeled_frames and np.isnan(confidence)
        yield frame, mask, 1.0 if is_labeled_empty else confidence


def _fill_gaps(
    tracks: pd.DataFrame,
    tracker: VideoTracker,
    gaps: list[Gap],
    load_mask_prompt: Callable[[int], np.ndarray] | None,
    frames: Iterable[int],
    size: tuple[int, int],
) -> Iterator[TrackedMask]:
    """Yield the ascending `frames`. A pixel goes to the object with the highest positive logit.

    A tie goes to the lower object id. The confidence is NaN on a frame that no gap covers.
    """
    run_sweeps(tracks, tracker, gaps, load_mask_prompt, keep_logits=True)
    label_boxes = tracks[BOX_COLUMNS].to_numpy(float)
    pending, active = sorted(gaps, key=lambda gap: -gap.frames[0]), []
    for frame in frames:
        while pending and pending[-1].frames[0] <= frame:
            active.append((gap := pending.pop(), fuse_sweeps(gap, label_boxes, None)))
        active = [(gap, estimate) for gap, estimate in active if frame in gap.frames]
        mask, confidence = np.zeros(size[::-1], np.uint8), np.nan
        max_logits = np.zeros(mask.shape, np.float32)
        for gap, estimate in sorted(active, key=lambda pair: pair[0].track):
            index = gap.frames.index(frame)
            sweep_logits = [sweep.get_logits(frame) for sweep in gap.sweeps]
            weights = estimate.weights[:, index].astype(np.float32)
            logits = cv2.resize(np.tensordot(weights, sweep_logits, 1), size)
            mask[logits > max_logits] = gap.track
            np.maximum(max_logits, logits, out=max_logits)
            confidence = float(np.fmin(confidence, estimate.confidence[index]))
        yield frame, mask, confidence


def _find_box(mask: np.ndarray) -> tuple[int, ...]:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return x, y, x + width, y + height


def _has_overlap(frames: range, ascending_frames: Sequence[int]) -> bool:
    return bisect_left(ascending_frames, frames.start) < bisect_left(ascending_frames, frames.stop)
