"""A prefixes table as a temporary run, so that dashboards and notebooks need read only runs."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.data.class_lists import normalize_class_name
from vidinterp.data.manifest import make_paths_absolute
from vidinterp.data.segments import read_segments
from vidinterp.data.tables import TableSource, find_table_header, get_source_name, normalize_header
from vidinterp.finterp.prefix_table import read_prefix_table
from vidinterp.runs.imported import write_imported_run
from vidinterp.runs.run import ScanRun
from vidinterp.utils.files import resolve_path
from vidinterp.video.reader import VIDEO_SUFFIXES

_IDENTIFYING_COLUMNS = ("x", "predicted")  # No manifest has both.
_OPTIONAL_COLUMNS = ("trained_on", "label_rank")


def is_prefix_table(source: Any) -> bool:
    """Return whether `source` is a DataFrame or a file with the header of a prefixes table."""
    keys: set[str] = set()
    if isinstance(source, pd.DataFrame):
        keys = set(map(normalize_header, [*source.columns, *source.index.names]))
    elif isinstance(source, str | os.PathLike):
        path = resolve_path(source)
        if path.is_file() and path.suffix.lower() not in VIDEO_SUFFIXES:
            keys = find_table_header(path, ["video", *_IDENTIFYING_COLUMNS]).keys
    return keys.issuperset(_IDENTIFYING_COLUMNS)


def create_table_run(source: TableSource, default_name: str = "table") -> ScanRun:
    """Store a prefixes table as a run without logits, which is deleted when this process exits."""
    table = read_prefix_table(source)
    names = pd.concat([table.rows["label"], table.rows["predicted"]]).unique().tolist()
    class_by_key = {normalize_class_name(name): name for name in reversed(names)}
    spellings = {name: class_by_key[normalize_class_name(name)] for name in names}
    rows = table.rows.reindex(columns=table.rows.columns.union(ScanRun.norm_columns, sort=False))
    rows = rows.assign(**{name: rows[name].map(spellings) for name in ("label", "predicted")})
    if "label_rank" in rows:
        rows["label_rank"] = pd.to_numeric(rows["label_rank"], errors="coerce")
    table = table.replace_rows(rows)
    stored_names = rows.columns.intersection([*ScanRun.columns, *_OPTIONAL_COLUMNS])
    columns = {name: np.array(table.get_array(name).tolist()) for name in stored_names}

    final_rows = table.final_rows
    videos = final_rows.drop(columns=stored_names)
    paths = videos.get("path", videos["video"]).fillna(videos["video"])
    videos["path"] = make_paths_absolute(paths, table.path.parent if table.path else Path.cwd())
    videos["label"] = final_rows["label"].where(final_rows["labelled"])
    videos = read_segments(videos, get_source_name(source), decimal_point=True)

    root = Path(tempfile.mkdtemp(prefix="vidinterp-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    # A run is named by the end of its path, so the path ends as that of the file does.
    parts = (*table.path.parent.parts[1:], table.path.stem) if table.path else (default_name,)
    return write_imported_run(
        root.joinpath(*parts), videos, sorted(class_by_key.values()), columns, None
    )
