import numpy as np
import pytest
import scipy.stats

from vidinterp import stats
from vidinterp.finterp import metrics
from vidinterp.finterp.comparison import estimate_metric_difference
from vidinterp.utils.formatting import format_estimate


def create_masks(*counts):
    """Create two masks from the video counts in both, only the first, only the second, neither."""
    return np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], counts, axis=0).astype(bool).T


@pytest.mark.parametrize(("k", "n"), [(0, 1), (1, 1), (0, 20), (3, 7), (87, 100), (265, 265)])
def test_estimate_proportion_matches_scipy(k, n):
    actual = stats.estimate_proportion(*create_masks(k, 2, n - k, 3))
    assert actual == pytest.approx(
        (k / n, *scipy.stats.binomtest(k, n).proportion_ci(method="wilson"))
    )
    assert 0 <= actual.low <= actual.value <= actual.high <= 1


def test_estimate_mean_and_difference_match_scipy():
    a, b = np.random.default_rng(0).random((2, 60))
    among = np.arange(60) < 40
    expected = scipy.stats.ttest_1samp(a[among], 0).confidence_interval()
    assert stats.estimate_mean(a, among)[1:] == pytest.approx(expected)
    expected = scipy.stats.ttest_rel(a, b).confidence_interval()
    assert stats.estimate_difference((a, True), (b, True))[1:] == pytest.approx(expected)
    assert stats.estimate_mean(a - b, bounds=(-1, 1))[1:] == pytest.approx(expected)


def test_estimate_mean_has_minimum_width():
    wilson = scipy.stats.binomtest(0, 12).proportion_ci(method="wilson")
    assert stats.estimate_mean(np.zeros(12)) == pytest.approx((0, *wilson))
    assert stats.estimate_mean(np.zeros(12), bounds=(-1, 1)).low == pytest.approx(-wilson.high)
    assert stats.estimate_mean(np.array([0.3])) == (0.3, 0, 1)


def test_estimate_median_matches_sign_test():
    values = np.random.default_rng(0).lognormal(size=41)
    expected = scipy.stats.quantile_test(values).confidence_interval()
    assert stats.estimate_median(values) == (np.median(values), *expected)
    assert np.isnan(stats.estimate_median(values[:5])[1:]).all()


@pytest.mark.parametrize("size", [15, 150])
def test_intervals_have_nominal_coverage(size):
    rng = np.random.default_rng(0)
    x = np.arange(1, 6) / 5
    correct = rng.random((3000, 1)) < rng.normal(0.5 + x / 3, 0.15, (2, 3000, 5))
    optimal = metrics.mark_optimal_instant(rng.random((6000, 5)) + x / 2).reshape(2, -1, 5)
    old, new = (
        metrics.compute_summary(x, c, o) | metrics.compute_curves(c, o, rng.beta(5, 1, c.shape))
        for c, o in zip(correct, optimal, strict=True)
    )
    draws = rng.integers(3000, size=(size, 600))
    for name, metric in old.items():
        sample, other = metric[draws], new[name][draws]
        for truth, actual in [
            (metric.value, sample.estimate()),
            (new[name].value - metric.value, estimate_metric_difference(name, sample, other)),
        ]:
            is_covered = ((actual.low <= truth) & (truth <= actual.high))[~np.isnan(actual.value)]
            assert is_covered.mean() > 0.92, name
            # Intervals that are simply wide must not pass.
            assert is_covered.mean() < 0.98 or size == 15 or name.startswith("confidence"), name


@pytest.mark.parametrize("videos", [0, 3])
def test_estimates_are_nan_when_denominator_is_empty(videos):
    numerator, empty_mask = np.ones(videos, bool), np.zeros(videos, bool)
    actual = [
        f(numerator, empty_mask)
        for f in (stats.estimate_proportion, stats.estimate_ratio, stats.estimate_mean)
    ]
    assert np.isnan(
        [*actual, stats.estimate_difference((numerator, empty_mask), (numerator, True))]
    ).all()


def test_estimate_ratio_and_difference_match_bootstrap():
    rng = np.random.default_rng(1)
    numerator, denominator = create_masks(250, 150, 50, 150)
    other_numerator, other_denominator = (
        column ^ (rng.random(600) < 0.1) for column in (numerator, denominator)
    )
    draws = rng.integers(600, size=(4000, 600))
    first, second = (
        k[draws].sum(1) / n[draws].sum(1)
        for k, n in ((numerator, denominator), (other_numerator, other_denominator))
    )
    expected = (400 / 300, *np.quantile(first, [0.025, 0.975]))
    assert stats.estimate_ratio(numerator, denominator) == pytest.approx(expected, abs=0.01)
    actual = stats.estimate_difference(
        (numerator, denominator), (other_numerator, other_denominator), maximum=2
    )
    assert actual[1:] == pytest.approx(np.quantile(first - second, [0.025, 0.975]), abs=0.01)


def test_format_estimate_omits_interval_wider_than_one():
    one, many = (stats.estimate_ratio(*create_masks(n, 0, 0, 0)) for n in (1, 30))
    assert format_estimate(*one) == "100.0% (too few videos)"
    assert " to " in format_estimate(*many)
    assert format_estimate(0, -1, 1, is_difference=True) == "+0.0 (-100.0 to +100.0)"


def test_compute_t_margin_matches_scipy():
    values = np.random.default_rng(0).random(5)
    high = scipy.stats.ttest_1samp(values, 0).confidence_interval().high
    margins = stats.compute_t_margin(np.full(2, scipy.stats.sem(values)), np.array([5, 1]))
    assert margins == pytest.approx([high - values.mean(), np.nan], nan_ok=True)
