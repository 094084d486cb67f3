"""Matching class names and numeric labels to a model's classes."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from vidinterp.data.class_lists import ClassList, get_class_sort_key, normalize_class_name
from vidinterp.data.split_names import map_split_names
from vidinterp.errors import InputError
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.validation import check_choice

_INTEGER_LABEL = re.compile(r"-?\d{1,9}(\.0)?", re.ASCII)
_USE_NAMES_HINT = "Replace the numbers with class names."


class UnknownClassError(InputError):
    """The string `name` matches no class, or several."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def match_classes(names: Iterable[str], classes: Sequence[str], hint: str = "") -> list[int]:
    """Return the index in `classes` of each name, ignoring case, spaces and punctuation."""
    exact = {name: [index] for index, name in enumerate(classes)}
    indices_by_key = defaultdict[str, list[int]](list)
    for name, indices in exact.items():
        indices_by_key[normalize_class_name(name)] += indices
    matches = [(n, exact.get(n) or indices_by_key.get(normalize_class_name(n), [])) for n in names]
    if unknown := [name for name, indices in matches if len(indices) != 1]:
        keys = difflib.get_close_matches(normalize_class_name(unknown[0]), indices_by_key, cutoff=0)
        nearest = ", ".join(repr(classes[index]) for key in keys for index in indices_by_key[key])
        others = f", nor {format_count(len(unknown) - 1, 'other name')}" if unknown[1:] else ""
        problem = f"The model has no class {unknown[0]!r}{others}. The nearest are {nearest}."
        raise UnknownClassError(f"{problem} {hint or 'Correct the name.'}", unknown[0])
    return [indices[0] for _, indices in matches]


def match_labels(
    videos: pd.DataFrame,
    class_list: ClassList,
    hint: str = "",
    *,
    label_base: int | None = None,
    training: bool = False,
) -> pd.Series:
    """Return each video's class as `class_list` spells it, or missing if it has no label.

    Integer labels are class indices, unless they are class names. `label_base` is the first
    class's number: by default 0 if a label is 0, and otherwise what the paths imply. `hint` ends
    the error for an unknown name, and `training` is as in `ClassList.check_no_title`.
    """
    check_choice(label_base, "label_base", (None, 0, 1))
    labels, classes = videos["label"], class_list.names
    if not (distinct := labels.dropna().unique().tolist()):
        _log_label_candidates(videos, classes)
    numbers = [label for label in distinct if _INTEGER_LABEL.fullmatch(label)]
    class_by_label = {}
    if numbers and (label_base is not None or set(numbers).isdisjoint(classes)):
        class_by_label = _match_indices(videos[labels.isin(numbers)], classes, label_base)
    names = [label for label in distinct if label not in class_by_label]
    try:
        indices = match_classes(names, classes, hint)
    except UnknownClassError as error:
        video = videos["video"][labels == error.name].iloc[0]
        raise UnknownClassError(f"Video {video!r}: {error}", error.name) from None
    class_by_label |= {name: classes[index] for name, index in zip(names, indices, strict=True)}
    numbered = len(names) < len(distinct)
    class_list.check_no_title({*class_by_label.values()}, numbered=numbered, training=training)
    return labels.map(class_by_label).astype("str")


def infer_classes(videos: pd.DataFrame) -> list[str]:
    """Return the sorted distinct labels as class names. Spellings of one name count once.

    Args:
        videos: A result of `read_manifest`.
    """
    labels = sorted(videos["label"].dropna().unique().tolist(), reverse=True)
    if not labels:
        raise InputError("No video has a label to take classes from. Add a column 'label'.")
    if all(_INTEGER_LABEL.fullmatch(label) for label in labels):
        raise InputError("The labels are numbers, not names. Pass the classes that they index.")
    name_by_key = {normalize_class_name(name): name for name in labels}
    return sorted(name_by_key.values(), key=get_class_sort_key)


def _log_label_candidates(videos: pd.DataFrame, classes: Sequence[str]) -> None:
    """Warn of each column of an unlabeled manifest that holds only class names."""
    keys = set(map(normalize_class_name, classes))
    for column in videos.columns.difference(["video", "path", "split", "start", "end"]):
        values = videos[column].dropna().astype("str").unique()
        if len(values) and all(normalize_class_name(value) in keys for value in values):
            logger.warning(f"No video has a label. If {column!r} holds them, rename it to 'label'.")


def _match_indices(
    videos: pd.DataFrame, classes: Sequence[str], label_base: int | None
) -> dict[str, str]:
    """Return the class of each integer label, checked against the videos' directories."""
    directories = videos["path"].str.replace(r"^(?:.*/)?([^/]*)/[^/]*$", r"\1", regex=True)
    rows = videos.assign(directory=directories).drop_duplicates(["directory", "label"])
    numbers = {label: int(float(label)) for label in rows["label"].unique()}
    rows["number"] = rows["label"].map(numbers)
    index_by_key = {normalize_class_name(name): index for index, name in enumerate(classes)}
    class_indices: dict[str, int] = {}
    for directory, label_count in rows["directory"].value_counts().items():
        is_split = label_count > 1 and map_split_names([str(directory)])  # train/, not the vehicle
        if not is_split and (key := normalize_class_name(str(directory))) in index_by_key:
            class_indices[str(directory)] = index_by_key[key]
    # Directories with one label each are class directories, even if the model knows none of them.
    is_other_list = (
        1 < len(numbers) == len(rows) == directories.nunique() <= len(videos) / 2
        and not class_indices
        and not rows["directory"].str.contains(r"\d").any()
        and label_base is None
    )
    if label_base is None and not is_other_list:
        label_base = _infer_label_base(rows, class_indices, classes)
    base = int(label_base or 0)
    for video, label, directory in rows[["video", "label", "directory"]].to_numpy():
        index = numbers[label] - base
        if is_other_list or class_indices.get(directory, index) != index:
            raise InputError(
                f"Video {video!r} is in the directory {directory!r}, which is not class {label} "
                f"with label_base={base}. The labels have another base, or index another class "
                f"list. {_USE_NAMES_HINT}"
            )
        if not 0 <= index < len(classes):
            raise InputError(
                f"Video {video!r}: label {label} is out of range for {len(classes)} classes with "
                f"label_base={base}. {_USE_NAMES_HINT}"
            )
    return {label: classes[number - base] for label, number in numbers.items()}


def _infer_label_base(rows: pd.DataFrame, class_indices: dict, classes: Sequence[str]) -> int:
    """Return 0 or 1, from a label 0, a class directory, or class names in the file names."""
    if rows["number"].min() <= 0:
        return 0
    for number, directory in rows[["number", "directory"]].to_numpy():
        if directory in class_indices:
            return int(number > class_indices[directory])
    examples = rows.drop_duplicates("number")[["number", "directory", "path"]].to_numpy()
    texts = {n: normalize_class_name(parent + Path(path).stem) for n, parent, path in examples}
    keys = list(map(normalize_class_name, classes))
    bases = [base for base in (0, 1) if max(texts) - base < len(classes)]
    bases = [base for base in bases if all(keys[n - base] in text for n, text in texts.items())]
    if len(bases) == 1:
        return bases[0]
    raise InputError(
        f"The labels are numbers with no 0 among them, so the first class, {classes[0]!r}, may be "
        "number 0 or number 1. Pass label_base=0 or label_base=1 (--label-base), or replace the "
        "numbers with class names."
    )
