"""The figures of an analysis by class, or by another column. Each shows its first split."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from vidinterp.errors import InputError
from vidinterp.finterp.groups import rank_groups
from vidinterp.finterp.metrics import get_metric_title
from vidinterp.finterp.plots import X_LABEL, create_chart
from vidinterp.plotting.panels import HeatmapPanel, RankingPanel
from vidinterp.plotting.plotly_renderer import Plot, create_plot

if TYPE_CHECKING:
    from vidinterp.finterp.analysis import Analysis

_EXTREME_COUNT = 15  # The groups shown at each end of a long ranking.


def plot_heatmap(analysis: Analysis) -> Plot:
    """Implement `Analysis.plot_heatmap`."""
    split, x = next(iter(analysis.metrics_by_split)), analysis.table.x
    rows, curves = _rank_first_split(analysis), analysis.get_rows(analysis.curves, split)
    values = curves["x_accuracy"].to_numpy().reshape(-1, len(x))[rows.index]
    names = _format_names(rows[analysis.by], rows["videos"])
    title = get_metric_title("x_accuracy", analysis.agreement)
    panel = HeatmapPanel(
        "", _get_axis_label(analysis), [values], X_LABEL, x=[x], row_names=names, value_label=title
    )
    return _create_plot(analysis, panel)


def plot_ranking(analysis: Analysis) -> Plot:
    """Implement `Analysis.plot_ranking`."""
    groups = _rank_first_split(analysis)
    rows = groups.dropna(subset="mean_optimal_x")
    remarks = ["n counts the videos that are correct at x = 1."]
    if omitted_count := len(groups) - len(rows):
        remarks.append(f"{omitted_count:,} of the {len(groups):,} groups have no such video.")
    y_label = _get_axis_label(analysis)
    if len(rows) > 2 * _EXTREME_COUNT:
        y_label = f"The {_EXTREME_COUNT} earliest and {_EXTREME_COUNT} latest of {len(rows):,}"
        rows = rows.iloc[np.r_[:_EXTREME_COUNT, -_EXTREME_COUNT:0]]
    rows = rows if len(rows) else groups.head(_EXTREME_COUNT)  # Named rows without points.
    names = _format_names(rows[analysis.by], rows["videos"] * rows["accuracy"])
    estimates = rows.filter(regex="^mean_optimal_x(_low|_high)?$").to_numpy().T
    x_label = get_metric_title("mean_optimal_x")
    panel = RankingPanel(
        "", y_label, [estimates[0]], x_label, bounds=[estimates[1:]], row_names=names
    )
    return _create_plot(analysis, panel, *remarks)


def _rank_first_split(analysis: Analysis) -> pd.DataFrame:
    """Return the first split's ranking, indexed by each group's position in that split's curves."""
    if analysis.by is None:
        raise InputError('This analysis has no groups. Pass by= to analyze, as in by="label".')
    rows = analysis.get_rows(analysis.summary_table, next(iter(analysis.metrics_by_split)))
    return rank_groups(rows.reset_index(drop=True))


def _format_names(values: pd.Series, counts: pd.Series) -> list[str]:
    names = values.astype("str").fillna("No value")
    return [f"{name} (n = {count:,.0f})" for name, count in zip(names, counts, strict=True)]


def _get_axis_label(analysis: Analysis) -> str:
    return f"{'Class' if analysis.by == 'label' else analysis.by}, earliest first"


def _create_plot(analysis: Analysis, panel: HeatmapPanel | RankingPanel, *remarks: str) -> Plot:
    metrics = next(iter(analysis.metrics_by_split.values()))
    return create_plot(create_chart({analysis.name: metrics}, [panel], remarks))
