"""The video table and the settings that the dashboards for one scan and for several share."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.finterp.analysis import Analysis
from vidinterp.finterp.costs import find_missing_gradients
from vidinterp.finterp.prefix_table import PrefixTable
from vidinterp.finterp.prefixes import add_last_frames
from vidinterp.finterp.pricing import COSTS, GRADIENT_FREE_COST
from vidinterp.finterp.splits import list_splits
from vidinterp.runs.run import ScanRun
from vidinterp.runs.training_marks import UNASSIGNED_SPLIT
from vidinterp.widgets.dashboard import ChoiceSetting, Dashboard, check_in_split
from vidinterp.widgets.finterp.scene import format_x
from vidinterp.widgets.frame_source import FrameSource, open_frame_source
from vidinterp.widgets.inputs import RunInputs
from vidinterp.widgets.panels import SEARCH_CONTROL, Column, Control

_OUTCOMES_HELP = "Each prefix: tall green if right, flat red if wrong. The tick is the optimal one."
COLUMNS = (
    Column("video", "Video", "minmax(0, 6fr)", "path"),
    Column("label", "Class", "minmax(0, 4fr)"),
    Column("outcomes", "Prefixes", "80px", "outcomes", str, _OUTCOMES_HELP, "correct_count"),
    Column("first_correct_x", "First", "38px", "number", format_x, "The first correct prefix"),
    Column("optimal_x", "Optimal", "48px", "number", format_x, "The prefix of the lowest price"),
)
_COST_TITLES = dict(
    zip(COSTS, ("Black-Scholes", "Time only", "Gradient only", "Spot"), strict=True)
)


def build_video_table(analysis: Analysis) -> pd.DataFrame:
    """Return a row for each video. One that the metrics exclude has no label or instants."""
    correct, optimal = analysis.table.get_array("correct"), analysis.table.get_array("optimal")
    predicted = pd.factorize(analysis.prefixes["predicted"])[0].reshape(correct.shape)
    video_ids = analysis.table.final_rows["video"].array
    rows = analysis.videos.set_index("video").reindex(video_ids).rename_axis(None)
    outcomes = np.array(list("01-+"))[correct + 2 * optimal]  # a character for each prefix
    return rows.assign(
        video=video_ids,
        outcomes=outcomes.view(f"U{correct.shape[1]}").ravel(),
        correct_count=correct.sum(axis=1),
        wrong_at_optimal=rows["optimal_x"].notna() & ~(correct & optimal).any(axis=1),
        changed_mind=(predicted != predicted[:, :1]).any(axis=1),
    )


def get_model_name(run: ScanRun) -> str:
    """Return the name of the run's model, if any, without the directories of a local one."""
    return Path(run.info.get("model") or "").name


def get_video_splits(videos: pd.DataFrame) -> pd.Series:
    """Return the `split` column of `videos` by video id, with no missing value."""
    splits = videos.reindex(columns=["split"])["split"].astype("str").fillna(UNASSIGNED_SPLIT)
    return splits.set_axis(videos["video"].array)


class ScanView(Dashboard):
    """Holds the settings of an analysis, which apply to every panel, the table and the player."""

    cost = ChoiceSetting(None)
    use_hierarchy = ChoiceSetting(False)
    split = ChoiceSetting(None)
    label = ChoiceSetting(None)
    panel = ChoiceSetting(None)

    run: ScanRun
    _panels: dict[str, str]  # the values of `panel`, by tab title

    def __init__(
        self, header: tuple[str, str, str], videos: pd.DataFrame, inputs: RunInputs
    ) -> None:
        """`header` holds the view name, title and subtitle."""
        self._hierarchy, self._was_cost_forced = inputs.hierarchy, False
        super().__init__(*header, videos)
        self.split = self._get_choices("split")[0]
        # A stored hierarchy is off initially, so that the page agrees with analyze(run).
        self.use_hierarchy = "hierarchy" in inputs.overrides and self._hierarchy is not None
        self.cost = self._get_choices("cost")[0]
        self.panel = next(iter(self._panels.values()))

    def _get_prefix_tables(self) -> list[PrefixTable]:
        """Return the table of each run that is shown, without a hierarchy."""
        raise NotImplementedError

    def _get_splits(self) -> pd.Series:
        """Return the split of each video that can be shown, by id."""
        return get_video_splits(self._videos)

    def _get_hierarchy(self, use_hierarchy: bool) -> pd.DataFrame | None:
        return self._hierarchy if use_hierarchy else None

    def _get_class_names(self) -> pd.DataFrame:
        return self._get_rows()

    def _get_choices(self, name: str) -> list[Any]:
        if name == "label":
            return [None, *self._get_rows()["label"].dropna().unique()]
        if name == "cost":
            hierarchy = self._get_hierarchy(self.use_hierarchy)
            tables = (replace(table, hierarchy=hierarchy) for table in self._get_prefix_tables())
            return [GRADIENT_FREE_COST] if any(map(find_missing_gradients, tables)) else [*COSTS]
        if name == "use_hierarchy":
            return [False] if self._hierarchy is None else [False, True]
        if name == "split":
            splits = self._get_splits().drop_duplicates()
            return list_splits(splits.to_frame("split")) if len(splits) > 1 else [None]
        return list(self._panels.values())

    def _filter_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows if self.label is None else rows[rows["label"] == self.label]
        return super()._filter_rows(rows)

    def _prepare_export(self, video_ids: list[str]) -> pd.DataFrame:
        check_in_split(video_ids, self._get_rows().index, self.split)
        return super()._prepare_export(video_ids)

    def _update_dependent_traits(self, changed_name: str) -> None:
        # The hierarchy, or the other run, may lack the gradient norms that most costs need.
        costs = self._get_choices("cost")
        if self.cost not in costs or (self._was_cost_forced and changed_name != "cost"):
            self.cost = costs[0]
        self._was_cost_forced = len(costs) == 1
        if changed_name == "video" and self.split is not None:
            self.split = self._get_splits()[self.video]
        if self.label not in self._get_choices("label"):
            self.label = None
        rows = self._get_rows()
        if self.video not in rows.index and self._filter_rows(rows).empty:
            self.video = rows.index[0]  # No row can be selected, but the player needs a video.

    def _open_source(self, video_id: str) -> FrameSource:
        rows = self.run.prefixes[self.run.prefixes["video"] == video_id]
        frame_count = int(rows["last_frame"].max()) + 1 if "last_frame" in rows else None
        return open_frame_source(self._videos.loc[video_id], frame_count, len(rows))

    def _get_prefixes(self, analysis: Analysis, source: FrameSource) -> pd.DataFrame:
        rows = analysis.prefixes[analysis.prefixes["video"] == source.video_id]
        return add_last_frames(rows, source.frame_count)

    def _build_controls(self) -> list[Control]:
        costs = {_COST_TITLES[cost]: cost for cost in self._get_choices("cost")}
        labels = {"All classes": None} | {n: n for n in sorted(self._get_choices("label")[1:])}
        splits = {split: split for split in self._get_choices("split") if split}
        hierarchy_help = "Count a prediction as correct if it is in the label's group"
        if is_missing := self._hierarchy is None:
            hierarchy_help = "Pass a hierarchy to explore() or serve to use this"
        return [
            Control("segments", "panel", choices=self._panels),
            *([Control("menu", "split", "Split", choices=splits)] if splits else []),
            Control("menu", "cost", "Cost", "What the optimal instant minimizes", costs),
            Control("switch", "use_hierarchy", "Hierarchy", hierarchy_help, disabled=is_missing),
            SEARCH_CONTROL,
            Control("menu", "label", help="Class", choices=labels, section="table"),
        ]

    def _on_class(self, label: str) -> None:
        self.label = None if label == self.label else label
