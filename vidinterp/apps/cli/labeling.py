"""The commands `train`, `detect`, `uncertainty`, `select`, `segment`, `evaluate` and `study`."""

__lazy_modules__ = [
    "vidinterp.annotations.labels",
    "vidinterp.annotations.tracks",
    "vidinterp.annotations.video_resolver",
    "vidinterp.data.manifest",
    "vidinterp.data.splits",
    "vidinterp.data.tables",
    "vidinterp.labeling.box_uncertainty",
    "vidinterp.labeling.selection",
    "vidinterp.models.detectors.loading",
    "vidinterp.runs.run",
]

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import vidinterp as vi
from vidinterp.annotations.labels import MaskLabels, detect_label_type, read_labels
from vidinterp.annotations.tracks import resolve_tracks
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.apps.cli import common
from vidinterp.apps.cli.common import call_with_options, print_table
from vidinterp.data.manifest import relocate_videos
from vidinterp.data.splits import select_split_videos
from vidinterp.data.tables import TableSource, format_csv, write_table
from vidinterp.errors import InputError
from vidinterp.labeling.box_uncertainty import has_boxes, load_detections
from vidinterp.labeling.selection import is_detections_table, is_frame_table
from vidinterp.models.detectors.loading import DETECTOR_FORMAT
from vidinterp.runs.run import UncertaintyRun, try_open_run
from vidinterp.utils.files import resolve_path
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.resources import get_worker_info
from vidinterp.utils.validation import create_value_error

app = typer.Typer()

_FORMATS = "Tracks as CSV, CVAT, Label Studio, COCO, YOLO or MOT, also in a zip, or masks."
_LABELS_HELP = f"The existing labels. {_FORMATS} Repeatable."
_ENCODER_HELP = (
    "The initial weights: a DINOv2 Hugging Face id or directory for light, a checkpoint file or "
    "random for the other networks, or tiny. Default: the published weights."
)
_STRATEGIES = "apu, apu_local, uncertainty, entropy, videos, random or equidistant."
Detector = Annotated[Path, Option(help="The --out directory of `train`.")]
OptionalDetector = Annotated[Path | None, Option(help="The --out directory of `train`.")]
Detections = Annotated[
    Path | None, Option(help="Instead of --detector: a CSV, COCO results, or a run of `detect`.")
]
Coco = Annotated[Path | None, Option(help="The COCO annotation file that the results refer to.")]
MovedEncoder = Annotated[str | None, Option(help="The path of the DINOv2 encoder, if it moved.")]
Network = Annotated[
    Literal["light", "capsule", "convlstm", "sam2"],
    Option(help="The architecture. convlstm and sam2 segment objects, and need masks."),
]
Encoder = Annotated[str | None, Option(help=_ENCODER_HELP)]
Size = Annotated[int | None, Option(help="The frame size in pixels. Default: 224, or 64 for tiny.")]
Steps = Annotated[int | None, Option(help="Training steps. Default: 400 or more, by label count.")]
LearningRate = Annotated[float | None, Option(help="The peak learning rate. Default: by network.")]
Batch = Annotated[int | None, Option(help="Clips per step. Default: 12 for light, otherwise 8.")]
Categories = Annotated[
    Path | None, Option(help="For masks: a table of each object's label. Default: its video's.")
]
ReferenceMasks = Annotated[
    list[Path] | None, Option(help="A segmenter's reference masks. Default: its training masks.")
]
Truth = Annotated[Path, Option(help=f"Labels of every frame with an actor. {_FORMATS}")]
LabelAttribute = Annotated[str | None, Option(help="The box attribute or column with the class.")]
Weight = Annotated[
    Literal["gaussian", "confidence"],
    Option(help="A frame's loss weight: MGW's Gaussian, or the confidence of sam2."),
]
Checkpoint = Annotated[
    str | None, Option(help="SAM 2's Hugging Face id or directory. Default: SAM 2.1 tiny.")
]
TrackerSize = Annotated[
    int | None, Option(help="SAM 2's frame size in pixels. Default: 512, or 768 for large videos.")
]


@app.command("train")
def train_command(
    videos: common.Videos,
    labels: Annotated[list[Path], Option(help=_LABELS_HELP)],
    out: Annotated[Path, Option(help="The detector's directory. An interrupted training resumes.")],
    network: Network = "light",
    encoder: Encoder = None,
    size: Size = None,
    sigma: Annotated[
        float, Option(help="MGW's width in frames: 0 for labelled frames only, inf for uniform.")
    ] = 1.3,
    carry: Annotated[bool, Option("--carry", help="Short for --method flow.")] = False,
    method: Annotated[
        Literal["linear", "flow", "sam2"] | None,
        Option(
            help="How the frames between labels are filled. Default: linear, or flow for masks."
        ),
    ] = None,
    weight: Weight = "gaussian",
    checkpoint: Checkpoint = None,
    tracker_size: TrackerSize = None,
    steps: Steps = None,
    batch: Batch = None,
    lr: LearningRate = None,
    seed: common.Seed = 0,
    split: common.TrainSplit = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
    label_attribute: LabelAttribute = None,
) -> None:
    """Train a detector or a segmenter on the labelled frames, with the MGW loss."""
    tracks = apply_label_attribute(labels, videos, label_attribute, strict=True)
    call_with_options(vi.train_detector, locals(), videos, tracks, out)
    logger.info(f"The detector is in {out}.")
    common.exit_if_skipped(DETECTOR_FORMAT, out)


@app.command("detect")
def detect_command(
    videos: common.Videos,
    detector: Annotated[
        str, Option(help="The --out directory of `train`, or a Hugging Face id or directory.")
    ],
    out: common.RunOutput,
    keep: Annotated[list[str] | None, Option(help="Keep only this class. Repeatable.")] = None,
    frame_step: Annotated[int, Option(help="Detect on every Nth frame.")] = 1,
    split: common.Split = None,
    encoder: MovedEncoder = None,
    device: common.Device = None,
    prune: common.Prune = False,
    csv: Annotated[bool, Option("--csv", help="Also print the detections as CSV.")] = False,
) -> None:
    """Store a detector's boxes, and each frame's uncertainty from them."""
    manifest = vi.read_manifest(videos)
    model = vi.load_detector(detector, encoder=encoder, device=device) if encoder else detector
    detections = call_with_options(vi.detect, locals(), model, manifest, out)
    if csv and get_worker_info().rank == 0:
        print_table(detections, csv)
    common.report_run_status(vi.open_run(out))


@app.command("uncertainty")
def uncertainty_command(
    videos: common.Videos,
    out: common.RunOutput,
    detector: OptionalDetector = None,
    detections: Detections = None,
    coco: Coco = None,
    labels: ReferenceMasks = None,
    tau: Annotated[float, Option(help="Count only pixels above this probability.")] = 0.4,
    seed: common.Seed = 0,
    split: common.TrainSplit = None,
    encoder: MovedEncoder = None,
    device: common.Device = None,
    prune: common.Prune = False,
) -> None:
    """Store a detector's uncertainty for each frame."""
    manifest = vi.read_manifest(videos)
    model = _load_detector(detector, detections, encoder, device)
    common.report_run_status(call_with_options(vi.uncertainty, locals(), model, manifest, out))


@app.command("select")
def select_command(
    source: Annotated[Path, Argument(help="A run or table, or a manifest for the first round.")],
    budget: Annotated[str, Option(help="A number of new frames, or a percentage such as 5%.")],
    out: Annotated[Path, Option(help="The CSV file of picks to write.")],
    labels: Annotated[list[Path] | None, Option(help=f"{_LABELS_HELP} Default: the run's.")] = None,
    strategy: Annotated[str, Option(help=_STRATEGIES)] = "apu",
    lam: Annotated[float, Option(help="APU's weight on uncertainty, 0 to 1.")] = 0.5,
    seed: common.Seed = 0,
    split: common.TrainSplit = None,
    export: Annotated[
        Literal["cvat", "label-studio", "images"] | None,
        Option(help="Also export the picks in this format, to a directory named after --out."),
    ] = None,
    videos: Annotated[
        Path | None, Option(help="The videos, for an export from a table or after they moved.")
    ] = None,
    overwrite: common.Overwrite = False,
    label_attribute: LabelAttribute = None,
) -> None:
    """Select the frames to label next."""
    source, out, run = resolve_path(source), resolve_path(out), try_open_run(source)
    manifest: TableSource = videos or source
    tracks: Any = labels
    if run:
        manifest = relocate_videos(run.videos, videos) if videos else run.videos
        if labels:
            tracks = read_labels(labels, manifest, label_attribute=label_attribute).table
        else:
            tracks = run.load_table("labels")
    elif export and not videos and is_frame_table(source):
        raise InputError(f"{source} has no video paths. To export, pass --videos.")
    elif export and labels:
        tracks = apply_label_attribute(labels, manifest, label_attribute)
    picks = vi.select(run or source, tracks, budget, strategy, lam=lam, seed=seed, split=split)
    if out.exists() and not overwrite and out.read_bytes() != format_csv(picks).encode():
        raise InputError(f"{out} exists. Use another --out, or --overwrite to replace it.")
    if export:
        export_directory = out.with_name(f"{out.stem}-{export}")
        boxes: TableSource | None = None
        if isinstance(run, UncertaintyRun) and has_boxes(run) and len(picks):
            boxes = load_detections(run, picks["video"].unique())
        elif not run and is_frame_table(source) and is_detections_table(source):
            boxes = source
        vi.export_picks(picks, manifest, export_directory, export, tracks, suggestions=boxes)
        logger.info(f"Exported to {export_directory}. Its README.txt lists the next steps.")
    write_table(picks, out)
    if run:
        run.save_tables(picks=picks, picks_labels=picks[:0] if tracks is None else tracks)
    video_count = format_count(picks["video"].nunique(), "video")
    logger.info(f"{out} lists {format_count(len(picks), 'frame')} of {video_count}.")


@app.command("segment")
def segment_command(
    videos: common.Videos,
    detector: Detector,
    out: Annotated[Path, Option(help="A new directory, for one directory of PNGs per video.")],
    labels: ReferenceMasks = None,
    split: common.Split = None,
    encoder: MovedEncoder = None,
    device: common.Device = None,
) -> None:
    """Write a network's predicted mask for every frame."""
    manifest = vi.read_manifest(videos)
    model = vi.load_detector(detector, encoder=encoder, device=device)
    logger.info(f"The masks are in {vi.predict_masks(model, manifest, out, labels, split=split)}.")


@app.command("evaluate")
def evaluate_command(
    truth: Truth,
    videos: Annotated[
        Path | None, Argument(help="A manifest or a directory of videos. Optional with --masks.")
    ] = None,
    detector: OptionalDetector = None,
    detections: Detections = None,
    coco: Coco = None,
    masks: Annotated[Path | None, Option(help="Predicted masks, instead of --detector.")] = None,
    split: Annotated[str | None, Option(help="The split to use, or all. Default: test.")] = None,
    by: Annotated[
        Literal["class", "area", "interval", "frame"] | None,
        Option(help="One row per class or area (boxes), frame (masks), or measure's interval."),
    ] = None,
    categories: Categories = None,
    csv: Annotated[bool, Option("--csv", help="Print CSV, with fractions from 0 to 1.")] = False,
    encoder: MovedEncoder = None,
    device: common.Device = None,
    label_attribute: LabelAttribute = None,
) -> None:
    """Print mask IoU, mAP and hit rates against true boxes, or J and F against true masks."""
    has_masks = detect_label_type(truth) is MaskLabels
    if by not in (None, "interval") and (by == "frame") != has_masks:
        raise create_value_error(by, "--by", "class or area for true boxes, frame for true masks")
    manifest = None if videos is None else vi.read_manifest(videos)
    if sum(map(bool, (detector, detections, masks))) != 1 or not (masks or videos):
        raise InputError("Pass either VIDEOS and --detector or --detections, or --masks.")
    if masks:
        selected_videos = None if manifest is None else select_split_videos(manifest, split, "test")
        scores = vi.evaluate_masks(masks, truth, selected_videos)
        result: Any = vi.summarize_masks(scores, manifest, categories)
    elif manifest is not None:
        model = _load_detector(detector, detections, encoder, device)
        tracks = apply_label_attribute(truth, manifest, label_attribute, dense=True)
        result = vi.evaluate(model, manifest, tracks, split, categories=categories, coco=coco)
    if by == "interval":
        print_table((result.hit_rates if has_masks else result.intervals).reset_index(), csv)
    elif by:
        print_table(result.scores if by == "frame" else getattr(result, f"by_{by}"), csv)
    elif not csv:
        typer.echo(result)
    elif has_masks:
        print_table(result.groups, csv)
    else:
        print_table(result.summary.to_frame().T.astype({"videos": int, "frames": int}), csv)


@app.command("study")
def study_command(
    videos: Annotated[Path, Argument(help="A manifest with the splits train and test.")],
    truth: Truth,
    grid: Annotated[
        Path, Option(help="TOML [[grid]] blocks of strategy, sigma, lam, tau, budgets, and so on.")
    ],
    out: Annotated[Path, Option(help="The study's directory. A rerun resumes or extends it.")],
    seeds: Annotated[int, Option(help="The number of repetitions of each setting.")] = 3,
    network: Network = "light",
    encoder: Encoder = None,
    size: Size = None,
    steps: Steps = None,
    batch: Batch = None,
    lr: LearningRate = None,
    categories: Categories = None,
    device: common.Device = None,
    csv: Annotated[bool, Option("--csv", help="Print each seed's metrics as CSV.")] = False,
    label_attribute: LabelAttribute = None,
    checkpoint: Checkpoint = None,
    tracker_size: TrackerSize = None,
) -> None:
    """Simulate labeling rounds against dense ground truth, to compare losses and strategies."""
    tracks = apply_label_attribute(truth, videos, label_attribute, dense=True)
    study = call_with_options(vi.study, locals(), videos, tracks, out, grid, seeds)
    print_table(study.results if csv else study.summary, csv)
    if not csv:
        logger.info("In percent, with 95% intervals over seeds. Gain is over the first setting.")


def _load_detector(
    directory: Path | None, detections: Path | None, encoder: str | None, device: str | None
) -> Any:
    """Return the detector in `directory`, or else the `detections` that replace it."""
    if bool(directory) == bool(detections):
        raise InputError("Pass either --detector or --detections.")
    return vi.load_detector(directory, encoder=encoder, device=device) if directory else detections


def apply_label_attribute(
    source: Any,
    videos: TableSource,
    label_attribute: str | None,
    *,
    dense: bool = False,
    strict: bool = False,
) -> Any:
    """Return `source`, or with `label_attribute`, its tracks with classes from that attribute.

    `dense` and `strict` are those of `read_labels`. With both, the tracks keep the columns that
    `fill_tracks` added.
    """
    if not label_attribute:
        return source
    manifest = vi.read_manifest(videos)
    if strict:
        return resolve_tracks(source, VideoResolver(manifest), dense, label_attribute)
    return read_labels(source, manifest, dense=dense, label_attribute=label_attribute).table
