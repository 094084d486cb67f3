"""The part of a dashboard that saves the edits of js/editor.js, and follows other annotators."""

import threading
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.annotations.frame_rows import (
    MIN_BOX_SIDE,
    FrameRow,
    convert_to_frame_rows,
    convert_to_tracks,
    parse_frame_rows,
    validate_frame_rows,
)
from vidinterp.annotations.label_store import EditConflictError, FrameEdit, LabelStore, is_held_out
from vidinterp.annotations.labels import BoxLabels, remove_frames, wrap_labels
from vidinterp.annotations.tracks import parse_tracks
from vidinterp.errors import InputError
from vidinterp.utils.files import compute_short_hash
from vidinterp.utils.formatting import format_count
from vidinterp.widgets.dashboard import Dashboard
from vidinterp.widgets.frame_source import FrameSource
from vidinterp.widgets.inputs import RunInputs
from vidinterp.widgets.labeling.box_suggestions import fit_suggestions
from vidinterp.widgets.messages import State
from vidinterp.widgets.panels import Control
from vidinterp.widgets.player import create_synced_trait

_POLL_INTERVAL_SECONDS = 1
_FRAME_KEY = ["video", "frame"]


class Annotator(Dashboard):
    """Listed before a view's class. The subclass calls `_open_store` before that constructor."""

    annotation = create_synced_trait({})

    def close(self) -> None:
        if hasattr(self, "_close_event"):
            self._close_event.set()
        super().close()

    def _open_store(self, inputs: RunInputs) -> None:
        """Make `inputs` hold the file's labels, and only the videos that may be trained on."""
        assert inputs.annotation_path is not None
        labels, all_videos = wrap_labels(convert_to_tracks({})), inputs.videos
        if inputs.labels is not None:
            labels = wrap_labels(inputs.labels)
        if not isinstance(labels, BoxLabels):
            raise InputError(
                f"annotate saves boxes, but the labels are {labels.kind}. Pass tracks as labels=, "
                "or open the manifest without labels."
            )
        videos = all_videos[~is_held_out(all_videos)]
        if videos.empty:
            raise InputError(
                "annotate: every video is in a validation or test split, and must stay out of the "
                "training labels. To annotate them, use a manifest without splits and another file."
            )
        earlier_tracks = labels.select_videos(videos["video"]).table
        self._store = LabelStore(inputs.annotation_path, all_videos, earlier_tracks)
        tracks = BoxLabels(self._store.file.get_tracks()).select_videos(videos["video"]).table
        self._missing_tracks = remove_frames(earlier_tracks, tracks)
        self._missing_count = len(self._missing_tracks.drop_duplicates(_FRAME_KEY))
        _ = inputs.picks, inputs.matching_truth  # They are read for all videos.
        inputs.videos, inputs.labels, inputs.picks_labels = videos, tracks, tracks
        self._label_counts = Counter(tracks.drop_duplicates(_FRAME_KEY)["video"].tolist())
        # Another source's page would refuse the edits that a browser keeps for these videos.
        self._storage_id = compute_short_hash(str(self._store.path), videos["video"].tolist())
        self._label_versions = Counter[str]()
        self._video_classes = videos["label"].dropna().unique().tolist()
        self._get_versioned_tracks = lru_cache(8)(self._create_tracks)
        self._close_event, self._is_watching = threading.Event(), False

    def _suggest_rows(
        self, source: FrameSource, frame: int, size: tuple[int, int]
    ) -> list[FrameRow]:
        raise NotImplementedError

    def _update_videos(self, video_ids: set[str], edit: FrameEdit | None, advance: bool) -> None:
        """Follow changes to the labels of `video_ids`, which include this view's own `edit`."""
        raise NotImplementedError

    def _get_tracks(self, video_id: str) -> pd.DataFrame:
        return self._get_versioned_tracks(video_id, self._label_versions[video_id])

    def _create_tracks(self, video_id: str, version: int) -> pd.DataFrame:
        return convert_to_tracks({video_id: self._store.file.get_frames(video_id)})

    def _get_class_names(self) -> pd.DataFrame:
        return pd.concat([super()._get_class_names(), self._store.file.get_tracks()])

    def _get_video_class(self, video_id: str) -> str | None:
        label = self._videos.at[video_id, "label"]
        return label if isinstance(label, str) else None

    def _list_classes(self) -> list[str]:
        return sorted({*self._store.file.class_names, *self._video_classes})

    def _get_suggestions(self, frame: int) -> list[FrameRow]:
        if (video := self.frame_source.video) is None:
            return []
        size = video.width, video.height
        return fit_suggestions(self._suggest_rows(self.frame_source, frame, size), size)

    def _render_page(self) -> None:
        super()._render_page()
        frames = self._store.file.get_frames(self.video)
        self.annotation = {
            "file": self._store.path.name,
            "storage_id": self._storage_id,
            "video": self.video,
            "frames": {str(frame): _format_rows(rows) for frame, rows in frames.items()},
            "classes": self._list_classes(),
            "video_class": self._get_video_class(self.video),
            "min_side": MIN_BOX_SIDE,
            "has_picks": hasattr(self, "picks"),
            "suggestions": self._on_suggest(self.video, self.frame),
        }

    def _build_controls(self) -> list[Control]:
        text = f"Add {format_count(self._missing_count, 'earlier label')}"
        description = f"The frames of labels, or of the run, that {self._store.path.name} lacks"
        button = Control("button", "_add_missing_labels", text, description)
        return [*super()._build_controls(), *[button] * bool(self._missing_count)]

    def _add_missing_labels(self) -> None:
        self._store.reload()
        video_ids = self._missing_tracks["video"].unique()
        tracks = convert_to_tracks({v: self._store.file.get_frames(v) for v in video_ids})
        # Merging gives each earlier track the id that its actor has in the file.
        merged = parse_tracks([tracks, remove_frames(self._missing_tracks, tracks)])
        groups: Any = remove_frames(merged, tracks).groupby(_FRAME_KEY)
        edits = [FrameEdit(v, int(f), [], convert_to_frame_rows(rows)) for (v, f), rows in groups]
        self._store.add_frames(edits)
        self._missing_count = 0
        self._show_changes()

    def _save_edit(self, edit: FrameEdit, advance: bool = False) -> None:
        """Write `edit`, and show the file as it then is, also if the edit is refused."""
        try:
            is_written = self._store.apply_edit(edit)
        except InputError:
            self._show_changes()
            raise
        self._show_changes(edit if is_written else None, advance)

    def _show_changes(self, edit: FrameEdit | None = None, advance: bool = False) -> None:
        video_ids = {v for v in self._store.pop_changed_videos() if v in self._videos.index}
        for video_id in video_ids:
            self._label_versions[video_id] += 1
            self._label_counts[video_id] = len(self._get_labeled_frames(video_id))
        with self._batch_changes():
            self._update_videos(video_ids, edit, advance)

    def _get_labeled_frames(self, video_id: str) -> np.ndarray:
        return np.array(list(self._store.file.get_frames(video_id)), int)

    def _watch_file(self) -> None:
        """Request a refresh once for each change that another process makes to the file."""
        reported_signature = None
        while not self._close_event.wait(_POLL_INTERVAL_SECONDS):
            signature = self._store.read_signature()
            if signature not in (self._store.signature, reported_signature):
                reported_signature = signature
                with suppress(Exception):  # The view may be closing.
                    self._request_refresh()

    def _on_hello(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            threading.Thread(target=self._watch_file, name="vidinterp-labels", daemon=True).start()
        if self._store.read_signature() != self._store.signature:  # The page was built earlier.
            self._on_refresh()
        super()._on_hello()

    def _on_refresh(self) -> None:
        self._store.reload()
        self._show_changes()

    def _on_show(self, video: str, frame: int) -> None:
        self.video = video
        self.frame = frame
        self._move_playhead()  # The browser may have left the frame that it last reported.

    def _on_suggest(self, video: str, frame: int) -> State:
        is_shown = video == self.video
        rows = self._get_suggestions(self._check_frame(frame)) if is_shown else []
        return {"video": video, "frame": frame, "rows": _format_rows(rows)}

    def _on_edit(
        self, video: str, frame: int, expected: Any, rows: Any, advance: bool = False
    ) -> None:
        expected, rows = parse_frame_rows(expected, "expected"), parse_frame_rows(rows, "rows")
        self._save_edit(FrameEdit(video, frame, expected, rows), advance and video == self.video)

    def _on_resume(self, video: str, frame: int, expected: Any, rows: Any) -> bool:
        """Save an edit that an earlier page left, and return False if it can never be saved.

        After an exception, such as for a failed write, the browser keeps the edit.
        """
        try:
            expected, rows = parse_frame_rows(expected, "expected"), parse_frame_rows(rows, "rows")
            # The store checks the boxes, which needs the video's file.
            exempt_values = {value for row in expected for value in row} | {r.box for r in rows}
            validate_frame_rows(rows, (0, 0), exempt_values)
        except InputError as error:
            self._send_error(error)
            return False
        try:
            self._save_edit(FrameEdit(video, frame, expected, rows))
        except EditConflictError as error:
            self._send_error(error)
            return False
        return True


def _format_rows(rows: list[FrameRow]) -> list[State]:
    return [row._asdict() for row in rows]
