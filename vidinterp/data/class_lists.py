"""Class lists, and the rule that tells a title line from a class name."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass

import pandas as pd

from vidinterp.data.class_files import TITLE_HINT, read_class_file
from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike

_CATEGORY_NOUN = (
    "action|activity|behaviou?r|category|class|discipline|drill|event|exercise|fitness|gesture"
    "|gloss|label|list|motion|move|movement|skill|sport|style|task|technique|type|vocabulary|workout"
)
# Features that a title tends to have and its class names tend to lack.
_TITLE_FEATURES = {
    "starts with a capital": r"^[A-Z]",
    "is in capitals": r"^[^a-z]{5,}$",
    "has a digit": r"\d",
    "ends in a plural": r"(?i)^(?!.*\wing(?:\b|_|(?-i:[A-Z]))).*[^\Wsiu]s$",  # not "playing drums"
    "is a category noun": rf"(?i)^(?:{_CATEGORY_NOUN})s?$",
    "ends in a category noun": rf"(?i)[ _-](?:{_CATEGORY_NOUN})s?$",
}
# Shorter lists are often in alphabetical order, or free of spaces, by chance.
_MIN_SORTED_COUNT, _MIN_SPACELESS_COUNT = 5, 11


@dataclass(frozen=True)
class ClassList:
    """Class names, with what their source says about them.

    Attributes:
        names: The distinct names.
        ordered: Whether the user chose the order. Only an ordered list can name a head's outputs.
        title_possible: Whether `names[0]` is the first line of a file of bare names.
    """

    names: list[str]
    ordered: bool = True
    title_possible: bool = False

    def drop_title(self, output_count: int) -> list[str]:
        """Return `names`, without a possible title if they exceed `output_count` by one."""
        has_title = self.title_possible and len(self.names) == output_count + 1
        return self.names[1:] if has_title else self.names

    def check_no_title(self, labels: Collection[str], *, numbered: bool, training: bool) -> None:
        """Raise if no label confirms the first line, and it differs from all the other lines.

        `labels` are the names that have a video. A title shifts `numbered` labels by one, so those
        must also reach the last line. `training` a head always requires the confirmation.
        """
        first, *others = self.names
        is_confirmed = first in labels and (not numbered or self.names[-1] in labels)
        if not self.title_possible or len(others) < 2 or is_confirmed:
            return
        is_unlabeled = labels and first not in labels
        if training or len(labels) == len(others):
            cause = "no label confirms it"
        elif is_unlabeled and first[0].isupper() and not _is_alphabetical(self.names):
            cause = "it starts with a capital, and the labels name only other lines"
        elif feature := _find_unique_feature(first, others):
            cause = f"no label confirms it, and it is the only line that {feature}"
        else:
            return
        raise InputError(f"The class list: {first!r} may be a title: {cause}. {TITLE_HINT}")


def read_class_list(source: PathLike | Iterable[str]) -> ClassList:
    """Read and validate the class names in a file or an iterable. A set is sorted."""
    is_set, title_possible = isinstance(source, Set), False
    if isinstance(source, str | os.PathLike):
        source_name, (names, title_possible) = str(source), read_class_file(source)
    else:
        source_name = "The class list"
        names = [str(name).strip() for name in (sorted(source) if is_set else source)]
    if not names or not all(names):
        raise InputError(f"{source_name} {'has an empty name' if names else 'names no classes'}.")
    keys = pd.Series(map(normalize_class_name, names), names)
    if duplicates := keys.index[keys.duplicated(keep=False)].tolist():
        raise InputError(f"{source_name} has one class twice, among {duplicates[:4]}. Delete one.")
    return ClassList(names, not is_set, title_possible)


def normalize_class_name(name: str) -> str:
    """Return one key for 'ApplyEyeMakeup', 'apply_eye_makeup' and 'Apply [eye] makeup.'."""
    return get_class_sort_key(name).replace("[", "").replace("]", "").rstrip(".")


def get_class_sort_key(name: str) -> str:
    """Return the key that orders a trained head's outputs. Stored classifiers depend on it."""
    return re.sub(r"""[\s_\-()'’"]""", "", unicodedata.normalize("NFKC", name).casefold())


def _is_alphabetical(names: list[str]) -> bool:
    keys = [*map(normalize_class_name, names)]
    return len(keys) >= _MIN_SORTED_COUNT and keys == sorted(keys)


def _find_unique_feature(first: str, others: list[str]) -> str | None:
    """Return the description of a title feature that `first` has and all `others` lack."""
    if _is_alphabetical(others) and not _is_alphabetical([first, *others]):
        return "is out of alphabetical order"
    is_long = len(others) >= _MIN_SPACELESS_COUNT
    features = _TITLE_FEATURES | ({"has a space": " "} if is_long else {})
    for description, pattern in features.items():
        if re.search(pattern, first) and not any(re.search(pattern, name) for name in others):
            return description
    return None
