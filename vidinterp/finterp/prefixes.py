"""The frame indices that a classifier is given for each prefix of a video."""

from numbers import Integral

import numpy as np
import pandas as pd

from vidinterp.errors import InputError

__all__ = ["add_last_frames", "compute_prefix_indices"]

MAX_STEPS = 200


def compute_prefix_indices(frame_count: int, step_count: int, clip_length: int) -> np.ndarray:
    """Compute the frames that `scan` gives a classifier for each prefix of a video.

    Step k of n observes the first ⌈k·N/n⌉ of N frames, and its clip is spread evenly over them.

    Args:
        frame_count: The video's length N.
        step_count: The number of prefixes n.
        clip_length: The number of frames that the classifier takes.

    Returns:
        int [step_count, clip_length], indices from 0. Each row ends with its prefix's last frame.

    Raises:
        InputError: An argument is not a positive integer.

    Example:
        >>> vi.compute_prefix_indices(100, 2, 4).tolist()
        [[0, 16, 32, 49], [0, 33, 66, 99]]
    """
    counts = {"frame_count": frame_count, "step_count": step_count, "clip_length": clip_length}
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise InputError(f"{name} must be a positive integer, got {count!r}.")
    last_indices = -(-np.arange(1, step_count + 1)[:, None] * frame_count // step_count) - 1
    if clip_length == 1:
        return last_indices
    return np.arange(clip_length) * last_indices // (clip_length - 1)


def add_last_frames(prefixes: pd.DataFrame, frame_count: int) -> pd.DataFrame:
    """Return one video's rows with the column `last_frame`, which an imported run may lack.

    Args:
        prefixes: The video's rows of a prefixes table.
        frame_count: The video's length.
    """
    if "last_frame" in prefixes:
        return prefixes
    lengths = np.ceil((prefixes["x"].to_numpy() * frame_count).round(6))
    return prefixes.assign(last_frame=lengths.astype(int) - 1)


def sample_probe_indices(
    frame_count: int, clip_length: int, rng: np.random.Generator
) -> np.ndarray:
    """Return int [2, clip_length]: the middle frame repeated, then the whole clip shuffled."""
    shuffled = ordered = compute_prefix_indices(frame_count, 1, clip_length)[0]
    while ordered[0] != ordered[-1] and (shuffled == ordered).all():
        shuffled = rng.permutation(ordered)
    return np.stack([np.full(clip_length, frame_count // 2), shuffled])
