"""The life cycle of a training job: identify it, then reuse its result or train and save one."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from vidinterp.errors import InputError
from vidinterp.models.serialization import CHECKPOINT_FILE_NAME, ModelFormat
from vidinterp.runs.model_outputs import ModelOutputs, resolve_job_id
from vidinterp.training.distributed import gather_items
from vidinterp.utils.files import compute_short_hash
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.resources import get_worker_info


def run_training_job(
    model_format: ModelFormat,
    directory: Path,
    job_inputs: tuple[object, ...],
    initial_outputs: ModelOutputs | None,
    *,
    overwrite: bool,
    train: Callable[[str, Path], list[str]],
    save: Callable[[dict[str, Any]], None],
    restore: Callable[[dict[str, Any]], None],
) -> None:
    """Train a model into `directory`, or restore it if the same job has finished there.

    The stored job id is the hash of `job_inputs`, extended if the `initial_outputs` of the
    untrained model show that its code has changed. `train(job_id, checkpoint_path)` returns the ids
    of skipped videos. `save` receives the `job` and `skipped` fields to store, and runs on rank 0
    only. `restore` receives the stored metadata, and loads the stored weights.
    """
    job_id, is_rank_zero = compute_short_hash(*job_inputs), get_worker_info().rank == 0
    if initial_outputs is not None:
        job_id = resolve_job_id(directory, job_id, initial_outputs)
    if not overwrite and model_format.get_weights_path(directory).exists():
        metadata = model_format.read_metadata(directory)
        if metadata["training"].get("job") != job_id:
            raise InputError(
                f"{directory} holds a {model_format.kind} trained on other labels or settings, or "
                "with other network code. Pass a new directory, or --overwrite (overwrite=True)."
            )
        logger.info(f"Reusing the {model_format.kind} that this job saved in {directory}.")
        if is_rank_zero and (skipped := metadata["training"].get("skipped")):
            logger.warning(
                f"{directory} was trained without {format_count(len(skipped), 'video')}, such as "
                f"{skipped[0]!r}. To include repaired videos, pass --overwrite (overwrite=True)."
            )
        restore(metadata)
    else:
        job_directory = model_format.get_job_directory(directory)
        with job_directory.lock("training") if is_rank_zero else nullcontext():
            skipped = train(job_id, directory / CHECKPOINT_FILE_NAME)
            if is_rank_zero:
                save({"job": job_id, "skipped": skipped})
                (directory / CHECKPOINT_FILE_NAME).unlink(missing_ok=True)
    gather_items([])  # No worker returns before rank 0 has written the files.
