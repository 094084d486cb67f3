"""Propagation of drawn boxes along the optical flow."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS, find_track_spans
from vidinterp.labeling.interpolation import optical_flow
from vidinterp.labeling.interpolation.linear import interpolate_boxes
from vidinterp.video.reader import Video

MAX_PROPAGATION_FRAMES = 40  # from a drawn box, since errors accumulate
_EDGE_MARGIN = 2  # pixels of the flow field
_GRID = np.stack(np.meshgrid(*[(np.arange(16) + 0.5) / 16] * 2), axis=-1)  # (x, y) in a unit box
# Each side's outer eighth of the grid, and the axis along which that side moves.
_SIDE_STRIPS = np.s_[:, :2, 0], np.s_[:2, :, 1], np.s_[:, -2:, 0], np.s_[-2:, :, 1]


class PropagationSegment(NamedTuple):
    """The frames from a drawn box, forward or backward, to the next one or the track's end."""

    rows: np.ndarray  # of the interpolated boxes, the drawn one first
    frames: list[int]  # of those rows, up to MAX_PROPAGATION_FRAMES away
    ends_on_label: bool


def propagate_boxes(tracks: pd.DataFrame, video: Video) -> pd.DataFrame:
    """Move one video's drawn boxes along the optical flow onto every frame of their track.

    Args:
        tracks: That video's rows from `read_tracks`.
        video: The opened video.

    Returns:
        The rows of `interpolate_boxes`, with other corners where `drawn` is false.
    """
    return propagate_label_sets([tracks], video)[0]


def propagate_label_sets(label_sets: Sequence[pd.DataFrame], video: Video) -> list[pd.DataFrame]:
    """Return `propagate_boxes` of each table of one video's boxes, computing each flow once."""
    tables = [interpolate_boxes(tracks, len(video)) for tracks in label_sets]
    first_rows = np.cumsum([0, *map(len, tables[:-1])])
    segments = [
        segment._replace(rows=first_row + segment.rows)
        for tracks, table, first_row in zip(label_sets, tables, first_rows, strict=True)
        for segment in _find_segments(tracks, table, len(video))
    ]
    linear = np.concatenate([table[BOX_COLUMNS] for table in tables])
    boxes, size = linear.copy(), np.tile([video.width, video.height], 2)
    for segment, path in _track_segments(segments, linear / size, video):
        offsets = (path - path[0])[np.arange(len(segment.rows)).clip(max=len(path) - 1)] * size
        if segment.ends_on_label:
            # Add only the deviation from linear motion, fading out toward the other label.
            progress = np.linspace(0, 1, len(offsets))[:, None]
            offsets = (1 - progress) * (offsets - progress * offsets[-1])
        boxes[segment.rows] += offsets
    boxes = boxes.clip(np.minimum(linear, 0), np.maximum(linear, size))
    is_valid = (boxes[:, 2:] > boxes[:, :2]).all(axis=1, keepdims=True)
    parts = np.split(np.where(is_valid, boxes, linear), first_rows[1:])
    for table, corners in zip(tables, parts, strict=True):
        table[BOX_COLUMNS] = corners
    return tables


def estimate_box_motion(flow: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the displacement of the four sides of `box` under `flow` [h, w, 2], in its pixels.

    It averages the median flow at the box's center and the mean flow along each side. That mean is
    weighted by the difference from the background's flow, so that a side follows a limb.
    """

    def sample_flow(grid: np.ndarray) -> np.ndarray:
        points = (box[:2] + grid * (box[2:] - box[:2]) - 0.5).astype(np.float32)
        x, y = points[..., 0], points[..., 1]
        return cv2.remap(flow, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    center, inside = np.median(sample_flow(0.2 + 0.6 * _GRID), axis=(0, 1)), sample_flow(_GRID)
    background = np.median(np.concatenate([*flow[[0, -1]], flow[:, 0], flow[:, -1]]), axis=0)
    weights = (np.linalg.norm(inside - background, axis=-1) + 0.1) ** 2
    sides = [np.average(inside[strip], weights=weights[strip[:2]]) for strip in _SIDE_STRIPS]
    return (np.tile(center, 2) + sides) / 2


def _find_segments(
    tracks: pd.DataFrame, table: pd.DataFrame, frame_count: int
) -> Iterator[PropagationSegment]:
    frames, is_drawn = table["frame"].to_numpy(), table["drawn"].to_numpy()
    rows_by_track = table.groupby("track").indices
    for track, _, start, stop in find_track_spans(tracks, frame_count):
        track_rows = rows_by_track[track]
        span_rows = track_rows[slice(*np.searchsorted(frames[track_rows], [start, stop]))]
        for ordered_rows in (span_rows, span_rows[::-1]):
            for first, last in pairwise([*np.flatnonzero(is_drawn[ordered_rows]), len(span_rows)]):
                if last - first > 1:
                    rows = ordered_rows[first : last + 1]
                    tracked_frames = frames[rows[: MAX_PROPAGATION_FRAMES + 1]].tolist()
                    yield PropagationSegment(rows, tracked_frames, last < len(span_rows))


def _track_segments(
    segments: list[PropagationSegment], boxes: np.ndarray, video: Video
) -> Iterator[tuple[PropagationSegment, np.ndarray]]:
    """Yield each segment's boxes [frames, 4], in one pass. All boxes are fractions of the frame."""
    segments_by_last_frame = defaultdict(list)
    for segment in segments:
        segments_by_last_frame[max(segment.frames)].append(segment)
    recent_images: deque[tuple[int, np.ndarray]] = deque(maxlen=MAX_PROPAGATION_FRAMES + 1)

    @lru_cache(2 * MAX_PROPAGATION_FRAMES)  # Actors drawn on the same frames need the same flows.
    def compute_flow(source: int, target: int) -> np.ndarray:
        images = dict(recent_images)
        return optical_flow.compute_optical_flow(images[source], images[target])

    frames = sorted({frame for segment in segments for frame in segment.frames})
    for frame, image in optical_flow.read_grayscale_frames(video, frames):
        recent_images.append((frame, image))
        size = np.tile(image.shape[::-1], 2)
        for segment in segments_by_last_frame[frame]:
            flows = (compute_flow(*pair) for pair in pairwise(segment.frames))
            yield segment, _track_box(boxes[segment.rows[0]] * size, flows, size) / size


def _track_box(box: np.ndarray, flows: Iterable[np.ndarray], size: np.ndarray) -> np.ndarray:
    # A side on the frame's edge is the image boundary and not the actor's, so it stays fixed.
    is_movable = np.r_[box[:2], size[2:] - box[2:]] > _EDGE_MARGIN
    path = [box.clip(0, size)]
    for flow in flows:
        moved = (path[-1] + is_movable * estimate_box_motion(flow, path[-1])).clip(0, size)
        path.append(moved if (moved[2:] - moved[:2] > 2).all() else path[-1])
    return np.array(path)
