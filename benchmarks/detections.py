"""Seconds to score 1 million detections and to pick 5% of their 100,000 frames.

The decoder processes open each of the 400 videos.
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video

VIDEO_COUNT, FRAME_COUNT, BOX_COUNT, CLASSES = 400, 250, 5, ["walk", "run"]


def generate_detections(video_ids):
    rng = np.random.default_rng(0)
    levels = video_ids, range(FRAME_COUNT), range(BOX_COUNT), CLASSES
    table = pd.MultiIndex.from_product(levels, names=["video", "frame", "box", "label"]).to_frame()
    corners = rng.uniform(0, 48, (len(table) // len(CLASSES), 4)) + np.array([0, 0, 48, 48])
    table[["x1", "y1", "x2", "y2"]] = corners.round(2).repeat(len(CLASSES), axis=0)
    scores = rng.random(len(table)).round(4)
    return table.reset_index(drop=True).drop(columns="box").assign(score=scores)


def write_coco(table, results_path, annotations_path):
    keys = table[["video", "frame"]]
    images = keys.drop_duplicates(ignore_index=True).rename_axis("id").reset_index()
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES)]
    content = {"images": images.to_dict("records"), "categories": categories}
    annotations_path.write_text(json.dumps(content))
    boxes = table[["x1", "y1", "x2", "y2"]].to_numpy(copy=True)
    boxes[:, 2:] -= boxes[:, :2]
    results = table[["score"]].assign(
        image_id=keys.merge(images)["id"],
        category_id=table["label"].map(CLASSES.index),
        bbox=boxes.tolist(),
    )
    results.to_json(results_path, orient="records", double_precision=4)


def read_clocks():
    """Return the wall time, the CPU time of this process, and that of its decoder processes."""
    decoders = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return np.array([time.perf_counter(), time.process_time(), decoders])


def time_call(function):
    start = read_clocks()
    function()
    return "{:.1f} s wall, {:.1f} s CPU, {:.1f} s CPU in decoders".format(*read_clocks() - start)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        clip = write_numbered_video(Path(scratch, "clip.mp4"), FRAME_COUNT)
        paths = [clip.with_stem(f"clip-{index}") for index in range(VIDEO_COUNT)]
        for index, path in enumerate(paths):  # An atom that players skip makes each file distinct.
            path.write_bytes(clip.read_bytes() + b"\0\0\0\x10free%08d" % index)
        videos = vi.read_manifest(pd.DataFrame({"path": paths}))
        table = generate_detections(videos["video"])
        table.to_csv(csv := Path(scratch, "detections.csv"), index=False)
        write_coco(table, results := csv.with_suffix(".json"), coco := Path(scratch, "coco.json"))
        run, select, uncertainty = Path(scratch, "run"), vi.select, vi.uncertainty
        jobs = {
            "select from a DataFrame": lambda: select(table, None, "5%"),
            "select from a CSV file": lambda: select(csv, None, "5%"),
            "uncertainty from a DataFrame": lambda: uncertainty(table, videos, run),
            "select from that run": lambda: select(run, None, "5%"),
            "uncertainty from a CSV file": lambda: uncertainty(csv, videos, f"{run}-csv"),
            "uncertainty from COCO": lambda: uncertainty(results, videos, f"{run}-json", coco=coco),
        }
        for name, job in jobs.items():
            print(f"{name}: {time_call(job)}")


if __name__ == "__main__":
    main()
