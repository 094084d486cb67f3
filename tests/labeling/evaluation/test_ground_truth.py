import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.annotations.boxes import TRACK_COLUMNS
from vidinterp.labeling.evaluation.ground_truth import read_truth

FRAME_COUNT = 60


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    path = write_numbered_video(tmp_path_factory.mktemp("videos") / "clip.mp4", FRAME_COUNT)
    return vi.read_manifest(pd.DataFrame({"video": ["a", "b"], "path": str(path)}))


def create_truth(frames, empty_frames=(), track=0):
    """Video a has a box on every frame, and video b on `frames`."""
    rows = [("a", f, 0, "cat", 5, 5, 50, 50) for f in range(FRAME_COUNT)]
    rows += [("b", f, track, "cat", 5, 5, 50, 50) for f in frames]
    rows += [("b", f, None, None, *[np.nan] * 4) for f in empty_frames]
    return pd.DataFrame(rows, columns=TRACK_COLUMNS)


@pytest.mark.slow
@given(st.integers(2, 70), st.integers(0, 5), st.sampled_from([0, None]))
def test_read_truth_raises_on_every_nth_frame(videos, step, first, track):
    with pytest.raises(vi.InputError, match="sparse: in 'b'"):
        read_truth(create_truth(range(first, FRAME_COUNT, step), track=track), videos, videos)


@pytest.mark.parametrize(
    ("frames", "empty_frames"),
    [([0, 59], []), ([10], [11]), ([0, 1, 30], []), ([f for f in range(60) if f % 15 < 5], [])],
)
def test_read_truth_raises_on_keyframes(videos, frames, empty_frames):
    with pytest.raises(vi.InputError, match="sparse"):
        read_truth(create_truth(frames, empty_frames), videos, videos)


def test_read_truth_raises_on_sparse_track_beside_dense_track(videos):
    truth = pd.concat([create_truth(range(60)), create_truth(range(0, 60, 6), track=1)])
    with pytest.raises(vi.InputError, match="sparse"):
        read_truth(truth, videos, videos)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frames", "empty_frames"),
    [
        (range(20, 23), []),
        ([*range(6), *range(50, 56)], []),
        ([*range(30), 45], []),
        ([10], [9, 11]),
        (range(0, 60, 2), range(1, 60, 2)),
        ([], [0]),
    ],
)
def test_read_truth_accepts_brief_appearances(videos, frames, empty_frames):
    (boxes,) = read_truth(create_truth(frames, empty_frames), videos, videos)
    assert boxes.table.query("video == 'b'")["frame"].tolist() == list(frames)


def test_read_truth_raises_when_video_has_no_row(videos):
    with pytest.raises(vi.InputError, match="no row for 1 of 2 videos, such as 'b'"):
        read_truth(create_truth([]), videos, videos)


def test_read_truth_raises_when_boxes_exceed_frame_size(videos):
    with pytest.raises(vi.InputError, match="160×96"):
        read_truth(create_truth(range(60)).assign(x2=300), videos, videos)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jhmdb", "davis_videos"])
def test_read_truth_accepts_real_annotations(data, name):
    videos = vi.read_manifest(data / name / "manifest.csv")
    (boxes,) = read_truth(data / name / "tracks.csv", videos, videos)
    assert len(boxes.table) == len(pd.read_csv(data / name / "tracks.csv").dropna(subset="x1"))
