"""`scan` and `metrics` as processes: exit statuses, kills and several workers."""

import io
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import vidinterp as vi
from tests.helpers.scanning import create_classifier, write_dataset
from vidinterp.apps.cli.main import app

pytestmark = pytest.mark.slow

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "OMP_NUM_THREADS": "1"}
VIDINTERP = [sys.executable, "-m", "vidinterp"]
MODEL = "tests.helpers.scanning:create_classifier"
VIDEO_COUNT = 24


def run_process(*arguments, **options):
    return subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("videos"), VIDEO_COUNT)


@pytest.fixture(scope="module")
def reference_run(manifest, tmp_path_factory):
    out = tmp_path_factory.mktemp("clean")
    result = run_process(*VIDINTERP, "scan", manifest, "--out", out, "--model", MODEL)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    return vi.open_run(out)


def test_scan_resumes_to_same_table_after_random_kills(manifest, reference_run, tmp_path):
    command = [*VIDINTERP, "scan", manifest, "--out", tmp_path, "--model", MODEL]
    rng, stored = random.Random(0), set()
    for _ in range(2):
        record_count = len(stored) + rng.randint(1, 4)
        with subprocess.Popen(command, env=ENVIRONMENT) as process:
            while (
                process.poll() is None and len(list(tmp_path.glob("records/[!.]*"))) < record_count
            ):
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.03))
            process.kill()
        before, stored = stored, set(tmp_path.glob("records/[!.]*"))
        assert before < stored
        assert vi.open_run(tmp_path).pending_count > 0
    assert run_process(*command).returncode == 0
    pd.testing.assert_frame_equal(
        vi.open_run(tmp_path).prefixes, reference_run.prefixes, check_exact=True
    )


def test_scan_with_two_workers_equals_one_when_worker_is_killed(manifest, reference_run, tmp_path):
    launch = "--nproc-per-node=2 --max-restarts=1 --local-addr=127.0.0.1 --standalone"
    scan = [
        "-m",
        "vidinterp",
        "scan",
        manifest,
        "--out",
        "run",
        "--model",
        "tests.helpers.scanning:create_crashing_classifier",
    ]
    result = run_process(
        sys.executable, "-m", "torch.distributed.run", *launch.split(), *scan, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert "exitcode: -9" in result.stderr
    written = (tmp_path / "written.log").read_text().split()
    assert len(written) == len(set(written)), "a finished video was computed again"
    table = vi.open_run(tmp_path / "run").prefixes
    pd.testing.assert_frame_equal(table, reference_run.prefixes, check_exact=True)


def test_scan_exits_1_when_video_is_skipped(manifest, tmp_path):
    shutil.copy(manifest.parent / "0.mp4", tmp_path)
    (tmp_path / "empty.mp4").touch()
    model = ["--model", MODEL]
    result = run_process(*VIDINTERP, "scan", ".", "--out", "run", *model, cwd=tmp_path)
    assert result.returncode == 1
    assert "Skipped 1 video" in result.stderr
    assert "empty.mp4" in result.stderr
    assert "agreement" in run_process(*VIDINTERP, "metrics", tmp_path / "run").stdout


@pytest.mark.parametrize("arguments", ["scan nowhere.csv --out run", "metrics nowhere"])
def test_input_error_exits_2_with_short_message(tmp_path, arguments):
    result = run_process(*VIDINTERP, *arguments.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "nowhere" in result.stderr
    assert len(result.stderr.splitlines()) <= 2


def test_metrics_reads_copied_run_without_videos_or_torch(tmp_path):
    run = vi.scan(create_classifier(), write_dataset(tmp_path / "videos"), tmp_path / "run")
    accuracy = (
        (run.prefixes["label"] == run.prefixes["predicted"]).groupby(run.prefixes["x"]).mean()
    )
    shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "videos")
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "torch.py").write_text("raise ImportError('torch is not installed')")
    result = run_process(*VIDINTERP, "metrics", "copy", "--csv", cwd=tmp_path)
    assert pd.read_csv(io.StringIO(result.stdout))["x_accuracy"].tolist() == accuracy.tolist()
    assert "scan" in run_process(*VIDINTERP, "--help", cwd=tmp_path).stdout


def test_piped_table_is_utf8_in_any_locale(reference_run, tmp_path):
    table = reference_run.prefixes.assign(video="Zoë 动作 " + reference_run.prefixes["video"])
    table.to_csv(tmp_path / "prefixes.csv", index=False)
    command = [*VIDINTERP, "metrics", tmp_path / "prefixes.csv", "--per-video", "--csv"]
    stdout = subprocess.check_output(command, env=ENVIRONMENT | {"PYTHONIOENCODING": "cp1252"})
    assert set(pd.read_csv(io.BytesIO(stdout))["video"]) == set(table["video"])


def test_label_base_selects_class_of_numeric_labels(tmp_path):
    manifest = write_dataset(tmp_path / "videos", 2)
    manifest.write_text("path,label\n0.mp4,1\n1.mp4,2\n")
    options = {"steps": 1, "device": "cpu", "precision": "float32"}
    with pytest.raises(vi.InputError, match="label_base"):
        vi.scan(create_classifier(), manifest, tmp_path / "zero", **options)
    run = vi.scan(create_classifier(), manifest, tmp_path / "zero", label_base=0, **options)
    assert run.prefixes["label"].tolist() == ["sit down", "wave"]

    arguments = [f"--{name}={value}" for name, value in options.items()]
    arguments += [f"--model={MODEL}", f"--out={tmp_path / 'one'}", "--label-base=1"]
    result = CliRunner().invoke(app, ["scan", str(manifest), *arguments])
    assert result.exit_code == 0, result.output
    assert vi.open_run(tmp_path / "one").prefixes["label"].tolist() == ["run", "sit down"]
