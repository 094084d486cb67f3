"""The renderer-independent description of a figure, and the options that users can set on it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

from vidinterp.plotting.panels import BasePanel, HeatmapPanel, ScatterPanel
from vidinterp.utils.validation import check_choice, create_value_error

type Labels = str | Sequence[str] | Mapping[str, str] | None
type Size = str | Sequence[float] | None

WIDTHS = {"one_column": 3.25, "two_columns": 6.75}  # inches; they fit CVPR, ICML and IEEE papers
INTERVAL_NOTE = "Error bars are 95% intervals."
_MAX_INCHES = 50
_MAX_NUMBERED_POINTS = 30
_TEXT_FIELDS = ("title", "x_label", "y_label", "value_label")


@dataclass(frozen=True)
class Chart:
    """Panels that show the same named series, each with one color and marker throughout.

    Attributes:
        caption: Notes for the screen and the report. A printed figure omits them.
        style_indices: By series, the index of its color and marker. By default, 0, 1, ...
        qualifiers: By series, the terms that its legend entry must contain, even if renamed.
        sample_sizes: By series, the n of its legend entry.
        size: A key of `WIDTHS`, or (width, height) in inches.
    """

    names: Sequence[str]
    panels: Sequence[BasePanel]
    caption: str = ""
    style_indices: Sequence[int] = ()
    qualifiers: Sequence[Sequence[str]] = ()
    sample_sizes: Sequence[str] = ()
    title: str = ""
    size: Size = None

    @property
    def width(self) -> float:
        """The printed width in inches."""
        is_wide = len(self.panels) > 1 or isinstance(self.panels[0], HeatmapPanel)
        size = self.size or ("two_columns" if is_wide else "one_column")
        return WIDTHS[size] if isinstance(size, str) else size[0]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns of panels."""
        panel_count = len(self.panels)
        column_count = 2 if panel_count == 4 else min(panel_count, 3)
        if self.width < 5:
            column_count = 1 if panel_count <= 4 else 2
        return math.ceil(panel_count / column_count), column_count

    @property
    def point_key(self) -> list[str]:
        """The names of the points that print numbers, each after its number."""
        names = self.panels[0].point_names[0] if isinstance(self.panels[0], ScatterPanel) else ()
        numbered = [f"{number} {name}" for number, name in enumerate(names, 1)]
        return numbered if len(numbered) <= _MAX_NUMBERED_POINTS else []

    def get_style_index(self, series_index: int) -> int:
        """Return the index of the color and marker of a panel's solid or dashed series."""
        return (self.style_indices or range(len(self.names)))[series_index % len(self.names)]

    def format_legend(self) -> list[str]:
        """Return each series' name, with the qualifiers that it lacks and its sample size."""
        entries = []
        for index, entry in enumerate(self.names):
            for term in self.qualifiers[index] if self.qualifiers else ():
                if not re.search(rf"(?<!\w){re.escape(term)}(?!\w)", entry):
                    entry = f"{entry}, {term}" if entry else term
            size = f" (n = {self.sample_sizes[index]})" if self.sample_sizes else ""
            entries.append(entry + size)
        return entries


def customize_chart(
    chart: Chart, labels: Labels, title: str | None, size: Size, intervals: bool
) -> Chart:
    """Validate the arguments of `Plot.customize`, and return `chart` with them applied."""
    if not isinstance(title, str | None):
        raise create_value_error(title, "title", "a string")
    if isinstance(size, str):
        check_choice(size, "size", WIDTHS)
    elif size is not None and not _is_size_in_inches(size):
        expected = f"'one_column', 'two_columns' or (width, height) from 1 to {_MAX_INCHES} inches"
        raise create_value_error(size, "size", expected)
    if not check_choice(intervals, "intervals", [True, False]):
        panels = [replace(panel, bounds=()) for panel in chart.panels]
        panels = [replace(p, x_bounds=()) if isinstance(p, ScatterPanel) else p for p in panels]
        caption = chart.caption.replace(INTERVAL_NOTE, "").strip()
        chart = replace(chart, panels=panels, caption=caption)
    chart = chart if labels is None else _replace_labels(chart, labels)
    return replace(chart, title=chart.title if title is None else title, size=size or chart.size)


def _is_size_in_inches(size: object) -> bool:
    if not isinstance(size, tuple | list) or len(size) != 2:
        return False
    return all(isinstance(side, Real) and 1 <= float(side) <= _MAX_INCHES for side in size)


def _replace_labels(chart: Chart, labels: Labels) -> Chart:
    labels = [labels] if isinstance(labels, str) else labels
    texts = list(labels.values()) if isinstance(labels, Mapping) else labels
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise create_value_error(labels, "labels", "a list or a dict of strings")
    if not isinstance(labels, Mapping):
        if len(texts) != len(chart.names):
            raise create_value_error(labels, "labels", f"a name for each of {list(chart.names)}")
        return replace(chart, names=texts)
    fields = [{f: getattr(p, f) for f in _TEXT_FIELDS if hasattr(p, f)} for p in chart.panels]
    choices = [*chart.names, *(text for texts in fields for text in texts.values() if text)]
    choices += [name for panel in chart.panels for name in panel.line_names]
    for key in labels:
        check_choice(key, "A key of labels", dict.fromkeys(["x", "y", *choices]))
    panels = []
    for panel, texts_by_field in zip(chart.panels, fields, strict=True):
        changes: dict = {field: labels.get(text, text) for field, text in texts_by_field.items()}
        changes |= {f"{axis}_label": labels[axis] for axis in "xy" if axis in labels}
        changes["line_names"] = [labels.get(name, name) for name in panel.line_names]
        panels.append(replace(panel, **changes))
    return replace(chart, names=[labels.get(name, name) for name in chart.names], panels=panels)
