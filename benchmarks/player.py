"""How fast the player steps, changes video and jumps, in Chromium.

Usage: python benchmarks/player.py [DIRECTORY]. Videos and runs in DIRECTORY are reused.
"""

import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import pandas as pd
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.helpers.browser import (
    launch_chromium,
    open_page,
    read_painted_number,
    run_cell,
    start_jupyterlab,
)
from tests.helpers.numbered_videos import create_numbered_frame, write_frames
from tests.helpers.serving import start_server
from tests.helpers.small_runs import create_prefix_record, create_run
from vidinterp.data.manifest import read_manifest

FRAME_RATE, SHORT_FRAME_COUNT, LONG_FRAME_COUNT = 25, 250, 15_000

# The baseline shows the same JPEG files, and has them all in memory beforehand.
BASELINE_CELL = """
import ipywidgets, plotly.graph_objects as go
source = view.frame_source
files = [source.encode_frame(*item, "frames")[0] for item in source.video.stream(range(100))]
rows = view.analysis.prefixes.query("video == @view.video")
view.close()
curves = [go.Scatter(x=rows.last_frame, y=rows[c]) for c in ("p_label", "entropy", "log_price")]
figure = go.Figure(curves, dict(height=250, title="0")).add_vline(0)
figure, image = go.FigureWidget(figure), ipywidgets.Image(value=files[0], format="jpeg", width=560)
slider = ipywidgets.IntSlider(max=99)
def show_frame(change):
    image.value = files[change.new]
    with figure.batch_update():
        figure.layout.shapes[0].update(x0=change.new, x1=change.new)
        figure.layout.title.text = str(change.new)
slider.observe(show_frame, "value")
ipywidgets.VBox([slider, image, figure])
"""

# Both implementations are measured alike: the frame number is read from the pixels.
STEPPING_SCRIPT = """async ({ keys, picture, label }) => {
  const strip = new OffscreenCanvas(10, 6).getContext("2d", { willReadFrequently: true });
  strip.imageSmoothingEnabled = false;
  const shown = () => {
    const source = document.querySelector(picture);
    if (source.complete === false) return null;
    strip.drawImage(source, 0, 0, 10, 6);
    const cells = strip.getImageData(0, 2, 10, 1).data.filter((_, i) => i % 4 === 0);
    return cells.reduce((number, level) => 2 * number + (level > 128), 0);
  };
  const caption = () => document.querySelector(label);
  const labelled = () => Number(caption().value ?? caption().textContent);
  const press = () => document.querySelector(keys).dispatchEvent(
    new KeyboardEvent("keydown", { key: "ArrowRight", bubbles: true, cancelable: true }));
  const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
  const delays = [];
  for (let frame = 1; frame <= 30; frame++) {
    await sleep(60 + 17 * Math.random());
    const start = performance.now();
    press();
    do await new Promise(requestAnimationFrame); while (shown() !== frame || labelled() !== frame);
    await sleep(0);
    delays.push(performance.now() - start);
  }
  const seen = new Set();
  const start = performance.now();
  for (let i = 0; i < 60; i++) setTimeout(press, (i * 1000) / 30);
  while (!seen.has(90) && performance.now() < start + 6000) {
    await new Promise(requestAnimationFrame);
    seen.add(shown());
  }
  return [delays, [...seen].filter((frame) => frame > 30).length];
}"""

# The time from an action in the page until the stage has painted this frame.
PAINT_DELAY_SCRIPT = """async (element, frame) => {
  const start = performance.now(), canvas = document.querySelector(".vi-frame");
  const title = () => document.querySelector(".vi-caption h2").textContent, before = title();
  const typed = element.matches("input");
  if (typed) Object.assign(element, { value: frame }).dispatchEvent(new Event("change"));
  else element.click();
  const done = () => canvas.dataset.frame === String(frame) && (typed || title() !== before);
  do await new Promise(requestAnimationFrame); while (!done());
  return performance.now() - start;
}"""


def write_videos(directory):
    """720p with a moving texture and a keyframe every 10 s. The long one repeats the short."""
    noise = np.random.default_rng(0).integers(0, 48, (180, 320, 3), np.uint8)
    texture = np.array(Image.fromarray(noise).resize((1280, 720)))
    frames = (
        create_numbered_frame(i, (1280, 720)) // 5 * 4 + np.roll(texture, 3 * i, axis=1)
        for i in range(SHORT_FRAME_COUNT)
    )
    options = {"preset": "superfast", "crf": "28", "g": str(SHORT_FRAME_COUNT), "sc_threshold": "0"}
    short = write_frames(directory / "short.mp4", frames, FRAME_RATE, options=options)
    with av.open(str(directory / "long.mp4"), "w") as output:
        for repeat in range(LONG_FRAME_COUNT // SHORT_FRAME_COUNT):
            with av.open(str(short)) as source:
                stream = (
                    output.streams[0]
                    if repeat
                    else output.add_stream_from_template(source.streams[0])
                )
                for packet in (packet for packet in source.demux() if packet.size):
                    shift = int(repeat * SHORT_FRAME_COUNT / FRAME_RATE / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    output.mux(packet)


def write_runs(directory):
    rng = np.random.default_rng(0)

    def create_record(row):
        frames = LONG_FRAME_COUNT if row["video"] == "long" else SHORT_FRAME_COUNT
        return create_prefix_record(
            row["label"], rng.integers(5, size=10), rng.integers(10), frames
        )

    names = ["short", "long", "short again"]
    small_manifest = pd.DataFrame(
        {"video": names, "path": [f"{directory}/{n.split()[0]}.mp4" for n in names]}
    )
    create_run(
        directory / "few", "scan", read_manifest(small_manifest.assign(label="walk")), create_record
    )


def measure_stepping(browser, directory):
    cells = [
        f"import vidinterp as vi\nview = vi.explore({str(directory / 'few')!r})\nview",
        BASELINE_CELL,
    ]
    implementations = {
        "player": {"keys": ".vi-root", "picture": ".vi-frame", "label": ".vi-number"},
        "Image + FigureWidget": {
            "keys": ".noUi-handle",
            "picture": "img.widget-image",
            "label": ".gtitle",
        },
    }
    medians = []
    with (
        tempfile.TemporaryDirectory() as lab_directory,
        start_jupyterlab(lab_directory, cells) as url,
        open_page(browser) as page,
    ):
        page.goto(url)
        for index, (name, selectors) in enumerate(implementations.items()):
            run_cell(page, index)
            page.locator(selectors["label"]).wait_for()
            page.locator(selectors["picture"]).evaluate("e => e.scrollIntoView()")
            page.wait_for_timeout(2000)
            delays, frames = page.evaluate(STEPPING_SCRIPT, selectors)
            medians.append(np.median(delays))
            yield f"Key to paint, {name}", f"{medians[-1]:.0f} ms (median of {len(delays)})"
            yield f"Frames painted of 60 at 30 Hz, {name}", frames
    yield (
        "Stepping, player against Image + FigureWidget",
        f"{medians[1] / medians[0]:.1f} times faster",
    )


def measure_served_pages(browser, directory):
    with start_server(directory / "few") as server, open_page(browser) as page:
        page.goto(server.get_url("finterp", 0))
        for row, name in ((2, "10-second"), (1, "10-minute")):
            page.locator(".vi-tiles canvas[data-frame]:last-child").wait_for()
            page.wait_for_timeout(1000)
            ms = page.locator(".vi-table-row").nth(row).evaluate(PAINT_DELAY_SCRIPT, 0)
            yield f"Click to first frame, {name} 720p video", f"{ms:.0f} ms"
        # The jumps start at once, while the filmstrip loads. The last of each group of pictures
        # is the furthest from a keyframe.
        targets = [
            LONG_FRAME_COUNT - 1,
            *np.random.default_rng(0).integers(LONG_FRAME_COUNT, size=13).tolist(),
            20 * SHORT_FRAME_COUNT - 1,
        ]
        delays = []
        for frame in targets:
            delays.append(page.locator(".vi-number").evaluate(PAINT_DELAY_SCRIPT, frame))
            assert read_painted_number(page, frame) == frame % SHORT_FRAME_COUNT
        median = f"{np.median(delays):.0f} ms (median of {len(delays)})"
        yield "Jump in the 10-minute video", f"{median}, {max(delays):.0f} ms at worst"


def main(directory):
    if not (directory / "few").exists():
        write_videos(directory)
        write_runs(directory)
    with launch_chromium() as browser:
        for measure in (measure_stepping, measure_served_pages):
            for name, result in measure(browser, directory):
                print(f"{name:<56}{result}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary_directory).absolute())
