"""The demo: both methods on synthetic videos, offline.

Each step stores its result in the demo directory, and is skipped on a rerun.
"""

import logging
import math
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import vidinterp as vi
from vidinterp.apps.cli.common import print_table, report_run_status
from vidinterp.apps.report.build import build_report
from vidinterp.data.class_matching import match_classes
from vidinterp.data.tables import write_table
from vidinterp.datasets.synthetic import generate_dataset
from vidinterp.finterp.hierarchy import read_hierarchy
from vidinterp.labeling.mgw import DEFAULT_SIGMA
from vidinterp.models import tiny
from vidinterp.models.detectors.base import Detector
from vidinterp.models.execution import limit_threads
from vidinterp.models.serialization import write_tensors
from vidinterp.training.loop import fit_model
from vidinterp.utils.files import atomic_write
from vidinterp.utils.job_directory import JobDirectory
from vidinterp.utils.log import logger, track_progress
from vidinterp.video.reader import open_video

MARKER_FILE = "vidinterp-demo.txt"
BUDGET = "5%"
SEED_COUNT = 3
MAX_THREADS = 4  # The networks are too small to use more.
CLASSIFIER_STEPS, CLASSIFIER_BATCH_SIZE = 800, 32
LABEL_SMOOTHING = 0.1  # It also stabilizes the gradient norm of a confident prediction.
DETECTOR_STEPS = 600  # The tiny encoder starts untrained, so it needs more than the default.


def run_demo(directory: Path) -> None:
    """Run the unfinished steps of the demo in `directory`, and print all results."""
    job_directory, marker_path = JobDirectory(directory, "demo"), directory / MARKER_FILE
    job_directory.check_ownership(is_owned=marker_path.is_file())
    if not marker_path.is_file():
        with atomic_write(marker_path) as partial_path:
            partial_path.write_text("Created by `vidinterp demo`. The videos are synthetic.\n")
    with job_directory.lock(), limit_threads(MAX_THREADS):
        logger.info("[1/7] Drawing synthetic videos")
        manifest_path = directory / "synthetic/manifest.csv"
        if not manifest_path.exists():
            generate_dataset(manifest_path.parent)
        videos = vi.read_manifest(manifest_path)
        _run_finterp(directory, videos)
        truth = vi.read_tracks(directory / "synthetic/tracks.csv", videos)
        detector = _run_labeling_round(directory, videos, truth)
        _run_study(directory / "study", videos, truth, detector)
        logger.info("[7/7] Building the report")
        if not (directory / "report/index.html").exists():
            sources = [directory / name for name in ("runs/finterp", "runs/labeling", "study")]
            title = "The vidinterp demo, on synthetic videos"
            build_report(sources, directory / "report", title=title)
    _print_next_steps(directory)


def train_tiny_classifier(videos: pd.DataFrame, weights_path: Path, seed: int = 0) -> None:
    """Train on random prefixes of the synthetic `videos`, and save the weights as safetensors."""
    model = tiny.synthetic(seed)
    labels = torch.tensor(match_classes(list(videos["label"]), model.classes))
    rows = track_progress(videos.to_dict("records"), "Reading videos", "video")
    pixels = torch.stack(  # [videos, frames, 3, size, size]
        [torch.stack([model.preprocess(f) for _, f in open_video(row).stream()]) for row in rows]
    )

    def sample_batch(rng: np.random.Generator, step: int) -> tuple[Tensor, Tensor]:
        samples = rng.integers(pixels.shape[:2], size=(CLASSIFIER_BATCH_SIZE, 2))
        video_indices, last_frames = torch.from_numpy(samples[:, 0]), samples[:, 1]
        frame_indices = np.linspace(0, last_frames, model.frames, axis=1).astype(int)
        clips = pixels[video_indices[:, None], torch.from_numpy(frame_indices)]
        return clips.transpose(1, 2), labels[video_indices]

    def compute_loss(network: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        clips, targets = batch
        return F.cross_entropy(network(clips), targets, label_smoothing=LABEL_SMOOTHING)

    checkpoint_path = weights_path.with_suffix(".checkpoint")
    optimizer = torch.optim.AdamW(model.module.parameters(), lr=1e-2)
    options: dict = {"steps": CLASSIFIER_STEPS, "optimizer": optimizer, "seed": seed}
    fit_model(model.module, sample_batch, compute_loss, checkpoint=checkpoint_path, **options)
    write_tensors(weights_path, model.module.state_dict())
    checkpoint_path.unlink(missing_ok=True)


def _run_finterp(directory: Path, videos: pd.DataFrame) -> None:
    logger.info("[2/7] Training a tiny classifier")
    weights_path = directory / "models/classifier.safetensors"
    if not weights_path.exists():
        train_tiny_classifier(videos[videos["split"] == "train"], weights_path)
    model = vi.load_model(tiny.TINY_MODEL_NAME, weights=weights_path)

    logger.info("[3/7] Scanning the videos")
    run = vi.scan(model, videos, directory / "runs/finterp", probes=True)
    report_run_status(run)
    # A second scan for comparison: the same network on the first and last frame of each prefix.
    vi.scan(replace(model, frames=2), videos, directory / "runs/rival", split="test")
    run.save_tables(hierarchy=read_hierarchy(directory / "synthetic/hierarchy.csv"))
    analysis = vi.analyze(run, split="test")
    instants = analysis.videos.merge(videos[["video", "half", "planted_frame"]], on="video")
    for row in instants.drop_duplicates("label").itertuples():
        for x in (row.optimal_x, 1.0):
            vi.attribute(model, run, row.video, x)

    print(f"\nHow early does the classifier know? (synthetic videos)\n\n{analysis}\n")
    print("Optimal frames against the planted frames, over videos that are correct at x = 1:")
    correct_ids = analysis.prefixes.query("x == 1 and correct")["video"]
    instants = instants[instants["video"].isin(correct_ids)].astype({"planted_frame": int})
    groups = instants.groupby(["planted_frame", "half"], as_index=False)["optimal_frame"]
    print_table(groups.agg(videos="size", earliest="min", median="median", latest="max"))
    print(f"\n{vi.scene_or_motion(run)}\n", flush=True)


def _run_labeling_round(directory: Path, videos: pd.DataFrame, truth: pd.DataFrame) -> Detector:
    logger.info(f"[4/7] Training a detector on {BUDGET} of the training frames")
    initial_picks = vi.select(videos, None, BUDGET, "equidistant")
    labels = truth.merge(initial_picks[["video", "frame"]])  # This simulates an annotator.
    model_path = directory / "models/detector"
    detector = vi.train_detector(videos, labels, model_path, encoder="tiny", steps=DETECTOR_STEPS)

    logger.info("[5/7] Selecting the frames to label next")
    run = vi.uncertainty(detector, videos, directory / "runs/labeling")
    report_run_status(run)
    picks = vi.select(run, labels, BUDGET)
    run.save_tables(picks=picks, truth=truth)
    # The user may edit these files, so a rerun does not replace them.
    for name, table in {"labels.csv": labels, "picks.csv": picks}.items():
        if not (directory / name).exists():
            write_table(table, directory / name)
    if not any((directory / "cvat").glob("*")):
        vi.export_picks(picks, videos, directory / "cvat", "cvat", labels)
    evaluation = vi.evaluate(detector, videos, truth)

    print("\nWhich frames should be labelled next? (synthetic videos)\n")
    print(f"The first of {len(picks)} picks, all exported to {directory / 'cvat'}:")
    print_table(picks.head(5))
    print(f"\nThe detector so far, on the test split: {evaluation}", flush=True)
    return detector


def _run_study(path: Path, videos: pd.DataFrame, truth: pd.DataFrame, detector: Detector) -> None:
    logger.info("[6/7] Comparing losses and strategies in a small study (about a minute)")
    # Trainings from scratch would not converge in this time, so each round briefly adapts
    # `detector` to videos outside its training set.
    videos = videos[(videos["split"] == "test") & videos["label"].isin(["ballooning", "swimming"])]
    videos = videos.assign(split=["train"] * 6 + ["test"] * 4)
    truth = truth[truth["video"].isin(videos["video"])]
    strategies = ["apu_local", "uncertainty", "entropy", "random", "equidistant", "videos"]
    blocks: list[dict] = [{"sigma": [DEFAULT_SIGMA, 0, math.inf]}, {"strategy": strategies}]
    blocks += [{"lam": 0.25}, {"carry": True}]
    grid = [{"budgets": ["3%", "9%"]} | block for block in blocks] + [{"budgets": "100%"}]
    log_level = logger.level
    for seeds in range(1, SEED_COUNT + 1):  # Each call adds one seed.
        logger.info(f"      Seed {seeds} of {SEED_COUNT}")
        logger.setLevel(logging.WARNING)  # The messages of each training would hide the results.
        try:
            vi.study(videos, truth, path, grid, seeds, detector=detector, steps=12, batch=3)
        finally:
            logger.setLevel(log_level)


def _print_next_steps(directory: Path) -> None:
    # `make demo` does not activate its virtual environment.
    python = f"{shlex.quote(sys.executable)} -m vidinterp"
    program = "vidinterp" if shutil.which("vidinterp") else python
    runs = shlex.join(str(directory / "runs" / name) for name in ("finterp", "labeling"))
    print(
        f"\nThe report, with every figure and table:\n  {directory / 'report/index.html'}\n"
        f"Next, open the dashboards:\n  {program} serve {runs}\n"
        "Then scan your own videos, with one directory per class:\n"
        f"  {program} scan clips/ --classes from-labels --out runs/clips\n"
        f"  {program} metrics runs/clips"
    )
