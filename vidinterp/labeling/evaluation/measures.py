"""Average precision, hit rates and their intervals, over weighted videos.

`weights` [videos, samples] says how often each video occurs in each sample. A column of ones is the
whole set, one of zeros and ones is a subset, and a multinomial one is a bootstrap sample.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from vidinterp.labeling.evaluation.detections import (
    ALL_THRESHOLDS,
    COCO_THRESHOLDS,
    IOU_THRESHOLDS,
    Ranking,
)
from vidinterp.stats import Z_95, compute_t_margin
from vidinterp.utils.formatting import format_percent

THRESHOLD_NAMES = [*map(str, IOU_THRESHOLDS), "0.5:0.95"]
_BOOTSTRAP_BATCHES, _BOOTSTRAP_BATCH_SIZE = 8, 25


class BoxScores(NamedTuple):
    """The results against true boxes that every measure is computed from."""

    frames: pd.DataFrame  # `video, step, label, intersection, union`: annotated frames, by label
    actors: pd.DataFrame  # `video, class_index, label, is_correct`: the true tracks
    rankings: dict[str, dict[int, Ranking]]  # by measure and class


def compute_box_measures(scores: BoxScores, weights: np.ndarray) -> pd.DataFrame:
    """Return a row for each sample, with a column for each measure."""
    frames, actors = scores.frames.drop_duplicates("step"), scores.actors
    iou = _average(_compute_iou(frames), frames["video"].to_numpy(), weights)
    accuracy = _average(actors[["is_correct"]].to_numpy(), actors["video"].to_numpy(), weights)
    tables = [pd.DataFrame(np.hstack([iou, accuracy]), columns=["mask_iou", "class_accuracy"])]
    precisions: dict[int, np.ndarray] = {}  # With one class a box, two measures share a ranking.
    for name, rankings in scores.rankings.items():
        for ranking in rankings.values():
            if id(ranking) not in precisions:
                precisions[id(ranking)] = compute_average_precision(ranking, weights)
        tables.append(_average_classes(name, (precisions[id(r)] for r in rankings.values())))
    return pd.concat([*tables, compute_hit_rates(scores.frames, weights)], axis=1)


def compute_average_precision(ranking: Ranking, weights: np.ndarray) -> np.ndarray:
    """Return the all-point interpolated AP [samples, thresholds], which is NaN without truth."""
    detection_weights, sums = weights.take(ranking.videos, axis=0), []
    detection_counts = np.maximum(detection_weights.cumsum(axis=0), 1)
    for is_true_positive in ranking.is_true_positive.T:
        ranks = np.flatnonzero(is_true_positive)
        hits = detection_weights.take(ranks, axis=0)
        precision = hits.cumsum(axis=0) / detection_counts.take(ranks, axis=0)
        sums.append((np.maximum.accumulate(precision[::-1], axis=0) * hits[::-1]).sum(axis=0))
    true_counts = np.bincount(ranking.true_videos, minlength=len(weights)) @ weights
    return (np.array(sums) / np.where(true_counts > 0, true_counts, np.nan)).T


def compute_hit_rates(frames: pd.DataFrame, weights: np.ndarray) -> pd.DataFrame:
    """Return the fraction of a label's frames, and videos, whose mask IoU reaches a threshold."""
    volumes = frames.groupby(["label", "video"], as_index=False)[["intersection", "union"]].sum()
    tables = []
    for name, table in ("frame_hit_rate", frames), ("video_hit_rate", volumes):
        is_hit, videos = _compute_iou(table) >= ALL_THRESHOLDS, table["video"].to_numpy()
        groups = table.groupby("label").indices.values()
        by_label = (_average(is_hit[rows], videos[rows], weights) for rows in groups)
        tables.append(_average_classes(name, by_label))
    return pd.concat(tables, axis=1)


def estimate_intervals(
    compute_measures: Callable[[np.ndarray], pd.DataFrame], video_count: int
) -> pd.DataFrame:
    """Return `value, low, high` by measure: Student's 95% interval from the bootstrap's deviation.

    As in `stats.estimate_mean`, it allows for the fraction of videos that a sample can miss.
    """
    n, rng = video_count, np.random.default_rng(0)
    batches = rng.multinomial(n, np.full(n, 1 / n), (_BOOTSTRAP_BATCHES, _BOOTSTRAP_BATCH_SIZE))
    deviation = pd.concat(compute_measures(batch.T.astype(float)) for batch in batches).std()
    margin = compute_t_margin(deviation * np.sqrt(n / (n - 1)), np.array(n)) if n > 1 else 1
    value, unsampled = compute_measures(np.ones((n, 1))).iloc[0], Z_95**2 / (n + Z_95**2)
    low = value - np.maximum(margin, unsampled * value)
    high = value + np.maximum(margin, unsampled * (1 - value))
    table = pd.DataFrame({"value": value, "low": low, "high": high})
    return table.clip(0, 1).rename_axis("measure")


def format_thresholds(summary: pd.Series) -> str:
    """Format the `MEASURE@THRESHOLD` values of `summary`, with a row for each measure."""
    names = dict.fromkeys(key.partition("@")[0] for key in summary.index if "@" in key)
    values = [[summary[f"{name}@{threshold}"] for threshold in THRESHOLD_NAMES] for name in names]
    table = pd.DataFrame(values, list(names), pd.Index(THRESHOLD_NAMES, name="IoU"))
    return table.to_string(float_format=format_percent, col_space=7)


def _compute_iou(counts: pd.DataFrame) -> np.ndarray:
    """Return the IoU [n, 1] of pixel counts, which is 0 for an empty union."""
    return (counts["intersection"].to_numpy() / np.maximum(counts["union"].to_numpy(), 1))[:, None]


def _average(values: np.ndarray, videos: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each sample's mean of the rows of `values`, which is NaN if it has none of them."""
    row_weights = weights.take(videos, axis=0).T
    counts = row_weights.sum(axis=1, keepdims=True)
    return row_weights @ values.astype(float) / np.where(counts > 0, counts, np.nan)


def _average_classes(name: str, by_class: Iterable[np.ndarray]) -> pd.DataFrame:
    """Average arrays [samples, ALL_THRESHOLDS] that are not NaN, into the reported columns."""
    means = np.ma.masked_invalid(list(by_class)).mean(axis=0).filled(np.nan)
    coco_mean = means[:, np.isin(ALL_THRESHOLDS, COCO_THRESHOLDS)].mean(axis=1)
    values = np.column_stack([means[:, np.isin(ALL_THRESHOLDS, IOU_THRESHOLDS)], coco_mean])
    return pd.DataFrame(values, columns=[f"{name}@{threshold}" for threshold in THRESHOLD_NAMES])
