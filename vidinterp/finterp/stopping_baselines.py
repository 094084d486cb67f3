"""`compare_stopping`: the calibrated rule and its baselines, evaluated on held-out videos."""

import numpy as np
import pandas as pd

from vidinterp import stats
from vidinterp.data.tables import TableSource
from vidinterp.errors import InputError
from vidinterp.finterp import stopping
from vidinterp.finterp.analysis import format_title
from vidinterp.finterp.costs import price_prefixes
from vidinterp.finterp.prefix_table import PrefixTable, read_prefix_table
from vidinterp.finterp.splits import describe_split
from vidinterp.runs.base import Run
from vidinterp.utils.validation import check_seed

MIN_EVALUATION_VIDEO_COUNT = 10


def compare_stopping(
    run_or_prefixes: Run | TableSource, risk: float = 0.05, split: str | None = None, seed: int = 0
) -> pd.DataFrame:
    """Tune six stopping methods on half of the videos, and evaluate them on the rest.

    Args:
        run_or_prefixes: A scan, its directory, or a prefixes table.
        risk: As in `calibrate_stopping`. More than half of the videos tune if it needs them.
        split: As in `calibrate_stopping`.
        seed: The seed of the random partition.

    Returns:
        A row per `method`, with 95% intervals: `accuracy`; `earliness`, the mean of 1 − x over the
        videos correct at x = 1; their `harmonic_mean`; and `disagreement` with the whole video.

    Raises:
        InputError: There are too few videos for `risk`, or only training videos.

    Example:
        >>> vi.compare_stopping("demo/runs/finterp", risk=0.1)
    """
    return evaluate_stopping_methods(
        read_prefix_table(run_or_prefixes), risk, split, check_seed(seed)
    )


def evaluate_stopping_methods(
    table: PrefixTable, risk: float, split: str | None, seed: int = 0
) -> pd.DataFrame:
    """Run `compare_stopping` on a parsed table."""
    required_count = stopping.compute_min_video_count(risk)
    table, split = stopping.select_calibration_videos(table, split)
    table = price_prefixes(table.drop_unlabeled())
    x, video_count = table.x, table.video_count
    if video_count < required_count + MIN_EVALUATION_VIDEO_COUNT:
        raise InputError(
            f"A risk of {100 * risk:g}% needs {required_count:,} videos to calibrate on and "
            f"{MIN_EVALUATION_VIDEO_COUNT} more to evaluate on, and {describe_split(split)} has "
            f"{video_count:,}."
        )
    order = np.random.default_rng(seed).permutation(video_count)
    tune, test = np.split(order, [max(required_count, video_count // 2)])
    predicted, p = stopping.get_predictions(table)
    correct, differs = table.get_array("correct"), predicted != predicted[:, -1:]

    rules = {
        "Calibrated rule": stopping.learn_then_test(predicted[tune], p[tune], risk),
        "Threshold with patience": _tune_earliest_rule(predicted[tune], p[tune], x, risk),
    }
    earliest_step = int(np.argmax(differs[tune].mean(axis=0) <= risk))
    fixed = {"Fixed fraction": earliest_step, "First prefix": 0, "Whole video": len(x) - 1}
    methods = {name: stopping.apply_rule(predicted[test], p[test], *rules[name]) for name in rules}
    methods[format_title("Finterp", table, None)] = table.get_array("optimal")[test].argmax(axis=1)
    methods |= {name: np.full(len(test), step) for name, step in fixed.items()}
    steps = np.column_stack(list(methods.values()))  # [videos, methods]
    # Each of these is [value, low, high] by method.
    accuracy = np.array(stats.estimate_proportion(correct[test[:, None], steps]))
    earliness = np.array(stats.estimate_mean(1 - x[steps], correct[test, -1:], (0, 1 - x[0])))
    disagreement = np.array(stats.estimate_proportion(differs[test[:, None], steps]))
    # These values do not depend on the sample.
    earliness[:, -len(fixed) :], disagreement[:, -1] = 1 - x[list(fixed.values())], 0
    measures = {
        "agreement" if table.is_agreement else "accuracy": accuracy,
        "earliness": earliness,
        # It increases with both, so their bounds bound it whatever their correlation.
        "harmonic_mean": 2 * accuracy * earliness / np.maximum(accuracy + earliness, 1e-12),
        "disagreement": disagreement,
    }
    sizes = {"tuned_on": len(tune), "videos": len(test)}
    return pd.DataFrame({"method": list(methods), **sizes, **stats.flatten_estimates(measures)})


def _tune_earliest_rule(
    predicted: np.ndarray, p: np.ndarray, x: np.ndarray, risk: float
) -> tuple[float, int]:
    """Return the earliest (threshold, patience) whose empirical risk is within `risk`."""
    differs, patiences = predicted != predicted[:, -1:], np.arange(1, len(x) + 1)
    candidates = []
    for threshold in np.quantile(p, np.linspace(0, 1, 21)):
        streak = stopping.count_streaks(predicted, p >= threshold)
        total_x = stopping.sum_at_stop(np.broadcast_to(x, p.shape), streak, patiences)
        allowed = np.flatnonzero(stopping.sum_at_stop(differs, streak, patiences) <= risk * len(p))
        candidates += [(total_x[i], threshold, int(patiences[i])) for i in allowed]
    return min(candidates)[1:]
