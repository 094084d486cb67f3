"""The built-in detector architectures, with their training defaults."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from vidinterp.models.detectors.base import Detector
from vidinterp.models.detectors.capsule import CAPSULE, build_capsule_detector, compute_spread_loss
from vidinterp.models.detectors.convlstm import CONVLSTM, build_convlstm_segmenter
from vidinterp.models.detectors.encoders import DEFAULT_DINO_MODEL
from vidinterp.models.detectors.light import LIGHT, build_light_detector
from vidinterp.models.sam2.checkpoint import DEFAULT_CHECKPOINT
from vidinterp.models.sam2.segmenter import SAM2, build_sam2_segmenter
from vidinterp.utils.files import PathLike
from vidinterp.utils.validation import check_choice


def compute_cross_entropy(class_logits: Tensor, class_targets: Tensor, progress: float) -> Tensor:
    """Compute the mean cross-entropy over the clips that have a class. Both tensors are [B, K]."""
    total = F.cross_entropy(class_logits, class_targets, reduction="sum")
    return total / class_targets.sum().clamp(min=1)


@dataclass(frozen=True)
class Architecture:
    """A built-in network. `encoder`, `batch` and `lr` are the defaults of `train_detector`."""

    name: str
    build: Callable[[str, int | None, list[str]], Detector]  # from encoder, size and classes
    encoder: str
    batch: int
    lr: float
    clips_per_label: int = 0  # The default steps draw this many clips per labeled frame,
    clips_per_video: int = 40  # and this many per labeled video.
    has_frozen_encoder: bool = False
    compute_class_loss: Callable[[Tensor, Tensor, float], Tensor] = compute_cross_entropy


ARCHITECTURES = {
    LIGHT: Architecture(
        LIGHT, build_light_detector, DEFAULT_DINO_MODEL, 12, 4e-3, 8, 0, has_frozen_encoder=True
    ),
    CAPSULE: Architecture(
        CAPSULE, build_capsule_detector, "kinetics", 8, 3e-4, compute_class_loss=compute_spread_loss
    ),
    CONVLSTM: Architecture(CONVLSTM, build_convlstm_segmenter, "imagenet", 8, 5e-5),
    SAM2: Architecture(SAM2, build_sam2_segmenter, DEFAULT_CHECKPOINT, 4, 1e-5),
}


def get_architecture(network: str | None) -> Architecture:
    return ARCHITECTURES[check_choice(network or LIGHT, "network", ARCHITECTURES)]


def build_detector(
    network: str | None, encoder: PathLike | None, size: int | None, classes: list[str]
) -> Detector:
    """Build an untrained `network` on the CPU. None selects the default of a parameter."""
    architecture = get_architecture(network)
    return architecture.build(str(encoder or architecture.encoder), size, classes)
