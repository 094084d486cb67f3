"""Geometry of boxes (x1, y1, x2, y2 in pixels), and the frames that their tracks span."""

__lazy_modules__ = ["scipy.optimize"]

from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

BOX_COLUMNS = ["x1", "y1", "x2", "y2"]
TRACK_COLUMNS = ["video", "frame", "track", "label", *BOX_COLUMNS]
NO_BOX = (np.nan,) * 4


class TrackSpan(NamedTuple):
    """A part of a track without an absence, visible on the frames start <= frame < stop."""

    track: Hashable
    row_indices: np.ndarray  # of its drawn boxes, in frame order
    start: int
    stop: int


def cast_track_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with the columns and dtypes of the tracks table."""
    dtypes = {"video": "str", "frame": "int64", "track": "str", "label": "str"}
    return rows.reindex(columns=TRACK_COLUMNS).astype(dtypes | dict.fromkeys(BOX_COLUMNS, "float"))


def drop_tracks_without_boxes(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the absent rows of each (`batch`, `track`) that has no box in `rows`."""
    return rows[rows.groupby(["batch", "track"])["x1"].transform("count") != 0]


def compute_box_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_box_iou(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Return the IoU of boxes [..., 4], with broadcasting. It is 0 for a NaN or empty box."""
    first, second = np.asarray(first, float), np.asarray(second, float)
    top_left = np.maximum(first[..., :2], second[..., :2])
    sides = np.maximum(np.minimum(first[..., 2:], second[..., 2:]) - top_left, 0)
    intersection = sides[..., 0] * sides[..., 1]
    union = compute_box_area(first) + compute_box_area(second) - intersection
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=union > 0)


def find_optimal_pairs(affinity: np.ndarray) -> list[tuple[int, int]]:
    """Return the one-to-one (row, column) pairs of maximum total affinity, omitting zeros."""
    rows, columns = linear_sum_assignment(affinity, maximize=True)
    return [(i, j) for i, j in zip(rows, columns, strict=True) if affinity[i, j] > 0]


def link_boxes(steps: np.ndarray, boxes: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return track indices [k] for `boxes` [k, 4] at ascending time `steps` [k].

    A box continues the track of a box of its class that it overlaps one step earlier.
    """
    track_indices = np.arange(len(steps))
    boundaries = [*np.unique(steps, return_index=True)[1], len(steps)]
    # Most steps have a single box, which needs no assignment.
    continues = (compute_box_iou(boxes[:-1], boxes[1:]) > 0) & (classes[:-1] == classes[1:])
    for previous, current in pairwise(slice(*pair) for pair in pairwise(boundaries)):
        if steps[current.start] != steps[previous.start] + 1:
            continue
        pairs = [(0, 0)] * int(continues[previous.start])
        if current.stop - previous.start > 2:
            iou = compute_box_iou(boxes[previous, None], boxes[current])
            pairs = find_optimal_pairs(iou * (classes[previous, None] == classes[current]))
        for i, j in pairs:
            track_indices[current.start + j] = track_indices[previous.start + i]
    return np.unique(track_indices, return_inverse=True)[1]


def find_track_spans(tracks: pd.DataFrame, frame_count: int) -> Iterator[TrackSpan]:
    """Yield the spans in which each track of one video is visible.

    An absent row or an empty frame splits a track. A span extends beyond its first and last boxes
    up to the next labeled frame.
    """
    frames, has_box = tracks["frame"].to_numpy(), tracks["x1"].notna().to_numpy()
    track_indices, track_ids = pd.factorize(tracks["track"])
    labeled_frames = np.unique([-1, *frames, max(frame_count, frames.max(initial=-1) + 1)])
    empty_frames = np.setdiff1d(frames[track_indices < 0], frames[has_box])
    order = np.lexsort((frames, track_indices))
    boundaries = np.searchsorted(track_indices[order], np.arange(len(track_ids) + 1))
    for track, (first, last) in zip(track_ids, pairwise(boundaries), strict=True):
        track_rows = order[first:last]
        if not len(box_rows := track_rows[has_box[track_rows]]):
            continue
        absent_frames = np.union1d(empty_frames, frames[track_rows[~has_box[track_rows]]])
        span_indices = np.searchsorted(absent_frames, frames[box_rows])
        for rows in np.split(box_rows, np.flatnonzero(np.diff(span_indices)) + 1):
            i, j = np.searchsorted(labeled_frames, frames[rows[[0, -1]]])
            start, stop = int(labeled_frames[i - 1]) + 1, int(labeled_frames[j + 1])
            yield TrackSpan(track, rows, start, min(stop, frame_count))


def interpolate_corners(frames: ArrayLike, keyframes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return boxes [n, 4] at `frames`: linear between `keyframes`, and constant beyond them."""
    frames = np.asarray(frames)
    return np.stack([np.interp(frames, keyframes, corner) for corner in boxes.T], axis=1)
