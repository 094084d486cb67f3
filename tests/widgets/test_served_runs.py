"""The pages that a served kernel builds, without a server or a browser."""

import json

import pytest

from tests.helpers.dashboards import get_statistics
from tests.helpers.prefix_tables import create_random_prefixes
from tests.helpers.small_runs import create_scan_run, create_true_tracks
from vidinterp.finterp.table_runs import create_table_run
from vidinterp.widgets import pages
from vidinterp.widgets.inputs import SERVE_VARIABLE, validate_input_paths


@pytest.fixture
def set_served(monkeypatch):
    def set_served(*paths, query="", **files):
        options = validate_input_paths(list(paths), **files)
        monkeypatch.setenv(SERVE_VARIABLE, json.dumps({"runs": [*map(str, paths)], **options}))
        monkeypatch.setenv("QUERY_STRING", query)

    return set_served


def test_prepared_page_opens_at_address(runs, set_served, monkeypatch):
    set_served(runs.scan.path, runs.uncertainty.path, query="run=1&video=late.mp4&frame=9&sigma=2")
    for index in range(8):
        pages.prepare_page(index, "apu", "run=1")
    assert list(pages._prepared_pages) == [("apu", 1), ("home", 0), ("mgw", 1), ("finterp", 0)]
    monkeypatch.delattr(pages, "create_dashboard")
    page = pages.create_page("mgw")
    assert (page.video, page.frame, page.sigma) == ("late.mp4", 9, 2)
    assert not pages._prepared_pages


@pytest.mark.slow
def test_prepared_page_is_rebuilt_when_run_gains_videos(runs, set_served, tmp_path):
    set_served(create_scan_run(tmp_path / "scan", runs.videos[:2]).path)
    pages.prepare_page(0, "finterp", "")
    create_scan_run(tmp_path / "scan", runs.videos[:3])
    assert pages.create_page("finterp").table["total"] == 3


def test_prepared_page_is_rebuilt_when_labels_change(runs, set_served, tmp_path):
    tracks, labels_path = create_true_tracks(runs.videos[:1]), tmp_path / "labels.csv"
    tracks[:2].to_csv(labels_path, index=False)
    runs.videos[:1].to_csv(tmp_path / "videos.csv", index=False)
    set_served(tmp_path / "videos.csv", labels=labels_path)
    pages.prepare_page(0, "mgw", "")
    assert list(pages._prepared_pages) == [("mgw", 0)]
    tracks[:3].to_csv(labels_path, index=False)
    assert get_statistics(pages.create_page("mgw"))["Labelled frames"] == "3 of 100"


def test_page_is_discarded_when_labels_change_while_it_is_prepared(
    runs, set_served, tmp_path, monkeypatch
):
    labels_path, create_dashboard = tmp_path / "labels.csv", pages.create_dashboard

    def create_after_edit(*args, **kwargs):
        create_true_tracks(runs.videos[:1])[:3].to_csv(labels_path, index=False)
        return create_dashboard(*args, **kwargs)

    set_served(runs.uncertainty.path, annotate=labels_path)
    monkeypatch.setattr(pages, "create_dashboard", create_after_edit)
    pages.prepare_page(0, "mgw", "")
    assert labels_path.exists()
    assert not pages._prepared_pages


def test_hierarchy_of_other_classes_is_ignored_with_warning(runs, set_served, tmp_path, caplog):
    diving, driving = (
        create_table_run(create_random_prefixes(4).assign(label=name, predicted=name)).path
        for name in ("diving", "driving")  # The second looks like a misspelling.
    )
    (hierarchy := tmp_path / "groups.csv").write_text("label,group\ndiving,sports\n")
    for index, expected in enumerate([False, True, False]):
        set_served(runs.scan.path, diving, driving, query=f"run={index}", hierarchy=hierarchy)
        assert pages.create_page("finterp").use_hierarchy is expected
    assert f"--hierarchy does not apply to {driving}" in caplog.text


def test_landing_page_distinguishes_directories_of_same_name(runs, set_served, tmp_path):
    set_served(*(create_scan_run(tmp_path / name / "run", runs.videos[:1]).path for name in "ab"))
    assert [card["name"] for card in pages.create_page("home").page["runs"]] == ["a/run", "b/run"]
    assert pages.create_page("finterp").page["title"] == "a/run"
