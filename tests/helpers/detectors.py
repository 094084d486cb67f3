"""Small detectors and datasets for the labeling tests. As a script, one worker of a round."""

import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import vidinterp as vi
from vidinterp.labeling import training
from vidinterp.models.torch_utils import use_seed

FRAME_COUNT, WIDTH, HEIGHT, SQUARE_SIZE = 13, 48, 32, 16
COLORS = {"red": (230, 40, 40), "blue": (40, 90, 250)}
CPU = torch.device("cpu")


def write_squares(directory, splits=("train", "train", "train", "train", "test", "test")):
    """Write image sequences of a square moving over noise. Return the manifest and dense boxes."""
    rng = np.random.default_rng(0)
    videos, boxes = [], []
    for index, split in enumerate(splits):
        video, label = f"v{index}", list(COLORS)[index % 2]
        (directory / video).mkdir(parents=True)
        left, top = rng.integers(0, 8), rng.integers(0, HEIGHT - SQUARE_SIZE)
        for frame in range(FRAME_COUNT):
            image, x = rng.integers(0, 60, (HEIGHT, WIDTH, 3), np.uint8), left + 2 * frame
            image[top : top + SQUARE_SIZE, x : x + SQUARE_SIZE] = COLORS[label]
            Image.fromarray(image).save(directory / video / f"{frame}.png")
            boxes.append((video, frame, "0", label, x, top, x + SQUARE_SIZE, top + SQUARE_SIZE))
        videos.append((video, video, label, split))
    manifest = pd.DataFrame(videos, columns=["video", "path", "label", "split"])
    truth = pd.DataFrame(
        boxes, columns=["video", "frame", "track", "label", "x1", "y1", "x2", "y2"]
    )
    manifest.to_csv(directory / "manifest.csv", index=False)
    truth.to_csv(directory / "tracks.csv", index=False)
    truth[truth["frame"].isin([1, 11])].to_csv(directory / "labels.csv", index=False)
    return vi.read_manifest(directory / "manifest.csv"), truth


class Net(nn.Module):
    """A trunk, a dropout and a last convolution. `tail(net, features)` may replace the last two."""

    def __init__(self, tail=None, dropout=None, classes=0):
        super().__init__()
        with use_seed(0):
            self.trunk = nn.Sequential(
                nn.Conv3d(3, 8, (1, 3, 3), padding="same"), nn.BatchNorm3d(8)
            )
            self.last, self.last_2d = nn.Conv3d(8, 1, 3, padding=1), nn.Conv2d(8, 1, 3, padding=1)
            self.upsample = nn.ConvTranspose3d(8, 1, (1, 2, 2), (1, 2, 2))
            self.head = nn.Linear(8, classes) if classes else None
        self.dropout, self.head_dropout = dropout or nn.Dropout3d(0.5), nn.Dropout(0.3)
        self.tail = tail

    def forward(self, clips):
        features = F.relu(self.trunk(clips))
        maps = self.tail(self, features) if self.tail else self.last(self.dropout(features))
        return (maps, self.head(self.head_dropout(features.amax((2, 3, 4))))) if self.head else maps


def create_wrapped_detector(module=None, **options):
    detector = vi.wrap_detector(module or Net(), **{"frames": 4, "size": (16, 24)} | options)
    detector.device = CPU
    return detector


@contextmanager
def interrupt_training(step_count):
    """Stop the `train_detector` call in the block after it has checkpointed `step_count` steps."""
    losses = iter([training._compute_loss] * step_count)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StopIteration):  # noqa: PT012
        patch.setattr("vidinterp.training.loop.SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(training, "_compute_loss", lambda *arguments: next(losses)(*arguments))
        yield


if __name__ == "__main__":
    data_directory, output_directory = map(Path, sys.argv[1:])
    manifest, labels = data_directory / "manifest.csv", data_directory / "labels.csv"
    detector, detector_directory = create_wrapped_detector(), output_directory / "detector"
    trained = vi.train_detector(manifest, labels, detector_directory, detector=detector, steps=3)
    loaded = vi.load_detector(detector_directory, Net())
    torch.testing.assert_close(trained.module.last.weight, loaded.module.last.weight)
    vi.uncertainty(detector, manifest, output_directory / "run")
