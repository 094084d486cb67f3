"""The Finterp dashboard's summary panels: metrics, by class, stopping, and scene or motion."""

from typing import Any

# They import pydantic, which the metrics panel should not wait for.
__lazy_modules__ = ["vidinterp.finterp.stopping", "vidinterp.finterp.stopping_baselines"]

from collections.abc import Sequence

from vidinterp.finterp.analysis import Analysis
from vidinterp.finterp.groups import rank_groups, tabulate_groups
from vidinterp.finterp.metrics import METRIC_DESCRIPTIONS, get_metric_title
from vidinterp.finterp.prefix_table import PrefixTable
from vidinterp.finterp.scene_motion import SceneOrMotion
from vidinterp.finterp.splits import resolve_primary_split
from vidinterp.finterp.stopping import GUARANTEE_NOTE
from vidinterp.finterp.stopping_baselines import evaluate_stopping_methods
from vidinterp.runs.training_marks import is_training_split
from vidinterp.utils.formatting import format_count
from vidinterp.widgets import panels
from vidinterp.widgets.finterp.scene import format_x
from vidinterp.widgets.messages import State, Statistic, Summary
from vidinterp.widgets.panels import create_forest_plot, get_estimates

_HEADLINE_METRICS = ("accuracy", "future_correctness", "cumulative_bs_accuracy", "mean_optimal_x")
_CLASS_METRICS = ("accuracy", "top5_accuracy", "x_accuracy_auc", "mean_optimal_x")
_CURVES = ("x_accuracy", "min_frame_accuracy", "bs_score", "bs_accuracy", "bs_optimal_frames")
_CONFIDENCE_CURVES = {  # legend name and color
    "confidence_correct": ("When right", "orange"),
    "confidence_bs": ("At optimal", "blue"),
    "confidence_min_frame": ("When first right", "green"),
}


def get_short_title(metric: str, agreement: bool) -> str:
    return get_metric_title(metric, agreement).replace("Black-Scholes", "BS")


def format_warning(notes: Sequence[str]) -> str:
    """Join caveats into a `verdict`, which the page shows above the numbers that they affect."""
    return "⚠\N{NO-BREAK SPACE}" + " ".join(notes) if notes else ""


def build_metrics_summary(analysis: Analysis, point: tuple[str, int] | None) -> Summary:
    """Summarize `analysis`, and highlight `point`, the (metric, step) that was clicked."""

    def build_chart(title: str, colors: dict[str, str]) -> State:
        curves = [
            panels.create_interval_curve(get_metric_title(key, agreement), color, table, key)
            | {"key": key}
            for key, color in colors.items()
        ]
        step = point[1] if point and point[0] in colors else None
        chart = panels.create_prefix_chart(title, table["x"], curves)
        return chart | {"help": METRIC_DESCRIPTIONS[next(iter(colors))], "chosen": step}

    table, agreement = analysis.curves, analysis.agreement
    charts = [build_chart(get_short_title(key, agreement), {key: "blue"}) for key in _CURVES]
    colors = {key: color for key, (_, color) in _CONFIDENCE_CURVES.items()}
    return Summary(
        verdict=format_warning(analysis.notes),
        stats=_create_statistics(analysis, _HEADLINE_METRICS),
        charts=[*charts, build_chart("Confidence", colors)],
        hint="Click a point to list its videos",
        keys=[{"name": name, "color": color} for name, color in _CONFIDENCE_CURVES.values()],
    )


def build_class_summary(analysis: Analysis) -> Summary:
    """Rank the classes by earliness, each with its row of the class-by-x heat map."""
    x, title = analysis.table.x, get_short_title("x_accuracy", analysis.agreement)
    curves, classes = tabulate_groups(analysis.metrics_by_split[None], "label")
    classes = rank_groups(classes)
    accuracies = curves["x_accuracy"].to_numpy().reshape(-1, len(x))[classes.index]
    titles = {"x_accuracy_auc": "AUC", "mean_optimal_x": "Optimal x"}
    forest: dict[str, Any] = create_forest_plot(classes, "label", "Class", titles)
    forest["headings"].insert(1, title)
    forest["steps"] = [*map(format_x, x)]
    forest["rows"] = [
        (name, [{"heat": row.round(3).tolist(), "help": format_count(count, "video")}, *cells])
        for (name, cells), row, count in zip(
            forest["rows"], accuracies, classes["videos"], strict=True
        )
    ]
    note = (
        f"Earliest first, over the videos that are correct at the end. {title} runs from 0% "
        f"(empty) to 100% (solid), for x from {format_x(x[0])} to 100%. Some lead by chance."
    )
    stats = _create_statistics(analysis, _CLASS_METRICS)
    return Summary(verdict=format_warning(analysis.notes), stats=stats, forest=forest, note=note)


def _create_statistics(analysis: Analysis, metrics: Sequence[str]) -> list[Statistic]:
    table, agreement = analysis.summary_table, analysis.agreement
    estimates = {metric: get_estimates(table, metric)[0] for metric in metrics if metric in table}
    return [panels.create_estimate(get_short_title(m, agreement), estimates[m]) for m in estimates]


def build_stopping_summary(table: PrefixTable, split: str | None, risk: float) -> Summary:
    split = resolve_primary_split(table.rows, split)
    methods = evaluate_stopping_methods(table, risk, None if split == "all" else split)
    metric = "accuracy" if "accuracy" in methods else "agreement"
    titles = {metric: metric.title(), "earliness": "Earliness", "harmonic_mean": "Harmonic"}
    forest = create_forest_plot(methods, "method", "Stop by", titles | {"disagreement": "Changed"})
    tuning_count, evaluation_count = methods.loc[0, ["tuned_on", "videos"]]
    note = (
        f"With 95% confidence, the calibrated rule changes at most {risk:.0%} of the whole-video "
        f"predictions on similar videos. Tuned on {tuning_count:,} videos, evaluated on "
        f"{evaluation_count:,} others. Earliness is the fraction left unseen, and Harmonic is its "
        f"harmonic mean with accuracy. {GUARANTEE_NOTE}"
    )
    if table.hierarchy is not None:
        note += " Changed counts any change of class, even within a group."
    if is_training_split(split):
        note += " A model is more confident on its training videos than on new ones."
    return Summary(forest=forest, note=note)


def build_probe_summary(result: SceneOrMotion) -> Summary:
    classes = result.classes.sort_values("optimal_x", kind="stable")
    titles = {"real": "Real clip", "repeated": "One frame", "shuffled": "Shuffled"}
    forest = create_forest_plot(classes, "label", "Class", titles | {"optimal_x": "Optimal x"})
    note = "Accuracy by class. Where one repeated frame preserves it, the scene is sufficient."
    return Summary(verdict=format_warning(result.notes[1:]), forest=forest, note=note)
