"""Classifying each video twice more: as its middle frame repeated, and with shuffled frames."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import pandas as pd
import torch

from vidinterp.errors import InputError
from vidinterp.finterp.forward_passes import ForwardEvaluator
from vidinterp.finterp.prefixes import sample_probe_indices
from vidinterp.models.classifiers.base import Classifier
from vidinterp.models.classifiers.clip_evaluator import ClipEvaluator
from vidinterp.models.classifiers.clips import read_clips
from vidinterp.models.torch_utils import copy_for_inference
from vidinterp.runs.job import execute_job
from vidinterp.runs.records import ManifestRow, Record
from vidinterp.runs.run import PROBE_NAMES, ScanRun
from vidinterp.video.fingerprint import compute_content_digest
from vidinterp.video.reader import open_video


def add_probes(
    model: Classifier,
    run: ScanRun,
    videos: pd.DataFrame,
    subset: pd.DataFrame,
    device: torch.device,
) -> None:
    """Compute in float32, and store in `run`, the probes of `subset` of the manifest `videos`."""

    @cache
    def get_evaluator() -> ClipEvaluator:
        example_clips = model.create_example_clips(1).to(device)
        return ClipEvaluator(copy_for_inference(model.module, device), example_clips)

    @cache
    def get_transform_evaluator() -> ForwardEvaluator:
        return ForwardEvaluator(model, model.trace(device, gradients=False))

    def load_frames(row: ManifestRow) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        video = open_video(row)
        # Seeded by content, so that the shuffle is independent of the video's id and the worker.
        rng = np.random.default_rng([int(compute_content_digest(row["path"]), 16), video.offset])
        indices = sample_probe_indices(len(video), model.frames, rng)
        if model.transform:  # It takes whole clips, so they share no frames.
            yield torch.stack(read_clips(video, indices, model)), indices
        else:
            unique_indices = np.unique(indices)
            frames = read_clips(video, unique_indices[None], model)[0].transpose(0, 1)
            yield frames, unique_indices.searchsorted(indices)

    def compute_record(
        row: ManifestRow, items: Iterator[tuple[torch.Tensor, np.ndarray]]
    ) -> Record:
        inputs, indices = next(items)
        if model.transform:
            logits = get_transform_evaluator().compute_logits(inputs.to(device))
        else:
            logits = get_evaluator().bind_frames(inputs.to(device))(indices).cpu().numpy()
        if not np.isfinite(logits).all():
            raise InputError(f"{row['path']}: the model returns non-finite logits on its probes.")
        predictions = [[model.classes[index]] for index in logits.argmax(axis=1)]
        return Record(dict(zip(PROBE_NAMES, predictions, strict=True)), {"logits": logits})

    # With the scan's settings, a video's scan record and probe record have the same input hash.
    # Pruning is safe: without `prune`, the scan has already raised if a video left the manifest.
    path, settings = run.path / "probes", run.settings
    execute_job(
        path, "probes", settings, videos, load_frames, compute_record, subset=subset, prune=True
    )
