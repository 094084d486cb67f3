"""The result of `attribute`. Reading it does not import torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Attribution:
    """The evidence for one class in one prefix of a video.

    Attributes:
        video: The video id.
        x: The prefix, as a fraction of the video.
        target: The name of the explained class.
        frames: One row for each distinct frame of the clip, with the columns `frame`, `ablation`
            and `shapley`. The values are in log-odds of `target`.
        maps: The saliency map of each row of `frames`, [rows, height, width], from 0 to 1.
        region: The part of a frame that a map covers: x1, y1, x2, y2 as fractions of its size.
        method: The name of the saliency method.
    """

    video: str
    x: float
    target: str
    frames: pd.DataFrame
    maps: np.ndarray
    region: tuple[float, ...]
    method: str

    def __repr__(self) -> str:
        return (
            f"Evidence for {self.target!r} in {self.video} at x = {self.x:.3g}, in log-odds\n"
            f"{self.frames.to_string(index=False, float_format='{:+.2f}'.format)}\n"
            f"maps {list(self.maps.shape)} by {self.method}"
        )


def group_by_frame(video: str, arrays: dict[str, Any]) -> Attribution:
    """Aggregate the stored `arrays` over the clip positions that repeat the same frame."""
    frame_indices = arrays["frames"]
    columns = {"frame": frame_indices, "ablation": arrays["ablation"], "shapley": arrays["shapley"]}
    frames = pd.DataFrame(columns).groupby("frame", as_index=False).sum()
    maps = np.stack([arrays["maps"][frame_indices == frame].mean(0) for frame in frames["frame"]])
    x, target, region = float(arrays["x"]), str(arrays["target"]), tuple(arrays["region"].tolist())
    return Attribution(video, x, target, frames, maps, region, str(arrays["method"]))
