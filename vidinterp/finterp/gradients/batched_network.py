"""Running the graph of one sample on a batch, with one backward pass for all samples' norms.

Every value that depends on the input or on a parameter gets a new first axis, over which `vmap`
maps each node. No existing axis is treated as the batch axis. A parameter that no
replaced layer holds is expanded along that axis too, which keeps its gradients apart.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from vidinterp.finterp.gradients.layers import Backend
from vidinterp.finterp.gradients.mixed_precision import view_or_reshape
from vidinterp.finterp.gradients.reference import compute_logit_gradient
from vidinterp.finterp.gradients.tracing import (
    CONVOLUTIONS,
    aten,
    get_arguments,
    get_operator,
    get_shape,
    has_few_positions,
    replace_layers,
    trace_module,
)

_PRODUCTS = {aten.linear, aten.matmul, aten.bmm, aten.scaled_dot_product_attention, *CONVOLUTIONS}
_OVERFLOWING = {aten.exp, aten.pow, aten.square, aten.sum, aten.var, aten.linalg_vector_norm}
_FLOAT32_ONLY = {*_OVERFLOWING, aten.avg_pool3d}  # A CPU has no bfloat16 kernel for the last.


class BatchedNetwork:
    """`module` as a function of a batch. Its large products are computed in `dtype`.

    Attributes:
        gradient_scale: What the unit gradient at the logits is multiplied by for the backward pass.
        sample_bytes: An upper estimate of the memory that each sample of a batch takes.
    """

    def __init__(
        self, module: nn.Module, sample: Tensor, dtype: torch.dtype, backend: Backend | None
    ) -> None:
        self.traced, self.dtype = trace_module(module, sample), dtype
        replace_layers(self.traced.graph, dtype, backend)
        self.gradient_scale = torch.ones((), device=sample.device)
        values = [node.meta.get("tensor", node.meta.get("val")) for node in self.traced.graph.nodes]
        self.sample_bytes = sum(
            value.nbytes for value in tree_leaves(values) if torch.is_tensor(value)
        )

    def __call__(self, samples: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        """Return each sample's logits, the two factors of its G, and the class that G is for.

        The factors are G of a unit gradient at the logits, and that gradient's length. A target
        of −1 stands for the predicted class.
        """
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            logits, leaves = self.run_forward(samples)
            targets = torch.where(targets < 0, logits.argmax(-1), targets)
            direction, length = compute_logit_gradient(logits.detach(), targets)
            total = sum_gradient_norms(logits, leaves, direction * self.gradient_scale)
        return logits.detach(), total / self.gradient_scale, length, targets

    def run_forward(self, samples: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the logits, and the tensors [samples, ...] whose gradients' norms sum to G."""
        interpreter = _BatchInterpreter(self.traced, self.dtype, samples)
        logits = interpreter.run(samples.clone()[:, None])[:, 0].float()
        # The gradient of `norms` has one value for each sample, which is its own norm.
        return logits, [interpreter.norms, *interpreter.parameters]


def sum_gradient_norms(
    logits: Tensor, leaves: list[Tensor], direction: Tensor, *, retain_graph: bool = False
) -> Tensor:
    """Return each sample's sum over `leaves`, given the gradient `direction` at the `logits`."""
    # Kernel compilation and tracing follow only the calling thread.
    with torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(logits, leaves, direction, retain_graph, allow_unused=True)
    norms = [g.reshape(len(logits), -1).norm(dim=1) for g in gradients if g is not None]
    return torch.stack(norms).double().sum(0)


class _BatchInterpreter(fx.Interpreter):
    def __init__(self, traced: fx.GraphModule, dtype: torch.dtype, samples: Tensor) -> None:
        super().__init__(traced)
        self.extra_traceback = False
        self.dtype, self.sample_count = dtype, len(samples)
        self.norms = torch.zeros(len(samples), device=samples.device, requires_grad=True)
        self.parameters: list[Tensor] = []
        self.batched_nodes = set(traced.graph.find_nodes(op="placeholder"))

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "get_attr" and isinstance(tensor := node.meta["tensor"], nn.Parameter):
            self.batched_nodes.add(node)
            self.parameters.append(self._expand(tensor.detach()).requires_grad_())
            return self.parameters[-1]
        if node.op != "call_function":
            return super().run_node(node)
        if layer := node.meta.get("layer"):
            inputs = [self._get_batch(source, layer) for source in node.args]
            self.batched_nodes.add(node)
            return layer(self.norms, *inputs)

        values = self._cast_inputs(node)
        batch = {source: value for source, value in values.items() if source in self.batched_nodes}
        if not batch:
            return _call_node(node, values)
        self.batched_nodes.add(node)
        if len(batch) == len(values) and _is_unmasked_attention(node):
            # It is independent along its first axis by definition, so the fused kernels apply.
            merged = {source: value.flatten(0, 1) for source, value in batch.items()}
            return _call_node(node, merged).unflatten(0, (self.sample_count, -1))

        def call_on_sample(*sample_values: Any) -> Any:
            return _call_node(node, values | dict(zip(batch, sample_values, strict=True)))

        if self.sample_count == 1:  # vmap's reshapes would lose the channels-last layout.
            inputs = tree_map_only(Tensor, lambda value: value.squeeze(0), list(batch.values()))
            return tree_map_only(Tensor, lambda value: value[None], call_on_sample(*inputs))
        return torch.vmap(call_on_sample)(*batch.values())

    def _expand(self, tensor: Tensor) -> Tensor:
        return tensor.expand(self.sample_count, *tensor.shape)

    def _get_batch(self, node: Any, layer: Any) -> Tensor:
        if node not in self.batched_nodes:
            return self._expand(self.env[node])
        if len(node.users) > 1 and all("layer" in user.meta for user in node.users):
            # Query, key and value layers share one conversion, and sum their gradients before it.
            dtypes = {getattr(user.meta["layer"], "dtype", None) for user in node.users}
            if dtypes == {self.dtype}:
                self.env[node] = self.env[node].to(self.dtype)
        return self.env[node]

    def _cast_inputs(self, node: Any) -> dict[fx.Node, Any]:
        """Return the values that `node` reads, in the precision that it runs in."""
        values = {source: self.env[source] for source in node.all_input_nodes}
        operator = get_operator(node)
        floats = [value for value in tree_leaves(list(values.values())) if _is_float(value)]
        is_mixed = len({value.dtype for value in floats}) > 1
        if operator is None or node.target._schema.is_mutable:
            return values
        if operator in _PRODUCTS:
            dtype = torch.float32 if has_few_positions(node) else self.dtype
        elif operator is aten.mul and is_mixed:  # A small gate must not widen a large map.
            dtype = max(floats, key=lambda value: (value.numel(), value.element_size())).dtype
        elif operator in _FLOAT32_ONLY or (is_mixed and operator not in _MIXED_PRECISION):
            dtype = torch.float32
        else:
            return values
        convert = partial(_convert, dtype=dtype)
        return {source: tree_map_only(Tensor, convert, value) for source, value in values.items()}


def _is_unmasked_attention(node: fx.Node) -> bool:
    if get_operator(node) is not aten.scaled_dot_product_attention:
        return False
    leading_shapes = {get_shape(source)[:-3] for source in node.all_input_nodes}
    return get_arguments(node)["attn_mask"] is None and [*map(len, leading_shapes)] == [1]


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64


def _convert(value: Tensor, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if _is_float(value) else value


def _call_node(node: Any, values: dict[fx.Node, Any]) -> Any:
    arguments, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return _SUBSTITUTES.get(node.target, node.target)(*arguments, **keywords)


def _normalize_layer(
    inputs: Tensor, shape: list[int], weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5, *_: Any,
) -> Tensor:  # fmt: skip
    return _scale_and_shift(F.layer_norm(inputs, shape, eps=eps), weight, bias)


def _normalize_batch(
    inputs: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor,
    training: bool, momentum: float, eps: float, *_: Any,
) -> Tensor:  # fmt: skip
    if training:
        return F.batch_norm(inputs.float(), mean, variance, weight, bias, True, momentum, eps)
    scale = _scale_and_shift(torch.rsqrt(variance + eps), weight, None)
    shift = _scale_and_shift(-mean, scale, bias)
    return torch.addcmul(shift, inputs.movedim(1, -1), scale).movedim(-1, 1)


def _embed(
    weight: Tensor, indices: Tensor, padding_index: int = -1, scale_by_count: bool = False, *_: Any
) -> Tensor:
    """`vmap` joins the samples' tables, after which only the first has its padding index."""
    if scale_by_count:
        raise RuntimeError("an embedding scales its gradient by frequency")
    vectors = F.embedding(indices, weight)
    return torch.where((indices == padding_index)[..., None], vectors.detach(), vectors)


def _scale_and_shift(values: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    values = values if scale is None else values * scale
    return values if shift is None else values + shift


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.view.default: view_or_reshape,
    aten.embedding.default: _embed,
    aten.layer_norm.default: _normalize_layer,
    aten.batch_norm.default: _normalize_batch,
}
# These promote their operands themselves, without a converted copy.
_MIXED_PRECISION = {aten.add, aten.sub, aten.div, aten.layer_norm, aten.batch_norm}
