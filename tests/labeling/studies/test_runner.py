import shutil
import subprocess
import sys
import threading
from math import inf
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import vidinterp as vi
from tests.helpers.detectors import Net, create_wrapped_detector, write_squares
from vidinterp.annotations.labels import BoxLabels
from vidinterp.apps.cli.main import app
from vidinterp.apps.notebook.studies import open_examples
from vidinterp.labeling.interpolation.linear import interpolate_boxes
from vidinterp.labeling.studies import simulation
from vidinterp.labeling.training_clips import LabeledVideo

pytestmark = pytest.mark.slow

ROUNDS = ["10%", "25%"]  # 5 and 13 of the 52 training frames
GRID = [
    {"strategy": ["apu", "entropy", "random", "equidistant", "videos"], "budgets": ROUNDS},
    {"strategy": "random", "lam": 0.25, "tau": 0.3, "budgets": ROUNDS},
    {"strategy": "random", "sigma": 0, "budgets": "10%"},
]
FRAME_KEY = ["video", "frame"]


def run_study(videos, truth, directory, grid, seeds=1, **options):
    options = {
        "detector": create_wrapped_detector(Net(classes=2), classes=["blue", "red"]),
        "steps": 3,
    } | options
    return vi.study(videos, truth, directory, grid, seeds, batch=2, **options)


def load_detectors(study, **conditions):
    rounds = study.rounds.merge(pd.DataFrame([conditions]))
    return [
        vi.load_detector(study.path / "models" / key, Net(classes=2)) for key in rounds["model"]
    ]


def get_fingerprints(study, **conditions):
    return [detector.settings["weights"] for detector in load_detectors(study, **conditions)]


def record_calls(patch, name):
    mock = Mock(wraps=getattr(simulation, name))
    patch.setattr(simulation, name, mock)
    return mock.call_args_list


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp("squares"))


@pytest.fixture(scope="module")
def finished(squares, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        names = ("fit_detector", "compute_uncertainty", "compute_evaluation")
        calls = {name: record_calls(patch, name) for name in names}
        return run_study(*squares, tmp_path_factory.mktemp("study"), GRID), calls


def test_study_shares_common_rounds_between_settings(finished):
    study, calls = finished
    assert len(study.results) == 13
    # Round one: random frames at two σ, equidistant, whole videos. Round two: five strategies.
    assert len(calls["fit_detector"]) == len(calls["compute_evaluation"]) == 4 + 5
    assert len(list(study.path.glob("runs/*"))) == 2  # APU and entropy read the same one.
    assert len(set(get_fingerprints(study, strategy="random", round=1))) == 2


def test_study_parses_inputs_and_resolves_device_once(squares, tmp_path):
    names = ["parse_manifest", "read_labels", "detect_label_type", "resolve_tracks"]
    counts = dict.fromkeys([*names, "resolve_device", "select_split_videos"], 0)
    videos, truth = squares
    grid, detector = {"budgets": ROUNDS}, create_wrapped_detector(Net())

    def count_call(frame, event, _):
        if event == "call" and frame.f_code.co_name in counts:
            # A path is the labels file of a round's detector, since the truth is a DataFrame.
            counts[frame.f_code.co_name] += not isinstance(frame.f_locals.get("source"), Path)

    # Unlike a mock, the profiler also sees the calls through each module's own import.
    threading.setprofile_all_threads(count_call)
    try:
        study = vi.study(videos, truth, tmp_path, grid, 1, detector=detector, steps=1, batch=2)
    finally:
        threading.setprofile_all_threads(None)
    assert study.results["labels"].tolist() == [5, 13]
    assert counts.pop("select_split_videos") == 2  # train and test
    assert counts == dict.fromkeys(counts, 1)


def test_study_adds_new_frames_up_to_each_budget(finished):
    study, _ = finished
    for _, picks in study.picks.query("sigma > 0").groupby(["strategy", "lam"]):
        assert picks.groupby("round").size().tolist() == [5, 8]
        assert not picks.duplicated(FRAME_KEY).any()
    for detector, total in zip(load_detectors(study, strategy="apu"), (5, 13), strict=True):
        assert len(detector.labels) == total


def test_study_starts_videos_strategy_from_whole_videos(finished):
    first = finished[0].picks.query("round == 1 and sigma > 0")
    video_counts = first.groupby("strategy")["video"].nunique()
    assert video_counts.to_dict() == dict.fromkeys(video_counts.index, 4) | {"videos": 1}


def test_study_round_equals_public_functions(squares, finished, tmp_path):
    (videos, truth), study = squares, finished[0]
    picks = study.picks.query("strategy == 'apu'")
    labels = truth.merge(picks.query("round == 1")[FRAME_KEY])
    start = create_wrapped_detector(Net(classes=2), classes=["blue", "red"])
    detector = vi.train_detector(videos, labels, tmp_path / "d", detector=start, steps=3, batch=2)
    assert detector.settings["weights"] == get_fingerprints(study, strategy="apu", round=1)[0]
    expected_picks = vi.select(vi.uncertainty(detector, videos, tmp_path / "run"), labels, 8)
    assert (
        expected_picks[FRAME_KEY].to_numpy().tolist()
        == picks.query("round == 2")[FRAME_KEY].to_numpy().tolist()
    )

    expected, condition = vi.evaluate(detector, videos, truth), "strategy == 'apu' and round == 1"
    assert study.results.query(condition).iloc[0][expected.summary.index].tolist() == [
        *expected.summary
    ]
    for name in ("by_class", "by_area"):
        table = getattr(expected, name)
        stored = getattr(study, name).query(condition)[table.columns].reset_index(drop=True)
        pd.testing.assert_frame_equal(stored, table, check_dtype=False)


@pytest.mark.parametrize("strategy", ["apu", "entropy", "videos"])
def test_study_uses_only_picked_labels(finished, tmp_path, strategy):
    clean_study = finished[0]
    videos, truth = write_squares(tmp_path / "data")
    for file in tmp_path.glob("data/v[45]/*.png"):
        Image.fromarray(255 - np.asarray(Image.open(file))).save(file)
    picks = clean_study.picks.query("strategy == @strategy")
    picked = truth.merge(picks.query("round == 1")[FRAME_KEY])
    unpicked = truth.drop(picked.merge(truth.reset_index())["index"])
    wrong = unpicked.assign(x1=0, y1=0, x2=5, y2=5, track="other", label="blue")
    absent = wrong.loc[wrong["frame"] == 6, FRAME_KEY]
    corrupt = pd.concat([picked, wrong[wrong["frame"] != 6], absent], ignore_index=True)

    corrupted_study = run_study(
        videos, corrupt, tmp_path / "study", {"strategy": strategy, "budgets": ROUNDS}
    )
    before, after = (
        get_fingerprints(study, strategy=strategy) for study in (clean_study, corrupted_study)
    )
    assert before[0] == after[0]
    pd.testing.assert_frame_equal(corrupted_study.picks, picks.reset_index(drop=True))
    assert before[1] != after[1]  # The second round picked corrupted boxes.


def test_study_never_trains_or_selects_on_test_videos(finished):
    study, calls = finished
    tables = [table for args, _ in calls["fit_detector"] for table in (args[0], args[1].table)]
    tables += [table for args, _ in calls["compute_uncertainty"] for table in args[1:3]]
    assert set(pd.concat([*tables, study.picks])["video"]) == {"v0", "v1", "v2", "v3"}
    assert {tuple(args[2]["video"]) for args, _ in calls["compute_evaluation"]} == {("v4", "v5")}


def test_study_resumes_to_same_result(squares, finished, tmp_path, monkeypatch, capsys):
    grid = {"budgets": ROUNDS}
    with monkeypatch.context() as patch:
        patch.setattr(simulation, "compute_uncertainty", lambda *a, **k: sys.exit())
        with pytest.raises(SystemExit):
            run_study(*squares, tmp_path, grid)
    assert len(vi.open_study(tmp_path).results) == 1
    assert "1 round to do" in capsys.readouterr().err

    trainings = record_calls(monkeypatch, "fit_detector")
    resumed = run_study(*squares, tmp_path, grid)
    assert (len(trainings), resumed.pending) == (1, 0)
    assert get_fingerprints(resumed, strategy="apu") == get_fingerprints(
        finished[0], strategy="apu"
    )


def test_study_retrains_after_temporary_read_failure(squares, tmp_path, monkeypatch):
    def fail_on_v1(video):
        if video.video.path.name == "v1":
            raise vi.InputError("v1: the decoder hung")

    grid = {"strategy": "equidistant", "budgets": "25%"}
    with monkeypatch.context() as patch:
        patch.setattr(LabeledVideo, "cache_features", fail_on_v1)
        with pytest.raises(vi.InputError, match="'v1' cannot be read"):
            run_study(*squares, tmp_path, grid)
    assert run_study(*squares, tmp_path, grid).results["labels"].tolist() == [13]


def test_study_adds_new_seeds_with_other_picks(squares, finished, tmp_path, monkeypatch):
    directory = shutil.copytree(finished[0].path, tmp_path / "study")
    trainings = record_calls(monkeypatch, "fit_detector")
    extended = run_study(
        *squares, directory, {"strategy": ["apu", "videos"], "budgets": "10%"}, seeds=2
    )
    assert (len(trainings), len(extended.results)) == (2, 13 + 4)
    for _, picks in extended.picks.query("budgets == '10%' and sigma > 0").groupby("strategy"):
        assert picks.duplicated(FRAME_KEY).sum() < 5


def test_study_raises_when_directory_holds_other_job(squares, finished, tmp_path):
    (videos, truth), directory = squares, finished[0].path
    for name, changed in {
        "steps": {"steps": 4},
        "truth": {"truth": truth.assign(x2=truth["x2"] + 1)},
        "videos": {"videos": videos.iloc[1:]},
        "detector": {"detector": create_wrapped_detector()},
    }.items():
        with pytest.raises(vi.InputError, match=f"other settings: .*{name}"):
            run_study(
                **{"videos": videos, "truth": truth, "directory": directory, "grid": GRID} | changed
            )
    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(vi.InputError, match="is not a study"):
        run_study(videos, truth, tmp_path, GRID)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_study_raises_before_writing_when_inputs_are_invalid(squares, finished, tmp_path):
    videos, truth = squares
    copied = videos.assign(path=videos["path"].mask(videos["video"] == "v4", videos["path"][0]))
    for manifest, options, cause in [
        (videos.drop(columns="split"), {}, "column 'split'"),
        (copied, {}, "'v4'.* is a copy of the training video 'v0'"),
        (videos, {"detector": load_detectors(finished[0], round=1)[0]}, "no round has picked"),
        (videos, {"seeds": 0}, "seeds .* got 0"),
    ]:
        with pytest.raises(vi.InputError, match=cause):
            run_study(manifest, truth, tmp_path / "study", GRID, **options)
    assert not (tmp_path / "study").exists()


def test_simulated_labels_mark_absences_and_omit_unpicked_tracks():
    rows = [("a", f, "left", "x", 0, 0, 4, 4) for f in (0, 1, 8, 9)]
    rows += [("a", f, "stays", "x", 5, 5, 9, 9) for f in range(10)]
    rows += [("a", 3, "unseen", "x", 1, 1, 2, 2), ("b", 3, "unseen", "x", 1, 1, 2, 2)]
    truth = vi.read_tracks(
        pd.DataFrame(rows, columns=["video", "frame", "track", "label", "x1", "y1", "x2", "y2"])
    )
    picks = pd.DataFrame({"video": list("aaab"), "frame": [0, 5, 9, 0]})
    tracks = BoxLabels(truth).select_frames(picks).table
    # Training hashes this table, so it must be in the form that `train_detector` would read.
    pd.testing.assert_frame_equal(tracks, vi.read_tracks(tracks))
    assert "unseen" not in set(tracks["track"])
    assert tracks.query("video == 'b'")["frame"].tolist() == [0]  # labeled as empty
    boxes = interpolate_boxes(tracks.query("video == 'a'"), 10)
    assert boxes.query("frame == 5")["track"].tolist() == ["stays"]


def test_study_command_evaluates_light_detector_on_val_split(squares, tmp_path):
    videos, truth = squares
    videos.replace("test", "val").to_csv(tmp_path / "videos.csv", index=False)
    truth.to_csv(tmp_path / "truth.csv", index=False)
    (tmp_path / "grid.toml").write_text('[[grid]]\nsigma = [inf, 0]\nbudgets = ["10%", "100%"]\n')
    line = "study {0}/videos.csv --truth {0}/truth.csv --grid {0}/grid.toml --out {0}/study"
    line += " --seeds 1 --encoder tiny --size 16 --steps 2"
    result = CliRunner().invoke(app, line.format(tmp_path).split())
    assert result.exit_code == 0, result.output
    header, *rows = (row.split() for row in result.stdout.splitlines())
    assert header[:4] == ["sigma", "budget", "seeds", "mask_iou"]
    assert [(float(row[0]), row[1]) for row in rows] == [
        (sigma, budget) for sigma in (inf, 0) for budget in ("10%", "100%")
    ]


def test_open_study_reads_moved_study_without_torch(finished, tmp_path):
    moved = shutil.copytree(finished[0].path, tmp_path / "moved")
    code = "import sys, vidinterp as vi, vidinterp.apps.notebook.studies;"
    code += "s = vi.open_study(sys.argv[1]); s.summary, s.picks; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, moved], check=True)


def test_open_examples_uses_labels_and_picks_of_study(squares, finished, tmp_path):
    study = finished[0]
    moved = squares[0].assign(path=lambda videos: str(tmp_path) + "/" + videos["video"])
    (example,) = open_examples([study.path], [], None).values()
    picks = study.picks.query("strategy == 'apu'")
    assert example.labels[FRAME_KEY].to_numpy().tolist() == sorted(
        picks[FRAME_KEY].to_numpy().tolist()
    )
    assert set(example.videos.index) == {"v0", "v1", "v2", "v3"}
    video = picks["video"].iloc[0]
    assert len(example.open_video(video)) == 13
    (relocated,) = open_examples([study.path], [], moved).values()
    assert relocated.open_video(video) is None
    (with_other_truth,) = open_examples(
        [study.path], [], None, truth=squares[1].assign(video="x")
    ).values()
    assert with_other_truth.truth.empty
