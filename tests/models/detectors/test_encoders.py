"""The DINOv2 encoder."""

import json

import numpy as np
import pytest
import torch

import vidinterp as vi
from tests.helpers.detectors import CPU
from tests.helpers.dino import save_dino
from vidinterp.models.detectors.encoders import DinoEncoder
from vidinterp.models.detectors.light import build_light_detector


def test_dino_encoder_returns_quantized_patch_features(tmp_path, video_path):
    network, frames = save_dino(tmp_path), vi.Video(video_path).frames([5])[:, :42, :42]
    mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    pixels = torch.from_numpy((frames / 255 - mean) / std).float().permute(0, 3, 1, 2)
    expected = network(pixels).last_hidden_state[:, 1:].detach().view(1, 3, 3, 16)
    actual = DinoEncoder(str(tmp_path), 42).encode_frames(frames, CPU) / 5
    np.testing.assert_allclose(actual, expected, atol=0.16)


def test_build_light_detector_raises_when_encoder_is_invalid(dino_directory, tmp_path):
    with pytest.raises(vi.InputError, match=r"encoder must be.*'tinny'"):
        build_light_detector("tinny", None, [])
    with pytest.raises(vi.InputError, match=r"size.*multiple of 14.*30"):
        build_light_detector(dino_directory, 30, [])
    (tmp_path / "dino" / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(vi.InputError, match=r"encoder must be.*DINOv2"):
        build_light_detector(dino_directory, None, [])
