"""Which videos of a scan the model was fine-tuned on.

A mark is an empty file, named after a record's input hash. It is written before the record, so
it follows a renamed video, and a killed scan has one for each finished video.
"""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from vidinterp.data.split_names import get_split_role
from vidinterp.runs.records import RecordFileName

UNASSIGNED_SPLIT = "unassigned"
TRAINED_SUFFIX = " (trained on)"
_UNSEEN_SUFFIX = " (unseen)"
_DIRECTORY = "training"


def write_mark(run_directory: Path, input_hash: str, *, trained_on: bool) -> None:
    directory = run_directory / _DIRECTORY
    directory.mkdir(exist_ok=True)
    (directory / f"{input_hash}.{'seen' if trained_on else 'unseen'}").touch()


def read_marks(run_directory: Path, finished: Mapping[str, RecordFileName]) -> dict[str, bool]:
    """Return whether the model was trained on each video of `finished` that has a mark."""
    marks = {
        path.stem: trained_on
        for suffix, trained_on in (("unseen", False), ("seen", True))
        for path in (run_directory / _DIRECTORY).glob(f"*.{suffix}")
    }
    return {video: marks[name.inputs] for video, name in finished.items() if name.inputs in marks}


def is_training_split(split: str) -> bool:
    """Return whether the name `split` denotes training videos."""
    is_named_train = split.startswith("train") or get_split_role(split) == "train"
    return is_named_train or split.endswith(TRAINED_SUFFIX)


def separate_training_videos(videos: pd.DataFrame, marks: Mapping[str, bool]) -> pd.DataFrame:
    """Return `videos` with splits that never mix training videos and others.

    A training video keeps a split such as "train", and otherwise gets one such as
    "test (trained on)". Without splits, it gets "train".
    """
    if not any(marks.values()):
        return videos
    trained_on = videos["video"].map(dict(marks))
    is_seen, is_unseen = trained_on.eq(True), trained_on.eq(False)
    splits = videos.get("split", pd.Series(index=videos.index, dtype="str")).astype("str")
    if splits.isna().all():
        return videos.assign(split=splits.mask(is_seen, "train"))
    has_train_name = splits.isin(list(filter(is_training_split, splits.dropna().unique())))
    is_mixed = is_unseen & has_train_name & splits.isin(splits[is_seen].unique())
    trained_names = splits.fillna(UNASSIGNED_SPLIT) + TRAINED_SUFFIX
    splits = splits.mask(is_seen & ~has_train_name, trained_names)
    return videos.assign(split=splits.mask(is_mixed, splits + _UNSEEN_SUFFIX))
