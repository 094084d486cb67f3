"""The light detector: an image encoder, a small temporal decoder, and heads for classes and boxes.

The attribute names and the order of the layers are stored in detector.safetensors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vidinterp.models.detectors.base import BuildSpec, Detector
from vidinterp.models.detectors.box_head import BoxHead, mirror_box_outputs, mirror_clips
from vidinterp.models.detectors.class_encoder import ClassEncoder
from vidinterp.models.detectors.encoders import TINY, DinoEncoder, PixelEncoder, resolve_input_size
from vidinterp.models.precision import get_half_dtype

LIGHT = "light"
_INT8_FEATURE_STD = 12
_GEOMETRY_SIZE = 4  # the actor's position and its displacement over the clip, each as x and y
# The regularization of a decoder over DINOv2, selected on validation videos of J-HMDB.
_FEATURE_DROPOUT = 0.2
_TRAINING_LOGIT_OFFSET = 0.8  # Without it, the foreground is too large on unseen videos.


def build_light_detector(encoder: str, size: int | None, classes: list[str]) -> Detector:
    """Build an untrained detector over a DINOv2, or over the trainable "tiny" encoder."""
    input_size = resolve_input_size(size, encoder)
    frame_encoder: DinoEncoder | PixelEncoder
    if encoder == TINY:
        frame_encoder = PixelEncoder(input_size, (0.5,) * 3, (0.25,) * 3)
        stem = [nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 48, 4, 2, 1), nn.ReLU()]
        module = Light(48, 32, len(classes), nn.Sequential(*stem))
    else:
        frame_encoder = DinoEncoder(encoder, input_size[0])
        module, encoder = Light(frame_encoder.channel_count, 64, len(classes)), frame_encoder.name
    spec, frames, stride = BuildSpec(LIGHT, encoder), 4, 2
    return Detector(module, frame_encoder, classes, frames, stride, LIGHT, spec, spans_per_window=8)


def add_heads(detector: Detector, has_box_head: bool, class_encoder: str | None) -> None:
    """Give a new light detector a box head, and class scores from the X-CLIP `class_encoder`."""
    module, class_count = detector.module, len(detector.classes)
    assert isinstance(module, Light)
    if has_box_head:
        module.box_head = BoxHead(module.narrow.out_features, class_count)
    if class_encoder:
        detector.class_encoder = ClassEncoder(class_encoder)
        # `fit_class_head` trains this head, from zero.
        head = nn.Linear(detector.class_encoder.width, class_count).requires_grad_(False)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        module.head, module.video_head = None, head


def remove_auxiliary_heads(detector: Detector) -> Detector:
    """Remove a light detector's heads in place, since each dropout pass would recompute them."""
    if isinstance(detector.module, Light):
        detector.module.head, detector.module.box_head, detector.classes = None, None, []
    return detector


def compute_iou_loss(
    detector: Detector, logits: Tensor, targets: Tensor, weights: Tensor
) -> Tensor:
    """Compute 1 − soft IoU of maps [B, T, h, w], with MGW's frame `weights` [B, T].

    It is 0 unless `detector` is a regularized light one. An empty frame has no IoU to improve.
    """
    if not (isinstance(detector.module, Light) and detector.module.is_regularized):
        return logits.new_zeros(())
    probabilities = logits.sigmoid()
    intersections = (probabilities * targets).sum((2, 3))
    unions = (probabilities + targets).sum((2, 3)) - intersections
    losses = (1 - intersections / unions.clamp(min=1)) * targets.any((2, 3))
    return (weights * losses).sum() / weights.sum().clamp(min=1)


class Light(nn.Module):
    """Maps int8 features or, with a `stem`, pixels to logits [B, T, 2h, 2w].

    The logits are followed by those of `head` and by the outputs of `box_head`, if it has them.
    """

    def __init__(self, channels: int, width: int, class_count: int, stem: nn.Module | None = None):
        super().__init__()
        self.stem = stem
        self.narrow = nn.Linear(channels, width)
        self.over_time = nn.Linear(width, width)
        self.blocks = nn.Sequential(*(BoxBlock(width, dilation) for dilation in (1, 2, 1)))
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout3d(0.5)
        self.last = nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1)
        self.head = nn.Linear(channels + _GEOMETRY_SIZE, class_count) if class_count else None
        self.box_head: BoxHead | None = None
        # With torch's default initialization, the first 100 steps only suppress dropout noise.
        nn.init.normal_(self.last.weight, std=0.01)
        self.last.bias = nn.Parameter(torch.tensor([-2.0]))

    @property
    def is_regularized(self) -> bool:
        """Whether training mirrors clips, drops feature channels and adds `compute_iou_loss`."""
        return self.stem is None and self.box_head is not None

    def forward(self, clips: Tensor) -> Tensor | tuple[Any, ...]:
        is_augmented = self.training and self.is_regularized
        # Only training on a CPU is slow enough to justify half precision.
        half_dtype = get_half_dtype(clips.device) if self.training and clips.is_cpu else None
        with torch.autocast("cpu", torch.bfloat16, enabled=half_dtype is not None):
            features = self._normalize_features(clips, half_dtype or torch.float32)
            if is_augmented:
                is_mirrored = torch.rand(len(clips), device=clips.device) < 0.5
                mask = F.dropout(torch.ones_like(features[:, :1, :1, :1]), _FEATURE_DROPOUT)
                x = mirror_clips(self.narrow(features * mask), is_mirrored)
            else:
                x = self.narrow(features)  # [B, T, h, w, width] from here on
            x = x + self.over_time(x.mean(1, keepdim=True).relu())
            x = self.norm(self.blocks(x.flatten(0, 1))).relu().view_as(x)
            dropped = self.dropout(x.movedim(-1, 1))
            logits = self.last(dropped.transpose(1, 2).flatten(0, 1)).float()
        logits = logits[:, 0].unflatten(0, (len(clips), -1))
        boxes = None if self.box_head is None else self.box_head(x.float())
        if is_augmented and boxes:  # The outputs are mirrored back, so the targets need no change.
            logits = mirror_clips(logits, is_mirrored) + _TRAINING_LOGIT_OFFSET
            boxes = mirror_box_outputs(boxes, is_mirrored)
        outputs: list[Any] = [logits]
        if self.head is not None:
            outputs.append(self.head(_pool_foreground(features.detach(), logits.detach())))
        if boxes:
            outputs.append(boxes)
        return logits if len(outputs) == 1 else tuple(outputs)

    def _normalize_features(self, clips: Tensor, dtype: torch.dtype) -> Tensor:
        """Return features [B, T, h, w, C] with a standard deviation near 1."""
        if self.stem is None:
            return clips.movedim(1, -1).to(dtype).div_(_INT8_FEATURE_STD)
        images = clips.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last)
        features = self.stem(images).movedim(1, -1).unflatten(0, (len(clips), -1))
        return F.layer_norm(features, features.shape[-1:])


class BoxBlock(nn.Module):
    """A residual convolution over [N, h, w, C] that adds each row's and column's maximum.

    A pixel is inside an actor's box if its row and its column both cross the actor. Convolutions
    alone would need many layers to propagate that to the empty corners of the box.
    """

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.near = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
        self.rows = nn.Conv2d(width, width, (5, 1), padding=(2, 0))
        self.columns = nn.Conv2d(width, width, (1, 5), padding=(0, 2))

    def forward(self, x: Tensor) -> Tensor:
        _, h, w, _ = x.shape
        y = self.norm(x).relu().movedim(-1, 1)
        context = self.rows(F.max_pool2d(y, (1, w))) + self.columns(F.max_pool2d(y, (h, 1)))
        return x + (self.near(y) + context).movedim(1, -1)


def _pool_foreground(features: Tensor, logits: Tensor) -> Tensor:
    """Return the foreground's mean features, position and displacement, as [B, C + 4]."""
    _, frame_count, h, w, _ = features.shape
    weights = F.avg_pool2d(logits.sigmoid(), 2).flatten(2) + 1e-6
    weights = weights / weights.sum(2, keepdim=True)  # [B, T, h·w]
    pooled = (weights.flatten(1)[:, None] / frame_count).to(features.dtype) @ features.flatten(1, 3)
    grid = torch.cartesian_prod(torch.linspace(-1, 1, h), torch.linspace(-1, 1, w))
    centers = weights @ grid.to(weights)
    # Scaled so that a typical position or displacement weighs as much as several features.
    geometry = [10 * centers.mean(1), 40 * (centers[:, -1] - centers[:, 0])]
    return torch.cat([pooled[:, 0].float(), *geometry], dim=1)
