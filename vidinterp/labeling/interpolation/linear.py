"""Linear interpolation of drawn boxes onto every frame, its error, and target maps."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vidinterp.annotations import boxes as geometry
from vidinterp.annotations.boxes import BOX_COLUMNS


def interpolate_boxes(tracks: pd.DataFrame, frame_count: int) -> pd.DataFrame:
    """Interpolate one video's drawn boxes linearly onto every frame that their track is on.

    Args:
        tracks: That video's rows from `read_tracks`.
        frame_count: The video's number of frames.

    Returns:
        The columns `frame, track, label, x1, y1, x2, y2, drawn`, in frame order.
    """
    keyframes, drawn_boxes = tracks["frame"].to_numpy(int), tracks[BOX_COLUMNS].to_numpy(float)
    parts = [(np.empty(0, int), np.empty(0, int), np.empty((0, 4)))]
    for _, rows, start, stop in geometry.find_track_spans(tracks, frame_count):
        frames = np.arange(start, stop)
        previous = np.searchsorted(keyframes[rows], frames, side="right") - 1
        boxes = geometry.interpolate_corners(frames, keyframes[rows], drawn_boxes[rows])
        parts.append((frames, rows[np.maximum(previous, 0)], boxes))
    frames, source_rows, boxes = map(np.concatenate, zip(*parts, strict=True))
    columns = {"frame": frames} | {c: tracks[c].array[source_rows] for c in ("track", "label")}
    columns |= dict(zip(BOX_COLUMNS, boxes.T, strict=True))
    table = pd.DataFrame(columns | {"drawn": frames == keyframes[source_rows]})
    return table.sort_values("frame", kind="stable", ignore_index=True)


def compute_box_error(boxes: pd.DataFrame, truth: pd.DataFrame, frame_count: int) -> np.ndarray:
    """Compute 1 - IoU of each true box with its best match. A missing or extra box counts as 1.

    Args:
        boxes: One video's boxes, as from `interpolate_boxes`.
        truth: That video's true tracks.
        frame_count: The video's number of frames.

    Returns:
        The mean error of each frame [frame_count], with NaN where neither table has a box.
    """
    truth = truth[truth["x1"].notna() & (truth["frame"] < frame_count)]
    true_frames, frames = truth["frame"].to_numpy(int), boxes["frame"].to_numpy(int)
    pairs = pd.merge(
        pd.DataFrame({"frame": true_frames, "true": range(len(truth))}),
        pd.DataFrame({"frame": frames, "box": range(len(boxes))}),
    )
    true_rows, best_iou = pairs["true"].to_numpy(int), np.zeros(len(truth))
    true_corners, corners = truth[BOX_COLUMNS].to_numpy(), boxes[BOX_COLUMNS].to_numpy()
    iou = geometry.compute_box_iou(true_corners[true_rows], corners[pairs["box"]])
    np.maximum.at(best_iou, true_rows, iou)
    counts = np.maximum(*(np.bincount(f, minlength=frame_count) for f in (true_frames, frames)))
    return 1 - np.bincount(true_frames, best_iou, frame_count) / np.where(counts, counts, np.nan)


def rasterize_boxes(boxes: ArrayLike, size: tuple[int, int], shape: tuple[int, int]) -> np.ndarray:
    """Return the fraction of each grid cell that the boxes cover, as float32 [rows, columns].

    `boxes` [k, 4] are in the pixels of a frame of `size` (width, height), which the grid of `shape`
    spans. Where several boxes cover a cell, the largest fraction is used.
    """
    (width, height), (row_count, column_count) = size, shape
    coverage = np.zeros(shape, np.float32)
    for x1, y1, x2, y2 in np.reshape(boxes, (-1, 4)):
        vertical = _compute_coverage(y1, y2, height, row_count)
        horizontal = _compute_coverage(x1, x2, width, column_count)
        np.maximum(coverage, np.outer(vertical, horizontal), out=coverage)
    return coverage


def _compute_coverage(low: float, high: float, length: int, cell_count: int) -> np.ndarray:
    edges = np.arange(cell_count + 1).clip(low * cell_count / length, high * cell_count / length)
    return np.diff(edges).astype(np.float32)
