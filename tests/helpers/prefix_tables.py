"""Random prefixes tables, and scans that store them, for tests that need no model."""

import numpy as np
import pandas as pd

from vidinterp.data.manifest import read_manifest
from vidinterp.runs.job import execute_job
from vidinterp.runs.records import Record
from vidinterp.runs.run import open_run

CLASSES = ("archery", "belly dancing", "breakdancing", "yoga")


def create_random_prefixes(videos=12, steps=5, seed=0, classes=CLASSES):
    rng = np.random.default_rng(seed)
    size = videos * steps
    label = np.repeat(rng.integers(len(classes), size=videos), steps)
    predicted = np.where(rng.random(size) < 0.6, label, rng.integers(len(classes), size=size))
    is_correct = label == predicted
    p_predicted, grad_norm = rng.uniform(0.4, 1, size), rng.lognormal(3, 1, size)
    step = np.tile(np.arange(1, steps + 1), videos)
    return pd.DataFrame(
        {
            "video": np.repeat([f"v{i}.mp4" for i in range(videos)], steps),
            "x": step / steps,
            "last_frame": 3 * step - 1,
            "label": np.array(classes)[label],
            "predicted": np.array(classes)[predicted],
            "p_label": np.where(is_correct, p_predicted, (1 - p_predicted) / 2),
            "p_predicted": p_predicted,
            "entropy": rng.uniform(0.05, 1.3, size),
            "grad_norm": grad_norm,
            "grad_norm_predicted": np.where(is_correct, grad_norm, rng.lognormal(3, 1, size)),
        }
    )


def write_scan(directory, prefixes, classes=CLASSES, files=None):
    """Write a scan whose table is `prefixes`, with placeholder videos named after `files`."""
    videos = prefixes.drop_duplicates("video").filter(["video", "label", "split"])
    stem = files or directory.name
    videos["path"] = [str(directory.parent / f"{stem}-{i}.mp4") for i in range(len(videos))]
    for path in videos["path"]:
        with open(path, "w") as file:  # noqa: PTH123
            file.write(path)
    rows = prefixes.assign(labelled=prefixes.get("labelled", True), precision="float32")
    steps = prefixes["x"].nunique()

    def compute(row, _):
        video_rows = rows[rows["video"] == row["video"]].drop(
            columns=["video", "split"], errors="ignore"
        )
        logits = np.zeros((steps, len(classes)), np.float32)
        return Record(
            {column: np.array(video_rows[column].tolist()) for column in video_rows},
            {"logits": logits},
        )

    settings = {"classes": list(classes), "steps": steps, "frames": 4, "weights": "0" * 16}
    execute_job(
        directory, "scan", settings, read_manifest(videos), lambda row: (_ for _ in ()), compute
    )
    return open_run(directory)


def write_probes(run, seed=0):
    """Add probes to a `write_scan` result. About half of them are correct."""
    rng = np.random.default_rng(seed)

    def compute(row, _):
        predictions = np.where(
            rng.random((2, 1)) < 0.4, row["label"], rng.choice(run.classes, (2, 1))
        )
        return Record({"repeated": predictions[0], "shuffled": predictions[1]}, {})

    execute_job(run.path / "probes", "probes", run.settings, run.videos, lambda row: (), compute)
    return run
