"""The boxes that the editor suggests on one frame. None is a label until someone accepts it."""

__lazy_modules__ = ["vidinterp.models.detectors.detections"]  # It imports scipy.ndimage.

from collections.abc import Container, Iterable
from itertools import count

import numpy as np

from vidinterp.annotations.boxes import compute_box_iou, find_optimal_pairs
from vidinterp.annotations.frame_rows import MIN_BOX_SIDE, Box, FrameRow, convert_to_frame_rows
from vidinterp.annotations.suggestions import find_confident_boxes
from vidinterp.labeling.box_uncertainty import has_boxes, load_detection_arrays
from vidinterp.models.detectors.detections import find_regions, upsample_map
from vidinterp.runs.run import UncertaintyRun
from vidinterp.widgets.labeling.mgw_scene import Targets

_MAX_MAP_SIDE = 320  # pixels, to which a stored map is enlarged


def find_filled_rows(frame: int, *targets: Targets) -> list[FrameRow]:
    """Return each track's filled box on `frame`, from the last of `targets` that has one."""
    rows: dict[str | None, FrameRow] = {}
    for table in {id(t.boxes): t.boxes for t in targets if t.boxes is not None}.values():
        is_filled = (table["frame"].to_numpy() == frame) & ~table["drawn"].to_numpy(bool)
        rows |= {row.track: row for row in convert_to_frame_rows(table[is_filled]) if row.box}
    return list(rows.values())


def find_detected_rows(
    run: UncertaintyRun, video_id: str, frame: int, frame_size: tuple[int, int]
) -> list[FrameRow]:
    """Return the detector's confident boxes on `frame`, or the regions of its map, untracked."""
    if has_boxes(run):
        frames, labels, scores, boxes = load_detection_arrays(run, video_id)
        rows = np.flatnonzero((frames == frame) & ~np.isnan(scores))
        rows = rows[find_confident_boxes(boxes[rows], scores[rows], labels[rows])]
        return [FrameRow(None, str(labels[i]) or None, tuple(boxes[i].tolist())) for i in rows]
    size = np.multiply(frame_size, min(1, _MAX_MAP_SIDE / max(frame_size))).round().clip(1)
    probability = run.read_quantized_maps(video_id)[frame] / 255
    boxes, _ = find_regions(upsample_map(probability, tuple(size.astype(int).tolist())))
    return [FrameRow(None, None, tuple(box)) for box in boxes * np.tile(frame_size / size, 2)]


def merge_suggestions(
    filled_rows: list[FrameRow], detected_rows: list[FrameRow], used_tracks: Container[str | None]
) -> list[FrameRow]:
    """Move each filled box to the detection that matches it. The other detections start tracks."""
    rows, new_rows = list(filled_rows), dict(enumerate(detected_rows))
    if filled_rows and detected_rows:
        filled, detected = (np.array([r.box for r in part]) for part in (rows, detected_rows))
        # A track that moved far overlaps no detection, and still takes one that is left over.
        for i, j in find_optimal_pairs(compute_box_iou(filled[:, None], detected) + 1e-3):
            rows[i] = rows[i]._replace(box=new_rows.pop(j).box)
    tracks = (track for track in map(str, count()) if track not in used_tracks)
    return rows + [row._replace(track=next(tracks)) for row in new_rows.values()]


def fit_suggestions(rows: Iterable[FrameRow], frame_size: tuple[int, int]) -> list[FrameRow]:
    """Clip the boxes to the frame, and drop those that are then too small to be saved."""

    def clip_box(box: Box | None) -> Box:
        return tuple(np.clip(box or (0,) * 4, 0, frame_size * 2).round(1).tolist())

    pairs = ((row, clip_box(row.box)) for row in rows)
    return [
        row._replace(box=box)
        for row, box in pairs
        if min(box[2] - box[0], box[3] - box[1]) >= MIN_BOX_SIDE
    ]
