"""Time `import_logits` on a .npy file of 10 steps and 400 classes, and opening its run.

python benchmarks/import_logits.py [VIDEO_COUNT]
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import vidinterp as vi


def measure_import(directory, video_count):
    rng = np.random.default_rng(0)
    classes = [f"action with a long name, number {index}" for index in range(400)]
    np.save(directory / "logits.npy", rng.standard_normal((video_count, 10, 400), np.float32))
    ids = [f"{index:06}.mp4" for index in range(video_count)]
    labels = rng.choice(classes, video_count)
    videos = pd.DataFrame({"video": ids, "label": labels, "frame_count": 300})
    norms = rng.lognormal(size=(2, video_count, 10))
    run_directory = directory / "run"
    steps = {
        "import_logits": lambda: vi.import_logits(
            directory / "logits.npy", videos, classes, run_directory, *norms
        ),
        "open_run and prefixes": lambda: vi.open_run(run_directory).prefixes,
    }
    for name, step in steps.items():
        start = os.times()
        step()
        user, system, *_, wall = np.subtract(os.times(), start)
        print(f"{name}: {user:.2f} s user, {system:.2f} s system, {wall:.2f} s wall", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_import(Path(temporary_directory), int(sys.argv[1]) if sys.argv[1:] else 20_000)
