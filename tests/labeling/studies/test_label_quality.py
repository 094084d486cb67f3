import numpy as np
import pandas as pd
import pytest
from scipy import stats

import vidinterp as vi
from tests.helpers.detectors import FRAME_COUNT, SQUARE_SIZE, write_squares
from tests.helpers.scripted_tracking import script_confidence
from vidinterp.annotations.boxes import BOX_COLUMNS, compute_box_iou
from vidinterp.labeling.studies.label_quality import (
    LabelQualitySimulation,
    summarize_label_quality,
)
from vidinterp.models.sam2.tracker import load_tracker


@pytest.mark.slow
def test_compare_arms_scores_each_round_against_truth(sam2_checkpoint, monkeypatch, tmp_path):
    videos, truth = write_squares(tmp_path, ("train", "train"))
    script_confidence(monkeypatch, lambda video, frame: 0.9 * (video == "v0" or frame < 12))
    uncertainty = truth[["video", "frame"]].assign(uncertainty=(truth["frame"] == 0) * 1.0)
    simulation = LabelQualitySimulation(
        videos.assign(frames=FRAME_COUNT), truth, load_tracker(sam2_checkpoint), uncertainty
    )
    ious = simulation.compare_arms(["apu", "propagation"], ["linear", "sam2"], 2)
    ious = ious.set_index(["strategy", "method", "labels", "video"])["iou"]

    def compute_iou(offsets):
        return np.mean((SQUARE_SIZE - abs(offsets)) / (SQUARE_SIZE + abs(offsets)))

    offsets = 2 * (np.arange(FRAME_COUNT) - 6)  # of the square from its position on frame 6
    assert ious["apu", "linear", 1, "v0"] == pytest.approx(compute_iou(offsets))
    assert ious["apu", "linear", 2, "v0"] == pytest.approx(compute_iou(offsets.clip(min=0)))
    assert ious["propagation", "sam2", 1, "v1"] == pytest.approx(12 / 13, abs=0.04)
    assert ious["propagation", "sam2", 2, "v1"] == pytest.approx(1, abs=0.04)


def test_compare_arms_scores_flow_as_fill_tracks_fills(tmp_path):
    videos, truth = write_squares(tmp_path, ("train", "train"))
    simulation = LabelQualitySimulation(videos.assign(frames=FRAME_COUNT), truth)
    ious = simulation.compare_arms(["equidistant", "random"], ["flow"], 2)
    ious = ious.set_index(["strategy", "labels", "video"])["iou"].sort_index()
    for strategy in ("equidistant", "random"):
        for number, labels in enumerate(simulation.run_rounds(strategy, 2), 1):
            filled = vi.fill_tracks(labels.table, videos)
            frame_ious = pd.Series(compute_box_iou(filled[BOX_COLUMNS], truth[BOX_COLUMNS]))
            expected = frame_ious.groupby(filled["video"]).mean()
            assert ious[strategy, number].tolist() == pytest.approx(expected.tolist())


def test_summarize_label_quality_pairs_videos():
    levels = [["equidistant", "random"], ["flow", "sam2"], [1, 2], list("abcdef")]
    index = pd.MultiIndex.from_product(levels, names=["strategy", "method", "labels", "video"])
    ious = pd.Series(np.random.default_rng(0).uniform(0.5, 0.7, len(index)), index, name="iou")
    shuffled = ious.reset_index().sample(frac=1, random_state=0)
    table = summarize_label_quality(shuffled, strategy="equidistant")
    assert table.query("strategy == 'equidistant'")["gain"].isna().all()
    for row in table.query("strategy == 'random'").itertuples():
        arm, base = (ious[name, row.method, row.labels] for name in ("random", "equidistant"))
        expected = stats.ttest_rel(arm, base).confidence_interval()
        assert (row.gain_low, row.gain_high) == pytest.approx(expected)
        expected = stats.ttest_1samp(arm, 0).confidence_interval()
        assert (row.iou_low, row.iou_high) == pytest.approx(expected)
