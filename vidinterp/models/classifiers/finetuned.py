"""Saving and loading a fine-tuned classifier. No code that its directory names is executed."""

__lazy_modules__ = ["vidinterp.models.classifiers.huggingface"]

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from vidinterp.errors import InputError
from vidinterp.models.checkpoints import apply_weights
from vidinterp.models.classifiers.base import Classifier
from vidinterp.models.classifiers.clip_lengths import check_clip_length
from vidinterp.models.classifiers.heads import attach_head, unwrap_class_subset
from vidinterp.models.classifiers.huggingface import build_untrained_network
from vidinterp.models.classifiers.kinetics import NETWORKS, adapt_network
from vidinterp.models.classifiers.preprocessing import restore_preprocess
from vidinterp.models.classifiers.training_videos import FinetunedClassifier, TrainingVideos
from vidinterp.models.classifiers.user_defined import call_model_function
from vidinterp.models.classifiers.xclip import XClip
from vidinterp.models.serialization import CHECKPOINT_FILE_NAME, ModelFormat
from vidinterp.models.tiny import TINY_MODEL_NAME
from vidinterp.models.torch_utils import use_seed
from vidinterp.utils.files import PathLike, atomic_write, resolve_path
from vidinterp.utils.formatting import shorten_paths

CLASSIFIER_FORMAT = ModelFormat("classifier", "finetune", version=1)
_TRAINING_VIDEOS_FILE_NAME = "classifier.training-videos.json"
# X-CLIP's class embeddings are stored, since recomputing them needs its text encoder.
_EMBEDDINGS_KEY = "class_embeddings"


def is_finetuned_directory(path: PathLike) -> bool:
    directory = resolve_path(path)
    weights_path = CLASSIFIER_FORMAT.get_weights_path(directory)
    return weights_path.is_file() or (directory / CHECKPOINT_FILE_NAME).is_file()


def check_plain_weights(path: PathLike) -> None:
    """Reject a fine-tuned weights file, whose head would get the initial model's class names."""
    with suppress(SafetensorError, OSError), safe_open(resolve_path(path), "pt") as file:
        if "vidinterp" in (file.metadata() or {}):
            raise InputError(f"{path} has its own classes. Pass its directory instead.")


def save_finetuned(model: FinetunedClassifier, directory: Path, training: dict[str, Any]) -> None:
    """Save `model`. `training` is the JSON record of the training job."""
    tensors = model.module.state_dict()
    if isinstance(model.module, XClip):
        tensors[_EMBEDDINGS_KEY] = model.module.class_embeddings
    metadata = shorten_paths({"name": model.name, "blueprint": model.blueprint})
    metadata |= {"training": training, "training_videos": asdict(model.training_videos)}
    CLASSIFIER_FORMAT.write_model(directory, tensors, metadata | model.compute_settings())


def load_finetuned(path: PathLike, frames: int | None, function: str | None = None) -> Classifier:
    """Load a classifier. `function` builds its network, and must never come from stored data."""
    directory = resolve_path(path)
    metadata = CLASSIFIER_FORMAT.read_metadata(directory)
    try:
        name, blueprint, classes = metadata["name"], metadata["blueprint"], metadata["classes"]
        frames = frames or metadata["frames"]
        preprocess = restore_preprocess(metadata["preprocess"])
        videos = _read_training_videos(directory, metadata)
        head_path, head_width = blueprint["head"]
        with use_seed(0):  # Loading must not advance the caller's random generator.
            module = _build_network(directory, name, blueprint, frames, function)
            module, _ = attach_head(module, head_path, head_width, len(classes))
    except (KeyError, AttributeError) as error:
        raise InputError(f"{path} does not fit {function or 'its network'}: {error}.") from error
    module.eval()
    _load_weights(module, directory)
    return FinetunedClassifier(
        module, classes, frames, preprocess, name, blueprint, training_videos=videos
    )


def restore_finetuned(
    model: FinetunedClassifier, directory: Path, metadata: dict[str, Any]
) -> None:
    """Load the stored weights into `model`, and record its training videos if they are missing."""
    _load_weights(model.module, directory)
    videos = model.training_videos
    if videos.complete and not _read_training_videos(directory, metadata).complete:
        # The weights file stays unchanged, and a read-only directory must still load.
        with suppress(OSError), atomic_write(directory / _TRAINING_VIDEOS_FILE_NAME) as path:
            path.write_text(json.dumps({metadata["training"]["job"]: asdict(videos)}))


def _read_training_videos(directory: Path, metadata: dict[str, Any]) -> TrainingVideos:
    # The file is keyed by job id, so that it does not apply to a later classifier in `directory`.
    with suppress(OSError, ValueError, KeyError, TypeError):
        videos_by_job = json.loads((directory / _TRAINING_VIDEOS_FILE_NAME).read_bytes())
        return TrainingVideos.from_json(videos_by_job[metadata["training"]["job"]])
    return TrainingVideos.from_json(metadata.get("training_videos"))


def _load_weights(module: nn.Module, directory: Path) -> None:
    state = load_file(CLASSIFIER_FORMAT.get_weights_path(directory))
    if isinstance(module, XClip):
        module.class_embeddings = nn.Buffer(state.pop(_EMBEDDINGS_KEY), persistent=False)
    apply_weights(module, state, directory, "the network")


def _build_network(
    directory: Path, name: str, blueprint: dict[str, Any], frames: int, function: str | None
) -> nn.Module:
    """Build the untrained network that `blueprint` describes, without its new head."""
    if "kinetics" in blueprint:
        spec = NETWORKS[blueprint["kinetics"]]
        check_clip_length(name, frames, spec.allowed_frames)
        # An appended head needs this number of outputs, and a replacing head accepts any.
        return adapt_network(blueprint["kinetics"], spec.build(blueprint["head"][1]))
    if "transformers" in blueprint:
        return build_untrained_network(name, blueprint["transformers"], frames)
    if function or blueprint.get("function") == TINY_MODEL_NAME:
        return unwrap_class_subset(call_model_function(function or TINY_MODEL_NAME).module)
    raise InputError(
        f"{directory} holds the weights of your own network, but not its code. Name its function: "
        f"--model {blueprint.get('function', 'model.py:build')} --weights {directory}"
    )
