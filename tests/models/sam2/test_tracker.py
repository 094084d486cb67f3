import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from tests.helpers.sam2 import run_transformers_loop, write_tiny_checkpoint
from vidinterp.models.sam2 import search
from vidinterp.models.sam2.checkpoint import is_checkpoint_available
from vidinterp.models.sam2.memory import FRAME_COUNT, WHOLE_FRAME, Window
from vidinterp.models.sam2.tracker import VideoTracker, load_tracker

pytestmark = pytest.mark.slow

BOX = np.array([5.0, 10, 40, 50])
MASK = np.pad(np.ones((20, 30), bool), [(10, 34), (20, 14)])


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """More frames than the memory has pointers."""
    directory = tmp_path_factory.mktemp("noise")
    for index, frame in enumerate(np.random.default_rng(0).integers(0, 256, (19, 64, 64, 3))):
        Image.fromarray(frame.astype(np.uint8)).save(directory / f"{index}.png")
    return vi.Video(directory)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDINTERP_CACHE", str(tmp_path / "cache"))


def follow_object(tracker, video, prompt, frames):
    return np.array([s.logits for s in VideoTracker(tracker, video).follow_object(prompt, frames)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("prompt", "frames"), [(BOX, range(19)), (MASK, range(5, -1, -1))])
def test_follow_object_matches_transformers_loop(sam2_checkpoint, video, prompt, frames, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    tracker = load_tracker(sam2_checkpoint, device=device)
    expected = run_transformers_loop(tracker.checkpoint, video.frames(frames), prompt, FRAME_COUNT)
    expected, logits = np.array([*expected]), follow_object(tracker, video, prompt, frames)
    assert next(tracker.inference.network.parameters()).device.type == device
    assert expected[1:].std() > 1
    first = int(prompt is MASK)  # A labeled mask's own logits are scaled in another way.
    # The cache rounds to 11 bits, transformers' memory to 8, and a GPU's convolutions to 11.
    np.testing.assert_allclose(
        logits[first:], expected[first:], atol=0.05 if device == "cpu" else 0.15
    )


def test_follow_object_empties_only_unlabeled_masks_when_object_is_hidden(video, tmp_path):
    tracker = load_tracker(write_tiny_checkpoint(tmp_path / "hidden", object_logit=-5))
    logits = follow_object(tracker, video, BOX, range(3))
    assert logits[0].max() > 0 > logits[1:].max()


def test_follow_object_searches_whole_frame_when_mask_leaves_window(sam2_checkpoint, video):
    """Random weights give masks that reach every side of a window."""
    tracker = load_tracker(sam2_checkpoint)
    expected = run_transformers_loop(tracker.checkpoint, video.frames(range(3)), BOX, FRAME_COUNT)
    with patch.object(search, "select_window", return_value=Window(0, 1, 3, 4)):
        logits = follow_object(tracker, video, BOX, range(3))
    np.testing.assert_allclose(logits, [*expected], atol=0.05)


def test_follow_object_remembers_windows_of_any_shape(sam2_checkpoint, video):
    windows = [Window(0, 1, 3, 4), Window(2, 0, 9, 2), Window(1, 1, 2, 3)]
    with (
        patch.object(search, "select_window", side_effect=[*windows, None]),
        patch.object(search, "is_inside_window", return_value=True),
    ):
        logits = follow_object(load_tracker(sam2_checkpoint), video, BOX, range(4))
    for (top, left, bottom, right), frame_logits in zip(windows, logits[1:], strict=True):
        expected = np.zeros((4, 4))
        expected[top:bottom, left:right] = 1
        np.testing.assert_array_equal(frame_logits > -32, np.kron(expected, np.ones((4, 4))))


def test_select_window_surrounds_mask():
    logits = np.full((128, 128), -1.0)
    assert search.select_window(logits, 1) == WHOLE_FRAME
    logits[0:9, 40:50] = 1
    assert search.select_window(logits, 1) == (0, 6, 7, 17)
    assert search.select_window(logits, search.WHOLE_FRAME_INTERVAL) == WHOLE_FRAME
    assert search.is_inside_window(logits, Window(0, 9, 4, 14))
    for window in [(0, 10, 4, 14), (0, 9, 3, 14), (0, 9, 4, 13), (20, 20, 30, 30)]:
        assert not search.is_inside_window(logits, Window(*window))


def test_follow_object_resumes_with_identical_results(sam2_checkpoint, video, tmp_path):
    tracker = load_tracker(sam2_checkpoint)
    expected = follow_object(tracker, video, BOX, range(6))
    paths = sorted((tmp_path / "cache").rglob("*.npy"))
    assert len(paths) == 2 * 6
    for path in paths[::3]:
        path.unlink()
    for path in paths[1::3]:
        path.write_bytes(path.read_bytes()[:200])
    np.testing.assert_array_equal(follow_object(tracker, video, BOX, range(6)), expected)


def test_load_tracker_separates_checkpoints_and_sizes(sam2_checkpoint, video, tmp_path):
    directory = shutil.copytree(sam2_checkpoint, tmp_path / "copy")
    first = follow_object(load_tracker(directory), video, BOX, range(2))
    assert follow_object(load_tracker(directory, 96), video, BOX, range(2)).shape == (2, 24, 24)
    write_tiny_checkpoint(directory, seed=1)
    assert not np.allclose(follow_object(load_tracker(directory), video, BOX, range(2)), first)


@pytest.mark.parametrize(
    ("size", "width", "expected_size"), [(None, 512, 512), (None, 854, 768), (512, 854, 512)]
)
def test_default_size_is_larger_for_large_videos(
    sam2_checkpoint, tmp_path, size, width, expected_size
):
    directory = shutil.copytree(sam2_checkpoint, tmp_path / "copy")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"image_size": 1024}))
    video = vi.Video(write_numbered_video(tmp_path / "a.mp4", 1, size=(width, 480)))
    logits = follow_object(load_tracker(directory, size), video, BOX, range(1))
    assert logits.shape == (1, expected_size // 4, expected_size // 4)


@pytest.mark.parametrize("size", [0, 100, 4096, 64.0, "64"])
def test_load_tracker_raises_on_invalid_size(sam2_checkpoint, size):
    with pytest.raises(vi.InputError, match=f"size must be .*{size}"):
        load_tracker(sam2_checkpoint, size)


def test_load_tracker_raises_on_invalid_checkpoint(sam2_checkpoint, video, tmp_path):
    assert is_checkpoint_available(sam2_checkpoint)
    for path in (tmp_path / "missing", sam2_checkpoint / "model.safetensors"):
        assert not is_checkpoint_available(path)
        with pytest.raises(vi.InputError, match="checkpoint must be a Hugging Face id"):
            load_tracker(path)
    directory = shutil.copytree(sam2_checkpoint, tmp_path / "copy")
    weights = load_file(sam2_checkpoint / "model.safetensors")
    (directory / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(vi.InputError, match="Cannot load"):
        follow_object(load_tracker(directory), video, BOX, range(2))
    image_weights = {name: value for name, value in weights.items() if "memory" not in name}
    save_file(image_weights, directory / "model.safetensors")
    with pytest.raises(vi.InputError, match="lacks the weights memory"):
        follow_object(load_tracker(directory), video, BOX, range(2))
    (directory / "config.json").write_text(json.dumps({"model_type": "dinov2"}))
    with pytest.raises(vi.InputError, match=r"checkpoint must be a SAM 2 model.*'dinov2'"):
        load_tracker(directory)
