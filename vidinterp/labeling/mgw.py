"""The loss weight of a frame: max-Gaussian (MGW) in its distance to a label, or a confidence."""

import numpy as np
from numpy.typing import ArrayLike

from vidinterp.errors import InputError

__all__ = ["compute_label_distance", "mgw_weights"]

DEFAULT_SIGMA = 1.3
WEIGHTS = ("gaussian", "confidence")  # the values of every `weight` parameter
_MAX_FRAME_COUNT = 10_000_000


def compute_label_distance(frames: ArrayLike, labeled_frames: ArrayLike) -> np.ndarray:
    """Compute d, the distance in frames from each frame to the nearest labeled frame.

    Args:
        frames: Frame indices, `[n]`.
        labeled_frames: The indices of the labeled frames, in any order.

    Returns:
        Float distances, `[n]`. They are infinite if `labeled_frames` is empty.
    """
    frames = np.asarray(frames)
    bounds = np.concatenate([[-np.inf], np.sort(labeled_frames), [np.inf]])
    upper = np.searchsorted(bounds, frames)
    return np.minimum(frames - bounds[upper - 1], bounds[upper] - frames)


def mgw_weights(
    n_frames: int, labelled: ArrayLike, sigma: float = DEFAULT_SIGMA, stride: int = 1
) -> np.ndarray:
    """Compute w = exp(-d² / 2σ²), where d is a frame's distance to the nearest label in clip steps.

    Args:
        n_frames: The number of frames in the video.
        labelled: The indices of the labeled frames. They may lie outside the video.
        sigma: The width σ. 0 weights only the labeled frames, and `inf` all frames equally.
        stride: The frames per clip step. The weights of a clip are `w[start::stride]`.

    Returns:
        Float weights, `[n_frames]`. They are 0 if `labelled` is empty.

    Raises:
        InputError: If a number is out of range, or `labelled` is not a list of indices.

    Example:
        >>> vi.mgw_weights(4, [1], sigma=1).round(2)
        array([0.61, 1.  , 0.61, 0.14])
    """
    if n_frames > _MAX_FRAME_COUNT:
        raise InputError(f"n_frames={n_frames} is over the limit of {_MAX_FRAME_COUNT:,}.")
    if not sigma >= 0:
        raise InputError(f"sigma must be 0 or more, got {sigma!r}.")
    if not stride > 0:
        raise InputError(f"stride must be positive, got {stride!r}.")
    labelled = np.asarray(list(labelled) if isinstance(labelled, set) else labelled)
    if labelled.dtype == bool or labelled.ndim != 1:
        raise InputError("labelled must be a list of frame indices. For a mask, use flatnonzero.")
    d = compute_label_distance(np.arange(n_frames), labelled) / stride
    if sigma == 0 or not len(labelled):
        return (d == 0).astype(float)
    return np.exp(-0.5 * (d / sigma) ** 2)


def compute_confidence_weights(
    frames: ArrayLike, confidence: ArrayLike, gaussian_weights: np.ndarray
) -> np.ndarray:
    """Compute each frame's weight as the lowest `confidence` of its propagated objects.

    `frames` and `confidence` have an entry per object and frame. A frame without an entry has no
    tracked object, and keeps its value in `gaussian_weights` [frame_count].
    """
    weights = np.full(len(gaussian_weights), np.nan)
    np.fmin.at(weights, np.asarray(frames, int), np.asarray(confidence, float))
    return np.where(np.isnan(weights), gaussian_weights, weights)


def compute_tracked_weights(
    gaussian_weights: np.ndarray,
    labeled_frames: np.ndarray,
    frames: ArrayLike,
    confidence: ArrayLike,
    weight: str,
) -> np.ndarray:
    """Compute each frame's loss weight for a `weight` in WEIGHTS, given the objects' `confidence`.

    A lost object may still be visible, so its frame has weight 0 unless it is a labeled frame.
    """
    weights = compute_confidence_weights(frames, confidence, gaussian_weights)
    if weight == "gaussian":
        weights = gaussian_weights * (weights > 0)
    weights[labeled_frames] = 1
    return weights
