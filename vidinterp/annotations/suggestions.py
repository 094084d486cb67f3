"""A detector's boxes on the picked frames, for an annotator to accept or correct."""

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS, compute_box_iou
from vidinterp.annotations.detections import parse_detections
from vidinterp.data.tables import TableSource
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger

MIN_SCORE = 0.5
_DUPLICATE_IOU = 0.7


def select_suggestions(
    detections: TableSource, picks: pd.DataFrame, videos: pd.DataFrame
) -> pd.DataFrame:
    """Return `video, frame, label, x1, y1, x2, y2`: one row per confident box on `picks`.

    A box's score is the sum over its classes, and its label is the best class, or else its video's.
    """
    rows = parse_detections(detections, videos).dropna(subset="score")
    rows = rows.merge(picks[["video", "frame"]].drop_duplicates())
    arrays = [rows[c].to_numpy() for c in (BOX_COLUMNS, "score")] + [
        rows["label"].fillna("").to_numpy()
    ]
    groups = rows.groupby(["video", "frame"]).indices.values()
    kept = [i for group in groups for i in group[find_confident_boxes(*(a[group] for a in arrays))]]
    rows = rows.iloc[kept].sort_values(["video", "frame"], kind="stable", ignore_index=True)
    frame_count = len(rows.drop_duplicates(["video", "frame"]))
    logger.info(
        f"Suggested boxes on {frame_count:,} of {format_count(len(picks), 'picked frame')}, from "
        f"the detections that score {MIN_SCORE} or more."
    )
    video_labels = rows["video"].map(videos.set_index("video")["label"])
    return rows.assign(label=rows["label"].fillna(video_labels))[
        ["video", "frame", "label", *BOX_COLUMNS]
    ]


def find_confident_boxes(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> list[int]:
    """Return the index of the best class of each box to suggest, among one frame's detections."""
    class_scores: dict[tuple, dict[str, float]] = {}
    best_indices: dict[tuple, int] = {}
    for index in np.argsort(-scores, kind="stable").tolist():
        box = tuple(boxes[index].tolist())
        best_indices.setdefault(box, index)
        class_scores.setdefault(box, {}).setdefault(labels[index], scores[index])
    kept: list[int] = []
    for box, index in best_indices.items():  # greedy non-maximum suppression
        is_confident = sum(class_scores[box].values()) >= MIN_SCORE
        if is_confident and not (compute_box_iou(boxes[kept], box) > _DUPLICATE_IOU).any():
            kept.append(index)
    return kept
