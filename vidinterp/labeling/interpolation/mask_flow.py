"""Interpolation of drawn masks onto every frame, along the optical flow."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import cv2
import numpy as np

from vidinterp.annotations.mask_png import MaskSource, list_object_ids, load_mask, resize_mask
from vidinterp.labeling.interpolation import optical_flow
from vidinterp.video.reader import Video

MAX_PROPAGATION_FRAMES = 100  # from a drawn mask, since the flow drifts
_MIN_TRACKED_IOU = 0.25  # If two estimates overlap less, the flow has lost the object.


def interpolate_masks(
    video: Video,
    labels: Mapping[int, MaskSource],
    frames: Iterable[int] | None = None,
    size: tuple[int, int] | None = None,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (frame, uint8 [h, w] object ids) for the distinct `frames`, ascending; by default all.

    `labels` has the mask of at least one frame. `size` (width, height) defaults to the video's.
    The labels on both sides of a frame are propagated to it and blended. An object that is in
    only one of them is propagated from that one, up to the other.
    """
    video_size, labeled = (video.width, video.height), sorted(labels)
    frames = range(len(video)) if frames is None else sorted(set(frames))
    # A gap is a run of frames with the same neighboring labels, or one labeled frame.
    groups = groupby(frames, lambda f: (bisect_right(labeled, f), bisect_left(labeled, f)))
    gaps = [(labeled[max(i - 1, 0) : j + 1], list(targets)) for (i, j), targets in groups]
    gap_paths = [[_get_path(source, targets) for source in sources] for sources, targets in gaps]
    # One pass over the video, since opening it and seeking cost more than the flow.
    required_frames = {frame for paths in gap_paths for path in paths for frame in path}
    stream = optical_flow.read_grayscale_frames(video, required_frames)
    images: dict[int, np.ndarray] = {}
    for (sources, targets), paths in zip(gaps, gap_paths, strict=True):
        while not all(frame in images for path in paths for frame in path):
            images.update([next(stream)])
        drawn = [resize_mask(load_mask(labels[f], video_size), size or video_size) for f in sources]
        sequences = [_propagate_mask(m, path, images) for m, path in zip(drawn, paths, strict=True)]
        images = {frame: image for frame, image in images.items() if frame >= sources[-1]}
        # Beyond MAX_PROPAGATION_FRAMES the mask is constant, so those frames reuse one array.
        for (steps, weight), equal_frames in groupby(targets, partial(_locate_frame, sources)):
            masks = [sequence[step] for sequence, step in zip(sequences, steps, strict=True)]
            mask = blend_masks(masks[0], masks[1], weight) if len(masks) == 2 else masks[0]
            yield from ((frame, mask) for frame in equal_frames)


def blend_masks(first: np.ndarray, second: np.ndarray, weight: float) -> np.ndarray:
    """Interpolate each object's outline from `first` (`weight` 0) to `second` (`weight` 1)."""
    blended, max_distance = np.zeros_like(first), np.zeros(first.shape, np.float32)
    for object_id in {*list_object_ids(first), *list_object_ids(second)}:
        a, b = first == object_id, second == object_id
        x, y, width, height = cv2.boundingRect((a | b).view(np.uint8))
        window = np.s_[max(y - 1, 0) : y + height + 1, max(x - 1, 0) : x + width + 1]
        a, b = a[window], b[window]
        if not (a.any() and b.any()):
            a = b = a | b
        elif np.count_nonzero(a & b) < _MIN_TRACKED_IOU * np.count_nonzero(a | b):
            offset = np.argwhere(b).mean(axis=0) - np.argwhere(a).mean(axis=0)
            a, b = _shift_mask(a, weight * offset), _shift_mask(b, (weight - 1) * offset)
        distance = (1 - weight) * _compute_distance(a) + weight * _compute_distance(b)
        blended[window][distance > max_distance[window]] = object_id
        np.maximum(max_distance[window], distance, out=max_distance[window])
    return blended


def _locate_frame(sources: list[int], frame: int) -> tuple[list[int], float]:
    """Return the propagation steps from each of `sources` to `frame`, and the second's weight."""
    gap = sources[-1] - sources[0]
    weight = (frame - sources[0]) / gap if gap else 0
    steps = [min(abs(frame - source), MAX_PROPAGATION_FRAMES) for source in sources]
    return steps, weight if gap <= MAX_PROPAGATION_FRAMES else round(weight)


def _get_path(source: int, targets: list[int]) -> range:
    """Return the frames from `source` to the farthest of `targets`, which are on one side of it."""
    if targets[0] < source:
        return range(source, max(targets[0], source - MAX_PROPAGATION_FRAMES) - 1, -1)
    last = min(targets[-1], source + MAX_PROPAGATION_FRAMES)
    return range(source, last + 1) if targets[0] > source else range(0)


def _propagate_mask(mask: np.ndarray, path: range, images: dict) -> list[np.ndarray]:
    """Return `mask`, which is drawn on the first frame of `path`, warped to each of its frames."""
    masks = [mask]
    if not path:
        return masks
    object_ids, shapes = set(list_object_ids(mask)), (mask.shape, images[path[0]].shape)
    mask_grid, grid = (np.dstack([*np.indices(s, np.float32)[::-1]]) for s in shapes)  # (x, y)
    # Compose the flows and warp once, since warping the mask at every step would erode it.
    source_points, scale = grid, np.diag(np.divide(mask.shape, grid.shape[:2])[::-1])
    for previous, frame in pairwise(path):
        flow = optical_flow.compute_optical_flow(images[frame], images[previous])
        source_points = _remap_image(source_points, grid + flow, cv2.INTER_LINEAR)
        offsets = cv2.resize(cv2.transform(source_points - grid, scale), mask.shape[::-1])
        warped = _remap_image(mask, mask_grid + offsets, cv2.INTER_NEAREST)
        for missing_id in object_ids.difference(list_object_ids(warped)):
            warped[masks[-1] == missing_id] = missing_id
        masks.append(warped)
    return masks


def _remap_image(values: np.ndarray, points: Any, method: int) -> np.ndarray:
    return cv2.remap(values, points, None, method, borderMode=cv2.BORDER_REPLICATE)  # type: ignore


def _shift_mask(mask: np.ndarray, offset_yx: np.ndarray) -> np.ndarray:
    matrix = np.column_stack([np.eye(2), offset_yx[::-1].round()])
    return cv2.warpAffine(mask.view(np.uint8), matrix, mask.shape[::-1]) > 0


def _compute_distance(mask: np.ndarray) -> np.ndarray:
    """Return the signed distance to the outline: positive inside, and negative outside."""
    inside = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)
    outside = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)
    return np.minimum(inside, sum(mask.shape)) - np.minimum(outside, sum(mask.shape))
