"""The sparse-labeling notebooks, on runs that the demo does not have."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import vidinterp as vi
from tests.helpers.detectors import create_wrapped_detector, write_squares
from tests.helpers.scripted_tracking import script_confidence
from tests.helpers.small_runs import (
    FRAME_COUNT,
    create_run,
    create_true_tracks,
    create_uncertainty_run,
    write_videos,
)
from vidinterp.runs.records import Record

pytestmark = pytest.mark.slow

TARGETS, TIMELINES = "labeling-figure-1-targets-1", "labeling-figure-3-selections-1"
APU_PICKS = "labeling-apu-picks-1"


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_videos(tmp_path_factory.mktemp("videos"))


def read_timelines(figure):
    """Return the frames on each timeline of the first video, by title."""
    axes = figure.axes[1]
    names = (label.get_text().partition(" (")[0] for label in axes.get_yticklabels())
    frames = (markers.get_offsets()[:, 0].tolist() for markers in axes.collections)
    return dict(zip(names, frames, strict=True))


def test_mgw_notebook_draws_stored_or_passed_truth(run_notebook, videos, tmp_path, monkeypatch):
    def read_dashed_left_edges(figure):
        dashed = (box for axes in figure.axes for box in axes.patches if not box.get_fill())
        pitch = figure.axes[0].images[1].get_extent()[0]
        return {round(box.get_x() % pitch) for box in dashed}

    monkeypatch.chdir(tmp_path)  # No demo is needed when a run is passed.
    run = create_uncertainty_run(tmp_path / "run", videos)
    assert read_dashed_left_edges(run_notebook("mgw", rounds=run.path)[TARGETS]) == {
        30,
        50,
        70,
        90,
        110,
    }
    create_true_tracks(videos).assign(x1=1.0).to_csv("truth.csv", index=False)
    assert read_dashed_left_edges(
        run_notebook("mgw", rounds=run.path, truth="truth.csv")[TARGETS]
    ) == {1}


def test_selection_notebook_shows_stored_or_passed_picks(run_notebook, videos, tmp_path):
    run = create_uncertainty_run(tmp_path / "run", videos)
    run.save_tables(picks=pd.DataFrame({"video": "late.mp4", "frame": [3]}))
    timelines = read_timelines(run_notebook("selection", rounds=run.path)[TIMELINES])
    assert (timelines["Your picks"], timelines["APU"]) == ([10, 90, 3], [10, 90, 40])
    run.save_tables(picks_labels=pd.DataFrame({"video": "late.mp4", "frame": [10, 20]}))
    assert read_timelines(run_notebook("selection", rounds=run.path)[TIMELINES])["Your picks"] == [
        10,
        20,
        3,
    ]
    (tmp_path / "picks.csv").write_text("video,frame\nlate.mp4,77\n")
    outputs = run_notebook("selection", rounds=run.path, picks=tmp_path / "picks.csv")
    assert read_timelines(outputs[TIMELINES])["Your picks"] == [10, 90, 77]


@pytest.mark.parametrize("splits", [["val"] * 4, ["test", "train", "train", "test"]])
def test_selection_notebook_picks_within_available_split(run_notebook, videos, tmp_path, splits):
    rows = {"frame": np.arange(FRAME_COUNT), "uncertainty": np.linspace(0, 1, FRAME_COUNT)}
    record = Record(rows, {"maps": np.zeros((FRAME_COUNT, 8, 8), np.uint8)})
    run = create_run(tmp_path / "run", "uncertainty", videos.assign(split=splits), lambda _: record)
    image_axes = run_notebook("selection", rounds=run.path)[TIMELINES].axes[::2]
    eligible = videos["video"][np.array(splits) != "test"]
    assert {axes.get_title() for axes in image_axes} <= set(eligible)


def test_notebooks_shorten_ids_that_are_paths(run_notebook, videos, tmp_path):
    videos = videos.assign(video="/home/someone/" + videos["video"])
    rows = {"frame": np.arange(FRAME_COUNT), "uncertainty": np.linspace(0, 1, FRAME_COUNT)}
    record = Record(rows, {"maps": np.zeros((FRAME_COUNT, 8, 8), np.uint8)})
    run = create_run(tmp_path / "run", "uncertainty", videos, lambda _: record)
    run.save_tables(labels=create_true_tracks(videos).query("frame in [10, 90]"))
    mgw, selection = (run_notebook(name, rounds=run.path) for name in ("mgw", "selection"))
    texts = [axes.get_title() for axes in selection[TIMELINES].axes]
    texts += mgw["captions"] + selection["captions"]
    texts += selection[APU_PICKS]["video"].tolist()
    named = [text for text in texts if ".mp4" in text]
    assert len(named) >= 3
    assert "someone" not in "".join(named)


def test_cheaper_labels_notebook_scores_unlabeled_frames_or_notes_missing_truth(
    run_notebook, videos, tmp_path
):
    run = create_uncertainty_run(tmp_path / "run", videos)
    run.save_tables(
        labels=create_true_tracks(videos).query("frame % 3 == 0").assign(y1=0.0, y2=10.0)
    )
    run.save_tables(truth=create_true_tracks(videos).assign(y1=0.0, y2=20.0))
    outputs = run_notebook("cheaper", rounds=run.path, sample=1, max_labels=1)
    row = outputs["labeling-carried-boxes"].iloc[0]
    assert (row["videos"], row["straight"]) == (1, pytest.approx(0.5, abs=0.01))
    run.save_tables(truth=create_true_tracks(videos)[:0])
    notes = run_notebook("cheaper", rounds=run.path)["notes"]  # one per missing result
    methods, _, table, figure, *_ = notes
    assert "dense `truth`" in methods
    assert "dense `truth`" in table
    assert "no figure" in figure


def test_cheaper_labels_notebook_compares_sam2_from_manifest(
    run_notebook, sam2_checkpoint, tmp_path, monkeypatch
):
    write_squares(tmp_path, ("train", "train", "test"))
    script_confidence(monkeypatch, lambda *_: 0.9)
    inputs = {"videos": tmp_path / "manifest.csv", "truth": tmp_path / "tracks.csv"}
    outputs = run_notebook("cheaper", **inputs, checkpoint=sam2_checkpoint, max_labels=2)
    table = outputs["labeling-quality-methods"].set_index(["method", "labels"])
    assert table.loc[("sam2", 1), ["videos", "iou"]].tolist() == pytest.approx([2, 1], abs=0.04)
    assert table.loc[("linear", 1), "iou"] < 0.5 < table.loc[("linear", 2), "iou"]
    names = {trace.name for trace in outputs["labeling-quality-by-strategy"].data}
    assert names >= {"Random", "Propagation"}


def test_mgw_notebook_plots_gaussian_of_sigma_parameter(run_notebook, videos, tmp_path):
    run = create_uncertainty_run(tmp_path / "run", videos)
    plot = run_notebook("mgw", rounds=run.path, sigma=2)["labeling-figure-2-weights"]
    y = next(trace.y for trace in plot.data if trace.name == "MGW (σ = 2)")
    assert y == pytest.approx(stats.norm.pdf(range(9), 4, 2) / stats.norm.pdf(0, 0, 2))


def test_selection_notebook_spreads_picks_that_fixed_score_clusters(run_notebook, videos, tmp_path):
    frames = np.arange(FRAME_COUNT)
    rows = {"frame": frames, "uncertainty": np.exp(-(((frames - 50.1) / 8) ** 2))}
    record = Record(rows, {"maps": np.zeros((FRAME_COUNT, 8, 8), np.uint8)})
    run = create_run(tmp_path / "run", "uncertainty", videos, lambda _: record)
    figure = run_notebook("selection", rounds=run.path)["labeling-figure-5-apu-1"]
    by_u, _, by_apu, by_fixed_score = (
        sorted(text.get_position()[0] for text in axes.texts) for axes in figure.axes
    )
    assert by_u == by_fixed_score == [49, 50, 51, 52]
    assert by_apu == [45, 50, 52, 55]  # U + D is 1.51 at 55, 1.49 at 45, and then 1.19 at 52


def test_notebooks_build_every_table_from_study(run_notebook, tmp_path):
    videos, truth = write_squares(tmp_path / "squares")
    grid = [
        {"strategy": ["apu", "apu_local", "random", "videos"], "budgets": ["10%", "25%"]},
        {"budgets": [["10%", "20%"], ["100%"]]},
        {"sigma": [1.3, 0], "lam": [0.5, 1], "tau": [0.4, 0.3], "budgets": "10%"},
    ]
    options = {"detector": create_wrapped_detector(), "steps": 1, "batch": 2}
    study = vi.study(videos, truth, tmp_path / "study", grid, 1, **options)
    outputs = {}
    for name in ("mgw", "selection", "budget"):
        outputs |= run_notebook(name, studies=study.path)
    tables = {name.removeprefix("labeling-table-") for name in outputs if "-table-" in name}
    assert {name[:2] for name in tables} == {f"0{number}" for number in (1, 3, 4, 5, 6, 7, 8, 9)}
    timelines = [axes.get_yticklabels() for axes in outputs[TIMELINES].axes[1::2]]
    assert [len(labels) for labels in timelines] == [4, 4]  # one for each strategy
    label_row = outputs[TARGETS].axes[0]
    assert len(label_row.patches) == 2  # The span runs from one label to the next.
