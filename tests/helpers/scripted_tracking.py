"""SAM 2 results with a known confidence, on the videos of `write_squares`."""

import threading

import numpy as np
from PIL import Image

from tests.helpers.detectors import HEIGHT, WIDTH
from vidinterp.labeling.propagation import boxes, masks
from vidinterp.models.sam2.tracker import Step, VideoTracker


def script_confidence(monkeypatch, get_confidence):
    """Segment the square exactly, with `get_confidence(video_id, frame)`. At 0 it is lost."""
    fuse_sweeps, current = boxes.fuse_sweeps, threading.local()

    def follow_square(tracker, prompt, frames):
        current.video_id = video_id = tracker.video.path.name
        for frame in frames:
            is_square = Image.fromarray(tracker.video.frames([frame])[0].max(-1) > 100)
            is_visible = get_confidence(video_id, frame) > 0
            mask = np.asarray(is_square.resize((96, 96), Image.Resampling.NEAREST)) & is_visible
            yield Step(np.where(mask, 8, -8).astype(np.float32), 1, 8 if is_visible else -8)

    def replace_confidence(gap, *arguments):
        confidence = [get_confidence(current.video_id, frame) for frame in gap.frames]
        return fuse_sweeps(gap, *arguments)._replace(confidence=np.array(confidence, float))

    monkeypatch.setattr(VideoTracker, "follow_object", follow_square)
    for module in (boxes, masks):
        monkeypatch.setattr(module, "fuse_sweeps", replace_confidence)


def write_box_masks(tracks, directory):
    """Write each box of `tracks` as a mask, and return their `directory`."""
    for row in tracks.itertuples():
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        mask[row.y1 : row.y2, row.x1 : row.x2] = 1
        (directory / row.video).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(directory / row.video / f"{row.frame}.png")
    return directory
