"""Finding videos that are in both the training data and the held-out data."""

import hashlib
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from vidinterp.data.split_names import get_split_role
from vidinterp.errors import InputError
from vidinterp.utils.concurrency import capture_input_error, map_reads
from vidinterp.video.fingerprint import compute_content_digest
from vidinterp.video.image_sequence import IMAGE_SUFFIXES
from vidinterp.video.reader import Video, open_video

_SAMPLE_BYTES = 4096
_IMAGE_SUFFIXES = tuple(IMAGE_SUFFIXES)


def check_leakage(videos: pd.DataFrame, training_split: str | None = None) -> None:
    """Raise if a training video of a manifest has the same content as one in another split.

    Segments of one file are the same video only if they overlap. Unreadable files are left for
    the job to report. `training_split` counts as training data whatever its name.
    """
    rows = videos.reindex(columns=["video", "path", "split", "start", "end"]).dropna(subset="split")
    names = [n for n in rows["split"].unique() if get_split_role(n) == "train"]
    rows["is_training"] = rows["split"].isin([*names, training_split])
    # Size, sample, then all content: each is computed only for the remaining collisions.
    for get_key in (lambda path: _find_sample_file(path)[1], _hash_sample, compute_content_digest):
        if rows["is_training"].nunique() < 2:
            return
        rows = rows.assign(content=_map_paths(get_key, rows["path"]))
        rows = _keep_overlapping(rows.dropna(subset="content"))
    held_out = rows[~rows["is_training"]].to_dict("records")
    # Failed downloads are often byte-identical, and are not videos.
    readable = (row for row in held_out if isinstance(capture_input_error(open_video, row), Video))
    if (leaked := next(readable, None)) is None:
        return
    pair = pd.concat([rows[rows["is_training"]], pd.DataFrame([leaked])], ignore_index=True)
    original = _keep_overlapping(pair).iloc[0]
    others = f" Up to {len(held_out):,} held-out videos are affected." * (len(held_out) > 1)
    raise InputError(
        f"Video {leaked['video']!r} of split {leaked['split']!r} is a copy of the training video "
        f"{original['video']!r} of split {original['split']!r}, or overlaps it.{others} "
        "Remove one of each pair from the manifest, or put both in the same split."
    )


def _keep_overlapping(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the rows that share `content` and time with a row of the opposite `is_training`."""
    rows = rows.assign(start=rows["start"].fillna(0), end=rows["end"].fillna(np.inf))
    rows = rows[rows.groupby("content")["is_training"].transform("nunique") == 2]
    rows = rows.sort_values("start", kind="stable")
    overlaps = pd.Series(False, rows.index)
    for side in (rows["is_training"], ~rows["is_training"]):
        ends = rows["end"].where(~side, -np.inf).groupby(rows["content"])
        starts = rows["start"].where(~side, np.inf)[::-1].groupby(rows["content"])
        overlaps |= side & ((ends.cummax() > rows["start"]) | (starts.cummin()[::-1] < rows["end"]))
    return rows[overlaps]


def _map_paths(function: Callable[[str], object], paths: pd.Series) -> list[object]:
    """Apply `function` once to each distinct path. The result is None where it raises OSError."""

    def apply_to_path(path: str) -> object:
        try:
            return function(path)
        except OSError:
            return None

    distinct = paths.unique().tolist()
    results = dict(zip(distinct, map_reads(apply_to_path, distinct), strict=True))
    return [results[path] for path in paths.tolist()]


def _find_sample_file(path: str) -> tuple[str, int]:
    """Return the video file, or the last frame of a frame directory, and its size in bytes."""
    status = Path(path).stat()
    if stat.S_ISDIR(status.st_mode):
        # `list_frame_files` parses every name, which is too slow for a whole dataset.
        names = [n for n in os.listdir(path) if n.lower().endswith(_IMAGE_SUFFIXES) and n[0] != "."]  # noqa: PTH208
        names = sorted(sorted(names), key=len)
        last = next((name for name in reversed(names) if re.search(r"\d", name)), None)
        if names:
            path = f"{path}/{last or names[-1]}"
            status = Path(path).stat()
    if not stat.S_ISREG(status.st_mode):
        raise FileNotFoundError(path)
    return path, status.st_size


def _hash_sample(path: str) -> str:
    """Hash the size and the middle of the sample file. Headers are similar across a dataset."""
    file, size = _find_sample_file(path)
    with Path(file).open("rb") as stream:
        stream.seek(size // 2)
        return f"{size}:{hashlib.sha256(stream.read(_SAMPLE_BYTES)).hexdigest()}"
