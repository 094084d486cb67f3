"""What the Finterp notebooks use: loading several scans, and tabulating their metrics."""

__lazy_modules__ = ["vidinterp.widgets.frame_source"]

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from vidinterp.apps.notebook import find, published
from vidinterp.data.class_matching import infer_classes
from vidinterp.errors import InputError
from vidinterp.finterp.analysis import select_videos
from vidinterp.finterp.attribution.result import Attribution, group_by_frame
from vidinterp.finterp.costs import resolve_cost
from vidinterp.finterp.hierarchy import Hierarchy, map_classes_to_groups, read_hierarchy
from vidinterp.finterp.metrics import METRIC_TITLES, get_metric_title
from vidinterp.finterp.prefix_table import PrefixTable, RunMetrics, is_same_class, read_prefix_table
from vidinterp.finterp.pricing import DEFAULT_COST
from vidinterp.finterp.splits import list_splits, resolve_primary_split
from vidinterp.plotting.tables import FormattedTable
from vidinterp.runs.run import ScanRun, open_scan
from vidinterp.stats import INTERVAL_SUFFIXES, flatten_estimates
from vidinterp.utils.files import PathLike
from vidinterp.utils.formatting import format_estimate_columns
from vidinterp.video.reader import Video
from vidinterp.widgets.frame_source import open_frame_source
from vidinterp.widgets.inputs import RunInputs

__all__ = ["PrefixTable", "RunMetrics", "append_published", "format_headings", "tabulate_metrics"]
__all__ += ["infer_classes", "load_attribution", "load_class_groups", "load_example"]
__all__ += ["load_prefix_tables"]


def load_prefix_tables(
    runs: PathLike | Sequence[PathLike], split: str | None = None, cost: str | None = None
) -> dict[str, PrefixTable]:
    """Return the videos that `analyze` counts in one split of each scan, by the scan's name.

    In these tables, `label == predicted` exactly where the predicted class is correct.

    Args:
        runs: The directories of scans, as for `find`.
        split: By default, test or else the first non-training split. Ignored without splits.
        cost: The `cost` of each table. By default, that of `analyze`.
    """
    tables = {}
    for name, path in find(runs).items():
        table = read_prefix_table(open_scan(path))
        splits = list_splits(table.rows)
        selected = resolve_primary_split(table.rows, None if split is None else str(split))
        if splits and selected not in splits:
            raise InputError(f"{name} has no split {split!r}. Use one of {', '.join(splits)}.")
        table = select_videos(table, selected if splits else None).drop_unlabeled()
        table = resolve_cost(table, cost)
        label, predicted = table.rows["label"], table.rows["predicted"]
        respelled = predicted.mask(is_same_class(label, predicted), label)
        tables[name] = table.replace_rows(table.rows.assign(predicted=respelled))
    return tables


def load_class_groups(
    scans: Mapping[str, ScanRun],
    hierarchy: Hierarchy | None,
    by_run: Mapping[str, Sequence[PathLike]],
) -> dict[str, dict[str, dict[str, str]]]:
    """Return, by scan and then by hierarchy name, a dict from each grouped class to its group.

    Args:
        scans: The scans by name.
        hierarchy: A hierarchy for every scan whose classes it has. It must fit at least one.
        by_run: Without `hierarchy`, each scan's files. The default is its stored hierarchy.
    """
    groups: dict[str, dict[str, dict[str, str]]] = {name: {} for name in scans}
    errors = []
    for name, scan in scans.items():
        defaults: Sequence[Any] = by_run.get(name) or [scan.load_table("hierarchy")]
        for source in defaults if hierarchy is None else [hierarchy]:
            title = Path(source).name if isinstance(source, str | Path) else "groups"
            title = f"{title} #{len(groups[name]) + 1}" if title in groups[name] else title
            try:
                if source is not None:
                    table = read_hierarchy(source, scan.classes if scan.has_logits else None)
                    groups[name][title] = map_classes_to_groups(scan.classes, table)
            except InputError as error:
                errors.append(error)
    if errors and (hierarchy is None or len(errors) == len(scans)):
        raise errors[0]
    return groups


def load_example(
    scans: Mapping[str, ScanRun], run: str, video: str, videos: PathLike | None = None
) -> tuple[Video | None, list[str]]:
    """Open one scanned video, and find the scans in which its id names the same video.

    Args:
        scans: The scans by name.
        run: The name of a scan that has `video`.
        video: The video's id.
        videos: The directory or manifest with the current paths, if the files have moved.

    Returns:
        The video, or None if its file is missing or has another length, and the scans' names.
    """
    row = RunInputs(scans[run], videos=videos).videos.set_index("video", drop=False).loc[video]
    rows = {name: scan.prefixes[scan.prefixes["video"] == video] for name, scan in scans.items()}
    frame_counts = {
        name: int(r["last_frame"].max()) + 1
        for name, r in rows.items()
        if len(r) and "last_frame" in r
    }
    is_available = Path(row["path"]).exists() and scans[run].is_current(video, row["path"])

    def is_same_video(name: str) -> bool:
        pair = pd.concat([rows[run][:1], rows[name][:1]])
        if rows[name].empty or len({frame_counts.get(name), frame_counts.get(run)} - {None}) > 1:
            return False
        if pair["labelled"].all() and not is_same_class(pair["label"][:1], pair["label"][1:])[0]:
            return False
        return not is_available or scans[name].is_current(video, row["path"])

    source = open_frame_source(row.to_dict(), frame_counts.get(run))
    return source.video, [*filter(is_same_video, scans)]


def load_attribution(scan: ScanRun, preferred: Sequence[str] = ()) -> Attribution | None:
    """Return a result that `attribute` has stored, for a video's longest prefix, or None.

    Args:
        scan: The scan.
        preferred: The ids of the videos to try first.
    """
    stored = {path.name for path in scan.path.glob("extras/*")}
    videos = [video for video, name in scan.finished.items() if name.inputs in stored]
    for video in sorted(videos, key=lambda video: video not in preferred):
        results = [group_by_frame(video, arrays) for arrays in scan.load_extras(video).values()]
        if results:
            return max(results, key=lambda result: result.x)
    return None


def tabulate_metrics(
    results: Mapping[str, RunMetrics | None], metrics: Sequence[str], **columns: str
) -> pd.DataFrame:
    """Return metrics and their intervals, with a row per run, or for curves per run and x.

    Args:
        results: Each run's metrics, or None to omit it.
        metrics: Either curves, or metrics with a single value.
        **columns: Constant columns, such as `Cost="spot"`. By default, `Cost` appears if any
            run's is not "black_scholes".
    """
    parts = []
    names_cost = any(result.table.cost != DEFAULT_COST for result in results.values() if result)
    for run, result in results.items():
        if result:
            table = result.table
            values = {get_metric_title(m): result.estimate(m).reshape(3, -1) for m in metrics}
            labels = {"Run": run + " (agreement)" * table.is_agreement, "Split": table.split}
            labels |= {"Cost": table.cost} if names_cost else {}
            is_curve = result.estimate(metrics[0]).ndim > 1
            index = {"x": table.x} if is_curve else {"Videos": table.video_count}
            parts.append(pd.DataFrame(labels | columns | index | flatten_estimates(values)))
    rows = pd.concat(parts, ignore_index=True)
    return rows.drop(columns="Split") if rows["Split"].isna().all() else rows


def append_published(
    ours: pd.DataFrame, split: str = "test", hierarchy: bool = False
) -> pd.DataFrame:
    """Return `ours`, then the paper's rows, distinguished by the column `Source`.

    Args:
        ours: From `tabulate_metrics`, with `future_correctness` and `cumulative_bs_accuracy`.
        split: The split of the paper's rows.
        hierarchy: Whether to take the paper's rows with a hierarchy, or those without.
    """
    paper = published("finterp")
    paper = paper[(paper["split"] == split) & (paper["hierarchy"].notna() == hierarchy)]
    names = paper["dataset"] + (", " + paper["model"]).fillna("")
    # Our split or cost may differ from the paper's, and the table must show it.
    settings = {"Split": split, "Hierarchy": paper["hierarchy"], "Cost": DEFAULT_COST}
    paper = paper.assign(Run=names, **settings).rename(columns=METRIC_TITLES)
    titles = [METRIC_TITLES["future_correctness"], METRIC_TITLES["cumulative_bs_accuracy"]]
    measures = [title + suffix for title in titles for suffix in INTERVAL_SUFFIXES]
    both = pd.concat({"ours": ours, "the paper": paper}, names=["Source"]).reset_index("Source")
    return both[["Source", "Run", *(name for name in settings if name in ours), *measures]]


def format_headings(numbers: pd.DataFrame, text: pd.DataFrame) -> FormattedTable:
    """Return a table for `Page.table` that is saved in one form and displayed in another.

    Args:
        numbers: The table to save as CSV.
        text: The table to display, whose column names become capitalized words.
    """
    text = format_estimate_columns(text)
    return FormattedTable(numbers, text.rename(columns=lambda c: c.replace("_", " ").capitalize()))
