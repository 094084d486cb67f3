"""The light detector's regularization in training."""

import pytest
import torch

from vidinterp.models.detectors import light
from vidinterp.models.torch_utils import use_seed


@pytest.fixture
def detector(dino_directory):
    with use_seed(0):
        detector = light.build_light_detector(dino_directory, 56, [])
        light.add_heads(detector, True, None)
        torch.nn.init.normal_(detector.module.box_head.output.weight)
    return detector


@pytest.mark.slow
def test_training_outputs_of_mirrored_clips_are_in_original_coordinates(detector, monkeypatch):
    module = detector.module
    monkeypatch.setattr(light, "_FEATURE_DROPOUT", 0)
    module.dropout.p = 0
    with use_seed(0), torch.no_grad():
        clip = torch.randint(-30, 30, (1, module.narrow.in_features, 4, 4, 4), dtype=torch.int8)
        monkeypatch.setattr(light, "get_half_dtype", lambda device: None)
        maps, boxes = module.train()(clip.expand(16, -1, -1, -1, -1))
        (plain_map, flipped_map), expected = module.eval()(torch.cat([clip, clip.flip(-1)]))
    maps -= light._TRAINING_LOGIT_OFFSET
    is_mirrored = ~torch.isclose(maps, plain_map, atol=1e-5).flatten(1).all(1)
    assert 0 < is_mirrored.sum() < 16
    index = is_mirrored.int().argmax()
    torch.testing.assert_close(maps[index], flipped_map.flip(-1))
    torch.testing.assert_close(boxes.center_logits[index], expected.center_logits[1].flip(-1))
    x1, y1, x2, y2 = expected.corners[1, 0, 2, 3].tolist()
    assert boxes.corners[index, 0, 2, 0].tolist() == pytest.approx(
        [1 - x2, y1, 1 - x1, y2], abs=1e-4
    )
    torch.testing.assert_close(boxes.corners[is_mirrored.int().argmin()], expected.corners[0])


@pytest.mark.slow
def test_iou_loss_weights_frames_and_skips_empty_ones(detector):
    targets, logits = torch.zeros(1, 3, 4, 4), torch.full((1, 3, 4, 4), -40.0)
    targets[0, :2, :2], logits[0, 0, :2], logits[0, 1:, 1:3] = 1, 40, 40  # IoU 1, 1/3 and none
    arguments = logits, targets, torch.tensor([[1, 0.5, 0.5]])
    assert light.compute_iou_loss(detector, *arguments) == pytest.approx(0.5 * (2 / 3) / 2)
    detector.module.box_head = None  # as in a detector of release 0.1.0
    assert light.compute_iou_loss(detector, *arguments) == 0
