"""A copy of a network on which one sample's forward and backward pass is fast.

Parameters keep their shapes and roles, so their gradients are those of the original network.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vidinterp.finterp.gradients.cpu_convolution import Conv3d
from vidinterp.finterp.gradients.cpu_linear import Linear
from vidinterp.models.copying import copy_module
from vidinterp.models.torch_utils import register_forward_hooks

_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# A layer applied at so few tokens or pixels costs little arithmetic, so it stays in float32. Among
# them is the head, where half precision would round a logit of 20 to the nearest eighth.
MAX_FLOAT32_POSITIONS = 32
_MAX_UNFUSED_TOKENS = 256


class MixedPrecisionModule(nn.Module):
    """A copy of `network` that computes in `dtype` the layers that are large on `sample`.

    It shares the weights that stay as they are.
    """

    def __init__(self, network: nn.Module, sample: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        positions = _count_positions(network, sample)
        self.network, self.dtype = copy_module(network, share_weights=True), dtype
        layers = {self.network.get_submodule(name): count for name, count in positions.items()}
        volumetric = [layer for layer in layers if isinstance(layer, nn.Conv3d)]
        # On a GPU, channels-last slows depthwise kernels more than it speeds up the others.
        if all(layer.weight.is_cpu or layer.groups == 1 for layer in volumetric):
            for convolution in volumetric:
                convolution.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        for layer, count in layers.items():
            if count > MAX_FLOAT32_POSITIONS:
                layer.to(dtype)

    def forward(self, clips: Tensor) -> Tensor:
        half = None if self.dtype == torch.float32 else self.dtype
        autocast = torch.autocast(clips.device.type, half, bool(half), cache_enabled=False)
        with autocast, _Substitutes():
            return self.network(clips)


@torch.no_grad()
def _count_positions(network: nn.Module, sample: Tensor) -> Counter[str]:
    """Return at how many tokens or pixels each linear or convolutional layer runs."""
    names = {layer: name for name, layer in network.named_modules() if type(layer) in _PRODUCTS}
    positions: Counter[str] = Counter()

    def count_positions(layer: Any, _: Any, output: Tensor) -> None:
        positions[names[layer]] += output.numel() // len(layer.weight)

    with register_forward_hooks(names, count_positions):
        network(sample[None].clone())
    return positions


class _Substitutes(TorchFunctionMode):
    """Sends a few torch functions to the versions below, which choose their own precision."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        substitute = _SUBSTITUTES.get(func) if args else None
        if substitute is None:
            return func(*args, **kwargs or {})
        with torch.autocast(args[0].device.type, enabled=False):
            return substitute(func, *args, **kwargs or {})


def _run_product(func: Any, values: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    return func(values.to(weight.dtype), weight, *args, **kwargs)


def _run_linear(func: Any, values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not values.is_cpu or weight.ndim < 2:
        return _run_product(func, values, weight, bias)
    rows = values.to(weight.dtype).reshape(-1, values.shape[-1])
    return Linear.apply(rows, weight, bias).unflatten(0, (*values.shape[:-1], 1)).squeeze(-2)


def _run_convolution(
    func: Any, clips: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    kernel = tuple(weight.shape[2:])
    ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
    is_tiled = (stride, padding, dilation, groups) == (kernel, zeros, ones, 1)
    if clips.is_cpu and is_tiled and clips.ndim == weight.ndim:
        # Pointwise, or a transformer's first layer: a linear one on windows that do not overlap.
        patches = clips.to(weight.dtype).movedim(1, -1)
        for axis, size in enumerate(kernel * (kernel != ones), 1):
            patches = patches.unfold(axis, size, size)
        return _run_linear(func, patches.flatten(len(kernel) + 1), weight, bias).movedim(-1, 1)
    if clips.is_cpu and 1 < weight.shape[1] < 16 and kernel[-2:] == (1, 1) and stride != ones:
        # In channels-last memory, oneDNN's gradient of such a weight overruns its buffer:
        # https://github.com/uxlfoundation/oneDNN/issues/6035
        clips, weight = (
            part.to(torch.float32, memory_format=torch.contiguous_format)
            for part in (clips, weight)
        )
        bias = None if bias is None else bias.float()
        return func(clips, weight, bias, stride, padding, dilation, groups)
    is_supported = isinstance(stride, tuple) and isinstance(padding, tuple) and dilation == ones
    if not clips.is_cpu or len(kernel) < 3:
        return _run_product(func, clips, weight, bias, stride, padding, dilation, groups)
    if not is_supported:
        # Torch's own backward pass is safe only in float32: see cpu_convolution.py.
        bias = None if bias is None else bias.float()
        return _run_product(func, clips, weight.float(), bias, stride, padding, dilation, groups)
    output = Conv3d.apply(clips.to(weight.dtype), weight, stride, padding, groups)
    return output if bias is None else output + bias[:, None, None, None]


def _run_pooling(func: Any, clips: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return func(clips.float(), *args, **kwargs)  # The CPU has no bfloat16 kernel for it.


def view_or_reshape(tensor: Tensor, *shape: Any, **kwargs: Any) -> Tensor:
    try:
        return tensor.view(*shape, **kwargs)
    except RuntimeError:  # Many networks flatten with view, which fails in channels-last memory.
        return tensor.reshape(*shape, **kwargs)


def _run_attention(
    func: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """On short sequences, the CPU's fused backward pass is several times slower than this."""
    scale = kwargs.get("scale") or query.shape[-1] ** -0.5
    options = [*args, *(option for name, option in kwargs.items() if name != "scale")]
    has_no_options = not any(isinstance(option, Tensor) or option for option in options)
    if query.is_cpu and has_no_options and key.shape[-2] <= _MAX_UNFUSED_TOKENS:
        scores = (query.float() * scale) @ key.float().mT
        return scores.softmax(-1).to(value.dtype) @ value
    with torch.autocast(query.device.type, value.dtype, value.dtype != torch.float32):
        return func(query, key, value, *args, **kwargs)


_SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    Tensor.view: lambda _, *args, **kwargs: view_or_reshape(*args, **kwargs),
    F.linear: _run_linear,
    F.conv1d: _run_convolution,
    F.conv2d: _run_convolution,
    F.conv3d: _run_convolution,
    F.avg_pool3d: _run_pooling,
    F.scaled_dot_product_attention: _run_attention,
}
