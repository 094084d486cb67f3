"""Running a study: the labeling rounds of every setting and seed, in one directory."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from numbers import Integral
from pathlib import Path

import pandas as pd
import torch

from vidinterp.annotations.formats.sources import TracksSource
from vidinterp.annotations.labels import Labels, MaskLabels
from vidinterp.annotations.masks import drop_filled_masks
from vidinterp.data.columns import is_in
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.split_names import find_split
from vidinterp.data.splits import select_split_videos
from vidinterp.data.tables import TableSource, format_csv, get_source_name, read_table
from vidinterp.errors import InputError
from vidinterp.labeling.evaluation.ground_truth import read_truth
from vidinterp.labeling.evaluation.mask_metrics import CATEGORY_COLUMNS, read_categories
from vidinterp.labeling.propagation.job import get_propagation_settings
from vidinterp.labeling.studies.grid import GridSource, Setting, name_encoders, read_grid
from vidinterp.labeling.studies.results import Study, StudyDirectory
from vidinterp.labeling.studies.simulation import LabelingSimulation
from vidinterp.labeling.targets import load_tracker_if
from vidinterp.labeling.training import TrainingOptions
from vidinterp.models.detectors.architectures import build_detector, get_architecture
from vidinterp.models.detectors.base import Detector, require_detector
from vidinterp.models.detectors.loading import lacks_box_head
from vidinterp.models.sam2.segmenter import SAM2
from vidinterp.models.sam2.tracker import Tracker
from vidinterp.models.torch_utils import resolve_device, use_seed
from vidinterp.runs import model_outputs
from vidinterp.runs.model_outputs import ModelOutputs
from vidinterp.utils.files import PathLike, compute_short_hash, resolve_path
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.parquet import write_parquet
from vidinterp.utils.resources import get_worker_info
from vidinterp.utils.validation import check_limit, check_positive_integer, check_seed
from vidinterp.video.fingerprint import compute_video_fingerprint
from vidinterp.video.reader import count_frames, open_video

MAX_ROUNDS = 100_000
_LEAK_MESSAGE = "detector was trained on {} {!r}, which no round has picked. Pass another one."
_ROUND_KEY = [*Setting._fields, "seed", "round"]


def study(
    videos: TableSource,
    truth: TracksSource,
    out: PathLike,
    grid: GridSource,
    seeds: int | Sequence[int] = 3,
    *,
    detector: Detector | None = None,
    network: str | None = None,
    encoder: PathLike | None = None,
    size: int | None = None,
    steps: int | None = None,
    batch: int | None = None,
    lr: float | None = None,
    device: str | torch.device | None = None,
    categories: TableSource | None = None,
    checkpoint: PathLike | None = None,
    tracker_size: int | None = None,
) -> Study:
    """Simulate labeling rounds for each setting and seed, and evaluate a new detector per round.

    Args:
        videos: A manifest with a "train" split, and a "test" or else a "val" split.
        truth: Dense tracks or masks for both splits.
        out: The output directory. A rerun resumes it, and other settings or seeds add to it.
        grid: A TOML file or its blocks, such as `{"sigma": [0, 1.3, inf]}`.
        seeds: The number of seeds, or a list of them.
        detector: A detector whose weights every round starts from.
        network: As in `train_detector`.
        encoder: As in `train_detector`. A grid's `encoder` overrides it.
        size: As in `train_detector`.
        steps: As in `train_detector`. Set it to compare budgets at equal compute.
        batch: As in `train_detector`.
        lr: As in `train_detector`.
        device: As in `train_detector`.
        categories: As in `evaluate`.
        checkpoint: As in `train_detector`, for the settings that use SAM 2.
        tracker_size: As in `train_detector`, for the settings that use SAM 2.

    Returns:
        The study in `out`.

    Raises:
        InputError: If an input is invalid or unreadable, `detector` was trained on `videos`, or
            `out` holds other files or a study with other videos, truth or training options.

    Example:
        >>> vi.study("manifest.csv", "tracks.csv", "runs/study", {"strategy": ["apu", "random"]})
    """
    directory = StudyDirectory(resolve_path(out))
    settings, seeds = read_grid(grid), _parse_seeds(seeds)
    if (count := len(seeds) * sum(len(s.budgets.split()) for s in settings)) > MAX_ROUNDS:
        raise InputError(f"grid and seeds give {count:,} rounds, over the limit of {MAX_ROUNDS:,}.")
    if invalid := [s.method for s in settings if s.weight == "confidence" and s.method != "sam2"]:
        raise InputError(
            f"grid has weight='confidence' with method={invalid[0]!r}. Put that weight in a block "
            "whose only method is 'sam2'."
        )
    if get_worker_info().world_size > 1:
        raise InputError("A study runs in one process. Start it as one task, without torchrun.")
    directory.check_ownership()
    architecture = get_architecture(network)
    batch = architecture.batch if batch is None else batch
    options = TrainingOptions(detector, network, encoder, size, steps=steps, batch=batch, lr=lr)
    # All rounds of a study train one network, even if an earlier release began it.
    is_format_1 = lacks_box_head(directory.path.glob("models/*/*.safetensors"))
    options = replace(options, is_format_1=is_format_1)
    default_device = None if detector is None else require_detector(detector).device
    device = resolve_device(device or default_device)
    encoders: dict[str, PathLike | None] = {"": encoder}
    has_one_encoder = architecture.has_frozen_encoder or architecture.name == SAM2
    if not has_one_encoder:
        settings, encoders = name_encoders(settings, str(encoder or architecture.encoder))
    elif any(setting.encoder for setting in settings):
        raise InputError("encoder can be in the grid only with network capsule or convlstm.")
    manifest = parse_manifest(videos)
    train, test = splits = _select_splits(manifest, get_source_name(videos), detector)
    truths = read_truth(truth, manifest, train, test)
    if isinstance(truths[0], MaskLabels):
        truths = [MaskLabels(drop_filled_masks(masks.table)) for masks in truths]
        _check_mask_counts(truths, splits, get_source_name(truth))
        settings = [s if s.method == "sam2" else s._replace(method="flow") for s in settings]
    needs_tracker = any(setting.method == "sam2" for setting in settings)
    condition = "method='sam2' in the grid"
    tracker = load_tracker_if(needs_tracker, condition, checkpoint, tracker_size, device)
    truth_tables = [labels.compute_content_table() for labels in truths]
    if categories is not None:
        categories = read_table(categories, CATEGORY_COLUMNS)[CATEGORY_COLUMNS].drop_duplicates()
        truth_tables.append(categories)
    with use_seed(0):  # Only the encoder's weights are used: each round's seed sets the others.
        model = detector or build_detector(network, encoders[settings[0].encoder], size, [])

    video_tables = [split[["video", "label", "content"]] for split in splits]
    model_settings = {"classes": model.classes} if detector else {"weights": None}
    if architecture.name == SAM2:  # All of its weights come from `encoder`, so they identify it.
        model_settings = {}
    shared_settings = {
        "videos": [compute_short_hash(format_csv(table)) for table in video_tables],
        "truth": compute_short_hash(*map(format_csv, truth_tables)),
        "detector": model.settings | model_settings,
        "steps": steps and int(steps),
        "batch": int(batch),
        "lr": lr and float(lr),
    }
    info = {"model": model.name, "truth": truths[0].kind}
    if detector is None and has_one_encoder:
        info["model"] = f"{architecture.name} ({Path(encoder or architecture.encoder).name})"
    outputs = None if detector is None else detector.sample_outputs(device)
    categories = read_categories(categories) if model.follows_masks else None
    inputs = train, test, truths[0], truths[1], categories
    simulation = LabelingSimulation(directory, *inputs, options, encoders, device, tracker)
    with directory.lock():
        _write_header(directory, shared_settings, info, outputs, tracker)
        write_parquet(pd.concat(splits).drop(columns="content"), directory.get_table_path("videos"))
        _run_rounds(simulation, settings, seeds)
    return Study(directory.path)


def _parse_seeds(seeds: int | Sequence[int]) -> list[int]:
    if isinstance(seeds, Integral) or not isinstance(seeds, Sequence) or not seeds:
        return list(range(check_positive_integer(seeds, "seeds")))
    check_limit(len(seeds), "seeds")
    return list(dict.fromkeys(map(check_seed, seeds)))


def _select_splits(
    manifest: pd.DataFrame, source_name: str, detector: Detector | None
) -> list[pd.DataFrame]:
    """Return the training and test videos, with their number of `frames` and `content` hash."""
    names = set(manifest.get("split", []))
    train_name = find_split(names, "train")
    test_name = find_split(names, "test") or find_split(names, "val")
    if train_name is None or test_name is None:
        raise InputError(f"{source_name} needs a column 'split' with train, and test or val.")
    trained_ids = [] if detector is None or detector.labels is None else detector.labels["video"]
    if leaked := manifest["video"][is_in(manifest["video"], trained_ids)].tolist():
        raise InputError(_LEAK_MESSAGE.format("labels of", leaked[0]))
    splits = []
    for videos in (select_split_videos(manifest, name, name) for name in (train_name, test_name)):
        frame_counts = count_frames(videos)
        contents = [compute_video_fingerprint(open_video(row)) for row in videos.to_dict("records")]
        for video, content in zip(videos["video"], contents, strict=True):
            if detector is not None and content in detector.training_identities:
                raise InputError(_LEAK_MESSAGE.format("a copy of", video))
        splits.append(videos.assign(frames=frame_counts, content=contents))
    return splits


def _check_mask_counts(truths: list[Labels], splits: list[pd.DataFrame], source_name: str) -> None:
    counts = pd.concat(labels.table["video"] for labels in truths).value_counts()
    # The first and the last mask of a test video are not scored.
    required = pd.concat([splits[0], splits[1].assign(frames=3)])[["video", "frames"]].to_numpy()
    if missing := [video for video, min_count in required if counts.get(video, 0) < min_count]:
        raise InputError(
            f"{source_name} lacks masks of {format_count(len(missing), 'video')}, such as "
            f"{missing[0]!r}. A study needs one on every training frame, and 3 in each test video."
        )


def _write_header(
    directory: StudyDirectory,
    settings: dict,
    info: dict,
    outputs: ModelOutputs | None,
    tracker: Tracker | None,
) -> None:
    """Write the header. Only `info` can change once a detector is trained."""
    fields: dict = {"tracker": get_propagation_settings(tracker)} if tracker else {}
    outputs_path, stored_outputs = directory.path / model_outputs.OUTPUTS_FILE, None
    if any(directory.path.glob("models/*/*.safetensors")):
        header = directory.read_header()
        directory.check_settings(header["settings"], settings)
        if "tracker" in header:  # It is not among the settings, since a study may add it later.
            stored = header["tracker"]
            hint = "These are SAM 2's, from checkpoint, tracker_size and the vidinterp release."
            directory.check_settings(stored, fields.setdefault("tracker", stored), hint)
        stored_outputs = model_outputs.read_outputs(outputs_path)
        if outputs and stored_outputs is not None and not outputs.matches(stored_outputs):
            raise model_outputs.create_mismatch_error(directory.path)
    directory.write_header(settings, info, **fields)
    if outputs and stored_outputs is None:
        model_outputs.write_outputs(outputs_path, outputs)


def _run_rounds(simulation: LabelingSimulation, settings: list[Setting], seeds: list[int]) -> None:
    """Run the pending rounds seed by seed, so that an unfinished study compares all settings."""
    directory = simulation.directory
    round_keys = {
        (setting, seed): [(*setting, seed, n + 1) for n in range(len(setting.budgets.split()))]
        for seed, setting in product(seeds, settings)
    }
    results: dict[tuple, dict] = {key: {} for keys in round_keys.values() for key in keys}
    stored = directory.read_rounds(simulation.train_truth.kind)
    version = directory.get_measures_version()
    for row in [] if stored is None else stored.dropna(subset="model").to_dict("records"):
        has_picks = directory.get_picks_path(row["picks"]).exists()
        if has_picks and directory.get_evaluation_path(row["model"], version).exists():
            results[tuple(row[name] for name in _ROUND_KEY)] = row

    def write_rounds() -> None:
        rows = [dict(zip(_ROUND_KEY, key, strict=True)) | row for key, row in results.items()]
        table = pd.DataFrame(rows, columns=[*_ROUND_KEY, "budget", "labels", "picks", "model"])
        write_parquet(table, directory.get_table_path("rounds"))

    write_rounds()
    for (setting, seed), keys in round_keys.items():
        if not all(results[key] for key in keys):
            for key, result in zip(keys, simulation.run_rounds(setting, seed), strict=True):
                results[key] = result
                write_rounds()
            finished_count = sum(map(bool, results.values()))
            logger.info(f"Finished {finished_count:,} of {format_count(len(results), 'round')}.")
