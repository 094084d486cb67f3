"""The Kinetics-400 networks of pytorchvideo and torchvision."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import get_model, get_model_weights

from vidinterp.models.checkpoints import apply_weights, read_weights
from vidinterp.models.classifiers import clip_lengths
from vidinterp.models.classifiers.base import Classifier, LoadOptions
from vidinterp.models.classifiers.clip_lengths import allow_at_least, allow_exactly
from vidinterp.models.classifiers.heads import resolve_output_names, restrict_classes
from vidinterp.models.classifiers.preprocessing import Preprocess, PublisherPreprocess
from vidinterp.models.downloads import download_checkpoint
from vidinterp.models.pytorchvideo_import import import_pytorchvideo_hub
from vidinterp.models.torch_utils import patch_pytorchvideo_layers

KINETICS_CLASSES: list[str] = list(get_model_weights("r3d_18")["DEFAULT"].meta["categories"])
_PYTORCHVIDEO_URL = "https://dl.fbaipublicfiles.com/pytorchvideo/model_zoo/kinetics"
_SLOWFAST_RATIO = 4
_SLOWFAST_LENGTHS = clip_lengths.allow_multiples_of(_SLOWFAST_RATIO)
_ANY_LENGTH = allow_at_least(1)

# name: (checkpoint, path of the head, frame size, default clip length, allowed clip lengths)
_PYTORCHVIDEO_NETWORKS = {
    "i3d_r50": ("I3D_8x8_R50", "blocks.6", 256, 8, allow_at_least(2)),
    "c2d_r50": ("C2D_8x8_R50", "blocks.6", 256, 8, allow_at_least(2)),
    "slow_r50": ("SLOW_8x8_R50", "blocks.5", 256, 8, _ANY_LENGTH),
    "slowfast_r50": ("SLOWFAST_8x8_R50", "blocks.6", 256, 32, _SLOWFAST_LENGTHS),
    "slowfast_r101": ("SLOWFAST_8x8_R101", "blocks.6", 256, 32, _SLOWFAST_LENGTHS),
    "x3d_xs": ("X3D_XS", "blocks.5", 182, 4, _ANY_LENGTH),
    "x3d_s": ("X3D_S", "blocks.5", 182, 13, _ANY_LENGTH),
    "x3d_m": ("X3D_M", "blocks.5", 256, 16, _ANY_LENGTH),
    "x3d_l": ("X3D_L", "blocks.5", 356, 16, _ANY_LENGTH),
    "r2plus1d_r50": ("R2PLUS1D_16x4_R50", "blocks.5", 256, 16, _ANY_LENGTH),
    "csn_r101": ("CSN_32x2_R101", "blocks.5", 256, 32, _ANY_LENGTH),
    "mvit_base_16x4": ("MVIT_B_16x4", "head", 224, 16, allow_exactly(16)),
    "mvit_base_32x3": ("MVIT_B_32x3_f294077834", "head", 224, 32, allow_exactly(32)),
}
# name: (path of the head, default clip length, allowed clip lengths)
_TORCHVISION_NETWORKS = {
    **dict.fromkeys(["r3d_18", "mc3_18", "r2plus1d_18"], ("fc", 16, _ANY_LENGTH)),
    "s3d": ("classifier.1", 128, allow_at_least(14)),
    **dict.fromkeys(["mvit_v1_b", "mvit_v2_s"], ("head.1", 16, allow_exactly(16))),
    **dict.fromkeys(["swin3d_t", "swin3d_s", "swin3d_b"], ("head", 32, _ANY_LENGTH)),
}


@dataclass(frozen=True)
class NetworkSpec:
    """A published network. `build(class_count)` returns it untrained."""

    build: Callable[[int], nn.Module]
    head_weight_key: str
    url: str
    preprocess: Preprocess
    frames: int
    allowed_frames: range


class SlowFast(nn.Module):
    """Passes one clip to both pathways, in a new list because the network overwrites its input."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, clips: Tensor) -> Tensor:
        last_index, slow_count = clips.shape[2] - 1, clips.shape[2] // _SLOWFAST_RATIO
        positions = torch.arange(slow_count, device=clips.device)
        slow_indices = positions * last_index // max(slow_count - 1, 1)
        return self.network([clips.index_select(2, slow_indices), clips])


class WindowMean(nn.Module):
    """Averages over all frames, and over each spatial window of up to `window` × `window` cells.

    This equals a pytorchvideo head's pooling at the published clip length. It also accepts other
    lengths, smaller crops and bfloat16.
    """

    def __init__(self, window: int) -> None:
        super().__init__()
        self.window = window

    def forward(self, features: Tensor) -> Tensor:
        if min(features.shape[3:]) <= self.window:
            return features.mean((2, 3, 4), keepdim=True)
        return F.avg_pool2d(features.mean(2), self.window, stride=1)[:, :, None]


class Float32AvgPool3d(nn.AvgPool3d):
    """Pools in float32, since torch has no bfloat16 CPU kernel for `AvgPool3d`."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.float()).to(features.dtype)


def _build_pytorchvideo(name: str, class_count: int) -> nn.Module:
    keyword = "head_num_classes" if name.startswith("mvit") else "model_num_class"
    build = getattr(import_pytorchvideo_hub(), name)
    # By default, X3D and R(2+1)D end in a softmax.
    network = build(head_activation=None, **{keyword: class_count})
    for path, layer in list(network.named_modules()):
        if isinstance(layer, nn.AvgPool3d):
            network.set_submodule(path, WindowMean(layer.kernel_size[-1]))  # type: ignore[index]
        elif isinstance(layer, nn.AdaptiveAvgPool3d):
            network.set_submodule(path, WindowMean(sys.maxsize))
    return patch_pytorchvideo_layers(network)


def _create_pytorchvideo_spec(name: str) -> NetworkSpec:
    checkpoint, head_path, size, frames, allowed_frames = _PYTORCHVIDEO_NETWORKS[name]
    preprocess = PublisherPreprocess(
        size, size, (0.45,) * 3, (0.225,) * 3, antialias=False, round_offset=True
    )
    build, url = partial(_build_pytorchvideo, name), f"{_PYTORCHVIDEO_URL}/{checkpoint}.pyth"
    return NetworkSpec(build, f"{head_path}.proj.weight", url, preprocess, frames, allowed_frames)


def _build_torchvision(name: str, class_count: int) -> nn.Module:
    network = get_model(name, weights=None, num_classes=class_count)
    if name == "s3d":
        network.set_submodule("avgpool", Float32AvgPool3d((2, 7, 7), stride=1))
    return network


def _create_torchvision_spec(name: str) -> NetworkSpec:
    head_path, frames, allowed_frames = _TORCHVISION_NETWORKS[name]
    weights = get_model_weights(name)["DEFAULT"]
    transform = weights.transforms()
    preprocess = PublisherPreprocess(
        min(transform.resize_size),
        transform.crop_size[0],
        tuple(transform.mean),
        tuple(transform.std),
        stretch=tuple(transform.resize_size) if len(transform.resize_size) == 2 else None,
        antialias=False,
        round_offset=True,
    )
    build, url = partial(_build_torchvision, name), weights.url
    return NetworkSpec(build, f"{head_path}.weight", url, preprocess, frames, allowed_frames)


NETWORKS = {name: _create_pytorchvideo_spec(name) for name in _PYTORCHVIDEO_NETWORKS}
NETWORKS |= {name: _create_torchvision_spec(name) for name in _TORCHVISION_NETWORKS}


def adapt_network(name: str, network: nn.Module) -> nn.Module:
    """Return `network` as a module that takes one clip tensor, in eval mode."""
    return (SlowFast(network) if name.startswith("slowfast") else network).eval()


def load_kinetics_classifier(name: str, options: LoadOptions) -> Classifier:
    """Load `NETWORKS[name]` with `options.weights`, or else with its published checkpoint."""
    spec = NETWORKS[name]
    frames = options.frames or spec.frames
    clip_lengths.check_clip_length(name, frames, spec.allowed_frames)
    path = options.weights or download_checkpoint(spec.url)
    state = read_weights(path, spec.head_weight_key)
    output_count = len(state.get(spec.head_weight_key, KINETICS_CLASSES))
    network = spec.build(output_count)
    apply_weights(network, state, path, name)
    retrained_classes = options.class_list if options.weights else None
    classes = resolve_output_names(output_count, [*KINETICS_CLASSES], retrained_classes, path)
    module = adapt_network(name, network)
    model = Classifier(module, classes, frames, spec.preprocess, name, {"kinetics": name})
    return restrict_classes(model, options.class_list)
