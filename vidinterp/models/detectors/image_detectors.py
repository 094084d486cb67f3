"""Box detectors of single images: Hugging Face models, torchvision's modules and functions."""

__lazy_modules__ = ["transformers", "vidinterp.models.classifiers.huggingface"]

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from vidinterp.errors import InputError, ModelError
from vidinterp.models.classifiers.huggingface import disable_remote_kernels, load_component
from vidinterp.models.downloads import suppress_transformers_logging
from vidinterp.models.torch_utils import compute_fingerprint, copy_for_inference

MIN_SCORE = 0.05  # of a Hugging Face model's boxes; torchvision's models have the same default
_CONTRACT = (
    "It must return one dict per frame, with boxes [n, 4] (x1, y1, x2, y2 in pixels), scores [n] "
    "from 0 to 1, and optionally labels [n]."
)


@dataclass(frozen=True)
class ImageDetector:
    """A `function` from uint8 frames [n, H, W, 3] to one dict of results per frame."""

    function: Callable[[np.ndarray], Any]
    name: str
    weights: str | None = None  # a fingerprint
    classes: Sequence[str] = ()  # the names of integer labels

    def detect_frames(self, frames: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        """Return the labels (as text), scores and boxes of each of `frames`."""
        try:
            with torch.no_grad():
                results = self.function(frames)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(
                f"{self.name} fails on frames {list(frames.shape)}: {error}\nA function receives "
                "one uint8 array [n, H, W, 3], and a module a list of float tensors [3, H, W]."
            ) from error
        try:
            return [self._parse_result(result) for result, _ in zip(results, frames, strict=True)]
        except (LookupError, TypeError, ValueError) as error:
            message = f"{self.name} returns an invalid result: {error}. {_CONTRACT}"
            raise ModelError(message) from error

    def _parse_result(self, result: object) -> tuple[np.ndarray, ...]:
        if not isinstance(result, Mapping) or not {"boxes", "scores"} <= result.keys():
            raise ValueError(f"{result!r:.60} has no boxes and scores")
        values = result.get("labels", [""] * len(result["scores"])), result["scores"]
        labels, scores, boxes = (
            np.array(value.tolist() if torch.is_tensor(value) else value)
            for value in (*values, result["boxes"])
        )
        if not scores.size and not boxes.size:
            return np.empty(0, str), np.empty(0), np.empty((0, 4))
        if boxes.shape != (scores.size, 4) or not labels.shape == scores.shape == (scores.size,):
            raise ValueError(f"boxes {boxes.shape}, scores {scores.shape}, labels {labels.shape}")
        if not 0 <= scores.min() <= scores.max() <= 1:
            raise ValueError(f"scores from {scores.min():g} to {scores.max():g}")
        is_valid = (np.isfinite(boxes) & np.tile(boxes[:, :2] <= boxes[:, 2:], 2)).all(axis=1)
        if not is_valid.all():
            raise ValueError(f"the box {boxes[is_valid.argmin()].tolist()}")
        if labels.dtype.kind in "iuf":
            labels = labels.astype(int)
            if self.classes and not 0 <= labels.min() <= labels.max() < len(self.classes):
                raise ValueError(f"labels {np.unique(labels)} for {len(self.classes)} classes")
            labels = np.array(self.classes)[labels] if self.classes else labels
        return labels.astype(str), scores.astype(float), boxes.astype(float)


def wrap_image_detector(function: Callable[..., Any], device: torch.device) -> ImageDetector:
    """Wrap a function as it is, or a copy of a module that takes torchvision's list of images."""
    name = getattr(function, "__name__", type(function).__name__)
    if not isinstance(function, nn.Module):
        return ImageDetector(function, name)
    module = copy_for_inference(function, device)

    def detect_frames(frames: np.ndarray) -> Any:
        return module(list(torch.from_numpy(frames).to(device).permute(0, 3, 1, 2) / 255))

    return ImageDetector(detect_frames, name, compute_fingerprint(module))


def load_huggingface_detector(source: str, device: torch.device) -> ImageDetector:
    """Load the object detection model at the Hub id or directory `source`."""
    with suppress_transformers_logging():
        config = load_component(source, "configuration", transformers.AutoConfig.from_pretrained)
        if type(config) not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            raise InputError(
                f"{source} is a {config.model_type} model, not an object detector. "
                "Pass a model such as facebook/detr-resnet-50, or a function that returns boxes."
            )
        load = partial(
            transformers.AutoModelForObjectDetection.from_pretrained,
            config=disable_remote_kernels(config),
            dtype=torch.float32,
            weights_only=True,
            output_loading_info=True,
        )
        model, report = load_component(source, "weights", load)
        if missing := report["missing_keys"]:
            raise InputError(f"{source} has no weights for {min(missing)}. Pass a trained model.")
        load_processor = transformers.AutoImageProcessor.from_pretrained
        processor = load_component(source, "processor", load_processor)
    model.to(device)

    def detect_frames(frames: np.ndarray) -> Any:
        inputs = processor(list(frames), return_tensors="pt", input_data_format="channels_last")
        outputs, sizes = model(**inputs.to(device)), [frames.shape[1:3]] * len(frames)
        return processor.post_process_object_detection(outputs, MIN_SCORE, sizes)

    classes = [config.id2label.get(index, str(index)) for index in range(max(config.id2label) + 1)]
    return ImageDetector(detect_frames, source, compute_fingerprint(model), classes)
