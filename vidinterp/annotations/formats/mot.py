"""MOTChallenge: a directory per video, whose gt/gt.txt has a line per box.

A line is `frame, id, left, top, width, height, confidence, class, visibility`, with frames from 1.
Pixels count from 1 in a sequence with a seqinfo.ini, and from 0 in CVAT's export, which has none.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from vidinterp.annotations.box_validation import OPTIONAL_SIZE_COLUMNS
from vidinterp.annotations.formats import images
from vidinterp.annotations.formats.table import AnnotationBatch, read_number_rows
from vidinterp.annotations.video_matcher import create_video_slug
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.columns import convert_to_text, validate_rows
from vidinterp.data.tables import write_table
from vidinterp.data.text_files import read_text, split_list_lines, translate_parse_errors
from vidinterp.utils.log import logger
from vidinterp.video.reader import open_video

FILE_NAME = "gt.txt"
_CHALLENGE_CLASSES = {1: "pedestrian"}  # The benchmark scores no other class.
_SETTING = re.compile(r"^\s*(\w+)\s*=\s*(.*?)\s*$", re.M)


def read_mot(
    path: Path, origin: str, resolver: VideoResolver, is_only_file: bool
) -> list[AnnotationBatch]:
    """Return the batch of one sequence, or none if it is of a video outside the manifest."""
    root, location = path.absolute().parent, Path(origin).absolute().with_suffix("")
    if root.name in ("gt", "det"):
        root, location = root.parent, location.parents[1]
    elif path.name == FILE_NAME:
        location = location.parent
    info_path = root / "seqinfo.ini"
    info = dict(_SETTING.findall(read_text(info_path))) if info_path.is_file() else {}
    index = images.read_index(root)
    names = [info.get("name", ""), location.name.removesuffix(".zip"), f"{location.name}/img1"]
    video_id = "" if index is None else next(iter(index["video"]), "")
    is_unnamed = not info and is_only_file and resolver.get_only_video()
    if not (name := is_unnamed or resolver.select_name(names, origin, video_id=video_id)):
        return []

    lines = read_number_rows(path, origin, 6, 10)
    numbers = pd.DataFrame(lines.values(), list(lines), dtype=float).reindex(columns=range(10))
    frames = numbers[0]
    problem = "frame is {}, but MOT frames are whole numbers from 1."
    validate_rows((frames < 1) | (frames % 1 > 0) | (frames > 2**53), origin, problem, frames)
    class_ids = numbers[7].where((numbers[7] > 0) & numbers[9].isna())  # Ten end in x, y and z.
    labels = convert_to_text(class_ids)
    if (labels_path := path.with_name("labels.txt")).is_file() and class_ids.count():
        classes = dict(enumerate(split_list_lines(read_text(labels_path), origin).values(), 1))
        labels, problem = class_ids.map(classes), "class {} is not in labels.txt, counting from 1."
        validate_rows(labels.isna() & class_ids.notna(), origin, problem, class_ids)
    elif info:
        labels = class_ids.map(_CHALLENGE_CLASSES).astype("str").fillna(labels)
    corners = images.convert_to_corners(numbers[[2, 3, 4, 5]].to_numpy() - _get_origin(bool(info)))
    tracks = convert_to_text(numbers[1].mask(numbers[1] == -1))
    rows = pd.DataFrame({"image_id": frames.astype(int) - 1, "track": tracks, "label": labels})
    rows = rows.assign(**corners, box_id=tracks)
    if index is None:
        rows = rows[numbers[6] != 0]  # The format marks a box to ignore so.
    known = pd.DataFrame() if index is None else index.set_index("frame")[images.INDEX_COLUMNS]
    known = known[~known.index.duplicated()]
    known = known.reindex(np.union1d(known.index.astype(int), rows["image_id"]))
    known = known.assign(video=name, frame=known.index, drawn=known.get("drawn", True))
    with translate_parse_errors(f"{origin}: seqinfo.ini"):
        known[OPTIONAL_SIZE_COLUMNS] = [float(info.get(k, "nan")) for k in ("imWidth", "imHeight")]
    rows = images.join_images(rows, known.assign(is_drawn_if_empty=True))
    return [AnnotationBatch(origin, rows, is_table=True, has_frame_size="imWidth" in info)]


def write_mot(dataset: images.ImageDataset, resolver: VideoResolver, directory: Path) -> None:
    """Write <split>/<video>/ with every frame. A box's confidence is its weight."""
    frames, boxes, classes = dataset
    rows_by_video, all_images = boxes.groupby("video").indices, []
    for video_id, labeled in frames.groupby("video", sort=False):
        video, slug = open_video(resolver.get_row(str(video_id))), create_video_slug(str(video_id))
        sequence = f"{labeled['split'].iloc[0]}/{slug}"
        (gt_directory := directory / sequence / "gt").mkdir(parents=True)
        rows = boxes.iloc[rows_by_video.get(video_id, [])]
        extents = images.convert_to_extents(rows) + _get_origin(True)
        track_ids = pd.Series(pd.factorize(rows["track"])[0] + 1)
        columns = rows["frame"] + 1, track_ids, extents, rows["weight"]
        values = np.column_stack([*columns, rows["class_index"] + 1, np.ones(len(rows))])
        np.savetxt(gt_directory / FILE_NAME, values, "%.9g", ",")
        text = "".join(f"{' '.join(name.split())}\n" for name in classes)
        (gt_directory / "labels.txt").write_text(text, "utf-8")
        info = {"name": slug, "imDir": "img1", "frameRate": max(round(video.fps), 1)}
        info |= {"seqLength": len(video), "imWidth": video.width, "imHeight": video.height}
        text = "".join(f"{key}={value}\n" for key, value in info.items())
        (directory / sequence / "seqinfo.ini").write_text(
            f"[Sequence]\n{text}imExt=.jpg\n", "utf-8"
        )
        names = [f"img1/{frame + 1:06d}.jpg" for frame in range(len(video))]
        indexed = labeled.assign(image=[names[f] for f in labeled["frame"]])
        index = images.encode_index(indexed, rows, track_ids)
        write_table(index, directory / sequence / images.INDEX_NAME)
        all_images += [(video_id, f, f"{sequence}/{name}") for f, name in enumerate(names)]
    if unlabeled_count := len(all_images) - len(frames):
        count = f"{unlabeled_count:,} of the {len(all_images):,} frames"
        hint = " For sparse labels, export the result of fill_tracks (--fill)."
        hint = hint if frames["drawn"].all() else ""
        logger.info(f"{count} have no row, which in MOT means no actor.{hint}")
    table = pd.DataFrame(all_images, columns=[*images.FRAME_KEY, "image"])
    images.save_images(table, resolver, directory)


def _get_origin(has_seqinfo: bool) -> np.ndarray:
    """Return the left, top, width and height that are added to ours."""
    return np.array([1, 1, 0, 0]) * has_seqinfo
