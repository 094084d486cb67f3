"""How long accepting a suggestion takes, from the key to the next pick's frame, in Chromium.

Usage: python benchmarks/annotating.py [DIRECTORY] [--python-only]. Runs in DIRECTORY are reused.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))
import vidinterp as vi
from tests.helpers.browser import launch_chromium, open_page
from tests.helpers.dashboards import send_action
from tests.helpers.numbered_videos import write_numbered_video
from tests.helpers.serving import start_server
from tests.helpers.small_runs import create_run
from vidinterp.runs.records import Record
from vidinterp.widgets.labeling.propagated_targets import CHECKPOINT_VARIABLE

FRAME_COUNT, FILE_COUNT, PRESS_COUNT = 100, 40, 30
VIDEO_COUNTS = (40, 20_000)
PAUSE_MS = 500  # An annotator looks at each suggestion.

# The delay ends when another pick's frame is painted with its suggestion, and the edit is saved.
ACCEPT_SCRIPT = """async ({ count, pause }) => {
  const find = (selector) => document.querySelector(selector);
  const getPick = () => `${find(".vi-caption h2").textContent} ${find(".vi-frame").dataset.frame}`;
  const isReady = () => find('.vi-editor[data-active] [data-line="dashed"]');
  const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
  const delays = [];
  for (let i = 0; i < count; i++) {
    await sleep(pause + 17 * Math.random());
    const [before, start] = [getPick(), performance.now()];
    find(".vi-root").dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
    do await new Promise(requestAnimationFrame);
    while (getPick() === before || !isReady() || find(".vi-save-state").dataset.state !== "saved");
    await sleep(0);
    delays.push(performance.now() - start);
  }
  return delays;
}"""


def write_run(directory, video_count):
    """Write a run of 640×360 videos with one label each, and no detection on a tenth of frames."""
    rng, paths = np.random.default_rng(0), [directory / f"{i}.mp4" for i in range(FILE_COUNT)]
    for index, path in enumerate(paths):
        if not path.exists():
            options = {"preset": "ultrafast", "g": "50"}
            write_numbered_video(path, FRAME_COUNT, size=(640, 360), first=index, options=options)
    # Each video has a distinct `end`, past its file's, so that no result is shared.
    indices = np.arange(video_count)
    videos = pd.DataFrame({"video": [f"clip-{i}" for i in indices], "end": indices + 20})
    videos = videos.assign(path=[str(paths[i % FILE_COUNT]) for i in indices], label="walk")

    def create_record(row):
        uncertainty = np.where(rng.random(FRAME_COUNT) < 0.1, np.nan, rng.random(FRAME_COUNT))
        rows = {"frame": np.arange(FRAME_COUNT), "uncertainty": uncertainty}
        return Record(rows, {"maps": np.zeros((FRAME_COUNT, 4, 4), np.uint8)})

    with mock.patch.object(os, "fsync"):
        path = directory / f"run-{video_count}"
        run = create_run(path, "uncertainty", vi.read_manifest(videos), create_record)
    box = {"x1": 100.0, "y1": 50.0, "x2": 600.0, "y2": 340.0}
    run.save_tables(labels=videos[["video"]].assign(frame=50, track="0", label="walk", **box))


def measure_python(run_path, labels_path):
    """Return the CPU time that the kernel's main thread takes for each edit, in ms."""
    view, delays = vi.explore(run_path, annotate=labels_path), []
    send_action(view, "hello")
    for _ in range(PRESS_COUNT):
        view._prefetcher.submit(int).result()
        edit, start = view.annotation["suggestions"], time.thread_time()
        assert "error" not in send_action(view, "edit", **edit, expected=[], advance=True)[-1]
        delays.append(1000 * (time.thread_time() - start))
    view.close()
    return delays


def measure_browser(run_path, labels_path):
    with (
        launch_chromium() as browser,
        start_server(run_path, "--annotate", labels_path) as server,
        open_page(browser) as page,
    ):
        page.goto(server.get_url("apu"))
        page.locator(".vi-editor[data-suggesting]").wait_for()
        page.wait_for_timeout(10_000)  # The server prepares other pages at first.
        return page.evaluate(ACCEPT_SCRIPT, {"count": PRESS_COUNT, "pause": PAUSE_MS})


def main(directory, is_python_only):
    os.environ.setdefault(CHECKPOINT_VARIABLE, str(directory / "no-checkpoint"))
    measures = {"CPU time in Python": measure_python, "Key to next pick": measure_browser}
    for video_count in VIDEO_COUNTS:
        if not (run_path := directory / f"run-{video_count}").exists():
            write_run(directory, video_count)
        for name, measure in list(measures.items())[: 1 if is_python_only else None]:
            with tempfile.TemporaryDirectory(dir=directory) as scratch:
                delays = measure(run_path, labels_path := Path(scratch, "labels.csv"))
                assert len(pd.read_csv(labels_path)) == video_count + PRESS_COUNT
            median, slow, worst = np.percentile(delays, [50, 90, 100])
            result = f"median {median:.0f} ms, 90th percentile {slow:.0f}, worst {worst:.0f}"
            print(f"{name}, {video_count:,} videos: {result} ({PRESS_COUNT} keys)", flush=True)


if __name__ == "__main__":
    arguments = [argument for argument in sys.argv[1:] if argument != "--python-only"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(arguments[0] if arguments else temporary_directory).absolute()
        directory.mkdir(exist_ok=True)
        main(directory, "--python-only" in sys.argv)
