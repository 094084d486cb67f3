"""Which source row each tap of a sliding window reads, for a convolution and for its transpose."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

# (kernel size, stride, padding, dilation) of an axis along which a layer mixes nothing.
POINTWISE = [1, 1, 0, 1]


class Axis(NamedTuple):
    """One axis of a sliding window. Transposed, it maps output gradients to input gradients."""

    source_size: int
    target_size: int
    kernel_size: int
    stride: int
    padding: int
    dilation: int
    transposed: bool


def create_axes(
    input_size: Sequence[int], window: Sequence[int], *, transposed: bool = False
) -> list[Axis]:
    """Return the T, H and W axes of `window` on an input of `input_size` (T, H, W).

    `window` holds (kernel size, stride, padding, dilation) for each axis in turn.
    """
    axes = []
    for index, size in enumerate(input_size):
        kernel_size, stride, padding, dilation = window[4 * index : 4 * index + 4]
        output_size = (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1
        sizes = (output_size, size) if transposed else (size, output_size)
        axes.append(Axis(*sizes, kernel_size, stride, padding, dilation, transposed))
    return axes


@triton.jit
def _locate_on_axis(
    position: tl.tensor, tap: tl.tensor, is_valid: tl.tensor, AXIS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the source position of tap 0, the distance of `tap` from it, and the updated mask."""
    reach = tap * AXIS.dilation
    if AXIS.transposed:
        origin = (position + AXIS.padding) // AXIS.stride
        shift = -(reach // AXIS.stride)
        if AXIS.stride > 1:
            is_valid = is_valid & ((position + AXIS.padding) % AXIS.stride == reach % AXIS.stride)
    else:
        origin = position * AXIS.stride - AXIS.padding
        shift = reach
    if AXIS.padding > 0 or (AXIS.transposed and AXIS.kernel_size * AXIS.stride > 1):
        is_valid = is_valid & (origin + shift >= 0) & (origin + shift < AXIS.source_size)
    return origin, shift, is_valid


@triton.jit
def locate_tap(
    rows: tl.tensor, tap_t: tl.tensor, tap_h: tl.tensor, tap_w: tl.tensor, is_valid: tl.tensor,
    C: tl.constexpr, T: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return where a tap of the target `rows` lies in a source of `C` channels, and its mask.

    The element offset has two terms: that of tap 0, in 64 bits, and the tap's distance from it.
    Kept apart, the first is computed once for all taps.
    """
    t = rows // (H.target_size * W.target_size) % T.target_size
    t, shift_t, is_valid = _locate_on_axis(t, tap_t, is_valid, T)
    h = rows // W.target_size % H.target_size
    h, shift_h, is_valid = _locate_on_axis(h, tap_h, is_valid, H)
    w, shift_w, is_valid = _locate_on_axis(rows % W.target_size, tap_w, is_valid, W)
    n = rows // (T.target_size * H.target_size * W.target_size)
    origin = ((n * T.source_size + t) * H.source_size + h) * W.source_size + w
    shift = (shift_t * H.source_size + shift_h) * W.source_size + shift_w
    return origin.to(tl.int64) * C, shift * C, is_valid
