"""Formatting of numbers, names and results for display."""

from __future__ import annotations

__lazy_modules__ = ["pandas", "vidinterp.stats"]

import html
import math
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from vidinterp.stats import INTERVAL_SUFFIXES

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Replace terminal and bidirectional control characters by their escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun: '1 video', '1,200 videos'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_percent(
    fraction: float, decimals: int = 1, *, trim: bool = False, signed: bool = False, unit: str = "%"
) -> str:
    """Format 0.125 as '12.5%', and a missing value as '–'. `trim` drops trailing zero decimals."""
    if pd.isna(fraction):
        return "–"
    text = f"{100 * fraction:{'+' * signed}z.{decimals}f}"
    return (text.rstrip("0").rstrip(".") if trim and decimals else text) + unit


def format_estimate(
    value: float, low: float = math.nan, high: float = math.nan, *, is_difference: bool = False
) -> str:
    """Format a proportion as '87.0% (79.0 to 92.2)', or a difference as '+4.0 (-1.5 to +9.5)'."""
    format_points = partial(format_percent, signed=is_difference, unit="")
    text = format_points(value) if is_difference else format_percent(value)
    if math.isnan(value) or not low < high:
        return text
    # Only the interval of a ratio can be wider than the whole range of a proportion.
    if high - low > (2 if is_difference else 1):
        return f"{text} (too few videos)"
    return f"{text} ({format_points(low)} to {format_points(high)})"


def format_estimate_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Replace each triple of columns `NAME, NAME_low, NAME_high` by one text column."""
    for name in [name for name in table if f"{name}_low" in table]:
        columns = [name + suffix for suffix in INTERVAL_SUFFIXES]
        texts = [
            format_estimate(*row, is_difference="difference" in name.lower())
            for row in table[columns].to_numpy()
        ]
        table = table.assign(**{name: texts}).drop(columns=columns[1:])
    return table


def shorten_paths(value: Any) -> Any:
    """Replace each absolute path in nested lists and dicts by its last component.

    Args:
        value: A string, or a list or dict of values. Other values are returned unchanged.
    """
    if isinstance(value, dict):
        return {key: shorten_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shorten_paths(item) for item in value]
    is_path = isinstance(value, str) and (value.startswith("~/") or Path(value).is_absolute())
    return Path(value).name if is_path else value


def get_short_names(paths: Iterable[Path]) -> dict[str, Path]:
    """Map the shortest unique suffix of each distinct path to that path."""
    paths = list(dict.fromkeys(paths))
    names = {}
    for path in paths:
        start = -1
        while any(other != path and other.parts[start:] == path.parts[start:] for other in paths):
            start -= 1
        names["/".join(path.parts[start:])] = path
    return names


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Append ' #N', the position from 1, to each name that occurs more than once."""
    return [f"{name} #{i}" if names.count(name) > 1 else name for i, name in enumerate(names, 1)]


class PrintableResult:
    """Base class of results that display as paragraphs and tables, in text and in HTML."""

    def _get_sections(self) -> list[str | pd.DataFrame]:
        raise NotImplementedError

    def __repr__(self) -> str:
        texts = (
            section if isinstance(section, str) else section.to_string(index=False)
            for section in self._get_sections()
        )
        return escape_control_characters("\n\n".join(texts))

    def _repr_html_(self) -> str:
        body = "".join(
            f'<p style="white-space:pre-line">{html.escape(section)}</p>'
            if isinstance(section, str)
            else section.to_html(index=False, border=0)
            for section in self._get_sections()
        )
        # These CSS classes stop MathJax from interpreting dollar signs in names.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
