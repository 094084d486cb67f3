"""Where a replica's time goes on one CPU thread, and how fast its products run.

    python benchmarks/scan_profile.py [--models xclip i3d_r50]

The peak is the faster of torch's and oneDNN's rates on a product of 2048×2048 matrices.
Of five passes, the one with the fewest page faults is reported: the profiler's own allocations make
the heap grow, which a scan's passes stop doing after the first two.
"""

import argparse
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from random_models import create_random_model
from torch.utils.flop_counter import FlopCounterMode

from vidinterp.finterp.gradients.folded import FoldedEvaluator, fold_network
from vidinterp.finterp.gradients.memory import set_heap_retention
from vidinterp.finterp.gradients.mixed_precision import MixedPrecisionModule
from vidinterp.finterp.gradients.reference import GradientEvaluator
from vidinterp.finterp.gradients.selection import has_batch_norm
from vidinterp.models.precision import get_half_dtype
from vidinterp.models.torch_utils import copy_for_inference

CPU = torch.device("cpu")
DTYPE = get_half_dtype(CPU) or torch.float32
PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "mkldnn_convolution", "convolution_backward"}
PRODUCTS |= {"slow_conv3d_forward", "_slow_conv2d_forward", "_slow_conv2d_backward"}
PRODUCTS |= {f"_scaled_dot_product_flash_attention_for_cpu{suffix}" for suffix in ("", "_backward")}


def count_convolution_backward_flops(
    grad_shape: torch.Size, _: torch.Size, weight_shape: torch.Size, *options: Any, **__: Any
) -> int:
    """Count each gradient as one forward pass. Torch's formula ignores the number of groups."""
    needs_input_grad, needs_weight_grad, _ = options[-1]
    pass_count = needs_input_grad + needs_weight_grad
    return pass_count * 2 * grad_shape.numel() * weight_shape[1:].numel()


FLOP_FORMULAS = {
    torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1],
    torch.ops.aten.convolution_backward: count_convolution_backward_flops,
}


def measure_peak_gflops() -> float:
    def time_call(function: Callable[[], object]) -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    matrix = torch.randn(2048, 2048).to(DTYPE)
    blocked = matrix.to_mkldnn()
    products = (
        partial(torch.mm, matrix, matrix),
        partial(torch.nn.functional.linear, blocked, blocked),
    )
    return 2 * 2048**3 / min(map(time_call, products * 4)) / 1e9


def create_evaluator(module: torch.nn.Module, clip: torch.Tensor) -> GradientEvaluator:
    """Return one replica of a long scan."""
    if has_batch_norm(module):
        return FoldedEvaluator(fold_network(module, clip, DTYPE))
    return GradientEvaluator(MixedPrecisionModule(module, clip, DTYPE), CPU)


def profile_pass(run_pass: Callable[[], object]) -> tuple[int, float, dict[str, float]]:
    """Return the number of page faults, the seconds, and each operator's seconds."""
    first_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    with torch.profiler.profile() as profile:
        start = time.perf_counter()
        run_pass()
        total = time.perf_counter() - start
        fault_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - first_count
    events = profile.key_averages()
    seconds = {e.key.removeprefix("aten::"): e.self_cpu_time_total / 1e6 for e in events}
    return fault_count, total, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["xclip", "i3d_r50"])
    torch.set_num_threads(1)
    set_heap_retention(True)
    for name in parser.parse_args().models:
        model = create_random_model(name)
        clip = torch.randn(3, model.frames, model.preprocess.crop, model.preprocess.crop)
        evaluator = create_evaluator(copy_for_inference(model.module), clip)
        target = int(evaluator.measure_sample(clip, None).logits.argmin())
        with FlopCounterMode(display=False, custom_mapping=FLOP_FORMULAS) as counter:
            evaluator.measure_sample(clip, target)
        peak = measure_peak_gflops()
        passes = [profile_pass(partial(evaluator.measure_sample, clip, target)) for _ in range(5)]
        fault_count, total, seconds = min(passes, key=lambda result: result[0])
        product_seconds = sum(seconds.get(key, 0) for key in PRODUCTS)
        rate = counter.get_total_flops() / product_seconds / 1e9
        fraction = product_seconds / total
        print(f"\n{name}: {total:.2f} s, {fraction:.0%} in products at {rate:.0f} GFLOP/s")
        print(f"{fault_count:,} page faults")
        print(f"Peak in {DTYPE}: {peak:.0f} GFLOP/s before, {measure_peak_gflops():.0f} after")
        for key in sorted(seconds, key=seconds.__getitem__, reverse=True)[:12]:
            print(f"{seconds[key] / total:6.1%} {key}")


if __name__ == "__main__":
    main()
