"""Comparing a fast path with plain float32 autograd, and caching the verdict on disk."""

import json
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from itertools import batched, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from vidinterp.finterp.gradients.executor import Executor
from vidinterp.finterp.gradients.reference import Measurement
from vidinterp.models.torch_utils import compute_fingerprint
from vidinterp.utils.files import atomic_write, compute_short_hash, get_cache_directory

# The largest error allowed at the median and at the 95th percentile. Float32 has almost no rounding
# error, so a wider bound would only hide a fault.
HALF_BOUNDS, FLOAT32_BOUNDS = (0.02, 0.08), (0.001, 0.004)
MIN_EXAMPLE_COUNT, MAX_EXAMPLE_COUNT = 3, 12


def find_disagreement(
    executor: Executor, examples: Iterable[tuple[Tensor, Measurement]], dtype: torch.dtype
) -> str:
    """Return how `executor` departs from the reference measurements in `examples`, or "".

    Reference measurements are slow, so they are drawn only until the errors keep the bounds.
    """
    max_median, max_tail = FLOAT32_BOUNDS if dtype == torch.float32 else HALF_BOUNDS
    finite_examples = ((sample, expected) for sample, expected in examples if expected.is_finite)
    drawn = list(islice(finite_examples, MIN_EXAMPLE_COUNT - 1))
    errors: dict[int, float] = {}
    for example in finite_examples:
        drawn.append(example)
        # A whole batch of different samples runs at once, so that any interference shows.
        newest_first = cycle(reversed(range(len(drawn))))
        indices = list(islice(newest_first, max(len(drawn) - len(errors), executor.batch_size)))
        samples, references = zip(*(drawn[index] for index in indices), strict=True)
        results = measure_samples(executor, samples, [each.predicted for each in references])
        for index, actual, expected in zip(indices, results, references, strict=True):
            if not actual.is_finite:
                return "gives non-finite values"
            errors[index] = max(errors.get(index, 0), compute_error(actual, expected))
        median, tail = np.quantile(list(errors.values()), [0.5, 0.95])
        if median < max_median and tail < max_tail:
            return ""
    if not errors:
        return "could not be checked, as the model gives non-finite values"
    return f"is off by {median:.1%} (median; {tail:.1%} at the 95th percentile)"


def measure_samples(
    executor: Executor, samples: Sequence[Tensor], targets: Sequence[int | None]
) -> list[Measurement]:
    batches = batched(zip(samples, targets, strict=True), executor.batch_size)
    launches = (executor.launch_batch(*zip(*batch, strict=True)) for batch in batches)
    return [result for wait_for_results in launches for result in wait_for_results()]


def compute_error(actual: Measurement, expected: Measurement) -> float:
    """Return the relative error of G or the probability that moved, whichever is larger."""
    norm = expected.norms[expected.predicted]
    difference = abs(actual.norms.get(expected.predicted, np.inf) - norm)
    moved = np.abs(softmax(actual.logits) - softmax(expected.logits)).sum() / 2
    return float(max(min(difference / max(norm, np.finfo(float).tiny), 1), moved))


class Verdict(NamedTuple):
    """A method's self-check.

    Attributes:
        problem: Why the method was rejected, or "".
        seconds: Its time for one sample.
        signature: Its G on fixed inputs. A change in the model's code changes these.
    """

    problem: str = ""
    seconds: float = 0.0
    signature: tuple[float, ...] = ()


def get_verdict_path(module: nn.Module, sample: Tensor) -> Path:
    processor: Any = platform.machine(), torch.backends.cpu.get_cpu_capability()
    if sample.is_cuda:
        processor = torch.cuda.get_device_name(sample.device), torch.backends.cudnn.version()
    names = "vidinterp", "torch", "triton", "transformers"
    versions = [(d.name, d.version) for name in names for d in metadata.distributions(name=name)]
    layers = [type(layer).__qualname__ for layer in module.modules()]
    inputs = tuple(sample.shape), str(sample.dtype)
    key = compute_short_hash(
        compute_fingerprint(module), layers, inputs, processor, torch.get_num_threads(), versions
    )
    return get_cache_directory() / "self-checks" / f"{key}.json"


def read_verdicts(path: Path) -> dict[str, Verdict]:
    """Return the verdicts by method name. A missing or damaged file holds none."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        return {name: Verdict(*fields) for name, fields in json.loads(path.read_bytes()).items()}
    return {}


def write_verdicts(path: Path, verdicts: dict[str, Verdict]) -> None:
    with suppress(OSError), atomic_write(path) as partial_path:  # The cache may be read-only.
        partial_path.write_text(json.dumps(verdicts), "utf-8")
