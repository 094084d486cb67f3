"""Time `evaluate` on a million detections: python benchmarks/evaluation.py."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import av
import numpy as np
import pandas as pd
from detections import time_call

import vidinterp as vi

BOX_COLUMNS = ["x1", "y1", "x2", "y2"]
# Videos, frames a video, actors, boxes a frame, classes a box. Each has a million rows.
SHAPES = [(200, 100, 2, 2, 25), (200, 100, 5, 50, 1), (1000, 250, 1, 4, 1)]


def write_videos(directory, video_count, frame_count):
    with av.open(directory / "blank.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"})
        stream.codec_context.width, stream.codec_context.height = 320, 240
        frame = av.VideoFrame.from_ndarray(np.zeros((240, 320, 3), np.uint8))
        for image in [frame] * frame_count + [None]:
            container.mux(stream.encode(image))
    paths = [
        shutil.copy(directory / "blank.mp4", directory / f"{i}.mp4") for i in range(video_count)
    ]
    return pd.DataFrame({"video": [f"v{i}" for i in range(video_count)], "path": map(str, paths)})


def create_tables(video_count, frame_count, actor_count, box_count, class_count):
    """Return the truth, and detections that are its boxes with noise and with random scores."""
    rng = np.random.default_rng(0)
    corners = np.tile(rng.uniform(20, [220, 100], (video_count, actor_count, 2)), 2)
    corners[..., 2:] += 60, 100

    def create_rows(count, deviation):
        video, frame, index = np.indices((video_count, frame_count, count)).reshape(3, -1)
        boxes = corners[video, index % actor_count] + rng.normal(0, deviation, (len(video), 4))
        table = pd.DataFrame(boxes, columns=BOX_COLUMNS).assign(frame=frame, track=index)
        return table.assign(video=[f"v{i}" for i in video], label=video % 25)

    boxes = create_rows(box_count, 5).drop(columns="track")
    rows = pd.concat(boxes.assign(label=(boxes["label"] + k) % 25) for k in range(class_count))
    rows = rows.assign(score=rng.random(len(rows))).reset_index(drop=True)
    return create_rows(actor_count, 0), rows


if __name__ == "__main__":
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as name:
            videos, (truth, detections) = (
                write_videos(Path(name), *shape[:2]),
                create_tables(*shape),
            )
            times = time_call(partial(vi.evaluate, detections, videos, truth))
        print(f"{shape}: {len(detections):,} rows, {len(truth):,} true boxes, {times}")
