import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from vidinterp.finterp.gradients.cpu_linear import Linear, record_gradient_norms
from vidinterp.finterp.gradients.mixed_precision import MixedPrecisionModule
from vidinterp.finterp.gradients.reference import GradientEvaluator


@pytest.mark.slow
@given(st.integers(1, 12), st.integers(1, 40), st.integers(1, 40), st.integers(1, 3), st.booleans())
@example(1, 40, 40, 1, False)
@example(7, 40, 40, 2, False)
def test_factored_norm_equals_norm_of_explicit_gradient(n, inputs, outputs, uses, used_otherwise):
    torch.manual_seed(0)
    weight, bias = nn.Parameter(torch.randn(outputs, inputs)), nn.Parameter(torch.randn(outputs))
    batches = torch.randn(uses, n, inputs)

    def compute_loss(linear):
        total = sum(linear(rows, weight, bias).sin().sum() for rows in batches)
        return total + weight.square().sum() if used_otherwise else total

    expected = [
        g.norm().item() for g in torch.autograd.grad(compute_loss(F.linear), [weight, bias])
    ]
    with record_gradient_norms([weight, bias]) as norms:
        torch.autograd.grad(compute_loss(Linear.apply), [weight, bias], allow_unused=True)
    assert [norms[weight].item(), norms[bias].item()] == pytest.approx(expected, rel=1e-3)
    # No hook is left, and the layer gives whole gradients again.
    after = torch.autograd.grad(compute_loss(Linear.apply), weight)[0]
    assert after.norm().item() == pytest.approx(expected[0], rel=1e-3)


class UnusualLayers(nn.Module):
    """Patches with a remainder, tied weights, a computed weight and a sparse gradient."""

    def __init__(self):
        super().__init__()
        self.tubes = nn.Conv3d(3, 8, (2, 4, 4), (2, 4, 4))
        self.point = nn.Conv3d(8, 8, 1)
        self.patches = nn.Conv2d(8, 32, 2, 2)
        self.along = nn.Conv1d(32, 32, 1)
        self.twice = nn.Linear(32, 32)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
        self.sparse = nn.Embedding(4, 32, sparse=True)
        self.table, self.head = nn.Embedding(5, 32), nn.Linear(32, 5)
        self.head.weight = self.table.weight

    def forward(self, clips):
        x = self.point(self.tubes(clips).relu_()).mean(2)
        x = self.along(self.patches(x).view(1, 32, -1)).mT
        x = x + self.sparse(torch.tensor([1, 1, 2, 3])) + self.table(torch.tensor(2))
        return self.head(self.normed(self.twice(self.twice(x).tanh())).mean(1)[0])[None]


def test_mixed_precision_module_equals_autograd_on_unusual_layers():
    torch.manual_seed(0)
    module, clip, direction = UnusualLayers(), torch.randn(3, 5, 18, 21), torch.randn(5)
    module(clip[None])[0].backward(direction)
    expected = sum(weight.grad.to_dense().norm().item() for weight in module.parameters())

    tuned = MixedPrecisionModule(module, clip, torch.float32)
    for evaluator in (GradientEvaluator(each, torch.device("cpu")) for each in (tuned, module)):
        evaluator.run_forward(clip)
        for _ in range(2):
            assert evaluator.run_backward(direction).item() == pytest.approx(expected, rel=1e-5)
