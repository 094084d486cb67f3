"""Exporting tracks to a file or to a dataset of images."""

import io
import json
import re
import zipfile
from pathlib import Path

import pandas as pd

from vidinterp.annotations.formats import coco, cvat_writer, images, label_studio_writer, mot, yolo
from vidinterp.annotations.formats.keyframes import create_task
from vidinterp.annotations.formats.sources import TracksSource
from vidinterp.annotations.formats.ucf101_24 import encode_ucf
from vidinterp.annotations.tracks import assign_classes, resolve_tracks
from vidinterp.annotations.video_matcher import create_video_slug
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data import tables
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.tables import TableSource
from vidinterp.errors import InputError
from vidinterp.utils.files import (
    PathLike,
    atomic_directory,
    atomic_write,
    check_empty_directory,
    resolve_path,
)

_FORMAT_BY_SUFFIX = {".csv": "csv", ".xml": "cvat", ".zip": "cvat"}
_FORMAT_BY_SUFFIX |= {".json": "label-studio", ".pkl": "ucf101-24"}
_DATASET_FORMATS = ("coco", "yolo", "mot")
DENSE_FORMATS = ("csv", *_DATASET_FORMATS)  # These keep filled boxes.
_FORMAT_NAME = re.compile(
    r"(?<![a-z])(?:ava|coco|mscoco|cvat|datumaro|kitti|label.?me|label.?studio|mots?|motchallenge"
    r"|pascal.?voc|voc|yolo)(?![a-uw-z]|v[a-z])"
)


def write_tracks(
    tracks: TracksSource,
    path: PathLike,
    videos: TableSource | None = None,
    *,
    overwrite: bool = False,
    format: str | None = None,
) -> Path:
    """Write tracks for another program, with the frames as images if its format needs them.

    Args:
        tracks: Anything that `read_tracks` reads. CSV, COCO, YOLO and MOT also keep the filled
            boxes and the weights of `fill_tracks`, and CSV its `confidence`.
        path: For COCO, YOLO and MOT, a new or empty directory. COCO also takes a .json file, with
            the images beside it. Otherwise a file, whose suffix selects the format: .csv, CVAT's
            .xml (one video) or .zip, Label Studio's .json or UCF101-24's .pkl.
        videos: The manifest. COCO, YOLO and MOT need the videos, Label Studio their sizes and
            rates, and any format but CSV a segment's offset.
        overwrite: Whether to replace an existing file. A directory is never replaced.
        format: "coco", "yolo" or "mot". Or "csv", "cvat", "label-studio" or "ucf101-24", which
            is required only if the file name suggests another format, as voc.xml does.

    Returns:
        `path`.

    Raises:
        InputError: If `path` exists or does not match the format, or `tracks` are invalid.

    Example:
        >>> vi.write_tracks("labels.csv", "labels-cvat.zip", "manifest.csv")
        >>> vi.write_tracks("labels.csv", "dataset", "manifest.csv", format="yolo")
    """
    path = resolve_path(path)
    format = validate_output(path, format, overwrite)
    if format in _DATASET_FORMATS and videos is None:
        raise InputError(f"format={format!r} needs the frames as images. Pass videos.")
    manifest = None if videos is None else parse_manifest(videos)
    resolver = VideoResolver(manifest)
    table = resolve_tracks(tracks, resolver, dense=format in DENSE_FORMATS)
    if format in _DATASET_FORMATS and manifest is not None:
        table = assign_classes(table, manifest)
        dataset = images.create_dataset(table, manifest, resolver, has_all_frames=format == "mot")
        _write_dataset(dataset, format, resolver, path)
        return path
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(_encode_tracks(table, path.suffix.lower(), resolver))
    return path


def validate_output(path: Path, format: str | None, overwrite: bool) -> str:
    """Check these parameters of `write_tracks`, and return the name of the format to write."""
    suffix = path.suffix.lower()
    if (name := tables.normalize_header(format)) not in _DATASET_FORMATS:
        _validate_output_name(path, format)
        name = _FORMAT_BY_SUFFIX[suffix]
    elif (name, suffix) != ("coco", ".json"):
        if suffix in {*_FORMAT_BY_SUFFIX, ".txt", ".yaml"}:
            problem = f"format={format!r} writes a directory, but {path} is named like a file."
            raise InputError(problem)
        check_empty_directory(path)
        return name
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another path, or pass overwrite=True.")
    return name


def _write_dataset(
    dataset: images.ImageDataset, format: str, resolver: VideoResolver, path: Path
) -> None:
    if path.suffix.lower() == ".json":
        images.save_images(dataset.frames, resolver, path.parent)
        return coco.write_coco(dataset, path.parent, path.name)
    with atomic_directory(path) as directory:
        if format == "mot":
            return mot.write_mot(dataset, resolver, directory)
        images.save_images(dataset.frames, resolver, directory)
        (coco.write_coco if format == "coco" else yolo.write_yolo)(dataset, directory)


def _validate_output_name(path: Path, requested_format: str | None) -> None:
    if not (actual_format := _FORMAT_BY_SUFFIX.get(path.suffix.lower())):
        hint = "End its name in .csv, .xml, .zip, .json or .pkl, or pass format coco, yolo or mot."
        raise InputError(f"Cannot write {path} with format={requested_format!r}. {hint}")
    choices = ", ".join(f"{suffix} ({name})" for suffix, name in _FORMAT_BY_SUFFIX.items())
    choices += ", and with format= also coco, yolo and mot"
    if requested_format is not None:
        if tables.normalize_header(requested_format) != tables.normalize_header(actual_format):
            problem = f"format={requested_format!r} does not match the suffix of {path}"
            raise InputError(f"{problem}. Choose from: {choices}.")
        return
    stem = re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", path.stem).lower()
    stem = re.sub("^instances_(train|val|test|default)", "coco ", stem)  # COCO's file names
    named_formats = set(map(tables.normalize_header, _FORMAT_NAME.findall(stem)))
    if actual_format == "csv":  # A table is often named after the tool that it came from.
        named_formats -= {"cvat", "labelstudio"}
    if named_formats and tables.normalize_header(actual_format) not in named_formats:
        raise InputError(
            f"{path} is named like a {min(named_formats)} file, but its format is {actual_format}. "
            f"The formats are {choices}. Rename it, or confirm with format={actual_format!r}."
        )


def _encode_tracks(tracks: pd.DataFrame, suffix: str, resolver: VideoResolver) -> bytes:
    if suffix == ".csv":
        return tables.format_csv(tracks).encode()
    if suffix == ".pkl":
        return encode_ucf(tracks, resolver)
    tasks = [create_task(resolver, str(v), rows) for v, rows in tracks.groupby("video", sort=False)]
    if suffix == ".json":
        return json.dumps(label_studio_writer.create_entries(tasks, resolver)).encode()
    if suffix == ".xml":
        if len(tasks) != 1:
            raise InputError(f"A CVAT file holds one video, not {len(tasks):,}. Write a .zip.")
        return cvat_writer.encode_cvat_task(tasks[0], resolver)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for task in tasks:
            name = f"{create_video_slug(task.video)}.xml"
            archive.writestr(name, cvat_writer.encode_cvat_task(task, resolver))
    return buffer.getvalue()
