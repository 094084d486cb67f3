"""The three types of labels (boxes, masks and bare frames), and the detection of the type."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS, TRACK_COLUMNS, cast_track_columns
from vidinterp.annotations.formats.sources import TracksSource, list_sources
from vidinterp.annotations.formats.table import has_column, is_table, read_frame_table
from vidinterp.annotations.mask_directories import MaskPaths, contains_masks
from vidinterp.annotations.mask_png import load_mask
from vidinterp.annotations.masks import drop_filled_masks, group_masks_by_video, list_masks
from vidinterp.annotations.tracks import fill_missing_labels, resolve_tracks
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.columns import is_in
from vidinterp.data.tables import TableSource, get_source_name
from vidinterp.errors import InputError
from vidinterp.utils.files import resolve_path
from vidinterp.video.fingerprint import compute_content_digest

_FRAME_KEY = ["video", "frame"]


@dataclass(frozen=True, eq=False)
class Labels:
    """A parsed `table` whose columns `video` and `frame` list the labeled frames."""

    table: pd.DataFrame
    kind: ClassVar[str]  # plural; stored in a study's header
    noun: ClassVar[str]  # singular, for messages

    def select_videos(self, video_ids: Collection[str]) -> Self:
        """Return the labels of `video_ids`."""
        return type(self)(self.table[is_in(self.table["video"], video_ids)])

    def select_frames(self, frames: pd.DataFrame) -> Self:
        """Return the labels that an annotator would give on `frames` (`video`, `frame`)."""
        rows = frames[_FRAME_KEY].drop_duplicates().merge(self.table)
        return type(self)(rows.sort_values(_FRAME_KEY, ignore_index=True))

    def has_annotation(self) -> np.ndarray:
        """Return whether each row has a box or a mask. No file is opened."""
        return np.ones(len(self.table), bool)

    def has_actor(self) -> np.ndarray:
        """Return whether each row shows an actor, which is assumed where it is unknown."""
        return self.has_annotation()

    def get_tracks(self) -> pd.DataFrame:
        """Return the tracks table, which is empty unless the labels are boxes."""
        return cast_track_columns(self.table.iloc[:0])

    def get_mask_paths(self) -> MaskPaths:
        """Return the PNG paths by video and frame, which are none unless the labels are masks."""
        return {}

    def compute_content_table(self) -> pd.DataFrame:
        """Return `table` in a form that depends on no file's location, for hashing."""
        return self.table


class FrameLabels(Labels):
    """Frames that are known to be labeled, without their boxes or masks."""

    kind, noun = "frames", "frame"


class BoxLabels(Labels):
    """A tracks table."""

    kind, noun = "boxes", "box"

    def select_frames(self, frames: pd.DataFrame) -> Self:
        """Mark a track that is on one of a video's `frames` as absent from the others."""
        frames = frames[_FRAME_KEY].drop_duplicates()
        visible_tracks = self.table.merge(frames)[["video", "track"]].drop_duplicates()
        rows = frames.merge(visible_tracks, how="left").merge(self.table, how="left")
        rows = rows.sort_values([*_FRAME_KEY, "track"], ignore_index=True)
        return type(self)(cast_track_columns(fill_missing_labels(rows)))

    def has_annotation(self) -> np.ndarray:
        return self.table["x1"].notna().to_numpy()

    def get_tracks(self) -> pd.DataFrame:
        return self.table


class MaskLabels(Labels):
    """A masks table."""

    kind, noun = "masks", "mask"

    def has_actor(self) -> np.ndarray:
        paths = self.table["mask"]
        return np.array([not Path(path).is_file() or load_mask(path).any() for path in paths], bool)

    def get_mask_paths(self) -> MaskPaths:
        return group_masks_by_video(self.table)

    def compute_content_table(self) -> pd.DataFrame:
        try:
            return self.table.assign(mask=self.table["mask"].map(compute_content_digest))
        except FileNotFoundError as error:
            raise InputError(f"{error}. Pass the masks' current location (--labels).") from None


def wrap_labels(table: pd.DataFrame) -> Labels:
    """Return the labels in a parsed or stored `table`, without validating it."""
    label_type = BoxLabels if "x1" in table else MaskLabels if "mask" in table else FrameLabels
    return label_type(table)


def remove_frames(table: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `table` whose `video` and `frame` are in no row of `others`."""
    keys, other_keys = (pd.MultiIndex.from_frame(rows[_FRAME_KEY]) for rows in (table, others))
    return table[~keys.isin(other_keys)]


def detect_label_type(source: TracksSource) -> type[Labels]:
    """Return the type of the labels in `source`, from its column headers or its file names."""
    types = set(map(_detect_source_type, list_sources(source)))
    if MaskLabels in types:
        return MaskLabels
    return FrameLabels if types == {FrameLabels} else BoxLabels


def read_labels(
    source: TracksSource,
    videos: pd.DataFrame | None,
    *,
    strict: bool = False,
    dense: bool = False,
    validated_videos: Collection[str] = (),
    label_attribute: str | None = None,
) -> Labels:
    """Read labels of any type.

    Args:
        source: Anything that `read_tracks` or `read_masks` reads, or a table of frames.
        videos: A parsed manifest (`video`, `path`), or None to keep the names in `source`.
        strict: Whether to raise as `read_tracks` does: on boxes of a video outside `videos`, on
            a table without boxes, and on a frame or box that does not fit its video.
        dense: Whether to keep filled boxes and masks, as ground truth needs.
        validated_videos: Without `strict`, the ids whose files are opened to check the boxes.
        label_attribute: As in `read_tracks`.
    """
    label_type = detect_label_type(source)
    if label_type is MaskLabels:
        masks = list_masks(source, videos)
        return MaskLabels(masks if dense else drop_filled_masks(masks))
    resolver = VideoResolver(videos, strict=strict, validated_videos=validated_videos)
    if label_type is FrameLabels and not strict:
        table = pd.concat(_read_frames(part, resolver) for part in list_sources(source))
    else:
        table = resolve_tracks(source, resolver, dense, label_attribute)
    resolver.report_unmatched(len(table))
    return wrap_labels(table.filter(TRACK_COLUMNS).reset_index(drop=True))


def _detect_source_type(source: TableSource) -> type[Labels]:
    if not isinstance(source, pd.DataFrame) and (path := resolve_path(source)).is_dir():
        return MaskLabels if contains_masks(path) else BoxLabels
    if not is_table(source) or has_column(source, *BOX_COLUMNS):
        return BoxLabels
    return MaskLabels if has_column(source, "mask") else FrameLabels


def _read_frames(source: TableSource, resolver: VideoResolver) -> pd.DataFrame:
    frames = read_frame_table(source).query("drawn")[_FRAME_KEY]
    return resolver.resolve_rows(frames, get_source_name(source))
