"""Attribution on planted models, whose deciding frame and place are known."""

import shutil
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from captum.attr import LayerGradCam
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import vidinterp as vi
from tests.helpers.huggingface_models import LABELS, save_classifier, save_xclip
from tests.helpers.networks import build_random_network, create_random_clips
from vidinterp.finterp.attribution.frame_importance import (
    compute_frame_importance,
    sample_balanced_orders,
)
from vidinterp.finterp.attribution.saliency import compute_saliency

INPUT_FRAME_INDICES = [0, 2, 4, 6, 8, 10, 12, 15]
FLASH, CENTRE = 10, (52 / 96, 12 / 64)


def write_frames(directory, flash=FLASH):
    """16 frames of 96×64 with a green square, and in one of them a red square as well."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(16):
        frame = np.zeros((64, 96, 3), np.uint8)
        frame[40:56, 24:40, 1] = 255
        frame[8:16, 48:56, 0] = 255 * (index == flash)
        Image.fromarray(frame).save(directory / f"{index}.png")


class RedDetector(nn.Module):
    """Scores the red in a clip as class 0, and the green as class 1."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.gain = kind, nn.Parameter(torch.tensor([40.0, 0.01]))
        self.relu = nn.ReLU(inplace=True)
        if kind == "3d":
            self.patches = nn.Conv3d(3, 3, (1, 4, 4), (1, 4, 4), groups=3, bias=False)
        else:
            self.patches = nn.Conv2d(3, 3, 4, 4, groups=3, bias=False)
        nn.init.constant_(self.patches.weight, 1 / 16)
        if kind == "attention":
            self.attention = nn.MultiheadAttention(3, 1, bias=False, batch_first=True)
            self.attention.in_proj_weight.data = torch.eye(3).repeat(3, 1)
            self.attention.out_proj.weight.data = torch.eye(3)

    def forward(self, clips):
        if self.kind == "3d":
            tokens = self.relu(self.patches(clips)).flatten(2).transpose(1, 2)
        else:
            maps = self.relu(self.patches(clips.transpose(1, 2).flatten(0, 1)))
            tokens = maps.permute(0, 2, 3, 1).reshape(len(clips), -1, 3)
        if self.kind == "attention":
            query = tokens.new_tensor([4.0, 0, 0]).expand(len(clips), 1, 3)
            tokens = self.attention(query, tokens, tokens)[0]
        return tokens.mean(1)[:, :2] * self.gain * 10


def create_planted_model(kind="3d"):
    return vi.wrap(RedDetector(kind), classes=["red", "green"], frames=8, size=32, mean=0, std=1)


def scan_frames(model, directory):
    write_frames(directory / "videos/flash")
    return vi.scan(
        model, directory / "videos/flash", directory / "run", steps=4, precision="float32"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method"),
    [("3d", "Grad-CAM"), ("folded", "Grad-CAM"), ("attention", "integrated gradients")],
)
def test_attribute_finds_planted_frame_and_region(kind, method, tmp_path):
    model = create_planted_model(kind)
    result = vi.attribute(model, scan_frames(model, tmp_path), "flash")

    assert (result.target, result.method) == ("red", method)
    table = result.frames.set_index("frame")
    assert list(table.index) == INPUT_FRAME_INDICES
    assert table.idxmax().tolist() == [FLASH, FLASH]
    frame, row, column = np.unravel_index(result.maps.argmax(), result.maps.shape)
    x1, y1, x2, y2 = result.region
    cell = (np.array([column, row]) + 0.5) / result.maps.shape[-1]
    assert INPUT_FRAME_INDICES[frame] == FLASH
    assert (x1, y1) + cell * (x2 - x1, y2 - y1) == pytest.approx(CENTRE, abs=0.05)
    assert result.maps.max() == 1
    assert np.delete(result.maps, frame, axis=0).max() < 0.01
    assert "Evidence for 'red' in flash at x = 1" in repr(result)


def test_attribute_uses_only_frames_of_prefix(tmp_path):
    model = create_planted_model()
    run = scan_frames(model, tmp_path)

    result = vi.attribute(model, run, "flash", x=0.25)

    assert result.target == "green"
    assert result.frames["frame"].tolist() == [0, 1, 2, 3]
    assert len(result.maps) == 4
    # The four frames are alike, so they share the whole score and none is missed.
    logits = run.logits("flash")[0]
    np.testing.assert_allclose(result.frames["shapley"], (logits[1] - logits[0]) / 4, rtol=1e-4)
    assert not result.frames["ablation"].any()
    assert run.load_extras("flash")["attribution-1"]["frames"].tolist() == [0, 0, 0, 1, 1, 2, 2, 3]


@pytest.mark.slow
def test_attribute_reuses_stored_result_until_options_change(tmp_path):
    model, calls = create_planted_model(), []
    run = scan_frames(model, tmp_path)
    model.module.register_forward_hook(lambda *_: calls.append(1))
    first = vi.attribute(model, run, "flash")
    calls.clear()

    again = vi.attribute(model, tmp_path / "run", "flash", target="Red")

    assert len(calls) == 1  # the check that the model still computes the same outputs
    assert again.frames.equals(first.frames)
    assert np.array_equal(again.maps, first.maps)
    green = vi.attribute(model, run, "flash", target="green")
    np.testing.assert_allclose(green.frames["shapley"], -first.frames["shapley"], atol=1e-6)
    for options in ({"seed": 1}, {"seed": 1, "rounds": 2}):
        calls.clear()
        vi.attribute(model, run, "flash", target="green", **options)
        assert len(calls) > 1


def test_attribute_preserves_module_and_global_generator(tmp_path):
    model = create_planted_model()
    run = scan_frames(model, tmp_path)
    generator = torch.get_rng_state()

    with torch.inference_mode():
        vi.attribute(model, run, "flash")

    assert torch.equal(torch.get_rng_state(), generator)
    assert all(layer.training and not layer._forward_hooks for layer in model.module.modules())
    assert all(p.requires_grad and p.grad is None for p in model.module.parameters())


def test_attribute_raises_when_model_differs(tmp_path):
    run = scan_frames(create_planted_model(), tmp_path)
    retrained = create_planted_model()
    retrained.module.gain.data += 1
    for other, cause in [
        (retrained, "differs in its weights"),
        (replace(create_planted_model(), classes=["green", "red"]), "differs in its classes"),
        (replace(create_planted_model(), frames=4), "differs in its frames"),
        (
            replace(
                create_planted_model(),
                preprocess=replace(create_planted_model().preprocess, side=40),
            ),
            "its preprocess",
        ),
        (create_planted_model().module, "load_model or wrap"),
    ]:
        with pytest.raises(vi.InputError, match=cause):
            vi.attribute(other, run, "flash")


def test_attribute_accepts_moved_video_only_when_unchanged(tmp_path):
    model = create_planted_model()
    run = scan_frames(model, tmp_path)
    shutil.move(tmp_path / "videos", tmp_path / "moved")
    with pytest.raises(vi.InputError, match=r"does not exist.*videos="):
        vi.attribute(model, run, "flash")
    assert vi.attribute(model, run, "flash", videos=tmp_path / "moved").target == "red"
    write_frames(tmp_path / "moved/flash", flash=2)
    with pytest.raises(vi.InputError, match="not the file that was scanned"):
        vi.attribute(model, run, "flash", videos=tmp_path / "moved")


def test_attribute_raises_on_invalid_arguments(tmp_path):
    model = create_planted_model()
    run = scan_frames(model, tmp_path)
    for options, message in [
        *(({"x": x}, "multiple of 1/4") for x in (0, 0.3, 50, float("nan"))),
        ({"video": "flush"}, "no result for 'flush'"),
        ({"target": "blue"}, "no class 'blue'"),
        ({"rounds": 0}, "rounds must be"),
        ({"seed": -1}, "seed.*-1"),
    ]:
        with pytest.raises(vi.InputError, match=message):
            vi.attribute(model, run, **{"video": "flash"} | options)


def create_indexed_clips(frames, indices):
    """Clips [B, T] of one value a frame: its number plus one, or 0 for an empty frame."""
    return torch.tensor(np.append(frames + 1.0, 0)[indices]).float()


@pytest.mark.slow
def test_shapley_sampling_approaches_the_exact_values():
    frames, weights = np.array([0, 3, 5, 9, 10]), torch.tensor([0.3, -0.2, 0.1, 0.4, -0.5])

    def compute_coalition_value(kept):
        if not kept:
            return 0
        shown = [min(sorted(kept), key=lambda k: abs(k - frame)) + 1 for frame in frames]
        return np.tanh(np.dot(shown, weights.numpy()))

    orders = list(permutations(frames))
    exact = [
        np.mean(
            [
                compute_coalition_value(o[: o.index(f) + 1])
                - compute_coalition_value(o[: o.index(f)])
                for o in orders
            ]
        )
        for f in frames
    ]

    def score(indices):
        return (create_indexed_clips(frames, indices) @ weights).tanh()

    ablation, shapley = compute_frame_importance(score, frames, 200, seed=0)

    np.testing.assert_allclose(shapley, exact, atol=0.02)
    left_out = [
        compute_coalition_value(set(frames)) - compute_coalition_value(set(frames) - {frame})
        for frame in frames
    ]
    np.testing.assert_allclose(ablation, left_out, atol=1e-6)


def test_frame_importance_groups_only_shapley_values_of_long_clip():
    frames, calls = np.arange(64), []

    def score(indices):
        calls.extend(indices)
        return (create_indexed_clips(frames, indices) == 22).any(1).float()

    ablation, shapley = compute_frame_importance(score, frames, 1, seed=0)

    assert np.flatnonzero(ablation).tolist() == [21]
    assert np.flatnonzero(shapley).tolist() == [20, 21, 22, 23]
    assert shapley.sum() == pytest.approx(1)
    assert len(calls) <= 16**2 + 64


@given(st.integers(1, 16), st.integers(1, 3), st.integers(0, 99))
def test_every_player_takes_every_position_equally_often(players, rounds, seed):
    orders = np.array(sample_balanced_orders(players, rounds, seed))
    assert (np.sort(orders, axis=1) == np.arange(players)).all()
    assert (np.repeat(np.arange(players), rounds) == np.sort(orders, axis=0).T).all()
    assert orders.tolist() == sample_balanced_orders(players, rounds, seed)


def compute_maps(module, clip, target=0):
    return compute_saliency(module, lambda clips: module(clips)[:, target], clip)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layer"),
    [("x3d_xs", "blocks.5.pool.pre_act"), ("i3d_r50", "blocks.5"), ("slowfast_r50", None)],
)
def test_saliency_equals_captum_grad_cam(name, layer):
    network, clip = build_random_network(name), create_random_clips(1, 8, 96)
    layer = network.get_submodule(layer or "network.blocks.4")
    target = int(network(clip).argmax())
    cams = LayerGradCam(network, layer).attribute(clip, target)
    cams = cams if isinstance(cams, tuple) else [cams]
    total = sum(F.interpolate(cam, (8, 3, 3), mode="trilinear") * cam.shape[2] for cam in cams)
    expected = total[0, 0].relu().detach()

    maps, method = compute_maps(network, clip, target)

    assert method == "Grad-CAM"
    np.testing.assert_allclose(maps, expected / expected.max(), atol=1e-4)


def test_grad_cam_covers_all_branches_of_last_block():
    class Branches(nn.ModuleList):
        def forward(self, clips):
            return torch.cat([branch(clips) for branch in self], 1)

    branches = Branches(nn.Conv3d(3, 1, 1, bias=False) for _ in range(2))
    network = nn.Sequential(branches, nn.AdaptiveAvgPool3d(1), nn.Flatten())
    clip = create_random_clips(1, 4, 8)
    expected = branches[0](clip)[0, 0].relu().detach()
    np.testing.assert_allclose(compute_maps(network, clip)[0], expected / expected.max(), atol=1e-6)


def test_grad_cam_skips_unused_branch():
    network, clip, unused = RedDetector("3d"), create_random_clips(1, 4, 8), nn.Conv3d(3, 1, 1)
    expected, _ = compute_maps(network, clip)
    network.unused = unused
    network.register_forward_hook(lambda _, inputs, logits: (unused(*inputs), logits)[1])
    np.testing.assert_array_equal(compute_maps(network, clip)[0], expected)


def test_saliency_raises_when_input_is_detached():
    network = RedDetector("3d").requires_grad_(False)
    network.patches.forward = torch.no_grad()(network.patches.forward)
    with pytest.raises(vi.InputError, match="no_grad"):
        compute_maps(network, create_random_clips(1, 4, 8))


@pytest.mark.slow
def test_xclip_maps_align_with_frames_and_patches(tmp_path):
    save_xclip(tmp_path)
    module = vi.load_model(tmp_path, LABELS).module
    # Only the token of frame 2, row 1, column 3 may pass anything on in the last attention.
    gate = torch.zeros(4, 18, 1)
    gate[2, 1 + 1 * 4 + 3] = 1
    attention = module.vision_model.encoder.layers[-1].self_attn
    attention.v_proj.register_forward_hook(lambda _, __, values: values * gate)
    clip = create_random_clips(1, 4, 32)

    maps, method = compute_maps(module, clip)
    against, _ = compute_saliency(module, lambda clips: -module(clips)[:, 0], clip)

    assert method == "token Grad-CAM"
    assert np.argwhere(maps + against).tolist() == [[2, 1, 3]]


@pytest.mark.slow
def test_other_transformers_get_integrated_gradients(tmp_path):
    save_classifier(tmp_path, "videomae")
    maps, method = compute_maps(vi.load_model(tmp_path).module, create_random_clips(1, 4, 32))
    assert (maps.shape, maps.max(), method) == ((4, 14, 14), 1, "integrated gradients")
