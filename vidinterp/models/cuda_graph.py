"""Recording a function's kernels as a CUDA graph, which replays them with one launch."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def warm_up(function: Callable[[], Any], stream: torch.cuda.Stream) -> None:
    """Run `function` on `stream`, so that libraries choose kernels and allocate before a capture.

    Raises:
        RuntimeError: If the host waits for the GPU, as in `if x.max() > 0`. No graph can hold such
            a step, and a failed capture can leak its memory and leave the allocator capturing.
    """
    torch.cuda.synchronize(stream.device)  # The inputs were written on another stream.
    previous_mode = torch.cuda.get_sync_debug_mode()
    with torch.cuda.stream(stream), warnings.catch_warnings():
        function()
        warnings.filterwarnings("ignore", "Synchronization debug mode")  # It is a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


def capture_graph[T](
    function: Callable[[], T], stream: torch.cuda.Stream, pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, T]:
    """Return the graph of `function`, and the outputs that each replay overwrites."""
    graph = torch.cuda.CUDAGraph()
    # "thread_local" lets other threads allocate and use the device during the capture.
    with torch.cuda.graph(graph, pool, stream, "thread_local"):
        return graph, function()


class GraphedFunction:
    """A CUDA graph of `function`, for arguments with the shapes of `examples`.

    `function` must not synchronize with the host, and its Python side effects are not replayed.
    """

    def __init__(self, function: Callable[..., Tensor], *examples: Tensor) -> None:
        self._inputs = [example.clone() for example in examples]
        stream, call = torch.cuda.Stream(examples[0].device), partial(function, *self._inputs)
        torch.cuda.synchronize(stream.device)
        # Not `warm_up`, whose check would raise in other threads that are using the device.
        with torch.cuda.stream(stream):
            call()
        self._graph, self._output = capture_graph(call, stream)

    def __call__(self, *arguments: Tensor) -> Tensor:
        for static_input, argument in zip(self._inputs, arguments, strict=True):
            static_input.copy_(argument)
        self._graph.replay()
        return self._output.clone()
