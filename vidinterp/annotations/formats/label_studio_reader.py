"""Reading Label Studio's video rectangles, from JSON and JSON-MIN exports."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote

from vidinterp.annotations.box_validation import MAX_OVERSHOOT
from vidinterp.annotations.boxes import NO_BOX
from vidinterp.annotations.formats import keyframes
from vidinterp.annotations.formats import label_studio_coordinates as coordinates
from vidinterp.annotations.formats.keyframes import EMPTY_LABEL, PICK_LABEL, Box
from vidinterp.annotations.formats.label_studio_coordinates import CoordinateMapper, Json
from vidinterp.annotations.formats.table import AnnotationBatch, BoxRecord, NotTracksError
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.tables import normalize_header
from vidinterp.data.text_files import translate_parse_errors
from vidinterp.errors import InputError
from vidinterp.utils.log import logger
from vidinterp.video.reader import VIDEO_SUFFIXES

ID_FIELD = "vidinterp_id"
LABELED_FIELD = "vidinterp_labelled"
START_FIELD = "vidinterp_start_seconds"  # the time of frame 0 that the export assumed
SUGGESTED_FIELD = "vidinterp_suggested"  # the frame numbers of the suggestions for one frame
CHECKED_FIELD, CHECKED_CHOICE = "checked", "Every box on the listed frames is correct"


def read_label_studio(
    tasks: Any, origin: str, resolver: VideoResolver, attribute: str | None, allow_predictions: bool
) -> Iterator[AnnotationBatch]:
    """Yield a batch per submitted annotation, or with `allow_predictions` per bare prediction."""
    if isinstance(tasks, dict) and tasks.get("annotations") and "data" not in tasks:
        raise InputError(f"{origin} holds annotations, but not COCO's or Label Studio's.")
    tasks = tasks if isinstance(tasks, list) else [tasks]
    is_recognized, has_boxes, has_results = not tasks, False, False
    for position, task in enumerate(tasks, 1):
        if not isinstance(task, dict):
            continue
        task_name = f"task {task.get('id', position)}"
        with translate_parse_errors(location := f"{origin}, {task_name}"):
            if "model_version" in task and "result" in task:
                if not allow_predictions:
                    raise NotTracksError(f"{origin} holds a model's predictions.")
                logger.info(f"{origin} holds a model's predictions, not drawn boxes.")
            data, annotations = _unpack_task(task)
            names, video_id = _list_video_names(data), str(data.get(ID_FIELD) or "")
            is_recognized |= bool(annotations or names or video_id)
            has_boxes |= bool(annotations)
            has_results |= _has_results(task)
            if not names and not video_id:
                names = [resolver.get_only_video() or Path(origin).stem]
            if annotations and (name := resolver.select_name(names, location, video_id=video_id)):
                for regions in annotations:
                    reader = _AnnotationReader(data, regions, name, resolver)
                    yield reader.read_batch(origin, task_name, attribute)
    if not is_recognized:
        raise NotTracksError(f"{origin} holds no Label Studio video tasks. Export them as JSON.")
    if has_results and not has_boxes:
        problem = "has no submitted VideoRectangle region, only predictions, drafts or other types"
        raise NotTracksError(f"{origin} {problem}. Submit the boxes, and export again.")


def _has_results(task: Json) -> bool:
    """Return whether the task has results of any type, apart from exported suggestions."""
    if not isinstance(task.get("data"), dict):
        return bool(task.get("result")) or any(v and isinstance(v, list) for v in task.values())
    fields = ("annotations", "completions", "drafts", "predictions")
    entries = [entry for field in fields for entry in task.get(field) or []]
    entries = [e for e in entries if isinstance(e, dict) and e.get("model_version") != "vidinterp"]
    return any(entry.get("result") and not entry.get("was_cancelled") for entry in entries)


def _unpack_task(task: Json) -> tuple[Json, list[list[Json]]]:
    """Return a task's data, and the regions of each annotation, oldest first."""
    if "result" in task:  # one annotation, as cloud storage and model backends write them
        parent = task.get("task")
        data, annotations = parent["data"] if isinstance(parent, dict) else {}, [task]
    elif isinstance(task.get("data"), dict):
        data, annotations = task["data"], task.get("annotations") or task.get("completions") or []
    else:
        lists = [value for value in task.values() if isinstance(value, list)]
        regions = [r for items in lists for r in items if isinstance(r, dict) and "sequence" in r]
        return task, [regions] * bool(regions)
    submitted = [a for a in annotations if not a.get("was_cancelled")]
    submitted.sort(key=lambda annotation: annotation.get("updated_at") or "")
    return data, list(filter(None, (_list_regions(a["result"]) for a in submitted)))


def _list_regions(results: list[Json]) -> list[Json]:
    # Further results with a region's id hold its per-region choices and, in older versions, labels.
    labels = {r.get("id"): r["value"].get("labels") for r in results if r.get("type") == "labels"}
    attributes: dict[Any, dict[str, str]] = defaultdict(dict)
    for result in results:
        if result.get("type") == "choices" and result["value"].get("choices"):
            value = " + ".join(sorted(map(str, result["value"]["choices"])))
            attributes[result.get("id", "")][result.get("from_name", "choices")] = value
    is_checked = any(CHECKED_CHOICE in values.values() for values in attributes.values())
    return [
        {"labels": labels.get(r.get("id")), **r["value"], "attributes": attributes[r.get("id")]}
        | {CHECKED_FIELD: is_checked}
        for r in results
        if r.get("type") == "videorectangle"
    ]


def _list_video_names(data: Json) -> list[str]:
    names = []
    for field, value in sorted(data.items(), key=lambda item: item[0] != "video"):
        if isinstance(value, str) and field != ID_FIELD:
            path, _, query = value.partition("?")
            # A local file's path starts at the tool's document root.
            name = next((f"/{file}" for file in parse_qs(query).get("d", [])), unquote(path))
            if field == "video" or Path(name).suffix.lower() in VIDEO_SUFFIXES:
                names.append(name)
    return names


def _parse_keyframe(keyframe: Json) -> Json:
    """Convert the `frame` and `time` that a script wrote as strings."""
    names = [name for name in ("frame", "time") if isinstance(keyframe.get(name), str)]
    return keyframe | {name: json.loads(keyframe[name]) for name in names}


class _AnnotationReader:
    """Converts the regions of one annotation into records."""

    def __init__(self, data: Json, regions: list[Json], name: str, resolver: VideoResolver) -> None:
        regions = [r | {"sequence": [*map(_parse_keyframe, r["sequence"])]} for r in regions]
        self.data, self.regions, self.name = data, regions, name
        video = resolver.find_ids(name)[0]
        mapper = coordinates.create_coordinate_mapper(resolver, video)
        played_name = next(iter(_list_video_names(data)), resolver.get_path(video))
        start_seconds = coordinates.get_start_seconds(resolver, video, played_name)
        self.mapper = mapper.shift_times(start_seconds)
        self.export_mapper = mapper.shift_times(float(data.get(START_FIELD) or 0))
        self.imported_frames = {int(frame) for frame in str(data.get(LABELED_FIELD) or "").split()}
        self.suggested_numbers = set(map(int, str(data.get(SUGGESTED_FIELD) or "").split()))
        # A JSON-MIN export has the choice among the task's data.
        is_checked = data.get(CHECKED_FIELD) == CHECKED_CHOICE or regions[0].get(CHECKED_FIELD)
        self.accepted = set(map(int, str(data["frames"]).split(","))) if is_checked else set()
        for region in (r for r in regions if r.get("labels") == [EMPTY_LABEL]):
            self.accepted -= {k["frame"] for k in region["sequence"] if not k.get("auto")}
        sequence = [k for region in regions for k in region["sequence"] if not k.get("auto")]
        self.rate = coordinates.infer_rate(sequence, regions[0], mapper.fps)

    def read_batch(self, origin: str, task_name: str, attribute: str | None) -> AnnotationBatch:
        drawn: list[BoxRecord] = []
        interpolated: list[BoxRecord] = []
        for track, region in enumerate(self.regions):
            label = next(map(str, region.get("labels") or []), None)
            if label == PICK_LABEL:
                continue
            for name, value in region.get("attributes", {}).items():
                if label != EMPTY_LABEL and normalize_header(name) == normalize_header(attribute):
                    label = value
            sequence = sorted(region["sequence"], key=itemgetter("frame"))
            read = partial(self._read_keyframes, track, label, task_name)
            manual = [k for k in sequence if not k.get("auto")]
            records = read(manual)
            for frame, box in self._find_accepted_boxes(manual if label != EMPTY_LABEL else []):
                if frame not in records or math.isnan(records[frame][-1]):
                    location = f"{task_name}, region {track + 1}"
                    records[frame] = (location, self.name, frame, str(track), label, *box)
            if self._is_suggested_shape(manual):  # Nobody looked at the frame after it.
                boxes = {f: r for f, r in records.items() if not math.isnan(r[-1])}
                records = {frame: (*r[:3], None, *r[4:]) for frame, r in boxes.items()}
            auto_records = read([k for k in sequence if k.get("auto")])
            drawn += records.values()
            interpolated += [r for frame, r in auto_records.items() if frame not in records]
        box_frames = {record[2] for record in drawn if not math.isnan(record[-1])}
        for frame in {self._find_frame(number, False) for number in self.accepted} - box_frames:
            drawn.append((task_name, self.name, frame, None, None, *NO_BOX))
        # Without the picks' region, the annotation did not start from the exported boxes.
        is_copied = any(region.get("labels") == [PICK_LABEL] for region in self.regions)
        return AnnotationBatch(
            origin,
            drawn,
            has_frame_size=True,
            imported_frames=[(self.name, f) for f in sorted(self.imported_frames) if is_copied],
            attribute_names={name for r in self.regions for name in r.get("attributes", {})},
            interpolated_rows=interpolated,
        )

    def _read_keyframes(
        self, track: int, label: str | None, task_name: str, sequence: list[Json]
    ) -> dict[int, BoxRecord]:
        """Return records by frame: above the file's rate, two keyframes can share one."""
        records: dict[int, BoxRecord] = {}
        for keyframe in sequence:
            location = f"{task_name}, region {track + 1}, frame {keyframe['frame']}"
            box = self.mapper.convert_to_pixels(keyframe)
            degrees = float(keyframe.get("rotation") or 0)
            is_suggestion = not degrees and keyframes.is_suggestion(keyframe["frame"], box)
            frame = self._find_frame(keyframe["frame"], is_suggestion)
            if label == EMPTY_LABEL:
                records[frame] = (location, self.name, frame, None, None, *NO_BOX)
                continue
            if not is_suggestion:
                box = _clip_box(keyframes.compute_enclosing_box(box, degrees, box[:2]), self.mapper)
                records[frame] = (location, self.name, frame, str(track), label, *box)
            is_last = self.mapper.times is not None and frame + 1 >= len(self.mapper.times)
            if not keyframe.get("enabled", True) and not is_last:
                records[frame + 1] = (location, self.name, frame + 1, str(track), label, *NO_BOX)
        return records

    def _find_accepted_boxes(self, sequence: list[Json]) -> list[tuple[int, Box]]:
        """Return the file's frame and the box for each accepted frame that shows the region."""
        states = []
        for keyframe in sequence if self.accepted else ():
            number, box = keyframe["frame"], self.mapper.convert_to_pixels(keyframe)
            box = keyframes.restore_suggestion(box) if keyframes.is_suggestion(number, box) else box
            box = keyframes.compute_enclosing_box(
                box, float(keyframe.get("rotation") or 0), box[:2]
            )
            states.append((number, box, math.inf if keyframe.get("enabled", True) else number + 1))
        boxes = keyframes.find_displayed_boxes(states, self.accepted).items()
        return [(self._find_frame(n, False), _clip_box(box, self.mapper)) for n, box in boxes]

    def _is_suggested_shape(self, sequence: list[Json]) -> bool:
        """Return whether `sequence` is a suggestion for one frame, moved or not."""
        is_single = len(sequence) == 1 and not sequence[0].get("enabled", True)
        return is_single and sequence[0]["frame"] in self.suggested_numbers

    def _find_frame(self, number: int, is_suggestion: bool) -> int:
        """Return the frame that an exported keyframe was written for, or else the frame shown."""
        frame = self.export_mapper.get_frame_index(number, self.rate)
        was_imported = LABELED_FIELD not in self.data or frame in self.imported_frames
        if ID_FIELD in self.data and (is_suggestion or was_imported):
            return frame
        return self.mapper.get_frame_index(number, self.rate)


def _clip_box(box: Box, mapper: CoordinateMapper) -> Box:
    """Clip a box that was dragged far out of the frame. One wholly outside it means absence."""
    x1, y1, x2, y2 = box
    if x1 >= mapper.width or y1 >= mapper.height or x2 < 0 or y2 < 0:
        return NO_BOX
    if max(x2 / mapper.width, y2 / mapper.height) > 1 + MAX_OVERSHOOT:
        return x1, y1, min(x2, mapper.width), min(y2, mapper.height)
    return box
