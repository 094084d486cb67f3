"""A video's targets as SAM 2 propagates its labels, and the lanes that show its confidence."""

# Only the subprocess needs these.
__lazy_modules__ = [
    "vidinterp.labeling.propagation.boxes",
    "vidinterp.labeling.propagation.masks",
    "vidinterp.widgets.labeling.mask_scene",
]

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.annotations.labels import MaskLabels, wrap_labels
from vidinterp.labeling.mgw import compute_confidence_weights
from vidinterp.labeling.propagation.boxes import track_boxes
from vidinterp.labeling.propagation.masks import track_masks
from vidinterp.models.sam2.checkpoint import DEFAULT_CHECKPOINT, is_checkpoint_available
from vidinterp.utils.formatting import format_percent
from vidinterp.video.reader import open_video
from vidinterp.widgets import scene
from vidinterp.widgets.labeling.mask_scene import build_mask_targets
from vidinterp.widgets.labeling.mgw_scene import Targets, build_box_targets
from vidinterp.widgets.labeling.propagation_process import PropagationProcess
from vidinterp.widgets.messages import Badge
from vidinterp.widgets.panels import Control
from vidinterp.widgets.scene import Scene

CHECKPOINT_VARIABLE = "VIDINTERP_SAM2_CHECKPOINT"
UNSURE_CONFIDENCE = 0.7  # The confidence estimates the IoU with the true box.


class Propagator:
    """Propagates in the background if the checkpoint is on this machine. It downloads nothing."""

    def __init__(self, on_change: Callable[[], object]) -> None:
        self._checkpoint = os.environ.get(CHECKPOINT_VARIABLE) or None
        self.is_available = is_checkpoint_available(self._checkpoint)
        self.can_start = False  # A served page is built before anyone opens it.
        self.process = PropagationProcess(self._checkpoint, on_change)

    def create_control(self) -> Control:
        text = "Propagate the labels with SAM 2, and show its confidence"
        if not self.is_available:
            text = f"Not on this machine. Run: hf download {self._checkpoint or DEFAULT_CHECKPOINT}"
        return Control("switch", "propagate", "SAM 2", text, disabled=not self.is_available)

    def get_targets(
        self,
        row: pd.Series,
        version: Hashable,
        labels: pd.DataFrame,
        truth: pd.DataFrame | None,
        build_preview: Callable[[], Targets],
        wait: bool = False,
    ) -> Targets:
        """Return the targets of the manifest `row`, or a preview with a badge until they are done.

        `version` must change whenever `labels` does.
        """
        if not self.is_available or not wrap_labels(labels).has_annotation().any():
            return build_preview()
        badge = Badge(text="SAM 2 is starting…", color="grey", pending=True)
        if self.can_start or wait:
            job = partial(_propagate_labels, row.to_dict(), labels, truth)
            task = self.process.request_task(row["video"], version, job)
            if wait:
                self.process.wait_for_task(task)
            if task.result is not None:
                return task.result
            if task.error:
                badge = Badge(text=f"SAM 2 failed: {task.error}", color="red")
            elif task.progress:
                badge["text"] = f"SAM 2 is propagating… {format_percent(task.progress, 0)}"
        return replace(build_preview(), badges=(badge,))


def add_unsure_frames(video_scene: Scene, confidence: np.ndarray) -> None:
    """Add a lane for the frames of low `confidence`, and a mark at the worst one of each range."""
    frames = np.flatnonzero(confidence < UNSURE_CONFIDENCE)
    ticks = scene.create_ticks(f"Unsure (below {UNSURE_CONFIDENCE})", "red", frames)
    video_scene.lanes.append(scene.create_lane("unsure", ticks))
    for part in np.split(frames, np.flatnonzero(np.diff(frames) > 1) + 1) if len(frames) else ():
        video_scene.marks.append(scene.create_mark(int(part[confidence[part].argmin()])))


def _propagate_labels(
    row: dict[str, Any],
    labels: pd.DataFrame,
    truth: pd.DataFrame | None,
    tracker: Any,
    on_progress: Callable[[int, int], None],
) -> Targets:
    video = open_video(row)
    confidence = np.full(len(video), np.nan)

    def iterate_masks(_: object, masks: dict, frames: Iterable[int] | None, size: Any) -> Iterator:
        for frame, mask, confidence[frame] in track_masks(video, masks, tracker, frames, size):
            on_progress(frame, len(video))
            yield frame, mask

    if isinstance(wrap_labels(labels), MaskLabels):
        targets = build_mask_targets(video, labels, truth, True, iterate_masks)
    else:
        boxes = track_boxes(labels[labels["frame"] < len(video)], video, tracker, on_progress)
        confidence = compute_confidence_weights(boxes["frame"], boxes["confidence"], confidence)
        targets = build_box_targets(boxes[boxes["x1"].notna()], labels, truth, len(video))
    names = {"Interpolated": "Propagated"}
    layers = [
        layer | {"name": names.get(str(layer["name"]), layer["name"])} for layer in targets.layers
    ]
    return replace(targets, layers=layers, confidence=confidence)
