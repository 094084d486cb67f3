"""The cached features of a video."""

import shutil

import numpy as np
import pytest

import vidinterp as vi
from tests.helpers.detectors import CPU
from tests.helpers.dino import save_dino
from tests.helpers.numbered_videos import read_frame_number, write_numbered_video
from vidinterp.models.detectors.encoders import DinoEncoder
from vidinterp.models.detectors.features import VideoFeatures
from vidinterp.models.detectors.light import build_light_detector
from vidinterp.models.feature_cache import get_feature_directory


@pytest.fixture
def encoded_frames(monkeypatch):
    """The indices of the frames that a DINOv2 has encoded."""
    indices, encode = [], DinoEncoder.encode_frames

    def record_frames(self, frames, device):
        frames = list(frames)
        indices.extend(map(read_frame_number, frames))
        return encode(self, frames, device)

    monkeypatch.setattr(DinoEncoder, "encode_frames", record_frames)
    return indices


def test_predict_reuses_features_of_renamed_video(
    dino_directory, video_path, tmp_path, encoded_frames
):
    copied = shutil.copy(video_path, tmp_path / "copy.mp4")
    for path in (video_path, copied):
        list(build_light_detector(dino_directory, 28, []).predict(vi.Video(path)))
    assert encoded_frames == list(range(70))


@pytest.mark.slow
def test_features_are_keyed_by_content_segment_size_and_weights(
    dino_directory, tmp_path, encoded_frames
):
    def list_encoded_frames(size=28, start=None):
        encoded_frames.clear()
        list(
            build_light_detector(dino_directory, size, []).predict(
                vi.Video(tmp_path / "v.mp4", start)
            )
        )
        return encoded_frames

    write_numbered_video(tmp_path / "v.mp4", 3, rate=10)
    assert list_encoded_frames() == [0, 1, 2]
    assert list_encoded_frames(size=42) == [0, 1, 2]
    assert list_encoded_frames(start=0.1) == [1, 2]
    write_numbered_video(tmp_path / "v.mp4", 3, rate=10, first=50)
    assert list_encoded_frames() == [50, 51, 52]
    save_dino(dino_directory, seed=1)
    assert list_encoded_frames() == [50, 51, 52]


@pytest.mark.slow
def test_load_frames_encodes_only_requested_or_damaged_blocks(
    dino_directory, video_path, encoded_frames
):
    cache = VideoFeatures(
        DinoEncoder(dino_directory, 28), vi.Video(video_path), CPU, get_feature_directory()
    )
    expected = cache.load_frames(np.array([69, 65]))
    (file,) = cache.directory.iterdir()
    content = file.read_bytes()
    for damaged in (
        content[:-5],
        content[:-99] + bytes(99),
        content[:200] + bytes(50) + content[250:],
    ):
        file.write_bytes(damaged)
        np.testing.assert_array_equal(cache.load_frames(np.array([65, 69])), expected[::-1])
    assert encoded_frames == [*range(64, 70)] * 4


def test_predict_raises_when_cache_is_unwritable(dino_directory, video_path, monkeypatch):
    monkeypatch.setenv("VIDINTERP_CACHE", str(video_path))
    with pytest.raises(vi.InputError, match="set VIDINTERP_CACHE"):
        next(build_light_detector(dino_directory, 28, []).predict(vi.Video(video_path)))
