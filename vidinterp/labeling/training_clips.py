"""A detector's training clips around labeled frames, with filled targets and loss weights."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.lib.format import open_memmap
from numpy.typing import ArrayLike
from torch import Tensor

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.annotations.labels import MaskLabels, wrap_labels
from vidinterp.annotations.mask_png import list_object_ids, load_mask
from vidinterp.errors import InputError
from vidinterp.labeling.interpolation.box_flow import propagate_boxes
from vidinterp.labeling.interpolation.linear import interpolate_boxes, rasterize_boxes
from vidinterp.labeling.interpolation.mask_flow import interpolate_masks
from vidinterp.labeling.mgw import compute_tracked_weights, mgw_weights
from vidinterp.labeling.propagation.boxes import track_boxes
from vidinterp.labeling.propagation.masks import track_masks
from vidinterp.labeling.targets import MIN_ANCHOR_WEIGHT, TargetOptions
from vidinterp.models.detectors.base import Detector
from vidinterp.models.detectors.box_head import create_box_targets
from vidinterp.models.detectors.class_encoder import FRAMES_PER_WINDOW
from vidinterp.models.detectors.encoders import DinoEncoder
from vidinterp.models.detectors.features import FRAMES_PER_BLOCK, VideoFeatures, get_block_frames
from vidinterp.models.detectors.segmenter import append_mask_channel
from vidinterp.models.feature_cache import RETAINED_FRACTION, get_feature_directory, get_limit_bytes
from vidinterp.training.distributed import map_readable_videos
from vidinterp.utils.concurrency import capture_input_error, map_concurrently
from vidinterp.utils.log import logger
from vidinterp.utils.resources import get_worker_info
from vidinterp.video.reader import open_video

_NO_VIDEOS_MESSAGE = "None of the labeled videos can be used. Check their paths and their masks."

type Shape = tuple[int, int]  # the height and width of the detector's maps
type Example = tuple[np.ndarray, ...]  # one clip's slice of each tensor of a ClipBatch


class ClipBatch(NamedTuple):
    features: Tensor  # [B, T, h, w, C]
    targets: Tensor  # [B, T, h', w'], the fraction of each cell that boxes or masks cover
    weights: Tensor  # [B, T]
    class_targets: Tensor  # [B, K], each class's fraction of the actors; all 0 if there are none
    box_targets: Tensor | None = None  # [B, T, h'/2, w'/2, 7], for a box head
    progress: float = 0  # the completed fraction of the training


@dataclass(eq=False)
class LabeledVideo:
    """One video's boxes, from which clips are cut. `labels` use the class names of `detector`."""

    features: VideoFeatures
    labels: pd.DataFrame
    detector: Detector
    sigma: float
    options: TargetOptions = field(default_factory=TargetOptions)

    def __post_init__(self) -> None:
        self.video = self.features.video
        clip_length, stride = self.detector.frames, self.detector.stride
        self.labeled_frames = np.unique(self.labels["frame"])
        self.weights = mgw_weights(len(self.video), self.labeled_frames, self.sigma, stride)
        neighbors = self.labeled_frames[:, None] + np.arange(1 - clip_length, clip_length) * stride
        self.reachable_frames = np.unique(neighbors.clip(0, len(self.video) - 1))  # by any clip
        if self.options.weight == "confidence":
            self.reachable_frames = np.arange(len(self.video))
        self.block_indices = np.unique(self.reachable_frames // FRAMES_PER_BLOCK).tolist()

    def cache_features(self) -> None:
        deque(self.features.load_blocks(self.block_indices), maxlen=0)
        self.load_class_examples()

    def load_class_examples(self) -> list[tuple[Tensor, Tensor]]:
        """Return the class encoder's embedding and the class fractions of each labeled window."""
        if (encoder := self.detector.class_encoder) is None:
            return []
        classes, examples = self._index_classes(self.labels), []
        windows = self.labels["frame"].to_numpy() // FRAMES_PER_WINDOW
        has_class = (classes >= 0) & np.asarray(wrap_labels(self.labels).has_annotation())
        for index in np.unique(windows[has_class]).tolist():
            window_classes = classes[has_class & (windows == index)]
            counts = np.bincount(window_classes, minlength=len(self.detector.classes))
            embedding = encoder.load_embedding(self.video, index, self.detector.device)
            examples.append((embedding, torch.from_numpy(counts / counts.sum())))
        return examples

    def interpolate_targets(self, scratch_path: Path) -> None:
        """Compute the targets between the labels. Masks are stored in `scratch_path`."""
        rows, video = self.labels, self.video
        if tracker := self.options.tracker:
            boxes = track_boxes(rows, video, tracker)
            self._apply_confidence(boxes["frame"], boxes["confidence"])
            boxes = boxes.dropna(subset="x1")
        elif self.options.method == "flow":
            boxes = propagate_boxes(rows, video)
        else:
            boxes = interpolate_boxes(rows, len(video))
        self._boxes, self._box_classes = boxes[BOX_COLUMNS].to_numpy(), self._index_classes(boxes)
        self._frame_offsets = np.searchsorted(boxes["frame"], np.arange(len(video) + 1))

    def sample_frames(self, anchor: int, rng: np.random.Generator) -> np.ndarray:
        """Return a clip with the frame `anchor`. It extends past the video only if unavoidable.

        With confidence weights, any frame of a high weight may replace the labeled `anchor`.
        """
        if self.options.weight == "confidence":
            anchor = int(rng.choice(np.flatnonzero(self.weights >= MIN_ANCHOR_WEIGHT)))
        clip_length, stride = self.detector.frames, self.detector.stride
        max_position = min(anchor // stride, clip_length - 1)
        min_position = clip_length - 1 - (len(self.video) - 1 - anchor) // stride
        position = rng.integers(np.clip(min_position, 0, max_position), max_position + 1)
        return anchor + (np.arange(clip_length) - position) * stride

    def create_example(self, frames: np.ndarray, shape: Shape, rng: np.random.Generator) -> Example:
        frames, weights = self._clamp_frames(frames)
        targets, class_targets = [], np.zeros(len(self.detector.classes), np.float32)
        has_box_head, box_targets = self.detector.has_box_head, []
        video_size = (self.video.width, self.video.height)
        for frame, weight in zip(frames, weights, strict=True):
            rows = slice(self._frame_offsets[frame], self._frame_offsets[frame + 1])
            boxes, classes = self._boxes[rows], self._box_classes[rows]
            targets.append(rasterize_boxes(boxes, video_size, shape))
            np.add.at(class_targets, classes[classes >= 0], weight)
            if has_box_head:
                corners = boxes / np.tile(video_size, 2)
                box_targets.append(
                    create_box_targets(corners, classes, shape[0] // 2, shape[1] // 2)
                )
        class_targets /= class_targets.sum() or 1
        example = self.features.load_frames(frames), np.stack(targets), weights, class_targets
        return (*example, np.stack(box_targets)) if has_box_head else example

    def _apply_confidence(self, frames: ArrayLike, confidence: ArrayLike) -> None:
        self.weights = compute_tracked_weights(
            self.weights, self.labeled_frames, frames, confidence, self.options.weight
        )

    def _clamp_frames(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `frames` and their weights. Past the end, the last frame repeats at weight 0."""
        clamped = frames.clip(max=len(self.video) - 1)
        return clamped, (self.weights[clamped] * (frames == clamped)).astype(np.float32)

    def _index_classes(self, table: pd.DataFrame) -> np.ndarray:
        return pd.Index(self.detector.classes, dtype="str").get_indexer(table["label"])


class MaskedVideo(LabeledVideo):
    """One video's masks. A segmenter's target is one object, and a detector's is all of them."""

    def validate_masks(self) -> None:
        for path in self.labels["mask"]:
            load_mask(path, (self.video.width, self.video.height))

    def interpolate_targets(self, scratch_path: Path) -> None:
        (height, width), frames = self.detector.encoder.size, self.reachable_frames.tolist()
        mask_paths = dict(zip(self.labels["frame"], self.labels["mask"], strict=True))
        array = open_memmap(scratch_path, "w+", np.uint8, (len(frames), height, width))
        if tracker := self.options.tracker:
            confidence = np.empty(len(frames))
            tracked = track_masks(self.video, mask_paths, tracker, frames, (width, height))
            for index, (_, mask, frame_confidence) in enumerate(tracked):
                array[index], confidence[index] = mask, frame_confidence
            self._apply_confidence(frames, confidence)
        else:
            masks = interpolate_masks(self.video, mask_paths, frames, (width, height))
            for index, (_, mask) in enumerate(masks):
                array[index] = mask
        self._masks_path, self._class_index = scratch_path, self._index_classes(self.labels)[0]

    def create_example(self, frames: np.ndarray, shape: Shape, rng: np.random.Generator) -> Example:
        frames, weights = self._clamp_frames(frames)
        rows = np.searchsorted(self.reachable_frames, frames)
        masks = np.load(self._masks_path, mmap_mode="r")[rows]
        features, foreground = self.features.load_frames(frames), masks > 0
        if self.detector.follows_masks:
            # The object must appear by the last label, so that its clip still contains a label.
            early_masks = masks[: np.flatnonzero(weights == weights.max())[-1] + 1]
            foreground = masks == rng.choice(list_object_ids(np.vstack(early_masks)) or [1])
            # The clip starts where the object first appears, and is padded at weight 0.
            shifted = np.arange(len(frames)) + foreground.any((1, 2)).argmax()
            clamped = shifted.clip(max=len(frames) - 1)
            foreground, weights = foreground[clamped], weights[clamped] * (shifted == clamped)
            clip, first_mask = torch.from_numpy(features[clamped]), torch.from_numpy(foreground[0])
            features = append_mask_channel(clip, first_mask).numpy()
        targets = F.adaptive_avg_pool2d(torch.from_numpy(foreground).float(), shape).numpy()
        is_class = np.arange(len(self.detector.classes)) == self._class_index
        class_targets = is_class & foreground[weights > 0].any()
        return features, targets, weights, class_targets.astype(np.float32)


class DetectorDataset:
    """The readable labeled `videos` of one training, by id. `scratch` is a temporary directory."""

    def __init__(
        self,
        videos: pd.DataFrame,
        detector: Detector,
        sigma: float,
        options: TargetOptions,
        scratch: Path,
    ) -> None:
        assert detector.labels is not None
        self.detector, self._scratch = detector, scratch
        encoder, groups = detector.encoder, detector.labels.groupby("video")
        # Resized pixels are cheap to recompute, so they are kept for this training only.
        root = get_feature_directory() if isinstance(encoder, DinoEncoder) else scratch
        rows = {row["video"]: row for row in videos.to_dict("records")}
        features_by_video = map_readable_videos(
            lambda row: VideoFeatures(encoder, open_video(row), detector.device, root),
            rows,
            "Opening",
        )
        has_masks = isinstance(wrap_labels(detector.labels), MaskLabels)
        video_type = MaskedVideo if has_masks else LabeledVideo
        self.videos = {
            video_id: video_type(features, groups.get_group(video_id), detector, sigma, options)
            for video_id, features in features_by_video.items()
        }

    def create_sampler(self, batch_size: int, step_count: int) -> Callable[..., ClipBatch]:
        """Compute all features and targets, and drop the videos that cannot be decoded.

        Return the `sample_batch` of `fit_model`, in which every labeled frame is equally likely.
        """
        # Later, an invalid mask would count as an unreadable video, and lose all of its labels.
        if masked := [video for video in self.videos.values() if isinstance(video, MaskedVideo)]:
            map_concurrently(MaskedVideo.validate_masks, masked, "Checking masks")
        if isinstance(encoder := self.detector.encoder, DinoEncoder):
            self._bypass_small_cache(frame_bytes=encoder.grid_size**2 * encoder.channel_count)
        map_shape = self._measure_map_shape()
        indexed = {name: (index, video) for index, (name, video) in enumerate(self.videos.items())}
        self.videos = map_readable_videos(lambda p: self._prepare_video(*p), indexed, "Encoding")
        if not self.videos:
            raise InputError(_NO_VIDEOS_MESSAGE)
        labels = [(video, i) for video in self.videos.values() for i in video.labeled_frames]

        def sample_batch(rng: np.random.Generator, step: int) -> ClipBatch:
            examples = [
                video.create_example(video.sample_frames(int(frame), rng), map_shape, rng)
                for video, frame in [labels[i] for i in rng.integers(len(labels), size=batch_size)]
            ]
            tensors = [torch.from_numpy(np.stack(arrays)) for arrays in zip(*examples, strict=True)]
            return ClipBatch(*tensors)._replace(progress=step / step_count)  # type: ignore[arg-type]

        return sample_batch

    def _bypass_small_cache(self, frame_bytes: int) -> None:
        """Use the scratch directory if the cache would evict features between their uses."""
        required_bytes = frame_bytes * sum(
            len(get_block_frames(labeled.video, index))
            for labeled in self.videos.values()
            for index in labeled.block_indices
        )
        if required_bytes > RETAINED_FRACTION * (limit_bytes := get_limit_bytes()):
            logger.info(
                f"The features of this training take {required_bytes / 1e9:.3g} GB, too much for "
                f"VIDINTERP_CACHE_GB={limit_bytes / 1e9:g}. They are kept in TMPDIR until it ends. "
                "Raise the limit to reuse them."
            )
            for video in self.videos.values():
                video.features.root = self._scratch

    def _measure_map_shape(self) -> Shape:
        """Check the network on the first decodable clip, before all videos are encoded."""
        for video in self.videos.values():
            frames = video.labeled_frames[:1].repeat(self.detector.frames)
            result = capture_input_error(video.features.load_frames, frames)
            if not isinstance(result, InputError):
                clip = torch.from_numpy(result)
                if self.detector.follows_masks:
                    clip = append_mask_channel(clip, clip[0, ..., 0] > 0)
                height, width = self.detector.check_outputs(clip[None]).shape[-2:]
                return height, width
        raise InputError(_NO_VIDEOS_MESSAGE)

    def _prepare_video(self, index: int, video: LabeledVideo) -> LabeledVideo:
        rank, world_size, _ = get_worker_info()
        video.interpolate_targets(self._scratch / f"{index}.npy")
        # Workers share the feature cache, but each has its own scratch directory.
        if index % world_size == rank or video.features.root == self._scratch:
            video.cache_features()
        return video
