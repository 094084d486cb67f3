"""The matrix coefficients of ITU-T H.273 that FFmpeg's scaler cannot convert to RGB."""

from collections.abc import Callable
from functools import partial

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, ColorTrc, VideoReformatter

YCGCO, BT2020_CONSTANT, SMPTE2085, DERIVED, DERIVED_CONSTANT, ICTCP = 8, 10, 11, 12, 13, 14
RARE_MATRICES = frozenset({YCGCO, BT2020_CONSTANT, SMPTE2085, DERIVED, DERIVED_CONSTANT, ICTCP})

_BT709, _BT2020 = 1, 9
# The luminance of red and of blue, by the code of the color primaries.
_LUMINANCES = {
    _BT709: (0.2126, 0.0722),
    4: (0.2990, 0.1146),
    5: (0.2220, 0.0713),
    6: (0.2124, 0.0866),
    7: (0.2124, 0.0866),
    8: (0.2536, 0.0681),
    _BT2020: (0.2627, 0.0593),
    11: (0.2095, 0.0689),
    12: (0.2290, 0.0793),
    22: (0.2318, 0.0960),
}
_RGB_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_LMS_TO_ICTCP_PQ = np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096
_LMS_TO_ICTCP_HLG = np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096

type Transfer = Callable[[np.ndarray], np.ndarray]


def convert_rare_matrix(
    frame: av.VideoFrame, width: int, height: int, scaler: VideoReformatter
) -> np.ndarray:
    """Return uint8 [height, width, 3] R'G'B' for a frame tagged with one of RARE_MATRICES."""
    matrix, primaries, transfer = frame.colorspace, frame.color_primaries, frame.color_trc
    # With the same matrix on both sides, the scaler only resamples and expands the range.
    options: dict = {"src_color_range": frame.color_range, "dst_color_range": ColorRange.JPEG}
    options |= {"src_colorspace": Colorspace.ITU601, "dst_colorspace": Colorspace.ITU601}
    planes = scaler.reformat(frame, width, height, "yuv444p16le", threads=1, **options).to_ndarray()
    planes = np.moveaxis(planes / np.float32(65535) - np.array([0, 0.5, 0.5], np.float32), -1, 0)
    y, u, v = planes
    if matrix == YCGCO:
        rgb = [y - u + v, y + u, y - u - v]
    elif matrix == SMPTE2085:
        rgb = [2 * v + 0.991902 * y, y, (2 * u + y) / 0.986566]
    elif matrix == ICTCP:
        rgb = _invert_ictcp(planes, transfer)
    else:
        primaries = _BT2020 if matrix == BT2020_CONSTANT else primaries
        linearize = partial(linearize_signal, transfer=transfer)
        to_linear: Callable[..., np.ndarray] = np.asarray if matrix == DERIVED else linearize
        rgb = _invert_ycbcr(planes, _LUMINANCES.get(primaries, _LUMINANCES[_BT709]), to_linear)
    return (np.stack(rgb, axis=-1).clip(0, 1) * 255).round().astype(np.uint8)


def linearize_signal(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Invert the PQ, the HLG or else the BT.709 transfer function. Both ranges are 0 to 1."""
    signal = np.clip(signal, 0, 1)
    if transfer == ColorTrc.SMPTE2084:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        return ratio ** (1 / 0.1593017578125)
    if transfer == ColorTrc.ARIB_STD_B67:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, upper)
    return np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))


def _encode_signal(linear: np.ndarray | float, to_linear: Transfer) -> np.ndarray:
    """Invert `to_linear` by interpolation."""
    levels = np.linspace(0, 1, 1024)
    return np.asarray(np.interp(linear, to_linear(levels), levels))


def _invert_ycbcr(
    planes: np.ndarray, luminances: tuple[float, float], to_linear: Transfer
) -> list[np.ndarray]:
    """Invert constant-luminance Y'CbCr, or non-constant if `to_linear` is the identity."""

    def restore_channel(difference: np.ndarray, weight: float) -> np.ndarray:
        negative_scale = _encode_signal(1 - weight, to_linear)
        positive_scale = 1 - _encode_signal(weight, to_linear)
        return y + 2 * difference * np.where(difference <= 0, negative_scale, positive_scale)

    (y, u, v), (red_weight, blue_weight) = planes, luminances
    red, blue = restore_channel(v, red_weight), restore_channel(u, blue_weight)
    green = to_linear(y) - red_weight * to_linear(red) - blue_weight * to_linear(blue)
    return [red, _encode_signal(green / (1 - red_weight - blue_weight), to_linear), blue]


def _invert_ictcp(planes: np.ndarray, transfer: int) -> list[np.ndarray]:
    to_linear = partial(linearize_signal, transfer=transfer)
    to_ictcp = _LMS_TO_ICTCP_HLG if transfer == ColorTrc.ARIB_STD_B67 else _LMS_TO_ICTCP_PQ
    lms = to_linear(np.tensordot(np.linalg.inv(to_ictcp), planes, 1))
    return list(_encode_signal(np.tensordot(np.linalg.inv(_RGB_TO_LMS), lms, 1), to_linear))
