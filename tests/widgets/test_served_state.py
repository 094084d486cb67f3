"""The state of served pages in Chromium: addresses, shared links and lost connections."""

import re
from urllib.parse import parse_qsl, urlsplit

import psutil
import pytest
from playwright.sync_api import expect

import vidinterp as vi
from tests.helpers.browser import open_page, read_painted_number, wait_for_frame
from tests.helpers.large_runs import create_large_run
from tests.helpers.proxy import start_proxy
from tests.helpers.serving import start_server
from tests.helpers.small_runs import FRAME_COUNT, get_first_number


@pytest.fixture(scope="module")
def server(runs, browser, tmp_path_factory):
    table_path = tmp_path_factory.mktemp("tables") / "exported.csv"
    runs.scan.prefixes.merge(runs.videos[["video", "path"]]).to_csv(table_path, index=False)
    with start_server(runs.scan.path, runs.uncertainty.path, table_path) as server:
        yield server


def wait_for_address(page, **expected):
    page.wait_for_url(lambda url: dict(parse_qsl(urlsplit(url).query)) == expected)


def get_network_errors(page):
    return [error for error in page.errors if re.search(r"net::|WebSocket connection", error)]


def test_state_survives_reload_tabs_and_back(page, server, runs):
    page.goto(server.get_url("apu", run=1))
    page.get_by_role("slider", name="λ").press("End")
    wait_for_address(page, run="1", video="late.mp4", frame="40", lam="1.0")
    page.locator('[data-index="14"]').click()
    pick = vi.select(runs.uncertainty, None, "5%", lam=1).iloc[14]
    wait_for_frame(page, pick["frame"])
    page.keyboard.press("Shift+ArrowRight")
    frame = pick["frame"] + 10
    wait_for_address(page, run="1", video=pick["video"], frame=str(frame), lam="1.0", pick="15")

    def assert_shows_pick(frame):
        expect(page.locator('[aria-selected="true"]')).to_have_attribute("data-index", "14")
        expect(page.get_by_role("slider", name="λ")).to_have_attribute("aria-valuetext", "1")
        assert read_painted_number(page, frame) == get_first_number(pick["video"]) + frame

    page.reload()
    assert_shows_pick(frame)
    page.keyboard.press("ArrowRight")
    page.get_by_role("link", name="MGW").click()
    expect(page.locator(".vi-root")).to_have_attribute("data-view", "mgw")
    assert read_painted_number(page, frame + 1) == get_first_number(pick["video"]) + frame + 1
    page.keyboard.press("ArrowRight")
    page.get_by_role("link", name="APU").click()
    assert_shows_pick(frame + 2)
    page.go_back()
    expect(page.locator(".vi-root")).to_have_attribute("data-view", "mgw")
    wait_for_frame(page, frame + 2)
    expect(page.locator(".vi-message")).to_be_hidden()


def test_copied_link_and_saved_page_open_at_same_frame(browser, page, server, tmp_path):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(server.get_url("finterp") + "&cost=free")
    expect(page.locator(".vi-message")).to_contain_text("Ignored cost in the link")
    page.get_by_role("button", name="Changed its mind").click()
    expect(page.locator(".vi-caption h2")).to_have_text("late.mp4")
    page.keyboard.press("Shift+ArrowRight")
    page.get_by_role("button", name="Copy link").click()
    expect(page.locator(".vi-share")).to_contain_text(re.compile("Link copied.*carries access"))
    link = page.evaluate("navigator.clipboard.readText()")
    assert server.token not in page.url

    page.keyboard.press("ArrowRight")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save page").click()
    assert download.value.suggested_filename == "finterp-late.html"
    download.value.save_as(saved_path := tmp_path / "page.html")
    assert server.token not in saved_path.read_text("utf-8")

    with open_page(browser) as other_page:  # It has no cookie.
        other_page.goto(link)
        assert read_painted_number(other_page, 10) == get_first_number("late.mp4") + 10
        expect(other_page.locator(".vi-table-count")).to_contain_text("2 of 4 videos")
        other_page.goto(saved_path.as_uri())
        assert read_painted_number(other_page, 11) == get_first_number("late.mp4") + 11
        assert other_page.errors == []


def test_prefixes_table_is_served_like_scan(page, server):
    page.goto(server.get_url("finterp", run=2) + "&video=late.mp4&frame=5&panel=classes")
    assert read_painted_number(page, 5) == get_first_number("late.mp4") + 5
    expect(page.locator(".vi-header h1")).to_have_text("exported")
    page.get_by_role("link", name="Compare").click()
    expect(page.locator(".vi-root")).to_have_attribute("data-view", "compare")
    assert read_painted_number(page, 5) == get_first_number("late.mp4") + 5


def test_actions_run_once_when_connection_drops(page, server):
    with start_proxy(server) as proxy:
        page.goto(proxy.server.get_url("mgw", run=1))
        wait_for_frame(page, 0)
        labeled_count = page.locator('[data-stat="Labelled frames"] b')
        expect(labeled_count).to_have_text("2 of 100")
        expect(page.locator(".vi-root")).to_have_attribute("aria-busy", "false")

        # Python adds this label, but its reply is lost. A second toggle would remove it.
        proxy.is_dropping_replies = True
        page.keyboard.press("l")
        proxy.wait_for_dropped_reply(b'"done"')
        proxy.disconnect()
        expect(page.locator(".vi-message")).to_contain_text("connection to the server is lost")
        page.keyboard.press("End")  # This frame is not yet cached.
        page.keyboard.press("l")
        proxy.reconnect()
        expect(labeled_count).to_have_text("4 of 100")
        assert read_painted_number(page, 99) == 99
        expect(page.locator(".vi-message")).to_be_hidden()
        assert page.errors == get_network_errors(page)
        page.close()
        page.errors.clear()


def test_large_run_restores_link_then_reports_stopped_server(page, runs, tmp_path):
    run = create_large_run(tmp_path / "run", "scan", runs.videos["path"][0], FRAME_COUNT)
    with start_server(run.path) as server:
        page.goto(server.get_url("finterp") + "&video=clip-19996&frame=57&label=run&cost=spot")
        assert read_painted_number(page, 57) == 57
        expect(page.locator(".vi-table-count")).to_contain_text("4,000 of 20,000 videos")
        selected_cell = page.locator('[aria-selected="true"] > :first-child')
        expect(selected_cell).to_have_attribute("title", "clip-19996")
        expect(page.get_by_label("Cost")).to_have_value("Spot")
        page.keyboard.press("ArrowUp")
        wait_for_address(page, run="0", video="clip-19991", frame="0", label="run", cost="spot")

        for kernel in psutil.Process(server.pid).children():
            kernel.kill()
        expect(page.locator(".vi-message")).to_contain_text("Reload the page")
        page.reload()
        expect(selected_cell).to_have_attribute("title", "clip-19991")
        page.clock.install()
        page.clock.pause_at("2100-01-01")  # The message must not depend on a timer.
    expect(page.locator(".vi-message")).to_contain_text("If vidinterp serve has stopped")
    page.close()
    page.errors.clear()
