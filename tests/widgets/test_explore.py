"""Opening dashboards, and resolving their inputs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vidinterp as vi
from tests.helpers.dashboards import find_series
from tests.helpers.numbered_videos import write_numbered_video
from tests.helpers.small_runs import (
    create_true_tracks,
)
from vidinterp.widgets import pages


def test_explore_selects_view_by_source(runs):
    tracks = create_true_tracks(runs.videos)
    views = {
        "finterp": vi.explore(runs.scan.path),
        "apu": vi.explore(runs.uncertainty),
        "mgw": vi.explore(runs.videos, labels=tracks[::30]),
    }
    for name, view in views.items():
        assert (view.page["view"], view.clip["frames"]) == (name, 100)
        json.dumps(view.get_state(), allow_nan=False)
    with pytest.raises(vi.InputError, match="no view 'apu'"):
        vi.explore(runs.scan, view="apu")
    with pytest.raises(vi.InputError, match="no labels"):
        vi.explore(runs.videos)
    with pytest.raises(vi.InputError, match="no row for any of these videos"):
        vi.explore(runs.videos, labels=tracks.assign(video="other.mp4")[:1])


@pytest.mark.slow
def test_explore_imports_neither_torch_nor_plotly(runs):
    code = f"""
import sys, vidinterp as vi
vi.explore({str(runs.scan.path)!r})
for view in ("apu", "mgw"):
    vi.explore({str(runs.uncertainty.path)!r}, view=view)
sys.exit(bool({{"torch", "plotly"}} & sys.modules.keys()))"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_explore_relocates_videos_and_detects_changed_ones(runs, tmp_path):
    shutil.copy(runs.videos["path"][0], tmp_path / "gone.mp4")
    write_numbered_video(tmp_path / "late.mp4", 30)
    view = vi.explore(runs.scan, videos=tmp_path)
    view.video = "gone.mp4"
    assert view.clip["playable"]
    view.video = "late.mp4"
    assert not view.clip["playable"]
    assert "has 30 frames" in view.clip["notice"]
    assert len(find_series(view, "Price")["y"]) == 10


@pytest.mark.slow
def test_create_page_ignores_files_of_other_run(runs, tmp_path, monkeypatch):
    other_path = tmp_path / "other.csv"
    other_path.write_text("video,path,frame,x1,y1,x2,y2\nother,other.mp4,0,0,0,9,9\n")
    files = dict.fromkeys(["videos", "labels", "picks", "truth"], str(other_path))
    directories = [str(runs.scan.path), str(runs.uncertainty.path)]
    monkeypatch.setenv("VIDINTERP_SERVE", json.dumps({"runs": directories, **files}))
    for view, index in (("finterp", 0), ("apu", 1), ("mgw", 1)):
        monkeypatch.setenv("QUERY_STRING", f"run={index}")
        page = pages.create_page(view)
        assert page.page["view"] == view
        assert page.lanes


def test_dashboard_notebooks_have_no_outputs():
    notebooks = sorted(Path(__file__).parents[2].glob("dashboards/*.ipynb"))
    assert [file.stem for file in notebooks] == ["apu", "compare", "finterp", "home", "mgw"]
    for file in notebooks:
        assert not any(cell["outputs"] for cell in json.loads(file.read_bytes())["cells"])
