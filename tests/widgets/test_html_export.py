"""Saved pages in Chromium. They need no server, so the player's behavior is tested here."""

import pandas as pd
import pytest
from playwright.sync_api import expect

import vidinterp as vi
from tests.helpers.browser import (
    locate_frame,
    read_canvas_pixels,
    read_painted_number,
    wait_for_frame,
)
from tests.helpers.numbered_videos import read_frame_number, write_numbered_video
from tests.helpers.small_runs import FRAME_COUNT, MARKUP, get_first_number


@pytest.fixture(scope="module")
def saved_page(runs, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "finterp.html"
    return vi.explore(runs.scan).save_html(path, ["early.mp4", "markup.mp4", "gone.mp4"])


def test_keys_step_and_stop_at_first_and_last_frame(page, saved_page):
    page.goto(saved_page.as_uri())
    frames_by_key = {
        "ArrowLeft": 0,
        "ArrowRight": 1,
        "Shift+ArrowRight": 11,
        "]": 19,
        "[": 9,
        "End": 99,
        ".": 99,
        "Shift+ArrowLeft": 89,
        ",": 88,
        "Home": 0,
    }
    for key, frame in frames_by_key.items():
        page.keyboard.press(key)
        assert read_painted_number(page, frame) == frame
    page.get_by_label("Go to frame").fill("42")
    page.keyboard.press("Enter")
    page.keyboard.press("ArrowRight")
    assert read_painted_number(page, 43) == 43


def test_drag_and_click_move_playhead(page, saved_page):
    page.goto(saved_page.as_uri())
    page.mouse.move(*locate_frame(page, 20, FRAME_COUNT))
    page.mouse.down()
    assert read_painted_number(page, 20) == 20
    page.mouse.move(*locate_frame(page, 64, FRAME_COUNT), steps=5)
    page.mouse.up()
    assert read_painted_number(page, 64) == 64
    page.mouse.click(*locate_frame(page, 33, FRAME_COUNT, '[data-lane="entropy"]'))
    assert read_painted_number(page, 33) == 33

    last_tile = page.locator(".vi-tiles canvas[data-frame]:last-child")
    frame = int(last_tile.get_attribute("data-frame"))
    assert (
        read_frame_number(read_canvas_pixels(page, ".vi-tiles canvas:last-child")[..., :3])
        == frame
        > 90
    )


def test_playback_pauses_at_last_frame(page, saved_page):
    page.goto(saved_page.as_uri())
    play = page.get_by_label("Play or pause")
    page.mouse.click(*locate_frame(page, 90, FRAME_COUNT))
    page.keyboard.press("Space")
    assert read_painted_number(page, 99) == 99
    expect(play).to_have_attribute("aria-pressed", "false")
    page.get_by_label("Loop").click()
    play.click()
    expect(page.get_by_label("Go to frame")).not_to_have_value("99")
    expect(play).to_have_attribute("aria-pressed", "true")
    page.keyboard.press("Space")
    expect(play).to_have_attribute("aria-pressed", "false")


def test_saved_scan_follows_theme_and_escapes_names(page, saved_page):
    page.emulate_media(color_scheme="dark")
    page.goto(saved_page.as_uri())
    expect(page.locator(".vi-root")).to_have_css("background-color", "rgb(25, 28, 34)")
    page.emulate_media(color_scheme="light")
    expect(page.locator(".vi-root")).to_have_css("background-color", "rgb(255, 255, 255)")

    page.keyboard.press("ArrowDown")
    expect(page.locator(".vi-caption .vi-badge")).to_have_text(MARKUP)
    assert read_painted_number(page, 0) == get_first_number("markup.mp4")
    expect(page.locator(".vi-inspector")).to_contain_text("</script><b>$x$")
    expect(page.locator(".vi-heat")).to_be_visible()
    page.keyboard.press("o")
    expect(page.locator(".vi-heat")).to_be_hidden()
    page.keyboard.press("ArrowDown")
    expect(page.locator(".vi-notice")).to_contain_text("without the video's frames")
    expect(page.locator(".vi-lane .vi-line")).to_have_count(7)


def test_saved_page_works_in_sandboxed_iframe(page, saved_page):
    page.set_content('<iframe sandbox="allow-scripts" width="1300" height="700"></iframe>')
    page.locator("iframe").evaluate("(e, text) => e.srcdoc = text", saved_page.read_text("utf-8"))
    assert read_painted_number(page.frame_locator("iframe"), 0) == 0


def test_saved_page_opens_at_current_pick_and_frame(page, runs, tmp_path):
    view = vi.explore(runs.uncertainty)
    view.pick = 5
    view.frame = 77
    page.goto(view.save_html(tmp_path / "apu.html", ["late.mp4", view.video]).as_uri())
    assert read_painted_number(page, 77) == get_first_number(view.video) + 77
    expect(page.locator(".vi-flag")).to_have_text("Pick 5")
    page.get_by_role("columnheader", name="Score").click()
    expect(page.locator(".vi-table-row > :first-child").last).to_have_text("1")
    page.locator('[aria-selected="true"]').click()
    wait_for_frame(page, view.picks["frame"][4])


def test_arrow_keys_step_through_saved_picks(page, runs, tmp_path):
    view = vi.explore(runs.uncertainty)
    page.goto(view.save_html(tmp_path / "apu.html", ["early.mp4", "late.mp4"]).as_uri())
    for pick in view.picks[:5].itertuples():
        expect(page.locator(".vi-flag")).to_have_text(f"Pick {pick.rank}")
        assert read_painted_number(page, pick.frame) == get_first_number(pick.video) + pick.frame
        page.keyboard.press("ArrowDown")
    expect(page.locator("[data-pending]")).to_have_count(0)


def test_long_video_zooms_and_limits_decoded_frames(page, tmp_path):
    video = write_numbered_video(tmp_path / "long.mp4", 1000)
    box = {"x1": 10, "y1": 10, "x2": 50, "y2": 50}
    labels = pd.DataFrame({"video": "long.mp4", "frame": [0, 700], **box})
    page.add_init_script(
        """window.bitmaps = [];
        const create = createImageBitmap;
        window.createImageBitmap = async (file) => bitmaps[bitmaps.push(await create(file)) - 1];"""
    )
    page.goto(vi.explore(video, labels=labels).save_html(tmp_path / "mgw.html").as_uri())
    for frame in range(10, 300, 10):
        page.keyboard.press("Shift+ArrowRight")
        wait_for_frame(page, frame)
    assert page.evaluate("bitmaps.filter(bitmap => bitmap.width > 0).length") < 40

    page.keyboard.press("]")
    expect(page.locator('.vi-box[data-layer="Drawn"]')).to_be_visible()
    for _ in range(5):
        page.keyboard.press("+")
    needle = page.locator(".vi-needle").bounding_box()
    frame_width = page.locator(".vi-film .vi-plot").bounding_box()["width"] / (1000 / 32)
    page.mouse.click(needle["x"] - 3 * frame_width, locate_frame(page, 0, 1)[1])
    assert read_painted_number(page, 697) == 697
