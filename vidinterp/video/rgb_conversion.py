"""Converting a decoded frame to display RGB: pixel aspect, orientation and HDR."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Colorspace, ColorTrc, VideoReformatter
from PIL import Image, ImageFilter

from vidinterp.errors import InputError
from vidinterp.video import color_matrices

# Resizing tools record their rounding as a pixel aspect such as 256:255. Resampling for so little
# would blur every frame, and move it off the pixels that a dataset's boxes refer to.
_PIXEL_ASPECT_TOLERANCE = 0.02

_UNSPECIFIED_MATRIX, _RESERVED_MATRIX = 2, 3
_UNSUPPORTED = "is not supported. Export it as BT.709 or BT.2020 video."
_DOLBY_VISION_TAGS = ("dvh1", "dvhe")
_HDR_TRANSFERS = (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


@dataclass(frozen=True)
class DisplayGeometry:
    """The displayed size, and the transposition and flips to apply to the stored frame."""

    width: int
    height: int
    square_pixel_size: tuple[int, int]  # the upright (width, height) without pixel aspect scaling
    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False


def read_geometry(frame: av.VideoFrame, stream: av.VideoStream) -> DisplayGeometry:
    aspect = float(stream.sample_aspect_ratio or 1)
    width, height = frame.width, frame.height
    if abs(aspect - 1) > _PIXEL_ASPECT_TOLERANCE:
        width = max(1, round(width * aspect))
    # frame.rotation cannot distinguish mirroring from rotation. The matrix maps a stored
    # point (p, q) to (a·p + c·q, b·p + d·q).
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = memoryview(matrix).cast("i")[:5] if matrix else (1, 0, 0, 0, 1)
    if abs(b) > abs(a):
        return DisplayGeometry(height, width, (frame.height, frame.width), True, c < 0, b < 0)
    return DisplayGeometry(width, height, (frame.width, frame.height), False, a < 0, d < 0)


def check_color_support(path: Path, frame: av.VideoFrame, stream: av.VideoStream) -> None:
    """Raise for colors that `convert_to_rgb` cannot convert: IPT-C2, YCgCo-R, Dolby Vision 5."""
    if frame.colorspace > color_matrices.ICTCP:
        raise InputError(f"{path}: its color matrix (H.273 code {frame.colorspace}) {_UNSUPPORTED}")
    context = stream.codec_context
    is_tagged = context.name == "hevc" and context.codec_tag in _DOLBY_VISION_TAGS
    has_metadata = frame.side_data.get("DOVI_METADATA") is not None
    if frame.colorspace == _UNSPECIFIED_MATRIX and (is_tagged or has_metadata):
        problem = "Dolby Vision without an HDR10, HLG or SDR base layer (profile 5)"
        raise InputError(f"{path}: {problem} {_UNSUPPORTED}")


def convert_to_rgb(
    frame: av.VideoFrame, geometry: DisplayGeometry, scaler: VideoReformatter
) -> np.ndarray:
    """Return uint8 [height, width, 3]. Reusing `scaler` across frames avoids its setup cost."""
    size = (geometry.width, geometry.height)
    width, height = size[::-1] if geometry.transpose else size
    transfer = frame.color_trc
    if frame.colorspace in color_matrices.RARE_MATRICES and not frame.format.is_rgb:
        rgb = color_matrices.convert_rare_matrix(frame, width, height, scaler)
    else:
        matrix = Colorspace.ITU601 if frame.colorspace == _RESERVED_MATRIX else None
        # One thread, because a threaded scaler hangs any worker that is forked later.
        rgb = scaler.reformat(frame, width, height, "rgb24", matrix, matrix, threads=1).to_ndarray()
    if transfer in _HDR_TRANSFERS:
        rgb = np.array(Image.fromarray(rgb).filter(_build_tone_mapping_table(transfer)))
    if geometry.transpose:
        rgb = rgb.swapaxes(0, 1)
    rgb = rgb[:: -1 if geometry.flip_y else 1, :: -1 if geometry.flip_x else 1]
    return np.ascontiguousarray(rgb)


@cache
def _build_tone_mapping_table(transfer: int) -> ImageFilter.Color3DLUT:
    """Return a lookup table from BT.2100 HDR signals to SDR.

    FFmpeg's scaler can convert too, but takes two seconds to start and clips the highlights.
    """
    levels = np.linspace(0, 1, 65)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1)
    linear = color_matrices.linearize_signal(signal, transfer)
    if transfer == ColorTrc.SMPTE2084:
        nits = 10_000 * linear
    else:  # HLG, on the reference display of 1,000 nits
        nits = 1000 * (linear @ _BT2020_LUMA)[..., None] ** 0.2 * linear
    light = np.maximum(nits @ _BT2020_TO_BT709.T, 0) / 203  # HDR's diffuse white, in nits
    # Above the knee, brightness rolls off smoothly to white, at constant hue.
    knee = 0.6
    peak = np.maximum(light.max(axis=-1, keepdims=True), knee)
    light *= (1 - (1 - knee) ** 2 / (peak + 1 - 2 * knee)) / peak
    return ImageFilter.Color3DLUT(len(levels), (light ** (1 / 2.4)).astype(np.float32))
