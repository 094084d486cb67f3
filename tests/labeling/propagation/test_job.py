"""`fill_tracks` and `fill_masks` on a checkpoint with random weights: all but their accuracy."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.segmentation import (
    FRAME_COUNT,
    create_true_mask,
    select_masks,
    write_mask_dataset,
)
from vidinterp.annotations.boxes import BOX_COLUMNS, NO_BOX, TRACK_COLUMNS
from vidinterp.annotations.mask_png import list_object_ids, load_mask
from vidinterp.annotations.masks import drop_filled_masks
from vidinterp.labeling.propagation.boxes import track_boxes
from vidinterp.labeling.propagation.masks import track_masks
from vidinterp.models.sam2.inference import Inference
from vidinterp.models.sam2.tracker import load_tracker

pytestmark = pytest.mark.slow

LABELS = pd.DataFrame(
    [
        ("v0", 2, "car", "a", 2.25, 1, 14, 13),
        ("v0", 2, "bus", "b", 16, 19, 28, 31),
        ("v0", 7, "car", "a", 7, 1, 19, 13),
        ("v0", 7, "bus", "b", *NO_BOX),
        ("v1", 4, "car", "a", 5, 19, 17, 31),
        ("v2", 0, None, None, *NO_BOX),
    ],
    columns=TRACK_COLUMNS,
)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_mask_dataset(tmp_path_factory.mktemp("dataset"))


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """The number of calls of each of the network's methods, starting from an empty cache."""
    monkeypatch.setenv("VIDINTERP_CACHE", str(tmp_path / "cache"))
    counts = Counter()

    def count_calls(name):
        method = getattr(Inference, name)
        monkeypatch.setattr(Inference, name, lambda *a: counts.update([name]) or method(*a))

    count_calls("encode_image")
    count_calls("run_step")
    return counts


@pytest.fixture
def fill_tracks(dataset, sam2_checkpoint):
    return lambda labels=LABELS, **options: vi.fill_tracks(
        labels, dataset.videos, "sam2", checkpoint=sam2_checkpoint, **options
    )


def test_fill_tracks_keeps_labels_and_marks_other_rows(dataset, fill_tracks, tmp_path):
    filled, linear = fill_tracks(), vi.fill_tracks(LABELS, dataset.videos, "linear")
    columns = ["video", "frame", "track", "label", "drawn"]
    pd.testing.assert_frame_equal(filled[columns], linear[columns])
    assert not filled[BOX_COLUMNS].equals(linear[BOX_COLUMNS])
    assert (filled["confidence"] == 1).equals(filled["drawn"])
    assert filled["confidence"].between(0, 1).all()
    filled.to_csv(tmp_path / "filled.csv", index=False)
    key = ["video", "frame", "track"]
    pd.testing.assert_frame_equal(
        vi.read_tracks(tmp_path / "filled.csv").sort_values(key, ignore_index=True),
        vi.read_tracks(LABELS).sort_values(key, ignore_index=True),
    )


def test_fill_tracks_weights_frames_by_lowest_confidence(fill_tracks):
    filled = fill_tracks(weight="confidence")
    expected = filled.groupby(["video", "frame"])["confidence"].transform("min")
    np.testing.assert_array_equal(filled["weight"], expected)


def test_fill_tracks_computes_only_steps_of_new_label(fill_tracks, calls):
    first = fill_tracks()
    assert calls["encode_image"] == 2 * FRAME_COUNT
    calls.clear()
    pd.testing.assert_frame_equal(fill_tracks(), first)
    assert not calls
    new_label = LABELS[4:5].assign(frame=8)
    fill_tracks(pd.concat([LABELS, new_label]))
    assert calls == {"run_step": len(range(4, FRAME_COUNT))}


def test_fill_tracks_reuses_run_without_cache(fill_tracks, calls, tmp_path, monkeypatch):
    first = fill_tracks(run=tmp_path / "run")
    monkeypatch.setenv("VIDINTERP_CACHE", str(tmp_path / "empty"))
    calls.clear()
    fill_tracks(LABELS[:4], run=tmp_path / "run")  # The other videos' results stay.
    pd.testing.assert_frame_equal(fill_tracks(run=tmp_path / "run"), first)
    assert not calls
    moved = fill_tracks(LABELS.replace({"x1": {5: 3}}), run=tmp_path / "run")
    assert calls["encode_image"] == FRAME_COUNT
    assert moved.query("video == 'v1' and drawn")["x1"].tolist() == [3]
    with pytest.raises(vi.InputError, match="size"):
        fill_tracks(run=tmp_path / "run", size=32)
    with pytest.raises(vi.InputError, match="holds SAM 2's labels"):
        vi.open_run(tmp_path / "run")


def test_track_boxes_resumes_after_cancellation(dataset, sam2_checkpoint, calls):
    def cancel(count, total):
        if count == 4:
            raise KeyboardInterrupt

    progress, video = [], vi.Video(dataset.videos["path"][1])
    arguments = vi.read_tracks(LABELS[4:5]), video, load_tracker(sam2_checkpoint)
    with pytest.raises(KeyboardInterrupt):
        track_boxes(*arguments, cancel)
    assert calls["run_step"] == 4
    track_boxes(*arguments, lambda *counts: progress.append(counts))
    assert calls["run_step"] == FRAME_COUNT
    assert progress[-1] == (len(progress), len(progress))


def test_fill_masks_keeps_drawn_masks(dataset, sam2_checkpoint, tmp_path):
    drawn = select_masks(dataset, "frame in [2, 7] and video == 'v0'")
    filled = vi.fill_masks(
        drawn, dataset.videos, tmp_path / "out", "sam2", checkpoint=sam2_checkpoint
    )
    assert filled["frame"].tolist() == list(range(FRAME_COUNT))
    assert filled.query("confidence == 1")["frame"].tolist() == [2, 7]
    for frame, path in zip(drawn["frame"], drawn["mask"], strict=True):
        np.testing.assert_array_equal(load_mask(filled["mask"][frame]), load_mask(path))
    assert list_object_ids(load_mask(filled["mask"][0])) == [1]  # Object 2 is not on frame 2.
    assert vi.read_masks(tmp_path / "out").pipe(drop_filled_masks)["frame"].tolist() == [2, 7]


def test_track_masks_starts_again_after_label_without_object(dataset, sam2_checkpoint):
    video, tracker = vi.Video(dataset.videos["path"][0]), load_tracker(sam2_checkpoint)
    first, other, last = create_true_mask(0, 0), 2 * create_true_mask(1, 0), create_true_mask(0, 3)

    def track_frames(labels):
        return [mask for _, mask, _ in track_masks(video, labels, tracker, [6, 7])]

    expected = track_frames({5: other, 8: last})
    np.testing.assert_array_equal(track_frames({2: first, 5: other, 8: last}), expected)
    assert np.any(expected)
    assert not np.any(track_frames({5: 0 * other}))


def test_fill_tracks_accepts_labels_without_boxes(fill_tracks):
    assert fill_tracks(LABELS[5:])[["frame", "confidence"]].to_numpy().tolist() == [[0, 1]]
    assert fill_tracks(LABELS[:0]).empty


def test_fill_masks_marks_all_masks_from_boxes_as_filled(dataset, sam2_checkpoint, tmp_path):
    filled = vi.fill_masks(
        LABELS, dataset.videos, tmp_path / "out", "sam2", checkpoint=sam2_checkpoint
    )
    assert len(filled) == 3 * FRAME_COUNT
    assert drop_filled_masks(filled).empty
    object_ids = filled.set_index(["video", "frame"])["mask"].map(load_mask).map(list_object_ids)
    assert (object_ids["v0", 7], object_ids["v1", 4], object_ids["v2", 3]) == ([1], [1], [])
    confidence = filled.query("video == 'v2'")["confidence"]
    np.testing.assert_array_equal(confidence, [1] + [np.nan] * (FRAME_COUNT - 1))


@pytest.mark.parametrize(
    "options", [{"checkpoint": "a/b"}, {"size": 64}, {"run": "run"}, {"weight": "confidence"}]
)
def test_fill_tracks_raises_on_sam2_option_with_other_method(dataset, options):
    with pytest.raises(vi.InputError, match=f"{next(iter(options))}=.* needs method='sam2'"):
        vi.fill_tracks(LABELS, dataset.videos, **options)


def test_fill_masks_checks_directories_before_tracking(dataset, sam2_checkpoint, tmp_path, calls):
    options = {"method": "sam2", "checkpoint": sam2_checkpoint}
    with pytest.raises(vi.InputError, match="exists already"):
        vi.fill_masks(LABELS, dataset.videos, dataset.truth, **options)
    with pytest.raises(vi.InputError, match="is inside out"):
        vi.fill_masks(LABELS, dataset.videos, tmp_path / "a", run=tmp_path / "a" / "b", **options)
    assert not calls
