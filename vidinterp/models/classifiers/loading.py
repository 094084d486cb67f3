"""Loading a classifier by name."""

__lazy_modules__ = ["vidinterp.models.classifiers.huggingface"]

import difflib
import os
from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path

import pandas as pd

from vidinterp.data.class_lists import read_class_list
from vidinterp.data.class_matching import infer_classes
from vidinterp.errors import InputError
from vidinterp.models.classifiers import finetuned
from vidinterp.models.classifiers.base import Classifier, LoadOptions
from vidinterp.models.classifiers.class_names import parse_classes
from vidinterp.models.classifiers.heads import restrict_classes
from vidinterp.models.classifiers.huggingface import load_huggingface_classifier
from vidinterp.models.classifiers.kinetics import NETWORKS, load_kinetics_classifier
from vidinterp.models.classifiers.preprocessing import Preprocess, parse_size
from vidinterp.models.classifiers.user_defined import load_user_classifier
from vidinterp.models.downloads import is_hub_id
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.validation import check_positive_integer

XCLIP_ID = "microsoft/xclip-base-patch32"
_HUB_IDS = {
    "xclip": XCLIP_ID,
    "x_clip": XCLIP_ID,
    "timesformer": "facebook/timesformer-base-finetuned-k400",
    "videomae": "MCG-NJU/videomae-base-finetuned-kinetics",
}
_NETWORK_ALIASES = {"x3d": "x3d_m", "csn": "csn_r101", "mvit": "mvit_base_16x4"}
_NETWORK_ALIASES |= {name: f"{name}_r50" for name in ("i3d", "c2d", "slow", "slowfast", "r2plus1d")}


def load_model(
    name: PathLike = "xclip",
    classes: PathLike | Sequence[str] | Set[str] | None = None,
    weights: PathLike | None = None,
    frames: int | None = None,
    size: int | Sequence[int] | None = None,
) -> Classifier:
    """Load a trained video classifier.

    Args:
        name: A built-in name, a Hugging Face id, a directory, or "module:function".
        classes: Class names, or a file that lists them. They set the classes of X-CLIP, and
            restrict a fixed head. For a head trained on other classes, list all of them in
            training order. A set has no order, so it only restricts.
        weights: A checkpoint file that replaces the published weights. If `name` is a function,
            it may be a directory from `finetune`, which stores no code.
        frames: The clip length, if the network accepts another than its default.
        size: (short side, crop) in pixels, or one number for both. It replaces the publisher's
            resizing with that of `wrap`.

    Returns:
        A classifier for `scan`, `attribute` and `finetune`.

    Raises:
        InputError: An argument is invalid, or the weights are unavailable or do not fit.

    Example:
        >>> model = vi.load_model("xclip", classes=["waving", "falling over"])
        >>> model = vi.load_model("x3d_m", classes="classes.txt", weights="best.ckpt")
    """
    return load_classifier(None, name, classes, weights, frames, size)


def load_classifier(
    videos: pd.DataFrame | None,
    name: PathLike,
    classes: PathLike | Sequence[str] | Set[str] | None,
    weights: PathLike | None = None,
    frames: int | None = None,
    size: int | Sequence[int] | None = None,
) -> Classifier:
    """Implement `load_model`. With a manifest `videos`, `classes` may be "from-labels"."""
    size = None if size is None else parse_size(size)
    frames = None if frames is None else check_positive_integer(frames, "frames")
    if videos is not None and classes == "from-labels":
        classes = set(infer_classes(videos))  # Labels do not determine the order of a head.
    read_classes = read_class_list if isinstance(classes, Set) else parse_classes
    class_list = None if classes is None else read_classes(classes)  # type: ignore[arg-type]
    if weights == "":
        raise InputError("weights is empty. Pass a checkpoint file, or omit it.")
    model = _load_by_name(os.fspath(name), LoadOptions(class_list, weights, frames, size))
    if size and model.transform:
        raise InputError(f"{name} has a transform, which size={size} cannot change. Omit size.")
    if size:
        preprocess = Preprocess(*size, model.preprocess.mean, model.preprocess.std)
        model = replace(model, preprocess=preprocess)
        model.check_forward_pass()
    return model


def _load_by_name(name: str, options: LoadOptions) -> Classifier:
    class_list, weights, frames = options.class_list, options.weights, options.frames
    function = name if ":" in name and not Path(name).is_dir() else None
    if weights and finetuned.is_finetuned_directory(weights):
        return restrict_classes(finetuned.load_finetuned(weights, frames, function), class_list)
    if weights:
        finetuned.check_plain_weights(weights)
    if function:
        return load_user_classifier(function, options)
    key = name.lower().replace("-", "_")
    if (key := _NETWORK_ALIASES.get(key, key)) in NETWORKS:
        return load_kinetics_classifier(key, options)
    source = _HUB_IDS.get(key) or _resolve_source(name)
    if not finetuned.is_finetuned_directory(source):
        return load_huggingface_classifier(source, options)
    if weights:
        raise InputError(f"{name} is fine-tuned and includes its weights. Omit weights.")
    return restrict_classes(finetuned.load_finetuned(source, frames), class_list)


def _resolve_source(name: str) -> str:
    """Return a directory or a Hub id. A mistyped name or path raises, and never reaches the Hub."""
    path = resolve_path(name)
    if name and path.is_dir():
        return str(path)
    if path.is_file():
        raise InputError(
            f"{name} is a file. Name the network and pass the file as its weights "
            f"(--model x3d_m --weights {name}), or name a function in it (model.py:build)."
        )
    if "/" not in name:
        names = [*_HUB_IDS, *NETWORKS]
        suggestions = difflib.get_close_matches(name.lower(), names) or names
        raise InputError(
            f"There is no model called {name!r}. Try {', '.join(suggestions)}; "
            "or pass a Hugging Face id, a directory or module:function."
        )
    if not is_hub_id(name):
        raise InputError(f"There is no model directory {name}. Check the path.")
    return name
