"""The content of a tracks file in memory: its text, and the rows that `read_tracks` finds in it."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from vidinterp.annotations.box_validation import OPTIONAL_SIZE_COLUMNS, SIZE_COLUMNS, scale_boxes
from vidinterp.annotations.boxes import BOX_COLUMNS, TRACK_COLUMNS, cast_track_columns
from vidinterp.annotations.exact_names import correct_name, is_exact_name
from vidinterp.annotations.formats import table as box_tables
from vidinterp.annotations.frame_rows import FrameRow, convert_to_frame_rows, convert_to_tracks
from vidinterp.annotations.size_columns import add_frame_sizes, find_size_columns, read_frame_size
from vidinterp.annotations.tracks import fill_missing_labels, resolve_numbered_tracks
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.columns import is_in
from vidinterp.data.table_text import TableText, format_number
from vidinterp.data.tables import TableHeader, format_csv, normalize_header
from vidinterp.errors import InputError

# The record of each deleted row, so that an undo restores its other columns.
type DeletedRecords = dict[tuple[str, int, str | None], str]


class _Entry(NamedTuple):
    """A record of one video. `value` is None for a filled, repeated or redundant one."""

    row: int  # its key in `TableText.records`
    frame: int
    value: FrameRow | None  # with the label of its own cell, which may be empty
    is_drawn: bool


class LabelFile:
    """Parses `content`, the bytes at `path`, or `initial_tracks` if those are blank.

    `replace_frame` changes only `text`, and not the file. A file that has no box yet gets the
    columns `image_width` and `image_height`, so that `read_tracks` need not guess the resolution.
    """

    def __init__(
        self, path: Path, content: bytes, resolver: VideoResolver, initial_tracks: pd.DataFrame
    ) -> None:
        self._resolver = resolver
        source: Path | pd.DataFrame = path
        if content.decode("utf-8-sig", "replace").strip():
            header = box_tables.find_header(path)
        else:
            delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
            source = add_frame_sizes(initial_tracks[TRACK_COLUMNS], resolver)
            source = source.set_axis(range(2, len(source) + 2))
            header = TableHeader(1, 0, delimiter, list(source))
            content = format_csv(source, delimiter).encode()
        batch = box_tables.read_box_table(source, None)
        self._file_rows = pd.DataFrame(batch.rows)
        cells = box_tables.read_frame_table(source, numeric=())
        if "track" not in cells and "score" in map(normalize_header, cells):
            raise InputError(f"{path} holds detections, which are not labels. Use another file.")
        self.text = TableText(content.decode(), header, list(cells))
        self._size_columns = find_size_columns(cells, self._file_rows)
        self.has_size_columns = SIZE_COLUMNS[0] in self._file_rows  # which need the video's file
        # Matching names takes most of the time, and another annotator's edit causes a new parse.
        if not self.has_size_columns and all(
            map(resolver.has_id, cells["video"].unique().tolist())
        ):
            resolver = VideoResolver(None)
        self._records = resolver.resolve_rows(cells[["video", "frame", "drawn"]], str(path))
        # Rescaling from these columns opens every video, so `_get_entries` does it on demand.
        rows = self._file_rows.drop(columns=OPTIONAL_SIZE_COLUMNS, errors="ignore")
        self._tracks = resolve_numbered_tracks(batch._replace(rows=rows), resolver)
        self._track_indices = self._tracks.groupby("video").indices
        self._record_indices = self._records.groupby("video").indices
        self._entries: dict[str, list[_Entry]] = {}
        self._edited_ids: set[str] = set()
        self.class_names: list[str] = self._tracks["label"].dropna().unique().tolist()
        # Overlapping segments of one file share records, so an edit changes other videos too.
        self.has_shared_records = not self._records.index.is_unique

    def get_tracks(self) -> pd.DataFrame:
        """Return the tracks table of all videos.

        Only `get_frames` rescales the boxes of a video whose `image_width` is not its own.
        """
        unedited = self._tracks[~is_in(self._tracks["video"], self._edited_ids)]
        edited = {video_id: self.get_frames(video_id) for video_id in sorted(self._edited_ids)}
        parts = [cast_track_columns(fill_missing_labels(unedited)), convert_to_tracks(edited)]
        return pd.concat(parts, ignore_index=True)

    def list_labeled_frames(self) -> list[tuple[str, int]]:
        """Return each labeled (video id, frame index), in the order of the file."""
        unedited = self._tracks[~is_in(self._tracks["video"], self._edited_ids)]
        rows = list(zip(*(unedited[c].tolist() for c in ("row", "video", "frame")), strict=True))
        rows += [(e.row, v, e.frame) for v in self._edited_ids for e in self._entries[v] if e.value]
        return list(dict.fromkeys((video_id, frame) for _, video_id, frame in sorted(rows)))

    def get_frames(self, video_id: str) -> dict[int, list[FrameRow]]:
        """Return a video's rows by ascending frame index, with the labels of their tracks."""
        rows = [(e.frame, e.value) for e in self._get_entries(video_id) if e.value]
        rows.sort(key=lambda pair: pair[0])
        labels = {row.track: row.label for _, row in reversed(rows) if row.label}
        frames = defaultdict(list)
        for frame, row in rows:
            if row.label:
                labels[row.track] = row.label
            frames[frame].append(row._replace(label=row.track and labels.get(row.track)))
        return dict(frames)

    def replace_frame(
        self,
        video_id: str,
        frame: int,
        rows: list[FrameRow],
        frame_size: tuple[int, int] | None,
        deleted_records: DeletedRecords,
    ) -> None:
        """Make `rows` the drawn rows of a frame. A row keeps the other cells of its old record.

        `frame_size` is the video's (width, height). It is required only if `has_size_columns`.
        """
        entries = self._get_entries(video_id)
        for name in ("track", "label", *self._size_columns):
            self.text.add_column(name)
        if self._size_columns:
            frame_size = frame_size or read_frame_size(self._resolver, video_id)
        if video_id not in self._edited_ids:
            self._store_track_ids(entries)
            self._store_labels(video_id)
        self._edited_ids.add(video_id)
        location = self._get_location_cells(video_id, frame)
        old_entries = [entry for entry in entries if entry.frame == frame]
        matches = self._match_entries(rows, old_entries)
        for entry in old_entries:
            if entry in matches:
                entries.remove(entry)
            elif entry.is_drawn:
                entries.remove(entry)
                record = self.text.records.pop(entry.row)
                if entry.value:
                    deleted_records[video_id, frame, entry.value.track] = record
        for value, match in zip(rows, matches, strict=True):
            deleted_record = deleted_records.pop((video_id, frame, value.track), "")
            template = self.text.records[match.row] if match else deleted_record
            cells = self._format_cells(video_id, value, match, frame_size)
            if match and not self._resolver.is_segment(video_id):
                name = self._file_rows["video"].get(match.row, video_id)
                if not is_exact_name(name, video_id, self._resolver):
                    cells["video"] = correct_name(name, video_id, self._resolver)
            record = self.text.format_record(cells if template else cells | location, template)
            if match and match.value != value:
                self.text.records[match.row] = record
            row = match.row if match else self.text.append_record(record)
            entries.append(_Entry(row, frame, value, True))
            if value.label and value.label not in self.class_names:
                self.class_names.append(value.label)

    @cached_property
    def _decimal_mark(self) -> str:
        return self.text.find_decimal_mark(BOX_COLUMNS)

    def _get_entries(self, video_id: str) -> list[_Entry]:
        if video_id not in self._entries:
            self._entries[video_id] = []
            if video_id in self._record_indices:
                tracks = self._tracks.iloc[self._track_indices.get(video_id, [])]
                if OPTIONAL_SIZE_COLUMNS[0] in self._file_rows:
                    tracks = self._rescale_boxes(video_id, tracks)
                values = dict(zip(tracks["row"], convert_to_frame_rows(tracks), strict=True))
                records = self._records.iloc[self._record_indices[video_id]]
                columns = records.index, records["frame"], records["drawn"]
                self._entries[video_id] = [
                    _Entry(row, frame, values.get(row), is_drawn)
                    for row, frame, is_drawn in zip(*columns, strict=True)
                ]
        return self._entries[video_id]

    def _rescale_boxes(self, video_id: str, tracks: pd.DataFrame) -> pd.DataFrame:
        """Convert one video's `tracks` from `image_width` and `image_height` to its own pixels."""
        stated_sizes = self._file_rows.loc[tracks["row"], OPTIONAL_SIZE_COLUMNS].to_numpy(float)
        size = read_frame_size(self._resolver, video_id) or np.nan
        return scale_boxes(tracks, stated_sizes, size)

    def _get_file_track(self, entry: _Entry) -> object:
        """Return the track in the file's own cell when it was parsed, or NaN."""
        return self._file_rows["track"].get(entry.row, np.nan)

    def _store_track_ids(self, entries: list[_Entry]) -> None:
        """Write the ids that the reader inferred, since an edit could change them."""
        records = self.text.records
        for entry in [e for e in entries if e.is_drawn and pd.isna(self._get_file_track(e))]:
            if entry.value and entry.value.track:
                cells = {"track": entry.value.track}
                records[entry.row] = self.text.format_record(cells, records[entry.row])
            elif not entry.value and pd.notna(self._file_rows.at[entry.row, "x1"]):
                # It repeats another row, and would become a second actor once that has a track.
                del records[entry.row]
                entries.remove(entry)

    def _store_labels(self, video_id: str) -> None:
        """Write the labels that rows inherit from their track, since an edit could change them."""
        entries, frames = self._entries[video_id], self.get_frames(video_id)
        records = self.text.records
        for index, entry in enumerate(entries):
            if (value := entry.value) and not value.label:
                label = next(row.label for row in frames[entry.frame] if row.track == value.track)
                if label:
                    record = self.text.format_record({"label": label}, records[entry.row])
                    records[entry.row] = record
                    entries[index] = entry._replace(value=value._replace(label=label))

    def _match_entries(self, rows: list[FrameRow], entries: list[_Entry]) -> list[_Entry | None]:
        """Find each row's record: that of its track, or else, if it was renamed, of its box."""
        by_track = {self._get_file_track(e): e for e in entries if not e.is_drawn}
        by_track |= {entry.value.track: entry for entry in entries if entry.value}
        matches = [by_track.pop(row.track, None) for row in rows]
        by_box = {e.value.box: e for e in by_track.values() if e.value and e.value.box}
        pairs = zip(rows, matches, strict=True)
        return [match or by_box.pop(row.box or (), None) for row, match in pairs]

    def _get_location_cells(self, video_id: str, frame: int) -> dict[str, str]:
        """Name the video as the file does, unless that name means a whole file of segments."""
        name = video_id
        if video_id in self._record_indices and not self._resolver.is_segment(video_id):
            row = self._records.index[self._record_indices[video_id][0]]
            name = correct_name(str(self._file_rows.at[row, "video"]), video_id, self._resolver)
        return {"video": name, "frame": str(frame)}

    def _format_cells(
        self, video_id: str, value: FrameRow, old: _Entry | None, frame_size: tuple[int, int] | None
    ) -> dict[str, str]:
        """Return the cells that make the record of `old`, or a new one, hold `value`."""
        cells = {"track": value.track or "", "label": value.label or ""}
        if not (old and old.value and old.value.box == value.box):
            stated_size = self._get_stated_size(video_id) or frame_size or ()
            scales = np.tile(np.divide(stated_size, frame_size) if frame_size else (1, 1), 2)
            corners = (scales * value.box).tolist() if value.box else []
            texts = [format_number(corner, self._decimal_mark) for corner in corners]
            cells |= dict(zip(BOX_COLUMNS, texts or [""] * 4, strict=True))
            sides = (format_number(side, self._decimal_mark) for side in stated_size)
            cells |= dict(zip(self._size_columns, sides, strict=False))
        if "drawn" in self.text.column_indices and not (old and old.is_drawn):
            # These describe a filled box, and are 1 for a drawn one.
            scores = [name for name in ("weight", "confidence") if name in self.text.column_indices]
            cells |= {"drawn": "True"} | dict.fromkeys(scores, "1")
        return cells

    def _get_stated_size(self, video_id: str) -> tuple[float, ...] | None:
        """Return the resolution that the file states for the video's boxes, if any."""
        sizes = self._file_rows.filter([*SIZE_COLUMNS, *OPTIONAL_SIZE_COLUMNS])
        if sizes.empty or video_id not in self._record_indices:
            return None
        sizes = sizes.loc[self._records.index[self._record_indices[video_id]]].dropna()
        return tuple(sizes.iloc[0]) if len(sizes) else None
