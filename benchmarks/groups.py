"""Time `analyze` by class on 20,000 videos of 400 classes, from opening the run to the result.

Usage: python benchmarks/groups.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import vidinterp as vi

VIDEO_COUNT, STEP_COUNT, CLASS_COUNT = 20_000, 10, 400


def main() -> None:
    rng = np.random.default_rng(0)
    classes = np.array([f"class {index}" for index in range(CLASS_COUNT)])
    weights = 1 / np.arange(5, CLASS_COUNT + 5)  # Unequal sizes, which take more batches.
    targets = rng.choice(CLASS_COUNT, VIDEO_COUNT, p=weights / weights.sum())
    logits = rng.standard_normal((VIDEO_COUNT, STEP_COUNT, CLASS_COUNT), np.float32)
    logits[np.arange(VIDEO_COUNT), :, targets] += np.linspace(2, 4, STEP_COUNT, dtype=np.float32)
    videos = pd.DataFrame(
        {"video": [f"v{i}" for i in range(VIDEO_COUNT)], "label": classes[targets]}
    )
    norms = rng.lognormal(size=(VIDEO_COUNT, STEP_COUNT))
    with tempfile.TemporaryDirectory() as directory:
        path = vi.import_logits(
            logits, videos, classes.tolist(), Path(directory, "run"), norms
        ).path
        for by in (None, "label"):
            seconds = []
            for _ in range(5):
                start = time.process_time()
                result = vi.analyze(path, by=by)
                seconds.append(time.process_time() - start)
            print(
                f"by={by!r}: {len(result.summary_table)} rows, median {np.median(seconds):.2f} s "
                f"of CPU time, from {min(seconds):.2f} to {max(seconds):.2f}"
            )


if __name__ == "__main__":
    main()
