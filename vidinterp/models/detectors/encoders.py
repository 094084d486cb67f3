"""Frame encoders: resized pixels, or the patch features of a frozen DINOv2.

Both turn a frame into *features*: an 8-bit grid [h, w, channels] that covers the whole frame.
"""

__lazy_modules__ = ["transformers"]  # A warm feature cache does not need it.

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModel

from vidinterp.data.text_files import parse_json, read_text
from vidinterp.errors import ModelError
from vidinterp.models.downloads import download_hub_file, is_hub_id, suppress_transformers_logging
from vidinterp.models.precision import get_half_dtype
from vidinterp.utils.validation import check_positive_integer, create_value_error
from vidinterp.video.fingerprint import compute_content_digest

DEFAULT_DINO_MODEL, TINY, RANDOM = "facebook/dinov2-small", "tiny", "random"
MODEL_FILE_NAMES = ("config.json", "model.safetensors")
# DINOv2's features have a standard deviation of 2.4 and rarely exceed 25: int8 adds 2% of noise.
_QUANTIZATION_SCALE = 5


@dataclass(frozen=True)
class PixelEncoder:
    """Resizes the whole frame to `size` (height, width). `mean` and `std` refer to 0..1."""

    size: tuple[int, int]
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    @property
    def settings(self) -> dict[str, Any]:
        return {"size": list(self.size), "mean": list(self.mean), "std": list(self.std)}

    def encode_frames(self, frames: Iterable[np.ndarray], device: torch.device) -> np.ndarray:
        """Convert uint8 frames [H, W, 3] to uint8 features [n, height, width, 3]."""
        images = map(Image.fromarray, frames)
        size, resampling = self.size[::-1], Image.Resampling.BILINEAR
        return np.stack([np.asarray(image.resize(size, resampling)) for image in images])

    def prepare_inputs(self, features: Tensor) -> Tensor:
        """Convert `features` [B, ..., h, w, 3] to normalized float32 inputs [B, 3, ..., h, w]."""
        mean, std = torch.tensor([self.mean, self.std], device=features.device) * 255
        return ((features - mean) / std).movedim(-1, 1).contiguous()


class DinoEncoder:
    """Computes patch features at `size` × `size`. `name` is a Hugging Face id or a directory."""

    def __init__(self, name: str, size: int) -> None:
        directory = Path(name).expanduser()
        self.name = str(directory.absolute()) if directory.is_dir() else name
        config_path, weights_path = (find_model_file(self.name, n) for n in MODEL_FILE_NAMES)
        config = parse_json(read_text(config_path), config_path)
        if config.get("model_type") not in ("dinov2", "dinov2_with_registers"):
            raise create_value_error(name, "encoder", f"'tiny' or a DINOv2 ({DEFAULT_DINO_MODEL})")
        self.directory, self.channel_count = config_path.parent, int(config["hidden_size"])
        self.size = resolve_input_size(size, name, multiple=config["patch_size"])
        self.grid_size = size // config["patch_size"]
        self.settings = {"size": size, "weights": compute_content_digest(weights_path)[:32]}
        self._pixel_encoder, self._network_lock = PixelEncoder(self.size), threading.Lock()

    def encode_frames(self, frames: Iterable[np.ndarray], device: torch.device) -> np.ndarray:
        """Convert uint8 frames [H, W, 3] to int8 features [n, grid_size, grid_size, channels]."""
        pixels = torch.from_numpy(self._pixel_encoder.encode_frames(frames, device))
        dtype, batches = get_half_dtype(device) or torch.float32, []
        # Several threads decode at once, but one forward pass occupies the whole device.
        with self._network_lock, torch.no_grad():
            network = self._network.to(device, dtype)
            for batch in pixels.to(device).split(8 if device.type == "cpu" else len(pixels)):
                output = network(self._pixel_encoder.prepare_inputs(batch).to(dtype))
                patches = output.last_hidden_state[:, -(self.grid_size**2) :].float()
                batches.append((patches * _QUANTIZATION_SCALE).round().clamp(-127, 127).char())
        return torch.cat(batches).unflatten(1, (self.grid_size, self.grid_size)).cpu().numpy()

    def prepare_inputs(self, features: Tensor) -> Tensor:
        """View `features` [B, T, h, w, C] as [B, C, T, h, w]. The decoder casts them to float."""
        return features.movedim(-1, 1)

    @cached_property
    def _network(self) -> nn.Module:
        options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        with suppress_transformers_logging():
            network, report = AutoModel.from_pretrained(self.directory, **options)
        if missing := report["missing_keys"]:
            raise ModelError(f"{self.name} lacks the weights {min(missing)}. Download it again.")
        return network.eval()


type Encoder = PixelEncoder | DinoEncoder


def resolve_input_size(size: int | None, encoder: str, multiple: int = 1) -> tuple[int, int]:
    """Return the square (height, width) for the parameter `size`, or the default for `encoder`."""
    default_size = 64 if encoder == TINY else 224
    size = check_positive_integer(default_size if size is None else size, "size")
    if size % multiple:
        raise create_value_error(size, "size", f"a multiple of {multiple}")
    return size, size


def find_model_file(name: str, file_name: str) -> Path:
    """Return a file of the model directory or Hub id `name`, after downloading it if necessary."""
    if Path(name, file_name).is_file():
        return Path(name, file_name)
    if not is_hub_id(name):
        expected = (
            f"'tiny', a Hugging Face id such as {DEFAULT_DINO_MODEL}, or a directory with "
            f"{' and '.join(MODEL_FILE_NAMES)}"
        )
        raise create_value_error(name, "encoder", expected)
    return download_hub_file(name, file_name)
