"""A video's scored boxes: from a detector's box head, or else from the regions of its maps.

A `detector` here is any object with `classes` and `predict`. This module does not import torch.
"""

from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from vidinterp.errors import InputError
from vidinterp.video.reader import Video

FOREGROUND_THRESHOLD = 0.5


class FrameDetections(NamedTuple):
    """One frame's map and boxes. Column k of `scores` is class k, and K is 1 without classes."""

    probability: np.ndarray  # [H, W], at the video's size
    boxes: np.ndarray  # [n, 4]: x1, y1, x2, y2 in pixels
    scores: np.ndarray  # [n, K]: the box's score times each class probability


class VideoDetections(NamedTuple):
    frames: np.ndarray  # [n], ascending
    boxes: np.ndarray  # [n, 4]
    scores: np.ndarray  # [n, K]


def detect_video(detector: Any, video: Video) -> VideoDetections:
    """Concatenate the boxes and scores of `iter_detections`."""
    boxes, scores = zip(*(frame[1:] for frame in iter_detections(detector, video)), strict=True)
    frames = np.repeat(np.arange(len(video)), [len(frame_boxes) for frame_boxes in boxes])
    return VideoDetections(frames, np.concatenate(boxes), np.concatenate(scores))


def iter_detections(detector: Any, video: Video) -> Iterator[FrameDetections]:
    """Yield the detections of every frame of `video`, in order."""
    count, size = 0, (video.width, video.height)
    for maps, classes, *box_outputs in getattr(detector, "predict_boxes", detector.predict)(video):
        if np.ndim(maps) != 3 or not 0 <= np.min(maps) <= np.max(maps) <= 1:  # also catches NaN
            raise InputError(f"{video.path}: the maps must be probabilities [frames, h, w].")
        if (count := count + len(maps)) > len(video):
            break
        if classes is None or not detector.classes:
            classes = np.ones((len(maps), 1))
        scored_boxes = box_outputs[0] if any(box_outputs) else repeat(None, len(maps))
        for frame_map, probabilities, pair in zip(maps, classes, scored_boxes, strict=True):
            probability = upsample_map(frame_map, size)
            if pair is None:
                boxes, scores = find_regions(probability)
                pair = boxes, scores[:, None] * probabilities
            yield FrameDetections(probability, *pair)
    if count != len(video):
        raise InputError(f"{video.path}: predict returned {count} maps for {len(video)} frames.")


def upsample_map(probability: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize a map [h, w] bilinearly to `size` (width, height)."""
    image = Image.fromarray(np.asarray(probability, np.float32))
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def find_regions(probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes [n, 4] and mean probabilities [n] of the 8-connected foreground regions."""
    region_ids, _ = ndimage.label(probability > FOREGROUND_THRESHOLD, np.ones((3, 3)))
    boxes, means = [], []
    for region_id, (ys, xs) in enumerate(ndimage.find_objects(region_ids), 1):
        boxes.append([xs.start, ys.start, xs.stop, ys.stop])
        means.append(probability[ys, xs][region_ids[ys, xs] == region_id].mean())
    return np.array(boxes, float).reshape(-1, 4), np.array(means, float)
