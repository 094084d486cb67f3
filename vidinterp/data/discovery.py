"""Listing the videos in a directory tree, or in a headerless "path label" list."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import pandas as pd

from vidinterp.data.columns import unescape_formulas, validate_rows
from vidinterp.data.split_names import find_split_level, get_split_role, tabulate_components
from vidinterp.data.text_files import read_text, split_list_lines
from vidinterp.errors import InputError
from vidinterp.video.image_sequence import IMAGE_SUFFIXES
from vidinterp.video.reader import VIDEO_SUFFIXES

type PathParts = tuple[str, ...]
# File systems, NAS devices and archivers keep thumbnails, snapshots and deleted files in these.
_SYSTEM_NAME = re.compile(
    r"\..*|__MACOSX.*|__pycache__|@(eaDir|__thumb|Recycle|Recently-Snapshot|tmp|sharebin|Transcode)"
    r"|[#~](recycle|snapshot)|\$RECYCLE\.BIN|RECYCLER|System Volume Information|lost\+found"
    r"|FOUND\.\d+|Network Trash Folder|Temporary Items",
    re.IGNORECASE | re.DOTALL,
)
_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(VIDEO_SUFFIXES))
# The suffix marks the end of the path, so both the path and the label may hold spaces.
_FILE_LINE = re.compile(rf'"?(.+?(?:{_SUFFIX}))"?(?:[\s,;]+(.*))?', re.IGNORECASE)
# MMAction's lists of frame directories put the number of frames before the label.
_DIRECTORY_LINE = re.compile(r'"?(.+?)"?(?:\s*[\t,;]\s*(.*)|(?: +\d+)? +(\d+))?')
_PARTITION_NAME = r"(?i)(?:fold|split|part|shard|batch)[ _-]?\d+"
_HEADER_HINT = "Start the file with a header that has a column 'path', such as path,label."


def list_directory(root: Path) -> list[str]:
    """Return the relative paths of the video files and image sequences under `root`."""
    paths = ["/".join(parts) or "." for parts in find_video_paths(root)]
    if not paths:
        raise InputError(f"{root} holds no videos and no directories of frames. Check the path.")
    if undecodable := re.search("(?m)^.*[\ud800-\udfff].*", "\n".join(paths)):
        raise InputError(f"{root}: the name {undecodable[0]!a} is not UTF-8. Rename the file.")
    return paths


def infer_directory_labels(root: Path, paths: list[str]) -> pd.DataFrame:
    """Return `paths` as a table, with the `label` and `split` that their directories imply.

    The first level of directories that names splits is the split. Of the other levels, the first
    with more than one name is the label.
    """
    table = pd.DataFrame({"path": paths})
    levels = tabulate_components(path.split("/")[:-1] for path in paths)
    for level in levels.columns:
        if levels[level].dropna().str.fullmatch(_PARTITION_NAME).all():
            del levels[level]
    if split_level := find_split_level(levels, min_role_count=1):
        level, table["split"] = split_level
        del levels[level]
    elif len(levels.columns) > 1:
        _check_no_unnamed_split(root, levels)
    if len(levels.columns):
        varying_levels = (level for level in levels if levels[level].nunique() > 1)
        table["label"] = levels[next(varying_levels, levels.columns[-1])]
    return table


def find_video_paths(root: Path, extra_suffixes: Collection[str] = ()) -> list[PathParts]:
    """Return the videos and `extra_suffixes` files under `root`, sorted, following links."""
    try:
        return list(_walk_directory(str(root), (), set(), extra_suffixes))
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from None


def read_video_list(list_path: Path) -> pd.DataFrame:
    """Read "path label" lines, or paths alone, into a table indexed by line number."""
    if re.search(r"_test_split\d\.txt$", list_path.name):
        problem = "is an HMDB split file: its numbers mean train and test, and are not labels"
        raise InputError(f"{list_path} {problem}. Write a manifest with path,label,split.")
    lines = split_list_lines(read_text(list_path), str(list_path))
    file_matches = {row: _FILE_LINE.fullmatch(line) for row, line in lines.items()}
    first_file_row = next((row for row, match in file_matches.items() if match), 0)
    rows = {}
    for row, line in lines.items():
        if match := file_matches[row]:
            rows[row] = match.groups()
        elif cells := _parse_directory_line(line, list_path.parent, bool(first_file_row)):
            rows[row] = cells
        elif row > first_file_row or re.search(r"[\t,;]\s*[^\s,;]", line):
            raise InputError(f"{list_path}, row {row}: {line[:80]!r} is no video. {_HEADER_HINT}")
    table = pd.DataFrame(list(rows.values()), list(rows), ["path", "label"], dtype="str")
    if not first_file_row and not any(_is_directory(list_path.parent, p) for p in table["path"]):
        raise InputError(f"{list_path} has no column 'path', and names no videos. {_HEADER_HINT}")
    labels = table["label"].str.rstrip(",; \t")
    has_columns = labels.str.contains(r'^[^"].*[\t,;]|"\s*[\t,;]|^[\d.]+ +[\d.]+(?: |$)')
    validate_rows(has_columns, str(list_path), f"{{}} is more than a label. {_HEADER_HINT}", labels)
    table["path"] = unescape_formulas(table["path"])
    table["label"] = unescape_formulas(labels.str.strip('"'))
    if table["label"].isna().all():  # As in UCF101's test lists, the paths may be class/file.
        parents = table["path"].str.extract(r"^(?:\.[/\\])?([^/\\]+)[/\\][^/\\]+$")[0]
        if parents.notna().all() and parents.nunique() > 1:
            split_level = find_split_level(parents.to_frame(), min_role_count=1)
            table["split" if split_level else "label"] = split_level[1] if split_level else parents
    return table


def _check_no_unnamed_split(root: Path, levels: pd.DataFrame) -> None:
    """Raise if the top level, such as train and unseen, may hold either splits or classes."""
    subdirectories: dict[str, set[str]] = {}
    for name, child in levels.iloc[:, :2].dropna().drop_duplicates().to_numpy():
        subdirectories.setdefault(name, set()).add(child)
    if len(subdirectories) == 2 and "train" in map(get_split_role, subdirectories):
        first, second = subdirectories.values()
        if len(first & second) > 1:
            problem = f"the directories {' and '.join(subdirectories)} may be splits or classes"
            raise InputError(f"{root}: {problem}. Name them train and test, or write a manifest.")


def _parse_directory_line(line: str, base: Path, must_exist: bool) -> tuple[str, str | None] | None:
    """Return the path and label in `line`, preferring a parse whose directory is in `base`."""
    match = _DIRECTORY_LINE.fullmatch(line)
    assert match
    default = (match[1], match[2] or match[3])
    parses = ((line, None), default, line.partition(" ")[::2])
    return next((p for p in parses if _is_directory(base, p[0])), None if must_exist else default)


def _is_directory(base: Path, path: str) -> bool:
    return os.path.isdir(base / path.replace("\\", "/"))  # noqa: PTH112 (never raises)


def _walk_directory(
    directory: str, parts: PathParts, ancestors: set[str], extra_suffixes: Collection[str]
) -> Iterator[PathParts]:
    if (real_path := os.path.realpath(directory)) in ancestors:  # a cycle of links
        return
    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if not _SYSTEM_NAME.fullmatch(entry.name)]
    image_count, video_count, ancestors = 0, 0, ancestors | {real_path}
    for entry in sorted(entries, key=lambda entry: entry.name):
        suffix, entry_parts = entry.name[entry.name.rfind(".") :].lower(), (*parts, entry.name)
        if entry.is_dir():
            for video_parts in _walk_directory(entry.path, entry_parts, ancestors, extra_suffixes):
                video_count += 1
                yield video_parts
        elif suffix in VIDEO_SUFFIXES or suffix in extra_suffixes:
            video_count += suffix not in extra_suffixes
            yield entry_parts
        elif suffix in IMAGE_SUFFIXES:
            image_count += 1
    # Images beside videos are thumbnails, and a single image is a poster.
    if image_count > 1 and not video_count:
        yield parts
