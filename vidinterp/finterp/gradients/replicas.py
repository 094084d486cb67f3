"""Measuring several samples at once, each in a replica on its own CPU threads or CUDA stream.

That holds for any network, with no rule for any kind of layer.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from types import FunctionType

import torch
from torch import Tensor, nn

from vidinterp.finterp.gradients import memory
from vidinterp.finterp.gradients.mixed_precision import MixedPrecisionModule
from vidinterp.finterp.gradients.reference import GradientEvaluator, Measurement
from vidinterp.models.copying import copy_module
from vidinterp.models.cuda_graph import capture_graph, warm_up

# Torch hands out 32 streams in turn, and graphs on one stream would share cuBLAS's workspace.
_MAX_GRAPH_COUNT = 10


class ReplicaExecutor:
    """Up to `max_count` evaluators, each of which runs both backward passes of its sample."""

    is_asynchronous = False

    def __init__(
        self, create_evaluator: Callable[[], GradientEvaluator], sample: Tensor, max_count: int
    ) -> None:
        self._create_evaluator, self._device = create_evaluator, sample.device
        self._thread_count = torch.get_num_threads()
        self._pool = ThreadPoolExecutor()
        self.batch_size = max_count

    def resize(self, batch_size: int) -> None:
        self.close()
        self.batch_size = batch_size
        self._set_heap_retention(True)
        for _ in range(batch_size):
            self._idle.put(self._create_evaluator())
        settings = self._device, max(1, self._thread_count // batch_size)
        self._pool = ThreadPoolExecutor(batch_size, "vidinterp-replica", _start_thread, settings)

    def launch_batch(
        self, samples: Sequence[Tensor], targets: Sequence[int | None]
    ) -> Callable[[], list[Measurement]]:
        if self._device.type == "cuda":  # The samples were written on this thread's stream.
            torch.cuda.current_stream(self._device).synchronize()
        return partial(list, self._pool.map(self._measure_sample, samples, targets))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._idle: SimpleQueue[GradientEvaluator] = SimpleQueue()
        memory.release_gpu_memory(self._device)
        self._set_heap_retention(False)
        torch.set_num_threads(self._thread_count)  # The pool changed the default for new threads.

    def _set_heap_retention(self, enabled: bool) -> None:
        if self._device.type == "cpu":
            memory.set_heap_retention(enabled)

    def _measure_sample(self, sample: Tensor, target: int | None) -> Measurement:
        evaluator = self._idle.get()
        try:
            return evaluator.measure_sample(sample, target)
        finally:
            self._idle.put(evaluator)


def create_replicas(
    module: nn.Module, sample: Tensor, dtype: torch.dtype, *, use_graphs: bool
) -> ReplicaExecutor:
    """Return replicas over shared weights. Each has its own module, which may store activations."""
    mixed = MixedPrecisionModule(module, sample, dtype)

    def create_evaluator() -> GradientEvaluator:
        copy = copy_module(mixed, share_weights=True)
        return (
            _GraphEvaluator(copy, sample) if use_graphs else GradientEvaluator(copy, sample.device)
        )

    limit = 1 if _has_function_hook(mixed) else torch.get_num_threads()
    limit = _MAX_GRAPH_COUNT if use_graphs else limit  # A graph's replay runs no hooks.
    count = min(limit, estimate_replica_count(mixed, sample))
    return ReplicaExecutor(create_evaluator, sample, count)


class _GraphEvaluator(GradientEvaluator):
    """Both passes as CUDA graphs. On one sample, launching the kernels costs more than they do."""

    def __init__(self, module: nn.Module, sample: Tensor) -> None:
        super().__init__(module, sample.device)
        self._stream, self._sample = torch.cuda.Stream(sample.device), sample.clone()
        warm_up(self._run_passes, self._stream)
        forward = partial(super().run_forward, self._sample)
        self._forward_graph, self._logits = capture_graph(forward, self._stream)
        backward, pool = partial(super().run_backward, self._direction), self._forward_graph.pool()
        self._backward_graph, self._total = capture_graph(backward, self._stream, pool)

    def _run_passes(self) -> None:
        self._direction = torch.zeros_like(super().run_forward(self._sample))
        super().run_backward(self._direction)
        super().release_activations()

    def run_forward(self, sample: Tensor) -> Tensor:
        with torch.cuda.stream(self._stream):
            self._sample.copy_(sample)
            self._forward_graph.replay()
            return self._logits.cpu()

    def run_backward(self, direction: Tensor) -> Tensor:
        with torch.cuda.stream(self._stream):
            self._direction.copy_(direction)
            self._backward_graph.replay()
            return self._total.cpu()

    def release_activations(self) -> None:
        """Keep the activations, since the graphs hold their addresses."""


def _has_function_hook(module: nn.Module) -> bool:
    """Return whether a hook may store features where every replica sees them, as in a global."""
    layers = list(module.modules())
    registries = [m._forward_pre_hooks for m in layers] + [m._forward_hooks for m in layers]
    return any(isinstance(hook, FunctionType) for hooks in registries for hook in hooks.values())


def estimate_replica_count(module: Callable[[Tensor], object], sample: Tensor) -> int:
    """Return how many replicas the free memory holds, by what a pass on `sample` saves."""
    saved_bytes: dict[int, int] = {}

    def record_size(tensor: Tensor) -> Tensor:
        saved_bytes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        module(sample[None].clone())
    # Twice, for the gradients that flow beside the activations and weights.
    replica_bytes = max(1, 2 * sum(saved_bytes.values()))
    # Graphs never free their memory, so a GPU keeps room for a plain float32 pass.
    return max(1, memory.get_free_bytes(sample.device) // replica_bytes - 2 * sample.is_cuda)


def _start_thread(device: torch.device, thread_count: int) -> None:
    if device.type == "cuda":  # Every new thread starts on the first GPU.
        torch.cuda.set_device(device)
    torch.get_num_threads()  # A thread adopts the process's count on first use, so use it first.
    torch.set_num_threads(thread_count)
