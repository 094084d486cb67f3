"""Checks that boxes are in the pixels of their video's frames, and rescaling from a stated size."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.errors import InputError
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger

SIZE_COLUMNS = ["frame_width", "frame_height"]
# A size that a file states in another way. It applies only if the video can be opened.
OPTIONAL_SIZE_COLUMNS = ["image_width", "image_height"]
MAX_OVERSHOOT = 0.1  # of the frame's width or height
ASPECT_TOLERANCE = 0.05
RESIZE_HINT = (
    "Use pixels of the video as displayed, or state the size that the boxes were drawn at in the "
    "columns frame_width and frame_height."
)
# An actor can leave the frame, so these fractions of the boxes may overshoot it, or be outside it.
_MAX_OVERSHOOTING_FRACTION, _MAX_OUTSIDE_FRACTION = 1 / 3, 0.05
_MAX_NORMALIZED_CORNER = 2


def fit_boxes_to_frames(
    rows: pd.DataFrame, origin: str, resolver: VideoResolver, min_box_count: int = 1
) -> pd.DataFrame:
    """Return `rows` in their videos' pixels, with absent rows for boxes outside the frame.

    Only drawn boxes are evidence of another resolution, and only if at least `min_box_count`
    distinct ones of a video or of a frame size are outside the frame, or overshoot it.

    Raises:
        InputError: If the boxes are normalized, or were drawn at a larger resolution.
    """
    is_drawn = _is_drawn_box(rows)
    stated_widths = np.asarray(rows.get(SIZE_COLUMNS[0], np.nan), float)
    is_tiny = is_drawn & (rows[BOX_COLUMNS].to_numpy().max(axis=1) <= _MAX_NORMALIZED_CORNER)
    if (is_tiny := is_tiny & ~(stated_widths <= _MAX_NORMALIZED_CORNER)).any():
        is_tiny &= _compute_fraction(is_tiny, rows, [rows["video"].array]) >= 0.5
        is_normalized = is_tiny & (rows[BOX_COLUMNS].to_numpy()[is_tiny] % 1 > 0).any()
        problem = "has corners that are fractions of the frame. Give them in pixels."
        _validate_boxes(rows, is_normalized, origin, problem)
    if SIZE_COLUMNS[0] in rows or OPTIONAL_SIZE_COLUMNS[0] in rows:
        rows = _rescale_boxes(rows, origin, resolver)

    def is_frequent(is_selected: np.ndarray, keys: list, max_fraction: float) -> np.ndarray:
        """Return which selected, drawn boxes exceed `max_fraction` of those with their `keys`."""
        is_selected = is_selected & is_drawn
        is_distinct = np.zeros(len(rows), bool)  # A detection has a row for each class.
        is_distinct[is_selected] = ~rows[is_selected].duplicated(["video", "frame", *BOX_COLUMNS])
        counts = pd.Series(is_distinct).groupby(keys).transform("sum").to_numpy()
        is_selected &= _compute_fraction(is_selected, rows, keys) > max_fraction
        return is_selected & (counts >= min_box_count)

    boxes, sizes = rows[BOX_COLUMNS].to_numpy(), resolver.get_frame_sizes(rows["video"])
    is_outside = ((boxes[:, :2] >= sizes) | (boxes[:, 2:] <= 0 * sizes)).any(axis=1)
    if outside_count := int(is_outside.sum()):
        is_invalid = is_frequent(is_outside, [rows["video"].array], 0.5)
        if (is_outside & is_drawn).sum() > 1:
            is_invalid |= is_frequent(is_outside, [*sizes.T], _MAX_OUTSIDE_FRACTION)
        problem = f"is outside the frame. {RESIZE_HINT} If the actor is absent, clear the corners."
        _validate_boxes(rows, is_invalid, origin, problem, sizes)
        count, row = format_count(outside_count, "row"), rows.index[is_outside][0]
        logger.info(f"{origin}: read {count} outside the frame as absent, such as row {row}.")
        rows = rows.assign(**{name: rows[name].mask(is_outside) for name in BOX_COLUMNS})

    overshoots = ~is_outside & (boxes[:, 2:] > (1 + MAX_OVERSHOOT) * sizes).any(axis=1)
    if overshoots.any():
        overshoots = is_frequent(overshoots, [*sizes.T], _MAX_OVERSHOOTING_FRACTION)
        problem = (
            f"extends past the frame by over {MAX_OVERSHOOT:.0%}, as do over a third of the boxes. "
            f"{RESIZE_HINT} If the actors do leave the frame, clip their boxes to it."
        )
        _validate_boxes(rows, overshoots, origin, problem, sizes)
    return rows


def _rescale_boxes(rows: pd.DataFrame, origin: str, resolver: VideoResolver) -> pd.DataFrame:
    stated_sizes = rows.reindex(columns=SIZE_COLUMNS).to_numpy(float)
    sizes = resolver.get_frame_sizes(rows["video"], validated_only=False)
    problem = "has a frame_width, but its video cannot be opened. Pass a manifest that locates it."
    _validate_boxes(rows, (stated_sizes[:, 0] > 0) & np.isnan(sizes[:, 0]), origin, problem)
    optional_sizes = rows.reindex(columns=OPTIONAL_SIZE_COLUMNS).to_numpy(float)
    stated_sizes = np.where(np.isnan(stated_sizes), optional_sizes, stated_sizes)
    aspect, stated_aspect = np.divide(*sizes.T), np.divide(*stated_sizes.T)
    is_rotated = np.isclose(aspect * stated_aspect, 1, ASPECT_TOLERANCE)
    is_rotated &= ~np.isclose(aspect, stated_aspect, ASPECT_TOLERANCE)
    problem = "states a frame size with width and height swapped. Rotate it to the displayed frame."
    _validate_boxes(rows, is_rotated, origin, problem, sizes)
    return scale_boxes(rows, stated_sizes, sizes)


def scale_boxes(rows: pd.DataFrame, stated_sizes: np.ndarray, sizes: ArrayLike) -> pd.DataFrame:
    """Convert boxes from frames of `stated_sizes` [n, 2] to `sizes`, where neither is NaN."""
    scales = np.nan_to_num(np.divide(sizes, stated_sizes), nan=1)
    if (scales == 1).all():
        return rows
    boxes = rows[BOX_COLUMNS] * np.tile(scales, 2)
    return rows.assign(**{name: boxes[name].to_numpy() for name in BOX_COLUMNS})


def _is_drawn_box(rows: pd.DataFrame) -> np.ndarray:
    return rows["x1"].notna().to_numpy() & np.asarray(rows.get("drawn", True), bool)


def _compute_fraction(is_selected: np.ndarray, rows: pd.DataFrame, keys: list) -> np.ndarray:
    """Return for each row the selected fraction of the drawn boxes with the same `keys`."""
    values = pd.Series(np.where(_is_drawn_box(rows), is_selected, np.nan))
    return values.groupby(keys).transform("mean").to_numpy()


def _validate_boxes(
    rows: pd.DataFrame, is_invalid: np.ndarray, origin: str, problem: str, sizes: Any = None
) -> None:
    if is_invalid.any():
        row = rows.iloc[index := int(is_invalid.argmax())]
        corners = ", ".join(f"{corner:g}" for corner in row[BOX_COLUMNS])
        size = "" if sizes is None else " ({:g}×{:g})".format(*sizes[index])
        location = f"{origin}, row {rows.index[index]}"
        raise InputError(f"{location}: the box ({corners}) of {row['video']!r}{size} {problem}")
