import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.prefix_tables import create_random_prefixes
from vidinterp.finterp import metrics
from vidinterp.finterp.pricing import compute_log_price

CORRECT = [[1, 1, 1], [0, 1, 1], [1, 0, 1], [0, 1, 0], [0, 0, 0]]
OPTIMAL = [[1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 1, 0], [1, 0, 0]]
CASES = {
    "x_accuracy": ([CORRECT], [2 / 5, 3 / 5, 3 / 5]),
    "min_frame_accuracy": ([CORRECT], [2 / 4, 2 / 4, 0]),
    "future_correctness": ([CORRECT], 2 / 4),
    "bs_score": ([CORRECT, OPTIMAL], [1 / 2, 2 / 3, 0]),
    "bs_accuracy": ([CORRECT, OPTIMAL], [1 / 3, 2 / 3, 0]),
    "bs_optimal_frames": ([OPTIMAL], [2 / 5, 3 / 5, 0]),
}


@pytest.mark.parametrize("convert", [list, pd.DataFrame, lambda rows: np.array(rows, bool)])
@pytest.mark.parametrize("name", CASES)
def test_metric_matches_manual_count(name, convert):
    arguments, expected = CASES[name]
    metric = getattr(metrics, f"compute_{name}")(*map(convert, arguments))
    for actual in (metric, metric.value, metric.estimate().value):
        np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("name", CASES)
def test_analyze_calls_metric_function(name, monkeypatch):
    shape = (12,) if name == "future_correctness" else (12, 5)
    constant = metrics.Metric(np.ones(shape, bool), denominator=True)
    monkeypatch.setattr(metrics, f"compute_{name}", lambda *_: constant)
    result = vi.analyze(create_random_prefixes())
    assert np.all((result.summary if len(shape) == 1 else result.curves)[name] == 1)


@pytest.mark.parametrize(
    ("correct", "optimal", "message"),
    [
        ([1, 0, 1], OPTIMAL, r"correct .* \[3\]"),
        (np.full((5, 3), 0.5), OPTIMAL, "correct .* float64"),
        (CORRECT, [0, 1, 1, 1, 0], r"optimal .* \[5, 3\], got .* \[5\]"),
        (CORRECT, [[1, 0, 0]], r"optimal .* \[1, 3\]"),
    ],
)
def test_metric_raises_on_invalid_mask(correct, optimal, message):
    with pytest.raises(vi.InputError, match=message):
        metrics.compute_bs_score(correct, optimal)


def test_optimal_instant_of_one_video_matches_analyze():
    table = create_random_prefixes(1)
    log_price = compute_log_price(*(table[c] for c in ("x", "grad_norm", "entropy", "p_label")))
    expected = vi.analyze(table).prefixes
    np.testing.assert_array_equal(log_price, expected["log_price"])
    np.testing.assert_array_equal(metrics.mark_optimal_instant(log_price), expected["optimal"])
