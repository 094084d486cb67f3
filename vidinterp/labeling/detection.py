"""The job that runs any box detector over videos, and stores its detections."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch

from vidinterp.annotations.boxes import compute_box_iou
from vidinterp.data.class_lists import normalize_class_name, read_class_list
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.splits import select_split_videos
from vidinterp.data.tables import TableSource
from vidinterp.errors import InputError, ModelError
from vidinterp.labeling import box_uncertainty
from vidinterp.labeling.box_uncertainty import DetectionArrays
from vidinterp.models.detectors import image_detectors
from vidinterp.models.detectors.base import Detector
from vidinterp.models.detectors.detections import detect_video
from vidinterp.models.detectors.image_detectors import ImageDetector
from vidinterp.models.detectors.loading import read_detector
from vidinterp.models.downloads import is_hub_id
from vidinterp.models.torch_utils import resolve_device
from vidinterp.runs.model_outputs import ModelCheck
from vidinterp.runs.records import ManifestRow, Record, has_records
from vidinterp.runs.run import UncertaintyRun
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.validation import check_choice, check_positive_integer, create_value_error
from vidinterp.video.reader import Video, open_video

_FRAMES_PER_BATCH = 4
# Another device may round a box's score across the detector's threshold.
_MIN_COMPARED_SCORE, _SCORE_TOLERANCE, _MIN_IOU = 0.1, 0.02, 0.9


def detect(
    detector: Detector | PathLike | Callable[..., Any],
    videos: TableSource,
    out: PathLike | None = None,
    *,
    classes: PathLike | Sequence[str] = (),
    keep: str | Sequence[str] | None = None,
    frame_step: int = 1,
    split: str | None = None,
    device: str | torch.device | None = None,
    prune: bool = False,
) -> pd.DataFrame:
    """Run a box detector on videos, and return its detections. With `out`, a rerun resumes.

    Args:
        detector: A vidinterp detector or its directory, a Hugging Face detection model's id or
            directory, a torch module, or a function. A module receives a list of float tensors
            `[3, H, W]` in 0..1, as in torchvision, and a function one uint8 RGB array
            `[n, H, W, 3]`. Both return a dict per frame, with `boxes` (corners in pixels),
            `scores` and optionally `labels`.
        videos: A manifest, in any form that `read_manifest` accepts.
        out: The run directory, which `select`, `explore` and `read_detections` accept.
        classes: The names of a module's or function's integer labels, or a file that lists them.
        keep: The classes to keep, such as "person". The default is all of them.
        frame_step: Detect on every `frame_step`-th frame. The others count as not seen.
        split: The split to process. The default is all videos.
        device: Where to run. The default is the detector's device, or else a GPU if there is one.
        prune: Whether to delete the results of videos that `videos` no longer lists.

    Returns:
        The run's table `video, frame, label, score, x1, y1, x2, y2`, as `read_detections` gives
        it. Unreadable videos are skipped with a warning.

    Raises:
        InputError: If the detector's output is invalid, or `out` holds the run of another detector
            or other settings.

    Example:
        >>> detections = vi.detect("facebook/detr-resnet-50", "clips", "runs/detr", keep="person")
        >>> picks = vi.select("runs/detr", "labels.csv", "5%")
    """
    frame_step, manifest = check_positive_integer(frame_step, "frame_step"), parse_manifest(videos)
    options = {"subset": select_split_videos(manifest, split, "all"), "prune": prune}
    model = _load_model(detector, resolve_device(device or getattr(detector, "device", None)))
    names = read_class_list(classes).names if isinstance(classes, str | os.PathLike) else classes
    if len(names):
        if isinstance(model, Detector):
            raise InputError(f"{model.name} has its own class names. Omit classes.")
        model = replace(model, classes=list(map(str, names)))
    job = _DetectionJob(model, _parse_keep(keep, model.classes), frame_step)
    with ExitStack() as stack:
        directory = resolve_path(stack.enter_context(TemporaryDirectory()) if out is None else out)
        if isinstance(model, Detector):
            options["model_check"] = ModelCheck(model.sample_outputs(model.device), lambda *_: True)
            options["info"] = {"training": model.get_target_settings()}
        else:
            job.check_stored_boxes(directory, manifest)
        run, table = box_uncertainty.execute_box_job(
            directory, job.settings, manifest, job.load_frames, job.compute_record, **options
        )
        if isinstance(model, Detector) and model.labels is not None:
            run.save_tables(labels=model.labels)
        if len(causes := run.failures["cause"]):
            logger.warning(f"No detections for {format_count(len(causes), 'video')}: {causes[0]}")
    if keep and len(table) and table["score"].isna().all():
        logger.warning(f"{model.name} found no box of the classes in keep={keep!r}.")
    return table


def _load_model(detector: Any, device: torch.device) -> Detector | ImageDetector:
    if isinstance(detector, str | os.PathLike):
        path = resolve_path(detector)
        if is_hub_id(str(path)) or (path / "config.json").is_file():
            return image_detectors.load_huggingface_detector(str(path), device)
        detector = read_detector(path, None, None, device)
    if isinstance(detector, Detector):
        if detector.follows_masks:
            raise InputError(f"{detector.name} is a segmenter, and has no boxes. Use `segment`.")
        return replace(detector, device=device)
    if not callable(detector):
        expected = "a detector, a Hugging Face id, a torch module or a function"
        raise create_value_error(type(detector).__name__, "detector", expected)
    return image_detectors.wrap_image_detector(detector, device)


def _parse_keep(keep: str | Sequence[str] | None, classes: Sequence[str]) -> list[str]:
    """Return the names in `keep` as `classes` spells them, if the detector has any."""
    names = [keep] if isinstance(keep, str) else list(map(str, keep or ()))
    if classes:
        spellings = {normalize_class_name(name): name for name in classes}
        names = [spellings.get(normalize_class_name(name), name) for name in names]
    return sorted({check_choice(name, "keep", classes or names) for name in names})


@dataclass(frozen=True)
class _DetectionJob:
    """The settings and callbacks of `execute_box_job`."""

    model: Detector | ImageDetector
    keep: list[str]
    frame_step: int

    @property
    def settings(self) -> dict[str, Any]:
        model = self.model
        settings = {"classes": list(model.classes), "keep": self.keep or None}
        identity = model.settings if isinstance(model, Detector) else {"weights": model.weights}
        return {"detector": model.name, **identity, **settings, "frame_step": self.frame_step}

    def load_frames(self, row: ManifestRow) -> Iterator[Any]:
        """Yield the video and then, for an image detector, batches of (index, frame)."""
        yield (video := open_video(row))
        if isinstance(self.model, ImageDetector):
            frames = video.stream(range(0, len(video), self.frame_step))
            yield from batched(frames, _FRAMES_PER_BATCH)

    def compute_record(self, row: ManifestRow, inputs: Iterator[Any]) -> Record:
        video = next(inputs)
        found, seen = self._detect(video, inputs), np.arange(0, len(video), self.frame_step)
        if found.boxes.size and found.boxes.max() <= 1 and (found.boxes % 1).any():
            raise ModelError(f"{self.model.name} returns fractions of the frame. Return pixels.")
        empty = np.setdiff1d(seen, found.frames)
        nan = np.full((len(empty), 4), np.nan)
        pairs = zip(found, (empty, np.full(len(empty), ""), nan[:, 0], nan), strict=True)
        arrays = [np.concatenate(pair) for pair in pairs]
        order = np.argsort(arrays[0], kind="stable")
        rows = DetectionArrays(*(array[order] for array in arrays))
        return box_uncertainty.create_record(rows, len(video))

    def check_stored_boxes(self, directory: Path, manifest: pd.DataFrame) -> None:
        """Raise unless the detector reproduces one stored frame, with boxes if there is one.

        The settings identify neither a function's code nor a module's thresholds.
        """
        sample = None
        with suppress(InputError):  # The job reports a damaged or foreign directory.
            run = UncertaintyRun(directory) if has_records(directory) else None
            if run and self.settings.items() <= run.settings.items():
                sample = _find_stored_frame(run, manifest)
        if sample is None:
            return
        video, stored = sample
        computed = self._detect(video, [list(video.stream(stored.frames[:1]))])
        if not (_has_matching_boxes(stored, computed) and _has_matching_boxes(computed, stored)):
            raise InputError(
                f"{directory} holds other boxes than {self.model.name} now finds on frame "
                f"{stored.frames[0]} of {video.path}. Use a new directory, or restore the detector."
            )

    def _detect(self, video: Video, batches: Iterable[Any]) -> DetectionArrays:
        """Return the kept boxes, without rows for the frames that have none."""
        if isinstance(self.model, Detector):
            frames, boxes, scores = detect_video(self.model, video)
            labels, count = np.tile(self.model.classes or [""], len(frames)), scores.shape[1]
            arrays = [frames.repeat(count), labels, scores.ravel(), boxes.repeat(count, axis=0)]
        else:
            parts = []
            for indices, images in (zip(*batch, strict=True) for batch in batches):
                results = zip(indices, self.model.detect_frames(np.stack(images)), strict=True)
                parts += [(np.full(len(result[0]), index), *result) for index, result in results]
            arrays = list(map(np.concatenate, zip(*parts, strict=True)))
        found = DetectionArrays(*arrays)
        is_kept = np.isin(found.labels, self.keep) | (not self.keep)
        is_kept &= found.frames % self.frame_step == 0
        is_kept &= (found.boxes[:, 2:] > found.boxes[:, :2]).all(axis=1)
        return DetectionArrays(*(array[is_kept] for array in found))


def _find_stored_frame(
    run: UncertaintyRun, manifest: pd.DataFrame
) -> tuple[Video, DetectionArrays] | None:
    """Return an unchanged video of `manifest`, and the stored rows of one of its seen frames."""
    frames = run.frames[run.frames["seen"]]
    frames = frames.sort_values("uncertainty", ascending=False).drop_duplicates("video")
    paths = dict(zip(manifest["video"], manifest["path"], strict=True))
    for row in frames[["video", "frame"]].merge(run.videos, on="video").to_dict("records"):
        with suppress(InputError, OSError):
            row["path"] = paths.get(row["video"], row["path"])
            if run.is_current(row["video"], row["path"]):
                stored = box_uncertainty.load_detection_arrays(run, row["video"])
                rows = (array[stored.frames == row["frame"]] for array in stored)
                return open_video(row), DetectionArrays(*rows)
    return None


def _has_matching_boxes(first: DetectionArrays, second: DetectionArrays) -> bool:
    """Return whether `second` has each box of `first`, with its label and about its score."""
    is_match = compute_box_iou(first.boxes[:, None], second.boxes) >= _MIN_IOU
    is_match &= abs(first.scores[:, None] - second.scores) <= _SCORE_TOLERANCE
    is_match &= first.labels.astype(str)[:, None] == second.labels.astype(str)
    return bool(is_match.any(axis=1)[first.scores >= _MIN_COMPARED_SCORE].all())
