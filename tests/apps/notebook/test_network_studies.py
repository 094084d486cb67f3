"""Studies of the paper's two networks, from training to their notebook tables."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.detectors import write_squares
from tests.helpers.segmentation import (
    FRAME_COUNT,
    FRAME_SIZE,
    has_distinct_samples,
    write_mask_dataset,
)
from vidinterp.annotations.mask_png import save_mask
from vidinterp.labeling import training
from vidinterp.models.detectors.architectures import ARCHITECTURES, build_detector

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_mask_dataset(tmp_path_factory.mktemp("masks"))


def test_convlstm_study_fills_table_11_from_picked_masks_only(dataset, tmp_path, run_notebook):
    grid = {"strategy": ["apu", "random"], "budgets": ["10%", "20%"]}
    options = {"network": "convlstm", "encoder": "tiny", "size": 16, "steps": 4, "batch": 2}
    study = vi.study(*dataset, tmp_path / "a", grid, 1, **options)
    assert study.results["labels"].tolist() == [4, 8, 4, 8]
    assert list(study.summary)[-4:] == ["overall", "j", "f", "gain"]

    shutil.copytree(dataset.truth, tmp_path / "truth")
    selected_frames = set(study.picks[["video", "frame"]].itertuples(index=False, name=None))
    for video, frame in {
        (f"v{v}", f) for v in range(4) for f in range(FRAME_COUNT)
    } - selected_frames:
        save_mask(np.ones((FRAME_SIZE, FRAME_SIZE)), tmp_path / "truth" / video / f"{frame}.png")
    other = vi.study(dataset.videos, tmp_path / "truth", tmp_path / "b", grid, 1, **options)
    pd.testing.assert_frame_equal(other.picks, study.picks)
    pd.testing.assert_frame_equal(other.results, study.results)
    with pytest.raises(vi.InputError, match="other settings: truth"):
        vi.study(dataset.videos, tmp_path / "truth", tmp_path / "a", grid, 1, **options)
    save_mask(np.ones((FRAME_SIZE, FRAME_SIZE)), tmp_path / "truth/v0/3.png", drawn=False)
    with pytest.raises(vi.InputError, match="lacks masks of 1 video, such as 'v0'"):
        vi.study(dataset.videos, tmp_path / "truth", tmp_path / "c", grid, 1, **options)

    table = run_notebook("segmentation", mask_studies=study.path)[
        "labeling-table-11-segmentation"
    ].numbers
    rows = table.query("Strategy == 'APU' and Labelled == 0.2")
    expected = study.results.query("strategy == 'apu' and round == 2")["f_unseen"].item()
    assert rows["F unseen"].tolist() == [expected, 0.273]


def test_capsule_study_of_encoders_fills_table_12(tmp_path, run_notebook, monkeypatch):
    videos, truth = write_squares(tmp_path / "squares")
    options = {"network": "capsule", "size": 32, "batch": 4}
    progress, capsule = [], ARCHITECTURES["capsule"]

    def record_progress(*arguments):
        progress.append(arguments[2])
        return capsule.compute_class_loss(*arguments)

    monkeypatch.setitem(
        ARCHITECTURES, "capsule", replace(capsule, compute_class_loss=record_progress)
    )
    labels = truth.query("frame in [1, 6, 11]")
    vi.train_detector(videos, labels, tmp_path / "model", encoder="tiny", steps=60, **options)
    assert progress == [step / 60 for step in range(60)]
    detector = vi.load_detector(tmp_path / "model")
    assert vi.evaluate(detector, videos, truth, "train").summary["frame_map@0.5"] > 0.8
    assert has_distinct_samples(
        detector, next(detector.iter_windows(vi.Video(videos["path"][0]))).features
    )

    # The full network is too slow for a test, so the tiny one replaces it.
    encoders = []

    def build_tiny_detector(network, weights, *rest):
        encoders.append(weights)
        return build_detector(network, "tiny", *rest)

    monkeypatch.setattr(training, "build_detector", build_tiny_detector)
    monkeypatch.setattr("vidinterp.labeling.studies.runner.build_detector", build_tiny_detector)
    (tmp_path / "charades.pt").write_bytes(b"weights")
    grid = '[[grid]]\nencoder = ["kinetics", "charades.pt"]\nbudgets = ["5%", "10%"]'
    (tmp_path / "grid.toml").write_text(grid)
    options |= {"steps": 1}
    study = vi.study(videos, truth, tmp_path / "study", tmp_path / "grid.toml", 1, **options)
    assert encoders == ["kinetics"] * 3 + [str(tmp_path / "charades.pt")] * 2
    table = run_notebook("budget", studies=study.path)["labeling-table-12-weights"].text
    assert table["Source"].str.startswith("ours").tolist() == [True] * 4 + [False] * 6
    assert str(tmp_path) not in table.to_string()
    assert {"69.3", "69.0"} < set(table["Frame hit rate@0.5"])
