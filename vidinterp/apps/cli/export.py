"""The command `export`."""

__lazy_modules__ = ["vidinterp.annotations.export"]

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option, Typer

import vidinterp as vi
from vidinterp.annotations.export import DENSE_FORMATS, validate_output
from vidinterp.apps.cli import common
from vidinterp.apps.cli.labeling import (
    Checkpoint,
    LabelAttribute,
    TrackerSize,
    Weight,
    apply_label_attribute,
)
from vidinterp.errors import InputError
from vidinterp.utils.files import resolve_path
from vidinterp.utils.log import logger

app = Typer()

_OUT_HELP = "A new directory for coco, yolo and mot. Otherwise a .csv, .xml, .zip, .json or .pkl."


@app.command("export")
def export_command(
    videos: common.Videos,
    labels: Annotated[list[Path], Option(help="Boxes in any format that is read. Repeatable.")],
    out: Annotated[Path, Option(help=_OUT_HELP)],
    format: Annotated[
        Literal["coco", "yolo", "mot", "csv", "cvat", "label-studio", "ucf101-24"] | None,
        Option(help="Default: by the suffix of --out."),
    ] = None,
    fill: Annotated[
        Literal["flow", "linear", "sam2"] | None,
        Option(help="Fill in the boxes between the labels by this method, with loss weights."),
    ] = None,
    sigma: Annotated[float | None, Option(help="MGW's width in frames. Default: 1.3.")] = None,
    overwrite: common.Overwrite = False,
    label_attribute: LabelAttribute = None,
    weight: Weight = "gaussian",
    checkpoint: Checkpoint = None,
    tracker_size: TrackerSize = None,
    device: common.Device = None,
    run: Annotated[
        Path | None, Option(help="SAM 2's run directory. An interrupted job resumes.")
    ] = None,
) -> None:
    """Convert box labels to another format, and extract the frames that it needs."""
    if sigma is not None and not fill:
        raise InputError(f"--sigma {sigma:g} weights filled boxes. Add --fill flow or linear.")
    sam2_options: dict[str, object] = {"checkpoint": checkpoint, "tracker-size": tracker_size}
    sam2_options |= {
        "device": device,
        "run": run,
        "weight": None if weight == "gaussian" else weight,
    }
    for name, value in sam2_options.items():
        if value is not None and fill != "sam2":
            raise InputError(f"--{name} {value} applies only to SAM 2. Add --fill sam2.")
    output_format = validate_output(resolve_path(out), format, overwrite)
    if fill and output_format not in DENSE_FORMATS:
        raise InputError(
            f"--fill {fill} needs a format that stores filled boxes ({', '.join(DENSE_FORMATS)}), "
            f"but --out {out} has the format {output_format}. Change the format, or omit --fill."
        )
    if run and resolve_path(run).resolve().is_relative_to(resolve_path(out).resolve()):
        raise InputError(f"--run {run} is inside --out {out}. Use separate directories.")
    manifest = vi.read_manifest(videos)
    dense = not fill and output_format in DENSE_FORMATS
    tracks = apply_label_attribute(labels, manifest, label_attribute, dense=dense, strict=True)
    if fill:
        options: dict[str, Any] = {} if sigma is None else {"sigma": sigma}
        options |= {"weight": weight, "checkpoint": checkpoint, "size": tracker_size}
        tracks = vi.fill_tracks(tracks, manifest, fill, device=device, run=run, **options)
    vi.write_tracks(tracks, out, manifest, overwrite=overwrite, format=format)
    logger.info(f"The labels are in {out}.")
