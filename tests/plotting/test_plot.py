import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from vidinterp import InputError
from vidinterp.plotting.chart import Chart
from vidinterp.plotting.panels import LinePanel
from vidinterp.plotting.plotly_renderer import create_plot

X = np.array([0.5, 1])


@pytest.fixture
def plot():
    y = [np.array([0.5, np.nan]), X / 2]
    panel = LinePanel("", "Value", y, "Step", [X, X], bounds=[np.array([v / 2, v]) for v in y])
    yield create_plot(Chart(["a", r"$\broken{$ 5%"], [panel], "A footer."))
    plt.close("all")


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr("vidinterp.plotting.plotly_renderer.logger.warning", messages.append)
    return messages


def list_texts(artist):
    return [text.get_text() for text in artist.findobj(Text)]


def test_printed_figure_has_no_title_or_footer(plot):
    figure = plot.render_for_print()
    words = {text for text in list_texts(figure) if text.strip("0123456789%")}
    assert words == {"Value", "Step", *plot.chart.names}
    assert plot.caption == plot.layout.annotations[-1].text == "A footer."


@pytest.mark.parametrize(("size", "width"), [(None, 975), ("two_columns", 2025), ((2, 2), 600)])
def test_save_writes_exact_width(plot, tmp_path, size, width):
    with plt.rc_context({"savefig.bbox": "tight"}):
        plot.customize(size=size).save(tmp_path / "plot.png")
    with Image.open(tmp_path / "plot.png") as image:
        assert image.width == width


def test_customize_removes_intervals_from_both_renderers(plot):
    plain = plot.customize(title="Mine", intervals=False)
    assert plot.data[0].error_y.array
    assert (plain.data[0].error_y.array, plain.data[0].x) == (None, (0.5, 1))
    figure = plain.render_for_print()
    assert not figure.axes[0].collections
    assert plain.layout.title.text == "Mine"
    assert "Mine" in list_texts(figure)


def test_to_matplotlib_follows_rc_params(plot):
    settings = {"font.size": 13, "font.family": "serif", "lines.linewidth": 3}
    settings |= {"figure.figsize": (5, 4), "axes.prop_cycle": plt.cycler(color=["#ff0000"])}
    with plt.rc_context(settings):
        figure = plot.to_matplotlib()
        figure.canvas.draw()  # An unescaped name would fail as mathtext.
    label, (first, second) = figure.axes[0].yaxis.label, figure.axes[0].lines
    assert (label.get_fontsize(), label.get_fontfamily()) == (13, ["serif"])
    assert (first.get_linewidth(), to_hex(first.get_color())) == (3, "#ff0000")
    assert to_hex(second.get_color()) != "#ff0000"
    assert figure.get_size_inches().tolist() == [5, 4]


def test_to_matplotlib_escapes_names_for_latex(plot):
    with plt.rc_context({"text.usetex": True}):
        axes = plot.to_matplotlib(Figure().subplots()).axes[0]
    assert axes.get_legend().texts[1].get_text() == r"\$\textbackslash{}broken\{\$ 5\%"
    assert axes.yaxis.get_major_formatter()(0.5) == r"50\%"


def test_to_matplotlib_draws_into_given_axes(plot):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert plot.to_matplotlib(right) is figure
    assert (len(left.lines), len(right.lines), len(right.get_legend().texts)) == (0, 2, 2)
    for invalid in ([left, right], figure):
        with pytest.raises(InputError, match=r"ax must be .* panel \(1\)"):
            plot.to_matplotlib(invalid)


def test_plotly_edits_reach_print(plot, warnings):
    plot.update_layout(title="Mine", xaxis_title="Time").update_yaxes(range=[0.2, 0.4])
    plot.data[0].name = "Ours"
    for edited in (plot, pickle.loads(pickle.dumps(plot)), plot.customize(size="two_columns")):
        figure = edited.render_for_print()
        assert {"Mine", "Time", "Ours"} <= set(list_texts(figure))
        assert figure.axes[0].get_ylim() == (0.2, 0.4)
    assert not warnings


def test_save_names_unapplied_plotly_edits(plot, warnings, tmp_path):
    plot.data[1].line.color = "red"
    plot.update_layout(title="<b>Bold</b>")
    plot.save(tmp_path / "plot.svg")
    (message,) = warnings
    assert "data[1].line.color" in message
    assert "layout.title.text" in message


def test_removed_trace_does_not_rename_another(plot, warnings):
    plot.data = plot.data[1:]
    assert [
        text.get_text() for text in plot.render_for_print().legends[0].texts
    ] == plot.chart.names
    assert len(warnings) == 1
