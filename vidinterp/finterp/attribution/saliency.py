"""Saliency maps: the image regions of a clip that contribute to a score."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from captum.attr import IntegratedGradients, LayerGradientXActivation
from torch import nn

from vidinterp.errors import ModelError
from vidinterp.models.classifiers.xclip import XClip
from vidinterp.models.torch_utils import register_forward_hooks

type ScoreFunction = Callable[[torch.Tensor], torch.Tensor]

INTEGRATION_STEPS = 32
GRID_SIZE = 14  # Cells per side. Per-pixel integrated gradients are mostly noise.


def compute_saliency(
    module: nn.Module, score: ScoreFunction, clip: torch.Tensor, batch_size: int = 1
) -> tuple[np.ndarray, str]:
    """Return maps [T, h, w] from 0 to 1 for `clip` [1, 3, T, H, W], and the method's name.

    `score` runs `module`, on up to `batch_size` clips at once. All frames have one scale.
    """
    clip = clip.detach().requires_grad_()
    xclip = next((layer for layer in module.modules() if isinstance(layer, XClip)), None)
    if xclip is not None:
        evidence, method = _compute_token_cam(xclip, score, clip), "token Grad-CAM"
    elif (layer := _find_last_feature_layer(module, score, clip)) is not None:
        evidence, method = _compute_grad_cam(layer, score, clip), "Grad-CAM"
    else:
        evidence, method = _integrate_gradients(score, clip, batch_size), "integrated gradients"
    maps = evidence.detach().relu().cpu().numpy()
    return maps / (maps.max() or 1), method


def _compute_differentiable_score(score: ScoreFunction, clip: torch.Tensor) -> torch.Tensor:
    if not (result := score(clip)).requires_grad:
        raise ModelError(
            "The model's logits have no gradient with respect to the clip. "
            "Remove torch.no_grad and detach from its forward method."
        )
    return result


def _compute_grad_cam(layer: nn.Module, score: ScoreFunction, clip: torch.Tensor) -> torch.Tensor:
    """Return gradient × activation at `layer`, summed over channels.

    Before a global mean this is Grad-CAM exactly. Under any other head, Grad-CAM's averaging of
    the gradient would highlight positions that the head does not use.
    """
    products = _list_tensors(LayerGradientXActivation(score, layer).attribute(clip))
    # One for each pathway. Frames folded into the batch give [T, h, w], a 3D network [1, t, h, w].
    cams = [product.sum(1).reshape(1, 1, -1, *product.shape[-2:]) for product in products]
    side = max(cam.shape[-1] for cam in cams)
    size = (clip.shape[2], side, side)
    # Weighted by cell count, so that resizing keeps each pathway's proportion of the total.
    resized = [F.interpolate(cam, size, mode="trilinear") * cam.numel() for cam in cams]
    return torch.cat(resized).sum(0)[0]


def _compute_token_cam(xclip: XClip, score: ScoreFunction, clip: torch.Tensor) -> torch.Tensor:
    """Return gradient × activation at the value vectors of the last attention layer."""
    values = xclip.vision_model.encoder.layers[-1].self_attn.v_proj
    activations = []

    def start_graph(_: nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        activations.append(output.detach().requires_grad_())  # No earlier layer needs a gradient.
        return activations[-1]

    with register_forward_hooks([values], start_graph):
        result = _compute_differentiable_score(score, clip.detach())
    product = torch.autograd.grad(result, activations[-1])[0] * activations[-1]
    # Each row is a frame: its class token, its patches, then its message to the other frames.
    patches = product.sum(-1)[:, 1:-1]
    return patches.unflatten(1, (math.isqrt(patches.shape[1]), -1))


def _integrate_gradients(score: ScoreFunction, clip: torch.Tensor, batch_size: int) -> torch.Tensor:
    """Integrate from a clip of the mean color to `clip`, and pool the result into cells."""
    pixels = IntegratedGradients(score).attribute(
        clip, n_steps=INTEGRATION_STEPS, internal_batch_size=batch_size
    )
    return F.adaptive_avg_pool2d(pixels[0].sum(0).float(), min(GRID_SIZE, clip.shape[-1]))


def _find_last_feature_layer(
    module: nn.Module, score: ScoreFunction, clip: torch.Tensor
) -> nn.Module | None:
    """Return the last layer of a convolutional network whose output has spatial axes."""
    layers = list(module.modules())
    has_convolution = any(isinstance(layer, nn.Conv2d | nn.Conv3d) for layer in layers)
    # A transformer's only convolution is its patch embedding, which is too early for Grad-CAM.
    attention_types = nn.LayerNorm | nn.RMSNorm | nn.MultiheadAttention
    if any(isinstance(layer, attention_types) for layer in layers) or not has_convolution:
        _compute_differentiable_score(score, clip)
        return None
    feature_maps: dict[nn.Module, torch.Tensor] = {}

    def is_feature_map(output: torch.Tensor) -> bool:
        row_count = {5: 1, 4: clip.shape[2]}.get(output.ndim, -1)
        return output.shape[:1] == (row_count,) and output.shape[-2] == output.shape[-1] > 1

    def record_feature_map(layer: nn.Module, _: object, output: object) -> None:
        feature_maps.pop(layer, None)  # Of a layer that runs twice, Captum sees the last call.
        outputs = _list_tensors(output)
        if outputs and all(map(is_feature_map, outputs)):
            # A container counts if it joins its branches' maps, but not if it rearranges the axes.
            latest = next(reversed(feature_maps.values()), torch.empty(0))
            if not list(layer.children()) or outputs[-1].shape[2:] == latest.shape[2:]:
                feature_maps[layer] = outputs[-1]

    with register_forward_hooks(layers, record_feature_map):
        result = _compute_differentiable_score(score, clip)
    last_first = reversed(feature_maps.items())
    return next((layer for layer, maps in last_first if _has_gradient_path(result, maps)), None)


def _has_gradient_path(result: torch.Tensor, features: torch.Tensor) -> bool:
    if not features.requires_grad:
        return False
    (gradient,) = torch.autograd.grad(result, features, retain_graph=True, allow_unused=True)
    return gradient is not None


def _list_tensors(output: object) -> list[torch.Tensor]:
    outputs = list(output) if isinstance(output, list | tuple) else [output]
    tensors = [item for item in outputs if isinstance(item, torch.Tensor)]
    return tensors if len(tensors) == len(outputs) else []
