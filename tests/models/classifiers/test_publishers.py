"""Loaded models against their publishers' own pipelines, from decoded frames to logits."""

import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torchvision.transforms.functional import center_crop

import vidinterp as vi
from tests.helpers.huggingface_models import save_classifier
from tests.helpers.networks import build_random_network, create_random_clips
from vidinterp.models.classifiers import kinetics
from vidinterp.models.pytorchvideo_import import import_pytorchvideo_hub


def create_frames(frame_count, height, width):
    return np.random.default_rng(0).integers(
        0, 256, (frame_count, height, width, 3), dtype=np.uint8
    )


def preprocess_clip(model, frames):
    return torch.stack([model.preprocess(frame) for frame in frames], 1)[None]


@pytest.fixture(scope="module")
def x3d_checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("x3d") / "x3d.pyth"
    torch.save({"model_state": build_random_network("x3d_xs").state_dict()}, path)
    return path


@pytest.mark.slow
@torch.no_grad()
def test_x3d_matches_pytorchvideo_inference_example(x3d_checkpoint):
    published = import_pytorchvideo_hub().x3d_xs(head_activation=None).eval()
    published.load_state_dict(torch.load(x3d_checkpoint)["model_state"])
    frames = create_frames(4, 360, 645)
    clip = (torch.tensor(frames).permute(3, 0, 1, 2) / 255 - 0.45) / 0.225
    clip = center_crop(F.interpolate(clip, (182, 326), mode="bilinear"), 182)

    model = vi.load_model("x3d_xs", weights=x3d_checkpoint)

    logits = model.module(preprocess_clip(model, frames))
    torch.testing.assert_close(logits, published(clip[None]), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["i3d_r50", "slowfast_r50"])
@torch.no_grad()
def test_head_pools_windows_as_pytorchvideo_does(name):
    spec = kinetics.NETWORKS[name]
    published = kinetics.adapt_network(name, getattr(import_pytorchvideo_hub(), name)())
    network = build_random_network(name)
    published.load_state_dict(network.state_dict())
    clip = create_random_clips(1, spec.frames, 256)
    assert (spec.preprocess.side, spec.preprocess.crop) == (256, 256)
    torch.testing.assert_close(network(clip), published(clip), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_size_reproduces_format_1_settings(x3d_checkpoint):
    model = vi.load_model("x3d_xs", weights=x3d_checkpoint, size=(182, 160))
    expected = {"side": 182, "crop": 160, "mean": [0.45] * 3, "std": [0.225] * 3}
    assert model.compute_settings()["preprocess"] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"size": {"height": 32, "width": 32}, "do_center_crop": False},
        {"size": {"height": 35, "width": 47}},
        {"size": {"shortest_edge": 35}, "resample": 3},
        {"size": {"height": 32, "width": 32}, "resample": 0},
    ],
)
def test_huggingface_resizing_matches_processor(options, tmp_path):
    save_classifier(tmp_path, "timesformer")
    processor = tf.VideoMAEImageProcessor(crop_size={"height": 32, "width": 32}, **options)
    processor.save_pretrained(tmp_path)
    frames = create_frames(4, 51, 91) // 2 + 64  # So that no intermediate value saturates.
    expected = processor(list(frames), return_tensors="pt")["pixel_values"].transpose(1, 2)
    # The processor rounds to 8 bits after each axis, and one level is 2 / 255 here.
    result = preprocess_clip(vi.load_model(tmp_path), frames)
    torch.testing.assert_close(result, expected, atol=0.012, rtol=0)


def test_size_replaces_unsupported_processor(tmp_path):
    save_classifier(tmp_path, "videomae")
    tf.VideoMAEImageProcessor(size={"shortest_edge": 20}).save_pretrained(tmp_path)
    with pytest.raises(vi.InputError, match=r"\(224, 224\).*--size"):
        vi.load_model(tmp_path)
    preprocess = vi.load_model(tmp_path, size=(40, 32)).preprocess
    assert asdict(preprocess) == {"side": 40, "crop": 32, "mean": (0.5,) * 3, "std": (0.5,) * 3}
    with pytest.raises(vi.InputError, match=r"48, 48.*\n.*size"):
        vi.load_model(tmp_path, size=48)


def test_checkpoint_urls_match_pytorchvideo():
    hub = import_pytorchvideo_hub()
    names = [name for name in kinetics.NETWORKS if hasattr(hub, name)]
    assert len(names) == 13
    for name in names:
        urls = sys.modules[getattr(hub, name).__module__].checkpoint_paths
        assert kinetics.NETWORKS[name].url == urls[name]


USER_MODEL = """
import torch, vidinterp as vi
{top}
def build():
    {inside}
    head = create_res_basic_head(in_features=3, out_features=2, pool=None)
    return vi.wrap(head, classes=["a", "b"], frames=2, size=8, mean=0, std=1)
"""
LOAD_USER_MODEL = """
import sys, torch, vidinterp as vi
import vidinterp.models.classifiers.loading, vidinterp.models.detectors.capsule
script = getattr(torch.jit, "script", None)
assert not {"pytorchvideo", "fvcore"} & sys.modules.keys()
vi.load_model("net.py:build")
assert "fvcore.nn" in sys.modules and getattr(torch.jit, "script", None) is script
assert "transformers" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.parametrize("position", ["top", "inside"])
def test_user_model_file_imports_pytorchvideo(position, tmp_path):
    statement = "from pytorchvideo.models.head import create_res_basic_head"
    source = USER_MODEL.format(**{"top": "", "inside": "", position: statement})
    (tmp_path / "net.py").write_text(source)
    subprocess.run([sys.executable, "-c", LOAD_USER_MODEL], cwd=tmp_path, check=True)
