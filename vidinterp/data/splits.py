"""Selecting the rows of a split."""

import pandas as pd

from vidinterp.data.leakage import check_leakage
from vidinterp.data.split_names import find_split
from vidinterp.errors import InputError


def select_split_rows(table: pd.DataFrame, split: str | None, default: str) -> pd.DataFrame:
    """Return the rows of `split`, or of `default` if `table` has splits. "all" selects every row.

    "train", "val" and "test" also select a split with that role, such as "training" or "holdout".
    """
    name = _resolve_split_name(table, split, default)
    return table if name is None else table[table["split"] == name].reset_index(drop=True)


def select_split_videos(videos: pd.DataFrame, split: str | None, default: str) -> pd.DataFrame:
    """Return a job's videos as `select_split_rows` does, after checking `path` for leakage."""
    name = _resolve_split_name(videos, split, default)
    if "path" in videos and "split" in videos:
        check_leakage(videos, training_split=name if default == "train" else None)
    return select_split_rows(videos, split, default)


def _resolve_split_name(table: pd.DataFrame, split: str | None, default: str) -> str | None:
    """Return the value of the `split` column to select, or None for all rows."""
    requested = (split or default).strip().lower()
    splits = table["split"].dropna().unique().tolist() if "split" in table else []
    if requested == "all" or not (splits or split):
        return None
    if name := find_split(splits, requested):
        return name
    hint = f"Choose a split from: {', '.join(splits)}, all."
    hint = hint if splits else "Add a split column to the manifest, or omit split."
    raise InputError(f"No video is in split {requested!r}. {hint}")
