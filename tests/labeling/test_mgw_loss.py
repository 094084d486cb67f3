"""The MGW loss against its formula."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vidinterp as vi


def compute_reference_loss(logits, targets, weights):
    total = 0.0
    for index in np.ndindex(weights.shape):
        p, y = 1 / (1 + np.exp(-logits[index])), targets[index]
        total += weights[index] * np.mean(-y * np.log(p) - (1 - y) * np.log(1 - p))
    return total / max(weights.sum(), 1)


@given(
    seed=st.integers(0, 999), scale=st.sampled_from([0, 0.05, 1]), has_channel_axis=st.booleans()
)
def test_mgw_loss_equals_formula(seed, scale, has_channel_axis):
    rng = np.random.default_rng(seed)
    b, t = rng.integers(1, 4, 2)
    logits, targets = rng.normal(0, 3, (b, t, 3, 4)), rng.random((b, t, 3, 4))
    weights = rng.random((b, t)) * scale
    logits_tensor = torch.from_numpy(logits[:, None] if has_channel_axis else logits)
    loss = vi.mgw_loss(logits_tensor, targets, weights)
    assert loss.item() == pytest.approx(compute_reference_loss(logits, targets, weights))


def test_mgw_loss_weights_loss_not_logits():
    loss = vi.mgw_loss(torch.full((1, 1, 2, 2), 4.0), torch.zeros(1, 1, 2, 2), [[0.5]])
    assert loss.item() == pytest.approx(0.5 * math.log(1 + math.exp(4)))


def test_mgw_loss_ignores_nan_target_when_weight_is_zero():
    logits = torch.zeros(1, 2, 2, 2, dtype=torch.bfloat16, requires_grad=True)
    targets = torch.tensor([1.0, math.nan]).view(1, 2, 1, 1).expand(1, 2, 2, 2)
    loss = vi.mgw_loss(logits, targets, vi.mgw_weights(2, [0], sigma=0)[None])
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert logits.grad.sum((2, 3)).tolist() == [[-0.5, 0]]


@pytest.mark.parametrize("weights", [torch.ones(3), torch.ones(3, 2), torch.ones(2, 1)])
def test_mgw_loss_raises_when_weights_only_broadcast(weights):
    with pytest.raises(vi.InputError, match=r"weights \[B, T\]"):
        vi.mgw_loss(torch.zeros(2, 3, 4, 4), torch.zeros(2, 3, 4, 4), weights)
