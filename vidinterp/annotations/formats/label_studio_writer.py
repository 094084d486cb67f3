"""Writing Label Studio's tasks and labeling config."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from vidinterp.annotations.formats import keyframes
from vidinterp.annotations.formats import label_studio_coordinates as coordinates
from vidinterp.annotations.formats import label_studio_reader as reader
from vidinterp.annotations.formats.keyframes import EMPTY_LABEL, PICK_LABEL, AnnotationTask, Box
from vidinterp.annotations.formats.label_studio_coordinates import CoordinateMapper, Json
from vidinterp.annotations.video_resolver import VideoResolver


def get_document_root(tasks: Sequence[AnnotationTask]) -> Path:
    """Return the directory that URLs are relative to. The tool serves only its subdirectories."""
    return Path(os.path.commonpath([Path(task.path).parent for task in tasks])).parent


def create_entries(tasks: Sequence[AnnotationTask], resolver: VideoResolver) -> list[Json]:
    """Return the tasks' JSON. With picks, boxes are a prediction, so the task is not completed."""
    root = get_document_root(tasks) if tasks else Path()
    entries = []
    for task in tasks:
        start_seconds = coordinates.get_start_seconds(resolver, task.video, task.path)
        mapper = coordinates.create_coordinate_mapper(resolver, task.video)
        mapper = mapper.shift_times(start_seconds)
        rate = mapper.select_rate()
        url = "/data/local-files/?d=" + quote(Path(task.path).relative_to(root).as_posix())
        data = {"video": url, reader.ID_FIELD: task.name, "fps": rate}
        data[reader.START_FIELD] = start_seconds
        result = list(_create_results(task, mapper, rate))
        if task.picks:
            data["frames"] = ", ".join(str(mapper.get_frame_number(f, rate)) for f in task.picks)
            data[reader.LABELED_FIELD] = " ".join(map(str, task.labeled_frames))
            shapes = [spans[0][0][0].frame for _, spans in task.tracks if _is_shape(spans[0][0])]
            numbers = sorted({mapper.get_frame_number(frame, rate) for frame in shapes})
            data[reader.SUGGESTED_FIELD] = " ".join(map(str, numbers))
            prediction = {"model_version": "vidinterp", "result": result}
            entries.append({"data": data, "predictions": [prediction]})
        else:
            entries.append({"data": data, "annotations": [{"result": result}]})
    return entries


def encode_config(classes: Sequence[str], tasks: list[Json]) -> bytes:
    """Return the labeling config. It states the rate, which would otherwise be 24."""
    rates = {task["data"]["fps"] for task in tasks}
    view = Element("View")
    SubElement(view, "Header", value="Label frames $frames")
    labels = SubElement(view, "Labels", name="videoLabels", toName="video", allowEmpty="true")
    for name in (*classes, EMPTY_LABEL, PICK_LABEL):
        # The tool would show $word as a field of the task. It saves a label's alias, if any.
        alias = {"alias": name} if "$" in name else {}
        SubElement(labels, "Label", alias, value=name.replace("$", "\uff04"))
    rate = repr(rates.pop()) if len(rates) == 1 else "$fps"
    SubElement(view, "Video", name="video", value="$video", frameRate=rate)
    SubElement(view, "VideoRectangle", name="box", toName="video")
    choices = SubElement(view, "Choices", name=reader.CHECKED_FIELD, toName="video")
    SubElement(choices, "Choice", value=reader.CHECKED_CHOICE)
    indent(view)
    return tostring(view, "utf-8")


def _create_results(task: AnnotationTask, mapper: CoordinateMapper, rate: float) -> Iterator[Json]:
    def encode_keyframe(frame: int, box: Box, is_drawn: bool, enabled: bool) -> Json:
        number = mapper.get_frame_number(frame, rate)
        box = box if is_drawn else keyframes.mark_suggestion(number, box)
        state = {"frame": number, "time": number / rate, "enabled": enabled, "rotation": 0}
        return state | mapper.convert_to_percent(box)

    regions = []
    for label, spans in task.tracks:
        sequence = []
        for span, stop in spans:
            # The tool ends a track on the last frame that shows it, which needs a keyframe.
            if stop is not None and span[-1].frame < stop - 1:
                span = [*span, span[-1]._replace(frame=stop - 1, is_drawn=False)]
            stop = span[0].frame + 1 if _is_shape(span) else stop
            sequence += [encode_keyframe(*k, enabled=k.frame + 1 != stop) for k in span]
        regions.append((label, sequence))
    marker_box = (0, 0, mapper.width / 20, mapper.height / 20)
    for label, frames in ((EMPTY_LABEL, task.empty_frames), (PICK_LABEL, task.picks)):
        if frames:
            regions.append((label, [encode_keyframe(f, marker_box, True, False) for f in frames]))
    for index, (label, sequence) in enumerate(regions):
        value: Json = {"labels": [label], "sequence": sequence}
        if mapper.times is not None:
            duration = mapper.times.item(-1) + 1 / mapper.fps
            value |= {"duration": duration, "framesCount": round(duration * rate)}
        names = {"id": f"track{index}", "from_name": "box", "to_name": "video"}
        yield {**names, "type": "videorectangle", "value": value}


def _is_shape(span: list[keyframes.Keyframe]) -> bool:
    """Return whether `span` is a suggestion for one frame."""
    return len(span) == 1 and not span[0].is_drawn
