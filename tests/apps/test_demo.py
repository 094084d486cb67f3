"""The demo, run once: interrupted halfway and then resumed, with no network."""

import io
import re
import shlex
import socket
from contextlib import redirect_stdout
from types import SimpleNamespace

import pandas as pd
import pytest

import vidinterp as vi
from vidinterp.apps.demo import run_demo
from vidinterp.models import tiny
from vidinterp.utils.files import get_resource_directory

pytestmark = pytest.mark.slow


def capture_demo_output(directory):
    with redirect_stdout(io.StringIO()) as text:
        run_demo(directory)
    return text.getvalue()


def get_modification_times(directory, *patterns):
    return {file: file.stat().st_mtime_ns for p in patterns for file in directory.glob(p)}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    directory = tmp_path_factory.mktemp("demo") / "my demo"
    with pytest.MonkeyPatch.context() as offline:
        offline.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("vidinterp.labeling.training.fit_model", interrupt)
            with pytest.raises(KeyboardInterrupt):
                capture_demo_output(directory)
        early_times = get_modification_times(
            directory, "synthetic/videos/*", "models/*.safetensors", "runs/finterp/records/*"
        )
        return SimpleNamespace(
            directory=directory, stdout=capture_demo_output(directory), early_times=early_times
        )


@pytest.fixture(scope="module")
def instants(demo):
    """The test videos that are correct at x = 1, with their optimal and planted frames."""
    result = vi.analyze(demo.directory / "runs/finterp", split="test")
    correct = result.prefixes.query("x == 1 and correct")[["video"]]
    planted = pd.read_csv(demo.directory / "synthetic/manifest.csv")
    return result.videos.merge(correct).merge(planted[["video", "half", "planted_frame"]])


def test_optimal_instants_are_early_for_scene_classes(instants):
    scene = instants[instants["half"] == "scene"]
    assert len(scene) >= 18
    assert (scene["optimal_x"] <= 0.2).mean() >= 0.85


def test_optimal_instants_follow_planted_frame_for_motion_classes(instants):
    motion = instants[instants["half"] == "motion"]
    lag = motion["optimal_frame"] - motion["planted_frame"]
    assert len(motion) >= 18
    assert (lag >= 0).mean() >= 0.9
    # The last frame, always after the planted one, would lag by 17 or more.
    assert lag.median() <= 10


def test_probes_separate_scene_from_motion_classes(demo):
    classes = vi.scene_or_motion(demo.directory / "runs/finterp").classes
    kites = classes["label"].str.startswith("kite")
    scene, motion = classes[~kites], classes[kites]
    assert len(scene) == len(motion) == 4
    assert scene["repeated"].min() > motion["repeated"].mean() + 0.4
    assert scene["shuffled"].mean() > motion["shuffled"].mean() + 0.1
    assert scene["optimal_x"].max() < motion["optimal_x"].min()
    assert "Scene or motion" in demo.stdout
    for figure in ("scene-or-motion", "stopping"):
        assert (demo.directory / f"report/figures/finterp-{figure}.png").exists()


def test_accuracy_is_chance_before_planted_frame(demo):
    prefixes = vi.open_run(demo.directory / "runs/finterp").prefixes
    prefixes = prefixes.merge(pd.read_csv(demo.directory / "synthetic/manifest.csv"))
    before = prefixes.query("split == 'test' and last_frame < planted_frame")
    assert 0 < (before["predicted"] == before["label"]).mean() <= 0.25


def test_scan_uses_saved_classifier(demo):
    model = vi.load_model(
        tiny.TINY_MODEL_NAME, weights=demo.directory / "models/classifier.safetensors"
    )
    scanned = vi.open_run(demo.directory / "runs/finterp").settings["weights"]
    assert model.compute_fingerprint() == scanned != tiny.synthetic().compute_fingerprint()


def test_runs_store_dashboard_inputs(demo):
    scan, uncertainty_run = (
        vi.open_run(demo.directory / "runs" / name) for name in ("finterp", "labeling")
    )
    assert len(scan.load_table("hierarchy")) == 8
    assert "attribution-10" in scan.load_extras("synthetic-kite-diving-10")
    labels, picks, truth = (
        uncertainty_run.load_table(name) for name in ("labels", "picks", "truth")
    )
    assert (len(labels), len(picks), len(truth)) == (160, 160, 120 * 40)
    assert labels[["video", "frame"]].merge(picks).empty
    manifest = pd.read_csv(demo.directory / "synthetic/manifest.csv", index_col="video")
    assert set(manifest.loc[[*labels["video"], *picks["video"]], "split"]) == {"train"}
    assert len(pd.read_csv(demo.directory / "cvat/index.csv")) == 160


def test_detector_reaches_mask_iou_of_75_percent(demo):
    line = next(line for line in demo.stdout.splitlines() if line.startswith("mask_iou"))
    assert float(line.split()[1].rstrip("%,")) > 75


def test_report_has_every_figure_of_both_papers(demo):
    report = demo.directory / "report"
    assert str(report / "index.html") in demo.stdout
    executed = {file.name for file in report.glob("notebooks/*")}
    bundled = {file.name for file in get_resource_directory("notebooks").glob("*.ipynb")}
    # These two need a second scan and a study of masks, and have separate tests.
    assert bundled - executed == {"finterp-10-comparing.ipynb", "labeling-4-segmentation.ipynb"}
    for kind in ("pdf", "png"):
        for paper, last in {"finterp": 12, "labeling": 6}.items():
            names = " ".join(file.stem for file in report.glob(f"figures/{paper}-figure-*.{kind}"))
            assert set(map(int, re.findall(r"(?:figure-|(?<=06)-)(\d+)", names))) == set(
                range(1, last + 1)
            )
    assert "without frames" not in (report / "index.html").read_text()
    files_with_path = [
        f for f in report.rglob("*.*") if f.is_file() and b"my demo" in f.read_bytes()
    ]
    assert files_with_path == []


def test_output_ends_with_valid_serve_command(demo):
    arguments = shlex.split(next(line for line in demo.stdout.splitlines() if " serve " in line))
    assert [vi.open_run(path).kind for path in arguments[-2:]] == ["scan", "uncertainty"]


def test_rerun_modifies_no_result_or_user_edit(demo):
    assert len(demo.early_times) == 120 + 1 + 120
    (demo.directory / "picks.csv").write_text("mine")
    before = demo.early_times | get_modification_times(
        demo.directory, "models/detector/*.*", "runs/*/records/*"
    )
    before |= get_modification_times(
        demo.directory, "study/models/*/*.safetensors", "report/index.html"
    )
    assert capture_demo_output(demo.directory) == demo.stdout
    assert {file: file.stat().st_mtime_ns for file in before} == before
    assert (demo.directory / "picks.csv").read_text() == "mine"


def test_run_demo_rejects_foreign_directory(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for directory in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(vi.InputError, match="not a demo"):
            run_demo(directory)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
