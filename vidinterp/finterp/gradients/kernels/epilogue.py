"""The bias, residual sum and ReLU that follow a convolution, and their gradients."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidinterp.finterp.gradients.kernels import launch

_PROGRAMS_PER_SAMPLE = 64


@triton.jit
def store_activations(
    total: tl.tensor, bias: tl.tensor, residual: tl.tensor, target: tl.tensor, rows: tl.tensor,
    row_count: tl.tensor, channels: tl.tensor, C: tl.constexpr, RELU: tl.constexpr,
) -> None:  # fmt: skip
    offsets, is_valid = rows.to(tl.int64) * C + channels, (rows < row_count) & (channels < C)
    if bias is not None:
        total += tl.load(bias + channels, channels < C, 0.0)
    if residual is not None:
        total += tl.load(residual + offsets, is_valid, 0.0).to(tl.float32)
    if RELU:
        total = tl.where(total < 0, 0.0, total)  # Unlike tl.maximum, this keeps a NaN.
    tl.store(target + offsets, total, is_valid)


@triton.jit
def _backward_kernel(
    grad: tl.tensor, activations: tl.tensor, masked_grad: tl.tensor, sums: tl.tensor,
    ROW_COUNT: tl.constexpr, SPLIT_SIZE: tl.constexpr, C: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    channels = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    split, sample = tl.program_id(1), tl.program_id(2)
    total = tl.zeros((BLOCK_ROWS, BLOCK_C), tl.float32)
    for start in range(0, SPLIT_SIZE, BLOCK_ROWS):
        rows = (split * SPLIT_SIZE + start + tl.arange(0, BLOCK_ROWS))[:, None]
        offsets = (sample.to(tl.int64) * ROW_COUNT + rows) * C + channels[None, :]
        is_valid = (rows < ROW_COUNT) & (channels[None, :] < C)
        grads = tl.load(grad + offsets, is_valid, 0.0)
        if activations is not None:
            grads = tl.where(tl.load(activations + offsets, is_valid, 0.0) > 0, grads, 0.0)
            tl.store(masked_grad + offsets, grads, is_valid)
        total += grads.to(tl.float32)
    sums += (sample * tl.num_programs(1) + split) * C
    tl.store(sums + channels, tl.sum(total, 0), channels < C)


@launch.register_operator
def differentiate_epilogue(
    grad: Tensor, activations: Tensor | None, sample_count: int
) -> tuple[Tensor, Tensor]:
    """Return the gradient before the ReLU, and each sample's bias gradient [samples, C].

    `activations` is the ReLU's output. Without it, the first result is empty.
    """
    channel_count = grad.shape[-1]
    row_count = math.prod(grad.shape[:-1]) // sample_count
    block_channels = launch.choose_block_size(channel_count, 128)
    block_rows, tile_count = 4096 // block_channels, triton.cdiv(channel_count, block_channels)
    split_count, split_size = launch.split_rows(
        row_count, block_rows, _PROGRAMS_PER_SAMPLE // tile_count
    )
    masked_grad = grad.new_empty(0 if activations is None else grad.shape)
    sums = grad.new_empty(sample_count, split_count, channel_count, dtype=torch.float32)
    launch.launch_kernel(
        _backward_kernel, (tile_count, split_count, sample_count),
        grad, activations, None if activations is None else masked_grad, sums,
        row_count, split_size, channel_count, block_rows, block_channels,
    )  # fmt: skip
    return masked_grad, sums.sum(1)
