"""The rows of one labeled frame as plain values, and the validation of an edit to them."""

import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS, NO_BOX, TRACK_COLUMNS
from vidinterp.data.class_lists import normalize_class_name
from vidinterp.errors import InputError
from vidinterp.utils.validation import create_value_error

type Box = tuple[float, ...]  # x1, y1, x2, y2 in pixels

MAX_ROWS_PER_FRAME = 1000
MAX_NAME_LENGTH = 200
MIN_BOX_SIDE = 3  # pixels; `read_tracks` takes smaller corners for fractions of the frame
_NAME_COLUMNS = ("track", "label")
# `read_tracks` reads -1 as no track, and 1.0 as 1.
_RESERVED_TRACK = re.compile(r"-1|-?\d+[.,]0")


class FrameRow(NamedTuple):
    """A drawn box. Without `box` the track is absent, and without `track` the frame is empty."""

    track: str | None
    label: str | None
    box: Box | None


def convert_to_frame_rows(tracks: pd.DataFrame) -> list[FrameRow]:
    """Return a FrameRow for each row of a tracks table."""
    names = ([n if isinstance(n, str) else None for n in tracks[c].tolist()] for c in _NAME_COLUMNS)
    corners = zip(*(tracks[column].tolist() for column in BOX_COLUMNS), strict=True)
    boxes = (None if math.isnan(box[0]) else box for box in corners)
    return [FrameRow(*values) for values in zip(*names, boxes, strict=True)]


def convert_to_tracks(rows_by_video: Mapping[str, Mapping[int, list[FrameRow]]]) -> pd.DataFrame:
    """Return the tracks table of rows that are given by video id and frame index."""
    records = [
        (video_id, frame, row.track, row.label, *(row.box or NO_BOX))
        for video_id, rows_by_frame in rows_by_video.items()
        for frame, rows in rows_by_frame.items()
        for row in rows
    ]
    columns = list(zip(*records, strict=True)) or [()] * len(TRACK_COLUMNS)
    dtypes = ["str", "int64", "str", "str", *["float64"] * 4]
    arrays = map(pd.array, columns, dtypes)
    return pd.DataFrame(dict(zip(TRACK_COLUMNS, arrays, strict=True)))


def parse_frame_rows(values: Any, name: str) -> list[FrameRow]:
    """Parse a JSON list of objects with the keys `track`, `label` and `box`."""
    if not isinstance(values, list) or len(values) > MAX_ROWS_PER_FRAME:
        raise InputError(f"{name} must be a list of at most {MAX_ROWS_PER_FRAME:,} boxes.")
    rows = []
    for value in values:
        if not isinstance(value, dict) or value.keys() != set(FrameRow._fields):
            raise create_value_error(value, name, "objects with a track, a label and a box")
        track, label, box = FrameRow(**value)
        for field, text in (("track", track), ("label", label)):
            if not isinstance(text, str | None):
                raise create_value_error(text, field, "text")
        is_box = isinstance(box, list | tuple) and len(box) == len(BOX_COLUMNS)
        if box is not None and not (is_box and all(type(c) in (int, float) for c in box)):
            raise create_value_error(box, "box", "the four numbers x1, y1, x2, y2")
        rows.append(FrameRow(track, label, box and tuple(box)))
    return rows


def validate_frame_rows(
    rows: Sequence[FrameRow], frame_size: tuple[int, int], stored_values: Container[object]
) -> None:
    """Raise InputError unless `read_tracks` would return `rows` as they are.

    Names and boxes in `stored_values` come from the file, and are exempt from the limits.
    """
    tracks = [row.track for row in rows]
    if None in tracks and rows != [FrameRow(None, None, None)]:
        raise InputError("Each box needs a track, and an empty frame can have no other row.")
    for index, (track, label, box) in enumerate(rows):
        if track in tracks[:index]:
            raise InputError(f"track {track!r} is on this frame twice. Use one for each actor.")
        for field, text in (("track", track), ("label", label)):
            if text is not None and text not in stored_values:
                _validate_name(text, field)
        if box is not None and box not in stored_values:
            _validate_box(box, *frame_size)


def has_same_rows(first: Iterable[FrameRow], second: Iterable[FrameRow]) -> bool:
    """Compare two frames, ignoring order, the spelling of classes and rounding errors."""

    def create_key(row: FrameRow) -> tuple:
        label = normalize_class_name(row.label) if row.label and row.box else None
        return row.track, label, *(round(corner, 4) for corner in row.box or ())

    return set(map(create_key, first)) == set(map(create_key, second))


def _validate_name(text: str, field: str) -> None:
    if not 0 < len(text) <= MAX_NAME_LENGTH or not text.isprintable() or text != text.strip():
        expected = f"1 to {MAX_NAME_LENGTH} printable characters, without surrounding spaces"
        raise create_value_error(text[: MAX_NAME_LENGTH + 1], field, expected)
    if field == "track" and _RESERVED_TRACK.fullmatch(text):
        raise create_value_error(text, field, "a name or a whole number other than -1")


def _validate_box(box: Box, width: int, height: int) -> None:
    x1, y1, x2, y2 = box
    if not (0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height):  # NaN fails too.
        raise create_value_error(box, "box", f"x1 < x2 and y1 < y2 in a frame of {width}×{height}")
    if min(x2 - x1, y2 - y1) < MIN_BOX_SIDE:
        raise create_value_error(box, "box", f"at least {MIN_BOX_SIDE} pixels wide and high")
