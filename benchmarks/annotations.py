"""CPU seconds to write and read tracks in each format, and to score a detector's maps."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import vidinterp as vi
from vidinterp.annotations.boxes import TRACK_COLUMNS

TRACK_SHAPES = {
    "sparse": (2400, 10, 18),
    "dense": (2400, 180, 1),
    "one long video": (1, 100_000, 1),
}


def measure_cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return round(time.process_time() - start, 2)


def create_tracks(video_count, box_count, step):
    video, box = np.divmod(np.arange(video_count * box_count), box_count)
    x = 50 + 40 * np.sin(box / 9).round(2)
    columns = ([f"{v}.mp4" for v in video], box * step, 0, "actor", x, 20, x + 99, 200)
    return pd.DataFrame(dict(zip(TRACK_COLUMNS, columns, strict=True)))


def time_formats(directory):
    for name, shape in TRACK_SHAPES.items():
        tracks = create_tracks(*shape)
        videos = pd.DataFrame(
            {"path": tracks["video"].unique(), "width": 320, "height": 240, "fps": 25}
        )
        for suffix in (".csv", ".zip", ".json", ".pkl"):
            path = directory / f"{name}{suffix}"
            write = measure_cpu_seconds(vi.write_tracks, tracks, path, videos)
            yield (
                name,
                len(tracks),
                suffix,
                write,
                measure_cpu_seconds(vi.read_tracks, path, videos),
            )


class FixedRegionDetector:
    classes = ()

    def __init__(self, noise):
        self.noise = noise

    def predict(self, video):
        maps = np.random.default_rng(0).random((len(video), 32, 32), np.float32) * self.noise
        maps[:, 4:28, 8:18] = 0.9
        yield maps, None


def time_evaluation(directory, frame_count=100):
    for size in ((320, 240), (1920, 1080)):
        clip = directory / str(size[0])
        clip.mkdir()
        for frame in range(frame_count):
            Image.new("L", size).save(clip / f"{frame}.jpg")
        videos = pd.DataFrame({"video": ["0.mp4"], "path": [str(clip)]})
        for name, noise in (("one region", 0), ("speckled", 0.7)):
            seconds = measure_cpu_seconds(
                vi.evaluate, FixedRegionDetector(noise), videos, create_tracks(1, frame_count, 1)
            )
            yield "{}×{}".format(*size), name, 1000 * seconds / frame_count


def main():
    with tempfile.TemporaryDirectory() as directory:
        for measure, columns in (
            (time_formats, ["tracks", "boxes", "format", "write", "read"]),
            (time_evaluation, ["frames", "maps", "evaluate, ms per frame"]),
        ):
            print(
                pd.DataFrame(measure(Path(directory)), columns=columns).to_string(index=False), "\n"
            )


if __name__ == "__main__":
    main()
