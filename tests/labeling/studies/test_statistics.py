import numpy as np
import pytest
from scipy import stats

from tests.helpers.study_tables import create_random_results
from vidinterp import InputError
from vidinterp.labeling.studies.statistics import (
    compute_differences,
    compute_means,
    find_contrast,
    format_means,
)


def approximate_interval(row):
    return pytest.approx((row["mean"] - row["margin"], row["mean"] + row["margin"]))


def test_compute_means_gives_student_interval():
    table = create_random_results({"sigma": [0, 1.3]})
    actual = compute_means(table, ["mask_iou", "video_map@0.5"])
    assert len(actual) == 2 * 3 * 2
    for row in actual.to_dict("records"):
        values = table[(table["sigma"] == row["sigma"]) & (table["budget"] == row["budget"])]
        assert stats.ttest_1samp(
            values[row["measure"]], 0
        ).confidence_interval() == approximate_interval(row)


def test_compute_means_gives_no_margin_for_one_seed():
    table = create_random_results({"budgets": "5%"}, seeds=1).assign(mask_iou=0.5)
    means = compute_means(table, "mask_iou")
    assert np.isnan(means["margin"]).all()
    assert format_means(means["mean"], means["margin"]) == ["50.0"]


def test_compute_differences_pairs_by_seed_and_other_parameters():
    table = create_random_results(
        {"strategy": ["apu", "random"], "sigma": [0, 1.3], "budgets": "5%"}, 5
    )
    incomplete = table.query("seed != 1 or strategy == 'apu'").sample(frac=1, random_state=0)
    actual = compute_differences(incomplete, "mask_iou", strategy="random")
    assert actual["seeds"].tolist() == [4, 4]
    for row in actual.to_dict("records"):
        matching = table[(table["seed"] != 1) & (table["sigma"] == row["sigma"])]
        apu, random = (values for _, values in matching.groupby("strategy")["mask_iou"])
        assert stats.ttest_rel(apu, random).confidence_interval() == approximate_interval(row)


def test_compute_differences_uses_full_supervision_for_every_budget():
    table = create_random_results({"budgets": [["3%", "9%"], ["100%"]]})
    by_budget = table.groupby("budget")["mask_iou"].mean()
    actual = compute_differences(table, "mask_iou", budgets="100%")
    assert actual["mean"].tolist() == pytest.approx((by_budget - by_budget[1.0]).tolist()[:2])


def test_statistics_raise_when_baseline_or_measure_is_missing():
    with pytest.raises(InputError, match=r"no setting with .*random"):
        compute_differences(create_random_results({}), "mask_iou", strategy="random")
    with pytest.raises(InputError, match=r"measure .* got 'iou'"):
        compute_means(create_random_results({}), "iou")


def test_find_contrast_varies_only_one_parameter():
    table = create_random_results([{"strategy": "random", "sigma": 0}, {"strategy": "apu"}])
    assert find_contrast(table, "sigma") is find_contrast(table, "strategy") is None

    grid = [{"strategy": ["entropy", "apu"], "sigma": [0, 1.3]}, {"sigma": 2, "lam": 1}]
    actual = find_contrast(create_random_results(grid), "sigma")
    assert (actual.values, actual.fixed["strategy"], len(actual.rows)) == (
        [1.3, 0],
        "apu",
        2 * 3 * 4,
    )
