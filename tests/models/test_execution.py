"""Deterministic kernels and CPU thread limits."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tests.helpers.networks import build_random_network, create_random_clips
from vidinterp.models import execution
from vidinterp.training.loop import fit_model

aten = torch.ops.aten
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def get_global_settings():
    return {
        "mode": torch.get_deterministic_debug_mode(),
        "fill": torch.utils.deterministic.fill_uninitialized_memory,
        "deterministic": torch.backends.cudnn.deterministic,
        "benchmark": torch.backends.cudnn.benchmark,
    }


def test_deterministic_kernels_restore_settings_after_error(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    expected, observed = get_global_settings(), {}

    @execution.use_deterministic_kernels(torch.device("cuda"))
    def record_settings_and_raise():
        observed.update(get_global_settings())
        torch.ones(2) @ torch.ones(3)

    with pytest.raises(RuntimeError, match="size"):
        record_settings_and_raise()
    assert observed == {"mode": 2, "fill": False, "deterministic": True, "benchmark": False}
    assert get_global_settings() == expected


@given(st.integers(1, 3), st.integers(1, 3), st.booleans(), st.booleans(), st.integers(0, 99))
def test_max_pool3d_gradient_equals_autograd(kernel_size, stride, is_batched, is_transposed, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(2, 3, 4, 5, 6, generator=generator)
    inputs = inputs.transpose(1, 4) if is_transposed else inputs
    inputs = (inputs if is_batched else inputs[0]).requires_grad_()
    outputs, indices = F.max_pool3d(inputs, kernel_size, stride, return_indices=True)
    output_gradient = torch.randn(outputs.shape, generator=generator)
    actual = execution.compute_max_pool3d_gradient(output_gradient, inputs.detach(), indices)
    assert_close(actual, torch.autograd.grad(outputs, inputs, output_gradient)[0])


def test_run_on_cpu_keeps_half_precision_dtype():
    inputs = torch.arange(8.0).view(1, 1, 2, 2, 2).bfloat16()
    actual = execution.run_on_cpu(aten.avg_pool3d.default, (inputs, [2, 2, 2]), {})
    assert_close(actual.flatten(), torch.tensor([3.5], dtype=torch.bfloat16))


def test_run_on_cpu_writes_to_mutable_arguments():
    values, output = torch.tensor([1.0, 2.0]), torch.empty(0)
    assert execution.run_on_cpu(aten.cumsum_.default, (values, 0), {}) is values
    assert execution.run_on_cpu(aten.cumsum.out, (values, 0), {"out": output}) is output
    assert (values.tolist(), output.tolist()) == ([1, 3], [1, 4])


@pytest.mark.parametrize(("row_count", "expected"), [(1, 1), (600, 3), (9000, 4)])
def test_fit_model_limits_threads_by_batch_size(monkeypatch, row_count, expected):
    monkeypatch.setattr(execution, "get_cpu_count", lambda: 16)
    module, observed, original_count = nn.Linear(1000, 1), [], torch.get_num_threads()

    def compute_loss(module, inputs):
        observed.append(torch.get_num_threads())
        return module(inputs[0]).sum()

    torch.set_num_threads(4)
    try:
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        batch = torch.ones(row_count, 1000)
        fit_model(module, lambda *_: batch, compute_loss, steps=2, optimizer=optimizer)
        assert (observed, torch.get_num_threads()) == ([expected] * 2, 4)
    finally:
        torch.set_num_threads(original_count)


def apply_attention(values):
    tokens = values.flatten(2).mT[:, None].contiguous()
    return F.scaled_dot_product_attention(tokens, tokens, tokens)


def warp_frames(values):
    frames = values.flatten(1, 2)
    return F.grid_sample(frames, frames[:, :2].movedim(1, -1).tanh(), align_corners=False)


ATOMIC_OPERATORS = {
    "max_pool3d": lambda x: F.max_pool3d(x, 3, 1),
    "avg_pool3d": lambda x: F.avg_pool3d(x, 3, 1),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x, (3, 5, 5)),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x[:, :, 0], 5),
    "trilinear": lambda x: F.interpolate(x, scale_factor=2.0, mode="trilinear"),
    "bicubic": lambda x: F.interpolate(x[:, :, 0], scale_factor=2.0, mode="bicubic"),
    "reflection_pad": lambda x: F.pad(x, [2] * 6, "reflect"),
    "grid_sample": warp_frames,
    "attention": apply_attention,
}


@pytest.mark.gpu
@requires_cuda
@pytest.mark.parametrize("operator", ATOMIC_OPERATORS.values(), ids=ATOMIC_OPERATORS)
def test_gpu_gradient_is_repeatable_and_equals_cpu(operator):
    values = torch.randn(2, 8, 6, 16, 16, generator=torch.Generator().manual_seed(0))

    def compute_gradient(device):
        inputs = values.to(device, copy=True).requires_grad_()
        with execution.use_deterministic_kernels(inputs.device):
            return torch.autograd.grad(operator(inputs).sin().sum(), inputs)[0].cpu()

    first_gradient = compute_gradient("cuda")
    assert torch.equal(compute_gradient("cuda"), first_gradient)
    assert_close(first_gradient, compute_gradient("cpu"), atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@requires_cuda
@pytest.mark.parametrize(
    ("name", "frame_count", "size"),
    [
        ("i3d_r50", 8, 64),
        ("x3d_m", 4, 64),
        ("slowfast_r50", 8, 64),
        ("s3d", 16, 224),
        ("mvit_base_16x4", 16, 224),
        ("swin3d_t", 4, 64),
    ],
)
def test_gpu_training_of_classifier_is_repeatable(name, frame_count, size):
    module = build_random_network(name, 3).cuda()
    initial_state = {key: value.clone() for key, value in module.state_dict().items()}
    batch = create_random_clips(2, frame_count, size), torch.tensor([0, 2])

    def train_copy():
        module.load_state_dict(initial_state)
        fit_model(
            module,
            lambda *_: batch,
            lambda network, pair: F.cross_entropy(network(pair[0]), pair[1]),
            steps=3,
            optimizer=torch.optim.AdamW(module.parameters(), 1e-4),
        )
        return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])

    assert torch.equal(train_copy(), train_copy())
