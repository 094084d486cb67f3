"""Hierarchies: groups of classes, within which a misclassification counts as correct."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from pandas.api.types import is_list_like

from vidinterp.data.class_files import is_json
from vidinterp.data.class_lists import normalize_class_name
from vidinterp.data.class_matching import match_classes
from vidinterp.data.columns import validate_rows
from vidinterp.data.tables import TableSource, get_source_name, read_table
from vidinterp.data.text_files import parse_json, read_text
from vidinterp.errors import InputError
from vidinterp.utils.log import logger

type Hierarchy = TableSource | Mapping[Any, Any]
_COLUMN_ALIASES = {
    "label": ("class", "class name", "name", "action"),
    "group": ("group name", "parent", "superclass", "category"),
}
_MIN_TYPO_LENGTH = 5  # Shorter class names are often one character apart: hit and sit.


class NoMatchingClassesError(InputError):
    """A hierarchy names none of a run's classes."""


def read_hierarchy(source: Hierarchy, classes: Sequence[str] | None = None) -> pd.DataFrame:
    """Return the table `label, group`, from a table, a dict or a JSON file.

    A dict maps each class to its group, or each group to a list of classes. With the model's
    `classes`, labels are checked against them and may be indices into them, from 0.
    """
    name = "The hierarchy"
    if not isinstance(source, Mapping | pd.DataFrame):
        name, text = get_source_name(source), read_text(source)
        source = parse_json(text, source) if is_json(text, source) else source
        if isinstance(source, list):
            raise InputError(f"{name} must map classes to groups, or groups to lists of classes.")
    if isinstance(source, Mapping):
        pairs: list[tuple[Any, Any]] = []
        for key, value in source.items():
            pairs += [(label, key) for label in value] if is_list_like(value) else [(key, value)]
        source = pd.DataFrame(pairs, columns=["label", "group"], dtype=object)
    table = read_table(source, aliases=_COLUMN_ALIASES)
    if missing := [column for column in _COLUMN_ALIASES if column not in table]:
        raise InputError(f"{name} has no column {missing[0]!r}. It needs the header label,group.")
    table = table[["label", "group"]].dropna(subset="group")
    if table.empty and not isinstance(source, pd.DataFrame):
        raise InputError(f"{name} puts no class in a group. Fill in its label and group columns.")
    validate_rows(table["label"].isna(), name, "label has no value. Add one, or delete the row.")
    if classes is not None:
        table["label"] = _resolve_labels(table["label"], classes, name)
    keys = table.map(normalize_class_name)
    has_conflict = keys.duplicated("label") & ~keys.duplicated()
    problem = "{} is already in another group. Keep it in one."
    validate_rows(has_conflict, name, problem, table["label"])
    return table[~keys.duplicated()].reset_index(drop=True)


def check_hierarchy_applies(hierarchy: pd.DataFrame, classes: Sequence[str]) -> None:
    """Raise if `hierarchy` misspells one of a prefixes table's `classes`, or has none of them."""
    _check_spelling(hierarchy["label"], classes, "The hierarchy")
    if len(hierarchy) and not map_classes_to_groups(classes, hierarchy):
        raise NoMatchingClassesError(
            "The hierarchy has none of the table's classes: its first label is "
            f"{hierarchy['label'].iloc[0]!r}. Use the table's class names."
        )


def map_classes_to_groups(classes: Iterable[str], hierarchy: pd.DataFrame) -> dict[str, str]:
    """Map each of `classes` that `hierarchy` lists to the normalized name of its group."""
    groups = dict(hierarchy.map(normalize_class_name).to_numpy().tolist())
    return {name: groups[key] for name in classes if (key := normalize_class_name(name)) in groups}


def find_group(class_name: str, hierarchy: pd.DataFrame | None) -> str | None:
    """Return the group of `class_name` as `hierarchy` spells it, or None if it has no group."""
    if hierarchy is None:
        return None
    is_match = hierarchy["label"].map(normalize_class_name) == normalize_class_name(class_name)
    return next(iter(hierarchy["group"][is_match]), None)


def _resolve_labels(labels: pd.Series, classes: Sequence[str], name: str) -> pd.Series:
    """Convert indices to class names, and report the `labels` that match none of `classes`."""
    keys = set(map(normalize_class_name, classes))
    unknown = [label for label in labels if normalize_class_name(label) not in keys]
    if not unknown:
        return labels
    if len(unknown) == len(labels) and labels.str.fullmatch(r"[0-9]{1,9}").all():
        indices = labels.astype(int)
        if indices.min() > 0:
            raise InputError(
                f"{name}: the labels are numbers with no 0 among them, so they may count from 1. "
                "Write class names instead."
            )
        problem = f"{{}} is not an index into the {len(classes)} classes, which count from 0."
        validate_rows(indices >= len(classes), name, problem, labels)
        return indices.map(lambda index: classes[index])
    _check_spelling(labels, classes, name)
    try:
        match_classes(unknown, classes, hint="Correct the names, or delete their rows.")
    except InputError as error:
        if len(unknown) == len(labels):
            raise NoMatchingClassesError(f"{name}: {error}") from None
        logger.info(f"{name}: {error}")  # One hierarchy often serves several class lists.
    return labels


def _check_spelling(labels: pd.Series, classes: Sequence[str], name: str) -> None:
    """Raise if an unknown label is one typing error away from a class that is in no group."""
    labels_by_key = {normalize_class_name(label): label for label in labels}
    classes_by_key = {normalize_class_name(class_name): class_name for class_name in classes}
    keys = sorted(k for k in classes_by_key.keys() - labels_by_key if len(k) >= _MIN_TYPO_LENGTH)
    ungrouped = {variant: classes_by_key[key] for key in keys for variant in _list_deletions(key)}
    for key in sorted(labels_by_key.keys() - classes_by_key.keys()):
        for class_name in filter(None, map(ungrouped.get, _list_deletions(key))):
            # Different digits make a different class, as in Diving-48's 15som and 25som.
            if re.findall(r"\d", class_name) == re.findall(r"\d", key):
                raise InputError(
                    f"{name}: {labels_by_key[key]!r} is not a class, and may be a misspelling of "
                    f"{class_name!r}, which is in no group. Correct it, or delete its row."
                )


def _list_deletions(key: str) -> list[str]:
    """Return `key`, whole and without each character. Keys one edit apart share an element."""
    return [key[:index] + key[index + 1 :] for index in range(len(key) + 1)]
