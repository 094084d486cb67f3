"""Monte Carlo dropout: forward passes that differ only in the mask of one dropout layer.

`run_reference` runs the network once per mask. The faster methods apply `torch.vmap` to the masks
alone, so that everything that does not depend on a mask is computed once.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from vidinterp.errors import ModelError
from vidinterp.models.cuda_graph import GraphedFunction
from vidinterp.models.detectors.base import Detector
from vidinterp.models.detectors.capsule import Capsule
from vidinterp.models.execution import use_deterministic_convolutions
from vidinterp.models.torch_utils import register_forward_hooks, use_seed

PASS_COUNT = 10
_CHANNEL_DROPOUTS = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_MAX_ACTIVATION_ELEMENTS = 2**28  # of one activation over all passes: 1 GB

# Keyed by the shape that they multiply, since a layer may be called more than once.
type DropoutMasks = dict[tuple[int, ...], Tensor]
# Maps clips, masks and a segmenter's optional state to logits [passes, clips, frames, h, w].
type SamplingFunction = Callable[..., Tensor]
type LayerCalls = list[tuple[Any, torch.Size]]  # each layer and its output shape, in call order


class MonteCarloDropout:
    """The dropout passes of a copy of a detector, planned on one batch of `features`.

    Attributes:
        layer: The last dropout layer that changes the maps.
        sample_logits: The fastest `run_` method that agrees with `run_reference` on that batch.
    """

    layer: Any

    def __init__(self, detector: Detector, features: Tensor) -> None:
        self.detector, self.module = detector, detector.module
        self.layer_names = {layer: name for name, layer in self.module.named_modules()}
        # The capsule network has no random, stateful or data-dependent Python code.
        self._is_static = isinstance(self.module, Capsule)
        self._graphs: dict[torch.Size, GraphedFunction] = {}  # by the shape of the clips
        detector.check_outputs(features[:1])
        clips = detector.prepare_inputs(features)
        calls = self._record_calls(clips)
        masks, expected = self._select_dropout_layer(clips, calls)
        later_calls = calls[[layer for layer, _ in calls].index(self.layer) + 1 :]
        self._convolutions = [layer for layer, _ in later_calls if isinstance(layer, _CONVOLUTIONS)]

        candidates: list[SamplingFunction] = []
        # After an early dropout, simultaneous passes would need much memory and save little time.
        element_count = max((shape.numel() for _, shape in later_calls), default=0)
        if PASS_COUNT * element_count <= _MAX_ACTIVATION_ELEMENTS:
            if self._convolutions and isinstance(self.layer, _CHANNEL_DROPOUTS) and len(masks) == 1:
                if self._is_static and clips.is_cuda:
                    candidates.append(self.run_graphed)
                candidates.append(self.run_folded)
            candidates.append(self.run_shared)
        verified = (run for run in candidates if _matches_reference(run, clips, masks, expected))
        self.sample_logits: SamplingFunction = next(verified, self.run_reference)

    def draw_masks(self, seed: int) -> DropoutMasks:
        """Draw bool masks [PASS_COUNT, *shape], True for kept values, alike on every device."""
        rng, p = np.random.default_rng(seed), self.layer.p
        masks = {s: rng.random((PASS_COUNT, *s), np.float32) >= p for s in self._mask_shapes}
        return {s: torch.from_numpy(kept).to(self.detector.device) for s, kept in masks.items()}

    def run_reference(self, clips: Tensor, masks: DropoutMasks, state: object = None) -> Tensor:
        """Run the whole network once per mask."""
        passes = (dict(zip(masks, kept, strict=True)) for kept in zip(*masks.values(), strict=True))
        return torch.stack([self._run_pass(clips, mask, state) for mask in passes])

    def run_shared(self, clips: Tensor, masks: DropoutMasks, state: object = None) -> Tensor:
        """Run the network once up to the dropout, and the remainder for all passes together."""
        return torch.vmap(lambda mask: self._run_pass(clips, mask, state))(masks)

    def run_folded(self, clips: Tensor, masks: DropoutMasks, state: object = None) -> Tensor:
        """Run the network once, with the masks folded into the next convolution's weights.

        Dropping an input channel equals zeroing its weights, so each pass is one more output.
        """
        (kept,), convolution = masks.values(), self._convolutions[0]
        weight, input_axis = convolution.weight, 0 if convolution.transposed else 1
        shape = [-1 if axis == input_axis else 1 for axis in range(weight.ndim)]
        weights = weight * kept.reshape(len(kept), *shape) / (1 - self.layer.p)
        name = f"{self.layer_names[convolution]}.weight"
        return torch.vmap(lambda masked: self._run_module(clips, state, {name: masked}))(weights)

    def run_graphed(self, clips: Tensor, masks: DropoutMasks, state: object = None) -> Tensor:
        """Replay `run_folded` as a CUDA graph, which is captured for each new shape of `clips`."""
        ((shape, kept),) = masks.items()
        if clips.shape not in self._graphs:
            self._graphs[clips.shape] = GraphedFunction(
                lambda inputs, mask: self.run_folded(inputs, {shape: mask}), clips, kept
            )
        return self._graphs[clips.shape](clips, kept)

    def _run_pass(self, clips: Tensor, mask: DropoutMasks, state: object) -> Tensor:
        def apply_mask(layer: Any, _inputs: object, values: Tensor) -> Tensor:
            return values * (mask[_get_mask_shape(layer, values.shape)] / (1 - layer.p))

        with register_forward_hooks([self.layer], apply_mask):
            return self._run_module(clips, state, {})

    @torch.no_grad()
    @use_deterministic_convolutions()
    def _run_module(self, clips: Tensor, state: object, parameters: dict[str, Tensor]) -> Tensor:
        # A module may modify its input or draw its own noise. Neither may count as uncertainty.
        with nullcontext() if self._is_static else use_seed(0, clips.device):
            arguments = self.detector.create_arguments(clips.clone(), state)
            output = functional_call(self.module, parameters, arguments)
        return self.detector.parse_outputs(output, clips)[0]

    def _record_calls(self, clips: Tensor) -> LayerCalls:
        calls = []

        def record_call(layer: nn.Module, _inputs: object, output: object) -> None:
            if isinstance(output, Tensor):
                calls.append((layer, output.shape))

        with register_forward_hooks(self.module.modules(), record_call):
            self._run_module(clips, None, {})
        return calls

    def _select_dropout_layer(
        self, clips: Tensor, calls: LayerCalls
    ) -> tuple[DropoutMasks, Tensor]:
        """Set `layer`. Return masks for it, and the reference logits of the first two masks."""
        called = dict.fromkeys(layer for layer, _ in reversed(calls))
        layers = [layer for layer in called if isinstance(layer, (nn.Dropout, *_CHANNEL_DROPOUTS))]
        for layer in (layer for layer in layers if 0 < layer.p < 1):
            shapes = {_get_mask_shape(layer, shape) for other, shape in calls if other is layer}
            self.layer, self._mask_shapes = layer, sorted(shapes)
            masks = self.draw_masks(seed=0)
            for kept in masks.values():  # Complementary masks differ for any p and any shape.
                kept[1] = ~kept[0]
            logits = self.run_reference(clips, {shape: kept[:2] for shape, kept in masks.items()})
            if not torch.equal(logits[0], logits[1]):
                return masks, logits
        cause = "it calls no dropout layer (F.dropout cannot be enabled)"
        if layers:
            cause = f"its dropout {self.layer_names[layers[0]]!r} (p={layers[0].p}) changes no map"
        raise ModelError(
            f"The dropout passes of {self.detector.name} are identical: {cause}.\nAdd "
            "nn.Dropout3d(0.5) before its last convolution, and retrain it."
        )


def _get_mask_shape(layer: nn.Module, output_shape: torch.Size) -> tuple[int, ...]:
    """Return the shape of a mask. It has no batch axis: all clips of a video share one mask."""
    channels, *extent = output_shape[1:] or (1,)
    return (channels, *([1] * len(extent) if isinstance(layer, _CHANNEL_DROPOUTS) else extent))


def _matches_reference(
    sample_logits: SamplingFunction, clips: Tensor, masks: DropoutMasks, expected: Tensor
) -> bool:
    try:
        error = (sample_logits(clips, masks)[:2] - expected).abs().max()
    except Exception:  # vmap fails in many ways on modules that full passes can run.
        return False
    # A GPU's convolutions round to 10 bits by default.
    tolerance = (5e-3 if clips.is_cuda else 2e-5) * expected.abs().max()
    return bool(error <= min(tolerance, (expected[0] - expected[1]).abs().max() / 20))
