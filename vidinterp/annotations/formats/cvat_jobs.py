"""Reverting CVAT's changes to imported tracks when it divides a task into jobs.

CVAT adds an unmarked keyframe wherever a track crosses a job boundary. It may also export the
fragments as separate tracks, each "outside" on the frame after its job.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

import numpy as np

from vidinterp.annotations.boxes import NO_BOX, compute_box_iou, find_optimal_pairs
from vidinterp.annotations.formats.keyframes import Box

_ROUNDING_PIXELS, _CHECKSUM_PIXELS = 0.02, 1.02


@dataclass
class TrackFragment:
    """One <track> element."""

    track_id: str
    label: str | None
    is_shape: bool  # drawn in Shape mode
    is_truncated: bool = False  # ended by its job, so the tool did not hold its last box
    # By ascending frame. NO_BOX is "outside", and None is a suggestion that was not moved.
    keyframes: dict[int, Box | None] = field(default_factory=dict)
    frame_labels: dict[int, str] = field(default_factory=dict)  # from the label attribute

    def get_boxes(self) -> dict[int, Box]:
        return {frame: box for frame, box in self.keyframes.items() if box and box is not NO_BOX}


def join_fragments(
    fragments: list[TrackFragment], jobs: Sequence[range], imported_frames: Set[int]
) -> list[TrackFragment]:
    """Join the fragments of each track. `imported_frames` had labels before the upload."""
    for job, next_job in zip(jobs, [*jobs[1:], None], strict=True):
        tracks = [fragment for fragment in fragments if not fragment.is_shape]
        heads = [t for t in tracks if min(t.keyframes) < max(t.keyframes) == job.stop]
        heads = [head for head in heads if head.keyframes[job.stop] is NO_BOX]
        tails = [t for t in tracks if next_job and min(t.keyframes) == next_job.start]
        # A track can really end on a labeled frame, so only overlap shows that it continues there.
        is_truncated = job.stop not in imported_frames
        for head in heads if is_truncated else ():
            del head.keyframes[job.stop]
            head.is_truncated = True
        affinity = [
            (head.label == tail.label) * (is_truncated + _compute_junction_iou(head, tail))
            for head in heads
            for tail in tails
        ]
        for i, j in find_optimal_pairs(np.reshape(affinity, (len(heads), len(tails)))):
            head, tail = heads[i], tails[j]
            head.keyframes.pop(job.stop, None)
            head.keyframes = dict(sorted((tail.keyframes | head.keyframes).items()))
            head.is_truncated, head.frame_labels = False, head.frame_labels | tail.frame_labels
            fragments = [fragment for fragment in fragments if fragment is not tail]
    return fragments


def drop_generated_boxes(
    fragment: TrackFragment, boundaries: Set[int], imported: Set[int], expected: Set[int]
) -> set[int]:
    """Remove CVAT's keyframes on the job `boundaries`, and return the ambiguous frames removed.

    A box that is derived from the track's others is CVAT's. Any other was drawn if its frame is
    `expected` to be annotated. Elsewhere it may be derived from a box that was corrected since.
    """
    boxes, ambiguous_frames = fragment.get_boxes(), set()
    drawn_boxes = {f: box for f, box in boxes.items() if f in imported or f not in boundaries}
    imported_boxes = {f: box for f, box in fragment.keyframes.items() if box and f in imported}
    for frame in boundaries & boxes.keys():
        box = boxes[frame]
        if frame in imported:  # An export never holds a box across a labeled frame.
            is_derived = _is_interpolated(frame, box, drawn_boxes)
        else:
            is_derived = (
                any(_is_close(box, b, _ROUNDING_PIXELS) for f, b in boxes.items() if f != frame)
                or _is_interpolated(frame, box, boxes)
                or _is_suggestion(frame, box, imported_boxes)
            )
        if is_derived or frame not in expected:
            del fragment.keyframes[frame]
            ambiguous_frames |= set() if is_derived else {frame}
    return ambiguous_frames


def _is_interpolated(frame: int, box: Box, boxes: dict[int, Box]) -> bool:
    """Return whether `box` is linear between any two `boxes`, which may once have been adjacent."""
    later = {f: corners for f, corners in boxes.items() if f > frame}
    later_frames, later_boxes = np.array([*later]), np.array([*later.values()]).reshape(-1, 4)
    for start in (f for f in boxes if f < frame):
        fractions = (frame - start) / (later_frames - start)
        interpolated = boxes[start] + fractions[:, None] * (later_boxes - boxes[start])
        if (np.abs(interpolated - box).max(axis=1) <= _ROUNDING_PIXELS).any():
            return True
    return False


def _is_suggestion(frame: int, box: Box, imported_boxes: dict[int, Box]) -> bool:
    """Return whether `box` is the track's first, as suggested before the track appears."""
    previous_box = [NO_BOX, *(b for f, b in imported_boxes.items() if f < frame)][-1]
    next_box = next((b for f, b in imported_boxes.items() if f > frame), NO_BOX)
    return previous_box is NO_BOX and _is_close(box, next_box, _CHECKSUM_PIXELS)


def _is_close(first: Box, second: Box, tolerance_pixels: float) -> bool:
    return bool(abs(np.subtract(first, second)).max() <= tolerance_pixels)


def _compute_junction_iou(head: TrackFragment, tail: TrackFragment) -> float:
    last, first = [NO_BOX, *head.get_boxes().values()][-1], [*tail.get_boxes().values(), NO_BOX][0]
    return float(compute_box_iou(last, first))
