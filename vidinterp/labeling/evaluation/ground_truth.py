"""Reading and validation of the dense ground truth of an evaluation or a study."""

import numpy as np
import pandas as pd

from vidinterp.annotations.formats.sources import TracksSource
from vidinterp.annotations.labels import BoxLabels, Labels, MaskLabels, read_labels
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.columns import is_in
from vidinterp.data.tables import get_source_name
from vidinterp.errors import InputError
from vidinterp.utils.formatting import format_count

_MAX_SHORT_RUN_FRAMES = 7
_MIN_TRACK_RUNS = 4


def read_truth(source: TracksSource, manifest: pd.DataFrame, *splits: pd.DataFrame) -> list[Labels]:
    """Parse `source` once, and return the validated boxes or masks of each of `splits`."""
    labels = read_labels(source, manifest, dense=True, validated_videos=pd.concat(splits)["video"])
    select_truth = select_true_masks if isinstance(labels, MaskLabels) else _select_true_boxes
    return [select_truth(labels, videos, get_source_name(source)) for videos in splits]


def select_true_masks(masks: Labels, videos: pd.DataFrame, source_name: str) -> Labels:
    """Return the `masks` of `videos`. Raise InputError if a video has none."""
    if missing := videos["video"][~is_in(videos["video"], masks.table["video"])].tolist():
        raise InputError(
            f"{source_name} has no masks for {format_count(len(missing), 'video')} to evaluate, "
            f"such as {missing[0]!r}. Add them, or select another split."
        )
    return masks.select_videos(videos["video"])


def _select_true_boxes(labels: Labels, videos: pd.DataFrame, source_name: str) -> Labels:
    """Return the boxes of `videos`. Raise InputError if they are sparse or a video has no row."""
    tracks = labels.select_videos(ids := videos["video"]).get_tracks()
    if tracks["x1"].isna().all():
        raise InputError(
            f"{source_name} has no box in the videos to evaluate, such as {ids.iloc[0]!r}. "
            "Pass their true tracks, or select another split."
        )
    if missing := ids[~is_in(ids, tracks["video"])].tolist():
        raise InputError(
            f"{source_name} has no row for {len(missing):,} of {format_count(len(ids), 'video')}, "
            f"such as {missing[0]!r}. Add their boxes, correct their names, or remove them from "
            "the manifest. For a video without an actor, add one row with a frame and no box."
        )
    _validate_density(tracks, VideoResolver(videos), source_name)
    return BoxLabels(tracks.dropna(subset="x1"))


def _validate_density(tracks: pd.DataFrame, resolver: VideoResolver, source_name: str) -> None:
    """Raise InputError if a video or a track was annotated on only a sample of its frames."""
    frames, has_box = tracks["frame"].to_numpy(), tracks["x1"].notna().to_numpy()
    track_indices = pd.factorize(tracks["track"])[0]
    for video, rows in tracks.groupby("video", sort=False).indices.items():
        groups = [(rows, 1, _MAX_SHORT_RUN_FRAMES)]
        for index in np.unique(track_indices[rows[has_box[rows]]]):
            groups.append((rows[np.isin(track_indices[rows], [index, -1])], _MIN_TRACK_RUNS, 1))
        for group, min_run_count, max_run_frames in groups:
            box_frames = np.unique(frames[group[has_box[group]]])
            known_frames, limits = np.append(frames[group], -1), (min_run_count, max_run_frames)
            if _find_sampled_frame(box_frames, known_frames, *limits) is None:
                continue  # The video's end can only close a run, so the file need not be opened.
            known_frames = np.append(known_frames, resolver.get_frame_count(str(video)))
            if (frame := _find_sampled_frame(box_frames, known_frames, *limits)) is not None:
                raise InputError(
                    f"{source_name} is sparse: in {video!r}, the box on frame {frame} is next to "
                    "frames without one, which would count as having no actor. Put a box on "
                    "every frame (fill_tracks interpolates keyframes). Where the actor is "
                    "absent, add a row without a box on each side of its appearance."
                )


def _find_sampled_frame(
    box_frames: np.ndarray, known_frames: np.ndarray, min_run_count: int, max_run_frames: int
) -> int | None:
    """Return a frame of a short open run if most of `box_frames` are in such runs, else None.

    A run of consecutive `box_frames` is open if a neighboring frame is not in `known_frames`.
    One open run is short at 1 frame, two at 3 frames, and so on up to `max_run_frames`.
    """
    firsts = box_frames[np.diff(box_frames, prepend=-2) > 1]
    lasts = box_frames[np.diff(box_frames, append=np.inf) > 1]
    is_open = ~np.isin(firsts - 1, known_frames) | ~np.isin(lasts + 1, known_frames)
    lengths = lasts - firsts + 1
    is_short = is_open & (lengths <= min(2 * is_open.sum() - 1, max_run_frames))
    is_sampled = is_open.sum() >= min_run_count and 2 * lengths[is_short].sum() > len(box_frames)
    return int(firsts[is_short][0]) if is_sampled else None
