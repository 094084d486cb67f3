"""Rendering charts as the traces and layout of a plotly figure."""

import html
import textwrap
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb
from plotly.subplots import make_subplots

from vidinterp.plotting import style
from vidinterp.plotting.chart import Chart
from vidinterp.plotting.panels import BarPanel, BasePanel, HeatmapPanel, RowPanel, ScatterPanel

_PANEL_PIXELS, _GAP_PIXELS, _ROW_PIXELS = 230, 105, 18
_PIXELS_PER_INCH = 170  # Text of 12 pixels then takes about as much space as it does in print.
_MAX_NAMED_ROWS = 40


def draw_chart(figure: go.Figure, chart: Chart) -> None:
    """Draw `chart` into the empty `figure`, as a grid of subplots."""
    (row_count, column_count), first = chart.shape, chart.panels[0]
    panel_height = _PANEL_PIXELS
    if isinstance(first, RowPanel):
        panel_height = max(120, _ROW_PIXELS * min(len(first.row_names), _MAX_NAMED_ROWS))
    height = row_count * panel_height + (row_count - 1) * _GAP_PIXELS
    spacing = {"horizontal_spacing": 0.09, "vertical_spacing": _GAP_PIXELS / height}
    titles = [_format_title(panel) for panel in chart.panels]
    make_subplots(*chart.shape, subplot_titles=titles, **spacing, figure=figure)
    figure.update_annotations(font_size=13, yshift=4)
    for (row, column), panel in zip(np.ndindex(chart.shape), chart.panels, strict=False):
        cell = {"row": row + 1, "col": column + 1}
        for index in range(len(panel.y)):
            trace = _create_trace(chart, panel, index)
            trace.showlegend = panel is first and index < len(chart.names)
            figure.add_trace(trace, **cell)
        _format_axes(figure, panel, cell)
    axis = {"gridcolor": style.GRID_COLOR, "linecolor": style.MUTED_COLOR, "zeroline": False}
    axis |= {"automargin": True, "title": {"font_size": 12, "standoff": 8}}
    figure.update_xaxes(**axis, showline=True, showgrid=False)
    figure.update_yaxes(**axis)
    caption = textwrap.wrap(chart.caption, 75 if column_count == 1 else 130)
    top, bottom = 80 + 30 * bool(chart.title), 55 + 18 * len(caption)
    if caption:
        text = "<br>".join(map(escape_markup, caption))
        position = {"xref": "paper", "yref": "paper", "x": 0, "y": 0, "yshift": -48}
        anchors = {"xanchor": "left", "yanchor": "top", "align": "left", "showarrow": False}
        figure.add_annotation(text=text, font_color=style.MUTED_COLOR, **position, **anchors)
    is_narrow = column_count == 1 and not isinstance(first, RowPanel)
    figure.update_layout(
        height=height + top + bottom,
        width=560 if is_narrow else None,
        margin={"l": 60, "r": 20, "t": top, "b": bottom},
        font={"family": "system-ui, sans-serif", "size": 12, "color": style.TEXT_COLOR},
        paper_bgcolor="white",
        plot_bgcolor="white",
        hovermode="closest",
        barmode="overlay",
        legend={"orientation": "h", "x": 0, "y": 1 + 30 / height, "yanchor": "bottom"},
        title={"text": escape_markup(chart.title), "y": 1, "yanchor": "top", "pad_t": 8},
    )
    if chart.size:
        figure.layout.width = round(chart.width * _PIXELS_PER_INCH)
    if isinstance(chart.size, tuple | list):
        figure.layout.height = round(chart.size[1] * _PIXELS_PER_INCH)


def escape_markup(text: str) -> str:
    """Escape the characters that plotly would parse as HTML or LaTeX."""
    return html.escape(text, quote=False).replace("$", "&#36;").replace("\n", "<br>")


def _format_title(panel: BasePanel) -> str:
    lines = [panel.title, "solid: {}; dashed: {}".format(*panel.line_names or ("", ""))]
    return escape_markup("\n".join(filter(None, lines[: 1 + bool(panel.line_names)])))


def _create_trace(chart: Chart, panel: BasePanel, index: int) -> Any:
    """Create the trace of one series, with its error bars and hover text."""
    is_dashed, name_index = divmod(index, len(chart.names))
    name = chart.format_legend()[name_index] + (f", {panel.line_names[1]}" if is_dashed else "")
    common: dict[str, Any] = {"name": escape_markup(name), "legendgroup": str(name_index)}
    # plotly would pack arrays in a binary form that older viewers cannot read.
    values, style_index = panel.y[index].tolist(), chart.get_style_index(index)
    if isinstance(panel, HeatmapPanel):
        colorbar = {"title": {"text": escape_markup(panel.value_label), "side": "right"}}
        common |= {"colorbar": colorbar | {"tickformat": ".0%"}, "colorscale": "viridis"}
        common["text"] = [[escape_markup(row)] * len(panel.x[0]) for row in panel.row_names]
        common["hovertemplate"] = "%{text}<br>%{z:.1%} at %{x:.0%}<extra></extra>"
        return go.Heatmap(common, x=panel.x[0].tolist(), z=values, zmin=0, zmax=1)
    color = style.get_color(style_index, style.DASHED_BRIGHTNESS if is_dashed else 1)
    symbol = style.get_marker(style_index)[0] + "-open" * is_dashed
    marker = {"color": color, "symbol": symbol, "size": 6 if len(values) <= 25 else 4}
    trace, prefixes = go.Scatter(common, mode="markers", marker=marker), [""] * len(values)
    if isinstance(panel, RowPanel):
        trace.update(x=values, y=list(range(len(values))))
        prefixes = [f"{row}\n" for row in panel.row_names]
    elif isinstance(panel, BarPanel):
        trace = go.Bar(common, width=panel.bar_width, marker_color=color, textposition="none")
        color = style.TEXT_COLOR
    elif isinstance(panel, ScatterPanel):
        prefixes = [f"{point}\n" for point in panel.point_names[index]]
        color = f"rgba{(*hex_to_rgb(color), 0.35)}"
        if panel.x_bounds:
            trace.error_x = _create_error_bars(panel.x[index], panel.x_bounds[index], color)
    else:
        trace.update(mode="lines+markers", line_dash="dash" if is_dashed else None)
        prefixes = [f"{panel.ticks.get(x, f'{x:.0%}')}: " for x in panel.x[index]]
    if not isinstance(panel, RowPanel):
        trace.update(x=panel.get_x(index).tolist(), y=values)
    texts = [f"{prefix}{value:.1%}" for prefix, value in zip(prefixes, values, strict=True)]
    if panel.bounds:
        error_bars = _create_error_bars(panel.y[index], panel.bounds[index], color)
        trace["error_x" if isinstance(panel, RowPanel) else "error_y"] = error_bars
        intervals = zip(texts, *panel.bounds[index], strict=True)
        texts = [
            t if np.isnan(low) else f"{t} ({low:.1%} to {high:.1%})" for t, low, high in intervals
        ]
    if panel.counts and len(panel.counts[index]):
        texts = [f"{text}, n = {n:,}" for text, n in zip(texts, panel.counts[index], strict=True)]
    return trace.update(hovertext=[*map(escape_markup, texts)], hoverinfo="text+name")


def _create_error_bars(values: np.ndarray, bounds: np.ndarray, color: str) -> dict[str, Any]:
    below, above = np.abs(bounds - values).tolist()
    return {"array": above, "arrayminus": below, "color": color, "width": 0, "thickness": 1.2}


def _format_axes(figure: go.Figure, panel: BasePanel, cell: dict[str, int]) -> None:
    """Add the ranges, ticks, labels and reference lines of one subplot."""
    for x, y, text in panel.iter_value_labels() if isinstance(panel, BarPanel) else ():
        text = escape_markup(text)
        figure.add_annotation(x=x, y=y, text=text, showarrow=False, yanchor="bottom", **cell)
    font = {"size": 11, "color": style.MUTED_COLOR}
    for name, y in panel.reference_lines.items():
        label = {"text": escape_markup(name), "yanchor": "bottom", "font": font}
        line = {"color": style.TEXT_COLOR, "dash": "dot", "width": 1}
        figure.add_hline(y, line=line, label=label, **cell)
    x_axis: dict[str, Any] = {"tickformat": ".0%", "dtick": 0.2}
    y_axis: dict[str, Any] = {"tickformat": ".1~%"}
    if panel.ticks or isinstance(panel, BarPanel):
        x_axis = _create_ticks(dict(panel.ticks))
    if isinstance(panel, RowPanel):
        step = len(panel.row_names) // (_MAX_NAMED_ROWS + 1) + 1
        y_axis = _create_ticks(dict(list(enumerate(panel.row_names))[::step]))
    x_label, y_label = map(escape_markup, (panel.x_label, textwrap.fill(panel.y_label, 36)))
    figure.update_xaxes(x_axis, range=panel.x_range, title_text=x_label, **cell)
    figure.update_yaxes(y_axis, range=panel.y_range, title_text=y_label, **cell)


def _create_ticks(ticks: dict[Any, str]) -> dict[str, Any]:
    texts = [*map(escape_markup, ticks.values())]
    return {"tickmode": "array", "tickvals": list(ticks), "ticktext": texts}
