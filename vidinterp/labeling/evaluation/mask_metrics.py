"""The measures of the DAVIS benchmark (Perazzi et al. 2016): region J and boundary F."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import cv2
import numpy as np
import pandas as pd

from vidinterp.annotations.labels import MaskLabels
from vidinterp.annotations.mask_directories import MaskPaths, find_mask_paths
from vidinterp.annotations.mask_png import list_object_ids, load_mask, read_copied_objects
from vidinterp.annotations.masks import group_masks_by_video, list_masks
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.columns import is_in
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.tables import TableSource, get_source_name, read_table
from vidinterp.errors import InputError
from vidinterp.labeling.evaluation import measures
from vidinterp.labeling.evaluation.ground_truth import select_true_masks
from vidinterp.utils.files import resolve_path
from vidinterp.utils.formatting import format_count, format_percent
from vidinterp.utils.log import logger, track_progress

CATEGORY_COLUMNS = ["video", "track", "label"]
type MaskPairs = Iterable[tuple[int, np.ndarray | None, np.ndarray]]  # frame, prediction, truth


@dataclass(frozen=True, repr=False, eq=False)
class MaskEvaluation:
    """J and F against true masks, from 0 to 1.

    Attributes:
        scores: `video, frame, object, J, F`.
        groups: The means over all objects, and over those of seen and of unseen categories.
        training_video_count: The number of evaluated videos that the detector was trained on.
        hit_rates: The `value`, `low` and `high` of each hit rate on the true masks' pixels, with a
            95% interval over videos. It is empty for a segmenter and for `summarize_masks`.
    """

    scores: pd.DataFrame
    groups: pd.DataFrame
    training_video_count: int = 0
    hit_rates: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def summary(self) -> pd.Series:
        """`overall, j, f, j_seen, f_seen, j_unseen, f_unseen` as in YouTube-VOS, and hit rates."""
        rows = self.groups.set_index("categories").reindex(["all", "seen", "unseen"])
        balanced_mean = rows["J&F"][["seen", "unseen"]].mean(skipna=False)
        overall = rows["J&F"]["all"] if np.isnan(balanced_mean) else balanced_mean
        names = ["overall", "j", "f", "j_seen", "f_seen", "j_unseen", "f_unseen"]
        values = dict(zip(names, [overall, *rows[["J", "F"]].to_numpy().ravel()], strict=True))
        return pd.Series(values | dict(self.hit_rates.get("value", {})))

    def __repr__(self) -> str:
        text = self.groups.to_string(index=False, float_format=format_percent)
        if len(self.hit_rates):
            text += f"\n{measures.format_thresholds(self.summary)}"
        note = f"(training metrics: trained on {format_count(self.training_video_count, 'video')})"
        return f"{text}\n{note}" if self.training_video_count else text


def evaluate_masks(
    predicted_folder: TableSource, truth_folder: TableSource, videos: TableSource | None = None
) -> pd.DataFrame:
    """Compute J and F for each object and frame. A frame without a prediction scores 0.

    Args:
        predicted_folder: A directory of one video's PNGs, or of one such directory per video.
        truth_folder: The true masks, in either layout.
        videos: A manifest. Only its videos are scored, under its ids and frame indices.

    Returns:
        `video, frame, object, J, F`. It omits each object's first frame, each video's last, and
        the objects that `predict_masks` or `fill_masks` copied from a label.

    Raises:
        InputError: If a video is missing, frames are numbered differently, or none can be scored.

    Example:
        >>> vi.evaluate_masks("predicted", "Annotations").groupby("video")[["J", "F"]].mean()
    """
    if videos is None:
        predicted, truth = _pair_directories(predicted_folder, truth_folder)
    else:
        manifest = parse_manifest(videos)
        predicted = group_masks_by_video(list_masks(predicted_folder, manifest))
        masks = MaskLabels(list_masks(truth_folder, manifest))
        paths = select_true_masks(masks, manifest, get_source_name(truth_folder)).get_mask_paths()
        truth = {video: paths[video] for video in manifest["video"]}

    def load_pairs(video: str) -> MaskPairs:
        paths = predicted.get(video, {})
        if list(paths) == [frame + 1 for frame in truth[video]]:
            raise InputError(
                f"{get_source_name(predicted_folder)}: each mask of {video!r} is numbered one "
                "higher than the true one. Use the same frame numbers."
            )
        for frame, true_path in truth[video].items():
            true_mask = load_mask(true_path)
            size = true_mask.shape[1], true_mask.shape[0]
            yield frame, load_mask(paths[frame], size) if frame in paths else None, true_mask

    scores = score_mask_videos(truth, load_pairs)
    scored = scores[["video", "frame"]].drop_duplicates().itertuples(index=False)
    if missing := [truth[v][frame] for v, frame in scored if frame not in predicted.get(v, {})]:
        count = format_count(len(missing), "missing prediction")
        logger.warning(f"Scored 0 for {count}, such as that of {missing[0]}.")
    return _drop_copied_objects(scores, predicted)


def summarize_masks(
    scores: pd.DataFrame, videos: TableSource | None = None, categories: TableSource | None = None
) -> MaskEvaluation:
    """Average J and F over each object's frames, and then over objects.

    Args:
        scores: The result of `evaluate_masks`.
        videos: A manifest. A category is seen if it occurs in the "train" split.
        categories: Tracks whose `label` is each object's category. The default is its video's.

    Returns:
        The means over all objects, and over those of seen and of unseen categories.

    Raises:
        InputError: If `categories` is passed, and `videos` has no "train" split.

    Example:
        >>> vi.summarize_masks(vi.evaluate_masks("predicted", "Annotations")).summary["overall"]
    """
    manifest = pd.DataFrame() if videos is None else parse_manifest(videos)
    return aggregate_scores(scores, manifest, read_categories(categories))


def read_categories(tracks: TableSource | None) -> pd.DataFrame | None:
    """Return `video, object, label` with a row for each track, or None without `tracks`."""
    if tracks is None:
        return None
    table = read_table(tracks, ["video"]).reindex(columns=CATEGORY_COLUMNS).dropna()
    table = read_table(table.drop_duplicates(["video", "track"]), integer=["track"])
    return table.rename(columns={"track": "object"})


def aggregate_scores(
    scores: pd.DataFrame, manifest: pd.DataFrame, categories: pd.DataFrame | None
) -> MaskEvaluation:
    """Return the result of `summarize_masks` for parsed tables."""
    objects = scores.groupby(["video", "object"], as_index=False)[["J", "F"]].mean()
    groups = {"all": objects}
    if "train" in set(manifest.get("split", [])):
        labels = manifest[["video", "label"]].dropna() if categories is None else categories
        is_training = is_in(labels["video"], manifest["video"][manifest["split"] == "train"])
        labeled = objects.merge(labels)
        if len(labels) and (count := len(objects) - len(labeled)):
            logger.info(f"Neither seen nor unseen: {format_count(count, 'object')} of no category.")
        is_seen = labeled["label"].isin(labels["label"][is_training])
        groups |= {"seen": labeled[is_seen], "unseen": labeled[~is_seen]}
    elif categories is not None:
        raise InputError("categories needs a manifest with a train split, which defines 'seen'.")
    rows = [(name, len(g), g["J"].mean(), g["F"].mean()) for name, g in groups.items() if len(g)]
    means = pd.DataFrame(rows, columns=["categories", "objects", "J", "F"])
    return MaskEvaluation(scores, means.assign(**{"J&F": (means["J"] + means["F"]) / 2}))


def add_hit_rates(result: MaskEvaluation, frames: pd.DataFrame, video_count: int) -> MaskEvaluation:
    """Return `result` with the hit rates of `frames`: `video, label, intersection, union`."""
    compute_measures = partial(measures.compute_hit_rates, frames)
    return replace(result, hit_rates=measures.estimate_intervals(compute_measures, video_count))


def score_mask_videos(truth: MaskPaths, load_pairs: Callable[[str], MaskPairs]) -> pd.DataFrame:
    """Return `video, frame, object, J, F`. `load_pairs` yields a video's frames in order.

    An object's first frame is a segmenter's input, so it is not scored, nor is a video's last.
    A prediction of None scores 0, even where the object is not visible.
    """
    rows = []
    for video, paths in track_progress(truth.items(), "Scoring masks", "video"):
        object_ids: set[int] = set()
        last_frame = max(paths)
        for frame, mask, true_mask in load_pairs(video):
            for i in sorted(object_ids) if frame < last_frame else []:
                j, f = (0.0, 0.0) if mask is None else compute_j_and_f(mask == i, true_mask == i)
                rows.append((video, frame, i, j, f))
            object_ids.update(list_object_ids(true_mask))
    # YouTube-VOS's public `valid` has only first masks, but its few late objects produce rows.
    if 2 * len({video for video, *_ in rows}) < len(truth):
        raise InputError(
            "In most videos, the truth has no mask to score between an object's first frame and "
            "the video's last. Pass the true masks of whole videos."
        )
    return pd.DataFrame(rows, columns=["video", "frame", "object", "J", "F"])


def compute_j_and_f(predicted: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """Return the IoU and the boundary F-measure of two bool masks, or 1 and 1 if both are empty."""
    if not (union := predicted | truth).any():
        return 1.0, 1.0
    j = np.count_nonzero(predicted & truth) / np.count_nonzero(union)
    radius = math.ceil(0.008 * math.hypot(*truth.shape))
    x, y, w, h = cv2.boundingRect(union.view(np.uint8))
    window = np.s_[max(y - 1, 0) : y + h + 1, max(x - 1, 0) : x + w + 1]
    boundary, true_boundary = _find_boundary(predicted[window]), _find_boundary(truth[window])
    precision = _compute_matched_fraction(boundary, true_boundary, radius)
    recall = _compute_matched_fraction(true_boundary, boundary, radius)
    return j, 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _find_boundary(mask: np.ndarray) -> np.ndarray:
    """Return the pixels that differ from their right, lower or lower-right neighbor."""
    padded = np.pad(mask, (0, 1), mode="edge")
    return (mask != padded[:-1, 1:]) | (mask != padded[1:, :-1]) | (mask != padded[1:, 1:])


def _compute_matched_fraction(points: np.ndarray, targets: np.ndarray, radius: int) -> float:
    """Return the fraction of the pixels in `points` that are within `radius` of `targets`."""
    if not points.any():
        return 1.0
    distance = cv2.distanceTransform((~targets).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return float(np.mean(distance[points] <= radius)) if targets.any() else 0.0


def _drop_copied_objects(scores: pd.DataFrame, predicted: MaskPaths) -> pd.DataFrame:
    """Return `scores` without the rows whose prediction is a copy of a label."""
    paths = (predicted.get(video, {}).get(frame) for video, frame, *_ in scores.to_numpy())
    pairs = zip(scores["object"], paths, strict=True)
    is_copied = np.array([bool(path and i in read_copied_objects(path)) for i, path in pairs], bool)
    if is_copied.all():
        raise InputError("Every mask to score was copied from a label. Predict from fewer labels.")
    if count := int(is_copied.sum()):
        logger.info(f"Ignored {format_count(count, 'object mask')} copied from the labels.")
    return scores[~is_copied].reset_index(drop=True)


def _pair_directories(source: TableSource, true_source: TableSource) -> tuple[MaskPaths, MaskPaths]:
    """Return the predictions under the truth's video names, and the truth that they must cover."""
    if isinstance(source, pd.DataFrame) or isinstance(true_source, pd.DataFrame):
        raise InputError("A table of masks needs its manifest. Pass it as videos.")
    predicted, truth = find_mask_paths(source), find_mask_paths(true_source)
    is_single_video = len(predicted) == 1 and any(resolve_path(source).glob("*.png"))
    if is_single_video and len(truth) == 1:
        return dict(zip(truth, predicted.values(), strict=True)), truth
    resolver = VideoResolver(pd.DataFrame({"video": list(truth), "path": list(truth)}))
    names = sorted(predicted, key=len, reverse=True)  # so that "a" overrides "overlays/a"
    predicted = {video: predicted[name] for name in names for video in resolver.find_ids(name)}
    if is_single_video and predicted:
        return predicted, {video: truth[video] for video in predicted}
    if missing := [video for video in truth if video not in predicted]:
        raise InputError(
            f"{source} has no directory for {len(missing):,} of the "
            f"{format_count(len(truth), 'video')} in {true_source}, such as {missing[0]!r}. "
            "Add them, or pass a manifest of the videos to score."
        )
    return predicted, truth
