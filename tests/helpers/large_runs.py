"""Runs of many videos, written without a job. All of their videos are one file."""

import numpy as np
import pandas as pd

from tests.helpers.small_runs import CLASSES, create_prefix_record, create_true_tracks
from vidinterp.runs.base import RunDirectory
from vidinterp.runs.job import initialize_run
from vidinterp.runs.records import Record, RecordStore, serialize_record
from vidinterp.runs.run import open_run

_DISTINCT_RECORD_COUNT = 500


def create_large_run(directory, kind, video_path, frame_count, video_count=20_000):
    """Create a run of the videos clip-0, clip-1, ..., with seeded random results."""
    rng = np.random.default_rng(0)
    labels = [CLASSES[index % len(CLASSES)] for index in range(video_count)]
    ids = [f"clip-{index}" for index in range(video_count)]
    videos = pd.DataFrame({"video": ids, "path": str(video_path), "label": labels})

    def create_record(label):
        if kind == "scan":
            predicted = rng.integers(len(CLASSES), size=10)
            return create_prefix_record(label, predicted, rng.integers(10), frame_count)
        rows = {"frame": np.arange(frame_count), "uncertainty": rng.random(frame_count)}
        return Record(rows, {"maps": rng.integers(256, size=(frame_count, 4, 4), dtype=np.uint8)})

    contents = [serialize_record(create_record(label)) for label in labels[:_DISTINCT_RECORD_COUNT]]
    settings = {"classes": CLASSES, "steps": 10, "frames": 4} if kind == "scan" else {"stride": 1}
    header = {"kind": kind, "settings": settings, "info": {"model": "a made-up model"}}
    records = RecordStore(directory / "records")
    records.directory.mkdir(parents=True)
    rows, _ = initialize_run(RunDirectory(directory), header, videos, set(ids), prune=False)
    for index, row in enumerate(rows):
        records.write_imported(row["_key"], contents[index % len(contents)])
    run = open_run(directory)
    run.update_cache()
    if kind == "uncertainty":
        track = create_true_tracks(videos[:1]).drop(columns="video").iloc[[0, frame_count // 3]]
        run.save_tables(labels=videos[["video"]].merge(track, how="cross"))
    return run
