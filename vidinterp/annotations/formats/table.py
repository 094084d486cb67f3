"""Reading tables of boxes or frames, and the batch of rows that every format is read into."""

import math
import re
from collections.abc import Sequence, Set
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vidinterp.annotations.box_validation import MAX_OVERSHOOT, OPTIONAL_SIZE_COLUMNS, SIZE_COLUMNS
from vidinterp.annotations.boxes import BOX_COLUMNS, TRACK_COLUMNS, cast_track_columns
from vidinterp.data import columns, tables
from vidinterp.data.columns import convert_to_text, validate_rows
from vidinterp.data.tables import TableSource, get_source_name, normalize_header
from vidinterp.data.text_files import read_text, split_list_lines
from vidinterp.errors import InputError
from vidinterp.utils.concurrency import capture_input_error
from vidinterp.utils.files import PathLike

type BoxRecord = tuple[Any, ...]  # location in the file, video, frame, track, label, x1, y1, x2, y2
_ALIASES = {
    "video": ("video id", "video name", "path", "file", "file name"),
    "frame": ("frame index", "frame idx", "frame number", "frame id"),
    "track": ("track id",),
    "label": ("class", "class name"),
    "x1": ("x min", "xtl"),
    "y1": ("y min", "ytl"),
    "x2": ("x max", "xbr"),
    "y2": ("y max", "ybr"),
    "drawn": (),
    "mask": ("mask path", "mask file"),
}
_NUMBER_ROW = re.compile(r'(?:"?[-+]?\d[\d.e+]*"?[,;\s]+){2}', re.I)  # a MOT frame and id
_BLANK = "\ufeff \t\r\n".encode()
_SIZE_PREFIXES = ("image", "img", "video", "")  # of other headers for the frame's width and height
_ACTION_COLUMNS = {"action", "activity", "behavior", "behaviour"}
_OTHER_BOX_COLUMNS = {"x", "left", "bbleft", "bbox", "box", "cx", "xcenter"}


class AnnotationBatch(NamedTuple):
    """The rows of one table or annotation task, within which track ids are consistent."""

    origin: str  # its name in messages
    # A DataFrame is indexed by location in the file. A list holds the keyframes of a tool, which
    # displays a track's last box until the video ends.
    rows: pd.DataFrame | list[BoxRecord]
    is_table: bool = False  # Track ids are stable across files, and frames are segment-relative.
    is_file: bool = True
    has_frame_size: bool = False  # It states the resolution that its boxes were drawn at.
    # The (video, frame) whose labels the tool imported. A box missing from one was deleted.
    imported_frames: Sequence[tuple[str, int]] = ()
    attribute_names: Set[str] = frozenset()  # candidates for `label_attribute`
    interpolated_rows: Sequence[BoxRecord] = ()  # added to the export by the tool


class NotTracksError(InputError):
    """A file is not an annotation file, so it can be skipped in a directory."""


def create_tracks_table(records: Sequence[BoxRecord]) -> pd.DataFrame:
    rows = pd.DataFrame(records, columns=["location", *TRACK_COLUMNS]).set_index("location")
    return cast_track_columns(rows.assign(frame=rows["frame"].clip(-(2**62), 2**62)))


def is_table(source: TableSource) -> bool:
    if isinstance(source, pd.DataFrame):
        return True
    return Path(source).suffix.lower() in (".csv", ".tsv", ".txt") and not is_mot_file(Path(source))


def is_mot_file(path: Path) -> bool:
    """Return whether `path` is a text file with a row of numbers in place of a header.

    A gt.txt is one unless it has a table's columns, so that a malformed one is never skipped.
    """
    if path.suffix.lower() != ".txt":
        return False
    start = capture_input_error(lambda file: read_text(file, 4096), path)
    if isinstance(start, InputError):  # A sequence without a box has an empty file.
        return path.name == "gt.txt"
    if _NUMBER_ROW.match(next(iter(split_list_lines(start, str(path)).values()), "")):
        return True
    return path.name == "gt.txt" and not has_column(path, "video")


def read_number_rows(path: Path, origin: str, low: int, high: int) -> dict[int, list[float]]:
    """Return `low` to `high` numbers for each line, by line number. The file may be blank."""
    is_blank = path.is_file() and path.stat().st_size < 16 and not path.read_bytes().strip(_BLANK)
    rows = {}
    for row, line in split_list_lines("" if is_blank else read_text(path), origin).items():
        # Beside another delimiter, a comma between two digits is a decimal mark.
        line = re.sub(r"(?<=\d),(?=\d)", ".", line) if re.search(r"[;\t]|\d \d", line) else line
        cells = re.split(r" *[,;\t] *|\s+", re.sub('["\ufeff]', "", line))
        try:
            rows[row] = numbers = list(map(float, cells))
        except ValueError:
            numbers = []
        if not (low <= len(numbers) <= high and all(map(math.isfinite, numbers))):
            problem = f"expected {low} to {high} numbers for a box, got {line[:100]!r}."
            raise InputError(f"{origin}, row {row}: {problem}")
    return rows


def read_column_keys(source: TableSource) -> set[str]:
    """Return the normalized headers of `source`, without reading its rows."""
    if isinstance(source, pd.DataFrame):
        return set(map(normalize_header, [*source.columns, *source.index.names]))
    return find_header(source).keys


def find_header(path: PathLike) -> tables.TableHeader:
    return tables.find_table_header(path, ["uncertainty", *_ALIASES, *chain(*_ALIASES.values())])


def has_column(source: TableSource, *names: str) -> bool:
    """Return whether `source` has one of the columns `names`, under any alias."""
    headers = chain(names, *(_ALIASES[name] for name in names))
    return not read_column_keys(source).isdisjoint(map(normalize_header, headers))


def read_frame_table(
    source: TableSource, required: Sequence[str] = (), numeric: Sequence[str] = BOX_COLUMNS
) -> pd.DataFrame:
    """Read a table with `video` and `frame`. `drawn` is false in the rows of `fill_tracks`."""
    rows = tables.read_table(source, ["video", "frame", *required], numeric, ["frame"], _ALIASES)
    columns.check_no_total_row(rows["video"], get_source_name(source))
    return rows.assign(drawn=columns.parse_boolean_column(rows, "drawn", get_source_name(source)))


def read_box_table(source: TableSource, label_attribute: str | None) -> AnnotationBatch:
    origin = get_source_name(source)
    if not has_column(source, *BOX_COLUMNS):
        # Boxes in another convention must not be skipped as an unrelated file.
        is_unrelated = read_column_keys(source).isdisjoint(_OTHER_BOX_COLUMNS)
        error_type = NotTracksError if is_unrelated else InputError
        raise error_type(f"{origin} has no columns for the corners x1, y1, x2 and y2 (pixels).")
    # A column `weight` without `drawn` is not from fill_tracks, and may be the actor's weight.
    weight = ["weight"] * ({"drawn", "weight"} <= read_column_keys(source))
    table = read_frame_table(source, numeric=[*BOX_COLUMNS, *SIZE_COLUMNS, *weight])
    headers = {normalize_header(column): column for column in table}
    rows = cast_track_columns(table).assign(**table[["drawn", *weight]])
    if weight and "confidence" in headers:
        # Text, as in an annotator's own column of this name, is ignored and is not an error.
        confidence = convert_to_text(table[headers["confidence"]]).str.replace(",", ".")
        rows["confidence"] = pd.to_numeric(confidence, errors="coerce").astype(float)
    corner_count = rows[BOX_COLUMNS].notna().sum(axis=1)
    problem = "the box lacks a corner. Give all of x1 to y2, or none."
    validate_rows(corner_count.between(1, 3), origin, problem)
    _check_no_sum_row(rows[corner_count == 4], origin)
    if any(column in table for column in SIZE_COLUMNS):
        rows[SIZE_COLUMNS] = sizes = table.reindex(columns=SIZE_COLUMNS)
        is_valid = ((sizes > 0) & np.isfinite(sizes)).all(axis=1) | sizes.isna().all(axis=1)
        validate_rows(~is_valid, origin, "frame_width and frame_height must both be positive.")
    elif (implied_sizes := _find_frame_sizes(table, headers, rows)) is not None:
        rows[OPTIONAL_SIZE_COLUMNS] = implied_sizes
    names = {str(column) for key, column in headers.items() if key in _ACTION_COLUMNS}
    if label_attribute and (key := normalize_header(label_attribute)) in headers:
        rows["label"] = convert_to_text(table[headers[key]]).fillna(rows["label"])
        names.add(str(headers[key]))
    # pandas saves ids as 1.0 in a column with gaps, and trackers write -1 for no track.
    track = rows["track"].str.replace(r"^(-?\d+)[.,]0$", r"\1", regex=True)
    return AnnotationBatch(
        origin,
        rows.assign(track=track.mask(track == "-1")),
        is_table=True,
        is_file=not isinstance(source, pd.DataFrame),
        has_frame_size=rows.filter([*SIZE_COLUMNS, *OPTIONAL_SIZE_COLUMNS]).count().any(),
        attribute_names=names,
    )


def _find_frame_sizes(table: pd.DataFrame, headers: dict, rows: pd.DataFrame) -> np.ndarray | None:
    """Return columns such as `width` and `height`, unless they describe the boxes."""
    for prefix in _SIZE_PREFIXES:
        names = [headers.get(prefix + side) for side in ("width", "height")]
        if None in names:
            continue
        numbers = table[names].apply(pd.to_numeric, errors="coerce").astype(float)
        sizes, boxes = numbers.to_numpy(), rows[BOX_COLUMNS].to_numpy()
        is_per_video = (numbers.groupby(rows["video"].array).nunique() <= 1).all(axis=None)
        is_box_size = (abs(boxes[:, 2:] - boxes[:, :2] - sizes) <= 1).all(axis=1)
        fits = (boxes[:, 2:] <= (1 + MAX_OVERSHOOT) * sizes).all(axis=1) & ~is_box_size
        if is_per_video and 2 * fits.sum() > rows["x1"].count():
            return np.where((sizes > 0) & (sizes < np.inf), sizes, np.nan)
    return None


def _check_no_sum_row(rows: pd.DataFrame, origin: str) -> None:
    """Raise if the first or last row is the sum of the other boxes, whatever its name."""
    if len(rows) < 3:
        return
    outer_rows = rows.iloc[[0, -1]]
    is_sum = np.isclose(2 * outer_rows[BOX_COLUMNS], rows[BOX_COLUMNS].sum(), rtol=1e-4).all(axis=1)
    if is_sum.any():
        names = outer_rows["video"]
        is_unique = names.map(rows["video"].value_counts()) == 1
        is_total = is_sum & is_unique & ~names.str.contains(r"[./]\w")
        validate_rows(is_total, origin, "{} is the sum of the other rows. Delete the row.", names)
