import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from vidinterp.finterp.gradients.reference import GradientEvaluator, compute_logit_gradient
from vidinterp.finterp.prefixes import compute_prefix_indices

CPU = torch.device("cpu")


def test_compute_prefix_indices_matches_examples():
    assert compute_prefix_indices(10, 3, 4).tolist() == [[0, 1, 2, 3], [0, 2, 4, 6], [0, 3, 6, 9]]
    assert compute_prefix_indices(3, 2, 5).tolist() == [[0, 0, 0, 0, 1], [0, 0, 1, 1, 2]]
    assert compute_prefix_indices(30, 3, 1).tolist() == [[9], [19], [29]]


@given(st.integers(1, 10**7), st.integers(1, 200), st.integers(1, 64))
def test_compute_prefix_indices_spans_exactly_the_prefix(frame_count, steps, length):
    frames = compute_prefix_indices(frame_count, steps, length)
    for k, row in enumerate(frames.tolist(), 1):
        observed = row[-1] + 1
        assert (observed - 1) * steps < k * frame_count <= observed * steps
        assert row == sorted(row)
        assert length == 1 or row[0] == 0


@given(st.lists(st.floats(-250, 250, width=32), min_size=2, max_size=6), st.data())
def test_logit_gradient_agrees_with_mpmath_however_confident(logits, data):
    target = data.draw(st.integers(0, len(logits) - 1))
    with mpmath.workdps(300):
        total = sum(map(mpmath.exp, logits))
        exact = [mpmath.exp(z) / total - (i == target) for i, z in enumerate(logits)]
        length = mpmath.norm(exact)
        unit = [float(value / length) for value in exact]
    direction, scale = compute_logit_gradient(torch.tensor(logits), torch.tensor(target))
    assert scale.item() == pytest.approx(float(length), rel=1e-10, abs=0)
    np.testing.assert_allclose(direction, unit, atol=1e-6)


@pytest.mark.parametrize("margin", [1.0, 40.0, 300.0])
def test_g_sums_the_norms_of_the_tensors(margin):
    # For a linear layer the two norms are |p - onehot|·|x| and |p - onehot|, and here |x| = 5.
    layer = nn.Linear(2, 2).requires_grad_(False)
    layer.weight.zero_()
    layer.bias.copy_(torch.tensor([margin, 0.0]))
    clip, p_label = torch.tensor([3.0, 4.0]), 1 / (1 + math.exp(margin))
    result = GradientEvaluator(layer, CPU).measure_sample(clip, 1)
    assert result.norms[1] == pytest.approx(6 * math.sqrt(2) * (1 - p_label), rel=1e-6)
    assert result.norms[0] == pytest.approx(6 * math.sqrt(2) * p_label, rel=1e-6, abs=0)


def test_g_counts_tied_parameter_once_and_omits_unused():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.eye_(layer.weight)
    twice = nn.Sequential(layer, layer)
    twice.spare = nn.Parameter(torch.ones(3))
    result = GradientEvaluator(twice, CPU).measure_sample(torch.ones(2), 0)
    assert result.norms[0] == pytest.approx(2 * math.sqrt(0.5) * math.sqrt(2))
