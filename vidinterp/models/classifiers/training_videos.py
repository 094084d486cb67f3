"""The videos that a classifier was fine-tuned on, identified by content."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from vidinterp.models.classifiers.base import Classifier
from vidinterp.video.fingerprint import compute_content_digest
from vidinterp.video.reader import Video


class Segment(NamedTuple):
    """Frames `start` up to but excluding `stop` of the file whose digest begins with `digest`."""

    digest: str
    start: int
    stop: int


def identify_segment(video: Video) -> Segment:
    return Segment(compute_content_digest(video.path)[:16], video.offset, video.offset + len(video))


@dataclass(frozen=True)
class TrainingVideos:
    """The (start, stop) frame ranges that were trained on, by file digest.

    `complete` is False if the classifier, or one that it started from, was saved without them.
    """

    ranges: Mapping[str, list[tuple[int, int]]] = field(default_factory=dict)
    complete: bool = True

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> Self:
        if stored is None:
            return cls(complete=False)
        ranges = {key: [(a, b) for a, b in pairs] for key, pairs in stored["ranges"].items()}
        return cls(ranges, stored["complete"])

    def add_segments(self, segments: Iterable[Segment]) -> Self:
        """Return a copy that also contains `segments`."""
        ranges = {digest: set(pairs) for digest, pairs in self.ranges.items()}
        for digest, start, stop in segments:
            ranges.setdefault(digest, set()).add((start, stop))
        return type(self)({key: sorted(pairs) for key, pairs in ranges.items()}, self.complete)

    def has_overlap(self, segment: Segment) -> bool:
        """Return whether any frame of `segment` is in a training video."""
        pairs = self.ranges.get(segment.digest, ())
        return any(start < segment.stop and segment.start < stop for start, stop in pairs)


@dataclass(repr=False)
class FinetunedClassifier(Classifier):
    """A classifier made by `finetune`."""

    training_videos: TrainingVideos = field(default_factory=TrainingVideos)
