"""Saving and loading detectors."""

import shutil

import numpy as np
import pytest

import vidinterp as vi
from tests.helpers.dino import save_dino
from vidinterp.models.detectors.light import build_light_detector
from vidinterp.models.detectors.loading import save_detector


@pytest.mark.slow
def test_load_detector_accepts_moved_encoder_only_with_same_weights(
    dino_directory, video_path, tmp_path
):
    detector = build_light_detector(dino_directory, 28, ["a", "b"])
    expected = next(detector.predict(vi.Video(video_path)))
    save_detector(detector, tmp_path / "saved", {})
    moved = shutil.move(dino_directory, tmp_path / "moved")
    loaded = vi.load_detector(tmp_path / "saved", encoder=moved)
    np.testing.assert_equal(next(loaded.predict(vi.Video(video_path))), expected)
    save_dino(dino_directory, seed=1)
    with pytest.raises(vi.InputError, match="other weights"):
        vi.load_detector(tmp_path / "saved")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-9], "damaged"),
        (lambda data: data[:-9] + bytes(9), "damaged"),
        (lambda data: data.replace(rb"\"format\": 2", rb"\"format\": 9"), "format 9. Upgrade"),
    ],
)
def test_load_detector_raises_when_file_is_damaged_or_newer(tmp_path, corrupt, message):
    save_detector(build_light_detector("tiny", None, ["a", "b"]), tmp_path, {})
    (tmp_path / "detector.safetensors").write_bytes(
        corrupt((tmp_path / "detector.safetensors").read_bytes())
    )
    with pytest.raises(vi.InputError, match=message):
        vi.load_detector(tmp_path)
