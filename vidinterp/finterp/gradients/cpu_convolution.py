"""A 3D convolution whose backward pass is fast, and correct in bfloat16, on the CPU.

oneDNN has only a slow reference kernel for depthwise layers, where X3D spends most of its time. In
bfloat16, its weight gradient is wrong for a clip that is shorter than the kernel.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from vidinterp.models.precision import prefers_onednn

type Triple = tuple[int, int, int]
_CHANNELS_LAST = torch.channels_last_3d
# Unfolding copies runs of a kernel's width × the channels, and is slow for shorter ones.
_MIN_UNFOLDED_RUN, _ROWS_PER_PRODUCT = 21, 512


class Conv3d(torch.autograd.Function):
    """`F.conv3d` with no bias and no dilation."""

    @staticmethod
    def forward(
        ctx: Any, clips: Tensor, weight: Tensor, stride: Triple, padding: Triple, groups: int
    ) -> Tensor:
        clips = clips.contiguous(memory_format=_CHANNELS_LAST)
        ctx.save_for_backward(clips, weight)
        ctx.shape = stride, padding, groups
        # Autograd would forbid in-place operators on a view.
        return convolve(clips, weight, None, stride, padding, groups).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous(memory_format=_CHANNELS_LAST)
        (clips, weight), grad_clips = ctx.saved_tensors, None
        if ctx.needs_input_grad[0]:
            grad_clips = compute_input_gradient(grad, clips, weight, *ctx.shape)
        grad_weight = compute_weight_gradient(grad, clips, weight.shape, *ctx.shape)
        return grad_clips, grad_weight, None, None, None


def convolve(
    clips: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Triple, groups: int
) -> Tensor:
    if _is_framewise(weight, stride, padding, groups):
        images = F.conv2d(_flatten_frames(clips), weight[:, :, 0], bias, stride[1:], padding[1:])
        return _unflatten_frames(images, len(clips))
    dilation = _choose_dilation(weight, groups)
    if stride[2] > 1 and clips.shape[4] + 2 * padding[2] - weight.shape[4] < stride[2]:
        # With AMX, oneDNN's bfloat16 kernel is wrong if a strided output has only one column:
        # https://github.com/pytorch/pytorch/issues/169688
        return F.conv3d(clips, weight, bias, (*stride[:2], 1), padding, dilation, groups)[..., :1]
    return F.conv3d(clips, weight, bias, stride, padding, dilation, groups)


def _is_framewise(weight: Tensor, stride: Triple, padding: Triple, groups: int) -> bool:
    """Return whether a dense float32 layer keeps frames apart, for which a 2D kernel is faster."""
    is_spatial = (weight.shape[2], stride[0], padding[0]) == (1, 1, 0)
    return is_spatial and groups == 1 and weight.dtype == torch.float32


def _choose_dilation(weight: Tensor, groups: int) -> Triple:
    """Return a dilation that changes no value, but dispatches a temporal layer to oneDNN.

    On one thread, torch gives a float32 kernel of k×1×1 to a loop that is up to 3 times slower,
    unless it is dilated or grouped. Dilating an axis of length 1 does nothing else.
    """
    is_slow = weight.dtype == torch.float32 and weight.shape[3:] == (1, 1) and groups == 1
    return 1, 1, 2 if is_slow else 1


def compute_input_gradient(
    grad: Tensor, clips: Tensor, weight: Tensor, stride: Triple, padding: Triple, groups: int
) -> Tensor:
    is_depthwise = groups == len(weight) == clips.shape[1]
    if is_depthwise and weight.shape[2:] == tuple(2 * p + 1 for p in padding):
        # The forward kernel is the tuned one, so convolve with the mirrored weights.
        upsampled = grad
        if stride != (1, 1, 1):
            upsampled = torch.zeros_like(clips)
            upsampled[:, :, :: stride[0], :: stride[1], :: stride[2]] = grad
        return F.conv3d(upsampled, weight.flip(2, 3, 4), padding=padding, groups=groups)
    if _is_framewise(weight, stride, padding, groups):
        tensors = _flatten_frames(grad), _flatten_frames(clips), weight[:, :, 0]
        images = _differentiate_inputs(*tensors, stride[1:], padding[1:], (1, 1), groups)
        return _unflatten_frames(images, len(clips))
    dilation = _choose_dilation(weight, groups)
    return _differentiate_inputs(grad, clips, weight, stride, padding, dilation, groups)


def _differentiate_inputs(
    grad: Tensor, inputs: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], groups: int,
) -> Tensor:  # fmt: skip
    geometry = stride, padding, dilation, False, [0] * len(stride), groups
    mask = True, False, False
    return torch.ops.aten.convolution_backward(grad, inputs, weight, None, *geometry, mask)[0]


def compute_weight_gradient(
    grad: Tensor, clips: Tensor, shape: torch.Size, stride: Triple, padding: Triple, groups: int
) -> Tensor:
    """Run a 2D kernel for each temporal tap: a channels-last clip is a batch of images."""
    is_spatial = min(shape[3:]) > 1 and shape[4] * shape[1] >= _MIN_UNFOLDED_RUN
    if is_spatial and groups == 1 and grad.dtype == torch.float32 and not prefers_onednn():
        return _multiply_unfolded(grad, clips, shape, stride, padding)
    taps, tap_shape = [], (*shape[:2], *shape[3:])
    for tap in range(shape[2]):
        # Output frame t reads input frame t·stride + shift, where that is inside the clip.
        shift = tap - padding[0]
        first = max(0, -(shift // stride[0]))
        stop = min(grad.shape[2], (clips.shape[2] - 1 - shift) // stride[0] + 1)
        if first >= stop:
            taps.append(grad.new_zeros(tap_shape))
            continue
        inputs = clips[:, :, first * stride[0] + shift :: stride[0]][:, :, : stop - first]
        inputs, gradients = _flatten_frames(inputs), _flatten_frames(grad[:, :, first:stop])
        if (*shape[3:], *padding[1:], groups) == (1, 1, 0, 0, 1):
            pair = gradients, inputs[:, :, :: stride[1], :: stride[2]]
            gradients, inputs = (images.movedim(1, -1).flatten(0, 2) for images in pair)
            taps.append((gradients.T @ inputs).view(tap_shape))
        else:
            geometry = stride[1:], padding[1:], 1, groups
            taps.append(conv2d_weight(inputs, tap_shape, gradients, *geometry))
    if len(taps) == 1:
        return taps[0][:, :, None]
    return torch.stack([tap.movedim(1, -1) for tap in taps], 1).movedim(-1, 1)


def _multiply_unfolded(
    grad: Tensor, clips: Tensor, shape: torch.Size, stride: Triple, padding: Triple
) -> Tensor:
    """Return the weight gradient by matrix products, which outrun oneDNN's kernel for AVX2."""
    margins = [size for size in reversed(padding) for _ in range(2)]
    windows = F.pad(clips.movedim(1, -1), (0, 0, *margins))
    for axis, (size, step) in enumerate(zip(shape[2:], stride, strict=True), 1):
        windows = windows.unfold(axis, size, step)
    windows, grad = windows.movedim(4, -1), grad.movedim(1, -1)
    # Each product unfolds few frames or image rows, so that its copy stays in the cache.
    height, width = grad.shape[2:4]
    row_count = math.ceil(_ROWS_PER_PRODUCT / width)
    frame_count = math.ceil(row_count / height)
    window_tiles, grad_tiles = (
        [tile for part in tensor.split(frame_count, 1) for tile in part.split(row_count, 2)]
        for tensor in (windows, grad)
    )
    total = grad.new_zeros(shape[0], shape[1:].numel())
    for window_tile, grad_tile in zip(window_tiles, grad_tiles, strict=True):
        total.addmm_(grad_tile.flatten(0, 3).T, window_tile.reshape(-1, total.shape[1]))
    return total.view(shape[0], *windows.shape[4:]).movedim(-1, 1)


def _flatten_frames(clips: Tensor) -> Tensor:
    """Reshape [B, C, T, H, W] to [B·T, C, H, W]."""
    return clips.transpose(1, 2).flatten(0, 1)


def _unflatten_frames(images: Tensor, clip_count: int) -> Tensor:
    """Reshape [B·T, C, H, W] to [B, C, T, H, W]."""
    return images.unflatten(0, (clip_count, -1)).transpose(1, 2)
