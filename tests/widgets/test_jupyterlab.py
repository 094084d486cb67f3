"""The player in a notebook, in Chromium."""

from playwright.sync_api import expect

from tests.helpers.browser import read_painted_number, run_cell, start_jupyterlab, wait_for_frame
from tests.helpers.small_runs import get_first_number

OBSERVER_CODE = """
import ipywidgets
label = ipywidgets.Label()
view.observe(lambda _: setattr(label, "value", f"Python: {view.video} {view.frame}"), "frame")
ipywidgets.VBox([label, view])
"""
BLOCKING_CODE = """
import os, time
open("started", "w").close()
while not os.path.exists("released"):
    time.sleep(0.05)
"""


def test_player_and_python_stay_synchronized(page, runs, tmp_path):
    cells = [
        f"import vidinterp as vi\nview = vi.explore({str(runs.scan.path)!r}){OBSERVER_CODE}",
        "view.video = 'late.mp4'\nview.frame = 77",
        "view.run.logits = lambda video: 1 / 0",
    ]
    with start_jupyterlab(tmp_path, cells) as url:
        page.goto(url)
        run_cell(page, 0)
        assert read_painted_number(page, 0) == 0
        assert page.locator(".vi-main").evaluate("e => e.scrollHeight <= e.clientHeight")

        # In a notebook these keys would select, add, delete and convert cells.
        page.locator(".vi-caption h2").click()
        for key in ("ArrowDown", "ArrowUp", "b", "d", "d", "m", "x", "0", "0"):
            page.keyboard.press(key)
        expect(page.locator(".vi-root")).to_have_attribute("aria-busy", "false")
        for key in ("ArrowRight", "Shift+ArrowRight"):
            page.keyboard.press(key)
        assert read_painted_number(page, 11) == 11
        expect(page.locator(".widget-label").first).to_have_text("Python: early.mp4 11")
        notebook = "jupyterapp.shell.currentWidget.content"
        assert page.evaluate(f"{notebook}.widgets.map(cell => cell.model.type)") == ["code"] * 3
        assert page.evaluate(f"{notebook}.activeCellIndex") == 0

        run_cell(page, 1)
        assert read_painted_number(page, 77) == get_first_number("late.mp4") + 77

        page.emulate_media(color_scheme="dark")
        expect(page.locator(".vi-root")).to_have_css("color-scheme", "light")
        page.evaluate("document.body.dataset.jpThemeLight = 'false'")
        expect(page.locator(".vi-root")).to_have_css("color-scheme", "dark")

        run_cell(page, 2)
        page.get_by_label("Cost").select_option("Spot")
        expect(page.locator(".vi-message")).to_contain_text("ZeroDivisionError")
        expect(page.locator('[data-series="Price"] .vi-line')).to_have_count(1)
        page.close()


def test_views_of_one_widget_stay_synchronized_during_long_cell(page, runs, tmp_path):
    cells = [
        f"import vidinterp as vi\nview = vi.explore({str(runs.scan.path)!r})\ndisplay(view, view)",
        BLOCKING_CODE,
        "print('Python:', view.frame, view.cost)",
    ]
    page.clock.install()
    with start_jupyterlab(tmp_path, cells) as url:
        page.goto(url)
        run_cell(page, 0)
        first, second = (page.locator(".vi-root").nth(index) for index in range(2))
        wait_for_frame(second, 0)
        first.press("Shift+ArrowRight")
        assert read_painted_number(second, 10) == 10
        second.press("ArrowRight")
        assert read_painted_number(first, 11) == 11

        run_cell(page, 1, wait=False)
        while not (tmp_path / "started").exists():
            page.wait_for_timeout(50)
        first.press("ArrowRight")
        expect(first).to_have_attribute("aria-busy", "true")
        first.press("ArrowRight")
        first.get_by_label("Cost").select_option("Spot")
        page.clock.fast_forward(1000)
        page.clock.fast_forward(25_000)
        expect(first.locator(".vi-message")).to_contain_text("Python is busy")
        (tmp_path / "released").touch()
        expect(first).to_have_attribute("aria-busy", "false")
        expect(run_cell(page, 2)).to_contain_text("Python: 13 spot")
        assert read_painted_number(second, 13) == 13
        expect(first.locator(".vi-message")).to_be_hidden()
        page.close()
