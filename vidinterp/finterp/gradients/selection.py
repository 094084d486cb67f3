"""Choosing the fastest method that passes the self-check, among those with amortized startup."""

# Only Linux has Triton.
__lazy_modules__ = ["vidinterp.finterp.gradients.batched", "vidinterp.finterp.gradients.folded"]

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor, nn

from vidinterp.errors import ModelError
from vidinterp.finterp.gradients import self_check
from vidinterp.finterp.gradients.batched import BatchedExecutor
from vidinterp.finterp.gradients.executor import Executor
from vidinterp.finterp.gradients.folded import create_folded_replicas
from vidinterp.finterp.gradients.reference import Measurement
from vidinterp.finterp.gradients.replicas import create_replicas
from vidinterp.finterp.gradients.self_check import Verdict
from vidinterp.models.validation import create_fixed_input
from vidinterp.utils.log import logger

# These methods start slowly, so each is tried only if the job would otherwise take this long.
MIN_JOB_SECONDS = {"batched": 20.0, "folded replicas": 60.0, "compiled": 900.0}
# On a CPU, a batch is faster only where a sample is so small that Python's overhead dominates.
_MAX_CPU_BATCHING_SECONDS = 0.02
_SIGNATURE_TOLERANCE = 2e-3


def create_executor(method: str, module: nn.Module, sample: Tensor, dtype: torch.dtype) -> Executor:
    """Return the executor of "replicas", "replica graphs" or a method in `MIN_JOB_SECONDS`."""
    if method in ("replicas", "replica graphs"):
        return create_replicas(module, sample, dtype, use_graphs=method == "replica graphs")
    if method == "folded replicas":
        return create_folded_replicas(module, sample, dtype)
    return BatchedExecutor(module, sample, dtype, use_compiler=method == "compiled")


def allocate_batch(executor: Executor, batch_size: int) -> None:
    """Resize `executor` to `batch_size`, halved until it fits in memory."""
    while batch_size > 1:
        with suppress(torch.OutOfMemoryError):
            return executor.resize(batch_size)
        batch_size //= 2
    return executor.resize(1)


class ExecutorSelector:
    """Tries methods on `module`, one at a time so that each has the device's whole memory.

    Args:
        module: A private copy of the network.
        sample: One input, on the device.
        get_examples: Yields real samples with their reference measurements, the same each time.
        sample_count: How many samples the job has.
    """

    def __init__(
        self, module: nn.Module, sample: Tensor,
        get_examples: Callable[[], Iterator[tuple[Tensor, Measurement]]], sample_count: int,
    ) -> None:  # fmt: skip
        self._module, self._sample, self._get_examples = module, sample, get_examples
        self._sample_count, self._path = sample_count, self_check.get_verdict_path(module, sample)
        self._cached, self._checked = self_check.read_verdicts(self._path), dict[str, Verdict]()
        self._executor: Executor | None = None
        self._executor_key = ""

    def select_executor(self, dtypes: list[torch.dtype]) -> tuple[Executor | None, str, str]:
        """Return the fastest executor of the first dtype that has one, with their two names."""
        for dtype in dtypes:
            if method := self._select_method(dtype):
                if not self._restore_executor(method, dtype):
                    return self.select_executor(dtypes)
                self_check.write_verdicts(self._path, self._cached)
                return self._executor, method, format_dtype(dtype)
        self._close_executor()
        return None, "plain loop", "float32"

    def _select_method(self, dtype: torch.dtype) -> str | None:
        is_cuda, seconds, problems = self._sample.is_cuda, dict[str, float](), []

        def try_method(method: str) -> None:
            key = _format_key(method, dtype)
            if key not in self._cached and key not in self._checked:
                self._checked[key] = self._check_method(method, dtype)
            verdict = self._checked.get(key) or self._cached[key]
            if verdict.problem:  # It may depend on the data or on free memory, so is not cached.
                problems.append(f"{key} {verdict.problem}")
            else:
                seconds[method], self._cached[key] = verdict.seconds, verdict

        def is_worth_starting(method: str) -> bool:
            best_seconds = min(seconds.values(), default=np.inf)
            is_long = best_seconds * self._sample_count > MIN_JOB_SECONDS[method]
            is_small = is_cuda or best_seconds < _MAX_CPU_BATCHING_SECONDS
            if method == "folded replicas":
                return is_long and not is_small and has_batch_norm(self._module)
            return is_long and is_small

        try_method("replica graphs" if is_cuda else "replicas")
        if is_cuda and not seconds:
            try_method("replicas")
        for method in ("folded replicas", "batched"):
            if is_worth_starting(method):
                try_method(method)
        if is_cuda and "batched" in seconds and is_worth_starting("compiled"):
            try_method("compiled")
        if problems and (is_cuda or not seconds):  # On a CPU, the others gain little.
            logger.warning(f"Self-check: {'; '.join(problems)}. Using a slower method.")
        return min(seconds, key=seconds.__getitem__, default=None)

    def _check_method(self, method: str, dtype: torch.dtype) -> Verdict:
        try:
            executor = self._open_executor(method, dtype)
            problem = self_check.find_disagreement(executor, self._get_examples(), dtype)
            return Verdict(problem) if problem else self._measure_signature(executor)
        except ModelError:
            raise
        except Exception as error:  # Whatever the user's module makes of the method.
            return Verdict(f"failed ({summarize_error(error)})")

    def _restore_executor(self, method: str, dtype: torch.dtype) -> bool:
        """Open a method that has passed. If that fails, discard its verdict and return False."""
        key = _format_key(method, dtype)
        try:
            executor = self._open_executor(method, dtype)
            if key in self._checked:
                return True
            actual, expected = self._measure_signature(executor), self._cached[key]
            if np.allclose(actual.signature, expected.signature, _SIGNATURE_TOLERANCE, 0):
                return True
        except Exception as error:
            self._checked[key] = Verdict(f"failed ({summarize_error(error)})")
        self._cached = {}  # The model's code may have changed.
        return False

    def _open_executor(self, method: str, dtype: torch.dtype) -> Executor:
        if self._executor is None or self._executor_key != _format_key(method, dtype):
            self._close_executor()
            self._executor = create_executor(method, self._module, self._sample, dtype)
            allocate_batch(self._executor, self._executor.batch_size)
            self._executor_key = _format_key(method, dtype)
        return self._executor

    def _close_executor(self) -> None:
        if self._executor:
            self._executor.close()
        self._executor, self._executor_key = None, ""

    def _measure_signature(self, executor: Executor) -> Verdict:
        """Time one batch of two alternating fixed inputs, and return their G."""
        inputs = (2 * create_fixed_input([2, *self._sample.shape])).to(self._sample)
        samples = list(islice(cycle(inputs), max(2, executor.batch_size)))
        start = time.perf_counter()
        results = self_check.measure_samples(executor, samples, [None] * len(samples))
        seconds = (time.perf_counter() - start) / len(samples)
        return Verdict("", seconds, tuple(each.norms[each.predicted] for each in results[:2]))


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules())


def _format_key(method: str, dtype: torch.dtype) -> str:
    return f"{method} in {format_dtype(dtype)}"


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
