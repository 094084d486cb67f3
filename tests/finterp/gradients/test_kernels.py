import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from vidinterp.finterp.gradients import layers

pytestmark = pytest.mark.slow
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize(
    "variables",
    [{"TRITON_INTERPRET": "1"}, pytest.param({}, marks=[pytest.mark.gpu, requires_cuda])],
    ids=["interpreter", "gpu"],
)
def test_kernels_equal_autograd(variables):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("kernel_checks.py")]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def compiled_kernels(monkeypatch, tmp_path):
    """The kernels that the test launches, compiled for an H100 instead of being run."""
    kernels, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: "H100",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )

    def compile_kernel(kernel, *arguments, warmup, **options):
        kernels.append(run(kernel, *arguments, warmup=True, **options))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(type(triton.runtime.driver), "active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    return kernels


@pytest.mark.parametrize("kind", ["dense", "depthwise", "pool"])
def test_kernels_compile_for_hopper_with_wide_loads(compiled_kernels, kind):
    window = [3, 1, 1, 1] + [3, 2, 1, 1] * 2
    weight = torch.ones(128, 1 if kind == "depthwise" else 128, 3, 3, 3)
    norm = layers.BatchNorm(*torch.ones(4, 128))
    options = kind == "depthwise", norm, True, torch.float16, "triton"
    layer = layers.Convolution(weight, None, window, *options)
    inputs = torch.ones(1, 1, 128, 4, 14, 14, dtype=torch.float16, requires_grad=True)
    output = (layers.MaxPool(window) if kind == "pool" else layer)(torch.zeros(1), inputs)
    output.backward(torch.ones_like(output))

    assert len(compiled_kernels) == (2 if kind == "pool" else 4)
    for kernel in compiled_kernels:
        assert "ld.global.v4" in kernel.asm["ptx"] or "cp.async.cg" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 99 * 1024  # The limit of consumer GPUs.
    tensor_core_count = sum("wgmma" in kernel.asm["ptx"] for kernel in compiled_kernels)
    assert tensor_core_count == (3 if kind == "dense" else 0)
