"""One box and one confidence for each frame of a gap, from its sweeps.

docs/results/propagation.md says on which videos the constants were chosen.
"""

__lazy_modules__ = ["scipy.ndimage"]

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d, grey_closing

from vidinterp.annotations.boxes import compute_box_iou, interpolate_corners
from vidinterp.labeling.propagation.sweeps import Gap, Sweep

FUSION_VERSION = 3  # Increase it when the results change. Runs store it.

_SAME_OBJECT_IOU = 0.3  # Boxes that overlap less are on different objects.
_STRAY_WEIGHT = 0.1  # of a sweep that is not on the object when it reaches the next label
_OUTWARD = np.array([-1, -1, 1, 1])
# Of the predicted IoU, the sweeps' agreement, the mask's fit on the label, and the steadiness.
_ERROR_COEFFICIENTS = np.array([0.1, 0.15, 0.08, 0.7])
_MIN_CONFIDENCE, _MAX_CONFIDENCE = 0.01, 0.99  # 0 means hidden, and 1 means drawn.


class Estimate(NamedTuple):
    """The result on the n frames of a gap."""

    boxes: np.ndarray  # [n, 4], NaN where the object is hidden
    confidence: np.ndarray  # [n], 0 where the object is hidden
    weights: np.ndarray  # [sweeps, n], which sum to 1, or to 0 where the object is hidden
    predicted_iou: np.ndarray  # [n], the model's score
    agreement: np.ndarray  # [n], the IoU between two sweeps' boxes, or NaN with one sweep


class _SweepEstimate(NamedTuple):
    """One sweep's part of an `Estimate`. Each field's first axis is the gap's frames."""

    boxes: np.ndarray
    inner_boxes: np.ndarray  # the masks' boxes, less what the mask exceeds the label by
    weight: np.ndarray
    distance: np.ndarray  # from the sweep's label, in frames
    predicted_iou: np.ndarray
    misfit: np.ndarray  # [n, 4], of the mask on the label, as fractions of the label's sides
    steadiness: np.ndarray  # the IoU of a box with the mean of the boxes around it


def fuse_sweeps(gap: Gap, label_boxes: np.ndarray, flow_boxes: np.ndarray | None) -> Estimate:
    """Combine the sweeps of `gap`, and the `flow_boxes` [n, 4] if there are any.

    `label_boxes` [rows, 4] are those of the tracks table.
    """
    labels = label_boxes[[sweep.row_index for sweep in gap.sweeps]]
    next_labels = labels[::-1] if len(labels) == 2 else [None]
    parts = map(_correct_sweep, gap.sweeps, labels, next_labels, [gap.frames] * len(labels))
    sweeps = _SweepEstimate(*map(np.array, zip(*parts, strict=True)))
    agreement = np.full(len(gap.frames), np.nan)
    if len(labels) == 2:
        agreement = compute_box_iou(*sweeps.boxes)
    weights = _compute_weights(sweeps, agreement)

    def average(values: np.ndarray) -> np.ndarray:
        return np.einsum("sn,sn...->n...", weights, np.nan_to_num(values))

    is_visible, distance = weights.any(0), sweeps.distance.min(0)
    boxes = np.where(is_visible[:, None], average(sweeps.boxes), np.nan)
    predicted_iou, misfit = average(sweeps.predicted_iou), average(sweeps.misfit)
    if flow_boxes is not None:
        boxes[is_visible] = _average_near_flow(
            sweeps.boxes[:, is_visible], weights[:, is_visible], flow_boxes[is_visible]
        )
        boxes = _blend_with_flow(boxes, average(sweeps.inner_boxes), flow_boxes, distance, misfit)
        if all(np.isnan(sweep.boxes).all() for sweep in gap.sweeps):
            boxes = flow_boxes  # SAM 2 finds no object even on the labels, so it shows no absence.
    fit = 1 - misfit.sum(1).clip(max=1)
    signals = predicted_iou, np.where(np.isnan(agreement), fit, agreement), fit
    signal_table = np.column_stack([*signals, average(sweeps.steadiness)])
    confidence = _estimate_confidence(signal_table, distance) * is_visible
    return Estimate(boxes, confidence, weights, predicted_iou, agreement)


def _correct_sweep(
    sweep: Sweep, label: np.ndarray, next_label: np.ndarray | None, frames: range
) -> _SweepEstimate:
    """Move the sides of the masks' boxes by their offsets from the drawn boxes."""
    steps, is_visible = np.arange(len(sweep.frames)), ~np.isnan(sweep.boxes[:, 0])
    boxes = np.tile(label, (len(steps), 1))
    if is_visible.any():
        boxes = interpolate_corners(steps, steps[is_visible], sweep.boxes[is_visible])
    offsets, misfit = _compute_offsets(label, boxes[0], steps)
    weight = np.ones(len(steps))
    if next_label is None:
        offsets *= np.sqrt(_get_sides(boxes) / _get_sides(boxes[0]))
    else:
        weight = 1 - steps / steps[-1]
        if compute_box_iou(sweep.boxes[-1] + offsets[-1], next_label) > _SAME_OBJECT_IOU:
            next_offsets, _ = _compute_offsets(next_label, boxes[-1], steps[::-1])
            offsets = next_offsets + weight[:, None] * (offsets - next_offsets)
        else:
            weight *= _STRAY_WEIGHT
    steadiness = compute_box_iou(boxes, gaussian_filter1d(boxes, 1, axis=0, mode="nearest"))
    steadiness = gaussian_filter1d(steadiness, 2, mode="nearest")
    inner_boxes = boxes + np.minimum((label - boxes[0]) * _OUTWARD, 0) * _OUTWARD
    # A thin or occluded part often drops out of the mask for a frame or two.
    boxes = boxes + offsets
    boxes[1:-1] = grey_closing(boxes * _OUTWARD, (3, 1), mode="nearest")[1:-1] * _OUTWARD
    boxes[~is_visible] = np.nan
    misfits = np.tile(misfit, (len(steps), 1))
    fields = boxes, inner_boxes, weight, steps, sweep.ious, misfits, steadiness
    indices = abs(np.array(frames) - sweep.frames[0])
    return _SweepEstimate(*(field[indices] for field in fields))


def _compute_offsets(
    label: np.ndarray, mask_box: np.ndarray, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets [n, 4] at `distances` from a label, and their relative sizes [4].

    A large offset is a part that the mask lacks, and persists. Half of a small one is noise.
    """
    misfit = abs(label - mask_box) / _get_sides(label)
    persistence = 0.5 + 0.5 * (misfit / 0.15 - 0.5).clip(0, 1)
    decay = np.exp(-distances / 10)[:, None]
    return (label - mask_box) * (persistence + (1 - persistence) * decay), misfit


def _compute_weights(sweeps: _SweepEstimate, agreement: np.ndarray) -> np.ndarray:
    weights = sweeps.weight / sweeps.weight.sum(0) * ~np.isnan(sweeps.boxes[..., 0])
    # The mean of boxes on two objects is on neither.
    is_outweighed = np.arange(len(weights))[:, None] != weights.argmax(0)
    weights[is_outweighed & (agreement < _SAME_OBJECT_IOU)] = 0
    weights[:, weights.sum(0) < 2 * _STRAY_WEIGHT] = 0  # The other sweep says that it is hidden.
    return weights / weights.sum(0).clip(min=_STRAY_WEIGHT)


def _average_near_flow(
    sweep_boxes: np.ndarray, weights: np.ndarray, flow_boxes: np.ndarray
) -> np.ndarray:
    """Average `sweep_boxes` [sweeps, n, 4], favoring on each side the one nearer to the flow's.

    A mask that leaks onto a neighbor does so in one direction of time more often than in both.
    """
    sweep_boxes = np.nan_to_num(sweep_boxes)  # Those have no weight.
    deviation = abs(sweep_boxes - flow_boxes) / _get_sides(flow_boxes)
    return np.average(sweep_boxes, 0, weights[..., None] / (deviation + 0.05) ** 2)


def _blend_with_flow(
    boxes: np.ndarray, inner_boxes: np.ndarray, flow_boxes: np.ndarray, distance: np.ndarray,
    misfit: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """Use the flow near a label if it agrees, and for the sides that the mask does not reach."""
    near_weight = 0.8 * np.exp(-distance / 5) * compute_box_iou(boxes, flow_boxes) ** 4
    side_weights = (5 * (misfit - 0.06)).clip(0, 1) * np.exp(-distance / 40)[:, None]
    # The flow stands in for a part that the mask lacks, so it must not cut into the mask.
    outer_boxes = np.maximum(flow_boxes * _OUTWARD, inner_boxes * _OUTWARD) * _OUTWARD
    boxes = boxes + side_weights * (outer_boxes - boxes)
    return boxes + near_weight[:, None] * (flow_boxes - boxes)


def _estimate_confidence(signals: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Estimate the IoU from `signals` [n, 4] in 0..1, and the `distance` to the nearest label."""
    deficits = 1 - signals
    error = deficits * (1 + 2 * deficits) @ _ERROR_COEFFICIENTS + 0.03 * (
        1 - np.exp(-distance / 10)
    )
    return (1 - error).clip(_MIN_CONFIDENCE, _MAX_CONFIDENCE)


def _get_sides(boxes: np.ndarray) -> np.ndarray:
    """Return the width, height, width and height of `boxes` [..., 4]."""
    return np.tile(boxes[..., 2:] - boxes[..., :2], 2)
