"""The stopping rule and scene or motion, through their commands and notebooks."""

import io

import pandas as pd
import pytest

import vidinterp as vi
from tests.helpers.commands import run_command
from tests.helpers.prefix_tables import create_random_prefixes, write_probes, write_scan
from tests.helpers.scanning import write_dataset
from vidinterp.finterp.plots import plot_stopping

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A scan that is too small and has no probes, and one with probes and 30 test videos."""
    directory = tmp_path_factory.mktemp("runs")
    table = create_random_prefixes(32).assign(split=["train"] * 10 + ["test"] * 150)
    small = write_scan(directory / "small", create_random_prefixes(3))
    return [small.path, write_probes(write_scan(directory / "full", table)).path]


def test_stop_applies_saved_rule(runs, tmp_path):
    rule, path = vi.calibrate_stopping(runs[1], 0.4), tmp_path / "rule.json"
    stdout = run_command("stop", runs[1], "--risk", 0.4, "--out", path)
    assert stdout.startswith(f"{rule}\n\nTuned on 15 videos, tested on 15")
    assert "Fixed fraction" in stdout
    stops = pd.read_csv(io.StringIO(run_command("stop", runs[0], "--rule", path)))
    assert stops.equals(rule.apply(runs[0]))
    with pytest.raises(vi.InputError, match="needs 59 videos"):
        run_command("stop", runs[1])
    with pytest.raises(vi.InputError, match=r"--rule .* --risk"):
        run_command("stop", runs[1], "--rule", path, "--risk", 0.01)


def test_metrics_prints_probes_of_scan(tmp_path):
    out, model = tmp_path / "run", "tests.helpers.scanning:create_classifier"
    run_command(
        "scan", write_dataset(tmp_path, 2), "--out", out, "--model", model, "--steps", 1, "--probes"
    )
    assert "2 videos" in run_command("metrics", out, "--probes")
    classes = pd.read_csv(io.StringIO(run_command("metrics", out, "--probes", "--csv")))
    pd.testing.assert_frame_equal(classes, vi.scene_or_motion(out).classes)


def test_stopping_notebook_uses_lowest_feasible_risk(run_notebook, runs):
    outputs = run_notebook("stopping", runs=runs)
    assert outputs["notes"][0].startswith("small gives no comparison")
    assert outputs["finterp-stopping-2"].numbers.equals(vi.compare_stopping(runs[1], 0.2))


def test_scene_notebook_names_run_without_probes(run_notebook, runs):
    outputs = run_notebook("scene", runs=runs)
    (note,) = outputs["notes"]
    assert note.startswith("small has no probes")
    assert outputs["finterp-scene-or-motion-2-classes"].numbers["videos"].sum() == 30


def test_plots_show_table_values(runs):
    result, methods = vi.scene_or_motion(runs[1]), vi.compare_stopping(runs[1], 0.2)
    panel = result.plot().chart.panels[1]
    plotted = [panel.x[0], panel.y[0], panel.bounds[0][0], panel.x_bounds[0][1]]
    names = ["optimal_x", "repeated", "repeated_low", "optimal_x_high"]
    classes = result.classes.sort_values("optimal_x")
    assert list(panel.point_names[0]) == classes["label"].tolist()
    assert [list(values) for values in plotted] == [classes[name].tolist() for name in names]
    panel = plot_stopping(methods).chart.panels[1]
    plotted = [*panel.y[2], *panel.bounds[2].ravel()]
    assert plotted == methods.filter(like="earliness").iloc[2].tolist()


def test_metrics_groups_by_column_of_table_without_gradients(tmp_path):
    table = create_random_prefixes(4).assign(subject=["007"] * 5 + ["=1+1"] * 15)
    table.drop(columns="grad_norm").to_csv(path := tmp_path / "table.csv", index=False)
    stdout = run_command("metrics", path, "--by", "subject")
    assert stdout.startswith("Finterp: table.csv, time_only")
    assert {tuple(line.split()[:2]) for line in stdout.splitlines()[-2:]} == {
        ("007", "1"),
        ("=1+1", "3"),
    }
    lines = run_command("metrics", path, "--by", "subject", "--csv").splitlines()
    assert [line.split(",")[0] for line in lines] == ["subject", *["007"] * 5, *["'=1+1"] * 5]
    with pytest.raises(vi.InputError, match="needs the column 'grad_norm'"):
        run_command("metrics", path, "--cost", "black_scholes")
