"""Depthwise convolution: each channel has a kernel of its own."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidinterp.finterp.gradients.kernels.dense import reduce_weight_gradient
from vidinterp.finterp.gradients.kernels.epilogue import store_activations
from vidinterp.finterp.gradients.kernels.geometry import create_axes, locate_tap
from vidinterp.finterp.gradients.kernels.launch import (
    choose_block_size,
    launch_kernel,
    register_operator,
    split_rows,
)

# Each tap of a frame's kernel is unrolled, and has its own accumulator in registers.
MAX_SPATIAL_TAP_COUNT = 49
_PROGRAMS_PER_SAMPLE = 96


@triton.jit
def _convolve_kernel(
    source: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, target: tl.tensor,
    row_count: tl.tensor, C: tl.constexpr, T: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    RELU: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    rows = (tl.program_id(0) // TILES * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    channels = (tl.program_id(0) % TILES * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    is_target = (rows < row_count) & (channels < C)
    total = tl.zeros((BLOCK_ROWS, BLOCK_C), tl.float32)
    for t in range(T.kernel_size):
        for h in tl.static_range(tl.constexpr(H.kernel_size)):
            for w in tl.static_range(tl.constexpr(W.kernel_size)):
                origin, shift, is_valid = locate_tap(rows, t, h, w, is_target, C, T, H, W)
                values = tl.load(source + origin + channels + shift, is_valid, 0.0)
                taps = ((t * H.kernel_size + h) * W.kernel_size + w) * C + channels
                weights = tl.load(weight + taps, channels < C, 0.0)
                total += values.to(tl.float32) * weights.to(tl.float32)
    store_activations(total, bias, residual, target, rows, row_count, channels, C, RELU)


@triton.jit
def _weight_gradient_kernel(
    inputs: tl.tensor, grad: tl.tensor, target: tl.tensor, ROW_COUNT: tl.constexpr,
    SPLIT_SIZE: tl.constexpr, C: tl.constexpr, T: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the taps of one temporal offset over one split of one sample's `ROW_COUNT` rows."""
    TAPS: tl.constexpr = H.kernel_size * W.kernel_size
    t, split, sample = tl.program_id(0) % T.kernel_size, tl.program_id(1), tl.program_id(2)
    channels = tl.program_id(0) // T.kernel_size * BLOCK_C + tl.arange(0, BLOCK_C)
    totals = (tl.zeros((BLOCK_ROWS, BLOCK_C), tl.float32),) * TAPS
    for start in range(0, SPLIT_SIZE, BLOCK_ROWS):
        sample_rows = (split * SPLIT_SIZE + start + tl.arange(0, BLOCK_ROWS))[:, None]
        rows = sample * ROW_COUNT + sample_rows
        is_grad = (sample_rows < ROW_COUNT) & (channels[None, :] < C)
        grads = tl.load(grad + rows.to(tl.int64) * C + channels[None, :], is_grad, 0.0)
        updated = ()
        for tap in tl.static_range(TAPS):
            origin, shift, is_valid = locate_tap(
                rows, t, tap // W.kernel_size, tap % W.kernel_size, is_grad, C, T, H, W
            )
            values = tl.load(inputs + origin + channels[None, :] + shift, is_valid, 0.0)
            total = totals[tap] + grads.to(tl.float32) * values.to(tl.float32)
            updated += (total,)  # type: ignore[assignment]
        totals = updated
    # The target is [samples, splits, taps, C].
    target += ((sample * tl.num_programs(1) + split) * T.kernel_size + t) * TAPS * C + channels
    for tap in tl.static_range(TAPS):
        tl.store(target + tap * C, tl.sum(totals[tap], 0), channels < C)


@register_operator
def convolve_depthwise(
    source: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None,
    input_size: list[int], window: list[int], transposed: bool, relu: bool,
) -> Tensor:  # fmt: skip
    """Return relu(convolution + bias + residual). `weight` is [1, taps, C]."""
    axes = create_axes(input_size, window, transposed=transposed)
    channel_count = source.shape[-1]
    target = source.new_empty(len(source), *(axis.target_size for axis in axes), channel_count)
    row_count, block_channels = math.prod(target.shape[:-1]), choose_block_size(channel_count, 64)
    block_rows = _get_tile_size(channel_count) * 4 // block_channels
    launch_kernel(
        _convolve_kernel,
        (triton.cdiv(row_count, block_rows) * triton.cdiv(channel_count, block_channels),),
        source, weight, bias, residual, target, row_count, channel_count, *axes,
        relu, block_rows, block_channels, num_stages=1,
    )  # fmt: skip
    return target


@register_operator
def reduce_depthwise_weight_gradient(
    inputs: Tensor, grad: Tensor, weight: Tensor | None, window: list[int], sample_count: int
) -> Tensor:
    """Return `reduce_weight_gradient` of each sample's gradient. `weight` is [C, taps, 1]."""
    axes = create_axes(inputs.shape[1:4], window)
    channel_count, tap_count = grad.shape[-1], math.prod(axis.kernel_size for axis in axes)
    row_count = math.prod(grad.shape[:-1]) // sample_count
    block_channels = choose_block_size(channel_count, 64)
    block_rows = _get_tile_size(channel_count) // block_channels
    tile_count = axes[0].kernel_size * triton.cdiv(channel_count, block_channels)
    split_count, split_size = split_rows(row_count, block_rows, _PROGRAMS_PER_SAMPLE // tile_count)
    shape = sample_count, split_count, tap_count, channel_count
    target = grad.new_empty(shape, dtype=torch.float32)
    launch_kernel(
        _weight_gradient_kernel, (tile_count, split_count, sample_count),
        inputs, grad, target, row_count, split_size, channel_count, *axes,
        block_rows, block_channels, num_stages=1,
    )  # fmt: skip
    return reduce_weight_gradient(target.sum(1).mT, weight)


def _get_tile_size(channel_count: int) -> int:
    """Return how many elements 128 threads read with one aligned load each."""
    return 128 * math.gcd(channel_count, 8)
