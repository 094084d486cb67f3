"""COCO's object detection JSON, with the video, frame, track and weight in further keys."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.annotations.formats import images
from vidinterp.annotations.formats.table import AnnotationBatch
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.columns import validate_rows
from vidinterp.data.tables import normalize_header
from vidinterp.data.text_files import translate_parse_errors
from vidinterp.utils.files import atomic_write

_CVAT_STATES = {"keyframe", "occluded", "outside", "rotation", "track_id"}  # among its attributes


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and {"images", "annotations"} <= content.keys()


def read_coco(
    content: dict[str, Any], origin: str, resolver: VideoResolver, attribute: str | None
) -> AnnotationBatch:
    """Read every box except crowd regions. Rows are numbered by annotation, from 1."""
    with translate_parse_errors(origin, "is not a valid COCO annotation file"):
        frames = images.locate_images(content["images"], resolver, origin)
        for key, default in ("drawn", True), ("weight", np.nan):
            values = {
                image["id"]: _parse_number(image.get(key, default)) for image in content["images"]
            }
            frames[key] = pd.Series(values, dtype=float).astype(type(default))
        classes = {category["id"]: str(category["name"]) for category in content["categories"]}
        entries = dict(enumerate(content["annotations"], 1))
        entries = {i: a for i, a in entries.items() if not _parse_number(a.get("iscrowd") or 0)}
        records = [_read_annotation(entry, classes, attribute) for entry in entries.values()]
        rows = pd.DataFrame(records, list(entries), ["image_id", "track", "label", "drawn"])
        problem = "image_id {} is not among the images."
        validate_rows(~rows["image_id"].isin(frames.index), origin, problem, rows["image_id"])
        boxes = np.array([entry["bbox"] for entry in entries.values()], float).reshape(len(rows), 4)
        validate_rows(pd.Series(np.isnan(boxes).any(1), rows.index), origin, "bbox lacks a number.")
        rows = images.join_images(rows.assign(**images.convert_to_corners(boxes)), frames)
        names = {key for entry in entries.values() for key in entry.get("attributes") or ()}
    has_size = bool(rows["image_width"].count())
    names -= _CVAT_STATES
    return AnnotationBatch(origin, rows, True, has_frame_size=has_size, attribute_names=names)


def write_coco(dataset: images.ImageDataset, directory: Path, file_name: str | None = None) -> None:
    """Write a JSON file for each split, or only `file_name`. All files number their ids alike."""
    frames, boxes, classes = dataset
    columns = {"id": frames.index + 1, "file_name": frames["image"], "video": frames["name"]}
    entries = frames[["width", "height", "frame", "split", "drawn", "weight"]].assign(**columns)
    extents = images.convert_to_extents(boxes)
    annotations = boxes[["track", "drawn", "weight"]].assign(
        id=np.arange(len(boxes)) + 1,
        image_id=boxes["image_index"] + 1,
        category_id=boxes["class_index"] + 1,
        track_id=boxes.groupby(["video", "track"], sort=False).ngroup() + 1,
        bbox=extents.tolist(),
        area=extents[:, 2] * extents[:, 3],
        iscrowd=0,
    )
    names = np.full(len(frames), file_name) if file_name else (frames["split"] + ".json").to_numpy()
    for name, part in entries.groupby(names):
        content = {
            "info": {"description": "Exported by vidinterp"},
            "licenses": [],
            "categories": [{"id": i, "name": label} for i, label in enumerate(classes, 1)],
            "images": part.to_dict("records"),
            "annotations": annotations[annotations["image_id"].isin(part["id"])].to_dict("records"),
        }
        with atomic_write(directory / str(name)) as path:
            path.write_text(json.dumps(content))


def _read_annotation(entry: dict[str, Any], classes: dict, attribute: str | None) -> tuple:
    """Return the image id, track, label and `drawn`. CVAT puts its own fields in `attributes`."""
    attributes = entry.get("attributes") or {}
    fields = attributes | entry
    ids = (fields[key] for key in ("track", "track_id", "instance_id") if key in fields)
    track = next((str(value) for value in ids if value not in (None, -1, "-1")), None)
    values = {normalize_header(key): value for key, value in attributes.items() if attribute}
    label = str(values.get(normalize_header(attribute)) or classes[entry["category_id"]])
    is_drawn = _parse_number(fields.get("drawn", fields.get("keyframe", True))) > 0
    return entry["image_id"], track, label, is_drawn


def _parse_number(value: Any) -> float:
    """Return a JSON number or flag as a float. Some converters write both as text."""
    text = str(value).strip().lower()
    return float({"true": "1", "false": "0", "none": "nan"}.get(text, text))
