"""UCF101-24's pyannot.pkl: for each video, tubes with a box (x, y, w, h) on every frame."""

import io
import pickle
import pickletools
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS, cast_track_columns
from vidinterp.annotations.formats.table import AnnotationBatch
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.text_files import MAX_FILE_BYTES
from vidinterp.errors import InputError
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger

MAX_BOXES = 10_000_000
_CLASS_AND_FILE_NAME = re.compile(r"(\w+)/(v_\1_g\d+_c\d+)")


def read_ucf(path: Path, origin: str, resolver: VideoResolver) -> AnnotationBatch:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{origin} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Split it.")
    content = path.read_bytes()
    try:
        for opcode, argument, _ in pickletools.genops(content):
            # The unpickler would allocate a table as long as the largest memo index.
            if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
                raise ValueError("it is damaged")
        rows = _convert_tubes(_Unpickler(io.BytesIO(content), encoding="latin1").load())
    except Exception as error:  # A damaged pickle can raise any exception.
        raise InputError(f"{origin} cannot be read as UCF101-24 annotations: {error}.") from None
    # UCF101's file names include the class, so its videos need not be in the class's directory.
    matches = filter(None, map(_CLASS_AND_FILE_NAME.fullmatch, rows["video"].unique()))
    names = {match[0]: match[2] for match in matches if not resolver.find_ids(match[0])}
    videos = [names.get(name, name) for name in rows["video"]]
    return AnnotationBatch(origin, cast_track_columns(rows.assign(video=videos)))


def encode_ucf(tracks: pd.DataFrame, resolver: VideoResolver) -> bytes:
    """Return a pickle with a tube for each run of consecutive frames. It has no absent rows."""
    if absent_count := tracks["x1"].isna().sum():
        logger.info(f"Omitted {format_count(absent_count, 'row')} without a box from the pickle.")
    boxes = tracks.dropna(subset="x1").sort_values("frame", kind="stable").fillna({"label": ""})
    classes = {name: i for i, name in enumerate(sorted(boxes["label"].unique()))}
    frames, corners = boxes["frame"].to_numpy(), boxes[BOX_COLUMNS].to_numpy(copy=True)
    corners[:, 2:] -= corners[:, :2]
    videos: dict[str, Any] = {}
    groups: dict[Any, np.ndarray] = boxes.groupby(["video", "track", "label"]).indices
    for (video, track, label), rows in groups.items():
        if video not in videos:
            metadata = resolver.get_metadata(video)
            frame_count = len(metadata.times) if metadata else 0
            videos[video] = {"numf": frame_count, "label": classes[label], "annotations": []}
        entry, offset = videos[video], resolver.get_offset(video)
        for run in np.split(rows, np.flatnonzero(np.diff(frames[rows]) > 1) + 1):
            start, stop = int(frames[run[0]]) + offset, int(frames[run[-1]]) + offset + 1
            tube = {"sf": start, "ef": stop, "boxes": corners[run], "label": classes[label]}
            entry["annotations"].append(tube | {"name": label, "track": track})
            entry["numf"] = max(entry["numf"], stop)
    return pickle.dumps(videos, protocol=4)


def _convert_tubes(videos: dict[str, Any]) -> pd.DataFrame:
    tubes, boxes, box_count = [], [np.empty((0, 4))], 0
    for video, entry in videos.items():
        for index, tube in enumerate(entry["annotations"]):
            location = f"(tube {index} of {video})"
            start, stop, tube_boxes = int(tube["sf"]), int(tube["ef"]), tube["boxes"].values
            if tube_boxes.shape != (stop - start, 4):
                raise ValueError(f"{location} has {tube_boxes.shape} boxes, sf={start}, ef={stop}")
            if (box_count := box_count + len(tube_boxes) + 1) > MAX_BOXES:
                raise ValueError(f"it is over the limit of {MAX_BOXES:,} boxes")
            # The file numbers its classes, and names them only in the videos' directories.
            directory = video.rpartition("/")[0].rpartition("/")[2]
            label = tube.get("name", directory or int(tube["label"]))
            track = tube.get("track", index)
            if not isinstance(label, str | int) or not isinstance(track, str | int):
                raise ValueError(f"{location} has a name that is not text")
            tubes.append((location, video, start, str(track), str(label) or None, len(tube_boxes)))
            boxes.append(tube_boxes.astype(float))  # uint8 corners would overflow when added.
    table = pd.DataFrame(tubes, columns=["location", "video", "frame", "track", "label", "count"])
    rows = table.loc[table.index.repeat(table["count"].astype(int))]
    rows["frame"] += rows.groupby(level=0).cumcount().to_numpy()
    corners = np.concatenate(boxes)
    rows[BOX_COLUMNS] = np.hstack([corners[:, :2], corners[:, :2] + corners[:, 2:]])
    return cast_track_columns(rows.set_index("location"))


class _Dtype:
    """Replaces `np.dtype`, which would trust the memory layout that a pickle describes."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[iuf][1248]|U\d{1,4}", code):
            raise ValueError("it holds an array of something other than numbers or text")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code.lstrip("<>")


class _Array:
    def __init__(self, *state: Any) -> None:
        self.values = _create_array(*state) if state else np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran_order, data = state
        self.values = _create_array(data, dtype, shape, "F" if is_fortran_order else "C")


def _create_array(data: bytes | str, dtype: _Dtype, shape: Any = (), order: Any = "C") -> Any:
    return np.frombuffer(_convert_to_bytes(data), dtype.code).reshape(shape, order=order)


def _convert_to_bytes(data: bytes | str, *_: object) -> bytes:
    return data.encode("latin1") if isinstance(data, str) else data


class _Unpickler(pickle.Unpickler):
    """Builds numbers, text and arrays of them. No function that the file names is ever called."""

    def find_class(self, module: str, name: str) -> Any:
        substitutes: dict[str, Any] = {
            "numpy.dtype": lambda *arguments: _Dtype(*arguments),
            "numpy.ndarray": None,
            "numpy._reconstruct": lambda *_: _Array(),
            "numpy._frombuffer": lambda *arguments: _Array(*arguments),
            "numpy.scalar": lambda dtype, data: _create_array(data, dtype).item(),
            "_codecs.encode": lambda *arguments: _convert_to_bytes(*arguments),
        }
        if (key := f"{module.partition('.')[0]}.{name}") not in substitutes:
            raise ValueError(f"it references {module}.{name}, and only arrays are loaded")
        return substitutes[key]
