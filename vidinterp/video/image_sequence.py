"""Reading a directory of images as the frames of a video."""

__lazy_modules__ = ["natsort"]  # A decoder subprocess does not sort.

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median_low

import natsort
import numpy as np
from PIL import Image, ImageOps

from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike
from vidinterp.video.container import check_frame_count, check_frame_size

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})

# Pillow detects the format from the content, and would pass PostScript to Ghostscript.
_ALLOWED_FORMATS = ["BMP", "JPEG", "PNG", "TIFF", "WEBP"]
_NUMBER = re.compile(r"[0-9]+")
_MAX_EXTRA_FILES = 2
_MIN_PERIODS = 10


def list_frame_files(directory: PathLike) -> list[Path]:
    """Return the frames in numerical order, without hidden files or extras such as cover.jpg."""
    files = [file for file in Path(directory).iterdir() if not file.name.startswith(".")]
    files = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    files = [file for file in files if _NUMBER.search(file.stem)] or files
    pattern_counts = Counter(map(_get_name_pattern, files))
    if max(pattern_counts.values(), default=0) > _MAX_EXTRA_FILES:
        files = [f for f in files if pattern_counts[_get_name_pattern(f)] > _MAX_EXTRA_FILES]
    return sorted(files, key=lambda file: (_get_frame_sort_key(file), file.name))


def list_image_sequence(directory: Path) -> list[Path]:
    """Return the frames in `directory`, and raise unless they form one sequence without gaps."""
    if not (files := list_frame_files(directory)):
        expected = f"numbered images ({', '.join(sorted(IMAGE_SUFFIXES))})"
        raise InputError(f"{directory}: holds no frames. Pass a file or a directory of {expected}.")
    check_frame_count(directory, len(files))
    patterns, keys = [*map(_get_name_pattern, files)], [*map(_get_frame_sort_key, files)]
    is_mixed = _MAX_EXTRA_FILES < patterns.count(patterns[0]) < len(files)
    for index in range(len(files) - 1):
        if keys[index] == keys[index + 1] or (is_mixed and patterns[index] != patterns[index + 1]):
            raise InputError(
                f"{directory}: holds more than one sequence of images, such as {files[index].name} "
                f"and {files[index + 1].name}. Put each sequence in a separate directory."
            )
    if (gap_index := _find_gap(keys)) is not None:
        raise InputError(
            f"{directory}: frames are missing between {files[gap_index].name} and "
            f"{files[gap_index + 1].name}, which would shift the index of every later frame. "
            "Restore them, or renumber the files consecutively."
        )
    return files


def _find_gap(sort_keys: list[tuple]) -> int | None:
    """Return the index of the first file that a gap follows, if the numbering is mostly regular."""
    fields = zip(*(key[1::2] for key in sort_keys), strict=False)
    numbers = next((list(field) for field in fields if len(set(field)) > 1), [])
    index = _find_long_step(numbers)
    # Cameras name frames by the time of day, where 120100 follows 120059.
    if index is not None and all(n % 100 < 60 and n // 100 % 100 < 60 for n in numbers):
        seconds = [n // 10_000 * 3600 + n // 100 % 100 * 60 + n % 100 for n in numbers]
        return _find_long_step(seconds)
    return index


def _find_long_step(numbers: list[int]) -> int | None:
    steps = np.array([float(after - before) for before, after in pairwise(numbers)])
    if not len(steps) or (median := median_low(steps)) <= 0:
        return None
    # Rounded timestamps differ by 1 from step to step: 33, 34, 33.
    is_regular = abs(steps - median) <= (1 if median > 2 else 0)
    is_long = ~is_regular & (steps > 1.5 * median)
    if is_regular.sum() < max(2, len(steps) / 2) or not is_long.any():
        return None
    # Resampling, as from 30 to 24 fps, drops numbers periodically from start to end.
    periods = np.diff([-1, *np.flatnonzero(is_long), len(steps)])
    is_periodic = len(periods) > _MIN_PERIODS and periods.max() - periods[1:-1].min() <= 1
    if is_periodic and np.ptp(steps[is_long]) <= 1:
        return None
    return int(is_long.argmax())


def read_images(files: Iterable[Path], size: tuple[int, int] | None = None) -> Iterator[np.ndarray]:
    """Yield uint8 [height, width, 3] for each file, resized to `size` (width, height) if set."""
    for image in map(_read_image, files):
        yield np.array(image.resize(size or image.size, Image.Resampling.BILINEAR))


def _read_image(file: Path) -> Image.Image:
    """Read an image as upright 8-bit RGB."""
    try:
        with Image.open(file, formats=_ALLOWED_FORMATS) as stored:
            check_frame_size(file, *stored.size)
            image = ImageOps.exif_transpose(stored)
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{file}: cannot be read as an image ({error}).") from error
    if image.mode in {"F", "I"}:
        raise InputError(f"{file}: 32-bit pixels have no standard range. Use 8 or 16 bits.")
    if image.mode.startswith("I;16"):
        # Pillow would clip these at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)
    return image.convert("RGB")


def _get_name_pattern(file: Path) -> str:
    """Return the part of the name that a sequence shares: img_# for img_0007.jpg."""
    return _NUMBER.sub("#", file.stem.casefold())


def _get_frame_sort_key(file: Path) -> tuple:
    """Return alternating text and integers. Stored content digests depend on this order."""
    return natsort.natsort_key(file.stem.casefold())
