"""Parquet files with a whole-file checksum. Parquet's page checksums omit names and counts."""

from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from vidinterp.errors import InputError
from vidinterp.utils.files import CHECKSUM_PLACEHOLDER, atomic_write, verify_checksum


def read_arrow(path: Path, columns: list[str] | None = None) -> pa.Table | None:
    """Read `path`, or return None if it does not exist. A damaged file raises InputError."""
    if not path.exists():
        return None
    with path.open("rb") as file, suppress(OSError, ValueError):
        if verify_checksum(path) is not False:
            return pq.ParquetFile(file, page_checksum_verification=True).read(columns)
    raise InputError(f"{path} is damaged. Delete it and run the same job again: results are kept.")


def write_arrow(table: pa.Table, path: Path) -> None:
    with (
        atomic_write(path, with_checksum=True) as partial_path,
        pq.ParquetWriter(partial_path, table.schema) as writer,
    ):
        writer.write_table(table)
        writer.add_key_value_metadata({"checksum": CHECKSUM_PLACEHOLDER})


def read_parquet(path: Path) -> pd.DataFrame | None:
    table = read_arrow(path)
    return None if table is None else table.to_pandas()


def write_parquet(table: pd.DataFrame, path: Path) -> None:
    # A user's column may hold objects of mixed types, and a Parquet column has one type.
    dtypes = {column: "str" for column in table if table[column].dtype == object}
    write_arrow(pa.Table.from_pandas(table.astype(dtypes), preserve_index=False), path)
