"""Layers on a batch [samples, ...] whose backward pass yields each sample's gradient norms.

A layer's parameters are constants to autograd. It takes a `norms` tensor [samples] instead, and
returns the sum of its parameters' gradient norms as the gradient of that tensor. Autograd then adds
up the layers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vidinterp.finterp.gradients.kernels import cpu
from vidinterp.finterp.gradients.kernels.dense import convolve_dense, reduce_dense_weight_gradient
from vidinterp.finterp.gradients.kernels.depthwise import (
    convolve_depthwise,
    reduce_depthwise_weight_gradient,
)
from vidinterp.finterp.gradients.kernels.epilogue import differentiate_epilogue
from vidinterp.finterp.gradients.kernels.geometry import POINTWISE
from vidinterp.finterp.gradients.kernels.pooling import apply_max_pool_or_gradient

type Backend = Literal["triton", "cpu"]  # The latter has only convolutions, for one sample.


class _Kernels(NamedTuple):
    """A convolution's functions, and which passes read the weight as [C, taps, output channels]."""

    convolve: Callable[..., Tensor]
    reduce_weight_gradient: Callable[..., Tensor]
    differentiate_epilogue: Callable[..., tuple[Tensor, Tensor]]
    transposes_forward_weight: bool = False
    transposes_backward_weight: bool = False


# By backend, and by whether the layer is depthwise.
_KERNELS = {
    ("triton", False): _Kernels(
        convolve_dense, reduce_dense_weight_gradient, differentiate_epilogue,
        transposes_backward_weight=True,
    ),
    ("triton", True): _Kernels(
        convolve_depthwise, reduce_depthwise_weight_gradient, differentiate_epilogue,
        transposes_forward_weight=True, transposes_backward_weight=True,
    ),
    ("cpu", False): _Kernels(
        cpu.convolve, cpu.reduce_sample_weight_gradient, cpu.differentiate_epilogue
    ),
    ("cpu", True): _Kernels(
        partial(cpu.convolve, is_depthwise=True),
        partial(cpu.reduce_sample_weight_gradient, is_depthwise=True), cpu.differentiate_epilogue,
    ),
}  # fmt: skip


class BatchNorm(NamedTuple):
    """An eval-mode BatchNorm: (x − mean) · inverse_std · weight + bias."""

    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    inverse_std: Tensor


class Convolution:
    """relu(batch_norm(convolution(x)) + residual) in one kernel. Each later step is optional.

    With s = γ/σ, the folded layer has W' = sW and b' = β + s(b − μ). The original parameters'
    gradients are dW = s·dW', db = s·db', dβ = db' and dγ = (⟨dW', W⟩ + (b − μ)·db')/σ.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, window: list[int], is_depthwise: bool,
        batch_norm: BatchNorm | None, has_relu: bool, dtype: torch.dtype, backend: Backend,
    ) -> None:  # fmt: skip
        self.window, self.batch_norm, self.has_relu = window, batch_norm, has_relu
        self.has_bias, self.dtype = bias is not None, dtype
        self.kernels = kernels = _KERNELS[backend, is_depthwise]

        weight = _to_channels_last(weight[None])
        # Tensor cores cannot read 3 channels at a time, so a stem's width taps become channels.
        self.width_window = None
        if (
            backend == "triton"
            and not is_depthwise
            and weight.shape[-1] < 8
            and weight.shape[-2] > 1
        ):
            self.window, self.width_window = window[:8] + POINTWISE, window[8:]
            weight = _pad_channels(weight.flatten(-2))
        self.weight = weight.reshape(len(weight), -1, weight.shape[-1]).contiguous()

        self.scale = weight.new_ones(len(weight))
        self.centered_bias = torch.zeros_like(self.scale) if bias is None else bias
        self.folded_bias = bias
        if batch_norm:
            self.scale = batch_norm.inverse_std * _get_or_default(batch_norm.weight, 1.0)
            self.centered_bias = self.centered_bias - batch_norm.mean
            shift = _get_or_default(batch_norm.bias, 0.0)
            self.folded_bias = self.scale * self.centered_bias + shift
        folded = (self.weight * self.scale[:, None, None]).to(dtype)
        self.forward_weight, self.backward_weight = (
            folded.transpose(0, 2).contiguous() if is_transposed else folded
            for is_transposed in (
                kernels.transposes_forward_weight,
                kernels.transposes_backward_weight,
            )
        )

    def __call__(self, norms: Tensor, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        source = _to_channels_last(inputs.to(self.dtype))
        if self.width_window:
            kernel_size, stride, padding, dilation = self.width_window
            source = F.pad(source, (0, 0, padding, padding))
            windows = source.unfold(3, dilation * (kernel_size - 1) + 1, stride)[..., ::dilation]
            source = _pad_channels(windows.mT.flatten(-2))
        if residual is not None:
            residual = _to_channels_last(residual).contiguous()
        target = _ConvolutionFunction.apply(self, norms, source.contiguous(), residual)
        return _from_channels_last(target, inputs)

    def sum_norms(self, source: Tensor, grad: Tensor, bias_grad: Tensor) -> Tensor:
        """Return the summed gradient norms [samples] of the original parameters."""
        batch_norm = self.batch_norm
        weight = self.weight if batch_norm and batch_norm.weight is not None else None
        sums = self.kernels.reduce_weight_gradient(
            source, grad, weight, self.window, len(bias_grad)
        )
        gradients = [sums[:, 0].sqrt() * self.scale]
        if self.has_bias:
            gradients.append(bias_grad * self.scale)
        if batch_norm and batch_norm.weight is not None:
            products = torch.addcmul(sums[:, 1], self.centered_bias, bias_grad)
            gradients.append(products * batch_norm.inverse_std)
        if batch_norm and batch_norm.bias is not None:
            gradients.append(bias_grad)
        return torch.stack(gradients).norm(dim=-1).sum(0)


class _ConvolutionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: Convolution, norms: Tensor, source: Tensor, residual: Tensor | None
    ) -> Tensor:
        ctx.layer, ctx.sample_count, ctx.input_size = layer, len(norms), source.shape[1:4]
        target = layer.kernels.convolve(
            source, layer.forward_weight, layer.folded_bias, residual, ctx.input_size,
            layer.window, False, layer.has_relu,
        )  # fmt: skip
        ctx.save_for_backward(source, target if layer.has_relu else None)
        return target

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, (source, activations), grad = ctx.layer, ctx.saved_tensors, grad.contiguous()
        masked_grad, bias_grad = layer.kernels.differentiate_epilogue(
            grad, activations, ctx.sample_count
        )
        grad, source_grad = masked_grad if layer.has_relu else grad, None
        if ctx.needs_input_grad[2]:
            source_grad = layer.kernels.convolve(
                grad, layer.backward_weight, None, None, ctx.input_size, layer.window, True, False
            )
        residual_grad = grad if ctx.needs_input_grad[3] else None
        return None, layer.sum_norms(source, grad, bias_grad), source_grad, residual_grad


class Linear:
    """A linear layer. Its weight gradient BᵀA (inputs A, output gradients B) is not stored."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, has_few_rows: bool, dtype: torch.dtype
    ) -> None:
        self.weight, self.bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        self.has_few_rows, self.dtype = has_few_rows, dtype

    def __call__(self, norms: Tensor, inputs: Tensor) -> Tensor:
        rows = inputs.to(self.dtype).reshape(-1, inputs.shape[-1]).contiguous()
        return _LinearFunction.apply(self, norms, rows).view(*inputs.shape[:-1], -1)

    def sum_norms(self, rows: Tensor, grad: Tensor, sample_count: int) -> Tensor:
        if self.has_few_rows:  # ‖BᵀA‖² = ⟨AAᵀ, BBᵀ⟩
            a, b = rows.unflatten(0, (sample_count, -1)), grad.unflatten(0, (sample_count, -1))
            squares, bias_grad = ((a @ a.mT) * (b @ b.mT)).sum((1, 2)).clamp(min=0), b.sum(1)
        else:
            rows, grad = rows[:, None, None, None], grad[:, None, None, None]
            sums = reduce_dense_weight_gradient(rows, grad, None, POINTWISE * 3, sample_count)
            squares = sums[:, 0].sum(1)
            if self.bias is not None:
                _, bias_grad = differentiate_epilogue(grad, None, sample_count)
        return squares.sqrt() if self.bias is None else squares.sqrt() + bias_grad.norm(dim=1)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Linear, norms: Tensor, rows: Tensor) -> Tensor:
        ctx.layer, ctx.sample_count = layer, len(norms)
        ctx.save_for_backward(rows)
        return F.linear(rows, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, grad = ctx.layer, grad.contiguous()
        rows_grad = grad @ layer.weight if ctx.needs_input_grad[2] else None
        return None, layer.sum_norms(*ctx.saved_tensors, grad, ctx.sample_count), rows_grad


@dataclass
class MaxPool:
    window: list[int]

    def __call__(self, norms: Tensor, inputs: Tensor) -> Tensor:
        source = _to_channels_last(inputs).contiguous()
        return _from_channels_last(_MaxPoolFunction.apply(source, self.window), inputs)


class _MaxPoolFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, window: list[int]) -> Tensor:
        ctx.geometry = source.shape[1:4], window
        target, argmax_taps = apply_max_pool_or_gradient(source, None, *ctx.geometry)
        ctx.save_for_backward(argmax_taps)
        return target

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return apply_max_pool_or_gradient(grad.contiguous(), *ctx.saved_tensors, *ctx.geometry)[
            0
        ], None


def _to_channels_last(batch: Tensor) -> Tensor:
    """Rearrange [samples, N, C, *size] as [samples · N, T, H, W, C]. Missing axes have size 1."""
    size = (1, 1, *batch.shape[3:])[-3:]
    return batch.movedim(2, -1).reshape(math.prod(batch.shape[:2]), *size, batch.shape[2])


def _from_channels_last(target: Tensor, inputs: Tensor) -> Tensor:
    return target.view(*inputs.shape[:2], *target.shape[2 - inputs.ndim :]).movedim(-1, 2)


def _pad_channels(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, -tensor.shape[-1] % 8))


def _get_or_default(tensor: Tensor | None, default: float) -> Tensor | float:
    return default if tensor is None else tensor
