"""Training a detector on a few labeled frames."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from vidinterp.annotations.formats.sources import TracksSource
from vidinterp.annotations.labels import Labels, MaskLabels, read_labels
from vidinterp.annotations.tracks import resolve_classes
from vidinterp.data.class_lists import normalize_class_name
from vidinterp.data.class_matching import match_classes
from vidinterp.data.columns import is_in
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.splits import select_split_videos
from vidinterp.data.tables import TableSource, format_csv
from vidinterp.errors import InputError
from vidinterp.labeling.mgw import DEFAULT_SIGMA
from vidinterp.labeling.mgw_loss import mgw_loss
from vidinterp.labeling.targets import TargetOptions, parse_target_options
from vidinterp.labeling.training_clips import ClipBatch, DetectorDataset
from vidinterp.models.detectors import box_head, class_encoder, light, loading
from vidinterp.models.detectors.architectures import Architecture, build_detector, get_architecture
from vidinterp.models.detectors.base import Detector, require_detector
from vidinterp.models.detectors.encoders import DEFAULT_DINO_MODEL, TINY
from vidinterp.models.downloads import is_hub_id
from vidinterp.models.serialization import CHECKPOINT_FILE_NAME
from vidinterp.models.torch_utils import resolve_device, use_seed
from vidinterp.training.distributed import join_process_group
from vidinterp.training.job import run_training_job
from vidinterp.training.loop import fit_model
from vidinterp.utils import validation
from vidinterp.utils.files import PathLike, compute_short_hash, resolve_path
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.resources import get_worker_info

MIN_STEPS = 400
_MAX_LOSS_CURVE_ROWS = 1000
_TINY_NETWORK_LR, _EXISTING_DETECTOR_LR = 4e-3, 1e-3


@dataclass(frozen=True)
class TrainingOptions:
    """The validated options of `train_detector`. None selects the architecture's default."""

    detector: Detector | None = None
    network: str | None = None
    encoder: PathLike | None = None
    size: int | None = None
    sigma: float = DEFAULT_SIGMA
    steps: int | None = None
    batch: int | None = None
    lr: float | None = None
    seed: int = 0
    targets: TargetOptions = field(default_factory=TargetOptions)
    is_format_1: bool = False  # Continues a job of release 0.1.0, whose light has no box head.

    def __post_init__(self) -> None:
        get_architecture(self.network)
        validation.check_range(self.sigma, "sigma", 0)
        validation.check_learning_rate(self.lr)
        validation.check_seed(self.seed)
        for name, value in {"size": self.size, "steps": self.steps, "batch": self.batch}.items():
            if value is not None:
                validation.check_positive_integer(value, name)
        if self.detector is not None:
            require_detector(self.detector)
            if self.network or self.encoder or self.size:
                raise InputError("Pass either detector, or network, encoder and size, not both.")


def train_detector(
    videos: TableSource,
    tracks: TracksSource,
    out: PathLike,
    *,
    detector: Detector | None = None,
    network: str | None = None,
    encoder: PathLike | None = None,
    size: int | None = None,
    sigma: float = DEFAULT_SIGMA,
    carry: bool = False,
    method: str | None = None,
    weight: str = "gaussian",
    checkpoint: PathLike | None = None,
    tracker_size: int | None = None,
    steps: int | None = None,
    batch: int | None = None,
    lr: float | None = None,
    seed: int = 0,
    split: str | None = None,
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> Detector:
    """Train a detector or segmenter on sparse labels with the MGW loss, and save it.

    A rerun resumes an interrupted training, or loads a finished one. Unreadable videos are skipped.

    Args:
        videos: A manifest, in any form that `read_manifest` accepts.
        tracks: The labels: boxes for `read_tracks`, or masks for `read_masks`.
        out: The output directory.
        detector: A wrapped or loaded detector, of which a copy is trained instead of a new network.
        network: The architecture of a new network: "light" (default) or "capsule", or to segment
            objects, "convlstm" or "sam2".
        encoder: Its initial encoder weights: a name, a path, or "tiny" for a narrow network.
        size: The side of the square to which frames are resized. The default is 224 (tiny: 64).
        sigma: MGW's σ in clip steps. 0 weights only the labeled frames, and `inf` all frames.
        carry: Short for `method="flow"`.
        method: How the frames between labels get their targets: "linear", "flow" or "sam2", as in
            `fill_tracks`. The default is "linear" for boxes, and "flow" for masks.
        weight: A frame's loss weight: MGW's "gaussian", or with "sam2", its "confidence". With
            "confidence", clips are sampled from all confident frames, not only around labels.
        checkpoint: For "sam2", as in `fill_tracks`.
        tracker_size: For "sam2", the `size` of `fill_tracks`.
        steps: The number of optimizer steps. The default depends on the labels, and is 400 or more.
        batch: The number of clips per step over all workers. The default depends on `network`.
        lr: The peak learning rate. The default depends on `network`.
        seed: The seed of the initial weights, the clip sampling and dropout.
        split: The split to train on. The default is "train", or all videos if there are no splits.
        device: Where to train. The default is a GPU if there is one.
        overwrite: Whether to replace a finished detector in `out`.

    Returns:
        The trained detector, whose `loss_curve` is a table of `step` and `loss`, and whose `labels`
        are only the drawn ones. `load_detector(out)` loads it again.

    Raises:
        InputError: If an option is invalid, no readable video of `split` has a label, or `out`
            holds another job's result.

    Example:
        >>> detector = vi.train_detector("manifest.csv", "labels.csv", "models/round-1")
    """
    if carry and method not in (None, "flow"):
        raise InputError(f"carry is short for method='flow', got method={method!r}. Omit carry.")
    options = TrainingOptions(detector, network, encoder, size, sigma, steps, batch, lr, seed)
    device, manifest = resolve_device(device), parse_manifest(videos)
    labels = read_labels(tracks, manifest, strict=True)
    rows = select_split_videos(manifest, split, "train")
    method = "flow" if carry else method
    if isinstance(labels, MaskLabels) and method == "linear":
        raise validation.create_value_error(method, "method", "'flow' or 'sam2' for masks")
    targets = parse_target_options(method, weight, checkpoint, tracker_size, device)
    options = replace(options, targets=targets)
    return fit_detector(rows, labels, resolve_path(out), options, device, overwrite=overwrite)


def fit_detector(
    videos: pd.DataFrame,
    labels: Labels,
    directory: Path,
    options: TrainingOptions,
    device: torch.device,
    *,
    overwrite: bool = False,
) -> Detector:
    """Train on the `labels` of the parsed `videos`, and save the detector in `directory`."""
    loading.DETECTOR_FORMAT.check_output_directory(directory)
    labels = _select_training_labels(labels, videos)
    videos = videos[is_in(videos["video"], labels.table["video"])]
    weights_path = loading.DETECTOR_FORMAT.get_weights_path(directory)
    is_finished = weights_path.exists() and not overwrite
    if loading.lacks_box_head([weights_path if is_finished else directory / CHECKPOINT_FILE_NAME]):
        options = replace(options, is_format_1=True)
    detector, labels = _create_initial_detector(options, labels)
    detector = replace(detector.copy_to_device(device), labels=labels.table)
    if detector.has_box_head and isinstance(labels, MaskLabels):
        detector.module.register_module("box_head", None)  # Masks would leave it untrained.
    label_count = len(labels.table.drop_duplicates(["video", "frame"]))
    hyperparameters = _resolve_hyperparameters(options, detector, label_count, len(videos))
    steps, lr = hyperparameters["steps"], hyperparameters["lr"]
    worker_batch_size = ceil(hyperparameters["batch"] / get_worker_info().world_size)
    validation.check_clip_memory(detector.frames, detector.encoder.size, worker_batch_size)
    if not is_finished:
        loading.check_labels_file(directory, labels.table)

    def train(job_id: str, checkpoint_path: Path) -> list[str]:
        frames = format_count(label_count, "labeled frame")
        logger.info(f"Training on {frames} of {format_count(len(videos), 'video')}.")
        sample_batch = dataset.create_sampler(worker_batch_size, steps)
        skipped_ids = [video_id for video_id in videos["video"] if video_id not in dataset.videos]
        losses = fit_model(
            detector.module,
            sample_batch,
            partial(_compute_loss, detector),
            steps=steps,
            optimizer=torch.optim.AdamW(detector.module.parameters(), lr, weight_decay=0.05),
            seed=hyperparameters["seed"],
            checkpoint=checkpoint_path,
            inputs=compute_short_hash(job_id, skipped_ids),
        )
        detector.loss_curve = _compute_loss_curve(losses)
        if examples := [
            e for video in dataset.videos.values() for e in video.load_class_examples()
        ]:
            embeddings, targets = default_collate(examples)
            head: Any = detector.module.video_head
            class_encoder.fit_class_head(head, embeddings, targets)
        return skipped_ids

    join_process_group(device)
    with TemporaryDirectory() as scratch:
        dataset = DetectorDataset(videos, detector, options.sigma, options.targets, Path(scratch))
        fingerprints = [video.features.fingerprint for video in dataset.videos.values()]
        detector.training_identities |= frozenset(fingerprints)
        digest = hashlib.sha256(format_csv(labels.compute_content_table()).encode()).hexdigest()
        run_training_job(
            loading.DETECTOR_FORMAT,
            directory,
            (detector.settings, detector.classes, hyperparameters, digest, fingerprints),
            detector.sample_outputs(device) if options.detector else None,
            overwrite=overwrite,
            train=train,
            save=lambda job: loading.save_detector(detector, directory, hyperparameters | job),
            restore=partial(loading.load_stored_weights, detector, directory),
        )
    return detector


def _select_training_labels(all_labels: Labels, videos: pd.DataFrame) -> Labels:
    """Return the labels of `videos`. A box or mask without a class takes that of its video."""
    labels = all_labels.select_videos(videos["video"])
    if not labels.has_annotation().any():
        raise InputError(
            f"The labels have no {labels.noun} in the videos to train on, such as "
            f"{videos['video'].iloc[0]!r}. Label some of them, or choose another split."
        )
    table = labels.table.reset_index(drop=True)
    if ignored_count := all_labels.table["video"].nunique() - table["video"].nunique():
        logger.info(f"Ignored labels of {format_count(ignored_count, 'video')} in other splits.")
    classes = resolve_classes(table, videos).where(labels.has_annotation(), table.get("label"))
    return replace(labels, table=table.assign(label=classes))


def _create_initial_detector(options: TrainingOptions, labels: Labels) -> tuple[Detector, Labels]:
    """Return the detector to train, and `labels` with its spelling of the classes."""
    names = labels.table["label"][labels.has_annotation()].dropna().unique().tolist()
    if (detector := options.detector) is None:
        classes = sorted({normalize_class_name(name): name for name in sorted(names)}.values())
        with use_seed(int(options.seed)):
            detector = build_detector(options.network, options.encoder, options.size, classes)
            if detector.name == light.LIGHT and not isinstance(labels, MaskLabels):
                _add_default_heads(detector, options)
    if detector.follows_masks and not isinstance(labels, MaskLabels):
        raise InputError(f"{detector.name} learns from masks, not boxes. Pass a mask directory.")
    if detector.classes:
        indices = match_classes(names, detector.classes, "Correct the label, or the classes.")
        spellings = {name: detector.classes[i] for name, i in zip(names, indices, strict=True)}
        labels = replace(labels, table=labels.table.replace({"label": spellings}))
    return detector, labels


def _add_default_heads(detector: Detector, options: TrainingOptions) -> None:
    """Add a box head and, unless the encoder is one that needs no download, X-CLIP's classes."""
    if options.is_format_1:
        return
    encoder = str(options.encoder or DEFAULT_DINO_MODEL)
    needs_classes = len(detector.classes) > 1
    has_xclip = needs_classes and is_hub_id(encoder)
    if needs_classes and not has_xclip and encoder != TINY:
        logger.info(
            f"The class scores come from {encoder}. With a Hugging Face id as encoder, they come "
            f"from {class_encoder.XCLIP_MODEL}, which is more accurate."
        )
    light.add_heads(detector, True, class_encoder.XCLIP_MODEL if has_xclip else None)


def _get_architecture(detector: Detector) -> Architecture:
    """Return the architecture of a built-in `detector`, or the default one for a user's module."""
    return get_architecture(detector.build_spec.network if detector.build_spec else None)


def _resolve_hyperparameters(
    options: TrainingOptions, detector: Detector, label_count: int, video_count: int
) -> dict[str, Any]:
    """Apply the defaults. The keys, their order and the value types are part of the job id."""
    defaults = _get_architecture(detector)
    batch, default_lr = int(options.batch or defaults.batch), defaults.lr
    if options.detector and defaults.has_frozen_encoder:
        default_lr = _EXISTING_DETECTOR_LR
    elif detector.build_spec and detector.build_spec.encoder == TINY:
        default_lr = _TINY_NETWORK_LR
    clip_count = defaults.clips_per_label * label_count + defaults.clips_per_video * video_count
    return {
        "sigma": str(float(options.sigma)),
        "steps": int(options.steps or max(MIN_STEPS, ceil(clip_count / batch))),
        "batch": batch,
        "lr": float(options.lr or default_lr),
        "seed": int(options.seed),
    } | options.targets.settings


def _compute_loss_curve(losses: list[float]) -> pd.DataFrame:
    """Average the `losses` of consecutive steps, so that the table has a bounded size."""
    table = pd.DataFrame({"step": np.arange(1, len(losses) + 1), "loss": losses}).dropna()
    groups = table.groupby(table.index // ceil(len(losses) / _MAX_LOSS_CURVE_ROWS))
    return groups.agg({"step": "last", "loss": "mean"}).reset_index(drop=True)


def _compute_loss(detector: Detector, module: nn.Module, batch: ClipBatch) -> Tensor:
    clips = detector.prepare_inputs(batch.features)
    output = module(*detector.create_arguments(clips))
    logits, class_logits = detector.parse_outputs(output, clips)
    loss = mgw_loss(logits, batch.targets, batch.weights)
    loss = loss + light.compute_iou_loss(detector, logits, batch.targets, batch.weights)
    if (boxes := box_head.get_box_outputs(output)) and (targets := batch.box_targets) is not None:
        loss = loss + box_head.compute_box_loss(boxes, targets, batch.weights, batch.class_targets)
    if class_logits is None:
        return loss
    compute_class_loss = _get_architecture(detector).compute_class_loss
    return loss + compute_class_loss(class_logits, batch.class_targets, batch.progress)
