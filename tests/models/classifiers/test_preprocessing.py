import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vidinterp.errors import InputError
from vidinterp.models.classifiers.kinetics import NETWORKS
from vidinterp.models.classifiers.preprocessing import Preprocess, parse_size, restore_preprocess

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
sizes = st.integers(8, 90)


@given(sizes, sizes, st.integers(8, 40), st.integers(0, 7))
def test_preprocess_matches_pillow_float_resize(height, width, side, margin):
    frame = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    crop, short = side - margin, min(height, width)
    new_width, new_height = width * side // short, height * side // short
    planes = [Image.fromarray(frame[..., c].astype(np.float32) / 255) for c in range(3)]
    resized = np.stack(
        [plane.resize((new_width, new_height), Image.Resampling.BILINEAR) for plane in planes], -1
    )
    expected = (
        resized[(new_height - crop) // 2 :, (new_width - crop) // 2 :][:crop, :crop] - MEAN
    ) / STD

    result = Preprocess(side, crop, MEAN, STD)(frame)

    assert result.dtype == torch.float32
    # Rounding the resized frame to 8 bits would be off by up to 0.01.
    np.testing.assert_allclose(result.permute(1, 2, 0), expected, atol=2e-4)


def test_preprocess_accepts_read_only_rotated_view():
    frame = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
    frame.flags.writeable = False
    preprocess = Preprocess(16, 12, MEAN, STD)
    torch.testing.assert_close(preprocess(np.rot90(frame)), preprocess(np.rot90(frame).copy()))


def test_compute_crop_region_returns_fractions():
    preprocess = Preprocess(100, 80, MEAN, STD)
    assert preprocess.compute_crop_region(200, 400) == pytest.approx((0.3, 0.1, 0.7, 0.9))
    assert preprocess.compute_crop_region(400, 200) == pytest.approx((0.1, 0.3, 0.9, 0.7))


def test_resize_frames_equals_single_frames():
    frames = np.random.default_rng(0).integers(0, 256, (3, 20, 31, 3), dtype=np.uint8)
    preprocess, batch = Preprocess(16, 12, MEAN, STD), torch.tensor(frames)
    assert torch.equal(preprocess.resize_frames(batch), torch.stack([*map(preprocess, frames)]))
    assert np.array_equal(batch, frames)


def test_resize_frames_stays_on_device():
    frames = torch.empty(3, 20, 31, 3, dtype=torch.uint8, device="meta")
    result = Preprocess(16, 12, MEAN, STD).resize_frames(frames)
    assert (result.device.type, result.shape) == ("meta", (3, 3, 12, 12))


def test_preprocess_keeps_stored_fields():
    assert list(asdict(Preprocess(16, 12, MEAN, STD))) == ["side", "crop", "mean", "std"]


@pytest.mark.parametrize("name", ["r3d_18", "x3d_s"])
def test_restore_preprocess_inverts_json(name):
    for preprocess in (NETWORKS[name].preprocess, Preprocess(16, 12, MEAN, STD)):
        assert restore_preprocess(json.loads(json.dumps(asdict(preprocess)))) == preprocess


@pytest.mark.parametrize("name", torchvision.models.list_models(torchvision.models.video))
@pytest.mark.parametrize("shape", [(360, 640), (431, 300)])
def test_preprocess_matches_torchvision_transform(name, shape):
    frame = np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8)
    transform = torchvision.models.get_model_weights(name)["DEFAULT"].transforms()
    expected = transform(torch.tensor(frame).permute(2, 0, 1)[None] / 255)[:, 0]
    torch.testing.assert_close(NETWORKS[name].preprocess(frame), expected, atol=1e-4, rtol=0)


def test_compute_crop_region_accounts_for_stretch():
    region = NETWORKS["r3d_18"].preprocess.compute_crop_region(720, 100)
    assert region == pytest.approx((30 / 171, 8 / 128, 142 / 171, 120 / 128))


@pytest.mark.parametrize("size", [0, 1.5, "224", (224, 256), (1, 2, 3), 10**6])
def test_parse_size_raises_on_invalid_size(size):
    with pytest.raises(InputError, match="size"):
        parse_size(size)
