"""Closed-form 95% confidence intervals.

Videos are the sample and lie along the first axis of each array. Further axes are kept. With an
empty denominator, the value and its interval are NaN.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import bdtr, stdtrit

__all__ = ["Estimate", "compute_t_margin", "estimate_mean", "estimate_median"]

Z_95 = 1.959963984540054  # The 97.5% quantile of the standard normal distribution.
INTERVAL_SUFFIXES = ("", "_low", "_high")  # Of the columns that hold a value and its bounds.
type Quotient = tuple[np.ndarray, ArrayLike]  # (terms, denominator): Σ terms / Σ denominator.


class Estimate(NamedTuple):
    """A `value`, and the bounds `low` and `high` of its 95% interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate_proportion(successes: np.ndarray, among: ArrayLike = True) -> Estimate:
    """Estimate the proportion of `successes` in the mask `among`, with Wilson's interval."""
    success_count = np.sum(successes & np.asarray(among), axis=0)
    return _estimate_wilson(success_count, compute_denominator(among, successes.shape), Z_95)


def estimate_ratio(numerator: np.ndarray, denominator: np.ndarray) -> Estimate:
    """Estimate the ratio of two masks' counts, which can exceed 1.

    Bonett and Price's interval for paired proportions is a quotient of two Wilson intervals, each
    narrowed by the gain from pairing.
    """
    k, m = numerator.sum(axis=0), compute_denominator(denominator, numerator.shape)
    n = compute_denominator(numerator | denominator, numerator.shape)
    paired = np.sqrt(((numerator ^ denominator).sum(axis=0) + 2) / ((k + 1) * (m + 1)))
    unpaired = sum(np.sqrt(1 / (count + 1) - 1 / (n + 2)) for count in (k, m))
    top, bottom = (_estimate_wilson(count, n, Z_95 * paired / unpaired) for count in (k, m))
    return Estimate(k / m, top.low / bottom.high, top.high / bottom.low)


def estimate_mean(
    values: np.ndarray, among: ArrayLike = True, bounds: tuple[float, float] = (0, 1)
) -> Estimate:
    """Return a mean over videos, with Student's interval.

    Args:
        values: [videos, ...]. For a paired difference, pass `a - b` and `bounds=(-1, 1)`.
        among: A mask of the values to average.
        bounds: The range that the values can take. It sets the interval's minimum width.
    """
    value, influence, n = _compute_influence(values * among, among)
    return _estimate_student(value, influence, n, bounds, unsampled_shift=1)


def estimate_median(values: np.ndarray) -> Estimate:
    """Return a median over videos, with the sign test's interval, which needs six videos.

    Args:
        values: [videos, ...].
    """
    n, missing = len(values), np.full(values.shape[1:], np.nan)
    rank = np.sum(bdtr(np.arange(n), n, 0.5) <= 0.025)
    bounds = np.sort(values, axis=0)[[rank - 1, n - rank]] if rank else (missing, missing)
    return Estimate(np.median(values, axis=0) if n else missing, *bounds)


def estimate_difference(
    first: Quotient, second: Quotient, maximum: ArrayLike = 1, unsampled_shift: float = 1
) -> Estimate:
    """Estimate `first` − `second` on the same videos, by the delta method.

    Each ranges from 0 to `maximum`. For `unsampled_shift`, see `_estimate_student`.
    """
    a, influence_a, n_a = _compute_influence(*first)
    b, influence_b, n_b = _compute_influence(*second)
    n, bounds = np.minimum(n_a, n_b), (-np.asarray(maximum), maximum)
    return _estimate_student(a - b, influence_a - influence_b, n, bounds, unsampled_shift)


def estimate_rank_correlation(pairs: pd.DataFrame) -> tuple[float, float, float]:
    """Estimate Spearman's correlation of two columns, with Bonett and Wright's interval."""
    # Rounded, so that equal means tie whatever their order of summation.
    r, n = float(pairs.round(9).corr("spearman").to_numpy()[0, 1]), len(pairs)
    margin = Z_95 * np.sqrt((1 + r**2 / 2) / (n - 3)) if n > 3 else np.inf
    # At ±1 the interval would have no width. Swapping two adjacent ranks gives the next value.
    limit = max(1 - 12 / max(n**3 - n, 1), 0)
    fisher_z = np.arctanh(np.clip(r, -limit, limit))
    low, high = np.tanh([fisher_z - margin, fisher_z + margin])
    return r, min(low, r), max(high, r)


def compute_t_margin(
    standard_error: np.ndarray | pd.Series, sample_count: np.ndarray | pd.Series
) -> np.ndarray:
    """Return the half-width of Student's interval, which is NaN for a single sample.

    Args:
        standard_error: Of each mean.
        sample_count: The number of values in each mean.
    """
    return stdtrit(np.asarray(sample_count) - 1, 0.975) * np.asarray(standard_error)


def flatten_estimates(estimates: Mapping[str, Estimate | np.ndarray]) -> dict[str, np.ndarray]:
    """Return table columns: every value by name, then each `NAME_low` and `NAME_high`."""
    items = estimates.items()
    bounds = {name + INTERVAL_SUFFIXES[i]: estimate[i] for name, estimate in items for i in (1, 2)}
    return {name: estimate[0] for name, estimate in items} | bounds


def compute_denominator(mask: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Count the videos in `mask`, broadcast to `shape`. A count of 0 becomes NaN."""
    count = np.broadcast_to(mask, shape).sum(axis=0)
    return np.where(count > 0, count, np.nan)


def _estimate_wilson(k: np.ndarray, n: np.ndarray, z: np.ndarray | float) -> Estimate:
    center, margin = k + z**2 / 2, z * np.sqrt(k * (n - k) / n + z**2 / 4)
    low, high = (center - margin) / (n + z**2), (center + margin) / (n + z**2)
    # Rounding must not put a proportion of 0 or 1 outside its interval.
    return Estimate(k / n, np.clip(low, 0, k / n), np.clip(high, k / n, 1))


def _compute_influence(terms: np.ndarray, denominator: ArrayLike) -> tuple[np.ndarray, ...]:
    """Return Σ terms / Σ denominator, each video's influence value, and Σ denominator."""
    n = compute_denominator(denominator, terms.shape)
    value = terms.sum(axis=0) / n
    return value, (terms - value * denominator) / n, n


def _estimate_student(
    value: np.ndarray, influence: np.ndarray, n: np.ndarray, bounds: tuple, unsampled_shift: float
) -> Estimate:
    """Return Student's interval, with a minimum width for when all `n` videos agree.

    By Wilson's interval, a sample can miss a fraction of the population. The minimum width allows
    for that fraction lying `unsampled_shift` of the way from `value` to one of its `bounds`.
    """
    minimum, maximum = bounds
    standard_error = np.sqrt((influence**2).sum(axis=0) * n / np.maximum(n - 1, 1))
    margin = np.where(n == 1, np.inf, compute_t_margin(standard_error, n))
    unsampled = unsampled_shift * Z_95**2 / (n + Z_95**2)
    low = np.maximum(np.minimum(value - margin, value + unsampled * (minimum - value)), minimum)
    high = np.minimum(np.maximum(value + margin, value + unsampled * (maximum - value)), maximum)
    return Estimate(value, np.fmin(low, value), np.fmax(high, value))  # `value` has rounding error.
