"""Building the controls, charts and table beside the player."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from vidinterp.data.class_lists import normalize_class_name
from vidinterp.data.columns import is_in
from vidinterp.stats import INTERVAL_SUFFIXES
from vidinterp.utils.formatting import format_estimate, format_percent
from vidinterp.widgets.messages import Curve, State, Statistic
from vidinterp.widgets.scene import format_decimal, to_json_numbers

_WINDOW_ROW_COUNT = 100  # more than a tall screen shows, plus the browser's margin on both sides


@dataclass(frozen=True)
class Control:
    """An input that sets the view's attribute `name`. A button calls the method `name` instead.

    A "text" control sets a string. Directly after a slider, it replaces the slider's value.
    """

    kind: Literal["slider", "segments", "menu", "search", "text", "switch", "button"]
    name: str
    label: str = ""
    help: str = ""
    choices: dict[str, Any] | None = None  # values by display text
    section: Literal["run", "table", "video"] = "run"
    icon: str = ""
    disabled: bool = False

    @property
    def id(self) -> str:
        return f"{self.name} {self.kind}"

    def get_state(self, view: object) -> State:
        value = None if self.kind == "button" else getattr(view, self.name)
        state, choices = dict(vars(self), id=self.id, place=self.section), self.choices
        del state["choices"], state["section"]
        if choices is not None:
            texts = [text for text, choice in choices.items() if choice == value]
            value = next(iter(texts or (choices if self.kind == "menu" else ())), None)
        return state | {"options": list(choices or ()), "value": value}


SEARCH_CONTROL = Control("search", "search", help="Search", section="table")


def search_rows(rows: pd.DataFrame, text: str, class_names: pd.DataFrame) -> pd.DataFrame:
    """Return the `rows` with `text` in their video's id, or in one of its class names.

    `class_names` has the columns `video` and `label`, and any number of rows for a video.
    """
    is_match = rows["video"].str.contains(text.strip(), case=False, regex=False)
    if key := normalize_class_name(text):
        labels = class_names["label"]
        matches = [n for n in labels.dropna().unique() if key in normalize_class_name(str(n))]
        is_match |= is_in(rows["video"], class_names["video"][labels.isin(matches)])
    return rows[is_match]


def create_numeric_choices(values: Sequence[float], current: float) -> dict[str, float]:
    """Return `values` by display text, including a `current` value that was set from Python."""
    return {f"{value:g}".replace("inf", "∞"): value for value in sorted({*values, current})}


def get_estimates(table: pd.DataFrame, column: str) -> np.ndarray:
    """Return the values of `column` with their lower and upper bounds, [rows, 3]."""
    return table[[column + suffix for suffix in INTERVAL_SUFFIXES]].to_numpy(float)


def create_estimate(name: str, estimate: np.ndarray, is_difference: bool = False) -> Statistic:
    """Create a statistic from a proportion or a difference, and the bounds of its interval."""
    text = format_estimate(*estimate, is_difference=is_difference)
    text, _, bounds = text.removesuffix(")").partition(" (")
    return Statistic(name=name, text=text, help=f"{name}, with its 95% interval", ends=bounds)


def create_forest_plot(
    table: pd.DataFrame, key: str, heading: str, titles: dict[str, str], is_difference: bool = False
) -> State:
    """Plot the intervals of the columns in `titles`, with the rows named by the column `key`."""

    def create_cell(title: str, estimate: np.ndarray) -> Statistic:
        positions = to_json_numbers((estimate + 1) / 2 if is_difference else estimate)
        return create_estimate(title, estimate, is_difference) | {"places": positions}

    columns = [[create_cell(titles[c], row) for row in get_estimates(table, c)] for c in titles]
    rows = list(zip(table[key], zip(*columns, strict=True), strict=True))
    options = {"gap": is_difference, "picks": key == "label"}  # A click then calls `_on_class`.
    return {"headings": [heading, *titles.values()], "rows": rows, **options}


def create_curve(name: str, color: str, y: Any, formatter: Callable = format_decimal) -> Curve:
    return Curve(key=name, name=name, color=color, y=to_json_numbers(y), text=[*map(formatter, y)])


def create_interval_curve(name: str, color: str, table: pd.DataFrame, column: str) -> Curve:
    """Create a curve with a band, from a `column` of proportions or the column "difference"."""
    estimates = get_estimates(table, column)
    text = [format_estimate(*row, is_difference=column == "difference") for row in estimates]
    y, low, high = to_json_numbers(estimates.T)
    return Curve(key="", name=name, color=color, y=y, low=low, high=high, text=text)


def create_chart(title: str, x: list[str], curves: list[Curve], point_index: int | None) -> State:
    """Create a chart from 0 to 1 over the evenly spaced labels `x`, with one point highlighted."""
    axes = {"x_name": "", "x": x, "top": 1, "top_text": "1"}
    return {"title": title, "series": curves, "chosen": point_index, **axes}


def create_prefix_chart(
    title: str, x: pd.Series, curves: list[Curve], is_difference: bool = False
) -> State:
    """Create a chart of interval curves over the prefixes `x`, with a y axis that fits them."""
    extent = np.nanmax(abs(np.array([[c["low"], c["high"]] for c in curves], float)), initial=0)
    limit = next((limit for limit in (0.02, 0.05, 0.1, 0.2, 0.5) if extent <= limit), 1)
    axes: State = {"x_name": "seen", "top": limit, "top_text": format_percent(limit, 0)}
    if is_difference:
        axes |= {"top_text": f"+{100 * limit:g}", "bottom_text": f"-{100 * limit:g}"}
        axes["bottom"] = -limit
    return create_chart(title, [format_percent(v, trim=True) for v in x], curves, None) | axes


class Column(NamedTuple):
    name: str
    title: str
    width: str  # a CSS grid track
    kind: Literal["text", "path", "number", "outcomes"] = "text"
    to_text: Callable[[Any], str] = str
    help: str = ""
    sort_by: str = ""  # the column that holds the sort keys, if it is not this one
    color: str = ""  # of a legend key before the title


class TableModel:
    """A sortable table, of which the browser holds only a window. Its index identifies the rows."""

    def __init__(self, noun: str, columns: Sequence[Column]) -> None:
        self.noun, self.columns = noun, columns
        self.rows = self._unsorted_rows = pd.DataFrame()
        self.window_start = self._unfiltered_count = self._order_version = 0
        self._sort_column: Column | None = None
        self._is_descending = False

    def set_rows(self, rows: pd.DataFrame, unfiltered_count: int) -> None:
        self._unsorted_rows, self._unfiltered_count = rows, unfiltered_count
        if self._sort_column:
            rows = _sort_by_column(rows, self._sort_column, self._is_descending)
        if not rows.index.equals(self.rows.index):
            self.window_start, self._order_version = 0, self._order_version + 1
        self.rows = rows

    def sort_rows(self, column_name: str) -> None:
        """Sort by a column, or reverse the order if the rows are already sorted by it."""
        column = {column.name: column for column in self.columns}[column_name]
        is_sorted = self._sort_column is not None and self._sort_column.name == column_name
        self._is_descending = is_sorted and not self._is_descending
        self._sort_column = column
        self.set_rows(self._unsorted_rows, self._unfiltered_count)

    def find_row(self, row_key: object) -> int | None:
        return int(self.rows.index.get_loc(row_key)) if row_key in self.rows.index else None

    def get_state(self, selected_index: int | None, row_count: int = _WINDOW_ROW_COUNT) -> State:
        rows = self.rows.iloc[self.window_start : self.window_start + row_count]
        cells = [["–" if pd.isna(v) else c.to_text(v) for v in rows[c.name]] for c in self.columns]
        keys = ("name", "title", "width", "kind", "help", "color")
        return {
            "noun": self.noun,
            "columns": [{key: getattr(column, key) for key in keys} for column in self.columns],
            "rows": list(zip(*cells, strict=True)),
            "start": self.window_start,
            "total": len(self.rows),
            "unfiltered": self._unfiltered_count,
            "sort": self._sort_column and self._sort_column.name,
            "descending": self._is_descending,
            "order": self._order_version,
            "chosen": selected_index,
        }

    def get_export_state(self, selected_index: int | None) -> State:
        """Return every row, and each column's two orders, with which a saved page sorts."""
        rows = self.rows.reset_index(drop=True)
        orders = {
            column.name: [_sort_by_column(rows, column, d).index.tolist() for d in (False, True)]
            for column in self.columns
        }
        return self.get_state(selected_index, len(rows)) | {"orders": orders}


def _sort_by_column(rows: pd.DataFrame, column: Column, is_descending: bool) -> pd.DataFrame:
    key = column.sort_by or column.name
    return rows.sort_values(key, ascending=not is_descending, kind="stable")
