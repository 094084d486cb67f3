import shutil
import threading

import numpy as np
import pytest
from playwright.sync_api import expect

import vidinterp as vi
from tests.helpers.browser import locate_frame, wait_for_frame
from tests.helpers.dashboards import find_series
from tests.helpers.serving import start_server
from tests.helpers.small_runs import FRAME_COUNT, create_true_tracks
from vidinterp.annotations.mask_png import save_mask
from vidinterp.annotations.masks import read_masks
from vidinterp.widgets.labeling import mask_scene
from vidinterp.widgets.labeling.propagated_targets import CHECKPOINT_VARIABLE


@pytest.fixture(scope="module")
def masks(runs, tmp_path_factory):
    """Two objects: the left half's upper quarter, and the right half's lower one."""
    directory, video = tmp_path_factory.mktemp("masks"), vi.Video(runs.videos["path"][1])
    mask = np.zeros((video.height, video.width), np.uint8)
    mask[: video.height // 4, : video.width // 2] = 1
    mask[-video.height // 4 :, video.width // 2 :] = 2
    for name, frame in [("drawn", 10), ("true", 10), ("true", 11)]:
        save_mask(mask if frame == 10 else 0 * mask + 3, directory / name / "late" / f"{frame}.png")
    return directory


def get_layer_names(view):
    return [layer["name"] for layer in view.boxes]


def wait_for_masks(view):
    """Wait for the interpolated masks, and refresh the view as the browser would."""
    view._get_targets(view.frame_source, wait=True)
    view._on_refresh()
    return view


@pytest.mark.slow
def test_mgw_view_shows_drawn_masks_while_interpolating(runs, masks, monkeypatch):
    proceed, trace_masks = threading.Event(), mask_scene._trace_masks

    def trace_after_event(video, drawn_masks, true_masks, iterate_masks):
        assert iterate_masks.args[-1] is drawn_masks or proceed.wait(20)  # Only previews pass.
        return trace_masks(video, drawn_masks, true_masks, iterate_masks)

    monkeypatch.setattr(mask_scene, "_trace_masks", trace_after_event)
    view = vi.explore(runs.videos, labels=masks / "drawn", truth=masks / "true")
    view.toggle(11)
    assert get_layer_names(view) == ["Drawn"]
    assert view.caption["badges"][0]["pending"]
    assert set(view.lanes[2]["series"][0]["y"]) == {None}
    proceed.set()
    assert get_layer_names(wait_for_masks(view)) == ["Truth", "Drawn", "Interpolated"]
    assert view.lanes[2]["series"][0]["y"][9:13] == [None, 0, 0, None]


@pytest.mark.slow
def test_mgw_view_shows_confidence_of_masks(runs, masks, sam2_checkpoint, monkeypatch):
    monkeypatch.setenv(CHECKPOINT_VARIABLE, str(sam2_checkpoint))
    segment = runs.videos[1:2].assign(start=0, end=0.5)
    view = vi.explore(segment, labels=read_masks(masks / "drawn", runs.videos))
    view.propagate = True
    confidence = find_series(wait_for_masks(view), "SAM 2's confidence")["y"]
    view.close()
    assert (len(confidence), confidence[10]) == (12, 1)
    assert min(confidence) < 1


def test_served_page_refreshes_masks_after_opening_and_editing(page, runs, masks):
    with start_server(runs.uncertainty.path, "--labels", masks / "drawn") as server:
        page.goto(server.get_url("mgw", run=0))
        wait_for_frame(page, 0)
        expect(page.locator('.vi-mask[data-layer="Interpolated"]')).to_have_count(2)
        page.mouse.click(*locate_frame(page, 50, FRAME_COUNT, '[data-lane="labels"]'))
        expect(page.locator('.vi-mask[data-layer="Drawn"]')).to_have_count(2)
        page.keyboard.press("ArrowRight")
        expect(page.locator('.vi-mask[data-layer="Interpolated"]')).to_have_count(2)
        expect(page.get_by_text("Following the motion")).to_have_count(0)


def test_saved_page_outlines_each_object(page, runs, masks, tmp_path):
    view = vi.explore(runs.uncertainty, labels=masks / "drawn", truth=masks / "true")
    page.goto(view.save_html(tmp_path / "apu.html", "late.mp4").as_uri())
    for frame, layers in [(10, "Truth Truth Drawn Drawn"), (11, "Truth Interpolated Interpolated")]:
        page.get_by_label("Go to frame").fill(str(frame))
        page.keyboard.press("Enter")
        wait_for_frame(page, frame)
        layer_names = page.locator(".vi-mask").evaluate_all("all => all.map(e => e.dataset.layer)")
        assert layer_names == layers.split()
        expect(page.locator(".vi-mask span")).to_have_text(["1", "2"])
    page.keyboard.press("ArrowLeft")
    wait_for_frame(page, 10)
    screen = page.locator(".vi-screen").bounding_box()
    box = page.locator(".vi-mask path").last.evaluate("e => e.getBoundingClientRect().toJSON()")
    x, y = (box["x"] - screen["x"]) / screen["width"], (box["y"] - screen["y"]) / screen["height"]
    assert (x, y) == pytest.approx((0.5, 0.75), abs=0.02)


@pytest.mark.slow
def test_mgw_view_edits_stored_masks(runs, masks, tmp_path):
    run = vi.open_run(shutil.copytree(runs.uncertainty.path, tmp_path / "run"))
    run.save_tables(labels=read_masks(masks / "drawn", runs.videos))
    # The run's truth is boxes, which say nothing about masks.
    assert get_layer_names(wait_for_masks(vi.explore(run, view="mgw"))) == ["Drawn", "Interpolated"]
    with pytest.raises(vi.InputError, match="both be masks"):
        vi.explore(run, truth=create_true_tracks(runs.videos))

    view = vi.explore(run, view="mgw", truth=masks / "true")
    assert wait_for_masks(view).lanes[2]["series"][0]["y"][9:13] == [None, 0, 1, None]
    view.toggle(11)
    view.toggle(50)
    drawn = wait_for_masks(view).boxes[1]["masks"]
    assert [(m["start"], len(m["outlines"])) for m in drawn] == [(10, 2), (11, 1), (50, 1)]


def test_damaged_mask_error_omits_directory(runs, tmp_path):
    (tmp_path / "late").mkdir()
    (tmp_path / "late/3.png").write_text("damaged")
    [badge] = wait_for_masks(vi.explore(runs.videos, labels=tmp_path)).caption["badges"]
    assert badge["text"].startswith("3.png cannot be read")
    assert str(tmp_path) not in badge["text"]
