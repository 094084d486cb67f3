"""A detector's measures against dense ground truth: mask IoU, mAP and hit rates."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS, compute_box_area
from vidinterp.annotations.detections import is_detections_source, parse_detections
from vidinterp.annotations.formats.sources import TracksSource
from vidinterp.annotations.labels import Labels, MaskLabels
from vidinterp.annotations.video_resolver import share_video_metadata
from vidinterp.data.columns import is_in
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.split_names import get_split_role
from vidinterp.data.splits import select_split_videos
from vidinterp.data.tables import TableSource, get_source_name
from vidinterp.errors import InputError
from vidinterp.labeling.evaluation import box_scoring, mask_metrics, measures
from vidinterp.labeling.evaluation.ground_truth import read_truth
from vidinterp.labeling.evaluation.mask_metrics import MaskEvaluation, aggregate_scores
from vidinterp.labeling.evaluation.mask_prediction import is_segmenter, score_masks
from vidinterp.utils.concurrency import map_concurrently
from vidinterp.utils.files import PathLike
from vidinterp.utils.formatting import format_count, format_percent
from vidinterp.utils.log import logger
from vidinterp.utils.validation import create_value_error
from vidinterp.video.fingerprint import compute_video_fingerprint
from vidinterp.video.reader import count_frames, open_video

MAX_AREAS = {"small": 70**2, "medium": 130**2, "large": np.inf}  # in square pixels


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """A detector's measures against true boxes, from 0 to 1.

    Attributes:
        summary: `videos`, `frames` (those with a true box), `mask_iou`, `class_accuracy`, and each
            other measure at each IoU threshold, such as `frame_map@0.5` and `frame_map@0.5:0.95`.
        by_class: The same columns for each true `label`.
        by_area: The same columns for each `area` that has videos: small, medium or large.
        checks_class: Whether mAP required a detection to have the true class.
        training_video_count: The number of evaluated videos that the detector was trained on.
    """

    summary: pd.Series
    by_class: pd.DataFrame
    by_area: pd.DataFrame
    checks_class: bool
    training_video_count: int = 0
    _estimate_intervals: Callable[[], pd.DataFrame] = pd.DataFrame

    @cached_property
    def intervals(self) -> pd.DataFrame:
        """Each measure's `value`, and the `low` and `high` of its 95% interval over videos."""
        return self._estimate_intervals()

    def __repr__(self) -> str:
        videos, frames = (int(self.summary[name]) for name in ("videos", "frames"))
        title = f"{format_count(videos, 'video')}, {format_count(frames, 'annotated frame')}"
        if self.training_video_count:
            title += f" (training metrics: trained on {self.training_video_count:,})"
        means = self.summary[["mask_iou", "class_accuracy"]].dropna().items()
        text = ", ".join(f"{name} {format_percent(value)}" for name, value in means)
        text = f"{title}\n{text}\n{measures.format_thresholds(self.summary)}"
        return text if self.checks_class else f"{text}\nNo class scores: mAP ignores the class."


@share_video_metadata()
def evaluate(
    detector: Any,
    videos: TableSource,
    truth: TracksSource,
    split: str | None = None,
    *,
    categories: TableSource | None = None,
    coco: PathLike | None = None,
) -> Evaluation | MaskEvaluation:
    """Measure a detector, or its detections, against dense ground truth.

    Args:
        detector: A trained, loaded or wrapped detector, any object with `classes` and `predict`, or
            the detections of any detector, as `read_detections` reads them.
        videos: The manifest.
        truth: Tracks or masks. A frame without a box counts as having no actor.
        split: The split to evaluate: "test" by default, or "all".
        categories: For a segmenter, tracks whose `label` is each object's category.
        coco: For a COCO results file, the annotation file that defines its ids. The default is
            `truth`, if that is a JSON file.

    Returns:
        Mask IoU, class accuracy, mAP and hit rates for true boxes. For true masks, J and F, and
        unless the detector is a segmenter, the hit rates on their pixels.

    Raises:
        InputError: If `truth` is sparse or lacks a video, or the detections are invalid. Also if
            the detector was trained on one of the videos, unless `split` is a training split or
            "all". Detections do not record their detector's training videos.

    Example:
        >>> result = vi.evaluate(vi.load_detector("models/round1"), "manifest.csv", "truth.csv")
        >>> result.summary["frame_map@0.5"]
        >>> vi.evaluate("detections.csv", "manifest.csv", "truth.csv").intervals
    """
    manifest = parse_manifest(videos)
    selected, training_video_count = select_split_videos(manifest, split, "test"), 0
    if is_detections_source(detector):
        if coco is None and isinstance(truth, str | os.PathLike):
            coco = truth if str(truth).lower().endswith(".json") else None
        detector = _read_detections(detector, manifest, selected, coco)
    elif hasattr(detector, "predict"):
        training_video_count = _count_training_videos(detector, selected, split)
    else:
        expected = "detections, or an object with a predict method"
        raise create_value_error(type(detector).__name__, "detector", expected)
    (labels,) = read_truth(truth, manifest, selected)
    category_table = mask_metrics.read_categories(categories) if is_segmenter(detector) else None
    result = compute_evaluation(detector, manifest, selected, labels, category_table)
    return replace(result, training_video_count=training_video_count)


def compute_evaluation(
    detector: Any,
    manifest: pd.DataFrame,
    videos: pd.DataFrame,
    truth: Labels,
    categories: pd.DataFrame | None,
) -> Evaluation | MaskEvaluation:
    """Evaluate a detector or parsed detections on rows of `manifest`, against `read_truth`."""
    if isinstance(truth, MaskLabels) or not isinstance(detector, pd.DataFrame):
        count_frames(videos)  # reports all unreadable videos before any is scored
    if isinstance(truth, MaskLabels):
        scores, frames = score_masks(detector, videos, truth)
        result = aggregate_scores(scores, manifest, categories)
        return result if frames.empty else mask_metrics.add_hit_rates(result, frames, len(videos))
    if is_segmenter(detector):
        raise InputError(f"truth must be masks for a segmenter, got {truth.kind}.")
    return _evaluate_boxes(detector, videos, truth.table)


def _evaluate_boxes(detector: Any, videos: pd.DataFrame, truth: pd.DataFrame) -> Evaluation:
    if isinstance(detector, pd.DataFrame):
        detector = box_scoring.drop_actor_class(detector, videos, truth)
    scores = box_scoring.score_boxes(detector, videos, truth)
    has_classes, frames = bool(box_scoring.get_classes(detector)), scores.frames
    areas = pd.get_dummies(classify_videos_by_area(truth).reindex(videos["video"]), dtype=float)
    areas = areas.loc[:, areas.any()]
    table = _summarize(scores, np.column_stack([np.ones(len(videos)), areas]))
    by_area = table[1:].set_axis(pd.Index(list(areas), name="area")).reset_index()
    by_label = {}
    for label, actors in scores.actors.groupby("label"):
        rows, index = frames[frames["label"] == label], actors["class_index"].iloc[0]
        rankings = {name: {index: by_class[index]} for name, by_class in scores.rankings.items()}
        # Without class scores, only the videos that contain the label are ranked.
        weights = np.isin(range(len(videos)), rows["video"]) | has_classes
        by_label[label] = _summarize(measures.BoxScores(rows, actors, rankings), weights[:, None])
    by_class = pd.concat(by_label, names=["label"]).reset_index("label").reset_index(drop=True)
    summary = table.assign(videos=len(videos)).iloc[0].rename(None)
    compute_measures = partial(measures.compute_box_measures, scores)
    estimate = partial(measures.estimate_intervals, compute_measures, len(videos))
    return Evaluation(summary, by_class, by_area, has_classes, 0, estimate)


def _summarize(scores: measures.BoxScores, is_included: np.ndarray) -> pd.DataFrame:
    """Return the counts and measures of each subset of videos in `is_included` [videos, sets]."""
    videos = scores.frames.drop_duplicates("step")["video"]
    frame_counts = np.bincount(videos, minlength=len(is_included))
    counts = np.array([frame_counts > 0, frame_counts]) @ is_included.astype(int)
    table = measures.compute_box_measures(scores, is_included.astype(float))
    return pd.DataFrame(counts.T, columns=["videos", "frames"]).join(table)


def _read_detections(
    source: TableSource, manifest: pd.DataFrame, videos: pd.DataFrame, coco: PathLike | None
) -> pd.DataFrame:
    """Return the rows of `videos` in `source`. Raise InputError if there are none."""
    table = parse_detections(source, manifest, coco)
    indices, ids = pd.factorize(table["video"])
    if not (is_selected := is_in(ids, videos["video"])[indices]).any():
        raise InputError(
            f"{get_source_name(source)} has no row for the videos to evaluate, such as "
            f"{videos['video'].iloc[0]!r}. Detect on them, or select another split."
        )
    return table[is_selected]


def classify_videos_by_area(boxes: pd.DataFrame) -> pd.Series:
    """Return each video's key in MAX_AREAS, by the mean area of its boxes."""
    areas = pd.Series(compute_box_area(boxes[BOX_COLUMNS].to_numpy()))
    means = areas.groupby(boxes["video"].array).mean()
    return pd.cut(means, [0, *MAX_AREAS.values()], right=False, labels=list(MAX_AREAS))


def _count_training_videos(detector: Any, videos: pd.DataFrame, split: str | None) -> int:
    """Count the `videos` that `detector` was trained on. Raise unless `split` requests them."""
    if identities := getattr(detector, "training_identities", ()):
        count_frames(videos)  # reports all unreadable videos together
        rows, hash_video = videos.to_dict("records"), compute_video_fingerprint
        digests = map_concurrently(lambda row: hash_video(open_video(row)), rows, "Checking videos")
        ids = videos["video"][[digest in identities for digest in digests]]
    else:  # Some detectors record only the ids of their training videos.
        labels = getattr(detector, "labels", None)
        ids = videos["video"][is_in(videos["video"], [] if labels is None else labels["video"])]
    if ids.empty:
        return 0
    overlap = f"{len(ids):,} of {format_count(len(videos), 'video')}, such as {ids.iloc[0]!r}"
    if not split or (split.strip().lower() != "all" and get_split_role(split) != "train"):
        raise InputError(
            f"The detector was trained on {overlap}. Remove them from the manifest, or request "
            "training metrics with split='train' or split='all' (--split)."
        )
    logger.warning(f"These are training metrics: the detector was trained on {overlap}.")
    return len(ids)
