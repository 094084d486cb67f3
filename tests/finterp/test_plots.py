import copy
from itertools import product

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.helpers.prefix_tables import create_random_prefixes
from vidinterp import InputError, analyze
from vidinterp.finterp.plots import plot_confidence, plot_metrics, plot_scene_or_motion
from vidinterp.finterp.prefix_table import RunMetrics, read_prefix_table
from vidinterp.plotting import matplotlib_renderer

MARKUP_NAME = r"<a href=x>$\broken{$</a>"


@pytest.fixture(scope="module")
def split_analysis():
    return analyze(create_random_prefixes().assign(split=[MARKUP_NAME] * 20 + ["test"] * 40))


def test_plot_draws_every_metric_from_the_tables():
    result = analyze(create_random_prefixes())
    traces = result.plot().data
    drawn = [trace.y for trace in traces[:9]]
    assert drawn.pop(2) == (result.summary["future_correctness"],)
    np.testing.assert_array_equal(drawn[0], result.curves["x_accuracy"])
    expected = result.curves.iloc[:, 1:9].T.where(~np.isnan(drawn))
    np.testing.assert_array_equal(drawn, expected)
    low, high = result.curves["x_accuracy_low"], result.curves["x_accuracy_high"]
    np.testing.assert_allclose(np.subtract(traces[0].y, traces[0].error_y.arrayminus), low)
    np.testing.assert_allclose(np.add(traces[0].y, traces[0].error_y.array), high)
    top = traces[2].y[0] + traces[2].error_y.array[0]
    assert top == pytest.approx(result.summary["future_correctness_high"])


def test_plot_counts_videos_and_omits_points_with_too_few():
    result = analyze(create_random_prefixes(30))
    rows = result.prefixes.query("optimal and correct").groupby("x")["p_predicted"]
    counts = rows.size().reindex(result.table.x, fill_value=0)
    assert counts.between(1, 4).any()
    assert (counts >= 5).any()
    (panel,) = result.plot(metrics="confidence_bs").chart.panels
    assert panel.counts[0].tolist() == counts.tolist()
    np.testing.assert_allclose(panel.y[0], rows.mean().reindex(counts.index).where(counts >= 5))


def test_plot_keeps_points_of_run_with_three_videos():
    (trace,) = analyze(create_random_prefixes(3)).plot(metrics="x_accuracy").data
    assert np.isfinite(trace.y).all()


def test_solid_and_dashed_series_have_different_colors(split_analysis):
    traces = plot_confidence(split_analysis.metrics_by_split).data[:4]
    assert len({trace.error_y.color for trace in traces}) == 4


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"labelled": False}, "Ours, agreement (n = 12)"),
        ({"trained_on": True}, "Ours, training metrics (n = 12)"),
        ({"trained_on": True, "split": "train"}, "Ours, train (n = 12)"),
    ],
)
def test_printed_legend_names_caveats_of_renamed_run(columns, expected):
    plot = analyze(create_random_prefixes().assign(**columns)).plot(metrics="bs_score")
    assert plot.customize("Ours").render_for_print().legends[0].texts[0].get_text() == expected


def test_plot_scene_or_motion_renders_when_no_video_is_correct():
    names = product(["real", "repeated", "shuffled"], ["", "_low", "_high"])
    classes = pd.DataFrame({"label": ["a"], **{"".join(name): 0.0 for name in names}})
    classes[["optimal_x", "optimal_x_low", "optimal_x_high"]] = np.nan
    figure = matplotlib_renderer.render_chart(plot_scene_or_motion(classes).chart)
    assert "(0 of 1)" in figure.legends[0].texts[0].get_text()


def test_plot_keeps_one_color_per_analysis_and_split(split_analysis):
    other = analyze(create_random_prefixes(steps=4).assign(labelled=False), cost="spot")
    traces = split_analysis.plot(other, metrics=["x_accuracy", "bs_score"]).data[:6]
    assert [trace.name for trace in traces[:3:2]] == [
        "table, test (n = 8)",
        "table, spot, agreement (n = 12)",
    ]
    assert (
        list(traces[0].y) == split_analysis.curves.query("split == 'test'")["x_accuracy"].tolist()
    )
    assert traces[2].x == pytest.approx((0.25, 0.5, 0.75, 1), abs=0.01)
    colors = [trace.marker.color for trace in traces]
    assert len(set(colors)) == 3
    assert colors[:3] == colors[3:]
    assert other.plot(metrics="x_accuracy").layout.yaxis.title.text == "X-agreement"
    with pytest.raises(InputError, match=r"metrics .*'speed'"):
        other.plot(metrics="speed")


def test_plot_escapes_names_and_disables_cloud_button(split_analysis, tmp_path):
    plot = split_analysis.plot(metrics="x_accuracy")
    assert not set("<>$") & set(plot.data[0].name)
    bundle = plot._repr_mimebundle_()
    assert bundle["application/vnd.plotly.v1+json"]["config"]["showSendToCloud"] is False
    assert '"showSendToCloud": false' in plot.to_html(include_plotlyjs=False)
    plot.write_html(tmp_path / "plot.html", include_plotlyjs=False)
    assert '"showSendToCloud": false' in (tmp_path / "plot.html").read_text()
    page = plot.to_html(include_plotlyjs=False, config={"scrollZoom": True})
    assert '"showSendToCloud": false' in page
    assert '"scrollZoom": true' in page


@pytest.mark.slow
def test_plot_save_writes_pdf_and_png(split_analysis, tmp_path):
    plot = copy.deepcopy(split_analysis.plot(metrics=["x_accuracy", "future_correctness"]))
    plot.save(tmp_path / "plot.pdf")
    assert b"/Type3" not in (tmp_path / "plot.pdf").read_bytes()
    (tmp_path / "plot.png").write_text("existing")
    with pytest.raises(InputError, match="exists"):
        plot.save(tmp_path / "plot.png")
    plot.save(tmp_path / "plot.png", overwrite=True)
    with Image.open(tmp_path / "plot.png") as image:
        pixels = np.asarray(image.convert("RGB"))
    for rgb in ((0, 114, 178), (213, 94, 0)):
        assert (pixels == rgb).all(axis=2).mean() > 0.003


def test_plot_metrics_draws_plain_arrays_without_intervals():
    values = np.array([0.1, 0.3, 0.2, 0.6, 0.5])
    results = {
        "run": RunMetrics(read_prefix_table(create_random_prefixes()), curve=values, bar=0.25)
    }
    plot = plot_metrics(results, {"curve": "Custom label", "bar": ""})
    line, bar = plot.data
    assert (line.x, line.y, bar.y) == ((0.2, 0.4, 0.6, 0.8, 1), tuple(values), (0.25,))
    assert matplotlib_renderer.render_chart(plot.chart).axes[0].get_ylabel() == "Custom label"
