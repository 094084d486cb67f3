"""Time reading manifests and analyzing prefixes: python benchmarks/tables.py [VIDEO_COUNT ...]."""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd

import vidinterp as vi
from vidinterp.data.class_lists import ClassList
from vidinterp.data.class_matching import match_labels
from vidinterp.data.tables import write_table

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.helpers.prefix_tables import create_random_prefixes

CLASSES = [f"class {i}" for i in range(400)]
HIERARCHY = {name: f"group {i // 10}" for i, name in enumerate(CLASSES)}


def measure_cpu_seconds(job: Callable[[], object], repeats: int) -> float:
    """Return the minimum CPU time of `repeats` runs."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    return min(times)


def measure_jobs(video_count: int, directory: Path) -> dict[str, float]:
    manifest = pd.DataFrame(
        {"path": [f"{CLASSES[i % 400]}/clip_{i:011}.mp4" for i in range(video_count)]}
    )
    manifest["label"] = manifest["path"].str.split("/").str[0]
    write_table(manifest, directory / "plain.csv")
    segments = manifest.assign(start=1.5, end=10.25)
    segments.to_csv(directory / "segments.csv", sep=";", decimal=",", index=False)
    (directory / "list.txt").write_text("\n".join(manifest["path"] + " " + manifest["label"]))
    for name in CLASSES:
        (directory / "tree" / name).mkdir(parents=True)
    for path in manifest["path"]:
        (directory / "tree" / path).touch()
    videos = vi.read_manifest(directory / "plain.csv")
    prefixes = create_random_prefixes(video_count, steps=10, classes=CLASSES)
    other = create_random_prefixes(video_count, steps=10, seed=1, classes=CLASSES).assign(
        label=prefixes["label"]
    )
    write_table(prefixes, directory / "prefixes.csv")
    jobs = {
        "read_manifest, CSV": lambda: vi.read_manifest(directory / "plain.csv"),
        "read_manifest, segments with decimal commas": lambda: vi.read_manifest(
            directory / "segments.csv"
        ),
        "read_manifest, list": lambda: vi.read_manifest(directory / "list.txt"),
        "read_manifest, class directories": lambda: vi.read_manifest(directory / "tree"),
        "read_manifest, DataFrame": lambda: vi.read_manifest(videos),
        "match labels to 400 classes": lambda: match_labels(videos, ClassList(CLASSES)),
        "analyze, DataFrame": lambda: vi.analyze(prefixes),
        "analyze, with a hierarchy": lambda: vi.analyze(prefixes, HIERARCHY),
        "compare, two DataFrames": lambda: vi.compare(prefixes, other),
        "analyze, CSV": lambda: vi.analyze(directory / "prefixes.csv"),
    }
    return {
        name: measure_cpu_seconds(job, repeats=3 if video_count < 100_000 else 1)
        for name, job in jobs.items()
    }


if __name__ == "__main__":
    results = {}
    for size in map(int, sys.argv[1:] or (100, 20_000, 240_000)):
        with tempfile.TemporaryDirectory() as directory:
            results[f"{size:,} videos"] = measure_jobs(size, Path(directory))
    print("Processor seconds")
    print(pd.DataFrame(results).to_string(float_format="{:.3f}".format))
