from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.helpers.study_tables import create_random_results
from vidinterp.apps.notebook import Page, published
from vidinterp.labeling.studies.plots import (
    build_class_table,
    build_comparison_table,
    describe_map_versions,
    plot_areas,
    plot_budgets,
    plot_differences,
    select_last_round,
)
from vidinterp.labeling.studies.statistics import find_contrast
from vidinterp.plotting import matplotlib_renderer


@pytest.fixture(scope="module")
def results():
    return create_random_results([{"strategy": ["apu", "random", "videos"]}, {"budgets": "100%"}])


def test_plot_budgets_draws_same_intervals_in_both_renderers(results):
    contrasts = {"a": find_contrast(results, "strategy", ["random", "apu"])}
    plot = plot_budgets(contrasts, ["mask_iou"], {"a": results})
    (axes,) = matplotlib_renderer.render_chart(plot.chart).axes
    for trace, bars, name in zip(plot.data, axes.collections, ["random", "apu"], strict=True):
        seeds = results.query(f"strategy == '{name}' and budget < 1").groupby("budget")["mask_iou"]
        expected = np.array([stats.ttest_1samp(v, 0).confidence_interval() for _, v in seeds])
        y, margin = np.array(trace.y), np.array(trace.error_y.array)
        np.testing.assert_allclose(np.stack([y - margin, y + margin], 1), expected)
        np.testing.assert_allclose(np.array(bars.get_segments())[..., 1], expected)
        np.testing.assert_allclose(trace.x, [0.03, 0.06, 0.09], atol=0.003)
        assert axes.get_ylim()[0] < expected.min() < expected.max() < axes.get_ylim()[1]
    assert axes.figure.legends[0].texts[-1].get_text() == "all frames labelled"
    assert plot.layout.shapes[0].y0 == pytest.approx(
        results.query("budget == 1")["mask_iou"].mean()
    )


def test_plots_keep_strategy_colors_across_studies(results):
    other = create_random_results({"strategy": ["random", "entropy"], "budgets": "5%"}, seeds=1)
    order = ["random", "entropy", "apu"]
    contrasts = {
        n: find_contrast(t, "strategy", order) for n, t in {"a": results, "$b$": other}.items()
    }
    plot = plot_differences(contrasts, ["mask_iou"])
    assert [(t.name, len(t.y)) for t in plot.data] == [
        *[("APU", 3), ("Entropy", 0)],
        *[("APU", 0), ("Entropy", 1)],
    ]
    single_study = plot_budgets({"a": contrasts["a"]}, ["mask_iou"], {"a": results})
    assert (
        plot.data[0].marker.color
        == single_study.data[1].marker.color
        != single_study.data[0].marker.color
    )
    assert [axes.get_title() for axes in plot.render_for_print().axes] == ["a", "$b$"]


def test_describe_map_versions_names_old_study_beside_new_one():
    old, new = SimpleNamespace(measures_version=1), SimpleNamespace(measures_version=2)
    assert describe_map_versions({"a": old, "b": old}) == describe_map_versions({"a": new}) == []
    assert describe_map_versions({"a": new, "b": old})[0].startswith("The mAP of b ranks")


def test_plot_areas_orders_groups_by_size(results):
    sizes = [("large", 5), ("small", 2)]
    parts = [results.assign(area=a, videos=n, mask_iou=results["budget"] * n) for a, n in sizes]
    plot = plot_areas(
        {"a": find_contrast(select_last_round(pd.concat(parts)), "strategy", ["random", "apu"])},
        ["mask_iou"],
    )
    assert plot.layout.xaxis.ticktext == ("small<br>(2)", "large<br>(5)")
    assert plot.data[1].y == pytest.approx((0.18, 0.45))


def test_build_comparison_table_lists_paper_map_under_hit_rates(results):
    contrasts = {"a": find_contrast(results, "strategy", ["videos", "apu"])}
    table = build_comparison_table(
        contrasts, published("labeling").query("table in [9, 10]")
    ).text.set_index(["Source", "Labelled", "Strategy"])
    paper_rows = table.loc["the paper's mAP, J-HMDB", "9%", "Whole videos"].dropna()
    assert paper_rows.to_dict() == {"Video hit rate@0.5": "57.3", "Frame hit rate@0.5": "58.9"}
    means = results.query("budget == 0.09").groupby("strategy")["mask_iou"].mean() * 100
    study_row = table.loc["ours, a", "9%", "APU"]
    assert study_row["Mask IoU"].startswith(f"{means['apu']:.1f} ± ")
    assert study_row["Paired gain"].startswith(f"{means['apu'] - means['videos']:+.1f} ± ")


def test_comparison_table_saves_fractions_as_csv_and_text_as_latex(results, tmp_path):
    contrasts = {"a": find_contrast(results, "strategy", ["videos", "apu"])}
    Page(tmp_path).table(
        "t", build_comparison_table(contrasts, published("labeling").query("table in [9, 10]")), ""
    )
    table = pd.read_csv(tmp_path / "tables/t.csv", index_col=["Source", "Labelled", "Strategy"])
    assert (table.dtypes == "float64").all()
    assert table.loc["the paper's mAP, J-HMDB", 0.09, "APU"]["Video hit rate@0.5"] == 0.7401
    seeds = results.query("budget == 0.09").pivot(index="seed", columns="strategy")["mask_iou"]
    low, high = stats.ttest_rel(seeds["apu"], seeds["videos"]).confidence_interval()
    gain, margin = table.loc["ours, a", 0.09, "APU"][["Paired gain", "Paired gain margin"]]
    assert (gain - margin, gain + margin) == pytest.approx((low, high), abs=1e-12)
    assert rf"{100 * gain:+.1f} $\pm$ {100 * margin:.1f}" in (tmp_path / "tables/t.tex").read_text()


def test_build_class_table_adds_paper_only_for_its_classes():
    rounds = create_random_results({"strategy": ["apu", "apu_local"]}, seeds=2)
    rows = select_last_round(pd.concat([rounds.assign(label="catch"), rounds.assign(label="clap")]))
    picks = pd.concat([rounds.assign(label="catch")] * 2 + [rounds.assign(label="clap")[:1]] * 2)
    picks = pd.concat([picks, picks[:1].assign(seed=2)])  # a seed that is not finished
    paper_rows = published("labeling-by-class")
    numbers, table = (
        part.set_index("Class")
        for part in build_class_table(find_contrast(rows, "strategy"), picks, paper_rows)
    )
    assert table[["Frames, global", "Frames, local"]].to_numpy().tolist() == [[6, 6], [1, 0]]
    assert table["Paper's frames, global"].tolist() == [155, 382]
    last = rounds.query("round == 3 and strategy == 'apu'")["frame_hit_rate@0.5"].mean()
    assert table.loc["clap", "Frame hits, global"] == round(100 * last)
    assert numbers.loc["clap", "Frame hits, global"] == pytest.approx(last)
    other = build_class_table(
        find_contrast(rows, "strategy"), picks, paper_rows.query("label != 'clap'")
    )
    assert not other.text.columns.str.contains("Paper").any()
