"""A small classifier and a small dataset, for tests of the scan."""

import os
import signal
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.runs.records import RecordStore

CLASSES = ["run", "sit down", "wave"]


def create_network(seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.Conv3d(3, 8, 3, padding=1),
            nn.BatchNorm3d(8),
            nn.ReLU(inplace=True),
            nn.Conv3d(8, 8, 3, (1, 2, 2), 1, groups=8),
            nn.Dropout(0.5),
            nn.AdaptiveAvgPool3d((1, 2, 2)),
            nn.Flatten(),
            nn.Linear(32, len(CLASSES)),
        )


def create_classifier(module=None, **overrides):
    settings = {"classes": CLASSES, "frames": 4, "size": 24, "mean": 0.4, "std": 0.2} | overrides
    return vi.wrap(create_network() if module is None else module, **settings)


def create_crashing_classifier():
    """Return `create_classifier()`, and kill this worker before it stores its third video.

    Only rank 1 is killed, and only on torchrun's first attempt.
    """
    write, written = RecordStore.write, []

    def write_or_crash(*arguments):
        if len(written) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        write(*arguments)
        written.append(arguments[1])
        with Path("written.log").open("a") as log:
            print(arguments[1], file=log)

    def write_and_log(*arguments):
        write_or_crash(*arguments)
        written.clear()

    should_crash = os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    RecordStore.write = write_or_crash if should_crash else write_and_log
    return create_classifier()


def write_dataset(directory, video_count=4):
    """Write `video_count` different videos and their manifest, and return the manifest's path."""
    directory.mkdir(exist_ok=True)
    for i in range(video_count):
        write_numbered_video(directory / f"{i}.mp4", 12 + i % 7, size=(80, 48), first=20 * i)
    rows = {
        "path": [f"{i}.mp4" for i in range(video_count)],
        "label": [CLASSES[i % 3] for i in range(video_count)],
    }
    pd.DataFrame(rows).to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"
