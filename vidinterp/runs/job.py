"""The resumable loop over videos, in which any number of workers write one run directory."""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd

from vidinterp.data.columns import is_in
from vidinterp.errors import InputError, ModelError
from vidinterp.runs.base import VIDEOS_FILE, Run, RunDirectory, compute_header_checksum
from vidinterp.runs.model_outputs import ModelCheck, check_run_model
from vidinterp.runs.records import ManifestRow, RecordStore, compute_task_hashes, has_records
from vidinterp.runs.shard import ComputeFunction, LoadFunction, Shard
from vidinterp.utils.files import PARTIAL_PREFIX, PathLike, compute_short_hash, resolve_path
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.parquet import write_parquet
from vidinterp.utils.resources import get_worker_info

# File names in .locks/. Concurrent jobs exclude each other only if they use the same names.
DIRECTORY_LOCK, SHARD_LOCK = "folder", "share-{}"


def execute_job(
    output_directory: PathLike,
    kind: str,
    settings: dict[str, Any],
    videos: pd.DataFrame,
    load: LoadFunction,
    compute: ComputeFunction,
    *,
    info: dict[str, Any] | None = None,
    subset: pd.DataFrame | None = None,
    prune: bool = False,
    model_check: ModelCheck | None = None,
    reader_count: int | None = None,
) -> None:
    """Store `compute(row, load(row))` for each row of `videos` that lacks a current result.

    `load` runs ahead on `reader_count` threads. An InputError from either function fails only that
    video, unless it is a ModelError. `settings` must equal those of existing results, and `info` is
    only recorded. `subset` is the part of `videos` to process now: other results are kept. `prune`
    deletes the results of unlisted videos. `model_check` rejects a model with other outputs.
    """
    directory = RunDirectory(resolve_path(output_directory))
    directory.check_run_ownership()
    store = RecordStore(directory.path / "records")
    rank, world_size, _ = get_worker_info()
    selected_ids = set((videos if subset is None else subset)["video"].tolist())

    def lock_shard(index: int, wait: bool = True) -> AbstractContextManager[None]:
        return directory.lock(SHARD_LOCK.format(index), wait=wait, holder=f"rank {index}")

    def process_shard(index: int) -> None:
        shard = Shard(store, rows[index::world_size], is_owner=index == rank)
        shard.process(kind, load, compute if can_compute else _reject_unchecked_model, reader_count)

    # With several workers, another one may hold this lock. With one, only another job can.
    with lock_shard(rank, wait=world_size > 1):
        with directory.lock(DIRECTORY_LOCK, wait=True):
            header = {"kind": kind, "settings": settings, "info": info or {}}
            rows, can_compute = initialize_run(
                directory, header, videos, selected_ids, prune=prune, model_check=model_check
            )
        try:
            process_shard(rank)
        except (KeyboardInterrupt, OSError):
            logger.info(f"Stopped. {directory.path} keeps the finished videos. Rerun to resume.")
            if rank == 0:
                with suppress(OSError, InputError):
                    Run(directory.path).update_cache()
            raise

    # Locking each other shard is a barrier that needs no network. Processing it completes the work
    # of a worker that died or never started.
    for index in (*range(rank + 1, world_size), *range(rank)):
        with lock_shard(index):
            process_shard(index)

    with directory.lock(DIRECTORY_LOCK, wait=True):
        run = Run(directory.path)
        if prune:
            _delete_unused_records(run, videos, selected_ids)
        run.update_cache()
        if rank == 0:  # So that the next job reads only the records that have changed.
            store.update_verified_time(list(run.finished.values()))
        if world_size == 1:  # No other worker is writing, so killed jobs left these files.
            names = [f"records/{n}" for n in run.record_files if n.startswith(PARTIAL_PREFIX)]
            for path in [*run.path.glob(f"{PARTIAL_PREFIX}*"), *map(run.path.joinpath, names)]:
                path.unlink()


def _reject_unchecked_model(row: ManifestRow, inputs: Iterator[Any]) -> NoReturn:
    next(inputs, None)  # An unreadable video fails alone, as it does with a checked model.
    raise ModelError(
        f"Cannot add {row['video']!r}: none of the run's finished videos is readable and "
        "unchanged, so the model cannot be checked against its results. "
        "Restore one finished video, or use a new directory."
    )


def _delete_unused_records(run: Run, videos: pd.DataFrame, selected_ids: set[str]) -> None:
    """Delete the records and extras of no video. This runs last, as new rows may reuse them."""
    # Listing first ensures that a record that a late worker is storing never counts as unused.
    unused_names = set(run.records.list_names()) - set(run.finished.values())
    unfinished = videos[~is_in(videos["video"], run.finished.keys())]
    rows = zip(unfinished["video"].tolist(), unfinished["path"].tolist(), strict=True)
    is_unread = (video not in selected_ids or not Path(path).exists() for video, path in rows)
    # A mistyped root directory, or a trial with --limit, must not delete moved videos' results.
    if unused_names and (unread_count := sum(is_unread)):
        logger.info(
            "The pruned results stay on disk for now: they may belong to the manifest's "
            f"{format_count(unread_count, 'video')} that this job did not read."
        )
        return
    for name in unused_names:
        run.records.get_path(name).unlink(missing_ok=True)
    input_hashes = {name.inputs for name in run.finished.values()}
    for directory in run.path.glob("extras/*/"):
        if directory.name not in input_hashes:
            shutil.rmtree(directory)


def initialize_run(
    directory: RunDirectory,
    header: dict[str, Any],
    videos: pd.DataFrame,
    selected_ids: Collection[str],
    *,
    prune: bool,
    model_check: ModelCheck | None = None,
) -> tuple[list[ManifestRow], bool]:
    """Store `header` (kind, settings and info) and the manifest `videos` in `directory`.

    Return the rows of `selected_ids`, with the hashes `_task` and `_key`, and whether the model may
    add results. Videos of earlier jobs stay in the manifest, so that their failures stay visible.
    """
    header = json.loads(json.dumps(header))
    kind, settings = header["kind"], header["settings"]
    has_results = has_records(directory.path)
    if has_results and directory.header_path.exists():
        _check_header(directory, kind, settings)
    else:
        directory.write_header(**header, checksum=compute_header_checksum(kind, settings))
    earlier_ids = []
    if has_results and (directory.path / VIDEOS_FILE).exists():
        earlier_run = Run(directory.path)
        earlier_ids = earlier_run.videos["video"].tolist()
        if not prune:
            _check_finished_videos_listed(earlier_run, videos)

    videos = videos[is_in(videos["video"], {*selected_ids, *earlier_ids})]
    columns = videos.columns.tolist()  # `to_dict("records")` is slow on large manifests.
    values = zip(*(videos[column].tolist() for column in columns), strict=True)
    rows = [dict(zip(columns, row, strict=True)) for row in values]
    for row, task_hash in zip(rows, compute_task_hashes(settings, rows), strict=True):
        row.update(_task=task_hash, _key=compute_short_hash(task_hash, row["video"]))
    can_compute = model_check is None or check_run_model(directory.path, rows, model_check)
    write_parquet(videos.assign(_key=[row["_key"] for row in rows]), directory.path / VIDEOS_FILE)
    return [row for row in rows if row["video"] in selected_ids], can_compute


def _check_header(directory: RunDirectory, kind: str, settings: dict[str, Any]) -> None:
    header = directory.read_header()
    directory.check_settings({"kind": header["kind"]}, {"kind": kind})
    stored = header["settings"]
    if stored.get("classes") != settings.get("classes"):
        # Other classes imply another fingerprint of the weights, so report only the classes.
        settings = settings | {"weights": stored.get("weights")}
    hint = _suggest_size(stored.get("preprocess"), settings.get("preprocess"))
    directory.check_settings(stored, settings, hint)


def _suggest_size(stored: dict[str, Any] | None, requested: dict[str, Any] | None) -> str:
    """Return the option that restores the `stored` preprocessing, if `size` alone does."""
    if not stored or not requested or stored == requested or "stretch" in stored:
        return ""
    if "side" not in stored or any(stored[key] != requested.get(key) for key in ("mean", "std")):
        return ""
    side, crop = stored["side"], stored["crop"]
    return f"To resume it, pass --size {side},{crop} (size=({side}, {crop}))."


def _check_finished_videos_listed(run: Run, videos: pd.DataFrame) -> None:
    video_ids = set(videos["video"].tolist())
    if unlisted := [video for video in run.finished if video not in video_ids]:
        raise InputError(
            f"{run.path} holds results for {format_count(len(unlisted), 'video')} that the "
            f"manifest lacks, such as {unlisted[0]!r}.\nUse a new directory, or --prune "
            "(prune=True) to drop them. A video that was only renamed or moved keeps its result."
        )
