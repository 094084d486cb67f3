"""The intersection and union, in pixels, of a predicted mask and the truth.

A box fills the pixels whose centers it contains. The predicted mask of a detections table is its
filled boxes whose scores, summed over the classes, exceed FOREGROUND_THRESHOLD.
"""

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.models.detectors.detections import FOREGROUND_THRESHOLD

_CHUNK_CELLS = 2**18


def count_pixels(mask: np.ndarray, true_mask: np.ndarray) -> tuple[int, int]:
    """Return the intersection and the union of two bool masks."""
    return int(np.count_nonzero(mask & true_mask)), int(np.count_nonzero(mask | true_mask))


def rasterize_boxes(boxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the bool mask of `boxes` [n, 4] in a frame of `shape` (height, width)."""
    mask = np.zeros(shape, bool)
    for x1, y1, x2, y2 in _round_boxes(boxes, np.array(shape[::-1])):
        mask[y1:y2, x1:x2] = True
    return mask


def select_foreground_boxes(detections: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each `box` of the predicted mask."""
    is_foreground = detections.groupby("box")["score"].transform("sum") > FOREGROUND_THRESHOLD
    return detections[is_foreground].drop_duplicates("box")


def count_box_pixels(boxes: pd.DataFrame, truth: pd.DataFrame, sizes: np.ndarray) -> pd.DataFrame:
    """Return `count_pixels` of the rasterized boxes, indexed by each `step` in `truth`.

    The time does not depend on the videos' `sizes` [videos, 2]: the edges of a frame's boxes divide
    it into cells, and all frames with the same number of boxes are computed together.
    """
    rows = pd.concat([boxes[boxes["step"].isin(truth["step"])], truth], join="inner")
    order = np.argsort(rows["step"].to_numpy(), kind="stable")
    corners = _round_boxes(rows[BOX_COLUMNS].to_numpy(), sizes[rows["video"]])
    steps, starts, counts = np.unique(rows["step"].to_numpy()[order], True, return_counts=True)
    result = np.zeros((len(steps), 2))
    for count in np.unique(counts):
        frames = np.flatnonzero(counts == count)
        for chunk in np.array_split(frames, len(frames) * 4 * count**2 // _CHUNK_CELLS + 1):
            indices = order[starts[chunk, None] + np.arange(count)]
            result[chunk] = _count_cells(corners[indices], indices >= len(rows) - len(truth))
    return pd.DataFrame(result, steps, ["intersection", "union"])


def _round_boxes(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.ceil(boxes - 0.5).clip(0, np.tile(sizes, 2)).astype(int)


def _count_cells(boxes: np.ndarray, is_true: np.ndarray) -> np.ndarray:
    """Return the intersection and union [frames, 2] of the true and other boxes [frames, n, 4]."""
    lengths, is_covered = [], []  # for x and y: [frames, cells] and [frames, n, cells]
    for low, high in (boxes[..., 0], boxes[..., 2]), (boxes[..., 1], boxes[..., 3]):
        edges = np.sort(np.hstack([low, high]))
        lengths.append(np.diff(edges).astype(float))
        cells = edges[:, None, :-1]
        is_covered.append((low[..., None] <= cells) & (cells < high[..., None]))
    columns, rows = is_covered[0].transpose(0, 2, 1).astype(np.float32), is_covered[1]
    mask, true_mask = (columns @ (rows & flag[..., None]) > 0 for flag in (~is_true, is_true))
    widths, heights = lengths[0][:, None], lengths[1][..., None]
    return np.hstack([(widths @ m @ heights)[:, 0] for m in (mask & true_mask, mask | true_mask)])
