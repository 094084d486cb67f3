"""Files stored in format 1 open with their stored numbers, and their jobs are not recomputed."""

import gzip
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pyarrow.parquet as pq
import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

import vidinterp as vi
from tests.helpers import format_1_jobs as jobs

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format_1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
RESULT_PATTERNS = ["*.npz", "*.safetensors", "picks/*.parquet", "evaluation.parquet"]


@pytest.fixture
def root(tmp_path):
    """A writable copy of the fixtures, with the weights decompressed."""
    copy = tmp_path / "stored"
    shutil.copytree(FIXTURE_DIRECTORY / "stored", copy, copy_function=shutil.copyfile)
    for path in [copy, *copy.rglob("*/")]:
        path.chmod(0o755)
    for path in list(copy.rglob("*.gz")):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    return copy


@pytest.fixture
def work(monkeypatch):
    """Records the optimizer steps taken and the videos decoded."""
    recorded = SimpleNamespace(steps=[], videos=set())
    stream = vi.Video.stream

    def record_stream(video, *args, **kwargs):
        recorded.videos.add(video.path.name)
        return stream(video, *args, **kwargs)

    monkeypatch.setattr(vi.Video, "stream", record_stream)
    with register_optimizer_step_pre_hook(lambda optimizer, *_: recorded.steps.append(optimizer)):
        yield recorded


def run_job(root, name):
    with jobs.use_portable_initialization():
        jobs.JOBS[name](root)


def list_results(root):
    """Each result file's inode, modification time and size: a rename keeps them, a rewrite not."""
    paths = [path for pattern in RESULT_PATTERNS for path in root.rglob(pattern)]
    return sorted((s.st_ino, s.st_mtime_ns, s.st_size) for s in map(Path.stat, paths))


def assert_contains(actual, expected, location, tolerance=1e-7):
    """`actual` may have more keys. Values under "computed" are network outputs on this CPU."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            key_tolerance = 1e-4 if key == "computed" else tolerance
            assert_contains(actual[key], value, f"{location}.{key}", key_tolerance)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{location}[{index}]", tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), location
    else:
        assert actual == expected, location


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_fixture_opens_with_stored_numbers(root, name):
    if name != "scan/extras":  # `attribute` checks the video's content.
        shutil.rmtree(root / "videos")
    results = list_results(root)
    assert_contains(jobs.READERS[name](root, name), EXPECTED[name], name)
    assert list_results(root) == results


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs.JOBS)
def test_rerun_computes_nothing(root, work, name):
    results = list_results(root)
    run_job(root, name)
    assert work.steps == []
    assert len(work.videos) <= 1  # A job may check its model on one stored video.
    assert list_results(root) == results
    assert_contains(jobs.READERS[name](root, name), EXPECTED[name], name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["box_study", "mask_study"])
def test_resumed_study_finds_picks_and_models_by_hash(root, work, name):
    (root / name / "rounds.parquet").unlink()
    results = list_results(root)
    run_job(root, name)
    assert work.steps == []
    assert list_results(root) == results
    assert_contains(jobs.read_study(root, name), EXPECTED[name], name)


@pytest.mark.slow
def test_rerun_without_results_is_detected(root, work):
    shutil.rmtree(root / "mask_uncertainty")
    run_job(root, "mask_uncertainty")
    assert len(work.videos) == 2
    shutil.rmtree(root / "convlstm")
    run_job(root, "convlstm")
    assert len(work.steps) == 1


@pytest.mark.slow
def test_dropout_seed_reproduces_stored_uncertainty(root):
    shutil.rmtree(root / "box_uncertainty")
    run_job(root, "box_uncertainty")
    frames = jobs.convert_table(vi.open_run(root / "box_uncertainty").frames)
    assert_contains(frames, EXPECTED["box_uncertainty"]["frames"], "frames", tolerance=5e-3)


def test_filled_masks_are_not_labels(root):
    frames = range(jobs.FRAME_COUNT)
    assert vi.read_masks(root / "filled_masks")["frame"].tolist() == list(frames)
    table = pd.DataFrame({"video": "train-0", "frame": frames, "uncertainty": 1.0})
    picks = vi.select(table, root / "filled_masks", len(frames), "random")
    assert set(picks["frame"]) == set(frames) - set(jobs.LABELED_FRAMES)


def test_suggested_cvat_box_is_label_only_once_moved(root):
    (path,) = root.glob("cvat/*.xml")
    videos, columns = jobs.create_manifest(root), ["frame", "label", *jobs.BOX_COLUMNS]
    expected = jobs.create_tracks(["train-0"])[columns].to_numpy().tolist()
    assert vi.read_tracks(path, videos)[columns].to_numpy().tolist() == expected

    path.write_text(re.sub(r'xtl="[\d.]+"', 'xtl="15.50"', path.read_text(), count=1))
    assert vi.read_tracks(path, videos)["frame"].tolist() == [0, *jobs.LABELED_FRAMES]


def test_fixtures_hold_no_machine_paths(root):
    paths = set()
    for file in [*root.rglob("*"), *FIXTURE_DIRECTORY.glob("*.json")]:
        if file.is_file():
            content = file.read_bytes()
            if file.suffix == ".parquet":  # Its pages are compressed, and its metadata is not.
                content = str(pq.read_table(file).to_pydict()).encode()
                content += str(pq.read_metadata(file).metadata).encode()
            paths.update(re.findall(rb"(?<![\w/])(?:/[a-z][\w.-]{2,}){2,}", content))
    assert paths
    assert [path for path in paths if not path.startswith(b"/proc/self/cwd/")] == []
