"""The text of a CSV file, in which single rows change and every other byte stays as it was."""

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import count, pairwise

import pandas as pd

from vidinterp.data.columns import escape_formulas
from vidinterp.data.tables import TableHeader
from vidinterp.errors import InputError

_BOM = "\ufeff"
_DECIMAL_NUMBER = re.compile(r"\s*[-+]?\d+([.,])(?:\d{1,2}|\d{4,})\s*")


class TableText:
    """`records` holds the text of each row below `header`, by the row number of `read_table`.

    `column_names` are the names that `read_table` gives to the columns that have a header.
    """

    def __init__(self, text: str, header: TableHeader, column_names: Sequence[str]) -> None:
        lines = io.StringIO(text.removeprefix(_BOM), newline="").readlines()
        self._title = _BOM * text.startswith(_BOM) + "".join(lines[: header.line])
        self._delimiter, self._cell_count = header.delimiter, len(header.cells)
        self._header, *records = self._join_records(lines[header.line :])
        self._newline = self._header[len(self._header.rstrip("\r\n")) :] or "\n"
        self.records = dict(enumerate(records, header.row + 1))
        self._unused_rows = count(header.row + 1 + len(records))
        indices = [index for index, cell in enumerate(header.cells) if cell.strip()]
        self.column_indices = dict(zip(column_names, indices, strict=False))

    def get_text(self) -> str:
        return "".join([self._title, self._header, *self.records.values()])

    def read_cells(self, record: str) -> dict[str, str]:
        """Return the cells of `record` by column name, as they are spelled in the file."""
        cells = self._split_record(record)
        return {name: cells[index] for name, index in self.column_indices.items()}

    def format_record(self, values: Mapping[str, str], template: str = "") -> str:
        """Return the record `template` with `values` in their columns, which must exist."""
        cells = self._split_record(template)
        texts = (
            escape_formulas(pd.Series(values, dtype="str")) if _needs_escaping(values) else values
        )
        for name, text in texts.items():
            cells[self.column_indices[str(name)]] = text
        # With this terminator, the writer quotes a cell that holds either kind of line break.
        writer = csv.writer(
            buffer := io.StringIO(), delimiter=self._delimiter, lineterminator="\r\n"
        )
        writer.writerow(cells)
        return buffer.getvalue().removesuffix("\r\n") + self._newline

    def append_record(self, record: str) -> int:
        """Add `record` at the end, and return its key in `records`."""
        if (last_row := next(reversed(self.records), None)) is None:
            self._header = self._extend_record(self._header, "")
        else:
            self.records[last_row] = self._extend_record(self.records[last_row], "")
        self.records[row := next(self._unused_rows)] = record
        return row

    def add_column(self, name: str) -> None:
        """Add an empty column at the right, unless there is one called `name`."""
        if name in self.column_indices:
            return
        header_cells = self._split_record(self._header)
        for row, record in self.records.items():
            if record.strip():  # Concatenated files repeat the header.
                is_header = self._split_record(record.lstrip(_BOM)) == header_cells
                self.records[row] = self._extend_record(record, self._delimiter + name * is_header)
        self._header = self._extend_record(self._header, self._delimiter + name)
        self.column_indices[name] = self._cell_count
        self._cell_count += 1

    def find_decimal_mark(self, column_names: Collection[str]) -> str:
        """Return the mark of the first unambiguous decimal, or else the delimiter's usual one."""
        for record in self.records.values():
            cells = self.read_cells(record)
            for name in column_names:
                if match := _DECIMAL_NUMBER.fullmatch(cells[name]):
                    return match[1]
        return "," if self._delimiter == ";" else "."

    def _join_records(self, lines: list[str]) -> list[str]:
        """Join the lines of each record, since a quoted cell may hold line breaks."""
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        try:
            ends = [reader.line_num for _ in reader]
        except csv.Error as error:
            raise InputError(f"Line {reader.line_num:,} cannot be edited: {error}.") from None
        return ["".join(lines[start:stop]) for start, stop in pairwise([0, *ends])]

    def _split_record(self, record: str) -> list[str]:
        cells = next(csv.reader([record], delimiter=self._delimiter, skipinitialspace=True))
        return cells + [""] * (self._cell_count - len(cells))

    def _extend_record(self, record: str, text: str) -> str:
        """Insert `text` before the record's line break, and add one if it has none."""
        content = record.rstrip("\r\n")
        return content + text + (record[len(content) :] or self._newline)


def format_number(value: float, decimal_mark: str) -> str:
    """Format `value` so that it is read back exactly, and never as a number of thousands."""
    text = repr(float(value)).removesuffix(".0")
    return (text + "0" * bool(re.search(r"\.\d{3}$", text))).replace(".", decimal_mark)


def _needs_escaping(values: Mapping[str, str]) -> bool:
    """Return False for plain words and numbers, which need no pandas call of several ms."""
    return not all(re.fullmatch(r"(?:\w[\w./,-]*)?", text) for text in values.values())
