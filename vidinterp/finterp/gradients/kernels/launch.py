"""Launching kernels, and compiling those of a whole network in parallel."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
import triton
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_map

from vidinterp.utils.resources import get_cpu_count

_is_compiling = ContextVar("is_compiling", default=False)


def register_operator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function`, which allocates its outputs and calls `launch_kernel`, a torch operator."""

    @wraps(function)
    def run_function(*arguments: Any) -> Any:
        outputs = function(*arguments)
        return tree_map(torch.zeros_like, outputs) if _is_compiling.get() else outputs

    name = f"vidinterp::{function.__name__}"
    operator = torch.library.custom_op(name, run_function, mutates_args=())
    operator.register_fake(function)
    return operator


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    if not isinstance(arguments[0], FakeTensor):
        kernel.run(
            *arguments, grid=grid, warmup=_is_compiling.get(), enable_fp_fusion=True, **options
        )


@contextmanager
def compile_kernels() -> Iterator[None]:
    """Compile the kernels that the block launches, on all cores, instead of running them.

    Their outputs are zero. Triton keeps the compiled kernels on disk. One that fails to compile
    raises when it is next launched.
    """
    with (
        ThreadPoolExecutor(get_cpu_count()) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        token = _is_compiling.set(True)
        try:
            yield
        finally:
            _is_compiling.reset(token)


def choose_block_size(size: int, limit: int) -> int:
    """Return the power of 2 from 16 to `limit` that tiles `size` with little padding."""
    block_size = max(16, min(limit, triton.next_power_of_2(size)))
    is_wasteful = triton.cdiv(size, block_size) * block_size > 1.3 * size
    return block_size // 2 if is_wasteful and block_size > 32 else block_size


def split_rows(row_count: int, block_rows: int, max_split_count: int) -> tuple[int, int]:
    """Return how many programs share a sum over `row_count` rows, and the rows of each."""
    block_count = triton.cdiv(row_count, block_rows)
    split_size = max(triton.cdiv(block_count, max(max_split_count, 1)), min(block_count, 8))
    return triton.cdiv(block_count, split_size), split_size * block_rows
