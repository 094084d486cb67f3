"""The splits of a scan, in which a fine-tuned model's training videos have separate splits."""

import pandas as pd

from vidinterp.data.split_names import find_split, get_split_role
from vidinterp.data.splits import select_split_rows
from vidinterp.runs.training_marks import TRAINED_SUFFIX, UNASSIGNED_SPLIT, is_training_split


def list_splits(table: pd.DataFrame) -> list[str]:
    """Return the splits of `table`, with test first and the training splits last."""
    names = table["split"].fillna(UNASSIGNED_SPLIT).unique() if "split" in table else []

    def get_rank(name: str) -> tuple[bool, ...]:
        is_test = get_split_role(name) == "test"
        return is_training_split(name), name != "test", not is_test, name == UNASSIGNED_SPLIT

    return [] if set(names) <= {UNASSIGNED_SPLIT} else sorted(names, key=get_rank)


def resolve_primary_split(table: pd.DataFrame, split: str | None) -> str:
    """Return `split`, or else the first of `list_splits`, or "all" if there is none."""
    return resolve_split(table, split) or next(iter(list_splits(table)), "all")


def resolve_split(table: pd.DataFrame, split: str | None) -> str | None:
    """Return the name in `table` of the manifest's `split`, which has a suffix if trained on."""
    if not split:
        return None
    split, names = split.strip().lower(), list_splits(table)
    split = find_split((name.removesuffix(TRAINED_SUFFIX) for name in names), split) or split
    renamed = split + TRAINED_SUFFIX
    return renamed if split not in names and renamed in names else split


def select_split(table: pd.DataFrame, split: str | None) -> pd.DataFrame:
    """Return the rows of `split`, or all rows for None."""
    return select_split_rows(table, resolve_split(table, split), "all") if split else table


def describe_split(split: str) -> str:
    return "the run" if split == "all" else f"split {split!r}"
