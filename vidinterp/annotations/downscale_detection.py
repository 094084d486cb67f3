"""Detection of boxes that were drawn on a downscaled copy of their video.

Such boxes are valid coordinates, so each test is statistical. The thresholds, and what cannot be
detected, are listed under "Frame size" in docs/reference/annotations.md.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from vidinterp.annotations.box_validation import RESIZE_HINT
from vidinterp.annotations.boxes import BOX_COLUMNS, compute_box_iou
from vidinterp.annotations.formats.table import AnnotationBatch
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.errors import InputError

MAX_COPY_SCALE = 0.755
_MIN_COPY_HEIGHT = 120  # pixels
_COMMON_SCALES = np.array([1 / 4, 1 / 3, 3 / 8, 4 / 9, 1 / 2, 2 / 3, 3 / 4])
_MANY_VIDEOS, _MANY_BOXES = 5, 20
_ENLARGEMENTS = np.array([1, *np.geomspace(1.25, 8, 100)])
_MAX_COMPARED_BOXES = 100


class _Boxes(NamedTuple):
    """Parallel arrays with one element per box."""

    batch: np.ndarray
    video: np.ndarray
    frame: np.ndarray
    corners: np.ndarray
    frame_size: np.ndarray  # NaN where the video is not opened
    manifest_size: np.ndarray  # NaN where the manifest has no width and height

    def take(self, selection: np.ndarray) -> "_Boxes":
        return _Boxes(*(column[selection] for column in self))


def check_not_downscaled(
    tracks: pd.DataFrame, batches: Sequence[AnnotationBatch], resolver: VideoResolver
) -> None:
    """Raise if a batch that states no frame size seems to be drawn on a smaller copy."""
    if all(batch.has_frame_size for batch in batches):
        return
    tracks = tracks[tracks["x1"].notna()]
    all_boxes = _Boxes(
        tracks["batch"].to_numpy(),
        tracks["video"].to_numpy(),
        tracks["frame"].to_numpy(),
        tracks[BOX_COLUMNS].to_numpy(),
        resolver.get_frame_sizes(tracks["video"]),
        resolver.get_manifest_numbers(tracks["video"], ["width", "height"]),
    )
    rows_by_video, joint_evidence = tracks.groupby("video").indices, _inspect_extents(all_boxes)
    for rows in tracks.groupby("batch").indices.values():
        boxes = all_boxes.take(rows)
        if (batch := batches[boxes.batch[0]]).has_frame_size:
            continue
        evidence = _compare_batches(boxes, all_boxes, rows_by_video)
        if batch.is_file:  # A DataFrame can be any subset of boxes that were already checked.
            # One of several files is judged by itself only if it is a large enough sample.
            if len(batches) > 1 and len(set(boxes.video)) >= _MANY_VIDEOS:
                evidence = evidence or _inspect_extents(boxes)
            evidence = evidence or joint_evidence or _compare_with_manifest(boxes)
        if evidence:
            problem = f"the boxes seem to be drawn on a smaller copy of the video: {evidence}"
            raise InputError(f"{batch.origin}: {problem}. {RESIZE_HINT}")


def _compare_batches(boxes: _Boxes, all_boxes: _Boxes, rows_by_video: dict) -> str | None:
    """Describe an enlargement that maps `boxes` onto other batches' boxes of the same videos."""
    ious, videos = [], set()
    for index in range(0, len(boxes.frame), 1 + len(boxes.frame) // _MAX_COMPARED_BOXES):
        rows = rows_by_video[boxes.video[index]]
        if len(rows := rows[all_boxes.batch[rows] != boxes.batch[index]]):
            distances = abs(all_boxes.frame[rows] - boxes.frame[index])
            nearest = all_boxes.corners[rows[distances == distances.min()], None]
            enlarged = np.outer(_ENLARGEMENTS, boxes.corners[index])
            ious.append(compute_box_iou(enlarged, nearest).max(axis=0))
            videos.add(boxes.video[index])
    if not ious:
        return None
    mean_iou = np.mean(ious, axis=0)
    factor = _ENLARGEMENTS[mean_iou.argmax()]
    # In one or two videos, another actor or a later position can match by chance.
    min_iou = 0.5 if len(videos) >= 3 else 0.9
    overshoots = (factor * boxes.corners[:, 2:] > 1.05 * boxes.frame_size).any()
    if mean_iou.max() < max(min_iou, mean_iou[0] + 0.3) or overshoots:
        return None
    return f"they match the other annotations of {min(videos)!r} when enlarged {factor:.1f} times"


def _compare_with_manifest(boxes: _Boxes) -> str | None:
    """Describe a manifest's width and height that are below the file's and contain every box."""
    boxes = boxes.take((boxes.manifest_size < 0.9 * boxes.frame_size).all(axis=1))
    if not len(boxes.video) or (boxes.corners[:, 2:] > 1.02 * boxes.manifest_size).any():
        return None
    stated, actual = ("{:g}×{:g}".format(*s[0]) for s in (boxes.manifest_size, boxes.frame_size))
    return f"they fit the manifest's {stated} for {boxes.video[0]!r}, whose file is {actual}"


def _inspect_extents(boxes: _Boxes) -> str | None:
    """Describe how `boxes` fill a top left region of their frames and never leave it."""
    if np.isnan(boxes.frame_size).all():
        return None
    sizes = np.where(np.isnan(boxes.frame_size), np.nanmax(boxes.frame_size, 0), boxes.frame_size)
    corners = boxes.corners / np.tile(sizes, 2)  # as fractions of the frame
    starts, ends = corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)
    if (extent := ends.max()) > MAX_COPY_SCALE:
        return None
    scale = max(extent, min(0.5, _MIN_COPY_HEIGHT / sizes[:, 1].max()))  # of the smallest copy
    sides = corners[:, 2:] - corners[:, :2]
    actor_size = np.median(sides.max(axis=1)) / scale
    video_count, box_count = len(set(boxes.video)), _count_distinct(corners)
    region = "they end within {:.0%} of the frame's width and {:.0%} of its height".format(*ends)

    is_large_sample = video_count >= _MANY_VIDEOS and box_count >= _MANY_BOXES
    if extent <= 0.55 and is_large_sample and (actor_size >= 1 / 3 or ends.min() >= 0.8 * scale):
        return f"{region}, in the top left quadrant"
    if extent < 0.8 * scale or scale * sizes[:, 1].max() < 0.8 * _MIN_COPY_HEIGHT:
        return None

    fills_copy = actor_size >= 1 / 3 or (ends - starts).min() >= 0.6 * scale
    min_size_count = 3 if actor_size >= 0.6 else 6 if video_count >= 3 else np.inf
    is_sufficient = box_count >= _MANY_BOXES or _count_distinct(sides) >= min_size_count
    if extent <= 0.505 and fills_copy and is_sufficient:
        return f"{region}, in the top left quadrant"

    # Boxes are clipped at the edge of the image that they are drawn on.
    axis = ends.argmax()
    is_at_edge = corners[:, 2 + axis] == extent
    is_common_scale = abs(_COMMON_SCALES - extent).min() * sizes[is_at_edge, axis].max() <= 0.5
    is_clipped = actor_size >= 0.5 and _count_distinct(sides[is_at_edge, axis]) >= 3
    is_frequent = is_at_edge.mean() >= 0.5 or len(set(boxes.video[is_at_edge])) >= 3
    if is_common_scale and is_clipped and is_frequent:
        return f"{region}, and {is_at_edge.sum():,} end exactly there"

    if video_count >= 2 * _MANY_VIDEOS and starts.max() <= 0.02 and ends.min() >= 0.95 * scale:
        return f"{region}, although they reach the left and top edges"
    return None


def _count_distinct(values: np.ndarray) -> int:
    return len(np.unique(values.round(6), axis=0))
