"""Finding the columns of a manifest that hold each segment's start and end."""

import re
from collections.abc import Hashable, Iterable
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from vidinterp.data import columns
from vidinterp.data.tables import normalize_header
from vidinterp.errors import InputError

_UNIT = "(?:time|timestamp)?(?:in)?(?:s|secs?|seconds|ms|msec|milliseconds)?"
# These words have other meanings too, so they count only if their values are times.
_AMBIGUOUS_WORDS = ("begin", "onset", "from", "stop", "finish", "until", "offset", "to")
_QUALIFIER = (
    "(?:time|timestamp|t|frames?|clip|segment|action|event|index|idx|number|min|minutes|ms|s|secs?"
    "|seconds)"
)
_START_LIKE = re.compile(
    f"{_QUALIFIER}*(?:start|begin|onset){_QUALIFIER}*|(?:first|from)frame|t[01]"
    "|(?:time|frame|mark)?in(?:point|time|frame)?"
)
# Both times in one cell: [1.5, 4], 1.5-4 or 0:01 - 0:04.
_INTERVAL_HEADER = re.compile("(?:time)?(?:segment|interval|span|range|timestamp|time)s?")
_INTERVAL = r"[\[(]*\d[\d:.]*(?: *[-–] *|, +|,(?=.*[\])]))\d[\d:.]*[\])]*"
_END_LIKE = re.compile(
    f"{_QUALIFIER}*(?:end|stop|finish|until|offset|to|out|duration|dur|length|len){_QUALIFIER}*"
    "|(?:last|num|n)frames?"
)
_NOT_A_TIME = re.compile("id$|index$|fps|rate|width|height|subject|participant|fold|year|score")
# Spreadsheets and parsers put a bare clock time on a day of 1899, 1900, 1904 or 1970.
_DATE = (
    r"(?i)(?!.*\b(?:1899|1900|1904|1970)\b).*?(?:\d{4}([-/.:])\d\d?\1\d\d?|\d\d?/\d\d?/\d\d|\d{8}T"
    r"|\d\d?([-.])\d\d?\2\d{4}|\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\w*\W+\d)"
)
_SEGMENT_HINT = "To select segments, add the columns 'start' and 'end' in seconds."
_KNOWN_COLUMNS = ["video", "path", "label", "split"]


def read_segments(table: pd.DataFrame, source_name: str, *, decimal_point: bool) -> pd.DataFrame:
    """Return `table` with `start` and `end` in seconds, or unchanged if it has no segments.

    Columns of dates are metadata. `decimal_point` is as in `parse_numeric_columns`.
    """
    reserved = [column for column in ("start", "end") if column in table]
    table = table.rename(columns={c: f"source_{c}" for c in reserved if _has_dates(table[c])})
    start = _find_column(table, ["start", "begin", "onset", "from"])
    # An offset is the end of an onset, but the start of a duration.
    is_onset = normalize_header(start).startswith("onset")
    end_words = ["end", "stop", *["offset"] * is_onset, *["to", "until", "finish"] * bool(start)]
    end = _find_column(table, end_words)
    duration = None if end else _find_column(table, ["duration"])
    if duration and not start:
        start = _find_column(table, ["offset"])
    if not start and not end:
        return table

    sources = {key: name for key, name in (("start", start), ("end", end or duration)) if name}
    _check_units(list(sources.values()), source_name)
    times = pd.DataFrame(
        {name: columns.convert_clock_times(table[name]) for name in sources.values()}
    )
    times = columns.parse_numeric_columns(times, list(times), source_name, decimal_point)
    times = times.apply(lambda values: values / _get_units_per_second(str(values.name)))
    times = times.set_axis(list(sources), axis=1).reindex(columns=["start", "end"])
    starts = times["start"].fillna(0)
    if duration:
        times["end"] = (starts + times["end"]).round(9)  # 0.1 + 0.2 is 0.3 in the video's id.
    elif not end:
        _check_no_ambiguous_end_column(table.drop(columns=start), times["start"], source_name)
    problem = "start is {}, but must be a finite, non-negative number of seconds."
    columns.validate_rows((starts < 0) | np.isinf(starts), source_name, problem, starts)
    problem = "end is {}, which is not after the start."
    columns.validate_rows(times["end"] <= starts, source_name, problem, times["end"])
    renamed = [column for column in (start, end) if column]
    return table.drop(columns=renamed).assign(start=times["start"], end=times["end"])


def check_no_ambiguous_start_column(table: pd.DataFrame, source_name: str) -> None:
    """Raise if a manifest has no segment starts, but a column such as `start_frame`.

    Such a column is metadata if the files are already trimmed, as in Kinetics: the table then has a
    `youtube_id`, or each file's name has the start in it.
    """
    keys = {normalize_header(column): column for column in table}
    if "youtubeid" in keys or ("start" in table and table["start"].notna().any()):
        return
    for key, column in keys.items():
        is_start = key != "start" and _START_LIKE.fullmatch(key)
        is_dated = (is_start or column == "source_start") and _has_dates(table[column])
        if is_dated and table.groupby("path")[column].nunique().max() > 1:
            problem = f"the column {column!r} has several dates for one file"
            raise InputError(f"{source_name}: {problem}. {_SEGMENT_HINT}")
        if not is_start and not _INTERVAL_HEADER.fullmatch(key):
            continue
        starts = columns.convert_to_text(table[column])
        if not is_start and starts.str.fullmatch(_INTERVAL).all():
            starts = starts.str.extract(r"([\d:.]+)")[0]
        elif not is_start or _parse_times(starts) is None:
            continue
        if not all(
            map(_file_stem_contains_number, table["path"].tolist(), map(str, starts.tolist()))
        ):
            raise InputError(
                f"{source_name}: the column {column!r} may be the start of a segment. "
                f"{_SEGMENT_HINT} If the files are already trimmed, rename it to 'source_{column}'."
            )


def _has_dates(values: pd.Series) -> bool:
    """Return whether there are values, and all are calendar dates with or without a time."""
    present = values.dropna()
    return len(present) > 0 and all(re.match(_DATE, str(value)) for value in present)


def _file_stem_contains_number(path: str, number: str) -> bool:
    pattern = rf"(?<![0-9])0*{re.escape(number.removesuffix('.0'))}(?![0-9])"
    return bool(re.search(pattern, PurePosixPath(path).stem))


def _find_column(table: pd.DataFrame, words: Iterable[str]) -> Hashable | None:
    """Return the first column named by one of `words`, with an optional unit."""
    headers = sorted(table.columns, key=lambda column: len(normalize_header(column)))
    for word in words:
        for column in headers:
            key = normalize_header(column)
            if not re.fullmatch(word + _UNIT, key) or _has_dates(table[column]):
                continue
            if key not in _AMBIGUOUS_WORDS or _parse_times(table[column]) is not None:
                return column
    return None


def _check_units(headers: list[Hashable], source_name: str) -> None:
    """Raise if one of `headers` is in milliseconds and the other has no unit."""
    unitless = [column for column in headers if not re.search("(s|sec)$", normalize_header(column))]
    if unitless and any(_get_units_per_second(str(column)) > 1 for column in headers):
        problem = f"the column {unitless[0]!r} may be in seconds or in milliseconds"
        raise InputError(f"{source_name}: {problem}. Append '_s' or '_ms' to its header.")


def _get_units_per_second(column: str) -> int:
    return 1000 if normalize_header(column).endswith(("ms", "msec", "milliseconds")) else 1


def _parse_times(values: pd.Series) -> pd.Series | None:
    """Return `values` in seconds, or None if most of them are not numbers or clock times."""
    text = columns.convert_clock_times(values).astype("str").str.replace(",", ".")
    times = pd.to_numeric(text, errors="coerce")
    return times if 2 * times.count() > values.count() else None


def _check_no_ambiguous_end_column(
    table: pd.DataFrame, starts: pd.Series, source_name: str
) -> None:
    """Raise if a column could be the end, by its header or by values that follow `starts`."""
    for column in table.columns.difference(_KNOWN_COLUMNS, sort=False):
        key, times = normalize_header(column), _parse_times(table[column])
        is_later = times is not None and (times > starts).any() and not (times <= starts).any()
        if _END_LIKE.fullmatch(key) or (is_later and not _NOT_A_TIME.search(key)):
            raise InputError(
                f"{source_name} has a start but no end, and the column {column!r} could be one. "
                "Name it 'end' or 'duration', in seconds. To read to the end of each file, add an "
                "empty column 'end'."
            )
