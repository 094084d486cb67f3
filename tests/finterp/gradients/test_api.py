import numpy as np
import pytest
import torch
from torch import nn

import vidinterp as vi
from tests.helpers.gradient_checks import Apply, assert_norms_close, compute_expected_norms


def create_skeleton_network():
    torch.manual_seed(0)
    layers = nn.Conv1d(6, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 4))


INPUTS = torch.randn(70, 6, 10, generator=torch.Generator().manual_seed(0))
LABELS = [index % 4 for index in range(70)]


@pytest.mark.slow
@pytest.mark.parametrize("convert", [torch.as_tensor, lambda values: np.asarray(values)[::1]])
def test_compute_gradient_norms_equals_autograd(convert):
    module = create_skeleton_network().requires_grad_(False)
    with torch.inference_mode():
        result = vi.compute_gradient_norms(
            module, convert(INPUTS.double()), convert(LABELS), "float32"
        )
    assert_norms_close(result, compute_expected_norms(module, INPUTS, LABELS), 1e-4)
    assert module.training
    assert all(p.grad is None and not p.requires_grad for p in module.parameters())


def test_compute_gradient_norms_uses_predictions_without_labels():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(20, 3))
    tokens = torch.randint(9, (2, 5))
    logits, _, expected = compute_expected_norms(module, tokens, [0, 0])
    result = vi.compute_gradient_norms(module, tokens, precision="float32")
    assert_norms_close(result, (logits, expected, expected), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": [0]}, r"labels.*70"),
        ({"labels": [0.0] * 70}, r"labels.*float64"),
        ({"labels": [0] * 69 + [4]}, r"labels\[69\].*4"),
        ({"labels": [-1] * 70}, r"labels\[0\].*-1"),
        ({"inputs": INPUTS[:0]}, "inputs"),
        ({"inputs": INPUTS[:, :5]}, r"\[1, 5, 10\]"),
        ({"inputs": INPUTS.index_fill(0, torch.tensor(65), torch.nan)}, r"inputs\[65\]"),
        ({"precision": "half"}, "precision.*half"),
        ({"module": torch.tanh}, "module"),
        ({"module": create_skeleton_network().append(nn.Softmax(1))}, "probabilities"),
        ({"module": create_skeleton_network().append(Apply(torch.squeeze))}, r"logits.*\[4\]"),
    ],
)
def test_compute_gradient_norms_refuses_bad_argument(changes, message):
    arguments = {"module": create_skeleton_network(), "inputs": INPUTS, "labels": LABELS} | changes
    with pytest.raises(vi.InputError, match=message):
        vi.compute_gradient_norms(**arguments)
