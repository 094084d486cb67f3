"""X-CLIP and the video classifiers of transformers, from the Hub, its cache or a directory."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights

from vidinterp.data.class_lists import ClassList
from vidinterp.errors import InputError
from vidinterp.models.checkpoints import StateDict, check_weights_match, read_weights
from vidinterp.models.classifiers import clip_lengths
from vidinterp.models.classifiers.base import Classifier, LoadOptions
from vidinterp.models.classifiers.clip_lengths import allow_exactly, check_clip_length
from vidinterp.models.classifiers.heads import resolve_output_names, restrict_classes
from vidinterp.models.classifiers.kinetics import KINETICS_CLASSES
from vidinterp.models.classifiers.preprocessing import Preprocess, PublisherPreprocess
from vidinterp.models.classifiers.xclip import XClip, tokenize_classes
from vidinterp.models.downloads import load_cache_first, suppress_transformers_logging

_HEAD_WEIGHT_KEY = "classifier.weight"
_INTERPOLATIONS = {0: "nearest-exact", 2: "bilinear", 3: "bicubic"}  # by Pillow's filter number


class LogitsAdapter(nn.Module):
    """Wraps a classifier of transformers so that it maps clips [B, 3, T, H, W] to logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        return self.network(clips.transpose(1, 2).contiguous()).logits


@suppress_transformers_logging()
def load_huggingface_classifier(source: str, options: LoadOptions) -> Classifier:
    """Load the classifier at the Hub id or directory `source`."""
    config = load_component(source, "configuration", transformers.AutoConfig.from_pretrained)
    loader = _Loader(source, disable_remote_kernels(config), options)
    if config.model_type == "xclip":
        return loader.load_xclip(options.class_list or ClassList([*KINETICS_CLASSES]))
    if type(config) not in transformers.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{source} is a {config.model_type} model, not a video classifier. "
            "Pass a model such as X-CLIP, TimeSformer or VideoMAE, or use vi.wrap."
        )
    return restrict_classes(loader.load_fixed_head(), options.class_list)


@suppress_transformers_logging()
def build_untrained_network(source: str, settings: dict[str, Any], frames: int) -> nn.Module:
    """Build a blueprint's network with uninitialized weights, without reading any file."""
    with no_init_weights():
        config = disable_remote_kernels(transformers.AutoConfig.for_model(**settings))
        if config.model_type != "xclip":
            return _build_for_length(source, config, frames, lambda cls: cls(config))
        check_clip_length(source, frames, allow_exactly(config.vision_config.num_frames))
        config.text_config.update({"num_hidden_layers": 0, "vocab_size": 1})  # It is not used.
        return XClip(transformers.XCLIPModel(config), [])


@dataclass(frozen=True)
class _Loader:
    """Loads the processor and weights of `source`, whose configuration is `config`."""

    source: str
    config: Any
    options: LoadOptions

    @suppress_transformers_logging()
    def load_xclip(self, class_list: ClassList) -> Classifier:
        source, text_config, classes = self.source, self.config.text_config, class_list.names
        frames = self.config.vision_config.num_frames
        check_clip_length(source, self.options.frames or frames, allow_exactly(frames))
        load_tokenizer = partial(_load_tokenizer, text_config.vocab_size)
        tokenizer = load_component(source, "tokenizer", load_tokenizer)
        tokens = tokenize_classes(tokenizer, classes, text_config.max_position_embeddings)
        preprocess = _read_preprocess(source, self.config, self.options.size)
        weights = self.options.weights
        state = read_weights(weights, "logit_scale") if weights else None
        module = XClip(self._load_network(state, transformers.XCLIPModel), tokens).eval()
        model = Classifier(module, classes, frames, preprocess, source, self._create_blueprint())
        model.load_for_classes, model.title_possible = self.load_xclip, class_list.title_possible
        return model

    def load_fixed_head(self) -> Classifier:
        source, config, weights = self.source, self.config, self.options.weights
        preprocess = _read_preprocess(source, config, self.options.size)
        state = read_weights(weights, _HEAD_WEIGHT_KEY) if weights else None
        names = [config.id2label[index] for index in range(config.num_labels)]
        if state and _HEAD_WEIGHT_KEY in state:
            config.num_labels = len(state[_HEAD_WEIGHT_KEY])
        is_retrained = state is not None or names[0] == "LABEL_0"  # transformers' default name
        requested = self.options.class_list if is_retrained else None
        classes = resolve_output_names(config.num_labels, names, requested, weights or source)
        frames = self.options.frames or _get_clip_length(config)
        blueprint = self._create_blueprint()  # Before the clip length is written to `config`.
        module = _build_for_length(source, config, frames, partial(self._load_network, state))
        return Classifier(module, classes, frames, preprocess, source, blueprint)

    def _create_blueprint(self) -> dict[str, Any]:
        return {"transformers": json.loads(self.config.to_json_string())}

    def _load_network(self, state: StateDict | None, model_class: Any) -> nn.Module:
        load = partial(
            model_class.from_pretrained,
            config=self.config,
            dtype=torch.float32,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are then listed in the report.
        )
        network, report = (
            load(None, state_dict=state) if state else load_component(self.source, "weights", load)
        )
        mismatched = [key for key, *_ in report["mismatched_keys"]]
        keys = report["missing_keys"], report["unexpected_keys"], mismatched
        check_weights_match(self.options.weights or self.source, model_class.__name__, *keys)
        return network


def disable_remote_kernels(config: Any) -> Any:
    """Remove the settings that can name kernels on the Hub, which transformers would run."""
    config._attn_implementation = config._experts_implementation = None
    vars(config).pop("quantization_config", None)
    return config


def _build_for_length(
    source: str, config: Any, frames: int, build: Callable[[Any], Any]
) -> LogitsAdapter:
    """Call `build` with the network's class, and configure the network for clips of `frames`."""
    allowed_frames = allow_exactly(_get_clip_length(config))
    if config.model_type in ("timesformer", "videomae", "vjepa2"):
        allowed_frames = clip_lengths.allow_multiples_of(getattr(config, "tubelet_size", 1))
    check_clip_length(source, frames, allowed_frames)
    if config.model_type == "videomae":
        config.num_frames = frames  # Its constructor computes the position embeddings.
    network = build(transformers.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING[type(config)])
    if config.model_type == "timesformer":
        network.config.num_frames = frames  # Its forward interpolates the position embeddings.
    if config.model_type == "vjepa2":
        del network.vjepa2.predictor  # It is used only in pretraining.
    return LogitsAdapter(network).eval()


def _get_clip_length(config: Any) -> int:
    return getattr(config, "num_frames", None) or config.frames_per_clip


def load_component(source: str, component: str, load: Callable[..., Any]) -> Any:
    return load_cache_first(source, component, partial(load, source, trust_remote_code=False))


def _load_tokenizer(vocabulary_size: int, source: str, **options: Any) -> Any:
    tokenizer = transformers.CLIPTokenizer.from_pretrained(source, **options)
    # Without its files, transformers creates an empty tokenizer that encodes all names identically.
    if len(tokenizer) < vocabulary_size:
        raise OSError("its vocabulary is missing")
    return tokenizer


def _load_processor(source: str, **options: Any) -> Any:
    try:
        return transformers.AutoImageProcessor.from_pretrained(source, **options)
    except (OSError, ValueError):  # Newer models have a video processor instead.
        return transformers.AutoVideoProcessor.from_pretrained(source, **options)


def _read_preprocess(source: str, config: Any, size: tuple[int, int] | None) -> Preprocess:
    """Convert the processor of `source` to a `Preprocess`. `size` overrides its resizing."""
    processor = load_component(source, "processor", _load_processor)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    # A processor computes (pixel · factor − offset − mean) / std from pixels in 0..255.
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    offset = processor.do_rescale and getattr(processor, "offset", config.model_type == "vivit")
    mean, std = np.broadcast_to(mean, 3) + offset, np.broadcast_to(std, 3)
    mean, std = tuple((mean / scale).tolist()), tuple((std / scale).tolist())
    if size:
        return Preprocess(*size, mean, std)
    side, crop, stretch, interpolation = _read_resizing(source, processor)
    if (stretch, interpolation) == (None, "bilinear"):
        return Preprocess(side, crop, mean, std)
    antialias = interpolation != "nearest-exact"
    return PublisherPreprocess(side, crop, mean, std, stretch, interpolation, antialias)


def _read_resizing(source: str, processor: Any) -> tuple[int, int, tuple[int, int] | None, str]:
    """Return the short side, crop size, stretched (height, width) and interpolation mode."""
    size = {key: value for key, value in dict(processor.size).items() if value}
    stretch = (size["height"], size["width"]) if size.keys() == {"height", "width"} else None
    side = min(stretch) if stretch else size.get("shortest_edge", 0)
    output_size = stretch or (side, side)
    if processor.do_center_crop:
        output_size = processor.crop_size["height"], processor.crop_size["width"]
    resample = 2 if processor.resample is None else processor.resample
    unsupported = {
        f"size={size}": not stretch and size.keys() != {"shortest_edge"},
        f"an output size of {output_size}": len({*output_size}) > 1 or output_size[0] > side,
        f"resample={resample}": resample not in _INTERPOLATIONS,
        "a crop with do_resize=False": processor.do_center_crop and not processor.do_resize,
    }
    for setting, applies in unsupported.items():
        if applies:
            raise InputError(
                f"The processor of {source} has {setting}, which cannot be reproduced. To resize "
                "by the short side instead, pass --size SIDE,CROP (size=(side, crop))."
            )
    return side, output_size[0], stretch, _INTERPOLATIONS[resample]
