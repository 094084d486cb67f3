import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

import vidinterp as vi
from vidinterp.annotations.mask_png import list_object_ids, load_mask, save_mask
from vidinterp.annotations.masks import read_masks
from vidinterp.labeling.interpolation import mask_flow
from vidinterp.labeling.interpolation.filling import fill_masks
from vidinterp.labeling.interpolation.mask_flow import interpolate_masks


def compute_iou(a, b):
    return (a & b).sum() / (a | b).sum()


def write_video(directory, *trajectories, contrast=1):
    """Return a video with a textured square on each trajectory of (x, y), and its true masks."""
    rng = np.random.default_rng(0)
    background, texture = 128 + contrast * 300 * gaussian_filter(
        rng.normal(size=(2, 96, 128)), (0, 2, 2)
    )
    directory.mkdir()
    masks = np.zeros((len(trajectories[0]), 96, 128), np.uint8)
    for t, corners in enumerate(zip(*trajectories, strict=True)):
        image = background.copy()
        for object_id, (x, y) in enumerate(corners, 1):
            image[y : y + 28, x : x + 28], masks[t, y : y + 28, x : x + 28] = (
                texture[:28, :28],
                object_id,
            )
        Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(
            directory / f"img_{t + 1:03d}.png"
        )
    return vi.Video(directory), masks


@pytest.fixture(scope="module")
def returning_objects(tmp_path_factory):
    """Both objects end where they began, so only the images show their motion."""
    offsets = 3 * np.minimum(np.arange(13), np.arange(13)[::-1])
    trajectories = [(10 + d, 10) for d in offsets], [(90 - d, 60) for d in offsets]
    return write_video(tmp_path_factory.mktemp("videos") / "clip", *trajectories)


def test_interpolate_masks_follows_each_object(returning_objects):
    video, truth = returning_objects
    filled = dict(interpolate_masks(video, {0: truth[0], 12: truth[12]}))
    assert list(filled) == list(range(13))
    np.testing.assert_array_equal([filled[0], filled[12]], truth[[0, 12]])
    assert compute_iou(truth[0] == 1, truth[6] == 1) < 0.25
    assert min(compute_iou(filled[t] == n, truth[t] == n) for t in filled for n in (1, 2)) > 0.6


@pytest.mark.parametrize("max_frames", [100, 2])
def test_interpolate_masks_shows_objects_on_same_frames_as_tracks(
    returning_objects, monkeypatch, max_frames
):
    monkeypatch.setattr(mask_flow, "MAX_PROPAGATION_FRAMES", max_frames)
    video, truth = returning_objects
    drawn = {2: truth[2] * (truth[2] == 1), 6: truth[6], 8: 0 * truth[8], 10: truth[10] & 2}
    all_masks = dict(interpolate_masks(video, drawn, size=(64, 48)))
    assert [list_object_ids(mask) for mask in all_masks.values()] == (
        [[1]] * 3 + [[1, 2]] * 5 + [[]] + [[2]] * 4
    )
    for frames in ([12, 0, 4, 4], [6], [5, 9], []):
        subset = list(interpolate_masks(video, drawn, frames, (64, 48)))
        assert [frame for frame, _ in subset] == sorted(set(frames))
        assert all(np.array_equal(mask, all_masks[frame]) for frame, mask in subset)


def test_interpolate_masks_moves_linearly_when_flow_is_zero(tmp_path):
    video, truth = write_video(tmp_path / "blank", [(12 * t, 5 * t) for t in range(9)], contrast=0)
    filled = [mask for _, mask in interpolate_masks(video, {1: truth[1], 7: truth[7]})]
    np.testing.assert_array_equal(filled, truth[[1, 1, 2, 3, 4, 5, 6, 7, 7]])


@pytest.mark.slow
def test_fill_masks_names_files_like_frames_and_overwrites_nothing(tmp_path, returning_objects):
    video, truth = returning_objects
    save_mask(truth[2], tmp_path / "drawn/clip/003.png")
    written = fill_masks(tmp_path / "drawn", video.path, tmp_path / "all")
    assert written["frame"].tolist() == list(range(13))
    np.testing.assert_array_equal(load_mask(tmp_path / "all/clip/img_003.png"), truth[2])
    with pytest.raises(vi.InputError, match="new or empty directory"):
        fill_masks(tmp_path / "drawn", video.path, tmp_path / "drawn")
    (tmp_path / "drawn/clip/009.png").write_text("damaged")
    with pytest.raises(vi.InputError, match=r"009\.png cannot be read"):
        fill_masks(tmp_path / "drawn", video.path, tmp_path / "other")
    assert sorted(directory.name for directory in tmp_path.iterdir()) == ["all", "drawn"]


@pytest.mark.slow
def test_filled_mask_is_label_only_when_edited(tmp_path, returning_objects):
    video, truth = returning_objects
    save_mask(truth[2], tmp_path / "drawn/clip/003.png")
    written = fill_masks(tmp_path / "drawn", video.path, tmp_path / "all")
    save_mask(truth[5], written["mask"][5])
    for labels in (written, tmp_path / "all"):
        picks = vi.select(video.path, labels, "100%", "equidistant")
        assert set(range(13)) - set(picks["frame"]) == {2, 5}


@pytest.mark.slow
def test_interpolate_masks_reaches_expected_iou_on_davis(data):
    videos = vi.read_manifest(data / "davis/JPEGImages/480p")
    masks, scores = pd.merge(read_masks(data / "davis", videos), videos), []
    for path, video_masks in masks.groupby("path"):
        files = video_masks["mask"].tolist()
        drawn = dict(list(enumerate(files))[::10])
        filled = interpolate_masks(vi.Video(path), drawn)
        scores += [compute_iou(mask > 0, load_mask(files[t]) > 0) for t, mask in filled if t % 10]
    assert len(scores) == 117
    assert np.mean(scores) >= 0.65
