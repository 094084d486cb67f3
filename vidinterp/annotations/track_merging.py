"""Assignment of track ids: across the batches of several rounds, and to boxes that have none."""

from collections.abc import Iterator
from itertools import count, product
from typing import NamedTuple

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import (
    BOX_COLUMNS,
    compute_box_iou,
    find_optimal_pairs,
    find_track_spans,
    interpolate_corners,
    link_boxes,
)
from vidinterp.utils.log import logger

_SAME_ACTOR_IOU = 0.5  # between two batches' boxes on one frame
_SAME_BOX_IOU = 0.99


class _Rows(NamedTuple):
    """Rows of a tracks table as arrays, which are many times faster than small DataFrames."""

    table_index: np.ndarray
    frame: np.ndarray
    track: np.ndarray  # "" for none
    label: np.ndarray  # "" for none
    box: np.ndarray

    def take(self, selection: np.ndarray) -> "_Rows":
        return _Rows(*(column[selection] for column in self))

    def select_boxes(self) -> "_Rows":
        return self.take(~np.isnan(self.box[:, 0]))

    def group_by_track(self) -> dict[str, "_Rows"]:
        rows = self.take(np.argsort(self.frame, kind="stable")).select_boxes()
        return {t: rows.take(rows.track == t) for t in dict.fromkeys(rows.track) if t}


def merge_batches(
    table: pd.DataFrame, has_stable_ids: list[bool], is_revised: np.ndarray
) -> pd.DataFrame:
    """Give each actor one track id. Where two batches disagree, keep the later one's rows.

    `has_stable_ids` says for each batch whether its track ids agree with other such batches' ids.
    `is_revised` says for each row whether a later batch is known to have started from it.
    """
    batches, rows = table["batch"].to_numpy(), _convert_to_rows(table)
    is_kept, is_unconfirmed, is_superseded = np.zeros((3, len(table)), bool)
    for video_rows in table.groupby("video").indices.values():
        first_batch, *later_batches = np.unique(batches[video_rows])
        merged = rows.take(video_rows[batches[video_rows] == first_batch])
        for batch in later_batches:
            new = rows.take(video_rows[batches[video_rows] == batch])
            if not has_stable_ids[batch] and _has_common_box(merged, new):
                # A repeated export of the task. It may be partial, so it replaces only its frames.
                is_common = np.isin(merged.frame, new.frame)
                is_superseded[merged.table_index] |= is_common
                is_unconfirmed[merged.table_index] = ~is_common
            merged = _merge_rows(merged, new, has_stable_ids[batch] and has_stable_ids[first_batch])
            indices = merged.table_index
            merged = merged.take(~is_superseded[indices] | is_revised[indices])
        is_kept[merged.table_index] = True
        rows.track[merged.table_index], rows.label[merged.table_index] = merged.track, merged.label
    is_kept &= ~is_revised
    corrected = _find_corrected_boxes(table[~is_kept].dropna(subset=BOX_COLUMNS), table[is_kept])
    _log_boxes(corrected, "The files disagree on {}. The later file is used, in order of names.")
    hint = "They are kept. If they were deleted, remove the earlier export."
    unconfirmed = table[is_kept & is_unconfirmed].dropna(subset=BOX_COLUMNS)
    _log_boxes(unconfirmed, f"A later export of the same task lacks {{}}. {hint}")
    return _assign_names(table, rows)[is_kept]


def assign_missing_track_ids(table: pd.DataFrame) -> pd.DataFrame:
    """Give a track to each box without one, in a `table` that is sorted by video and frame.

    A box joins an interpolated track of its class that overlaps it, or else continues a box that
    it overlaps on the previous labeled frame.
    """
    is_untracked = (table["track"].isna() & table["x1"].notna()).to_numpy()
    if not is_untracked.any():
        return table
    rows = _convert_to_rows(table)
    for indices in table.groupby("video").indices.values():
        if is_untracked[indices].any() and (rows.track[indices] != "").any():
            rows.track[indices] = _match_boxes_to_tracks(rows.take(indices), table.iloc[indices])
        untracked = rows.take(indices[rows.track[indices] == ""])  # An empty frame is a step too.
        if len((boxes := untracked.select_boxes()).frame):
            steps = np.searchsorted(np.unique(untracked.frame), boxes.frame)
            track_indices = link_boxes(steps, boxes.box, boxes.label)
            unused_ids = _generate_unused_ids(rows.track[indices])
            new_ids = np.array([next(unused_ids) for _ in set(track_indices)])
            rows.track[boxes.table_index] = new_ids[track_indices]
    return _assign_names(table, rows)


def _has_common_box(old: _Rows, new: _Rows) -> bool:
    """Return whether `new` repeats a box of `old`, which independent annotations would not."""
    frames = np.intersect1d(old.frame, new.frame)
    ious = (compute_box_iou(old.box[old.frame == f, None], new.box[new.frame == f]) for f in frames)
    return any((iou >= _SAME_BOX_IOU).any() for iou in ious)


def _merge_rows(old: _Rows, new: _Rows, ids_agree: bool) -> _Rows:
    """Return the `old` rows that `new` does not replace, and `new` with matching track ids."""
    _rename_tracks(old, new, ids_agree)
    is_replaced = np.zeros(len(old.frame), bool)
    for frame in np.intersect1d(old.frame, new.frame):
        old_rows, new_rows = np.flatnonzero(old.frame == frame), np.flatnonzero(new.frame == frame)
        old_ids, new_ids = old.track[old_rows], new.track[new_rows]
        is_empty = np.isnan(new.box[new_rows]).all() and "" in new_ids
        is_replaced[old_rows] = is_empty | np.isin(old_ids, list(set(new_ids) - {""}))
        if "" in old_ids or "" in new_ids:
            iou = compute_box_iou(old.box[old_rows, None], new.box[new_rows])
            is_same_class = old.label[old_rows, None] == new.label[new_rows]
            min_iou = np.where(is_same_class, _SAME_ACTOR_IOU, _SAME_BOX_IOU)
            for i, j in find_optimal_pairs(iou * (iou >= min_iou)):
                if not (old_ids[i] and new_ids[j]):
                    is_replaced[old_rows[i]] = True
                    new.track[new_rows[j]] = new_ids[j] or old_ids[i]
    return _Rows(*map(np.concatenate, zip(old.take(~is_replaced), new, strict=True)))


def _rename_tracks(old: _Rows, new: _Rows, ids_agree: bool) -> None:
    """Give each track of `new` the id of its actor in `old`, or an unused id, in place."""
    old_tracks, new_tracks = old.group_by_track(), new.group_by_track()
    affinity = [
        _compute_affinity(old_tracks[old_id], new_tracks[new_id], ids_agree and old_id == new_id)
        for old_id, new_id in product(old_tracks, new_tracks)
    ]
    pairs = find_optimal_pairs(np.reshape(affinity, (len(old_tracks), len(new_tracks))))
    id_map = {list(new_tracks)[j]: list(old_tracks)[i] for i, j in pairs}
    for new_id, old_id in id_map.items():
        if len(set(old_labels := old_tracks[old_id].label)) == 1:  # A later round may correct it.
            old.label[old.track == old_id] = new_tracks[new_id].label[0] or old_labels[0]
    old_ids, unused_ids = set(old.track), _generate_unused_ids(np.append(old.track, new.track))
    for new_id in dict.fromkeys(new.track):
        ends_old_track = ids_agree and new_id not in new_tracks
        if new_id not in id_map:
            collides = new_id and new_id in old_ids and not ends_old_track
            id_map[new_id] = next(unused_ids) if collides else new_id
    new.track[:] = [id_map[new_id] for new_id in new.track]


def _compute_affinity(old: _Rows, new: _Rows, has_same_id: bool) -> float:
    """Score two tracks as one actor. Overlap on common frames counts most, then the id."""
    _, i, j = np.intersect1d(old.frame, new.frame, return_indices=True)
    is_same_class = new.label[0] in old.label or not old.label[0] or not new.label[0]
    if len(i):
        iou = compute_box_iou(old.box[i], new.box[j]).mean()
        min_iou = _SAME_ACTOR_IOU if is_same_class else _SAME_BOX_IOU
        return (4 + is_same_class + iou) * (iou >= min_iou)
    iou = compute_box_iou(interpolate_corners(new.frame, old.frame, old.box), new.box).mean()
    return is_same_class * (2 * has_same_id + iou)


def _match_boxes_to_tracks(rows: _Rows, table: pd.DataFrame) -> np.ndarray:
    """Return `rows.track`, in which each untracked box has joined the track that overlaps it."""
    is_untracked = (rows.track == "") & ~np.isnan(rows.box[:, 0])
    tracked = rows.take(~is_untracked)
    spans = list(find_track_spans(table[~is_untracked], rows.frame.max() + 1))
    for frame in np.unique(rows.frame[is_untracked]):
        indices = np.flatnonzero(is_untracked & (rows.frame == frame))
        present_ids = set(tracked.track[tracked.frame == frame])
        visible = [s for s in spans if s.start <= frame < s.stop and s.track not in present_ids]
        candidates = [tracked.take(span.row_indices) for span in visible]
        affinity = [
            compute_box_iou(interpolate_corners([frame], track.frame, track.box), rows.box[indices])
            * (rows.label[indices] == track.label[0])
            for track in candidates
        ]
        for i, j in find_optimal_pairs(np.reshape(affinity, (len(visible), len(indices)))):
            rows.track[indices[j]] = visible[i].track
    return rows.track


def _find_corrected_boxes(dropped: pd.DataFrame, kept: pd.DataFrame) -> pd.DataFrame:
    """Return the `dropped` boxes that no `kept` box repeats."""
    dropped = dropped.drop_duplicates(["video", "frame", *BOX_COLUMNS])
    pairs = dropped.reset_index().merge(kept, on=["video", "frame"], suffixes=("", "_kept"))
    iou = compute_box_iou(pairs[BOX_COLUMNS], pairs[[f"{name}_kept" for name in BOX_COLUMNS]])
    return dropped.drop(pairs["index"][iou >= _SAME_BOX_IOU])


def _log_boxes(boxes: pd.DataFrame, template: str) -> None:
    for video, frame in boxes[["video", "frame"]][:1].to_numpy():
        example = f"as on frame {frame} of {video!r}"
        logger.info(template.format(f"{len(boxes):,} of the boxes, {example}"))


def _convert_to_rows(table: pd.DataFrame) -> _Rows:
    track, label = (table[c].fillna("").to_numpy(object, copy=True) for c in ("track", "label"))
    frame, box = table["frame"].to_numpy(), table[BOX_COLUMNS].to_numpy()
    return _Rows(np.arange(len(table)), frame, track, label, box)


def _assign_names(table: pd.DataFrame, rows: _Rows) -> pd.DataFrame:
    names = pd.DataFrame({"track": rows.track, "label": rows.label}, table.index, dtype="str")
    return table.assign(**names.mask(names == ""))


def _generate_unused_ids(ids: np.ndarray) -> Iterator[str]:
    used_ids = set(ids)
    return (track for track in map(str, count()) if track not in used_ids)
