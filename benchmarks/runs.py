"""The time to open a large run, compute its metrics, and rerun its scan.

python benchmarks/runs.py [--videos 240000]

The run holds random logits of 400 classes, for empty video files. It takes 20 kB of disk per video.
"""

import argparse
import hashlib
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch
from torch import nn

import vidinterp as vi
from vidinterp.finterp.gradients.engine import GradientNorms
from vidinterp.finterp.scanning import create_record, create_scan_settings
from vidinterp.runs.base import RunDirectory
from vidinterp.runs.job import initialize_run
from vidinterp.runs.model_outputs import OUTPUTS_FILE, write_outputs
from vidinterp.runs.records import RecordFileName, RecordStore
from vidinterp.utils.parquet import read_arrow, write_arrow
from vidinterp.video.fingerprint import compute_stat_hash

UNCACHED_COUNT = 3000  # Records missing from the cache after a kill: 300 s at 10 videos/s.
TEXT_COLUMNS = ("label", "predicted", "precision")


def generate_results(model, rng):
    width = max(map(len, [*model.classes, "bfloat16"]))
    for label in rng.integers(len(model.classes), size=1000):
        logits = rng.normal(size=(10, len(model.classes))).astype(np.float32)
        logits[:, label] += np.linspace(2, 5, 10)
        norms = GradientNorms(logits, np.ones(10), np.ones(10), np.full(10, "bfloat16"))
        rows = create_record(norms, np.arange(29, 300, 30), model.classes, label).rows
        yield pd.DataFrame(rows).to_records(False, dict.fromkeys(TEXT_COLUMNS, f"U{width}")), logits


def write_large_run(directory, video_count, model):
    """Write a scan's records, without the compression and fsync that make a scan slower."""
    rng = np.random.default_rng(0)
    results = list(generate_results(model, rng))
    run_directory, paths = (
        directory / "run",
        [directory / f"{i:06}.mp4" for i in range(video_count)],
    )
    for path in paths:
        path.touch()
    samples = [results[i] for i in rng.integers(len(results), size=video_count)]
    labels = [str(table["label"][0]) for table, _ in samples]
    videos = vi.read_manifest(pd.DataFrame({"path": paths, "label": labels}))
    header = {"kind": "scan", "settings": create_scan_settings(model, 10, "auto"), "info": {}}
    rows, _ = initialize_run(
        RunDirectory(run_directory), header, videos, set(videos["video"]), prune=False
    )
    records = RecordStore(run_directory / "records")
    records.directory.mkdir()
    for row, (table, logits) in zip(rows, samples, strict=True):
        table["grad_norm"], table["grad_norm_predicted"] = rng.lognormal(5, 1, (2, 10))
        np.savez(buffer := io.BytesIO(), rows=table, logits=logits)
        checksum = hashlib.sha256(data := buffer.getvalue()).hexdigest()[:16]
        name = RecordFileName(row["_key"], row["_key"], compute_stat_hash(row["path"]), checksum)
        records.get_path(name).write_bytes(data)
    print_duration(
        "gather the table from nothing", lambda: vi.open_run(run_directory).update_cache()
    )
    return videos, run_directory


def print_duration(title, action):
    def get_cpu_seconds():
        return sum(psutil.Process().cpu_times()[:4])

    start, start_cpu = time.perf_counter(), get_cpu_seconds()
    action()
    print(
        f"{title:58}{time.perf_counter() - start:7.1f} s{get_cpu_seconds() - start_cpu:7.1f} s CPU",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=20_000)
    video_count = parser.parse_args().videos
    classes = [f"class {i}" for i in range(400)]
    network = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(3, 400))
    model = vi.wrap(network, classes=classes, frames=8, size=224, mean=0, std=1)

    def run_command(*arguments):
        subprocess.run(
            [sys.executable, "-m", "vidinterp", *arguments], capture_output=True, check=True
        )

    with tempfile.TemporaryDirectory() as directory:
        videos, run_directory = write_large_run(Path(directory), video_count, model)
        write_outputs(
            run_directory / OUTPUTS_FILE, model.trace(torch.device("cpu")).sample_outputs()
        )
        write_arrow(
            read_arrow(run_directory / "table.parquet")[:-UNCACHED_COUNT].replace_schema_metadata(),
            run_directory / "table.parquet",
        )
        for title, action in {
            f"open and compute all metrics, {UNCACHED_COUNT:,} ungathered": lambda: vi.analyze(
                run_directory
            ),
            f"scan again, {UNCACHED_COUNT:,} ungathered": lambda: vi.scan(
                model, videos, run_directory
            ),
            "scan again, with nothing to compute or gather": lambda: vi.scan(
                model, videos, run_directory
            ),
            "open the run and compute all metrics": lambda: vi.analyze(vi.open_run(run_directory)),
            "vidinterp metrics": lambda: run_command("metrics", run_directory),
            "vidinterp --help": lambda: run_command("--help"),
        }.items():
            print_duration(title, action)


if __name__ == "__main__":
    main()
