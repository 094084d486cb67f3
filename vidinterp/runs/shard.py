"""Updating one worker's shard of a run, computing only the results that are missing or stale."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vidinterp.errors import InputError, ModelError
from vidinterp.runs import records
from vidinterp.runs.base import Run
from vidinterp.runs.records import ManifestRow, Record, RecordFileName, RecordStore
from vidinterp.utils.concurrency import map_reads, prefetch_streams
from vidinterp.utils.files import atomic_write
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger, track_progress
from vidinterp.utils.resources import get_worker_info
from vidinterp.video.fingerprint import compute_stat_hash

CACHE_UPDATE_SECONDS = 300.0  # So that a run opens quickly during its job, and after a kill.


class PendingRecord(NamedTuple):
    """A result that a device computes in one batch with those of later videos."""

    is_ready: Callable[[], bool]
    wait: Callable[[], Record]


type LoadFunction = Callable[[ManifestRow], Iterable[Any]]
type ComputeFunction = Callable[[ManifestRow, Iterator[Any]], Record | PendingRecord]


class _Task(NamedTuple):
    row: ManifestRow
    stat_hash: str = ""
    input_hash: str = ""
    reusable_record: bytes | None = None  # Stored for the same inputs, under any video id.
    error: str = ""


class Shard:
    """A subset of a run's rows. Only its owner verifies records and retries failures."""

    def __init__(self, store: RecordStore, rows: list[ManifestRow], *, is_owner: bool) -> None:
        self._records, self._rows, self._is_owner = store, rows, is_owner
        self._run_directory = store.directory.parent
        self._names = self._records.list_names()
        self._verified_time = self._records.read_verified_time()
        self._names_by_key = {name.key: name for name in self._names}

    @cached_property
    def _names_by_inputs(self) -> dict[str, RecordFileName]:
        return {name.inputs: name for name in self._names}

    def process(
        self, title: str, load: LoadFunction, compute: ComputeFunction, reader_count: int | None
    ) -> None:
        """Store a record or a failure for each stale row. `title` labels the progress bar."""

        def load_inputs(task: _Task) -> Iterable[Any]:
            return () if task.reusable_record or task.error else load(task.row)

        rows = self._find_stale_rows()
        # Videos are hashed on one thread pool, and decoded on a second one.
        hashed = prefetch_streams(rows, lambda row: [self._create_task(row)])
        streams = prefetch_streams((next(task) for _, task in hashed), load_inputs, reader_count)
        pending: deque[tuple[_Task, PendingRecord]] = deque()
        updates_cache, update_time = get_worker_info().rank == 0, time.monotonic()
        with closing(streams):
            for task, inputs in track_progress(streams, title, "video", total=len(rows)):
                with self._capture_failure(task):
                    if task.error:
                        raise InputError(task.error)
                    result = task.reusable_record or compute(task.row, inputs)
                    if isinstance(result, PendingRecord):
                        pending.append((task, result))
                    else:
                        self._store_record(task, result)
                while pending and pending[0][1].is_ready():
                    self._store_pending_record(*pending.popleft())
                if updates_cache and time.monotonic() > update_time + CACHE_UPDATE_SECONDS:
                    with suppress(InputError):  # Another worker is replacing a record.
                        Run(self._run_directory).update_cache()
                    update_time = time.monotonic()
        for task, result in pending:
            self._store_pending_record(task, result)

    def _find_stale_rows(self) -> list[ManifestRow]:
        """Return the rows that have no record, or whose file's size or times have changed."""
        results = map_reads(self._check_row, self._rows)
        states = list(track_progress(results, "Checking", "video", total=len(self._rows)))
        if self._is_owner and (missing_count := states.count("missing")):
            logger.warning(
                f"Keeping the results of {format_count(missing_count, 'video')} not found on disk."
            )
        return [row for row, state in zip(self._rows, states, strict=True) if state == "stale"]

    def _check_row(self, row: ManifestRow) -> Literal["stale", "current", "missing"]:
        """Return the state of `row`. The owner deletes its record if that is damaged."""
        name = self._names_by_key.get(row["_key"])
        if name is None:
            should_try = self._is_owner or not self._get_failure_path(row).exists()
            return "stale" if should_try else "current"
        if (stat_hash := _try_compute_stat_hash(row)) is None:
            return "missing"
        if self._is_owner and not self._records.is_intact(name, self._verified_time):
            self._records.get_path(self._names_by_key.pop(name.key)).unlink(missing_ok=True)
            return "stale"
        return "current" if stat_hash == name.stamp else "stale"

    def _create_task(self, row: ManifestRow) -> _Task:
        try:
            stat_hash = compute_stat_hash(row["path"])
            input_hash = records.compute_input_hash(row["_task"], row["path"])
        except OSError as error:
            return _Task(row, error=str(error))
        name = self._names_by_inputs.get(input_hash)
        data = self._records.read_verified_bytes(name) if name else None
        return _Task(row, stat_hash, input_hash, data)

    def _store_pending_record(self, task: _Task, result: PendingRecord) -> None:
        with self._capture_failure(task):
            self._store_record(task, result.wait())

    def _store_record(self, task: _Task, result: bytes | Record) -> None:
        if _try_compute_stat_hash(task.row) != task.stat_hash:
            raise InputError(f"{task.row['path']} changed while it was being read.")
        data = result if isinstance(result, bytes) else records.serialize_record(result)
        name = self._names_by_key.get(task.row["_key"])
        if name and name.inputs == task.input_hash and task.reusable_record:
            self._records.rename(name, stamp=task.stat_hash)
        else:
            self._invalidate_record(task.row)
            self._records.write(task.row["_key"], task.input_hash, task.stat_hash, data)
        self._get_failure_path(task.row).unlink(missing_ok=True)

    @contextmanager
    def _capture_failure(self, task: _Task) -> Iterator[None]:
        """Store an InputError as the failure of the task's video. A ModelError propagates."""
        try:
            yield
        except ModelError:
            raise
        except InputError as error:
            self._invalidate_record(task.row)
            with atomic_write(self._get_failure_path(task.row)) as partial_path:
                partial_path.write_text(str(error), "utf-8", errors="backslashreplace")

    def _invalidate_record(self, row: ManifestRow) -> None:
        """Remove a record from the results. Its file stays, in case the video is restored."""
        if name := self._names_by_key.get(row["_key"]):
            self._records.rename(name, key="_" * len(name.key))

    def _get_failure_path(self, row: ManifestRow) -> Path:
        return self._run_directory / "failures" / f"{row['_key']}.txt"


def _try_compute_stat_hash(row: ManifestRow) -> str | None:
    with suppress(OSError):
        return compute_stat_hash(row["path"])
    return None
