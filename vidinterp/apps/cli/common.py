"""The arguments, options and output functions that several commands share."""

__lazy_modules__ = [
    "pandas",
    "vidinterp.data.tables",
    "vidinterp.models.serialization",
    "vidinterp.runs.base",
]

import sys
from collections.abc import Callable
from inspect import getfullargspec, unwrap
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer
from typer import Argument, Option

from vidinterp.data.tables import format_csv
from vidinterp.models.serialization import ModelFormat
from vidinterp.runs.base import Run
from vidinterp.utils.files import resolve_path
from vidinterp.utils.formatting import escape_control_characters, format_count
from vidinterp.utils.log import logger
from vidinterp.utils.resources import get_worker_info

Videos = Annotated[Path, Argument(help="A manifest, a directory of videos, or one video.")]
RunOutput = Annotated[Path, Option(help="The run directory. An interrupted job resumes.")]
Split = Annotated[str | None, Option(help="Use only this split.")]
TrainSplit = Annotated[str | None, Option(help="The split to use, or all. Default: train.")]
Device = Annotated[str | None, Option(help="cpu or cuda:N. Default: a GPU if there is one.")]
Seed = Annotated[int, Option(help="The random seed.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a different result in --out.")]
Prune = Annotated[bool, Option("--prune", help="Delete the results of videos not in VIDEOS.")]
Hierarchy = Annotated[Path | None, Option(help="A table with the columns label and group.")]

_MAX_LOGGED_FAILURES = 10


def call_with_options[T](function: Callable[..., T], options: dict[str, Any], *arguments: Any) -> T:
    """Call `function`, passing each keyword-only parameter that is among a command's `options`."""
    names = getfullargspec(unwrap(function)).kwonlyargs
    return function(*arguments, **{name: options[name] for name in names if name in options})


def print_table(table: pd.DataFrame, csv: bool = False) -> None:
    """Print `table` to stdout. Piped CSV keeps control characters, so that it reads back."""
    if csv:
        text = format_csv(table)
        sys.stdout.write(escape_control_characters(text) if sys.stdout.isatty() else text)
    else:
        text = table.to_string(index=False, na_rep="-", float_format="{:.4g}".format)
        typer.echo(escape_control_characters(text))


def report_run_status(run: Run) -> None:
    """Log the number of results. On rank 0, exit with status 1 if videos were skipped."""
    logger.info(f"{run.path} holds results for {format_count(len(run.finished), 'video')}.")
    if get_worker_info().rank == 0 and (failure_count := len(run.failures)):
        lines = [f"Skipped {format_count(failure_count, 'video')}:"]
        lines += run.failures["cause"].head(_MAX_LOGGED_FAILURES).tolist()
        if failure_count > _MAX_LOGGED_FAILURES:
            lines.append(f"vidinterp.open_run({str(run.path)!r}).failures lists them all.")
        logger.warning("\n  ".join(lines))
        raise typer.Exit(1)


def exit_if_skipped(model_format: ModelFormat, directory: Path) -> None:
    """On rank 0, exit with status 1 if the training of the model in `directory` skipped videos."""
    is_rank_zero = get_worker_info().rank == 0
    if is_rank_zero and (skipped := model_format.read_skipped_videos(resolve_path(directory))):
        videos = format_count(len(skipped), "unreadable video")
        logger.warning(f"The training of {directory} skipped {videos}, such as {skipped[0]!r}.")
        raise typer.Exit(1)
