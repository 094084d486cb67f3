"""PNG input and output of one mask: uint8 [height, width] object ids, with 0 as background."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from vidinterp.errors import InputError
from vidinterp.utils.files import CHECKSUM_PLACEHOLDER, PathLike, atomic_write
from vidinterp.video.container import check_frame_size

type MaskSource = PathLike | np.ndarray  # the path of a PNG, or a loaded mask

VOID_ID = 255  # unlabeled pixels, in a mask with numbered objects
_COPIED_KEY = "vidinterp-copied-objects"  # a PNG text chunk
_ASPECT_TOLERANCE = 0.02  # Rounding a scaled image's sides changes their ratio by less.

# The colors of PASCAL VOC and DAVIS: an id's bits are distributed over red, green and blue.
_BITS = np.arange(256)[:, None, None] >> np.arange(9).reshape(3, 3) & 1
PALETTE = (_BITS * np.array([[128], [64], [32]])).sum(axis=1).astype(np.uint8)
_ID_BY_COLOR = {tuple(color): object_id for object_id, color in enumerate(PALETTE.tolist())}


def load_mask(source: MaskSource, size: tuple[int, int] | None = None) -> np.ndarray:
    """Load object ids, scaled to `size` (width, height), whose aspect ratio must match.

    Void is background, as in the DAVIS benchmark. docs/reference/masks.md lists the PNG types.
    """
    if isinstance(source, np.ndarray):
        return resize_mask(source, size)
    path = Path(source)
    try:
        with Image.open(path, formats=["PNG"]) as image:
            check_frame_size(path, *image.size)
            mask = _decode_object_ids(image, path)
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as a mask ({error}). Save it as a PNG.") from None
    height, width = mask.shape
    if size and abs(width * size[1] / (height * size[0]) - 1) > _ASPECT_TOLERANCE:
        problem = f"is {width}×{height}, which is not the shape of its video, {size[0]}×{size[1]}"
        raise InputError(f"{path} {problem}. Save it uncropped and unrotated, at that size.")
    return resize_mask(mask, size)


def save_mask(
    mask: np.ndarray, path: PathLike, drawn: bool = True, copied_objects: Iterable[int] = ()
) -> None:
    """Write an indexed PNG in the colors of DAVIS.

    Unless it is `drawn`, a checksum is appended, which readers ignore and editors drop.
    `copied_objects` are the object ids that were copied from a label, not predicted.
    """
    metadata = PngInfo()
    if text := " ".join(map(str, copied_objects)):
        metadata.add_text(_COPIED_KEY, text)
    image = Image.fromarray(np.asarray(mask, np.uint8))
    image.putpalette(PALETTE.tobytes())
    with atomic_write(path, with_checksum=not drawn) as temporary, temporary.open("wb") as file:
        image.save(file, "PNG", compress_level=3, pnginfo=metadata)
        file.write(b"" if drawn else CHECKSUM_PLACEHOLDER.encode())


def read_copied_objects(path: PathLike) -> list[int]:
    """Return the `copied_objects` that `save_mask` stored in the PNG at `path`."""
    with Image.open(path, formats=["PNG"]) as image:
        return list(map(int, image.info.get(_COPIED_KEY, "").split()))


def resize_mask(mask: np.ndarray, size: tuple[int, int] | None) -> np.ndarray:
    if not size or mask.shape[::-1] == tuple(size):
        return mask
    return np.array(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))


def list_object_ids(mask: np.ndarray) -> list[int]:
    """Return the nonzero ids in ascending order. A histogram is much faster than `np.unique`."""
    return (np.flatnonzero(Image.fromarray(mask).histogram()[1:]) + 1).tolist()


def _decode_object_ids(image: Image.Image, path: PathLike) -> np.ndarray:
    if image.mode == "P" and _is_indexed(image):
        mask = np.asarray(image)
        return mask * (mask != VOID_ID)
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if ((values > VOID_ID) & (values < 65535)).any():
            raise InputError(f"{path} has values above 255. Number the objects from 1 to 254.")
        return _decode_grayscale(values.astype(np.uint8), path)
    if image.mode in ("1", "L"):
        return _decode_grayscale(np.asarray(image.convert("L")), path)
    rgba = np.asarray(image.convert("RGBA"))
    is_opaque = rgba[..., 3] > rgba[..., 3].max() // 2
    rgb = rgba[..., :3] * is_opaque[..., None]
    if not rgb.any():  # black on a transparent layer, or an empty image
        return (is_opaque & ~is_opaque.all()).astype(np.uint8)
    if (rgb[..., 1:] == rgb[..., :1]).all():
        return _decode_grayscale(rgb[..., 0], path)
    packed = rgb @ np.array([1 << 16, 1 << 8, 1], np.int32)
    colors = np.unique(packed[packed > 0])
    ids = [_ID_BY_COLOR.get(tuple(color.to_bytes(3))) for color in colors[:256].tolist()]
    if None in ids and len(colors) > 1:
        hint = "Save it as an indexed PNG, or in the colors of DAVIS, with hard edges."
        problem = f"has {len(colors):,} colors besides black, which give no object ids"
        raise InputError(f"{path} {problem}. {hint}")
    lookup = np.array([0, *(object_id or 1 for object_id in ids)], np.uint8)
    return (lookup * (lookup != VOID_ID))[np.searchsorted(colors, packed, side="right")]


def _is_indexed(image: Image.Image) -> bool:
    """Return whether palette indices are object ids. Converters preserve only the colors."""
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    if np.array_equal(palette[:4], PALETTE[: min(4, len(palette))]) or not palette.any():
        return True
    used_colors = palette[: int(np.asarray(image).max()) + 1]  # The rest may be black padding.
    is_gray = (palette == palette[:, :1]).all()
    is_black_reindexed = used_colors[0].any() and not used_colors.any(axis=1).all()
    has_davis_colors = all(tuple(color) in _ID_BY_COLOR for color in palette.tolist())
    return not (is_gray or is_black_reindexed or has_davis_colors)


def _decode_grayscale(gray: np.ndarray, path: PathLike) -> np.ndarray:
    levels = list_object_ids(gray)
    if len(levels) == 1 and levels[0] >= 128:  # black and white, as in DAVIS 2016
        return (gray > 0).astype(np.uint8)
    # Beside white, a medium gray is a second object, and white is then not void.
    if any((64 if VOID_ID in levels else 128) <= level < VOID_ID for level in levels):
        problem = f"{path} has {len(levels)} shades of gray, which give no object ids."
        raise InputError(f"{problem} Threshold it, or number the objects 1, 2, 3.")
    return gray * (gray != VOID_ID)
