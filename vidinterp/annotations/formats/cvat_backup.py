"""Writing a CVAT project backup, which creates the labels and all tasks in one import.

The layout and the required keys are those that `ProjectImporter` in cvat/apps/engine/backup.py
reads. CVAT's dataset import is no alternative, since it takes only images.
"""

import json
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from vidinterp.annotations.formats import cvat_writer
from vidinterp.annotations.formats.cvat_xml import CORNER_NAMES, get_flag
from vidinterp.annotations.formats.keyframes import AnnotationTask
from vidinterp.annotations.video_matcher import create_video_slug
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.utils.log import logger, track_progress
from vidinterp.video.image_sequence import list_frame_files

MAX_BACKUP_BYTES = 20 * 2**30
_STATE = {"version": "1.0", "status": "annotation"}
_DATA = {"chunk_type": "imageset", "image_quality": 95, "start_frame": 0}
_DATA |= {"storage": "local", "storage_method": "cache", "sorting_method": "lexicographical"}


def write_backup(
    tasks: Sequence[AnnotationTask], resolver: VideoResolver, classes: Sequence[str], path: Path
) -> None:
    """Write a task with a copy of its video for each of `tasks`, or log why that is impossible."""
    media = [_list_media_files(task) for task in tasks]
    files = [file for names in media for file in names.values()]
    hint = "Create the tasks one at a time, as README.txt describes."
    if missing := [file for file in files if not file.is_file()]:
        return logger.info(f"Did not write {path.name}, since {missing[0]} is missing. {hint}")
    if (size := sum(file.stat().st_size for file in files)) > MAX_BACKUP_BYTES:
        return logger.info(f"Did not write {path.name}, which would be {size >> 30} GiB. {hint}")
    labels = cvat_writer.create_cvat_labels(classes)
    labels = [label | {"color": _select_color(label["name"])} for label in labels]
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        archive.writestr(
            "project.json", json.dumps(_STATE | {"name": "vidinterp", "labels": labels})
        )
        archive.writestr("annotation_guide.md", _read_guide())
        for index, task in enumerate(track_progress(tasks, "Copying videos", "video")):
            metadata = resolver.get_metadata(task.video)
            stop = {"stop_frame": len(metadata.times) - 1 if metadata else 0}
            job = {"type": "annotation", "status": "annotation", "start_frame": 0, **stop}
            manifest = {"name": task.name[-256:], "labels": [], "data": _DATA | stop, "jobs": [job]}
            root = cvat_writer.create_cvat_task(task, resolver)
            tracks = list(map(_convert_track, root.iterfind("track")))
            annotations = [{"version": 0, "tags": [], "shapes": [], "tracks": tracks}]  # by job
            archive.writestr(f"task_{index}/task.json", json.dumps(_STATE | manifest))
            archive.writestr(f"task_{index}/annotations.json", json.dumps(annotations))
            for name, file in media[index].items():
                archive.write(file, f"task_{index}/data/{name}")


def _read_guide() -> str:
    """Return the numbered steps of README.txt, for CVAT to show as the project's guide."""
    text = (Path(__file__).parents[1] / "instructions" / "cvat.txt").read_text("utf-8")
    return text.partition("\n\n")[0]


def _list_media_files(task: AnnotationTask) -> dict[str, Path]:
    """Return the files by their names in the backup, which sort in frame order."""
    if (path := Path(task.path)).is_dir():
        return {f"{i:08d}{file.suffix}": file for i, file in enumerate(list_frame_files(path))}
    return {f"{create_video_slug(task.video)}{path.suffix}": path}


def _convert_track(track: Element) -> dict[str, Any]:
    shapes = [
        {"type": "rectangle", "frame": int(box.attrib["frame"]), "z_order": 0, "attributes": []}
        | {flag: get_flag(box, flag) for flag in ("outside", "occluded")}
        | {"points": [float(box.attrib[name]) for name in CORNER_NAMES]}
        for box in track
    ]
    attributes = [{"name": entry.get("name"), "value": entry.text or ""} for entry in track[0]]
    properties = {"label": track.get("label"), "frame": shapes[0]["frame"], "source": "manual"}
    return properties | {"group": 0, "attributes": attributes, "shapes": shapes}


def _select_color(name: str) -> str:
    return f"#{zlib.crc32(name.encode()) & 0xFFFFFF | 0x404040:06x}"
