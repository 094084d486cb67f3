"""Discovery of masks on disk: a directory of PNGs per video, named like its frames."""

import re
from collections import defaultdict
from pathlib import Path

from vidinterp.annotations.mask_png import load_mask
from vidinterp.data.discovery import find_video_paths
from vidinterp.errors import InputError
from vidinterp.utils.concurrency import capture_input_error
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.log import logger

type MaskPaths = dict[str, dict[int, str]]  # PNG paths by video and frame
_NUMBER = re.compile(r"[0-9]+")
_PNG_NAME = re.compile(r"[0-9].*\.png\Z", re.I | re.S)
_BOX_SUFFIXES = (".csv", ".json", ".pkl", ".xml", ".zip")
_UNSUPPORTED_SUFFIXES = (".bmp", ".tif", ".tiff")  # Ignoring them would leave frames unlabeled.


def contains_masks(root: Path) -> bool:
    """Return whether the directory `root` holds masks, as opposed to files of boxes."""
    files = find_video_paths(root, (".png", ".txt", ".yaml", *_BOX_SUFFIXES))
    png = next((parts for parts in files if parts and _PNG_NAME.search(parts[-1])), None)
    names = [parts[-1] for parts in files if parts]
    if not png or {"annotations.xml", "tracks.csv", "data.yaml", "gt.txt"}.intersection(names):
        return False
    # Annotation tools export the frames as PNGs beside their files of boxes.
    if any(name.lower().endswith(_BOX_SUFFIXES) for name in names):
        return not isinstance(capture_input_error(load_mask, Path(root, *png)), InputError)
    return True


def find_mask_paths(root: PathLike) -> MaskPaths:
    """Return the PNGs under `root` by relative directory and by ascending file number."""
    root = resolve_path(root).resolve()
    for name in ("Annotations", "480p"):
        root = root / name if (root / name).is_dir() else root
    names_by_directory = defaultdict(list)
    for *parents, name in filter(None, find_video_paths(root, (".png", *_UNSUPPORTED_SUFFIXES))):
        if name.lower().endswith(_UNSUPPORTED_SUFFIXES) and _NUMBER.search(name):
            raise InputError(f"{Path(root, *parents, name)}: save masks as PNG, or remove it.")
        if _PNG_NAME.search(name):
            names_by_directory["/".join(parents)].append(name)
    if len(names_by_directory) > 1:
        names_by_directory.pop("", None)  # figures beside the videos' directories
    if not names_by_directory:
        raise InputError(f"{root} has no numbered PNG files. Expected DIRECTORY/video/00000.png.")
    return {d or root.name: _index_by_number(root / d, n) for d, n in names_by_directory.items()}


def parse_frame_numbers(names: list[str]) -> list[int]:
    """Return a number from each name, preferring a zero-padded, then a varying, then the last."""
    columns = zip(*(_NUMBER.findall(name)[::-1] for name in names), strict=False)

    def get_priority(column: tuple[str, ...]) -> tuple[bool, int]:
        return any(text.startswith("000") for text in column), len(set(column))

    return list(map(int, max(columns, key=get_priority, default=())))


def _index_by_number(directory: Path, png_names: list[str]) -> dict[int, str]:
    """Return the paths of the largest series of names, without copies like "00005 (1).png"."""
    series = defaultdict(list)
    for name in png_names:
        series[_NUMBER.sub("#", name.lower())].append(name)
    names, *others = sorted(series.values(), key=lambda names: (-len(names), len(names[0])))
    numbers = parse_frame_numbers(names)
    if len(set(numbers)) < len(names) or (others and len(others[0]) == len(names)):
        raise InputError(
            f"{directory} has several masks per frame, such as {names[0]} and "
            f"{(others[0] if others else names)[-1]}. Keep one PNG per frame, with all its objects."
        )
    if others:
        logger.info(f"{directory}: ignored {others[0][0]}, which is not named like {names[0]}.")
    return {n: f"{directory}/{name}" for n, name in sorted(zip(numbers, names, strict=True))}
