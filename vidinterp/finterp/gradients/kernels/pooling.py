"""Max pooling that records the argmax tap in one byte, so its gradient needs no atomics."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidinterp.finterp.gradients.kernels.geometry import create_axes, locate_tap
from vidinterp.finterp.gradients.kernels.launch import (
    choose_block_size,
    launch_kernel,
    register_operator,
)

MAX_TAP_COUNT = 256


@triton.jit
def _pool_kernel(
    source: tl.tensor, argmax_taps: tl.tensor, target: tl.tensor, row_count: tl.tensor,
    C: tl.constexpr, T: tl.constexpr, H: tl.constexpr, W: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Pool `source` and write `argmax_taps`. Transposed, send each gradient to its tap."""
    TILES: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    rows = (tl.program_id(0) // TILES * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    channels = (tl.program_id(0) % TILES * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    is_target = (rows < row_count) & (channels < C)
    result = tl.full((BLOCK_ROWS, BLOCK_C), 0.0 if T.transposed else -math.inf, tl.float32)
    argmax_tap = tl.zeros((BLOCK_ROWS, BLOCK_C), tl.int32)
    for t in range(T.kernel_size):
        for h in range(H.kernel_size):
            for w in tl.static_range(tl.constexpr(W.kernel_size)):
                tap = (t * H.kernel_size + h) * W.kernel_size + w
                origin, shift, is_valid = locate_tap(rows, t, h, w, is_target, C, T, H, W)
                offsets = origin + channels + shift
                values = tl.load(source + offsets, is_valid, 0.0).to(tl.float32)
                if T.transposed:
                    result += tl.where(
                        tl.load(argmax_taps + offsets, is_valid, 0) == tap, values, 0.0
                    )
                else:  # As in torch, ties select the first tap, and NaN propagates.
                    is_maximum = is_valid & ((values > result) | (values != values))
                    result = tl.where(is_maximum, values, result)
                    argmax_tap = tl.where(is_maximum, tap, argmax_tap)
    offsets = rows.to(tl.int64) * C + channels
    tl.store(target + offsets, result, is_target)
    if not T.transposed:
        tl.store(argmax_taps + offsets, argmax_tap, is_target)


@register_operator
def apply_max_pool_or_gradient(
    source: Tensor, argmax_taps: Tensor | None, input_size: list[int], window: list[int]
) -> tuple[Tensor, Tensor]:
    """Return each window's maximum and its tap or, given `argmax_taps`, the input gradient.

    In that case `source` is the output gradient, and the second result is empty.
    """
    axes = create_axes(input_size, window, transposed=argmax_taps is not None)
    channel_count = source.shape[-1]
    target = source.new_empty(len(source), *(axis.target_size for axis in axes), channel_count)
    taps = source.new_empty(target.shape if argmax_taps is None else 0, dtype=torch.uint8)
    row_count, block_channels = math.prod(target.shape[:-1]), choose_block_size(channel_count, 64)
    block_rows = 2048 // block_channels
    launch_kernel(
        _pool_kernel,
        (triton.cdiv(row_count, block_rows) * triton.cdiv(channel_count, block_channels),),
        source, taps if argmax_taps is None else argmax_taps, target, row_count, channel_count,
        *axes,
        block_rows, block_channels, num_stages=1,
    )  # fmt: skip
    return target, taps
