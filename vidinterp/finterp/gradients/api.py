"""The scan's gradient engine, for any module and any input."""

from contextlib import closing
from dataclasses import astuple
from itertools import cycle

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from vidinterp.errors import InputError, ModelError
from vidinterp.finterp.gradients.engine import PRECISIONS, GradientEngine, GradientNorms, Request
from vidinterp.finterp.gradients.self_check import MAX_EXAMPLE_COUNT
from vidinterp.models.precision import disable_tf32
from vidinterp.models.torch_utils import copy_for_inference, resolve_device, use_device
from vidinterp.models.validation import ModuleTrace
from vidinterp.utils.log import track_progress
from vidinterp.utils.validation import check_choice

# Samples are copied to the device this many at a time.
_REQUEST_SIZE = 64


def compute_gradient_norms(
    module: nn.Module,
    inputs: Tensor | np.ndarray,
    labels: ArrayLike | Tensor | None = None,
    precision: str = "auto",
    device: str | torch.device | None = None,
) -> GradientNorms:
    """Compute each sample's logits, and the gradient norm G of its cross-entropy.

    G is the sum, over the parameter tensors, of the L2 norm of that tensor's gradient. Each sample
    is measured as if it were alone in its batch, on a float32 copy of `module` in eval mode.

    Args:
        module: A network that maps a batch [N, ...] to logits [N, classes]. It is not changed.
        inputs: The samples [N, ...]. Floating-point values are converted to float32.
        labels: The class index of each sample [N]. By default, its predicted class.
        precision: "auto" for 16 bits where the device has them and the self-check passes, or
            "float32".
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.

    Returns:
        The NumPy arrays `logits` [N, classes], `grad_norm` [N] for the labels,
        `grad_norm_predicted` [N] for the predicted classes, and `precision` [N].

    Raises:
        InputError: An argument is invalid, a result is not finite, or `module` returns
            probabilities, is random, keeps state or hides parameters from autograd.

    Example:
        >>> module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(75, 4))
        >>> result = vi.compute_gradient_norms(module, torch.randn(3, 25, 3), [0, 2, 1])
        >>> result.grad_norm.shape
        (3,)
    """
    check_choice(precision, "precision", PRECISIONS)
    if not isinstance(module, nn.Module) or next(module.parameters(), None) is None:
        raise InputError(f"module must be a torch.nn.Module with parameters, got {module!r:.60}.")
    if not isinstance(inputs, Tensor | np.ndarray) or inputs.ndim == 0 or len(inputs) == 0:
        raise InputError(f"inputs must be a tensor [N, ...] with N ≥ 1, got {inputs!r:.60}.")
    device, name = resolve_device(device), type(module).__name__

    def load_samples(index: slice) -> Tensor:
        part = inputs[index]
        part = part.detach() if isinstance(part, Tensor) else torch.from_numpy(part.copy())
        return part.to(device, torch.float32 if part.is_floating_point() else None, copy=True)

    with disable_tf32(), use_device(device):
        module_copy = copy_for_inference(module, device)
        trace = ModuleTrace(module, module_copy, load_samples(slice(1)), name)
        if (shape := trace.outputs[0].shape)[:-1] != (1,):
            raise ModelError(
                f"{name} must return logits [1, classes] for 1 sample, got {[*shape]}."
            )
        indices = None if labels is None else _parse_labels(labels, len(inputs), shape[1])
        trace.validate()
        examples = cycle(load_samples(slice(0, None, -(-len(inputs) // MAX_EXAMPLE_COUNT))))
        requests = []
        with closing(GradientEngine(module_copy, name, examples, precision, len(inputs))) as engine:
            for start in track_progress(range(0, len(inputs), _REQUEST_SIZE), "Gradients", "batch"):
                part = slice(start, start + _REQUEST_SIZE)
                requests.append(Request(load_samples(part), indices[part] if indices else list))
                engine.submit(requests[-1])
            engine.flush()
    parts = (astuple(request.get_norms()) for request in requests)
    result = GradientNorms(*map(np.concatenate, zip(*parts, strict=True)))
    if (index := result.find_non_finite()) is not None:
        raise InputError(f"{name} gives non-finite logits or gradients on inputs[{index}].")
    return result


def _parse_labels(labels: ArrayLike | Tensor, sample_count: int, class_count: int) -> list[int]:
    indices = np.asarray(labels.detach().cpu() if isinstance(labels, Tensor) else labels)
    if indices.shape != (sample_count,) or indices.dtype.kind not in "iu":
        raise InputError(
            f"labels must hold one integer class index for each of the {sample_count} inputs, "
            f"got {indices.dtype} values of shape {list(indices.shape)}."
        )
    if len(invalid := np.flatnonzero((indices < 0) | (indices >= class_count))):
        raise InputError(
            f"labels[{invalid[0]}] must be from 0 to {class_count - 1}, got {indices[invalid[0]]}."
        )
    return indices.tolist()
