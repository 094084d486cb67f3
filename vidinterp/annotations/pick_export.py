"""Exporting picked frames to CVAT, Label Studio or images."""

import json
from pathlib import Path

import pandas as pd

from vidinterp.annotations.boxes import cast_track_columns
from vidinterp.annotations.formats import cvat_writer, images, keyframes, label_studio_writer
from vidinterp.annotations.formats.cvat_backup import write_backup
from vidinterp.annotations.formats.keyframes import AnnotationTask, create_task
from vidinterp.annotations.formats.label_studio_coordinates import BROWSER_SUFFIXES
from vidinterp.annotations.formats.sources import TracksSource
from vidinterp.annotations.formats.table import read_frame_table
from vidinterp.annotations.labels import read_labels
from vidinterp.annotations.suggestions import select_suggestions
from vidinterp.annotations.video_matcher import create_video_slug
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data import tables
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.tables import TableSource
from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike, atomic_directory, resolve_path
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.validation import check_choice


def export_picks(
    picks: TableSource,
    videos: TableSource,
    out: PathLike,
    format: str,
    labels: TracksSource | None = None,
    *,
    suggestions: TableSource | None = None,
) -> Path:
    """Write the files that an annotator needs to label the picked frames.

    Args:
        picks: A table with the columns `video` and `frame`, such as the result of `select`.
        videos: The manifest.
        out: A new or empty directory. It also gets README.txt, with instructions, and index.csv.
        format: "cvat", "label-studio" or "images". For CVAT, project.zip has the videos and their
            annotations, and creates the whole project in one import.
        labels: The boxes drawn so far, which the tools interpolate onto the picked frames.
        suggestions: Anything that `read_detections` reads. Its boxes that score 0.5 or more are
            shown on the picked frames. One becomes a label only if it is moved or accepted.

    Returns:
        `out`.

    Raises:
        InputError: If `out` is not empty, or `picks` is empty or does not match `videos`.

    Example:
        >>> vi.export_picks("picks.csv", "manifest.csv", "round2", "cvat", labels="labels.csv")
    """
    writers = {"cvat": _write_cvat, "label-studio": _write_label_studio, "images": _write_images}
    format = check_choice(str(format).lower().replace("_", "-"), "format", writers)
    manifest, origin = parse_manifest(videos), tables.get_source_name(picks)
    resolver = VideoResolver(manifest)
    frames = resolver.resolve_rows(read_frame_table(picks)[["video", "frame"]], origin)
    if frames.empty:
        raise InputError(f"{origin} has no picks to export.")
    tracks = cast_track_columns(frames[:0])
    if labels is not None:
        tracks = read_labels(labels, manifest, validated_videos=frames["video"]).get_tracks()
    rows_by_video = tracks.groupby("video").indices
    names = (tracks if tracks["label"].count() else manifest)["label"].dropna().tolist()
    boxes = None if suggestions is None else select_suggestions(suggestions, frames, manifest)
    boxes = None if boxes is None else _replace_actor_class(boxes, manifest, set(names))
    boxes_by_video = {} if boxes is None else dict(list(boxes.groupby("video")))
    tasks = []
    for video, indices in frames.groupby("video", sort=False)["frame"]:
        rows = tracks.iloc[rows_by_video.get(video, [])]
        tasks.append(create_task(resolver, str(video), rows, [*indices], boxes_by_video.get(video)))
    classes = keyframes.list_label_names(tasks, names)
    # These paths do not reveal where the dataset is stored.
    root = label_studio_writer.get_document_root(tasks)
    paths = {task.name: Path(task.path).relative_to(root).as_posix() for task in tasks}
    with atomic_directory(resolve_path(out)) as directory:
        index = writers[format](tasks, resolver, classes, directory)
        if format != "images":
            index["path"] = index["video"].map(paths)
        elif boxes is not None:
            names = [*map(images.get_image_name, boxes["video"], boxes["frame"])]
            boxes["video"] = boxes["video"].map(resolver.get_portable_name)
            tables.write_table(
                boxes.assign(image=names, drawn=False), directory / "suggestions.csv"
            )
        tables.write_table(index, directory / "index.csv")
        text = (Path(__file__).with_name("instructions") / f"{format}.txt").read_text("utf-8")
        roots = ", ".join(sorted({f'"{path.partition("/")[0]}"' for path in paths.values()}))
        (directory / "README.txt").write_text(text.format(directories=roots), "utf-8")
    return resolve_path(out)


def _replace_actor_class(boxes: pd.DataFrame, videos: pd.DataFrame, classes: set) -> pd.DataFrame:
    """Give `boxes` their videos' classes, if their only one (person) is not in `classes`."""
    suggested, labels = boxes["label"].dropna().unique(), videos.set_index("video")["label"]
    video_labels = boxes["video"].map(labels[labels.isin(classes)])
    if len(suggested) != 1 or suggested[0] in classes or len(classes) < 2:
        return boxes
    if video_labels.count():
        logger.info(f"The suggested boxes take their video's class, in place of {suggested[0]!r}.")
    return boxes.assign(label=video_labels.astype("str").fillna(suggested[0]))


def _write_cvat(
    tasks: list[AnnotationTask], resolver: VideoResolver, classes: list[str], directory: Path
) -> pd.DataFrame:
    rows = []
    for task in tasks:
        name = f"{create_video_slug(task.video)}.xml"
        (directory / name).write_bytes(cvat_writer.encode_cvat_task(task, resolver))
        rows += [(task.name, pick - task.start, pick, name) for pick in task.picks]
    labels = json.dumps(cvat_writer.create_cvat_labels(classes), indent=2, ensure_ascii=False)
    (directory / "labels.json").write_text(labels, "utf-8")
    write_backup(tasks, resolver, classes, directory / "project.zip")
    return pd.DataFrame(rows, columns=["video", "frame", "frame_in_tool", "annotations"])


def _write_label_studio(
    tasks: list[AnnotationTask], resolver: VideoResolver, classes: list[str], directory: Path
) -> pd.DataFrame:
    if paths := [task.path for task in tasks if not task.path.lower().endswith(BROWSER_SUFFIXES)]:
        problem = f"A browser cannot play {format_count(len(paths), 'video')}, such as {paths[0]}."
        hint = "or convert to MP4 with every frame kept and correct the names in tasks.json."
        logger.info(f"{problem} Use CVAT, {hint}")
    entries = label_studio_writer.create_entries(tasks, resolver)
    (directory / "tasks.json").write_text(json.dumps(entries))
    (directory / "config.xml").write_bytes(label_studio_writer.encode_config(classes, entries))
    rows = [
        (task.name, pick - task.start, int(number))
        for task, entry in zip(tasks, entries, strict=True)
        for pick, number in zip(task.picks, entry["data"]["frames"].split(","), strict=True)
    ]
    return pd.DataFrame(rows, columns=["video", "frame", "frame_in_tool"])


def _write_images(
    tasks: list[AnnotationTask], resolver: VideoResolver, classes: list[str], directory: Path
) -> pd.DataFrame:
    keys = [(task.video, pick - task.start) for task in tasks for pick in task.picks]
    index = pd.DataFrame(keys, columns=["video", "frame"])
    index["image"] = [images.get_image_name(*key) for key in keys]
    images.save_images(index, resolver, directory)
    return index.assign(video=index["video"].map({task.video: task.name for task in tasks}))
