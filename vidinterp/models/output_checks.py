"""Detecting probabilities among a network's outputs, by following the operators that it runs."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vidinterp.errors import ModelError

# ATen operators. "exp" covers a softmax or sigmoid that is written out, and exp(log_softmax).
_ACTIVATIONS = {"sigmoid", "hardsigmoid", "_softmax", "_safe_softmax", "exp"}
_SIGNED_OPERATORS = {"log", "log2", "log10", "log1p", "logit", "_log_softmax", "neg", "erfinv"}
_SIGNED_OPERATORS |= {"native_batch_norm", "native_group_norm", "native_layer_norm"}
_SYMMETRIC_ACTIVATIONS = {"tanh", "erf"}
_SELECTIONS = {"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "where", "masked_fill"}


class _Kind(Enum):
    CONSTANT = auto()  # depends on neither the input nor the parameters
    LEARNED = auto()  # depends on the parameters only
    PROBABILITY = auto()  # activations of the input, combined with non-negative constants
    SYMMETRIC = auto()  # a multiple of tanh or erf, which an offset turns into a sigmoid
    UNBOUNDED = auto()  # any other function of the input


class OutputTracer(TorchDispatchMode):
    """Classifies each tensor that is computed from `inputs` while this mode is active.

    The values alone are ambiguous: small logits lie in 0..1 by chance, and sums of probabilities
    do not. Unlike the autograd graph, this mode also follows `no_grad` and `detach`.

    Attributes:
        parameters: The parameters that any operator has read, by `id`.
        uses_half_precision: Whether any operator has returned a 16-bit floating-point tensor.
    """

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.parameters: dict[int, nn.Parameter] = {}
        self.uses_half_precision = False
        # By storage, so that a write through a view reaches its base.
        self._kinds = WeakKeyDictionary({inputs.untyped_storage(): _Kind.UNBOUNDED})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_")
        operands = _list_tensors([args[name == "copy" :], kwargs])
        for tensor in operands:
            if isinstance(tensor, nn.Parameter) and tensor.untyped_storage() not in self._kinds:
                self.parameters[id(tensor)] = tensor
                self._kinds[tensor.untyped_storage()] = _Kind.LEARNED
        if func.is_view:
            return result
        kind = self._infer_kind(name, args, operands)
        for tensor in _list_tensors(result):
            self.uses_half_precision |= tensor.dtype in (torch.float16, torch.bfloat16)
            storage = tensor.untyped_storage()
            if func._schema.is_mutable and tensor.nbytes < storage.nbytes():
                previous = self._kinds.get(storage, _Kind.CONSTANT)
                self._kinds[storage] = max(kind, previous, key=lambda each: each.value)
            else:
                self._kinds[storage] = kind
        return result

    def is_probability(self, output: Tensor) -> bool:
        """Return whether `output` holds probabilities, even if averaged, scaled or selected."""
        if self._get_kind(output) is not _Kind.PROBABILITY:
            return False
        return bool(output.min() >= -output.max() / 3)  # Bicubic resizing overshoots below 0.

    def _get_kind(self, tensor: Tensor) -> _Kind:
        return self._kinds.get(tensor.untyped_storage(), _Kind.CONSTANT)

    def _infer_kind(self, name: str, args: Any, operands: list[Tensor]) -> _Kind:
        if name.startswith("new_") or name.endswith("_like"):
            return _Kind.CONSTANT
        kinds = [self._get_kind(tensor) for tensor in operands]
        if set(kinds) <= {_Kind.CONSTANT, _Kind.LEARNED}:
            is_learned = _Kind.LEARNED in kinds and name not in _ACTIVATIONS
            return _Kind.LEARNED if is_learned else _Kind.CONSTANT
        bounds = (*args[1:], 1)[:2] if name == "hardtanh" else args[1:]  # Defaults are omitted.
        if name in _ACTIVATIONS or (name in ("clamp", "hardtanh") and _is_unit_interval(bounds)):
            return _Kind.PROBABILITY
        if name in _SYMMETRIC_ACTIVATIONS:
            return _Kind.SYMMETRIC
        if _Kind.SYMMETRIC in kinds:
            is_affine = kinds.count(_Kind.CONSTANT) == len(kinds) - 1
            if is_affine and name in ("mul", "div"):
                return _Kind.SYMMETRIC
            return _Kind.PROBABILITY if is_affine and name in ("add", "rsub") else _Kind.UNBOUNDED
        # Integer and boolean operands are indices and masks, which only select values.
        values = [(t, k) for t, k in zip(operands, kinds, strict=True) if t.is_floating_point()]
        kinds = [kind for _, kind in values]
        if _Kind.UNBOUNDED in kinds or _Kind.PROBABILITY not in kinds or name in _SIGNED_OPERATORS:
            return _Kind.UNBOUNDED
        if name in _SELECTIONS:
            return _Kind.PROBABILITY
        if name == "sub" and kinds[0] is _Kind.PROBABILITY:
            return _Kind.UNBOUNDED
        # A learned factor scales probabilities. Any other use of weights is a layer on top of them.
        if _Kind.LEARNED in kinds and name not in ("mul", "div"):
            return _Kind.UNBOUNDED
        constants = [tensor for tensor, kind in values if kind is not _Kind.PROBABILITY]
        constants += args[1:2] if name in ("add", "mul", "div") else []
        is_signed = any(torch.as_tensor(constant).lt(0).any() for constant in constants)
        return _Kind.UNBOUNDED if is_signed else _Kind.PROBABILITY


def check_logits(outputs: Iterable[Tensor], name: str, tracer: OutputTracer | None = None) -> None:
    """Raise `ModelError` if one of `outputs` of the network `name` holds probabilities.

    Without the `tracer` of their forward pass, only rows [N, classes] that sum to 1 are detected.
    """
    for output in outputs:
        if _is_normalized(output) or (tracer is not None and tracer.is_probability(output)):
            raise ModelError(
                f"{name} returns probabilities, not logits. Remove its last softmax or sigmoid "
                "(in pytorchvideo: head_activation=None), or return the logarithm of its softmax "
                "scores and torch.logit of its sigmoid scores."
            )


def _is_normalized(output: Tensor) -> bool:
    if output.ndim != 2 or output.shape[1] < 2 or not output.is_floating_point():
        return False
    tolerance = max(1e-4, torch.finfo(output.dtype).eps)
    return bool((output >= 0).all() and ((output.float().sum(1) - 1).abs() < tolerance).all())


def _is_unit_interval(bounds: Any) -> bool:
    if len(bounds) != 2 or not all(isinstance(bound, int | float) for bound in bounds):
        return False
    return bool(0 <= bounds[0] < 0.01 and 0.99 < bounds[1] <= 1)


def _list_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors in `tree` that have a storage."""
    return [t for t in tree_leaves(tree) if isinstance(t, Tensor) and t.layout == torch.strided]
