"""Cost functions, and the cost of a table without gradient norms."""

import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.prefix_tables import create_random_prefixes, write_probes, write_scan

TABLE = create_random_prefixes(30)
WITHOUT_GRADIENTS = TABLE.assign(grad_norm=np.nan, grad_norm_predicted=np.nan)
DANCES = {"belly dancing": "dance", "breakdancing": "dance"}


def entropy_and_time(rows):
    return rows["entropy"] + rows["x"]


def test_cost_function_selects_its_minimum_and_is_named():
    result = vi.analyze(TABLE, cost=entropy_and_time)
    lowest = entropy_and_time(TABLE).groupby(TABLE["video"], sort=False).idxmin()
    assert result.videos["optimal_x"].tolist() == TABLE["x"][lowest].tolist()
    assert result.name == "table, entropy_and_time"
    reordered = vi.analyze(TABLE, cost=lambda rows: entropy_and_time(rows.sort_values("entropy")))
    pd.testing.assert_series_equal(reordered.summary, result.summary)
    assert set(reordered.curves["cost"]) == {"custom"}


def test_cost_function_cannot_change_the_table():
    def overwrite_columns(rows):
        rows.loc[:, ["p_predicted", "correct"]] = 0.0, False
        return rows["grad_norm"] * (1 + rows["x"])

    expected = vi.analyze(TABLE, cost="spot").curves.drop(columns="cost")
    actual = vi.analyze(TABLE, cost=overwrite_columns).curves.drop(columns="cost")
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (lambda rows: 1.0, r"150 rows, got the shape \[\]"),
        (lambda rows: None, "NoneType"),
        (lambda rows: rows["video"], "Series"),
        (lambda rows: rows["x"].where(rows.index != 6), "NaN for 'v1.mp4' at x = 0.4"),
        (lambda rows: rows.sort_values("x", inplace=True) or rows["x"].to_numpy(), "in place"),
        (3, "or a function, got 3"),
    ],
)
@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_analyze_raises_on_invalid_cost(cost, message):
    with pytest.raises(vi.InputError, match=message):
        vi.analyze(TABLE, cost=cost)


@pytest.mark.parametrize("hierarchy", [None, DANCES])
def test_table_without_gradients_uses_time_only(hierarchy):
    expected = vi.analyze(TABLE, hierarchy, "time_only")
    for table in (WITHOUT_GRADIENTS, WITHOUT_GRADIENTS.dropna(axis=1)):
        result = vi.analyze(table, hierarchy)
        for name in ("curves", "videos", "summary_table"):
            pd.testing.assert_frame_equal(getattr(result, name), getattr(expected, name))
            assert set(getattr(result, name)["cost"]) == {"time_only"}
        assert "time_only" in result.notes[-1]
    assert not expected.notes


@pytest.mark.parametrize("cost", ["black_scholes", "gradient_only", "spot"])
def test_cost_with_gradients_raises_without_them(cost):
    with pytest.raises(vi.InputError, match=f"'{cost}' needs the column 'grad_norm'"):
        vi.analyze(WITHOUT_GRADIENTS, cost=cost)
    with pytest.raises(vi.InputError, match="hierarchy needs the column 'grad_norm_predicted'"):
        vi.analyze(TABLE.drop(columns="grad_norm_predicted"), DANCES, cost)


def test_compare_uses_time_only_for_all_when_one_run_has_no_gradients():
    result = vi.compare({"full": TABLE, "logits": WITHOUT_GRADIENTS})
    assert (result.videos["optimal_x"] == result.videos["baseline_optimal_x"]).all()
    for table in (result.summary, result.curves, result.classes, result.videos):
        assert set(table["cost"]) == {"time_only"}
    assert "logits against full, time_only" in repr(result)
    with pytest.raises(vi.InputError, match="grad_norm"):
        vi.compare(TABLE, WITHOUT_GRADIENTS, cost="black_scholes")


@pytest.mark.slow
def test_stopping_and_probes_name_time_only(tmp_path):
    run = write_probes(write_scan(tmp_path / "run", WITHOUT_GRADIENTS))
    assert "Finterp, time_only" in set(vi.compare_stopping(run, risk=0.2)["method"])
    probes = vi.scene_or_motion(run)
    assert {*probes.classes["cost"], *probes.summary["cost"]} == {"time_only"}
    for result in (probes, vi.analyze(run), vi.compare(run, TABLE)):
        assert all("time_only" in terms for terms in result.plot().chart.qualifiers)
