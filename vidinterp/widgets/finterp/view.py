"""The Finterp dashboard, which shows how early a classifier recognizes each video."""

# They import pydantic, which the metrics panel should not wait for.
__lazy_modules__ = ["vidinterp.finterp.stopping", "vidinterp.finterp.stopping_baselines"]

from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import pandas as pd
import traitlets

from vidinterp.errors import InputError
from vidinterp.finterp.analysis import Analysis, analyze_table
from vidinterp.finterp.attribution.result import Attribution, group_by_frame
from vidinterp.finterp.hierarchy import find_group
from vidinterp.finterp.prefix_table import PrefixTable, read_prefix_table
from vidinterp.finterp.scene_motion import analyze_probes
from vidinterp.finterp.stopping import compute_min_video_count
from vidinterp.finterp.stopping_baselines import MIN_EVALUATION_VIDEO_COUNT
from vidinterp.runs.run import ScanRun
from vidinterp.utils.validation import create_value_error
from vidinterp.widgets.dashboard import filter_finished_videos, mark_setting
from vidinterp.widgets.finterp import scene, summary
from vidinterp.widgets.finterp.base import COLUMNS, ScanView, build_video_table, get_model_name
from vidinterp.widgets.finterp.scene import format_x
from vidinterp.widgets.frame_source import FrameSource
from vidinterp.widgets.inputs import RunInputs
from vidinterp.widgets.messages import Summary
from vidinterp.widgets.panels import Control, TableModel
from vidinterp.widgets.scene import Scene

_RISKS = (0.01, 0.05, 0.1, 0.2)
_POINT_TITLES = {  # of the videos that a point of each curve counts
    **dict.fromkeys(["x_accuracy", "confidence_correct"], "Correct"),
    **dict.fromkeys(["min_frame_accuracy", "confidence_min_frame"], "First correct"),
    **dict.fromkeys(["bs_score", "bs_accuracy", "confidence_bs"], "Optimal and correct"),
    "bs_optimal_frames": "Optimal",
}


class FinterpView(ScanView):
    """The dashboard of one scan."""

    risk = mark_setting(traitlets.Enum(_RISKS, 0.05))
    wrong_at_optimal = mark_setting(traitlets.Bool())
    changed_mind = mark_setting(traitlets.Bool())
    point = mark_setting(traitlets.Any())  # the (metric, step) that was clicked
    attribution = mark_setting(traitlets.Any())  # the title of the stored attribution to show

    _panels = {"Metrics": "metrics", "By class": "classes"}  # noqa: RUF012
    _panels |= {"Stopping": "stopping", "Scene or motion": "scene"}

    def __init__(self, run: ScanRun, inputs: RunInputs) -> None:
        videos, model = filter_finished_videos(run, inputs.videos), get_model_name(run)
        self.run, self._prefix_table = run, read_prefix_table(run)
        self._get_analysis = cache(self._compute_analysis)
        self._get_panel = cache(self._build_panel)
        self._get_class_summary = cache(summary.build_class_summary)
        self._table_model = TableModel("video", COLUMNS)
        suffix = f" ({model})" if model else ""
        subtitle = f"How early does the classifier know?{suffix}"
        super().__init__(("finterp", run.path.name, subtitle), videos, inputs)
        self._start_rendering()

    @property
    def analysis(self) -> Analysis:
        """The result of `analyze` under the current settings."""
        return self._get_analysis(self.split, self.use_hierarchy, self.cost)[0]

    def _clear_point(self) -> None:
        self.point = None

    @traitlets.default("risk")
    def _get_default_risk(self) -> float:
        """Return the lowest risk from 5% that the split has enough videos to calibrate."""
        available = len(self.analysis.videos) - MIN_EVALUATION_VIDEO_COUNT
        return next((r for r in _RISKS[1:] if compute_min_video_count(r) <= available), _RISKS[1])

    @traitlets.validate("point")
    def _validate_point(self, proposal: Any) -> tuple[str, int] | None:
        point, steps = proposal.value, range(len(self._prefix_table.x))
        point = tuple(point) if isinstance(point, list) else point
        if point not in [None, *product(_POINT_TITLES, steps)]:
            expected = f"None, or a curve's name and a step from 0 to {steps[-1]}"
            raise create_value_error(point, "point", expected)
        return point and (point[0], int(point[1]))

    def _get_prefix_tables(self) -> list[PrefixTable]:
        return [self._prefix_table]

    def _compute_analysis(
        self, split: str | None, use_hierarchy: bool, cost: str
    ) -> tuple[Analysis, pd.DataFrame]:
        table = replace(self._prefix_table, hierarchy=self._get_hierarchy(use_hierarchy))
        analysis = analyze_table(table, cost, split)
        return analysis, build_video_table(analysis)

    def _get_rows(self) -> pd.DataFrame:
        return self._get_analysis(self.split, self.use_hierarchy, self.cost)[1]

    def _filter_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        if self.point is not None:
            metric, step = self.point
            terms = self.analysis.metrics_by_split[None][metric].terms
            rows = rows.loc[self.analysis.videos["video"][terms[:, step] != 0].tolist()]
        for name in ("wrong_at_optimal", "changed_mind"):
            rows = rows[rows[name]] if getattr(self, name) else rows
        return super()._filter_rows(rows)

    def _update_dependent_traits(self, changed_name: str) -> None:
        super()._update_dependent_traits(changed_name)
        if changed_name == "attribution":
            self.frame_source = self._add_heatmap(self.frame_source)

    def _load_attributions(self, video_id: str) -> dict[str, dict]:
        """Return the arrays of the video's stored attributions by title, longest prefix first."""
        extras = self.run.load_extras(video_id)
        stored = [arrays for name, arrays in extras.items() if name.startswith("attribution-")]
        stored.sort(key=lambda arrays: -arrays["x"])
        return {f"First {format_x(float(arrays['x']))}": arrays for arrays in stored}

    def _load_selected_attribution(self, video_id: str) -> Attribution | None:
        stored = self._load_attributions(video_id)
        arrays = stored.get(self.attribution, next(iter(stored.values()), None))
        return None if arrays is None else group_by_frame(video_id, arrays)

    def _add_heatmap(self, source: FrameSource) -> FrameSource:
        attribution = self._load_selected_attribution(source.video_id)
        heatmap = None if attribution is None else scene.create_attribution_overlay(attribution)
        return replace(source, heatmap=heatmap)

    def _open_source(self, video_id: str) -> FrameSource:
        return self._add_heatmap(super()._open_source(video_id))

    def _get_initial_frame(self, row_key: str) -> int:
        if self.point is None:
            return 0
        is_open = self._selection is not None and self.frame_source.video_id == row_key
        source = self.frame_source if is_open else super()._open_source(row_key)
        return int(self._get_prefixes(self.analysis, source)["last_frame"].iloc[self.point[1]])

    def _build_scene(self, source: FrameSource, row_key: str) -> Scene:
        prefixes, run = self._get_prefixes(self.analysis, source), self.run
        logits = run.logits(row_key) if run.has_logits else None
        group = find_group(prefixes["label"].iloc[0], self.analysis.table.hierarchy)
        clip_length = run.settings["frames"]
        result = scene.build_finterp_scene(prefixes, logits, run.classes, clip_length, group)
        if attribution := self._load_selected_attribution(row_key):
            result.lanes.append(scene.create_attribution_lane(attribution))
        return result

    def _build_controls(self) -> list[Control]:
        controls = super()._build_controls()
        if self.panel == "stopping":
            risk_help = "The fraction of whole-video predictions that stopping may change"
            risks = {f"{risk:.0%}": risk for risk in _RISKS}
            controls.append(Control("menu", "risk", "Risk", risk_help, risks))
        change_help = "The predicted class changes along the video"
        controls += [
            Control("switch", "wrong_at_optimal", "Wrong at optimal", section="table"),
            Control("switch", "changed_mind", "Changed its mind", change_help, section="table"),
        ]
        if self.point is not None:
            metric, step = self.point
            text = f"{_POINT_TITLES[metric]} at {format_x(self.analysis.curves['x'][step])}"
            if self.analysis.agreement:
                text = text.replace("Correct", "Agrees").replace("correct", "agrees")
            controls.append(Control("button", "_clear_point", text, section="table", icon="close"))
        if titles := {title: title for title in self._load_attributions(self.video)}:
            controls.append(Control("menu", "attribution", "Attribution", "", titles, "video"))
        return controls

    def _build_summary(self) -> Summary:
        if self.panel == "metrics":
            return summary.build_metrics_summary(self.analysis, self.point)
        if self.panel == "classes":
            return self._get_class_summary(self.analysis)
        return self._get_panel(self.panel, self.analysis, self.split, self.risk)

    def _build_panel(
        self, panel: str, analysis: Analysis, split: str | None, risk: float
    ) -> Summary:
        """Build a panel under the cost and hierarchy of `analysis`, which the table also shows."""
        cost, hierarchy = analysis.table.cost, analysis.table.hierarchy
        try:
            if panel == "scene":
                return summary.build_probe_summary(analyze_probes(self.run, split, cost, hierarchy))
            table = replace(self._prefix_table, cost=cost, hierarchy=hierarchy)
            stopping = summary.build_stopping_summary(table, split, risk)
            return stopping | {"verdict": summary.format_warning(analysis.notes)}
        except InputError as error:  # The split has too few videos, or the scan has no probes.
            return Summary(verdict=str(error))

    def _on_point(self, key: str, index: int) -> None:
        self.point = None if self.point == (key, index) else (key, index)
