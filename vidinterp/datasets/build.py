"""Building a manifest from a public dataset's index files and the videos on disk."""

import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import TRACK_COLUMNS
from vidinterp.data.columns import is_in
from vidinterp.data.tables import format_csv, normalize_header
from vidinterp.datasets import parsers
from vidinterp.datasets.file_index import DatasetFileIndex
from vidinterp.datasets.parsers import DatasetListing
from vidinterp.errors import InputError
from vidinterp.utils.concurrency import map_concurrently
from vidinterp.utils.files import PathLike, atomic_write, resolve_path
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.validation import check_choice
from vidinterp.video.image_sequence import list_frame_files
from vidinterp.video.reader import Video

# Each dataset's parser, and its number of official folds.
DATASETS = {
    "kinetics400": (parsers.parse_kinetics400, 1),
    "diving48": (parsers.parse_diving48, 1),
    "uav-human": (parsers.parse_uav_human, 2),
    "ucf101": (parsers.parse_ucf101, 3),
    "ucf101-24": (parsers.parse_ucf101_24, 3),
    "jhmdb": (parsers.parse_jhmdb, 3),
    "davis": (parsers.parse_davis, 1),
    "youtube-vos": (parsers.parse_youtube_vos, 1),
}
_SIDECAR_SUFFIX = r"-(classes\.txt|(hierarchy|takeoff|somersaults|tracks|missing)\.csv)"


def build_manifest(
    dataset: str,
    root: PathLike,
    out: PathLike,
    index: PathLike | None = None,
    fold: int = 1,
    subset: int | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write the manifest `out`, and sidecar files of the dataset's classes, hierarchies and tracks.

    `subset` is one of Finterp's sets of Kinetics classes. Returns each split's video counts:
    `listed`, `on_disk` and `missing`.
    """
    name = {normalize_header(name): name for name in DATASETS}.get(normalize_header(dataset))
    parse, fold_count = DATASETS[check_choice(name or dataset, "dataset", DATASETS)]
    check_choice(fold, f"--fold of {name}", range(1, fold_count + 1))
    if subset is not None and (name != "kinetics400" or subset not in (1, 2, 3)):
        raise InputError(f"--set is for kinetics400, and must be 1, 2 or 3, got {subset}.")
    if (manifest_path := resolve_path(out)).is_dir():
        raise InputError(f"--out must be a file such as videos.csv, got the directory {out}.")
    files = DatasetFileIndex(root, index)
    listing = parse(files, (subset or 0) if name == "kinetics400" else fold)
    videos, exists = _locate_videos(listing.rows, files)

    sidecars: dict[str, Any] = {"classes.txt": listing.classes}
    sidecars |= {f"{name}.csv": table for name, table in listing.hierarchies.items()}
    manifest = videos[exists] if exists.any() else videos
    linked_frames: dict[str, list[Path]] = {}
    if listing.read_boxes:
        manifest, tracks = _read_tracks(manifest, listing, files.root, linked_frames)
        sidecars["tracks.csv"] = tracks
    if exists.any() and not exists.all():
        sidecars["missing.csv"] = _rebase_paths(videos[~exists], files.root, manifest_path)
    manifest = _rebase_paths(manifest, files.root, manifest_path)
    link_directory = f".{manifest_path.stem}-frames/"  # hidden from directory listings
    is_linked = is_in(manifest["video"], linked_frames.keys())
    manifest.loc[is_linked, "path"] = link_directory + manifest["video"][is_linked]
    _write_files(manifest, sidecars, manifest_path, overwrite)
    for video, frames in linked_frames.items():
        _link_frames(frames, manifest_path.parent / link_directory / video)

    summary = f"Missing on disk: {(~exists).sum():,} of {format_count(len(videos), 'video')}."
    if not exists.any():
        summary += f" The manifest expects paths like {files.root / videos['path'].iloc[0]}."
    logger.info(summary + " The manifest omits them." * ("missing.csv" in sidecars))
    counts = exists.groupby(videos["split"].fillna("all"), sort=False)
    table = counts.agg(listed="size", on_disk="sum").reset_index()
    return table.assign(missing=table["listed"] - table["on_disk"])


def _locate_videos(rows: list, files: DatasetFileIndex) -> tuple[pd.DataFrame, pd.Series]:
    """Return the videos with paths relative to the root, and whether each exists."""
    columns = ["video", "path", "label", "split"]
    videos = pd.DataFrame(rows, columns=columns, dtype="str").drop_duplicates()
    conflicts = videos["video"][videos["video"].duplicated()].drop_duplicates()
    _log_affected(conflicts, "video", "omitted for having two splits or two labels")
    videos = videos[~is_in(videos["video"], conflicts)]
    if videos.empty:
        raise InputError("The index files list none of the requested videos. Check them.")
    stems = (video.rpartition("/")[2] for video in videos["video"].tolist())
    paths = pd.Series(list(map(files.find_video, stems)), videos.index, "str")
    return videos.assign(path=paths.fillna(videos["path"])), paths.notna()


def _read_tracks(
    videos: pd.DataFrame, listing: DatasetListing, root: Path, linked_frames: dict[str, list[Path]]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the manifest and its dense tracks, both limited to the annotated frames.

    A frame directory takes no `end`, so its annotated frames are added to `linked_frames` instead.
    """

    def read_video_boxes(row: dict[str, str]) -> tuple[pd.DataFrame | None, float, float]:
        """Return the boxes, the frame count and the end time. The last two may be NaN."""
        assert listing.read_boxes
        boxes = listing.read_boxes(row["video"], path := root / row["path"])
        try:
            times = Video(path).times
        except InputError:  # The job that reads the video reports it.
            return boxes, np.nan, np.nan
        frame_count = len(times)
        if boxes is not None and listing.ends_with_boxes:
            frame_count = min(frame_count, boxes["frame"].max() + 1)
        if frame_count < len(times) and path.is_file():
            return boxes, frame_count, times[frame_count - 1 : frame_count + 1].mean()
        if frame_count < len(times):
            linked_frames[row["video"]] = list_frame_files(path)[:frame_count]
        return boxes, frame_count, np.nan

    ids, rows = videos["video"], videos[["video", "path"]].to_dict("records")
    results = map_concurrently(read_video_boxes, rows, "Reading boxes")
    boxes, frame_counts, end_times = zip(*results, strict=True)
    videos = videos.assign(end=end_times)
    tables = {video: table for video, table in zip(ids, boxes, strict=True) if table is not None}
    has_boxes = is_in(ids, tables.keys())
    # In an annotated split, a video without boxes would be read as a video without an actor.
    is_kept = has_boxes | ~videos["split"].isin(videos["split"][has_boxes])
    _log_affected(ids[~is_kept], "video", "omitted for missing masks")
    _log_affected(ids[is_kept & ~has_boxes], "video", "without masks, and so without tracks")
    if not tables:
        return videos, pd.DataFrame()
    tracks = pd.concat(tables.values(), ignore_index=True)
    tracks["video"] = np.repeat(list(tables), [len(table) for table in tables.values()])
    annotated = videos.assign(frame_count=frame_counts)[has_boxes].set_index("video")
    return videos[is_kept], _densify_tracks(tracks, annotated)


def _densify_tracks(tracks: pd.DataFrame, videos: pd.DataFrame) -> pd.DataFrame:
    """Add a row for each empty frame, where training would otherwise repeat the nearest box."""
    frame_counts, labels = videos["frame_count"], videos["label"]
    is_past_end = tracks["frame"] >= tracks["video"].map(frame_counts)
    _log_affected(tracks["video"][is_past_end], "row", "past the end of a video dropped")
    tracks = tracks[~is_past_end].astype({"label": "str"})
    tracks["label"] = tracks["label"].fillna(tracks["video"].map(labels)).mask(tracks["x1"].isna())
    frames = pd.DataFrame({"video": frame_counts.index.repeat(frame_counts.fillna(0).astype(int))})
    frames["frame"] = frames.groupby("video").cumcount()
    return tracks.merge(frames, how="outer")[TRACK_COLUMNS]


def _log_affected(videos: pd.Series, noun: str, outcome: str) -> None:
    if len(videos):
        logger.warning(f"{format_count(len(videos), noun)} {outcome}: see {videos.iloc[0]!r}.")


def _link_frames(frames: list[Path], directory: Path) -> None:
    """Replace `directory` by one with a relative symbolic link to each of `frames`."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for file in frames:
        (directory / file.name).symlink_to(os.path.relpath(file, directory.resolve()))


def _rebase_paths(videos: pd.DataFrame, root: Path, manifest_path: Path) -> pd.DataFrame:
    """Prefix `root`: as a relative path if the manifest is inside it or at most two `..` away."""
    directory = manifest_path.parent.resolve()
    ancestors = [path for path in (directory, *directory.parents[:2]) if path.name]
    if directory.is_relative_to(root) or any(map(root.is_relative_to, ancestors)):
        root = Path(os.path.relpath(root, directory))
    prefix = f"{root.as_posix()}/".removeprefix("./")
    return videos.assign(path=prefix + videos["path"]).dropna(axis=1, how="all")


def _write_files(manifest: pd.DataFrame, sidecars: dict, path: Path, overwrite: bool) -> None:
    """Write all files with one mtime, by which a later call recognizes its stale sidecars."""
    files = {path.with_name(f"{path.stem}-{k}"): v for k, v in sidecars.items() if len(v)}
    files[path] = manifest
    if not overwrite and (existing := list(filter(os.path.lexists, files))):
        raise InputError(f"{existing[-1]} exists. Pass another --out, or add --overwrite.")
    previous_mtime, mtime = path.stat().st_mtime_ns if path.exists() else None, time.time_ns()
    for file in set(path.parent.glob("*-*")) - set(files):
        if re.fullmatch(re.escape(path.stem) + _SIDECAR_SUFFIX, file.name) and file.is_file():
            if is_stale := file.stat().st_mtime_ns == previous_mtime:
                file.unlink()
            logger.info(f"{'Removed' if is_stale else 'Kept'} {file}: not part of this manifest.")
    for file, content in files.items():
        text = "\n".join([*content, ""]) if isinstance(content, list) else format_csv(content)
        with atomic_write(file) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", newline="")
            os.utime(temporary_path, ns=(mtime, mtime))
        logger.info(f"Wrote {file}: {format_count(len(content), 'row')}.")
