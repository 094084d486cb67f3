"""The Finterp notebooks, on kinds of run that the demo lacks. The demo's test executes them all."""

import json
import sys
from functools import partial

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from tests.helpers.prefix_tables import CLASSES, create_random_prefixes, write_scan
from tests.helpers.scanning import create_classifier, write_dataset
from vidinterp.apps.notebook import Page, find
from vidinterp.plotting.style import PALETTE
from vidinterp.utils.files import get_resource_directory
from vidinterp.utils.formatting import format_estimate_columns

pytestmark = pytest.mark.slow

NOTEBOOKS = get_resource_directory("notebooks")
PLOTLY = "application/vnd.plotly.v1+json"
DANCES = {"belly dancing": "dance", "breakdancing": "dance"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A plain run with no labels, and one with two splits and a hierarchy."""
    directory = tmp_path_factory.mktemp("runs")
    plain = write_scan(
        directory / "plain", create_random_prefixes(steps=4, seed=1).assign(labelled=False)
    )
    full = write_scan(
        directory / "full", create_random_prefixes(30).assign(split=["train"] * 50 + ["test"] * 100)
    )
    full.save_tables(hierarchy=pd.DataFrame(DANCES.items(), columns=["label", "group"]))
    return [plain.path, full.path]


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_opens_with_question_and_has_no_outputs(path):
    cells = nbformat.read(path, 4).cells
    assert cells[0].source.splitlines()[0].endswith("?")
    assert not any(cell.get("outputs") for cell in cells)
    assert sum("parameters" in cell.metadata.get("tags", []) for cell in cells) == 1


def test_papermill_finds_demo_without_importing_torch(tmp_path, monkeypatch):
    for directory in ("notebooks", "demo/runs", "kernels/ours"):
        (tmp_path / directory).mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "ours", "language": "python"}
    (tmp_path / "kernels/ours/kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    table = create_random_prefixes()
    write_scan(tmp_path / "demo/runs/finterp", table)
    notebook = nbformat.read(NOTEBOOKS / "finterp-1-scanning.ipynb", 4)
    notebook.cells.append(
        nbformat.v4.new_code_cell("import sys; assert 'torch' not in sys.modules")
    )

    executed = papermill.execute_notebook(
        notebook, None, kernel_name="ours", cwd=tmp_path / "notebooks"
    )
    outputs = [out.get("data", {}) for cell in executed.cells for out in cell.get("outputs", [])]
    (figure,) = [data for data in outputs if PLOTLY in data]
    assert figure[PLOTLY]["data"][0]["y"] == pytest.approx(table.groupby("x")["p_label"].mean())
    assert "<svg" in figure["image/svg+xml"]
    assert not any((tmp_path / "notebooks").iterdir())


def test_scanning_notebook_scans_when_requested(run_notebook, tmp_path):
    videos = write_dataset(tmp_path, 3)
    outputs = run_notebook(
        "scanning",
        videos=videos,
        scan_to=tmp_path / "new",
        model="tests.helpers.scanning:create_classifier",
    )
    assert outputs["finterp-runs"][["Run", "Scanned"]].to_numpy().tolist() == [["new", 3]]


def test_metrics_notebook_overlays_held_out_splits(run_notebook, runs):
    outputs = run_notebook("metrics", runs=runs)
    lines = outputs["finterp-figure-01-x-accuracy"].data[:2]
    assert [line.name for line in lines] == ["plain, agreement (n = 12)", "full, test (n = 20)"]
    test = vi.open_run(runs[1]).prefixes.query("split == 'test'")
    is_correct = (test["label"] == test["predicted"]).groupby(test["x"]).mean()
    assert lines[1].y == pytest.approx(is_correct.tolist())
    table = outputs["finterp-table-1-future-correctness"].set_index("Run")
    assert table["Source"].tolist() == ["ours"] * 2 + ["the paper"] * 7
    assert table.loc["Kinetics set 1", "Future correctness"] == 0.7683
    assert set(outputs["finterp-curves"]["Run"]) == {"plain (agreement)", "full"}
    with pytest.raises(vi.InputError, match="full has no split 'all'"):
        run_notebook("metrics", runs=runs, split="all")


def test_metrics_notebook_labels_split_and_cost_beside_paper(run_notebook, runs):
    outputs = run_notebook("metrics", runs=runs[1], split="train", cost="spot")
    table = outputs["finterp-table-1-future-correctness"][["Source", "Split", "Cost"]]
    assert table.drop_duplicates().to_numpy().tolist() == [
        ["ours", "train", "spot"],
        ["the paper", "test", "black_scholes"],
    ]


def test_run_keeps_color_when_another_is_omitted(run_notebook, runs):
    for notebook, figure in {"hierarchy": "08-hierarchy", "training": "09-train"}.items():
        outputs = run_notebook(notebook, runs=runs)
        assert outputs[f"finterp-figure-{figure}"].data[0].marker.color == PALETTE[1]
        (note,) = outputs["notes"]
        assert "plain" in note
        assert "full" not in note
        single_run = run_notebook(notebook, runs=runs[0])
        assert single_run.pop("notes")
        assert not single_run, "neither a figure nor the paper's numbers without ours"


def test_dashed_lines_match_analyze(run_notebook, runs, tmp_path):
    full = runs[1]
    (tmp_path / "calm.csv").write_text("label,group\nyoga,calm\narchery,calm\n")
    (tmp_path / "dances.json").write_text(json.dumps(DANCES))
    files = [tmp_path / "dances.json", tmp_path / "calm.csv"]
    grouped = run_notebook("hierarchy", runs=full, hierarchies={"full": files})
    dashed = {
        "x_accuracy": [
            (grouped["finterp-figure-08-hierarchy"], {"hierarchy": DANCES}),
            (grouped["finterp-figure-08-hierarchy-2"], {"hierarchy": files[1]}),
            (run_notebook("training", runs=full)["finterp-figure-09-train"], {"split": "train"}),
        ],
        "bs_accuracy": [
            (run_notebook("ablations", runs=full)["finterp-figure-11-ablations"], {"cost": "spot"})
        ],
    }
    for metric, cases in dashed.items():
        for figure, options in cases:
            solid, other = figure.data[:2]
            assert other.line.dash == "dash"
            assert list(solid.y) == vi.analyze(full, split="test").curves[metric].tolist()
            assert (
                list(other.y)
                == vi.analyze(full, **{"split": "test"} | options).curves[metric].tolist()
            )
            assert solid.y != other.y
    assert dashed["x_accuracy"][2][0].data[0].name.startswith("full, test and train (n = 20")


def test_hierarchy_notebook_raises_on_unrelated_classes(run_notebook, runs):
    with pytest.raises(vi.InputError, match="hierarchy"):
        run_notebook("hierarchy", runs=runs, hierarchy={"knitting": "craft"})


def test_confidence_table_counts_videos_per_point(run_notebook, runs):
    table = run_notebook("confidence", runs=runs[1], split="train")["finterp-confidence"]
    rows = vi.analyze(runs[1], split="train").prefixes
    optimal_correct_counts = (rows["optimal"] & rows["correct"]).groupby(rows["x"]).sum()
    first_correct_x = rows[rows["correct"]].groupby("video")["x"].min()
    assert table["Videos optimal and correct"].tolist() == optimal_correct_counts.tolist()
    assert table["Videos first correct"].tolist() == [
        (first_correct_x == x).sum() for x in table["x"]
    ]


def test_videos_notebook_shows_frames_only_of_scanned_video(run_notebook, runs, tmp_path):
    def get_frame_images(**options):
        outputs = run_notebook("videos", runs=runs[1], examples=["v7.mp4"], **options)
        images = [image.get_array() for image in outputs["finterp-video-1"].axes[0].images]
        assert any("without frames" in note for note in outputs["notes"]) != bool(images)
        return images

    assert get_frame_images() == []
    moved = write_numbered_video(tmp_path / "v7.mp4", 15)
    np.testing.assert_array_equal(
        get_frame_images(videos=tmp_path), vi.Video(moved).frames([2, 5, 8, 11, 14])
    )
    write_numbered_video(moved, 20)
    assert get_frame_images(videos=tmp_path) == []
    with pytest.raises(vi.InputError, match="No run has the video 'v99'"):
        run_notebook("videos", runs=runs, examples="v99")


def test_videos_notebook_overlays_only_runs_with_same_video(run_notebook, tmp_path):
    table = create_random_prefixes(2)
    tables = {"a": table, "same": table, "other": table, "longer": table.assign(last_frame=40)}
    runs = [write_scan(tmp_path / n, t, files=n.replace("same", "a")) for n, t in tables.items()]
    figure = run_notebook("videos", runs=[run.path for run in runs], examples="v1.mp4")[
        "finterp-video-1"
    ]
    assert [text.get_text() for text in figure.legends[0].texts] == ["a", "same"]
    (tmp_path / "a-1.mp4").unlink()
    figure = run_notebook("videos", runs=[run.path for run in runs], examples="v1.mp4")[
        "finterp-video-1"
    ]
    assert [text.get_text() for text in figure.legends[0].texts] == ["a", "same", "other"]


def test_comparing_notebook_groups_runs_by_common_videos(run_notebook, runs, tmp_path):
    table = vi.open_run(runs[1]).prefixes
    worse = write_scan(tmp_path / "worse", table.assign(predicted="yoga")).path
    unrelated = write_scan(tmp_path / "apart", table[:10].assign(video="w" + table["video"])).path
    outputs = run_notebook("comparing", runs=[unrelated, worse, runs[1]], baseline="full")
    expected = vi.compare(runs[1], worse, split="test").summary
    pd.testing.assert_frame_equal(
        outputs["finterp-comparison-summary"].drop(columns="against"), expected
    )
    assert outputs["notes"][0].startswith("No comparison for apart.")
    first_videos = table[table["video"].isin(table.query("split == 'test'")["video"].unique()[:2])]
    pilot = write_scan(tmp_path / "pilot", first_videos).path
    summary = run_notebook("comparing", runs=[runs[1], worse, pilot])["finterp-comparison-summary"]
    pd.testing.assert_frame_equal(summary.query("run == 'worse'").drop(columns="against"), expected)
    incomparable = run_notebook("comparing", runs=runs)
    assert list(incomparable) == ["notes"]
    assert "no figures" in incomparable["notes"][-1], "a report fails if a figure has no note"


def test_classes_notebook_ranks_each_run(run_notebook, runs):
    outputs = run_notebook("classes", runs=runs)
    videos = vi.analyze(runs[1], split="test").videos.query("correct_at_end")
    expected = videos.groupby("label")["optimal_x"].mean().sort_values()
    ranking = outputs["finterp-class-ranking-2"].numbers.dropna(subset="mean_optimal_x")
    assert ranking["mean_optimal_x"].tolist() == pytest.approx(expected.tolist())
    assert outputs["finterp-class-heatmap"].chart.panels[0].value_label == "X-agreement"


def test_ablation_table_has_bounds_only_beside_their_values(run_notebook, runs):
    table = run_notebook("ablations", runs=runs[1])["finterp-ablations"]
    assert format_estimate_columns(table).columns.tolist() == [
        *("Run", "Split", "Cost", "Videos"),
        *("Cumulative Black-Scholes accuracy", "Mean optimal instant"),
    ]


@pytest.fixture(scope="module")
def imported_runs(tmp_path_factory):
    """Imported logits of six classes: without gradient norms, and with only the label's."""
    directory, rng = tmp_path_factory.mktemp("imported"), np.random.default_rng(0)
    classes = [*CLASSES, "zumba", "judo"]
    videos = pd.DataFrame({"video": [f"v{i}" for i in range(48)], "label": classes * 8})
    videos["split"] = ["train"] * 12 + ["test"] * 36
    logits = rng.normal(size=(48, 3, 6)) + 2 * np.eye(6)[np.arange(48) % 6, None]
    norms = {"logits": None, "norms": rng.lognormal(size=(48, 3))}
    runs = [vi.import_logits(logits, videos, classes, directory / n, norms[n]) for n in norms]
    for run in runs:
        run.save_tables(hierarchy=pd.DataFrame(DANCES.items(), columns=["label", "group"]))
    return [run.path for run in runs]


@pytest.mark.parametrize(
    ("notebook", "table_name"),
    [
        ("scanning", None),
        ("metrics", "summary"),
        ("confidence", "confidence"),
        ("hierarchy", "hierarchy"),
        ("training", "train"),
        ("videos", None),
        ("comparing", "comparison-summary"),
    ],
)
def test_notebook_names_time_only_without_gradients(
    run_notebook, imported_runs, notebook, table_name
):
    outputs = run_notebook(notebook, runs=imported_runs)
    if table_name is None:
        assert len(outputs) > 1
    else:
        assert outputs[f"finterp-{table_name}"].filter(regex="^[Cc]ost$").iloc[0, 0] == "time_only"


def test_notebooks_do_not_price_missing_gradients(run_notebook, imported_runs):
    outputs = run_notebook("ablations", runs=imported_runs[0])
    assert len(outputs.pop("notes")) == 4, "a report needs a note for each omitted output"
    assert not outputs
    assert set(run_notebook("ablations", runs=imported_runs)["finterp-ablations"]["Run"]) == {
        "norms"
    }
    with pytest.raises(vi.InputError, match="needs the column 'grad_norm'"):
        run_notebook("metrics", runs=imported_runs, cost="spot")


def test_find_disambiguates_names_and_rejects_numbers(tmp_path):
    directories = [tmp_path / name for name in ("a/run", "b/run", "b/other")]
    for directory in directories:
        directory.mkdir(parents=True)
    assert list(find([*directories, directories[0]])) == ["a/run", "b/run", "other"]
    with pytest.raises(vi.InputError, match="-r keeps"):
        find(123)


@pytest.mark.parametrize(
    ("name", "old", "new", "figure_name"),
    [
        ("2-metrics", '"predicted") ==', '"predicted") !=', "01-x-accuracy"),
        ("2-metrics", "compute_x_accuracy(correct[run])", "correct[run].std(0)", "01-x-accuracy"),
        ("2-metrics", "compute_log_price(t", "-compute_log_price(t", "05-optimal-frames"),
        ("3-confidence", "among=optimal & correct", "among=optimal", "06-07-confidence"),
        ("4-hierarchy", "same_class | same_group", "same_class | ~same_group", "08-hierarchy"),
        ("6-ablations", "np.log((1 + x) * g)", "np.log(g / x**3)", "11-ablations"),
    ],
)
def test_edited_cell_changes_figure_and_fails_final_check(
    runs, monkeypatch, name, old, new, figure_name
):
    figures = {}
    monkeypatch.setattr(Page, "figure", lambda _, key, plot, __: figures.update({key: plot}))
    notebook = nbformat.read(NOTEBOOKS / f"finterp-{name}.ipynb", 4)
    parameters, *cells, check = [cell.source for cell in notebook.cells if cell.cell_type == "code"]

    def execute_cells(sources):
        variables = {}
        for source in [parameters, f"runs = {str(runs[1])!r}", *sources]:
            exec(source, variables)
        return [line.y for line in figures[f"finterp-figure-{figure_name}"].data[:2]], variables

    original, variables = execute_cells(cells)
    exec(check, variables)
    edited, variables = execute_cells([source.replace(old, new) for source in cells])
    assert not all(map(partial(np.array_equal, equal_nan=True), original, edited))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        exec(check, variables)


def test_videos_notebook_computes_attribution_then_loads_it(run_notebook, tmp_path):
    run = vi.scan(create_classifier(), write_dataset(tmp_path, 2), tmp_path / "run", steps=2)
    assert "no attribution" in run_notebook("videos", runs=run.path)["notes"][-1]
    video, model = run.prefixes["video"].iloc[-1], "tests.helpers.scanning:create_classifier"
    computed = run_notebook("videos", runs=run.path, examples=[video], attribution_model=model)
    loaded = run_notebook("videos", runs=run.path)
    expected = vi.attribute(create_classifier(), run, video).frames
    assert expected["ablation"].abs().max() > 1e-4
    for outputs in (computed, loaded):
        pd.testing.assert_frame_equal(
            outputs["finterp-attribution-values"], expected, check_dtype=False, atol=1e-5
        )


def test_notebooks_show_each_runs_diagnostic_notes(run_notebook, runs, tmp_path):
    table = create_random_prefixes(40).assign(label="yoga", predicted="archery", p_predicted=0.9)
    scans = [runs[1], write_scan(tmp_path / "rotated", table).path]
    for notebook in ("scanning", "metrics"):
        (note,) = run_notebook(notebook, runs=scans)["notes"]
        assert note.startswith("rotated: Accuracy is 0%")
