"""Runs with predetermined results on numbered videos, created without a model."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import entr, softmax

from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.data.manifest import read_manifest
from vidinterp.finterp.prefixes import compute_prefix_indices
from vidinterp.runs.job import execute_job
from vidinterp.runs.records import Record
from vidinterp.runs.run import open_run

MARKUP = "<img src=x onerror=alert(1)>"
CLASSES = ["walk", "run", MARKUP, "sit", "</script><b>$x$"]
FRAME_COUNT = 100
# Each video's label, its predicted class at each of ten steps, and its step of the lowest price.
SCAN_SCENARIOS = {
    "early.mp4": ("walk", "0000000000", 1),
    "late.mp4": ("run", "0000011111", 6),
    "markup.mp4": (MARKUP, "3322222222", 0),
    "gone.mp4": ("sit", "3333333333", 3),
}


def get_first_number(video):
    """Return the number drawn on frame 0 of a video in SCAN_SCENARIOS."""
    return 200 * list(SCAN_SCENARIOS).index(video)


def write_videos(directory):
    rows = [
        {"video": name, "label": label, "path": Path(directory, name)}
        for name, (label, _, _) in SCAN_SCENARIOS.items()
    ]
    for row in rows:
        first = get_first_number(row["video"])
        write_numbered_video(row["path"], FRAME_COUNT, first=first, options={"g": "25"})
    return read_manifest(pd.DataFrame(rows).astype("str"))


def create_prefix_record(label, predicted, optimal_step, frame_count=FRAME_COUNT):
    """Create a record whose price is lowest at `optimal_step`. `label` may be None."""
    steps = np.arange(len(predicted))
    logits = np.linspace(0, 0.4, len(CLASSES)) + 3 * np.eye(len(CLASSES))[predicted]
    probabilities = softmax(logits, axis=1)
    target = predicted[-1] if label is None else CLASSES.index(label)
    norms = np.where(steps == optimal_step, 1e-3, 10.0)
    rows = {
        "x": (steps + 1) / len(steps),
        "last_frame": compute_prefix_indices(frame_count, len(steps), 1)[:, 0],
        "label": [CLASSES[target]] * len(steps),
        "predicted": np.array(CLASSES)[predicted],
        "p_label": probabilities[:, target],
        "p_predicted": probabilities.max(axis=1),
        "entropy": entr(probabilities).sum(axis=1),
        "grad_norm": norms,
        "grad_norm_predicted": norms,
        "labelled": [label is not None] * len(steps),
    }
    return Record(rows, {"logits": logits.astype(np.float32)})


def create_run(directory, kind, videos, create_record):
    settings = {"classes": CLASSES, "steps": 10, "frames": 4} if kind == "scan" else {"stride": 1}
    info = {"model": "a made-up model"}
    execute_job(
        directory,
        kind,
        settings,
        videos,
        lambda row: iter(()),
        lambda row, _: create_record(row),
        info=info,
    )
    return open_run(directory)


def create_scan_run(directory, videos):
    def create_record(row):
        _, predicted, optimal_step = SCAN_SCENARIOS[row["video"]]
        label = None if pd.isna(row["label"]) else row["label"]
        return create_prefix_record(label, list(map(int, predicted)), optimal_step)

    return create_run(directory, "scan", videos, create_record)


def create_true_tracks(videos):
    """Create one track per video, which moves right for 50 frames and then back."""
    frame = np.arange(FRAME_COUNT)
    left = 10.0 + 2 * np.minimum(frame, 100 - frame)
    box = {"x1": left, "y1": 20.0, "x2": left + 40, "y2": 80.0}
    track = pd.DataFrame({"frame": frame, "track": "actor", "label": MARKUP, **box})
    tracks = pd.concat([track.assign(video=video) for video in videos["video"]], ignore_index=True)
    return tracks[["video", *track.columns]]


def create_uncertainty_run(directory, videos):
    """Create a run whose uncertainty peaks at frame 40, and is highest in the second video.

    Frames 10 and 90 have labels. The predicted map covers the left half of even frames and the
    right half of odd ones.
    """
    frame = np.arange(FRAME_COUNT)
    maps = np.zeros((FRAME_COUNT, 8, 8), np.uint8)
    maps[::2, :, :4] = maps[1::2, :, 4:] = 255

    def create_record(row):
        height = (0.8, 1.0, 0.6, 0.4)[list(SCAN_SCENARIOS).index(row["video"])]
        uncertainty = height * np.exp(-(((frame - 40) / 20) ** 2))
        return Record({"frame": frame, "uncertainty": uncertainty}, {"maps": maps})

    run = create_run(directory, "uncertainty", videos, create_record)
    truth = create_true_tracks(videos)
    run.save_tables(labels=truth[truth["frame"].isin([10, 90])], truth=truth)
    return run


def add_attribution(run, video, step=5):
    """Store an attribution whose saliency lies in the right half of the model's center crop."""
    maps = np.zeros((4, 8, 8), np.float32)
    maps[:, :, 4:] = 1
    arrays = {
        "x": step / 10,
        "frames": compute_prefix_indices(FRAME_COUNT, 10, 4)[step - 1],
        "ablation": [0.1, -0.2, 0.3, 0.9],
        "shapley": [0.2, -0.1, 0.25, 0.75],
        "maps": maps,
        "region": [0.2, 0, 0.8, 1],
        "target": MARKUP,
        "method": "Grad-CAM",
    }
    run.save_extras(video, f"attribution-{step}", arrays)
