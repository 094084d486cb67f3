"""`analyze`: from a scan or a prefixes table to Finterp's metrics."""

__lazy_modules__ = [
    "vidinterp.finterp.group_plots",
    "vidinterp.finterp.plots",
    "vidinterp.plotting.chart",
    "vidinterp.plotting.plotly_renderer",
]

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pandas as pd

from vidinterp.data.tables import TableSource
from vidinterp.finterp.costs import Cost, price_prefixes
from vidinterp.finterp.diagnostics import collect_notes
from vidinterp.finterp.group_plots import plot_heatmap, plot_ranking
from vidinterp.finterp.groups import add_group_column, rank_groups, tabulate_groups
from vidinterp.finterp.hierarchy import Hierarchy
from vidinterp.finterp.metrics import compute_curves, compute_summary, compute_top5_accuracy
from vidinterp.finterp.plots import plot_analyses
from vidinterp.finterp.prefix_table import PrefixTable, RunMetrics, read_prefix_table
from vidinterp.finterp.pricing import DEFAULT_COST
from vidinterp.finterp.splits import list_splits, resolve_split, select_split
from vidinterp.plotting.chart import Labels, Size
from vidinterp.plotting.plotly_renderer import Plot
from vidinterp.runs.base import Run
from vidinterp.stats import INTERVAL_SUFFIXES
from vidinterp.utils.formatting import PrintableResult, format_estimate_columns

_ACCURACY_NAMES = ["accuracy", "x_accuracy", "x_accuracy_auc", "top5_accuracy", "x_top5_accuracy"]
_RANKING_COLUMNS = ["videos", "mean_optimal_x", "x_accuracy_auc", "accuracy", "top5_accuracy"]


@dataclass(frozen=True, repr=False, eq=False)
class Analysis(PrintableResult):
    """Finterp's metrics, each with its 95% interval in `NAME_low` and `NAME_high`.

    Splits are never pooled. With several, each table has a `split` column. It also has the column
    that `by` names, and `cost` unless that is "black_scholes".

    Attributes:
        curves: A row per x, for each split and group.
        videos: A row per video that the metrics count.
        summary_table: The single-valued metrics, with a row per split and group.
        table: The source of `prefixes`, `agreement`, `notes` and `cost`.
        metrics_by_split: The `Metric` objects, test split first. The key is None without several.
        name: The run's directory name, and the options that differ from their defaults.
        by: The column that defines the groups, if any.
    """

    curves: pd.DataFrame
    videos: pd.DataFrame
    summary_table: pd.DataFrame
    table: PrefixTable
    metrics_by_split: dict[str | None, RunMetrics]
    name: str
    by: str | None = None

    @property
    def prefixes(self) -> pd.DataFrame:
        """The input rows, unlabeled videos included, with `correct`, `log_price` and `optimal`."""
        return self.table.rows

    @property
    def agreement(self) -> bool:
        """Whether no video has a label, so that correct means equal to the prediction at x = 1."""
        return self.table.is_agreement

    @property
    def notes(self) -> tuple[str, ...]:
        """Which videos were left out, and other caveats about the metrics."""
        return self.table.notes

    @property
    def cost(self) -> str:
        """The name of what the optimal instants minimize."""
        return self.table.cost

    @property
    def summary(self) -> pd.Series:
        """The numbers of `summary_table`, indexed by metric, and then by any split and group."""
        numbers = self.summary_table.drop(columns="cost", errors="ignore")
        if not (keys := self._get_keys()):
            return numbers.astype(float).iloc[0].rename(None)
        stacked = cast(pd.Series, numbers.set_index(keys).astype(float).stack())
        return stacked.reorder_levels([len(keys), *range(len(keys))])

    @property
    def ranking(self) -> pd.DataFrame:
        """`summary_table`, with each split's groups from the earliest mean optimal instant."""
        splits = (self.get_rows(self.summary_table, split) for split in self.metrics_by_split)
        return pd.concat(map(rank_groups, splits), ignore_index=True)

    def get_rows(self, table: pd.DataFrame, split: str | None) -> pd.DataFrame:
        """Return the rows of one of the tables for a key of `metrics_by_split`."""
        return table if split is None else table[table["split"] == split]

    def plot_heatmap(self) -> Plot:
        """Return a figure of the x-accuracy of each group of `by`, in the order of `ranking`."""
        return plot_heatmap(self)

    def plot_ranking(self) -> Plot:
        """Return a figure of each group's mean optimal instant. Of many, it shows both extremes."""
        return plot_ranking(self)

    def plot(
        self,
        *others: "Analysis",
        metrics: str | Sequence[str] | None = None,
        labels: Labels = None,
        title: str | None = None,
        size: Size = None,
        intervals: bool = True,
    ) -> Plot:
        """Return a plotly figure, which also has `save`, with a line for each analysis and split.

        Args:
            *others: Analyses to overlay.
            metrics: Columns of `curves`, or "future_correctness". By default, all nine.
            labels: A legend name for each series, or a dict from displayed texts to new ones.
            title: A title above the figure. By default, there is none.
            size: "one_column", "two_columns", or (width, height) in inches.
            intervals: Whether to draw the 95% intervals.
        """
        return plot_analyses([self, *others], metrics).customize(labels, title, size, intervals)

    def _get_keys(self) -> list[str]:
        return list(self.summary_table.loc[:, :"videos"].columns[:-1])

    def _get_sections(self) -> list[str | pd.DataFrame]:
        def format_table(table: pd.DataFrame) -> pd.DataFrame:
            names = table.columns.intersection(_ACCURACY_NAMES) if self.agreement else []
            renamed = {name: name.replace("accuracy", "agreement") for name in names}
            return format_estimate_columns(table).rename(columns=renamed)

        header = "\n".join(
            [f"Finterp: {self.name}", *self.notes, "The brackets hold 95% intervals."]
        )
        if self.by is not None:
            columns = [name + suffix for name in _RANKING_COLUMNS for suffix in INTERVAL_SUFFIXES]
            return [
                header,
                format_table(self.ranking.filter([*self._get_keys(), *columns, "cost"])),
            ]
        summary, curves = map(format_table, (self.summary_table, self.curves.round({"x": 4})))
        summary.index = summary.pop("split") if "split" in summary else pd.Index(["value"])
        summary = summary.T.rename_axis(columns=None)
        return [
            header,
            summary.reset_index(names="metric", allow_duplicates=True),
            curves.filter(regex="^(split|x|x_.*|min_frame_accuracy)$"),
            curves.filter(regex="^(split|x|bs_.*|cost)$"),
        ]


def analyze(
    run_or_prefixes: Run | TableSource,
    hierarchy: Hierarchy | None = None,
    cost: Cost | None = None,
    split: str | None = None,
    by: str | None = None,
) -> Analysis:
    """Price every prefix, and compute Finterp's six metrics and its confidence curves.

    Args:
        run_or_prefixes: A scan, its directory, or a prefixes table as a DataFrame or a file.
        hierarchy: Groups of classes, as a `label,group` table, a dict or a JSON file. A prediction
            in the label's group counts as correct.
        cost: What the optimal instant minimizes: "black_scholes", an ablation ("time_only",
            "gradient_only" or "spot"), or a function from the prefixes table to one cost per row.
            By default "black_scholes", or "time_only" if there are no gradient norms.
        split: The split to analyze. By default, each split is analyzed separately.
        by: "label", or a column of the manifest or table. Each value gets its own metrics.

    Returns:
        The curves, the summary, and each video's optimal instant.

    Raises:
        InputError: The table or `hierarchy` is invalid, `cost`, `split` or `by` is unknown, or
            `cost` needs gradient norms that the run lacks.

    Example:
        >>> result = vi.analyze("demo/runs/finterp", split="test")
        >>> result.curves[["x", "x_accuracy", "bs_accuracy"]]
        >>> vi.analyze("demo/runs/finterp", by="label").ranking
    """
    table = read_prefix_table(run_or_prefixes, hierarchy)
    return analyze_table(table if by is None else add_group_column(table, by), cost, split, by)


def analyze_table(
    table: PrefixTable, cost: Cost | None = None, split: str | None = None, by: str | None = None
) -> Analysis:
    """Run `analyze` on a parsed table, which has the column `by`."""
    table = price_prefixes(select_videos(table, split), cost)
    counted = table.drop_unlabeled()
    by_split: dict[str | None, RunMetrics] = {}
    if len(list_splits(table.final_rows)) < 2:
        by_split[None] = _compute_metrics(counted)
    else:
        for key, rows in counted.rows.groupby("split", sort=False):
            by_split[str(key)] = _compute_metrics(table.replace_rows(rows))
    parts = []
    for key, metrics in by_split.items():
        curves, summary = tabulate_groups(metrics, by)
        videos = _tabulate_videos(metrics, by)
        if key is not None and by != "split":
            curves.insert(0, "split", key)
            summary.insert(0, "split", key)
            videos["split"] = key
        parts.append([table.add_cost_column(part) for part in (curves, videos, summary)])
    merged = [pd.concat(part, ignore_index=True) for part in zip(*parts, strict=True)]
    curves, videos, summary = merged
    if len(by_split) > 1:
        by_split = {key: by_split[key] for key in list_splits(counted.final_rows)}
    name = format_title(table.path.name if table.path else "table", table, split)
    return Analysis(curves, videos, summary, table, by_split, name, by)


def format_title(name: str, table: PrefixTable, split: str | None) -> str:
    """Append to `name` the options that differ from their defaults."""
    cost = table.cost != DEFAULT_COST and table.cost
    options = [split, table.hierarchy is not None and "hierarchy", cost]
    return ", ".join([name, *(option for option in options if option)])


def select_videos(table: PrefixTable, split: str | None) -> PrefixTable:
    """Return the videos of `split`, or all for None, with the `notes` on their metrics."""
    split = resolve_split(table.rows, split)
    selected = table.replace_rows(select_split(table.rows, split))
    return replace(selected, notes=tuple(collect_notes(table, selected, split)))


def _compute_metrics(table: PrefixTable) -> RunMetrics:
    """Compute the metrics of one priced split."""
    correct, optimal = table.get_array("correct"), table.get_array("optimal")
    curves = compute_curves(correct, optimal, table.get_array("p_predicted"))
    metrics = RunMetrics(table, **compute_summary(table.x, correct, optimal), **curves)
    # A rank is that of the label's class, which a hierarchy does not require.
    if table.has_label_ranks and table.hierarchy is None:
        metrics["top5_accuracy"] = compute_top5_accuracy(table.get_array("label_rank")[:, -1])
        metrics["x_top5_accuracy"] = compute_top5_accuracy(table.get_array("label_rank"))
    return metrics


def _tabulate_videos(metrics: RunMetrics, by: str | None) -> pd.DataFrame:
    table = metrics.table
    x, correct, optimal = table.x, table.get_array("correct"), table.get_array("optimal")
    optimal_rows = table.rows.iloc[np.flatnonzero(optimal)].reset_index(drop=True)
    return optimal_rows[list(dict.fromkeys(["video", "label", by or "label"]))].assign(
        optimal_x=x[optimal.argmax(axis=1)],
        optimal_frame=optimal_rows.get("last_frame", np.nan),
        first_correct_x=np.where(correct.any(axis=1), x[correct.argmax(axis=1)], np.nan),
        correct_at_optimal=optimal_rows["correct"],
        future_correct=metrics["future_correctness"].terms,
        correct_at_end=correct[:, -1],
    )
