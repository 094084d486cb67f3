"""Writing "CVAT for video 1.1"."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from vidinterp.annotations.formats import keyframes
from vidinterp.annotations.formats.cvat_xml import CHECKED_ATTRIBUTE, CORNER_NAMES
from vidinterp.annotations.formats.keyframes import EMPTY_LABEL, PICK_LABEL, AnnotationTask, Box
from vidinterp.annotations.video_resolver import VideoResolver

_MARKER_BOX = (2, 2, 18, 18)


def encode_cvat_task(task: AnnotationTask, resolver: VideoResolver) -> bytes:
    """Return the XML file to upload to the CVAT task of one video."""
    indent(root := create_cvat_task(task, resolver))
    return tostring(root, "utf-8", xml_declaration=True)


def create_cvat_task(task: AnnotationTask, resolver: VideoResolver) -> Element:
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    meta = SubElement(SubElement(root, "meta"), "task")
    properties = {"name": task.name, "size": task.stop - task.start, "mode": "interpolation"}
    properties |= {"start_frame": task.start, "stop_frame": task.stop - 1}
    properties["source"] = Path(task.path).name
    for tag, value in properties.items():
        SubElement(meta, tag).text = keyframes.sanitize_xml_text(str(value))
    scale = np.ones(4)
    if metadata := resolver.get_metadata(task.video):
        # CVAT applies a rotation tag, but no pixel aspect ratio.
        width, height = metadata.geometry.square_pixel_size
        scale = np.array([width / metadata.width, height / metadata.height] * 2)
        size = SubElement(meta, "original_size")
        SubElement(size, "width").text, SubElement(size, "height").text = str(width), str(height)
    labels = SubElement(meta, "labels")
    reserved = [EMPTY_LABEL] * bool(task.empty_frames) + [PICK_LABEL] * bool(task.picks)
    for name in keyframes.list_label_names([task]) + reserved:
        SubElement(SubElement(labels, "label"), "name").text = name

    for label, spans in task.tracks:
        track = _add_track(root, label)
        for sequence, stop in spans:
            for frame, box, is_drawn in sequence:
                box = (scale * box).tolist()
                box = box if is_drawn else keyframes.mark_suggestion(frame, box)
                _add_box(track, frame, box)
            if stop is not None:
                _add_box(track, stop, box, outside=True)
    for frame in task.empty_frames:
        track = _add_track(root, EMPTY_LABEL)
        _add_box(track, frame, _MARKER_BOX)
        if frame + 1 < task.stop:
            _add_box(track, frame + 1, _MARKER_BOX, outside=True)
    if task.picks:
        _add_marker_track(root, task)
    return root


def create_cvat_labels(classes: Sequence[str]) -> list[dict[str, Any]]:
    """Return the labels for CVAT's Raw label editor. An upload fails on an undefined label."""
    field: dict = {"input_type": "text", "mutable": False, "default_value": "", "values": [""]}
    attributes: list[dict] = [{"name": name, **field} for name in ("frames", "labelled", "video")]
    checkbox = {"input_type": "checkbox", "default_value": "false", "values": ["false"]}
    attributes.insert(0, {"name": CHECKED_ATTRIBUTE} | field | checkbox)
    labels = [{"name": name, "type": "any", "attributes": []} for name in (*classes, EMPTY_LABEL)]
    return [*labels, {"name": PICK_LABEL, "type": "any", "attributes": attributes}]


def _add_marker_track(root: Element, task: AnnotationTask) -> None:
    """Add a track with a keyframe on each pick, for the annotator to step through.

    CVAT lists only visible tracks, so it starts on the first frame, occluded until the first pick.
    """
    frame_lists = {"frames": task.picks, "labelled": task.labeled_frames}
    attributes = {  # CVAT stores 4,096 characters.
        name: shorten(" ".join(map(str, frames)), 4000, placeholder="")
        for name, frames in frame_lists.items()
    } | {"video": keyframes.sanitize_xml_text(task.name), CHECKED_ATTRIBUTE: "false"}
    track = _add_track(root, PICK_LABEL)
    for frame in sorted({task.start, *task.picks}):
        box = _add_box(track, frame, _MARKER_BOX)
        box.set("occluded", str(int(frame not in task.picks)))
        # CVAT replaces a track's immutable attributes with those of each keyframe in turn.
        for name, value in attributes.items():
            SubElement(box, "attribute", name=name).text = value


def _add_track(root: Element, label: str) -> Element:
    return SubElement(root, "track", id=str(len(root) - 2), label=label, source="manual")


def _add_box(track: Element, frame: int, box: Box, *, outside: bool = False) -> Element:
    state = {"frame": str(frame), "keyframe": "1", "outside": str(int(outside)), "occluded": "0"}
    corners = {name: f"{corner:.2f}" for name, corner in zip(CORNER_NAMES, box, strict=True)}
    return SubElement(track, "box", state | corners, z_order="0")
