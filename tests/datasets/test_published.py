"""The tables in data_manifests/, against sums that the papers imply and the official classes."""

import pandas as pd
import pytest

from vidinterp.apps.notebook import published
from vidinterp.data.class_lists import read_class_list
from vidinterp.finterp.hierarchy import read_hierarchy
from vidinterp.labeling.studies.grid import Setting, read_grid
from vidinterp.utils.files import get_resource_directory

PARAMETERS = ["strategy", "sigma", "lam", "tau", "budgets"]
SETS = {
    1: "47 48 49|63 65|66 68|81 83|100 352 101|353 110 111 112 115|231 230 250|268 274 269",
    2: "192 281 168|95 399 398 84 85 86|98 396|319 320|304 180 397|330 183|339 340 341|128 138"
    "|352 101",
    3: "5|14|42|91|128|151|158|211|260|278|286|377|394|398",
}


@pytest.mark.parametrize("number", SETS)
def test_kinetics_sets_match_class_indices_in_paper(data, number):
    official = read_class_list(data / "index/kinetics400/label_map.txt").names
    groups = {frozenset(official[int(i)] for i in g.split()) for g in SETS[number].split("|")}
    directory = get_resource_directory("data_manifests") / "kinetics"
    assert set(read_class_list(directory / f"set{number}-classes.txt").names) == set().union(
        *groups
    )
    if number < 3:
        table = read_hierarchy(directory / f"set{number}-hierarchy.csv")
        assert {frozenset(labels) for _, labels in table.groupby("group")["label"]} == groups


def test_repeated_setting_has_same_scores_in_each_table():
    scores = published("labeling").set_index(["dataset", *PARAMETERS, "budget"]).filter(like="@")
    groups = scores.groupby(scores.index.names)
    differences = (groups.max() - groups.min()).stack().round(4)
    assert sorted(differences[differences > 0]) == [0.0001, 0.0001, 0.0007]  # as the README lists


def test_read_grid_accepts_published_settings():
    for setting in published("labeling")[PARAMETERS].drop_duplicates().to_dict("records"):
        (parsed,) = read_grid(setting | {"budgets": setting["budgets"].split()})
        assert parsed == Setting(**setting)


def test_published_totals_are_consistent():
    frames = published("labeling-by-class").groupby("strategy")["frames"].sum()
    assert frames["apu"] == frames["apu_local"]
    assert published("labeling-areas")["videos"].sum() == 910
    table = published("labeling-segmentation").set_index(["strategy", "budget"])
    is_inconsistent = (table.pop("overall") - table.mean(axis=1)).abs() > 0.001
    assert is_inconsistent[is_inconsistent].index.equals(
        pd.MultiIndex.from_tuples([("uncertainty", 0.2)])
    )
