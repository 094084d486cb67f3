"""Folded replicas against plain float64 autograd."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.helpers.gradient_checks import (
    assert_norms_close,
    compute_expected_norms,
    randomize_batch_norms,
    run_engine,
)
from vidinterp.finterp.gradients import selection
from vidinterp.finterp.gradients.folded import FoldedEvaluator, fold_network
from vidinterp.finterp.gradients.self_check import Verdict


class ResidualNetwork(nn.Module):
    """`layer` between a stem and a residual block, with in-place operators that are not folded."""

    def __init__(self, layer):
        super().__init__()
        width = layer.out_channels
        self.stem = nn.Sequential(
            nn.Conv3d(3, layer.in_channels, (3, 7, 7), (1, 2, 2), (1, 3, 3), bias=False),
            nn.BatchNorm3d(layer.in_channels),
            nn.ReLU(),
            nn.MaxPool3d((1, 2, 2), 1),
        )
        self.middle = nn.Sequential(layer, nn.BatchNorm3d(width), nn.SiLU(inplace=True))
        self.branch = nn.Sequential(nn.Conv3d(width, width, 1), nn.BatchNorm3d(width))
        self.head = nn.Sequential(
            nn.AvgPool3d(1), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(width, 4)
        )

    def forward(self, clips):
        features = self.middle(self.stem(clips))
        return self.head((self.branch(features) + features).relu())


def check_evaluator(layer, dtype, tolerance, frame_count=3):
    module, clips = (
        randomize_batch_norms(ResidualNetwork(layer)),
        torch.randn(2, 3, frame_count, 19, 22),
    )
    evaluator = FoldedEvaluator(fold_network(module, clips[0], dtype))
    logits, label_norms, predicted_norms = compute_expected_norms(module, clips[1:], [1])
    result = evaluator.measure_sample(clips[1], 1)
    assert result.logits == pytest.approx(logits[0], abs=tolerance)
    assert result.norms[1] == pytest.approx(label_norms[0], rel=tolerance)
    assert result.norms[result.predicted] == pytest.approx(predicted_norms[0], rel=tolerance)


@pytest.mark.slow
@given(
    kernel=st.sampled_from([(1, 1, 1), (1, 3, 3), (3, 1, 1), (5, 1, 1), (3, 3, 3), (1, 1, 3)]),
    stride=st.sampled_from([(1, 1, 1), (1, 2, 2), (2, 1, 1), (2, 2, 2)]),
    channels=st.sampled_from([(2, 5, 1), (8, 6, 1), (6, 6, 6)]),
    has_bias=st.booleans(),
    frame_count=st.integers(1, 4),
)
def test_folded_evaluator_equals_autograd(kernel, stride, channels, has_bias, frame_count):
    torch.manual_seed(0)
    padding = tuple(size // 2 for size in kernel)
    layer = nn.Conv3d(*channels[:2], kernel, stride, padding, groups=channels[2], bias=has_bias)
    check_evaluator(layer, torch.float32, 1e-4, frame_count)


@pytest.mark.parametrize("groups", [1, 8])
def test_folded_evaluator_runs_in_bfloat16(groups):
    torch.manual_seed(0)
    check_evaluator(nn.Conv3d(8, 8, 3, padding=1, groups=groups), torch.bfloat16, 0.03)


@pytest.mark.parametrize("options", [{"dilation": 2}, {"groups": 2}])
def test_fold_network_refuses_convolution_without_kernel(options):
    module = ResidualNetwork(nn.Conv3d(4, 4, 3, padding=2, **options)).eval()
    with pytest.raises(RuntimeError, match="no kernel"):
        fold_network(module, torch.zeros(3, 3, 19, 22), torch.float32)


@pytest.mark.slow
@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize(
    ("sample_count", "folded_seconds", "is_folded"),
    [(10, 0.5, False), (1000, 0.5, True), (1000, 2.0, False)],
)
def test_engine_folds_only_when_it_pays(monkeypatch, sample_count, folded_seconds, is_folded):
    def measure_signature(selector, executor):
        return Verdict("", folded_seconds if selector._executor_key.startswith("folded") else 1.0)

    torch.manual_seed(0)
    monkeypatch.setattr(selection.ExecutorSelector, "_measure_signature", measure_signature)
    module, methods = randomize_batch_norms(ResidualNetwork(nn.Conv3d(4, 4, 3, padding=1))), []
    clips = torch.randn(9, 3, 3, 19, 22)
    actual, _ = run_engine(
        module, clips, prepare=lambda e: methods.append(e.method), sample_count=sample_count
    )
    assert methods == ["folded replicas" if is_folded else "replicas"]
    assert_norms_close(actual, compute_expected_norms(module, clips, [1] * 9), 1e-4)
