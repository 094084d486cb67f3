"""Frames as image files, which the COCO, YOLO and MOT formats annotate."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from vidinterp.annotations.box_validation import OPTIONAL_SIZE_COLUMNS
from vidinterp.annotations.boxes import BOX_COLUMNS, cast_track_columns, find_track_spans
from vidinterp.annotations.formats.table import read_frame_table
from vidinterp.annotations.video_matcher import create_video_slug
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.columns import convert_to_text, is_in
from vidinterp.errors import InputError
from vidinterp.utils.concurrency import map_concurrently
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.video.image_sequence import list_frame_files
from vidinterp.video.reader import count_frames, open_video

INDEX_NAME = "frame_index.csv"  # holds what YOLO and MOT have no field for
FRAME_KEY = ["video", "frame"]
INDEX_COLUMNS = ["drawn", "weight", "filled_boxes"]
# clip_frame000012, clip-12, clip/000012, clip/img_00012, or frame_000012 without a video
_IMAGE_NAME = re.compile(r"(.*?)[-_./]?(?:(?<![a-z])(?:frame|image|img)[-_]?)?(\d{1,9})", re.I)
_IMAGE_SUFFIX = re.compile(r"\.[a-z]\w*$", re.I)


class ImageDataset(NamedTuple):
    """Tracks, prepared for a format that annotates images."""

    # video, frame, weight, drawn, width, height, split, name (of the video in files) and image
    frames: pd.DataFrame
    # the columns of tracks, and weight, drawn, class_index and image_index (a row of `frames`)
    boxes: pd.DataFrame
    classes: list[str]


def create_dataset(
    tracks: pd.DataFrame, videos: pd.DataFrame, resolver: VideoResolver, *, has_all_frames: bool
) -> ImageDataset:
    """Index the frames and the classes of `tracks`, whose videos are in the manifest `videos`.

    Every box must have a `label`. `has_all_frames` means that the format omits no frame's image.
    """
    if tracks.empty:
        raise InputError("tracks has no row to export.")
    has_splits = "split" in videos and videos["split"].count()
    videos = videos[is_in(videos["video"], set(tracks["video"]))]
    count_frames(videos)
    tracks = tracks.assign(weight=tracks.get("weight", 1.0), drawn=tracks.get("drawn", True))
    tracks = _drop_lost_rows(pd.concat(_drop_false_backgrounds(tracks)), has_all_frames)
    groups = tracks.groupby(FRAME_KEY, sort=False)
    frames = groups[["weight", "drawn"]].max().reset_index()
    frames[["width", "height"]] = resolver.get_frame_sizes(frames["video"]).astype(int)
    splits = videos.reindex(columns=["split"])["split"].astype("str").set_axis(videos["video"])
    splits = splits.fillna("unassigned" if has_splits else "train")
    frames["split"] = frames["video"].map(splits.str.replace(r"\W", "_", regex=True))
    frames["name"] = frames["video"].map(cache(resolver.get_portable_name))
    keys = frames[["split", *FRAME_KEY]].to_numpy()
    frames["image"] = [f"images/{split}/{get_image_name(video, f)}" for split, video, f in keys]
    boxes = tracks.assign(image_index=groups.ngroup()).dropna(subset="x1")
    class_indices, classes = pd.factorize(boxes["label"], sort=True)
    return ImageDataset(frames, boxes.assign(class_index=class_indices), list(classes))


def get_image_name(video: str, frame: int) -> str:
    return f"{create_video_slug(video)}_frame{frame:06d}.jpg"


def save_images(frames: pd.DataFrame, resolver: VideoResolver, directory: Path) -> None:
    """Decode each `video` and `frame` into the JPEG file `image`, a path in `directory`."""

    def save_video(rows: pd.DataFrame) -> None:
        names = dict(zip(rows["frame"], rows["image"], strict=True))
        for frame, pixels in open_video(resolver.get_row(rows["video"].iloc[0])).stream(names):
            (path := directory / names[frame]).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path, quality=95)

    map_concurrently(save_video, [rows for _, rows in frames.groupby("video")], "Saving frames")


def encode_index(frames: pd.DataFrame, boxes: pd.DataFrame, box_ids: pd.Series) -> pd.DataFrame:
    """Return the table of `INDEX_NAME`. `filled_boxes` lists the `box_ids` that are not drawn."""
    is_filled = ~boxes["drawn"].to_numpy(bool)
    ids = box_ids[is_filled].astype("str").groupby(boxes["image_index"].to_numpy()[is_filled])
    index = frames.assign(video=frames["name"], filled_boxes=ids.agg(" ".join))
    return index[[*FRAME_KEY, "image", *INDEX_COLUMNS]]


def read_index(directory: Path) -> pd.DataFrame | None:
    """Return the table of `INDEX_NAME`, or None if another program wrote `directory`."""
    if not (path := directory / INDEX_NAME).is_file():
        return None
    index = read_frame_table(path, ["image"], ["weight"])
    index = index.reindex(columns=[*FRAME_KEY, "image", *INDEX_COLUMNS])
    return index.assign(filled_boxes=convert_to_text(index["filled_boxes"]))


def locate_images(
    images: Sequence[Mapping[str, Any]], resolver: VideoResolver, origin: str
) -> pd.DataFrame:
    """Return the `video`, `frame`, size and `is_drawn_if_empty` of COCO `images`, indexed by id.

    An image has the keys `video` and `frame`, or else a `file_name` that states them.
    """

    @cache
    def get_frame_by_stem(name: str) -> dict[str, int]:
        paths = [Path(resolver.get_path(video)) for video in resolver.find_ids(name)]
        is_sequence = resolver.has_manifest and paths and paths[0].is_dir()
        return {f.stem: i for i, f in enumerate(list_frame_files(paths[0]) if is_sequence else [])}

    def parse_name(file_name: str) -> tuple[str, int, bool]:
        stem = _IMAGE_SUFFIX.sub("", file_name.replace("\\", "/"))
        match = _IMAGE_NAME.fullmatch(stem)
        if not match or not (name := match[1] or resolver.get_only_video()):
            raise InputError(
                f"{origin}: the image {file_name!r} names no video and frame. Name it like "
                "clip_000012.jpg, counting from 0, or pass only its video as videos."
            )
        frame = get_frame_by_stem(name).get(stem[match.end(1) :].lstrip("-_./"), int(match[2]))
        # A tool that names no video lists all its frames, including those that nobody annotated.
        return name, frame, bool(match[1])

    rows = {}
    for image in images:
        has_keys = "video" in image and "frame" in image
        key = (str(image["video"]), int(image["frame"]), True) if has_keys else ()
        size = [float(image.get(side) or "nan") for side in ("width", "height")]
        rows[image["id"]] = *(key or parse_name(image["file_name"])), *size
    columns = [*FRAME_KEY, "is_drawn_if_empty", *OPTIONAL_SIZE_COLUMNS]
    return pd.DataFrame(rows.values(), list(rows), columns)


def join_images(boxes: pd.DataFrame, images: pd.DataFrame) -> pd.DataFrame:
    """Return tracks with each box's `image_id` resolved, and an empty row for any other image.

    If `images` has `filled_boxes`, a box whose `box_id` is listed there is not drawn.
    """
    empty = images[~images.index.isin(boxes["image_id"])].rename(index="(image {})".format)
    empty = empty.assign(drawn=empty["is_drawn_if_empty"] & empty.get("drawn", True))
    defaults = images.drop(columns=list(boxes), errors="ignore")
    boxes = boxes.join(defaults, "image_id")
    if "filled_boxes" in boxes:
        pairs = zip(boxes["box_id"], boxes["filled_boxes"].fillna(""), strict=True)
        is_filled = np.array([str(box_id) in ids.split() for box_id, ids in pairs], bool)
        boxes["drawn"] = boxes["drawn"].ne(False) & ~is_filled
    rows = pd.concat([boxes, empty])
    columns = {c: rows[c].to_numpy(float) for c in [*OPTIONAL_SIZE_COLUMNS, "weight"] if c in rows}
    return cast_track_columns(rows).assign(**columns, drawn=rows["drawn"].ne(False).to_numpy(bool))


def convert_to_corners(boxes: np.ndarray) -> dict[str, np.ndarray]:
    """Return the columns x1 to y2 of `boxes` [n, 4] of left, top, width and height."""
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]).round(9)
    return dict(zip(BOX_COLUMNS, corners.T, strict=True))


def convert_to_extents(boxes: pd.DataFrame) -> np.ndarray:
    """Return left, top, width and height [n, 4]."""
    corners = boxes[BOX_COLUMNS].to_numpy()
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(9)


def _drop_lost_rows(tracks: pd.DataFrame, has_all_frames: bool) -> pd.DataFrame:
    """Drop the rows in which SAM 2 lost an object.

    The object may be visible, so the rest of its frame is dropped too, unless that frame has a box
    and either is labeled or, with `has_all_frames`, is written in any case.
    """
    is_lost = ~tracks["drawn"] & tracks["x1"].isna() & tracks["track"].notna()
    if not is_lost.any():
        return tracks
    flags = tracks.assign(is_lost=is_lost, has_box=tracks["x1"].notna())
    flags = flags.groupby(FRAME_KEY)[["is_lost", "has_box", "drawn"]].transform("any")
    is_kept = ~flags["is_lost"] | flags["has_box"] & (flags["drawn"] | has_all_frames)
    count = format_count(len(tracks[is_lost].drop_duplicates(FRAME_KEY)), "frame")
    result = "It has no box there" if has_all_frames else "The unlabeled ones are omitted"
    logger.info(f"SAM 2 lost an object on {count}. {result}. If it is visible, add a label.")
    return tracks[~is_lost & is_kept]


def _drop_false_backgrounds(tracks: pd.DataFrame) -> list[pd.DataFrame]:
    """Return each video's rows, without the frames that have no box although a track spans them."""
    parts, incomplete_count = [], 0
    for _, rows in tracks.groupby("video", sort=False):
        frames, stop = rows["frame"].to_numpy(), rows["frame"].max() + 1
        box_counts, track_counts = np.bincount(frames, rows["x1"].notna()), np.zeros(stop)
        for span in find_track_spans(rows, stop):
            track_counts[span.start : span.stop] += 1
        is_incomplete = (track_counts > box_counts)[frames]
        incomplete_count += len(set(frames[is_incomplete]))
        parts.append(rows[~is_incomplete | (box_counts[frames] > 0)])
    if incomplete_count:
        logger.info(
            f"On {format_count(incomplete_count, 'frame')}, a track has no box between two of its "
            "boxes. If its actor is visible there, export the result of fill_tracks (--fill)."
        )
    return parts
