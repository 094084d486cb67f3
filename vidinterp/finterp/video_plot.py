"""The figure of one video: each prefix's last frame, above each run's curves."""

import textwrap
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from vidinterp.finterp.plots import X_LABEL
from vidinterp.finterp.prefixes import add_last_frames
from vidinterp.plotting.matplotlib_renderer import FIGURE_WIDTH, draw_filmstrip
from vidinterp.plotting.matplotlib_style import apply_style
from vidinterp.plotting.style import get_color, get_marker
from vidinterp.video.reader import Video

__all__ = ["plot_video"]

_MAX_FRAME_COUNT = 10
_AXIS_LABELS = {
    "p_label": "Probability of the label",
    "grad_norm": "Gradient norm, log₁₀ G",
    "log_price": "Price, ln C",
}


@apply_style
def plot_video(rows: Mapping[str, pd.DataFrame], run: str, video: Video | None) -> Figure:
    """Return a figure of one video's label probability, gradient norm and price against x.

    Args:
        rows: The video's rows of each run's `Analysis.prefixes`. Empty for a run that lacks it.
        run: The run whose predictions label the frames.
        video: The source of the frames, or None to omit them.
    """
    aspect = 0 if video is None else min(video.height / video.width, 1.8)
    strip_height = aspect * FIGURE_WIDTH / _MAX_FRAME_COUNT
    height = 2.1 + (strip_height and strip_height + 0.5)
    # A manual layout, in inches: matplotlib's layout engines are slow on images, and can fail.
    figure = Figure((FIGURE_WIDTH, height))
    if video is not None:
        steps = np.linspace(0, len(rows[run]) - 1, _MAX_FRAME_COUNT).round().astype(int)
        axes = figure.add_axes((0.005, 2.15 / height, 0.99, strip_height / height))
        shown = add_last_frames(rows[run], len(video)).iloc[np.unique(steps)]
        _draw_frames(axes, video, shown, list(rows).index(run))
    tables = {name: table for name, table in rows.items() if len(table)}
    columns = [c for c in _AXIS_LABELS if any(t[c].notna().any() for t in tables.values())]
    margins = {"left": 0.085, "right": 0.985, "bottom": 0.4 / height, "top": 1.75 / height}
    grid = figure.add_gridspec(1, len(columns), wspace=0.13 * len(columns), **margins)
    for index, column in enumerate(columns):
        axes = figure.add_subplot(grid[index])
        lines = [_draw_curve(axes, tables[name], column, list(rows).index(name)) for name in tables]
    names = [_format_name(name, table) for name, table in tables.items()]
    figure.legend(lines, names, loc="upper center", ncols=len(names), borderaxespad=0.2)
    return figure


def _format_name(run: str, rows: pd.DataFrame) -> str:
    """Return `run`, with its cost if that is not the default, and with any caveat on the label."""
    row = rows.iloc[0]
    terms = [row.get("cost"), not row["labelled"] and "agreement"]
    terms.append(row.get("trained_on") and "training video")
    return ", ".join([run, *(term for term in terms if isinstance(term, str))])


def _draw_frames(axes: Axes, video: Video, rows: pd.DataFrame, style_index: int) -> None:
    titles = [f"{row.x:.0%}{', optimal' * row.optimal}" for row in rows.itertuples()]
    offsets = draw_filmstrip(axes, video.frames(rows["last_frame"]), titles)
    for left, row in zip(offsets, rows.itertuples(), strict=True):
        prediction = f"{'✓' if row.correct else '✗'} {row.predicted}"
        text = textwrap.fill(prediction, 14, max_lines=2, placeholder="…")
        position = left + video.width / 2, 1.07 * video.height
        axes.text(*position, text, size=6, ha="center", va="top")
        if row.optimal:
            style: dict = {"fill": False, "ec": get_color(style_index), "lw": 2, "clip_on": False}
            axes.add_patch(Rectangle((left, 0), video.width, video.height, **style))


def _draw_curve(axes: Axes, rows: pd.DataFrame, column: str, style_index: int) -> Line2D:
    """Draw `column`, with hollow markers at incorrect predictions and a ring at the optimum."""
    with np.errstate(divide="ignore"):
        y = np.log10(rows[column]) if column == "grad_norm" else rows[column]
    y = y.clip(lower=y[np.isfinite(y)].min())  # The log of 0 is drawn at the lowest finite value.
    x, incorrect, optimal = rows["x"], ~rows["correct"], rows["optimal"]
    marker = get_marker(style_index)[1]
    style: dict = {"color": get_color(style_index), "clip_on": False}
    (line,) = axes.plot(x, y, marker=marker, ms=3, **style)
    axes.plot(x[incorrect], y[incorrect], marker, ms=3, markerfacecolor="white", **style)
    axes.plot(x[optimal], y[optimal], "o", ms=9, fillstyle="none", **style)
    axes.set(xlabel=X_LABEL, ylabel=_AXIS_LABELS[column], xlim=(0, 1.04), xticks=[0, 0.5, 1])
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if column == "p_label":
        axes.set_ylim(0, 1.05)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return line
