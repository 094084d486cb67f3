"""The interface between the engine and its fast paths."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from vidinterp.finterp.gradients.reference import Measurement


class Executor(Protocol):
    """A method of measuring samples that is faster than plain autograd.

    Attributes:
        batch_size: The number of samples that saturates the device.
        is_asynchronous: Whether `launch_batch` takes up to `batch_size` samples without blocking.
    """

    batch_size: int
    is_asynchronous: bool

    def launch_batch(
        self, samples: Sequence[Tensor], targets: Sequence[int | None]
    ) -> Callable[[], list[Measurement]]:
        """Start measuring `samples`, and return a function that waits for the results.

        Each result has G for its target class, or for the predicted class if the target is None.
        """

    def resize(self, batch_size: int) -> None:
        """Free the current batch's memory, and allocate that of `batch_size` samples."""

    def close(self) -> None: ...
