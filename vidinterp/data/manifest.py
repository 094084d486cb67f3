"""The manifest: one row for each video, from a table, a list, a directory or a video file."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from vidinterp.data import tables
from vidinterp.data.columns import check_no_total_row, convert_to_text, is_in, validate_rows
from vidinterp.data.discovery import infer_directory_labels, list_directory, read_video_list
from vidinterp.data.segments import check_no_ambiguous_start_column, read_segments
from vidinterp.data.split_names import infer_splits
from vidinterp.errors import InputError
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.video.reader import VIDEO_SUFFIXES

# Each in order of preference.
_ALIASES = {
    "path": ("file", "file name", "file path", "video path", "video file"),
    "label": (
        *("class", "class name", "label name", "labels", "action", "gloss", "category", "tag"),
        *("activity", "action name", "action label", "action class", "class label", "class id"),
        *("label id", "target", "target name", "target label", "target class", "ground truth"),
        *("true label", "gt label", "activity name", "activity label", "gesture", "exercise"),
    ),
}
_PATH_HEADERS = ("video", "path", *_ALIASES["path"])
# These name the path only in a table that has none of _PATH_HEADERS.
_FALLBACK_PATH_HEADERS = ("clip path", "clip file", "video file name", "video name", "clip name")
_STANDARD_COLUMNS = ("video", "path", "label", "split", "start", "end")
_SAMPLE_PATH_COUNT = 50


def read_manifest(source: tables.TableSource) -> pd.DataFrame:
    """List videos with their labels, splits and segments, without opening them.

    Args:
        source: A CSV or TSV file, a list of "path label" lines, a directory, one video or a
            DataFrame. Paths are relative to the file, or for a DataFrame to the working directory.

    Returns:
        A row for each video: `video` (a unique id), `path` (absolute), `label` (missing if there
        is none), then `split`, `start` and `end` (seconds) if `source` has them, then its other
        columns. Splits may also come from a column such as `subset`, or from the paths. The
        result is a valid `source`, and reads back unchanged.

    Raises:
        InputError: `source` is unreadable or ambiguous, lists no videos, or has conflicting rows.

    Example:
        >>> videos = vi.read_manifest("clips/")
        >>> videos.groupby(["split", "label"]).size()
    """
    return parse_manifest(source)


def parse_manifest(source: tables.TableSource) -> pd.DataFrame:
    """Return the table that `read_manifest` documents."""
    source_name = tables.get_source_name(source)
    rows, base_directory, decimal_point = _load_source(source)
    table = tables.read_table(rows, aliases=_ALIASES)
    if table.empty:
        raise InputError(f"{source_name} lists no videos.")
    if "path" not in table and "video" not in table:
        table = table.rename(columns={_find_path_column(table, source_name): "path"})
    has_ids = "video" in table and "path" in table
    raw_paths = convert_to_text(table["path" if "path" in table else "video"])
    validate_rows(raw_paths.isna(), source_name, "the path is empty. Add it, or delete the row.")
    check_no_total_row(raw_paths, source_name)
    raw_paths = _convert_backslashes(raw_paths)
    if isinstance(source, pd.DataFrame):
        paths = make_paths_absolute(raw_paths, base_directory)
        is_parsed = tuple(table)[:3] == _STANDARD_COLUMNS[:3] and paths.equals(raw_paths)
    else:
        paths, is_parsed = _resolve_paths(raw_paths, base_directory, Path(source)), False
    table["path"] = paths
    if "label" not in table:
        table["label"] = pd.Series(np.nan, table.index, "str")
    table = read_segments(table, source_name, decimal_point=decimal_point)
    if not is_parsed:  # A run's stored manifest must stay readable.
        check_no_ambiguous_start_column(table, source_name)
    is_unsplit = "split" not in table or table["split"].isna().all()
    if is_unsplit and (splits := infer_splits(table, source_name)) is not None:
        table["split"] = splits
    table = _drop_duplicate_rows(_assign_video_ids(table, raw_paths, has_ids), has_ids, source_name)
    leading = [column for column in _STANDARD_COLUMNS if column in table]
    return table[[*leading, *table.columns.drop(leading)]].reset_index(drop=True)


def relocate_videos(recorded: pd.DataFrame, videos: tables.TableSource) -> pd.DataFrame:
    """Return `recorded` with the paths that its videos have in `videos`.

    Videos match by id, or else by the shortest path suffix that is unique in both tables. An
    unmatched video keeps its path.
    """
    current = parse_manifest(videos)
    paths = recorded["video"].map(current.set_index("video")["path"])
    if paths.isna().any():
        moves = _match_path_suffixes(*(t["path"].unique().tolist() for t in (recorded, current)))
        paths = paths.astype("str").fillna(recorded["path"].map(moves).astype("str"))
    if paths.isna().all():
        problem = f"has none of the run's videos, such as {recorded['video'].iloc[0]!r}"
        raise InputError(f"{tables.get_source_name(videos)} {problem}. Pass their new directory.")
    return recorded.assign(path=paths.fillna(recorded["path"]))


def make_paths_absolute(paths: pd.Series, base_directory: Path) -> pd.Series:
    """Return normalized absolute paths for POSIX or Windows paths relative to `base_directory`."""
    paths = _convert_backslashes(paths)
    is_in_home = paths.str.startswith("~/")
    paths = paths.mask(is_in_home, paths[is_in_home].map(os.path.expanduser))
    prefix = base_directory.as_posix().rstrip("/") + "/"
    paths = paths.where(paths.str.match("/|[A-Za-z]:/"), prefix + paths)
    needs_normalizing = paths.str.contains(r"/\.\.?(?:/|$)|.//|./$")
    return paths.mask(needs_normalizing, paths[needs_normalizing].map(os.path.normpath))


def _load_source(source: tables.TableSource) -> tuple[tables.TableSource, Path, bool]:
    """Return the source as a table, its paths' base directory, and whether 1.234 is a decimal."""
    if isinstance(source, pd.DataFrame):
        return source, Path.cwd(), True
    path = Path(source).expanduser()
    parent = path.parent.resolve()
    if path.is_dir():
        paths = list_directory(path)
        table = _read_directory_manifest(path, paths)
        if table is None and paths[0] == ".":  # `path` is one image sequence.
            return pd.DataFrame({"path": [path.resolve().name]}), path.resolve().parent, True
        return infer_directory_labels(path, paths) if table is None else table, path.resolve(), True
    if path.is_file() and path.suffix.lower() in VIDEO_SUFFIXES:
        return pd.DataFrame({"video": [path.name], "path": [str(parent / path.name)]}), parent, True
    path_headers = [*_PATH_HEADERS, *_FALLBACK_PATH_HEADERS]
    header = tables.find_table_header(source, [*path_headers, *_STANDARD_COLUMNS])
    if not header.keys & {*map(tables.normalize_header, path_headers)}:
        has_label = header.keys & {"label", *map(tables.normalize_header, _ALIASES["label"])}
        cells = filter(None, header.cells)
        is_data_row = any(_is_video_name(cell) or os.path.isdir(parent / cell) for cell in cells)  # noqa: PTH112 (never raises)
        if is_data_row or not has_label or len(header.keys) < 2:
            return read_video_list(path), parent, True
    return source, parent, header.has_decimal_point


def _read_directory_manifest(root: Path, paths: list[str]) -> pd.DataFrame | None:
    """Return the manifest.csv in `root`, if it has labels, splits or segments.

    `paths` are the videos under `root`. They replace the manifest's if the directory was moved.
    """
    if not (manifest_path := root / "manifest.csv").is_file():
        return None
    try:
        videos = parse_manifest(manifest_path)
        if videos.filter(_STANDARD_COLUMNS[2:]).isna().all(axis=None):
            return None
        if any(map(os.path.exists, videos["path"])):
            return videos
        current_paths = f"{root.resolve()}/" + pd.Series(paths, name="path")
        return relocate_videos(videos, current_paths.to_frame())
    except InputError as error:
        hint = f"To list the directory instead, rename {manifest_path}."
        raise InputError(f"{error} {hint}") from None


def _is_video_name(cell: object) -> bool:
    return isinstance(cell, str) and Path(cell.strip()).suffix.lower() in VIDEO_SUFFIXES


def _find_path_column(table: pd.DataFrame, source_name: str) -> str:
    """Return the column with a fallback header, or else the only one that holds video files."""
    columns = {tables.normalize_header(column): column for column in table.columns}
    named = [
        columns[k] for k in map(tables.normalize_header, _FALLBACK_PATH_HEADERS) if k in columns
    ]
    with_files = [c for c in table.columns if any(map(_is_video_name, table[c].dropna()[:1]))]
    for candidates in ([c for c in named if c in with_files][:1], with_files, named[:1]):
        if len(candidates) == 1:
            return candidates[0]
    header = ", ".join(map(str, table.columns))
    raise InputError(f"{source_name} has no column 'path', only {header}. Rename one to 'path'.")


def _resolve_paths(paths: pd.Series, base_directory: Path, manifest_path: Path) -> pd.Series:
    """Return absolute paths, from `base_directory` unless the files exist in a Kaggle layout.

    Kaggle datasets write /train/a.mp4 for a path from the manifest's directory, and list the
    content of train/ by file name in train.csv.
    """
    sample = paths.iloc[:: len(paths) // _SAMPLE_PATH_COUNT + 1]
    for prefix in ("", "./", f"./{manifest_path.stem}/"):
        if any(map(os.path.exists, make_paths_absolute(prefix + sample, base_directory))):
            return make_paths_absolute(prefix + paths, base_directory)
    return make_paths_absolute(paths, base_directory)


def _convert_backslashes(paths: pd.Series) -> pd.Series:
    # A path from the POSIX root was not written on Windows: a backslash there is part of a name.
    return paths.where(paths.str.startswith("/"), paths.str.replace("\\", "/"))


def _assign_video_ids(table: pd.DataFrame, raw_paths: pd.Series, has_ids: bool) -> pd.DataFrame:
    """Set `video` to "path@start-end". An explicit id gets the times only if segments share it."""
    ids = table["video"].fillna(raw_paths) if has_ids else raw_paths
    if "start" in table:
        needs_times = table["start"].notna() | table["end"].notna()
        if has_ids and needs_times.any():
            segment_ids = ids[~table.duplicated(["video", "start", "end"])]
            needs_times &= table["video"].isna() | is_in(ids, segment_ids[segment_ids.duplicated()])
        times = table.loc[needs_times, ["start", "end"]].fillna({"start": 0}).to_numpy().tolist()
        suffixes = [f"@{start:.15g}-{end:.15g}".replace("nan", "end") for start, end in times]
        ids = ids + pd.Series(suffixes, ids.index[needs_times], "str").reindex(ids.index).fillna("")
    return table.assign(video=ids)


def _drop_duplicate_rows(table: pd.DataFrame, has_ids: bool, source_name: str) -> pd.DataFrame:
    """Drop rows that repeat an earlier video, and raise if their other values conflict."""
    value_columns = [column for column in _STANDARD_COLUMNS[1:] if column in table]
    key_columns = ["video"] if has_ids else [c for c in ("path", "start", "end") if c in table]
    is_duplicate = table.duplicated(key_columns)
    if is_duplicate.any():
        is_conflict = is_duplicate & ~table.duplicated([*{*key_columns, *value_columns}])
        problem = "{} is listed above with another path, label or split. Keep one of the rows."
        validate_rows(is_conflict, source_name, problem, table["video"])
        rows = format_count(is_duplicate.sum(), "duplicate row")
        logger.info(f"{source_name}: dropped {rows}, from row {is_duplicate.idxmax()}.")
    return table[~is_duplicate]


def _match_path_suffixes(old_paths: list[str], new_paths: list[str]) -> dict[str, str]:
    """Map each old path to the new one with which it shares a suffix that is unique in both."""
    moves: dict[str, str] = {}
    depth = 0
    while old_paths and new_paths:
        depth += 1
        old = {path: "/".join(path.split("/")[-depth:]) for path in old_paths}
        new = {path: "/".join(path.split("/")[-depth:]) for path in new_paths}
        old_counts, new_counts = Counter(old.values()), Counter(new.values())
        new_path = {suffix: path for path, suffix in new.items()}
        moves |= {p: new_path[s] for p, s in old.items() if old_counts[s] == new_counts[s] == 1}
        old_paths = [p for p, s in old.items() if p not in moves and new_counts[s] and p != s]
        new_paths = [path for path, suffix in new.items() if old_counts[suffix]]
    return moves
