import math
import subprocess
import sys

import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.prefix_tables import CLASSES, create_random_prefixes, write_scan
from vidinterp import InputError, analyze
from vidinterp.data.tables import write_table
from vidinterp.finterp.hierarchy import read_hierarchy
from vidinterp.finterp.pricing import COSTS

DANCING = {"belly dancing": "dancing", "breakdancing": "dancing"}


@mp.workdps(40)
def compute_reference_metrics(table, groups, cost):
    """Compute the curves, videos and summary from their definitions, one video at a time."""
    x_values = sorted(set(table["x"]))
    correct, optimal, first, p_predicted, video_rows = {}, {}, {}, {}, []
    for video, rows in table.groupby("video", sort=False):
        rows = {row.x: row for row in rows.itertuples()}
        correct[video], g, prices = [], {}, {}
        for x in x_values:
            row = rows[x]
            same_group = groups.get(row.label, 0) == groups.get(row.predicted, 1)
            g[x] = row.grad_norm
            if same_group and row.label != row.predicted:
                g[x] = (row.grad_norm + row.grad_norm_predicted) / 2
            if same_group or row.label == row.predicted:
                correct[video].append(x)
            p_predicted[video, x] = row.p_predicted
        for x in x_values:
            other = {"time_only": (1 + x, 2), "gradient_only": (g[x], g[1])}
            s, k = other.get(cost, (g[x] * (1 + x), 2 * g[1]))
            sigma, r = rows[x].entropy, rows[1].p_label
            d1 = (mp.log(s / k) + (r + sigma**2 / 2) * x) / (sigma * mp.sqrt(x))
            call = s * mp.ncdf(d1) - k * mp.exp(-r * x) * mp.ncdf(d1 - sigma * mp.sqrt(x))
            prices[x] = s if cost == "spot" else call
        optimal_x = optimal[video] = min(x_values, key=prices.get)
        first[video] = min(correct[video], default=math.nan)
        stays = bool(correct[video]) and all(
            x in correct[video] for x in x_values if x >= first[video]
        )
        frame, hit = rows[optimal_x].last_frame, optimal_x in correct[video]
        video_rows.append([video, rows[1].label, optimal_x, frame, first[video], hit, stays])

    def divide(numerator, videos):
        return numerator / len(videos) if videos else math.nan

    ever, at_end = [v for v in correct if correct[v]], [v for v in correct if 1 in correct[v]]
    curves = []
    for x in x_values:
        correct_at_x = [v for v in correct if x in correct[v]]
        hits, first_at_x = (
            [v for v in correct_at_x if optimal[v] == x],
            [v for v in correct_at_x if first[v] == x],
        )
        fractions = [
            (correct_at_x, correct),
            (first_at_x, ever),
            (hits, correct_at_x),
            (hits, at_end),
        ]
        fractions.append(([v for v in correct if optimal[v] == x], correct))
        means = [
            divide(sum(p_predicted[v, x] for v in group), group)
            for group in (correct_at_x, hits, first_at_x)
        ]
        curves.append([x, *(divide(len(subset), videos) for subset, videos in fractions), *means])
    summary = {
        "videos": len(correct),
        "accuracy": divide(len(at_end), correct),
        "future_correctness": divide(sum(row[-1] for row in video_rows), ever),
        "cumulative_bs_accuracy": sum(row[4] for row in curves),
        "mean_optimal_x": divide(sum(optimal[v] for v in at_end), at_end),
    }
    return curves, video_rows, summary


@pytest.mark.slow
@given(
    st.builds(create_random_prefixes, st.integers(1, 6), st.integers(1, 5), st.integers(0, 999)),
    st.sampled_from([{}, DANCING]),
    st.sampled_from(COSTS),
)
def test_analyze_matches_reference_implementation(table, groups, cost):
    table = table.sample(frac=1, random_state=0)
    table.loc[table["video"] == "v0.mp4", "label"] = "breakdancing"
    curves, videos, summary = compute_reference_metrics(table, groups, cost)
    result = analyze(table, groups or None, cost)
    np.testing.assert_allclose(result.curves.iloc[:, :9], curves, atol=1e-12)
    assert result.summary[:5].to_dict() == pytest.approx(summary, nan_ok=True)
    for table in (result.curves.drop(columns="x"), result.summary_table.drop(columns="videos")):
        for name in table.columns[: table.shape[1] // 3]:
            value, low, high = (table[name + suffix] for suffix in ("", "_low", "_high"))
            assert ((low >= 0) & (low <= value) & (value <= high)).equals(value.notna())
    columns = ["video", "label", "optimal_x", "optimal_frame", "first_correct_x"]
    expected = pd.DataFrame(videos, columns=[*columns, "correct_at_optimal", "future_correct"])
    pd.testing.assert_frame_equal(result.videos[expected.columns], expected)


@pytest.mark.parametrize("grouped", [False, True])
def test_analyze_matches_reference_curves(data, grouped):
    directory = data / "kinetics"
    result = analyze(
        directory / "reference_prefixes.csv", directory / "hierarchy.csv" if grouped else None
    )
    expected = pd.read_csv(directory / f"reference_curves{'_hierarchy' * grouped}.csv")
    pd.testing.assert_frame_equal(result.curves.iloc[:, :9], expected, rtol=0, atol=1e-9)
    if not grouped:
        assert [*result.summary[:5]] == pytest.approx([100, 0.81, 0.828, 0.963, 0.35], abs=4e-3)
        assert "81.0% (72.2 to 87.5)" in str(result)


def test_analyze_breaks_ties_early_and_gives_nan_when_none_is_correct():
    result = analyze(create_random_prefixes().assign(grad_norm=0.0, label="a", predicted="b"))
    assert (result.videos["optimal_x"] == 0.2).all()
    assert result.curves["x_accuracy"].tolist() == [0] * 5
    assert result.curves[["min_frame_accuracy", "bs_score", "bs_accuracy"]].isna().all(axis=None)
    assert result.summary.filter(regex="future|cumulative|mean").isna().tolist() == [True] * 9


def test_analyze_separates_splits():
    table = create_random_prefixes().assign(split=["train"] * 20 + ["Test"] * 35 + [None] * 5)
    result = analyze(table)
    assert result.summary["videos"].to_dict() == {"train": 4, "test": 7, "unassigned": 1}
    test_only = analyze(table[20:55].drop(columns="split"))
    pd.testing.assert_series_equal(analyze(table, split="test").summary, test_only.summary)
    assert result.summary["accuracy", "test"] == test_only.summary["accuracy"]
    for name in ("curves", "videos"):
        part = getattr(result, name).query("split == 'test'").drop(columns="split")
        pd.testing.assert_frame_equal(part.reset_index(drop=True), getattr(test_only, name))
    with pytest.raises(InputError, match="train, test"):
        analyze(table, split="val")


def test_analyze_excludes_unlabeled_videos_or_reports_agreement():
    table = create_random_prefixes()
    partly_labeled = analyze(table.assign(labelled=table.index >= 10))
    pd.testing.assert_frame_equal(partly_labeled.curves, analyze(table[10:]).curves)
    assert (len(partly_labeled.videos), len(partly_labeled.prefixes)) == (10, 60)
    assert not partly_labeled.agreement
    assert "Left out 2 videos with no label" in str(partly_labeled)
    unlabeled = analyze(table.assign(labelled=False))
    assert unlabeled.agreement
    assert "x_agreement" in str(unlabeled)
    assert "x_accuracy" not in str(unlabeled)


@pytest.mark.slow
def test_analyze_accepts_run_directory_or_file_without_torch(tmp_path):
    table = create_random_prefixes().assign(
        labelled=np.arange(60) >= 5, split=["a"] * 30 + ["b"] * 30
    )
    run = write_scan(tmp_path / "run", table)
    write_table(run.prefixes, tmp_path / "written.csv")
    table.to_csv(tmp_path / "european.csv", sep=";", decimal=",")
    for source in (run, run.path, tmp_path / "written.csv", tmp_path / "european.csv"):
        pd.testing.assert_frame_equal(analyze(source).curves, analyze(table).curves)
    code = "import sys, vidinterp; vidinterp.analyze(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, run.path], text=True).split()
    assert not {"torch", "plotly", "matplotlib"} & set(loaded)


def create_modified_prefixes(column, value, row=7):
    table = create_random_prefixes()
    table.loc[row, column] = value
    return table


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (create_random_prefixes()[:0], "no rows"),
        (create_random_prefixes().drop(columns="entropy"), "no column 'entropy'"),
        (create_random_prefixes().drop(index=7), "'v1.mp4' has no row for x = 0.6"),
        (create_random_prefixes().query("x < 1"), "stops at x = 0.8"),
        (create_modified_prefixes("x", 0.4), "row 7: video 'v1.mp4' has this x already"),
        (create_modified_prefixes("x", 60), "row 7: x is 60"),
        (create_modified_prefixes("grad_norm", np.nan), "row 7: grad_norm is nan"),
        (create_modified_prefixes("grad_norm", np.inf), "row 7: grad_norm is inf"),
        (create_modified_prefixes("entropy", -1), "row 7: entropy is -1"),
        (create_modified_prefixes("p_label", 84), "row 7: p_label is 84"),
        (create_modified_prefixes("label", "other"), "row 7: label differs"),
    ],
)
def test_analyze_raises_on_invalid_table(table, message):
    with pytest.raises(InputError, match=message):
        analyze(table)


def test_analyze_requires_predicted_gradient_only_with_hierarchy():
    table = create_random_prefixes().drop(columns="grad_norm_predicted")
    assert analyze(table).summary["videos"] == 12
    with pytest.raises(InputError, match="the column 'grad_norm_predicted'"):
        analyze(table, DANCING)
    with pytest.raises(InputError, match=r"cost .*'cheap'"):
        analyze(table, cost="cheap")


@pytest.mark.slow
def test_analyze_accepts_each_hierarchy_format(tmp_path, capsys):
    run = write_scan(tmp_path / "run", create_random_prefixes())
    (tmp_path / "h.csv").write_text(
        "Groups\nClass;Group\nBelly_Dancing;NA\nBreakDancing;na\nyoga;\n"
    )
    (tmp_path / "h.json").write_text('{"yoga": ["belly dancing", "breakdancing"]}')
    expected = analyze(run, DANCING).curves
    assert not expected.equals(analyze(run).curves)
    for hierarchy in (
        tmp_path / "h.csv",
        {"yoga": ["belly dancing", "breakdancing"]},
        tmp_path / "h.json",
        {0: 1, 1: 0, 2: 0},
        DANCING | {"yog": "a"},
    ):
        pd.testing.assert_frame_equal(analyze(run, hierarchy).curves, expected)
    assert "no class 'yog'" in capsys.readouterr().err
    for source, hierarchy, message in [
        (run, {"a": ["yoga"], "b": ["Yoga"]}, "'Yoga' is already in another group"),
        (run, {"surfing": "water"}, "no class 'surfing'"),
        (run, {0: "a", len(CLASSES): "a"}, "'4' .* 4 classes"),
        (run, {1: 0, 2: 0, 3: 1}, "may count from 1"),
        (run.prefixes, {1: 0, 2: 0}, "none of the table's classes"),
    ]:
        with pytest.raises(InputError, match=message):
            analyze(source, hierarchy)


@pytest.mark.slow
@pytest.mark.parametrize("typo", ["breakdancng", "braekdancing", "Break_Danzing", "breakdancinng"])
def test_analyze_raises_when_hierarchy_misspells_class(tmp_path, typo):
    table = create_random_prefixes()
    for source in (table, write_scan(tmp_path, table)):
        with pytest.raises(InputError, match=f"'{typo}'.*'breakdancing'"):
            analyze(source, {"dancing": ["belly dancing", typo]})


def test_read_hierarchy_accepts_similar_classes_of_another_list():
    classes = ["sit", "dive 15som", "pushup", "drying hair"]
    labels = ["hit", "dive 25som", "pullup", "dying hair", "drying hair"]
    assert read_hierarchy({"group": labels}, classes)["label"].tolist() == labels


def test_analysis_html_escapes_names():
    table = create_random_prefixes().assign(split=["<img src=x>"] * 30 + ["b"] * 30)
    for split in (None, "<img src=x>"):
        markup = analyze(table, split=split)._repr_html_()
        assert "&lt;img src=x&gt;" in markup
        assert "<img" not in markup
