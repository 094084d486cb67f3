"""Recognizing dataset splits in names, paths and table columns."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest

import pandas as pd

from vidinterp.data.columns import convert_to_text, parse_boolean_column
from vidinterp.data.tables import normalize_header
from vidinterp.errors import InputError

_WORDS_BY_ROLE = {
    "train": ("train", "training", "trainval"),
    "val": ("val", "valid", "validate", "validation", "dev"),
    "test": ("test", "tests", "testing", "eval", "evaluation", "holdout", "heldout"),
}
_WORDS = {word: role for role, words in _WORDS_BY_ROLE.items() for word in words}
# These count only as whole names, since they also occur in file names and as language codes.
_ABBREVIATIONS = {"tr": "train", "trn": "train", "va": "val", "te": "test", "tst": "test"}
_ROLES = _WORDS | _ABBREVIATIONS
# Affixes that say nothing about a video's class: videos_train, testset, val_256p, test_unseen.
_NEUTRAL = (
    "videos?|vids?|clips?|frames?|rawframes|images?|rgb|data|dataset|(?:sub)?set|split|list|fold"
    "|part|(?:un)?seen|public|private|raw|resized|px?|x"
)
_TOKEN = re.compile(f"(?:{'|'.join(_WORDS)})(?=(?:{_NEUTRAL})?(?![^\\W\\d_]))|[^\\W\\d_]+")
_SPLIT_HEADER = re.compile("(data|dataset)?(split|subset|set|partition|phase)(name|type)?")
_FLAG_HEADER = re.compile(f"(?:is|in)?({'|'.join(_WORDS)})(?:set)?")
_MAX_SPLIT_COUNT = 100


def get_split_role(split: str) -> str | None:
    """Return "train", "val" or "test" for a split name such as "training", or else None."""
    return _ROLES.get(_parse_name(split)[0])


def find_split(splits: Iterable[str], requested: str) -> str | None:
    """Return the split named `requested`, or else the only split whose role is `requested`."""
    names = {split for split in splits if isinstance(split, str)}
    matches = names & {requested} or {name for name in names if get_split_role(name) == requested}
    return matches.pop() if len(matches) == 1 else None


def map_split_names(names: Collection[str], *, strict: bool = False) -> dict[str, str] | None:
    """Map sibling `names` to their splits, or return None if they do not all name splits.

    Each name needs a split word. Its affix must be neutral (videos_train). Among two or more
    roles, it may also be common to all (ucf_train, ucf_test) or follow the word (train_aug, test).
    The classes driving_test and dog_training meet none of these conditions. With `strict`, for
    names that are not known to be siblings, all affixes must be equal.
    """
    words, affixes, all_start_with_word = {}, set(), not strict
    for name in names:
        words[name], affix = _parse_name(name)
        affixes.add(affix)
        all_start_with_word &= not affix or name.lower().startswith(words[name])
        if not words[name] or (len(affixes) > 1 and not all_start_with_word):
            return None
    return words if affixes == {()} or _count_roles(words.values()) > 1 else None


def find_split_level(levels: pd.DataFrame, min_role_count: int) -> tuple[int, pd.Series] | None:
    """Return the first column of path components that names splits, and each row's split.

    The column must have at least `min_role_count` of the roles train, val and test.
    """
    for level in levels.columns:
        names = levels[level].dropna().unique().tolist()
        splits = map_split_names(names) or _map_partial_split_names(names)
        if splits and _count_roles(splits.values()) >= min_role_count:
            return level, levels[level].map(splits).astype("str")
    return None


def tabulate_components(paths: Iterable[Sequence[str]]) -> pd.DataFrame:
    """Return a row for each sequence of path components, padded with missing values."""
    return pd.DataFrame(dict(enumerate(zip_longest(*paths))), dtype="str")


def infer_splits(videos: pd.DataFrame, source_name: str) -> pd.Series | None:
    """Return each row's split from another column or from `path`, or None if neither has one."""
    other_columns = videos.columns.difference(["video", "path", "label", "split"], sort=False)
    parsed = {column: _read_split_column(videos, column) for column in other_columns}
    candidates = {column: splits for column, splits in parsed.items() if splits is not None}
    if not candidates:
        if (splits := _infer_from_paths(videos["path"])) is None:
            return None
        # Directories that repeat the labels are class directories: dog_training/, dog_test/.
        words = {label: _parse_name(label)[0] for label in videos["label"].dropna().unique()}
        return None if (videos["label"].map(words) == splits).all() else splits
    first, *others = candidates
    for other in others:
        if not candidates[other].equals(candidates[first]):
            problem = f"the columns {first!r} and {other!r} hold different splits"
            raise InputError(f"{source_name}: {problem}. Rename the one to use to 'split'.")
    return candidates[first]


def _parse_name(name: str) -> tuple[str, tuple[str, ...]]:
    """Return the first split word in `name` ("" if none), and its other non-neutral words."""
    if name.lower() in _ABBREVIATIONS:
        return name.lower(), ()
    text = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    text = re.sub(r"(train(?=.val)|hold(?=.out)|held(?=.out))[\W_]", r"\1", text)
    tokens = _TOKEN.findall(text)
    affix = (token for token in tokens if token not in _WORDS and not re.fullmatch(_NEUTRAL, token))
    return next((token for token in tokens if token in _WORDS), ""), tuple(affix)


def _count_roles(splits: Iterable[str]) -> int:
    return len({_ROLES[split] for split in splits if split in _ROLES})


def _map_partial_split_names(names: Collection[str]) -> dict[str, str] | None:
    """Like `map_split_names` for train, test and extra: half of `names` or more are splits."""
    if len(names) > _MAX_SPLIT_COUNT:
        return None
    parsed = {name: _parse_name(name) for name in names}
    splits = {name: word for name, (word, affix) in parsed.items() if word in _WORDS and not affix}
    if _count_roles(splits.values()) < 2 or 2 * len(splits) < len(names):
        return None
    return {name: name.lower() for name in names} | splits


def _read_split_column(videos: pd.DataFrame, column: str) -> pd.Series | None:
    """Return the splits in `column`. Without a header such as `subset`, it needs two roles."""
    key = normalize_header(column)
    if (flag := _FLAG_HEADER.fullmatch(key)) and videos[column].notna().all():
        with suppress(InputError):  # Values other than true and false.
            return _read_flag_column(videos, column, flag[1])
    if videos[column].dtype.kind != "O":
        return None
    values = convert_to_text(videos[column]).to_frame(0)
    if match := find_split_level(values, 1 if _SPLIT_HEADER.fullmatch(key) else 2):
        return match[1]
    # train and unseen, whatever the other names are. A phase or a set may be "training".
    names = values[0].str.lower()
    return names if _SPLIT_HEADER.fullmatch(key) and names.isin(["train", "tr"]).any() else None


def _read_flag_column(videos: pd.DataFrame, column: str, word: str) -> pd.Series | None:
    """Return the splits from a boolean `column` that marks the split `word`, such as is_train."""
    flags, role = pd.Series(parse_boolean_column(videos, column, "")), _ROLES[word]
    # Other headers may be metadata. fastai's is_valid marks a minority, a quality flag a majority.
    if normalize_header(column) not in ("istrain", "istraining", "istest") and (
        flags.nunique() < 2
        or (word == "valid" and flags.mean() > 0.5)
        or videos["label"].eq(column).any()
        or _infer_from_paths(videos["path"]) is not None
    ):
        return None
    return flags.map({True: role, False: "test" if role == "train" else "train"}).astype("str")


def _infer_from_paths(paths: pd.Series) -> pd.Series | None:
    """Return the splits that directories or file names give.

    Two roles are required, because one shared directory such as /home/test says nothing.
    """
    directory_ids, directories = pd.factorize(paths.str.replace("/[^/]*$", "", regex=True))
    components = [directory.split("/") for directory in directories.tolist()]
    # Splits with different roots have their split directory at the same depth from the end.
    for aligned in (components, [parts[::-1] for parts in components]):
        if match := find_split_level(tabulate_components(aligned), 2):
            return match[1].iloc[directory_ids].set_axis(paths.index)
    if not _parse_name(paths.iloc[0].rpartition("/")[2])[0]:
        return None
    stems = paths.str.replace(r"^.*/|\.[^./]*$", "", regex=True)
    stems = stems.str.replace(r"\d+", "0", regex=True)
    splits = map_split_names(stems.unique().tolist())
    return stems.map(splits).astype("str") if splits and _count_roles(splits.values()) > 1 else None
