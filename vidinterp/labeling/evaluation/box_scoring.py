"""Scoring a detector, or its detections table, against the true boxes of a set of videos."""

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.annotations.formats.keyframes import DEFAULT_LABEL
from vidinterp.annotations.tracks import resolve_classes
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.class_lists import normalize_class_name
from vidinterp.errors import InputError
from vidinterp.labeling.evaluation import pixel_counts
from vidinterp.labeling.evaluation.detections import assign_box_ids, score_detections
from vidinterp.labeling.evaluation.measures import BoxScores
from vidinterp.models.detectors.detections import FOREGROUND_THRESHOLD, iter_detections
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger, track_progress
from vidinterp.video.container import MAX_FRAMES
from vidinterp.video.reader import open_video


def score_boxes(detector: object, videos: pd.DataFrame, truth: pd.DataFrame) -> BoxScores:
    """Score a detector or a parsed detections table."""
    classes = get_classes(detector)
    truth = _index_frames(_assign_classes(truth, videos, classes), videos)
    if isinstance(detector, pd.DataFrame):
        _warn_of_unseen_frames(detector, truth, videos)
        detections = index_detections(detector, videos)
        foreground = pixel_counts.select_foreground_boxes(detections)
        counts = pixel_counts.count_box_pixels(foreground, truth, _read_frame_sizes(videos))
    else:
        table, counts = _run_detector(detector, videos, truth)
        detections = table.assign(box=assign_box_ids(table))
    rankings, actors = score_detections(detections, truth)
    frames = truth[["video", "step", "label"]].drop_duplicates(ignore_index=True)
    actors = actors if classes else actors.assign(is_correct=np.nan)
    return BoxScores(frames.join(counts, "step"), actors, rankings)


def get_classes(detector: object) -> list[str]:
    """Return the class names of a detector or of a detections table."""
    if isinstance(detector, pd.DataFrame):
        return detector["label"].dropna().unique().tolist()
    return list(getattr(detector, "classes", []))


def drop_actor_class(
    table: pd.DataFrame, videos: pd.DataFrame, truth: pd.DataFrame
) -> pd.DataFrame:
    """Remove the only class of `table`, such as person, if `truth` has several other ones."""
    if len(classes := get_classes(table)) != 1:
        return table
    labels = resolve_classes(truth, videos).fillna(DEFAULT_LABEL)
    true_classes = set(map(normalize_class_name, labels.unique()))
    if len(true_classes) == 1 or normalize_class_name(classes[0]) in true_classes:
        return table
    logger.warning(
        f"The detections have only the class {classes[0]!r}, which is none of the truth's "
        f"{len(true_classes):,}. They are scored as actors of any class."
    )
    return table.assign(label=None)


def index_detections(table: pd.DataFrame, videos: pd.DataFrame) -> pd.DataFrame:
    """Return the boxes of a parsed detections table, as `score_detections` takes them."""
    class_indices = pd.factorize(table["label"])[0]  # in the order of `get_classes`
    rows = table.assign(class_index=class_indices, track=table.get("track", np.nan))
    rows = rows[rows["score"].notna()]
    if 0 < rows["label"].count() < len(rows):
        _raise_for_row(rows[rows["label"].isna()], "has no label, but other boxes have one")
    tracked = rows[rows["track"].notna()]
    if len(repeated := tracked[tracked.duplicated(["video", "frame", "track", "class_index"])]):
        _raise_for_row(repeated, f"repeats the track {repeated['track'].iloc[0]!r} in one class")
    rows = _index_frames(rows.assign(class_index=rows["class_index"].clip(lower=0)), videos)
    return rows.assign(box=assign_box_ids(rows))


def _raise_for_row(rows: pd.DataFrame, problem: str) -> None:
    video, frame = rows.iloc[0][["video", "frame"]]
    raise InputError(
        f"In the detections, a box on frame {frame} of {video!r} {problem}. Correct its row, or "
        "remove that column."
    )


def _index_frames(rows: pd.DataFrame, videos: pd.DataFrame) -> pd.DataFrame:
    """Replace `video` with its index in `videos`, and add `step`, with a gap between videos."""
    codes, ids = pd.factorize(rows["video"])
    indices = pd.Index(videos["video"]).get_indexer(ids)[codes]
    steps = indices * (MAX_FRAMES + 1) + rows["frame"].to_numpy()
    return rows.assign(video=indices, step=steps).reset_index(drop=True)


def _read_frame_sizes(videos: pd.DataFrame) -> np.ndarray:
    """Return each video's width and height, which are unlimited if it cannot be opened."""
    sizes = VideoResolver(videos).get_frame_sizes(videos["video"])
    if missing := videos["path"][np.isnan(sizes[:, 0])].tolist():
        logger.warning(
            f"Cannot open {format_count(len(missing), 'video')}, such as {missing[0]}. Their "
            "boxes are not checked against the frame, nor clipped to it for mask IoU and hit rates."
        )
    return np.nan_to_num(sizes, nan=np.iinfo(np.int32).max)


def _warn_of_unseen_frames(table: pd.DataFrame, truth: pd.DataFrame, videos: pd.DataFrame) -> None:
    annotated = truth.drop_duplicates("step")
    seen_steps = _index_frames(table[["video", "frame"]], videos)["step"]
    if len(unseen := annotated[~annotated["step"].isin(seen_steps)]):
        index, frame = unseen.iloc[0][["video", "frame"]]
        logger.warning(
            f"The detections have no row for {len(unseen):,} of "
            f"{format_count(len(annotated), 'annotated frame')}, such as frame {frame} of "
            f"{videos['video'].iloc[index]!r}. Their actors count as missed."
        )


def _run_detector(
    detector: object, videos: pd.DataFrame, truth: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row for each box and class, and the pixel counts of the maps by annotated `step`."""
    true_boxes, true_steps = truth[BOX_COLUMNS].to_numpy(), truth["step"].to_numpy()
    true_rows, tables, counts = truth.groupby(["video", "frame"]).indices, [], {}
    for index, row in enumerate(track_progress(videos.to_dict("records"), "Evaluating", "video")):
        outputs = []
        for frame, output in enumerate(iter_detections(detector, open_video(row))):
            outputs.append((np.full(len(output.boxes), frame), output.boxes, output.scores))
            if (rows := true_rows.get((index, frame))) is not None:
                filled = pixel_counts.rasterize_boxes(true_boxes[rows], output.probability.shape)
                mask = output.probability > FOREGROUND_THRESHOLD
                counts[true_steps[rows[0]]] = pixel_counts.count_pixels(mask, filled)
        frames, boxes, scores = map(np.concatenate, zip(*outputs, strict=True))
        i, k = np.indices(scores.shape).reshape(2, -1)
        table = pd.DataFrame(boxes[i], columns=BOX_COLUMNS).assign(class_index=k, track=np.nan)
        tables.append(table.assign(video=row["video"], frame=frames[i], score=scores[i, k]))
    count_table = pd.DataFrame(counts.values(), list(counts), ["intersection", "union"])
    return _index_frames(pd.concat(tables), videos).astype({"score": float}), count_table


def _assign_classes(boxes: pd.DataFrame, videos: pd.DataFrame, classes: list[str]) -> pd.DataFrame:
    """Fill in `label` and add `class_index`. Labels outside `classes` get the following indices."""
    labels = resolve_classes(boxes, videos).fillna(DEFAULT_LABEL)
    if not classes:
        return boxes.assign(label=labels, class_index=0)
    normalized = {normalize_class_name(name): name for name in classes}
    unmatched = set(labels.unique()) - set(classes)
    labels = labels.replace({n: normalized.get(normalize_class_name(n), n) for n in unmatched})
    unknown = sorted(set(labels.unique()) - set(classes))
    if len(unknown) == labels.nunique():
        raise InputError(
            f"The truth's classes, such as {unknown[0]!r}, are none of the detector's, such as "
            f"{classes[0]!r}. Use the truth's class names. To ignore the class, evaluate a "
            "detections table of the actors' boxes alone (detect --keep), without labels."
        )
    if unknown:
        logger.warning(f"The detector lacks {len(unknown)} of the classes, such as {unknown[0]!r}.")
    indices = {name: index for index, name in enumerate([*classes, *unknown])}
    return boxes.assign(label=labels, class_index=labels.map(indices))
