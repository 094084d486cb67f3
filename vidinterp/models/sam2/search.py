"""The window around an object's previous mask, to which most steps are restricted.

A step's cost grows faster than the number of its tokens, and most objects cover few of them.
"""

import numpy as np

from vidinterp.models.sam2.memory import WHOLE_FRAME, Window

WHOLE_FRAME_INTERVAL = 8  # in steps. Those steps find parts of the object that reappear elsewhere.
_MARGIN = 4  # in tokens
_LOGITS_PER_TOKEN = 4  # along each side


def select_window(previous_logits: np.ndarray, step_index: int) -> Window:
    """Return where to search after a frame's `previous_logits` [h, w]."""
    points = np.argwhere(previous_logits > 0) // _LOGITS_PER_TOKEN
    if not len(points) or step_index % WHOLE_FRAME_INTERVAL == 0:
        return WHOLE_FRAME
    start, stop = (points.min(0) - _MARGIN).clip(min=0), points.max(0) + 1 + _MARGIN
    return Window(*start.tolist(), *stop.tolist())


def is_inside_window(logits: np.ndarray, window: Window) -> bool:
    """Return whether the mask has pixels, and none on a side where `window` cuts the frame."""
    (top, left, bottom, right), mask = window, logits > 0
    inner = Window(top + (top > 0), left + (left > 0), bottom - 1, right - 1)
    return bool(0 < mask.sum() == mask[inner.get_slices(_LOGITS_PER_TOKEN)].sum())
