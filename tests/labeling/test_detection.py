__lazy_modules__ = ["transformers"]

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from scipy.stats import bernoulli
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.transforms.functional import to_tensor

import vidinterp as vi
from tests.helpers.commands import run_command
from tests.helpers.detectors import FRAME_COUNT, Net, create_wrapped_detector, write_squares
from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.labeling.box_uncertainty import score_detections
from vidinterp.models.torch_utils import use_seed


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp("squares"), ["train", "train", "test"])


class SquareFinder:
    """Finds the bright square, with a score of x1 / `scale`, unless it ends beyond `max_x`."""

    def __init__(self, scale=50, max_x=100, max_frame_count=np.inf):
        self.scale, self.max_x, self.max_frame_count = scale, max_x, max_frame_count
        self.frame_count = 0

    def __call__(self, frames):
        self.frame_count += len(frames)
        if self.frame_count > self.max_frame_count:
            raise KeyboardInterrupt
        return list(map(self.find_square, frames))

    def find_square(self, frame):
        y, x = np.nonzero(frame.max(2) > 200)
        if x.max() > self.max_x:
            return {"boxes": [], "scores": []}
        box, label = [x.min(), y.min(), x.max() + 1, y.max() + 1], frame[y[0], x[0]].argmax()
        return {"boxes": [box], "scores": [x.min() / self.scale], "labels": [label]}


def test_detect_returns_true_boxes_of_exact_function(squares):
    videos, truth = squares
    table = vi.detect(SquareFinder(), videos, classes=["red", "green", "blue"])
    columns = ["video", "frame", "label", *BOX_COLUMNS]
    assert_frame_equal(table[columns], truth[columns], check_dtype=False)
    np.testing.assert_allclose(table["score"], truth["x1"] / 50, rtol=1e-6)
    assert set(vi.select(table, None, 100)["video"]) == {"v0", "v1"}


def test_select_treats_only_seen_frames_as_missed(squares, tmp_path):
    videos, truth = squares
    table = vi.detect(SquareFinder(max_x=0), videos[:1], tmp_path / "a", frame_step=4)
    assert (table["frame"].tolist(), table["score"].count()) == ([0, 4, 8, 12], 0)
    assert_frame_equal(vi.read_detections(tmp_path / "a").isna(), table.isna())
    run = vi.uncertainty(table, videos[:1], tmp_path / "b")
    run.frames.to_csv(tmp_path / "frames.csv", index=False)
    for source in (tmp_path / "a", run, tmp_path / "frames.csv"):
        picks = vi.select(source, truth[:1], "100%", lam=1).set_index("frame")["score"]
        assert picks.to_dict() == {frame: frame % 4 == 0 for frame in range(1, FRAME_COUNT)}


@pytest.mark.slow
def test_uncertainty_from_table_does_not_import_torch(squares, tmp_path):
    squares[0].to_csv(tmp_path / "manifest.csv", index=False)
    squares[1].assign(score=0.5).to_csv(tmp_path / "boxes.csv", index=False)
    call = "vidinterp.uncertainty(*sys.argv[1:])"
    paths = [tmp_path / name for name in ("boxes.csv", "manifest.csv", "run")]
    code = f"import sys, vidinterp; {call}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, *paths], check=True)


def test_detect_resumes_after_interruption(squares, tmp_path):
    videos = squares[0]
    vi.detect(SquareFinder(), videos[:1], tmp_path)
    with pytest.raises(KeyboardInterrupt):
        vi.detect(SquareFinder(max_frame_count=FRAME_COUNT + 2), videos, tmp_path)
    with pytest.raises(vi.InputError, match="interrupted"):
        vi.read_detections(tmp_path)
    table = vi.detect(finder := SquareFinder(), videos, tmp_path)
    assert finder.frame_count == FRAME_COUNT + 1  # The last video, and one frame as a check.
    assert_frame_equal(table, vi.detect(SquareFinder(), videos))
    assert_frame_equal(table, vi.read_detections(tmp_path, videos))


@pytest.mark.parametrize("changed", [SquareFinder(scale=100), SquareFinder(max_x=0)])
def test_detect_rejects_changed_function_on_resume(squares, tmp_path, changed):
    vi.detect(SquareFinder(), squares[0][:1], tmp_path)
    with pytest.raises(vi.InputError, match="holds other boxes"):
        vi.detect(changed, squares[0], tmp_path)


def test_detect_completes_all_shards_as_second_worker(squares, tmp_path, monkeypatch):
    expected = vi.detect(SquareFinder(), squares[0])
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert_frame_equal(vi.detect(SquareFinder(), squares[0], tmp_path), expected)


def test_detect_keeps_only_requested_classes(squares):
    classes = ["red", "green", "blue"]
    table = vi.detect(SquareFinder(), squares[0][:2], classes=classes, keep="Blue")
    assert table.groupby("video")["score"].count().to_dict() == {"v0": 0, "v1": FRAME_COUNT}
    with pytest.raises(vi.InputError, match="Did you mean 'blue'"):
        vi.detect(SquareFinder(), squares[0], classes=classes, keep="bleu")


def test_detect_skips_unreadable_video(squares, tmp_path, capsys):
    (tmp_path / "bad.mp4").write_text("text")
    videos = pd.DataFrame({"path": [squares[0]["path"][0], str(tmp_path / "bad.mp4")]})
    assert len(vi.detect(SquareFinder(), videos)) == FRAME_COUNT
    assert "No detections for 1 video" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([[0, 0, 5, 5]], "has no boxes and scores"),
        ({"boxes": [[0, 0, 5, 5]], "scores": [3.2]}, "scores from 3.2"),
        ({"boxes": [[9, 9, 5, 5]], "scores": [0.5]}, r"the box \[9, 9, 5, 5\]"),
        ({"boxes": [[0, 0, 5, 5]], "scores": [0.5, 0.5]}, r"boxes \(1, 4\)"),
        ({"boxes": [[0, 0, 0.5, 0.5]], "scores": [0.5]}, "fractions"),
    ],
)
def test_detect_rejects_invalid_result(squares, result, message):
    with pytest.raises(vi.InputError, match=message):
        vi.detect(lambda frames: [result] * len(frames), squares[0][:1])


def test_detect_scores_box_under_every_class_of_wrapped_detector(squares, tmp_path):
    module = Net(lambda net, features: features[:, :1] * 0 + 2, classes=2)
    detector = create_wrapped_detector(module, classes=["red", "blue"])
    table = vi.detect(detector, squares[0][:1], tmp_path)
    assert table["label"].tolist() == ["red", "blue"] * FRAME_COUNT
    assert table[BOX_COLUMNS].drop_duplicates().to_numpy().tolist() == [[0, 0, 48, 32]]
    np.testing.assert_allclose(table.groupby("frame")["score"].sum(), 1 / (1 + np.exp(-2)), 1e-5)


@pytest.mark.slow
def test_detect_matches_torchvision_faster_rcnn(squares):
    with use_seed(0):
        backbone, anchors = torch.nn.Conv2d(3, 4, 4, 4), AnchorGenerator(((16,),), ((1,),))
        model = FasterRCNN(backbone, 3, 32, 48, rpn_anchor_generator=anchors)
    table = vi.detect(model, squares[0][:1], frame_step=FRAME_COUNT)
    assert model.training
    with torch.no_grad():
        [expected] = model.eval()([to_tensor(vi.Video(squares[0]["path"][0]).frames([0])[0])])
    assert table["label"].tolist() == list(map(str, expected["labels"].tolist())) != []
    np.testing.assert_allclose(table[BOX_COLUMNS], expected["boxes"], atol=1e-3)


@pytest.mark.slow
def test_detect_command_matches_huggingface_model(squares, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_detection_tokens": 3}
    config = transformers.YolosConfig(
        num_hidden_layers=1, num_attention_heads=1, id2label={0: "cat", 1: "dog"}, **sizes
    )
    with use_seed(0):
        model = transformers.YolosForObjectDetection(config).eval()
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 96})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    path, options = squares[0]["path"][0], ["--frame-step", FRAME_COUNT, "--csv"]
    pd.DataFrame({"path": [path]}).to_csv(manifest := tmp_path / "manifest.csv", index=False)
    options += ["--detector", tmp_path / "model", "--out", tmp_path / "run"]
    table = pd.read_csv(io.StringIO(run_command("detect", manifest, *options)))
    with torch.no_grad():
        output = model(**processor(vi.Video(path).frames([0])[0], return_tensors="pt"))
    scores, labels = output.logits[0].softmax(1)[:, :2].max(1)
    centers, sides = (output.pred_boxes[0] * torch.tensor([48, 32, 48, 32])).split(2, 1)
    expected = torch.hstack([scores[:, None], centers - sides / 2, centers + sides / 2])
    np.testing.assert_allclose(table[["score", *BOX_COLUMNS]], expected, atol=1e-4)
    assert table["label"].tolist() == [config.id2label[label] for label in labels.tolist()]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.floats(0, 1)), min_size=1))
def test_score_detections_takes_largest_entropy_of_best_class_scores(rows):
    table = pd.DataFrame(rows, columns=["frame", "x1", "score"]).assign(video="a", y1=0, x2=9, y2=9)
    best = table.groupby(["frame", "x1"])["score"].max()
    expected = pd.Series(bernoulli.entropy(best), best.index).groupby("frame").max()
    actual = score_detections(table).set_index("frame")["uncertainty"].sort_index()
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_uncertainty_follows_changed_detections(squares, tmp_path):
    videos, truth = squares
    for score in (0.9, 0.5):
        truth.assign(score=score).to_csv(path := tmp_path / "detections.csv", index=False)
        manifest = Path(videos["path"][0]).with_name("manifest.csv")
        run_command("uncertainty", manifest, "--detections", path, "--out", tmp_path / "run")
        expected = [bernoulli.entropy(score)] * 2 * FRAME_COUNT
        np.testing.assert_allclose(vi.open_run(tmp_path / "run").frames["uncertainty"], expected)
    with pytest.raises(vi.InputError, match="needs the detector's maps"):
        vi.select(tmp_path / "run", None, 1, "entropy")
    with pytest.raises(vi.InputError, match="no frame of the selected videos"):
        vi.uncertainty(truth.assign(score=1).query("video == 'v2'"), videos, tmp_path / "other")


@pytest.mark.slow
def test_evaluate_command_scores_run_of_exact_function_as_1(squares, tmp_path):
    directory = Path(squares[0]["path"][0]).parent
    vi.detect(SquareFinder(), squares[0], tmp_path, classes=["red", "green", "blue"])
    arguments = [directory / "manifest.csv", "--truth", directory / "tracks.csv", "--csv"]
    output = run_command("evaluate", *arguments, "--detections", tmp_path, "--by", "interval")
    assert pd.read_csv(io.StringIO(output), index_col=0)["value"]["frame_map@0.75"] == 1


@pytest.mark.slow
def test_apu_view_draws_best_class_of_each_detection(squares, tmp_path):
    videos, truth = squares
    rows = [truth[:1].assign(score=0.8), truth[:1].assign(label="blue", score=0.1)]
    run = vi.uncertainty(pd.concat([*rows, truth[1:2].assign(score=0.3)]), videos[:1], tmp_path)
    view = vi.explore(run)
    view.compare = True
    layers = {layer["name"]: layer for layer in view.boxes}
    assert layers["Detected"]["labels"] == ["red 0.80"]
    assert layers["Detected"]["corners"] == truth[BOX_COLUMNS][:1].to_numpy().tolist()
    assert layers["Detected, below 0.5"]["frames"] == [1]
    view.close()
