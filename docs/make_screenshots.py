"""Create the screenshots in docs/images from the demo, whose videos are synthetic.

Usage: python docs/make_screenshots.py [DEMO_DIRECTORY], after `vidinterp demo`. Needs Chromium.
"""

import io
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

sys.path.insert(0, str(Path(__file__).parents[1]))
import vidinterp as vi
from tests.helpers.browser import launch_chromium, locate_frame, open_page, wait_for_frame
from tests.helpers.serving import start_server
from vidinterp.apps.demo import MARKER_FILE

IMAGE_DIRECTORY = Path(__file__).with_name("images")
VIDEO, FRAME_COUNT = "synthetic-kite-diving-10", 40


def take_screenshot(page, selector=".vi-root"):
    """Return a screenshot, once nothing on the page is loading."""
    page.mouse.move(0, 0)
    expect(page.locator(".vi-frame[data-frame]")).to_be_visible()
    loading = "[aria-busy=true], [data-waiting], [data-pending], .vi-thumbnail:not([data-frame])"
    expect(page.locator(loading)).to_have_count(0)
    return Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("RGB")


def prepare_finterp(page):
    page.locator(f'[role=cell][title="{VIDEO}"]').click()
    expect(page.locator(".vi-caption h2")).to_have_text(VIDEO)
    page.locator(".vi-flag", has_text="Optimal").click()


def prepare_compare(page):
    page.locator(f'[role=cell][title="{VIDEO}"]').click()
    expect(page.locator(".vi-caption h2")).to_have_text(VIDEO)
    page.keyboard.press("End")


def prepare_apu(page):
    page.get_by_label("Strategy").select_option("APU")
    page.get_by_label("Search").fill("ballooning")
    expect(page.locator(".vi-caption h2")).to_contain_text("ballooning")
    page.locator(".vi-table-row").nth(1).click()
    page.get_by_label("Search").fill("")
    page.get_by_label("Search").blur()


def prepare_mgw(page):
    page.locator('[role=cell][title*="kite-diving"]').first.click()
    expect(page.locator(".vi-caption h2")).to_contain_text("kite-diving")
    page.get_by_role("slider", name="σ").fill("10")
    page.mouse.click(*locate_frame(page, 21, FRAME_COUNT))


def record_animation(page):
    """Step through the video as its class becomes clear."""
    page.keyboard.press("o")
    page.keyboard.press("Home")
    images = []
    for frame in range(FRAME_COUNT):
        wait_for_frame(page, frame)
        images.append(take_screenshot(page, ".vi-main"))
        page.keyboard.press("ArrowRight")
    # With one palette for all, unchanged pixels are stored once.
    sample = Image.new("RGB", (images[0].width, 2 * images[0].height))
    sample.paste(images[0])
    sample.paste(images[-1], (0, images[0].height))
    colors = sample.quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (image.quantize(palette=colors, dither=Image.Dither.NONE) for image in images)
    durations = [110] * (FRAME_COUNT - 1) + [1500]
    first.save(
        IMAGE_DIRECTORY / "player.gif",
        save_all=True,
        append_images=rest,
        duration=durations,
        loop=0,
    )


def capture_masks(browser, demo):
    """Capture a saved page of one video, with two of its masks as the labels."""
    videos = vi.read_manifest(demo / "synthetic/manifest.csv").query("video == @VIDEO")
    truth = vi.read_masks(demo / "synthetic/Annotations", videos)
    view = vi.explore(videos, labels=truth[truth["frame"].isin([5, 34])], truth=truth)
    with tempfile.TemporaryDirectory() as directory, open_page(browser) as page:
        page.goto(view.save_html(Path(directory, "masks.html")).as_uri())
        page.mouse.click(*locate_frame(page, 21, FRAME_COUNT))
        wait_for_frame(page, 21)
        take_screenshot(page, ".vi-main").save(IMAGE_DIRECTORY / "masks.png", optimize=True)


def main(demo):
    if not (demo / MARKER_FILE).is_file():
        sys.exit(f"{demo} is not the demo's directory. Run `vidinterp demo` first.")
    IMAGE_DIRECTORY.mkdir(exist_ok=True)
    runs = [demo / "runs" / name for name in ("finterp", "labeling", "rival")]
    pages = {
        "finterp": (prepare_finterp, 0, "light"),
        "compare": (prepare_compare, 0, "light"),
        "apu": (prepare_apu, 1, "dark"),
        "mgw": (prepare_mgw, 1, "light"),
    }
    with start_server(*runs) as server, launch_chromium() as browser:
        for view, (prepare_page, run, theme) in pages.items():
            with open_page(browser, color_scheme=theme) as page:
                page.goto(server.get_url(view, run))
                prepare_page(page)
                take_screenshot(page).save(IMAGE_DIRECTORY / f"{view}.png", optimize=True)
                if view == "finterp":
                    page.emulate_media(color_scheme="dark")
                    record_animation(page)
        capture_masks(browser, demo)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
