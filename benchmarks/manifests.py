"""Seconds to build a manifest of Kinetics' size, with 3% of the clips missing (empty files)."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from vidinterp.datasets.build import build_manifest

print(f"{'rows':>8} {'wall s':>7} {'CPU s':>6}")
for row_count in (2_400, 240_000):
    with TemporaryDirectory() as directory:
        root = Path(directory)
        (root / "train").mkdir()
        lines = ["label,youtube_id,time_start,time_end,split"]
        for i in range(row_count):
            lines.append(f"class {i % 400},{i:011x},5,15,train")
            if i % 33:
                (root / f"train/{i:011x}_000005_000015.mp4").touch()
        (root / "train.csv").write_text("\n".join(lines))
        wall, cpu = time.perf_counter(), time.process_time()
        build_manifest("kinetics400", root, root / "videos.csv")
        print(f"{row_count:8,} {time.perf_counter() - wall:7.2f} {time.process_time() - cpu:6.2f}")
