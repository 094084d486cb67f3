"""How often subsets of real tracks are refused as drawn on a smaller copy, rightly and wrongly.

python benchmarks/downscale_detection.py TRACKS WIDTH HEIGHT, for dense TRACKS of one frame size.
"""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import typer

import vidinterp as vi
from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.annotations.downscale_detection import check_not_downscaled
from vidinterp.annotations.formats.table import AnnotationBatch
from vidinterp.annotations.video_resolver import VideoResolver


class FixedSizeResolver(VideoResolver):
    """Reports one frame size for every video, so that no file is needed."""

    def __init__(self, size):
        super().__init__(None)
        self.size = size

    def get_frame_sizes(self, videos, *, validated_only=True):
        return np.tile(self.size, (len(videos), 1))


def is_rejected(rounds, size):
    """Return whether files with the tracks in `rounds` are refused for videos of `size`."""
    tracks = pd.concat([rows.assign(batch=index) for index, rows in enumerate(rounds)])
    batches = [AnnotationBatch("subset", rows) for rows in rounds]
    try:
        check_not_downscaled(tracks, batches, FixedSizeResolver(size))
    except vi.InputError:
        return True
    return False


def sample_frames(tracks, row_groups, frame_count, rng):
    """Return the rows on up to `frame_count` random frames of each group of row indices."""
    frames = tracks["frame"].to_numpy()
    samples = [r[np.isin(frames[r], rng.choice(frames[r], frame_count))] for r in row_groups]
    return tracks.iloc[np.concatenate(samples)]


def main(tracks: Path, width: int, height: int, trials: int = 100, seed: int = 0):
    """Sample videos, in every other trial from one class, and a few frames of each."""
    table, rng = vi.read_tracks(tracks), np.random.default_rng(seed)
    rows_by_video, size = table.groupby("video").indices, np.array([width, height], float)
    videos_by_class = table.groupby("label")["video"].unique().tolist()
    results = []
    for video_count, frame_count, trial in product((1, 2, 4, 10), (1, 3, 30), range(trials)):
        pool = videos_by_class[rng.integers(len(videos_by_class))] if trial % 2 else rows_by_video
        row_groups = [rows_by_video[v] for v in rng.permutation(list(pool))[:video_count]]
        first, second = (sample_frames(table, row_groups, frame_count, rng) for _ in range(2))
        halved = second.assign(**{column: second[column] / 2 for column in BOX_COLUMNS})
        outcomes = {
            "correct": is_rejected([first], size),
            "2 correct rounds": is_rejected([first, second], size),
            "drawn at 1/2": is_rejected([first], 2 * size),
            "drawn at 2/3": is_rejected([first], 1.5 * size),
            "round 2 at 1/2": is_rejected([first, halved], size),
        }
        results.append({"videos": video_count, "frames": frame_count} | outcomes)
    refusals = pd.DataFrame(results).set_index(["videos", "frames"])
    print((100 * refusals.groupby(["videos", "frames"]).mean()).round(1).to_string())
    print(f"\nRefused, of {len(refusals):,} subsets:\n{refusals.sum().to_string()}")


if __name__ == "__main__":
    typer.run(main)
