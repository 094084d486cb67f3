"""Time reading a scan's frames from short clips, and seeks and segments in a 10-minute file.

Pass video files to time those too. The generated ones are H.264 with x264's default keyframe
interval of 250 frames, which is the worst case for a seek. The raw .h264 represents the files that
must be decoded once to be opened.
"""

import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import pandas as pd
import psutil
from scipy.ndimage import gaussian_filter

from vidinterp.finterp.prefixes import compute_prefix_indices
from vidinterp.video.reader import Video

FPS = 30


def write_clip(path, width, height, seconds=10):
    """Write a scrolling texture, so that every frame has content to decode."""
    noise = np.random.default_rng(0).normal(size=(height + FPS * seconds, width, 3))
    texture = (128 + 300 * gaussian_filter(noise, (3, 3, 0))).clip(0, 255).astype(np.uint8)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", FPS, {"preset": "veryfast"}, width=width, height=height)
        for t in range(FPS * seconds):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(texture[t : t + height])))
        file.mux(stream.encode())
    return path


def write_repeated_clip(clip, path, repeat_count):
    with av.open(str(path), "w") as file:
        for i in range(repeat_count):
            with av.open(str(clip)) as source:
                stream = source.streams.video[0]
                if i == 0:
                    copy = file.add_stream_from_template(stream)
                for packet in filter(lambda p: p.size, source.demux(stream)):
                    packet.pts += i * stream.duration
                    packet.dts += i * stream.duration
                    packet.stream = copy
                    file.mux(packet)
    return path


def get_cpu_seconds():
    """Return the CPU time of this process and its decoders, whose resolution is 10 ms."""
    decoders = psutil.Process().children()
    return time.process_time() + sum(sum(decoder.cpu_times()[:2]) for decoder in decoders)


def measure_milliseconds(job, *args):
    cpu, wall = get_cpu_seconds(), time.perf_counter()
    job(*args)
    return 1000 * (time.perf_counter() - wall), 1000 * (get_cpu_seconds() - cpu)


def decode_sequentially(path):
    with av.open(str(path)) as file:
        for frame in file.decode(video=0):
            frame.to_ndarray(format="rgb24", threads=1)


def read_scan_frames(path, start=None, end=None):
    video = Video(path, start, end)
    for _ in video.stream(compute_prefix_indices(len(video), 10, 8).ravel()):
        pass


def measure_video(path):
    yield "open", measure_milliseconds(Video, path)
    yield "open again", measure_milliseconds(Video, path)
    video = Video(path)
    if len(video) < 1000:
        yield "PyAV, every frame to RGB", measure_milliseconds(decode_sequentially, path)
    yield "the frames of a scan", measure_milliseconds(read_scan_frames, path)
    indices = np.random.default_rng(0).integers(len(video), size=20)
    seek_times = sorted(measure_milliseconds(video.frames, [i]) for i in indices)
    yield "any one frame, median of 20", seek_times[10]
    yield "any one frame, worst of 20", seek_times[-1]
    if video.times[-1] > 60:
        start = video.times[-1] - 25
        yield (
            "a scan of a late 10 s segment",
            measure_milliseconds(read_scan_frames, path, start, start + 10),
        )


def main():
    with tempfile.TemporaryDirectory() as name:
        small = write_clip(Path(name, "256p-10s.mp4"), 340, 256)
        large = write_clip(Path(name, "720p-10s.mp4"), 1280, 720)
        long = [
            write_repeated_clip(large, Path(name, f"720p-10min.{kind}"), 60)
            for kind in ("mp4", "mkv", "ts", "h264")
        ]
        paths = [small, large, *long, *map(Path, sys.argv[1:])]
        rows = [(path.name, job, *times) for path in paths for job, times in measure_video(path)]
    table = pd.DataFrame(rows, columns=["file", "job", "wall ms", "CPU ms"])
    print(table.to_string(index=False, float_format="{:.1f}".format))


if __name__ == "__main__":
    main()
