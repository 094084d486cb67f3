"""The paper's detector: 2D capsules (after Duarte et al. 2018) between an I3D and a decoder."""

__lazy_modules__ = ["vidinterp.models.classifiers.kinetics"]

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vidinterp.models.checkpoints import load_backbone_weights
from vidinterp.models.classifiers.kinetics import NETWORKS
from vidinterp.models.detectors.base import BuildSpec, Detector
from vidinterp.models.detectors.encoders import RANDOM, TINY, PixelEncoder, resolve_input_size
from vidinterp.models.downloads import download_checkpoint
from vidinterp.models.pytorchvideo_import import import_pytorchvideo_hub

CAPSULE = "capsule"
_FRAME_COUNT, _STRIDE = 8, 2
# Up to res4, which has the scale of Mixed_4f, where the paper truncates its Inception-I3D.
_BLOCK_COUNT, _DOWNSAMPLING_FACTOR = 5, 16
POSE_SIZE = 16  # a 4 × 4 matrix
_ITERATION_COUNT = 3
_MIN_VARIANCE = 1e-4  # bounds the density of a capsule that receives a single vote


def build_capsule_detector(encoder: str, size: int | None, classes: list[str]) -> Detector:
    """Build an untrained detector from "kinetics", an i3d_r50 checkpoint, "random" or "tiny"."""
    i3d = NETWORKS["i3d_r50"]
    input_size = resolve_input_size(size, encoder, multiple=_DOWNSAMPLING_FACTOR)
    frame_encoder = PixelEncoder(input_size, i3d.preprocess.mean, i3d.preprocess.std)
    module = Capsule(max(len(classes), 1), width=8 if encoder == TINY else 64)
    if encoder not in (RANDOM, TINY):
        path = download_checkpoint(i3d.url) if encoder == "kinetics" else encoder
        unused_keys = rf"^(?!blocks\.[0-{_BLOCK_COUNT - 1}]\.)"
        load_backbone_weights(module.encoder, path, unused_keys, "pytorchvideo's i3d_r50")
    spec = BuildSpec(CAPSULE, TINY if encoder == TINY else RANDOM)
    return Detector(module, frame_encoder, classes, _FRAME_COUNT, _STRIDE, CAPSULE, spec)


class Capsule(nn.Module):
    """Maps clips [B, 3, 8, H, W] to logits [B, 1, 8, H, W] and log class activations [B, K]."""

    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()
        self.capsule_count = min(32, 2 * width)  # primary capsules at each position
        self.encoder = import_pytorchvideo_hub().i3d_r50(stem_dim_out=width)
        self.encoder.blocks = self.encoder.blocks[:_BLOCK_COUNT]
        # Without normalization, a few Adam steps saturate every activation at this fan-in.
        channels = self.capsule_count * (POSE_SIZE + 1)
        primary = nn.Conv2d(16 * width, channels, 5, padding=2, bias=False)
        self.primary = nn.Sequential(primary, nn.BatchNorm2d(channels))
        self.routing = Routing(self.capsule_count, class_count)

        self.from_poses = nn.ConvTranspose2d(class_count * POSE_SIZE, width, 3, padding=1)
        self.skips = nn.ModuleList(
            _append_norm(nn.Conv3d(factor * width, width, 1, bias=False)) for factor in (16, 8, 4)
        )
        self.ups = nn.ModuleList(_build_upsampler(width, time_factor) for time_factor in (1, 2, 1))
        self.dropout = nn.Dropout3d(0.5)
        self.last = nn.ConvTranspose3d(2 * width, 1, (3, 4, 4), (1, 2, 2), 1)
        nn.init.normal_(self.last.weight, std=0.01)
        self.last.bias = nn.Parameter(torch.tensor([-2.0]))

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        stem, res2, pool, res3, res4 = self.encoder.blocks
        half = stem.activation(stem.norm(stem.conv(clips)))  # all 8 frames, at 1/2 of their size
        quarter = res2(stem.pool(half))
        eighth = res3(pool(quarter))  # 4 frames from here on
        sixteenth = res4(eighth)

        poses, log_activations = self._route_capsules(sixteenth.mean(2))
        x = self.from_poses(poses).relu()[:, :, None].expand(-1, -1, sixteenth.shape[2], -1, -1)
        levels = (sixteenth, eighth, quarter)
        for upsample, skip, features in zip(self.ups, self.skips, levels, strict=True):
            x = upsample(torch.cat([x, skip(features)], 1))
        return self.last(self.dropout(torch.cat([x, half], 1))), log_activations

    def _route_capsules(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return class poses [B, K·16, h, w] and the log of each class's mean activation [B, K]."""
        clip_count, _, h, w = features.shape
        primary = self.primary(features).movedim(1, -1)
        primary = primary.reshape(-1, self.capsule_count, POSE_SIZE + 1)
        poses, log_a = self.routing(primary[..., :POSE_SIZE], primary[..., POSE_SIZE].sigmoid())
        # Weighting by activation replaces masking by the true class, which is unknown here.
        poses = (poses * log_a.exp()[..., None]).reshape(clip_count, h, w, -1).movedim(-1, 1)
        return poses, log_a.exp().reshape(clip_count, h * w, -1).mean(1).clamp(min=1e-12).log()


def _build_upsampler(width: int, time_factor: int) -> nn.Module:
    """Build a block that doubles the frame size, and multiplies the length by `time_factor`."""
    kernel_size, stride = (time_factor + 2, 4, 4), (time_factor, 2, 2)
    return _append_norm(nn.ConvTranspose3d(2 * width, width, kernel_size, stride, 1, bias=False))


def _append_norm(convolution: nn.Conv3d | nn.ConvTranspose3d) -> nn.Module:
    return nn.Sequential(convolution, nn.BatchNorm3d(convolution.out_channels), nn.ReLU())


class Routing(nn.Module):
    """EM routing (Hinton, Sabour and Frosst 2018) from I input to J output matrix capsules."""

    def __init__(self, input_count: int, output_count: int) -> None:
        super().__init__()
        self.transforms = nn.Parameter(torch.randn(input_count, output_count, 4, 4) / 2)
        self.beta_u = nn.Parameter(torch.zeros(output_count))
        self.beta_a = nn.Parameter(torch.full((output_count,), -1.0))  # Most classes are inactive.

    def forward(self, poses: Tensor, activations: Tensor) -> tuple[Tensor, Tensor]:
        """Map `poses` [N, I, 16] and `activations` [N, I] to J poses and log activations."""
        votes = torch.einsum("niab,ijbc->nijac", poses.unflatten(2, (4, 4)), self.transforms)
        return run_em_routing(votes.flatten(3), activations, self.beta_u, self.beta_a)


def run_em_routing(
    votes: Tensor, activations: Tensor, beta_u: Tensor, beta_a: Tensor
) -> tuple[Tensor, Tensor]:
    """Fit a Gaussian per output to `votes` [N, I, J, 16]. Return its mean and log activation.

    Costs are standardized over the outputs, and densities are per pose entry. Otherwise a few of
    twenty classes take every vote in the first steps, and the others never learn.
    """
    input_count, output_count = votes.shape[1:3]
    r = votes.new_full(votes.shape[:3], 1 / output_count)
    for inverse_temperature in range(1, _ITERATION_COUNT + 1):
        r = r * activations[..., None]
        mass = r.sum(1)
        weights = (r / (mass[:, None] + 1e-8))[..., None]
        mean = (weights * votes).sum(1)
        squared_errors = (votes - mean[:, None]).square()
        variance = (weights * squared_errors).sum(1) + _MIN_VARIANCE
        log_sigma = variance.log().mean(2) / 2
        cost = (beta_u + log_sigma) * mass * output_count / input_count
        cost = F.layer_norm(cost, [output_count], eps=1)
        log_a = F.logsigmoid(inverse_temperature * (beta_a - cost))
        log_density = -(squared_errors / variance[:, None]).mean(3) / 2 - log_sigma[:, None]
        r = (log_a[:, None] + log_density).softmax(2)
    return mean, log_a


def compute_spread_loss(log_activations: Tensor, class_targets: Tensor, progress: float) -> Tensor:
    """Compute Σ over i ≠ t of max(0, m − (a_t − a_i))², averaged over the clips with a class.

    Both tensors are [B, K]. The margin m rises from 0.2 to 0.9 as `progress` goes from 0 to 1.
    """
    a, margin = log_activations.exp(), 0.2 + 0.7 * progress
    violations = (margin - (a[:, :, None] - a[:, None, :])).relu().square()  # [B, t, i]
    is_negative = class_targets[:, None, :] == 0
    total = (class_targets[:, :, None] * is_negative * violations).sum()
    return total / class_targets.sum().clamp(min=1)
