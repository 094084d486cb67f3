"""The APU dashboard with an editor: it shows the remaining picks, and saves their labels."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import pandas as pd
import traitlets

from vidinterp.annotations.frame_rows import FrameRow
from vidinterp.annotations.label_store import FrameEdit
from vidinterp.annotations.labels import BoxLabels, Labels, remove_frames
from vidinterp.errors import InputError
from vidinterp.labeling.apu import compute_distance_term, compute_uncertainty_term
from vidinterp.labeling.box_uncertainty import has_boxes
from vidinterp.labeling.interpolation.linear import interpolate_boxes
from vidinterp.runs.run import UncertaintyRun
from vidinterp.widgets.dashboard import mark_setting
from vidinterp.widgets.frame_source import FrameSource
from vidinterp.widgets.inputs import RunInputs
from vidinterp.widgets.labeling import apu_scene, box_suggestions, earlier_labels
from vidinterp.widgets.labeling.annotator import Annotator
from vidinterp.widgets.labeling.apu_view import SAVED_STRATEGY, ApuView
from vidinterp.widgets.labeling.earlier_labels import EARLIER_PARAMETER, FrameKey
from vidinterp.widgets.labeling.mgw_scene import Targets, build_box_targets
from vidinterp.widgets.labeling.pick_queue import ApuQueue, PickQueue
from vidinterp.widgets.labeling.propagated_targets import Propagator, add_unsure_frames
from vidinterp.widgets.messages import Card, Statistic, Summary
from vidinterp.widgets.panels import Control
from vidinterp.widgets.scene import Scene, create_lane, create_series

_PREFETCH_DELAY_SECONDS = 0.1  # The shown pick is painted first.
# The picks of the other strategies depend on which labels existed when they were selected.
_STATELESS_STRATEGIES = ("apu", SAVED_STRATEGY)
_FINISHED_NOTE = "No pick remains. Train on {}, or set a budget for more picks."
_EDITING_CARD = Card(
    title="Editing",
    subtitle="Enter goes on to the next pick",
    facts=[
        ("Select a box", "Q"),
        ("Move it", "W A S D"),
        ("Resize it", "Shift W A S D"),
        ("All keys", "?"),
    ],
)


class ApuAnnotationView(Annotator, ApuView):
    """`picks` holds the picks that remain, and `budget` counts down as frames are labeled."""

    pick = mark_setting(traitlets.Int(0)).tag(in_address=False)  # Each label changes the ranks.
    propagate = mark_setting(traitlets.Bool())

    _selection_preserving_traits = (*ApuView._selection_preserving_traits, "propagate")

    def __init__(self, run: UncertaintyRun | None, inputs: RunInputs) -> None:
        self._open_store(inputs)
        self._queue_settings: tuple | None = None
        self._has_stale_selector = False
        self._round_budget: int | str = 0  # `budget` when the queue was created
        self._earlier_keys: set[FrameKey] = set()  # the frames that were labeled by then
        self._earlier_text: str | None = None  # `_earlier_keys` in the address
        self._next_index = 0  # the table row to continue from, when no pick is shown
        self._next_key: tuple[str, int] | None = None  # the pick that is prefetched
        self._get_source = lru_cache(4)(super()._open_source)
        self._get_versioned_frames = lru_cache(4)(self._create_frames)
        self._get_linear_targets = lru_cache(4)(self._build_linear_targets)
        self._prefetcher = ThreadPoolExecutor(1, "vidinterp-prefetch")
        self._propagator = Propagator(self._request_refresh)
        super().__init__(run, inputs)
        self._propagator.can_start = True

    def close(self) -> None:
        if hasattr(self, "_propagator"):
            self._prefetcher.shutdown(wait=False, cancel_futures=True)
            self._propagator.process.cancel_tasks()
        super().close()

    def _start_rendering(self) -> None:
        self.compare, self.propagate = False, self._propagator.is_available
        super()._start_rendering()

    def _get_settings(self) -> tuple:
        return self.split, self.strategy, self.lam, self.budget

    def _get_current_picks(self) -> pd.DataFrame:
        if self._queue_settings != self._get_settings():
            self._queue, self._queue_settings = self._create_queue(), self._get_settings()
        return self._queue.picks

    def _create_queue(self) -> PickQueue:
        if self._has_stale_selector:
            self._labels, self._has_stale_selector = BoxLabels(self._store.file.get_tracks()), False
            self._get_selector.cache_clear()
            self._get_picks.cache_clear()
        selector, self._earlier_text = self._get_selector(self.split), None
        if self.strategy == "apu":
            return ApuQueue(selector, self._count_picks(self.budget), self.lam)
        queue = PickQueue(selector, super()._get_current_picks(), self.strategy, self.lam)
        if self.strategy == SAVED_STRATEGY:
            queue.remove_labeled_picks(self._labels.table)
        else:
            self._round_budget = self.budget
            self._earlier_keys = set(self._store.file.list_labeled_frames())
            self._earlier_text = str(len(self._earlier_keys))
        return queue

    def _update_earlier_text(self) -> None:
        file_keys = self._store.file.list_labeled_frames()
        self._earlier_text = earlier_labels.format_earlier_frames(self._earlier_keys, file_keys)

    def _format_address(self) -> dict[str, str | None]:
        """With `earlier`, the address has the round's whole budget instead of the remaining one."""
        address = super()._format_address() | {EARLIER_PARAMETER: self._earlier_text}
        if self._earlier_text is not None:
            address["budget"] = str(self._round_budget)
        return address

    def _restore_address(self, query: Mapping[str, str]) -> str:
        if query.keys().isdisjoint(("frame", EARLIER_PARAMETER)):
            return super()._restore_address(query)
        with self.hold_sync():
            warning = super()._restore_address(query)
            with self._batch_changes():
                if EARLIER_PARAMETER in query and self.strategy not in _STATELESS_STRATEGIES:
                    try:
                        self._resume_round(query[EARLIER_PARAMETER])
                    except InputError as error:
                        warning += f" Ignored {EARLIER_PARAMETER} in the link: {error}"
                self._keep_frame((self.video, self.frame))
        return warning.strip()

    def _resume_round(self, earlier_text: str) -> None:
        """Select the picks for the earlier labels, and apply the labels that followed."""
        file_keys = self._store.file.list_labeled_frames()
        keys = earlier_labels.parse_earlier_frames(earlier_text, file_keys, self._frame_counts)
        if keys == set(file_keys):
            return
        tracks = self._store.file.get_tracks()
        earlier = pd.DataFrame(list(keys), columns=["video", "frame"])
        earlier = earlier.astype({"video": "str", "frame": "int64"})
        selector = self._create_selector(self.split, earlier.merge(tracks, "left"))
        picks = selector.select_frames(*self._get_arguments(self.strategy)[1:])
        self._queue = PickQueue(selector, picks, self.strategy, self.lam)
        self._round_budget, self._earlier_keys = self.budget, keys
        # A label on a pick only removes that pick, which is much faster for all videos at once.
        self._queue.remove_labeled_picks(tracks)
        self._update_queue(self._queue.find_unpicked_videos(remove_frames(tracks, earlier)))
        self._update_earlier_text()
        self._update_rows(keep_selection=True)

    def _infer_lambda(self, picks: pd.DataFrame) -> float | None:
        """Use the terms at the time of selection: the file may have more labels by now."""
        labels = remove_frames(self._labels.table, picks)
        terms = apu_scene.compute_terms(picks, self._frames, labels)
        sample = picks.reindex(columns=["distance", "uncertainty"]).iloc[terms["rank"] - 1]
        distances = pd.to_numeric(sample["distance"], errors="coerce").to_numpy(float)
        terms["d"] = np.where(np.isnan(distances), terms["d"], compute_distance_term(distances))
        # Where no actor is detected, U depends on the labels too.
        is_detected = sample["uncertainty"].notna().to_numpy()
        return apu_scene.infer_lambda(terms[is_detected] if is_detected.any() else terms)

    def _get_video_labels(self, video_id: str) -> Labels:
        return BoxLabels(self._get_tracks(video_id))

    def _get_video_frames(self, video_id: str) -> pd.DataFrame:
        return self._get_versioned_frames(video_id, self._label_versions[video_id], self.split)

    def _create_frames(self, video_id: str, version: int, split: str) -> pd.DataFrame:
        """Where no actor is detected, U depends on the labels, which may have changed."""
        frames = super()._get_video_frames(video_id)
        if not (version and self.run and frames["uncertainty"].hasnans):
            return frames
        is_undetected = frames["uncertainty"].isna().to_numpy()
        rows = [row for rows in self._store.file.get_frames(video_id).values() for row in rows]
        if rows and all(row.box for row in rows) and frames["u"].to_numpy()[is_undetected].all():
            return frames  # U was 1, and only a label without an actor can lower it.
        u = compute_uncertainty_term(frames, self._get_tracks(video_id))
        return frames.assign(u=np.where(is_undetected, u, frames["u"]))

    def _update_dependent_traits(self, changed_name: str) -> None:
        if changed_name == "propagate" and not self.propagate:
            self._propagator.process.cancel_tasks()
        super()._update_dependent_traits(changed_name)

    def _update_videos(self, video_ids: set[str], edit: FrameEdit | None, advance: bool) -> None:
        shown_key = (self.video, self._get_initial_frame(self.pick)) if self.pick else None
        if video_ids:
            earlier_keys = self._list_row_keys()[: self._find_row_index()]
            self._update_queue(video_ids)
            # An edit of a later frame leaves the start of the file as it is.
            is_later = edit and video_ids == {edit.video_id} and edit[:2] not in self._earlier_keys
            if self.strategy not in _STATELESS_STRATEGIES and not is_later:
                self._update_earlier_text()
            self._update_rows(keep_selection=True)
            keys = self._list_row_keys()
            self._next_index = len(set(earlier_keys).intersection(keys))
            self._keep_frame(shown_key)
            is_own_edit = edit is not None and edit[:2] == shown_key
            if (
                shown_key
                and not is_own_edit
                and shown_key[1] in self._get_labeled_frames(self.video)
            ):
                # Someone else is labeling the same picks, so continue far from them.
                self._next_index += (len(keys) - self._next_index + 1) // 2
        if advance:
            self._select_next_pick()

    def _update_queue(self, video_ids: set[str]) -> None:
        self._has_stale_selector = True
        for video_id in sorted(video_ids & self._get_row_slices(self.split).keys()):
            frames, labeled = self._get_video_frames(video_id), self._get_labeled_frames(video_id)
            self._queue.update_video(video_id, frames, labeled)
        if self.strategy != SAVED_STRATEGY:
            self.budget = self._queue.budget
        self._queue_settings = None if self._queue.is_exhausted else self._get_settings()

    def _find_rank(self, video_id: str, frame: int) -> int:
        """Return the rank of a frame, or 0 if it is not a pick."""
        picks = self.picks
        is_match = (picks["frame"].to_numpy() == frame) & (picks["video"] == video_id).to_numpy()
        return int(is_match.argmax()) + 1 if is_match.any() else 0

    def _keep_frame(self, shown_key: tuple[str, int] | None) -> None:
        """Give the shown pick its new rank, or 0, without moving the playhead."""
        self.pick = self._find_rank(*shown_key) if shown_key else 0
        self._selection = self.video, self.pick, self._get_initial_frame(self.pick)

    def _list_row_keys(self) -> list[tuple[str, int]]:
        rows = self._table_model.rows
        return list(zip(rows["video"].tolist(), rows["frame"].tolist(), strict=True))

    def _find_row_index(self) -> int:
        index = self._table_model.find_row(self.pick)
        return self._next_index if index is None else index

    def _find_next_rank(self) -> int:
        """Return the rank in the row below the shown pick, or 0 if the table has no row."""
        ranks = self._table_model.rows.index
        index = self._find_row_index() + (self.pick in ranks)
        return int(ranks[index if index < len(ranks) else 0]) if len(ranks) else 0

    def _select_next_pick(self) -> None:
        if rank := self._find_next_rank():
            self._select_row(rank)
            self._selection = None  # The playhead moves even if the rank is the same.

    def _open_source(self, video_id: str) -> FrameSource:
        return self._get_source(video_id)

    def _prefetch_pick(self, video_id: str, frame: int) -> None:
        """Send a pick's image ahead of time, so that the browser can show it at once."""
        if self._close_event.wait(_PREFETCH_DELAY_SECONDS) or (video_id, frame) != self._next_key:
            return
        if (source := self._get_source(video_id)).video:
            images = source.encode_frame(frame, source.video.frames([frame])[0], "frames")
            self._send_frames("frames", None, source, {frame: images})

    def _render_page(self) -> None:
        super()._render_page()
        if self._is_watching and (rank := self._find_next_rank()):
            key = self.picks["video"].iloc[rank - 1], self._get_initial_frame(rank)
            if key != self._next_key:
                self._next_key = key
                self._prefetcher.submit(self._prefetch_pick, *key)

    def _on_hello(self) -> None:
        super()._on_hello()
        self._render_page()  # It starts the first prefetch.

    def _build_linear_targets(self, video_id: str, version: int) -> Targets:
        tracks, frame_count = self._get_tracks(video_id), int(self._frame_counts[video_id])
        return build_box_targets(interpolate_boxes(tracks, frame_count), tracks, None, frame_count)

    def _get_targets(self, source: FrameSource) -> tuple[Targets, Targets]:
        """Return the linear targets, and the propagated ones or else the linear ones again."""
        video_id, version = source.video_id, self._label_versions[source.video_id]
        linear = self._get_linear_targets(video_id, version)
        if not (self.propagate and source.video):
            return linear, linear
        row, tracks = self._videos.loc[video_id], self._get_tracks(video_id)
        return linear, self._propagator.get_targets(row, version, tracks, None, lambda: linear)

    def _suggest_rows(
        self, source: FrameSource, frame: int, size: tuple[int, int]
    ) -> list[FrameRow]:
        """Prefer SAM 2's boxes, then a detector's, then interpolated ones, then a map's regions."""
        linear, targets = self._get_targets(source)
        rows = box_suggestions.find_filled_rows(frame, linear, targets)
        if not self.run or frame in linear.labeled_frames or (rows and not has_boxes(self.run)):
            return rows
        classes, video_class = self._list_classes(), self._get_video_class(source.video_id)
        detected_rows = [
            row if row.label in classes else row._replace(label=video_class or row.label)
            for row in box_suggestions.find_detected_rows(self.run, source.video_id, frame, size)
        ]
        tracks = set(self._get_tracks(source.video_id)["track"])
        merged_rows = box_suggestions.merge_suggestions(rows, detected_rows, tracks)
        return merged_rows if targets.confidence is None else rows + merged_rows[len(rows) :]

    def _compare_strategies(self, timeout_seconds: float | None) -> dict[str, pd.DataFrame | None]:
        return {self.strategy: self.picks}

    def _build_scene(self, source: FrameSource, row_key: int) -> Scene:
        scene, (_, targets) = super()._build_scene(source, row_key), self._get_targets(source)
        scene.boxes.append(targets.layers[-1] | {"name": "Suggested"})
        scene.badges += targets.badges
        if not row_key:
            scene.cards[0] |= _EDITING_CARD
        if self.propagate:  # Lanes that appeared later would resize the picture during a drag.
            confidence = targets.get_confidence(source.frame_count)
            series = create_series("SAM 2's confidence", "purple", "area", confidence)
            scene.lanes.append(create_lane("confidence", series))
            add_unsure_frames(scene, confidence)
        return scene

    def _build_controls(self) -> list[Control]:
        propagate = self._propagator.create_control()
        return [propagate if c.name == "compare" else c for c in super()._build_controls()]

    def _build_summary(self) -> Summary:
        counts = self._label_counts
        texts = {
            "Picks left": f"{len(self.picks):,}",
            "Labelled frames": f"{counts.total():,}",
            "Videos with labels": f"{len(+counts):,} of {len(self._videos):,}",
        }
        stats = [Statistic(name=name, text=text) for name, text in texts.items()]
        note = _FINISHED_NOTE.format(self._store.path.name) * self.picks.empty
        return Summary(stats=stats, charts=[], note=note)

    def _add_missing_labels(self) -> None:
        """These labels are from earlier rounds, so they use none of the budget."""
        budget = self.budget
        super()._add_missing_labels()
        self.budget = budget

    def _on_show(self, video: str, frame: int) -> None:
        self.video = video
        self.pick = self._find_rank(video, frame)
        super()._on_show(video, frame)

    def _on_next(self) -> None:
        with self._batch_changes():
            self._select_next_pick()
