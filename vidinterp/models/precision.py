"""A device's 16-bit type, and strict float32 arithmetic regardless of global settings."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import repeat
from typing import Any

import torch


def get_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that `device` computes in natively, if it has one."""
    if device.type == "cuda":
        return torch.float16
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if features.get("avx512_bf16") or features.get("amx_bf16") else None


@cache
def prefers_onednn() -> bool:
    """MKL, torch's default, does not use AVX-512 on AMD processors. oneDNN does on all."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and torch.backends.mkldnn.is_available()


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Turn off TensorFloat-32, which cuDNN uses by default, and enable autograd."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    operators = backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn

    # Torch also has legacy flags, and raises on reading one that contradicts `fp32_precision`.
    def set_precision(matmul: str, tf32: bool, precisions: Iterable[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32 = tf32
        for operator, precision in zip(operators, precisions, strict=False):
            operator.fp32_precision = precision

    matmul, tf32, precisions = "highest", True, [each.fp32_precision for each in operators]
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        tf32 = cudnn.allow_tf32
    try:
        set_precision("highest", False, repeat("ieee"))
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        set_precision(matmul, tf32, precisions)
