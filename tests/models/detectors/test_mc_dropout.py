"""Monte Carlo dropout: each fast method against ten full passes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.helpers.detectors import CPU, Net, create_wrapped_detector
from vidinterp.errors import InputError
from vidinterp.models.detectors import mc_dropout
from vidinterp.models.detectors.architectures import build_detector
from vidinterp.models.detectors.light import build_light_detector
from vidinterp.models.detectors.mc_dropout import MonteCarloDropout
from vidinterp.models.torch_utils import use_seed


def create_features(seed, size=(16, 24)):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (2, 4, *size, 3), generator=generator, dtype=torch.uint8)


def apply_per_frame(net, x):
    return torch.stack([net.last_2d(net.dropout(frame)) for frame in x.unbind(2)], 2)


def convert_to_numpy(net, x):
    return torch.from_numpy(net.last(net.dropout(x)).detach().numpy())


def add_in_place(net, x):
    return x[:, :1].clone().add_(net.last(net.dropout(x)))


NETWORKS = {
    "last convolution": (Net(), "run_folded"),
    "another rate": (Net(dropout=nn.Dropout3d(0.1)), "run_folded"),
    "dropout in the class head too": (Net(classes=2), "run_folded"),
    "transposed": (Net(lambda n, x: n.upsample(n.dropout(x))), "run_folded"),
    "upsampled": (
        Net(lambda n, x: F.interpolate(n.last(n.dropout(x)), scale_factor=(1, 2, 2))[:, 0]),
        "run_folded",
    ),
    "skip connection around the dropout": (
        Net(lambda n, x: n.last(n.dropout(x)) + x[:, :1]),
        "run_folded",
    ),
    "frame by frame": (Net(apply_per_frame, nn.Dropout2d(0.5)), "run_folded"),
    "nonlinearity before the convolution": (
        Net(lambda n, x: n.last(n.dropout(x).tanh())),
        "run_shared",
    ),
    "convolution used twice": (Net(lambda n, x: n.last(x) * n.last(n.dropout(x))), "run_shared"),
    "elementwise": (Net(dropout=nn.Dropout(0.5)), "run_shared"),
    "conversion to NumPy": (Net(convert_to_numpy), "run_reference"),
    "in place": (Net(add_in_place), "run_reference"),
}


class FixedMask(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, values):
        return values * self.scale


@pytest.mark.slow
@pytest.mark.parametrize(("module", "method_name"), NETWORKS.values(), ids=NETWORKS)
def test_sample_logits_equals_ten_passes_with_same_masks(module, method_name):
    detector = create_wrapped_detector(
        module, classes=["a", "b"] if module.head else []
    ).copy_to_device(CPU)
    dropout = MonteCarloDropout(detector, create_features(0))
    assert dropout.sample_logits.__name__ == method_name

    masks, clips = dropout.draw_masks(7), detector.prepare_inputs(create_features(1))
    reference, expected = copy.deepcopy(module).eval(), []
    for kept in next(iter(masks.values())):
        reference.dropout = FixedMask(kept / (1 - module.dropout.p))
        expected.append(detector.parse_outputs(reference(clips), clips)[0])
    assert len(expected) == 10
    assert_close(dropout.sample_logits(clips, masks), torch.stack(expected), atol=1e-5, rtol=1e-4)
    assert_close(dropout.run_reference(clips, masks), torch.stack(expected), atol=1e-5, rtol=1e-4)


def test_light_detector_runs_trunk_once_when_folded():
    detector = build_light_detector("tiny", 32, ["a", "b"]).copy_to_device(CPU)
    dropout, clips = (
        MonteCarloDropout(detector, create_features(0, (32, 32))),
        detector.prepare_inputs(create_features(1, (32, 32))),
    )
    masks, trunk_outputs = dropout.draw_masks(0), []
    expected = dropout.run_reference(clips, masks)
    detector.module.narrow.register_forward_hook(
        lambda _, x, y: trunk_outputs.append(y.detach().numpy())
    )
    assert_close(dropout.run_folded(clips, masks), expected)
    assert dropout.sample_logits == dropout.run_folded
    assert [len(values) for values in trunk_outputs] == [2]


def test_draw_masks_drops_channels_at_layer_rate():
    dropout = MonteCarloDropout(
        create_wrapped_detector(Net(dropout=nn.Dropout3d(0.25))).copy_to_device(CPU),
        create_features(0),
    )
    kept = torch.cat([dropout.draw_masks(seed)[8, 1, 1, 1] for seed in range(50)])
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)


def test_dropout_uses_full_passes_when_activations_are_large(monkeypatch):
    monkeypatch.setattr(mc_dropout, "_MAX_ACTIVATION_ELEMENTS", 1000)
    dropout = MonteCarloDropout(create_wrapped_detector().copy_to_device(CPU), create_features(0))
    assert dropout.sample_logits == dropout.run_reference


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Net(dropout=nn.Identity()), "calls no dropout layer"),
        (Net(lambda n, x: n.last(F.dropout3d(x, 0.5, n.training))), "F.dropout"),
        (Net(dropout=nn.Dropout3d(0.0)), r"'dropout' \(p=0.0\) changes no map"),
        (Net(dropout=nn.Identity(), classes=2), "'head_dropout' .* changes no map"),
    ],
)
def test_dropout_raises_when_passes_are_identical(module, cause):
    with pytest.raises(InputError, match=f"identical.*{cause}"):
        MonteCarloDropout(create_wrapped_detector(module).copy_to_device(CPU), create_features(0))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_capsule_graph_equals_cpu_passes_on_new_inputs():
    with use_seed(0):
        detector = build_detector("capsule", "tiny", 32, ["a", "b"])
        windows = [torch.randint(256, (n, 8, 32, 32, 3), dtype=torch.uint8) for n in (2, 2, 1, 2)]
    gpu, cpu = (
        MonteCarloDropout(detector.copy_to_device(torch.device(device)), windows[0])
        for device in ("cuda", "cpu")
    )
    assert gpu.sample_logits == gpu.run_graphed
    results = [
        gpu.sample_logits(gpu.detector.prepare_inputs(window), gpu.draw(i))
        for i, window in enumerate(windows)
    ]
    for seed, (window, actual) in enumerate(zip(windows, results, strict=True)):
        expected = cpu.plain(cpu.detector.prepare_inputs(window), cpu.draw(seed))
        assert_close(actual.cpu(), expected, atol=3e-3, rtol=0)
