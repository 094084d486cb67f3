"""Parsing CVAT's XML, and reading the values of its elements."""

import io
import math
import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element, ParseError, iterparse

from vidinterp.annotations.formats import keyframes
from vidinterp.data.tables import normalize_header
from vidinterp.errors import InputError

MAX_DEPTH = 64
MAX_TAGS = 12_000_000
CHECKED_ATTRIBUTE = "checked"  # a checkbox of the track that marks the picks
CORNER_NAMES = ("xtl", "ytl", "xbr", "ybr")
# Most boxes in an export are interpolated. They share one dictionary to save memory.
_INTERPOLATED_ATTRIBUTES = {"keyframe": "0"}
_FALSE = ("0", "false")
_FLAG_VALUES = {"": False, "0": False, "1": True, "false": False, "true": True}


def parse_cvat_xml(text: str, origin: str) -> Element:
    """Return the root element, in which interpolated boxes have no coordinates."""
    if "<!DOCTYPE" in text:  # Entities can be declared only there.
        raise InputError(f"{origin} has a DOCTYPE, which CVAT never exports. Delete it.")
    if text.count("<") > MAX_TAGS:
        raise InputError(f"{origin} is over the limit of {MAX_TAGS:,} tags. Export it by task.")
    # The text is already decoded, so its declared encoding must not apply. StringIO would ignore
    # it too, but takes four bytes per character.
    content = re.sub(r"\A\s*<\?xml[^>]*>", "", text, count=1).encode()
    depth = 0
    try:
        for event, element in iterparse(io.BytesIO(content), ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_DEPTH:
                raise ParseError(f"it is nested over {MAX_DEPTH} levels deep")
            if event == "end" and element.tag == "track":
                _mark_keyframes(element)
        return element
    except ParseError as error:
        raise InputError(f"{origin} cannot be read as XML: {error}. Export it again.") from None


def parse_box(element: Element, frame: int, keep_suggestion: bool = False) -> keyframes.Box | None:
    """Return the axis-aligned corners, or None for an unmoved suggestion that is not kept."""
    x1, y1, x2, y2 = box = [float(element.attrib[name]) for name in CORNER_NAMES]
    degrees = float(element.get("rotation", 0))
    if not math.isfinite(sum(box) + degrees):
        raise ValueError(f"the corners {box}")
    if not degrees and keyframes.is_suggestion(frame, box):
        return keyframes.restore_suggestion(box) if keep_suggestion else None
    return keyframes.compute_enclosing_box(box, degrees, ((x1 + x2) / 2, (y1 + y2) / 2))


def get_flag(element: Element, name: str) -> bool:
    """Return a boolean attribute, which is false if it is omitted."""
    return _FLAG_VALUES[element.get(name, "").strip().lower()]


def get_text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def get_integer(element: Element, path: str) -> int:
    return int(get_text(element, path) or 0)


def list_attribute_names(parents: Sequence[Element]) -> set[str]:
    """Return the names of the attributes that have a value on a box of these tracks or images."""
    parents = [parent for parent in parents if parent.get("label") != keyframes.PICK_LABEL]
    attributes = (a for parent in parents for a in parent.iterfind("box/attribute"))
    return {attribute.get("name", "") for attribute in attributes if _get_value(attribute)}


def find_attribute_value(box: Element, name: str | None) -> str:
    """Return the value of the <attribute> called `name`, or "" if it is not set."""
    for attribute in box.iterfind("attribute") if name else ():
        if normalize_header(attribute.get("name")) == normalize_header(name):
            return _get_value(attribute)
    return ""


def _get_value(attribute: Element) -> str:
    return (attribute.text or "").strip().removeprefix("__undefined__")


def _mark_keyframes(track: Element) -> None:
    """Strip the interpolated boxes. In a track with no visible keyframe, all boxes are keyframes.

    CVAT cannot interpolate without a keyframe, so such a track is another program's (FiftyOne's).
    """
    interpolated = [box for box in track if box.get("keyframe", "0").strip().lower() in _FALSE]
    visible = (box for box in track if box.get("outside", "").lower() not in ("1", "true"))
    has_keyframe = not set(visible) <= set(interpolated)
    for box in interpolated:
        box.attrib = _INTERPOLATED_ATTRIBUTES if has_keyframe else box.attrib | {"keyframe": "1"}
