"""G by plain autograd: the sum over parameter tensors of the cross-entropy gradient's norm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vidinterp.finterp.gradients.cpu_linear import Norms, record_gradient_norms


class Measurement(NamedTuple):
    """One sample's float32 logits [classes], and its G for one or more target classes."""

    logits: np.ndarray
    norms: dict[int, float]

    @property
    def predicted(self) -> int:
        return int(self.logits.argmax())

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.logits).all()) and all(map(math.isfinite, self.norms.values()))


def compute_logit_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return softmax(logits) − onehot(targets) as float32 unit vectors and float64 lengths.

    The target's entry is minus the sum of the others, since p − 1 cancels to nothing for a
    confident model. A unit vector keeps the backward pass in the range of half precision.
    """
    gradient = logits.double().softmax(-1).scatter(-1, targets[..., None], 0.0)
    others = gradient.sum(-1, keepdim=True)
    gradient = gradient / torch.where(others > 0, others, 1)  # Before squaring could underflow.
    gradient = gradient.scatter(-1, targets[..., None], -1.0)
    length = gradient.norm(dim=-1, keepdim=True)
    return (gradient / length).float(), (others * length)[..., 0]


def enable_gradients(module: nn.Module) -> list[Tensor]:
    """Unfreeze the parameters that G covers, and return them. A tied one is listed once."""
    for layer in module.modules():
        # cuDNN differentiates these only in training mode, which is the same with no dropout.
        if isinstance(layer, nn.RNNBase):
            layer.training, layer.dropout = True, 0.0
    return [p.requires_grad_() for p in module.parameters() if p.is_floating_point()]


class GradientEvaluator:
    """Plain autograd, one sample at a time, on a module that it may change."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module, self.device = module, device
        self.parameters = enable_gradients(module)
        self.logits = torch.empty(0)

    def measure_sample(self, sample: Tensor, target: int | None) -> Measurement:
        """Return the logits of `sample`, with G for `target` and for the predicted class."""
        try:
            logits = self.run_forward(sample).cpu().clone()
            result = Measurement(logits.numpy(), {})
            for index in {result.predicted, result.predicted if target is None else target}:
                direction, length = compute_logit_gradient(logits, torch.tensor(index))
                result.norms[index] = float(length) * float(self.run_backward(direction))
            return result
        finally:
            self.release_activations()

    def run_forward(self, sample: Tensor) -> Tensor:
        # A copy, because a module may overwrite its input.
        self.logits = self.module(sample[None].to(self.device, copy=True))[0].float()
        return self.logits.detach()

    def run_backward(self, direction: Tensor) -> Tensor:
        """Return the summed norms, given the gradient at the last logits. May be called again."""
        norms, gradients = self._differentiate(direction.to(self.device))
        remaining = [
            gradient.to_dense()
            for parameter, gradient in zip(self.parameters, gradients, strict=True)
            if gradient is not None and parameter not in norms
        ]
        # On a GPU, one kernel takes all the norms. They can overflow float16.
        remaining_norms = torch._foreach_norm(remaining, 2, torch.float32) if remaining else []
        return torch.stack([*norms.values(), *remaining_norms]).double().sum()

    def release_activations(self) -> None:
        self.logits = torch.empty(0)

    def _differentiate(self, direction: Tensor) -> tuple[Norms, Sequence[Tensor | None]]:
        """Return the norms recorded during the pass, and the gradients of the other parameters."""
        try:
            with record_gradient_norms([p for p in self.parameters if p.is_cpu]) as norms:
                return norms, torch.autograd.grad(
                    self.logits, self.parameters, direction, retain_graph=True, allow_unused=True
                )
        except RuntimeError as error:
            if "use_reentrant" not in str(error):
                raise
        # Reentrant activation checkpointing can only accumulate into .grad.
        self.module.zero_grad()
        self.logits.backward(direction, retain_graph=True)
        return {}, [parameter.grad for parameter in self.parameters]
