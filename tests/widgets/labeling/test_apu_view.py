import json
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import vidinterp as vi
from tests.helpers.browser import wait_for_frame
from tests.helpers.dashboards import find_series
from tests.helpers.serving import start_server


@pytest.mark.slow
def test_curves_before_pick_equal_its_score(runs):
    view = vi.explore(runs.uncertainty)
    view.lam, view.budget = 0.7, 30
    for pick in view.picks.itertuples():
        view.pick = pick.rank
        assert (view.video, view.frame) == (pick.video, pick.frame)
        assert find_series(view, "Before this pick")["y"][pick.frame] == pytest.approx(
            pick.score, abs=1e-4
        )
        assert find_series(view, "Distance D")["y"][pick.frame] == 0
    chart_scores = view.summary["charts"][0]["series"][0]["y"]
    np.testing.assert_allclose(chart_scores, view.picks["score"], atol=1e-4)
    view.budget = 0
    assert (view.pick, view.table["total"]) == (0, 0)


def test_saved_picks_show_until_setting_changes(runs):
    picks = pd.DataFrame({"rank": [2, 1], "video": ["early.mp4", "markup.mp4"], "frame": [3, 77]})
    view = vi.explore(runs.uncertainty, picks=picks)
    assert (view.strategy, view.video, view.frame) == ("given", "markup.mp4", 77)
    view.lam = 0.6
    assert (view.strategy, len(view.picks)) == ("apu", 2)
    assert find_series(view, "Saved picks")["x"] == [77]
    with pytest.raises(vi.InputError, match="no frame 100"):
        vi.explore(runs.uncertainty, picks=picks.assign(frame=100))


@pytest.mark.slow
@pytest.mark.parametrize("lam", [0, 0.5, 0.83, 1])
def test_view_infers_lambda_of_saved_picks(runs, lam):
    picks = vi.select(runs.uncertainty, None, 30, lam=lam).round(4)
    view = vi.explore(runs.uncertainty, picks=picks)
    assert (view.strategy, view.lam, view.summary["note"]) == ("given", lam, "")
    chart_scores = view.summary["charts"][0]["series"][0]["y"]
    np.testing.assert_allclose(chart_scores, picks["score"], atol=2e-4)
    view.lam, view.budget = 0.4, "20%"
    view.strategy = "given"
    assert (view.lam, view.budget, view.summary["note"]) == (lam, 30, "")
    assert view.cards[0]["bars"][0]["text"] == view.table["rows"][view.pick - 1][-1]


@pytest.mark.slow
def test_card_shows_score_of_each_strategy(runs):
    view = vi.explore(runs.uncertainty)
    view.compare = False
    for strategy in ("uncertainty", "videos", "random"):
        view.strategy, view.pick = strategy, 3
        score = vi.select(runs.uncertainty, None, "5%", strategy)["score"][2]
        assert view.cards[0]["bars"][0]["text"] == f"{score:.2f}".replace("nan", "–")
        assert view.lanes[0]["series"][0]["name"] == "APU's score"


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["random", "entropy"])
def test_view_notes_scores_of_other_strategy(runs, strategy):
    view = vi.explore(runs.uncertainty, picks=vi.select(runs.uncertainty, None, 9, strategy))
    assert "not have APU's scores" in view.summary["note"]


@pytest.mark.slow
def test_served_pages_show_stored_settings_in_short_window(page, runs, tmp_path):
    header_path = shutil.copytree(runs.uncertainty.path, tmp_path / "run") / "run.json"
    header = json.loads(header_path.read_text())
    header["info"]["training"] = {"sigma": "3.0"}
    header_path.write_text(json.dumps(header))
    picks = vi.select(runs.uncertainty, None, 12, lam=0.8)
    picks.to_csv(tmp_path / "picks.csv", index=False)
    page.set_viewport_size({"width": 1366, "height": 625})
    with start_server(tmp_path / "run", "--picks", tmp_path / "picks.csv") as server:
        page.goto(server.get_url("apu"))
        expect(page.locator("[data-thin]:not([data-pending])")).to_have_count(9)
        assert page.locator(".vi-frame").bounding_box()["height"] >= 280
        assert page.locator(".vi-inspector").evaluate("e => e.scrollHeight <= e.clientHeight")

        budget, row = (
            page.locator(".vi-run-controls .vi-text input"),
            page.locator('[data-index="3"]'),
        )
        budget.fill("37")
        budget.press("Enter")
        expect(page.locator(".vi-table-count")).to_contain_text("37 picks")
        page.get_by_role("slider", name="λ").press("Home")
        page.get_by_label("Strategy").select_option("Saved picks")
        expect(budget).to_have_value("12")
        row.click()
        expect(page.locator(".vi-inspector h3")).to_have_text("Pick 4 of 12")
        expect(page.locator(".vi-bar").first).to_contain_text(f"0.2 D{picks['score'][3]:.2f}")
        page.keyboard.press("End")
        wait_for_frame(page, 99)
        row.click()
        wait_for_frame(page, picks["frame"][3])

        page.goto(server.get_url("mgw") + "&frame=13")
        expect(page.locator('[data-lane="weight"] .vi-value').first).to_have_text("0.61")
