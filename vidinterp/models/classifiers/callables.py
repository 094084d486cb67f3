"""The user's own functions in a classifier: one in place of the network, and a transform."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vidinterp.errors import InputError

# Several threads decode videos, and a transform may use an object that is not thread-safe.
_TRANSFORM_LOCK = Lock()


class FunctionModule(nn.Module):
    """Calls a function that maps a batch to logits. Copies of this module share the function."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        # In a closure, which deepcopy does not enter: an inference session cannot be copied.
        self.call = lambda batch: function(batch)

    @torch.no_grad()
    def forward(self, batch: Tensor) -> Any:
        output = self.call(batch)
        # A copy, since a runtime may reuse its output buffer. `check_output` rejects other types.
        return _copy_to_tensor(output).to(batch.device) if _is_array(output) else output


@dataclass(frozen=True)
class Transform:
    """Maps uint8 frames [T, H, W, 3] to one input of the network, without the batch axis.

    Attributes:
        function: The user's function.
        shape: The shape of every input. It is None until `bind_transform` has seen a video.
        dtype: The type of every input.
    """

    function: Callable[[np.ndarray], Any]
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype = torch.float32

    def __call__(self, frames: np.ndarray, source: object) -> Tensor:
        """Return the input on the CPU. An InputError names `source`, the frames' video."""
        with _TRANSFORM_LOCK, torch.no_grad():
            try:
                output = self.function(frames)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                problem = f"transform fails on frames of shape {list(frames.shape)} with {cause}"
                raise InputError(f"{source}: {problem}") from error
            if not _is_array(output):
                problem = f"must return one array or tensor of numbers, got {output!r:.60}"
                raise InputError(f"{source}: transform {problem}.")
            clip = _copy_to_tensor(output).cpu()
        if self.shape is not None and (clip.shape, clip.dtype) != (self.shape, self.dtype):
            raise InputError(
                f"{source}: transform must return {self.dtype} of shape {list(self.shape)}, as for "
                f"the first video, got {clip.dtype} of shape {list(clip.shape)}. Resize in it."
            )
        return clip


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "fiub"
    )


def _copy_to_tensor(array: Tensor | np.ndarray) -> Tensor:
    """Return a contiguous copy of `array`, with floating-point values in float32."""
    tensor = array.detach() if isinstance(array, Tensor) else torch.from_numpy(array.copy())
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
