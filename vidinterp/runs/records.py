"""One immutable record file per video, and a cache of their rows that opens quickly."""

import hashlib
import io
import json
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from vidinterp.errors import InputError
from vidinterp.utils.concurrency import map_reads
from vidinterp.utils.files import PathLike, atomic_write, compute_short_hash
from vidinterp.utils.log import track_progress
from vidinterp.utils.parquet import read_arrow, write_arrow
from vidinterp.video.fingerprint import compute_content_digest

type ManifestRow = dict[str, Any]

VERIFIED_FILE = ".verified"
_FILE_NAME_PATTERN = re.compile(r"(\w{16})\.(\w{16})\.(\w{16})\.(\w{16})\.npz")
_BATCH_SIZE = 500  # Records held as Python objects, which take ten times the memory of Arrow.


@dataclass(frozen=True)
class Record:
    """A video's result: its rows of the run's table, by column, and any larger arrays."""

    rows: Mapping[str, ArrayLike]
    arrays: Mapping[str, np.ndarray]
    is_compressed: bool = True


class RecordFileName(NamedTuple):
    """The four hashes in a record's file name. A job can resume from a directory listing."""

    key: str  # Of the settings, video id, label and segment.
    inputs: str  # Of the settings, label, segment and video content.
    stamp: str  # Of the video file's size and times when its content was last hashed.
    checksum: str  # Of the record's bytes.

    def __str__(self) -> str:
        return ".".join([*self, "npz"])


class RecordStore:
    """A directory of record files."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # It holds a time in nanoseconds. The records that last changed before it were intact.
        self._verified_path = directory.parent / VERIFIED_FILE
        # The change time, in nanoseconds, that each record had when `is_intact` last read it.
        self._change_times: dict[RecordFileName, int] = {}

    def get_path(self, name: RecordFileName) -> Path:
        return self.directory / str(name)

    def list_files(self) -> list[str]:
        # Path.iterdir is slower on large runs.
        return os.listdir(self.directory) if self.directory.is_dir() else []  # noqa: PTH208

    def list_names(self) -> list[RecordFileName]:
        return parse_record_names(self.list_files())

    def write(self, key: str, inputs: str, stamp: str, data: bytes) -> None:
        name = RecordFileName(key, inputs, stamp, _compute_checksum(data))
        with atomic_write(self.get_path(name)) as partial_path:
            partial_path.write_bytes(data)

    def write_imported(self, key: str, data: bytes) -> RecordFileName:
        """Write in place, as fsync would dominate an import. A torn file fails its checksum."""
        name = RecordFileName(key, compute_short_hash(key), "0" * len(key), _compute_checksum(data))
        with open(f"{self.directory}/{name}", "wb") as file:  # noqa: PTH123
            file.write(data)
        return name

    def read_verified_bytes(self, name: RecordFileName) -> bytes | None:
        """Read a record's bytes, or return None if the file is missing or damaged."""
        try:
            # A rerun reads every record, and building a Path takes as long as reading one.
            with open(f"{self.directory}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                data = file.read()
        except FileNotFoundError:
            return None
        return data if _compute_checksum(data) == name.checksum else None

    def read(self, name: RecordFileName) -> Mapping[str, np.ndarray]:
        """Read a record's arrays, each decompressed on access. `rows` holds its table rows."""
        data = self.read_verified_bytes(name)
        if data is None:
            with suppress(OSError):  # Damage to a disk changes no file's times.
                self._verified_path.unlink()
            raise InputError(f"{self.get_path(name)} is damaged or missing. Rerun its job.")
        return _VerifiedArchive(data)

    def is_intact(self, name: RecordFileName, verified_time: int) -> bool:
        """Verify a record, unless it has not changed since `verified_time` or its last check."""
        try:
            status = os.stat(f"{self.directory}/{name}")  # noqa: PTH116
        except FileNotFoundError:
            return False
        change_time = max(status.st_mtime_ns, status.st_ctime_ns)
        if change_time >= verified_time and change_time != self._change_times.get(name):
            if self.read_verified_bytes(name) is None:
                return False
            self._change_times[name] = change_time
        return True

    def read_verified_time(self) -> int:
        with suppress(OSError, ValueError):
            return int(self._verified_path.read_bytes())
        return 0

    def update_verified_time(self, names: Sequence[RecordFileName]) -> None:
        """Store the file system's current time, if all of `names` are intact."""
        verified_time = self.read_verified_time()
        with suppress(FileNotFoundError):
            if not self._change_times and self.directory.stat().st_mtime_ns < verified_time:
                return  # No record was added or read, so a later time would spare no read.
        is_intact = partial(self.is_intact, verified_time=verified_time)
        with atomic_write(self._verified_path) as partial_path:
            partial_path.touch()
            start_time = partial_path.stat().st_mtime_ns
            partial_path.write_text(str(start_time * all(map_reads(is_intact, names))), "ascii")

    def rename(self, name: RecordFileName, **fields: str) -> None:
        self.get_path(name).replace(self.get_path(name._replace(**fields)))


class _VerifiedArchive(Mapping[str, np.ndarray]):
    """The arrays of an .npz file whose SHA-256 is verified. Skips `np.load`'s slower CRC-32."""

    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
        self._members = {member.filename.removesuffix(".npy"): member for member in members}

    def __getitem__(self, name: str) -> np.ndarray:
        member = self._members[name]
        # The local header's 30 bytes end with the lengths of the two fields that follow it.
        start = member.header_offset + 30
        start += sum(struct.unpack_from("<HH", self._data, start - 4))
        content: bytes | memoryview = self._data[start : start + member.compress_size]
        if member.compress_type == zipfile.ZIP_DEFLATED:
            content = zlib.decompress(content, -zlib.MAX_WBITS, member.file_size)
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def parse_record_names(file_names: Iterable[str]) -> list[RecordFileName]:
    """Parse the file names that are those of records, and ignore the others."""
    matches = map(_FILE_NAME_PATTERN.fullmatch, file_names)
    return [RecordFileName._make(match.groups()) for match in matches if match]


def has_records(run_directory: Path) -> bool:
    with suppress(OSError), os.scandir(run_directory / "records") as entries:
        return any(_FILE_NAME_PATTERN.fullmatch(entry.name) for entry in entries)
    return False


def compute_task_hashes(settings: Mapping[str, Any], rows: Iterable[ManifestRow]) -> list[str]:
    """For each row, hash everything that its result depends on, except the video's content."""

    def normalize_value(value: Any) -> str | float | None:
        return value if isinstance(value, str) else None if pd.isna(value) else float(value)

    settings_hash = compute_short_hash(json.dumps(settings, sort_keys=True))
    # Most rows share their label and segment. The key is their repr, since 0.0 == -0.0.
    hashes: dict[str, str] = {}

    def compute_hash(row: ManifestRow) -> str:
        values = [row.get("label"), row.get("start"), row.get("end")]
        if "mask_digest" in row:  # Of a segmenter's reference masks.
            values.append(row["mask_digest"])
        if (key := repr(values)) not in hashes:
            hashes[key] = compute_short_hash(settings_hash, *map(normalize_value, values))
        return hashes[key]

    return list(map(compute_hash, rows))


def compute_input_hash(task_hash: str, video_path: PathLike) -> str:
    return compute_short_hash(task_hash, compute_content_digest(video_path))


def serialize_record(record: Record) -> bytes:
    columns = {name: np.asarray(values) for name, values in record.rows.items()}
    rows = np.rec.fromarrays(list(columns.values()), names=list(columns))  # type: ignore[call-overload]
    buffer = io.BytesIO()
    save = np.savez_compressed if record.is_compressed else np.savez
    save(buffer, allow_pickle=False, rows=rows, **record.arrays)
    return buffer.getvalue()


def _compute_checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def load_record_rows(
    cache_path: Path, records: RecordStore, names: Collection[RecordFileName], *, save: bool = False
) -> pa.Table:
    """Return one row per name, in order. Each cell lists the values of one record's column.

    The cache is indexed by record checksum, so it can be incomplete but never stale. With `save`,
    the result replaces an outdated cache.
    """
    if not names:
        return pa.table({})
    tables, checksums = [], []
    with suppress(InputError):  # A damaged cache is rebuilt from the records.
        if cache := read_arrow(cache_path):
            tables, checksums = [cache.replace_schema_metadata()], cache["checksum"].to_pylist()

    indices = {checksum: index for index, checksum in enumerate(checksums)}
    uncached = {name.checksum: name for name in names if name.checksum not in indices}
    indices |= {checksum: index for index, checksum in enumerate(uncached, len(checksums))}
    loaded = zip(uncached, map_reads(records.read, list(uncached.values())), strict=True)
    rows = (
        {"checksum": checksum, **_convert_to_lists(record["rows"])}
        for checksum, record in track_progress(loaded, "Gathering", "video", total=len(uncached))
    )
    tables += [pa.Table.from_pylist(list(batch)) for batch in batched(rows, _BATCH_SIZE)]

    order = np.array([indices[name.checksum] for name in names])
    table = pa.concat_tables(tables, promote_options="permissive").take(order)
    if save and (uncached or len(table) != len(checksums)):
        write_arrow(table, cache_path)
    return table.drop_columns("checksum")


def update_cache(cache_path: Path, records: RecordStore, names: Collection[RecordFileName]) -> None:
    """Make the cache hold the rows of `names`. A current cache has only its checksums decoded."""
    with suppress(InputError):
        cache = read_arrow(cache_path, columns=["checksum"])
        checksums = cache["checksum"].to_pylist() if cache else []
        if checksums == [name.checksum for name in names]:
            return
    load_record_rows(cache_path, records, names, save=True)


def _convert_to_lists(rows: np.ndarray) -> dict[str, list]:
    return {column: rows[column].tolist() for column in rows.dtype.names or ()}
