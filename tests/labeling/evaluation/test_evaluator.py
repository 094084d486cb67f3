import shutil

import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.labeling.evaluation.evaluator import classify_videos_by_area
from vidinterp.video.fingerprint import compute_video_fingerprint

SIZE = (200, 160)
SMALL, LARGE = (10, 10, 50, 50), (60, 0, 200, 160)


class ScriptedDetector:
    """Predicts the (box, probability) pairs `scenes[video](frame)` and `class_scores[video]`."""

    def __init__(self, scenes, class_scores=None):
        self.scenes, self.class_scores = scenes, class_scores
        self.classes = ["Run", "Sit"] if class_scores else []

    def predict(self, video):
        for first in range(0, len(video), 3):
            maps = np.zeros((min(3, len(video) - first), video.height, video.width), np.float32)
            for i, plane in enumerate(maps):
                for (x1, y1, x2, y2), p in self.scenes[video.path.stem](first + i):
                    plane[y1:y2, x1:x2] = p
            yield (
                maps,
                np.array([self.class_scores[video.path.stem]] * len(maps))
                if self.class_scores
                else None,
            )


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    paths = [
        str(write_numbered_video(directory / f"{name}.mp4", 4, size=SIZE, first=ord(name)))
        for name in "abc"
    ]
    return pd.DataFrame({"video": [*"abc"], "path": paths, "split": ["test", "test", "train"]})


@pytest.fixture
def truth():
    rows = [("a", f, 0, "run", *SMALL) for f in range(4)] + [
        ("b", f, 0, "sit", *LARGE) for f in (0, 1)
    ]
    rows.append(("c", 0, 0, "run", *SMALL))
    return pd.DataFrame(rows, columns=["video", "frame", "track", "label", "x1", "y1", "x2", "y2"])


PERFECT = {"a": lambda f: [(SMALL, 0.9)], "b": lambda f: [(LARGE, 0.9)] * (f < 2)}


def test_evaluate_scores_one_for_perfect_detector(videos, truth):
    result = vi.evaluate(ScriptedDetector(PERFECT, {"a": [1, 0], "b": [0, 1]}), videos, truth)
    assert result.summary.tolist() == [2, 6] + [1] * 38
    assert result.by_class[["label", "frames"]].to_numpy().tolist() == [["Run", 4], ["Sit", 2]]
    assert result.by_area[["area", "frames"]].to_numpy().tolist() == [["small", 4], ["large", 2]]
    assert "mask_iou 100.0%" in repr(result)


def test_evaluate_ranks_every_box_under_every_class(videos, truth):
    summary = vi.evaluate(
        ScriptedDetector(PERFECT, {"a": [0.9, 0.1], "b": [0.6, 0.4]}), videos, truth
    ).summary
    assert summary[["frame_map@0.5", "video_map@0.5"]].tolist() == [1, 1]
    top_class = ["frame_map_top_class@0.5", "video_map_top_class@0.5", "class_accuracy"]
    assert summary[top_class].tolist() == [0.5, 0.5, 0.5]
    assert summary[["frame_hit_rate@0.5", "video_hit_rate@0.5", "mask_iou"]].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_evaluate_matches_precomputed_measures(videos, truth):
    # a: IoU 1, 1, 0.25 and no detection. b: two true positives, then two false ones, ranked first.
    scenes = {
        "a": lambda f: [[(SMALL, 0.8)], [(SMALL, 0.8)], [((10, 10, 30, 30), 0.7)], []][f],
        "b": lambda f: [(LARGE, 0.6 if f < 2 else 0.9)],
    }
    result = vi.evaluate(ScriptedDetector(scenes, {"a": [1, 0], "b": [0, 1]}), videos, truth)
    expected = {
        "mask_iou": 4.25 / 6,
        "frame_map@0.2": (3 / 4 + 1 / 2) / 2,
        "frame_map@0.3": (2 / 4 + 1 / 2) / 2,
        "video_map@0.5": 1,  # tube IoUs 2.25 / 4 and 2 / 4
        "frame_hit_rate@0.2": (3 / 4 + 1) / 2,
        "frame_hit_rate@0.5": (2 / 4 + 1) / 2,
        "video_hit_rate@0.5": 1,
    }
    assert result.summary[list(expected)].to_dict() == pytest.approx(expected)
    assert result.by_class["mask_iou"].tolist() == [2.25 / 4, 1]
    assert result.by_area["frame_map@0.2"].tolist() == [3 / 4, 1 / 2]

    without_classes = vi.evaluate(ScriptedDetector(scenes), videos, truth)
    # Two false positives, then five true positives of six boxes: the best precision is 5 / 7.
    assert without_classes.summary["frame_map@0.2"] == pytest.approx(5 / 6 * 5 / 7)
    assert without_classes.by_class["frame_map@0.2"].tolist() == [3 / 4, 1 / 2]
    assert "ignores the class" in repr(without_classes)


def test_evaluate_splits_tube_at_missing_frame(videos, truth):
    scenes = PERFECT | {"a": lambda f: [(SMALL, 0.9)] * (f in (0, 2))}
    by_class = vi.evaluate(ScriptedDetector(scenes), videos, truth).by_class
    assert by_class.loc[0, ["video_map@0.2", "video_map@0.3"]].tolist() == [1, 0]


def test_evaluate_scores_zero_without_detections(videos, truth):
    scenes = dict.fromkeys("ab", lambda f: [(SMALL, 0.5)])
    result = vi.evaluate(ScriptedDetector(scenes, {"a": [1, 0], "b": [0, 1]}), videos, truth)
    assert result.summary.tolist() == [2, 6] + [0] * 38


def test_evaluate_accepts_extra_videos_in_truth_but_not_invalid_rows(videos, truth, capsys):
    assert vi.evaluate(ScriptedDetector(PERFECT), videos.iloc[:1], truth).summary["frames"] == 4
    with pytest.raises(vi.InputError, match="no row for 1 of 2 videos, such as 'b'"):
        vi.evaluate(ScriptedDetector(PERFECT), videos, truth.replace({"video": {"b": "d"}}))
    assert "such as 'd'" in capsys.readouterr().err
    with pytest.raises(vi.InputError, match=r"row 3.*past the end"):
        vi.evaluate(ScriptedDetector(PERFECT), videos, truth.assign(frame=truth["frame"] + 1))


def test_evaluate_raises_on_training_videos_unless_requested(videos, truth):
    detector = ScriptedDetector(PERFECT)
    detector.labels = truth[truth["video"] != "a"]
    for split in (None, "test"):
        with pytest.raises(vi.InputError, match="1 of 2 videos, such as 'b'"):
            vi.evaluate(detector, videos, truth, split)
    result = vi.evaluate(detector, videos[:2], truth, "all")
    assert result.training_video_count == 1
    assert "training metrics" in repr(result)


@pytest.mark.slow
def test_evaluate_identifies_training_videos_by_content(videos, truth, tmp_path):
    detector = ScriptedDetector(PERFECT)
    detector.labels = truth  # the same ids, in another manifest
    detector.training_identities = {compute_video_fingerprint(vi.Video(videos["path"][2]))}
    assert vi.evaluate(detector, videos[:2], truth).training_video_count == 0
    copy = videos[:1].assign(path=shutil.copy(videos["path"][2], str(tmp_path / "renamed.mp4")))
    with pytest.raises(vi.InputError, match="1 of 1 video, such as 'a'"):
        vi.evaluate(detector, copy, truth)


def test_evaluate_raises_when_truth_or_maps_are_invalid(videos, truth):
    with pytest.raises(vi.InputError, match="no box in the videos"):
        vi.evaluate(ScriptedDetector(PERFECT), videos, truth[truth["video"] == "c"])
    with pytest.raises(vi.InputError, match="none of the detector's"):
        vi.evaluate(ScriptedDetector(PERFECT, {"a": [1, 0]}), videos, truth.assign(label="person"))
    with pytest.raises(vi.InputError, match="probabilities"):
        vi.evaluate(ScriptedDetector({"a": lambda f: [(SMALL, 4.0)]}), videos, truth)


@pytest.mark.slow
@pytest.mark.parametrize("frames", [3, 5])
def test_evaluate_raises_when_map_count_differs_from_frame_count(videos, truth, frames):
    detector = ScriptedDetector(PERFECT)
    detector.predict = lambda video: [(np.zeros((frames, 8, 8)), None)]
    with pytest.raises(vi.InputError, match=f"{frames} maps for 4 frames"):
        vi.evaluate(detector, videos, truth)


@pytest.mark.slow
def test_classify_videos_by_area_counts_ucf101_24_test_split(data):
    tracks = vi.read_tracks(data / "ucf101_24/pyannot.pkl")
    test = tracks[tracks["video"].isin((data / "ucf101_24/testlist01.txt").read_text().split())]
    assert classify_videos_by_area(test).value_counts().to_dict() == {
        "small": 266,
        "medium": 471,
        "large": 173,
    }
