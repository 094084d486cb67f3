"""Detector windows and the contract of a wrapped module."""

import numpy as np
import pytest
import torch
from torch import nn

import vidinterp as vi
from tests.helpers.detectors import Net, create_wrapped_detector
from tests.helpers.numbered_videos import read_frame_number


class FrameIndexNetwork(nn.Module):
    """Outputs each frame's index, divided by 100, as its logit."""

    def __init__(self):
        super().__init__()
        self.zero = nn.Parameter(torch.zeros(()))

    def forward(self, clips):
        images = clips.detach().movedim(1, -1).numpy() * 255
        indices = torch.tensor([[read_frame_number(frame) for frame in clip] for clip in images])
        steps = indices.diff()
        assert ((steps == self.stride) | (indices[:, 1:] == indices.max())).all()
        return (indices / 100)[..., None, None] + self.zero


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frames", "stride", "spans"), [(1, 1, 1), (8, 2, 1), (3, 3, 2), (4, 2, 8)]
)
@pytest.mark.parametrize("length", [1, 7, 16, 70])
def test_predict_returns_one_map_per_frame(video_path, frames, stride, spans, length):
    network = FrameIndexNetwork()
    network.stride = stride
    detector = create_wrapped_detector(
        network, frames=frames, stride=stride, size=(48, 80), mean=0, std=1
    )
    detector.spans_per_window = spans
    chunks = [maps for maps, _ in detector.predict(vi.Video(video_path, end=length / 10))]
    indices = torch.from_numpy(np.concatenate(chunks)).logit().flatten() * 100
    assert indices.round().tolist() == list(range(length))
    assert max(map(len, chunks)) <= frames * stride * spans


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Net(lambda n, x: n.last(x).sigmoid()[:, 0]), {}, "probabilities"),
        (Net(lambda n, x: n.last(x).sigmoid()).requires_grad_(False), {}, "probabilities"),
        (Net(lambda n, x: x), {}, r"shape \[1, 8, 4, 16, 24\], not one logit"),
        (Net(lambda n, x: n.last(x)[:, :, ::2]), {}, r"\[1, 1, 4, h, w\]"),
        (Net(lambda n, x: {"out": x}), {}, "returns dict"),
        (Net(classes=3), {"classes": ["a", "b"]}, r"not class logits \[1, 2\]"),
        (Net(), {"classes": ["a", "b"]}, "not class logits"),
        (nn.Conv2d(3, 1, 1), {}, r"fails on clips \[1, 3, 4, 16, 24\]"),
    ],
)
def test_predict_raises_when_module_output_is_invalid(video_path, module, options, message):
    with pytest.raises(vi.InputError, match=message):
        next(create_wrapped_detector(module, **options).predict(vi.Video(video_path)))
