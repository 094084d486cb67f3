"""Time `attribute` with X-CLIP and its 400 Kinetics classes, on one video.

    python benchmarks/attribution_speed.py VIDEO [--device cpu] [--profile]

It uses only the public interface, so it also times an earlier release on PYTHONPATH.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext

from torch.profiler import ProfilerActivity, profile

import vidinterp as vi


def print_profile(profiler: profile) -> None:
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_cpu_time_total)
    total = sum(event.self_cpu_time_total for event in events)
    for event in events[:8]:
        print(
            f"{event.key:52}{event.self_cpu_time_total / total:5.0%}{event.flops / 1e9:7.0f} GFLOP"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    model = vi.load_model("xclip")
    profiler = profile(activities=[ProfilerActivity.CPU], with_flops=True)
    with tempfile.TemporaryDirectory() as directory:
        run = vi.scan(model, arguments.video, directory, 1, device=arguments.device)
        with profiler if arguments.profile else nullcontext():
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            result = vi.attribute(model, run, run.videos["video"][0], device=arguments.device)
            wall_seconds = time.perf_counter() - wall_start
            cpu_seconds = time.process_time() - cpu_start
    print(result.frames.to_string(index=False, float_format="{:+.6f}".format))
    print(f"attribute: {wall_seconds:.1f} s, {cpu_seconds:.1f} s CPU")
    if arguments.profile:
        print_profile(profiler)


if __name__ == "__main__":
    main()
