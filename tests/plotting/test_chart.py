import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import font_manager

from vidinterp import InputError
from vidinterp.plotting import matplotlib_style, style
from vidinterp.plotting.chart import Chart, customize_chart
from vidinterp.plotting.matplotlib_renderer import render_chart
from vidinterp.plotting.panels import BarPanel, HeatmapPanel, LinePanel, RankingPanel, ScatterPanel
from vidinterp.plotting.plotly_renderer import create_plot

X = np.array([0.5, 1])


def create_line_chart(**options):
    panel = LinePanel("", "Value", [X, X / 2], "Step", [X, X], **options)
    return Chart(["a", "b, spot"], [panel], "", (), [["test"], ["spot"]], ["7", "9"])


def test_render_chart_numbers_scatter_points():
    x = np.array([0.1, 0.1, 0.8])
    panel = ScatterPanel("", "", [x], x=[x], point_names=[["a", "b", "$c"]])
    figure = create_plot(Chart(["series"], [panel])).render_for_print()
    labels = [(text.get_text(), text.xy[0]) for text in figure.axes[0].texts]
    assert labels == [("1 2", 0.1), ("3", 0.8)]
    assert [text.get_text() for text in figure.legends[1].texts] == ["1 a", "2 b", "3 $c"]


@pytest.mark.filterwarnings("error")
def test_export_figure_uses_fallback_font_when_glyph_is_missing(monkeypatch, tmp_path):
    # matplotlib's bundled STIX font replaces an installed Chinese one.
    (tmp_path / "broken.ttf").write_text("no font")
    paths = [str(tmp_path / "broken.ttf"), str(font_manager.findfont("STIXGeneral"))]
    monkeypatch.setattr(matplotlib_style, "_list_system_fonts", lambda: paths)
    figure = render_chart(Chart(["_Ⓐ"], [BarPanel("Ⓐ", "", [np.ones(1)], ticks={0: "Ⓑ"})]))
    matplotlib_style.export_figure(figure, "png")
    assert [text.get_text() for text in figure.legends[0].texts] == ["_Ⓐ"]


def test_get_color_never_repeats():
    colors = [style.get_color(i, b) for i in range(60) for b in (1, style.DASHED_BRIGHTNESS)]
    assert len(set(colors)) == 120
    assert tuple(colors[:14:2]) == style.PALETTE


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 12), st.integers(2, 50))
def test_error_bars_are_apart_and_nearest_to_their_own_x(series_count, step_count):
    x = np.arange(1, step_count + 1) / step_count
    series = [x] * series_count
    panel = LinePanel("", "", series, x=series, bounds=[np.array([x, x])] * series_count)
    drawn = np.array([panel.get_x(index) for index in range(series_count)])
    assert (np.diff(drawn, axis=0) > 0).all()
    assert np.abs(drawn - x).max() < 0.25 / step_count


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([[7, 3], [7, 3]], ["n", "7", "3"]),
        ([[7, 3], [9, 9]], ["n = 9", "n", "7", "3"]),
        ([[], [9, 8]], ["n", "9", "8"]),
    ],
)
def test_render_chart_writes_counts(counts, expected):
    figure = render_chart(create_line_chart(counts=[np.array(row, int) for row in counts]))
    assert [text.get_text() for text in figure.axes[0].texts] == expected


def test_heatmap_has_first_row_on_top_in_both_renderers():
    values, names = np.array([[0.25, np.nan], [0.5, 0.75]]), ["<b>", "second"]
    panel = HeatmapPanel("", "", [values], x=[X], row_names=names, value_label="Accuracy")
    plot = create_plot(Chart(["run"], [panel]))
    np.testing.assert_array_equal(np.array(plot.data[0].z, float), values)
    assert plot.layout.yaxis.ticktext == ("&lt;b&gt;", "second")
    axes, colorbar = plot.render_for_print().axes
    np.testing.assert_array_equal(axes.collections[0].get_array().filled(np.nan), values)
    assert axes.get_ylim() == plot.layout.yaxis.range == (1.5, -0.5)
    assert (colorbar.get_ylabel(), colorbar.get_ylim()) == ("Accuracy", (0, 1))


def test_ranking_has_horizontal_intervals_in_both_renderers():
    bounds = np.array([[0.25, 0.5], [0.625, 1]])
    plot = create_plot(Chart(["run"], [RankingPanel("", "", [X], bounds=[bounds], row_names="ab")]))
    assert (plot.data[0].x, plot.data[0].y) == ((0.5, 1), (0, 1))
    assert plot.data[0].error_x.arrayminus == (0.25, 0.5)
    segments = plot.render_for_print().axes[0].collections[0].get_segments()
    np.testing.assert_array_equal(segments, [[[0.25, 0], [0.625, 0]], [[0.5, 1], [1, 1]]])


def test_customize_chart_keeps_qualifiers_of_renamed_series():
    chart = create_line_chart()
    assert chart.format_legend() == ["a, test (n = 7)", "b, spot (n = 9)"]
    renamed = customize_chart(chart, ["Our test", "Spotlight"], None, None, True)
    assert renamed.format_legend() == ["Our test (n = 7)", "Spotlight, spot (n = 9)"]
    renamed = customize_chart(chart, {"a": "A", "Value": "V", "x": "X"}, None, None, True)
    assert (renamed.names[0], renamed.panels[0].y_label, renamed.panels[0].x_label) == tuple("AVX")


@pytest.mark.parametrize(
    "argument",
    [
        {"labels": ["one"]},
        {"labels": [1, 2]},
        {"labels": {"Vaule": "V"}},
        {"title": 3},
        {"size": "column"},
        {"size": 3.3},
        {"size": (800, 600)},
        {"size": (3, np.nan)},
        {"intervals": "no"},
    ],
    ids=str,
)
def test_customize_chart_raises_on_invalid_argument(argument):
    defaults = {"labels": None, "title": None, "size": None, "intervals": True}
    with pytest.raises(InputError, match=next(iter(argument))):
        customize_chart(create_line_chart(), **defaults | argument)
