"""The clips, targets and weights that a detector is trained on."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vidinterp as vi
from tests.helpers.detectors import (
    CPU,
    create_wrapped_detector,
)
from tests.helpers.numbered_videos import read_frame_number, write_numbered_video
from vidinterp.labeling.training_clips import LabeledVideo
from vidinterp.models.detectors.features import VideoFeatures

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def create_labeled_video(tmp_path_factory):
    """Builds a LabeledVideo from the start of a numbered video and (frame, x1) pairs."""
    directory = tmp_path_factory.mktemp("numbered")
    path = write_numbered_video(directory / "v.mp4", 70, rate=10)

    def create_video(length, labeled_boxes, frames, stride):
        detector = create_wrapped_detector(
            frames=frames, stride=stride, size=(48, 80), classes=["a", "b"]
        )
        rows = pd.DataFrame(labeled_boxes, columns=["frame", "x1"]).assign(
            video="v", track="0", label="b"
        )
        tracks = vi.read_tracks(rows.assign(y1=0, x2=rows["x1"] + 16, y2=96))
        features = VideoFeatures(detector.encoder, vi.Video(path, end=length / 10), CPU, directory)
        video = LabeledVideo(features, tracks, detector, 1.3)
        video.interpolate_targets(directory / "unused")
        return video

    return create_video


def test_example_features_targets_and_weights_are_aligned(create_labeled_video):
    features, targets, weights, classes = create_labeled_video(
        37, [(28, 0), (36, 128)], 4, 2
    ).create_example(np.array([32, 34, 36, 38]), (1, 10), None)
    assert [read_frame_number(frame) for frame in features] == [32, 34, 36, 36]
    np.testing.assert_array_equal(targets[:, 0], np.eye(10)[[4, 6, 8, 8]])
    np.testing.assert_allclose(weights, [math.exp(-4 / 3.38), math.exp(-1 / 3.38), 1, 0], 1e-6)
    assert classes.tolist() == [0, 1]


@given(st.data(), st.integers(1, 70), st.integers(1, 6), st.integers(1, 3))
def test_sample_frames_covers_every_valid_clip_position(
    create_labeled_video, data, length, frames, stride
):
    label = data.draw(st.integers(0, length - 1))
    video, rng = (
        create_labeled_video(length, [(label, 0)], frames, stride),
        np.random.default_rng(0),
    )
    sampled = {tuple(video.sample_frames(label, rng)) for _ in range(80)}
    clips = (range(start, start + frames * stride, stride) for start in range(length))
    valid_clips = [tuple(clip) for clip in clips if label in clip]
    assert sampled == ({clip for clip in valid_clips if clip[-1] < length} or {valid_clips[0]})
    assert {min(f, length - 1) for clip in sampled for f in clip} <= set(video.reachable_frames)
