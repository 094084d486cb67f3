"""Seconds to check a manifest of Kinetics' size for leakage, on sparse files of 0.5 to 2.5 MB."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from vidinterp.data.leakage import check_leakage
from vidinterp.data.manifest import read_manifest

VIDEO_COUNT = 240_000

with TemporaryDirectory() as directory:
    sizes = np.random.default_rng(0).integers(500_000, 2_500_000, VIDEO_COUNT)
    paths = [Path(directory, "train" if i % 12 else "val", f"{i}.mp4") for i in range(VIDEO_COUNT)]
    for path, size in zip(paths, sizes, strict=True):
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            file.truncate(size)
    for path, size in zip(paths[::12], sizes[::12], strict=True):
        with path.open("r+b") as file:  # No validation video equals a training video.
            file.seek(size // 2)
            file.write(b"1")
    videos = read_manifest(pd.DataFrame({"path": paths}))
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    check_leakage(videos)
    wall, cpu = time.perf_counter() - wall_start, time.process_time() - cpu_start
    print(f"wall {wall:.1f} s, CPU {cpu:.1f} s")
