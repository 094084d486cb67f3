import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.dashboards import find_series, get_statistics
from tests.helpers.small_runs import (
    create_true_tracks,
)
from vidinterp.labeling.interpolation.linear import compute_box_error


@pytest.mark.slow
def test_toggle_joins_track_when_truth_uses_other_ids(runs):
    truth = create_true_tracks(runs.videos)
    labels = truth[truth["frame"].isin([0, 99])].assign(track="mine")
    view = vi.explore(runs.videos, labels=labels, truth=truth)
    assert max(find_series(view, "Error (1 − IoU)")["y"]) == 1
    view.toggle(50)
    assert max(find_series(view, "Error (1 − IoU)")["y"]) == 0
    for frame in (0, 50, 99):
        view.toggle(frame)
    assert get_statistics(view)["Sum of weights"] == "0.0"
    view.toggle(20)
    assert get_statistics(view)["Labelled frames"] == "1 of 100"


def test_toggle_keeps_interpolation_without_truth(runs):
    truth = create_true_tracks(runs.videos)
    view = vi.explore(runs.videos, labels=truth[truth["frame"].isin([0, 40])])
    view.toggle(10)
    assert [layer["name"] for layer in view.boxes] == ["Drawn", "Interpolated"]
    assert view.boxes[0]["corners"][1] == [30, 20, 70, 80]


def test_compute_box_error_counts_missing_and_extra_boxes():
    def create_boxes(*rows):
        return pd.DataFrame(
            [(f, x, 0, x + 10, 10) for f, x in rows], columns=["frame", "x1", "y1", "x2", "y2"]
        )

    truth = create_boxes((0, 0), (1, 0), (1, 50), (2, 0), (3, 0))
    predicted = create_boxes((0, 5), (1, 0), (2, 0), (2, 50), (4, 0))
    np.testing.assert_allclose(
        compute_box_error(predicted, truth, 6), [2 / 3, 0.5, 0.5, 1, 1, np.nan]
    )


def test_view_opens_with_training_settings(runs):
    run = vi.open_run(runs.uncertainty.path)
    run.settings["stride"], run.info["training"] = 2, {"sigma": "3.0"}
    view = vi.explore(run, view="mgw")
    assert (view.stride, view.sigma) == (2, 3)
    assert find_series(view, "Weight (the max)")["y"][16] == pytest.approx(np.exp(-0.5), abs=1e-4)
