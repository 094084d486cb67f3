"""Scoped changes to torch's global settings: deterministic kernels and the CPU thread count."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vidinterp.utils.resources import get_cpu_count

# With fewer input and parameter elements, a thread mostly busy-waits at OpenMP barriers.
ELEMENTS_PER_THREAD = 2**18


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Run torch's CPU operators on at most `thread_count` threads. The count is never raised."""
    previous_count = torch.get_num_threads()
    with ExitStack() as stack:
        if thread_count < previous_count:  # Each change clears oneDNN's kernel cache.
            stack.callback(torch.set_num_threads, previous_count)
            torch.set_num_threads(thread_count)
        yield


def estimate_thread_count(module: nn.Module, batch: object) -> int:
    """Return how many CPU threads `module` can use on the tensors in `batch`.

    The estimate uses shapes and not timings, because the thread count changes the order of sums.
    """
    tensors = [*module.parameters(), *tree_leaves(batch)]
    element_count = sum(tensor.numel() for tensor in tensors if isinstance(tensor, Tensor))
    return max(1, min(ceil(element_count / ELEMENTS_PER_THREAD), get_cpu_count()))


@contextmanager
def use_deterministic_convolutions() -> Iterator[None]:
    """Restrict cuDNN to repeatable kernels, chosen without timing. This suffices for inference."""
    with (
        _override_setting(torch.backends.cudnn, "deterministic", True),
        _override_setting(torch.backends.cudnn, "benchmark", False),
    ):
        yield


@contextmanager
def use_deterministic_kernels(device: torch.device) -> Iterator[None]:
    """Make forward and backward passes on `device` bitwise repeatable."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(use_deterministic_convolutions())
            stack.enter_context(
                _override_setting(torch.utils.deterministic, "fill_uninitialized_memory", False)
            )
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            # In "warn" mode, attention keeps its non-deterministic backward kernel.
            torch.set_deterministic_debug_mode("error")
            stack.enter_context(DeterministicFallback())
        yield


class DeterministicFallback(TorchDispatchMode):
    """Computes the operators that torch rejects for lack of a deterministic CUDA kernel.

    Most are backward passes of pooling and resampling, such as the `AvgPool3d` in I3D's head.
    """

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return operator(*args, **kwargs)
        except RuntimeError as error:
            if "does not have a deterministic implementation" not in str(error):
                raise
        if operator is torch.ops.aten.max_pool3d_with_indices_backward.default:
            return compute_max_pool3d_gradient(args[0], args[1], args[-1])
        return run_on_cpu(operator, args, kwargs)


def compute_max_pool3d_gradient(output_gradient: Tensor, inputs: Tensor, indices: Tensor) -> Tensor:
    """Return the input gradient on the device: a stem's activations are too large to transfer."""
    gradient = inputs.new_zeros(inputs.shape)
    gradient.flatten(-3).scatter_add_(-1, indices.flatten(-3), output_gradient.flatten(-3))
    return gradient


def run_on_cpu(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `operator` on CPU copies, and return results on the device of the first tensor."""
    first = next(value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor))
    is_half = first.dtype in (torch.float16, torch.bfloat16)  # Some CPU kernels lack these types.

    def copy_to_cpu(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if is_half and tensor.is_floating_point() else tensor.dtype
        return tensor.to("cpu", dtype, copy=True)

    def copy_to_device(tensor: Tensor) -> Tensor:
        dtype = first.dtype if is_half and tensor.is_floating_point() else tensor.dtype
        return tensor.to(first.device, dtype)

    cpu_args, cpu_kwargs = tree_map_only(Tensor, copy_to_cpu, (args, kwargs))
    result = tree_map_only(Tensor, copy_to_device, operator(*cpu_args, **cpu_kwargs))
    # An in-place operator writes to its first argument, and an `out=` variant to its keywords.
    outputs = [
        kwargs[argument.name] if argument.kwarg_only else args[index]
        for index, argument in enumerate(operator._schema.arguments)
        if argument.is_write
    ]
    for output, value in zip(outputs, tree_leaves(result), strict=False):
        output.resize_as_(value).copy_(value)
    return result if not outputs else outputs[0] if len(outputs) == 1 else tuple(outputs)


@contextmanager
def _override_setting(namespace: object, name: str, value: object) -> Iterator[None]:
    previous_value = getattr(namespace, name)
    setattr(namespace, name, value)
    try:
        yield
    finally:
        setattr(namespace, name, previous_value)
