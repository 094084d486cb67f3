"""An anchor-free box head: each grid cell predicts a center score, a box and class weights.

Actors are the local maxima of the center score (as in Zhou et al. 2019), so their boxes may
overlap. Corners are x1, y1, x2, y2 in fractions of the frame.
"""

__lazy_modules__ = ["torchvision.ops"]

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou, generalized_box_iou_loss, nms

MIN_SCORE = 0.05
_SAME_ACTOR_IOU = 0.7
_SIGMAS_PER_SIDE = 6
_CORNER_LOSS_WEIGHT = 0.25


class BoxOutputs(NamedTuple):
    center_logits: Tensor  # [..., h, w]
    corners: Tensor  # [..., h, w, 4]
    class_logits: Tensor  # [..., h, w, K], which distinguish the classes that share a clip


class BoxHead(nn.Module):
    """Maps decoder features [B, T, h, w, width] to `BoxOutputs` with leading axes [B, T]."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(width, 32, 3, padding=2, dilation=2)
        self.output = nn.Linear(32, 5 + max(class_count, 1))
        # The class logits stay at 0 unless a training clip has actors of several classes.
        nn.init.zeros_(self.output.weight)
        self.output.bias = nn.Parameter(torch.zeros_like(self.output.bias))
        nn.init.constant_(self.output.bias[0], -3)

    def forward(self, features: Tensor) -> BoxOutputs:
        hidden = self.hidden(features.flatten(0, 1).movedim(-1, 1)).relu().movedim(1, -1)
        outputs = self.output(hidden).unflatten(0, features.shape[:2])
        centers = torch.from_numpy(_get_cell_centers(*features.shape[2:4])).to(outputs)
        distances = (outputs[..., 1:5] - 1.5).sigmoid()  # from the cell to each side of the box
        corners = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], -1)
        return BoxOutputs(outputs[..., 0], corners, outputs[..., 5:])


def create_box_targets(boxes: np.ndarray, classes: np.ndarray, h: int, w: int) -> np.ndarray:
    """Return [h, w, 7] for one frame's `boxes` [n, 4] and class indices [n] (-1 if unknown).

    Each box has a Gaussian of height 1, and a cell belongs to the box whose Gaussian is highest.
    Its targets are that height, its share of the box's loss, the class index and the corners.
    """
    targets = np.zeros((h, w, 7), np.float32)
    if len(boxes):
        boxes = boxes.clip(0, 1)
        centers, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        sigmas = np.maximum(sides / _SIGMAS_PER_SIDE, [0.5 / w, 0.5 / h])
        distances = np.square((_get_cell_centers(h, w)[:, :, None] - centers) / sigmas).sum(-1)
        gaussians = np.exp((distances.min((0, 1)) - distances) / 2)  # [h, w, n]
        owners, heights = gaussians.argmax(-1), gaussians.max(-1)
        heights[heights < 1e-3] = 0  # Subnormal gradients are slow on a CPU.
        totals = np.bincount(owners.ravel(), heights.ravel()).clip(min=1)
        targets[:] = np.dstack([heights, heights / totals[owners], classes[owners], boxes[owners]])
    return targets


def compute_box_loss(
    outputs: BoxOutputs, targets: Tensor, weights: Tensor, class_targets: Tensor
) -> Tensor:
    """Compute the loss for `targets` [B, T, h, w, 7], with MGW's frame `weights` [B, T].

    `class_targets` [B, K] is positive for the classes that occur in each clip.
    """
    heights, shares, classes = targets[..., :3].unbind(-1)
    box_losses = generalized_box_iou_loss(outputs.corners, targets[..., 3:])
    is_present = class_targets[:, None, None, None] > 0
    if is_present.shape[-1]:
        is_true = classes[..., None] == torch.arange(is_present.shape[-1], device=classes.device)
        is_contested = is_present & (is_present.sum(-1, True) > 1) & (classes[..., None] >= 0)
        class_losses = _compute_bce(outputs.class_logits, is_true.float())
        box_losses = box_losses + (class_losses * is_contested).sum(-1)
    losses = _compute_bce(outputs.center_logits, heights).mean((2, 3))
    losses = losses + _CORNER_LOSS_WEIGHT * (shares * box_losses).sum((2, 3))
    return (weights * losses).sum() / weights.sum().clamp(min=1)


def mirror_clips(values: Tensor, is_mirrored: Tensor) -> Tensor:
    """Reverse the columns of `values` [B, T, h, w, ...] in the clips where `is_mirrored` [B]."""
    return values.flip(3).where(is_mirrored.view(-1, *[1] * (values.ndim - 1)), values)


def mirror_box_outputs(outputs: BoxOutputs, is_mirrored: Tensor) -> BoxOutputs:
    """Mirror the cells and their boxes in the clips where `is_mirrored` [B]."""
    center_logits, corners, class_logits = (mirror_clips(t, is_mirrored) for t in outputs)
    x1, y1, x2, y2 = corners.unbind(-1)
    mirrored = torch.stack([1 - x2, y1, 1 - x1, y2], -1)
    corners = mirrored.where(is_mirrored.view(-1, 1, 1, 1, 1), corners)
    return BoxOutputs(center_logits, corners, class_logits)


def get_box_outputs(output: object) -> BoxOutputs | None:
    """Return the `BoxOutputs` at the end of a module's `output`, if it has any."""
    return output[-1] if isinstance(output, tuple) and isinstance(output[-1], BoxOutputs) else None


def decode_boxes(
    outputs: BoxOutputs, class_probabilities: Tensor | None, size: tuple[int, int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each frame's boxes [n, 4] in pixels of `size` (width, height), and scores [n, K].

    `outputs` has one leading axis of frames, which share the `class_probabilities` [K].
    """
    for center_logits, cell_corners, class_logits in zip(*outputs, strict=True):
        is_peak = center_logits == F.max_pool2d(center_logits[None], 3, stride=1, padding=1)
        scores, corners = center_logits.sigmoid().flatten(), cell_corners.flatten(0, 1).clamp(0, 1)
        (peaks,) = torch.where(is_peak.flatten() & (scores >= MIN_SCORE))
        peaks = peaks[nms(corners[peaks], scores[peaks], _SAME_ACTOR_IOU)]
        # The mean over all cells that predict one actor is more accurate than the peak's own box.
        votes = (box_iou(corners[peaks], corners) > _SAME_ACTOR_IOU) * scores
        boxes = (F.normalize(votes, p=1) @ corners).clamp(0, 1)
        classes = class_logits.flatten(0, 1)[peaks].sigmoid()
        classes = classes if class_probabilities is None else classes * class_probabilities
        box_scores = scores[peaks, None] * F.normalize(classes, p=1)
        yield boxes.double().numpy() * np.tile(size, 2), box_scores.double().numpy()


def _get_cell_centers(h: int, w: int) -> np.ndarray:
    """Return each cell's x and y, as [h, w, 2]."""
    return np.dstack(np.meshgrid((np.arange(w) + 0.5) / w, (np.arange(h) + 0.5) / h))


def _compute_bce(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
