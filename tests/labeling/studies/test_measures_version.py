"""A study that release 0.1.0 began never mixes its measures with the current ones."""

import sys

import pytest

import vidinterp as vi
from tests.helpers import format_1_jobs as jobs
from tests.test_format_1 import root  # noqa: F401
from vidinterp.labeling.studies.simulation import LabelingSimulation

pytestmark = pytest.mark.slow


def add_round(directory):
    videos = jobs.create_manifest(directory)
    truth = jobs.create_tracks(jobs.VIDEOS, range(jobs.FRAME_COUNT))
    grid = {"budgets": "25%", "carry": True}
    return vi.study(
        videos, truth, directory / "box_study", grid, [2], **jobs.TINY_NETWORK, steps=30
    )


def test_adding_round_evaluates_stored_detectors_again(root, monkeypatch):  # noqa: F811
    stored = vi.open_study(root / "box_study")
    old_results, evaluate = stored.results, LabelingSimulation._evaluate
    old_files = {path: path.read_bytes() for path in stored.path.glob("models/*/*.*")}
    assert stored.measures_version == 1

    with monkeypatch.context() as patch:  # interrupted after one of the two stored detectors
        patch.setattr(LabelingSimulation, "_evaluate", lambda *args: sys.exit(evaluate(*args)))
        with pytest.raises(SystemExit):
            add_round(root)
    assert len(list(stored.path.glob("models/*/evaluation-2.parquet"))) == 1
    assert vi.open_study(stored.path).results.equals(old_results)

    study = add_round(root)
    assert (study.measures_version, len(study.results)) == (2, 3)
    assert study.results[["class_accuracy", "frame_map@0.75"]].notna().all(axis=None)
    assert {path: path.read_bytes() for path in old_files} == old_files
    for old_name in old_results.loc[:, "mask_iou":]:
        new_values = study.results.query("seed == 1")[old_name.replace("map", "map_top_class")]
        assert new_values.tolist() == pytest.approx(old_results[old_name].tolist(), abs=0.01)
    assert not any(vi.load_detector(path).has_box_head for path in study.path.glob("models/*"))
