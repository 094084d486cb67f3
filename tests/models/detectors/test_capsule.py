"""The capsule detector: EM routing, the spread loss and the I3D encoder."""

import numpy as np
import pytest
import torch

from tests.helpers.detectors import CPU
from tests.helpers.networks import build_random_network, create_random_clips
from vidinterp.errors import InputError
from vidinterp.models.detectors.capsule import (
    Routing,
    build_capsule_detector,
    compute_spread_loss,
    run_em_routing,
)
from vidinterp.models.detectors.mc_dropout import MonteCarloDropout
from vidinterp.models.torch_utils import use_seed


def test_em_routing_activates_capsule_where_votes_agree():
    with use_seed(0):
        votes = 2 * torch.randn(1, 32, 3, 16)
        pose = torch.randn(16)
        votes[0, :24, 1] = pose + 0.05 * torch.randn(24, 16)
    mean, log_a = run_em_routing(votes, torch.ones(1, 32), torch.zeros(3), -torch.ones(3))
    assert log_a[0, 1].exp() > 10 * log_a[0, [0, 2]].exp().max()
    # Unlike a plain mean, routing rejects the eight outlying votes.
    assert (mean[0, 1] - pose).norm() < (votes[0, :, 1].mean(0) - pose).norm() / 2


def test_em_routing_ignores_inactive_capsule():
    with use_seed(0):
        votes, activations = torch.randn(2, 8, 3, 16), torch.rand(2, 8)
    activations[:, 0] = 0
    shifted_votes = votes.clone()
    shifted_votes[:, 0] += 5
    results = [
        run_em_routing(v, activations, torch.zeros(3), torch.zeros(3))
        for v in (votes, shifted_votes)
    ]
    torch.testing.assert_close(*results)


def test_routing_multiplies_pose_by_transform():
    routing, pose = Routing(1, 2), torch.arange(16.0)
    poses, _ = routing(pose[None, None], torch.ones(1, 1))
    expected = pose.view(4, 4).numpy() @ routing.transforms[0].detach().numpy()
    np.testing.assert_allclose(poses[0].detach().view(2, 4, 4), expected, atol=1e-4)


@pytest.mark.slow
def test_routing_learns_twenty_classes():
    with use_seed(0):
        centers, primary, routing = torch.randn(20, 32), torch.nn.Linear(32, 8 * 17), Routing(8, 20)
        optimizer = torch.optim.Adam([*primary.parameters(), *routing.parameters()], 1e-2)
        for step in range(100):
            capsules = primary(centers + 0.3 * torch.randn(20, 32)).view(20, 8, 17)
            _, log_activations = routing(capsules[..., :16], capsules[..., 16].sigmoid())
            optimizer.zero_grad()
            compute_spread_loss(log_activations, torch.eye(20), step / 100).backward()
            optimizer.step()
    assert (log_activations.argmax(1) == torch.arange(20)).sum() >= 19


@pytest.mark.parametrize(("progress", "expected"), [(0, 0.1**2), (1, 0.8**2 + 0.3**2)])
def test_spread_loss_equals_formula(progress, expected):
    log_activations = torch.tensor([[0.7, 0.6, 0.1], [0.5, 0.5, 0.5]]).log()
    classes = torch.tensor([[1.0, 0, 0], [0, 0, 0]])  # The second clip has no actor.
    assert compute_spread_loss(log_activations, classes, progress).item() == pytest.approx(expected)


@pytest.mark.slow
def test_capsule_encoder_equals_i3d_up_to_res4(tmp_path):
    i3d = build_random_network("i3d_r50", classes=157)  # The head may be another dataset's.
    torch.save({"model_state": i3d.state_dict()}, tmp_path / "I3D.pyth")
    module = build_capsule_detector(tmp_path / "I3D.pyth", 32, ["a", "b"]).module.eval()
    primary_inputs = []
    module.primary.register_forward_pre_hook(lambda _, inputs: primary_inputs.append(inputs[0]))
    with torch.no_grad():
        maps, log_activations = module(batch := create_random_clips(2, 8, 32))
        torch.testing.assert_close(
            primary_inputs[0], torch.nn.Sequential(*i3d.blocks[:5])(batch).mean(2)
        )
    assert (maps.shape, log_activations.shape) == ((2, 1, 8, 32, 32), (2, 2))


@pytest.mark.slow
def test_build_capsule_detector_raises_when_weights_or_size_do_not_fit(tmp_path):
    torch.save({"blocks.0.conv.weight": torch.zeros(64, 3, 1, 7, 7)}, tmp_path / "slow.pt")
    with pytest.raises(InputError, match=r"slow\.pt does not fit pytorchvideo's i3d_r50"):
        build_capsule_detector(tmp_path / "slow.pt", None, [])
    with pytest.raises(InputError, match=r"size.*multiple of 16.*100"):
        build_capsule_detector("tiny", 100, [])


@pytest.mark.slow
def test_capsule_dropout_folds_into_last_convolution():
    with use_seed(0):
        detector = build_capsule_detector("tiny", 32, ["a", "b"]).copy_to_device(CPU)
        features = torch.randint(256, (2, 8, 32, 32, 3), dtype=torch.uint8)
    dropout = MonteCarloDropout(detector, features)
    masks, batch = dropout.draw_masks(1), detector.prepare_inputs(features)
    assert dropout.sample_logits == dropout.run_folded
    torch.testing.assert_close(
        dropout.sample_logits(batch, masks), dropout.run_reference(batch, masks)
    )
