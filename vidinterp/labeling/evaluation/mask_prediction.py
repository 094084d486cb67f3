"""Writing a detector's predicted masks, and scoring them against true masks."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.annotations.formats.keyframes import DEFAULT_LABEL
from vidinterp.annotations.formats.sources import TracksSource
from vidinterp.annotations.labels import MaskLabels, wrap_labels
from vidinterp.annotations.mask_png import MaskSource, list_object_ids, load_mask
from vidinterp.annotations.masks import MASK_COLUMNS, drop_filled_masks, list_masks, write_masks
from vidinterp.data.columns import is_in
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.splits import select_split_videos
from vidinterp.data.tables import TableSource
from vidinterp.errors import InputError
from vidinterp.labeling.evaluation import pixel_counts
from vidinterp.labeling.evaluation.box_scoring import index_detections
from vidinterp.labeling.evaluation.mask_metrics import MaskPairs, score_mask_videos
from vidinterp.models.detectors.detections import FOREGROUND_THRESHOLD, upsample_map
from vidinterp.utils.files import PathLike
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.video.reader import Video, open_video


def predict_masks(
    detector: Any,
    videos: TableSource,
    out: PathLike,
    labels: TracksSource | None = None,
    *,
    split: str | None = None,
) -> Path:
    """Write a predicted mask for every frame, as an indexed PNG.

    Args:
        detector: A segmenter, or another detector, whose foreground becomes object 1.
        videos: The manifest.
        out: A new or empty directory.
        labels: The masks whose objects a segmenter tracks. The default is its training masks.
        split: The split to predict. The default is all videos.

    Returns:
        `out`, with a directory for each video. A segmenter skips videos without a mask.

    Raises:
        InputError: If `out` is not empty, a video is unreadable, or a segmenter has no masks.

    Example:
        >>> vi.predict_masks(vi.load_detector("models/lstm"), "manifest.csv", "predicted")
    """
    manifest = parse_manifest(videos)
    selected, paths = select_split_videos(manifest, split, "all"), {}
    if is_segmenter(detector):
        paths = read_reference_masks(detector, labels, manifest, selected).get_mask_paths()
        selected = selected[is_in(selected["video"], paths.keys())]
    return write_masks(
        out, selected, lambda name, video: _segment(detector, video, paths.get(name, {})), paths
    )


def score_masks(detector: Any, videos: pd.DataFrame, truth: MaskLabels) -> tuple[pd.DataFrame, ...]:
    """Return J and F by object and frame, and the pixel counts of the frames with an actor.

    A segmenter starts from each object's first true mask, and has no pixel counts. For another
    detector or a detections table, all objects are one foreground.
    """
    rows, paths, counts = videos.set_index("video", drop=False), truth.get_mask_paths(), []
    labels = rows["label"].astype("str").fillna(DEFAULT_LABEL)
    if has_table := isinstance(detector, pd.DataFrame):
        foreground = pixel_counts.select_foreground_boxes(index_detections(detector, videos))
        boxes = foreground[BOX_COLUMNS].to_numpy()
        box_rows = foreground.groupby(["video", "frame"]).indices

    def fill_boxes(index: int, video: Video) -> Iterator[tuple[int, np.ndarray]]:
        for frame in range(len(video)):
            corners = boxes[box_rows.get((index, frame), [])]
            yield frame, pixel_counts.rasterize_boxes(corners, (video.height, video.width))

    def load_pairs(name: str) -> MaskPairs:
        video, true_paths, index = open_video(rows.loc[name]), paths[name], rows.index.get_loc(name)
        size = (video.width, video.height)
        references = _load_first_masks(true_paths, size) if is_segmenter(detector) else {}
        masks = fill_boxes(index, video) if has_table else _segment(detector, video, references)
        # The frames from the first reference mask are scored. J and F omit the last true mask.
        frame_count = max(true_paths) - min(references, default=0) + (not is_segmenter(detector))
        for frame, mask in islice(masks, frame_count):
            if frame not in true_paths:
                continue
            true_mask = load_mask(true_paths[frame], size)
            if not is_segmenter(detector) and (true_mask := true_mask.clip(max=1)).any():
                overlap = pixel_counts.count_pixels(mask > 0, true_mask > 0)
                counts.append((index, labels[name], *overlap))
            yield frame, mask, true_mask

    scores = score_mask_videos({name: paths[name] for name in rows.index}, load_pairs)
    return scores, pd.DataFrame(counts, columns=["video", "label", "intersection", "union"])


def is_segmenter(detector: object) -> bool:
    """Return whether `detector`, which may be any object with `predict`, tracks reference masks."""
    return getattr(detector, "follows_masks", False)


def read_reference_masks(
    segmenter: Any, labels: TracksSource | None, manifest: pd.DataFrame, videos: pd.DataFrame
) -> MaskLabels:
    """Return the drawn masks in `labels`, by default the training masks of `segmenter`."""
    if labels is None and segmenter.labels is not None:
        labels = segmenter.labels if isinstance(wrap_labels(segmenter.labels), MaskLabels) else None
    masks = pd.DataFrame(columns=MASK_COLUMNS) if labels is None else list_masks(labels, manifest)
    masks = drop_filled_masks(masks)
    missing = videos["video"][~is_in(videos["video"], masks["video"])].tolist()
    if len(missing) == len(videos):
        raise InputError(
            f"{segmenter.name} follows objects from a drawn mask, and has none in these videos, "
            f"such as {missing[0]!r}. Pass a directory of masks as labels (--labels)."
        )
    if count := len(missing):
        logger.info(f"No mask to follow in {format_count(count, 'video')}, such as {missing[0]!r}.")
    return MaskLabels(masks)


def _segment(detector: Any, video: Video, references: Mapping[int, MaskSource]) -> Iterator[tuple]:
    """Yield (frame, uint8 object ids at the video's size), ascending from the first reference."""
    if is_segmenter(detector):
        return detector.segment(video, references)
    maps = chain.from_iterable(maps for maps, _ in detector.predict(video))
    upsampled = (upsample_map(frame_map, (video.width, video.height)) for frame_map in maps)
    return enumerate((p > FOREGROUND_THRESHOLD).view(np.uint8) for p in upsampled)


def _load_first_masks(paths: dict[int, str], size: tuple[int, int]) -> dict[int, np.ndarray]:
    """Return, by frame, a mask of only the objects that first appear on that frame."""
    seen_ids: set[int] = set()
    first_masks = {}
    for frame, path in paths.items():
        mask = load_mask(path, size)
        if new_ids := set(list_object_ids(mask)) - seen_ids:
            first_masks[frame] = mask * np.isin(mask, list(new_ids))
            seen_ids |= new_ids
    return first_masks
