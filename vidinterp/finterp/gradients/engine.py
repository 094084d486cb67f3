"""Scheduling samples into batches that span requests, with a second pass only where needed."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import chain, islice, tee, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vidinterp.errors import ModelError
from vidinterp.finterp.gradients.reference import GradientEvaluator, Measurement
from vidinterp.finterp.gradients.selection import ExecutorSelector, allocate_batch, summarize_error
from vidinterp.finterp.gradients.self_check import MAX_EXAMPLE_COUNT
from vidinterp.models.precision import get_half_dtype
from vidinterp.utils.log import logger

PRECISIONS = ("auto", "float32")


@dataclass(frozen=True, repr=False)
class GradientNorms:
    """The logits and gradient norms of N samples, as NumPy arrays.

    Attributes:
        logits: float32 [N, classes].
        grad_norm: float64 [N], G for each sample's label.
        grad_norm_predicted: float64 [N], G for each sample's predicted class.
        precision: str [N], the type in which each sample's large layers were computed.
    """

    logits: np.ndarray
    grad_norm: np.ndarray
    grad_norm_predicted: np.ndarray
    precision: np.ndarray

    def find_non_finite(self) -> int | None:
        """Return the index of the first sample with a non-finite value, if there is one."""
        values = np.column_stack([self.logits, self.grad_norm, self.grad_norm_predicted])
        is_finite = np.isfinite(values).all(1)
        return None if is_finite.all() else int(is_finite.argmin())

    def __repr__(self) -> str:
        return f"GradientNorms({len(self.logits)} samples, {self.logits.shape[1]} classes)"


class _Task(NamedTuple):
    request: "Request"
    sample_index: int
    sample: Tensor
    target: int | None


class Request:
    """Samples that the engine is measuring.

    `labels` has a class index for each sample, or is a function that derives them from the
    predicted classes.
    """

    def __init__(
        self, samples: Tensor, labels: Sequence[int] | Callable[[list[int]], list[int]]
    ) -> None:
        self._samples, self._labels = list(samples), labels
        self._measurements: dict[int, Measurement] = {}
        self._precisions: dict[int, str] = {}
        self.pending_count = len(samples)

    def create_tasks(self) -> list[_Task]:
        targets = [None] * len(self._samples) if callable(self._labels) else self._labels
        return [_Task(self, index, self._samples[index], t) for index, t in enumerate(targets)]

    def add_result(self, index: int, result: Measurement, precision: str) -> list[_Task]:
        """Record one task's result. After the last, return the tasks of the second pass."""
        # The first pass decides the logits, and so the predicted class.
        first = self._measurements.setdefault(index, result)
        first.norms.update(result.norms)
        self._precisions.setdefault(index, precision)
        self.pending_count -= 1
        if self.pending_count:
            return []
        if callable(self._labels):
            predictions = [self._measurements[i].predicted for i in range(len(self._samples))]
            self._labels = self._labels(predictions)
        tasks = [
            _Task(self, i, self._samples[i], target)
            for i, measurement in sorted(self._measurements.items())
            for target in {self._labels[i], measurement.predicted} - measurement.norms.keys()
        ]
        self.pending_count = len(tasks)
        self._samples = self._samples if tasks else []
        return tasks

    def get_norms(self) -> GradientNorms:
        assert not callable(self._labels)
        results = [self._measurements[index] for index in range(len(self._labels))]
        return GradientNorms(
            np.stack([result.logits for result in results]),
            np.array([r.norms[label] for r, label in zip(results, self._labels, strict=True)]),
            np.array([result.norms[result.predicted] for result in results]),
            np.array([self._precisions[index] for index in range(len(results))]),
        )


class GradientEngine:
    """Measures requests by the fastest method that agrees with plain float32 autograd.

    Args:
        module: A float32 copy of the network in eval mode, which the engine may change.
        name: The network's name in messages.
        examples: Real samples for the self-check, on the module's device. At least three.
        precision: "auto" or "float32".
        sample_count: About how many samples will be measured.
    """

    def __init__(
        self, module: nn.Module, name: str, examples: Iterable[Tensor], precision: str,
        sample_count: int,
    ) -> None:  # fmt: skip
        examples = islice(examples, MAX_EXAMPLE_COUNT)
        first = next(examples)
        self._name, self._reference = name, GradientEvaluator(module, first.device)
        self._queue: deque[_Task] = deque()
        self._launched: deque[tuple[list[_Task], Callable[[], list[Measurement]]]] = deque()
        self.executor = None
        (measured,) = tee(((x, self._run_reference(x, None)) for x in chain([first], examples)), 1)
        half = get_half_dtype(first.device) if precision == "auto" else None
        selector = ExecutorSelector(module, first, lambda: copy(measured), sample_count)
        dtypes = [half, torch.float32] if half else [torch.float32]
        self.executor, self.method, self.precision = selector.select_executor(dtypes)

    def submit(self, request: Request) -> None:
        """Queue `request`, and launch every full batch. Results arrive in this and later calls."""
        self._queue += request.create_tasks()
        while self.executor and self.executor.is_asynchronous:
            if len(self._queue) < self.executor.batch_size:
                return
            self._advance()
        self.flush()

    def flush(self) -> None:
        """Complete all requests."""
        while self._queue or self._launched:
            self._advance()

    def close(self) -> None:
        if self.executor:
            self.executor.close()
        self.executor = None

    def _advance(self) -> None:
        """Launch a batch, then collect the one before it, so that the device always has work."""
        try:
            if self._queue and self.executor:
                size = self.executor.batch_size if self.executor.is_asynchronous else None
                tasks = list(islice(self._queue, size))
                samples, targets = [task.sample for task in tasks], [task.target for task in tasks]
                self._launched.append((tasks, self.executor.launch_batch(samples, targets)))
                self._queue = deque(islice(self._queue, len(tasks), None))
                if len(self._launched) == 1:
                    return
            results = self._launched[0][1]() if self._launched else []
        except Exception as error:
            failure = summarize_error(error), isinstance(error, torch.OutOfMemoryError)
        else:
            tasks = self._launched.popleft()[0] if self._launched else [self._queue.popleft()]
            for task, result in zip_longest(tasks, results):  # The plain loop has no results yet.
                self._complete_task(task, result)
            return
        self._recover(*failure)  # Outside the handler, whose traceback holds the batch's memory.

    def _complete_task(self, task: _Task, result: Measurement | None) -> None:
        precision = self.precision
        if result is None or not result.is_finite:  # Half precision may overflow.
            result, precision = self._run_reference(task.sample, task.target), "float32"
        self._queue.extendleft(task.request.add_result(task.sample_index, result, precision))

    def _recover(self, problem: str, is_out_of_memory: bool) -> None:
        """Queue the launched tasks again, for a smaller batch or for the plain loop."""
        self._queue.extendleft(task for tasks, _ in self._launched for task in tasks)
        self._launched.clear()
        if is_out_of_memory and self.executor and self.executor.batch_size > 1:
            with suppress(RuntimeError):
                allocate_batch(self.executor, self.executor.batch_size // 2)
                return logger.warning(
                    f"Out of memory. Continuing in batches of {self.executor.batch_size}."
                )
        self.close()
        return logger.warning(f"The fast path failed ({problem}). Continuing with the plain loop.")

    def _run_reference(self, sample: Tensor, target: int | None) -> Measurement:
        try:
            if self.executor:
                with suppress(torch.OutOfMemoryError):
                    return self._reference.measure_sample(sample, target)
                self._recover("out of memory", False)
            return self._reference.measure_sample(sample, target)
        except RuntimeError as error:
            raise ModelError(
                f"{self._name} failed on an input of shape {[1, *sample.shape]} on "
                f"{sample.device}: {summarize_error(error)}"
            ) from error
