"""The graph rewrites are exact. `kernel_checks.py` covers the kernels that they call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.gradient_checks import Apply, compute_expected_norms, randomize_batch_norms
from vidinterp.finterp.gradients.batched import compile_function
from vidinterp.finterp.gradients.batched_network import BatchedNetwork
from vidinterp.finterp.gradients.layers import Convolution


class FoldedFrames(nn.Module):
    """Frames in the batch axis, time-major attention, tied and computed weights, and a mask."""

    def __init__(self):
        super().__init__()
        self.frames = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.GroupNorm(2, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16)
        self.twice, self.unused = nn.Linear(8, 8), nn.Linear(8, 8)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.table, self.head = nn.Embedding(5, 8), nn.Linear(8, 5)
        self.head.weight = self.table.weight

    def forward(self, clips):
        x = self.frames(clips.transpose(1, 2).flatten(0, 1)).relu_().flatten(2).permute(2, 0, 1)
        x = self.block(x + self.table(torch.tensor(2)))[None]
        mask = torch.ones(3, 3, dtype=torch.bool).tril()
        x = F.scaled_dot_product_attention(x, x, x, mask) + F.scaled_dot_product_attention(x, x, x)
        with torch.no_grad():
            gate = x.sigmoid()
        return self.head(self.normed(self.twice(self.twice(x * gate).tanh())).mean((1, 2)))


def check_function(function, module, inputs, tolerance):
    logits, label_norms, predicted_norms = compute_expected_norms(module, inputs, [1] * len(inputs))
    for target, expected in [(1, label_norms), (-1, predicted_norms)]:
        actual_logits, unit_norms, lengths, _ = function(inputs, torch.full((len(inputs),), target))
        assert actual_logits.numpy() == pytest.approx(logits, abs=tolerance * abs(logits).max())
        assert (unit_norms * lengths).numpy() == pytest.approx(expected, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_batched_network_equals_autograd_whatever_axis_holds_the_batch(dtype, tolerance):
    torch.manual_seed(0)
    module, inputs = randomize_batch_norms(FoldedFrames()), torch.randn(3, 3, 3, 11, 11)
    network = BatchedNetwork(module, inputs[0], dtype, None)
    network.gradient_scale.fill_(8)
    check_function(network, module, inputs, tolerance)


@pytest.mark.slow
def test_compiled_network_equals_autograd():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 3)).eval()
    inputs, network = (
        torch.randn(3, 4),
        BatchedNetwork(module, torch.zeros(4), torch.float32, None),
    )
    compiled = compile_function(network, (torch.zeros(3, 4), torch.zeros(3, dtype=torch.int64)))
    check_function(compiled, module, inputs, 1e-5)


def test_batched_network_refuses_custom_backward():
    class ReverseGradient(torch.autograd.Function):
        forward = staticmethod(lambda ctx, values: values.clone())
        backward = staticmethod(lambda ctx, grad: -grad)

    module = nn.Sequential(nn.Linear(2, 2), Apply(ReverseGradient.apply))
    with pytest.raises(RuntimeError, match="ReverseGradient"):
        BatchedNetwork(module, torch.zeros(2), torch.float32, None)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x * max(x.tolist()[0]), "tolist"),
        (lambda x: x * float(x.detach().numpy().max()), "numpy"),
        (lambda x: x / x.data.abs().max(), "data"),
        (lambda x: x.register_hook(torch.sign) and x, "register_hook"),
    ],
)
def test_batched_network_refuses_what_the_graph_would_omit(function, name):
    module = nn.Sequential(nn.Linear(2, 2), Apply(function))
    with pytest.raises(RuntimeError, match=f"Tensor.{name}"):
        BatchedNetwork(module, torch.ones(2), torch.float32, None)


def test_batched_network_omits_gradient_of_padding_index():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(4, 3, padding_idx=-1), nn.Flatten(), nn.Linear(9, 3))
    tokens = torch.tensor([[0, 1, 2], [1, 3, 3], [3, 0, 3]])
    network = BatchedNetwork(module, tokens[0], torch.float32, None)
    check_function(network, module, tokens, 1e-5)


class Block(nn.Module):
    def __init__(self, function, convolution=None, **norm_options):
        super().__init__()
        self.function, self.conv = function, convolution or nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4, **norm_options)

    def forward(self, x):
        return self.function(self, x).mean((2, 3))


def reuse_convolution_output(block, x):
    return block.norm(y := block.conv(x)) * y


def overwrite_residual(block, x):
    y = block.norm(block.conv(x)) + (residual := x * 2)
    residual.zero_()
    return y.relu()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (Block(lambda b, x: (b.norm(b.conv(x)) + x).relu()), ["norm", "residual", "relu"]),
        (Block(lambda b, x: b.norm(b.conv(x)).add_(x).relu_()), ["norm", "residual", "relu"]),
        (Block(lambda b, x: b.norm(b.conv(x).relu())), ["relu"]),
        (Block(lambda b, x: (x * 2).add_(b.norm(b.conv(x)))), ["norm"]),
        (Block(lambda b, x: b.norm(b.conv(x)).add(x, alpha=2)), ["norm"]),
        (Block(lambda b, x: b.norm(b.conv(x)) + x[:, :1]), ["norm"]),
        (Block(overwrite_residual), ["norm", "residual"]),
        (Block(reuse_convolution_output), []),
        (Block(lambda b, x: b.norm(b.conv(b.norm(x)))), []),
        (Block(lambda b, x: b.norm(b.conv(x)), track_running_stats=False), []),
        (Block(lambda b, x: b.conv(b.conv(x))), None),
        (Block(lambda b, x: b.conv(x) * b.conv.bias[0]), None),
        (Block(lambda b, x: b.conv(x), nn.Conv2d(4, 4, 1, groups=2)), None),
        (Block(lambda b, x: b.conv(x), nn.Conv2d(4, 8, 1, groups=4)), None),
    ],
)
def test_convolution_absorbs_only_what_nothing_else_reads(block, expected):
    network = BatchedNetwork(block.eval(), torch.randn(4, 5, 5), torch.float32, "triton")
    absorbed = None
    for node in network.traced.graph.nodes:
        if isinstance(layer := node.meta.get("layer"), Convolution):
            steps = {"norm": layer.batch_norm, "residual": node.args[1:], "relu": layer.has_relu}
            absorbed = [name for name, is_present in steps.items() if is_present]
    assert absorbed == expected
