"""The main paths of the served pages, in Firefox."""

import pandas as pd
import pytest
from marionette_driver.keys import Keys

import vidinterp as vi
from tests.helpers.firefox import find_firefox, launch_firefox
from tests.helpers.serving import start_server
from tests.helpers.small_runs import get_first_number
from vidinterp.widgets.labeling.propagated_targets import CHECKPOINT_VARIABLE

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    if find_firefox() is None:
        pytest.skip("no Firefox on the PATH")
    with launch_firefox(tmp_path_factory.mktemp("firefox")) as page:
        yield page


@pytest.fixture(scope="module")
def server(runs, firefox):
    with start_server(runs.scan.path, runs.uncertainty.path) as server:
        yield server


def test_finterp_page_is_shared_as_link_and_file(firefox, server):
    firefox.driver.navigate(server.get_url())
    firefox.click_text("Finterp")
    assert firefox.read_painted_number(0) == 0
    firefox.click_text("Changed its mind")
    firefox.wait_for_text(".vi-caption h2", "late.mp4")
    firefox.press_keys("]", Keys.ARROW_RIGHT)
    assert firefox.read_painted_number(10) == get_first_number("late.mp4") + 10
    firefox.click_text("Copy link")
    firefox.wait_for_text(".vi-share", "Link copied")
    link = firefox.find_element(".vi-share input").get_property("value")
    firefox.click_text("Save page")
    saved_path = firefox.wait_for_download("finterp-late.html")

    firefox.driver.delete_all_cookies()
    firefox.driver.navigate(saved_path.as_uri())
    assert firefox.read_painted_number(10) == get_first_number("late.mp4") + 10
    firefox.driver.navigate(link)
    assert firefox.read_painted_number(10) == get_first_number("late.mp4") + 10
    firefox.wait_for_text(".vi-table-count", "2 of 4 videos")


def test_labeling_pages_keep_state_across_reload_tabs_and_back(firefox, server):
    firefox.driver.navigate(server.get_url("apu", run=1))
    assert firefox.read_painted_number(40) == get_first_number("late.mp4") + 40
    firefox.press_keys(Keys.ARROW_DOWN)
    firefox.wait_for_text(".vi-inspector h3", "Pick 2 of 20")
    firefox.press_keys(Keys.END)
    firefox.wait_until(lambda: "frame=99" in firefox.driver.get_url())
    firefox.driver.refresh()
    assert firefox.read_painted_number(99) == get_first_number("late.mp4") + 99
    firefox.wait_for_text(".vi-flag", "Pick 2")

    # Back first shows this document from the back-forward cache, and served.js then reloads it.
    firefox.driver.execute_script("document.body.toggleAttribute('data-cached', true)")
    firefox.click_text("MGW")
    firefox.find_element('.vi-root[data-view="mgw"]')
    assert firefox.read_painted_number(99) == get_first_number("late.mp4") + 99
    firefox.press_keys("[", Keys.ARROW_RIGHT)
    firefox.wait_for_text('[data-lane="weight"] .vi-value', "0.74")  # exp(-1 / (2 * 1.3²))
    firefox.driver.go_back()
    firefox.find_element('body:not([data-cached]) .vi-root[data-view="apu"]')
    firefox.wait_for_text(".vi-flag", "Pick 2")
    assert firefox.read_painted_number(99) == get_first_number("late.mp4") + 99
    firefox.press_keys(Keys.ARROW_DOWN)  # The page has a kernel again.
    firefox.wait_for_text(".vi-inspector h3", "Pick 3 of 20")


def test_drawn_and_accepted_boxes_are_saved(firefox, runs, tmp_path, monkeypatch):
    monkeypatch.setenv(CHECKPOINT_VARIABLE, str(tmp_path / "missing"))
    labels_path = tmp_path / "labels.csv"

    picks = vi.select(runs.uncertainty, None, 3)
    first, second, third = zip(picks["video"], picks["frame"], strict=True)

    def wait_for_box(pick, track, expected):
        def read_box():
            rows = pd.read_csv(labels_path).set_index(["video", "frame", "track"])
            return rows.loc[rows.index.isin([(*pick, track)]), "x1":"y2"].values.ravel().tolist()

        firefox.wait_until(lambda: labels_path.exists() and read_box() == expected)
        firefox.find_element('.vi-save-state[data-state="saved"]')

    def wait_for_pick(video, frame):
        firefox.wait_for_text(".vi-caption h2", video)
        assert firefox.read_painted_number(frame) == get_first_number(video) + frame
        firefox.find_element(".vi-editor[data-suggesting]")

    with start_server(runs.uncertainty.path, "--annotate", labels_path) as server:
        firefox.driver.navigate(server.get_url("apu"))
        wait_for_pick(*first)
        firefox.drag_pointer(".vi-editor", (0.875, 0.75), (0.625, 0.25))  # in a 160×96 frame
        wait_for_box(first, "0", pytest.approx([100, 24, 140, 72], abs=1))
        firefox.press_keys(Keys.RETURN)
        wait_for_pick(*second)
        firefox.press_keys(Keys.RETURN)
        wait_for_box(second, "actor", [30, 20, 70, 80])  # as at the labeled frames 10 and 90
        wait_for_pick(*third)
        firefox.press_keys("z")
        wait_for_box(second, "actor", [])
