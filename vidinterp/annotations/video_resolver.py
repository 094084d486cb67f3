"""Resolution of the video names and frame indices in annotations against a manifest's files."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import drop_tracks_without_boxes
from vidinterp.annotations.video_matcher import VideoMatcher, create_video_slug
from vidinterp.data.columns import is_in, validate_rows
from vidinterp.errors import InputError
from vidinterp.utils.concurrency import map_concurrently
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.video.container import MAX_FRAMES
from vidinterp.video.reader import Video, open_video
from vidinterp.video.rgb_conversion import DisplayGeometry


class NoMatchingVideosError(InputError):
    """The annotations refer to none of the manifest's videos."""


class VideoMetadata(NamedTuple):
    """The properties of a video file that annotations need, without its packet index."""

    width: int
    height: int
    fps: float
    times: np.ndarray
    geometry: DisplayGeometry
    first_timestamp_seconds: float
    frames: range  # of the file that belong to this video, which may be a segment


_shared_metadata = ContextVar[dict[str, VideoMetadata]]("shared_metadata")


@contextmanager
def share_video_metadata() -> Iterator[None]:
    """Make the resolvers that the block creates open each video once."""
    token = _shared_metadata.set({})
    try:
        yield
    finally:
        _shared_metadata.reset(token)


class VideoResolver(VideoMatcher):
    """A matcher that also opens the videos: all if `strict`, and else `validated_videos`."""

    def __init__(
        self, videos: pd.DataFrame | None, strict: bool = True, validated_videos: Iterable[str] = ()
    ) -> None:
        super().__init__(videos, strict=strict)
        self._validated_videos = set(self._rows if strict else validated_videos)
        self._metadata = _shared_metadata.get({})

    def get_metadata(self, video: str) -> VideoMetadata | None:
        """Return the cached metadata of `video`, or None if its file does not exist."""
        path, key = self.get_path(video), self._get_cache_key(video)
        if key not in self._metadata and self.has_manifest and Path(path).exists():
            file = Video(path)
            segment = open_video(self.get_row(video)) if self.is_segment(video) else file
            properties = file.width, file.height, file.fps, file.times, file.geometry
            frames = range(segment.offset, segment.offset + len(segment))
            self._metadata[key] = VideoMetadata(*properties, file.first_timestamp_seconds, frames)
        return self._metadata.get(key)

    def get_frame_sizes(self, videos: pd.Series, *, validated_only: bool = True) -> np.ndarray:
        """Return (width, height) [n, 2] of the files, with NaN where one is not opened."""
        indices, ids = pd.factorize(videos)
        sizes = np.full((len(ids), 2), np.nan)
        for index, video in enumerate(ids):
            with suppress(InputError):
                if video in self._validated_videos or not validated_only:
                    sizes[index] = (self.get_metadata(video) or sizes[index])[:2]
        return sizes[indices]

    def get_manifest_numbers(self, videos: Iterable[str], columns: list[str]) -> np.ndarray:
        """Return the manifest's `columns` [n, columns], with NaN where there is no number."""
        indices, ids = pd.factorize(pd.Series(videos))
        cells = [self.get_row(video).get(column) for video in ids for column in columns]
        numbers = pd.to_numeric(pd.Series(cells), errors="coerce").to_numpy(float)
        return numbers.reshape(-1, len(columns))[indices]

    def get_offset(self, video: str) -> int:
        """Return the index that frame 0 of `video` has in its file."""
        return self._get_frames(video).start if self.get_row(video).get("start", 0) > 0 else 0

    def get_frame_count(self, video: str) -> float:
        """Return the frame count, or infinity if `video` is unreadable, which a job reports."""
        with suppress(InputError):
            return len(self._get_frames(video))
        return np.inf

    def resolve_rows(
        self, rows: pd.DataFrame, origin: str, *, from_file_start: bool = False
    ) -> pd.DataFrame:
        """Return `rows` with manifest ids in `video`, and `frame` relative to each video's start.

        A row's frame is relative to the file if `from_file_start`, or if the row names the file.
        """
        frames = rows["frame"]
        validate_rows(frames < 0, origin, "frame is {}, but frames count from 0.", frames)
        problem = f"frame is {{}}, over the limit of {MAX_FRAMES:,} frames per video."
        validate_rows(frames >= MAX_FRAMES, origin, problem, frames)
        if not self.has_manifest:
            return rows
        id_by_name, segments_by_name = {}, {}
        for name, ids in self.match_rows(rows, origin).items():
            is_file_relative = from_file_start or name not in (ids[0], create_video_slug(ids[0]))
            if (len(ids) > 1 or self.is_segment(ids[0])) and is_file_relative:
                segments_by_name[name] = ids
            else:
                id_by_name[name] = ids[0]
        resolved = rows.assign(video=_map_names(rows["video"], id_by_name, "str"))
        resolved = resolved[resolved["video"].notna()]
        if ids := [video for video in id_by_name.values() if video in self._validated_videos]:
            _validate_frames(resolved, self._count_frames(ids), origin)
        if not segments_by_name:
            return resolved
        groups = rows[is_in(rows["video"], segments_by_name)].groupby("video", sort=False)
        parts = [self._split_rows(g, segments_by_name[str(name)], origin) for name, g in groups]
        return pd.concat([resolved, *parts])

    def report_unmatched(self, matched_row_count: int) -> None:
        """Log the unmatched names. Raise if conflicting directories left no row to read."""
        if self._conflicts and not matched_row_count:
            raise NoMatchingVideosError(self._conflicts[0])
        if names := list(dict.fromkeys(self._unmatched_names)):
            count = format_count(len(names), "other video")
            logger.info(f"Ignored the labels of {count}, such as {names[0]!r}.")

    def _get_cache_key(self, video: str) -> str:
        return repr([self.get_row(video).get(column) for column in ("path", "start", "end")])

    def _count_frames(self, videos: list[str]) -> dict[str, float]:
        """Return `get_frame_count` by video. Only uncached videos are worth a thread pool."""
        uncached = [video for video in videos if self._get_cache_key(video) not in self._metadata]
        results = map_concurrently(self.get_frame_count, uncached, "Checking videos")
        counts = dict(zip(uncached, results, strict=True))
        return {video: counts.get(video) or self.get_frame_count(video) for video in videos}

    def _get_frames(self, video: str) -> range:
        if metadata := self.get_metadata(video):
            return metadata.frames
        raise InputError(f"{self.get_path(video)} is missing, so its segments cannot be located.")

    def _split_rows(self, rows: pd.DataFrame, segments: list[str], origin: str) -> pd.DataFrame:
        """Assign the rows of one file to its `segments`."""
        file = Video(self.get_path(segments[0]))
        _validate_frames(rows, {rows["video"].iloc[0]: len(file)}, origin)
        parts, is_assigned = [], np.zeros(len(rows), bool)
        for video in segments:
            frames = rows["frame"] - self.get_offset(video)
            is_inside = frames.between(0, len(self._get_frames(video)) - 1).to_numpy()
            part = rows.assign(video=video, frame=frames)[is_inside]
            parts.append(drop_tracks_without_boxes(part) if "x1" in part else part)
            is_assigned |= is_inside
        if count := int(rows[~is_assigned].get("x1", rows["frame"][~is_assigned]).count()):
            labels = format_count(count, "label")
            logger.info(f"{origin}: ignored {labels} outside the segments of {file.path}.")
        return pd.concat(parts)


def _map_names(names: pd.Series, values: Mapping[str, object], dtype: str) -> pd.Series:
    """Return `names.map(values)`, with one lookup for each distinct name."""
    indices, distinct = pd.factorize(names, use_na_sentinel=False)
    mapped = pd.Series([values.get(name) for name in distinct], dtype=dtype)
    return mapped.take(indices).set_axis(names.index)


def _validate_frames(rows: pd.DataFrame, frame_counts: dict[str, float], origin: str) -> None:
    if (is_invalid := rows["frame"] >= _map_names(rows["video"], frame_counts, "float")).any():
        video = rows["video"][is_invalid.to_numpy()].iloc[0]
        problem = f"frame {{}} is past the end of {video!r}, whose frames are 0 to "
        validate_rows(is_invalid, origin, f"{problem}{frame_counts[video] - 1}.", rows["frame"])
