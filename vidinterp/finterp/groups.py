"""Metrics for each group of videos, such as a class, in a few vectorized passes."""

__lazy_modules__ = ["natsort"]

import natsort
import numpy as np
import pandas as pd

from vidinterp.errors import InputError
from vidinterp.finterp.metrics import METRIC_TITLES, Metric
from vidinterp.finterp.prefix_table import PrefixTable, RunMetrics, encode_names
from vidinterp.stats import INTERVAL_SUFFIXES, flatten_estimates
from vidinterp.utils.validation import check_choice

_RESULT_COLUMNS = {name + suffix for name in METRIC_TITLES for suffix in INTERVAL_SUFFIXES}
_RESULT_COLUMNS |= {"x", "cost", "correct", "optimal", "log_price", "optimal_x", "optimal_frame"}
_RESULT_COLUMNS |= {"first_correct_x", "correct_at_optimal", "future_correct", "correct_at_end"}


def add_group_column(table: PrefixTable, by: str) -> PrefixTable:
    """Return `table` with the column `by`, from its rows or from its run's manifest."""
    rows = table.rows.copy(deep=False)
    manifest = table.run.videos if table.run else rows
    check_choice(by, "by", dict.fromkeys(["label", *manifest.columns]))
    if by in _RESULT_COLUMNS or (table.run and by in {*table.run.columns} - {"label"}):
        raise InputError(f"by={by!r} is also a column of the results. Rename it, or pass another.")
    if by == "label":  # The spellings of one class form one group.
        rows[by] = rows[by].groupby(encode_names(rows[by])).transform("first")
    elif by not in rows:
        values = manifest.set_index("video")[by].reindex(table.final_rows["video"])
        rows[by] = values.array.repeat(len(table.x))
    indices = pd.factorize(rows[by])[0].reshape(-1, len(table.x))
    if (varies := (indices != indices[:, :1]).any(axis=1)).any():
        video = table.final_rows["video"][varies].iloc[0]
        raise InputError(f"by={by!r} must have one value per video, but {video!r} has several.")
    return table.replace_rows(rows)


def tabulate_groups(metrics: RunMetrics, by: str | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the curves and the summary of each value of the column `by`, or of all videos."""
    table = metrics.table
    if by is None:
        keys, sizes = pd.DataFrame(index=[0]), np.array([table.video_count])
        estimates = {name: metrics.estimate(name)[:, None] for name in metrics}
    else:
        values = table.final_rows[by]
        names = natsort.natsorted(values.dropna().unique(), alg=natsort.ns.FLOAT)
        # Videos without a value form the last group.
        indices = pd.Index(names).get_indexer(pd.Index(values)) % (len(names) + 1)
        _, first_videos, sizes = np.unique(indices, return_index=True, return_counts=True)
        keys = values.iloc[first_videos].to_frame().reset_index(drop=True)
        batches = _batch_groups(indices, sizes)
        estimates = {name: _estimate_groups(metric, batches) for name, metric in metrics.items()}
    curves = {name: array.reshape(3, -1) for name, array in estimates.items() if array.ndim == 3}
    summary = {name: array for name, array in estimates.items() if array.ndim == 2}
    curve_keys = keys.loc[keys.index.repeat(len(table.x))].reset_index(drop=True)
    return (
        curve_keys.join(
            pd.DataFrame({"x": np.tile(table.x, len(keys)), **flatten_estimates(curves)})
        ),
        keys.join(pd.DataFrame({"videos": sizes, **flatten_estimates(summary)})),
    )


def rank_groups(summary: pd.DataFrame) -> pd.DataFrame:
    """Sort by mean optimal instant, and then by falling AUC. Groups without an instant are last."""
    # Rounded, so that equal means tie whatever their order of summation.
    order = np.lexsort([-summary["x_accuracy_auc"].round(9), summary["mean_optimal_x"].round(9)])
    return summary.iloc[order]


def _batch_groups(indices: np.ndarray, sizes: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return batches of (group indices, their video indices [rows, groups] padded with -1).

    The sizes in a batch are within a factor of 2, so padding at most doubles the work.
    """
    order, starts = np.argsort(indices, kind="stable"), sizes.cumsum() - sizes
    exponents, batches = np.frexp(sizes)[1], []
    for exponent in np.unique(exponents):
        groups = np.flatnonzero(exponents == exponent)
        offsets = np.arange(sizes[groups].max())[:, None]
        videos = order.take(starts[groups] + offsets, mode="clip")
        batches.append((groups, np.where(offsets < sizes[groups], videos, -1)))
    return batches


def _estimate_groups(metric: Metric, batches: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return the value and bounds of `metric` for each group, [3, groups] or [3, groups, steps]."""
    # Index -1 selects an appended video, which counts in neither the numerator nor the denominator.
    arrays = np.broadcast_arrays(metric.terms, metric.denominator)
    terms, denominator = (np.concatenate([array, np.zeros_like(array[:1])]) for array in arrays)
    parts = [metric.estimator(terms[videos], denominator[videos]) for _, videos in batches]
    order = np.concatenate([groups for groups, _ in batches]).argsort()
    return np.concatenate(parts, axis=1)[:, order]
