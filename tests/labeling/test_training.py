"""Training a detector: what it learns, and how a job is reused or resumed."""

import copy
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch.testing import assert_close

import vidinterp as vi
from tests.helpers.detectors import (
    COLORS,
    FRAME_COUNT,
    Net,
    create_wrapped_detector,
    interrupt_training,
    write_squares,
)
from vidinterp.annotations.boxes import TRACK_COLUMNS, compute_box_iou
from vidinterp.labeling import training
from vidinterp.models.detectors.architectures import build_detector
from vidinterp.models.detectors.detections import detect_video
from vidinterp.models.detectors.loading import DETECTOR_FORMAT, save_detector

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    videos, truth = write_squares(tmp_path_factory.mktemp("squares"))
    return videos, truth[truth["frame"].isin([1, 11])], truth


def train_tiny_detector(videos, labels, output_directory, **options):
    options = {"encoder": "tiny", "size": 16, "steps": 4, "batch": 2, "device": "cpu"} | options
    return vi.train_detector(videos, labels, output_directory, **options)


def test_tiny_detector_learns_from_two_frames_per_video(squares, tmp_path):
    videos, labels, truth = squares
    train_tiny_detector(videos, labels, tmp_path, size=32, steps=120, batch=4)
    summary = vi.evaluate(vi.load_detector(tmp_path), videos, truth).summary
    assert summary["mask_iou"] > 0.6
    assert summary["video_map@0.2"] == 1


def test_tiny_detector_separates_overlapping_actors(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for video in range(12):
        (tmp_path / f"v{video}").mkdir()
        for frame in range(4):
            image, (x, y) = np.zeros((32, 32, 3), np.uint8), rng.integers(0, 10, 2)
            for label, left, top in (("red", x, y), ("blue", x + 8, y + 4)):
                image[top : top + 14, left : left + 14] = COLORS[label]
                rows.append((f"v{video}", frame, label, label, left, top, left + 14, top + 14))
            Image.fromarray(image).save(tmp_path / f"v{video}" / f"{frame}.png")
    truth = pd.DataFrame(rows, columns=TRACK_COLUMNS)
    videos = pd.DataFrame({"path": [str(tmp_path / f"v{video}") for video in range(11)]})
    videos["video"] = [f"v{video}" for video in range(11)]
    options = {"size": 32, "steps": 250, "batch": 4}
    detector = train_tiny_detector(videos, truth[:-8], tmp_path / "model", **options)

    frames, boxes, scores = detect_video(detector, vi.Video(tmp_path / "v11"))
    for _, frame, _, label, *box in rows[-8:]:
        best = np.argmax(scores[:, detector.classes.index(label)] * (frames == frame))
        assert compute_box_iou(boxes[best], box) > 0.6  # The box around both has IoU 0.49.


def test_loss_curve_averages_consecutive_steps(squares, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "fit_model", lambda *_, steps, **__: [*map(float, range(steps))])
    train_tiny_detector(*squares[:2], tmp_path, steps=2501)
    curve = vi.load_detector(tmp_path).loss_curve
    assert curve.iloc[[0, 1, -1]].to_numpy().tolist() == [[3, 1], [6, 4], [2501, 2499.5]]


def test_train_detector_trains_copy_of_wrapped_module(squares, tmp_path):
    videos, labels, truth = squares
    module = Net(classes=2)
    initial_state = copy.deepcopy(module.state_dict())
    detector = create_wrapped_detector(module, classes=["Red", "Blue"], stride=2)
    trained = vi.train_detector(
        videos, labels, tmp_path, detector=detector, steps=60, lr=0.05, batch=4, device="cpu"
    )
    assert_close(module.state_dict(), initial_state, atol=0, rtol=0)
    assert module.training

    loaded = vi.load_detector(tmp_path, module, device="cpu")
    assert_close(module.state_dict(), initial_state, atol=0, rtol=0)
    assert (loaded.settings, loaded.classes) == (trained.settings, ["Red", "Blue"])
    summary = vi.evaluate(loaded, videos, truth).summary
    assert summary["mask_iou"] > 0.7
    assert summary["video_map@0.2"] == 1
    with pytest.raises(vi.InputError, match=r"module=Net\("):
        vi.load_detector(tmp_path)
    with pytest.raises(vi.InputError, match="does not fit"):
        vi.load_detector(tmp_path, Net())


def test_train_detector_accepts_train_and_to_returning_none(squares, tmp_path):
    class NoReturnNet(Net):
        def train(self, mode=True):
            super().train(mode)

        def to(self, *arguments, **options):
            super().to(*arguments, **options)

    actual, expected = (
        vi.train_detector(
            *squares[:2],
            tmp_path / kind.__name__,
            detector=create_wrapped_detector(kind()),
            steps=2,
            device="cpu",
        )
        for kind in (NoReturnNet, Net)
    )
    assert_close(actual.module.state_dict(), expected.module.state_dict(), atol=0, rtol=0)
    assert not actual.module.training


def test_train_detector_ignores_test_split(squares, tmp_path):
    videos, labels, _ = squares
    held_out = labels["video"].isin(["v4", "v5"])
    altered_labels = labels.assign(
        label=labels["label"].mask(held_out, "secret"), x1=labels["x1"] + held_out
    )
    with_test = train_tiny_detector(videos, altered_labels, tmp_path / "a")
    without_test = train_tiny_detector(
        videos[videos["split"] == "train"], labels[~held_out], tmp_path / "b"
    )
    assert with_test.settings == without_test.settings
    assert with_test.classes == ["blue", "red"]
    assert set(vi.load_detector(tmp_path / "a").labels["video"]) == {"v0", "v1", "v2", "v3"}
    assert (
        "secret" in train_tiny_detector(videos, altered_labels, tmp_path / "c", split="all").classes
    )
    with pytest.raises(vi.InputError, match="no box in the videos to train on"):
        train_tiny_detector(videos, labels[held_out], tmp_path / "d")


def test_train_detector_replaces_model_only_with_overwrite(squares, tmp_path):
    videos, labels, _ = squares
    first = train_tiny_detector(videos, labels, tmp_path).settings
    modified_time = (tmp_path / "detector.safetensors").stat().st_mtime_ns
    assert train_tiny_detector(videos, labels, tmp_path).settings == first
    for change in ({"labels": labels[1:]}, {"seed": 1}, {"sigma": math.inf}, {"size": 24}):
        with pytest.raises(vi.InputError, match="--overwrite"):
            train_tiny_detector(videos, **{"labels": labels, "output_directory": tmp_path} | change)
    assert (tmp_path / "detector.safetensors").stat().st_mtime_ns == modified_time
    train_tiny_detector(videos, labels, tmp_path, seed=1, overwrite=True)
    assert len({file.stat().st_mode for file in tmp_path.glob("[!.]*")}) == 1
    assert vi.load_detector(tmp_path).settings != first


def test_train_detector_resumes_only_on_same_videos(squares, tmp_path):
    videos, labels, _ = squares
    moved = shutil.copytree(videos["path"][0], tmp_path / "v0")
    videos = videos.assign(path=[str(moved), *videos["path"][1:]])
    with interrupt_training(2):
        train_tiny_detector(videos, labels, tmp_path / "a")
    with pytest.raises(vi.InputError, match="unfinished"):
        vi.load_detector(tmp_path / "a")

    original = (moved / "0.png").read_bytes()
    shutil.copy(moved / "5.png", moved / "0.png")
    with pytest.raises(vi.InputError, match="other data"):
        train_tiny_detector(videos, labels, tmp_path / "a")
    (moved / "0.png").write_bytes(original)
    resumed, uninterrupted = (train_tiny_detector(videos, labels, tmp_path / name) for name in "ab")
    assert resumed.settings == uninterrupted.settings
    assert resumed.loss_curve["step"].tolist() == [1, 2, 3, 4]
    assert vi.load_detector(tmp_path / "a").loss_curve.equals(uninterrupted.loss_curve)
    assert not (tmp_path / "a" / "unfinished.safetensors").exists()


def test_train_detector_resumes_checkpoint_without_box_head(squares, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(training, "_add_default_heads", lambda *_: None)
        expected = train_tiny_detector(*squares[:2], tmp_path / "a")
        with interrupt_training(2):
            train_tiny_detector(*squares[:2], tmp_path / "b")
    assert train_tiny_detector(*squares[:2], tmp_path / "b").settings == expected.settings
    assert not vi.load_detector(tmp_path / "b").has_box_head
    assert train_tiny_detector(*squares[:2], tmp_path / "b", overwrite=True).has_box_head


def test_train_detector_records_skipped_videos(squares, tmp_path, capsys):
    videos, labels, _ = squares
    damaged = shutil.copytree(videos["path"][0], tmp_path / "v0")
    (damaged / "1.png").write_text("It opens, and fails when it is decoded.")
    videos = videos.assign(path=[str(damaged), str(tmp_path / "gone"), *videos["path"][2:]])
    trained = train_tiny_detector(videos, labels, tmp_path / "a")
    assert DETECTOR_FORMAT.read_skipped_videos(tmp_path / "a") == ["v0", "v1"]
    assert capsys.readouterr().err.count("Skipping") == 2
    train_tiny_detector(videos, labels, tmp_path / "a")
    assert "trained without 2 videos, such as 'v0'" in capsys.readouterr().err
    assert (
        trained.settings
        == train_tiny_detector(videos[2:], labels[labels["video"] > "v1"], tmp_path / "b").settings
    )
    with pytest.raises(vi.InputError, match="None of the labeled videos"):
        train_tiny_detector(videos[:2], labels[labels["video"] <= "v1"], tmp_path / "c")


def test_train_detector_raises_when_mask_is_invalid(squares, tmp_path):
    videos = squares[0]
    first = vi.Video(videos["path"][0])
    for name, width in (("v0", first.width), ("v1", 3 * first.width)):
        (tmp_path / "masks" / name).mkdir(parents=True)
        Image.new("L", (width, first.height), 1).save(tmp_path / "masks" / name / "1.png")
    with pytest.raises(vi.InputError, match=r"v1/1\.png is .*video"):
        train_tiny_detector(videos, tmp_path / "masks", tmp_path / "model")


def test_train_detector_ignores_filled_boxes(squares, tmp_path):
    videos, labels, _ = squares
    filled = vi.write_tracks(vi.fill_tracks(labels, videos), tmp_path / "filled.csv")
    assert (
        train_tiny_detector(videos, filled, tmp_path / "a").settings
        == train_tiny_detector(videos, labels, tmp_path / "b").settings
    )


def test_train_detector_uses_video_class_when_box_has_none(squares, tmp_path):
    videos, labels, _ = squares
    unclassified = labels.drop(columns="label")
    assert train_tiny_detector(videos, unclassified, tmp_path / "a").classes == ["blue", "red"]
    detector = train_tiny_detector(videos.drop(columns="label"), unclassified, tmp_path / "b")
    maps, classes = next(detector.predict(vi.Video(videos["path"][0])))
    assert (len(maps), classes) == (FRAME_COUNT, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": -1}, "sigma"),
        ({"steps": 0}, "steps"),
        ({"lr": 0}, "lr"),
        ({"detector": Net()}, "wrap_detector"),
        ({"detector": create_wrapped_detector(), "size": 32}, "not both"),
        (
            {"detector": create_wrapped_detector(Net(classes=2), classes=["red", "green"])},
            "no class 'blue'",
        ),
    ],
)
def test_train_detector_raises_when_option_is_invalid(squares, tmp_path, options, message):
    options = options if "detector" in options else options | {"encoder": "tiny"}
    with pytest.raises(vi.InputError, match=message):
        vi.train_detector(*squares[:2], tmp_path, **options)


@pytest.mark.parametrize(
    ("network", "is_loaded", "expected"),
    [("light", False, (12, 4e-3)), ("light", True, (12, 1e-3)), ("capsule", True, (8, 4e-3))],
)
def test_train_detector_defaults_follow_architecture(
    squares, tmp_path, network, is_loaded, expected
):
    options = {"network": network, "encoder": "tiny", "size": 16}
    if is_loaded:
        save_detector(build_detector(**options, classes=["blue", "red"]), tmp_path / "initial", {})
        options = {"detector": vi.load_detector(tmp_path / "initial")}
    vi.train_detector(*squares[:2], tmp_path / "trained", steps=1, device="cpu", **options)
    training = DETECTOR_FORMAT.read_metadata(tmp_path / "trained")["training"]
    assert (training["batch"], training["lr"]) == expected
