"""Optical flow, by dense inverse search (Kroeger et al. 2016)."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from vidinterp.video.reader import Video

_LONG_SIDE = 320  # pixels, of the images in which flow is computed


def read_grayscale_frames(
    video: Video, frames: Iterable[int] | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (frame, uint8 [h, w]) in ascending order, scaled for `compute_optical_flow`."""
    scale = _LONG_SIDE / max(video.width, video.height)
    size = [max(32, round(side * scale)) for side in (video.width, video.height)]
    for frame, rgb in video.stream(frames):
        gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        yield frame, cv2.resize(gray, size, interpolation=cv2.INTER_AREA)


def compute_optical_flow(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return float32 [h, w, 2]: the (dx, dy) from each pixel of `source` to `target`."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    estimator.setFinestScale(1)  # Half size: the preset's quarter size loses thin objects.
    return estimator.calc(source, target, None)  # type: ignore[call-overload]
