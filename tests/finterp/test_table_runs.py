import numpy as np
import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.commands import run_command
from tests.helpers.scanning import CLASSES, write_dataset
from vidinterp.finterp.table_runs import create_table_run, is_prefix_table


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("videos"), np.random.default_rng(0)
    videos = vi.read_manifest(write_dataset(directory))
    logits, norms = rng.normal(0, 2, (4, 5, 3)), rng.lognormal(size=(2, 4, 5))
    return vi.import_logits(logits, videos, CLASSES, directory / "run", *norms)


def test_table_run_has_metrics_and_columns_of_its_table(run, tmp_path):
    table = run.prefixes.assign(camera=np.repeat([*"aabb"], 5), split="test")
    table["predicted"] = table["predicted"].str.title()
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "x3d.csv", index=False)
    table_run = create_table_run(tmp_path / "x3d.csv")
    assert (table_run.path.name, table_run.classes) == ("x3d", CLASSES)
    assert table_run.videos.sort_values("video")["camera"].tolist() == [*"aabb"]
    pd.testing.assert_frame_equal(vi.analyze(table_run).curves, vi.analyze(table).curves)
    with pytest.raises(vi.InputError, match="no logits"):
        table_run.logits("0.mp4")


def test_is_prefix_table_rejects_other_sources(run):
    manifest_path = run.path.parent / "manifest.csv"
    sources = [run, run.path, run.videos, manifest_path, run.videos["path"][0], "missing.csv"]
    assert not any(map(is_prefix_table, sources))
    assert is_prefix_table(run.prefixes.rename(columns=str.upper))


@pytest.mark.slow
@pytest.mark.parametrize("dropped", [[], ["last_frame", "grad_norm", "grad_norm_predicted"]])
def test_explore_shows_tables_with_their_videos(run, dropped):
    table = run.prefixes.drop(columns=dropped)
    hierarchy = {"run": "fast", "wave": "fast", "swim": "fast"}  # No row has the last class.
    view = vi.explore(table, videos=run.path.parent, hierarchy=hierarchy)
    assert view.analysis.summary.equals(vi.analyze(table, hierarchy).summary)
    view.video = "1.mp4"
    assert len(view.frame_source.video) == 13
    comparison_view = vi.explore([run, table, table])
    assert [*comparison_view.comparison.analyses] == ["run", "table #2"]
    comparison_view.other = "table #3"
    assert [*comparison_view.comparison.analyses] == ["run", "table #3"]


@pytest.mark.slow
def test_report_takes_table(run, tmp_path):
    run.prefixes.to_csv(tmp_path / "x3d.csv", index=False)
    run_command(
        "report", tmp_path / "x3d.csv", "--out", tmp_path / "out", "--notebook", "finterp-1-"
    )
    assert "x3d" in (tmp_path / "out/index.html").read_text("utf-8")
