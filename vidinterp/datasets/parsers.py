"""Parsing each dataset's official index files. docs/reference/manifests.md has the layouts."""

__lazy_modules__ = ["scipy.io"]

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy.io import loadmat

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.annotations.mask_png import list_object_ids, load_mask
from vidinterp.annotations.tracks import parse_tracks
from vidinterp.data import text_files
from vidinterp.data.class_lists import normalize_class_name
from vidinterp.data.tables import read_table
from vidinterp.datasets.file_index import DatasetFileIndex, strip_video_suffix
from vidinterp.errors import InputError
from vidinterp.utils.files import get_resource_directory
from vidinterp.utils.log import logger
from vidinterp.video.image_sequence import list_frame_files

type ListingRow = tuple[str, str, str | None, str | None]  # id, default path, label, split
_UNOFFICIAL_FILE = "is not the official file"


@dataclass
class DatasetListing:
    rows: list[ListingRow] = field(default_factory=list)  # An id ends in its video's stem.
    classes: list[str] = field(default_factory=list)
    hierarchies: dict[str, pd.DataFrame] = field(default_factory=dict)
    # (video id, path) -> dense tracks, or None if the video is not fully annotated
    read_boxes: Callable[[str, Path], pd.DataFrame | None] | None = None
    ends_with_boxes: bool = False  # Frames after the last box are unannotated, not empty.


def parse_kinetics400(files: DatasetFileIndex, subset: int) -> DatasetListing:
    names = {"train": "train", "val": "val(idate)?", "test": "test"}
    patterns = {split: rf"(kinetics[^/]*_)?{name}\.csv" for split, name in names.items()}
    listing, directory = DatasetListing(), get_resource_directory("data_manifests") / "kinetics"
    if subset:
        listing.classes = text_files.read_text(directory / f"set{subset}-classes.txt").splitlines()
        if (hierarchy_path := directory / f"set{subset}-hierarchy.csv").exists():
            listing.hierarchies["hierarchy"] = read_table(hierarchy_path)
    times = ["time_start", "time_end"]
    for split, file in files.find_split_files(patterns, "annotations/{}.csv", _is_kinetics).items():
        table = read_table(file, required=["youtube_id", *times], integer=times)
        table = table.reindex(columns=["youtube_id", *times, "label"])  # test may have no labels
        if subset:
            keys = table["label"].map(normalize_class_name, na_action="ignore")
            table = table[keys.isin([*map(normalize_class_name, listing.classes)])]
        for youtube_id, start, end, label in table.to_numpy().tolist():
            video = f"{youtube_id}_{start:06d}_{end:06d}"
            listing.rows.append((video, f"{split}/{video}.mp4", label, split))
    return listing


def parse_diving48(files: DatasetFileIndex, _: int) -> DatasetListing:
    patterns = {split: f"Diving48_V2_{split}.json" for split in ("train", "test")}
    split_files = files.find_split_files(patterns, "Diving48_V2_{}.json")
    listing, file = DatasetListing(), files.require_file("Diving48_vocab.json")
    with text_files.translate_parse_errors(file, _UNOFFICIAL_FILE):
        vocabulary = text_files.parse_json(text_files.read_text(file), file)
        listing.classes = [" ".join(parts) for parts in vocabulary]
        for index, name in enumerate(["takeoff", "somersaults"]):
            groups = [parts[index] for parts in vocabulary]
            listing.hierarchies[name] = pd.DataFrame({"label": listing.classes, "group": groups})
    class_by_index = dict(enumerate(listing.classes))
    for split, file in split_files.items():
        with text_files.translate_parse_errors(file, _UNOFFICIAL_FILE):
            for clip in text_files.parse_json(text_files.read_text(file), file):
                video, label = clip["vid_name"], class_by_index[clip["label"]]
                listing.rows.append((video, f"rgb/{video}.mp4", label, split))
    return listing


def parse_uav_human(files: DatasetFileIndex, fold: int) -> DatasetListing:
    directory = get_resource_directory("data_manifests") / "uav_human"
    splits = dict(enumerate(read_table(directory / "subjects.csv")[f"split{fold}"]))
    classes = text_files.read_text(directory / "classes.txt").splitlines()
    rows: list[ListingRow] = []
    for stem, paths in files.paths_by_stem.items():
        if match := re.fullmatch(r"P(\d{3})S\w+A(\d{3})R\d\w*", stem):
            subject, action = map(int, match.groups())
            if action >= len(classes):
                raise InputError(f"{files.root / paths[0]}: UAV-Human has no action {action}.")
            rows.append((stem, paths[0], classes[action], splits.get(subject, "test")))
    if not rows:
        raise InputError(f"{files.root} has no video named like P070S01…A031R0_09131758.avi.")
    logger.info("UAV-Human has no list of its videos, so none can be counted as missing.")
    return DatasetListing(rows, classes)


def parse_ucf101(files: DatasetFileIndex, fold: int) -> DatasetListing:
    patterns = {split: f"{split}list{fold:02d}.txt" for split in ("train", "test")}
    lists = files.find_split_files(patterns, f"ucfTrainTestlist/{{}}list{fold:02d}.txt")
    videos = [(video, split) for split, file in lists.items() for video in _read_ucf_list(file)]
    return _create_class_directory_listing(videos, "UCF-101")


def parse_ucf101_24(files: DatasetFileIndex, fold: int) -> DatasetListing:
    test_videos = set(_read_ucf_list(files.require_file(f"testlist{fold:02d}.txt")))
    tracks = parse_tracks(files.require_file("pyannot.pkl"))
    # The annotations define the videos, because the lists also name a few unannotated ones.
    rows_by_video: dict[Any, Any] = tracks.groupby("video").indices
    videos = [(v, "test" if v in test_videos else "train") for v in sorted(rows_by_video)]
    listing = _create_class_directory_listing(videos, "UCF-101")
    listing.read_boxes = lambda video, _: tracks.iloc[rows_by_video[video]]
    return listing


def parse_jhmdb(files: DatasetFileIndex, fold: int) -> DatasetListing:
    suffix, videos = f"_test_split{fold}.txt", []
    for name in sorted({file.name for file in files.find_files(f"[^/]+{suffix}")}):
        for line in _match_lines(files.require_file(name), "(.+) +([12])", "a name, then 1 or 2"):
            video = f"{name.removesuffix(suffix)}/{strip_video_suffix(line[1].strip())}"
            videos.append((video, "train" if line[2] == "1" else "test"))
    if not videos:
        raise InputError(files.describe_missing(f"splits/<class>{suffix}"))
    listing = _create_class_directory_listing(videos, "ReCompress_Videos")
    if masks := {"/".join(f.parts[-3:-1]): f for f in files.find_files("puppet_mask.mat")}:
        listing.read_boxes = lambda v, _: _read_puppet_boxes(masks[v]) if v in masks else None
        listing.ends_with_boxes = True
    else:
        logger.warning(f"No tracks. {files.describe_missing('puppet_mask/*/*/puppet_mask.mat')}")
    return listing


def parse_davis(files: DatasetFileIndex, _: int) -> DatasetListing:
    # The 2017 download has the lists of 2016 too, but not its masks.
    versions = (v for v in ("2017", "480p", "2016") if files.find_files(f"ImageSets/{v}/.*"))
    version = next(versions, "2017")
    videos: list[tuple[str, str | None]] = []
    for split, name in {"train": "train", "val": "val", "test": "test-dev"}.items():
        if file := files.find_file(f"ImageSets/{version}/{name}.txt"):
            lines = _match_lines(file, r"(?:/JPEGImages/\w+/)?([\w-]+)(?:/.*)?", "a sequence")
            videos += [(line[1], split) for line in lines]
    if not videos:
        problem = files.describe_missing("ImageSets/2017/train.txt or ImageSets/480p/train.txt")
        stems = files.paths_by_stem.items()
        if not (videos := [(stem, None) for stem, paths in stems if "JPEGImages/" in str(paths)]):
            raise InputError(problem)
        logger.warning(f"No splits. {problem}")
    listing = DatasetListing([(v, f"JPEGImages/480p/{v}", None, split) for v, split in videos])
    listing.read_boxes = lambda _, directory: _read_object_boxes(directory, {})
    return listing


def parse_youtube_vos(files: DatasetFileIndex, _: int) -> DatasetListing:
    directories = {"train": "train", "val": "valid", "test": "test"}
    patterns = {split: rf"(?:{split}(id)?/meta|meta_{split}\w*)\.json" for split in directories}
    listing, labels = DatasetListing(), {}
    for split, file in files.find_split_files(patterns, "{}/meta.json").items():
        with text_files.translate_parse_errors(file, _UNOFFICIAL_FILE):
            for video, entry in text_files.parse_json(text_files.read_text(file), file)[
                "videos"
            ].items():
                labels[video] = {k: value.get("category") for k, value in entry["objects"].items()}
                path = f"{directories[split]}/JPEGImages/{video}"
                listing.rows.append((video, path, None, split))
    listing.read_boxes = lambda video, directory: _read_object_boxes(directory, labels[video])
    return listing


def _is_kinetics(file: Path) -> bool:
    """Return False for the lists that training code writes under the official names."""
    with file.open("rb") as stream:
        return b"youtube_id" in stream.read(1000)


def _read_ucf_list(file: Path) -> list[str]:
    """Return the video ids. The 1-based labels only repeat the class directories."""
    lines = _match_lines(file, r"(\w+/v_\w+)(?:\.avi)?(?:\s+\d+)?", "Class/v_Class_g01_c01.avi")
    return [line[1] for line in lines]


def _create_class_directory_listing(videos: list[tuple[str, str]], root: str) -> DatasetListing:
    """Create the listing of ("class/stem", split) pairs, whose default paths are under `root`."""
    rows: list = [(v, f"{root}/{v}.avi", v.split("/")[0], split) for v, split in videos]
    return DatasetListing(rows, list(dict.fromkeys(label for _, _, label, _ in rows)))


def _match_lines(file: Path, pattern: str, expected: str) -> Iterator[re.Match[str]]:
    for row, line in text_files.split_list_lines(text_files.read_text(file), str(file)).items():
        if not (match := re.fullmatch(pattern, line)):
            raise InputError(f"{file}, row {row}: expected {expected}, got {line[:80]!r}.")
        yield match


def _read_puppet_boxes(file: Path) -> pd.DataFrame:
    """Read J-HMDB's puppet_mask.mat, whose `part_mask` is [height, width, frames]."""
    try:
        masks = np.atleast_3d(loadmat(file, variable_names=["part_mask"])["part_mask"])
    except Exception as error:  # A damaged MATLAB file can raise almost any type.
        raise InputError(f"{file} is not a puppet mask ({error}). Unpack it again.") from None
    masks = np.ascontiguousarray(masks.transpose(2, 0, 1) > 0).view(np.uint8)
    return _compute_mask_boxes(masks, {})


def _read_object_boxes(directory: Path, labels: Mapping[str, str | None]) -> pd.DataFrame | None:
    """Read the Annotations/ PNGs of a JPEGImages/ `directory`. None unless every frame has one."""
    root, _, video = directory.as_posix().rpartition("/JPEGImages/")
    if not (root and directory.is_dir()):
        return None
    masks = [Path(root, "Annotations", video, f"{f.stem}.png") for f in list_frame_files(directory)]
    is_complete = all(map(Path.is_file, masks))
    return _compute_mask_boxes(map(load_mask, masks), labels) if is_complete else None


def _compute_mask_boxes(masks: Iterable[np.ndarray], labels: Mapping) -> pd.DataFrame:
    """Return a box for each object id in each uint8 mask, and a boxless row for an empty mask."""
    rows: list[tuple] = []
    for frame, mask in enumerate(masks):
        boxes = {str(i): Image.fromarray(mask == i).getbbox() or () for i in list_object_ids(mask)}
        rows += [(frame, track, labels.get(track), *box) for track, box in boxes.items()]
        rows += [] if boxes else [(frame, *[np.nan] * 6)]
    return pd.DataFrame(rows, columns=["frame", "track", "label", *BOX_COLUMNS])
