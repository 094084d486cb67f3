"""Reading the tracks table: `video, frame, track, label, x1, y1, x2, y2`, one row per drawn box.

A row without a box marks its track as absent from the frame. A row without a box or a track marks
the frame as empty. docs/reference/annotations.md describes the formats.
"""

import numpy as np
import pandas as pd

from vidinterp.annotations.box_validation import fit_boxes_to_frames
from vidinterp.annotations.boxes import BOX_COLUMNS, cast_track_columns, drop_tracks_without_boxes
from vidinterp.annotations.downscale_detection import check_not_downscaled
from vidinterp.annotations.formats.keyframes import DEFAULT_LABEL
from vidinterp.annotations.formats.sources import Batches, TracksSource, list_sources, read_batches
from vidinterp.annotations.formats.table import AnnotationBatch, create_tracks_table
from vidinterp.annotations.track_merging import assign_missing_track_ids, merge_batches
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.class_lists import normalize_class_name
from vidinterp.data.columns import validate_rows
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.tables import TableSource, normalize_header
from vidinterp.errors import InputError
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger


def read_tracks(
    source: TracksSource, videos: TableSource | None = None, *, label_attribute: str | None = None
) -> pd.DataFrame:
    """Read boxes from a table, CVAT, Label Studio, COCO, YOLO, MOT or UCF101-24's pickle.

    Args:
        source: A DataFrame, a file, a zip, a directory of files and zips, or a list of those.
            Where several files differ, the later one takes precedence. A YOLO dataset is its
            directory or data.yaml, and a MOT dataset its directory or one text file.
        videos: The manifest that names are matched to. Frames and boxes are checked against those
            of its videos that are on disk.
        label_attribute: The CVAT or COCO attribute, Label Studio per-region choice or table column
            whose value becomes the `label`, such as "action". A box without one keeps its label.

    Returns:
        The table `video, frame, track, label, x1, y1, x2, y2`. Corners are pixels, frames count
        from 0, and every box has a text `track`. Rows whose `drawn` is false are omitted.

    Raises:
        InputError: If a file is malformed, a name is not in `videos`, a frame is past the end of
            its video, or the boxes are not in the pixels of their video.

    Example:
        >>> tracks = vi.read_tracks(["round1.csv", "round2.zip"], "manifest.csv")
    """
    resolver = VideoResolver(None if videos is None else parse_manifest(videos))
    return resolve_tracks(source, resolver, attribute=label_attribute)


def parse_tracks(source: TracksSource, videos: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return the result of `read_tracks` for the parsed manifest `videos`."""
    return resolve_tracks(source, VideoResolver(videos))


def resolve_tracks(
    source: TracksSource, resolver: VideoResolver, dense: bool = False, attribute: str | None = None
) -> pd.DataFrame:
    """Read, validate and merge all batches of `source`. `dense` keeps the filled boxes."""
    batches = [b for s in list_sources(source) for b in read_batches(s, resolver, attribute)]
    _check_label_attribute(batches, attribute)
    table = _combine_batches(batches, resolver, dense)
    check_not_downscaled(table, batches, resolver)
    if not dense and (filled_count := (~table["drawn"]).sum()):
        logger.info(f"Ignored {format_count(filled_count, 'row')} in which drawn is false.")
        table = table[table["drawn"]].reset_index(drop=True)
    table = table if dense else table.drop(columns=["weight", "confidence"], errors="ignore")
    origins = [batch.origin for batch in batches if len(batch.rows) or batch.interpolated_rows]
    if resolver.strict and table.empty and origins:
        problem = "each is not drawn, has no area, or is outside the manifest's segments"
        raise InputError(f"{origins[0]} has annotations, but none is a label: {problem}.")
    table["label"] = _unify_spellings(table["label"])
    if len(batches) > 1:
        is_revised = _find_revisions(table, batches, resolver) > table["batch"].to_numpy()
        table = merge_batches(table, [batch.is_table for batch in batches], is_revised)
    return _normalize_tracks(table)


def resolve_numbered_tracks(batch: AnnotationBatch, resolver: VideoResolver) -> pd.DataFrame:
    """Return one table's drawn rows with their `row` number in the file, and no label filled in."""
    assert isinstance(batch.rows, pd.DataFrame)
    table = _resolve_boxes(batch.rows.assign(batch=0), batch.origin, resolver, False)
    table = table.assign(row=table.index, label=_unify_spellings(table["label"]))[table["drawn"]]
    return _link_tracks(table)


def fill_missing_labels(tracks: pd.DataFrame) -> pd.DataFrame:
    """Give each row without a label the previous label of its track, or else the next."""
    labels = tracks.groupby(["video", "track"], sort=False)["label"]
    return tracks.assign(label=labels.ffill().fillna(labels.bfill()))


def resolve_classes(rows: pd.DataFrame, videos: pd.DataFrame) -> pd.Series:
    """Return each row's `label`, or else that of its video in the manifest `videos`, or NaN."""
    video_classes = rows["video"].map(videos.set_index("video")["label"]).astype("str")
    return rows.get("label", video_classes).fillna(video_classes)


def assign_classes(tracks: pd.DataFrame, videos: pd.DataFrame) -> pd.DataFrame:
    """Set `label` to `resolve_classes` or else `DEFAULT_LABEL`, with one spelling per class."""
    classes = resolve_classes(tracks, videos).fillna(DEFAULT_LABEL)
    return tracks.assign(label=_unify_spellings(classes))


def _check_label_attribute(batches: Batches, label_attribute: str | None) -> None:
    """Log the attributes that are not read, or raise if `label_attribute` is not among them."""
    names = sorted({name for batch in batches for name in batch.attribute_names})
    listing = ", ".join(map(repr, names[:20])) or "none"
    if label_attribute is None and names:
        hint = "If one holds the class, pass it as label_attribute (--label-attribute)."
        logger.info(f"The boxes have attributes that are not read: {listing}. {hint}")
    keys = set(map(normalize_header, names))
    if label_attribute is not None and normalize_header(label_attribute) not in keys:
        raise InputError(f"label_attribute={label_attribute!r} is on no box. Choices: {listing}.")


def _combine_batches(batches: Batches, resolver: VideoResolver, dense: bool) -> pd.DataFrame:
    """Return the validated rows of all `batches`, with the columns `batch` and `drawn`."""
    parts, keyframe_batches = [], {}
    for index, batch in enumerate(batches):
        if isinstance(batch.rows, pd.DataFrame):
            rows = batch.rows.assign(batch=index, drawn=batch.rows.get("drawn", True))
            parts.append(_resolve_boxes(rows, batch.origin, resolver, not batch.is_table))
        else:
            keyframe_batches[index] = batch
    # A tool's export has a batch per video, and thousands of small DataFrames would be slow.
    if keyframe_batches or not parts:
        rows, origin = _concatenate_keyframes(keyframe_batches, dense)
        rows = _resolve_boxes(_drop_empty_boxes(rows, origin), origin, resolver, True)
        parts.append(_add_held_boxes(rows))
    return pd.concat(parts).sort_values("batch", kind="stable", ignore_index=True)


def _concatenate_keyframes(batches: dict, dense: bool) -> tuple[pd.DataFrame, str]:
    """Return the records of `batches` as one table, and its name for messages."""
    origins = {batch.origin for batch in batches.values()}
    records, batch_indices, is_drawn = [], [], []
    for batch_index, batch in batches.items():
        suffix = f" of {batch.origin}" if len(origins) > 1 else ""
        rows = [*batch.rows, *(batch.interpolated_rows if dense else ())]
        records += [(f"({location}{suffix})", *values) for location, *values in rows]
        batch_indices += [batch_index] * len(rows)
        is_drawn += [index < len(batch.rows) for index in range(len(rows))]
    columns = {"batch": np.array(batch_indices, int), "drawn": np.array(is_drawn, bool)}
    origin = "the annotations" if len(origins) > 1 else "".join(origins)
    return create_tracks_table(records).assign(**columns), origin


def _drop_empty_boxes(rows: pd.DataFrame, origin: str) -> pd.DataFrame:
    """Drop boxes of zero area, which an accidental click creates and the tool does not show."""
    is_empty = (rows["x1"] == rows["x2"]) | (rows["y1"] == rows["y2"])
    if not is_empty.any():
        return rows
    count = format_count(is_empty.sum(), "keyframe")
    logger.info(f"{origin}: ignored {count} of zero area, such as {is_empty.idxmax()}.")
    return drop_tracks_without_boxes(rows[~is_empty])


def _resolve_boxes(
    rows: pd.DataFrame, origin: str, resolver: VideoResolver, from_file_start: bool
) -> pd.DataFrame:
    """Return `rows` in the manifest's ids, frames and pixels, or raise naming the invalid row."""
    is_infinite = np.isinf(rows[BOX_COLUMNS]).any(axis=1)
    validate_rows(is_infinite, origin, "a corner is infinite. Use finite pixel coordinates.")
    is_inverted = (rows["x2"] <= rows["x1"]) | (rows["y2"] <= rows["y1"])
    problem = "the box is inverted or empty. x2, y2 is its lower right corner."
    validate_rows(is_inverted, origin, problem)
    if (weights := rows.get("weight")) is not None:
        validate_rows((weights < 0) | (weights > 1), origin, "weight is {}, not 0 to 1.", weights)
    rows = resolver.resolve_rows(rows, origin, from_file_start=from_file_start)
    key = ["batch", "video", "frame", "track"]
    if rows.duplicated(key).any():
        rows = rows[~rows.duplicated()]
        problem = "track {} is on this frame twice. Use a different track for each actor."
        validate_rows(rows.duplicated(key) & rows["track"].notna(), origin, problem, rows["track"])
    return fit_boxes_to_frames(rows, origin, resolver)


def _add_held_boxes(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the boxes that the tool still displayed on each video's last labeled frame.

    Without them, their actors would count as absent from that frame.
    """
    rows = rows.sort_values("frame", kind="stable", ignore_index=True)
    frames, task_keys = rows["frame"], [rows["batch"], rows["video"]]
    last_frames = frames.groupby(task_keys).transform("max")
    empty_frames = frames.where(rows["track"].isna() & rows["x1"].isna(), -1)
    is_held = rows["track"].notna() & rows["x1"].notna() & (frames < last_frames)
    is_held &= ~rows.duplicated(["batch", "video", "track"], keep="last")
    is_held &= frames > empty_frames.groupby(task_keys).transform("max")
    return pd.concat([rows, rows.assign(frame=last_frames)[is_held]])


def _find_revisions(table: pd.DataFrame, batches: Batches, resolver: VideoResolver) -> np.ndarray:
    """Return for each row the last batch whose tool imported that frame's labels, or NaN."""
    records = [(*key, i) for i, batch in enumerate(batches) for key in batch.imported_frames]
    if not records:
        return np.full(len(table), np.nan)
    imported = pd.DataFrame(records, columns=["video", "frame", "batch"])
    imported = resolver.resolve_rows(imported, "the labeled frames", from_file_start=True)
    last_batches = imported.groupby(["video", "frame"])["batch"].max()
    return last_batches.reindex(pd.MultiIndex.from_frame(table[["video", "frame"]])).to_numpy()


def _unify_spellings(labels: pd.Series) -> pd.Series:
    """Replace each class name by the first spelling of that class."""
    names = pd.Series(labels.dropna().unique(), dtype="str")
    spellings = names.str.strip().groupby(names.map(normalize_class_name)).transform("first")
    return labels.map(dict(zip(names, spellings, strict=True))).astype("str")


def _link_tracks(table: pd.DataFrame) -> pd.DataFrame:
    """Sort the rows, drop redundant absent rows, and fill in missing tracks."""
    order = np.lexsort((table["frame"], pd.factorize(table["video"])[0]))
    table = table.iloc[order].reset_index(drop=True)
    has_box, has_track = table["x1"].notna(), table["track"].notna()
    if not has_box.all():
        frame_ids = table.groupby(["video", "frame"], sort=False).ngroup()
        is_empty = ~has_box & ~has_track & ~frame_ids.isin(frame_ids[has_box])
        is_absent = has_track & ~frame_ids.isin(frame_ids[is_empty])
        table = table[has_box | is_absent | is_empty & ~frame_ids.where(is_empty).duplicated()]
    return assign_missing_track_ids(table.reset_index(drop=True))


def _normalize_tracks(table: pd.DataFrame) -> pd.DataFrame:
    """Return the tracks table, with missing tracks and labels filled in."""
    table = _link_tracks(table)
    tracks = cast_track_columns(fill_missing_labels(table))
    if "weight" in table and table["weight"].count():
        tracks = tracks.assign(drawn=table["drawn"], weight=table["weight"].fillna(1))
        has_confidence = "confidence" in table and table["confidence"].count()
        return tracks.assign(confidence=table["confidence"]) if has_confidence else tracks
    return tracks if table["drawn"].all() else tracks.assign(drawn=table["drawn"])
