"""Renderer-independent descriptions of one pair of axes. Values are fractions, shown as percent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np


@dataclass(frozen=True)
class BasePanel:
    """One pair of axes, with a series for each name of the chart.

    Attributes:
        title: What distinguishes this panel from the others, if its axis labels do not.
        y: The values [n] of each series, at the coordinates in `x`. NaN leaves a gap.
        bounds: The lower and upper ends [2, n] of the error bars of each series.
        counts: The number of videos [n] behind each value of each series, or an empty array.
        ticks: Tick labels by x coordinate. The x axis then spans only these coordinates.
        reference_lines: The y coordinates of horizontal lines, by label.
        line_names: The names of the solid and of the dashed curves, if there are both. The
            chart's series then occur twice, first solid and then dashed.
    """

    title: str
    y_label: str
    y: Sequence[np.ndarray]
    x_label: str = ""
    x: Sequence[np.ndarray] = ()
    _: KW_ONLY
    bounds: Sequence[np.ndarray] = ()
    counts: Sequence[np.ndarray] = ()
    ticks: Mapping[float, str] = field(default_factory=dict)
    reference_lines: Mapping[str, float] = field(default_factory=dict)
    line_names: Sequence[str] = ()

    @property
    def x_range(self) -> tuple[float, float]:
        return self._pad_tick_range(0.3) if self.ticks else (0, 1.05)

    @property
    def y_range(self) -> tuple[float, float]:
        """From 0 to at least 100%, or less if all values are small. Symmetric for differences."""
        values = np.nan_to_num(np.hstack([*self.y, *map(np.ravel, self.bounds)]))
        if 0 in self.reference_lines.values():
            limit = 1.08 * max(np.abs(values).max(initial=0), 0.01)
            return -limit, limit
        # A ratio over a few videos has an interval that would flatten the curves, so clip it.
        max_y = np.nan_to_num(np.hstack(self.y)).max(initial=0)
        limit = min(values.max(initial=0), max(1.2, 1.5 * max_y))
        return 0, 1.05 * max(limit, 0.1 if limit < 0.8 else 1)

    @property
    def tick_spacing(self) -> float:
        """The smallest distance between two ticks, or without ticks between two points."""
        return min(np.diff(np.unique([*self.ticks] or np.hstack(self.x))), default=1)

    def get_x(self, series_index: int) -> np.ndarray:
        """Return the x coordinates [n] at which a series is drawn."""
        return self.x[series_index]

    def _get_offset(self, series_index: int, fraction: float) -> float:
        """Return the shift that spreads the series over `fraction` of the tick spacing."""
        return fraction * self.tick_spacing * ((series_index + 0.5) / len(self.y) - 0.5)

    def _pad_tick_range(self, fraction: float) -> tuple[float, float]:
        padding = fraction * self.tick_spacing
        return min(self.ticks) - padding, max(self.ticks) + padding


@dataclass(frozen=True, kw_only=True)
class LinePanel(BasePanel):
    """Curves with error bars.

    Attributes:
        min_y_limit: The lowest upper limit of the y axis, for panels that share a scale.
        is_zoomed: Whether the y axis spans only the values and their bounds.
    """

    min_y_limit: float = 0
    is_zoomed: bool = False

    @property
    def y_range(self) -> tuple[float, float]:
        if not self.is_zoomed:
            low, high = super().y_range
            return low, max(high, self.min_y_limit)
        y = np.concatenate(self.y)
        extent = np.hstack([y, *map(np.ravel, self.bounds), *self.reference_lines.values()])
        extent = np.r_[extent, np.nanmean(y) - 0.01, np.nanmean(y) + 0.01]  # for flat curves
        # Intervals over few seeds can exceed the range of a fraction or of a difference.
        min_value = -1 if 0 in self.reference_lines.values() else 0
        low, high = max(np.nanmin(extent), min_value), min(np.nanmax(extent), 1)
        return low - 0.06 * (high - low), high + 0.06 * (high - low)

    def get_x(self, series_index: int) -> np.ndarray:
        """Return `x`, shifted slightly if error bars would otherwise hide each other."""
        fraction = min(0.4, 0.025 * len(self.y) * np.ptp(self.x_range) / self.tick_spacing)
        return self.x[series_index] + self._get_offset(series_index, fraction * bool(self.bounds))


@dataclass(frozen=True)
class BarPanel(BasePanel):
    """One bar per series, or with `ticks` a group of bars at each tick."""

    @property
    def x_range(self) -> tuple[float, float]:
        return self._pad_tick_range(0.6) if self.ticks else (-0.7, len(self.y) - 0.3)

    @property
    def y_range(self) -> tuple[float, float]:
        return 0, max(super().y_range[1], 1.05)

    @property
    def bar_width(self) -> float:
        return 0.8 * self.tick_spacing / len(self.y) if self.ticks else 0.6

    def get_x(self, series_index: int) -> np.ndarray:
        if not self.ticks:
            return np.array([series_index])
        return np.array([*self.ticks]) + self._get_offset(series_index, 0.8)

    def iter_value_labels(self) -> Iterator[tuple[int, float, str]]:
        """Yield the x, y and text of the label above each bar, unless the bars are grouped."""
        for index, (value,) in enumerate(() if self.ticks else self.y):
            top = np.fmax(value, self.bounds[index][1, 0]) if self.bounds else value
            text = "too few\nvideos" if np.isnan(value) else f"{value:.1%}"
            yield index, min(float(np.nan_to_num(top)), self.y_range[1]), text


@dataclass(frozen=True, kw_only=True)
class ScatterPanel(BasePanel):
    """Named points, with `x_bounds` as horizontal error bars."""

    point_names: Sequence[Sequence[str]]  # by series; shown on hover, and numbered in print
    x_bounds: Sequence[np.ndarray] = ()

    @property
    def y_range(self) -> tuple[float, float]:
        return -0.03, 1.16  # with room for the number of a point at 100%


@dataclass(frozen=True, kw_only=True)
class RowPanel(BasePanel):
    """A panel with a row for each of `row_names`, the first on top."""

    row_names: Sequence[str]

    @property
    def y_range(self) -> tuple[float, float]:
        return max(len(self.row_names), 1) - 0.5, -0.5


@dataclass(frozen=True, kw_only=True)
class RankingPanel(RowPanel):
    """A point in each row. `y` and `bounds` are drawn along the horizontal axis."""


@dataclass(frozen=True, kw_only=True)
class HeatmapPanel(RowPanel):
    """One series [rows, len(x)] on a color scale from 0 to 100%, which `value_label` names."""

    value_label: str

    @property
    def x_range(self) -> tuple[float, float]:
        padding = self.tick_spacing / 2
        return self.x[0][0] - padding, self.x[0][-1] + padding
