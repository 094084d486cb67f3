"""`analyze(by=)`, the x-accuracy AUC and top-5 accuracy."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vidinterp as vi
from tests.helpers.prefix_tables import create_random_prefixes, write_scan
from vidinterp.finterp import label_ranks, prefix_columns
from vidinterp.runs.run import ScanRun

CLASSES = [f"class {index}" for index in range(12)]


def import_random_logits(directory, video_count=24, **columns):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(video_count, 3, len(CLASSES))).astype(np.float32)
    targets = rng.integers(3, size=video_count)
    videos = {"video": [f"v{i}" for i in range(video_count)], "label": np.take(CLASSES, targets)}
    run = vi.import_logits(logits, pd.DataFrame(videos | columns), CLASSES, directory)
    is_in_top5 = (np.argsort(-logits)[..., :5] == targets[:, None, None]).any(axis=2)
    return run, is_in_top5.mean(axis=0)


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 20), min_size=2, max_size=4), st.integers(0, 99))
def test_each_group_equals_analysis_of_its_videos(sizes, seed):
    table = create_random_prefixes(sum(sizes), 3, seed)
    subjects = np.random.default_rng(seed).permutation(np.repeat(range(len(sizes)), sizes))
    table = table.assign(subject=subjects.repeat(3), label_rank=1 + table.index % 7)
    result = vi.analyze(table, by="subject")
    for subject, rows in table.groupby("subject"):
        for name in ("curves", "videos", "summary_table"):
            actual = getattr(result, name).query(f"subject == {subject}").drop(columns="subject")
            expected = getattr(vi.analyze(rows), name)
            pd.testing.assert_frame_equal(actual.reset_index(drop=True), expected)


def test_groups_use_manifest_column_within_each_split(tmp_path):
    cameras, splits = ["c10", "c2", None] * 8, ["train"] * 9 + ["test"] * 15
    run, _ = import_random_logits(tmp_path / "run", camera=cameras, split=splits)
    result = vi.analyze(run, by="camera")
    rows = result.summary_table[["split", "camera", "videos"]].fillna("none").to_numpy().tolist()
    sizes = {"train": 3, "test": 5}
    assert rows == [[s, camera, sizes[s]] for s in sizes for camera in ("c2", "c10", "none")]
    assert result.summary["videos"].to_dict()["test", "c2"] == 5
    assert result.videos["camera"].fillna("none").tolist() == ["c10", "c2", "none"] * 8
    assert result.ranking["split"].tolist() == ["test"] * 3 + ["train"] * 3
    assert vi.analyze(run, by="split").summary["videos"].to_dict() == {"train": 9, "test": 15}


def test_spellings_of_one_label_form_one_group():
    table = create_random_prefixes(2).assign(label=["Tai Chi"] * 5 + ["tai_chi"] * 5)
    assert vi.analyze(table, by="label").summary["videos"].to_dict() == {"Tai Chi": 2}


@pytest.mark.parametrize(
    ("by", "message"),
    [("lable", "Did you mean 'label'"), ("predicted", "one value per video"), ("x", "results")],
)
def test_analyze_raises_on_invalid_group_column(by, message):
    with pytest.raises(vi.InputError, match=message):
        vi.analyze(create_random_prefixes(), by=by)


def create_ranked_analysis(class_count):
    """Class i is correct from, and optimal at, step `class_count` - i. Class 0 is never correct."""
    names = np.array([f"class {i}" for i in range(class_count)])
    table = create_random_prefixes(class_count, class_count).assign(label=names.repeat(class_count))
    class_index, step = np.divmod(table.index, class_count)
    is_correct = step >= class_count - class_index
    table["predicted"] = table["label"].where(is_correct, "other")
    return vi.analyze(table, cost=lambda rows: ~rows["correct"], by="label")


def test_ranking_starts_with_earliest_class():
    ranking = create_ranked_analysis(4).ranking
    assert ranking["label"].tolist() == ["class 3", "class 2", "class 1", "class 0"]
    np.testing.assert_allclose(ranking["mean_optimal_x"], [0.5, 0.75, 1, np.nan])
    np.testing.assert_allclose(ranking["x_accuracy_auc"], [0.75, 0.5, 0.25, 0])


@pytest.mark.slow
def test_figures_follow_ranking():
    result = create_ranked_analysis(40)
    (heatmap,) = result.plot_heatmap().chart.panels
    assert heatmap.row_names[0] == "class 39 (n = 1)"
    assert heatmap.y[0].sum(axis=1).tolist() == list(range(39, -1, -1))
    (ranking,) = result.plot_ranking().chart.panels
    np.testing.assert_allclose(ranking.y[0] * 40, [*range(2, 17), *range(26, 41)])
    assert ranking.row_names[-1] == "class 1 (n = 1)"
    with pytest.raises(vi.InputError, match="by="):
        vi.analyze(create_random_prefixes()).plot_ranking()


def test_auc_weights_each_prefix_by_its_step():
    table = create_random_prefixes(1, 3).assign(x=[0.1, 0.4, 1], label="a", predicted=[*"aba"])
    assert vi.analyze(table).summary["x_accuracy_auc"] == pytest.approx(0.1 + 0.6)


def test_top5_accuracy_matches_sorted_logits_without_reading_them(tmp_path, monkeypatch):
    run, expected = import_random_logits(tmp_path / "run")
    monkeypatch.delattr(ScanRun, "logits")
    result = vi.analyze(run)
    np.testing.assert_allclose(result.curves["x_top5_accuracy"], expected)
    assert result.summary["top5_accuracy"] == expected[-1]
    assert "top5_accuracy" not in vi.analyze(run, {"class 0": "a", "class 1": "a"}).summary
    comparison = vi.compare(run, run.prefixes.drop(columns="label_rank"))
    assert "top5_accuracy" not in set(comparison.summary["metric"])


def test_top5_accuracy_is_cached_when_records_have_no_ranks(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(prefix_columns, "_TOP_CLASS_COUNT", 100)
        run, expected = import_random_logits(tmp_path / "run")
    assert "label_rank" not in run.prefixes
    monkeypatch.setattr(label_ranks, "_BATCH_SIZE", 5)
    np.testing.assert_allclose(vi.analyze(run).curves["x_top5_accuracy"], expected)
    monkeypatch.delattr(ScanRun, "logits")
    np.testing.assert_allclose(vi.analyze(run.path).curves["x_top5_accuracy"], expected)


def test_top5_accuracy_is_omitted_with_five_classes_or_fewer(tmp_path):
    run = write_scan(tmp_path / "run", create_random_prefixes(3))
    assert "top5_accuracy" not in vi.analyze(run).summary
