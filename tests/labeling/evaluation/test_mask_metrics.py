import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist

import vidinterp as vi
from vidinterp.annotations.mask_png import save_mask
from vidinterp.labeling.evaluation.mask_metrics import (
    compute_j_and_f,
    evaluate_masks,
    summarize_masks,
)


@pytest.mark.slow
def test_evaluate_masks_reproduces_published_scores(data):
    scores = evaluate_masks(data / "davis/osvos", data / "davis/Annotations")
    published = pd.read_csv(data / "davis/osvos_published.csv")
    actual, expected = (t.set_index(["video", "frame"]).sort_index() for t in (scores, published))
    pd.testing.assert_frame_equal(actual[["J", "F"]], expected, rtol=0, atol=0.001)


def compute_reference_f(a, b):
    def list_boundary_pixels(m):
        blocks = [(y, x, m[y : y + 2, x : x + 2]) for y, x in np.ndindex(m.shape)]
        return [(y, x) for y, x, block in blocks if (block != m[y, x]).any()]

    pixels_a, pixels_b = list_boundary_pixels(a), list_boundary_pixels(b)
    if not pixels_a or not pixels_b:
        return float(pixels_a == pixels_b)
    is_close = cdist(pixels_a, pixels_b) <= math.ceil(0.008 * math.hypot(*a.shape))
    p, r = is_close.any(axis=1).mean(), is_close.any(axis=0).mean()
    return 2 * p * r / (p + r) if p + r else 0


@pytest.mark.slow
@given(arrays(bool, (2, 7, 9)))
def test_compute_j_and_f_matches_reference_f(masks):
    assert compute_j_and_f(*masks)[1] == pytest.approx(compute_reference_f(*masks))


def write_masks(directory, frames):
    """Write a mask for each list of object ids in `frames`. An object is a bar of four pixels."""
    for t, object_ids in enumerate(frames):
        mask = np.zeros((20, 4), np.uint8)
        for object_id in object_ids:
            mask[5 * object_id] = object_id
        save_mask(mask, directory / f"{5 * t:05d}.png")


TRUE_OBJECTS = [[1], [1, 2], [2], [1, 2], [1, 2]]


def test_evaluate_masks_skips_first_frame_and_scores_zero_for_missing_frame(tmp_path):
    write_masks(tmp_path / "truth/480p/a", TRUE_OBJECTS)
    write_masks(tmp_path / "predicted/a.mp4", [[], [1], [2], [2, 3], []])
    expected = [("a", 5, 1, 1), ("a", 10, 1, 1), ("a", 10, 2, 1), ("a", 15, 1, 0), ("a", 15, 2, 1)]
    for predicted, truth in [
        ("predicted", "truth"),
        ("predicted/a.mp4", "truth/480p/a"),
        ("predicted", "truth/480p"),
    ]:
        scores = evaluate_masks(tmp_path / predicted, tmp_path / truth)
        assert list(scores.drop(columns="F").itertuples(index=False)) == expected
    # Object 1 is not visible on this frame, where an empty prediction would score 1.
    (tmp_path / "predicted/a.mp4/00010.png").unlink()
    scores = evaluate_masks(tmp_path / "predicted", tmp_path / "truth")
    assert scores["J"].tolist() == scores["F"].tolist() == [1, 0, 0, 0, 1]


def test_evaluate_masks_never_omits_missing_video(tmp_path):
    for directory in ("truth/a", "truth/b", "truth/c", "predicted/a"):
        write_masks(tmp_path / directory, TRUE_OBJECTS)
    with pytest.raises(vi.InputError, match="for 2 of the 3 videos"):
        evaluate_masks(tmp_path / "predicted", tmp_path / "truth")
    manifest = pd.DataFrame({"video": ["a", "b"], "path": ["a.mp4", "b.mp4"]})
    scores = evaluate_masks(tmp_path / "predicted", tmp_path / "truth", manifest)
    assert scores.groupby("video")["J"].mean().to_dict() == {"a": 1, "b": 0}
    assert set(evaluate_masks(tmp_path / "predicted/a", tmp_path / "truth")["video"]) == {"a"}
    with pytest.raises(vi.InputError, match="no masks for 1 video to evaluate, such as 'b'"):
        evaluate_masks(tmp_path / "truth", tmp_path / "predicted", manifest)


def test_evaluate_masks_raises_when_predictions_count_from_one(tmp_path):
    for frame in range(4):
        save_mask(np.ones((2, 2)), tmp_path / f"truth/a/{frame}.png")
        save_mask(np.ones((2, 2)), tmp_path / f"predicted/a/{frame + 1}.png")
    with pytest.raises(vi.InputError, match="one higher"):
        evaluate_masks(tmp_path / "predicted", tmp_path / "truth")
    (tmp_path / "predicted/a/4.png").unlink()  # Only the unscored first mask is now missing.
    assert evaluate_masks(tmp_path / "predicted", tmp_path / "truth")["J"].tolist() == [1, 1]


def test_evaluate_masks_raises_when_truth_has_only_first_masks(tmp_path):
    for video, frames in {"a": [[1]], "b": [[1], [2]], "c": [[1], [2], [3]]}.items():
        write_masks(tmp_path / video, frames)
    with pytest.raises(vi.InputError, match="whole videos"):
        evaluate_masks(tmp_path, tmp_path)


def test_summarize_masks_averages_objects_by_seen_category(tmp_path):
    (tmp_path / "videos.csv").write_text("path,split\na,train\nb,val\n")
    (tmp_path / "tracks.csv").write_text(
        "video,frame,track,label\na,0,1,cat\na,1,,\nb,0,1,yak\nb,0,2,cat\nb,1,2,cat\nb,0,3,cat\n"
    )
    rows = [("b", 1, 0.2), ("b", 2, 1), ("b", 2, 1), ("b", 2, 0.4), ("b", 3, 0.2)]
    scores = pd.DataFrame(rows, columns=["video", "object", "J"]).assign(F=1.0)
    summary = summarize_masks(scores, tmp_path / "videos.csv", tmp_path / "tracks.csv").groups
    assert summary["categories"].tolist() == ["all", "seen", "unseen"]
    expected = [[3, 0.4, 1, 0.7], [2, 0.5, 1, 0.75], [1, 0.2, 1, 0.6]]
    np.testing.assert_allclose(summary.iloc[:, 1:], expected)
