"""Fine-tuning a classifier on a manifest's classes, by the Finterp paper's recipe."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.utils.data import default_collate

from vidinterp.data.class_lists import ClassList
from vidinterp.data.class_matching import infer_classes, match_labels
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.splits import select_split_videos
from vidinterp.data.tables import TableSource
from vidinterp.errors import InputError
from vidinterp.models.classifiers import finetuned
from vidinterp.models.classifiers.base import Classifier, check_classifier, parse_classes
from vidinterp.models.classifiers.heads import capture_head_inputs, copy_with_new_head
from vidinterp.models.classifiers.training_videos import FinetunedClassifier, TrainingVideos
from vidinterp.models.feature_cache import get_feature_directory, load_or_compute
from vidinterp.models.torch_utils import resolve_device, use_seed
from vidinterp.runs.records import ManifestRow
from vidinterp.training.distributed import gather_items, join_process_group
from vidinterp.training.finetuning_dataset import FinetuningDataset
from vidinterp.training.job import run_training_job
from vidinterp.training.loop import DECAYS, fit_model
from vidinterp.utils import validation
from vidinterp.utils.files import PathLike, compute_short_hash, resolve_path
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.resources import get_worker_info

DEFAULT_LEARNING_RATES = {"sgd": 0.01, "adamw": 1e-5}
_ADAMW_HEAD_LR_FACTOR = 100  # A zero-initialized head must change far more than the other layers.
_HEAD_ONLY_CLIP_OFFSETS = np.array([0.25, 0.75])
_FEATURE_NORM = 10.0


def finetune(
    model: Classifier,
    videos: TableSource,
    out: PathLike,
    *,
    classes: PathLike | Sequence[str] | None = None,
    head_only: bool = False,
    epochs: int = 30,
    batch: int | None = None,
    optimizer: str | None = None,
    lr: float | None = None,
    decay: str = "cosine",
    seed: int = 0,
    split: str | None = None,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    label_base: int | None = None,
) -> Classifier:
    """Train a copy of a classifier with a new head, and save it.

    A rerun resumes an interrupted training, or loads a finished one. Unreadable videos are skipped.

    Args:
        model: The initial classifier, from `load_model` or `wrap`. It is not modified.
        videos: A manifest with labels, in any form that `read_manifest` accepts.
        out: The output directory.
        classes: The new class names in order, or a file of them. The default is the sorted labels.
        head_only: Whether to train the head alone, on cached features of two clips per video.
        epochs: The number of passes over the videos.
        batch: The number of clips per step over all workers. The default is 8 per worker.
        optimizer: "sgd" (the default for `head_only` and convolutional networks) or "adamw".
        lr: The peak learning rate. The default is 0.01 for "sgd" and 1e-5 for "adamw".
        decay: The learning rate schedule, "cosine" or "poly".
        seed: The seed of the video order, the clip offsets and dropout.
        split: The split to train on. The default is "train", or all videos if there are no splits.
        device: Where to train. The default is a GPU if there is one.
        overwrite: Whether to replace a finished classifier in `out`.
        label_base: The number of the first class (0 or 1) if labels are numbers. Required if no
            label is 0 and the paths do not name the classes.

    Returns:
        The fine-tuned classifier, on the CPU. `load_model(out)` loads it again.

    Raises:
        InputError: If an option is invalid, fewer than two classes have readable videos, or `out`
            holds another job's result.

    Example:
        >>> model = vi.finetune(vi.load_model("x3d_m"), "manifest.csv", "models/x3d", epochs=10)
    """
    check_classifier(model, "finetune")
    directory, device = resolve_path(out), resolve_device(device)
    if (directory / "config.json").exists():
        raise InputError(f"{directory} is a Hugging Face model. Pass a new directory as out.")
    finetuned.CLASSIFIER_FORMAT.check_output_directory(directory)
    layer_types = " ".join(type(layer).__name__ for layer in model.module.modules())
    tolerates_sgd = "BatchNorm" in layer_types and "LayerNorm" not in layer_types
    optimizer = optimizer or ("sgd" if head_only or tolerates_sgd else "adamw")
    validation.check_choice(optimizer, "optimizer", DEFAULT_LEARNING_RATES)
    validation.check_choice(decay, "decay", DECAYS)
    validation.check_learning_rate(lr)
    lr, seed = float(lr or DEFAULT_LEARNING_RATES[optimizer]), validation.check_seed(seed)
    epochs = validation.check_positive_integer(epochs, "epochs")
    world_size, crop_size = get_worker_info().world_size, model.preprocess.crop
    batch = validation.check_positive_integer(8 * world_size if batch is None else batch, "batch")
    if not head_only:
        validation.check_clip_memory(model.frames, (crop_size, crop_size), ceil(batch / world_size))
    # The keys and their order are part of the job id.
    options = {"optimizer": optimizer, "lr": lr, "decay": decay, "epochs": epochs, "batch": batch}
    options |= {"head_only": bool(head_only), "seed": seed}

    manifest = parse_manifest(videos)
    if classes is None or (isinstance(classes, str) and classes == "from-labels"):
        classes = infer_classes(manifest)
    class_list = parse_classes(classes)
    rows = _assign_targets(select_split_videos(manifest, split, "train"), class_list, label_base)
    with use_seed(seed, device):
        untrained, head = copy_with_new_head(model, class_list.names, device)
    join_process_group(device)
    dataset = FinetuningDataset(rows, untrained, batch, seed)
    inherited_videos = getattr(model, "training_videos", TrainingVideos())
    training_videos = inherited_videos.add_segments(row["segment"] for row in dataset.rows)
    tuned = FinetunedClassifier(**vars(untrained), training_videos=training_videos)

    def train(job_id: str, checkpoint: Path) -> list[str]:
        layers, count = "the head" if head_only else "all layers", len(dataset.rows)
        logger.info(f"Training {layers} on {count:,} videos, with {optimizer} at lr={lr:g}.")
        fit = partial(fit_model, steps=ceil(epochs * count / batch), seed=seed, decay=decay)
        fit = partial(fit, checkpoint=checkpoint, inputs=job_id)
        if head_only:
            _train_head(dataset, head, fit, partial(_create_optimizer, optimizer, lr))
        else:
            _train_all_layers(dataset, fit, _create_optimizer(optimizer, lr, tuned.module, head))
        return sorted(set(gather_items(dataset.skipped_ids)))

    examples = [(row["fingerprint"], row["target"]) for row in dataset.rows]
    run_training_job(
        finetuned.CLASSIFIER_FORMAT,
        directory,
        (tuned.compute_settings(), options, examples),
        model.trace(device).sample_outputs(),
        overwrite=overwrite,
        train=train,
        save=lambda job: finetuned.save_finetuned(tuned, directory, options | job),
        restore=partial(finetuned.restore_finetuned, tuned, directory),
    )
    tuned.module.cpu()
    return tuned


def _assign_targets(videos: pd.DataFrame, classes: ClassList, base: int | None) -> pd.DataFrame:
    """Return the labeled `videos`, with the class index in the column `target`."""
    labels = match_labels(videos, classes, label_base=base, training=True)
    if unlabeled_count := int(labels.isna().sum()):
        logger.info(f"Ignored {format_count(unlabeled_count, 'video')} with no label.")
    if unused := sorted(set(classes.names) - set(labels)):
        logger.info(f"{len(unused):,} of the classes, such as {unused[0]!r}, have no video.")
    return videos.assign(target=pd.Index(classes.names).get_indexer(labels))[labels.notna()]


def _create_optimizer(name: str, lr: float, module: nn.Module, head: nn.Module) -> Optimizer:
    if name == "sgd":
        return SGD(module.parameters(), lr, momentum=0.9, weight_decay=0.0005)
    head_parameters = set(head.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in module.parameters() if weight not in head_parameters]},
        {"params": head.parameters(), "lr": _ADAMW_HEAD_LR_FACTOR * lr},
    ]
    return AdamW(groups, lr)


def _train_all_layers(dataset: FinetuningDataset, fit: Callable, optimizer: Optimizer) -> None:
    def sample_batch(rng: np.random.Generator, step: int) -> list[Tensor]:
        rows = dataset.get_batch_rows(step)
        return default_collate([dataset.sample_example(row, rng) for row in rows])

    def compute_loss(network: nn.Module, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(network(batch[0]), batch[1])

    module, count = dataset.model.module, dataset.worker_batch_size
    try:
        fit(module, sample_batch, compute_loss, optimizer=optimizer, prefetch=True)
    except torch.OutOfMemoryError:
        raise InputError(f"{count} clips exceed the GPU's memory. Lower --batch.") from None


def _train_head(
    dataset: FinetuningDataset, head: Any, fit: Callable, create_optimizer: Callable[..., Optimizer]
) -> None:
    """Train `head` on features that are computed once and cached."""
    model, device, width, lock = dataset.model, head.weight.device, head.weight.shape[1], Lock()
    # The features of a fixed clip distinguish networks that differ only in their code.
    fixed, _ = capture_head_inputs(model.module, head, model.create_example_clips(1).to(device))
    model_hash = compute_short_hash(model.compute_settings(), f"{fixed.norm():.3g}")

    def compute_features(row: ManifestRow) -> np.ndarray:
        clips = torch.stack(dataset.load_clips(row, _HEAD_ONLY_CLIP_OFFSETS))
        with lock:
            features_and_logits = capture_head_inputs(model.module, head, clips.to(device))
            return torch.cat(features_and_logits, 1).cpu().numpy()

    def load_features(row: ManifestRow) -> np.ndarray:
        """Return [clips, width + classes]: the head's input, then the logits that it adds to."""
        path = get_feature_directory() / model_hash / row["fingerprint"] / "head.npy"
        return load_or_compute(path, partial(compute_features, row))

    dataset.filter_videos(lambda row: len(load_features(row)), "Encoding")
    # Features are centered and scaled to one norm, so that one learning rate suits every network.
    sample_rows = dataset.rows[:: len(dataset.rows) // 2000 + 1]
    arrays = [load_features(row)[:, :width] for row in sample_rows]
    sample = torch.tensor(np.concatenate(arrays), device=device)
    mean, scale = sample.mean(0), _FEATURE_NORM / sample.var(0).sum().sqrt()

    def sample_batch(rng: np.random.Generator, step: int) -> list[Tensor]:
        rows = dataset.get_batch_rows(step)
        return default_collate([(rng.choice(load_features(row)), row["target"]) for row in rows])

    def compute_loss(linear: nn.Module, batch: list[Tensor]) -> Tensor:
        features, logits = batch[0][:, :width], batch[0][:, width:]
        return F.cross_entropy(logits + linear((features - mean) * scale), batch[1])

    linear = nn.utils.skip_init(nn.Linear, width, len(head.weight), device=device)
    linear.load_state_dict({"weight": head.weight.flatten(1), "bias": head.bias})
    fit(linear, sample_batch, compute_loss, optimizer=create_optimizer(linear, linear))
    weight = linear.weight * scale
    bias = linear.bias - weight @ mean
    head.load_state_dict({"weight": weight.view_as(head.weight), "bias": bias})
