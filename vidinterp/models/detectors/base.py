"""Detectors: networks that map a clip to one foreground logit per pixel and frame."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakSet

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from vidinterp.data.class_lists import read_class_list
from vidinterp.errors import InputError, ModelError
from vidinterp.models import execution
from vidinterp.models.classifiers.preprocessing import parse_normalization
from vidinterp.models.detectors.box_head import BoxHead, BoxOutputs, decode_boxes, get_box_outputs
from vidinterp.models.detectors.class_encoder import ClassEncoder
from vidinterp.models.detectors.encoders import DinoEncoder, Encoder, PixelEncoder
from vidinterp.models.detectors.features import FRAMES_PER_BLOCK, VideoFeatures, encode_blocks
from vidinterp.models.feature_cache import get_feature_directory
from vidinterp.models.output_checks import OutputTracer, check_logits
from vidinterp.models.torch_utils import compute_fingerprint, copy_for_inference, resolve_device
from vidinterp.models.validation import ModuleTrace, create_fixed_input
from vidinterp.runs.model_outputs import ModelOutputs
from vidinterp.utils.files import PathLike
from vidinterp.utils.validation import check_clip_memory, check_positive_integer
from vidinterp.video.reader import Video

_CPU = torch.device("cpu")
_validated_detectors: "WeakSet[Detector]" = WeakSet()


class Window(NamedTuple):
    """Consecutive frames, split into a batch of strided clips."""

    features: Tensor  # [clips, T, h, w, C]
    frame_order: Tensor  # the index among clips × T of each frame that no earlier window covers


class BuildSpec(NamedTuple):
    """The `network` and `encoder` from which `build_detector` recreates a built-in module."""

    network: str
    encoder: str


@dataclass(repr=False, eq=False)
class Detector:
    """A `module` that follows the contract of `wrap_detector`, with the format of its clips."""

    follows_masks: ClassVar[bool] = False

    module: nn.Module
    encoder: Encoder
    classes: list[str]
    frames: int  # per clip
    stride: int  # in video frames, between consecutive frames of a clip
    name: str
    build_spec: BuildSpec | None = None  # None for a user's module
    spans_per_window: int = 1  # a span is frames × stride video frames
    device: torch.device = _CPU  # where inference runs; `module` may be elsewhere
    labels: pd.DataFrame | None = None  # the tracks or masks that it was trained on, if known
    training_identities: frozenset[str] = frozenset()  # the fingerprint of each training video
    class_encoder: ClassEncoder | None = None  # If set, `module.video_head` gives the class logits.
    loss_curve: pd.DataFrame | None = None  # the mean `loss` of the steps up to each `step`
    training: Mapping[str, Any] = field(default_factory=dict)  # its training job's stored record

    def __repr__(self) -> str:
        clip = f"{self.frames} frames at stride {self.stride}"
        return f"{type(self).__name__}({self.name!r}, {len(self.classes)} classes, {clip})"

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that the output depends on, including a digest of the current weights."""
        clip = {"frames": self.frames, "stride": self.stride, "encoder": self.encoder.settings}
        if self.class_encoder:
            clip["class_encoder"] = self.class_encoder.settings
        return {"detector": self.name, "weights": compute_fingerprint(self.module), **clip}

    @property
    def has_box_head(self) -> bool:
        return isinstance(getattr(self.module, "box_head", None), BoxHead)

    def get_target_settings(self) -> dict[str, Any]:
        """Return the options that gave the training's targets and weights, if they are known."""
        keys = ("sigma", "carry", "method", "weight")
        return {key: self.training[key] for key in keys if key in self.training}

    def predict(self, video: Video) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield foreground [t, h, w] and class [t, K] (or None) probabilities, in frame order."""
        return (outputs[:2] for outputs in self.predict_boxes(video))

    def predict_boxes(self, video: Video) -> Iterator[tuple[np.ndarray, np.ndarray | None, Any]]:
        """Yield the pairs of `predict`, each followed by its frames' scored boxes.

        Those are an iterator of corners [n, 4] in pixels and scores [n, K], or None without a box
        head.
        """
        detector = self.copy_to_device(self.device)
        module: Any = detector.module
        for index, (features, frame_order) in enumerate(detector.iter_windows(video)):
            self._validate_once(features[:1])
            with torch.no_grad(), execution.use_deterministic_convolutions(), self.limit_threads():
                clips = detector.prepare_inputs(features)
                logits, class_logits = detector.parse_outputs(output := module(clips), clips)
                if self.class_encoder:
                    embedding = self.class_encoder.load_embedding(video, index, self.device)
                    class_logits = module.video_head(embedding[None].to(self.device))
            maps = logits.flatten(0, 1)[frame_order].sigmoid().cpu().numpy()
            classes = None if class_logits is None else class_logits.softmax(1).mean(0).cpu()
            boxes = None
            if (box_outputs := get_box_outputs(output)) is not None:
                frames = BoxOutputs(*(t.flatten(0, 1)[frame_order].cpu() for t in box_outputs))
                boxes = decode_boxes(frames, classes, (video.width, video.height))
            yield maps, None if classes is None else np.tile(classes.numpy(), (len(maps), 1)), boxes

    def copy_to_device(self, device: torch.device) -> Self:
        """Return a detector with a float32 copy of the module in eval mode, on `device`."""
        return replace(self, module=copy_for_inference(self.module, device), device=device)

    def limit_threads(self) -> AbstractContextManager[None]:
        """Return a context that limits torch's CPU threads to those that one window can use."""
        if isinstance(self.encoder, DinoEncoder):  # The encoder can use every core.
            return nullcontext()
        frame_count = self.frames * self.stride * self.spans_per_window
        window = torch.empty(frame_count, *self.encoder.size, 3, device="meta")
        return execution.limit_threads(execution.estimate_thread_count(self.module, window))

    def iter_windows(self, video: Video) -> Iterator[Window]:
        """Yield windows that cover every frame of `video`, in order and in bounded memory."""
        span = self.frames * self.stride
        buffer: deque[np.ndarray] = deque(maxlen=span * self.spans_per_window)
        new_count = 0
        for frame_count, frame_features in enumerate(self._iter_features(video), 1):
            buffer.append(frame_features)
            new_count += 1
            if new_count == buffer.maxlen or frame_count == len(video):
                # The last window overlaps the previous one. Only a short video is padded.
                length = ceil(new_count / span) * span
                features = list(buffer)[-length:]
                indices = np.arange(length).reshape(-1, self.frames, self.stride).mT.ravel()
                clips = np.stack([features[i] for i in indices.clip(max=len(features) - 1)])
                frame_order = torch.from_numpy(np.argsort(indices)[: len(features)][-new_count:])
                yield Window(torch.from_numpy(clips).unflatten(0, (-1, self.frames)), frame_order)
                new_count = 0

    def prepare_inputs(self, features: Tensor) -> Tensor:
        """Convert `features` [B, T, h, w, C] to clips [B, C, T, h, w] on the device."""
        return self.encoder.prepare_inputs(features.to(self.device))

    def create_arguments(self, clips: Tensor, state: object = None) -> tuple[Any, ...]:
        """Return the positional arguments of the module. Only a segmenter has a `state`."""
        return (clips,)

    def parse_outputs(self, output: object, clips: Tensor) -> tuple[Tensor, Tensor | None]:
        """Check the `output` for `clips`. Return map logits [B, T, h, w] and any class logits."""
        clip_count, _, frame_count = clips.shape[:3]
        parts = [*output, None] if isinstance(output, tuple | list) else [output, None]
        has_classes = self.classes and not self.class_encoder
        logits: Any = parts[0]
        class_logits: Any = parts[1] if has_classes else None
        if isinstance(logits, Tensor) and logits.ndim == 5:
            logits = logits.squeeze(1)
        if not isinstance(logits, Tensor) or logits.shape[:-2] != (clip_count, frame_count):
            raise ModelError(
                f"{self.name} returns {_describe_output(parts[0])}, not one logit per pixel and "
                f"frame: [{clip_count}, 1, {frame_count}, h, w]. The module must keep every frame."
            )
        if has_classes and getattr(class_logits, "shape", 0) != (clip_count, len(self.classes)):
            raise ModelError(
                f"{self.name} returns {_describe_output(class_logits)} after its maps, not class "
                f"logits [{clip_count}, {len(self.classes)}]. Pass one name per class logit as "
                "classes, or omit classes."
            )
        return logits, class_logits

    @torch.inference_mode(False)  # That mode hides composite operators from the tracer.
    def check_outputs(self, features: Tensor) -> Tensor:
        """Run the module on `features`, require logits, and return the maps [B, T, h, w]."""
        clips = self.prepare_inputs(features.clone())
        with torch.no_grad(), OutputTracer(clips) as tracer:
            outputs = self._compute_logits(self.module, clips)
        check_logits(outputs, self.name, tracer)
        return outputs[0]

    @torch.inference_mode(False)
    def trace(self, device: torch.device, features: Tensor | None = None) -> ModuleTrace:
        """Run a copy of the module on `features` or on a fixed clip, and require logits."""
        copy = self.copy_to_device(device)
        features = self._create_features() if features is None else features.clone()
        clips = copy.prepare_inputs(features)
        return ModuleTrace(self.module, copy.module, clips, self.name, copy._compute_logits)

    def sample_outputs(self, device: torch.device) -> ModelOutputs:
        """Return the outputs for a fixed clip, by which a job detects changed module code."""
        return self.trace(device).sample_outputs()

    def _validate_once(self, features: Tensor | None = None) -> None:
        """Reject a user's module that is random, keeps state or differs from its copy."""
        if self.build_spec is None and self not in _validated_detectors:
            self.trace(self.device, features).validate(gradients=False)
            _validated_detectors.add(self)

    def _compute_logits(self, module: nn.Module, clips: Tensor) -> list[Tensor]:
        try:
            output = module(*self.create_arguments(clips))
        except (RuntimeError, TypeError, ValueError) as error:
            raise ModelError(
                f"{self.name} fails on clips {list(clips.shape)}: {error}\nCheck the frames and "
                "size that it was wrapped with."
            ) from error
        return [logits for logits in self.parse_outputs(output, clips) if logits is not None]

    def _create_features(self) -> Tensor:
        """Return one fixed clip's features [1, frames, h, w, C], without running the encoder."""
        if isinstance(encoder := self.encoder, DinoEncoder):
            shape = [1, self.frames, encoder.grid_size, encoder.grid_size, encoder.channel_count]
            return (create_fixed_input(shape) * 64 - 32).to(torch.int8)
        return (create_fixed_input([1, self.frames, *encoder.size, 3]) * 255).to(torch.uint8)

    def _iter_features(self, video: Video) -> Iterator[np.ndarray]:
        block_indices = range(ceil(len(video) / FRAMES_PER_BLOCK))
        if isinstance(self.encoder, DinoEncoder):
            cache = VideoFeatures(self.encoder, video, self.device, get_feature_directory())
            blocks = cache.load_blocks(block_indices)
        else:
            blocks = encode_blocks(self.encoder, video, block_indices, self.device)
        return (frame_features for block in blocks for frame_features in block)


def wrap_detector(
    module: nn.Module,
    *,
    frames: int,
    size: int | tuple[int, int],
    stride: int = 1,
    classes: PathLike | Sequence[str] = (),
    mean: float | Sequence[float] = PixelEncoder.mean,
    std: float | Sequence[float] = PixelEncoder.std,
) -> Detector:
    """Wrap a torch module for `train_detector`, `uncertainty` and `evaluate`.

    Args:
        module: Maps clips `[B, 3, frames, H, W]` to foreground logits `[B, 1, frames, h, w]` or
            `[B, frames, h, w]`, at any resolution. It is neither copied nor modified.
        frames: The number of frames in a clip.
        size: The size to which the whole frame is resized: one number, or `(H, W)`.
        stride: The distance, in video frames, between consecutive frames of a clip.
        classes: Class names, or a file that lists them. If there are any, `module` returns a
            pair: the foreground logits, and class logits `[B, len(classes)]`.
        mean: The mean that is subtracted from pixels in 0..1: one number, or one per channel.
        std: The standard deviation by which they are then divided.

    Returns:
        A detector that runs on a GPU if there is one.

    Raises:
        InputError: If `module` is not a torch module, or a number is out of range.

    Example:
        >>> detector = vi.wrap_detector(network, frames=4, size=32, stride=2)
        >>> run = vi.uncertainty(detector, "manifest.csv", "runs/uncertainty")
    """
    names = [] if isinstance(classes, Sequence) and not classes else read_class_list(classes).names
    return create_user_detector(Detector, module, frames, size, mean, std, stride, names)


def create_user_detector[D: Detector](
    detector_type: type[D],
    module: nn.Module,
    frames: int,
    size: int | Sequence[int],
    mean: float | Sequence[float],
    std: float | Sequence[float],
    stride: int = 1,
    classes: Sequence[str] = (),
    device: torch.device | None = None,
) -> D:
    """Validate the arguments of `wrap_detector` or `wrap_segmenter`, and wrap `module`."""
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be a torch.nn.Module, got a {type(module).__name__}.")
    sides = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    height, width = (check_positive_integer(side, "size") for side in sides)
    encoder = PixelEncoder((height, width), *parse_normalization(mean, std))
    frames = check_positive_integer(frames, "frames")
    stride = check_positive_integer(stride, "stride")
    check_clip_memory(frames, encoder.size)
    name, device = type(module).__name__, device or resolve_device()
    return detector_type(module, encoder, list(classes), frames, stride, name, device=device)


def require_detector(detector: object) -> Detector:
    if not isinstance(detector, Detector):
        expected = "the result of train_detector, load_detector or wrap_detector"
        raise InputError(f"detector must be {expected}, got a {type(detector).__name__}.")
    return detector


def _describe_output(output: object) -> str:
    return f"shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
