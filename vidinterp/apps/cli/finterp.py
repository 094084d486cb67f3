"""The commands `finetune`, `scan`, `metrics`, `compare` and `stop`."""

__lazy_modules__ = [
    "vidinterp.finterp.diagnostics",
    "vidinterp.finterp.stopping",
    "vidinterp.models.classifiers.finetuned",
    "vidinterp.models.classifiers.loading",
    "vidinterp.runs.base",
]

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import vidinterp as vi
from vidinterp.apps.cli import common
from vidinterp.apps.cli.common import exit_if_skipped, print_table, report_run_status
from vidinterp.errors import InputError
from vidinterp.finterp.diagnostics import diagnose_prefixes
from vidinterp.finterp.stopping import GUARANTEE_NOTE
from vidinterp.models.classifiers.finetuned import CLASSIFIER_FORMAT
from vidinterp.models.classifiers.loading import load_classifier
from vidinterp.runs.base import Run
from vidinterp.utils.formatting import format_estimate_columns
from vidinterp.utils.log import logger
from vidinterp.utils.validation import create_value_error

app = typer.Typer()

Model = Annotated[str, Option(help="A model name, Hugging Face id, directory, or module:function.")]
Weights = Annotated[Path | None, Option(help="A local checkpoint file.")]
Frames = Annotated[int | None, Option(help="Frames per clip. Default: the model's.")]
Size = Annotated[str | None, Option(metavar="SIDE[,CROP]", help="Short side and crop in pixels.")]
LabelBase = Annotated[int | None, Option(min=0, max=1, help="The first class's numeric label.")]
Scan = Annotated[Path, Argument(help="A scan's directory, or a prefixes table.")]
ComparisonTable = Literal["summary", "curves", "classes", "videos"]
Cost = Annotated[
    str | None,
    Option(help="black_scholes (default), time_only (default without G), gradient_only or spot."),
]


@app.command("finetune")
def finetune_command(
    videos: common.Videos,
    model: Model,
    out: Annotated[Path, Option(help="The model's directory. An interrupted training resumes.")],
    classes: Annotated[
        str | None, Option(metavar="FILE", help="The new head's classes. Default: the labels.")
    ] = None,
    weights: Weights = None,
    frames: Frames = None,
    size: Size = None,
    head_only: Annotated[bool, Option("--head-only", help="Train only the new head.")] = False,
    epochs: Annotated[int, Option(help="The number of passes over the training videos.")] = 30,
    batch: Annotated[int | None, Option(help="Clips per step. Default: 8 per worker.")] = None,
    optimizer: Annotated[
        Literal["sgd", "adamw"] | None,
        Option(help="Default: adamw when training all layers of a transformer, otherwise sgd."),
    ] = None,
    lr: Annotated[float | None, Option(help="Peak rate. Default: sgd 0.01, adamw 1e-5.")] = None,
    decay: Annotated[Literal["cosine", "poly"], Option(help="The schedule of --lr.")] = "cosine",
    seed: common.Seed = 0,
    split: common.TrainSplit = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
    label_base: LabelBase = None,
) -> None:
    """Fine-tune a classifier on your classes, with a new head."""
    manifest = vi.read_manifest(videos)
    classifier = vi.load_model(model, None, weights, frames, _parse_size_option(size))
    common.call_with_options(vi.finetune, locals(), classifier, manifest, out)
    logger.info(f"The classifier is in {out}.")
    exit_if_skipped(CLASSIFIER_FORMAT, out)


@app.command("scan")
def scan_command(
    videos: common.Videos,
    out: common.RunOutput,
    model: Model = "xclip",
    classes: Annotated[
        str | None, Option(metavar="FILE|from-labels", help="The classes to predict among.")
    ] = None,
    weights: Weights = None,
    frames: Frames = None,
    size: Size = None,
    steps: Annotated[int, Option(help="Prefixes per video, at most 200.")] = 10,
    split: common.Split = None,
    limit: Annotated[int | None, Option(help="The maximum number of videos to scan.")] = None,
    device: common.Device = None,
    precision: Annotated[str, Option(help="auto (fast, self-checked) or float32.")] = "auto",
    prune: common.Prune = False,
    probes: Annotated[bool, Option("--probes", help="Also test scene against motion.")] = False,
    label_base: LabelBase = None,
    gradients: Annotated[bool, Option(help="Without them, any callable is a model.")] = True,
) -> None:
    """Store a classifier's logits and gradient norms for each prefix of each video."""
    manifest = vi.read_manifest(videos)
    network = load_classifier(manifest, model, classes, weights, frames, _parse_size_option(size))
    run = common.call_with_options(vi.scan, locals(), network, manifest, out, steps)
    for message in diagnose_prefixes(run.prefixes, run):
        logger.info(message)
    report_run_status(run)
    if probes:
        report_run_status(Run(run.path / "probes"))


@app.command("metrics")
def metrics_command(
    run: Scan,
    hierarchy: common.Hierarchy = None,
    cost: Cost = None,
    split: common.Split = None,
    per_video: Annotated[bool, Option("--per-video", help="Print one row per video.")] = False,
    csv: Annotated[bool, Option("--csv", help="Print the curves or the videos as CSV.")] = False,
    probes: Annotated[bool, Option("--probes", help="Print the results of scan --probes.")] = False,
    by: Annotated[str | None, Option(help="Group by label, or by a manifest column.")] = None,
) -> None:
    """Print Finterp's six metrics."""
    if probes:
        if hierarchy or per_video or by or cost not in (None, "black_scholes"):
            raise InputError("--probes can be combined only with --split and --csv.")
        result = vi.scene_or_motion(run, split)
        if cost not in (None, result.table.cost):
            raise InputError(f"--cost {cost} needs gradient norms, which {run} lacks. Omit --cost.")
        return print_table(result.classes, csv) if csv else typer.echo(result)
    table_name = "videos" if per_video else "curves" if csv else None
    _print_result(vi.analyze(run, hierarchy, cost, split, by), table_name, csv)


@app.command("compare")
def compare_command(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN...", help="Scans or prefixes tables.")],
    hierarchy: common.Hierarchy = None,
    cost: Cost = None,
    split: common.Split = None,
    table: Annotated[ComparisonTable | None, Option(help="Print this table.")] = None,
    csv: Annotated[bool, Option("--csv", help="Print the summary, or --table, as CSV.")] = False,
) -> None:
    """Compare the earliness and accuracy of scans on their common videos, against the first."""
    result = vi.compare(runs, hierarchy=hierarchy, cost=cost, split=split)
    _print_result(result, table or ("summary" if csv else None), csv)


@app.command("stop")
def stop_command(
    run: Scan,
    risk: Annotated[
        float | None, Option(help="The allowed fraction of changed predictions. Default: 0.05.")
    ] = None,
    split: Annotated[str | None, Option(help="The calibration split. Default: test.")] = None,
    out: Annotated[Path | None, Option(help="Save the rule to this JSON file.")] = None,
    rule: Annotated[Path | None, Option(help="Apply this saved rule, and print CSV.")] = None,
) -> None:
    """Calibrate a rule for predicting before a video ends, or apply a saved rule."""
    if rule:
        if split or out or risk is not None:
            raise InputError("--rule cannot be combined with --risk, --split or --out.")
        return print_table(vi.load_stopping(rule).apply(run), csv=True)
    risk = 0.05 if risk is None else risk
    source = vi.open_run(run) if run.is_dir() else run  # Opened once for both calls.
    calibrated_rule = vi.calibrate_stopping(source, risk, split)
    if out:
        calibrated_rule.save(out)
    typer.echo(calibrated_rule)
    with suppress(InputError):  # The comparison needs ten more videos, and Finterp's columns.
        table = vi.compare_stopping(source, risk, split)
        tuning_count, test_count = table.pop("tuned_on")[0], table.pop("videos")[0]
        typer.echo(f"\nTuned on {tuning_count:,} videos, tested on {test_count:,} (95% intervals):")
        print_table(format_estimate_columns(table))
        typer.echo(GUARANTEE_NOTE)


def _parse_size_option(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d{1,9})(?:[,\s]+(\d{1,9}))?\s*", text)):
        raise create_value_error(text, "--size", "SIDE or SIDE,CROP, such as 256,224")
    return int(match[1]), int(match[2] or match[1])


def _print_result(result: Any, table_name: str | None, csv: bool) -> None:
    """Print the summary of `result`, or else one of its tables, with its notes on stderr."""
    if table_name is None:
        return typer.echo(result)
    for message in result.notes:
        logger.info(message)
    print_table(getattr(result, table_name), csv)
