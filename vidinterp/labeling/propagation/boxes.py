"""Propagation of one video's drawn boxes with SAM 2."""

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.labeling.interpolation.box_flow import propagate_boxes
from vidinterp.labeling.propagation.fusion import fuse_sweeps
from vidinterp.labeling.propagation.sweeps import ProgressCallback, find_gaps, run_sweeps
from vidinterp.models.sam2.tracker import Tracker, VideoTracker
from vidinterp.video.reader import Video

SIGNAL_COLUMNS = ["predicted_iou", "agreement"]


def track_boxes(
    tracks: pd.DataFrame,
    video: Video,
    tracker: Tracker,
    on_progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Follow one video's drawn boxes onto every frame of their track.

    Args:
        tracks: That video's rows from `read_tracks`.
        video: The opened video.
        tracker: From `load_tracker`.
        on_progress: Called after each step. It cancels by raising, and finished steps stay cached.

    Returns:
        The rows of `interpolate_boxes`, with `confidence` and the `SIGNAL_COLUMNS` behind it.
        Where an object is hidden, its confidence is 0 and its corners are NaN.
    """
    gaps = find_gaps(tracks, len(video))
    run_sweeps(tracks, VideoTracker(tracker, video), gaps, on_progress=on_progress)
    table, label_boxes = propagate_boxes(tracks, video), tracks[BOX_COLUMNS].to_numpy(float)
    flow_boxes, frames = table[BOX_COLUMNS].to_numpy(), table["frame"].to_numpy()
    boxes, scores = flow_boxes.copy(), np.ones((len(table), 1 + len(SIGNAL_COLUMNS)))
    rows_by_track, size = table.groupby("track").indices, np.tile([video.width, video.height], 2)
    for gap in gaps:
        rows = rows_by_track[gap.track]
        rows = rows[np.searchsorted(frames[rows], gap.frames)]
        estimate = fuse_sweeps(gap, label_boxes, flow_boxes[rows])
        # A box extends beyond the frame only as far as the labels do.
        limits = np.minimum(flow_boxes[rows], 0), np.maximum(flow_boxes[rows], size)
        clipped = estimate.boxes.clip(*limits)
        is_visible = (clipped[:, 2:] > clipped[:, :2]).all(1)
        boxes[rows] = np.where(is_visible[:, None], clipped, np.nan)
        signals = (getattr(estimate, name) for name in SIGNAL_COLUMNS)
        scores[rows] = np.column_stack([estimate.confidence * is_visible, *signals])
    table[[*BOX_COLUMNS, "confidence", *SIGNAL_COLUMNS]] = np.hstack([boxes, scores])
    return table
