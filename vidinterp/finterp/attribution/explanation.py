"""Attributing a classifier's prediction on one prefix of a video to frames and image regions."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vidinterp.data.class_matching import match_classes
from vidinterp.data.manifest import relocate_videos
from vidinterp.data.tables import TableSource
from vidinterp.errors import InputError
from vidinterp.finterp.attribution.frame_importance import compute_frame_importance
from vidinterp.finterp.attribution.result import Attribution, group_by_frame
from vidinterp.finterp.attribution.saliency import compute_saliency
from vidinterp.finterp.model_check import check_scan_model
from vidinterp.finterp.prefixes import compute_prefix_indices
from vidinterp.models.classifiers.base import Classifier, check_classifier
from vidinterp.models.classifiers.clip_evaluator import ClipEvaluator
from vidinterp.models.classifiers.clips import read_clips
from vidinterp.models.precision import disable_tf32
from vidinterp.models.torch_utils import copy_for_inference, resolve_device
from vidinterp.runs.run import ScanRun, open_scan
from vidinterp.utils.files import PathLike
from vidinterp.utils.validation import check_positive_integer, check_seed, create_value_error
from vidinterp.video.reader import Video, open_video


def attribute(
    model: Classifier,
    run: ScanRun | PathLike,
    video: str,
    x: float = 1.0,
    *,
    target: str | None = None,
    rounds: int = 1,
    seed: int = 0,
    videos: TableSource | None = None,
    device: str | torch.device | None = None,
) -> Attribution:
    """Explain the prefix `x` of a scanned video, and store the result in the run for the player.

    A stored result with the same `target`, `rounds` and `seed` is returned without computing.

    Args:
        model: The classifier that made the scan: a torch module with no `transform`.
        run: The scan, or its directory.
        video: A video id from `run.prefixes`.
        x: The prefix, as a fraction of the video. It must be one of the scan's steps.
        target: The name of the class to explain. By default, the prediction at `x`.
        rounds: The rounds of Shapley sampling. Each takes about T² forward passes for T frames.
        seed: The seed of the Shapley sampling.
        videos: A manifest or directory with the files' current paths, if they have moved.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.

    Returns:
        An `Attribution`, with each frame's ablation value, Shapley value and saliency map.

    Raises:
        InputError: An argument is invalid, or the model or video file is not the one scanned.

    Example:
        >>> result = vi.attribute(model, "runs/xclip", "archery/clip1.mp4", x=0.4)
        >>> result.frames.nlargest(3, "shapley")
    """
    check_classifier(model, "attribute")
    run, device = open_scan(run), resolve_device(device)
    _check_same_model(model, run)
    rounds, seed = check_positive_integer(rounds, "rounds"), check_seed(seed)
    step_count = run.settings["steps"]
    step = _find_step(x, step_count)
    predicted = int(run.logits(video)[step - 1].argmax())
    source = _open_scanned_video(run, video, videos)
    check_scan_model(model, run, video, source, device)
    class_index = predicted if target is None else match_classes([str(target)], model.classes)[0]
    options = {"target": model.classes[class_index], "rounds": rounds, "seed": seed}

    name = f"attribution-{step}"
    arrays: dict[str, Any] = run.load_extras(video).get(name, {})
    if any(arrays.get(key) != value for key, value in options.items()):
        frames = compute_prefix_indices(len(source), step_count, model.frames)[step - 1]
        arrays = _compute_attribution(model, source, frames, class_index, rounds, seed, device)
        arrays |= options | {"x": step / step_count}
        run.save_extras(video, name, arrays)
    return group_by_frame(video, arrays)


def score_clips(module: torch.nn.Module, target: int, clips: torch.Tensor) -> torch.Tensor:
    """Run `module` on `clips`, and return the log-odds [B] of `target`."""
    return compute_log_odds(module(clips.clone()), target)  # A module may write to its input.


def compute_log_odds(logits: torch.Tensor, target: int) -> torch.Tensor:
    """Compute ln(p / (1 − p)) of `target`, [B]. Unlike p, it does not saturate."""
    others = torch.cat([logits[:, :target], logits[:, target + 1 :]], 1)
    return logits[:, target] - others.logsumexp(1)


def bind_score(
    evaluator: ClipEvaluator, clip: torch.Tensor, target: int
) -> Callable[[np.ndarray], torch.Tensor]:
    """Return the `score` that `frame_importance` takes, for a clip [1, 3, T, H, W]."""
    frames = clip[0].transpose(0, 1)
    frames = torch.cat([frames, torch.zeros_like(frames[:1])])  # EMPTY_FRAME indexes the last.
    forward = evaluator.bind_frames(frames)
    return lambda indices: compute_log_odds(forward(indices % len(frames)), target)


@disable_tf32()
def _compute_attribution(
    model: Classifier, video: Video, frames: np.ndarray, target: int, rounds: int, seed: int,
    device: torch.device,
) -> dict[str, Any]:  # fmt: skip
    """Return the arrays to store, with one value or map for each position of the clip."""
    module = copy_for_inference(model.module, device).requires_grad_(False)
    clip = read_clips(video, frames[None], model)[0][None].to(device)
    evaluator = ClipEvaluator(module, model.create_example_clips(1).to(device))
    # A backward pass keeps every activation, so it takes fewer clips than a forward pass.
    batch_size = max(evaluator.batch_size // 2, 1)
    maps, method = compute_saliency(module, partial(score_clips, module, target), clip, batch_size)
    score = bind_score(evaluator, clip, target)
    ablation, shapley = compute_frame_importance(score, frames, rounds, seed)
    if not all(np.isfinite(values).all() for values in (maps, ablation, shapley)):
        raise InputError(
            f"{model.name} gives non-finite values on {video.path} when frames are removed. "
            "Check it on a still clip, and on a clip of zeros."
        )
    region = np.array(model.preprocess.compute_crop_region(video.height, video.width))
    by_position = {"frames": frames, "ablation": ablation, "shapley": shapley, "maps": maps}
    return by_position | {"region": region, "method": method}


def _find_step(x: float, step_count: int) -> int:
    """Return the 1-based step whose prefix is `x`, to three decimals as in 0.333."""
    step = round(x * step_count) if 0 < x <= 1 else 0
    if step < 1 or not math.isclose(x, step / step_count, abs_tol=5e-4):
        expected = f"a multiple of 1/{step_count}, from {1 / step_count:.3g} to 1"
        raise create_value_error(x, "x", expected)
    return step


def _check_same_model(model: Classifier, run: ScanRun) -> None:
    if run.is_imported:
        raise InputError(f"{run.path} is imported, so its model is unknown. Run scan with model.")
    settings = model.compute_settings()
    if differences := [key for key, value in settings.items() if run.settings[key] != value]:
        raise InputError(
            f"{run.path} was scanned with {run.info['model']}, and this model differs in its "
            f"{' and '.join(differences)}. Load it with the scan's options, or scan again."
        )


def _open_scanned_video(run: ScanRun, video: str, videos: TableSource | None) -> Video:
    manifest = run.videos if videos is None else relocate_videos(run.videos, videos)
    row = manifest[manifest["video"] == video].iloc[0]
    if not Path(row["path"]).exists():
        raise InputError(f"{row['path']} does not exist. Pass its new directory as videos=.")
    if not run.is_current(video, row["path"]):
        raise InputError(
            f"{row['path']} is not the file that was scanned as {video!r}. "
            "Scan again, or pass the original file's directory as videos=."
        )
    return open_video(row)
