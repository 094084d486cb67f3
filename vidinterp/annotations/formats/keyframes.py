"""Tracks as keyframes that a tool interpolates, as in both CVAT and Label Studio.

Both tools export every imported keyframe as if it were drawn. So they import the drawn boxes, and
their interpolation is the suggestion. Where a suggested box has to be a keyframe, the hundredths
of its corners encode a checksum, which any move invalidates. If the annotator marks a video as
checked, every box that the tool displays on a picked frame is a label.
"""

import math
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from vidinterp.annotations import boxes as geometry
from vidinterp.annotations.boxes import BOX_COLUMNS, TrackSpan
from vidinterp.annotations.video_resolver import VideoResolver

# Reserved labels.
PICK_LABEL = "picked frame"
EMPTY_LABEL = "nothing here"
DEFAULT_LABEL = "actor"
_MIN_SUGGESTION_IOU = 0.1  # with the interpolated box of the track that it continues

type Box = Sequence[float]


class Keyframe(NamedTuple):
    frame: int
    box: Box
    is_drawn: bool


type KeyframeSpan = tuple[list[Keyframe], int | None]  # with the first absent frame, if any
type KeyframeTrack = tuple[str, list[KeyframeSpan]]  # with its label


class AnnotationTask(NamedTuple):
    """One video, prepared for a tool. Frames are relative to the start of the file."""

    video: str
    name: str  # of the video in the export
    path: str
    start: int
    stop: int
    tracks: list[KeyframeTrack]
    empty_frames: list[int]
    picks: list[int]
    labeled_frames: list[int]


def create_task(
    resolver: VideoResolver,
    video: str,
    tracks: pd.DataFrame,
    picks: Sequence[int] = (),
    suggestions: pd.DataFrame | None = None,
) -> AnnotationTask:
    """Convert one video's `tracks`. A pick before a span's first box gets it as a suggestion.

    Each of `suggestions` joins the track that it overlaps, or else is a track of one frame.
    """
    offset, frames = resolver.get_offset(video), tracks["frame"].to_numpy()
    boxes = np.column_stack([tracks[column].array for column in BOX_COLUMNS])
    frame_count = resolver.get_frame_count(video)
    frame_count = int(frame_count) if frame_count < np.inf else max([*frames, *picks]) + 1
    labels = [label if isinstance(label, str) else "" for label in tracks["label"].tolist()]
    if len(set(labels) - {""}) > 1:  # A tool's track has one label.
        tracks = tracks.assign(track=tracks["track"] + "\0" + labels)
    tracks_by_id: dict[object, KeyframeTrack] = {}
    is_covered = np.zeros(frame_count + 1, bool)
    track_spans = list(geometry.find_track_spans(tracks, frame_count))
    suggested: list[dict[int, Box]] = [{} for _ in track_spans]
    for index, frame, label, box in _match_suggestions(suggestions, tracks, track_spans):
        if index is not None:
            suggested[index][frame] = box
            continue
        end = frame + 1 + offset if frame + 1 < frame_count else None
        tracks_by_id[len(tracks_by_id)] = label, [([Keyframe(frame + offset, box, False)], end)]
    for (track, rows, start, stop), span_suggestions in zip(track_spans, suggested, strict=True):
        if earlier_picks := [pick for pick in picks if start <= pick < frames[rows[0]]]:
            span_suggestions.setdefault(min(earlier_picks), boxes[rows[0]].tolist())
        keyframes = [Keyframe(int(frames[i]) + offset, boxes[i].tolist(), True) for i in rows]
        keyframes += [Keyframe(f + offset, box, False) for f, box in span_suggestions.items()]
        label = sanitize_xml_text(labels[rows[0]] or DEFAULT_LABEL)
        _, spans = tracks_by_id.setdefault(track, (label, []))
        spans.append((sorted(keyframes), stop + offset if stop < frame_count else None))
        is_covered[start : stop + 1] = True
    # The tools cannot mark a track as absent before it starts, or twice in succession.
    empty_frames = frames[tracks["track"].isna().to_numpy() | ~is_covered[frames]]
    name, path = resolver.get_portable_name(video), resolver.get_path(video)
    frame_lists = ((np.unique(f) + offset).tolist() for f in (empty_frames, picks, frames))
    stop = offset + frame_count
    return AnnotationTask(video, name, path, offset, stop, [*tracks_by_id.values()], *frame_lists)


def list_label_names(tasks: Sequence[AnnotationTask], extra_names: Sequence[str] = ()) -> list[str]:
    """Return the classes to configure in a tool."""
    names = {*extra_names, *(label for task in tasks for label, _ in task.tracks)}
    return sorted(map(sanitize_xml_text, names - {PICK_LABEL, EMPTY_LABEL})) or [DEFAULT_LABEL]


def mark_suggestion(frame: int, box: Box) -> list[float]:
    """Shift `box` by about a pixel to mark it as a suggestion. `frame` is the tool's number."""
    x1, y1, x2, y2 = (round(corner, 2) for corner in box)
    left, top = math.floor(x1), math.floor(y1)
    pixels = [left, top, max(math.ceil(x2) - 1, left + 1), max(math.ceil(y2) - 1, top + 1)]
    checksum = zlib.crc32(str([int(frame), *pixels]).encode())
    return [pixel + (1 + checksum // 99**i % 99) / 100 for i, pixel in enumerate(pixels)]


def is_suggestion(frame: int, box: Box) -> bool:
    return all(abs(a - b) < 0.004 for a, b in zip(box, mark_suggestion(frame, box), strict=True))


def restore_suggestion(box: Box) -> list[float]:
    """Remove the checksum from an accepted box, so that a later export does not discard it."""
    return [*np.floor(box[:2]), *np.ceil(box[2:])]


def find_displayed_boxes(
    sequence: Sequence[tuple[int, Box, float]], frames: Iterable[int]
) -> dict[int, Box]:
    """Return the box that a tool displays on each of `frames` on which the track is visible.

    `sequence` has for each keyframe, in order, its frame, its box, and the frame from which the
    track is hidden until the next keyframe.
    """
    numbers, corners = np.array([k[0] for k in sequence]), np.array([k[1] for k in sequence])
    displayed = {}
    for frame in frames:
        if (count := int((numbers <= frame).sum())) and frame < sequence[count - 1][2]:
            displayed[frame] = geometry.interpolate_corners([frame], numbers, corners)[0].tolist()
    return displayed


def compute_enclosing_box(box: Box, degrees: float, pivot: Sequence[float]) -> Box:
    """Return the axis-aligned box around `box` after a clockwise rotation about `pivot`."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    corners = np.array([complex(x, y) for x in (x1, x2) for y in (y1, y2)])
    rotated = complex(*pivot) + (corners - complex(*pivot)) * np.exp(1j * np.radians(degrees))
    return rotated.real.min(), rotated.imag.min(), rotated.real.max(), rotated.imag.max()


def sanitize_xml_text(text: str) -> str:
    """Replace the characters that XML cannot hold, even escaped."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def _match_suggestions(
    suggestions: pd.DataFrame | None, tracks: pd.DataFrame, spans: list[TrackSpan]
) -> Iterator[tuple[int | None, int, str, Box]]:
    """Yield (index in `spans` or None, frame, label, box) for the frames that are not labeled."""
    if suggestions is None:
        return
    frames, boxes = tracks["frame"].to_numpy(), tracks[BOX_COLUMNS].to_numpy()
    for _, rows in suggestions[~suggestions["frame"].isin(frames)].groupby("frame"):
        frame, corners = int(rows["frame"].iloc[0]), rows[BOX_COLUMNS].to_numpy()
        labels, affinity = rows["label"].fillna(DEFAULT_LABEL), np.zeros((len(rows), len(spans)))
        for index, (_, indices, start, stop) in enumerate(spans):
            if start <= frame < stop:
                box = geometry.interpolate_corners([frame], frames[indices], boxes[indices])
                iou = geometry.compute_box_iou(corners, box)
                is_same_class = (labels == tracks["label"].iloc[indices[0]]).to_numpy()
                affinity[:, index] = (iou >= _MIN_SUGGESTION_IOU) * (iou + is_same_class)
        span_indices = dict(geometry.find_optimal_pairs(affinity))
        for row, label in enumerate(labels):
            yield span_indices.get(row), frame, sanitize_xml_text(label), corners[row].tolist()
