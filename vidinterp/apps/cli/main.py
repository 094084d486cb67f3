"""The entry point. Imports are lazy and option defaults are literals, so that --help is fast."""

__lazy_modules__ = ["vidinterp.apps.demo", "vidinterp.datasets.build"]

import io
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from vidinterp.apps.cli import export, finterp, importing, labeling, publishing
from vidinterp.apps.cli.common import Overwrite, print_table
from vidinterp.apps.demo import run_demo
from vidinterp.datasets.build import build_manifest
from vidinterp.errors import InputError
from vidinterp.utils.files import get_version, resolve_path
from vidinterp.utils.log import logger

_DATASETS = "kinetics400, diving48, uav-human, ucf101, ucf101-24, jhmdb, davis or youtube-vos."


def demo_command(
    out: Annotated[Path, Option(help="A new or empty directory, or a demo's.")] = Path("demo"),
) -> None:
    """Run both methods on synthetic videos, offline, in two or three minutes."""
    run_demo(resolve_path(out))


def manifest_command(
    dataset: Annotated[str, Argument(help=_DATASETS)],
    root: Annotated[Path, Argument(help="The directory into which the dataset was extracted.")],
    out: Annotated[Path, Option(help="The manifest. Classes and tracks are written next to it.")],
    index: Annotated[Path | None, Option(help="The index files' directory, if not ROOT.")] = None,
    fold: Annotated[int, Option(help="The number of the official train/test split.")] = 1,
    subset: Annotated[int | None, Option("--set", help="Finterp's Kinetics set, 1 to 3.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a public dataset's manifest from its official index files, and count missing videos."""
    print_table(build_manifest(dataset, root, out, index, fold, subset, overwrite))


app = Typer(
    help=f"vidinterp {get_version()}: how early does a video classifier know, "
    "and which frames should be labelled next?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo_command)
app.command("manifest")(manifest_command)
for module in (finterp, importing, labeling, export, publishing):
    app.add_typer(module.app)


def main() -> None:
    """Run the command line. An error that the user can correct exits with status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A piped table is UTF-8 in any locale.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        return app(prog_name="vidinterp")
    except InputError as error:
        message = str(error)
    except OSError as error:  # Such as a full disk or a read-only directory.
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except MemoryError as error:
        message = f"out of memory. Lower --batch, --size or --frames. {error}"
    logger.error(f"Error: {message}")
    sys.exit(2)
