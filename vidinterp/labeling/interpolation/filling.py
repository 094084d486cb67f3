"""`fill_tracks` and `fill_masks`: a label on every frame, by any of the methods."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.annotations.formats.sources import TracksSource
from vidinterp.annotations.labels import BoxLabels, Labels, MaskLabels, detect_label_type
from vidinterp.annotations.masks import drop_filled_masks, list_masks, write_masks
from vidinterp.annotations.tracks import parse_tracks
from vidinterp.data.columns import is_in
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.tables import TableSource, get_source_name
from vidinterp.errors import InputError
from vidinterp.labeling.interpolation.box_flow import propagate_boxes
from vidinterp.labeling.interpolation.linear import interpolate_boxes
from vidinterp.labeling.interpolation.mask_flow import interpolate_masks
from vidinterp.labeling.mgw import DEFAULT_SIGMA, WEIGHTS, compute_tracked_weights, mgw_weights
from vidinterp.labeling.propagation.job import RESULT_COLUMNS, open_propagation_run, read_run_masks
from vidinterp.models.sam2.tracker import Tracker, load_tracker
from vidinterp.utils.concurrency import map_concurrently
from vidinterp.utils.files import PathLike, check_empty_directory, resolve_path
from vidinterp.utils.validation import check_choice, check_range
from vidinterp.video.reader import Video, count_frames, open_video

FILL_METHODS = ("flow", "linear", "sam2")


def fill_tracks(
    labels: TracksSource,
    videos: TableSource,
    method: str = "flow",
    sigma: float = DEFAULT_SIGMA,
    *,
    weight: str = "gaussian",
    checkpoint: PathLike | None = None,
    size: int | None = None,
    device: Any = None,
    run: PathLike | None = None,
) -> pd.DataFrame:
    """Fill in the drawn boxes on every frame that their track is on, with a loss weight for each.

    Args:
        labels: Anything that `read_tracks` reads.
        videos: The manifest.
        method: "flow" moves the boxes along the optical flow. "linear" interpolates their corners,
            and decodes no frame. "sam2" follows each object with SAM 2.
        sigma: The MGW width in frames. 0 weights only the labeled frames, and `inf` all equally.
        weight: "gaussian" for `mgw_weights`, or with "sam2", "confidence" for the lowest
            confidence of the frame's objects. Either is 0 where SAM 2 has lost an object.
        checkpoint: For "sam2", a Hugging Face id or a directory. The default is
            facebook/sam2.1-hiera-tiny, which downloads on first use.
        size: For "sam2", the side to which frames are scaled, a multiple of 32. The default is
            512, or 768 for a video with more than 512 × 512 pixels.
        device: Where SAM 2 runs. The default is a GPU if there is one.
        run: For "sam2", a run directory that keeps each video's result, and that several workers
            can share. Without it, a rerun resumes from the feature cache alone.

    Returns:
        The tracks table with more columns. `drawn` marks the rows of `labels`, which alone count
        when the table is used as labels. `weight` is that of the row's frame. "sam2" adds
        `confidence`, an estimate of the box's IoU. It is 0 in a row without a box, where the
        object is hidden or lost.

    Raises:
        InputError: If a parameter or `labels` are invalid, one of their videos cannot be read, or
            `checkpoint` cannot be loaded.

    Example:
        >>> dense_tracks = vi.fill_tracks("labels.csv", "manifest.csv", method="linear")
    """
    check_range(sigma, "sigma", 0)
    check_choice(method, "method", FILL_METHODS)
    confidence = None if check_choice(weight, "weight", WEIGHTS) == "gaussian" else weight
    options = {"checkpoint": checkpoint, "size": size, "device": device}
    _check_sam2_options(method, **options, run=run, weight=confidence)
    manifest = parse_manifest(videos)
    tracks = parse_tracks(labels, manifest)
    tracker = load_tracker(checkpoint, size, device) if method == "sam2" else None
    return fill_boxes(tracks, manifest, method, sigma, tracker, run, weight)


def fill_boxes(
    tracks: pd.DataFrame,
    videos: pd.DataFrame,
    method: str,
    sigma: float,
    tracker: Tracker | None = None,
    run_directory: PathLike | None = None,
    weight: str = "gaussian",
) -> pd.DataFrame:
    """Return the result of `fill_tracks` for parsed `tracks` and `videos`."""
    check_choice(method, "method", FILL_METHODS)
    video_rows, results = videos.set_index("video", drop=False), {}
    count_frames(video_rows.loc[tracks["video"].unique()])
    absent_rows = tracks[tracks["x1"].isna()].assign(drawn=True, weight=1.0)
    if method == "sam2":
        absent_rows["confidence"] = 1.0
        labels, tracker = BoxLabels(tracks), tracker or load_tracker()
        with open_propagation_run(labels, videos, tracker, "boxes", run_directory) as run:
            results = dict(iter(run.table.groupby("video")))

    def fill_video(group: tuple[str, pd.DataFrame]) -> pd.DataFrame:
        video_id, rows = group
        video = open_video(video_rows.loc[video_id])
        is_flow = method == "flow"
        boxes = propagate_boxes(rows, video) if is_flow else interpolate_boxes(rows, len(video))
        weights = mgw_weights(len(video), rows["frame"].to_numpy(), sigma)
        if video_id in results:
            boxes[RESULT_COLUMNS] = results[video_id][RESULT_COLUMNS].to_numpy(float)
            scores = boxes["frame"], boxes["confidence"]
            weights = compute_tracked_weights(weights, rows["frame"].to_numpy(), *scores, weight)
        return boxes.assign(video=video_id, weight=weights[boxes["frame"]])

    filled = map_concurrently(fill_video, [*tracks.groupby("video")], "Filling boxes")
    return pd.concat([absent_rows, *filled]).sort_values(["video", "frame"], ignore_index=True)


def fill_masks(
    labels: TracksSource,
    videos: TableSource,
    out: PathLike,
    method: str = "flow",
    *,
    checkpoint: PathLike | None = None,
    size: int | None = None,
    device: Any = None,
    run: PathLike | None = None,
) -> pd.DataFrame:
    """Write a mask for every frame of the videos that have drawn masks, or drawn boxes.

    Args:
        labels: Anything that `read_masks` reads or, with "sam2", that `read_tracks` reads.
        videos: The manifest.
        out: A new or empty directory, which gets a subdirectory of PNGs per video.
        method: "flow" moves the masks along the optical flow. "sam2" follows them with SAM 2.
        checkpoint: As in `fill_tracks`.
        size: As in `fill_tracks`.
        device: As in `fill_tracks`.
        run: As in `fill_tracks`. It must be outside `out`.

    Returns:
        The masks table of `out`. When it is used as labels, only drawn and edited masks count.
        "sam2" adds `confidence`, the lowest among the frame's objects. It is NaN for an unlabeled
        frame on which no object is tracked.

    Raises:
        InputError: If a parameter is invalid, `labels` has no label of `videos`, a file is
            unreadable or `out` is not empty.

    Example:
        >>> masks = vi.fill_masks("drawn", "manifest.csv", "filled")
    """
    check_choice(method, "method", ("flow", "sam2"))
    _check_sam2_options(method, checkpoint=checkpoint, size=size, device=device, run=run)
    manifest, directory = parse_manifest(videos), resolve_path(out)
    drawn: Labels
    if method == "sam2" and detect_label_type(labels) is BoxLabels:
        drawn = BoxLabels(parse_tracks(labels, manifest))
    else:
        drawn = MaskLabels(drop_filled_masks(list_masks(labels, manifest)))
    if drawn.table.empty:
        source = get_source_name(labels)
        raise InputError(f"{source} has no drawn {drawn.noun} of any of these videos.")
    labeled_videos = manifest[is_in(manifest["video"], drawn.table["video"])]
    paths = drawn.get_mask_paths()

    def interpolate_video(video_id: str, video: Video) -> Iterator[tuple[int, np.ndarray]]:
        return interpolate_masks(video, paths[video_id])

    def read_video(video_id: str, _: Video) -> Iterator[tuple[int, np.ndarray]]:
        return read_run_masks(results, video_id)

    if method == "flow":
        write_masks(directory, labeled_videos, interpolate_video, paths, is_interpolated=True)
        return list_masks(directory, manifest)
    check_empty_directory(directory)
    if run and resolve_path(run).resolve().is_relative_to(directory.resolve()):
        raise InputError(f"run={str(run)!r} is inside out={str(out)!r}. Use separate directories.")
    count_frames(labeled_videos)
    tracker = load_tracker(checkpoint, size, device)
    with open_propagation_run(drawn, manifest, tracker, "masks", run) as results:
        write_masks(directory, labeled_videos, read_video, paths, is_interpolated=True)
        confidence = results.table[["video", "frame", "confidence"]]
    return list_masks(directory, manifest).merge(confidence)


def _check_sam2_options(method: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and method != "sam2":
            raise InputError(f"{name}={value!r} needs method='sam2', got method={method!r}.")
