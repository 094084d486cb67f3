"""Selection by a scoring function, and by the entropy scores that a run stores."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import vidinterp as vi
from tests.helpers.detectors import create_wrapped_detector, write_squares
from vidinterp.labeling import uncertainty
from vidinterp.runs.run import UncertaintyRun

FRAMES = pd.DataFrame(
    {
        "video": list("bbbaaa"),
        "frame": [2, 1, 0, 0, 1, 5],
        "uncertainty": [0.2, 0.9, np.nan, 0.5, 0.2, 0.7],
    },
    index=[5, 3, 9, 1, 0, 7],
)
LABELS = pd.DataFrame({"video": ["b", "a"], "frame": [1, 1]})


@pytest.mark.parametrize(
    ("function", "expected", "scores"),
    [
        (lambda f: f["uncertainty"], "a5 a0 b2 b0", [0.7, 0.5, 0.2, np.nan]),
        (lambda f: f["uncertainty"].sort_values(), "a5 a0 b2 b0", [0.7, 0.5, 0.2, np.nan]),
        (lambda f: f["distance"].tolist(), "a5 b0 b2 a0", [4, 1, 1, 1]),
    ],
)
def test_select_ranks_unlabeled_frames_by_function(function, expected, scores):
    picks = vi.select(FRAMES, LABELS, 10, function)
    assert (picks["video"] + picks["frame"].astype("str")).tolist() == expected.split()
    np.testing.assert_array_equal(picks["score"], scores)


@pytest.mark.parametrize("function", [len, lambda f: f["u"][1:], lambda f: f["video"], print])
def test_select_rejects_function_without_one_number_per_row(function):
    with pytest.raises(vi.InputError, match="strategy must return one number for each of the 6"):
        vi.select(FRAMES, LABELS, 1, function)


@pytest.mark.slow
def test_stored_entropy_gives_picks_of_extended_older_run(tmp_path, monkeypatch):
    videos, truth = write_squares(tmp_path, ["train"] * 3)
    detector, labels = create_wrapped_detector(), truth[truth["frame"] == 1]
    with monkeypatch.context() as patch:
        patch.setattr(uncertainty, "_has_entropy_scores", lambda directory: False)
        vi.uncertainty(detector, videos[:1], tmp_path / "old")
    old, new = (vi.uncertainty(detector, videos, tmp_path / name) for name in ("old", "new"))
    assert "entropy" not in old.frames
    expected = vi.select(old, labels, 20, "entropy")
    monkeypatch.setattr(UncertaintyRun, "load_arrays", None)
    assert_frame_equal(vi.select(new, labels, 20, "entropy"), expected, check_exact=True)
