"""Tracing one sample's forward pass to a graph, and replacing its layers by those of `layers`.

The graph shows every use of each value and parameter. A layer is replaced, and a BatchNorm folded,
only where no other node reads what the replacement hides.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from vidinterp.finterp.gradients import layers
from vidinterp.finterp.gradients.kernels.depthwise import MAX_SPATIAL_TAP_COUNT
from vidinterp.finterp.gradients.kernels.geometry import POINTWISE
from vidinterp.finterp.gradients.kernels.pooling import MAX_TAP_COUNT
from vidinterp.finterp.gradients.mixed_precision import MAX_FLOAT32_POSITIONS
from vidinterp.models.validation import list_autograd_nodes

aten = torch.ops.aten
CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv3d}
_POOL_AXIS_COUNTS = {aten.max_pool2d: 2, aten.max_pool3d: 3}
# The graph would hold the first sample's values as constants, or omit the hook.
_UNTRACEABLE = {
    getattr(Tensor, name): name for name in ("tolist", "numpy", "__array__", "register_hook")
} | {Tensor.data.__get__: "data"}  # type: ignore[attr-defined]


def trace_module(module: nn.Module, sample: Tensor) -> fx.GraphModule:
    """Return the graph of `module` on a batch that holds only `sample`.

    Each tensor of the module has one `get_attr` node, with the tensor in `meta["tensor"]`.

    Raises:
        RuntimeError: If the forward pass reads a tensor's value in Python, or the backward pass
            has a step of its own, which the graph would omit.
    """

    def run_module(batch: Tensor) -> Tensor:
        with _TraceabilityCheckMode():
            logits = module(batch)
        _check_no_custom_backward(logits)
        return logits

    traced = make_fx(run_module, pre_dispatch=True)(sample[None].clone())
    first_nodes: dict[Tensor, fx.Node] = {}
    for node in traced.graph.find_nodes(op="get_attr"):
        node.meta["tensor"] = getattr(traced, node.target)
        if (first_node := first_nodes.setdefault(node.meta["tensor"], node)) is not node:
            node.replace_all_uses_with(first_node)
            traced.graph.erase_node(node)
    return traced


class _TraceabilityCheckMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _UNTRACEABLE:
            raise RuntimeError(f"the forward pass uses Tensor.{_UNTRACEABLE[func]}")
        return func(*args, **kwargs or {})


def _check_no_custom_backward(logits: Tensor) -> None:
    for node in list_autograd_nodes([logits]):
        if isinstance(node, BackwardCFunction):
            raise RuntimeError(f"{type(node).__name__} is a custom backward function")


@torch.no_grad()
def replace_layers(graph: fx.Graph, dtype: torch.dtype, backend: layers.Backend | None) -> None:
    """Give the nodes that `layers` can compute a `meta["layer"]`, and that layer's inputs."""
    for node in graph.find_nodes(op="get_attr"):
        next(iter(graph.nodes)).append(node)  # So that no such node separates adjacent operators.
    for node in list(graph.nodes):
        if get_operator(node) is aten.linear:
            _replace_linear(node, dtype, backend == "triton")
        elif backend and get_operator(node) in CONVOLUTIONS:
            _replace_convolution(node, dtype, backend)
        elif backend == "triton" and get_operator(node) in _POOL_AXIS_COUNTS:
            _replace_max_pool(node)
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)


def get_operator(node: fx.Node) -> Any:
    """Return the ATen operator that `node` calls, or None."""
    return None if "layer" in node.meta else getattr(node.target, "overloadpacket", None)


def get_arguments(node: Any) -> dict[str, Any]:
    """Return the arguments of an ATen node by name, defaults included."""
    schema = node.target._schema.arguments
    positional = zip((argument.name for argument in schema), node.args, strict=False)
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(positional) | node.kwargs


def get_shape(node: fx.Node) -> torch.Size:
    return node.meta["tensor" if node.op == "get_attr" else "val"].shape


def has_few_positions(node: fx.Node) -> bool:
    """Return whether a product has so few tokens or pixels that float32 costs little."""
    shape, channel_axis = get_shape(node), 1 if get_operator(node) in CONVOLUTIONS else -1
    return shape.numel() <= MAX_FLOAT32_POSITIONS * shape[channel_axis]


def _replace_linear(node: fx.Node, dtype: torch.dtype, use_kernels: bool) -> None:
    arguments, has_few_rows = get_arguments(node), has_few_positions(node)
    is_matrix = len(get_shape(arguments["weight"])) == 2
    if is_matrix and _owns_parameters(node) and (has_few_rows or use_kernels):
        weight, bias = _get_tensors(arguments, "weight", "bias")
        layer = layers.Linear(weight, bias, has_few_rows, torch.float32 if has_few_rows else dtype)
        _set_layer([node], layer, arguments["input"])


def _replace_convolution(node: fx.Node, dtype: torch.dtype, backend: layers.Backend) -> None:
    arguments = get_arguments(node)
    if not _owns_parameters(node):
        return
    weight, bias = _get_tensors(arguments, "weight", "bias")
    window = _get_window(arguments, list(weight.shape[2:]))
    is_depthwise = arguments["groups"] > 1
    if not window or len(get_shape(node)) != weight.ndim:
        return
    if is_depthwise and weight.shape[:2] != (arguments["groups"], 1):
        return
    if is_depthwise and window[4] * window[8] > MAX_SPATIAL_TAP_COUNT:
        return
    if backend == "cpu" and max(window[3::4]) > 1:  # dilated
        return

    chain, inputs, batch_norm = [node], [arguments["input"]], None
    if (user := _get_only_user(node, aten.batch_norm)) and (batch_norm := _read_batch_norm(user)):
        chain.append(user)
    if (user := _get_only_user(chain[-1], aten.add, aten.add_)) and (
        residual := _get_residual(user, chain[-1])
    ):
        chain.append(user)
        inputs.append(residual)
    # The layer runs at the last node, and a node before that one could overwrite the residual.
    relu = _get_only_user(chain[-1], aten.relu, aten.relu_)
    if relu and (len(inputs) == 1 or chain[-1].next is relu):
        chain.append(relu)
    dtype = torch.float32 if has_few_positions(node) else dtype
    has_relu = chain[-1] is relu
    layer = layers.Convolution(
        weight, bias, window, is_depthwise, batch_norm, has_relu, dtype, backend
    )
    _set_layer(chain, layer, *inputs)


def _replace_max_pool(node: fx.Node) -> None:
    arguments, axis_count = get_arguments(node), _POOL_AXIS_COUNTS[get_operator(node)]
    kernel_size = _broadcast(arguments["kernel_size"], axis_count)
    window = _get_window(arguments, kernel_size)
    is_supported = not arguments["ceil_mode"] and math.prod(kernel_size) <= MAX_TAP_COUNT
    if window and is_supported and len(get_shape(node)) == axis_count + 2:
        _set_layer([node], layers.MaxPool(window), arguments["self"])


def _get_window(arguments: dict[str, Any], kernel_size: list[int]) -> list[int] | None:
    """Return the `window` of `create_axes`, or None if the padding is asymmetric."""
    axis_count, padding = len(kernel_size), arguments["padding"]
    stride = _broadcast(arguments["stride"] or kernel_size, axis_count)
    dilation = _broadcast(arguments["dilation"], axis_count)
    if isinstance(padding, str):
        spans = [step * (size - 1) for step, size in zip(dilation, kernel_size, strict=True)]
        if padding == "same" and any(span % 2 for span in spans):
            return None
        padding = [span // 2 if padding == "same" else 0 for span in spans]
    axes = zip(kernel_size, stride, _broadcast(padding, axis_count), dilation, strict=True)
    return POINTWISE * (3 - axis_count) + [value for axis in axes for value in axis]


def _broadcast(values: list[int], length: int) -> list[int]:
    return list(values) * (length // len(values))


def _read_batch_norm(node: fx.Node) -> layers.BatchNorm | None:
    """Return the BatchNorm of `node` if it uses fixed statistics and parameters of its own."""
    arguments = get_arguments(node)
    statistics = arguments["running_mean"], arguments["running_var"]
    if arguments["training"] or not _owns_parameters(node):
        return None
    if any(value.op != "get_attr" or value.meta["tensor"].requires_grad for value in statistics):
        return None
    *tensors, variance = _get_tensors(arguments, "weight", "bias", "running_mean", "running_var")
    return layers.BatchNorm._make([*tensors, torch.rsqrt(variance + arguments["eps"])])


def _get_residual(addition: fx.Node, summand: fx.Node) -> fx.Node | None:
    """Return what `addition` adds to `summand`, if that has the same shape and is not changed."""
    others = [node for node in addition.all_input_nodes if node is not summand]
    overwrites_other = get_operator(addition) is aten.add_ and addition.args[0] is not summand
    if len(others) != 1 or overwrites_other or get_arguments(addition)["alpha"] != 1:
        return None
    return others[0] if get_shape(others[0]) == get_shape(summand) else None


def _owns_parameters(node: fx.Node) -> bool:
    """Return whether the weight and bias of `node` are parameters that nothing else uses."""
    arguments = get_arguments(node)
    return all(
        isinstance(value.meta.get("tensor"), nn.Parameter)
        and len(value.users) == 1
        and sum(value is argument for argument in arguments.values()) == 1
        for value in (arguments["weight"], arguments["bias"])
        if value is not None
    )


def _get_tensors(arguments: dict[str, Any], *names: str) -> list[Any]:
    return [arguments[name] and arguments[name].meta["tensor"].detach() for name in names]


def _get_only_user(node: fx.Node, *operators: Any) -> fx.Node | None:
    users = list(node.users)
    return users[0] if len(users) == 1 and get_operator(users[0]) in operators else None


def _set_layer(chain: list[fx.Node], layer: Callable[..., Tensor], *inputs: fx.Node) -> None:
    """Make the last node of `chain` compute all of it, by `layer` on `inputs`."""
    last = chain[-1]
    last.meta["layer"], last.args, last.kwargs = layer, inputs, {}
    for node in reversed(chain[:-1]):
        node.graph.erase_node(node)
    source: Any = inputs[0]
    if get_operator(source) is aten.contiguous and source.next is last and len(source.users) == 1:
        source.replace_all_uses_with(source.args[0])  # The layer chooses its own memory layout.
        source.graph.erase_node(source)
