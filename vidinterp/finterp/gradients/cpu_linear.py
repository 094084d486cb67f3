"""The norms of gradients on a CPU, where writing them all out costs as much as computing them.

A linear layer's is often not formed at all. With inputs A [n, in] and output gradients B [n, out]
it is BᵀA, and ‖BᵀA‖² = ⟨AAᵀ, BBᵀ⟩, which is less work when the layer is wide and n is small.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

type Norms = dict[Tensor, Tensor]
type Uses = list[tuple[Tensor, Tensor]]  # A and B, for each time that a weight was applied

_uses: ContextVar[dict[Tensor, Uses]] = ContextVar("uses")


@contextmanager
def record_gradient_norms(parameters: Iterable[Tensor]) -> Iterator[Norms]:
    """Record each gradient's norm during one call of `autograd.grad`, and free the gradient.

    What that call returns for a parameter with a norm is only a placeholder.
    """
    norms: Norms = {}
    uses: dict[Tensor, Uses] = {parameter: [] for parameter in parameters}

    def record_norm(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
        if linear_uses := uses.pop(parameter):
            norms[parameter] = _compute_factored_norm(linear_uses, gradient)
        elif gradient is not None:
            norms[parameter] = gradient.to_dense().norm()
        if gradient is None or gradient.is_sparse:
            return None
        return gradient.new_zeros(()).expand_as(gradient)

    with ExitStack() as stack:
        for parameter in uses:
            stack.enter_context(parameter.register_hook(partial(record_norm, parameter)))
        stack.callback(_uses.reset, _uses.set(uses))
        yield norms


class Linear(torch.autograd.Function):
    """`F.linear` on rows [n, in], with a weight [out, ...] of `in` values for each output."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return F.linear(rows, weight.flatten(1), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        needs_rows, needs_weight, needs_bias = ctx.needs_input_grad
        # A weight that is computed from parameters is not among them, and passes its gradient on.
        if needs_weight and weight in _uses.get({}):
            _uses.get()[weight].append((rows, grad))
            needs_weight = False
        return (
            grad @ weight.flatten(1) if needs_rows else None,
            (grad.T @ rows).view(weight.shape) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )


def _compute_factored_norm(uses: Uses, other_gradient: Tensor | None) -> Tensor:
    """Return the norm of BᵀA over all `uses`, plus `other_gradient` from other operators."""
    a, b = uses[0] if len(uses) == 1 else map(torch.cat, zip(*uses, strict=True))
    (row_count, inputs), outputs = a.shape, b.shape[1]
    if other_gradient is not None:
        return (b.T @ a + other_gradient.to_dense().flatten(1)).norm()
    if 3 * row_count * (inputs + outputs) > 4 * inputs * outputs:
        return (b.T @ a).norm()

    def compute_block(i: slice, j: slice) -> Tensor:
        return ((a[i] @ a[j].T).float() * (b[i] @ b[j].T)).sum()

    # Both products are symmetric, so three of their four quarters are enough.
    top, bottom = slice(row_count // 2), slice(row_count // 2, row_count)
    return (
        (compute_block(top, top) + 2 * compute_block(top, bottom) + compute_block(bottom, bottom))
        .clamp(min=0)
        .sqrt()
    )
