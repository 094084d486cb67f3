"""Checking that a classifier, with its transform, reproduces the results stored in a scan."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from vidinterp.errors import InputError, ModelError
from vidinterp.finterp.prefixes import compute_prefix_indices
from vidinterp.models.classifiers.base import Classifier
from vidinterp.models.classifiers.clips import read_clips
from vidinterp.models.classifiers.heads import unwrap_class_subset
from vidinterp.models.output_checks import check_logits
from vidinterp.models.validation import ModuleTrace
from vidinterp.runs import model_outputs
from vidinterp.runs.model_outputs import HALF_TOLERANCE, OUTPUTS_FILE, ModelCheck, ModelOutputs
from vidinterp.runs.records import ManifestRow
from vidinterp.runs.run import ScanRun
from vidinterp.video.reader import Video, open_video

_DECODING_TOLERANCE = 0.01  # of the largest logit: FFmpeg versions round pixels differently
_TRANSFORM_TOLERANCE = 1e-3  # of the largest value: less than a rounding to 8 bits
_SAMPLED_VALUE_COUNT = 512
_MAX_EXAMPLE_VIDEOS = 20


def bind_transform(model: Classifier, videos: pd.DataFrame) -> Classifier:
    """Return `model` with the shape and type that its transform, if any, gives the first video."""
    if model.transform is None:
        return model
    errors = []
    for row in videos.head(_MAX_EXAMPLE_VIDEOS).to_dict("records"):
        try:
            video = open_video(row)
            clip, repeated_clip = (_read_whole_clip(model, video) for _ in range(2))
            break
        except InputError as error:  # The job records the failure when it reaches this video.
            errors.append(error)
    else:
        raise errors[0]
    if not _is_same_input(repeated_clip, sample_input(clip)):
        raise ModelError(
            "transform gives other values on a second call with the same frames. Remove its "
            "random augmentation and any state that it keeps between calls."
        )
    transform = replace(model.transform, shape=tuple(clip.shape), dtype=clip.dtype)
    model = replace(model, transform=transform)
    if model.is_function and (function := unwrap_class_subset(model.module)) is not model.module:
        # Once restricted to some classes, probabilities would not sum to 1.
        check_logits([function(clip[None])], model.name)
    return model


def sample_input(clip: torch.Tensor) -> np.ndarray:
    """Return a fixed sample of a transform's result, by which a later job recognizes it."""
    indices = np.random.RandomState(0).randint(clip.numel(), size=_SAMPLED_VALUE_COUNT)
    return clip.flatten()[indices.tolist()].float().cpu().numpy()


def create_model_check(model: Classifier, trace: ModuleTrace) -> ModelCheck:
    """Return the `model_check` argument of `execute_job`. `trace` is `model.trace(...)`."""

    def reproduces_record(row: ManifestRow, record: Mapping[str, np.ndarray]) -> bool:
        return _reproduces_record(model, trace, open_video(row), record)

    # The fixed clip skips a transform, and is the only other evidence of a function's weights.
    requires_record = bool(model.transform) or model.is_function
    return ModelCheck(trace.sample_outputs(), reproduces_record, requires_record)


def check_scan_model(
    model: Classifier, run: ScanRun, video_id: str, video: Video, device: torch.device
) -> None:
    """Raise InputError unless `model` computes the outputs of the model that created `run`.

    A run without stored outputs is checked on `video`, whose id is `video_id`.
    """
    trace = model.trace(device)
    if (stored := model_outputs.read_outputs(run.path / OUTPUTS_FILE)) is not None:
        is_same = trace.sample_outputs().matches(stored)
    else:
        is_same = _reproduces_record(model, trace, video, run.records.read(run.finished[video_id]))
    if not is_same:
        raise model_outputs.create_mismatch_error(run.path)


def _reproduces_record(
    model: Classifier, trace: ModuleTrace, video: Video, record: Mapping[str, np.ndarray]
) -> bool:
    """Return whether the logits of the whole `video` are those of the last step in `record`."""
    clip = _read_whole_clip(model, video)
    if model.transform and not _is_same_input(clip, record["input_sample"]):
        raise ModelError(
            f"transform gives other values for {video.path} than when that video was scanned. "
            "Use a new directory, or restore the transform and the libraries that it uses."
        )
    (logits,) = trace.run_copy(clip[None].to(trace.inputs.device))
    is_float32 = record["rows"]["precision"][-1] == "float32"
    tolerance = _DECODING_TOLERANCE if is_float32 else HALF_TOLERANCE
    tolerance = max(tolerance, trace.sample_outputs().tolerance)
    return ModelOutputs(logits[0].float().cpu().numpy(), tolerance).matches(record["logits"][-1])


def _read_whole_clip(model: Classifier, video: Video) -> torch.Tensor:
    return read_clips(video, compute_prefix_indices(len(video), 1, model.frames), model)[0]


def _is_same_input(clip: torch.Tensor, stored_sample: np.ndarray) -> bool:
    return ModelOutputs(sample_input(clip), _TRANSFORM_TOLERANCE).matches(stored_sample)
