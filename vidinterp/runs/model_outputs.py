"""A model's outputs for a fixed input, stored with a job to detect a change of the model's code.

They are compared within a tolerance, so they are not part of the settings or of any hash.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from vidinterp.errors import InputError, ModelError
from vidinterp.runs.records import ManifestRow, RecordStore, compute_input_hash, has_records
from vidinterp.utils.files import compute_short_hash
from vidinterp.utils.parquet import read_parquet, write_parquet

OUTPUTS_FILE, TRAINING_OUTPUTS_DIRECTORY = "model-outputs.parquet", ".model-outputs"
# Relative to the largest output. Float32 kernels of different devices agree to about 1e-5.
FLOAT32_TOLERANCE, HALF_TOLERANCE = 2e-3, 0.1


class ModelOutputs(NamedTuple):
    """What a model computes for its fixed input, and the tolerance that its precision needs."""

    values: np.ndarray
    tolerance: float = FLOAT32_TOLERANCE

    def matches(self, stored: np.ndarray) -> bool:
        """Return whether `stored` equals `values`, within `tolerance` of its largest value."""
        scale = np.abs(stored[np.isfinite(stored)]).max(initial=0)
        return stored.shape == self.values.shape and np.allclose(
            self.values, stored, rtol=0, atol=self.tolerance * scale, equal_nan=True
        )


class ModelCheck(NamedTuple):
    """How a job recognizes its model.

    `reproduces(row, record)` returns whether the model gives a manifest row's stored record. It
    is used once, on a run that has no stored `outputs`, or with `requires_record` on every job.
    """

    outputs: ModelOutputs
    reproduces: Callable[[ManifestRow, Mapping[str, np.ndarray]], bool]
    requires_record: bool = False


def check_run_model(directory: Path, rows: list[ManifestRow], check: ModelCheck) -> bool:
    """Reject a model that did not compute the records in `directory`, and store its outputs.

    `rows` are the manifest's rows, each with its `_task` hash. Returns False if there is nothing
    to compare with: a record is needed, and no readable video has one.
    """
    path = directory / OUTPUTS_FILE
    if not has_records(directory):
        write_outputs(path, check.outputs)
        return True
    stored = read_outputs(path)
    is_same: bool | None = stored is None or check.outputs.matches(stored)
    if is_same and (stored is None or check.requires_record):
        is_same = next(_compare_records(directory, rows, check), None)
    if is_same is None:
        return False
    if not is_same:
        raise create_mismatch_error(directory)
    if stored is None:
        write_outputs(path, check.outputs)
    return True


def create_mismatch_error(directory: Path) -> InputError:
    return InputError(
        f"{directory} was made by a model that computes other outputs: its code, its layers' "
        "options or a function's data have changed. Use a new directory, or restore them."
    )


def resolve_job_id(directory: Path, job_id: str, outputs: ModelOutputs) -> str:
    """Return a training's id, extended to distinguish networks with the same weights.

    The first network to be trained in `directory` keeps `job_id`. One whose `outputs` differ gets
    another id, so that it neither loads nor resumes the first one's result.
    """
    index = 0
    while True:
        variant_id = compute_short_hash(job_id, index) if index else job_id
        path = directory / TRAINING_OUTPUTS_DIRECTORY / f"{variant_id}.parquet"
        if (stored := read_outputs(path)) is None:
            with suppress(OSError):  # A finished training also loads from a read-only directory.
                write_outputs(path, outputs)
            return variant_id
        if outputs.matches(stored):
            return variant_id
        index += 1


def read_outputs(path: Path) -> np.ndarray | None:
    """Return the values that `write_outputs` stored, or None if `path` is missing or damaged."""
    with suppress(InputError):
        if (table := read_parquet(path)) is not None:
            return table["output"].to_numpy()
    return None


def write_outputs(path: Path, outputs: ModelOutputs) -> None:
    write_parquet(pd.DataFrame({"output": outputs.values}), path)


def _compare_records(directory: Path, rows: list[ManifestRow], check: ModelCheck) -> Iterator[bool]:
    """Yield whether the model reproduces each record whose video is among `rows`, by content."""
    records = RecordStore(directory / "records")
    names = {name.inputs: name for name in records.list_names()}
    finished_keys = {name.key for name in names.values()}
    for row in sorted(rows, key=lambda row: row["_key"] not in finished_keys):
        try:
            if name := names.get(compute_input_hash(row["_task"], row["path"])):
                yield check.reproduces(row, records.read(name))
        except ModelError:
            raise
        except (OSError, InputError):
            continue  # The job itself reports an unreadable video, and replaces a damaged record.
