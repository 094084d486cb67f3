"""`scene_or_motion`: each class's accuracy without motion, and without frame order."""

__lazy_modules__ = [
    "vidinterp.finterp.plots",
    "vidinterp.plotting.chart",
    "vidinterp.plotting.plotly_renderer",
]

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from vidinterp import stats
from vidinterp.errors import InputError
from vidinterp.finterp.analysis import select_videos
from vidinterp.finterp.costs import price_prefixes
from vidinterp.finterp.diagnostics import describe_exclusions
from vidinterp.finterp.hierarchy import map_classes_to_groups
from vidinterp.finterp.plots import plot_scene_or_motion
from vidinterp.finterp.prefix_table import PrefixTable, read_prefix_table
from vidinterp.finterp.splits import describe_split, resolve_primary_split
from vidinterp.plotting.chart import Labels, Size
from vidinterp.plotting.plotly_renderer import Plot
from vidinterp.runs.run import PROBE_NAMES, ScanRun, open_scan
from vidinterp.utils.files import PathLike
from vidinterp.utils.formatting import PrintableResult, format_count, format_estimate_columns

_CLIP_NAMES = ("real", *PROBE_NAMES)


@dataclass(frozen=True, repr=False, eq=False)
class SceneOrMotion(PrintableResult):
    """Accuracy under the probes. Each measure has its 95% interval in `NAME_low` and `NAME_high`.

    Attributes:
        classes: A row per class: the accuracy on `real`, `repeated` and `shuffled` clips, and the
            mean `optimal_x` of the videos that are correct at x = 1.
        summary: A row per kind of clip: `accuracy`, `accuracy_difference` from the real clip,
            `optimal_x_difference` between the videos that stay correct and those that do not, and
            the rank `correlation` over classes between accuracy and `optimal_x`.
        notes: A title, then which videos were left out.
        table: The prefixes of the analyzed split.
    """

    classes: pd.DataFrame
    summary: pd.DataFrame
    notes: tuple[str, ...]
    table: PrefixTable

    @property
    def summary_text(self) -> pd.DataFrame:
        """`summary` as text, with every measure but the correlation in percent."""
        estimates = self.summary.filter(like="correlation").dropna()
        text = ["{:+.2f} ({:+.2f} to {:+.2f})".format(*row) for row in estimates.to_numpy()]
        correlation = pd.Series(text, estimates.index, dtype="str")
        return format_estimate_columns(self.summary).assign(correlation=correlation).fillna("–")

    def plot(
        self,
        *,
        labels: Labels = None,
        title: str | None = None,
        size: Size = None,
        intervals: bool = True,
    ) -> Plot:
        """Plot each class's accuracies against its optimal instant. The figure has `save`.

        Args:
            labels: A legend name for each series, or a dict from displayed texts to new ones.
            title: A title above the figure. By default, there is none.
            size: "one_column", "two_columns", or (width, height) in inches.
            intervals: Whether to draw the 95% intervals.
        """
        return plot_scene_or_motion(self.classes, self.table).customize(
            labels, title, size, intervals
        )

    def _get_sections(self) -> list[str | pd.DataFrame]:
        header = "\n".join([*self.notes, "The brackets hold 95% intervals."])
        return [header, self.summary_text, format_estimate_columns(self.classes)]


def scene_or_motion(run: ScanRun | PathLike, split: str | None = None) -> SceneOrMotion:
    """Measure accuracy on real clips, on one repeated frame, and on shuffled frames.

    Args:
        run: A scan made with `probes=True`, or its directory.
        split: A split, or "all". By default, test or else the first non-training split.

    Returns:
        The accuracies by class and overall, and their relation to the optimal instants.

    Raises:
        InputError: No video of `split` has probes.

    Example:
        >>> vi.scene_or_motion("demo/runs/finterp").classes
    """
    return analyze_probes(open_scan(run), split)


def analyze_probes(
    run: ScanRun, split: str | None, cost: str | None = None, hierarchy: pd.DataFrame | None = None
) -> SceneOrMotion:
    """Run `scene_or_motion` on an open scan, under a `cost` and a parsed `hierarchy`."""
    table = replace(read_prefix_table(run), hierarchy=hierarchy)
    split = resolve_primary_split(table.rows, split)
    table = price_prefixes(select_videos(table, split).drop_unlabeled(), cost)
    videos = table.rows.loc[table.rows["optimal"], ["video", "label", "x"]]
    videos = videos.assign(real=table.get_array("correct")[:, -1]).merge(run.probes)
    if videos.empty:
        raise InputError(
            f"{run.path.name} has no probes for the videos of {describe_split(split)}. Scan it "
            "again with --probes (probes=True), which adds two forward passes per video."
        )
    groups = {} if hierarchy is None else map_classes_to_groups(run.classes, hierarchy)
    labels = videos["label"]
    probe_correct = (
        (videos[probe] == labels) | (videos[probe].map(groups) == labels.map(groups))
        for probe in PROBE_NAMES
    )
    correct, optimal_x = np.column_stack([videos["real"], *probe_correct]), videos["x"].to_numpy()

    def measure_class(label: str, indices: np.ndarray) -> dict[str, object]:
        by_clip = dict(zip(_CLIP_NAMES, correct[indices].T, strict=True))
        estimates = {clip: stats.estimate_proportion(mask) for clip, mask in by_clip.items()}
        instant = stats.estimate_mean(optimal_x[indices], by_clip["real"], (table.x[0], 1))
        columns = stats.flatten_estimates(estimates | {"optimal_x": instant})
        return {"label": label, "videos": len(indices)} | {k: float(v) for k, v in columns.items()}

    classes = pd.DataFrame(measure_class(*item) for item in videos.groupby("label").indices.items())
    real = correct[:, :1]
    kept, lost = ((optimal_x[:, None] * mask, mask) for mask in (real & correct, real & ~correct))
    pairs = [classes[[clip, "optimal_x"]].dropna() for clip in _CLIP_NAMES]
    estimates: dict[str, stats.Estimate | np.ndarray] = {
        "accuracy": stats.estimate_proportion(correct),
        "accuracy_difference": stats.estimate_mean(correct * 1.0 - real, bounds=(-1, 1)),
        "optimal_x_difference": stats.estimate_difference(kept, lost),
        "correlation": np.transpose([*map(stats.estimate_rank_correlation, pairs)]),
    }
    summary = pd.DataFrame({"clip": _CLIP_NAMES, **stats.flatten_estimates(estimates)})
    summary.loc[0, summary.filter(like="difference").columns] = np.nan

    sample = f"{format_count(len(videos), 'video')} of {describe_split(split)}"
    excluded = describe_exclusions({"with no probes": table.video_count - len(videos)})
    notes = (f"Scene or motion: {run.path.name}, {sample}.", *excluded, *table.notes)
    classes, summary = map(table.add_cost_column, (classes, summary))
    return SceneOrMotion(classes, summary, notes, table)
