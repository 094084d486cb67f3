"""Building the data that the player draws for one video. The browser computes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vidinterp.widgets.messages import Badge, Bar, Card, Lane, Mark, Series, SeriesStyle, State


@dataclass
class Scene:
    lanes: list[Lane]
    marks: list[Mark]
    boxes: list[State]  # the layers of boxes or mask outlines
    cards: list[Card]
    badges: list[Badge]


def to_json_numbers(values: ArrayLike, decimals: int = 4) -> Any:
    """Round `values` and convert them to lists, with None for a value that is not finite."""
    values = np.asarray(values, float).round(decimals)
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]


def format_decimal(value: float) -> str:
    return "–" if pd.isna(value) else f"{value:.2f}"


def create_series(
    name: str, color: str, style: SeriesStyle, y: ArrayLike, x: ArrayLike | None = None
) -> Series:
    """Create a series with the values `y` at the frame indices `x`, by default at every frame."""
    frames = None if x is None else np.asarray(x, int).tolist()
    return Series(name=name, color=color, style=style, x=frames, y=to_json_numbers(y))


def create_ticks(name: str, color: str, frames: ArrayLike, total: int | str = 0) -> Series:
    """Create a tick at each of `frames`. The legend shows `total`, by default their number."""
    return create_series(name, color, "ticks", (), frames) | {"total": total or np.size(frames)}


def create_lane(name: str, *series: Series, y_range: Sequence[float] = (0, 1)) -> Lane:
    return Lane(name=name, series=list(series), range=to_json_numbers(y_range))


def create_mark(frame: int, name: str = "", color: str = "grey") -> Mark:
    return Mark(frame=int(frame), name=name, color=color)


def create_box_layer(name: str, color: str, line: str, rows: pd.DataFrame) -> State:
    """Create a layer from rows of a tracks table. `line` is "solid", "dashed" or "thin"."""
    rows = rows[rows["x1"].notna()]
    corners = to_json_numbers(rows[["x1", "y1", "x2", "y2"]], 1)
    labels = rows["label"].astype("str").fillna("").tolist() if "label" in rows else None
    boxes = {"frames": rows["frame"].tolist(), "corners": corners, "labels": labels}
    return {"name": name, "color": color, "line": line, **boxes}


def create_bar(name: str, value: float, color: str, note: str = "", text: str = "") -> Bar:
    """Create a bar for a `value` from 0 to 1. `text` defaults to the value as a decimal."""
    text = text or format_decimal(value)
    return Bar(name=name, value=to_json_numbers(value) or 0, text=text, color=color, note=note)


def create_card(**fields: Unpack[Card]) -> Card:
    return Card(bars=[], facts=[], until=None) | fields
