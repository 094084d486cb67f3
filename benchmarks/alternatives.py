"""Other ways to compute what a scan stores, each doing the same work as the scan.

Each takes a module and returns a function from (clips [N, ...], labels [N]) to G for the labels.
It also computes G for the predicted class of each misclassified clip.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

Measure = Callable[[Tensor, Tensor], Tensor]


def create_plain_loop(module: nn.Module, dtype: torch.dtype, batch_size: int = 1) -> Measure:
    """One clip at a time, under autocast unless `dtype` is float32."""

    def measure_clip(clip: Tensor, label: int) -> Tensor:
        with torch.autocast(clip.device.type, dtype, dtype != torch.float32):
            logits = module(clip[None])[0].float()
        norms = {}
        for target in {label, int(logits.argmax())}:
            module.zero_grad()
            logits.log_softmax(0)[target].neg().backward(retain_graph=True)
            gradients = [p.grad for p in module.parameters() if p.grad is not None]
            norms[target] = torch.stack([gradient.norm() for gradient in gradients]).sum()
        return norms[label]

    return lambda clips, labels: torch.stack(list(map(measure_clip, clips, labels.tolist())))


def create_vmap_grad(module: nn.Module, dtype: torch.dtype, batch_size: int) -> Measure:
    """torch.func's per-sample gradients. The whole module is converted, as autocast fails here."""
    module = _convert_module(module, dtype)
    weights = {name: parameter.detach() for name, parameter in module.named_parameters()}

    def compute_loss(
        weights: dict[str, Tensor], clip: Tensor, target: Tensor
    ) -> tuple[Tensor, ...]:
        logits = functional_call(module, weights, clip[None]).float()
        return F.cross_entropy(logits, target[None]), logits[0].argmax()

    def run_pass(clips: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        compute_gradients = vmap(grad(compute_loss, has_aux=True), (None, 0, 0))
        gradients, predicted = compute_gradients(weights, clips.to(dtype), targets)
        norms = [each.reshape(len(clips), -1).norm(dim=1).float() for each in gradients.values()]
        return torch.stack(norms).sum(0), predicted

    return partial(_measure_batches, run_pass, batch_size)


def create_ghost_clipping(module: nn.Module, dtype: torch.dtype, batch_size: int) -> Measure:
    """Opacus's per-sample norms, without its check that refuses every module with a buffer."""
    module = _convert_module(module, dtype)
    wrapper = GradSampleModuleFastGradientClipping(module, loss_reduction="sum", strict=False)
    for layer in module.modules():  # Its hooks run only in training mode.
        is_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
        layer.training = not is_norm and next(layer.parameters(False), None) is not None

    def run_pass(clips: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        wrapper.zero_grad(set_to_none=True)
        logits = wrapper(clips.to(dtype)).float()
        F.cross_entropy(logits, targets, reduction="sum").backward()
        norms = [parameter._norm_sample.float() for parameter in module.parameters()]
        return torch.stack(norms).sum(0), logits.argmax(1)

    return partial(_measure_batches, run_pass, batch_size)


def _convert_module(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    return copy.deepcopy(module).to(dtype)


def _measure_batches(
    run_pass: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    batch_size: int,
    clips: Tensor,
    labels: Tensor,
) -> Tensor:
    results = []
    for batch, targets in zip(clips.split(batch_size), labels.split(batch_size), strict=True):
        norms, predicted = run_pass(batch, targets)
        if (is_wrong := predicted != targets).any():
            run_pass(batch[is_wrong], predicted[is_wrong])
        results.append(norms)
    return torch.cat(results)
