"""The masks table: `video, frame, mask`, with the path of a PNG for each labeled frame."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.annotations.formats.sources import TracksSource, list_sources
from vidinterp.annotations.formats.table import is_table, read_frame_table
from vidinterp.annotations.mask_directories import MaskPaths, find_mask_paths, parse_frame_numbers
from vidinterp.annotations.mask_png import VOID_ID, list_object_ids, load_mask, save_mask
from vidinterp.annotations.video_matcher import create_video_slug
from vidinterp.annotations.video_resolver import NoMatchingVideosError, VideoResolver
from vidinterp.data.columns import validate_rows
from vidinterp.data.manifest import make_paths_absolute, parse_manifest
from vidinterp.data.tables import TableSource, get_source_name
from vidinterp.errors import InputError
from vidinterp.utils.concurrency import map_concurrently
from vidinterp.utils.files import PathLike, atomic_directory, resolve_path, verify_checksum
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger, track_progress
from vidinterp.video.image_sequence import list_frame_files
from vidinterp.video.reader import Video, count_frames, open_video

MASK_COLUMNS = ["video", "frame", "mask"]
_EXPORTED_NAME = re.compile(r"(.+-[0-9a-f]{10})_frame([0-9]{6,7})\.png", re.I)  # by `export_picks`
_PORTABLE_NAME = re.compile(r"\w[\w .()@+,=-]{0,100}(?<![. ])")


def read_masks(source: TracksSource, videos: TableSource | None = None) -> pd.DataFrame:
    """List the PNG masks of each video, without opening them.

    Args:
        source: A directory with a subdirectory of PNGs per video, a masks table, or a list of
            those. Where several have a mask for one frame, the later one takes precedence.
        videos: The manifest that directories are matched to by name. Masks of other videos are
            ignored. In an image sequence, a PNG belongs to the image with its name or number.
            Otherwise, or without `videos`, the number in its name is its frame index.

    Returns:
        The table `video, frame, mask`, in which `mask` is an absolute path.

    Raises:
        InputError: If no directory matches a video, a frame has several masks, or a mask is past
            the end of its video.

    Example:
        >>> masks = vi.read_masks("DAVIS/Annotations", "DAVIS/JPEGImages/480p")
    """
    return list_masks(source, None if videos is None else parse_manifest(videos))


def list_masks(source: TracksSource, videos: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return the result of `read_masks` for the parsed manifest `videos`."""
    resolver = VideoResolver(videos, strict=False)
    tables = ((_read_mask_source(s, resolver), get_source_name(s)) for s in list_sources(source))
    masks = pd.concat(resolver.resolve_rows(table, origin) for table, origin in tables)
    resolver.report_unmatched(len(masks))
    masks = masks.drop_duplicates(["video", "frame"], keep="last")
    order = np.lexsort((masks["frame"], pd.factorize(masks["video"])[0]))
    return masks.iloc[order][MASK_COLUMNS].reset_index(drop=True)


def drop_filled_masks(masks: pd.DataFrame) -> pd.DataFrame:
    """Drop the masks that `fill_masks` wrote, unless they were edited since."""
    paths = map(Path, masks["mask"])
    is_filled = np.array([path.is_file() and verify_checksum(path) for path in paths], bool)
    if is_filled.any():
        logger.info(f"Ignored {format_count(is_filled.sum(), 'mask')} written by fill_masks.")
    return masks[~is_filled].reset_index(drop=True)


def group_masks_by_video(masks: pd.DataFrame) -> MaskPaths:
    paths: MaskPaths = {}
    for video, frame, path in masks[MASK_COLUMNS].itertuples(index=False):
        paths.setdefault(video, {})[frame] = path
    return paths


def write_masks(
    output_directory: PathLike,
    videos: pd.DataFrame,
    generate_masks: Callable[[str, Video], Iterable[tuple[int, np.ndarray]]],
    labels: MaskPaths,
    *,
    is_interpolated: bool = False,
) -> Path:
    """Write each video's (frame, mask) pairs into a new directory, as video/00000.png.

    The objects of `labels` are marked as copies, which `evaluate_masks` does not score. If
    `is_interpolated`, a label covers every object, and other frames are marked as not drawn.
    """
    count_frames(videos)

    def write_video(row: dict[Any, Any]) -> None:
        video_id, video = row["video"], open_video(row)
        is_portable = all(map(_PORTABLE_NAME.fullmatch, video_id.split("/")))
        directory = staging_directory / (video_id if is_portable else create_video_slug(video_id))
        images = list_frame_files(video.path) if video.path.is_dir() else None
        for frame, mask in generate_masks(video_id, video):
            path = directory / (f"{images[frame].stem}.png" if images else f"{frame:05d}.png")
            copied_ids: Iterable[int] = ()
            if label := labels.get(video_id, {}).get(frame):
                drawn_ids = list_object_ids(load_mask(label))  # An empty label covers every object.
                copied_ids = drawn_ids if drawn_ids and not is_interpolated else range(1, VOID_ID)
            save_mask(mask, path, bool(label) or not is_interpolated, copied_ids)

    with atomic_directory(resolve_path(output_directory)) as staging_directory:
        if is_interpolated:
            map_concurrently(write_video, videos.to_dict("records"), "Writing masks")
        else:  # The network that predicts the masks already uses all cores.
            for row in track_progress(videos.to_dict("records"), "Writing masks", "video"):
                write_video(row)
    return resolve_path(output_directory)


def _read_mask_source(source: TableSource, resolver: VideoResolver) -> pd.DataFrame:
    origin = get_source_name(source)
    if isinstance(source, pd.DataFrame) or is_table(source):
        table = read_frame_table(source, ["mask"])[MASK_COLUMNS].astype({"mask": "str"})
        base = Path() if isinstance(source, pd.DataFrame) else resolve_path(source).parent
        table["mask"] = make_paths_absolute(table["mask"], base.resolve())
        table = table.drop_duplicates()
        problem = "this frame has another mask above. Keep one PNG per frame, with all its objects."
        validate_rows(table.duplicated(["video", "frame"]), origin, problem)
        return table
    pngs = sorted(resolve_path(source).resolve().glob("*.png", case_sensitive=False))
    if rows := [(m[1], int(m[2]), str(p)) for p in pngs if (m := _EXPORTED_NAME.fullmatch(p.name))]:
        return pd.DataFrame(rows, columns=MASK_COLUMNS)
    directories = find_mask_paths(source)
    if (only_video := resolver.get_only_video()) and pngs and len(directories) == 1:
        directories = {only_video: directories.popitem()[1]}
    return pd.DataFrame(_match_directories(directories, resolver, origin), columns=MASK_COLUMNS)


def _match_directories(
    directories: MaskPaths, resolver: VideoResolver, origin: str
) -> list[tuple[str, int, str]]:
    """Return (video name, frame, PNG path) for the directories that match a video."""
    matches_by_video, rows = defaultdict(list), []
    for directory, paths in directories.items():
        # A video's masks may be one level down, as in video/masks/00000.png.
        names = [directory, directory.rpartition("/")[0]]
        location = min(paths.values()).rpartition("/")[0]
        if name := resolver.select_name(names, origin, annotation_path=location):
            matches_by_video[resolver.find_ids(name)[0]].append((name, directory))
    for video, matches in track_progress(matches_by_video.items(), "Listing masks", "video"):
        # test/001 is not a second directory for train/001.mp4.
        (name, directory), *others = [m for m in matches if video.startswith(m[0])] or matches
        if others:
            problem = f"{origin}: {directory} and {others[0][1]} both hold masks of {video!r}."
            raise InputError(f"{problem} Keep one, with all its objects in each PNG.")
        frames = _assign_frames(directories[directory], resolver, video, video == name)
        rows += [(name, frame, path) for frame, path in frames]
    if not rows:
        raise NoMatchingVideosError(
            f"{origin}: no directory, such as {next(iter(directories))!r}, is named after one of "
            "the videos and in the same directories. Name each by its video's id."
        )
    return rows


def _assign_frames(
    paths: dict[int, str], resolver: VideoResolver, video: str, is_named_by_id: bool
) -> Iterator[tuple[int, str]]:
    """Yield (frame index, PNG path) for one video's `paths`, which are keyed by file number."""
    video_path = Path(resolver.get_path(video))
    if resolver.has_manifest and video_path.is_dir():
        images = [file.name for file in list_frame_files(video_path)]
        frame_by_stem = {name.rpartition(".")[0]: frame for frame, name in enumerate(images)}
        frame_by_number = {n: frame for frame, n in enumerate(parse_frame_numbers(images))}
        for number, path in paths.items():
            frame = frame_by_stem.get(path.rpartition("/")[2][:-4], frame_by_number.get(number))
            if frame is None:
                raise InputError(f"{path} matches no image in {video_path}. Rename it after one.")
            yield frame, path
        return
    # `resolve_rows` checks the frames that are relative to a segment's file.
    is_checked = is_named_by_id or "start" not in resolver.get_row(video)
    if is_checked and max(paths) >= (frame_count := resolver.get_frame_count(video)):
        problem = f"is past the end of {video!r}, whose frames are 0 to {frame_count - 1}"
        raise InputError(f"{paths[max(paths)]} {problem}. Number the masks from 0.")
    yield from paths.items()
