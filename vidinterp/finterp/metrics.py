"""Finterp's six metrics and its confidence curves, as functions of plain arrays.

Arrays are [videos, steps], with x increasing to 1 along the steps. Each metric divides one sum
over videos by another, and returns both as a `Metric`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vidinterp import stats
from vidinterp.errors import InputError

__all__ = ["Metric", "compute_summary", "mark_first_correct", "mark_optimal_instant"]
__all__ += ["compute_future_correctness", "compute_min_frame_accuracy", "compute_x_accuracy"]
__all__ += ["compute_bs_accuracy", "compute_bs_optimal_frames", "compute_bs_score"]
__all__ += ["compute_confidence", "compute_top5_accuracy", "compute_x_accuracy_auc"]

TOP_K = 5
METRIC_TITLES = {
    "x_accuracy": "X-accuracy",
    "min_frame_accuracy": "Min-frame accuracy",
    "future_correctness": "Future correctness",
    "bs_score": "Black-Scholes score",
    "bs_accuracy": "Black-Scholes accuracy",
    "bs_optimal_frames": "Black-Scholes optimal frames",
    "confidence_correct": "Confidence when correct",
    "confidence_bs": "Confidence at the optimal instant",
    "confidence_min_frame": "Confidence when first correct",
    "videos": "Videos",
    "accuracy": "Accuracy",
    "cumulative_bs_accuracy": "Cumulative Black-Scholes accuracy",
    "mean_optimal_x": "Mean optimal instant",
    "mean_first_correct_x": "Mean first correct instant",
    "x_accuracy_auc": "X-accuracy AUC",
    "top5_accuracy": "Top-5 accuracy",
    "x_top5_accuracy": "Top-5 x-accuracy",
}
# The y-axis label of each metric that can be plotted.
METRIC_DESCRIPTIONS = {
    "x_accuracy": "Correct at x, of all videos",
    "min_frame_accuracy": "First correct at x, of ever correct",
    "future_correctness": "Stay correct, of ever correct",
    "bs_score": "Optimal at x, of correct at x",
    "bs_accuracy": "Optimal and correct, of correct at end",
    "bs_optimal_frames": "Optimal at x, of all videos",
    **{name: "Mean top probability" for name in METRIC_TITLES if name.startswith("confidence")},
}
# A misclassified video has a large strike and so an early instant. A comparison therefore
# restricts these metrics to the videos that both runs classify correctly.
INSTANT_METRICS = ("mean_optimal_x", "mean_first_correct_x")
EARLINESS_METRICS = (*INSTANT_METRICS, "min_frame_accuracy", "bs_optimal_frames")


@dataclass(frozen=True, repr=False, eq=False)
class Metric:
    """Σ `terms` / Σ `denominator`, summed over videos. NumPy converts it to its `value`.

    Attributes:
        terms: Each video's contribution to the numerator, [videos] or [videos, steps].
        denominator: A mask of the videos to divide by, which broadcasts to `terms`.
        estimator: The function that computes the interval from those two.
    """

    terms: np.ndarray
    denominator: ArrayLike
    estimator: Callable[..., stats.Estimate] = stats.estimate_proportion

    @property
    def value(self) -> np.ndarray:
        """A scalar or [steps]. It is NaN where the denominator is empty."""
        video_count = stats.compute_denominator(self.denominator, self.terms.shape)
        return self.terms.sum(axis=0) / video_count

    def estimate(self) -> stats.Estimate:
        """Return the value with its 95% interval."""
        return self.estimator(self.terms, self.denominator)

    def __getitem__(self, videos: np.ndarray) -> "Metric":
        denominator = np.broadcast_to(self.denominator, self.terms.shape)
        return Metric(self.terms[videos], denominator[videos], self.estimator)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.value, dtype)

    def __repr__(self) -> str:
        return f"Metric(value={self.value.round(4)})"


def compute_x_accuracy(correct: ArrayLike) -> Metric:
    """Return the curve (videos correct at x) / (all videos).

    Args:
        correct: bool [videos, steps], true where the prediction is correct.
    """
    (correct,) = _check_masks(correct=correct)
    return Metric(correct, denominator=True)


def compute_x_accuracy_auc(x: ArrayLike, correct: ArrayLike) -> Metric:
    """Return the area under x-accuracy, Σ (x_k − x_(k−1))·x-accuracy(x_k) with x_0 = 0.

    Args:
        x: The observed fraction of the video, [steps].
        correct: bool [videos, steps], true where the prediction is correct.
    """
    (correct,) = _check_masks(correct=correct)
    return compute_mean(correct @ np.diff(x, prepend=0), np.ones(len(correct), bool))


def compute_top5_accuracy(label_rank: ArrayLike) -> Metric:
    """Return (videos whose label has one of the five highest logits) / (all videos).

    Args:
        label_rank: From 1. [videos, steps] gives a curve, and [videos] one value.
    """
    return Metric(np.asarray(label_rank) <= TOP_K, denominator=True)


def compute_min_frame_accuracy(correct: ArrayLike) -> Metric:
    """Return the curve (videos first correct at x) / (videos correct at some x).

    Args:
        correct: bool [videos, steps], true where the prediction is correct.
    """
    (correct,) = _check_masks(correct=correct)
    return Metric(mark_first_correct(correct), denominator=correct.any(axis=1, keepdims=True))


def compute_future_correctness(correct: ArrayLike) -> Metric:
    """Return (videos that stay correct once they are) / (videos correct at some x).

    Args:
        correct: bool [videos, steps], true where the prediction is correct.
    """
    (correct,) = _check_masks(correct=correct)
    ever_correct = correct.any(axis=1)
    turns_incorrect = (correct[:, :-1] & ~correct[:, 1:]).any(axis=1)
    return Metric(ever_correct & ~turns_incorrect, denominator=ever_correct)


def compute_bs_score(correct: ArrayLike, optimal: ArrayLike) -> Metric:
    """Return the curve (videos optimal and correct at x) / (videos correct at x).

    Args:
        correct: bool [videos, steps], true where the prediction is correct.
        optimal: bool [videos, steps], true at each video's optimal instant.
    """
    correct, optimal = _check_masks(correct=correct, optimal=optimal)
    return Metric(optimal & correct, denominator=correct)


def compute_bs_accuracy(correct: ArrayLike, optimal: ArrayLike) -> Metric:
    """Return the curve (videos optimal and correct at x) / (videos correct at x = 1).

    Args:
        correct: bool [videos, steps], true where the prediction is correct.
        optimal: bool [videos, steps], true at each video's optimal instant.
    """
    correct, optimal = _check_masks(correct=correct, optimal=optimal)
    return Metric(optimal & correct, denominator=correct[:, -1:], estimator=stats.estimate_ratio)


def compute_bs_optimal_frames(optimal: ArrayLike) -> Metric:
    """Return the curve (videos optimal at x) / (all videos).

    Args:
        optimal: bool [videos, steps], true at each video's optimal instant.
    """
    (optimal,) = _check_masks(optimal=optimal)
    return Metric(optimal, denominator=True)


def compute_confidence(p_predicted: ArrayLike, among: ArrayLike) -> Metric:
    """Return the curve of the predicted class's mean probability over a set of videos.

    Args:
        p_predicted: [videos, steps].
        among: bool [videos, steps], true for the videos to average at each x.
    """
    return compute_mean(np.asarray(p_predicted), _check_masks(among=among)[0])


def compute_summary(x: ArrayLike, correct: ArrayLike, optimal: ArrayLike) -> dict[str, Metric]:
    """Return the single-valued metrics of `Analysis.summary` that need no logits, by name.

    Args:
        x: The observed fraction of the video, [steps].
        correct: bool [videos, steps], true where the prediction is correct.
        optimal: bool [videos, steps], true at each video's optimal instant.
    """
    x, (correct, optimal) = np.asarray(x), _check_masks(correct=correct, optimal=optimal)
    at_end, at_optimal = correct[:, -1], (optimal & correct).any(axis=1)
    return {
        "accuracy": Metric(at_end, denominator=True),
        "future_correctness": compute_future_correctness(correct),
        "cumulative_bs_accuracy": Metric(at_optimal, at_end, stats.estimate_ratio),
        "mean_optimal_x": compute_mean(x[optimal.argmax(axis=1)], at_end, minimum=x[0]),
        "x_accuracy_auc": compute_x_accuracy_auc(x, correct),
    }


def compute_curves(
    correct: np.ndarray, optimal: np.ndarray, p_predicted: np.ndarray
) -> dict[str, Metric]:
    """Compute the metrics that have a value for each x."""
    return {
        "x_accuracy": compute_x_accuracy(correct),
        "min_frame_accuracy": compute_min_frame_accuracy(correct),
        "bs_score": compute_bs_score(correct, optimal),
        "bs_accuracy": compute_bs_accuracy(correct, optimal),
        "bs_optimal_frames": compute_bs_optimal_frames(optimal),
        "confidence_correct": compute_confidence(p_predicted, correct),
        "confidence_bs": compute_confidence(p_predicted, optimal & correct),
        "confidence_min_frame": compute_confidence(p_predicted, mark_first_correct(correct)),
    }


def compute_mean(values: np.ndarray, among: np.ndarray, minimum: float = 0) -> Metric:
    """Average `values`, which range from `minimum` to 1, over the videos in the mask `among`."""
    return Metric(values * among, among, partial(stats.estimate_mean, bounds=(minimum, 1)))


def mark_optimal_instant(log_price: ArrayLike) -> np.ndarray:
    """Return a mask of each video's lowest price, the earliest on a tie.

    Args:
        log_price: [videos, steps], or [steps] for one video.
    """
    return np.arange(np.shape(log_price)[-1]) == np.asarray(log_price).argmin(-1, keepdims=True)


def mark_first_correct(correct: ArrayLike) -> np.ndarray:
    """Return a mask of each video's first correct prediction, if it has one.

    Args:
        correct: bool [videos, steps], true where the prediction is correct.
    """
    (correct,) = _check_masks(correct=correct)
    return correct & (correct.cumsum(axis=1) == 1)


def get_metric_title(metric: str, agreement: bool = False) -> str:
    """Return a metric's display name. With `agreement`, there are no labels and so no accuracy."""
    title = METRIC_TITLES.get(metric, metric)
    if agreement:
        return title.replace("accuracy", "agreement").replace("Accuracy", "Agreement")
    return title


def _check_masks(**masks: ArrayLike) -> list[np.ndarray]:
    """Return `masks` as boolean arrays of one shape [videos, steps]. 0 and 1 are accepted."""
    arrays = [np.asarray(mask) for mask in masks.values()]
    for name, array in zip(masks, arrays, strict=True):
        is_boolean = array.dtype == bool or np.isin(array, (0, 1)).all()
        if not is_boolean or array.ndim != 2 or array.shape != arrays[0].shape:
            expected = list(arrays[0].shape) if arrays[0].ndim == 2 else "[videos, steps]"
            actual = f"{array.dtype} {list(array.shape)}"
            raise InputError(f"{name} must be a boolean array {expected}, got {actual}.")
    return [array.astype(bool, copy=False) for array in arrays]
