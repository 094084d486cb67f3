"""A numbered video and a small DINOv2 for the detector tests."""

import pytest

from tests.helpers.dino import save_dino
from tests.helpers.numbered_videos import write_numbered_video


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_numbered_video(tmp_path_factory.mktemp("video") / "v.mp4", 70, rate=10)


@pytest.fixture
def dino_directory(tmp_path, monkeypatch):
    """The directory of a small DINOv2. The feature cache is empty."""
    monkeypatch.setenv("VIDINTERP_CACHE", str(tmp_path / "cache"))
    save_dino(tmp_path / "dino")
    return str(tmp_path / "dino")
