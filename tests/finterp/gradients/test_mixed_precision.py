import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch import nn

from tests.helpers.networks import build_random_network, create_random_clips
from vidinterp.finterp.gradients import cpu_convolution
from vidinterp.finterp.gradients.cpu_convolution import Conv3d
from vidinterp.finterp.gradients.mixed_precision import MixedPrecisionModule

pytestmark = pytest.mark.slow


def create_triple_strategy(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


def compute_gradients(convolve, values, weight):
    inputs = values.clone().requires_grad_(), weight.clone().requires_grad_()
    out = convolve(*inputs)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return out, *torch.autograd.grad(out, inputs, upstream.bfloat16().to(out.dtype))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@given(
    create_triple_strategy(1, 9),
    create_triple_strategy(1, 5),
    create_triple_strategy(1, 3),
    create_triple_strategy(0, 2),
    st.sampled_from([1, 2, 16]),
)
@example((2, 8, 8), (3, 1, 1), (1, 1, 1), (1, 0, 0), 1)  # where torch's own bfloat16 is wrong
@example((4, 5, 3), (3, 3, 3), (1, 2, 3), (1, 1, 0), 1)  # strided, with one output column
@example((5, 7, 6), (3, 1, 1), (2, 2, 3), (1, 0, 0), 1)  # dilated in float32, and strided
@example((4, 9, 8), (3, 3, 3), (1, 2, 2), (1, 1, 1), 16)
@example((5, 6, 6), (5, 1, 1), (2, 1, 1), (2, 0, 0), 16)
def test_conv3d_equals_torch_in_float64(dtype, tolerance, size, kernel, stride, padding, groups):
    assume(all(s + 2 * p >= k > p for s, p, k in zip(size, padding, kernel, strict=True)))
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2, 16, *size, generator=generator).to(dtype)
    weight = torch.randn(16, 16 // groups, *kernel, generator=generator).to(dtype)
    actual = compute_gradients(
        lambda x, w: Conv3d.apply(x, w, stride, padding, groups), values, weight
    )
    exact = compute_gradients(
        lambda x, w: F.conv3d(x, w, None, stride, padding, 1, groups),
        values.double(),
        weight.double(),
    )
    for gradient, expected in zip(actual, exact, strict=True):
        assert (gradient - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(("width", "kernel_width", "stride"), [(3, 3, 3), (5, 3, 3), (2, 1, 2)])
def test_conv3d_avoids_strided_kernel_with_one_output_column(
    monkeypatch, width, kernel_width, stride
):
    """The mock has the fault of pytorch/pytorch#169688, which needs a processor with AMX."""

    def convolve_with_fault(clips, weight, bias, strides, *arguments):
        output = torch.conv3d(clips, weight, bias, strides, *arguments)
        return output + 1 if output.shape[4] == 1 and strides[2] > 1 else output

    torch.manual_seed(0)
    values, weight = torch.randn(1, 4, 4, 4, width), torch.randn(5, 4, 3, 3, kernel_width)
    expected = F.conv3d(values, weight, None, stride)
    monkeypatch.setattr(F, "conv3d", convolve_with_fault)
    actual = Conv3d.apply(values, weight, (stride,) * 3, (0, 0, 0), 1)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("size", [(3, 7, 6), (2, 50, 45)])  # one product, and several a frame
@pytest.mark.parametrize("stride", [(1, 1, 1), (2, 1, 2)])
def test_unfolded_weight_gradient_equals_torch_in_float64(monkeypatch, size, stride):
    monkeypatch.setattr(cpu_convolution, "prefers_onednn", lambda: False)
    monkeypatch.setattr(cpu_convolution, "conv2d_weight", None)
    torch.manual_seed(0)
    values, weight = torch.randn(2, 32, *size), torch.randn(5, 32, 3, 3, 2)
    geometry = stride, (1, 1, 0)
    actual = compute_gradients(lambda x, w: Conv3d.apply(x, w, *geometry, 1), values, weight)[2]
    expected = compute_gradients(
        lambda x, w: F.conv3d(x, w, None, *geometry), values.double(), weight.double()
    )[2]
    assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("channels", [3, 7, 15, 16])
@pytest.mark.parametrize("kernel", [(1, 1), (1, 1, 1), (3, 1, 1)])
def test_strided_shortcut_equals_autograd_when_channels_are_few(channels, kernel):
    torch.manual_seed(0)
    layer = nn.Conv2d if len(kernel) == 2 else nn.Conv3d
    reference_module = nn.Sequential(layer(3, channels, 1), layer(channels, 16, kernel, stride=2))
    example = torch.randn(2, 3, *(8, 28, 28)[-len(kernel) :])

    def run(module, values):
        return torch.autograd.grad(module(values).square().mean(), list(module.parameters()))

    actual = run(MixedPrecisionModule(reference_module, example[0], torch.float32), example)
    for gradient, expected in zip(
        actual, run(reference_module.double(), example.double()), strict=True
    ):
        assert (gradient - expected).norm() <= 1e-4 * expected.norm()


class MixedLayers(nn.Module):
    """Attention with and without options, a dilated convolution and a 3D pool."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv3d(3, 16, 3, padding="same", dilation=(1, 2, 2))
        self.pool = nn.AvgPool3d((1, 16, 16))
        self.qkv = nn.Linear(16, 48)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 5)

    def forward(self, clips):
        tokens = self.pool(self.stem(clips)).flatten(2).mT
        q, k, v = self.qkv(tokens)[:, None].chunk(3, -1)
        attend = F.scaled_dot_product_attention
        mask = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu()
        mixed = attend(q, k, v, scale=2.0) + attend(q, k, v, is_causal=True) + attend(q, k, v, mask)
        return self.head(self.block(mixed[:, 0]).mean(1))


@pytest.mark.parametrize("name", ["i3d_r50", "x3d_m", "mixed"])
def test_mixed_precision_module_equals_original(name):
    torch.manual_seed(0)
    reference_module = MixedLayers().eval() if name == "mixed" else build_random_network(name, 5)
    example = create_random_clips(1, 4, 64, seed=3)

    def run(module):
        logits = module(example)[0]
        actual = torch.autograd.grad(logits[0] - logits[1], list(module.parameters()))
        return logits.detach(), torch.stack([gradient.float().norm() for gradient in actual])

    logits, norms = run(reference_module)
    strict_logits, strict_norms = run(
        MixedPrecisionModule(reference_module, example[0], torch.float32)
    )
    torch.testing.assert_close(strict_logits, logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(strict_norms, norms, atol=1e-4, rtol=1e-2)
    half_logits, half_norms = run(
        MixedPrecisionModule(reference_module, example[0], torch.bfloat16)
    )
    assert half_logits.dtype == torch.float32
    torch.testing.assert_close(half_logits, logits, atol=0.03, rtol=0)
    assert half_norms.sum().item() == pytest.approx(norms.sum().item(), rel=0.08)
