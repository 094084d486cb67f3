"""Storing results that were computed elsewhere as the records of an ordinary scan."""

import hashlib
import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from vidinterp.runs.base import TABLE_FILE, RunDirectory
from vidinterp.runs.job import DIRECTORY_LOCK, SHARD_LOCK, initialize_run
from vidinterp.runs.records import RecordStore
from vidinterp.runs.run import ScanRun
from vidinterp.utils.log import track_progress
from vidinterp.utils.parquet import write_arrow


def write_imported_run(
    path: Path,
    videos: pd.DataFrame,
    classes: list[str],
    columns: Mapping[str, np.ndarray],
    logits: np.ndarray | None,
) -> ScanRun:
    """Write a scan of the manifest `videos`, with the table `columns`, each [videos, steps].

    An existing run in `path` must have the same ids, logits and norms. Its manifest is updated.
    """
    directory, shape = RunDirectory(path), columns["x"].shape
    directory.check_run_ownership()
    columns = ScanRun.sort_columns(columns)
    digest = hashlib.sha256(ascii(videos["video"].tolist()).encode())
    for values in (columns["p_label"] if logits is None else logits, columns["grad_norm"]):
        digest.update(np.ascontiguousarray(values))
    digest.update(np.ascontiguousarray(columns["grad_norm_predicted"]))
    settings: dict[str, Any] = {"classes": classes, "steps": shape[1], "imported": True}
    settings |= {"frames": None, "weights": None, "imported values": digest.hexdigest()[:16]}
    settings |= {"logits": logits is not None}
    settings |= {"gradients": bool(np.isfinite(columns["grad_norm"]).all())}
    table = np.empty(shape, [(name, values.dtype) for name, values in columns.items()])
    for name, values in columns.items():
        table[name] = values

    with directory.lock(SHARD_LOCK.format(0)), directory.lock(DIRECTORY_LOCK, wait=True):
        header = {"kind": "scan", "settings": settings, "info": {}}
        rows, _ = initialize_run(directory, header, videos, set(videos["video"]), prune=False)
        records = RecordStore(path / "records")
        records.directory.mkdir(exist_ok=True)
        earlier_names = set(records.list_names())
        archives = _serialize_rows({"rows": table} | ({} if logits is None else {"logits": logits}))
        names = [
            records.write_imported(row["_key"], next(archives))
            for row in track_progress(rows, "Importing", "video")
        ]
        for stale_name in earlier_names - set(names):  # Its label or frame count has changed.
            records.get_path(stale_name).unlink()
        # Reading the records back to build the cache would take longer than writing them.
        offsets = pa.array(np.arange(len(rows) + 1) * shape[1], pa.int32())
        cache = {name: pa.ListArray.from_arrays(offsets, columns[name].ravel()) for name in columns}
        checksums = [name.checksum for name in names]
        write_arrow(pa.table({"checksum": checksums, **cache}), path / TABLE_FILE)
    return ScanRun(path)


def _serialize_rows(arrays: Mapping[str, np.ndarray]) -> Iterator[bytes]:
    """Yield an .npz file for each index of the first axis. `np.savez` would rebuild each header."""
    headers = {}
    for name, array in arrays.items():
        np.save(buffer := io.BytesIO(), array[0], allow_pickle=False)
        headers[name] = buffer.getvalue()[: -array[0].nbytes]
    for index in range(len(arrays["rows"])):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, array in arrays.items():
                archive.writestr(
                    zipfile.ZipInfo(f"{name}.npy"), headers[name] + array[index].tobytes()
                )
        yield buffer.getvalue()
