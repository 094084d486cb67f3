"""Batching and frame reuse against one plain forward pass a clip."""

import numpy as np
import pytest
import torch
from torch import nn

import vidinterp as vi
from tests.helpers.huggingface_models import LABELS, save_xclip
from vidinterp.models.classifiers import clip_evaluator, xclip_frames
from vidinterp.models.classifiers.clip_evaluator import ClipEvaluator

FRAME_COUNT = 4


class FrameNetwork(nn.Module):
    """Two image stages under a GRU. `kind` says how frames reach the stages."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True))
        self.body = nn.Sequential(nn.Conv2d(4, 6, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.recurrence, self.head = nn.GRU(6, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, clips):
        if self.kind == "centered":
            clips = clips - clips.mean(2, keepdim=True)
        if self.kind == "batch statistics":
            clips = clips - clips.mean(0) / 2
        if self.kind == "single clip":
            clips = clips.view(1, 3, FRAME_COUNT, 32, 32)
        if self.kind == "loop":
            features = torch.stack([self.body(self.stem(f)) for f in clips.unbind(2)], 1)
        elif self.kind == "time-major":
            features = self.body(self.stem(clips.movedim(2, 0).flatten(0, 1)))
            features = features.unflatten(0, (FRAME_COUNT, -1)).transpose(0, 1)
        else:
            maps = self.stem(clips.transpose(1, 2).flatten(0, 1)).mul_(2)
            if self.kind == "shifted":
                maps = maps + maps.unflatten(0, (-1, FRAME_COUNT)).roll(1, 1).flatten(0, 1)
            features = self.body(maps).unflatten(0, (-1, FRAME_COUNT))
        if self.kind == "hook":
            features = features + self.hooked.mean()
        return self.head(self.recurrence(features)[0][:, -1])


def create_noise(*shape, seed=0):
    return torch.randn(*shape, 32, 32, generator=torch.Generator().manual_seed(seed))


def check_logits(module, evaluator):
    """Compare on new frames. Return the function that the evaluator binds to them."""
    frames = create_noise(6, 3, seed=1) + torch.arange(6.0)[:, None, None, None] / 3
    indices = np.vstack([np.random.default_rng(0).integers(6, size=(6, FRAME_COUNT)), [2] * 4])
    forward = evaluator.bind_frames(frames)
    actual = torch.cat([forward(indices[:5]), forward(indices[5:])])
    expected = torch.cat(
        [module(frames[clip].transpose(0, 1)[None].contiguous()) for clip in indices]
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)
    return forward


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "batch_size", "expected_encoders", "expected_batch_size"),
    [
        ("folded", 1, ["stem", "body"], 1),
        ("folded", 3, ["stem", "body"], 3),
        ("loop", 1, ["stem", "body"], 1),
        ("loop", 3, ["stem", "body"], 3),
        ("shifted", 3, ["stem"], 3),
        ("centered", 3, [], 3),
        ("time-major", 1, ["stem", "body"], 1),
        ("time-major", 3, [], 3),
        ("batch statistics", 3, ["stem", "body"], 1),
        ("single clip", 3, ["stem", "body"], 1),
        ("hook", 1, [], 1),
        ("squeeze", 1, [], 1),
    ],
)
def test_evaluator_keeps_only_exact_reuse(kind, batch_size, expected_encoders, expected_batch_size):
    torch.manual_seed(0)
    module = FrameNetwork(kind).eval()
    if kind == "squeeze":  # A single frame loses its batch axis.
        module.body[2].forward = torch.squeeze
    module.body[0].register_forward_hook(lambda _, __, output: setattr(module, "hooked", output))

    evaluator = ClipEvaluator(module, create_noise(1, 3, FRAME_COUNT), batch_size)

    assert list(evaluator.encoders) == [module.get_submodule(name) for name in expected_encoders]
    assert evaluator.batch_size == expected_batch_size
    check_logits(module, evaluator)


@pytest.mark.parametrize("kind", ["folded", "loop"])
def test_evaluator_encodes_each_frame_once(kind):
    module, row_counts = FrameNetwork(kind).eval(), []
    evaluator = ClipEvaluator(module, create_noise(1, 3, FRAME_COUNT))
    module.body[0].register_forward_hook(lambda _, __, output: row_counts.append(len(output)))

    evaluator.bind_frames(create_noise(5, 3))(np.array([[0, 0, 1, 2], [2, 1, 0, 4], [4, 4, 4, 4]]))

    assert sum(row_counts) == 4


@pytest.fixture(scope="module")
def xclip(tmp_path_factory):
    save_xclip(directory := tmp_path_factory.mktemp("xclip"))
    return vi.load_model(directory, LABELS).module


@pytest.mark.slow
@pytest.mark.parametrize("uses_onednn", [False, torch.backends.mkldnn.is_available()])
def test_evaluator_encodes_distinct_xclip_frames(xclip, monkeypatch, uses_onednn):
    monkeypatch.setattr(clip_evaluator, "prefers_onednn", lambda: uses_onednn)
    monkeypatch.setattr(xclip_frames, "_TOKENS_PER_CHUNK", 70)
    forward = check_logits(xclip, ClipEvaluator(xclip, create_noise(1, 3, FRAME_COUNT), 3))

    row_counts, layers = [], xclip.vision_model.encoder.layers
    with (
        layers[0].mlp.fc1.register_forward_hook(lambda *_: pytest.fail("first layer recomputed")),
        layers[-1].mlp.fc1.register_forward_hook(lambda _, __, out: row_counts.append(len(out))),
    ):
        forward(np.array([[0, 0, 0, 0], [0, 1, 1, 5]]))
    assert row_counts == [1 + 3]


@pytest.mark.slow
def test_evaluator_runs_hooks_on_xclip_layers(xclip):
    layer = xclip.vision_model.encoder.layers[-1]
    with layer.register_forward_hook(lambda _, __, output: output.flip(1)):
        check_logits(xclip, ClipEvaluator(xclip, create_noise(1, 3, FRAME_COUNT)))
