"""SAM 2 as a memory-based segmenter, with the contract of `wrap_segmenter`."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vidinterp.models.detectors.base import BuildSpec
from vidinterp.models.detectors.encoders import PixelEncoder
from vidinterp.models.detectors.segmenter import Segmenter
from vidinterp.models.sam2.checkpoint import DEFAULT_CHECKPOINT, Checkpoint, resolve_checkpoint
from vidinterp.models.sam2.memory import Memory
from vidinterp.models.sam2.network import Features, Prediction, Sam2Network, upsample_logits
from vidinterp.models.torch_utils import resolve_device
from vidinterp.utils.files import PathLike, resolve_path

SAM2 = "sam2"
_CLIP_LENGTH = 4


class ClipState(NamedTuple):
    """The memory before a clip's last frame, and that frame's features and prediction."""

    memory: Memory[Tensor]
    features: Features
    prediction: Prediction


class Sam2Module(nn.Module):
    """SAM 2 with a frozen image encoder, and channel dropout before its last layer."""

    returns_state = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.network, self.dropout = Sam2Network(checkpoint), nn.Dropout3d(0.5)
        self.network.model.vision_encoder.requires_grad_(False)

    def forward(
        self, clips: Tensor, mask: Tensor, state: ClipState | None = None
    ) -> tuple[Tensor, ClipState]:
        """Return the logits [B, t, H / 4, W / 4] of `clips` [B, 3, t, H, W], and the next state."""
        network, (first_image, *images) = self.network, clips.unbind(2)
        if state is None:
            features = network.encode_images(first_image)
            state = ClipState(Memory(), features, network.predict_from_mask(features, mask))
        # `mask` replaces the previous clip's last prediction, since a label may have corrected it.
        (memory, features, prediction), is_visible = state, mask.flatten(1).any(1)
        predictions = [prediction]
        for image in images:
            tokens = network.encode_memory(features, mask, is_visible)
            memory = memory.add_frame(tokens, prediction.pointer)
            features = network.encode_images(image)
            predictions.append(prediction := network.predict_from_memory(features, memory))
            mask = upsample_logits(prediction.compute_logits()).sigmoid()
            is_visible = prediction.object_logit > 0
        embeddings, kernels, _, object_logits, _ = (
            torch.stack(values, 1) for values in zip(*predictions, strict=True)
        )
        logits = torch.einsum("btc,bcthw->bthw", kernels, self.dropout(embeddings.transpose(1, 2)))
        # This empties a hidden object's mask as SAM 2 does, and gives its score a gradient.
        logits = logits.minimum(object_logits[..., None, None])
        return logits, ClipState(memory, features, prediction)


def build_sam2_segmenter(encoder: str, size: int | None, classes: list[str]) -> Segmenter:
    """Build the segmenter of the checkpoint `encoder`. It has no `classes`."""
    checkpoint = resolve_checkpoint(encoder, size)
    source = str(checkpoint.directory) if resolve_path(encoder).is_dir() else encoder
    module, pixels = Sam2Module(checkpoint).eval(), PixelEncoder((checkpoint.size, checkpoint.size))
    return Segmenter(module, pixels, [], _CLIP_LENGTH, 1, SAM2, BuildSpec(SAM2, source))


def load_sam2_segmenter(
    checkpoint: PathLike | None = None,
    *,
    size: int | None = None,
    device: str | torch.device | None = None,
) -> Segmenter:
    """Load SAM 2 as a segmenter, which follows objects from their masks without any training.

    Args:
        checkpoint: A Hugging Face id or a directory. The default is facebook/sam2.1-hiera-tiny.
        size: The side to which frames are scaled, a multiple of 32. The default is 512.
        device: Where the segmenter runs. The default is a GPU if there is one.

    Returns:
        A segmenter for `predict_masks`, `evaluate`, `uncertainty`, `train_detector` and `study`.
        Its `module` follows the contract of `wrap_segmenter`.

    Raises:
        InputError: If `checkpoint` cannot be loaded, or `size` or `device` is invalid.

    Example:
        >>> segmenter = vi.load_sam2_segmenter()
        >>> vi.predict_masks(segmenter, "manifest.csv", "predicted", labels="masks")
    """
    device = resolve_device(device)
    segmenter = build_sam2_segmenter(str(checkpoint or DEFAULT_CHECKPOINT), size, [])
    return replace(segmenter, device=device)
