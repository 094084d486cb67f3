"""The operations of the Triton kernels in torch's own, for one sample on a CPU.

A weight is always [output channels, taps, C], and no window is dilated.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vidinterp.finterp.gradients import cpu_convolution
from vidinterp.finterp.gradients.cpu_convolution import Triple
from vidinterp.finterp.gradients.kernels.dense import reduce_weight_gradient
from vidinterp.finterp.gradients.kernels.geometry import POINTWISE


def convolve(
    source: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None,
    input_size: list[int], window: list[int], transposed: bool, relu: bool,
    *, is_depthwise: bool = False,
) -> Tensor:  # fmt: skip
    """Return relu(convolution + bias + residual), or if `transposed`, the input gradient."""
    kernel_size, stride, padding = _split_window(window)
    groups = len(weight) if is_depthwise else 1
    bias = None if bias is None else bias.to(source.dtype)
    if window == POINTWISE * 3 and groups == 1:
        target = source @ weight[:, 0] if transposed else F.linear(source, weight[:, 0], bias)
    else:
        clips, weight = source.movedim(-1, 1), weight.unflatten(1, kernel_size).movedim(-1, 1)
        geometry = stride, padding, groups
        if transposed:  # Only the shape of the inputs is read.
            inputs = source.new_empty(len(source), *input_size, weight.shape[1] * groups)
            clips = cpu_convolution.compute_input_gradient(
                clips, inputs.movedim(-1, 1), weight, *geometry
            )
        else:
            clips = cpu_convolution.convolve(clips, weight, bias, *geometry)
        target = clips.movedim(1, -1).contiguous()
    target = target.detach()  # Autograd would forbid in-place operators on a view.
    if residual is not None:
        target += residual
    return target.relu_() if relu else target


def reduce_sample_weight_gradient(
    inputs: Tensor, grad: Tensor, weight: Tensor | None, window: list[int], sample_count: int,
    *, is_depthwise: bool = False,
) -> Tensor:  # fmt: skip
    """Return `reduce_weight_gradient` of the only sample's gradient."""
    assert sample_count == 1
    kernel_size, stride, padding = _split_window(window)
    groups = grad.shape[-1] if is_depthwise else 1
    shape = grad.shape[-1], inputs.shape[-1] // groups, *kernel_size
    gradient = cpu_convolution.compute_weight_gradient(
        grad.movedim(-1, 1), inputs.movedim(-1, 1), torch.Size(shape), stride, padding, groups
    )
    return reduce_weight_gradient(gradient.movedim(1, -1).flatten(1)[None].float(), weight)


def differentiate_epilogue(
    grad: Tensor, activations: Tensor | None, sample_count: int
) -> tuple[Tensor, Tensor]:
    """Return the gradient before the ReLU, and the bias gradient [samples, C]."""
    if activations is not None:
        grad = torch.ops.aten.threshold_backward(grad, activations, 0)
    return grad, grad.view(sample_count, -1, grad.shape[-1]).sum(1).float()


def _split_window(window: list[int]) -> list[Triple]:
    """Return the kernel size, the stride and the padding."""
    return [(window[index], window[index + 4], window[index + 8]) for index in range(3)]
