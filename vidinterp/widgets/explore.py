"""`explore`, which opens the dashboard for a run or a manifest."""

# A served page waits for its imports, so only the requested view is loaded.
__lazy_modules__ = [
    "vidinterp.widgets.finterp.comparison_view",
    "vidinterp.widgets.finterp.view",
    "vidinterp.widgets.labeling.apu_annotation",
    "vidinterp.widgets.labeling.apu_view",
    "vidinterp.widgets.labeling.mgw_annotation",
    "vidinterp.widgets.labeling.mgw_view",
]

from pathlib import Path
from typing import Any, Literal

from vidinterp.data.manifest import parse_manifest
from vidinterp.data.tables import TableSource
from vidinterp.errors import InputError
from vidinterp.finterp.table_runs import create_table_run, is_prefix_table
from vidinterp.runs.base import Run
from vidinterp.runs.run import ScanRun, UncertaintyRun, try_open_run
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.video.decoder_process import prestart_decoder
from vidinterp.widgets.dashboard import Dashboard
from vidinterp.widgets.finterp.comparison_view import ComparisonView
from vidinterp.widgets.finterp.view import FinterpView
from vidinterp.widgets.inputs import SCAN_ANNOTATION_MESSAGE, RunInputs
from vidinterp.widgets.labeling.apu_annotation import ApuAnnotationView
from vidinterp.widgets.labeling.apu_view import ApuView
from vidinterp.widgets.labeling.mgw_annotation import MgwAnnotationView
from vidinterp.widgets.labeling.mgw_view import MgwView

VIEWS_BY_KIND = {"scan": ("finterp",), "uncertainty": ("apu", "mgw"), "manifest": ("mgw",)}


def explore(
    source: Run | TableSource | list[Any] | dict[str, Any],
    *,
    videos: TableSource | None = None,
    labels: TableSource | None = None,
    picks: TableSource | None = None,
    truth: TableSource | None = None,
    hierarchy: Any = None,
    view: Literal["finterp", "apu", "mgw"] | None = None,
    annotate: PathLike | None = None,
) -> Any:
    """Open the dashboard for a run, for several scans, or for a manifest with labels.

    Args:
        source: A run or its directory; a list of scans, or a dict of scans by name, to compare;
            or a manifest. A prefixes table can take the place of any scan.
        videos: The directory or manifest of the run's videos, if they have moved.
        labels: The labeled frames, as tracks or masks. By default, those stored in the run.
        picks: A result of `select`. By default, the run's stored picks, unless `labels` is set.
        truth: Tracks or masks for every frame. By default, those stored in the run.
        hierarchy: Groups of classes, as in `analyze`. By default, those stored in the run.
        view: "finterp" for a scan, "apu" (the default) or "mgw" for an uncertainty run, and "mgw"
            for a manifest. With `annotate`, a manifest has the views of an uncertainty run.
        annotate: The CSV file of tracks that the dashboard edits. A new file starts with `labels`.
            Videos of validation and test splits are left out. Without it, nothing is written.

    Returns:
        A Jupyter widget with `video`, `frame`, `save_html` and an attribute for each control.

    Raises:
        InputError: If `source` has no results or no such `view`, or an input does not match it.

    Example:
        >>> view = vi.explore("demo/runs/finterp")
        >>> view.frame = 23
        >>> view.save_html("page.html")
    """
    tables = {"videos": videos, "labels": labels, "picks": picks, "truth": truth}
    return create_dashboard(source, view, **tables, hierarchy=hierarchy, annotate=annotate)


def create_dashboard(source: Any, view: str | None, **input_options: Any) -> Dashboard:
    """Open `source`, and create its `view` from `RunInputs` with `input_options`."""
    prestart_decoder()  # The subprocess imports its modules while the run is read.
    can_annotate = input_options.get("annotate") is not None
    if isinstance(source, dict | list | tuple):
        _check_no_annotate(input_options)
    if isinstance(source, dict):
        scans = {name: _convert_table(scan) for name, scan in source.items()}
        return ComparisonView(scans, **input_options)
    if isinstance(source, list | tuple):
        runs = [_convert_table(scan, f"table #{number}") for number, scan in enumerate(source, 1)]
        return ComparisonView(runs, **input_options)
    if isinstance(source, str | Path) and not resolve_path(source).exists():
        raise InputError(f"There is no {source}. Pass a run directory, or a manifest and labels=.")
    run = try_open_run(_convert_table(source))
    views = get_views(run.kind if run else "manifest", can_annotate)
    if view not in (None, *views):
        subject = f"The {run.kind} run {run.path}" if run else "A manifest"
        raise InputError(f"{subject} has no view {view!r}. Choose from: {', '.join(views)}.")
    inputs = RunInputs(run or parse_manifest(source), **input_options)
    if isinstance(run, ScanRun):
        _check_no_annotate(input_options)
        return FinterpView(run, inputs)
    if can_annotate:
        return MgwAnnotationView(inputs) if view == "mgw" else ApuAnnotationView(run, inputs)
    if isinstance(run, UncertaintyRun) and view != "mgw":
        return ApuView(run, inputs)
    return MgwView(inputs)


def get_views(kind: str, can_annotate: bool) -> tuple[str, ...]:
    """Return the views of a kind of run, or of a "manifest". The first is the default."""
    return VIEWS_BY_KIND["uncertainty" if can_annotate and kind == "manifest" else kind]


def _check_no_annotate(input_options: dict[str, Any]) -> None:
    """Raise for a scan with `annotate`, unless that option is shared by several served runs."""
    if input_options.get("annotate") is not None and not input_options.get("skip_unmatched"):
        raise InputError(SCAN_ANNOTATION_MESSAGE)


def _convert_table(source: Any, default_name: str = "table") -> Any:
    """Return a run for a prefixes table, and any other `source` unchanged."""
    return create_table_run(source, default_name) if is_prefix_table(source) else source
