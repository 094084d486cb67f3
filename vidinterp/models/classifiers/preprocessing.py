"""Resizing, cropping and normalizing decoded frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from vidinterp.errors import InputError
from vidinterp.utils.validation import check_limit, create_value_error


@dataclass(frozen=True)
class Preprocess:
    """Resize the short side to `side` pixels, crop the central `crop` × `crop`, and normalize.

    `mean` and `std` are per RGB channel, on the scale 0..1. The fields are hashed into stored runs
    and classifiers, so a new option belongs in a subclass.
    """

    side: int
    crop: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, frame: np.ndarray) -> torch.Tensor:
        """Convert uint8 [H, W, 3] to float32 [3, crop, crop]."""
        # The copy has positive strides and is writable, as torch requires.
        return self.resize_frames(torch.from_numpy(frame.copy())[None])[0]

    def resize_frames(self, frames: torch.Tensor) -> torch.Tensor:
        """Convert uint8 [N, H, W, 3] to float32 [N, 3, crop, crop], on the same device."""
        height, width, top, left = self._compute_layout(*frames.shape[1:3])
        # Rounding the resized frame to 8 bits would change gradient norms by several percent.
        images = frames.to(torch.float32, copy=True).div_(255).permute(0, 3, 1, 2)
        images = self._interpolate(images, (height, width))
        images = images[..., top : top + self.crop, left : left + self.crop].contiguous()
        # With scalars, since copying a tensor of means to a GPU would synchronize with the host.
        for channel, mean, std in zip(images.unbind(1), self.mean, self.std, strict=True):
            channel.sub_(mean).div_(std)
        return images

    def compute_crop_region(self, height: int, width: int) -> tuple[float, float, float, float]:
        """Return the crop as (x1, y1, x2, y2), in fractions of the frame's width and height."""
        height, width, top, left = self._compute_layout(height, width)
        return left / width, top / height, (left + self.crop) / width, (top + self.crop) / height

    def _compute_layout(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Return the resized height and width, then the crop's top and left."""
        short_side = min(height, width)
        height, width = height * self.side // short_side, width * self.side // short_side
        return height, width, (height - self.crop) // 2, (width - self.crop) // 2

    def _interpolate(self, images: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
        return F.interpolate(images, size, mode="bilinear", antialias=True)


@dataclass(frozen=True)
class PublisherPreprocess(Preprocess):
    """`Preprocess` with the options in which a publisher's evaluation differs from it.

    Attributes:
        stretch: The (height, width) of every resized frame, or None to keep the aspect ratio.
        interpolation: A `mode` of `F.interpolate`.
        antialias: Whether downscaling applies a low-pass filter.
        round_offset: Round the crop's offset half to even, as torchvision does, instead of down.
    """

    stretch: tuple[int, int] | None = None
    interpolation: str = "bilinear"
    antialias: bool = True
    round_offset: bool = False

    def _compute_layout(self, height: int, width: int) -> tuple[int, int, int, int]:
        height, width = self.stretch or super()._compute_layout(height, width)[:2]
        to_integer = round if self.round_offset else int
        top, left = (to_integer((length - self.crop) / 2) for length in (height, width))
        return height, width, top, left

    def _interpolate(self, images: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
        images = F.interpolate(images, size, mode=self.interpolation, antialias=self.antialias)
        return images.clamp_(0, 1)  # Bicubic interpolation overshoots, and 8-bit images saturate.


def restore_preprocess(stored: Mapping[str, Any]) -> Preprocess:
    """Invert `dataclasses.asdict` followed by a JSON round trip."""
    options: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    return (PublisherPreprocess if "stretch" in options else Preprocess)(**options)


def parse_size(size: int | Sequence[int]) -> tuple[int, int]:
    """Validate a `size` argument, and return (short side, crop size)."""
    side, crop = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    if not all(isinstance(value, Integral) and int(value) > 0 for value in (side, crop)):
        raise create_value_error(size, "size", "a positive integer or a pair (short side, crop)")
    side, crop = int(side), int(crop)  # type: ignore[arg-type]
    check_limit(side, "size")
    if crop > side:
        raise InputError(f"size={size}: the crop exceeds the short side. Pass (short side, crop).")
    return side, crop


def parse_normalization(
    mean: float | Sequence[float], std: float | Sequence[float]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Validate `mean` and `std`, and return each as one value per RGB channel."""
    means, stds = _parse_channel_values(mean, "mean"), _parse_channel_values(std, "std")
    if min(stds) == 0:
        raise InputError(f"std={std} would divide by zero. Pass std=1 for no scaling.")
    return means, stds


def _parse_channel_values(value: float | Sequence[float], name: str) -> tuple[float, ...]:
    values = np.asarray(value, dtype=float).ravel()
    if len(values) not in (1, 3) or not ((values >= 0) & (values <= 1)).all():
        hint = "Frames are scaled to that range first, so divide 8-bit values by 255."
        raise create_value_error(value, name, "one or three numbers from 0 to 1", hint)
    return tuple(np.broadcast_to(values, 3).tolist())
