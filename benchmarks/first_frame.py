"""The time from opening a served page's URL to its first frame, in Chromium.

Usage: python benchmarks/first_frame.py [REPEAT_COUNT]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.helpers.browser import launch_chromium, open_page
from tests.helpers.large_runs import create_large_run
from tests.helpers.numbered_videos import create_numbered_frame, write_frames
from tests.helpers.serving import start_server

FRAME_COUNT, FRAME_SIZE, VIDEO_COUNTS = 100, (1280, 720), (40, 20_000)
PAGES = (  # the view, the index of its run, and a state
    ("finterp", 0, "video=clip-31&frame=20&cost=spot&label=run"),
    ("apu", 1, "video=clip-31&frame=20&lam=0.8&budget=150"),
    ("mgw", 1, "video=clip-31&frame=20&sigma=3&stride=2"),
)
# Records the times, from the start of navigation, of the first paint and of the complete page.
TIMING_SCRIPT = """window.times = [];
new MutationObserver(() => {
  const root = document.querySelector(".vi-root:has(.vi-frame[data-frame])");
  const record = (index) => requestAnimationFrame(() => (times[index] ??= performance.now()));
  if (root) record(0);
  if (root && !root.hasAttribute("data-restoring")) record(1);
}).observe(document, { subtree: true, attributeFilter: ["data-frame", "data-restoring"] });"""


def wait_until_idle(server):
    """Wait until the server has replaced the last page's kernel, as between a person's visits."""

    def read_cpu_seconds():
        processes = psutil.Process(server.pid).children()
        return {p.pid: round(sum(p.cpu_times()[:2]), 1) for p in processes if p.is_running()}

    previous = None
    while previous != (previous := read_cpu_seconds()):
        time.sleep(2)


def measure_page(browser, server, url):
    """Return the seconds to the first frame and to the whole page, in a new browser profile."""
    with open_page(browser) as page:
        page.add_init_script(TIMING_SCRIPT)
        page.goto(url, wait_until="commit")
        page.wait_for_function("() => times.length === 2")
        seconds = np.array(page.evaluate("times")) / 1000
        page.goto("about:blank")  # This stops the page's kernel.
    time.sleep(2)
    wait_until_idle(server)
    return seconds


def main(directory, repeat_count):
    frames = (create_numbered_frame(index, FRAME_SIZE) for index in range(FRAME_COUNT))
    video_path = write_frames(directory / "video.mp4", frames, 25, options={"preset": "superfast"})
    print(f"{'Median seconds':<40}{'first frame':>12}{'whole page':>12}")
    for video_count in VIDEO_COUNTS:
        paths = [directory / f"{kind}-{video_count}" for kind in ("scan", "uncertainty")]
        for path in paths:
            create_large_run(path, path.name.split("-")[0], video_path, FRAME_COUNT, video_count)
        start = time.perf_counter()
        with start_server(*paths) as server:
            print(f"{video_count:,} videos, link printed after {time.perf_counter() - start:.1f} s")
            with launch_chromium() as browser:
                wait_until_idle(server)
                for view, run_index, state in PAGES:
                    for name, query in (("initial state", ""), ("state in the address", state)):
                        url = f"{server.get_url(view, run_index)}&{query}"
                        rows = [measure_page(browser, server, url) for _ in range(repeat_count)]
                        first, whole = np.median(rows, axis=0)
                        print(f"  {f'{view}, {name}':<38}{first:12.2f}{whole:12.2f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), int(sys.argv[1]) if len(sys.argv) > 1 else 3)
