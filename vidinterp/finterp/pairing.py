"""Restricting several scans to the videos and steps on which they are comparable."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.data.class_lists import normalize_class_name
from vidinterp.data.columns import is_in
from vidinterp.errors import InputError
from vidinterp.finterp.diagnostics import describe_exclusions
from vidinterp.finterp.prefix_table import PrefixTable, is_same_class
from vidinterp.finterp.splits import select_split
from vidinterp.runs.training_marks import TRAINED_SUFFIX, UNASSIGNED_SPLIT
from vidinterp.utils.formatting import format_count

type TablesByRun = Mapping[str, PrefixTable]
_HINT = "Scan one manifest with each model."


def pair_tables(tables: TablesByRun, split: str | None) -> tuple[TablesByRun, list[str]]:
    """Return `tables` with the same videos, order and x, and notes on what was left out.

    With a `split`, only the videos that some table has in that split are considered.
    """
    steps, notes = _find_common_steps(tables)
    columns = ["label", "labelled", "split", "last_frame"]
    final_rows = {run: table.final_rows.set_index("video") for run, table in tables.items()}
    videos = {run: rows.reindex(columns=columns) for run, rows in final_rows.items()}
    requested = select_split(pd.concat(videos.values()).reset_index(), split)["video"]
    candidates = {run: rows[is_in(rows.index, requested)] for run, rows in videos.items()}
    # A row per common video. Columns are indexed by name and then by run.
    common = pd.concat(candidates, axis=1, join="inner").swaplevel(axis=1)
    if common.empty:
        ids = "; ".join(f"{run} has {rows.index[0]!r}" for run, rows in videos.items())
        raise InputError(f"The runs have no video in common ({ids}). {_HINT}")
    for run, rows in candidates.items():
        other = next(name for name in tables if name != run) if len(tables) == 2 else "another run"
        notes += describe_exclusions({f"of {run} that {other} lacks": len(rows) - len(common)})

    splits, last_frames = _merge_splits(common["split"]), common["last_frame"]
    exclusions = {
        "with no label in some run": ~_mark_labeled(common["labelled"], common["label"]),
        "whose split differs": splits.isna(),
        "whose frame count differs": last_frames.max(axis=1) > last_frames.min(axis=1),
    }
    is_paired = ~np.any(list(exclusions.values()), axis=0)
    excluded = describe_exclusions({reason: mask.sum() for reason, mask in exclusions.items()})
    if not is_paired.any():
        raise InputError(" ".join(["No video can be compared.", *excluded, _HINT]))
    notes += excluded
    class_lists = [table.run.classes for table in tables.values() if table.run]
    if len({frozenset(map(normalize_class_name, classes)) for classes in class_lists}) > 1:
        notes.append("The models choose among different classes, and fewer are easier.")

    paired = {}
    for run, table in tables.items():
        first_rows = videos[run].index.get_indexer(common.index[is_paired]) * len(table.x)
        rows = table.rows.iloc[(first_rows[:, None] + steps[run]).ravel()].reset_index(drop=True)
        if (splits != UNASSIGNED_SPLIT).any():
            rows["split"] = splits.array[is_paired].repeat(len(steps[run]))
        paired[run] = replace(table, rows=rows, x=table.x[steps[run]], run=None)
    return paired, notes


def filter_rows(table: pd.DataFrame, keys: Mapping[str, Any]) -> pd.DataFrame:
    """Return the rows of `table` whose columns have the values in `keys`."""
    return table[(table[list(keys)] == list(keys.values())).all(axis=1)]


def _find_common_steps(tables: TablesByRun) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return each table's indices of the x values that all have, and a note if some differ."""
    x_by_run = {run: table.x.round(4) for run, table in tables.items()}
    common = reduce(np.intersect1d, x_by_run.values())
    steps = {run: np.searchsorted(x, common) for run, x in x_by_run.items()}
    if all(len(x) == len(common) for x in x_by_run.values()):
        return steps, []
    problem = "The steps differ: " + ", ".join(f"{run} has {len(x)}" for run, x in x_by_run.items())
    if len(common) == 1:
        raise InputError(f"{problem}, and only x = 1 is in all. Scan with the same --steps.")
    return steps, [f"{problem}. Instants are chosen among the {len(common)} that all have."]


def _mark_labeled(is_labeled: pd.DataFrame, labels: pd.DataFrame) -> pd.Series:
    """Mark the videos with a label in every run, or all videos if no run has labels."""
    if not is_labeled.any(axis=None):
        return ~is_labeled.any(axis=1)
    # A gradient norm is specific to the label that was scanned, so runs cannot share labels.
    in_every_run = is_labeled.all(axis=1)
    (baseline, expected), *others = labels[in_every_run].items()
    for run, actual in others:
        if len(conflicts := expected.index[~is_same_class(expected, actual)]):
            video = conflicts[0]
            raise InputError(
                f"The labels of {format_count(len(conflicts), 'video')} differ: {video!r} is "
                f"{expected[video]!r} in {baseline} and {actual[video]!r} in {run}. {_HINT}"
            )
    return in_every_run


def _merge_splits(splits: pd.DataFrame) -> pd.Series:
    """Return each video's split, from the runs that have one, and NaN where they disagree.

    A video that one run's model was trained on is a training video in all the runs.
    """
    splits = splits.astype("str")
    trained_on = splits.apply(lambda names: names.str.endswith(TRAINED_SUFFIX)).any(axis=1)
    splits = splits.apply(lambda names: names.str.removesuffix(TRAINED_SUFFIX))
    splits = splits.mask(splits == UNASSIGNED_SPLIT)
    merged = reduce(pd.Series.fillna, (splits[run] for run in splits)).fillna(UNASSIGNED_SPLIT)
    differs = (splits.notna() & splits.ne(merged, axis=0)).any(axis=1)
    return merged.mask(trained_on, merged + TRAINED_SUFFIX).mask(differs)
