import shutil

import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.small_runs import create_true_tracks
from vidinterp.widgets.inputs import RunInputs


@pytest.fixture
def run(runs, tmp_path):
    """A run with labels on frames 10 and 90, and a pick that was selected with a label on 5."""
    run = vi.open_run(shutil.copytree(runs.uncertainty.path, tmp_path / "run"))
    picks = pd.DataFrame({"video": ["late.mp4"], "frame": [40]})
    run.save_tables(picks=picks, picks_labels=create_true_tracks(runs.videos).query("frame == 5"))
    return run


def get_frames(table):
    return set(table["frame"])


def test_stored_picks_use_their_stored_labels(run):
    inputs = RunInputs(run)
    assert get_frames(inputs.labels) == {10, 90}
    assert (get_frames(inputs.picks), get_frames(inputs.picks_labels)) == ({40}, {5})


def test_stored_picks_are_dropped_when_labels_are_overridden(run):
    inputs = RunInputs(run, labels=create_true_tracks(run.videos).query("frame == 7"))
    assert (inputs.picks, get_frames(inputs.picks_labels)) == (None, {7})


def test_overridden_picks_use_run_labels(run):
    inputs = RunInputs(run, picks=pd.DataFrame({"video": ["late.mp4"], "frame": [3]}))
    assert (get_frames(inputs.picks), get_frames(inputs.picks_labels)) == ({3}, {10, 90})


def test_skip_unmatched_falls_back_to_stored_tables(run):
    other = create_true_tracks(pd.DataFrame({"video": ["other.mp4"]}))
    inputs = RunInputs(run, labels=other, picks=other, truth=other, skip_unmatched=True)
    assert (get_frames(inputs.picks), get_frames(inputs.picks_labels)) == ({40}, {5})
    assert set(inputs.truth["video"]) == set(run.videos["video"])
