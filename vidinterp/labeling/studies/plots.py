"""The charts and tables that compare the settings of one or more studies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil, inf
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.labeling.evaluation.detections import IOU_THRESHOLDS
from vidinterp.labeling.evaluation.evaluator import MAX_AREAS
from vidinterp.labeling.studies import statistics
from vidinterp.labeling.studies.grid import format_budget
from vidinterp.labeling.studies.statistics import Contrast, compute_differences, compute_means
from vidinterp.plotting.chart import INTERVAL_NOTE, Chart
from vidinterp.plotting.panels import BarPanel, BasePanel, LinePanel
from vidinterp.plotting.plotly_renderer import Plot, create_plot
from vidinterp.plotting.tables import FormattedTable
from vidinterp.utils.validation import check_choice

__all__ = [
    "build_class_table",
    "build_comparison_table",
    "describe_map_versions",
    "format_fixed_parameters",
    "plot_areas",
    "plot_budgets",
    "plot_differences",
    "select_last_round",
]

type Contrasts = Mapping[str, Contrast]  # by study name
# A strategy's index here determines its color in every figure.
STRATEGY_TITLES = {
    "apu": "APU",
    "random": "Random",
    "equidistant": "Equidistant",
    "uncertainty": "Uncertainty",
    "entropy": "Entropy",
    "apu_local": "APU, local",
    "videos": "Whole videos",
    "propagation": "Propagation",
}
METHOD_TITLES = {"linear": "Straight lines", "flow": "Optical flow", "sam2": "SAM 2"}
_HEADINGS = {"strategy": "Strategy", "sigma": "Loss", "lam": "λ", "tau": "τ", "budgets": "Rounds"}
_HEADINGS |= {"encoder": "Starts from", "method": "Filled by", "weight": "Loss weight"}
_SYMBOLS = {"sigma": "σ", "lam": "λ", "tau": "τ"}
_LOSS_NAMES = {0: "masking", inf: "interpolation"}  # Any other σ is MGW.
_GAIN_TITLE = "Paired gain"
_MAX_TICKS = 6
_UNITS = ("video", "frame")


def plot_budgets(
    contrasts: Contrasts, measures: Sequence[str], results: Mapping[str, pd.DataFrame]
) -> Plot:
    """Plot the mean of each measure against the budget, with a panel per study and measure.

    Args:
        contrasts: The result of `find_contrasts`.
        measures: Columns of the studies' `results`.
        results: Each study's `results`. Its rounds at 100% become a reference line.
    """
    panels, values = [], _list_values(contrasts)
    for (name, contrast), measure in product(contrasts.items(), measures):
        supervised = results[name].loc[results[name]["budget"] == 1, measure]
        lines = {"all frames labelled": supervised.mean()} if len(supervised) else {}
        titles = name * (len(contrasts) > 1), _format_measure(measure)
        means = compute_means(contrast.rows, measure)
        panels.append(_build_line_panel(titles, means, contrast.parameter, values, lines))
    return _plot_panels(contrasts, values, panels)


def plot_differences(contrasts: Contrasts, measures: Sequence[str]) -> Plot:
    """Plot each measure's paired gain over the baseline against the budget.

    Args:
        contrasts: The result of `find_contrasts`. The first value of each is its baseline.
        measures: Columns of the studies' `results`.
    """
    panels, values = [], _list_values(contrasts, start=1)
    for name, measure in product(contrasts, measures):
        rows, parameter, (baseline, *_), _ = contrasts[name]
        gains = compute_differences(rows, measure, **{parameter: baseline})
        y_label = (
            f"{_format_measure(measure)}, gain over {format_parameter_value(parameter, baseline)}"
        )
        titles = name * (len(contrasts) > 1), y_label
        panels.append(_build_line_panel(titles, gains, parameter, values, {"": 0}))
    return _plot_panels(contrasts, values, panels)


def plot_areas(contrasts: Contrasts, measures: Sequence[str]) -> Plot:
    """Plot each measure as a group of bars for each actor size.

    Args:
        contrasts: The result of `find_contrasts` on the last round of each study's `by_area`.
        measures: Columns of `by_area`.
    """
    panels, values = [], _list_values(contrasts)
    for name, measure in product(contrasts, measures):
        rows, parameter, *_ = contrasts[name]
        counts = rows.groupby("area")["videos"].first().reindex(list(MAX_AREAS)).dropna()
        ticks = {float(i): f"{area}\n({n:,.0f})" for i, (area, n) in enumerate(counts.items())}
        means = compute_means(rows, measure).set_index("area")
        bars = [means[means[parameter] == value].reindex(counts.index) for value in values]
        y, bounds = [bar["mean"].to_numpy() for bar in bars], [*map(_compute_bounds, bars)]
        titles = name * (len(contrasts) > 1), _format_measure(measure)
        panels.append(BarPanel(*titles, y, "Actor size (test videos)", ticks=ticks, bounds=bounds))
    return _plot_panels(contrasts, values, panels)


def build_comparison_table(
    contrasts: Contrasts, paper: pd.DataFrame | None, threshold: float = 0.5
) -> FormattedTable:
    """Build a table for `Page.table` with each measure's mean and margin, by budget and value.

    Args:
        contrasts: The result of `find_contrasts`.
        paper: Published rows to append, from the datasets with the most budgets in common. Their
            "mAP" is listed under the hit rates, which it most likely is.
        threshold: The IoU threshold of the hit rates and mAP: 0.1, 0.2, 0.3 or 0.5, as in the
            paper. Without `paper`, also 0.75.
    """
    check_choice(threshold, "threshold", IOU_THRESHOLDS[: None if paper is None else 4])
    rows, parameter, *_ = next(iter(contrasts.values()))
    if "overall" in rows:  # a study of masks
        measures = ["overall", "j_seen", "j_unseen", "f_seen", "f_unseen"]
        paper_columns, source = {measure: measure for measure in measures}, "the paper, "
    else:
        paper_columns = {f"{u[0]}_map@{threshold}": f"{u}_hit_rate@{threshold}" for u in _UNITS}
        measures = ["mask_iou", *paper_columns.values(), *(f"{u}_map@{threshold}" for u in _UNITS)]
        source = "the paper's mAP, "
    parts = [_tabulate_means(c, measures).assign(source=f"ours, {n}") for n, c in contrasts.items()]
    if paper is not None:
        is_common = paper["budget"].isin(pd.concat(parts)["budget"])
        common_counts = is_common.groupby(paper["dataset"]).transform("sum")
        paper = paper[common_counts == common_counts.max()]
        paper_rows = paper[[parameter, "budget"]].assign(source=source + paper["dataset"])
        for column in paper_columns.keys() & set(paper):
            paper_rows[_format_measure(paper_columns[column])] = paper[column]
        parts.append(_sort_rows(paper_rows, parameter, _list_values(contrasts), "source"))

    table = pd.concat(parts, ignore_index=True)
    values = table[parameter].map(partial(format_parameter_value, parameter), na_action="ignore")
    keys = {"Source": table["source"], "Labelled": table["budget"], _HEADINGS[parameter]: values}
    numbers = pd.DataFrame(keys).assign(Seeds=table["seeds"].astype("Int64"))
    text = numbers.assign(Labelled=table["budget"].map(format_budget))
    for title in (_format_measure(measures[0]), _GAIN_TITLE, *map(_format_measure, measures[1:])):
        pair = table[[title, f"{title} margin"]]
        numbers = numbers.join(pair)
        cells = statistics.format_means(*pair.to_numpy(float).T, signed=title == _GAIN_TITLE)
        text[title] = pd.Series(cells).where(pair[title].notna())
    return FormattedTable(numbers, text)


def build_class_table(
    contrast: Contrast, picks: pd.DataFrame, paper: pd.DataFrame
) -> FormattedTable:
    """Build a table for `Page.table` with the picks and hit rates of global and local APU by class.

    Args:
        contrast: A result of `find_contrasts` on the last round of a study's `by_class`.
        picks: The study's `picks`, with each video's `label`.
        paper: The published table by class. It is added if it has all of the study's classes.
    """
    groups = contrast.rows.groupby(["label", "strategy"])
    picks = picks.merge(contrast.rows[[*contrast.fixed, "strategy", "seed"]].drop_duplicates())
    frame_counts = picks.groupby(["label", "strategy"]).size().unstack(fill_value=0)
    parts = {"Frames": frame_counts / picks.groupby("strategy")["seed"].nunique()}
    for unit in _UNITS:
        parts[f"{unit.title()} hits"] = groups[f"{unit}_hit_rate@0.5"].mean().unstack()
    labels = parts["Frames"].index.union(parts["Frame hits"].index)
    if set(labels) <= set(paper["label"]):
        paper = paper.pivot(index="label", columns="strategy")
        parts |= {"Paper's frames": paper["frames"], "Paper's v-AP": paper["v_ap@0.5"]}
        parts["Paper's f-AP"] = paper["f_ap@0.5"]
    numbers, text = (pd.DataFrame(index=labels.rename("Class")) for _ in range(2))
    for title, (strategy, scope) in product(parts, [("apu", "global"), ("apu_local", "local")]):
        heading, scale = f"{title}, {scope}", 1 if "frames" in title.lower() else 100
        numbers[heading] = parts[title][strategy]
        text[heading] = (scale * numbers[heading]).round().astype("Int64")
    return FormattedTable(numbers.reset_index(), text.reset_index())


def select_last_round(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of each setting's last round.

    Args:
        table: A study's `results`, `by_class` or `by_area`.
    """
    return table[table["round"] == table["budgets"].str.count("%")]


def describe_map_versions(studies: Mapping[str, Any]) -> list[str]:
    """Return a note if the studies' mAP values are not comparable, or else an empty list.

    Args:
        studies: Each `Study`, by name.
    """
    old = [name for name, study in studies.items() if study.measures_version == 1]
    note = (
        f"The mAP of {', '.join(old)} ranks a box only under its top class, and is not "
        "comparable with the other studies' mAP."
    )
    return [note] if 0 < len(old) < len(studies) else []


def format_fixed_parameters(contrasts: Contrasts) -> str:
    """Return a caption's sentence that lists the parameters which the compared settings share.

    Args:
        contrasts: The result of `find_contrasts`.
    """
    texts = {}
    for name, contrast in contrasts.items():
        items = [(k, v) for k, v in contrast.fixed.items() if v not in ("", "linear", "gaussian")]
        texts[name] = "; ".join(format_parameter_value(*item) for item in items)
    distinct = set(texts.values())
    parts = distinct if len(distinct) == 1 else [f"{text} in {n}" for n, text in texts.items()]
    return f"Held fixed: {'. '.join(parts)}."


def format_parameter_value(parameter: str, value: Any) -> str:
    match parameter:
        case "strategy":
            return STRATEGY_TITLES.get(value, value)
        case "encoder":
            return f"encoder {value}"
        case "method":
            return METHOD_TITLES[value]
        case "weight":
            return "Confidence weights" if value == "confidence" else "Gaussian weights"
        case "budgets":
            steps = value.split()
            return ", ".join(steps if len(steps) < 5 else [*steps[:2], "…", steps[-1]])
    text = f"{_SYMBOLS[parameter]} = {value:g}".replace("inf", "∞")
    return f"{_LOSS_NAMES.get(value, 'MGW')} ({text})" if parameter == "sigma" else text


def _format_measure(measure: str) -> str:
    return measure.replace("_", " ").capitalize().replace("iou", "IoU").replace("map", "mAP")


def _compute_bounds(means: pd.DataFrame) -> np.ndarray:
    return means["mean"].to_numpy() + np.outer([-1, 1], means["margin"])


def _tabulate_means(contrast: Contrast, measures: list[str]) -> pd.DataFrame:
    """Return a mean and a margin column for each measure, and for the gain in the first."""
    rows, parameter, values, _ = contrast
    means = {_format_measure(measure): compute_means(rows, measure) for measure in measures}
    means[_GAIN_TITLE] = compute_differences(rows, measures[0], **{parameter: values[0]})
    keys = [parameter, "budget"]
    table = means[_format_measure(measures[0])][[*keys, "seeds"]]
    for title, part in means.items():
        names = {"mean": title, "margin": f"{title} margin"}
        table = table.merge(part[[*keys, *names]].rename(columns=names), how="left", on=keys)
    return _sort_rows(table, parameter, values)


def _sort_rows(table: pd.DataFrame, parameter: str, values: list[Any], *keys: str) -> pd.DataFrame:
    ranks = table[parameter].map({value: index for index, value in enumerate(values)})
    return table.assign(rank=ranks).sort_values([*keys, "budget", "rank"], kind="stable")


def _list_values(contrasts: Contrasts, start: int = 0) -> list[Any]:
    return list(dict.fromkeys(value for c in contrasts.values() for value in c.values[start:]))


def _build_line_panel(
    titles: tuple[str, str], means: pd.DataFrame, parameter: str, values: list[Any], lines: dict
) -> LinePanel:
    """Build a curve for each of `values`. `titles` are those of the panel and its y axis."""
    means = means.sort_values("budget")
    curves = [means[means[parameter] == value] for value in values]
    x, y = ([curve[name].to_numpy() for curve in curves] for name in ("budget", "mean"))
    budgets = means["budget"].unique()
    tick_budgets = {*budgets[:: ceil(len(budgets) / _MAX_TICKS)], budgets[-1]}
    ticks = {budget: format_budget(budget) for budget in tick_budgets}
    panel = LinePanel(*titles, y, "Training frames labelled", x, ticks=ticks, is_zoomed=True)
    return replace(panel, bounds=[*map(_compute_bounds, curves)], reference_lines=lines)


def _plot_panels(contrasts: Contrasts, values: list[Any], panels: Sequence[BasePanel]) -> Plot:
    parameter = next(iter(contrasts.values())).parameter
    styles = [list(STRATEGY_TITLES).index(v) for v in values] if parameter == "strategy" else []
    names = [format_parameter_value(parameter, value) for value in values]
    return create_plot(Chart(names, panels, f"Means over seeds. {INTERVAL_NOTE}", styles))
