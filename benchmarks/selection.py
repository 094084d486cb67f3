"""Seconds to pick 5% of 432,000 frames (UCF101-24's training split), with 1% labelled."""

import time

import numpy as np
import pandas as pd

import vidinterp as vi

FRAME_COUNT = 432_000
STRATEGIES = ("apu", "apu_local", "uncertainty", "random", "equidistant", "videos")


def generate_uncertainties(rng):
    yield "noise", rng.random(FRAME_COUNT)
    yield "smooth", rng.normal(size=FRAME_COUNT).cumsum()
    yield "ramp", np.arange(FRAME_COUNT) / FRAME_COUNT
    yield "constant", np.ones(FRAME_COUNT)
    yield "half NaN", np.where(rng.random(FRAME_COUNT) < 0.5, np.nan, rng.random(FRAME_COUNT))


def measure_seconds(frames, labels, strategy):
    """Return the lowest CPU time of three selections."""
    times = []
    for _ in range(3):
        start = time.process_time()
        picks = vi.select(frames, labels, "5%", strategy)
        times.append(time.process_time() - start)
    assert len(picks) == FRAME_COUNT // 20
    return min(times)


def main():
    rng = np.random.default_rng(0)
    rows = []
    for video_count in (2400, 4, 1):
        video, frame = np.divmod(np.arange(FRAME_COUNT), FRAME_COUNT // video_count)
        table = pd.DataFrame({"video": [f"clips/{v}.mp4" for v in video], "frame": frame})
        labels = table.sample(frac=0.01, random_state=0)
        for shape, uncertainty in generate_uncertainties(rng):
            frames = table.assign(uncertainty=uncertainty)
            row = {"videos": video_count, "shape": shape}
            row["apu, no labels"] = measure_seconds(frames, None, "apu")
            for strategy in STRATEGIES if shape == "noise" else STRATEGIES[:1]:
                row[strategy] = measure_seconds(frames, labels, strategy)
            rows.append(row)
    print(pd.DataFrame(rows).round(2).to_string(index=False, na_rep=""))


if __name__ == "__main__":
    main()
