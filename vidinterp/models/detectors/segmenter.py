"""Segmenters: networks that follow an object through a clip, from its mask on the first frame."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vidinterp.annotations.mask_png import MaskSource, load_mask, resize_mask
from vidinterp.errors import ModelError
from vidinterp.models.detectors.base import Detector, create_user_detector
from vidinterp.models.detectors.encoders import PixelEncoder
from vidinterp.models.detectors.features import FRAMES_PER_BLOCK, encode_blocks
from vidinterp.models.execution import use_deterministic_convolutions
from vidinterp.utils.validation import check_range
from vidinterp.video.reader import Video

type ReferenceMasks = Mapping[int, MaskSource]  # by frame index
# Maps features [1, t, H, W, 4] and a module state to the logits [passes, 1, t, h, w].
type LogitSampler = Callable[[Tensor, object], Tensor]


class SegmentationClip(NamedTuple):
    """A clip that starts on a labeled frame, or on the last frame of the previous clip."""

    frame_indices: list[int]
    features: Tensor  # [t, H, W, 3]
    reference_mask: Tensor | None  # [H, W], the labeled object ids on the first frame


class Segmenter(Detector):
    """A `module` that follows the contract of `wrap_segmenter`.

    Its features have a fourth channel, which holds the object's mask on the first frame.
    """

    follows_masks = True

    def segment(self, video: Video, masks: ReferenceMasks) -> Iterator[tuple[int, np.ndarray]]:
        """Yield frame indices and uint8 object ids [H, W], in the order of `iter_clips`."""
        self._validate_once()
        segmenter, shape = self.copy_to_device(self.device), (video.height, video.width)
        clips = self.iter_clips(video, masks)
        for frame_indices, object_ids, maps in segmenter.follow_objects(clips):
            for index, probabilities in zip(frame_indices, maps.unbind(1), strict=True):
                mask = _assign_object_ids(probabilities, object_ids, shape)
                reference_mask = _load_reference(video, masks.get(index), shape)
                yield index, _apply_reference_mask(mask, reference_mask).numpy()

    def iter_clips(self, video: Video, masks: ReferenceMasks) -> Iterator[SegmentationClip]:
        """Yield clips from the first of the `masks` to the end, then from there back to frame 0."""
        if not masks:
            return
        for sweep in (range(min(masks), len(video)), range(min(masks), -1, -1)):
            buffer: dict[int, np.ndarray] = {}
            for index, features in self._iter_sweep_features(video, sweep):
                buffer[index] = features
                is_clip_end = len(buffer) == self.frames or index in masks or index == sweep[-1]
                if is_clip_end and len(buffer) > 1:
                    indices, clip = list(buffer), torch.from_numpy(np.stack([*buffer.values()]))
                    mask = _load_reference(video, masks.get(indices[0]), features.shape)
                    yield SegmentationClip(indices, clip, mask)
                    buffer = {index: features}

    def follow_objects(
        self, clips: Iterable[SegmentationClip], sample_logits: LogitSampler | None = None
    ) -> Iterator[tuple[list[int], list[int], Tensor]]:
        """Yield frame indices, object ids and probabilities [objects, t, h, w], each frame once.

        With `sample_logits`, the probabilities are the mean over its passes.
        """
        sweep_start: int | None = None
        states: dict[int, object] = {}  # by object id
        for clip_index, (frame_indices, features, reference_mask) in enumerate(clips):
            if sweep_start in (None, frame_indices[0]):  # Each direction starts without state.
                sweep_start, states = frame_indices[0], {}
                mask = features.new_zeros(features.shape[1:3])
            mask = _apply_reference_mask(mask, reference_mask)
            states = dict.fromkeys(mask[mask > 0].unique().tolist()) | states
            object_maps = []
            for object_id, state in states.items():
                inputs = append_mask_channel(features, mask == object_id)[None]
                object_map, states[object_id] = self._predict_object(inputs, state, sample_logits)
                object_maps.append(object_map)
            maps = torch.stack(object_maps) if states else torch.zeros(0, len(frame_indices), 1, 1)
            mask = _assign_object_ids(maps[:, -1], list(states), mask.shape)
            overlap = int(clip_index > 0)
            yield frame_indices[overlap:], list(states), maps[:, overlap:]

    def prepare_inputs(self, features: Tensor) -> Tensor:
        clips = super().prepare_inputs(features[..., :3])
        return torch.cat([clips, features[:, None, ..., 3].to(clips)], 1)

    def create_arguments(self, clips: Tensor, state: object = None) -> tuple[Any, ...]:
        # Every dropout pass must receive the same state, even if the module modifies it.
        return clips[:, :3], clips[:, 3:, 0], deepcopy(state)

    @torch.no_grad()
    @use_deterministic_convolutions()
    def _predict_object(
        self, features: Tensor, state: object, sample_logits: LogitSampler | None
    ) -> tuple[Tensor, object]:
        """Return one object's probabilities [t, h, w], and the state after a dropout-free pass."""
        next_state = None
        has_state = getattr(self.module, "returns_state", self.build_spec is None)
        if sample_logits is None or has_state:
            clips = self.prepare_inputs(features)
            output = self.module(*self.create_arguments(clips, state))
            logits = self.parse_outputs(output, clips)[0][None]
            next_state = output[1] if isinstance(output, tuple | list) else None
        if sample_logits is not None:
            logits = sample_logits(features, state)
        if logits.isnan().any():
            raise ModelError(f"{self.name} returns NaN. Check its weights.")
        return logits.sigmoid().mean(0)[0], next_state

    def _create_features(self) -> Tensor:
        (clip,) = super()._create_features()
        return append_mask_channel(clip, clip[0, ..., 0] > clip[0, ..., 0].median())[None]

    def _iter_sweep_features(self, video: Video, sweep: range) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index and features of each frame of `sweep`, whose step is 1 or -1."""
        first_block, last_block = sweep[0] // FRAMES_PER_BLOCK, sweep[-1] // FRAMES_PER_BLOCK
        blocks = list(range(first_block, last_block + sweep.step, sweep.step))
        # Decoding runs forward only, so a backward sweep decodes one block at a time.
        for block_indices in [blocks] if sweep.step > 0 else [[block] for block in blocks]:
            encoded = encode_blocks(self.encoder, video, block_indices, self.device)
            for block_index, features in zip(block_indices, encoded, strict=True):
                pairs = list(enumerate(features, block_index * FRAMES_PER_BLOCK))[:: sweep.step]
                yield from (pair for pair in pairs if pair[0] in sweep)


def wrap_segmenter(
    module: nn.Module,
    *,
    frames: int,
    size: int | tuple[int, int],
    mean: float | Sequence[float] = PixelEncoder.mean,
    std: float | Sequence[float] = PixelEncoder.std,
) -> Segmenter:
    """Wrap a torch module that follows one object from its mask on the first frame of a clip.

    Args:
        module: Called as `module(clips, mask, state)` with `clips` `[B, 3, t, H, W]` and a binary
            `mask` `[B, 1, H, W]`. It returns the object's logits `[B, t, h, w]`, or a pair of those
            and a state. The next clip starts on this clip's last frame and receives that state.
            The first clip, and every training clip, receives None.
        frames: The maximum clip length t, at least 2.
        size: The size to which the whole frame is resized: one number, or `(H, W)`.
        mean: The mean that is subtracted from pixels in 0..1: one number, or one per channel.
        std: The standard deviation by which they are then divided.

    Returns:
        A segmenter for `train_detector`, `uncertainty`, `evaluate` and `predict_masks`.

    Raises:
        InputError: If `module` is not a torch module, or a number is out of range.

    Example:
        >>> segmenter = vi.wrap_segmenter(network, frames=3, size=64)
        >>> vi.predict_masks(segmenter, "manifest.csv", "predicted", labels="masks")
    """
    check_range(frames, "frames", 2)
    return create_user_detector(Segmenter, module, frames, size, mean, std)


def append_mask_channel(features: Tensor, mask: Tensor) -> Tensor:
    """Concatenate `features` [t, H, W, 3] and the first frame's `mask` [H, W] to [t, H, W, 4]."""
    return torch.cat([features, mask[..., None].expand(len(features), -1, -1, -1).to(features)], -1)


def _assign_object_ids(maps: Tensor, object_ids: list[int], shape: Sequence[int]) -> Tensor:
    """Return a uint8 mask of `shape`: each pixel's most probable object in `maps`, if over 0.5."""
    mask, maximum = torch.zeros(*shape, dtype=torch.uint8), torch.tensor(0.5)
    for object_id, probabilities in zip(object_ids, maps.cpu(), strict=True):
        resized = F.interpolate(probabilities[None, None], tuple(shape), mode="bilinear")[0, 0]
        mask, maximum = mask.masked_fill(resized > maximum, object_id), resized.maximum(maximum)
    return mask


def _load_reference(video: Video, source: MaskSource | None, shape: Sequence[int]) -> Tensor | None:
    if source is None:
        return None
    mask = load_mask(source, (video.width, video.height))
    return torch.tensor(resize_mask(mask, (shape[1], shape[0])))


def _apply_reference_mask(mask: Tensor, reference: Tensor | None) -> Tensor:
    """Replace the objects that `reference` contains in `mask`. An empty `reference` clears all."""
    if reference is None or not reference.any():
        return mask if reference is None else reference
    return reference.where((reference > 0) | torch.isin(mask, reference.unique()), mask)
