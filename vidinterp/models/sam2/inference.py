"""The network's steps for one object, from and to the arrays that the cache stores."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vidinterp.errors import ModelError
from vidinterp.models.detectors.encoders import PixelEncoder
from vidinterp.models.execution import use_deterministic_convolutions
from vidinterp.models.sam2.checkpoint import Checkpoint
from vidinterp.models.sam2.memory import Memory, Window
from vidinterp.models.sam2.network import Features, Prediction, Sam2Network, upsample_logits

_STRIDES = (4, 8, 16)
_OUTSIDE_LOGIT = -32.0


class Inference:
    """A network on `device`. Its results are rounded to float16, whether they are cached or not."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.network, self.device = Sam2Network(checkpoint).to(device), device
        self._directory = checkpoint.directory

    @torch.no_grad()
    @use_deterministic_convolutions()
    def encode_image(self, image: np.ndarray) -> np.ndarray:
        """Convert uint8 [size, size, 3] to a flat array of all three levels' features."""
        pixels = torch.tensor(image[None], device=self.device)
        levels = self.network.encode_images(PixelEncoder(image.shape[:2]).prepare_inputs(pixels))
        return self._to_array(torch.cat([level.movedim(1, -1).flatten() for level in levels]))

    @torch.no_grad()
    @use_deterministic_convolutions()
    def run_step(
        self,
        flat_features: np.ndarray,
        prompt: np.ndarray,
        memory: Memory[np.ndarray],
        window: Window,
    ) -> np.ndarray:
        """Return one record of the mask in `window`, its scores and its entry in the memory.

        `prompt` applies if `memory` is empty: a box [4] in fractions of the frame, or a mask.
        """
        network, features = self.network, self._crop_features(flat_features, window)
        if memory.frames:
            frames, pointers = (tuple(map(self._to_batch, part)) for part in memory[:2])
            state = Memory(frames, pointers, *memory[2:])
            prediction = network.predict_from_memory(features, state, window)
            masks = upsample_logits(logits := prediction.compute_logits()).sigmoid()
        else:
            prediction, logits, masks = self._start_object(features, self._to_batch(prompt))
        frame_logits = logits.new_full((1, network.size // 4, network.size // 4), _OUTSIDE_LOGIT)
        frame_logits[:, *window.get_slices(4)] = logits
        fields = {
            "logits": frame_logits,
            "window": torch.tensor([window]),
            "iou": prediction.iou,
            "object_logit": prediction.object_logit,
            "pointer": prediction.pointer,
            "memory": network.encode_memory(features, masks, prediction.object_logit > 0),
        }
        arrays = [self._to_array(values[0]) for values in fields.values()]
        dtype = [(name, a.dtype, a.shape) for name, a in zip(fields, arrays, strict=True)]
        return np.array([tuple(arrays)], dtype)

    def _start_object(
        self, features: Features, prompt: Tensor
    ) -> tuple[Prediction, Tensor, Tensor]:
        """Return the labeled frame's prediction, logits [1, h, w] and mask [1, 1, size, size]."""
        network, size = self.network, self.network.size
        if prompt.ndim == 2:
            prediction = network.predict_from_box(features, prompt * size)
            logits = prediction.compute_logits()
            return prediction, logits, (upsample_logits(logits) > 0).float()
        masks = F.interpolate(prompt[None], (size, size), mode="bilinear", antialias=True)
        masks = (masks >= masks.max() / 2).float()  # The threshold keeps a very thin object.
        prediction = network.predict_from_mask(features, masks)
        certainty = torch.ones_like(prediction.iou)
        logits = F.avg_pool2d(masks, _STRIDES[0])[:, 0] * 20 - 10
        return prediction._replace(iou=certainty, object_logit=10 * certainty), logits, masks

    def _crop_features(self, flat_features: np.ndarray, window: Window) -> Features:
        sides = [self.network.size // stride for stride in _STRIDES]
        channels = [self.network.model.hidden_dim // divisor for divisor in (8, 4, 1)]
        lengths = [side**2 * count for side, count in zip(sides, channels, strict=True)]
        levels = zip(self._to_batch(flat_features).split(lengths, 1), sides, strict=True)
        grids = [(level.view(1, side, side, -1), side // sides[-1]) for level, side in levels]
        return [grid[:, *window.get_slices(n)].contiguous().movedim(-1, 1) for grid, n in grids]

    def _to_batch(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array[None], device=self.device).float()

    def _to_array(self, values: Tensor) -> np.ndarray:
        if not (values := values.half()).isfinite().all():
            raise ModelError(f"The checkpoint {self._directory} returns NaN. Download it again.")
        return values.cpu().numpy()
