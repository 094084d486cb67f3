"""Saving and loading a trained detector: its weights file, and the labels it was trained on."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from vidinterp.annotations.labels import read_labels
from vidinterp.data.tables import format_csv, write_table
from vidinterp.errors import InputError
from vidinterp.models.detectors.architectures import build_detector
from vidinterp.models.detectors.base import Detector, create_user_detector
from vidinterp.models.detectors.light import LIGHT, add_heads
from vidinterp.models.detectors.segmenter import Segmenter
from vidinterp.models.serialization import ModelFormat
from vidinterp.models.torch_utils import copy_for_inference, resolve_device, use_seed
from vidinterp.utils.files import PathLike, resolve_path

DETECTOR_FORMAT = ModelFormat("detector", "train", version=2)
LABELS_FILE_NAME = "trained-on.csv"


def load_detector(
    folder: PathLike,
    module: nn.Module | None = None,
    *,
    encoder: PathLike | None = None,
    device: str | torch.device | None = None,
) -> Detector:
    """Load a detector or segmenter that `train_detector` saved. No stored code is executed.

    Args:
        folder: The `out` directory of the training.
        module: For a wrapped network, a new instance of it. The weights are loaded into a copy.
        encoder: The current location of a light detector's DINOv2, if it has moved.
        device: Where the detector runs. The default is a GPU if there is one.

    Returns:
        The detector. Its `labels` are those that it was trained on, and its `loss_curve` is a
        table of `step` and `loss`.

    Raises:
        InputError: If `folder` is missing, unfinished or damaged, or if `module` or `encoder`
            does not match the stored weights.

    Example:
        >>> detector = vi.load_detector("models/round-1")
        >>> wrapped = vi.load_detector("models/custom", module=build_network())
    """
    return read_detector(resolve_path(folder), module, encoder, resolve_device(device))


def read_detector(
    directory: Path, module: nn.Module | None, encoder: PathLike | None, device: torch.device
) -> Detector:
    """Load the detector in `directory`. The parameters are those of `load_detector`, resolved."""
    metadata = DETECTOR_FORMAT.read_metadata(directory)
    encoder_settings, classes = metadata["encoder"], metadata["classes"]
    spec = (LIGHT, encoder or metadata["light"]) if "light" in metadata else metadata.get("built")
    if spec:
        (network, encoder), size = spec, encoder_settings["size"]
        size = size[0] if isinstance(size, list) else size
        class_encoder = metadata.get("class_encoder", {}).get("name")
        with use_seed(0):  # Loading must not advance the caller's random generator.
            detector = build_detector(network, encoder, size, classes)
            if "light" in metadata:
                has_box_head = not lacks_box_head([DETECTOR_FORMAT.get_weights_path(directory)])
                add_heads(detector, has_box_head, class_encoder)
        settings = detector.settings
        for key, name in (("encoder", spec[1]), ("class_encoder", class_encoder)):
            if settings.get(key) != metadata.get(key):
                raise InputError(
                    f"{directory} was trained on other weights than the encoder {name} has now. "
                    "Pass the original encoder, or retrain the detector."
                )
    elif module is None:
        raise InputError(
            f"{directory} holds the weights of your own {metadata['detector']}, but not its code. "
            f"In Python, use load_detector(folder, module={metadata['detector']}(...))."
        )
    else:
        detector_type = Segmenter if metadata.get("segmenter") else Detector
        options = {key: metadata[key] for key in ("frames", "stride", "classes")}
        options |= encoder_settings
        detector = create_user_detector(detector_type, module, device=device, **options)
        detector.module = copy_for_inference(module)
    load_stored_weights(detector, directory, metadata)
    labels = _read_training_labels(directory, metadata)
    identities = frozenset(metadata.get("training_identities", ()))
    return replace(detector, labels=labels, training_identities=identities, device=device)


def lacks_box_head(paths: Iterable[Path]) -> bool:
    """Return whether any of the weights files or checkpoints in `paths` has no box head."""
    for path in paths:
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            if not any("box_head." in key for key in file.keys()):  # noqa: SIM118
                return True
    return False


def load_stored_weights(detector: Detector, directory: Path, metadata: dict[str, Any]) -> None:
    """Load the weights and training record into `detector`, and rewrite a missing labels file."""
    path = DETECTOR_FORMAT.get_weights_path(directory)
    try:
        detector.module.load_state_dict(load_file(path))
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"{directory} does not fit {detector.name}: {cause}") from None
    detector.module.eval()
    detector.loss_curve = pd.DataFrame(curve) if (curve := metadata.get("loss_curve")) else None
    detector.training = metadata["training"]
    if detector.settings["weights"] != metadata["weights"]:
        raise InputError(f"{path} is damaged. Copy it again, or retrain the detector.")
    if detector.labels is not None and not (directory / LABELS_FILE_NAME).exists():
        write_table(detector.labels, directory / LABELS_FILE_NAME)


def save_detector(detector: Detector, directory: Path, training: dict[str, Any]) -> None:
    """Save `detector` and its labels. `training` is the JSON record of the training job."""
    detector.training = training
    metadata = {**detector.settings, "classes": detector.classes, "training": training}
    metadata |= {"built": detector.build_spec, "segmenter": detector.follows_masks}
    metadata["training_identities"] = sorted(detector.training_identities)
    if detector.loss_curve is not None:
        metadata["loss_curve"] = detector.loss_curve.to_dict("list")
    if detector.build_spec and detector.build_spec.network == LIGHT:
        metadata |= {"built": None, "light": detector.build_spec.encoder}
    if detector.labels is not None:
        write_table(detector.labels, directory / LABELS_FILE_NAME)
        # The weights are often copied alone, and must still identify the labeled frames.
        frames = detector.labels.groupby("video", sort=False)["frame"].unique()
        metadata["labeled_frames"] = {video: indices.tolist() for video, indices in frames.items()}
        metadata["labels_sha256"] = _hash_labels(format_csv(detector.labels).encode())
    DETECTOR_FORMAT.write_model(directory, detector.module.state_dict(), metadata)


def check_labels_file(directory: Path, labels: pd.DataFrame) -> None:
    """Raise InputError if saving `labels` would replace a file that the user wrote or edited."""
    is_owned = False
    if (path := directory / LABELS_FILE_NAME).is_file():
        digest = _hash_labels(path.read_bytes())
        is_owned = digest == _hash_labels(format_csv(labels).encode())
        if not is_owned and DETECTOR_FORMAT.get_weights_path(directory).exists():
            try:
                metadata = DETECTOR_FORMAT.read_metadata(directory)
                is_owned = metadata.get("labels_sha256", digest) == digest
            except InputError:  # The weights are damaged, so they no longer record the digest.
                is_owned = True
    job_directory = DETECTOR_FORMAT.get_job_directory(directory)
    job_directory.check_ownership(is_owned=is_owned, file_names=[LABELS_FILE_NAME])


def _hash_labels(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def _read_training_labels(directory: Path, metadata: dict[str, Any]) -> pd.DataFrame | None:
    """Return the stored labels or, without their file, only their `video` and `frame`."""
    if (path := directory / LABELS_FILE_NAME).exists():
        return read_labels(path, None, strict=True, dense=True).table
    if frames := metadata.get("labeled_frames"):
        rows = [(video, index) for video, indices in frames.items() for index in indices]
        return pd.DataFrame(rows, columns=["video", "frame"])
    if "job" in metadata["training"]:
        raise InputError(
            f"{directory} lacks {LABELS_FILE_NAME}, so its labeled frames would be selected again. "
            "Copy that file with the weights, save the training labels under that name, or rerun "
            "the same `train` command, which restores the file without training."
        )
    return None
