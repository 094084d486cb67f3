"""The behavior that all dashboards share, without a browser."""

import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.dashboards import find_series, get_table_ids, send_action
from tests.helpers.small_runs import (
    MARKUP,
    create_scan_run,
    create_uncertainty_run,
)
from vidinterp.widgets import html_export
from vidinterp.widgets.panels import Column, TableModel


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("video", "nowhere.mp4"),
        ("frame", 100),
        ("frame", -1),
        ("use_hierarchy", True),
        ("label", "fly"),
    ],
)
def test_invalid_trait_value_raises_and_keeps_state(runs, name, value):
    view = vi.explore(runs.scan)
    original = getattr(view, name)
    with pytest.raises(vi.InputError):
        setattr(view, name, value)
    assert getattr(view, name) == original


def test_stale_browser_report_does_not_override_frame(runs):
    view = vi.explore(runs.scan)
    serial = view.cursor["serial"]
    send_action(view, "moved", frame=30, serial=serial)
    assert (view.frame, view.cursor["serial"]) == (30, serial)
    view.frame = np.int64(5)
    send_action(view, "moved", frame=31, serial=serial)
    assert (view.frame, view.cursor["frame"]) == (5, 5)


def test_browser_can_call_only_handlers(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    view = vi.explore(runs.scan)
    send_action(view, "control", id="run menu", value="elsewhere")
    assert view.run is runs.scan
    assert send_action(view, "save_html", path="out.html")[0]["type"] == "error"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_views_show_one_split_at_a_time(runs, tmp_path):
    videos = runs.videos[:3].assign(split=["train", "test", "test"])
    view = vi.explore(create_scan_run(tmp_path / "scan", videos))
    assert (view.split, get_table_ids(view)) == ("test", ["late.mp4", "markup.mp4"])
    assert view.summary["charts"][0]["series"][0]["y"][0] == 0
    with pytest.raises(vi.InputError, match="not in the split 'test'"):
        view.save_html(tmp_path / "page.html", "early.mp4")
    with pytest.raises(vi.InputError):
        view.split = None
    view.video = "early.mp4"
    assert (view.split, get_table_ids(view)) == ("train", ["early.mp4"])
    assert view.summary["charts"][0]["series"][0]["y"][0] == 1

    view = vi.explore(create_uncertainty_run(tmp_path / "uncertainty", videos))
    assert set(view.picks["video"]) == {"early.mp4"}
    assert max(find_series(view, "Uncertainty U")["y"]) == 1  # The test split's peak is higher.
    view.video = "markup.mp4"
    assert (view.split, view.caption["title"]) == ("test", "markup.mp4")


def test_table_model_sends_window_of_rows():
    model = TableModel("row", [Column("n", "N", "1fr")])
    model.set_rows(pd.DataFrame({"n": range(20_000)}), 20_000)
    model.sort_rows("n")
    model.sort_rows("n")
    model.window_start = 5000
    state = model.get_state(None)
    assert (state["total"], len(state["rows"]), state["rows"][0]) == (20_000, 100, ("14999",))


@pytest.mark.slow
def test_save_html_includes_only_requested_videos(runs, tmp_path):
    for view in (
        vi.explore(runs.scan),
        vi.explore(runs.uncertainty),
        vi.explore(runs.uncertainty, view="mgw"),
    ):
        selection = view.video, view.frame
        text = view.save_html(tmp_path / "page.html", ["markup.mp4", "gone.mp4"]).read_text("utf-8")
        assert "markup.mp4" in text
        assert not any(private in text for private in ("late.mp4", str(runs.directory), MARKUP))
        assert (view.video, view.frame) == selection


def test_save_html_enforces_limits_and_keeps_other_files(runs, tmp_path, monkeypatch):
    view, notes_path = vi.explore(runs.scan), tmp_path / "notes.html"
    notes_path.write_text("mine")
    with pytest.raises(vi.InputError, match="not a saved view"):
        view.save_html(notes_path)
    for limit, message in (("MAX_BYTES", "would exceed"), ("MAX_FRAMES", "at most 150 frames")):
        monkeypatch.setattr(html_export, limit, 150)
        with pytest.raises(vi.InputError, match=message):
            view.save_html(tmp_path / "page.html", ["early.mp4", "late.mp4"])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
