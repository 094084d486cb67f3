"""The detections table: `video, frame, label, score, x1, y1, x2, y2`, from any box detector.

A box has one row for each class that it is scored under. A row without a box marks a frame on
which the detector found nothing. A frame without a row is one that the detector did not see.
"""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import json as arrow_json

from vidinterp.annotations.box_validation import (
    OPTIONAL_SIZE_COLUMNS,
    SIZE_COLUMNS,
    fit_boxes_to_frames,
)
from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.annotations.formats.images import locate_images
from vidinterp.annotations.formats.table import read_frame_table
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.columns import validate_rows
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.tables import TableSource, get_source_name
from vidinterp.data.text_files import parse_json, read_text, translate_parse_errors
from vidinterp.errors import InputError
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.log import logger
from vidinterp.utils.parquet import read_parquet

DETECTION_COLUMNS = ["video", "frame", "label", "score", *BOX_COLUMNS]
DETECTIONS_FILE = "detections.parquet"  # in the directory of a finished run

# Fewer boxes beyond the frame are false positives, and no evidence of another resolution.
_MIN_OUT_OF_FRAME_COUNT = 10
_NUMBER_COLUMNS = ["score", *BOX_COLUMNS]
_RESULT_TYPES = {"image_id": pa.int64(), "category_id": pa.int64(), "score": pa.float64()}
_RESULT_TYPES["bbox"] = pa.list_(pa.float64())


def read_detections(
    source: TableSource, videos: TableSource | None = None, *, coco: PathLike | None = None
) -> pd.DataFrame:
    """Read a detector's scored boxes from a table, a run or a COCO results file.

    Args:
        source: A DataFrame or CSV file, the `out` directory of `detect`, or a COCO results file.
        videos: The manifest that names are matched to. Frames and boxes are checked against those
            of its videos that are on disk. The rows of other videos are omitted.
        coco: The COCO annotation file that defines the image and category ids of a results file.
            Each of its images counts as seen by the detector.

    Returns:
        The table `video, frame, label, score, x1, y1, x2, y2`, with `track` and `split` if `source`
        has them. A frame with nothing found has a row without a box. An unseen frame has no row.

    Raises:
        InputError: If a score is outside 0..1, a box is not in its video's pixels, a frame is past
            the end of its video, or no name is in `videos`.

    Example:
        >>> detections = vi.read_detections("results.json", "manifest.csv", coco="instances.json")
    """
    return parse_detections(source, None if videos is None else parse_manifest(videos), coco)


def is_detections_source(value: object) -> bool:
    """Return whether `value` is a table or a path, unlike a detector."""
    return isinstance(value, pd.DataFrame | str | os.PathLike)


def parse_detections(
    source: TableSource, videos: pd.DataFrame | None, coco: PathLike | None = None
) -> pd.DataFrame:
    """Return the result of `read_detections` for the parsed manifest `videos`."""
    origin = get_source_name(source)
    video_ids = [] if videos is None else videos["video"].tolist()
    resolver = VideoResolver(videos, strict=False, validated_videos=video_ids)
    rows = _read_rows(_load_source(source, coco, resolver), origin)
    example, rows = rows["video"].iloc[0], resolver.resolve_rows(rows.assign(batch=0), origin)
    if rows.empty:
        raise InputError(
            f"{origin} has no frame of the manifest's videos. It names {example!r}, and the "
            f"manifest's ids look like {video_ids[0]!r}. Use the same ids in both."
        )
    resolver.report_unmatched(len(rows))
    rows = fit_boxes_to_frames(rows, origin, resolver, _MIN_OUT_OF_FRAME_COUNT)
    rows = rows.reset_index(drop=True)
    # A box of no area or outside its frame is a detector's valid output, and covers no pixel.
    has_area = (rows["x2"] > rows["x1"]) & (rows["y2"] > rows["y1"])
    rows.loc[~has_area, ["label", "track", *_NUMBER_COLUMNS]] = np.nan
    return rows[DETECTION_COLUMNS + [name for name in ("track", "split") if rows[name].count()]]


def _load_source(
    source: TableSource, coco: PathLike | None, resolver: VideoResolver
) -> TableSource:
    """Return the rows of a run or of a COCO results file. Other tables are returned unchanged."""
    if isinstance(source, pd.DataFrame):
        return source
    if (path := resolve_path(source)).is_dir():
        if (table := read_parquet(path / DETECTIONS_FILE)) is None:
            raise InputError(
                f"{source} has no {DETECTIONS_FILE}. Pass the --out directory of `detect`, and if "
                "that job was interrupted, run it again."
            )
        return table
    return _read_coco_results(path, coco, resolver) if path.suffix.lower() == ".json" else source


def _read_rows(source: TableSource, origin: str) -> pd.DataFrame:
    """Return the validated rows of `source`, with its names of videos."""
    rows = read_frame_table(source, numeric=[*_NUMBER_COLUMNS, *SIZE_COLUMNS])
    if rows.empty:
        raise InputError(f"{origin} has no detections.")
    if missing := [column for column in _NUMBER_COLUMNS if column not in rows]:
        expected = ", ".join(DETECTION_COLUMNS)
        raise InputError(f"{origin} has no column {missing[0]!r}. Detections have {expected}.")
    if "label" not in rows:
        logger.info(f"{origin} has no column 'label', so its boxes have no class.")
    numbers, score = rows[_NUMBER_COLUMNS].to_numpy(), rows["score"]
    is_valid = pd.Series(np.isfinite(numbers).all(1) | np.isnan(numbers).all(1), rows.index)
    problem = "score and x1 to y2 must all be finite, or all be empty if nothing was found."
    validate_rows(~is_valid, origin, problem)
    problem = "score is {}, but must be a probability from 0 to 1."
    validate_rows((score < 0) | (score > 1), origin, problem, score)
    problem = "the box is inverted. x2, y2 is its lower right corner, not its width and height."
    validate_rows((rows["x2"] < rows["x1"]) | (rows["y2"] < rows["y1"]), origin, problem)
    sizes = rows.columns.intersection([*SIZE_COLUMNS, *OPTIONAL_SIZE_COLUMNS])
    rows = rows.reindex(columns=[*DETECTION_COLUMNS, "track", "split", *sizes])
    for name in ("label", "track"):  # pandas saves ids as 1.0 in a column with gaps.
        indices, values = pd.factorize(rows[name], use_na_sentinel=False)
        texts = values.astype("str").str.replace(r"^(-?\d+)[.,]0$", r"\1", regex=True)
        rows[name] = texts.take(indices)
    return rows.assign(track=rows["track"].mask(rows["track"] == "-1"))  # Trackers' "no track".


def _read_coco_results(path: Path, coco: PathLike | None, resolver: VideoResolver) -> pd.DataFrame:
    """Return a row for each result, indexed from 1, and for each image without a result."""
    text = read_text(path)
    columns = None if coco is None else _parse_results_with_arrow(text)
    results = None if columns else parse_json(text, path)
    dataset = results if coco is None else parse_json(read_text(coco), coco)
    if not isinstance(dataset, dict) or "images" not in dataset:
        raise InputError(
            f"{path} refers to images and categories by id. Pass the COCO annotation file that "
            f"lists its images as coco (--coco), got {coco and str(coco)!r}."
        )
    with translate_parse_errors(coco or path, "is not a COCO annotation file"):
        images = locate_images(dataset["images"], resolver, str(coco or path))
        names = {category["id"]: category["name"] for category in dataset["categories"]}
    with translate_parse_errors(path, "is not a list of image_id, category_id, bbox and score"):
        columns = columns or _list_result_columns(results)
        boxes = np.asarray(columns.pop("bbox"), float).reshape(len(columns["score"]), 4)
        rows = pd.DataFrame(columns, pd.RangeIndex(1, len(boxes) + 1))
        rows[BOX_COLUMNS] = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        for column, known_ids in ("image_id", images.index), ("category_id", names):
            if not rows[column].isin(known_ids).all():  # One file may write 7 as "7".
                ids_by_text = {str(known_id): known_id for known_id in known_ids}
                rows[column] = [ids_by_text.get(str(value), value) for value in rows[column]]
            problem = f"{column} {{}} is not in {coco or path}."
            validate_rows(~rows[column].isin(known_ids), str(path), problem, rows[column])
        labels = rows["category_id"].map(pd.Series(names))
        rows = rows.assign(label=labels).join(images, "image_id")
    empty_images = images[~images.index.isin(rows["image_id"])]
    return pd.concat([rows, empty_images.set_axis(len(rows) + 1 + np.arange(len(empty_images)))])


def _list_result_columns(results: Any) -> dict[str, Any]:
    """Return each field of the parsed COCO `results`, a list or a dataset, as a list."""
    results = results["annotations"] if isinstance(results, dict) else results
    return {key: [result[key] for result in results] for key in _RESULT_TYPES}


def _parse_results_with_arrow(text: str) -> dict[str, Any] | None:
    """Return `_list_result_columns` several times as fast, or None unless `text` is regular."""
    if not (text := text.strip()).startswith("[") or not text.endswith("]"):
        return None
    # Arrow reads a sequence of objects. A replacement at any other depth makes the text invalid.
    content = pa.BufferReader(re.sub(r"\}\s*,\s*\{", "}\n{", text[1:-1]).encode())
    options = arrow_json.ParseOptions(pa.schema(_RESULT_TYPES), True, "ignore")
    try:
        table = arrow_json.read_json(content, parse_options=options)
    except pa.ArrowException:
        return None
    *scalars, boxes = arrays = [column.combine_chunks() for column in table.columns]
    if any(a.null_count for a in arrays) or set(boxes.value_lengths().unique().tolist()) != {4}:
        return None
    values = (array.to_numpy(zero_copy_only=False) for array in (*scalars, boxes.flatten()))
    return dict(zip(_RESULT_TYPES, values, strict=True))
