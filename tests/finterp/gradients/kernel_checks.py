"""Each Triton kernel against autograd, on a GPU or in Triton's interpreter.

Triton reads TRITON_INTERPRET when it is imported, so `test_kernels.py` runs this file in a process
of its own.
"""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.helpers.gradient_checks import compute_expected_norms, randomize_batch_norms
from vidinterp.finterp.gradients import layers
from vidinterp.finterp.gradients.batched_network import BatchedNetwork
from vidinterp.finterp.gradients.kernels.launch import split_rows

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3}
# (size, kernel size, stride, padding, dilation) of the three axes
AXES = st.tuples(
    *[
        st.tuples(
            st.integers(1, 6),
            st.integers(1, 3),
            st.integers(1, 3),
            st.integers(0, 2),
            st.integers(1, 2),
        )
    ]
    * 3
)
POINT = (1, 1, 1, 0, 1)


def parse_axes(axes):
    assume(all(n + 2 * p > d * (k - 1) for n, k, _, p, d in axes))
    return *zip(*axes, strict=True), [value for axis in axes for value in axis[1:]]


def assert_close(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert (actual.cpu() - expected).norm() <= TOLERANCES[dtype] * expected.norm() + 1e-6


@pytest.mark.parametrize("is_depthwise", [False, True])
@settings(max_examples=10)
@given(
    AXES,
    st.sampled_from([3, 8, 10, 70]),
    st.integers(1, 20),
    st.booleans(),
    st.sampled_from([*TOLERANCES]),
)
@example((POINT, (2, 1, 2, 0, 1), (5, 4, 2, 3, 1)), 10, 7, True, torch.float32)
@example((POINT, POINT, (5, 3, 1, 1, 1)), 70, 140, True, torch.float16)  # several tiles
@example((POINT, (25, 1, 1, 0, 1), (23, 1, 1, 0, 1)), 8, 5, True, torch.float16)  # split rows
def test_convolution_equals_autograd(is_depthwise, axes, channel_count, out_count, is_fused, dtype):
    size, kernel_size, stride, padding, dilation, window = parse_axes(axes)
    torch.manual_seed(0)
    out_count, groups = (channel_count,) * 2 if is_depthwise else (out_count, 1)
    convolution = nn.Conv3d(
        channel_count, out_count, kernel_size, stride, padding, dilation, groups
    )
    norm = randomize_batch_norms(nn.BatchNorm3d(out_count))
    norm.weight.data[0] = 0  # A residual branch starts so, and its scale still has a gradient.
    tensors = norm.weight, norm.bias, norm.running_mean, (norm.running_var + norm.eps).rsqrt()
    folded_norm = layers.BatchNorm(*(tensor.detach().to(DEVICE) for tensor in tensors))
    layer = layers.Convolution(
        convolution.weight.detach().to(DEVICE), convolution.bias.detach().to(DEVICE), window,
        is_depthwise, folded_norm if is_fused else None, is_fused, dtype, "triton",
    )  # fmt: skip
    inputs = torch.randn(2, 1, channel_count, *size)
    residual, grad = torch.randn(2, 2, *convolution(inputs[0]).shape)
    leaves = [t.to(DEVICE, copy=True).requires_grad_() for t in (torch.zeros(2), inputs, residual)]
    leaves = leaves[: 2 + is_fused]
    output = layer(*leaves)
    norms, *gradients = torch.autograd.grad(output, leaves, grad.to(output))

    module = nn.Sequential(convolution, *[norm] * is_fused).double()
    for index in range(2):
        sources = [t[index].double().requires_grad_() for t in (inputs, residual)][: 1 + is_fused]
        expected = module(sources[0]) + (sources[1] if is_fused else 0)
        assert_close(output[index].detach(), expected.relu() if is_fused else expected, dtype)
        # The kernel's own mask, since rounding can flip the sign of a value near 0.
        masked_grad = grad[index].double() * (output[index].cpu() > 0 if is_fused else 1)
        exact = torch.autograd.grad(expected, [*sources, *module.parameters()], masked_grad)
        for actual, expected_gradient in zip(gradients, exact, strict=False):
            assert_close(actual[index], expected_gradient, dtype)
        assert_close(norms[index], sum(g.norm() for g in exact[len(sources) :]), dtype)


def test_split_rows_example_is_split():
    assert split_rows(25 * 23, 64, 24)[0] > 1


@settings(max_examples=10)
@given(AXES, st.sampled_from([3, 70]))
def test_max_pool_equals_autograd_with_ties(axes, channel_count):
    axes = [(n, k, s, min(p, k // 2), 1 if p else d) for n, k, s, p, d in axes]
    size, kernel_size, stride, padding, dilation, window = parse_axes(axes)
    torch.manual_seed(0)
    inputs = torch.randint(-3, 1, (2, channel_count, *size)).float().requires_grad_()
    expected = F.max_pool3d(inputs, kernel_size, stride, padding, dilation)
    actual = layers.MaxPool(window)(None, inputs.to(DEVICE)[:, None])[:, 0].cpu()
    assert torch.equal(actual, expected)
    grad = torch.randn(expected.shape)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (actual, expected)))


class Network(nn.Module):
    """Every replaced layer, in 1 to 3 dimensions, with frames folded into the batch axis."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv3d(3, 8, (1, 1, 3), 1, "same", bias=False), nn.BatchNorm3d(8)
        )
        self.pool = nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d((1, 2)))
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, affine=False))
        self.temporal = nn.Conv1d(8, 8, 2, padding="valid", groups=8)
        self.tokens, self.head = nn.Linear(8, 6), nn.Linear(6, 4)

    def forward(self, clips):
        x = self.pool(self.stem(clips).transpose(1, 2).flatten(0, 1))
        x = self.temporal((self.branch(x) + x).relu().flatten(2).contiguous())
        return self.head(self.tokens(x.mT).tanh().mean((0, 1)))[None]


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_network_of_replaced_layers_equals_autograd(dtype):
    torch.manual_seed(0)
    module, inputs = randomize_batch_norms(Network()), torch.randn(2, 3, 2, 5, 8)
    logits, expected, _ = compute_expected_norms(module, inputs, [1, 2])
    inputs = inputs.to(DEVICE)
    network = BatchedNetwork(module.to(DEVICE), inputs[0], dtype, "triton")
    assert sum("layer" in node.meta for node in network.traced.graph.nodes) == 6
    actual_logits, unit_norms, lengths, _ = network(inputs, torch.tensor([1, 2], device=DEVICE))
    assert_close(actual_logits, torch.from_numpy(logits), dtype)
    assert_close(unit_norms * lengths, torch.from_numpy(expected), dtype)
