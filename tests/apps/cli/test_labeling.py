import io
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.annotation_tools import CvatSimulator
from tests.helpers.detectors import FRAME_COUNT, write_squares
from vidinterp.apps.cli.main import main

pytestmark = pytest.mark.slow


def run_main(line):
    """Run a command line in this process, and return its exit status."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["vidinterp", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
    return exit_info.value.code


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("round")
    write_squares(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        options = "--encoder tiny --size 16 --steps 60"
        assert run_main(f"train manifest.csv --labels labels.csv --out model {options}") == 0
        assert run_main("uncertainty manifest.csv --detector model --out run") == 0
    return directory


@pytest.fixture(autouse=True)
def _change_to_copy(trained_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained_directory, tmp_path / "copy"))


def read_frame_keys(path):
    table = pd.read_csv(path)
    return list(zip(table["video"], table["frame"], strict=True))


def test_select_needs_only_manifest_in_first_round(capsys, tmp_path):
    line = "select manifest.csv --budget 4 --out first.csv"
    assert run_main(line) == 2
    assert "random or equidistant" in capsys.readouterr().err
    assert run_main(f"{line} --strategy equidistant --export images") == 0
    assert read_frame_keys("first.csv") == [(f"v{i}", FRAME_COUNT // 2) for i in range(4)]
    assert sorted(
        read_frame_keys(tmp_path / "copy" / "first-images" / "index.csv")
    ) == read_frame_keys("first.csv")


def test_train_exits_1_when_video_is_skipped(capsys):
    video_path = Path(vi.read_manifest("manifest.csv")["path"][0])
    shutil.rmtree(video_path) if video_path.is_dir() else video_path.unlink()
    assert run_main("train manifest.csv --labels labels.csv --out m --encoder tiny --steps 1") == 1
    assert "skipped 1 unreadable video, such as 'v0'" in capsys.readouterr().err


def test_select_excludes_labeled_frames_of_run():
    assert run_main("select run --budget 100% --out picks.csv --export cvat") == 0
    unlabeled = {
        (f"v{i}", frame) for i in range(4) for frame in range(FRAME_COUNT) if frame not in (1, 11)
    }
    assert sorted(read_frame_keys("picks.csv")) == sorted(unlabeled)
    assert vi.open_run("run").load_table("picks")["frame"].tolist() == [
        f for _, f in read_frame_keys("picks.csv")
    ]


def test_label_attribute_sets_classes_in_every_command():
    for name in ("labels.csv", "tracks.csv"):
        tracks = pd.read_csv(name)
        tracks.assign(label="person", action=tracks["label"]).to_csv(name, index=False)
    option = "--label-attribute action"
    training = "--encoder tiny --size 16 --steps 1"
    assert run_main(f"train manifest.csv --labels labels.csv --out m {training} {option}") == 0
    assert vi.load_detector("m").classes == ["blue", "red"]
    evaluation = "evaluate manifest.csv --detector m --truth tracks.csv"
    assert (run_main(evaluation), run_main(f"{evaluation} {option}")) == (2, 0)
    for name, source in (("a", "run"), ("b", "manifest.csv")):
        selection = f"select {source} --labels labels.csv --strategy random --budget 2"
        assert run_main(f"{selection} --out {name}.csv --export cvat {option}") == 0
        assert '"red"' in Path(f"{name}-cvat/labels.json").read_text()
    Path("grid.toml").write_text('[[grid]]\nstrategy = "random"\nbudgets = ["10%"]\n')
    study_line = "study manifest.csv --truth tracks.csv --grid grid.toml --out study --seeds 1"
    assert run_main(f"{study_line} {training} {option}") == 0
    assert set(vi.open_study("study").by_class["label"]) == {"blue", "red"}


def test_cvat_rounds_keep_only_drawn_boxes(capsys):
    Path("drawn").mkdir()
    expected = {}
    for number, source in (
        (9, "manifest.csv"),
        (10, "run --labels drawn"),
        (11, "run --labels drawn"),
    ):
        line = f"select {source} --strategy random --budget 8 --out p{number}.csv --export cvat"
        assert run_main(line) == 0
        out = Path(f"p{number}-cvat")
        for (video, xml), picks in pd.read_csv(out / "index.csv").groupby(["video", "annotations"]):
            tool = CvatSimulator(
                (out / xml).read_bytes(), (out / "labels.json").read_bytes(), FRAME_COUNT
            )
            frame = picks["frame"].iloc[0]  # The other pick is left as it was suggested.
            assert (video, frame) not in expected
            if number == 9:
                tool.draw("red", frame, [1, 1, 5, 5])
            else:
                tool.move(0, frame, 2)
            if number == 11:
                deleted_key = next(key for key in expected if key[0] == video)
                del expected[deleted_key], tool.tracks[0][1][deleted_key[1]]
            expected[video, frame] = round(tool.get_box(-(number == 9), frame)[0], 2)
            Path(f"drawn/round{number}-{video}.xml").write_bytes(tool.export())
        tracks = vi.read_tracks("drawn", "manifest.csv")
        assert tracks.set_index(["video", "frame"])["x1"].to_dict() == expected
        assert (tracks.groupby("video")["track"].nunique() == 1).all()
        assert ("disagree on 4 of the boxes" in capsys.readouterr().err) == (number == 11)


def test_dashboard_uses_labels_and_lambda_of_picks():
    labels = pd.read_csv("labels.csv")
    pd.concat([labels, labels[labels["frame"] == 1].assign(frame=6)]).to_csv("more.csv")
    assert run_main("select run --labels more.csv --lam 0.3 --budget 20 --out picks.csv") == 0
    view = vi.explore("run")
    plotted_scores = view.summary["charts"][0]["series"][0]["y"]
    assert plotted_scores == pytest.approx(pd.read_csv("picks.csv")["score"].tolist(), abs=1e-3)
    assert view.lam == 0.3
    assert set(vi.open_run("run").load_table("labels")["frame"]) == {1, 11}


def test_select_reads_uncertainty_table(capsys):
    scores = pd.DataFrame({"video": "v0", "frame": range(FRAME_COUNT), "uncertainty": 0.1})
    scores.loc[6, "uncertainty"] = 0.9
    scores.to_csv("scores.csv", index=False)
    line = "select scores.csv --labels labels.csv --budget 1 --out picks.csv"
    assert run_main(f"{line} --export images") == 2
    assert "--videos" in capsys.readouterr().err
    assert run_main(f"{line} --export images --videos manifest.csv") == 0
    assert read_frame_keys("picks.csv") == read_frame_keys("picks-images/index.csv") == [("v0", 6)]


def test_select_replaces_different_file_only_with_overwrite(capsys):
    before = read_frame_keys("labels.csv")
    assert run_main("select run --budget 3 --out labels.csv") == 2
    assert "--overwrite" in capsys.readouterr().err
    assert read_frame_keys("labels.csv") == before
    assert vi.open_run("run").load_table("picks") is None
    assert run_main("select run --budget 3 --out labels.csv --overwrite") == 0
    assert run_main("select run --budget 3 --out labels.csv") == 0
    assert len(read_frame_keys("labels.csv")) == 3


def test_evaluate_prints_test_split_metrics(capsys):
    expected = vi.evaluate(vi.load_detector("model"), "manifest.csv", "tracks.csv").summary
    line = "evaluate manifest.csv --detector model --truth tracks.csv"
    outputs = []
    for options in ("", "--csv", "--csv --by class"):
        assert run_main(f"{line} {options}") == 0
        outputs.append(capsys.readouterr().out)
    summary, by_class = (pd.read_csv(io.StringIO(text)) for text in outputs[1:])
    assert f"mask_iou {expected['mask_iou']:.1%}" in outputs[0]
    assert summary.loc[0, ["videos", "mask_iou"]].tolist() == pytest.approx(
        [2, expected["mask_iou"]]
    )
    assert by_class["label"].tolist() == ["blue", "red"]


def test_uncertainty_exits_1_on_skipped_video_and_2_on_invalid_detector(capsys):
    shutil.rmtree("v1")
    assert run_main("uncertainty manifest.csv --detector model --out again") == 1
    assert "Skipped 1 video" in capsys.readouterr().err
    assert run_main("uncertainty manifest.csv --detector run --out again") == 2
    assert "run is not a detector" in capsys.readouterr().err
