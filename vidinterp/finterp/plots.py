"""Finterp's figures. Each is a `Plot`.

`results` maps run names to `RunMetrics`. A run's position sets its color, so a run that a figure
omits holds None.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from vidinterp.finterp.diagnostics import describe_unknown_videos
from vidinterp.finterp.metrics import (
    EARLINESS_METRICS,
    METRIC_DESCRIPTIONS,
    Metric,
    get_metric_title,
)
from vidinterp.finterp.pairing import filter_rows
from vidinterp.finterp.prefix_table import PrefixTable, RunMetrics
from vidinterp.finterp.pricing import DEFAULT_COST
from vidinterp.finterp.stopping import GUARANTEE_NOTE
from vidinterp.plotting.chart import INTERVAL_NOTE, Chart
from vidinterp.plotting.panels import BarPanel, BasePanel, LinePanel, ScatterPanel
from vidinterp.plotting.plotly_renderer import Plot, create_plot
from vidinterp.runs.training_marks import is_training_split
from vidinterp.utils.formatting import deduplicate_names
from vidinterp.utils.validation import check_choice

if TYPE_CHECKING:
    from vidinterp.finterp.analysis import Analysis
    from vidinterp.finterp.comparison import Comparison

__all__ = ["plot_confidence", "plot_metrics", "plot_stopping", "plot_variants"]

type Runs = Mapping[str, RunMetrics]
type Results = Mapping[str, RunMetrics | None]
X_LABEL = "Fraction of video seen, x"
_CONFIDENCES = {"first correct": "confidence_min_frame", "all correct": "confidence_correct"}
MIN_VIDEO_COUNT = 5  # A point of fewer videos is left out, unless the run itself has fewer.
_STOPPING_LABELS = {
    "accuracy": "Accuracy at the stop",
    "agreement": "Agreement at the stop",
    "earliness": "Earliness",
    "harmonic_mean": "Harmonic mean",
    "disagreement": "Disagreement with the whole video",
}
_COUNT_NOTE = (
    f"Above a panel, n counts the videos behind each point. Points of fewer than {MIN_VIDEO_COUNT} "
    "are left out."
)
_CLIPS = {"real": "Real clip", "repeated": "One frame repeated", "shuffled": "Shuffled frames"}


def plot_metrics(results: Results, metrics: str | Sequence[str] | Mapping[str, str]) -> Plot:
    """Return a figure with a panel for each metric, and a line or a bar for each run.

    Args:
        results: Each run's metrics.
        metrics: Keys of each `RunMetrics`, or a mapping from such keys to y-axis labels.
    """
    runs, y_labels = _drop_omitted(results), metrics if isinstance(metrics, Mapping) else {}
    names = [metrics] if isinstance(metrics, str) else metrics
    panels = [_create_panel(runs, name, y_labels.get(name)) for name in names]
    return create_plot(create_chart(results, panels))


def plot_variants(
    results: Results, label: str, variants: Mapping[str, Results], metrics: Sequence[str]
) -> Plot:
    """Return a figure with a panel for each variant and curve, in which the variant is dashed.

    Args:
        results: Each run's metrics. A run that some variant lacks is omitted.
        label: The name of the solid lines.
        variants: Other results, by the name of their dashed lines.
        metrics: Keys of each `RunMetrics`.
    """
    results = {
        run: result if all(variant.get(run) for variant in variants.values()) else None
        for run, result in results.items()
    }
    runs, panels = _drop_omitted(results), []
    for (name, variant), metric in product(variants.items(), metrics):
        dashed = _create_panel(_drop_omitted({run: variant[run] for run in runs}), metric)
        panels.append(_overlay(_create_panel(runs, metric), dashed, label, name))
    tops = {a.y_label: max(b.y_range[1] for b in panels if b.y_label == a.y_label) for a in panels}
    panels = [replace(panel, min_y_limit=tops[panel.y_label]) for panel in panels]
    return create_plot(create_chart(results, panels, variants=variants.values()))


def plot_confidence(results: Results) -> Plot:
    """Return a figure of `confidence_bs` against each of the two other confidence curves.

    Args:
        results: Each run's metrics, with the three `confidence_*` curves.
    """
    runs, panels = _drop_omitted(results), []
    for name, metric in _CONFIDENCES.items():
        solid = replace(_create_panel(runs, "confidence_bs"), y_label="Mean confidence")
        panels.append(_overlay(solid, _create_panel(runs, metric), "optimal at x", f"{name} at x"))
    return create_plot(create_chart(results, panels))


def plot_stopping(table: pd.DataFrame) -> Plot:
    """Return a figure with a bar for each stopping method.

    Args:
        table: The result of `compare_stopping`.
    """
    panels = []
    for name in table.columns.intersection(list(_STOPPING_LABELS)):
        y, bounds = table[[name]].to_numpy(), _get_bounds(table, name).T[..., None]
        panels.append(BarPanel("", _STOPPING_LABELS[name], list(y), bounds=list(bounds)))
    sizes = "Tuned on {:,} videos and evaluated on {:,} others."
    caption = sizes.format(*table[["tuned_on", "videos"]].iloc[0])
    caption = f"{caption} {GUARANTEE_NOTE} {INTERVAL_NOTE}"
    return create_plot(Chart(table["method"].tolist(), panels, caption))


def plot_analyses(analyses: Sequence[Analysis], metrics: str | Sequence[str] | None) -> Plot:
    """Implement `Analysis.plot`."""
    names = deduplicate_names([analysis.name for analysis in analyses])
    results = _flatten_splits(dict(zip(names, analyses, strict=True)))
    shared = [name for name in analyses[0].curves if all(name in r for r in results.values())]
    defaults = list(METRIC_DESCRIPTIONS)
    return plot_metrics(results, _check_metrics(metrics or defaults, [*defaults, *shared]))


def plot_comparison(comparison: Comparison, metrics: str | Sequence[str] | None) -> Plot:
    """Implement `Comparison.plot`. The baseline's lines lie along 0."""
    runs, curves = _flatten_splits(comparison.analyses), comparison.curves
    x = [result.table.x for result in runs.values()]
    names = _check_metrics(metrics, curves["metric"].unique().tolist())
    panels = [] if metrics else [_create_panel(runs, "x_accuracy")]
    for metric in names if metrics else names[:5]:
        parts = [filter_rows(curves, keys | {"metric": metric}) for keys in comparison.list_keys()]
        estimates = [part.filter(like="difference").to_numpy().T for part in parts]
        counts = [part["videos"].to_numpy(int) for part in parts]
        baseline_count = len(runs) - len(parts)
        estimates = [np.zeros_like(estimates[0])] * baseline_count + estimates
        counts = [counts[0][:0]] * baseline_count + counts
        y_label = f"Δ {get_metric_title(metric, _is_all_agreement(runs))}"
        title = "Videos correct in both" * (metric in EARLINESS_METRICS)
        panel = LinePanel(title, y_label, [], X_LABEL, x, reference_lines={"": 0})
        panels.append(_add_estimates(panel, runs, estimates, counts))
    chart = create_chart(runs, panels, [f"Δ is each run minus {comparison.baseline}."])
    baseline_count = len(comparison.analyses[comparison.baseline].metrics_by_split)
    qualifiers = [
        [*q, "baseline"] if i < baseline_count else q for i, q in enumerate(chart.qualifiers)
    ]
    return create_plot(replace(chart, qualifiers=qualifiers))


def plot_scene_or_motion(classes: pd.DataFrame, table: PrefixTable | None = None) -> Plot:
    """Implement `SceneOrMotion.plot`: a point for each class that has an optimal instant."""
    rows = classes.dropna(subset="optimal_x").sort_values("optimal_x", kind="stable")
    x, x_label = [rows["optimal_x"].to_numpy()], "Mean optimal instant"
    y_label = "Class agreement" if table and table.is_agreement else "Class accuracy"
    base = ScatterPanel("", y_label, [], x_label, x, point_names=[[*rows["label"]]])
    base = replace(base, x_bounds=[_get_bounds(rows, "optimal_x")])
    panels = [
        replace(base, title=title, y=[rows[clip].to_numpy()], bounds=[_get_bounds(rows, clip)])
        for clip, title in _CLIPS.items()
    ]
    name = f"Classes with a correct video ({len(rows)} of {len(classes)})"
    caption = "The optimal instant is the mean over the videos that are correct at the end."
    qualifiers = [_list_qualifiers([table] if table else [])]
    return create_plot(Chart([name], panels, f"{caption} {INTERVAL_NOTE}", qualifiers=qualifiers))


def create_chart(
    results: Results,
    panels: Sequence[BasePanel],
    remarks: Sequence[str] = (),
    variants: Collection[Results] = (),
) -> Chart:
    """Add the legend, and a caption with the notes that all runs share."""
    runs, qualifiers, sizes = _drop_omitted(results), [], []
    for run in runs:
        tables = [_drop_omitted(lines)[run].table for lines in (results, *variants)]
        qualifiers.append(_list_qualifiers(tables))
        sizes.append(" and ".join(dict.fromkeys(f"{table.video_count:,}" for table in tables)))
    if len({len(result.table.x) for result in runs.values()}) > 1:
        remarks = [*remarks, "With fewer steps, more videos are optimal or first correct at each."]
    if any(panel.counts for panel in panels):
        remarks = [*remarks, _COUNT_NOTE]
    if any(panel.bounds for panel in panels):
        remarks = [*remarks, INTERVAL_NOTE]
    notes = {result.table.notes for result in runs.values()}
    caption = " ".join([*(notes.pop() if len(notes) == 1 else ()), *remarks])
    style_indices = [list(results).index(run) for run in runs]
    return Chart(list(runs), panels, caption, style_indices, qualifiers, sizes)


def _list_qualifiers(tables: Sequence[PrefixTable]) -> list[str]:
    """Return the terms without which a figure of a run's solid and dashed lines would mislead."""
    terms = [" and ".join(dict.fromkeys(table.split for table in tables if table.split))]
    for table in tables[:1]:  # The names of the dashed lines describe the other tables.
        is_trained_on = "trained_on" in table.rows and table.rows["trained_on"].any()
        terms += ["training metrics"] * bool(
            is_trained_on and not is_training_split(table.split or "")
        )
        terms += ["possibly training metrics"] * len(describe_unknown_videos(table.rows, table.run))
        terms += ["hierarchy"] * (table.hierarchy is not None)
        terms += [table.cost] * (table.cost != DEFAULT_COST) + ["agreement"] * table.is_agreement
    return list(filter(None, terms))


def _is_all_agreement(runs: Mapping[str, RunMetrics]) -> bool:
    return all(result.table.is_agreement for result in runs.values())


def _drop_omitted(results: Results) -> dict[str, RunMetrics]:
    return {run: result for run, result in results.items() if result}


def _check_metrics(metrics: str | Sequence[str] | None, choices: list[str]) -> list[str]:
    names = [metrics] if isinstance(metrics, str) else metrics or choices
    return [check_choice(name, "metrics", dict.fromkeys(choices)) for name in names]


def _flatten_splits(analyses: Mapping[str, Analysis]) -> dict[str, RunMetrics]:
    return {
        name if split is None else f"{name}, {split}": metrics
        for name, analysis in analyses.items()
        for split, metrics in analysis.metrics_by_split.items()
    }


def _create_panel(runs: Runs, metric: str, y_label: str | None = None) -> BasePanel:
    name = get_metric_title(metric, _is_all_agreement(runs))
    labels = (name, y_label) if y_label else ("", name)
    estimates = [result.estimate(metric) for result in runs.values()]
    panel: BasePanel = BarPanel(*labels, [])
    if estimates[0].ndim > 1:
        panel = LinePanel(*labels, [], X_LABEL, [result.table.x for result in runs.values()])
    counts = [_count_videos(result[metric]) for result in runs.values()]
    return _add_estimates(panel, runs, [rows.reshape(3, -1) for rows in estimates], counts)


def _count_videos(metric: object) -> np.ndarray:
    """Return the size of the denominator at each x. It is empty if `metric` has none."""
    if not isinstance(metric, Metric):
        return np.zeros(0, int)
    return np.broadcast_to(metric.denominator, metric.terms.shape).sum(axis=0).reshape(-1)


def _add_estimates(
    panel: BasePanel, runs: Runs, estimates: list[np.ndarray], counts: list[np.ndarray]
) -> BasePanel:
    """Fill `panel` with each run's values and bounds [3, n], except those of too few videos."""
    totals, kept = [result.table.video_count for result in runs.values()], []
    for rows, count, total in zip(estimates, counts, totals, strict=True):
        is_too_few = count < min(MIN_VIDEO_COUNT, total) if len(count) else False
        kept.append(np.where(is_too_few, np.nan, rows))
    # The legend already has each run's total.
    is_total = all((count == total).all() for count, total in zip(counts, totals, strict=True))
    y, bounds = [rows[0] for rows in kept], [rows[1:] for rows in kept]
    return replace(panel, y=y, bounds=bounds, counts=() if is_total else counts)


def _overlay(solid: BasePanel, dashed: BasePanel, *line_names: str) -> LinePanel:
    fields: dict = {f: [*getattr(solid, f), *getattr(dashed, f)] for f in ("x", "y", "bounds")}
    if solid.counts or dashed.counts:
        no_counts = [np.zeros(0, int)] * len(solid.y)
        fields["counts"] = [*(solid.counts or no_counts), *(dashed.counts or no_counts)]
    return replace(cast(LinePanel, solid), **fields, line_names=line_names)


def _get_bounds(table: pd.DataFrame, name: str) -> np.ndarray:
    return table[[f"{name}_low", f"{name}_high"]].to_numpy().T
