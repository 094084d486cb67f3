"""Dense convolution as an implicit matrix product: rows by columns of (tap, input channel)."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidinterp.finterp.gradients.kernels import launch
from vidinterp.finterp.gradients.kernels.epilogue import store_activations
from vidinterp.finterp.gradients.kernels.geometry import create_axes, locate_tap

# With a batch of samples, this many programs for each fill the GPU.
_PROGRAMS_PER_SAMPLE = 24


@triton.jit
def _load_windows(
    source: tl.tensor, rows: tl.tensor, is_row: tl.tensor, columns: tl.tensor, C: tl.constexpr,
    T: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a tile [rows, columns] of the unfolded `source`."""
    is_valid = is_row & (columns < T.kernel_size * H.kernel_size * W.kernel_size * C)
    if T.kernel_size * H.kernel_size * W.kernel_size == 1:
        origin, shift, is_valid = locate_tap(rows, 0, 0, 0, is_valid, C, T, H, W)
        channels = columns
    else:
        tap, channels = columns // C, columns % C
        tap_t, tap_h = tap // (H.kernel_size * W.kernel_size), tap // W.kernel_size % H.kernel_size
        tap_w = tap % W.kernel_size
        origin, shift, is_valid = locate_tap(rows, tap_t, tap_h, tap_w, is_valid, C, T, H, W)
    return tl.load(source + origin + (shift + channels), is_valid, 0.0)


@triton.jit
def _convolve_kernel(
    source: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, target: tl.tensor,
    row_count: tl.tensor, C: tl.constexpr, OUT_C: tl.constexpr, T: tl.constexpr, H: tl.constexpr,
    W: tl.constexpr, RELU: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_OUT_C: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = T.kernel_size * H.kernel_size * W.kernel_size * C
    TILES: tl.constexpr = (OUT_C + BLOCK_OUT_C - 1) // BLOCK_OUT_C
    rows = (tl.program_id(0) // TILES * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    channels = (tl.program_id(0) % TILES * BLOCK_OUT_C + tl.arange(0, BLOCK_OUT_C))[None, :]
    total = tl.zeros((BLOCK_ROWS, BLOCK_OUT_C), tl.float32)
    for start in range(0, COLUMNS, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        windows = _load_windows(source, rows, rows < row_count, columns[None, :], C, T, H, W)
        is_weight = (columns[:, None] < COLUMNS) & (channels < OUT_C)
        weights = tl.load(weight + channels * COLUMNS + columns[:, None], is_weight, 0.0)
        total = tl.dot(windows, weights, total, input_precision="ieee")
    store_activations(total, bias, residual, target, rows, row_count, channels, OUT_C, RELU)


@triton.jit
def _weight_gradient_kernel(
    inputs: tl.tensor, grad: tl.tensor, weight: tl.tensor, target: tl.tensor,
    ROW_COUNT: tl.constexpr, SPLIT_SIZE: tl.constexpr, C: tl.constexpr, OUT_C: tl.constexpr,
    T: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT_C: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sum one tile of one sample's gradient over one split of its `ROW_COUNT` rows."""
    COLUMNS: tl.constexpr = T.kernel_size * H.kernel_size * W.kernel_size * C
    TILES: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    tile, split, sample = tl.program_id(0) % TILES, tl.program_id(1), tl.program_id(2)
    columns = (tile * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    channels = tl.program_id(0) // TILES * BLOCK_OUT_C + tl.arange(0, BLOCK_OUT_C)
    total = tl.zeros((BLOCK_OUT_C, BLOCK_COLUMNS), tl.float32)
    for start in range(0, SPLIT_SIZE, BLOCK_ROWS):
        sample_rows = (split * SPLIT_SIZE + start + tl.arange(0, BLOCK_ROWS))[:, None]
        rows, is_row = sample * ROW_COUNT + sample_rows, sample_rows < ROW_COUNT
        is_grad = is_row & (channels[None, :] < OUT_C)
        grads = tl.load(grad + rows.to(tl.int64) * OUT_C + channels[None, :], is_grad, 0.0)
        windows = _load_windows(inputs, rows, is_row, columns, C, T, H, W)
        total = tl.dot(tl.trans(grads), windows, total, input_precision="ieee")
    offsets = channels[:, None] * COLUMNS + columns
    is_weight = (channels[:, None] < OUT_C) & (columns < COLUMNS)
    if SPLIT_SIZE < ROW_COUNT:  # The target is [samples, splits, OUT_C, COLUMNS].
        target += (sample * tl.num_programs(1) + split).to(tl.int64) * OUT_C * COLUMNS
        tl.store(target + offsets, total, is_weight)
    else:  # The tile is complete, so only its sums leave the chip: [samples, TILES, 2, OUT_C].
        target += (sample * TILES + tile) * 2 * OUT_C + channels
        tl.store(target, tl.sum(total * total, 1), channels < OUT_C)
        if weight is not None:
            products = total * tl.load(weight + offsets, is_weight, 0.0)
            tl.store(target + OUT_C, tl.sum(products, 1), channels < OUT_C)


@launch.register_operator
def convolve_dense(
    source: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None,
    input_size: list[int], window: list[int], transposed: bool, relu: bool,
) -> Tensor:  # fmt: skip
    """Return relu(convolution + bias + residual). `weight` is [target channels, taps, C]."""
    axes = create_axes(input_size, window, transposed=transposed)
    target = source.new_empty(len(source), *(axis.target_size for axis in axes), len(weight))
    row_count, is_half = math.prod(target.shape[:-1]), source.element_size() == 2
    block_rows = 128 if is_half else 32
    block_channels = launch.choose_block_size(len(weight), 128 if is_half else 32)
    block_columns = launch.choose_block_size(math.prod(weight.shape[1:]), 64 if is_half else 32)
    launch.launch_kernel(
        _convolve_kernel,
        (triton.cdiv(row_count, block_rows) * triton.cdiv(len(weight), block_channels),),
        source, weight, bias, residual, target, row_count, source.shape[-1], len(weight), *axes,
        relu, block_rows, block_channels, block_columns,
        num_warps=8 if block_channels == 128 else 4, num_stages=3,
    )  # fmt: skip
    return target


@launch.register_operator
def reduce_dense_weight_gradient(
    inputs: Tensor, grad: Tensor, weight: Tensor | None, window: list[int], sample_count: int
) -> Tensor:
    """Return `reduce_weight_gradient` of each sample's gradient, mostly without storing it.

    Each sample is an equal part of the first axis of `inputs` and `grad`.
    """
    axes = create_axes(inputs.shape[1:4], window)
    channel_count, is_half = grad.shape[-1], inputs.element_size() == 2
    column_count = math.prod(axis.kernel_size for axis in axes) * inputs.shape[-1]
    row_count = math.prod(grad.shape[:-1]) // sample_count
    block_rows = launch.choose_block_size(row_count, 64 if is_half else 16)
    block_channels = launch.choose_block_size(channel_count, 128 if is_half else 64)
    block_columns = launch.choose_block_size(column_count, 128 if is_half else 64)
    column_tile_count = triton.cdiv(column_count, block_columns)
    tile_count = column_tile_count * triton.cdiv(channel_count, block_channels)
    split_count, split_size = launch.split_rows(
        row_count, block_rows, _PROGRAMS_PER_SAMPLE // tile_count
    )
    shape = (split_count, channel_count, column_count)
    if split_count == 1:
        shape = (column_tile_count, 2, channel_count)
    target = grad.new_zeros(sample_count, *shape, dtype=torch.float32)
    launch.launch_kernel(
        _weight_gradient_kernel, (tile_count, split_count, sample_count),
        inputs, grad, weight, target, row_count, split_size, inputs.shape[-1], channel_count, *axes,
        block_rows, block_channels, block_columns,
        num_warps=8 if block_channels * block_columns > 8192 else 4, num_stages=3,
    )  # fmt: skip
    return target.sum(1) if split_count == 1 else reduce_weight_gradient(target.sum(1), weight)


def reduce_weight_gradient(gradient: Tensor, weight: Tensor | None) -> Tensor:
    """Return [samples, 2, channels] for `gradient` [samples, channels, columns].

    For each output channel, these are the gradient's squared norm, and its inner product with
    `weight` (0 without one).
    """
    squares = gradient.square().sum(-1)
    if weight is None:
        return torch.stack([squares, torch.zeros_like(squares)], 1)
    return torch.stack([squares, (gradient * weight.flatten(1)).sum(-1)], 1)
