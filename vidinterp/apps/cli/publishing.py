"""The commands `report` and `serve`."""

__lazy_modules__ = [
    "vidinterp.apps.report.build",
    "vidinterp.apps.server",
    "vidinterp.models.classifiers.finetuned",
]

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from vidinterp.apps.cli.common import Hierarchy, exit_if_skipped, report_run_status
from vidinterp.apps.report.build import build_report
from vidinterp.apps.server import serve_dashboards
from vidinterp.models.classifiers.finetuned import CLASSIFIER_FORMAT
from vidinterp.utils.files import resolve_path
from vidinterp.utils.resources import get_worker_info
from vidinterp.utils.validation import create_value_error

app = typer.Typer()

_SOURCES_HELP = "Runs, prefixes tables, studies, or a TOML configuration."
_SERVED_HELP = "Runs or prefixes tables. With --annotate or --labels, also videos or a manifest."
_ANNOTATE_HELP = "Let the pages edit boxes, and save them in this tracks file."
_NOTEBOOK_HELP = "Run only these bundled notebooks or files. Repeatable."
_SET_HELP = "A notebook parameter. Repeat it for a list."
Texts = list[str] | None
Videos = Annotated[Path | None, Option(help="The videos' directory or manifest, if they moved.")]
Labels = Annotated[Path | None, Option(help="The existing tracks or masks. Default: the run's.")]
Picks = Annotated[Path | None, Option(help="A table written by `select`. Default: the run's.")]
Truth = Annotated[Path | None, Option(help="Tracks or masks of every frame. Default: the run's.")]


@app.command("report")
def report_command(
    sources: Annotated[list[Path], Argument(help=_SOURCES_HELP, metavar="RUN...")],
    out: Annotated[Path, Option(help="A new or empty directory, or an earlier report's.")],
    videos: Videos = None,
    labels: Labels = None,
    picks: Picks = None,
    truth: Truth = None,
    hierarchy: Hierarchy = None,
    assignments: Annotated[Texts, Option("--set", metavar="NAME=VALUE", help=_SET_HELP)] = None,
    notebook: Annotated[Texts, Option(metavar="NAME|FILE", help=_NOTEBOOK_HELP)] = None,
    title: Annotated[str | None, Option(help="The heading of index.html.")] = None,
    timeout: Annotated[int, Option(min=1, help="The timeout of each cell, in seconds.")] = 600,
) -> None:
    """Build the papers' figures and tables from your runs, and one page that shows them all."""
    _skip_uri_grammar_import()
    out, sources = resolve_path(out), list(map(resolve_path, sources))
    options: dict = {"videos": videos, "labels": labels, "picks": picks, "truth": truth}
    options |= {"hierarchy": hierarchy, "title": title, "timeout_seconds": timeout}
    options |= {"parameters": _parse_assignments(assignments or [])}
    scans, classifier_paths = build_report(sources, out, notebook_names=notebook or [], **options)
    if get_worker_info().rank == 0:
        typer.echo(out / "index.html")
    for run in scans:
        if len(run.failures):
            report_run_status(run)
    for directory in classifier_paths:
        exit_if_skipped(CLASSIFIER_FORMAT, directory)


@app.command("serve")
def serve_command(
    runs: Annotated[list[Path], Argument(help=_SERVED_HELP, metavar="RUN...")],
    port: Annotated[int, Option(min=0, max=65535, help="The port, or 0 for any free one.")] = 8866,
    host: Annotated[str, Option(help="The address. 0.0.0.0 shares the link.")] = "127.0.0.1",
    videos: Videos = None,
    labels: Labels = None,
    picks: Picks = None,
    truth: Truth = None,
    hierarchy: Hierarchy = None,
    annotate: Annotated[Path | None, Option(metavar="FILE", help=_ANNOTATE_HELP)] = None,
) -> None:
    """Serve the dashboards of these runs, and print their link."""
    _skip_uri_grammar_import()
    paths = {"videos": videos, "labels": labels, "picks": picks, "truth": truth}
    serve_dashboards(runs, host, port, **paths, hierarchy=hierarchy, annotate=annotate)


def _parse_assignments(assignments: list[str]) -> dict[str, str | list[str]]:
    """Parse each NAME=VALUE. The values of a repeated name form a list."""
    values: dict[str, list[str]] = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise create_value_error(assignment, "--set", "NAME=VALUE")
        values.setdefault(name.strip(), []).append(value)
    return {name: texts if len(texts) > 1 else texts[0] for name, texts in values.items()}


def _skip_uri_grammar_import() -> None:
    """Stop jsonschema from importing an optional, slow grammar that no notebook schema uses."""
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
