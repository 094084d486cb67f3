"""Annotating in a browser, on served pages."""

import os
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

import pandas as pd
import psutil
import pytest
from playwright.sync_api import expect

import vidinterp as vi
from tests.helpers.browser import open_page, read_painted_number, wait_for_frame
from tests.helpers.proxy import start_proxy
from tests.helpers.serving import start_server
from tests.helpers.small_runs import get_first_number
from vidinterp.widgets.labeling.propagated_targets import CHECKPOINT_VARIABLE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def labels_path(tmp_path_factory):
    return tmp_path_factory.mktemp("annotations") / "labels.csv"


@pytest.fixture(scope="module")
def module_server(runs, labels_path):
    with start_server(runs.uncertainty.path, "--annotate", labels_path) as server:
        yield server


@pytest.fixture
def server(module_server, labels_path):
    """The first pick is frame 40 of late.mp4, and the labels file does not exist."""
    labels_path.unlink(missing_ok=True)
    return module_server


def wait_for_pick(page, video, frame):
    expect(page.locator(".vi-caption h2")).to_have_text(video)
    wait_for_frame(page, frame)
    expect(page.locator(".vi-editor[data-suggesting]")).to_be_attached()


def wait_until_saved(page):
    expect(page.locator(".vi-save-state")).to_have_attribute("data-state", "saved")


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def type_name(page, key, text):
    page.keyboard.press(key)
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    expect(page.locator(".vi-root")).to_be_focused()


def drag_pointer(page, start, end):
    """Drag between two points in the pixels of a 160×96 video."""
    box = page.locator(".vi-editor").bounding_box()
    for (x, y), action in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(
            box["x"] + x * box["width"] / 160, box["y"] + y * box["height"] / 96, steps=2
        )
        action()


def read_rows(page, path, video="late.mp4", frame=40):
    """Return the frame's lines in the file, once the page says that they are saved."""
    wait_until_saved(page)
    prefix = f"{video},{frame},"
    lines = [line for line in path.read_text().splitlines() if line.startswith(prefix)]
    lines = [line.removesuffix(",160,96") for line in lines]  # image_width, image_height
    return [
        line.removeprefix(prefix).replace("<img src=x onerror=alert(1)>", "m") for line in lines
    ]


def test_mouse_and_keyboard_edit_boxes(page, runs, server, labels_path):
    page.set_viewport_size({"width": 1366, "height": 625})
    page.goto(server.get_url("apu"))
    wait_for_pick(page, "late.mp4", 40)
    assert not labels_path.exists()
    expect(page.locator(".vi-root[data-annotating]")).to_be_visible()
    assert page.locator(".vi-frame").bounding_box()["height"] >= 280
    assert page.locator(".vi-inspector").evaluate("e => e.scrollHeight <= e.clientHeight")

    drag_pointer(page, (140, 90), (100, 30))
    assert read_rows(page, labels_path) == ["0,run,100,30,140,90"]  # not the suggestion beside it
    drag_pointer(page, (120, 60), (125, 80))  # It stops at the bottom of the frame.
    assert read_rows(page, labels_path) == ["0,run,105,36,145,96"]
    drag_pointer(page, (105, 36), (90, 16))
    assert read_rows(page, labels_path) == ["0,run,90,16,145,96"]
    press_keys(page, "w", "a", "Shift+D", "Shift+W")
    assert read_rows(page, labels_path) == ["0,run,89,15,145,94"]
    type_name(page, "c", "=sit")
    press_keys(page, "t", *"girl")
    page.locator('.vi-editor [data-track="actor"]').click()  # The name is for the previous box.
    press_keys(page, "q", "q", "o", "x", "d", "o", "y")  # Hidden boxes cannot be edited.
    both = ["girl,'=sit,89,15,145,94", "actor,m,30,20,70,80"]
    assert read_rows(page, labels_path) == both

    type_name(page, "t", "girl")
    expect(page.locator(".vi-message")).to_contain_text("track 'girl' is on this frame twice")
    expect(page.locator(".vi-save-state")).to_have_text("Not saved")
    page.locator('.vi-editor [data-track="actor"]').click()
    press_keys(page, "x")
    assert read_rows(page, labels_path) == [both[0], "actor,m,,,,"]
    press_keys(page, "e")
    assert read_rows(page, labels_path) == [",,,,,"]
    press_keys(page, "z", "Control+z")
    assert sorted(read_rows(page, labels_path)) == sorted(both)
    page.locator('.vi-editor [data-track="girl"]').click()
    press_keys(page, "Delete", "b")
    assert read_rows(page, labels_path) == [both[1], "girl,'=sit,53,24,107,72"]

    _, second, third = vi.select(runs.uncertainty, None, 3)[["video", "frame"]].values.tolist()
    press_keys(page, "ArrowDown")
    wait_for_pick(page, *second)
    press_keys(page, "Enter")
    wait_for_pick(page, *third)
    assert read_painted_number(page, third[1]) == get_first_number(third[0]) + third[1]
    # The second pick is in the same video, so both tracks were suggested.
    assert set(read_rows(page, labels_path, *second)) == {both[1], "girl,'=sit,53,24,107,72"}
    expect(page.locator(".vi-table-count")).to_contain_text("18 picks")
    press_keys(page, "z")
    wait_for_pick(page, *second)
    assert read_rows(page, labels_path, *second) == []
    press_keys(page, "Delete", "Delete", "Enter")
    expect(page.locator(".vi-save-state")).to_have_text("Draw a box, or press E")
    press_keys(page, "n")
    wait_for_pick(page, *third)
    # The address is written on a timer, and had this frame before the undo too.
    expected = {("video", third[0]), ("frame", str(third[1])), ("budget", "19")}
    page.wait_for_url(lambda url: expected <= set(parse_qsl(urlsplit(url).query)))
    page.reload()
    wait_for_pick(page, *third)
    expect(page.locator(".vi-table-count")).to_contain_text("19 picks")


def test_two_annotators_and_dropped_connection_lose_no_edit(browser, page, server, labels_path):
    with start_proxy(server) as proxy, open_page(browser) as remote:
        remote.goto(proxy.server.get_url("apu") + "&video=late.mp4&frame=40")
        page.goto(server.get_url("mgw") + "&video=late.mp4&frame=40")
        wait_for_pick(remote, "late.mp4", 40)
        wait_for_pick(page, "late.mp4", 40)

        proxy.disconnect()
        press_keys(remote, "d")
        expect(remote.locator(".vi-save-state")).to_have_text("1 not saved: no connection")
        press_keys(page, "l")
        assert read_rows(page, labels_path) == ["actor,m,30,20,70,80"]
        proxy.reconnect()
        expect(remote.locator(".vi-message")).to_contain_text("Someone else changed frame 40")
        assert read_rows(page, labels_path) == ["actor,m,30,20,70,80"]
        expect(remote.get_by_role("button", name="Save mine")).to_be_visible()
        press_keys(remote, "m")
        assert read_rows(remote, labels_path) == ["actor,m,31,20,71,80"]

        proxy.is_dropping_replies = True  # The edit arrives, and its confirmation does not.
        press_keys(remote, "x")
        expect(page.locator(".vi-absent")).to_have_text("actor is absent")
        expect(remote.locator(".vi-save-state")).not_to_have_attribute("data-state", "saved")
        proxy.disconnect()
        proxy.reconnect()
        assert read_rows(remote, labels_path) == ["actor,m,,,,"]


def test_resumed_edits_survive_failed_write(browser, server, labels_path):
    with start_proxy(server) as proxy, open_page(browser) as page:
        page.goto(proxy.server.get_url("apu"))
        wait_for_pick(page, "late.mp4", 40)
        proxy.disconnect()
        press_keys(page, "d", "d")
        expect(page.locator(".vi-save-state")).to_have_text("2 not saved: no connection")
        page.goto("about:blank")
        proxy.reconnect()

        lock_path = labels_path.with_name(f".{labels_path.name}.lock")
        lock_path.mkdir()  # The lock file cannot be opened.
        page.goto(proxy.server.get_url("apu"))
        expect(page.locator(".vi-save-state")).to_have_text("2 not saved: reload to retry")
        lock_path.rmdir()
        page.reload()
        assert read_rows(page, labels_path) == ["actor,m,32,20,72,80"]
        assert page.evaluate("localStorage.length") == 0


def test_killed_server_loses_no_edit_of_videos_without_run(
    browser, runs, tmp_path, sam2_checkpoint
):
    manifest, path = tmp_path / "manifest.csv", tmp_path / "labels.csv"
    runs.videos[:1].assign(start=0, end=0.5).to_csv(manifest, index=False)
    [video] = vi.read_manifest(manifest)["video"]
    environment = os.environ | {CHECKPOINT_VARIABLE: str(sam2_checkpoint)}
    with (
        start_server(manifest, "--annotate", path, env=environment) as server,
        start_proxy(server) as proxy,
        open_page(browser) as page,
    ):
        page.goto(proxy.server.get_url())
        page.get_by_role("link", name="APU").click()
        wait_for_pick(page, video, 6)
        drag_pointer(page, (20, 10), (150, 90))
        expect(page.locator('[data-lane="confidence"] .vi-value')).to_have_text("1.00")
        expect(page.locator('[data-lane="unsure"]')).to_be_visible()
        wait_until_saved(page)

        processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert pd.read_csv(path)[["frame", "x1"]].values.tolist() == [[6, 20]]
        press_keys(page, "d")
        expect(page.locator(".vi-save-state")).to_have_text("1 not saved: no connection")

        with start_server(manifest, "--annotate", path) as restarted:
            # The same address, with the new token.
            proxy.target_port = int(restarted.url.rpartition(":")[2])
            page.goto(proxy.server._replace(token=restarted.token).get_url("apu"))
            wait_until_saved(page)
        assert pd.read_csv(path)[["frame", "x1"]].values.tolist() == [[6, 21]]
