"""Measuring a fixed-size batch in one pass, replayed as a CUDA graph on a GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from vidinterp.finterp.gradients.batched_network import BatchedNetwork
from vidinterp.finterp.gradients.kernels.launch import compile_kernels
from vidinterp.finterp.gradients.memory import get_free_bytes, release_gpu_memory
from vidinterp.finterp.gradients.reference import Measurement
from vidinterp.models.cuda_graph import capture_graph, warm_up

_MAX_BATCH_SIZE = 64
# The backward pass is scaled to about this G. Then float16 neither overflows in the largest
# gradients nor flushes those of a large feature map to zero.
_SCALED_NORM = 2.0**14


class BatchedExecutor:
    """`module` as a `BatchedNetwork`. With `use_compiler`, Inductor fuses its elementwise work."""

    is_asynchronous = True

    def __init__(
        self, module: nn.Module, sample: Tensor, dtype: torch.dtype, *, use_compiler: bool
    ) -> None:
        self._sample, self._use_compiler = sample, use_compiler
        # Before Ampere, Triton does not use the tensor cores.
        major_version = torch.cuda.get_device_capability(sample.device)[0] if sample.is_cuda else 0
        self._use_kernels = major_version >= 8
        use_kernels = self._use_kernels or bool(triton.knobs.runtime.interpret)
        self._network = BatchedNetwork(module, sample, dtype, "triton" if use_kernels else None)
        capacity = max(1, get_free_bytes(sample.device) // 2 // self._network.sample_bytes)
        # A power of 2, so that compiled code is reused when the free memory differs a little.
        self.batch_size = min(_MAX_BATCH_SIZE, 1 << (capacity.bit_length() - 1))

    def resize(self, batch_size: int) -> None:
        self.close()
        self.batch_size, network = batch_size, self._network
        self._samples = torch.stack([self._sample] * batch_size)
        self._targets = torch.full((batch_size,), -1, device=self._sample.device)
        inputs = self._samples, self._targets
        if self._use_kernels:
            with compile_kernels():
                network(*inputs)
        network.gradient_scale.fill_(1)
        unit_norm = network(*inputs)[1][0]
        if 0 < unit_norm < torch.inf:
            network.gradient_scale.copy_(2 ** (_SCALED_NORM / unit_norm).log2().floor())
        function = compile_function(network, inputs) if self._use_compiler else network
        self._run_batch: Callable[[], Any] = partial(function, *inputs)
        if self._sample.is_cuda:
            stream = torch.cuda.Stream(self._sample.device)
            release_gpu_memory(self._sample.device)  # Each stream caches its own memory.
            warm_up(self._run_batch, stream)
            graph, outputs = capture_graph(self._run_batch, stream)
            self._run_batch = partial(_replay_graph, graph, outputs, function)

    def launch_batch(
        self, samples: Sequence[Tensor], targets: Sequence[int | None]
    ) -> Callable[[], list[Measurement]]:
        # The rest of the batch keeps its old samples, whose results are not read.
        count, is_cuda = len(samples), self._sample.is_cuda
        torch.stack(list(samples), out=self._samples[:count])
        indices = torch.tensor([-1 if target is None else target for target in targets])
        self._targets[:count].copy_(indices.pin_memory() if is_cuda else indices, non_blocking=True)
        outputs = [output[:count].to("cpu", non_blocking=True) for output in self._run_batch()]
        event = torch.cuda.current_stream(self._sample.device).record_event() if is_cuda else None

        def wait_for_results() -> list[Measurement]:
            if event:
                event.synchronize()
            logits, unit_norms, lengths, classes = (output.numpy().copy() for output in outputs)
            rows = zip(logits, classes.tolist(), (unit_norms * lengths).tolist(), strict=True)
            return [Measurement(row, {index: norm}) for row, index, norm in rows]

        return wait_for_results

    def close(self) -> None:
        if self._sample.is_cuda:  # A replay may still be using the graph's memory.
            torch.cuda.synchronize(self._sample.device)
        self._run_batch = tuple
        release_gpu_memory(self._sample.device)


def _replay_graph(graph: torch.cuda.CUDAGraph, outputs: Any, function: Any) -> Any:
    """`function` owns the constants whose addresses the graph holds, so it must stay referenced."""
    graph.replay()
    return outputs


def compile_function(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Compile `function`, which may call autograd, with Inductor for the shapes of `inputs`."""
    traced = make_fx(lambda *values: function(*values))(*inputs)
    # As inputs, the weights stay out of the cache key, so all checkpoints of a network share code.
    weights, placeholders = [], traced.graph.find_nodes(op="placeholder")
    for node in traced.graph.find_nodes(op="get_attr"):
        weights.append(getattr(traced, node.target).detach())
        with traced.graph.inserting_before(placeholders[0]):
            node.replace_all_uses_with(traced.graph.placeholder(f"weight_{len(weights)}"))
        traced.graph.erase_node(node)
    traced.graph.set_codegen(torch.fx.graph.CodeGen())
    traced.graph.eliminate_dead_code()
    traced = torch.fx.GraphModule(torch.nn.Module(), traced.graph)
    # Inductor would otherwise pad matrix products after timing each one, which is not repeatable.
    options = {"shape_padding": False, "comprehensive_padding": False}
    with torch.no_grad():
        compiled: Any = torch._inductor.compile(traced, [*weights, *inputs], options)
    return lambda *values: compiled(*weights, *values)
