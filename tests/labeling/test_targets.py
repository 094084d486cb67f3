"""Training, datasets, exports and studies on the labels that SAM 2 propagates."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import vidinterp as vi
from tests.helpers.detectors import (
    CPU,
    FRAME_COUNT,
    HEIGHT,
    WIDTH,
    Net,
    create_wrapped_detector,
    write_squares,
)
from tests.helpers.scripted_tracking import script_confidence, write_box_masks
from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.apps.cli.main import app
from vidinterp.labeling.targets import parse_target_options
from vidinterp.labeling.training_clips import LabeledVideo, MaskedVideo
from vidinterp.models.detectors.features import VideoFeatures
from vidinterp.models.detectors.loading import DETECTOR_FORMAT

pytestmark = pytest.mark.slow

CONFIDENCE = [0.9, 1, 0.8, 0, 0.7, 0.6, 0.4, 0.3, 0.2, 0.1, 0.2, 0.3, 0.95]  # Frame 1 is labeled.
GAUSSIAN = [math.exp(-((frame - 1) ** 2) / 8) * (frame != 3) for frame in range(FRAME_COUNT)]
WEIGHTS = {"gaussian": GAUSSIAN, "confidence": CONFIDENCE}  # at sigma=2


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    directory = tmp_path_factory.mktemp("squares")
    videos, truth = write_squares(directory, ("train", "train", "test"))
    truth.query("frame == 1 and video == 'v0'").to_csv(directory / "labels.csv", index=False)
    return videos, truth, directory / "labels.csv"


@pytest.fixture(autouse=True)
def _scripted_confidence(monkeypatch):
    script_confidence(monkeypatch, lambda _, frame: CONFIDENCE[frame])


def get_true_boxes(truth):
    return truth.query("video == 'v0'")[BOX_COLUMNS].to_numpy()


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("video_type", [LabeledVideo, MaskedVideo])
def test_training_clips_follow_object_with_requested_weights(
    squares, sam2_checkpoint, tmp_path, video_type, weight
):
    videos, truth, labels_path = squares
    labels = vi.read_tracks(labels_path)
    if video_type is MaskedVideo:
        labels = vi.read_masks(write_box_masks(pd.read_csv(labels_path), tmp_path / "masks"))
    detector = create_wrapped_detector(frames=5, stride=1, size=(HEIGHT, WIDTH))
    features = VideoFeatures(detector.encoder, vi.Video(videos["path"][0]), CPU, tmp_path)
    options = parse_target_options("sam2", weight, sam2_checkpoint, None, None)
    video = video_type(features, labels.assign(label=None), detector, 2, options)
    video.interpolate_targets(tmp_path / "masks.npy")

    rng = np.random.default_rng(0)
    _, targets, weights, _ = video.create_example(np.arange(1, 6), (HEIGHT, WIDTH), rng)
    assert weights.tolist() == pytest.approx(WEIGHTS[weight][1:6])
    left_edges = (targets > 0.5).any(1).argmax(1)
    assert left_edges[weights > 0].tolist() == get_true_boxes(truth)[[1, 2, 4, 5], 0].tolist()
    clips = [video.sample_frames(1, rng) for _ in range(60)]
    assert {clip[0] for clip in clips} == ({0, 1} if weight == "gaussian" else {*range(6), 8})
    video.create_example(max(clips, key=max), (HEIGHT, WIDTH), rng)


def test_mask_frames_without_tracked_object_keep_gaussian_weight(
    squares, sam2_checkpoint, tmp_path
):
    videos, truth, _ = squares
    boxes = truth.query("video == 'v0' and frame in [0, 8, 12]").copy()
    boxes.loc[boxes["frame"] < 12, BOX_COLUMNS] = 0  # empty masks
    labels = vi.read_masks(write_box_masks(boxes, tmp_path / "masks"))
    detector = create_wrapped_detector(frames=5, stride=1, size=(HEIGHT, WIDTH))
    features = VideoFeatures(detector.encoder, vi.Video(videos["path"][0]), CPU, tmp_path)
    options = parse_target_options("sam2", "confidence", sam2_checkpoint, None, None)
    video = MaskedVideo(features, labels.assign(label=None), detector, 2, options)
    video.interpolate_targets(tmp_path / "masks.npy")
    gaussian = [math.exp(-(distance**2) / 8) for distance in (0, 1, 2, 3, 4, 3, 2, 1, 0)]
    assert video.weights.tolist() == pytest.approx([*gaussian, *CONFIDENCE[9:12], 1])


def test_train_detector_stores_only_drawn_labels(squares, sam2_checkpoint, tmp_path, monkeypatch):
    videos, _, labels = squares

    def train(name, **options):
        options |= {"detector": create_wrapped_detector(), "steps": 2, "batch": 2}
        return vi.train_detector(videos, labels, tmp_path / name, **options)

    sam2 = {"method": "sam2", "checkpoint": sam2_checkpoint}
    detectors = [train("a"), train("b", **sam2), train("c", **sam2, weight="confidence")]
    assert len({detector.settings["weights"] for detector in detectors}) == 3
    pd.testing.assert_frame_equal(
        vi.load_detector(tmp_path / "c", Net()).labels, vi.read_tracks(labels)
    )
    record = DETECTOR_FORMAT.read_metadata(tmp_path / "c")["training"]
    assert (record["method"], record["weight"]) == ("sam2", "confidence")
    assert train("b", **sam2).settings == detectors[1].settings
    for changed in ({"weight": "confidence"}, {"tracker_size": 32}):
        with pytest.raises(vi.InputError, match="other labels or settings"):
            train("b", **sam2, **changed)
    assert train("d", carry=True).settings == train("d", method="flow").settings
    monkeypatch.setattr("vidinterp.labeling.propagation.job.FUSION_VERSION", 1000)
    assert train("a", method="linear").settings == detectors[0].settings
    with pytest.raises(vi.InputError, match="other labels or settings"):
        train("b", **sam2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "sam"}, "method .* got 'sam'. Did you mean 'sam2'"),
        ({"weight": "mgw"}, "weight .* got 'mgw'"),
        ({"weight": "confidence"}, "weight='confidence' needs method='sam2'"),
        ({"method": "flow", "tracker_size": 256}, "tracker_size=256 needs method='sam2'"),
        ({"method": "sam2", "carry": True}, "carry .* got method='sam2'"),
        ({"method": "sam2", "checkpoint": "./missing"}, "checkpoint .* got './missing'"),
    ],
)
def test_train_detector_raises_before_writing_when_option_is_invalid(
    squares, tmp_path, options, cause
):
    with pytest.raises(vi.InputError, match=cause):
        vi.train_detector(squares[0], squares[2], tmp_path / "out", encoder="tiny", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("weight", "starts"), [("gaussian", [0]), ("confidence", [0, 3])])
def test_dataset_marks_drawn_boxes_and_covers_confident_frames(
    squares, sam2_checkpoint, weight, starts
):
    videos, truth, labels = squares
    options = {"method": "sam2", "weight": weight, "checkpoint": sam2_checkpoint}
    items = list(vi.SparseClipDataset(labels, videos, 3, sigma=2, **options))
    assert [item["frames"][0] for item in items] == starts
    for item in items:
        frames = item["frames"].numpy()
        assert item["weights"].tolist() == pytest.approx([WEIGHTS[weight][f] for f in frames])
        assert item["drawn"][:, 0].tolist() == (frames == 1).tolist()
        expected = get_true_boxes(truth)[frames] * (frames != 3)[:, None]
        np.testing.assert_allclose(item["boxes"][:, 0], expected, atol=0.5)


def test_export_command_omits_lost_frames_and_keeps_drawn_labels(
    squares, sam2_checkpoint, tmp_path
):
    videos, _, labels = squares
    line = f"export {labels.parent}/manifest.csv --labels {labels} --weight confidence"
    line += f" --checkpoint {sam2_checkpoint} --out {tmp_path}/coco.json --format coco"
    result = CliRunner().invoke(app, line.split())
    assert "Add --fill sam2" in f"{result.output} {result.exception}"
    result = CliRunner().invoke(app, [*line.split(), "--fill", "sam2"])
    assert result.exit_code == 0, result.output
    images = json.loads((tmp_path / "coco.json").read_text())["images"]
    expected = {frame: value for frame, value in enumerate(CONFIDENCE) if value}
    assert {image["frame"]: image["weight"] for image in images} == pytest.approx(expected)
    pd.testing.assert_frame_equal(
        vi.read_tracks(tmp_path / "coco.json", videos), vi.read_tracks(labels, videos)
    )


def test_export_command_resumes_run_and_writes_confidence(
    squares, sam2_checkpoint, tmp_path, monkeypatch
):
    labels = squares[2]
    line = f"export {labels.parent}/manifest.csv --labels {labels} --run {tmp_path}/run"
    result = CliRunner().invoke(app, f"{line} --out {tmp_path}/a.csv --fill flow".split())
    assert "Add --fill sam2" in f"{result.output} {result.exception}"
    line += f" --fill sam2 --checkpoint {sam2_checkpoint} --out"
    for name in ("first.csv", "resumed.csv"):
        CliRunner().invoke(app, [*line.split(), str(tmp_path / name)], catch_exceptions=False)
        assert pd.read_csv(tmp_path / name)["confidence"].tolist() == pytest.approx(CONFIDENCE)
        monkeypatch.setattr(
            "vidinterp.labeling.propagation.job.track_boxes",
            lambda *_: pytest.fail("track_boxes was called for a finished video"),
        )


def test_study_adds_sam2_settings_and_keeps_one_tracker(
    squares, sam2_checkpoint, tmp_path, monkeypatch
):
    videos, truth, _ = squares

    def run_study(grid, **options):
        options |= {"detector": create_wrapped_detector(), "steps": 2, "batch": 2}
        grid = {"strategy": "equidistant", "budgets": "8%"} | grid
        return vi.study(videos, truth, tmp_path, grid, 1, **options)

    with pytest.raises(vi.InputError, match="weight='confidence' with method='flow'"):
        run_study({"method": ["sam2", "flow"], "weight": "confidence"})
    run_study({})
    sam2 = {"method": "sam2", "weight": list(WEIGHTS)}
    run_study(sam2, checkpoint=sam2_checkpoint)
    study = run_study({"method": "flow"})
    assert (study.rounds["picks"].nunique(), study.rounds["model"].nunique()) == (1, 4)
    assert sorted(study.differences(method="linear")["method"]) == ["flow", "sam2"]
    assert study.summary.columns[:3].tolist() == ["method", "weight", "budget"]
    with pytest.raises(vi.InputError, match=r"size \(stored 64, requested 32\)"):
        run_study(sam2, checkpoint=sam2_checkpoint, tracker_size=32)
    monkeypatch.setattr("vidinterp.labeling.propagation.job.FUSION_VERSION", 1000)
    with pytest.raises(vi.InputError, match=r"fusion \(stored \d+, requested 1000\)"):
        run_study(sam2, checkpoint=sam2_checkpoint)


def test_study_fine_tunes_sam2_segmenter_from_checkpoint(squares, sam2_checkpoint, tmp_path):
    videos, truth, _ = squares
    masks = write_box_masks(truth, tmp_path / "masks")
    options = {"network": "sam2", "encoder": sam2_checkpoint, "steps": 1, "batch": 1}
    study = vi.study(videos, masks, tmp_path / "study", {"budgets": ["8%", "15%"]}, 1, **options)
    assert study.results[["method", "labels"]].to_numpy().tolist() == [["flow", 2], ["flow", 4]]
    assert study.settings["detector"]["weights"]
