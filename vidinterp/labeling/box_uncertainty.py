"""Each frame's uncertainty from a detector's boxes, and the run that stores both.

Such a run is an uncertainty run whose records hold boxes instead of maps. Its table has a row for
every frame, with `seen` false where the detector did not see the frame.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.annotations.detections import DETECTION_COLUMNS, DETECTIONS_FILE
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.columns import is_in
from vidinterp.errors import InputError
from vidinterp.runs.job import execute_job
from vidinterp.runs.records import ManifestRow, Record
from vidinterp.runs.run import UncertaintyRun
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.parquet import write_parquet
from vidinterp.video.reader import open_video

_RECORD_KEYS = ("frames", "labels", "classes", "scores", "boxes")


class DetectionArrays(NamedTuple):
    """One video's rows of the detections table. A frame with nothing found has a row of NaN."""

    frames: np.ndarray  # int [n]
    labels: np.ndarray  # str [n], empty without a class
    scores: np.ndarray  # [n]
    boxes: np.ndarray  # [n, 4]


def find_best_rows(frame_ids: np.ndarray, scores: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the index of the row with the best class score, for each box of each frame."""
    hashes = np.zeros(len(scores), np.uint64)  # Hashing is ten times as fast as sorting the rows.
    for column in (frame_ids, *boxes.T):
        hashes = pd.util.hash_array(hashes ^ np.add(column, 0.0, dtype=float).view(np.uint64))
    box_ids, best_scores = pd.factorize(hashes)[0], np.zeros(len(scores))
    np.fmax.at(best_scores, box_ids, scores)
    rows = np.flatnonzero(scores == best_scores[box_ids])
    return rows[np.unique(box_ids[rows], return_index=True)[1]]


def compute_box_uncertainty(
    frame_ids: np.ndarray, scores: np.ndarray, boxes: np.ndarray, frame_count: int
) -> np.ndarray:
    """Return each frame's largest binary entropy of a box's best class score, or NaN for none."""
    rows = find_best_rows(frame_ids, scores, boxes)
    p, uncertainty = scores[rows].astype(float), np.full(frame_count, np.nan)
    np.fmax.at(uncertainty, frame_ids[rows], np.log(p**-p * (1 - p) ** (p - 1)))
    return uncertainty


def score_detections(detections: pd.DataFrame) -> pd.DataFrame:
    """Return `video, frame, uncertainty` for the frames that `detections` has a row for."""
    frame_ids = detections.groupby(["video", "frame"], sort=False).ngroup().to_numpy()
    first_rows = np.unique(frame_ids, return_index=True)[1]
    frames = detections.filter(["video", "frame", "split"]).iloc[first_rows]
    scores, boxes = detections["score"].to_numpy(), detections[BOX_COLUMNS].to_numpy()
    uncertainty = compute_box_uncertainty(frame_ids, scores, boxes, len(frames))
    return frames.reset_index(drop=True).assign(uncertainty=uncertainty)


def create_record(detections: DetectionArrays, frame_count: int) -> Record:
    """Return a video's record. `detections` has a row for each frame that the detector saw."""
    frames, labels, scores, boxes = detections
    uncertainty = compute_box_uncertainty(frames, scores, boxes, frame_count)
    is_seen = np.bincount(frames, minlength=frame_count) > 0
    label_indices, names = pd.factorize(labels)
    arrays = {"frames": frames.astype(np.int32), "scores": scores.astype(np.float32)}
    arrays |= {"labels": label_indices.astype(np.int32), "classes": names.astype(str)}
    rows = {"frame": np.arange(frame_count), "uncertainty": uncertainty, "seen": is_seen}
    return Record(rows, arrays | {"boxes": boxes.astype(np.float32)}, is_compressed=False)


def has_boxes(run: UncertaintyRun) -> bool:
    """Return whether the records of `run` hold boxes instead of maps."""
    return run.settings.get("output") == "boxes"


def load_detection_arrays(run: UncertaintyRun, video_id: str) -> DetectionArrays:
    arrays = run.load_arrays(video_id)
    labels = arrays["classes"].astype(object)[arrays["labels"]]
    return DetectionArrays(arrays["frames"], labels, arrays["scores"], arrays["boxes"])


def load_detections(run: UncertaintyRun, video_ids: Iterable[str]) -> pd.DataFrame:
    """Return the detections table of `video_ids`, from the records of a run that has boxes."""
    return _concatenate_records({video_id: run.load_arrays(video_id) for video_id in video_ids})


def _concatenate_records(records: Mapping[str, Mapping[str, np.ndarray]]) -> pd.DataFrame:
    """Return the detections table of the arrays from `create_record`, by video id."""
    if not records:
        return pd.DataFrame(columns=DETECTION_COLUMNS)
    parts = {key: [arrays[key] for arrays in records.values()] for key in _RECORD_KEYS}
    frames, labels, classes, scores, boxes = map(np.concatenate, parts.values())
    row_counts, class_counts = (list(map(len, parts[key])) for key in ("frames", "classes"))
    class_offsets = np.repeat(np.cumsum(class_counts) - class_counts, row_counts)
    label = pd.Series(classes, dtype="str").replace("", None).array.take(labels + class_offsets)
    table = pd.DataFrame(np.column_stack([scores, boxes]), None, ["score", *BOX_COLUMNS], float)
    videos = pd.array(list(records), "str").repeat(row_counts)
    return table.assign(video=videos, frame=frames.astype(int), label=label)[DETECTION_COLUMNS]


def load_best_boxes(run: UncertaintyRun, video_id: str, max_count: int = 10) -> pd.DataFrame:
    """Return the `max_count` best boxes of each frame, with their best class and score as text."""
    table = load_detections(run, [video_id]).dropna(subset="score")
    arrays = (table[columns].to_numpy() for columns in ("frame", "score", BOX_COLUMNS))
    table = table.iloc[find_best_rows(*arrays)].sort_values(["frame", "score"])
    table = table.groupby("frame").tail(max_count)
    texts = map("{} {:.2f}".format, table["label"].fillna(""), table["score"])
    return table.assign(label=[text.strip() for text in texts])


def execute_box_job(
    directory: Path,
    settings: Mapping[str, Any],
    manifest: pd.DataFrame,
    load: Callable[[ManifestRow], Iterable[Any]],
    compute: Callable[[ManifestRow, Iterator[Any]], Record],
    **options: Any,
) -> tuple[UncertaintyRun, pd.DataFrame]:
    """Call `execute_job` with `options`, and then store and return the run's detections table."""
    computed: dict[str, Mapping[str, np.ndarray]] = {}  # These need not be read back.

    def compute_record(row: ManifestRow, inputs: Iterator[Any]) -> Record:
        (directory / DETECTIONS_FILE).unlink(missing_ok=True)  # An interrupted run must have none.
        computed[row["video"]] = (record := compute(row, inputs)).arrays
        return record

    settings = {**settings, "output": "boxes"}
    info = {"model": settings["detector"], **options.pop("info", {})}
    execute_job(
        directory, "uncertainty", settings, manifest, load, compute_record, info=info, **options
    )
    run = UncertaintyRun(directory)
    table = _concatenate_records({v: computed.get(v) or run.load_arrays(v) for v in run.finished})
    if "split" in run.videos:  # So that a selection from the table alone omits the test videos.
        table["split"] = table["video"].map(run.videos.set_index("video")["split"])
    write_parquet(table, directory / DETECTIONS_FILE)
    return run, table


def store_detections(
    table: pd.DataFrame,
    manifest: pd.DataFrame,
    selected_videos: pd.DataFrame,
    directory: Path,
    prune: bool,
) -> UncertaintyRun:
    """Store the parsed detections `table` as a run over `selected_videos`."""
    indices_by_video, ids = table.groupby("video").indices, selected_videos["video"]
    unseen_ids = ids[~is_in(ids, indices_by_video.keys())].tolist()
    if len(unseen_ids) == len(ids):
        raise InputError(
            f"The detections have no frame of the selected videos, such as {unseen_ids[0]!r}. "
            "Run the detector on them, or pass another split."
        )
    if unseen_ids:
        count = format_count(len(unseen_ids), "video")
        logger.warning(f"The detections have no frame of {count}, such as {unseen_ids[0]!r}.")
    label_indices, names = pd.factorize(table["label"].fillna(""))
    arrays = [table[columns].to_numpy() for columns in ("frame", "score", BOX_COLUMNS)]
    arrays.insert(1, names.to_numpy()[label_indices])
    resolver = VideoResolver(manifest)

    def load_frame_count(row: ManifestRow) -> Iterator[int]:
        metadata = resolver.get_metadata(row["video"])
        yield len(metadata.frames if metadata else open_video(row))  # A missing file raises.

    def compute_record(row: ManifestRow, frame_counts: Iterator[int]) -> Record:
        indices = indices_by_video.get(row["video"], [])
        return create_record(DetectionArrays(*(a[indices] for a in arrays)), next(frame_counts))

    # A stored result is valid only for the same rows. Task hashes include `mask_digest`.
    row_hashes = pd.util.hash_pandas_object(table, index=False).to_numpy()
    video_hashes = (row_hashes[indices_by_video.get(video, [])] for video in manifest["video"])
    digests = [hashlib.sha256(hashes.tobytes()).hexdigest()[:16] for hashes in video_hashes]
    return execute_box_job(
        directory,
        {"detector": "detections table"},
        manifest.assign(mask_digest=digests),
        load_frame_count,
        compute_record,
        subset=selected_videos,
        prune=prune,
    )[0]
