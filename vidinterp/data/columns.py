"""Parsing and validating table columns, and escaping spreadsheet formulas."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vidinterp.errors import InputError

# Explicit, because Arrow trims all of these while its \s matches ASCII alone.
_SPACE = "\t-\r\x1c- \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_SIGN = "[-=+@\uff1d\uff0b\uff0d\uff20]"  # with their full-width forms
# A spreadsheet would run these as formulas, or a reader would trim them. A leading apostrophe
# prevents both, so text that already looks escaped needs one more.
_UNSAFE = rf"(?:'*(?:{_SIGN}|[{_SPACE}])|(?s:.*)[{_SPACE}]$)"
# A spreadsheet that expects other delimiters than commas starts a new cell inside the text.
_BREAK, _FORMULA = r"([;\t\n])", rf"""(['" ]*{_SIGN})"""
_MISSING_VALUE_WORDS = ["na", "n/a", "#n/a", "nan", "-nan", "+nan", "null", "none", "-"]
_NUMBER = r"(?i)[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"
_GROUPED_NUMBER = r"[+-]?[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+(?:[{1}]\d+)?"
_AMBIGUOUS_NUMBER = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


def validate_rows(
    is_invalid: pd.Series, source_name: str, problem: str, values: pd.Series | None = None
) -> None:
    """Raise InputError for the first invalid row. `{}` in `problem` stands for its value."""
    if not is_invalid.any():
        return
    first, other_count = int(is_invalid.to_numpy().argmax()), int(is_invalid.sum()) - 1
    if values is not None:
        problem = problem.replace("{}", repr(values.iloc[first : first + 1].tolist()[0])[:200], 1)
    others = f" (and {other_count:,} more)" if other_count else ""
    raise InputError(f"{source_name}, row {is_invalid.index[first]}{others}: {problem}")


def check_no_total_row(videos: pd.Series, source_name: str) -> None:
    """Raise if the last row is a spreadsheet's summary, such as "Total"."""
    last = videos.iloc[-1:]
    if last.str.fullmatch("(?i)(grand )?totals?:?|sum|mean|average|```").any():
        is_unique = last.map(videos.value_counts()) == 1
        validate_rows(is_unique, source_name, "{} is no video. Delete the row.", last)


def escape_formulas(cells: pd.Series) -> pd.Series:
    """Prefix an apostrophe wherever a spreadsheet would parse a formula or strip whitespace."""
    # pandas leaves a carriage return unquoted, and a spreadsheet starts a new row there.
    cells = cells.str.replace("\r\n?", "\n", regex=True)
    cells = cells.str.replace(_BREAK + _FORMULA, r"\1'\2", regex=True)
    return cells.mask(cells.str.match(_UNSAFE), "'" + cells)


def unescape_formulas(cells: pd.Series) -> pd.Series:
    """Invert `escape_formulas`, and strip the other cells. An empty cell becomes missing."""
    text = cells.str.strip()
    if _contains_character(cells, "'"):
        cells = cells.str.lstrip(" ")
        text = text.mask(cells.str.match("'" + _UNSAFE), cells.str[1:])
        text = text.str.replace(f"{_BREAK}'{_FORMULA}", r"\1\2", regex=True)
    return _mask_empty_strings(text)


def convert_to_text(values: pd.Series) -> pd.Series:
    """Convert to strings. Integers that are floats because of a missing value lose their '.0'."""
    if values.dtype.kind == "f" and (values.dropna() % 1 == 0).all():
        values = values.astype("Int64")
    return _mask_empty_strings(values.astype("str"))


def is_in(ids: pd.Series | pd.Index, others: Collection[str]) -> np.ndarray:
    """Return `ids.isin(others)`, which is slow on Arrow strings if `others` is large."""
    return np.asarray(ids.astype(object).isin(others))


def parse_boolean_column(table: pd.DataFrame, column: str, source_name: str) -> pd.Series | bool:
    """Parse true/false, yes/no or 1/0. A missing value or column is true."""
    if column not in table or table[column].dtype == bool:
        return table.get(column, True)
    words = convert_to_text(table[column]).str.lower().str.replace("[.,]0$", "", regex=True)
    is_true = words.fillna("true").isin(["true", "yes", "1"])
    problem = f"{column} is {{}}, but must be true or false."
    validate_rows(~is_true & ~words.isin(["false", "no", "0"]), source_name, problem, table[column])
    return is_true


def convert_clock_times(values: pd.Series) -> pd.Series:
    """Convert timedeltas, and clock times such as 1:02:03.5, to seconds. Keep other cells."""

    def format_seconds(clock: str) -> str:
        parts = reversed(clock.replace(",", ".").split(":"))
        # An exponent, unlike a decimal mark, does not affect how the other cells are parsed.
        return f"{round(sum(float(part) * 60**i for i, part in enumerate(parts)) * 1e6)}e-6"

    if values.dtype.kind in "iufm":
        return values.dt.total_seconds() if values.dtype.kind == "m" else values
    text = convert_to_text(values)
    is_clock = text.str.fullmatch(r"\d+(?::[0-5]?\d){1,2}(?:[.,]\d+)?")
    return text.mask(is_clock, text[is_clock].map(format_seconds))


def parse_numeric_columns(
    table: pd.DataFrame, columns: Sequence[str], source_name: str, decimal_point: bool
) -> pd.DataFrame:
    """Return `table` with `columns` as float64.

    1,234 and 1.234 are ambiguous, and raise InputError unless another number shows the decimal
    mark. With `decimal_point`, the mark is a point whenever no number contains a comma.
    """
    texts = {c: convert_to_text(table[c]) for c in columns if table[c].dtype.kind not in "iuf"}
    marks = {"."}
    if not decimal_point or any(_contains_character(text, ",") for text in texts.values()):
        marks = {mark for mark in ".," if any(_has_decimal_mark(mark, t) for t in texts.values())}
    parsed = {column: _parse_numbers(text, marks, source_name) for column, text in texts.items()}
    return table.assign(**{c: parsed.get(c, table[c]).astype("float64") for c in columns})


def _contains_character(cells: pd.Series, character: str) -> bool:
    return cells.str.contains(character, regex=False).any()


def _mask_empty_strings(text: pd.Series) -> pd.Series:
    is_empty = text == ""
    return text.mask(is_empty) if is_empty.any() else text


def _has_decimal_mark(mark: str, cells: pd.Series) -> bool:
    """Return whether an unambiguous cell uses `mark` as its decimal mark."""
    cells = cells[cells.str.contains(mark, regex=False)]
    is_last_mark = cells.str.fullmatch(f"[^{mark}]*[{mark}][^.,]*")
    return (is_last_mark & ~cells.str.fullmatch(_AMBIGUOUS_NUMBER)).any()


def _parse_numbers(cells: pd.Series, marks: set[str], source_name: str) -> pd.Series:
    """Parse `cells` with one Arrow cast if they are plain numbers with the decimal `marks`."""
    if marks == {"."} or not _contains_character(cells, "."):
        with suppress(pa.ArrowInvalid):
            return _cast_to_float(cells.str.replace(",", ".") if marks == {","} else cells)
    return _parse_formatted_numbers(cells, marks, source_name)


def _parse_formatted_numbers(cells: pd.Series, marks: set[str], source_name: str) -> pd.Series:
    """Parse `cells` that may have padding, thousands separators or words for a missing value."""
    text = cells.str.strip().str.replace("−", "-", regex=False)
    text = text.mask(text.str.lower().isin(_MISSING_VALUE_WORDS))
    if len(marks) != 1:
        problem = f"{cells.name} is {{}}, which may have a decimal mark or a thousands separator."
        hint = "Save the table with commas between cells, and no thousands separators."
        validate_rows(text.str.fullmatch(_AMBIGUOUS_NUMBER), source_name, f"{problem} {hint}", text)
    decimal, thousands = (",", ".") if marks == {","} else (".", ",")
    separators = thousands + " '’\u00a0\u202f"
    is_grouped = text.str.fullmatch(_GROUPED_NUMBER.format(separators, decimal))
    text = text.mask(is_grouped, text.str.replace(f"[{separators}]", "", regex=True))
    text = text.str.replace(",", ".", regex=False)
    is_invalid = text.notna() & ~text.str.fullmatch(_NUMBER)
    validate_rows(is_invalid, source_name, f"{cells.name} is {{}}, but must be a number.", cells)
    return _cast_to_float(text)


def _cast_to_float(text: pd.Series) -> pd.Series:
    # Arrow rounds correctly, which pd.to_numeric does not, so written floats round-trip exactly.
    numbers = pc.cast(pa.array(text), pa.float64())
    return pd.Series(numbers.to_numpy(zero_copy_only=False), text.index)
