"""Time and memory on a video of one hour, decoder processes included.

python benchmarks/long_video.py [--height 1080] [--minutes 60] [--uncertainty]

Memory is the peak beyond what the process holds once the model has run on a short clip.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
from torch import nn
from video import get_cpu_seconds, repeat, write_clip

import vidinterp as vi
from vidinterp.models.detectors.light import build_light_detector


def get_resident_bytes():
    parent = psutil.Process()
    return sum(process.memory_info().rss for process in [parent, *parent.children()])


def measure_job(title, job, *args):
    base, peak = psutil.Process().memory_info().rss, 0
    start, cpu = time.perf_counter(), get_cpu_seconds()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(job, *args)
        while wait([result], 0.05).not_done:
            peak = max(peak, get_resident_bytes())
    times = f"{time.perf_counter() - start:7.1f} s{get_cpu_seconds() - cpu:7.1f} s CPU"
    print(f"{title:26}{times}{(max(peak, get_resident_bytes()) - base) / 1e6:7.0f} MB", flush=True)
    return result.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--uncertainty", action="store_true", help="decodes every frame")
    options = parser.parse_args()
    network = nn.Sequential(nn.Conv3d(3, 4, 3, 4), nn.AdaptiveAvgPool3d(1), nn.Flatten())
    model = vi.wrap(network, classes=list("abcd"), frames=8, size=224, mean=0, std=1)

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        clip = write_clip(directory / "clip.mp4", options.height * 16 // 9, options.height)
        long = repeat(clip, directory / "long.mp4", options.minutes * 6)
        small = write_clip(directory / "small.mp4", 320, 180, seconds=1)
        print(f"{long.stat().st_size / 1e9:.2f} GB of H.264")

        vi.scan(model, small, directory / "warm-scan")
        run = measure_job("scan", vi.scan, model, long, directory / "scan")
        measure_job("scan again", vi.scan, model, long, directory / "scan")
        vi.explore(directory / "warm-scan")
        measure_job("explore the scan", vi.explore, run)
        if options.uncertainty:
            detector = build_light_detector("tiny", None, [])
            vi.uncertainty(detector, small, directory / "warm-uncertainty")
            run = measure_job(
                "uncertainty", vi.uncertainty, detector, long, directory / "uncertainty"
            )
            measure_job("explore the uncertainty", vi.explore, run)


if __name__ == "__main__":
    main()
