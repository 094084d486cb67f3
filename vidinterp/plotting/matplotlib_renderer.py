"""Rendering charts with matplotlib. Sizes and colors follow the current rcParams."""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams, rcParamsDefault
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from vidinterp.plotting import panels, style
from vidinterp.plotting.chart import WIDTHS, Chart
from vidinterp.plotting.matplotlib_style import escape_text
from vidinterp.plotting.panels import BarPanel, BasePanel, HeatmapPanel, RowPanel, ScatterPanel

FIGURE_WIDTH = WIDTHS["two_columns"]
_THUMBNAIL_WIDTH = 320  # pixels; a PDF stores every pixel of an image
_MAX_PLOT_HEIGHT = 7  # inches, before the legend
_MAX_ROW_NAME_LENGTH = 32
_CHARACTER_WIDTH, _LINE_HEIGHT = 0.56, 1.25  # relative to the font size
_SMALL_TEXT = 0.75  # the size of counts and point numbers, relative to the font size
_DASHED_LINE: dict[str, Any] = {"linestyle": "--", "markerfacecolor": "white"}
_REFERENCE_LINE: dict[str, Any] = {"linestyle": ":", "linewidth": 0.8}
_ANNOTATION: dict[str, Any] = {"ha": "center", "textcoords": "offset points"}
_COMPACT_LEGEND: dict[str, Any] = {"columnspacing": 1.2, "handletextpad": 0.5, "borderpad": 0.2}


def render_chart(chart: Chart, create_figure: Callable[..., Figure] = Figure) -> Figure:
    """Render `chart` as a grid of axes, with a legend above."""
    row_count, column_count = chart.shape
    width, line_length = chart.width, _count_characters(chart.width, "legend.fontsize")
    # The no-break spaces keep "(n = 100)" on one line.
    names = [name.replace("n = ", "n\xa0=\xa0") for name in _list_legend_names(chart)]
    names = [textwrap.fill(name, max(line_length - 6, 10)).replace("\xa0", " ") for name in names]
    legend_columns = max(1, line_length // (max(map(len, names)) + 7))
    key_columns = max(1, line_length // (max(map(len, chart.point_key), default=0) + 2))
    line_count = math.ceil(sum(name.count("\n") + 1 for name in names) / legend_columns)
    line_count += math.ceil(len(chart.point_key) / key_columns) + 2 * bool(chart.title)
    panel_height = max(_get_height(panel, width / column_count) for panel in chart.panels)
    height = min(row_count * panel_height, _MAX_PLOT_HEIGHT)
    height += line_count * 1.5 * _get_font_size("legend.fontsize") / 72
    size = chart.size if isinstance(chart.size, tuple | list) else (width, height)
    figure = create_figure(figsize=size, layout="constrained")
    grid = [figure.add_subplot(*chart.shape, index + 1) for index in range(len(chart.panels))]
    handles = draw_panels(chart, grid, (size[0] / column_count, size[1] / row_count))
    for index, (axes, panel) in enumerate(zip(grid, chart.panels, strict=True)):
        # A label that a neighbor repeats would only take space from the data.
        if index % column_count and chart.panels[index - 1].y_label == panel.y_label:
            axes.set_ylabel("")
        if any(
            p.x_label == panel.x_label for p in chart.panels[index + column_count :: column_count]
        ):
            axes.set_xlabel("")
    options: dict[str, Any] = {"ncols": legend_columns, "loc": "outside upper center"}
    options |= _COMPACT_LEGEND
    # A suptitle would overlap the legend, because the layout engine gives both the same margin.
    title = escape_text(textwrap.fill(chart.title, _count_characters(width, "figure.titlesize")))
    options |= {"title": title, "title_fontsize": rcParams["figure.titlesize"]}
    figure.legend(handles, [*map(escape_text, names)], **options)
    if key := [*map(escape_text, chart.point_key)]:
        options = {"ncols": key_columns, "loc": "outside lower center", "columnspacing": 1}
        blanks = [Line2D([], [], linestyle="")] * len(key)
        figure.legend(blanks, key, **options, handlelength=0, handletextpad=0)
    return figure


def render_into_axes(chart: Chart, grid: Sequence[Axes]) -> None:
    """Draw each panel of `chart` into one of `grid`, with the legend and title in the first."""
    box = grid[0].get_window_extent().transformed(grid[0].figure.dpi_scale_trans.inverted())
    handles = draw_panels(chart, grid, (box.width + 0.6, box.height + 0.5))
    key = chart.point_key
    if line_legend := grid[0].get_legend():
        grid[0].add_artist(line_legend).set_clip_on(False)  # `legend` would replace it.
    handles += [Line2D([], [], linestyle="")] * len(key)
    grid[0].legend(handles, [*map(escape_text, _list_legend_names(chart) + key)], **_COMPACT_LEGEND)
    if chart.title:
        title = "\n".join(filter(None, [escape_text(chart.title), grid[0].get_title()]))
        grid[0].title.set_text(title)


def draw_panels(chart: Chart, grid: Sequence[Axes], size: tuple[float, float]) -> list[Artist]:
    """Draw each panel in about `size` inches, and return the legend handles."""
    handles = []
    for axes, panel in zip(grid, chart.panels, strict=True):
        handles.append([_draw_series(axes, panel, i, chart) for i in range(len(panel.y))])
        padding = _draw_counts(axes, panel, chart, size[0] - 0.75)
        if panel.line_names:
            padding = _draw_line_legend(axes, panel.line_names, padding)
        _format_axes(axes, panel, size[0], size[1] - padding / 72)
        axes.set_title(escape_text(panel.title), pad=padding + rcParams["axes.titlepad"])
        _number_points(axes, panel, len(chart.point_key))
    # Of several kinds of panel, a curve shows the marker as well as the color.
    series = next((h for h in handles if isinstance(h[0], Line2D)), handles[0])[: len(chart.names)]
    reference = Line2D([], [], color=rcParams["text.color"], **_REFERENCE_LINE)
    return series + [reference] * (len(_list_legend_names(chart)) - len(series))


def draw_filmstrip(axes: Axes, frames: np.ndarray, titles: Iterable[str] = ()) -> np.ndarray:
    """Draw `frames` [n, height, width, 3] in a row, and return their left edges in pixels.

    Separate axes for each frame would take several times as long to draw.
    """
    frame_count, height, width, _ = frames.shape
    left_edges, step = 1.06 * width * np.arange(frame_count), max(1, width // _THUMBNAIL_WIDTH)
    for left, frame in zip(left_edges, frames, strict=True):
        axes.imshow(frame[::step, ::step], extent=(left, left + width, height, 0))
    for left, title in zip(left_edges, titles, strict=False):
        axes.annotate(title, (left + width / 2, 0), (0, 3), size="small", **_ANNOTATION)
    axes.set(xlim=(0, left_edges[-1] + width), ylim=(height, 0))
    axes.set_axis_off()
    return left_edges


def _list_legend_names(chart: Chart) -> list[str]:
    references = (name for panel in chart.panels for name in panel.reference_lines if name)
    return [*chart.format_legend(), *dict.fromkeys(references)]


def _get_font_size(key: Any = "font.size") -> float:
    return FontProperties(size=rcParams[key]).get_size_in_points()


def _count_characters(inches: float, font_size_key: str) -> int:
    """Estimate the number of characters that fit in a line of `inches`."""
    return max(int(72 * inches / (_CHARACTER_WIDTH * _get_font_size(font_size_key))), 8)


def _get_height(panel: BasePanel, width: float) -> float:
    """Return the height in inches of a panel of `width`, with its labels."""
    line_height = _LINE_HEIGHT * _get_font_size() / 72
    if isinstance(panel, RowPanel):
        return max(0.55 + line_height * min(len(panel.row_names), 30), 1.5)
    count_rows = sum(len(counts) > 0 for counts in panel.counts)
    line_count = bool(panel.title) + bool(panel.line_names) + _SMALL_TEXT * count_rows
    return min(1.05 + 0.28 * width, 2.4) + line_count * line_height


def _get_color(chart: Chart, series_index: int) -> Any:
    """Return a series' color, from the user's color cycle if they have set one."""
    brightness = 1 if series_index < len(chart.names) else style.DASHED_BRIGHTNESS
    style_index, cycle = chart.get_style_index(series_index), rcParams["axes.prop_cycle"]
    colors = cycle.by_key().get("color", []) if cycle != rcParamsDefault["axes.prop_cycle"] else []
    if style_index < len(colors):
        return tuple(brightness * channel for channel in to_rgb(colors[style_index]))
    return style.get_color(style_index, brightness)


def _draw_series(axes: Axes, panel: BasePanel, index: int, chart: Chart) -> Artist:
    """Draw one series with its error bars, and return its legend handle."""
    y, color = panel.y[index], _get_color(chart, index)
    if isinstance(panel, HeatmapPanel):
        _draw_heatmap(axes, panel)
        return Line2D([], [], linestyle="")
    error_bar: dict[str, Any] = {"color": color, "linewidth": 0.6 * rcParams["lines.linewidth"]}
    line: dict[str, Any] = {"color": color, "zorder": 3}
    line["marker"] = style.get_marker(chart.get_style_index(index))[1]
    line["markersize"] = rcParams["lines.markersize"] * 0.6
    if isinstance(panel, panels.RankingPanel):
        if panel.bounds:
            axes.hlines(range(len(y)), *panel.bounds[index], **error_bar)
        return axes.plot(y, range(len(y)), linestyle="", **line)[0]
    x = panel.get_x(index)
    if isinstance(panel, BarPanel):
        handle: Artist = axes.bar(x, np.nan_to_num(y), width=panel.bar_width, color=color)[0]
        error_bar["color"] = rcParams["text.color"]
    elif isinstance(panel, ScatterPanel):
        [handle] = axes.plot(x, y, linestyle="", **line)
        error_bar["alpha"] = 0.35
        if panel.x_bounds:
            axes.hlines(y, *panel.x_bounds[index], **error_bar)
    else:
        line["markersize"] /= 1 if len(y) <= 25 else 2
        [handle] = axes.plot(x, y, **line, **(_DASHED_LINE if index >= len(chart.names) else {}))
    if isinstance(handle, Line2D):
        # Markers at 0% stay whole. The layout engine would locate an empty line at the corner.
        handle.set(clip_on=False, in_layout=False)
    if panel.bounds:
        axes.vlines(x, *panel.bounds[index], **error_bar)
    return handle


def _draw_heatmap(axes: Axes, panel: HeatmapPanel) -> None:
    x, (left, right) = panel.x[0], panel.x_range
    edges = np.r_[left, (x[1:] + x[:-1]) / 2, right], np.arange(len(panel.row_names) + 1) - 0.5
    mesh = axes.pcolormesh(*edges, panel.y[0], vmin=0, vmax=1, linewidth=0, edgecolors="face")
    label, formatter = escape_text(panel.value_label), PercentFormatter(1, decimals=0)
    axes.figure.colorbar(mesh, ax=axes, label=label, format=formatter, pad=0.03, aspect=30)
    axes.grid(False)


def _format_axes(axes: Axes, panel: BasePanel, width: float, height: float) -> None:
    """Add the ranges, ticks, labels and reference lines of one panel."""
    small_size = _SMALL_TEXT * _get_font_size()
    # Labels that are wider than their bars stand upright.
    rotation = 90 * (72 * (width - 0.85) / len(panel.y) < 4 * small_size)
    for x, y, text in panel.iter_value_labels() if isinstance(panel, BarPanel) else ():
        font: dict[str, Any] = {"size": small_size, "rotation": rotation, "va": "bottom"}
        axes.annotate(escape_text(text), (x, y), (0, 1.5), **font | _ANNOTATION)
    for y in panel.reference_lines.values():
        axes.axhline(y, color=rcParams["text.color"], **_REFERENCE_LINE)
    x_label = textwrap.fill(panel.x_label, _count_characters(width - 0.5, "axes.labelsize"))
    y_label = textwrap.fill(panel.y_label, _count_characters(height - 0.5, "axes.labelsize"))
    axes.set(xlabel=escape_text(x_label), ylabel=escape_text(y_label))
    axes.set(xlim=panel.x_range, ylim=panel.y_range)
    if isinstance(panel, RowPanel):
        step = math.ceil(
            len(panel.row_names) * _get_font_size("ytick.labelsize") / 72 / height * 1.3
        )
        rows = range(0, len(panel.row_names), max(step, 1))
        axes.set_yticks(rows, [escape_text(_shorten_name(panel.row_names[row])) for row in rows])
        width -= 1.3
    else:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        percent_sign = escape_text("%")
        axes.yaxis.set_major_formatter(lambda y, _: f"{round(100 * y, 6) + 0:g}{percent_sign}")
    character_count = _count_characters(width - 0.6, "xtick.labelsize")
    if panel.ticks or isinstance(panel, BarPanel):
        texts = [*map(escape_text, panel.ticks.values())]
        is_crowded = sum(max(map(len, text.split("\n"))) + 1 for text in texts) > character_count
        axes.set_xticks(list(panel.ticks), texts, rotation=45 * is_crowded)
    else:
        tick_count = 6 if character_count >= 28 else 3
        axes.set_xticks([x for x in np.linspace(0, 1, tick_count) if x >= panel.x_range[0]])
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _shorten_name(name: str) -> str:
    """Cut the middle of a long name, because a count may be at its end."""
    return name if len(name) <= _MAX_ROW_NAME_LENGTH else f"{name[:18]}…{name[-13:]}"


def _draw_counts(axes: Axes, panel: BasePanel, chart: Chart, width: float) -> float:
    """Write the video counts above `axes`, by series if they differ. Return their height."""
    size = _SMALL_TEXT * _get_font_size()
    padding = 2 + size * isinstance(panel, BarPanel)  # Value labels may be above the axes too.
    rows = {index: counts for index, counts in enumerate(panel.counts) if len(counts)}
    is_shared = len(rows) == len(panel.y) and len(set(map(tuple, rows.values()))) == 1
    for index, counts in [(0, rows[0])] if is_shared else reversed(rows.items()):
        color = rcParams["text.color"] if is_shared else _get_color(chart, index)
        options: dict[str, Any] = {"size": size, "color": color, "va": "bottom"}
        options |= _ANNOTATION | {"xycoords": axes.get_xaxis_transform()}
        texts, low, high = [*map(str, counts)], min(counts), max(counts)
        spacing, text_width = 72 * width / len(counts), 0.66 * size * (len(str(high)) + 0.2)
        if low == high or spacing < min(text_width, 1.1 * size):
            text = f"n = {low:,}" + f" to {high:,}" * bool(low < high)
            axes.annotate(text, (np.mean(panel.x_range), 1), (0, padding), **options)
            padding += _LINE_HEIGHT * size
            continue
        axes.annotate("n", (panel.x_range[0], 1), (-size, padding), **options)
        options["rotation"] = 90 * bool(spacing < text_width)
        for x, text in zip(panel.x[index], texts, strict=True):
            axes.annotate(text, (x, 1), (0, padding), **options)
        padding += text_width + 1 if options["rotation"] else _LINE_HEIGHT * size
    return padding if panel.counts else 0


def _draw_line_legend(axes: Axes, names: Sequence[str], padding: float) -> float:
    """Name the solid and dashed curves, `padding` points above `axes`. Return the new padding."""
    size = _get_font_size("legend.fontsize")
    line: dict[str, Any] = {"marker": "o", "markersize": 0.6 * rcParams["lines.markersize"]}
    handles = [Line2D([], [], c="0.5", **line), Line2D([], [], c="0.15", **line, **_DASHED_LINE)]
    options: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}
    options["borderaxespad"] = padding / size
    options |= _COMPACT_LEGEND | {"ncols": 2, "frameon": False, "columnspacing": 0.8}
    axes.legend(handles, [*map(escape_text, names)], **options)
    return padding + _LINE_HEIGHT * size


def _number_points(axes: Axes, panel: BasePanel, point_count: int) -> None:
    """Label the first `point_count` points with their numbers. Close points share a label."""
    groups: list[list[int]] = []
    for index in range(point_count):
        distances = np.maximum(*(abs(v[0] - v[0][index]) for v in (panel.x, panel.y)))
        if near := [group for group in groups if distances[group[0]] < 0.1 * len(group) ** 0.5]:
            near[0].append(index)
        else:
            groups.append([index])
    for indices in groups:
        text = textwrap.fill(" ".join(str(index + 1) for index in indices), 8)
        position = panel.x[0][indices].mean(), panel.y[0][indices].max()
        axes.annotate(text, position, (0, 3), size=_SMALL_TEXT * _get_font_size(), **_ANNOTATION)
