"""The box head's targets, loss and decoding."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vidinterp.models.detectors import box_head
from vidinterp.models.detectors.box_head import BoxHead, BoxOutputs, create_box_targets

OVERLAPPING = np.array([[0.1, 0.2, 0.55, 0.9], [0.35, 0.1, 0.8, 0.8]])


def create_perfect_outputs(boxes, classes, class_count):
    """Return the outputs for one frame that equal its targets."""
    targets = torch.from_numpy(create_box_targets(boxes, classes, 16, 16))[None]
    is_true = targets[..., 2:3] == torch.arange(class_count)
    return BoxOutputs(targets[..., 0].logit(1e-6), targets[..., 3:], 40.0 * is_true - 20)


@pytest.mark.slow
def test_decode_boxes_separates_overlapping_actors_and_their_classes():
    outputs = create_perfect_outputs(OVERLAPPING, np.array([2, 0]), 3)
    ((boxes, scores),) = box_head.decode_boxes(outputs, torch.tensor([0.7, 0.1, 0.2]), (200, 100))
    order = boxes[:, 0].argsort()
    np.testing.assert_allclose(boxes[order], [[20, 20, 110, 90], [70, 10, 160, 80]], atol=1e-3)
    np.testing.assert_allclose(scores[order], [[0, 0, 1], [1, 0, 0]], atol=1e-4)


@pytest.mark.slow
def test_decode_boxes_yields_empty_arrays_when_frame_has_no_actor():
    outputs = create_perfect_outputs(np.empty((0, 4)), np.empty(0, int), 3)
    ((boxes, scores),) = box_head.decode_boxes(outputs, torch.ones(3) / 3, (200, 100))
    assert (boxes.shape, scores.shape) == ((0, 4), (0, 3))


@given(*[st.floats(-0.2, 0.95)] * 2, *[st.floats(0.001, 1.2)] * 2)
def test_box_targets_give_any_box_one_peak_and_unit_weight(x, y, width, height):
    box = np.array([x, y, x + width, y + height])
    targets = create_box_targets(box[None], np.array([0]), 6, 9)
    row, column = np.unravel_index(targets[..., 0].argmax(), (6, 9))
    center = box.clip(0, 1).reshape(2, 2).mean(0)
    assert targets[row, column, 0] == 1
    assert (np.abs(center * [9, 6] - [column + 0.5, row + 0.5]) <= 0.501).all()
    assert targets[..., 1].sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "expected"), [([1, 1], []), ([0, 2], [0, 2])])
def test_box_loss_trains_only_classes_that_share_a_clip(classes, expected):
    head = BoxHead(4, class_count=3)
    targets = torch.from_numpy(create_box_targets(OVERLAPPING, np.array(classes), 8, 8))
    class_targets = torch.tensor(np.bincount(classes, minlength=3) / 2)[None]
    outputs = head(torch.ones(1, 1, 8, 8, 4))
    loss = box_head.compute_box_loss(outputs, targets[None, None], torch.ones(1, 1), class_targets)
    (gradient,) = torch.autograd.grad(loss, outputs.class_logits)
    assert gradient.flatten(0, 3).any(0).nonzero().flatten().tolist() == expected
