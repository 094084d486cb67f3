"""The MGW dashboard with an editor: its edits are saved instead of staying in the view."""

import pandas as pd

from vidinterp.annotations.frame_rows import FrameRow
from vidinterp.annotations.label_store import FrameEdit
from vidinterp.errors import InputError
from vidinterp.widgets.frame_source import FrameSource
from vidinterp.widgets.inputs import RunInputs
from vidinterp.widgets.labeling.annotator import Annotator
from vidinterp.widgets.labeling.box_suggestions import find_filled_rows
from vidinterp.widgets.labeling.mgw_view import MgwView
from vidinterp.widgets.panels import Control
from vidinterp.widgets.scene import Scene


class MgwAnnotationView(Annotator, MgwView):
    """The suggestions are the targets that it shows. The ground truth is never copied."""

    def __init__(self, inputs: RunInputs) -> None:
        self._open_store(inputs)
        super().__init__(inputs)

    def toggle(self, frame: int) -> None:
        """Delete the current video's label at `frame` from the file, or accept its suggested boxes.

        Args:
            frame: The frame index.

        Raises:
            InputError: If the video has no such frame, or it has no label and no suggestion.
        """
        rows = self._store.file.get_frames(self.video).get(frame := self._check_frame(frame), [])
        new_rows = [] if rows else self._get_suggestions(frame)
        if not rows and not new_rows:
            raise InputError(f"Frame {frame:,} has no suggested box. Draw one in the dashboard.")
        self._save_edit(FrameEdit(self.video, frame, rows, new_rows))

    _on_toggle = toggle

    def _start_rendering(self) -> None:
        self.propagate = self._propagator.is_available and not self.carry
        super()._start_rendering()

    def _get_labels(self, video_id: str) -> pd.DataFrame:
        return self._get_tracks(video_id)

    def _update_videos(self, video_ids: set[str], edit: FrameEdit | None, advance: bool) -> None:
        for video_id in video_ids:
            self._rows.at[video_id, "label_count"] = self._label_counts[video_id]
        self._update_rows(keep_selection=True)

    def _suggest_rows(
        self, source: FrameSource, frame: int, size: tuple[int, int]
    ) -> list[FrameRow]:
        return find_filled_rows(frame, self._get_preview(source), self._get_targets(source))

    def _build_scene(self, source: FrameSource, row_key: str) -> Scene:
        scene = super()._build_scene(source, row_key)
        # A click on the timeline would accept boxes that nobody has seen.
        scene.lanes[0] |= {"editable": False, "hint": ""}
        return scene

    def _build_controls(self) -> list[Control]:
        return [control for control in super()._build_controls() if control.name != "undo_edits"]
