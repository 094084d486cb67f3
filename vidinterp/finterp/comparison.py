"""`compare`: paired differences in earliness and accuracy between runs."""

__lazy_modules__ = [
    "vidinterp.finterp.plots",
    "vidinterp.plotting.chart",
    "vidinterp.plotting.plotly_renderer",
]

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from vidinterp import stats
from vidinterp.errors import InputError
from vidinterp.finterp.analysis import Analysis, analyze_table, format_title
from vidinterp.finterp.costs import Cost
from vidinterp.finterp.diagnostics import describe_unknown_videos
from vidinterp.finterp.hierarchy import Hierarchy
from vidinterp.finterp.metrics import EARLINESS_METRICS, INSTANT_METRICS, Metric, compute_mean
from vidinterp.finterp.pairing import TablesByRun, filter_rows, pair_tables
from vidinterp.finterp.plots import plot_comparison
from vidinterp.finterp.prefix_table import PrefixTable, RunMetrics, is_same_class, read_prefix_table
from vidinterp.finterp.pricing import GRADIENT_FREE_COST
from vidinterp.plotting.chart import Labels, Size
from vidinterp.plotting.plotly_renderer import Plot
from vidinterp.utils import formatting
from vidinterp.utils.formatting import format_count, format_estimate

_MAX_PRINTED_ROWS = 5
# By metric: a template, its word for a negative and a positive difference, and what differs.
_VERDICT_WORDING = {
    "mean_optimal_x": ("{} than", "earlier", "later", "its optimal instant"),
    "mean_first_correct_x": ("{} to be right than", "quicker", "slower", "its first right answer"),
    "accuracy": ("{} accurate than", "less", "more", "its accuracy"),
}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(formatting.PrintableResult):
    """Each run against the first, the baseline, on the videos that all the runs have.

    Attributes:
        summary: A row per `run` and `metric`, and per `split` if there are several. It has the
            number of `videos`, the `baseline`'s value, the run's `value`, and `difference`
            (run minus baseline) with its 95% interval in `difference_low` and `difference_high`.
        curves: The same for each `x`.
        classes: The same for each `label`, sorted by the difference times √videos.
        videos: A row per run and video, the largest differences first.
        analyses: Each run's metrics on the paired videos, the baseline first.
        name: The runs' names, and the options that differ from their defaults.
        notes: Which videos were left out, and other caveats.
    """

    summary: pd.DataFrame
    curves: pd.DataFrame
    classes: pd.DataFrame
    videos: pd.DataFrame
    analyses: dict[str, Analysis]
    name: str
    notes: tuple[str, ...]

    @property
    def baseline(self) -> str:
        """The name of the first run."""
        return next(iter(self.analyses))

    @property
    def verdicts(self) -> list[str]:
        """What the intervals establish, in a sentence for each run, split and question."""
        return [": ".join(claim) for keys in self.list_keys() for claim in self.get_claims(keys)]

    def plot(
        self,
        metrics: str | Sequence[str] | None = None,
        *,
        labels: Labels = None,
        title: str | None = None,
        size: Size = None,
        intervals: bool = True,
    ) -> Plot:
        """Return a plotly figure, which also has `save`, of the differences against x.

        Args:
            metrics: Names of curves. By default, x-accuracy and the five main curves' differences.
            labels: A legend name for each series, or a dict from displayed texts to new ones.
            title: A title above the figure. By default, there is none.
            size: "one_column", "two_columns", or (width, height) in inches.
            intervals: Whether to draw the 95% intervals.
        """
        return plot_comparison(self, metrics).customize(labels, title, size, intervals)

    def list_keys(self) -> list[dict[str, Any]]:
        """Return the `run`, and the `split` if there are several, of each set of differences."""
        return self.summary.filter(["run", "split"]).drop_duplicates().to_dict("records")  # type: ignore[return-value]

    def get_claims(self, keys: dict[str, Any]) -> Iterator[tuple[str, str]]:
        """Yield the verdicts for one of `list_keys`, each as a claim and its evidence."""
        rows, run = filter_rows(self.summary, keys).set_index("metric"), keys["run"]
        agreement = self.analyses[run].agreement
        for metric, (template, negative, positive, subject) in _VERDICT_WORDING.items():
            video_count = int(rows.at[metric, "videos"])
            difference, low, high = rows.filter(like="difference").loc[metric]
            videos = format_count(video_count, f"{keys.get('split', '')} video".strip())
            if metric != "accuracy":
                videos += " on which both end alike" if agreement else " that both get right"
            undecided = f"not clearly {negative} or {positive}"
            word = negative if high < 0 else positive if low > 0 else undecided
            size = format_estimate(difference, low, high, is_difference=True)
            if video_count and not (agreement and metric == "accuracy"):
                claim = f"{run} is {template.format(word)} {self.baseline}"
                yield claim, f"{subject} differs by {size.replace(' (', ' points (')} on {videos}."
            elif metric == "mean_optimal_x":
                claim = f"The earliness of {run} and {self.baseline} is unknown"
                yield claim, f"there are {videos}."

    def _get_sections(self) -> list[str | pd.DataFrame]:
        units = "Differences are in percentage points, with 95% intervals in brackets."
        sections: list[str | pd.DataFrame] = []
        for keys in self.list_keys():
            sections.append("\n".join(map(": ".join, self.get_claims(keys))))
            sections.append(self._format_rows(filter_rows(self.summary, keys), keys))
            classes, videos = filter_rows(self.classes, keys), filter_rows(self.videos, keys)
            if len(classes := classes[classes["difference"].abs() > 1e-9]):
                largest = classes.groupby("metric").head(_MAX_PRINTED_ROWS)
                sections.append("Classes that differ most, of which some will by chance:")
                sections.append(self._format_rows(largest, keys))
            flipped = videos[videos["correct"] != videos["baseline_correct"]]
            moved = videos[videos["optimal_x_difference"].abs() > 0]
            for rows, column, description in (
                (flipped, "predicted", "that only one gets right"),
                (moved, "optimal_x", "whose optimal instant moves most"),
            ):
                top = rows[["video", "label", f"baseline_{column}", column]].head(_MAX_PRINTED_ROWS)
                top.columns = ["video", "label", self.baseline, keys["run"]]
                if len(rows):
                    sections += [f"Videos {description} ({len(top)} of {len(rows):,}):", top]
        return ["\n".join([f"Comparison: {self.name}", *self.notes, units]), *sections]

    def _format_rows(self, rows: pd.DataFrame, keys: dict[str, Any]) -> pd.DataFrame:
        headings = {"baseline": self.baseline, "value": keys["run"]}
        values = {column: rows[column].map(format_estimate) for column in headings}
        text = formatting.format_estimate_columns(rows.assign(**values)).drop(columns=list(keys))
        if self.analyses[self.baseline].agreement:
            text["metric"] = text["metric"].replace("accuracy", "agreement")
        return text.rename(columns=headings)


def compare(
    *runs: Any,
    hierarchy: Hierarchy | None = None,
    cost: Cost | None = None,
    split: str | None = None,
) -> Comparison:
    """Pair runs on their common videos, and measure each against the first.

    Args:
        *runs: Two or more inputs of `analyze`: separately, in a list, or in a dict by name.
        hierarchy: Groups of classes, as in `analyze`.
        cost: What the optimal instant minimizes, as in `analyze`. All runs use the same, so the
            default is "time_only" if any has no gradient norms.
        split: The split to compare on. By default, each split is compared separately.

    Returns:
        The differences. Earliness counts only videos that both runs classify correctly at x = 1.

    Raises:
        InputError: The runs have no comparable video, or assign different labels to one.

    Example:
        >>> result = vi.compare("demo/runs/finterp", "demo/runs/rival")
        >>> result.verdicts
    """
    sources = runs[0] if len(runs) == 1 and isinstance(runs[0], Mapping | list | tuple) else runs
    if len(sources) < 2:
        raise InputError(f"A comparison needs two runs or more, got {len(sources)}.")
    return compare_tables(read_prefix_tables(sources, hierarchy), cost, split)


def read_prefix_tables(runs: Any, hierarchy: Hierarchy | None = None) -> TablesByRun:
    """Parse a dict of runs, or a sequence, whose names are their paths' shortest unique endings."""
    if isinstance(runs, Mapping):
        return {str(name): read_prefix_table(run, hierarchy) for name, run in runs.items()}
    tables = [read_prefix_table(run, hierarchy) for run in runs]
    paths = formatting.get_short_names(table.path for table in tables if table.path)
    names_by_path = {path: name for name, path in paths.items()}
    names = [names_by_path[table.path] if table.path else "table" for table in tables]
    return dict(zip(formatting.deduplicate_names(names), tables, strict=True))


def compare_tables(tables: TablesByRun, cost: Cost | None, split: str | None) -> Comparison:
    """Run `compare` on parsed tables."""
    paired, pairing_notes = pair_tables(tables, split)
    if not all(table.has_gradients for table in paired.values()):
        paired = {run: replace(table, cost=GRADIENT_FREE_COST) for run, table in paired.items()}
    analyses = {run: replace(analyze_table(t, cost, split), name=run) for run, t in paired.items()}
    baseline, *others = analyses
    parts = []
    for run in others:
        for key, baseline_metrics in analyses[baseline].metrics_by_split.items():
            keys = {"run": run} if key is None else {"run": run, "split": key}
            differences = _compare_split(baseline_metrics, analyses[run].metrics_by_split[key])
            parts.append([table.assign(**keys)[[*keys, *table]] for table in differences])
    merged = [pd.concat(part, ignore_index=True) for part in zip(*parts, strict=True)]
    priced = analyses[baseline].table
    summary, curves, classes, videos = map(priced.add_cost_column, merged)
    title = format_title(f"{', '.join(others)} against {baseline}", priced, split)
    notes = (*_merge_notes(analyses, tables), *pairing_notes)
    return Comparison(summary, curves, classes, videos, analyses, title, notes)


def restrict_earliness(metrics: RunMetrics, both_correct: np.ndarray) -> dict[str, Metric]:
    """Return `metrics` and `mean_first_correct_x`, with earliness over the mask `both_correct`."""
    first_correct_x = metrics.table.x[metrics.table.get_array("correct").argmax(axis=1)]
    restricted = {**metrics, "mean_first_correct_x": compute_mean(first_correct_x, both_correct)}
    for name in EARLINESS_METRICS:
        among = both_correct if name in INSTANT_METRICS else both_correct[:, None]
        restricted[name] = compute_mean(restricted[name].terms, among)
    return restricted


def estimate_metric_difference(name: str, baseline: Metric, run: Metric) -> stats.Estimate:
    """Estimate `run` − `baseline` for the metric `name`."""
    maximum = np.ones(())
    if run.estimator is stats.estimate_ratio:  # A ratio has no upper bound.
        maximum = np.maximum(maximum, np.maximum(baseline.estimate().high, run.estimate().high))
    # Correctness can only flip, whereas an instant moves halfway to a bound on average.
    shift = 0.5 if name in INSTANT_METRICS else 1
    first, second = ((metric.terms, metric.denominator) for metric in (run, baseline))
    return stats.estimate_difference(first, second, maximum, shift)


def _merge_notes(analyses: dict[str, Analysis], tables: TablesByRun) -> list[str]:
    """Return the notes that all runs share once, and each other note under its run's name."""
    unknown = {n: describe_unknown_videos(a.prefixes, tables[n].run) for n, a in analyses.items()}
    by_run = {run: [*analysis.notes, *unknown[run]] for run, analysis in analyses.items()}
    first, *others = by_run.values()
    shared = [note for note in first if all(note in notes for notes in others)]
    return shared + [f"{run}: {n}" for run in by_run for n in by_run[run] if n not in shared]


def _compare_split(baseline: RunMetrics, run: RunMetrics) -> list[pd.DataFrame]:
    """Return the `summary`, `curves`, `classes` and `videos` of one run on one split."""
    old, new = _summarize_videos(baseline.table), _summarize_videos(run.table)
    # Without labels, each run's label is its final prediction, and the two must be the same.
    both = (old["correct"] & new["correct"]).to_numpy() & is_same_class(old["label"], new["label"])
    a, b = restrict_earliness(baseline, both), restrict_earliness(run, both)
    columns = [_tabulate_difference(name, a[name], b[name]) for name in a if name in b]
    summary = pd.DataFrame(row for row in columns if np.ndim(row["value"]) == 0)
    x = run.table.x
    curves = pd.concat(pd.DataFrame({"x": x, **row}) for row in columns if np.ndim(row["value"]))
    classes = pd.DataFrame(
        {"label": label, **_tabulate_difference(name, a[name][indices], b[name][indices])}
        for label, indices in old.groupby("label").indices.items()
        for name in ("accuracy", "mean_optimal_x")
    )
    # Weighted by class size, so that a class of one video does not rank first.
    significance = classes["difference"].abs() * np.sqrt(classes["videos"])
    classes = classes.iloc[np.lexsort([-significance, classes["metric"]])]

    videos = old[["video", "label"]].copy()
    for column in old.columns[2:]:
        videos[f"baseline_{column}"], videos[column] = old[column], new[column]
    videos["optimal_x_difference"] = (new["optimal_x"] - old["optimal_x"]).round(6).where(both)
    # Instants move by less than 1, so videos that only one run classifies correctly rank first.
    flipped = 1 + (new["share_correct"] - old["share_correct"]).abs()
    size = np.where(old["correct"] != new["correct"], flipped, videos["optimal_x_difference"].abs())
    return [summary, curves, classes, videos.iloc[np.argsort(-size, kind="stable")]]


def _summarize_videos(table: PrefixTable) -> pd.DataFrame:
    rows = table.final_rows[["video", "label", "predicted", "correct"]]
    optimal_x = table.x[table.get_array("optimal").argmax(axis=1)]
    return rows.assign(share_correct=table.get_array("correct").mean(axis=1), optimal_x=optimal_x)


def _tabulate_difference(name: str, baseline: Metric, run: Metric) -> dict[str, Any]:
    video_count = np.count_nonzero(run.denominator) if name in EARLINESS_METRICS else len(run.terms)
    row = {"metric": name, "videos": video_count, "baseline": baseline.value, "value": run.value}
    difference = estimate_metric_difference(name, baseline, run)
    return row | stats.flatten_estimates({"difference": difference})
