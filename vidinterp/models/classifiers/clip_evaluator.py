"""Float32 forward passes on many clips drawn from one set of frames."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vidinterp.models.classifiers.frame_encoders import (
    FrameCache,
    FrameEncoders,
    find_frame_encoders,
    reuse_frames,
)
from vidinterp.models.classifiers.xclip import XClip
from vidinterp.models.classifiers.xclip_frames import bind_xclip_frames
from vidinterp.models.precision import prefers_onednn

Forward = Callable[[np.ndarray], Tensor]  # frame indices [B, T] to logits [B, classes]

_PIXELS_PER_BATCH = 64 * 224**2
_MAX_BATCH_SIZE = 16
# The largest error in the logits, relative to their difference between the check clips.
_TOLERANCE = 1e-3


class ClipEvaluator:
    """Runs a network in batches, and encodes a frame once where the network allows it.

    Batching and reuse are kept only if they reproduce one plain forward pass a clip.

    Args:
        module: A private copy of the network, in eval mode.
        example: Noise [1, 3, T, H, W] on the device of `module`.
        batch_size: Clips in a forward pass. By default, about 64 frames of 224² for X-CLIP or on a
            GPU, and otherwise one clip, which fits a processor's cache best.
    """

    @torch.no_grad()
    def __init__(self, module: nn.Module, example: Tensor, batch_size: int | None = None) -> None:
        self.module = module
        self.encoders: FrameEncoders = {}
        self._is_xclip = type(module) is XClip and not any(
            layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules()
        )
        if batch_size is None:
            batch_size = min(max(_PIXELS_PER_BATCH // example[0, 0].numel(), 1), _MAX_BATCH_SIZE)
            batch_size = batch_size if self._is_xclip or not example.is_cpu else 1
        self.batch_size = batch_size
        if not self._is_xclip:
            self._configure(example[0].transpose(0, 1))

    def bind_frames(self, frames: Tensor) -> Forward:
        """Return a function from indices [B, T] into `frames` [N, 3, H, W] to logits."""
        with torch.no_grad(), _select_linear_kernel(frames):
            if self._is_xclip and isinstance(self.module, XClip):
                forward = bind_xclip_frames(self.module, frames)
            else:
                forward = partial(self._run_batch, frames, {})

        def compute_logits(indices: np.ndarray) -> Tensor:
            batches = np.split(indices, range(self.batch_size, len(indices), self.batch_size))
            with torch.no_grad(), _select_linear_kernel(frames):
                return torch.cat([forward(batch) for batch in batches])

        return compute_logits

    def _run_batch(self, frames: Tensor, frame_cache: FrameCache, indices: np.ndarray) -> Tensor:
        clips = frames[torch.from_numpy(indices).to(frames.device, non_blocking=True)]
        with reuse_frames(self.encoders, frame_cache, indices):
            return self.module(clips.transpose(1, 2).contiguous()).float()

    def _configure(self, noise: Tensor) -> None:
        """Set `encoders` and `batch_size` to the fastest values that give the right logits."""
        frame_count, batch_size = len(noise), self.batch_size
        # Frames of plain noise have equal statistics, which would hide a dependence on the clip.
        ramp = torch.linspace(-1, 1, frame_count, device=noise.device)[:, None, None, None]
        frames = noise * (0.6 + 0.4 * ramp) + ramp
        # In this order, an encoder gets one new frame and then several, as it will in use.
        positions = np.arange(frame_count)
        clips = np.stack([positions * 0, positions[::-1] // 2, positions])

        def run_clip(indices: np.ndarray) -> Tensor:
            return self._run_batch(frames, {}, indices[None])

        encoders = find_frame_encoders(self.module, run_clip, clips[1]) if frame_count > 1 else {}
        options = [(encoders, batch_size)] * bool(encoders or batch_size > 1)
        options += [({}, batch_size), (encoders, 1)] * bool(encoders and batch_size > 1)
        expected = torch.cat([run_clip(clip) for clip in clips]) if options else noise
        for self.encoders, self.batch_size in options:
            with suppress(Exception):  # A network may reject another batch size with any error.
                forward = self.bind_frames(frames)
                actual = torch.cat([forward(clips[:1]), forward(clips[1:])])
                tolerance = _TOLERANCE * (expected - expected[0]).abs().max()
                if actual.shape == expected.shape and (actual - expected).abs().max() < tolerance:
                    return
        self.encoders, self.batch_size = {}, 1


def _select_linear_kernel(frames: Tensor) -> AbstractContextManager[Any]:
    return _OneDnnLinear() if frames.is_cpu and prefers_onednn() else nullcontext()


class _OneDnnLinear(TorchFunctionMode):
    """Sends the float32 product of each nn.Linear to oneDNN. It has no gradient."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and len(args) == 3:
            inputs, weight, bias = args
            is_float32 = inputs.dtype == weight.dtype == torch.float32
            if is_float32 and inputs.ndim >= weight.ndim == 2 and inputs.numel():
                return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return func(*args, **kwargs or {})
