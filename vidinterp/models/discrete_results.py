"""Holding a network's discrete decisions constant between two forward passes."""

from collections import deque
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class DiscreteResults(TorchDispatchMode):
    """Records the integer and boolean results of operators, or replays those of `recording`.

    A parameter that has no effect under replay acts only through indices and masks, as the router
    of a hard mixture of experts does. Its true gradient is zero.
    """

    def __init__(self, recording: "DiscreteResults | None" = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_recording = recording is None
        self._results: deque[Tensor] = deque(recording._results if recording else ())

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in [] if func.is_view else tree_leaves(result):
            if not isinstance(tensor, Tensor) or tensor.is_floating_point() or tensor.is_complex():
                continue
            if self._is_recording:
                self._results.append(tensor.clone())
            elif self._results and (recorded := self._results.popleft()).shape == tensor.shape:
                tensor.copy_(recorded)
        return result
