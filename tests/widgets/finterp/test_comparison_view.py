"""The summary panels of scans, from Python and in a saved page."""

import json

import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.prefix_tables import create_random_prefixes, write_scan
from vidinterp.widgets import pages

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    directory, table = tmp_path_factory.mktemp("scans"), create_random_prefixes(44)
    table = table.assign(split=["train"] * 20 + ["test"] * 200).replace("yoga", MARKUP)
    tables = {"a": table, "b": table.assign(predicted=table["label"])[:-5]}
    tables["disjoint"] = table[:5].assign(video="other")
    classes = table["label"].unique()
    return [write_scan(directory / name, rows, classes).path for name, rows in tables.items()]


@pytest.mark.slow
def test_finterp_panels_show_intervals_and_feasible_risk(scans):
    view = vi.explore(scans[0])
    curve, expected = view.summary["charts"][0]["series"][0], vi.analyze(scans[0], split="test")
    assert curve["low"] == pytest.approx([*expected.curves["x_accuracy_low"]], abs=1e-4)
    view.panel = "stopping"
    table = vi.compare_stopping(scans[0], risk=0.1)
    cells = [row[0] for _, row in view.summary["forest"]["rows"]]
    assert [cell["text"] for cell in cells] == [f"{accuracy:.1%}" for accuracy in table["accuracy"]]
    view.risk = 0.05
    assert "59" in view.summary["verdict"]
    view.panel = "scene"
    assert "--probes" in view.summary["verdict"]


def test_finterp_view_opens_on_non_training_split(tmp_path):
    table = create_random_prefixes(2).assign(split=["train"] * 5 + ["val"] * 5)
    assert vi.explore(write_scan(tmp_path / "run", table)).split == "val"


@pytest.mark.slow
def test_explore_compares_several_scans(scans):
    view = vi.explore({"old": scans[0], "new": scans[1], "again": scans[0]})
    expected = vi.compare(scans[:2], split="test")
    assert view.summary["stats"][2]["text"] == f"{100 * expected.summary['difference'][0]:+.1f}"
    assert "new is more accurate than old" in view.summary["verdict"]
    assert [row[0] for row in view.table["rows"]] == expected.videos["video"].tolist()
    view.other, view.panel, view.split = "again", "classes", "train"
    assert {row[0]["text"] for _, row in view.summary["forest"]["rows"]} == {"+0.0"}
    assert sorted(row[0] for row in view.table["rows"]) == ["v0.mp4", "v1.mp4", "v2.mp4", "v3.mp4"]
    view.split = "test"
    view._on_class(MARKUP)
    assert {row[1] for row in view.table["rows"]} == {MARKUP}
    json.dumps(view.get_state(), allow_nan=False)


@pytest.mark.slow
def test_third_scan_affects_only_its_own_comparison(scans, tmp_path):
    # It has fewer videos and steps, one split and no gradient norms.
    pilot = vi.open_run(scans[0]).prefixes.query("split == 'train' and x in (0.4, 1)")
    pilot = pilot.assign(grad_norm=np.nan, grad_norm_predicted=np.nan)
    view = vi.explore({"a": scans[0], "b": scans[1], "pilot": pilot})
    expected = vi.compare(scans[:2], split="test").summary
    pd.testing.assert_frame_equal(view.comparison.summary, expected)

    view.search, view.other = "matches no video", "pilot"
    assert (view.cost, view.split, view.table["unfiltered"]) == ("time_only", None, 4)
    assert view.video in set(pilot["video"])
    with pytest.raises(vi.InputError, match=r"a and pilot .* 'v9\.mp4'"):
        view.video = "v9.mp4"
    view.other = "b"
    pd.testing.assert_frame_equal(view.comparison.summary, expected)


@pytest.mark.slow
def test_scan_that_cannot_be_paired_raises_only_when_chosen(scans):
    view = vi.explore([scans[0], scans[2], scans[1]])
    with pytest.raises(vi.InputError, match="no video in common"):
        view.other = "disjoint"
    assert (view.other, list(view.comparison.analyses)) == ("b", ["a", "b"])
    with pytest.raises(vi.InputError, match="no video in common"):
        vi.explore([scans[0], scans[2]])
    with pytest.raises(vi.InputError, match="two runs or more, got 1"):
        vi.explore(scans[:1])


@pytest.mark.slow
def test_comparison_is_served_only_for_shared_videos(scans, monkeypatch):
    monkeypatch.setenv("VIDINTERP_SERVE", json.dumps({"runs": [*map(str, scans)]}))
    assert [len(card["links"]) for card in pages.create_page("home").page["runs"]] == [2, 2, 1]
    monkeypatch.setenv("QUERY_STRING", "run=1")
    assert pages.create_page("compare").page["title"] == "a against b"


def test_saved_comparison_escapes_names(scans, page, tmp_path):
    view = vi.explore({MARKUP: scans[0], "b": scans[1]})
    for panel, selector in {"overall": ".vi-verdict", "classes": ".vi-forest"}.items():
        view.panel = panel
        page.goto(view.save_html(tmp_path / f"{panel}.html").as_uri())
        assert MARKUP in page.locator(selector).text_content()
