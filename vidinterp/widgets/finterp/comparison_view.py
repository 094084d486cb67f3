"""The comparison dashboard, which shows whether one model is earlier than another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import pandas as pd
import traitlets

from vidinterp.errors import InputError
from vidinterp.finterp.analysis import Analysis
from vidinterp.finterp.comparison import Comparison, compare_tables, read_prefix_tables
from vidinterp.finterp.hierarchy import find_group
from vidinterp.finterp.pairing import filter_rows, pair_tables
from vidinterp.finterp.prefix_table import PrefixTable
from vidinterp.runs.run import ScanRun, open_scan
from vidinterp.utils.formatting import format_count
from vidinterp.widgets import panels
from vidinterp.widgets.dashboard import ChoiceSetting
from vidinterp.widgets.finterp.base import (
    COLUMNS,
    ScanView,
    build_video_table,
    get_model_name,
    get_video_splits,
)
from vidinterp.widgets.finterp.scene import (
    create_dots,
    create_group_badges,
    create_log_lane,
    format_x,
)
from vidinterp.widgets.finterp.summary import format_warning, get_short_title
from vidinterp.widgets.frame_source import FrameSource
from vidinterp.widgets.inputs import RunInputs
from vidinterp.widgets.messages import Badge, Summary
from vidinterp.widgets.panels import Column, Control, create_interval_curve, create_prefix_chart
from vidinterp.widgets.scene import Scene, create_bar, create_card, create_lane, create_mark

_COLORS = ("blue", "orange")  # of the baseline and of the other run
_HEADLINE_METRICS = ("mean_optimal_x", "mean_first_correct_x", "accuracy")
_SHIFT_HELP = "Its optimal instant minus the baseline's, if both are correct at the end"
_format_shift = "{:+z.0%}".format


class ComparisonView(ScanView):
    """Compares the run named `other` with the first of `runs`, the baseline.

    Only these two are paired, so a third run affects neither their videos, steps nor cost.
    """

    other = ChoiceSetting(None)

    _panels = {"Overall": "overall", "By class": "classes"}  # noqa: RUF012

    def __init__(self, runs: Sequence[Any] | Mapping[str, Any], **input_options: Any) -> None:
        if len(runs) < 2:
            raise InputError(f"A comparison needs two runs or more, got {len(runs)}.")
        scans = [*map(open_scan, runs.values() if isinstance(runs, Mapping) else runs)]
        named_scans = dict(zip(runs, scans, strict=True)) if isinstance(runs, Mapping) else scans
        self._tables = read_prefix_tables(named_scans)
        self._baseline, *self._other_names = self._tables
        pairs = zip(self._tables, scans, strict=True)
        self._legend_names = {name: _add_model_name(name, scan) for name, scan in pairs}
        self._get_paired_splits = cache(self._pair_videos)
        self._get_comparison = cache(self._compute_comparison)
        self.run, inputs = scans[0], RunInputs(scans[0], **input_options)
        title = f"{' or '.join(self._other_names)} against {self._baseline}"
        header = "compare", title, "Is one model earlier than another?"
        super().__init__(header, inputs.videos, inputs)
        self._table_model = panels.TableModel("video", self._create_columns())
        self._start_rendering()

    @property
    def comparison(self) -> Comparison:
        """The result of `compare` for the baseline and `other`, under the current settings."""
        return self._get_comparison(self.other, self.split, self.use_hierarchy, self.cost)[0]

    @traitlets.default("other")
    def _get_default_other(self) -> str:
        """Return the first run that can be paired. If none can, raise the first one's error."""
        errors = []
        for name in self._other_names:
            try:
                self._get_paired_splits(name)
                return name
            except InputError as error:
                errors.append(error)
        raise errors[0]

    @traitlets.validate("other")
    def _validate_other(self, proposal: Any) -> str:
        self._get_paired_splits(proposal.value)  # It raises if the two cannot be paired.
        return proposal.value

    def _get_pair(self, other: str) -> dict[str, PrefixTable]:
        return {name: self._tables[name] for name in (self._baseline, other)}

    def _pair_videos(self, other: str) -> pd.Series:
        """Return the split of each video on which `other` is compared with the baseline."""
        paired, _ = pair_tables(self._get_pair(other), None)
        return get_video_splits(paired[self._baseline].final_rows)

    def _compute_comparison(
        self, other: str, split: str | None, use_hierarchy: bool, cost: str
    ) -> tuple[Comparison, pd.DataFrame]:
        hierarchy = self._get_hierarchy(use_hierarchy)
        tables = {n: replace(t, hierarchy=hierarchy) for n, t in self._get_pair(other).items()}
        result = compare_tables(tables, cost, split)
        first, second = (build_video_table(a)["outcomes"] for a in result.analyses.values())
        rows = result.videos.set_axis(result.videos["video"].array)
        return result, rows.assign(outcomes=first, other=second)

    def _get_prefix_tables(self) -> list[PrefixTable]:
        return list(self._get_pair(self.other).values())

    def _get_splits(self) -> pd.Series:
        return self._get_paired_splits(self.other)

    def _get_choices(self, name: str) -> list[Any]:
        return self._other_names if name == "other" else super()._get_choices(name)

    def _get_rows(self) -> pd.DataFrame:
        return self._get_comparison(self.other, self.split, self.use_hierarchy, self.cost)[1]

    def _check_video_id(self, video_id: str) -> str:
        if super()._check_video_id(video_id) not in self._get_splits().index:
            runs = f"{self._baseline} and {self.other}"
            raise InputError(f"{runs} are not compared on {video_id!r}. Choose a paired video.")
        return video_id

    def _update_dependent_traits(self, changed_name: str) -> None:
        if self.split not in (splits := self._get_choices("split")):
            self.split = splits[0]
        super()._update_dependent_traits(changed_name)
        self._table_model.columns = self._create_columns()

    def _create_columns(self) -> list[Column]:
        def create_column(name: str, run: str, color: str, sort_by: str) -> Column:
            description = f"{self._legend_names[run]}. {COLUMNS[2].help}"
            return COLUMNS[2]._replace(
                name=name, title=run, color=color, help=description, sort_by=sort_by
            )

        return [
            *COLUMNS[:2],
            create_column("outcomes", self._baseline, _COLORS[0], "baseline_share_correct"),
            create_column("other", self.other, _COLORS[1], "share_correct"),
            Column("optimal_x_difference", "Moved", "46px", "number", _format_shift, _SHIFT_HELP),
        ]

    def _get_compared_runs(self) -> list[tuple[str, str, Analysis]]:
        """Return the name, color and analysis of the baseline and of the other run."""
        names = zip((self.comparison.baseline, self.other), _COLORS, strict=True)
        return [(name, color, self.comparison.analyses[name]) for name, color in names]

    def _build_controls(self) -> list[Control]:
        names = {name: name for name in self._get_choices("other")}
        menu = Control("menu", "other", "Other", choices=names)
        return super()._build_controls() + [menu] * (len(names) > 1)

    def _build_summary(self) -> Summary:
        result, keys, runs = self.comparison, {"run": self.other}, self._get_compared_runs()
        baseline, warning = runs[0][2], format_warning(result.notes)
        difference = f"{self.other} minus {result.baseline}, in points"
        legend = [{"name": self._legend_names[name], "color": color} for name, color, _ in runs]

        def get_title(metric: str) -> str:
            return f"Δ {get_short_title(metric, baseline.agreement)}"

        if self.panel == "classes":
            rows = filter_rows(result.classes, keys)
            titles = {metric: get_title(metric) for metric in rows["metric"].unique()}
            table = rows.pivot(index="label", columns="metric").loc[rows["label"].unique()]
            table.columns = [name.replace("difference", metric) for name, metric in table.columns]
            forest = panels.create_forest_plot(table.reset_index(), "label", "Class", titles, True)
            note = f"Δ is {difference}. Some classes differ by chance."
            return Summary(verdict=warning, forest=forest, keys=legend, note=note)
        x = baseline.curves["x"]
        curves = [create_interval_curve(n, color, a.curves, "x_accuracy") for n, color, a in runs]
        charts = [create_prefix_chart(get_short_title("x_accuracy", baseline.agreement), x, curves)]
        for metric in ("x_accuracy", "bs_optimal_frames"):
            rows = filter_rows(result.curves, keys | {"metric": metric})
            curve = create_interval_curve("Difference", "purple", rows, "difference")
            charts.append(create_prefix_chart(get_title(metric), x, [curve], is_difference=True))
        rows = filter_rows(result.summary, keys).set_index("metric").loc[[*_HEADLINE_METRICS]]
        estimates = zip(rows.index, panels.get_estimates(rows, "difference"), strict=True)
        video_count = format_count(self._get_rows()["optimal_x_difference"].count(), "video")
        note = f"Δ is {difference}. Instants are compared on the {video_count} that both get right."
        claims = [f"{claim}." for claim, _ in result.get_claims(keys)]
        return Summary(
            verdict=" ".join([*claims, warning]).strip(),
            stats=[panels.create_estimate(get_title(m), values, True) for m, values in estimates],
            charts=charts,
            keys=legend,
            note=note,
        )

    def _build_scene(self, source: FrameSource, row_key: str) -> Scene:
        runs = [
            (name, color, self._get_prefixes(analysis, source))
            for name, color, analysis in self._get_compared_runs()
        ]
        baseline = runs[0][2]
        frames, label = baseline["last_frame"].to_numpy(), baseline["label"].iloc[0]
        group = find_group(label, self._get_hierarchy(self.use_hierarchy))
        series = [create_dots(name, color, rows["p_label"], frames) for name, color, rows in runs]
        lanes = [create_lane("label", *series) | {"hint": "probability of the label"}]
        marks, cards = [create_mark(frame) for frame in frames], []
        for name, color, rows in runs:
            lanes.append(create_log_lane(name, color, rows["log_price"], frames))
            lanes[-1]["hint"] = "price, log scale"
            marks.append(create_mark(frames[rows["optimal"].argmax()], f"Optimal: {name}", color))
        for step, (x, frame) in enumerate(zip(baseline["x"], frames.tolist(), strict=True)):
            bars = []
            for name, color, rows in runs:
                predicted, p, correct = rows.iloc[step][["predicted", "p_predicted", "correct"]]
                outcome = f"✓ {group or ''}".strip() if correct else "✗"
                bars.append(create_bar(predicted, p, color, outcome, f"{p:.1%}"))
                bars[-1]["heading"] = self._legend_names[name]
            title, subtitle = f"First {format_x(x)}", "Each model's prediction"
            cards.append(create_card(title=title, subtitle=subtitle, bars=bars, until=frame))
        badges = [Badge(text=label, color="green"), *create_group_badges(group)]
        return Scene(lanes, marks, [], cards, badges if baseline["labelled"].iloc[0] else [])


def _add_model_name(name: str, scan: ScanRun) -> str:
    model = get_model_name(scan)
    return name if model in ("", name) else f"{name} ({model})"
