"""Batched forward passes, for a scan without gradients."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from vidinterp.models.classifiers.base import Classifier
from vidinterp.models.validation import ModuleTrace

_VALUES_PER_BATCH = 80 * 3 * 224**2  # The ten prefixes of a video, at 8 frames of 224².
# The largest error in the logits, relative to their difference between the check clips.
_TOLERANCE = 1e-3


class ForwardEvaluator:
    """Runs the module of `trace` in batches, if that gives the logits of one clip at a time."""

    def __init__(self, model: Classifier, trace: ModuleTrace) -> None:
        trace.validate(gradients=False)
        self._module, self._batch_size = trace.module, 1
        if (batch_size := _VALUES_PER_BATCH // trace.inputs.numel()) > 1:
            clips = model.create_fixed_clips(min(batch_size, 3)).to(trace.inputs.device)
            # A model may reject a batch with any error, as an ONNX graph of fixed size does.
            with suppress(Exception):
                expected = self.compute_logits(clips)
                actual = self._run_batch(clips)
                error, spread = np.abs(actual - expected).max(), np.ptp(expected, axis=0).max()
                if actual.shape == expected.shape and error < _TOLERANCE * spread:
                    self._batch_size = batch_size

    def compute_logits(self, clips: Tensor) -> np.ndarray:
        """Return float32 [clips, classes]."""
        return np.concatenate([self._run_batch(batch) for batch in clips.split(self._batch_size)])

    @torch.no_grad()
    def _run_batch(self, clips: Tensor) -> np.ndarray:
        # Copies, since a module may write to its input and reuse its output.
        return self._module(clips.clone()).float().cpu().numpy().copy()
