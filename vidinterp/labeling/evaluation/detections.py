"""Scoring a detections table against true boxes: ranked boxes and tubes, and each actor's class.

Both tables have `video` and `class_index` as indices, `frame`, the corners and `step`: an integer
that identifies a video's frame, and is consecutive only for consecutive frames.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.labeling.evaluation import matching
from vidinterp.labeling.evaluation.matching import Pairs
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger

IOU_THRESHOLDS = (0.1, 0.2, 0.3, 0.5, 0.75)  # those that are reported one by one
COCO_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
ALL_THRESHOLDS = np.union1d(IOU_THRESHOLDS, COCO_THRESHOLDS)


class Ranking(NamedTuple):
    """One class's detected boxes or tubes, by descending score."""

    videos: np.ndarray  # [detections]
    is_true_positive: np.ndarray  # [detections, ALL_THRESHOLDS]
    true_videos: np.ndarray  # [true boxes or tubes]


def assign_box_ids(detections: pd.DataFrame) -> pd.Series:
    """Return an id that a box's rows share: equal corners and track, with each class once."""
    hashes = pd.util.hash_pandas_object(detections[["step", *BOX_COLUMNS, "track"]], index=False)
    ids = pd.Series(pd.factorize(hashes)[0], detections.index)
    repeats = ids.groupby(ids + detections["class_index"] * len(ids), sort=False).cumcount()
    return ids + repeats * len(ids)


def score_detections(
    detections: pd.DataFrame, truth: pd.DataFrame
) -> tuple[dict[str, dict[int, Ranking]], pd.DataFrame]:
    """Return the rankings by mAP measure and true class, and the true tracks with `is_correct`.

    `detections` also has `score`, `track` and `box` from `assign_box_ids`, and `truth` has `track`.
    """
    actors = truth.groupby(["video", "track", "label"], sort=False).ngroup()
    truth = truth.assign(actor=actors, tube=actors)
    if detections["track"].isna().all():
        truth["tube"] = _link_true_boxes(truth)
    detections = detections.assign(tube=_assign_tubes(detections))
    overlaps = matching.find_overlaps(*_get_geometry(detections), *_get_geometry(truth))
    classes, true_classes = detections["class_index"].to_numpy(), truth["class_index"].to_numpy()
    is_same_class = classes[overlaps.first] == true_classes[overlaps.second]
    box_pairs = overlaps.take(is_same_class)

    true_tubes = truth.groupby("tube")[["video", "class_index"]].first()
    groups = detections.groupby("tube")
    tubes = groups[["video", "class_index"]].first().assign(score=groups["score"].mean())
    # Tubes of different classes are the same object if they have the same boxes.
    tube_keys = groups["box"].agg(["min", "max", "sum"])
    tubes["box"] = tube_keys.groupby(["min", "max", "sum"], sort=False).ngroup()
    tube_pairs = _compute_tube_overlaps(box_pairs, detections, truth)
    rankings = {}
    for name, rows, true_rows, pairs in [
        ("frame_map", detections, truth, box_pairs),
        ("video_map", tubes, true_tubes, tube_pairs),
    ]:
        is_top = (rows["score"] == rows.groupby("box")["score"].transform("max")).to_numpy()
        rankings[name] = _rank(rows, true_rows, pairs, np.ones(len(rows), bool))
        top_rankings = rankings[name] if is_top.all() else _rank(rows, true_rows, pairs, is_top)
        rankings[f"{name}_top_class"] = top_rankings
    is_correct = _classify_actors(detections, truth, overlaps, is_same_class)
    table = truth.groupby("actor")[["video", "class_index", "label"]].first()
    return rankings, table.assign(is_correct=is_correct).fillna({"is_correct": 0})


def _get_geometry(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return rows["step"].to_numpy(), np.ascontiguousarray(rows[BOX_COLUMNS], float)


def _assign_tubes(detections: pd.DataFrame) -> np.ndarray:
    """Return each row's tube index, by its `track` or else by overlap, within each class."""
    tubes, is_tracked = np.zeros(len(detections), int), detections["track"].notna().to_numpy()
    keys = ["video", "track", "class_index"]
    tubes[is_tracked] = detections.loc[is_tracked, keys].groupby(keys, sort=False).ngroup()
    if len(rows := np.flatnonzero(~is_tracked)):
        untracked = detections[["step", "class_index", "score", *BOX_COLUMNS]].iloc[rows]
        tubes[rows] = _link_by_overlap(untracked) + len(tubes)
    return pd.factorize(tubes)[0]


def _link_by_overlap(rows: pd.DataFrame) -> np.ndarray:
    """Return each row's tube index. A score of 0 denies the class, so it continues no other box."""
    (steps, boxes), scores = _get_geometry(rows), rows["score"].to_numpy()
    groups = 2 * rows["class_index"].to_numpy() + (scores == 0)
    return matching.link_tubes(steps + groups * (steps.max() + 2), boxes, scores)


def _link_true_boxes(truth: pd.DataFrame) -> np.ndarray:
    """Return the true tubes for detections without tracks: those that perfect boxes would give.

    Overlap cannot follow an actor who leaves and returns, or tell apart two who exchange positions.
    """
    tubes = _link_by_overlap(truth.assign(score=1))
    pairs = pd.DataFrame({"actor": truth["actor"], "tube": tubes}).drop_duplicates()
    is_changed = pairs["actor"].duplicated(keep=False) | pairs["tube"].duplicated(keep=False)
    if changed_count := pairs["actor"][is_changed].nunique():
        tracks = format_count(truth["actor"].max() + 1, "true track")
        logger.info(
            "The detections have no track, so video_map links the true boxes by overlap too. That "
            f"splits or joins {changed_count:,} of {tracks}."
        )
    return tubes


def _compute_tube_overlaps(pairs: Pairs, detections: pd.DataFrame, truth: pd.DataFrame) -> Pairs:
    """Return the tubes' IoU: temporal IoU times the mean box IoU over their common frames."""
    if not len(pairs.iou):
        return pairs
    tubes, true_tubes = detections["tube"].to_numpy(), truth["tube"].to_numpy()
    sums = csr_array((pairs.iou, (tubes[pairs.first], true_tubes[pairs.second]))).tocoo()
    lengths, true_lengths = np.bincount(tubes)[sums.row], np.bincount(true_tubes)[sums.col]
    is_candidate = sums.data / np.maximum(lengths, true_lengths) >= ALL_THRESHOLDS[0]
    i, j, iou_sums = Pairs(sums.row, sums.col, sums.data).take(is_candidate)
    steps = pd.factorize(pd.concat([truth["step"], detections["step"]]))[0]
    # The true tubes are the first rows of this [tubes, frames] indicator matrix.
    frames = csr_array((np.ones(len(steps)), (np.append(true_tubes, tubes + len(truth)), steps)))
    common_counts = frames[i + len(truth)].multiply(frames[j]).sum(axis=1)
    return Pairs(i, j, iou_sums / ((lengths + true_lengths)[is_candidate] - common_counts))


def _rank(
    rows: pd.DataFrame, truth: pd.DataFrame, pairs: Pairs, is_ranked: np.ndarray
) -> dict[int, Ranking]:
    """Match the `rows` where `is_ranked` to `truth`, and return each true class's ranking."""
    scores, videos = rows["score"].to_numpy(), rows["video"].to_numpy()
    matches = matching.match_detections(scores, pairs.take(is_ranked[pairs.first]), ALL_THRESHOLDS)
    indices_by_class, rankings = rows.groupby("class_index").indices, {}
    for class_index, true_videos in truth.groupby("class_index")["video"]:
        indices = indices_by_class.get(class_index, np.arange(0))
        indices = indices[is_ranked[indices]]
        indices = indices[np.argsort(-scores[indices], kind="stable")]
        rankings[class_index] = Ranking(videos[indices], matches[indices], true_videos.to_numpy())
    return rankings


def _classify_actors(
    detections: pd.DataFrame, truth: pd.DataFrame, overlaps: Pairs, is_same_class: np.ndarray
) -> pd.Series:
    """Return, by `actor`, whether its class has the highest total score. A tie of k gives 1 / k.

    The scores are those of the box that overlaps the actor most on each frame.
    """
    best_iou, own_class_iou = np.zeros(len(truth)), np.zeros(len(detections))
    np.maximum.at(best_iou, overlaps.second, overlaps.iou)
    np.maximum.at(own_class_iou, overlaps.first[is_same_class], overlaps.iou[is_same_class])
    # Where true boxes coincide, the class of one is not an error for the other.
    is_other_actor = ~is_same_class & (overlaps.iou == own_class_iou[overlaps.first])
    is_vote = (overlaps.iou == best_iou[overlaps.second]) & ~is_other_actor
    votes = detections[["class_index", "score"]].iloc[overlaps.first[is_vote]]
    votes["actor"] = truth["actor"].to_numpy()[overlaps.second[is_vote]]
    votes["is_correct"] = is_same_class[is_vote]
    totals = votes.groupby(["actor", "class_index", "is_correct"], as_index=False)["score"].sum()
    best = totals[totals["score"] == totals.groupby("actor")["score"].transform("max")]
    return best.groupby("actor")["is_correct"].mean()
