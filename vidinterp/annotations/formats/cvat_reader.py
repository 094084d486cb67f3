"""Reading CVAT 1.1: tasks, jobs and projects "for video", and exported picks "for images"."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from vidinterp.annotations import box_validation
from vidinterp.annotations.box_validation import ASPECT_TOLERANCE, MAX_OVERSHOOT
from vidinterp.annotations.boxes import NO_BOX
from vidinterp.annotations.formats import cvat_jobs, cvat_xml, keyframes, table
from vidinterp.annotations.formats.cvat_jobs import TrackFragment
from vidinterp.annotations.formats.cvat_xml import get_flag, get_integer, get_text
from vidinterp.annotations.formats.keyframes import EMPTY_LABEL, PICK_LABEL, Box
from vidinterp.annotations.formats.table import AnnotationBatch, BoxRecord, NotTracksError
from vidinterp.annotations.video_resolver import VideoMetadata, VideoResolver
from vidinterp.data.text_files import translate_parse_errors
from vidinterp.errors import InputError
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger

_FULL_ATTRIBUTE_LENGTH = 3990
_IMAGE_NAME = re.compile(r"(?P<video>.+)_frame(?P<frame>\d{6,9})\.\w+")


def read_cvat(
    text: str, origin: str, resolver: VideoResolver, label_attribute: str | None
) -> Iterator[AnnotationBatch]:
    """Yield a batch for the images in the XML `text`, and one for each task with tracks."""
    root = cvat_xml.parse_cvat_xml(text, origin)
    if root.tag != "annotations":
        raise NotTracksError(f"{origin} is XML, but not CVAT's. Use 'CVAT for video 1.1'.")
    with translate_parse_errors(origin):
        _validate_shape_types(root, origin)
        images = root.findall("image")
        if any(map(len, images)) or (images and root.find("track") is None):
            yield _read_images(images, origin, label_attribute)
        for task, tracks, offset in _iterate_tasks(root):
            if tracks and (name := _find_video_name(root, task, tracks, origin, resolver)):
                metadata = resolver.get_metadata(resolver.find_ids(name)[0])
                reader = _TaskReader(root, task, offset, name, origin, metadata)
                yield reader.read_batch(tracks, label_attribute)


def _validate_shape_types(root: Element, origin: str) -> None:
    """Raise on shapes other than boxes if the file has no box, or they share a box's label."""
    shapes = [(track[0].tag, track.get("label")) for track in root.iterfind("track") if len(track)]
    shapes += [(shape.tag, shape.get("label")) for shape in root.iterfind("image/*")]
    shapes += [(f"{e.tag} outside a track", e.get("label")) for e in root if e.get("frame")]
    shapes = [(tag, label) for tag, label in shapes if label not in (PICK_LABEL, EMPTY_LABEL)]
    box_labels = {label for tag, label in shapes if tag == "box"}
    others = [(tag, label) for tag, label in shapes if tag != "box"]
    for tag, label in others:
        if not box_labels or (label in box_labels and not tag.startswith("tag")):
            problem = f"{origin}: {label!r} is annotated as a {tag}, and only boxes are read."
            raise InputError(f"{problem} Convert the shapes to rectangles, or export masks.")
    for tag, label in others[:1]:
        count = format_count(len(others), "shape")
        logger.info(f"{origin}: ignored {count} other than boxes, such as a {tag} of {label!r}.")


def _read_images(images: list[Element], origin: str, attribute: str | None) -> AnnotationBatch:
    records: list[BoxRecord] = []
    sizes: list[list[float]] = []
    for image in images:
        location = f"(image {image.get('name')!r})"
        if not (match := _IMAGE_NAME.fullmatch(image.attrib["name"].rsplit("/", 1)[-1])):
            hint = "For a video, export as 'CVAT for video 1.1'."
            raise InputError(f"{origin}, {location}: not an image that vidinterp exported. {hint}")
        key = (location, match["video"], frame := int(match["frame"]), None)
        for shape in image:
            if shape.get("label") == EMPTY_LABEL:
                records.append((*key, None, *NO_BOX))
            elif shape.tag == "box" and (box := cvat_xml.parse_box(shape, frame)):
                label = cvat_xml.find_attribute_value(shape, attribute) or shape.get("label")
                records.append((*key, label, *box))
        size = [float(image.get(side) or 0) or math.nan for side in ("width", "height")]
        sizes += [size] * (len(records) - len(sizes))
    rows, names = table.create_tracks_table(records), cvat_xml.list_attribute_names(images)
    if has_size := any(width > 0 for width, _ in sizes):
        rows[box_validation.OPTIONAL_SIZE_COLUMNS] = sizes
    return AnnotationBatch(origin, rows, True, has_frame_size=has_size, attribute_names=names)


def _iterate_tasks(root: Element) -> Iterator[tuple[Element, list[Element], int]]:
    """Yield each task's metadata element, its tracks, and the offset of its frame numbers."""
    tasks = root.findall("meta/project/tasks/task")
    if not tasks:
        elements = [*root.findall("meta/task"), *root.findall("meta/job"), Element("task")]
        yield elements[0], root.findall("track"), 0
        return
    tracks = defaultdict(list)
    for track in root.iterfind("track"):
        tracks[track.attrib["task_id"]].append(track)
    # A project numbers the frames of each subset's tasks consecutively.
    offsets: dict[str, int] = defaultdict(int)
    for task in tasks:
        subset, frame_count = get_text(task, "subset"), get_integer(task, "size")
        yield task, tracks.pop(get_text(task, "id"), []), offsets[subset]
        offsets[subset] += get_integer(task, "start_frame") + _get_frame_step(task) * frame_count
    if tracks:
        raise KeyError(f"task {next(iter(tracks))}")


def _find_video_name(
    root: Element, task: Element, tracks: list[Element], origin: str, resolver: VideoResolver
) -> str | None:
    names = [get_text(task, "source"), get_text(root, "meta/source"), get_text(task, "name")]
    path, video_id = Path(origin), _get_marker_attribute(tracks, "video")
    if path.stem == "annotations":  # CVAT's name for the file inside an export
        path = path.parent
    if video_id or any(names):
        origin = f"{origin}, task {get_text(task, 'id')}".removesuffix(", task ")
    elif only_video := resolver.get_only_video():
        return only_video
    else:  # A job's export does not name its video.
        names = [re.sub(r"(?i)\.(xml|zip)$", "", path.name), Path(origin).stem]
        origin = f"{origin} names no video, so its file name was tried"
    return resolver.select_name(names, origin, video_id=video_id, annotation_path=str(path))


def _get_marker_attribute(tracks: list[Element], name: str) -> str:
    """Return the attribute `name` that `export_picks` wrote on its marker track."""
    markers = (track for track in tracks if track.get("label") == PICK_LABEL)
    return max((get_text(marker, f"*/attribute[@name='{name}']") for marker in markers), default="")


def _get_frame_step(task: Element) -> int:
    return int(get_text(task, "frame_filter").partition("step=")[2] or 1)


class _TaskReader:
    """Converts the keyframes of one task or job into records."""

    def __init__(
        self, root: Element, task: Element, offset: int, name: str, origin: str, metadata: Any
    ) -> None:
        self.task, self.offset, self.name, self.origin = task, offset, name, origin
        self.metadata, self.step = metadata, _get_frame_step(task)
        self.is_cvat_export = root.find("meta/dumped") is not None
        size = [*task.findall("original_size"), *root.findall("meta/original_size"), Element("")][0]
        self.width, self.height = get_integer(size, "width"), get_integer(size, "height")
        self.jobs, self.boundaries = self._find_jobs()
        self.accepted: set[int] = set()  # the picks on which every displayed box is a label

    def read_batch(self, tracks: list[Element], label_attribute: str | None) -> AnnotationBatch:
        picks = set(map(int, _get_marker_attribute(tracks, "frames").split()))
        imported = set(map(int, _get_marker_attribute(tracks, "labelled").split()))
        self.accepted = self._find_accepted_frames(tracks, picks)
        actors = (track for track in tracks if track.get("label") != PICK_LABEL)
        fragments = [f for t in actors if (f := self._read_fragment(t, label_attribute)).keyframes]
        is_upload = any(t.get("label") == PICK_LABEL or t.get("source") == "file" for t in tracks)
        if self.boundaries and is_upload:
            fragments = cvat_jobs.join_fragments(fragments, self.jobs, imported)
            self._drop_generated_keyframes(fragments, imported, picks)
        records: list[BoxRecord] = []
        for index, fragment in enumerate(fragments):
            track = None if fragment.is_shape or fragment.is_truncated else str(index)
            for frame, box in fragment.keyframes.items():
                key = f"track {fragment.track_id}, frame {frame + self.offset}", self.name, frame
                if fragment.label == EMPTY_LABEL:
                    records += [(*key, None, None, *NO_BOX)] * (box is not NO_BOX)
                elif box and (track or box is not NO_BOX):
                    label = fragment.frame_labels.get(frame, fragment.label)
                    records.append((*key, track, label, *box))
        for frame in self.accepted - {r[2] for r in records if not math.isnan(r[-1])}:
            records.append((f"frame {frame + self.offset}", self.name, frame, None, None, *NO_BOX))
        # If most boxes exceed the stated size, they were not drawn at that size.
        max_x, max_y = ((1 + MAX_OVERSHOOT) * side for side in (self.width, self.height))
        overshoots = [r[-2] > max_x or r[-1] > max_y for r in records if not math.isnan(r[-1])]
        has_size = self.width * self.height > 0 and sum(overshoots) <= len(overshoots) / 2
        if has_size and records and self.metadata:
            records = self._convert_to_display_pixels(records)
        frames = [f for f in imported if self.is_cvat_export and any(f in j for j in self.jobs)]
        return AnnotationBatch(
            self.origin,
            records,
            has_frame_size=has_size,
            imported_frames=[(self.name, frame) for frame in frames],
            attribute_names=cvat_xml.list_attribute_names(tracks),
        )

    def _find_jobs(self) -> tuple[list[range], set[int]]:
        """Return the frames of each job, and the boundary frames at which CVAT splits tracks."""
        segments = self.task.iter("segment")
        ranges = sorted((get_integer(s, "start"), get_integer(s, "stop")) for s in segments)
        if not ranges:
            return [], set()
        base = get_integer(self.task, "start_frame") - ranges[0][0] * self.step
        jobs = [range(base + a * self.step, base + (b + 1) * self.step) for a, b in ranges]
        frame_count = len(self.metadata.times) if self.metadata else 0
        has_later_jobs = self.task.tag == "job" and jobs[-1].stop < frame_count
        stops = [job.stop for job in (jobs if has_later_jobs else jobs[:-1])]
        starts = [job.start for job in jobs if job.start > base]
        return jobs, {*starts, *stops, *(stop - self.step for stop in stops)}

    def _find_accepted_frames(self, tracks: list[Element], picks: set[int]) -> set[int]:
        """Return the picks of a checked marker track, except those that are marked as empty."""
        accepted, empty = set(), set()
        for track in (t for t in tracks if t.get("label") in (PICK_LABEL, EMPTY_LABEL)):
            for box in (b for b in track if get_flag(b, "keyframe") and not get_flag(b, "outside")):
                frame = int(box.attrib["frame"]) - self.offset
                if track.get("label") == EMPTY_LABEL:
                    empty.add(frame)
                elif cvat_xml.find_attribute_value(box, cvat_xml.CHECKED_ATTRIBUTE) == "true":
                    accepted.add(frame)
        if picks and len(_get_marker_attribute(tracks, "frames")) > _FULL_ATTRIBUTE_LENGTH:
            picks = picks | {frame for frame in accepted if frame > max(picks)}  # It was truncated.
        return accepted & picks - empty

    def _read_fragment(self, track: Element, label_attribute: str | None) -> TrackFragment:
        track_id, boxes = track.get("id", "?"), track.findall("box")
        is_shape = self._is_shape(boxes)
        if is_shape and self.boundaries and track.get("source") == "file":
            # A job boundary can truncate an imported track to one frame.
            is_shape = int(boxes[0].attrib["frame"]) - self.offset not in self.boundaries
        is_shape = is_shape or self._is_suggested_shape(boxes)
        fragment = TrackFragment(track_id, track.get("label", "").strip() or None, is_shape)
        for box in boxes[: 1 if is_shape else None]:
            if get_flag(box, "keyframe"):
                location = f"{self.origin}, track {track_id}, frame {box.get('frame')}"
                with translate_parse_errors(location):
                    frame = int(box.attrib["frame"]) - self.offset
                    corners = NO_BOX if get_flag(box, "outside") else cvat_xml.parse_box(box, frame)
                    fragment.keyframes[frame] = corners
                    if label := cvat_xml.find_attribute_value(box, label_attribute):
                        fragment.frame_labels[frame] = label
        if self.accepted and fragment.label != EMPTY_LABEL:
            self._accept_boxes(fragment, boxes)
        return fragment

    def _accept_boxes(self, fragment: TrackFragment, boxes: list[Element]) -> None:
        """Add a keyframe for each box that the track displays on an accepted frame."""
        sequence: list[Any] = []
        for box in (box for box in boxes if get_flag(box, "keyframe")):
            frame = int(box.attrib["frame"]) - self.offset
            duration = 0 if get_flag(box, "outside") else 1 if fragment.is_shape else math.inf
            sequence.append((frame, cvat_xml.parse_box(box, frame, True), frame + duration))
        sequence.sort(key=lambda keyframe: keyframe[0])
        displayed = keyframes.find_displayed_boxes(sequence, sorted(self.accepted))
        fragment.keyframes = dict(sorted((fragment.keyframes | displayed).items()))
        for frame in displayed:
            if earlier := [f for f in fragment.frame_labels if f <= frame]:
                fragment.frame_labels[frame] = fragment.frame_labels[max(earlier)]

    def _is_suggested_shape(self, boxes: list[Element]) -> bool:
        """Return whether `boxes` are a suggestion for one frame, moved or not, and its end."""
        if len(boxes) != 2 or not get_flag(boxes[1], "outside") or not boxes[0].get("frame"):
            return False
        return cvat_xml.parse_box(boxes[1], int(boxes[0].attrib["frame"]) - self.offset) is None

    def _is_shape(self, boxes: list[Element]) -> bool:
        """Return whether `boxes` are one box that was drawn in Shape mode.

        CVAT exports it as a track that is outside on the next frame, which was never annotated.
        """
        if not self.is_cvat_export or not 1 <= len(boxes) <= 2 or get_flag(boxes[0], "outside"):
            return False
        first, last = boxes[0], boxes[-1]
        is_unmoved = all(first.get(name) == last.get(name) for name in cvat_xml.CORNER_NAMES)
        is_next = int(last.get("frame", 0)) - int(first.get("frame", 0)) == self.step
        return first is last or (get_flag(last, "outside") and is_unmoved and is_next)

    def _drop_generated_keyframes(self, fragments: list, imported: set, picks: set) -> None:
        expected = imported | picks if picks else self.boundaries
        if self.task.tag == "job":  # It lacks other jobs' keyframes, which CVAT interpolated from.
            expected = imported
        ambiguous: set[int] = set()
        boundaries = self.boundaries - self.accepted
        for track in (f for f in fragments if not f.is_shape and f.label != EMPTY_LABEL):
            ambiguous |= cvat_jobs.drop_generated_boxes(track, boundaries, imported, expected)
        if ambiguous:
            logger.info(
                f"{self.origin}: ignored boxes on {format_count(len(ambiguous), 'frame')} "
                f"of {self.name!r}, such as {min(ambiguous)}. CVAT may have added them at a "
                "job boundary. If they were drawn, export the whole task or use a nearby frame."
            )

    def _convert_to_display_pixels(self, records: list[BoxRecord]) -> list[BoxRecord]:
        """Rescale boxes from the stated size, and rotate them if that is the stored frame's."""
        width, height, metadata = self.width, self.height, self.metadata
        if _has_aspect(metadata, height / width) and not _has_aspect(metadata, width / height):
            if not metadata.geometry.transpose:
                raise InputError(
                    f"{self.origin}: original_size is {width}×{height}, but {self.name!r} is "
                    f"{metadata.width}×{metadata.height} and has no rotation tag, so the direction "
                    "of rotation is unknown. Pass the video file that was annotated."
                )
            records = [(*r[:5], *self._rotate_box(r[5:])) for r in records]
            width, height = height, width
        x, y = metadata.width / width, metadata.height / height
        return [(*r[:5], r[5] * x, r[6] * y, r[7] * x, r[8] * y) for r in records]

    def _rotate_box(self, box: Box) -> Box:
        """Apply the video's transposition and flips to a box on its stored frame."""
        y1, x1, y2, x2 = box
        if self.metadata.geometry.flip_x:
            x1, x2 = self.height - x2, self.height - x1
        if self.metadata.geometry.flip_y:
            y1, y2 = self.width - y2, self.width - y1
        return x1, y1, x2, y2


def _has_aspect(metadata: VideoMetadata, aspect: float) -> bool:
    """Return whether the upright frame has this aspect ratio, with or without its pixel aspect."""
    sizes = (metadata.width, metadata.height), metadata.geometry.square_pixel_size
    return any(math.isclose(w / h, aspect, rel_tol=ASPECT_TOLERANCE) for w, h in sizes)
