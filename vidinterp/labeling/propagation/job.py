"""Propagation over many videos, as a resumable job on a run directory."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.annotations.labels import Labels, MaskLabels
from vidinterp.annotations.mask_png import VOID_ID
from vidinterp.data.columns import is_in
from vidinterp.errors import InputError
from vidinterp.labeling.propagation.boxes import track_boxes
from vidinterp.labeling.propagation.fusion import FUSION_VERSION
from vidinterp.labeling.propagation.masks import segment_tracks, track_masks
from vidinterp.models.sam2.tracker import Tracker
from vidinterp.runs.base import VIDEOS_FILE, Run
from vidinterp.runs.job import execute_job
from vidinterp.runs.records import ManifestRow, Record
from vidinterp.utils.files import PathLike, compute_short_hash, resolve_path
from vidinterp.video.reader import Video, open_video

RESULT_COLUMNS = [*BOX_COLUMNS, "confidence"]

type RecordFunction = Callable[[pd.DataFrame, Video, Tracker], Record]


def get_propagation_settings(tracker: Tracker) -> dict[str, Any]:
    """Return the settings of propagated labels, which runs, detectors and studies store."""
    return {**tracker.settings, "fusion": FUSION_VERSION}


@contextmanager
def open_propagation_run(
    labels: Labels,
    manifest: pd.DataFrame,
    tracker: Tracker,
    output: str,
    run_directory: PathLike | None,
) -> Iterator[Run]:
    """Yield the finished run of `output`, "boxes" or "masks". Without a directory it is temporary.

    A video is propagated again only if its labels or its content have changed.
    """
    tables = dict(iter(labels.table.groupby("video")))
    contents = labels.compute_content_table().groupby("video")
    digests = {
        name: compute_short_hash(rows.drop(columns="video").to_csv(index=False))
        for name, rows in contents
    }
    videos = manifest[is_in(manifest["video"], tables)]
    videos = videos.assign(mask_digest=videos["video"].map(digests))
    settings = {"output": output, **get_propagation_settings(tracker)}
    create_record = _create_box_record if output == "boxes" else _create_mask_record

    def compute_record(row: ManifestRow, inputs: Iterator[Video]) -> Record:
        return create_record(tables[row["video"]], next(inputs), tracker)

    with TemporaryDirectory() as temporary_directory:
        directory = resolve_path(run_directory or temporary_directory)
        listed = videos
        if (directory / VIDEOS_FILE).is_file():  # The results of other videos are kept.
            listed = pd.concat([videos, Run(directory).videos]).drop_duplicates("video")
        execute_job(
            directory,
            "propagation",
            settings,
            listed,
            lambda row: [open_video(row)],
            compute_record,
            subset=videos,
        )
        run = Run(directory)
        for video_id, cause in run.failures.itertuples(index=False):
            if video_id in tables:
                raise InputError(f"Cannot propagate the labels of {video_id!r}: {cause}")
        yield run


def read_run_masks(run: Run, video_id: str) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each frame's index and uint8 object ids [height, width]."""
    arrays = run.load_arrays(video_id)
    for frame, png in enumerate(np.split(arrays["png"], arrays["png_stops"][:-1])):
        yield frame, np.asarray(Image.open(io.BytesIO(png.tobytes())))


def assign_object_ids(tracks: pd.DataFrame) -> pd.Series:
    """Return the object id of each row of one video's `tracks`, or NaN for a row without a track.

    Tracks that are all named 1 to 254 keep their numbers. Others count from 1, by first appearance.
    """
    names = tracks["track"].dropna().unique().tolist()
    if len(names) >= VOID_ID:
        raise InputError(f"it has {len(names):,} tracks, and a mask holds {VOID_ID - 1} objects.")
    ids = {str(number): number for number in range(1, VOID_ID)}
    if not ids.keys() >= set(names):
        ids = {name: number for number, name in enumerate(names, 1)}
    return tracks["track"].map(ids).astype(float)


def _create_box_record(tracks: pd.DataFrame, video: Video, tracker: Tracker) -> Record:
    table = track_boxes(tracks, video, tracker)
    columns = {name: table[name].to_numpy() for name in ("frame", *RESULT_COLUMNS)}
    return Record(columns | {"track": table["track"].to_numpy(str)}, {})


def _create_mask_record(labels: pd.DataFrame, video: Video, tracker: Tracker) -> Record:
    if "mask" in labels:
        (paths,) = MaskLabels(labels).get_mask_paths().values()
        masks = track_masks(video, paths, tracker)
    else:
        masks = segment_tracks(labels.assign(track=assign_object_ids(labels)), video, tracker)
    buffer, stops, confidences = io.BytesIO(), [], []
    for _, mask, confidence in masks:
        Image.fromarray(mask).save(buffer, "PNG", compress_level=3)
        stops.append(buffer.tell())
        confidences.append(confidence)
    arrays: dict[str, np.ndarray] = {
        "png": np.frombuffer(buffer.getbuffer(), np.uint8),
        "png_stops": np.array(stops),
    }
    return Record({"frame": np.arange(len(video)), "confidence": np.array(confidences)}, arrays)
