"""Reading and writing CSV and TSV tables.

The reader accepts any common delimiter, a title above the header, blank rows, and headers in any
case. Names such as 00123 and NA stay text.
"""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow

from vidinterp.data.columns import (
    convert_clock_times,
    convert_to_text,
    escape_formulas,
    parse_numeric_columns,
    unescape_formulas,
    validate_rows,
)
from vidinterp.data.text_files import read_text
from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike, atomic_write

type TableSource = PathLike | pd.DataFrame
MAX_COLUMNS = 2000
MAX_CELLS = 100_000_000
# These columns are always text, even if their values look like numbers.
NAME_COLUMNS = ("video", "path", "label", "predicted", "group", "split", "track")
_HEADER_SEARCH_CHARACTERS = 100_000
_HEADER_SEARCH_ROWS = 30


class TableHeader(NamedTuple):
    row: int  # from 1
    line: int  # lines above it, which differs from the rows if a title holds a line break
    delimiter: str
    cells: list[str]

    @property
    def keys(self) -> set[str]:
        return {*map(normalize_header, self.cells)} - {""}

    @property
    def has_decimal_point(self) -> bool:
        """Where spreadsheets separate cells by semicolons, a point often separates thousands."""
        return self.delimiter != ";"


def read_table(
    source: TableSource,
    required: Sequence[str] = (),
    numeric: Sequence[str] = (),
    integer: Sequence[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
    times: Sequence[str] = (),
) -> pd.DataFrame:
    """Read and validate a table, and undo the formula escaping of a file that vidinterp wrote.

    Args:
        source: A CSV or TSV file, or a DataFrame, which is not modified.
        required: Columns that must exist and have a value in every row.
        numeric: Columns to parse as float64, if present.
        integer: Columns to parse as int64, if present.
        aliases: Alternative headers for each column, in order of preference.
        times: Columns of seconds or h:mm:ss to parse as float64 seconds, if present.

    Returns:
        The table. A file's other columns are text, and its index is the row number from 1.

    Raises:
        InputError: The file is unreadable, or a column or value is missing, invalid or ambiguous.
    """
    name, decimal_point = get_source_name(source), True
    known = dict.fromkeys((*NAME_COLUMNS, *required, *numeric, *integer, *times))
    spellings = {c: (c, *(aliases or {}).get(c, ())) for c in (*(aliases or {}), *known)}
    if isinstance(source, pd.DataFrame):
        levels = set(source.index.names)
        table = source.reset_index() if levels & {*spellings} and not levels & {*source} else source
        table = table if table.index.is_unique else table.reset_index(drop=True)
    else:
        header = find_table_header(source, [word for words in spellings.values() for word in words])
        table, decimal_point = _read_data_rows(header, source), header.has_decimal_point
    table = _rename_columns(table, spellings, name)

    if missing := [column for column in required if column not in table]:
        actual = f"its header is {', '.join(map(str, table))[:200]!r}"
        raise InputError(f"{name} has no column {missing[0]!r}; {actual}. Add it, or rename one.")
    numeric = [column for column in dict.fromkeys((*numeric, *integer, *times)) if column in table]
    for column in known:
        if column in table and (column in times or column not in numeric):
            convert = convert_clock_times if column in times else convert_to_text
            table[column] = convert(table[column])
    if "split" in table:
        table["split"] = table["split"].str.strip().str.lower()
    table = parse_numeric_columns(table, numeric, name, decimal_point)
    for column in dict.fromkeys((*required, *(c for c in integer if c in table))):
        values = table[column]
        validate_rows(values.isna(), name, f"{column} has no value. Add it, or delete the row.")
        if column in numeric:
            validate_rows(values.abs() == math.inf, name, f"{column} is {{}}: not finite.", values)
        if column in integer:
            is_integer = (values == values.round()) & (values.abs() < 2**53)
            validate_rows(~is_integer, name, f"{column} is {{}}, but must be an integer.", values)
            table[column] = values.astype("int64")
    return table


def format_csv(table: pd.DataFrame, delimiter: str = ",") -> str:
    """Return CSV text with spreadsheet formulas escaped. `read_table` restores the values."""
    escaped = table.copy(deep=False)
    for column in table.select_dtypes(exclude=["number", "bool"]):
        escaped[column] = escape_formulas(table[column].astype("str"))
    escaped.columns = pd.Index(escape_formulas(pd.Series(table.columns, dtype="str")))
    return escaped.to_csv(sep=delimiter, index=False, lineterminator="\n")


def write_table(table: pd.DataFrame, path: PathLike) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(format_csv(table), encoding="utf-8", newline="")


def get_source_name(source: object) -> str:
    """Return the name of `source` for messages."""
    return str(source) if isinstance(source, str) or hasattr(source, "__fspath__") else "the table"


def normalize_header(cell: object) -> str:
    """Return one key for 'Grad Norm', 'gradNorm' and 'grad_norm'."""
    return re.sub(r"[\W_]", "", str(cell)).casefold()


def find_table_header(path: PathLike, names: Collection[str]) -> TableHeader:
    """Return the row and delimiter that match the most `names`, or else give the most cells."""
    keys = {normalize_header(name) for name in names}
    sample = read_text(path, _HEADER_SEARCH_CHARACTERS)
    best, best_score = TableHeader(1, 0, "\t", []), (0, 0, 0)
    # Tab comes first so that it wins for a single column, whose cells may then hold commas.
    for delimiter in "\t,;|":
        rows = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
        line = 0
        for row, cells in zip(range(1, _HEADER_SEARCH_ROWS + 1), rows, strict=False):
            header = TableHeader(row, line, delimiter, cells)
            match_count = len(header.keys & keys)
            filled_count = sum(bool(cell.strip()) for cell in cells)
            score = (match_count, filled_count, len(cells) if match_count else 0)
            if score > best_score:
                best, best_score = header, score
            line = rows.line_num
    return best


def _read_data_rows(header: TableHeader, path: PathLike) -> pd.DataFrame:
    """Return the rows below `header` as text, without blank rows and unnamed columns."""
    # An unclosed quote consumes the appended blank row. Concatenated files have inner BOMs.
    content = (read_text(path).split("\n", header.line)[-1].replace("\ufeff", "") + "\n\n").encode()
    if len(header.cells) > min(MAX_COLUMNS, MAX_CELLS / content.count(b"\n")):
        limits = f"{MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells"
        raise InputError(f"{path} has over {limits}. Delete the columns that are not needed.")
    column_names = unescape_formulas(pd.Series(header.cells, dtype="str")).dropna()
    if column_names.empty:
        raise InputError(f"{path} has no header in its first {_HEADER_SEARCH_ROWS} rows.")
    cells = _split_cells(content, header)
    del content
    cells.index += header.row
    validate_rows(cells.iloc[-1:].ne("").any(axis=1), str(path), "a quote is never closed.")
    for column in cells:
        cells[column] = unescape_formulas(cells[column])
    has_extra_cells = cells.loc[:, column_names.index[-1] + 1 :].notna().any(axis=1)
    hint = f"Put quotes around any cell that holds a {header.delimiter!r}."
    validate_rows(has_extra_cells, str(path), f"more cells than the header. {hint}")
    cells = cells[column_names.index].iloc[1:]
    is_repeated_header = cells.eq(column_names).all(axis=1) & (len(column_names) > 1)
    is_skipped = cells.isna().all(axis=1) | is_repeated_header
    is_trailing = is_skipped.is_monotonic_increasing  # A slice then avoids a copy.
    cells = cells.iloc[: (~is_skipped).sum()] if is_trailing else cells[~is_skipped]
    return cells.set_axis(list(column_names), axis=1)


def _split_cells(content: bytes, header: TableHeader) -> pd.DataFrame:
    """Split `content`, which starts with the header, into rows and columns indexed from 0."""
    # Arrow is much faster, but supports neither ragged rows nor padding before a quote.
    if b' "' not in content or not re.search(f'[{header.delimiter}\n] +"'.encode(), content):
        with suppress(pa.ArrowInvalid):
            return _split_cells_with_arrow(content, len(header.cells), header.delimiter)
    rows, width = [], len(header.cells)
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8")
    try:
        for row in csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True):
            rows.append([*row[:width], *[""] * (width - len(row)), "".join(row[width:])])
    except csv.Error:  # A cell of over 131,072 characters is reported as an unclosed quote.
        rows.append(['"'] * (width + 1))
    return pd.DataFrame(rows, dtype="str")


def _split_cells_with_arrow(content: bytes, column_count: int, delimiter: str) -> pd.DataFrame:
    names = list(map(str, range(column_count)))
    options = (
        arrow.ReadOptions(column_names=names, use_threads=False),
        arrow.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
        arrow.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    return arrow.read_csv(pa.BufferReader(content), *options).to_pandas().rename(columns=int)


def _rename_columns(table: pd.DataFrame, spellings: Mapping, name: str) -> pd.DataFrame:
    """Rename each column that matches one of `spellings` to the corresponding key."""
    headers, keys = list(table.columns), list(map(normalize_header, table.columns))
    for column, words in spellings.items():
        if key := next((key for key in map(normalize_header, words) if key in keys), None):
            headers = [column if key == k else old for k, old in zip(keys, headers, strict=True)]
            keys = ["" if key == k else k for k in keys]  # An alias may be another column's name.
    if duplicates := [column for column, count in Counter(headers).items() if count > 1]:
        raise InputError(f"{name} has two columns named {duplicates[0]!r}. Rename or delete one.")
    return table.set_axis(headers, axis=1)
