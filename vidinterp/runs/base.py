"""The base class of runs. docs/reference/storage-formats.md describes a run directory."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vidinterp.data.columns import is_in
from vidinterp.errors import InputError
from vidinterp.runs import records
from vidinterp.runs.records import RecordFileName, RecordStore, has_records, load_record_rows
from vidinterp.utils.files import PathLike, atomic_write, compute_short_hash, resolve_path
from vidinterp.utils.formatting import format_count
from vidinterp.utils.job_directory import JobDirectory
from vidinterp.utils.log import logger
from vidinterp.utils.parquet import read_parquet, write_parquet

VIDEOS_FILE = "videos.parquet"
TABLE_FILE = "table.parquet"


@dataclass(frozen=True)
class RunDirectory(JobDirectory):
    """A job directory whose header has a checksum, and can be restored while records exist."""

    kind: str = "run"

    def read_header(self) -> dict[str, Any]:
        header = super().read_header()
        checksum = compute_header_checksum(header.get("kind"), header["settings"])
        if "kind" not in header or header.setdefault("checksum", checksum) != checksum:
            raise self.create_header_error(self.header_path)
        return header

    def check_run_ownership(self) -> None:
        """Raise InputError unless the directory is new, is empty or holds a run."""
        if has_header := self.header_path.is_file():
            self.read_header()  # Raises for a user's file named run.json.
        self.check_ownership(is_owned=has_header or has_records(self.path))

    def create_header_error(self, path: Path) -> InputError:
        if not has_records(self.path):
            return super().create_header_error(path)
        problem = "damaged. Delete it and" if path.is_file() else "missing. To restore it,"
        return InputError(f"{path} is {problem} run the same job again: finished videos are kept.")


def compute_header_checksum(kind: str | None, settings: Mapping[str, Any]) -> str:
    return compute_short_hash(json.dumps([kind, settings], sort_keys=True))


class Run:
    """The results stored in a directory, as they were when the run was opened."""

    columns: tuple[str, ...] = ()

    def __init__(self, path: PathLike) -> None:
        self.path = resolve_path(path).absolute()
        self._directory = RunDirectory(self.path)
        header = self._directory.read_header()
        self.kind: str = header["kind"]
        self.settings: dict[str, Any] = header["settings"]
        self.info: dict[str, Any] = header["info"]
        self._checksum = header["checksum"]
        manifest = read_parquet(self.path / VIDEOS_FILE)
        if manifest is None:
            if has_records(self.path):
                raise self._directory.create_header_error(self.path / VIDEOS_FILE)
            manifest = pd.DataFrame(columns=["video", "path", "label", "_key"], dtype="str")
        self.videos = manifest.drop(columns="_key")
        self._video_keys = manifest[["video", "_key"]]
        self.records = RecordStore(self.path / "records")
        self.record_files = self.records.list_files()

    def check_directory(self) -> None:
        """Check that `path` still holds this run, so that a missing file means a missing result."""
        with suppress(InputError):
            if self._directory.read_header()["checksum"] == self._checksum:
                return
        raise InputError(
            f"{self.path} was moved, deleted or replaced after the run was opened. "
            "Call open_run with the directory's current path."
        )

    @cached_property
    def finished(self) -> dict[str, RecordFileName]:
        """The record name of each finished video, by video id, in manifest order."""
        names = {name.key: name for name in records.parse_record_names(self.record_files)}
        return {video: names[key] for video, key in self._iterate_keys() if key in names}

    @cached_property
    def failures(self) -> pd.DataFrame:
        """A table `video, cause` of the videos that the job tried and could not process."""
        paths = {path.stem: path for path in self.path.glob("failures/*.txt")}
        self.check_directory()
        rows = [
            (video, paths[key].read_text("utf-8", errors="replace"))
            for video, key in (self._iterate_keys() if paths else ())
            if key in paths and video not in self.finished
        ]
        return pd.DataFrame(rows, columns=["video", "cause"], dtype="str")

    @property
    def pending_count(self) -> int:
        """The number of videos that have neither a result nor a failure."""
        return len(self.videos) - len(self.finished) - len(self.failures)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rows of all records, with `video` and, if the manifest has it, `split`."""
        self.check_directory()
        results = load_record_rows(self.path / TABLE_FILE, self.records, self.finished.values())
        if not results.num_rows:
            return pd.DataFrame(columns=["video", *self.columns])
        videos = self.videos[is_in(self.videos["video"], self.finished.keys())]
        video_indices = pc.list_parent_indices(results[0]).to_numpy()
        # The records of an earlier release lack later columns.
        names = [name for name in results.column_names if not results[name].null_count]
        table = pa.table({name: pc.list_flatten(results[name]) for name in names}).to_pandas()
        table.insert(0, "video", videos["video"].array.take(video_indices))
        if "split" in videos:
            table["split"] = videos["split"].array.take(video_indices)
        return table

    def update_cache(self) -> None:
        """Update table.parquet to hold the rows of all finished videos."""
        self.check_directory()
        records.update_cache(self.path / TABLE_FILE, self.records, self.finished.values())

    def load_arrays(self, video: str) -> dict[str, np.ndarray]:
        """Load the arrays of a video's record, such as its logits or maps, by name."""
        if not self.records.get_path(self._get_record_name(video)).exists():
            self.check_directory()
            # A job has renamed the record since this run was opened.
            self.record_files = self.records.list_files()
            del self.finished
        arrays = self.records.read(self._get_record_name(video))
        return {name: arrays[name] for name in arrays if name != "rows"}

    def is_current(self, video: str, path: PathLike) -> bool:
        """Return whether `path` holds the content that the result of `video` was computed from."""
        name = self._get_record_name(video)
        rows = self.videos[self.videos["video"] == video].to_dict("records")
        (task_hash,) = records.compute_task_hashes(self.settings, rows)
        return records.compute_input_hash(task_hash, path) == name.inputs

    def save_extras(self, video: str, name: str, arrays: dict[str, Any]) -> None:
        """Store additional arrays for `video`. They are valid as long as its record is."""
        path = self._get_extras_directory(video) / f"{name}.npz"
        with _warn_if_not_saved():
            self.check_directory()
            with atomic_write(path) as partial_path:
                np.savez_compressed(partial_path, allow_pickle=False, **arrays)

    def load_extras(self, video: str) -> dict[str, dict[str, np.ndarray]]:
        """Load all that `save_extras` stored for `video`, by name. Damaged files are skipped."""
        self.check_directory()
        extras = {}
        for path in sorted(self._get_extras_directory(video).glob("[!.]*.npz")):
            try:
                with path.open("rb") as file:
                    extras[path.stem] = dict(np.load(file, allow_pickle=False))
            except Exception:  # A damaged archive raises exceptions of many unrelated types.
                logger.warning(f"Ignoring {path}, which is damaged.")
        return extras

    def save_tables(self, **tables: pd.DataFrame) -> None:
        """Store tables (labels, picks, truth, hierarchy) as the defaults of the dashboards."""
        with _warn_if_not_saved():
            self.check_directory()
            for name, table in tables.items():
                write_parquet(table, self.path / "tables" / f"{name}.parquet")

    def load_table(self, name: str) -> pd.DataFrame | None:
        """Load a table that `save_tables` stored, or return None."""
        self.check_directory()
        return read_parquet(self.path / "tables" / f"{name}.parquet")

    def _iterate_keys(self) -> Iterator[tuple[str, str]]:
        videos, keys = (self._video_keys[column].tolist() for column in ("video", "_key"))
        return zip(videos, keys, strict=True)

    def _get_extras_directory(self, video: str) -> Path:
        return self.path / "extras" / self._get_record_name(video).inputs

    def _get_record_name(self, video: str) -> RecordFileName:
        if video in self.finished:
            return self.finished[video]
        causes = self.failures["cause"][self.failures["video"] == video]
        if len(causes):
            raise InputError(f"{video!r} failed in {self.path}: {causes.iloc[0]}")
        example = f" Ids look like {next(iter(self.finished))!r}." if self.finished else ""
        raise InputError(f"{self.path} has no result for {video!r}.{example}")

    def __repr__(self) -> str:
        parts = [repr(str(self.path)), format_count(len(self.finished), "video")]
        counts = {"failed": len(self.failures), "to do": self.pending_count}
        parts += [f"{count:,} {status}" for status, count in counts.items() if count]
        return f"{type(self).__name__}({', '.join(parts)})"


@contextmanager
def _warn_if_not_saved() -> Iterator[None]:
    """Log the error from a read-only or moved run, so that the caller keeps its result."""
    try:
        yield
    except OSError as error:
        logger.warning(f"Not saved with the run: {error.filename} ({error.strerror}).")
    except InputError as error:
        logger.warning(f"Not saved with the run: {error}")
