"""The base class of the dashboards: a run's summary and table, and the player for one row."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import traitlets

from vidinterp.errors import InputError
from vidinterp.runs.base import Run
from vidinterp.utils.files import PathLike
from vidinterp.utils.validation import check_choice
from vidinterp.widgets.frame_source import FrameSource, index_by_video
from vidinterp.widgets.html_export import check_frame_count, render_page, save_page
from vidinterp.widgets.messages import State, Summary
from vidinterp.widgets.panels import Control, TableModel, search_rows
from vidinterp.widgets.player import build_video_state, create_synced_trait
from vidinterp.widgets.scene import Scene
from vidinterp.widgets.view_state import StatefulPlayer, try_set_trait

_MAX_STALE_RESULTS = 4
_MIN_VIDEOS_TO_DEFER = 1000  # From this size, a link's frame is shown before its settings apply.
_ASSIGNMENT_PASSES = 3  # A setting can reset another, or be valid only after another.


class BackgroundWorker:
    """Runs tasks one at a time, and calls `on_ready` when one finishes after its timeout."""

    def __init__(self, on_ready: Callable[[], object]) -> None:
        self._on_ready, self._executor = on_ready, ThreadPoolExecutor(1, "vidinterp-background")
        self._futures: dict[Hashable, Future] = {}

    def run_tasks[T](
        self, tasks: Mapping[Any, Callable[[], T]], timeout_seconds: float | None
    ) -> list[T | None]:
        """Replace the queued tasks, and return the results (cached by key), or None if late."""
        stale = [(k, f) for k, f in self._futures.items() if k not in tasks and not f.cancel()]
        new = {key: self._executor.submit(tasks[key]) for key in tasks if key not in self._futures}
        futures = {key: new.get(key) or self._futures[key] for key in tasks}
        self._futures = dict(stale[-_MAX_STALE_RESULTS:]) | futures
        done, late = wait(futures.values(), timeout_seconds if new or not timeout_seconds else 0)
        for future in late.intersection(new.values()):
            future.add_done_callback(lambda future: future.cancelled() or self._on_ready())
        return [future.result() if future in done else None for future in futures.values()]

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


def mark_setting(trait: traitlets.TraitType) -> Any:
    """Tag `trait` as a setting: a change, from Python or from a control, renders the page again."""
    return trait.tag(setting=True)


def filter_finished_videos(run: Run, videos: pd.DataFrame) -> pd.DataFrame:
    if not run.finished:
        raise InputError(f"{run.path} has no results yet. Run its job again to add some.")
    return videos[[video_id in run.finished for video_id in videos["video"].tolist()]]


def check_in_split(video_ids: list[str], split_video_ids: Container[str], split: str) -> None:
    for video_id in video_ids:
        if video_id not in split_video_ids:
            raise InputError(
                f"{video_id!r} is not in the split {split!r}, which the page's charts describe. "
                "Set the view's split, and save the videos of each split on a separate page."
            )


class ChoiceSetting(traitlets.TraitType):
    """A setting whose valid values depend on the run, and come from the view's `_get_choices`."""

    metadata = {"setting": True}  # noqa: RUF012

    def validate(self, view: Any, value: Any) -> Any:
        return check_choice(value, str(self.name), view._get_choices(self.name))


class Dashboard(StatefulPlayer):
    """A subclass sets `_table_model`, implements the abstract methods and calls `_start_rendering`.

    A `row_key` is a value of the table's index. By default it is a video id.
    """

    controls, summary, table = map(create_synced_trait, ([], {}, {}))
    search = mark_setting(traitlets.Unicode())

    _table_model: TableModel
    # After a change to any other trait, the first row is selected if the selected one is hidden.
    _selection_preserving_traits: tuple[str, ...] = ("video",)

    def __init__(self, view: str, title: str, subtitle: str, videos: pd.DataFrame) -> None:
        self._is_rendering = True
        self._selection: tuple[str, Any, int] | None = None  # video id, row key, initial frame
        self._deferred_query: Mapping[str, str] = {}
        self._videos = index_by_video(videos)
        super().__init__()
        self.page = {"view": view, "title": title, "subtitle": subtitle, "links": [], "home": None}

    def save_html(self, path: PathLike, videos: str | Iterable[str] | None = None) -> Path:
        """Save the view, with its current settings, as one self-contained HTML file.

        The page opens at the current frame, or else at the first of `videos`.

        Args:
            path: The output file. Only a previously saved page is replaced.
            videos: The ids of the videos to include. By default, the current video.

        Returns:
            The path of the file.

        Raises:
            InputError: If a video is not in the current split, or the page would be too large.
        """
        video_ids = [videos or self.video] if isinstance(videos, str | None) else list(videos)
        if not video_ids:
            raise InputError("videos is empty. Pass the id of at least one video.")
        return save_page(path, self._export_page(video_ids))

    def _export_page(self, video_ids: list[str]) -> Iterator[bytes]:
        sources: dict[str, FrameSource] = {}
        for video_id in dict.fromkeys(video_ids):
            sources[video_id] = self._open_source(self._check_video_id(video_id))
            check_frame_count(sources.values())
        rows = self._prepare_export(list(sources))
        table_model = TableModel(self._table_model.noun, self._table_model.columns)
        table_model.set_rows(rows, len(rows))
        video_states = (
            build_video_state(sources[video_id], self._build_scene(sources[video_id], row_key))
            | {"cursor": {"frame": self._get_initial_frame(row_key)}}
            for row_key, video_id in rows["video"].items()
        )
        controls = [c for c in self.controls if c["place"] == "run" and c["kind"] != "button"]
        # A video can have several rows, of which one or none is selected.
        indices = np.flatnonzero(rows["video"] == self.video).tolist()
        indices.sort(key=lambda index: rows.index[index] != self._get_selected_row())
        state: State = {
            "page": self.page | {"standalone": True, "saved": True, "links": [], "home": None},
            "controls": [control | {"disabled": True} for control in controls],
            "summary": self.summary,
            "table": table_model.get_export_state(indices[0] if indices else 0),
        }
        if indices:
            state["cursor"] = {"frame": self.frame}
        return render_page(state, video_states, sources.values())

    def _open_source(self, video_id: str) -> FrameSource:
        raise NotImplementedError

    def _get_rows(self) -> pd.DataFrame:
        """Return the unfiltered table, which has a `video` column."""
        raise NotImplementedError

    def _build_controls(self) -> list[Control]:
        raise NotImplementedError

    def _build_summary(self) -> Summary:
        raise NotImplementedError

    def _build_scene(self, source: FrameSource, row_key: Any) -> Scene:
        raise NotImplementedError

    def _filter_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        return search_rows(rows, self.search, self._get_class_names()) if self.search else rows

    def _get_class_names(self) -> pd.DataFrame:
        """Return the rows `video, label` that `search` matches, besides the video ids."""
        return self._videos.reindex(columns=["video", "label"])

    def _get_selected_row(self) -> Any:
        return self.video

    def _select_row(self, row_key: Any) -> None:
        self.video = row_key

    def _get_initial_frame(self, row_key: Any) -> int:
        return 0

    def _prepare_export(self, video_ids: list[str]) -> pd.DataFrame:
        """Finish any pending computation, and return the table rows of `video_ids`."""
        return self._get_rows().loc[video_ids]

    def _update_dependent_traits(self, changed_name: str) -> None:
        """Make the other traits consistent with a changed one, before the page is rendered."""

    def _start_rendering(self) -> None:
        self.observe(self._observe_setting, self._list_state_names())
        self._is_rendering = False
        self._apply_change("search")
        self._initial_values = self._get_values()
        self.address = self._format_address()

    def _observe_setting(self, change: Any) -> None:
        if not self._is_applied(change.name):
            self._apply_change(change.name)

    def _open_address(self, query: Mapping[str, str]) -> None:
        """Show the state in a served page's `query`, which the browser has yet to connect to."""
        if len(self._videos) < _MIN_VIDEOS_TO_DEFER or query.get("video") not in self._videos.index:
            self.page = self.page | {"warning": self._restore_address(query)}
            return
        self._deferred_query, self.page = query, self.page | {"restoring": True}
        self.frame_source = self._open_source(query["video"])
        self.clip = self.frame_source.get_state()
        default_frame = self.frame if query["video"] == self.video else 0
        try_set_trait(self, "frame", self._parse_address(query).get("frame", default_frame))

    def _on_hello(self) -> None:
        if query := self._deferred_query:
            self._deferred_query = {}
            try:
                self.page = self.page | {"warning": self._restore_address(query)}
            finally:
                self.page = self.page | {"restoring": False}

    def _check_video_id(self, video_id: str) -> str:
        if video_id not in self._videos.index:
            example = self._videos.index[0]
            raise InputError(f"This view has no video {video_id!r}. Ids look like {example!r}.")
        return video_id

    @traitlets.validate("video")
    def _validate_video(self, proposal: Any) -> str:
        return self._check_video_id(proposal.value)

    @contextmanager
    def _batch_changes(self) -> Iterator[None]:
        """Render the page once at the end of the block, however many traits change within it."""
        self._is_rendering = True
        try:
            with self.hold_sync():
                yield
                self._render_page()
        finally:
            self._is_rendering = False

    def _apply_change(self, name: str) -> None:
        if self._is_rendering:
            return
        with self._batch_changes():
            self._update_dependent_traits(name)
            self._update_rows(keep_selection=name in self._selection_preserving_traits)

    def _apply_values(self, values: Mapping[str, Any]) -> dict[str, Exception]:
        names = [name for name in self._list_state_names() if name in values]  # `video` is last.
        errors: dict[str, Exception | None] = {}
        with self.hold_sync():
            with self._batch_changes():
                for name in names * _ASSIGNMENT_PASSES:
                    errors[name] = None
                    if getattr(self, name) != values[name]:
                        errors[name] = try_set_trait(self, name, values[name])
                        if not errors[name]:
                            self._update_dependent_traits(name)
                is_preserved = set(names) <= set(self._selection_preserving_traits)
                self._update_rows(is_preserved or ("video" in names and not errors["video"]))
            if "frame" in values and not errors.get("video"):
                errors["frame"] = try_set_trait(self, "frame", values["frame"])
        return {name: error for name, error in errors.items() if error}

    def _update_rows(self, keep_selection: bool) -> None:
        rows, model = self._get_rows(), self._table_model
        model.set_rows(self._filter_rows(rows), len(rows))
        is_hidden = model.find_row(self._get_selected_row()) is None
        if is_hidden and len(model.rows) and not keep_selection:
            self._select_row(model.rows.index[0])

    def _render_page(self) -> None:
        if self._selection is None or self.frame_source.video_id != self.video:
            self.frame_source = self._open_source(self.video)
        row_key = self._get_selected_row()
        selection = self.video, row_key, self._get_initial_frame(row_key)
        if selection != self._selection:
            self._selection, self.frame = selection, selection[2]
            self._move_playhead()
        scene = self._build_scene(self.frame_source, row_key)
        for name, value in build_video_state(self.frame_source, scene).items():
            setattr(self, name, value)
        self.controls = [control.get_state(self) for control in self._build_controls()]
        self.summary = self._build_summary()
        self._render_table()
        if hasattr(self, "_initial_values"):
            self.address = self._format_address()

    def _render_table(self) -> None:
        selected_index = self._table_model.find_row(self._get_selected_row())
        self.table = self._table_model.get_state(selected_index)

    def _request_refresh(self) -> None:
        """Make the browser call `_on_refresh`, so that rendering stays on the main thread."""
        self.send({"type": "ready", "viewer": None})

    def _on_control(self, id: str, value: Any) -> None:
        control = next((c for c in self._build_controls() if c.id == id), None)
        if control is None:  # It was removed from the page after the click.
            return
        if control.kind == "button":
            getattr(self, control.name)()
        elif control.choices is None:
            setattr(self, control.name, value)
        elif value in control.choices:
            setattr(self, control.name, control.choices[value])

    def _on_choose(self, index: int) -> None:
        if index < len(self._table_model.rows):  # A filter may have shortened the table since.
            with self._batch_changes():
                row_key = self._table_model.rows.index[index]
                if row_key == self._get_selected_row():  # Rendering would not move the playhead.
                    self.frame = self._get_initial_frame(row_key)
                    self._move_playhead()
                self._select_row(row_key)

    def _on_save(self, frame: int, serial: int) -> None:
        self._on_moved(frame, serial)
        page = b"".join(self._export_page([self.video]))
        name = f"{self.page['view']}-{Path(self.video).stem}.html"
        self.send({"type": "file", "viewer": self._viewer_id, "name": name}, [page])

    def _on_sort(self, column: str) -> None:
        self._table_model.sort_rows(column)
        self._render_table()

    def _on_scroll(self, first: int) -> None:
        self._table_model.window_start = first
        self._render_table()

    _on_refresh = _render_page
