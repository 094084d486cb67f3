"""Boxes and confidence from sweeps with known masks."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vidinterp.annotations.boxes import BOX_COLUMNS, NO_BOX
from vidinterp.labeling.interpolation.linear import interpolate_boxes
from vidinterp.labeling.propagation.fusion import fuse_sweeps
from vidinterp.labeling.propagation.sweeps import Gap, Sweep, find_gaps, find_mask_box

TRUTH = np.array([100.0, 100, 200, 200]) + np.arange(21)[:, None] * [5, 0, 5, 0]
DISTRACTOR = np.array([600.0, 300, 700, 400])


def fuse_boxes(forward, backward=None, labels=TRUTH[[0, -1]], flow_boxes=None):
    """Fuse frames 1 to 19, given each sweep's mask boxes [21, 4] in frame order."""
    sweeps = [Sweep(0, range(21)), Sweep(1, range(20, -1, -1))][: 1 + (backward is not None)]
    for sweep, boxes in zip(sweeps, (forward, backward), strict=False):
        sweep.boxes, sweep.ious = boxes[sweep.frames], np.full(21, 0.95)
    return fuse_sweeps(Gap("a", range(1, 20), sweeps), labels, flow_boxes)


def replace_boxes(frames, box):
    boxes = TRUTH.copy()
    boxes[frames] = box
    return boxes


@pytest.mark.parametrize("backward", [None, TRUTH])
def test_fuse_sweeps_keeps_exact_boxes_and_label_margins(backward):
    estimate = fuse_boxes(TRUTH, backward)
    np.testing.assert_allclose(estimate.boxes, TRUTH[1:-1])
    assert ((estimate.confidence > 0.9) & (estimate.confidence < 1)).all()
    loose = TRUTH + np.array([0, -40, 0, 0])
    estimate = fuse_boxes(TRUTH, backward, loose[[0, -1]])
    np.testing.assert_allclose(estimate.boxes, loose[1:-1])


@pytest.mark.parametrize("has_two_sweeps", [False, True])
def test_fuse_sweeps_has_no_box_while_object_is_hidden(has_two_sweeps):
    boxes = replace_boxes(slice(8, 12), NO_BOX)
    estimate = fuse_boxes(boxes, boxes if has_two_sweeps else None, flow_boxes=TRUTH[1:-1])
    np.testing.assert_allclose(estimate.boxes, boxes[1:-1])
    np.testing.assert_array_equal(estimate.confidence == 0, np.isnan(boxes[1:-1, 0]))


@pytest.mark.parametrize("wrong_box", [NO_BOX, DISTRACTOR])
def test_fuse_sweeps_ignores_sweep_that_misses_next_label(wrong_box):
    estimate = fuse_boxes(replace_boxes(slice(6, None), wrong_box), TRUTH)
    np.testing.assert_allclose(estimate.boxes[6:], TRUTH[7:-1])
    assert 0 < estimate.confidence[6:].max() < 0.6 < estimate.confidence[0]


def test_fuse_sweeps_prefers_hidden_object_to_distractor():
    estimate = fuse_boxes(
        replace_boxes(slice(8, None), DISTRACTOR), replace_boxes(slice(8, 12), NO_BOX)
    )
    assert np.flatnonzero(np.isnan(estimate.boxes[:, 0])).tolist() == [7, 8, 9, 10]


def test_fuse_sweeps_keeps_mask_inside_box_when_flow_is_left_behind():
    """The right half is occluded on the label, so that side has a large misfit."""
    boxes = replace_boxes(0, TRUTH[0] - [0, 0, 50, 0])
    estimate = fuse_boxes(boxes, flow_boxes=np.tile(TRUTH[0], (19, 1)))
    assert (estimate.boxes[10:, 2] >= TRUTH[11:-1, 2] - 1).all()


def test_fuse_sweeps_follows_sweep_nearer_to_flow_when_other_leaks():
    leaking = TRUTH.copy()
    leaking[5:16, 0] -= 60
    estimate = fuse_boxes(leaking, TRUTH, flow_boxes=TRUTH[1:-1] + 5)
    assert abs(estimate.boxes - TRUTH[1:-1]).max() < 5  # The plain mean is off by up to 45.


def test_fuse_sweeps_uses_flow_when_no_mask_exists():
    estimate = fuse_boxes(replace_boxes(slice(None), NO_BOX), flow_boxes=TRUTH[1:-1])
    np.testing.assert_array_equal(estimate.boxes, TRUTH[1:-1])
    assert not estimate.confidence.any()


@given(st.dictionaries(st.tuples(st.integers(0, 11), st.sampled_from("ab")), st.booleans()))
def test_find_gaps_covers_frames_that_interpolation_fills(labels):
    rows = [(*key, *(TRUTH[0] if has_box else NO_BOX)) for key, has_box in sorted(labels.items())]
    tracks = pd.DataFrame(rows, columns=["frame", "track", *BOX_COLUMNS]).assign(label="x")
    gaps = find_gaps(tracks := tracks.astype({"frame": int}), 12)
    filled = interpolate_boxes(tracks, 12).query("not drawn")
    expected = sorted(zip(filled["frame"], filled["track"], strict=True))
    assert sorted((frame, gap.track) for gap in gaps for frame in gap.frames) == expected
    for gap in gaps:
        for sweep in gap.sweeps:
            assert rows[sweep.row_index][:2] == (sweep.frames[0], gap.track)
            assert set(gap.frames) < set(sweep.frames)


def test_find_mask_box_encloses_positive_logits():
    logits = np.full((16, 16), -4, np.float32)
    assert np.isnan(find_mask_box(logits)).all()
    logits[2:6, 8:16] = 4
    assert find_mask_box(logits).tolist() == [8 / 16, 2 / 16, 1, 6 / 16]
