"""A dataset of two moving squares per video, with a true mask for every frame."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image

import vidinterp as vi
from vidinterp.annotations.mask_png import save_mask
from vidinterp.models.detectors.mc_dropout import MonteCarloDropout

FRAME_SIZE, FRAME_COUNT, ENTRY_FRAME = 32, 10, 4
COLORS = np.array([(20, 20, 20), (230, 40, 40), (40, 90, 250), (40, 220, 60)], np.uint8)


def create_true_mask(video, frame):
    """Object 1 moves along the top or bottom. Object 2 enters opposite it at ENTRY_FRAME."""
    mask, top = np.zeros((FRAME_SIZE, FRAME_SIZE), np.uint8), 18 * (video % 2)
    mask[top + 1 : top + 13, frame % 16 + video :][:, :12] = 1
    mask[19 - top : 31 - top, 18 - frame % 16 :][:, :12] = 2 * (frame >= ENTRY_FRAME)
    return mask


def write_video(root, video, frames=FRAME_COUNT):
    (root / f"v{video}").mkdir(parents=True)
    colors = COLORS[[0, *np.roll([1, 2, 3], video)]]
    for frame in range(frames):
        mask = create_true_mask(video, frame)
        Image.fromarray(colors[mask]).save(root / f"v{video}" / f"{frame}.png")
        save_mask(mask, root / "truth" / f"v{video}" / f"{frame}.png")


class MaskDataset(NamedTuple):
    videos: pd.DataFrame
    truth: Path


def write_mask_dataset(root):
    """Write six videos and their true masks. The last video's label is not in training."""
    for video in range(6):
        write_video(root, video)
    table = {"path": [f"v{n}" for n in range(6)], "label": list("ababac")}
    table["split"] = ["train"] * 4 + ["test"] * 2
    pd.DataFrame(table).to_csv(root / "manifest.csv", index=False)
    return MaskDataset(vi.read_manifest(root / "manifest.csv"), root / "truth")


def select_masks(dataset, query="frame in [2, 7]"):
    return vi.read_masks(dataset.truth, dataset.videos).query(query)


def has_distinct_samples(detector, features):
    passes = MonteCarloDropout(detector := detector.copy_to_device(detector.device), features)
    logits = passes.sample_logits(detector.prepare_inputs(features), passes.draw_masks(0))
    torch.testing.assert_close(
        logits, passes.run_reference(detector.prepare_inputs(features), passes.draw_masks(0))
    )
    return len({sample.numpy().tobytes() for sample in logits}) == 10
