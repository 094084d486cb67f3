"""The figure that plotting functions return: plotly on screen, and matplotlib in print."""

__lazy_modules__ = [
    "IPython.display",
    "matplotlib.axes",
    "matplotlib.figure",
    "matplotlib.pyplot",
    "vidinterp.plotting.matplotlib_renderer",
    "vidinterp.plotting.matplotlib_style",
]

import html
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import plotly.graph_objects as go
from IPython.display import display
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vidinterp.errors import InputError
from vidinterp.plotting.chart import Chart, Labels, Size, customize_chart
from vidinterp.plotting.matplotlib_renderer import render_chart, render_into_axes
from vidinterp.plotting.matplotlib_style import add_fallback_fonts, apply_style, export_figure
from vidinterp.plotting.plotly_traces import draw_chart
from vidinterp.utils.files import PathLike, atomic_write, resolve_path
from vidinterp.utils.log import logger
from vidinterp.utils.validation import create_value_error

# By default, plotly's toolbar offers to upload the chart to its cloud.
_CONFIG = {"showSendToCloud": False, "displaylogo": False, "responsive": True}
_MAX_LISTED_EDITS = 5


def _add_default_config(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(*args: Any, config: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        return method(*args, config=_CONFIG | (config or {}), **kwargs)

    return wrapper


class Plot(go.Figure):
    """A plotly figure that can also be drawn with matplotlib, and saved without a browser.

    Edits to its title, axis titles, axis ranges and trace names also apply in matplotlib. Any
    other edit is named in a warning by each method that cannot apply it.
    """

    _chart: Chart  # plotly rejects assignments to unknown public attributes.
    _original_json: str

    show = _add_default_config(go.Figure.show)
    to_html = _add_default_config(go.Figure.to_html)
    write_html = _add_default_config(go.Figure.write_html)

    @property
    def chart(self) -> Chart:
        """The description that this figure was rendered from."""
        return self._chart

    @property
    def caption(self) -> str:
        """The notes that are shown below the figure on screen, and left out in print."""
        return self._chart.caption

    def customize(
        self,
        labels: Labels = None,
        title: str | None = None,
        size: Size = None,
        intervals: bool = True,
    ) -> "Plot":
        """Return a copy with other labels, title, size or intervals, or with none given, itself.

        Args:
            labels: A legend name for each series, or a dict from a series name, axis label or
                panel title to its replacement. The keys "x" and "y" label those axes in every
                panel. The legend still names the split, cost, hierarchy and agreement.
            title: A title above the figure. By default, there is none.
            size: "one_column" (3.25 inches), "two_columns" (6.75), or (width, height) in inches.
                By default, a heat map or several panels take two columns, and any other panel one.
            intervals: Whether to draw the 95% intervals.

        Raises:
            InputError: If a value is invalid, or `labels` does not match the figure.
        """
        if labels is None and title is None and size is None and intervals is True:
            return self
        chart, limits = self._apply_edits()
        plot = create_plot(customize_chart(chart, labels, title, size, intervals))
        for (index, axis), values in limits.items():
            plot.layout[f"{axis}axis{index + 1}"].range = values
        return plot

    def to_matplotlib(self, ax: Axes | Sequence[Axes] | np.ndarray | None = None) -> Figure:
        """Draw the figure with matplotlib, in the style of the current rcParams.

        Args:
            ax: The axes to draw into, one for each panel. By default, a new pyplot figure.

        Returns:
            The matplotlib figure.

        Raises:
            InputError: If `ax` is not one `Axes` for each panel.
        """
        chart, limits = self._apply_edits()
        if ax is None:
            if (size := plt.rcParams["figure.figsize"]) != plt.rcParamsDefault["figure.figsize"]:
                chart = replace(chart, size=chart.size or size)
            figure = render_chart(chart, plt.figure)
            grid = figure.axes
        else:
            grid = list(np.ravel(np.array(ax, object)))
            if len(grid) != len(chart.panels) or not all(isinstance(a, Axes) for a in grid):
                expected = f"one matplotlib Axes for each panel ({len(chart.panels)})"
                raise create_value_error(ax, "ax", expected, "Pass others, or select `metrics`.")
            render_into_axes(chart, grid)
            figure = grid[0].get_figure(root=True)  # type: ignore[assignment]
        _set_limits(grid, limits)
        add_fallback_fonts(figure)
        return figure

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write a PDF, PNG or SVG file through matplotlib, or an HTML page that works offline.

        Args:
            path: The output file. Its extension selects the format.
            overwrite: Whether to replace an existing file.

        Raises:
            InputError: If the extension is unsupported, or the file exists without `overwrite`.
        """
        path = resolve_path(path)
        file_format = path.suffix.lower().removeprefix(".")
        if file_format not in ("pdf", "png", "svg", "html"):
            raise InputError(f"Cannot save {path}. End its name in .pdf, .png, .svg or .html.")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Choose another name, or pass overwrite=True.")
        if file_format == "html":
            content = self.to_html().encode()
        else:
            content = export_figure(self.render_for_print(), file_format)
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(content)

    def render_for_print(self, warn: bool = True) -> Figure:
        """Return a matplotlib figure in the package's own style."""
        chart, limits = self._apply_edits(warn)
        figure = apply_style(render_chart)(chart)
        _set_limits(figure.axes, limits)
        return figure

    def to_mime_bundle(self) -> dict[str, Any]:
        """Return the interactive figure as Jupyter display data."""
        return {"application/vnd.plotly.v1+json": json.loads(self.to_json()) | {"config": _CONFIG}}

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_(), raw=True)

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # The image is for exported notebooks, and for viewers that run no scripts. It is not a
        # PNG, which plotly's JupyterLab extension would show instead of the interactive figure.
        image = export_figure(self.render_for_print(warn=False), "svg").decode()
        return self.to_mime_bundle() | {"image/svg+xml": image}

    def __reduce__(self) -> tuple:
        return *super().__reduce__(), {"_chart": self._chart, "_original_json": self._original_json}

    def _apply_edits(self, warn: bool = True) -> tuple[Chart, dict[tuple[int, str], list]]:
        """Return the chart with the edited texts, and the edited ranges by panel index and axis."""
        old, new = (dict(_flatten(json.loads(s))) for s in (self._original_json, self.to_json()))
        edits = {path: new.get(path) for path in old | new if old.get(path) != new.get(path)}
        chart, panels, limits, unapplied = self._chart, list(self._chart.panels), {}, []
        names = chart.format_legend()
        for path, value in edits.items():
            is_text = not value or (isinstance(value, str) and not re.search(r"<\w.*>|\$", value))
            text = html.unescape(value or "") if is_text else None
            axis = re.fullmatch(r"layout\.([xy])axis(\d*)\.(title\.text|range)", path)
            index = int(axis[2] or 1) - 1 if axis else 0
            trace = re.fullmatch(r"data\[(\d+)\]\.name", path)
            if path == "layout.title.text" and text is not None:
                chart = replace(chart, title=text)
            elif axis and index >= len(panels):  # An empty cell of the grid shows nothing.
                continue
            elif axis and axis[3] == "range" and value:
                limits[index, axis[1]] = value
            elif axis and axis[3] != "range" and text is not None:
                panels[index] = replace(panels[index], **{f"{axis[1]}_label": text})  # type: ignore[arg-type]
            # Another legendgroup means that traces were added, removed or reordered.
            elif trace and text and f"data[{trace[1]}].legendgroup" not in edits:
                if int(trace[1]) < len(names):  # The other traces are not in the legend.
                    names[int(trace[1])] = text
            elif value is not None or ".title." not in path:  # `title="…"` resets its style.
                unapplied.append(path)
        if unapplied and warn:
            listed = ", ".join(unapplied[:_MAX_LISTED_EDITS])
            listed += f" and {len(unapplied) - _MAX_LISTED_EDITS} more" * bool(
                unapplied[_MAX_LISTED_EDITS:]
            )
            logger.warning(
                f"These plotly edits are not applied: {listed}. "
                "Make them on the figure from to_matplotlib(), or save this one as .html."
            )
        if names != chart.format_legend():
            chart = replace(chart, names=names, qualifiers=(), sample_sizes=())
        return replace(chart, panels=panels), limits


def create_plot(chart: Chart) -> Plot:
    """Render `chart` as a grid of plotly subplots."""
    plot = Plot(layout={"template": "none"})
    draw_chart(plot, chart)
    plot._chart, plot._original_json = chart, plot.to_json()
    return plot


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each property of a figure's JSON, such as `data[0].line.dash`."""
    if isinstance(value, dict) and path != "layout.template":
        for key, item in value.items():
            yield from _flatten(item, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield from _flatten(item, f"{path}[{index}]")
    else:
        yield path, value


def _set_limits(grid: Sequence[Axes], limits: dict[tuple[int, str], list]) -> None:
    for (index, axis), values in limits.items():
        grid[index].set(**{f"{axis}lim": values})
        for line in grid[index].lines:
            line.set_clip_on(True)
