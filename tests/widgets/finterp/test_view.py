import numpy as np
import pytest

import vidinterp as vi
from tests.helpers.dashboards import get_statistics, get_table_ids, send_action
from tests.helpers.prefix_tables import CLASSES, create_random_prefixes, write_probes, write_scan
from tests.helpers.small_runs import (
    MARKUP,
    create_scan_run,
)
from vidinterp.runs.training_marks import write_mark


def test_view_says_agreement_when_run_has_no_labels(runs, tmp_path):
    view = vi.explore(create_scan_run(tmp_path, runs.videos[:3].assign(label=None)))
    send_action(view, "point", key="x_accuracy", index=0)
    assert get_statistics(view)["Agreement"] == "100.0%"
    assert view.summary["charts"][0]["title"] == "X-agreement"
    assert view.cards[0]["badge"]["text"] == "Agrees"
    assert "Agrees at 10%" in [control["label"] for control in view.controls]


def test_point_filters_table_to_counted_videos(runs, tmp_path):
    view = vi.explore(
        create_scan_run(tmp_path, runs.videos[:3].assign(label=[None, "run", MARKUP]))
    )
    assert len(get_table_ids(view)) == 3
    send_action(view, "point", key="x_accuracy", index=4)
    assert (get_table_ids(view), view.video, view.frame) == (["markup.mp4"], "markup.mp4", 49)
    view.search = "("
    assert (get_table_ids(view), view.table["chosen"]) == ([], None)


def test_point_accepts_only_existing_points(runs):
    view = vi.explore(runs.scan)
    view.point = ["x_accuracy", 9]
    for point in (("x_accuracy", 10), ("x_accuracy", -1), ("accuracy", 0), "x_accuracy", 3):
        with pytest.raises(vi.InputError, match="point must be"):
            view.point = point
    assert view.point == ("x_accuracy", 9)


@pytest.mark.slow
def test_split_changes_video_when_no_row_matches(tmp_path):
    table = create_random_prefixes(2).assign(split=["train"] * 5 + ["test"] * 5)
    view = vi.explore(write_scan(tmp_path / "run", table))
    view.search, view.split = "matches no video", "train"
    assert (view.caption["title"], get_table_ids(view)) == ("v0.mp4", [])


@pytest.mark.slow
def test_stopping_and_scene_panels_follow_cost_and_hierarchy(tmp_path):
    prefixes = create_random_prefixes(44)
    run = write_probes(write_scan(tmp_path / "run", prefixes))
    view = vi.explore(run, hierarchy={"everything": list(CLASSES)})

    def read_columns():
        return {name: [c["text"] for c in cells] for name, cells in view.summary["forest"]["rows"]}

    # Every prediction is in the label's group.
    view.cost, view.risk, view.panel = "time_only", 0.2, "stopping"
    assert {cells[0] for cells in read_columns().values()} == {"100.0%"}
    view.panel = "scene"
    assert [cells[:3] for cells in read_columns().values()] == [["100.0%"] * 3] * len(CLASSES)

    view.use_hierarchy, view.panel = False, "stopping"
    methods = vi.compare_stopping(prefixes.assign(grad_norm=np.nan), risk=0.2).set_index("method")
    earliness = methods.at["Finterp, time_only", "earliness"]
    assert read_columns()["Finterp, time_only"][1] == f"{earliness:.1%}"

    view.cost, view.panel = "spot", "scene"
    videos = vi.analyze(prefixes, cost="spot").videos.query("correct_at_end")
    expected = videos.groupby("label")["optimal_x"].mean().map("{:.1%}".format).to_dict()
    assert {name: cells[-1] for name, cells in read_columns().items()} == expected


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["class order", "fine-tuned"])
def test_view_shows_diagnostics_above_numbers(tmp_path, cause):
    prefixes = create_random_prefixes(40)
    if cause == "class order":
        shifted = dict(zip(CLASSES, np.roll(CLASSES, 1), strict=True))
        prefixes = prefixes.assign(predicted=prefixes["label"].map(shifted), p_predicted=0.9)
    run = write_scan(tmp_path / "run", prefixes)
    for record in run.finished.values():
        write_mark(run.path, record.inputs, trained_on=cause == "fine-tuned")
    view = vi.explore(run.path)
    assert cause in view.summary["verdict"]
    view.risk, view.panel = 0.2, "stopping"
    assert cause in view.summary["verdict"]
    assert cause in vi.explore({"a": run.path, "b": run.path}).summary["verdict"]


def test_class_panel_ranks_classes_beside_their_accuracy(tmp_path):
    prefixes = create_random_prefixes(16)
    view = vi.explore(write_scan(tmp_path / "run", prefixes))
    view.panel, view.cost = "classes", "spot"
    ranking = vi.analyze(prefixes, cost="spot", by="label").ranking
    accuracy = (
        prefixes.eval("label == predicted").groupby([prefixes["label"], prefixes["x"]]).mean()
    )
    rows = view.summary["forest"]["rows"]
    assert [name for name, _ in rows] == ranking["label"].tolist()
    for (name, (heat, _, instant)), expected in zip(rows, ranking["mean_optimal_x"], strict=True):
        assert heat["heat"] == pytest.approx(accuracy[name].tolist(), abs=1e-3)
        assert instant["text"] == f"{expected:.1%}"


@pytest.mark.slow
def test_views_offer_only_time_only_without_gradients(tmp_path):
    prefixes = create_random_prefixes(6)
    full = write_scan(tmp_path / "full", prefixes)
    table = prefixes.drop(columns=["last_frame", "grad_norm", "grad_norm_predicted"])
    plain = write_scan(tmp_path / "plain", table.assign(grad_norm=np.nan))
    for view in (vi.explore(plain), vi.explore(table), vi.explore([plain, full])):
        assert view.cost == "time_only"
        assert "time_only" in view.summary["verdict"]
        assert len(view.lanes) == 3
        with pytest.raises(vi.InputError, match="cost must be one of 'time_only'"):
            view.cost = "spot"
