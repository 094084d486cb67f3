"""The command `import-logits`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import vidinterp as vi
from vidinterp.apps.cli.common import report_run_status
from vidinterp.apps.cli.finterp import LabelBase

app = typer.Typer()


@app.command("import-logits")
def import_logits_command(
    logits: Annotated[Path, Argument(help="A .npy file of shape [videos, steps, classes].")],
    videos: Annotated[Path, Argument(help="A table of video and label, in the order of LOGITS.")],
    classes: Annotated[Path, Option(help="A file of the class names, in the order of LOGITS.")],
    out: Annotated[Path, Option(help="The run directory.")],
    grad_norm: Annotated[
        Path | None, Option(help="A .npy file of G for the labels, [videos, steps].")
    ] = None,
    grad_norm_predicted: Annotated[
        Path | None, Option(help="A .npy file of G for the predicted classes, [videos, steps].")
    ] = None,
    label_base: LabelBase = None,
) -> None:
    """Store the logits that any model gave for each video's prefixes, as a run."""
    norms = grad_norm, grad_norm_predicted
    report_run_status(vi.import_logits(logits, videos, classes, out, *norms, label_base=label_base))
