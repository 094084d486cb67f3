"""The dashboards under Voila, in Chromium."""

import io
import re
from contextlib import suppress

import pandas as pd
import psutil
import pytest
from playwright.sync_api import expect

import vidinterp as vi
from tests.helpers.browser import (
    locate_frame,
    read_canvas_pixels,
    read_painted_number,
    wait_for_frame,
)
from tests.helpers.serving import start_server
from tests.helpers.small_runs import FRAME_COUNT, MARKUP, get_first_number


@pytest.fixture(scope="module")
def server(runs, browser):
    def get_modification_times():
        return {file: file.stat().st_mtime_ns for file in runs.directory.rglob("*")}

    original_times = get_modification_times()
    with start_server(
        runs.scan.path, runs.uncertainty.path, "--hierarchy", runs.hierarchy
    ) as server:
        yield server
    assert get_modification_times() == original_times, "a viewer changed files on the server"


def locate_cells(page, column=0):
    return page.locator(f".vi-table-row > :nth-child({column + 1})")


def locate_lane_value(page, lane, entry=0):
    return page.locator(f'[data-lane="{lane}"] .vi-value').nth(entry)


def locate_statistic(page, name):
    return page.locator(f'[data-stat="{name}"] b')


def read_vertices(page, series):
    """Return the points of a curve, in pixels with y downward."""
    path = page.locator(f'[data-series="{series}"] .vi-line').first.get_attribute("d")
    return [(float(x), float(y)) for x, y in re.findall(r"[ML](\S+) ([-\d.]+)", path)]


def assert_fits_viewport_without_markup(page):
    assert page.locator(".vi-root").evaluate("e => e.scrollHeight <= e.clientHeight")
    assert page.locator(".vi-root").evaluate("e => e.scrollWidth <= e.clientWidth")
    timeline = page.locator(".vi-rows").bounding_box()
    assert timeline["y"] + timeline["height"] <= page.viewport_size["height"]
    assert page.locator(".vi-root img").count() == 0


def test_finterp_point_filters_table(page, server):
    page.goto(server.get_url())
    page.get_by_role("link", name="Finterp").click()
    assert read_painted_number(page, 0) == 0
    expect(page.locator(".vi-chart")).to_have_count(6)
    expect(page.locator(".vi-chart .vi-line")).to_have_count(8)
    expect(locate_statistic(page, "Future correctness")).to_have_text("100.0%")

    # late.mp4 is first predicted as "walk", which is correct only under the hierarchy.
    first_point = page.locator('[data-chart="X-accuracy"] [data-point="0"]')
    first_point.click()
    expect(locate_cells(page)).to_have_text(["early.mp4", "late.mp4", "gone.mp4"])
    page.get_by_role("button", name="Hierarchy").click()
    expect(locate_cells(page)).to_have_text(["early.mp4", "gone.mp4"])
    first_point.hover()
    expect(page.locator(".vi-tip:visible")).to_contain_text("50.0%")
    page.get_by_role("button", name="Correct at 10%").click()
    expect(locate_cells(page)).to_have_count(4)

    mapped_paths = []
    for kernel in psutil.Process(server.pid).children():
        with suppress(psutil.NoSuchProcess):  # The landing page's kernel may be exiting.
            mapped_paths += [memory_map.path for memory_map in kernel.memory_maps()]
    assert any("pandas" in path for path in mapped_paths), "no kernel was read"
    assert not any("torch" in path for path in mapped_paths)


def test_finterp_marks_move_playhead(page, server):
    page.goto(server.get_url("finterp"))
    page.get_by_role("button", name="Hierarchy").click()
    page.get_by_role("button", name="Changed its mind").click()
    expect(locate_cells(page)).to_have_text(["late.mp4", "markup.mp4"])

    # late.mp4 is first correct at 60% and optimal at 70%.
    expect(page.locator(".vi-caption h2")).to_have_text("late.mp4")
    page.get_by_role("button", name="First correct", exact=True).click()
    assert read_painted_number(page, 59) == get_first_number("late.mp4") + 59
    page.keyboard.press("]")
    assert read_painted_number(page, 69) == get_first_number("late.mp4") + 69
    expect(page.locator(".vi-inspector h3")).to_have_text("First 70%")
    expect(page.locator(".vi-seen-frames span")).to_have_text(["0", "23", "46", "69"])
    expect(locate_lane_value(page, "gradient norm")).to_have_text("0.001")
    price = read_vertices(page, "Price")
    lowest = max(price, key=lambda point: point[1])
    needle, plot = (page.locator(s).bounding_box() for s in (".vi-needle", ".vi-film .vi-plot"))
    assert (len(price), price.index(lowest)) == (10, 6)
    assert needle["x"] + needle["width"] / 2 == pytest.approx(plot["x"] + lowest[0], abs=1)


def test_finterp_shows_attribution(page, server):
    page.goto(server.get_url("finterp"))
    page.get_by_role("button", name="Wrong at optimal").click()
    expect(locate_cells(page, 1)).to_have_text([MARKUP])
    expect(page.locator(".vi-caption .vi-badge")).to_have_text(MARKUP)
    expect(page.locator(".vi-stage-legend")).to_contain_text(f"Evidence for {MARKUP}")
    assert read_painted_number(page, 0) == get_first_number("markup.mp4")
    opacity = read_canvas_pixels(page, ".vi-heat")[50, :, 3]
    assert [opacity[int(x * len(opacity))] > 0 for x in (0.1, 0.3, 0.7, 0.9)] == [0, 0, 1, 0]
    page.mouse.click(*locate_frame(page, 49, FRAME_COUNT, '[data-lane="attribution"]'))
    expect(locate_lane_value(page, "attribution")).to_have_text("0.75")
    assert_fits_viewport_without_markup(page)


def test_finterp_table_follows_sort_cost_and_class(page, server):
    page.goto(server.get_url("finterp"))
    page.get_by_role("columnheader", name="Optimal").click()
    expect(locate_cells(page, 4)).to_have_text(["10%", "20%", "40%", "70%"])
    page.get_by_label("Cost").select_option("Time only")
    expect(locate_cells(page, 4)).to_have_text(["10%"] * 4)

    page.get_by_label("Class", exact=True).select_option("sit")
    expect(page.locator(".vi-notice")).to_contain_text("gone.mp4")
    assert len(read_vertices(page, "Entropy (nats)")) == 10


def test_apu_page_steps_through_and_downloads_picks(page, server, runs):
    page.goto(server.get_url("apu", run=1))
    picks = vi.select(runs.uncertainty, None, "5%")
    assert read_painted_number(page, 40) == get_first_number("late.mp4") + 40
    expect(locate_cells(page, 2)).to_have_text([str(frame) for frame in picks["frame"]])
    # U is 1 here. The pick takes D from 1 to 0, and so the score from 1 to a half.
    expect(page.locator('[data-lane="score"] .vi-value')).to_have_text(["0.50", "1.00"])
    assert len(read_vertices(page, "Uncertainty U")) == FRAME_COUNT
    assert (read_canvas_pixels(page, ".vi-heat")[50, [40, -40], 3] > 0).tolist() == [True, False]
    page.keyboard.press("ArrowRight")
    wait_for_frame(page, 41)
    assert (read_canvas_pixels(page, ".vi-heat")[50, [40, -40], 3] > 0).tolist() == [False, True]

    for pick in picks[1:4].itertuples():
        page.keyboard.press("ArrowDown")
        expect(page.locator(".vi-inspector h3")).to_have_text(f"Pick {pick.rank} of 20")
        assert read_painted_number(page, pick.frame) == get_first_number(pick.video) + pick.frame
        expect(locate_lane_value(page, "score", 1)).to_have_text(f"{pick.score:.2f}")

    expect(page.locator("[data-pending]")).to_have_count(0)
    expect(page.locator("[data-thin]")).to_have_count(8)
    expect(locate_lane_value(page, "Equidistant")).to_have_text("5")
    assert_fits_viewport_without_markup(page)

    page.get_by_role("slider", name="λ").press("End")
    page.get_by_role("slider", name="Budget").press("ArrowLeft")
    page.get_by_label("Strategy").select_option("APU per video")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download picks").click()
    saved = pd.read_csv(io.BytesIO(download.value.path().read_bytes()))
    expected = vi.select(runs.uncertainty, None, "4%", "apu_local", lam=1)
    pd.testing.assert_frame_equal(saved, expected, check_dtype=False)
    assert len(saved) == 16

    # Of 200 picks the page holds only some, and fetches the others as they scroll into view.
    page.get_by_role("slider", name="Budget").press("End")
    expect(page.locator(".vi-table-count")).to_contain_text("200 picks")
    assert locate_cells(page).count() < 200
    page.locator(".vi-scroller").evaluate("e => e.scrollTo(0, e.scrollHeight)")
    page.locator('[data-index="199"]').click()
    expect(page.locator(".vi-inspector h3")).to_have_text("Pick 200 of 200")


def test_mgw_page_updates_weights_and_labels(page, server):
    page.goto(server.get_url("mgw", run=1))
    wait_for_frame(page, 0)
    page.keyboard.press("]")
    assert read_painted_number(page, 10) == 10
    drawn = page.locator('.vi-box[data-layer="Drawn"]')
    expect(drawn).to_have_text(MARKUP)
    box, screen = drawn.bounding_box(), page.locator(".vi-screen").bounding_box()
    assert (box["x"] - screen["x"]) / screen["width"] == pytest.approx(30 / 160, abs=0.005)
    assert box["height"] / screen["height"] == pytest.approx(60 / 96, abs=0.005)

    page.keyboard.press("ArrowRight")
    expect(page.locator('.vi-box[data-layer="Interpolated"]')).to_have_css(
        "border-top-style", "dashed"
    )
    expect(drawn).to_have_count(0)
    weight = locate_lane_value(page, "weight")
    expect(weight).to_have_text("0.74")  # exp(-1 / (2 * 1.3²))
    expect(page.locator(".vi-bump")).to_have_count(2)
    expect(locate_lane_value(page, "error")).to_have_text("0.10")  # two pixels off: 1 - 38 / 42
    for key, expected in (("Home", "0.00"), ("End", "1.00")):
        page.get_by_role("slider", name="σ").press(key)
        expect(weight).to_have_text(expected)
    page.get_by_role("button", name="MGW").click()
    expect(weight).to_have_text("0.74")

    # A label where the actor turns makes the interpolation between the labels exact.
    turning_point = locate_frame(page, 50, FRAME_COUNT, '[data-lane="labels"]')
    page.mouse.click(*turning_point)
    expect(locate_statistic(page, "Labelled frames")).to_have_text("3 of 100")
    expect(drawn).to_have_count(1)
    page.keyboard.press("Shift+ArrowLeft")
    assert read_painted_number(page, 40) == 40
    expect(locate_lane_value(page, "error")).to_have_text("0.00")
    assert_fits_viewport_without_markup(page)
    page.mouse.click(*turning_point)
    expect(locate_statistic(page, "Labelled frames")).to_have_text("2 of 100")
    page.keyboard.press("l")
    expect(locate_cells(page, 2).first).to_have_text("3")
    page.get_by_role("button", name="Undo edits").click()
    expect(locate_cells(page, 2).first).to_have_text("2")


def test_page_shows_error_when_run_index_is_invalid(page, server):
    page.goto(server.get_url("finterp", run=7))
    expect(page.locator("[data-problem]")).to_contain_text("not being served")
