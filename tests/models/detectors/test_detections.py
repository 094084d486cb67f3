"""Scored boxes from the regions of a detector's maps."""

from types import SimpleNamespace

import numpy as np
import pytest

import vidinterp as vi
from vidinterp.models.detectors.detections import detect_video

VIDEO = type("Video", (), {"width": 8, "height": 6, "path": "v.mp4", "__len__": lambda _: 3})()


def create_detector(maps, probabilities=None):
    classes = [] if probabilities is None else ["a", "b"]
    return SimpleNamespace(classes=classes, predict=lambda video: [(maps, probabilities)])


def test_detect_video_scores_each_region_under_every_class():
    maps = np.zeros((3, 6, 8))
    maps[0, 1:3, 0:2], maps[0, 3, 2] = 1, 0.75  # They touch at a corner.
    maps[0, 5, 6:8], maps[2, 0, 0] = 0.6, 0.8
    frames, boxes, scores = detect_video(create_detector(maps, np.tile([0.2, 0.8], (3, 1))), VIDEO)
    assert frames.tolist() == [0, 0, 2]
    assert boxes.tolist() == [[0, 1, 3, 4], [6, 5, 8, 6], [0, 0, 1, 1]]
    np.testing.assert_allclose(scores, [[0.19, 0.76], [0.12, 0.48], [0.16, 0.64]], 1e-6)


def test_detect_video_returns_empty_arrays_when_nothing_is_found():
    detections = detect_video(create_detector(np.zeros((3, 2, 2))), VIDEO)
    assert [array.shape for array in detections] == [(0,), (0, 4), (0, 1)]


@pytest.mark.parametrize(
    ("maps", "message"),
    [
        (np.zeros((2, 2, 2)), "2 maps for 3 frames"),
        (np.zeros((4, 2, 2)), "4 maps for 3 frames"),
        (np.full((3, 2, 2), np.nan), "probabilities"),
    ],
)
def test_detect_video_raises_when_maps_are_invalid(maps, message):
    with pytest.raises(vi.InputError, match=message):
        detect_video(create_detector(maps), VIDEO)
