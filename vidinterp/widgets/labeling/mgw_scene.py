"""The scene of one sparsely labeled video: its training targets, their weights and their error."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from vidinterp.annotations.boxes import BOX_COLUMNS, compute_box_iou, find_optimal_pairs
from vidinterp.labeling.interpolation.linear import compute_box_error, interpolate_boxes
from vidinterp.labeling.mgw import compute_confidence_weights, mgw_weights
from vidinterp.utils.formatting import format_count
from vidinterp.widgets import scene
from vidinterp.widgets.dashboard import BackgroundWorker
from vidinterp.widgets.messages import Badge, Card, State
from vidinterp.widgets.scene import Scene, create_bar, create_lane, create_series

LAYER_STYLES = {  # color and line style
    "Truth": ("green", "thin"),
    "Drawn": ("orange", "solid"),
    "Interpolated": ("purple", "dashed"),
}
_PENDING_BADGE = Badge(text="Following the motion…", color="grey", pending=True)
_EXPLANATION = (
    "A frame's loss is weighted by exp(−d²/2σ²), where d is its distance to the nearest label. "
    "A larger σ learns from more frames, and from worse targets."
)


@dataclass(frozen=True)
class Targets:
    """The training targets of one video, which do not depend on σ."""

    labeled_frames: np.ndarray  # ascending
    layers: list[State]
    error: np.ndarray | None  # 1 − IoU [frames], if there is ground truth
    badges: tuple[Badge, ...] = ()
    boxes: pd.DataFrame | None = None  # drawn and filled, unless the labels are masks
    confidence: np.ndarray | None = None  # SAM 2's [frames], with NaN where it tracks nothing

    def get_confidence(self, frame_count: int) -> np.ndarray:
        """Return `confidence`, or NaN for every frame while there is none."""
        return np.full(frame_count, np.nan) if self.confidence is None else self.confidence


def compute_in_background(
    worker: BackgroundWorker, key: Hashable, build: Callable[..., Targets], wait: bool
) -> Targets:
    """Return `build(use_flow=True)`, or while `worker` computes it, `build(use_flow=False)`."""
    [targets] = worker.run_tasks({key: lambda: build(use_flow=True)}, None if wait else 0)
    return targets or replace(build(use_flow=False), badges=(_PENDING_BADGE,))


def build_box_targets(
    boxes: pd.DataFrame, labels: pd.DataFrame, truth: pd.DataFrame | None, frame_count: int
) -> Targets:
    """Build one video's targets from `boxes`, which are its `labels` after interpolation."""
    rows = {} if truth is None else {"Truth": truth.drop(columns="label")}
    rows |= {"Drawn": boxes[boxes["drawn"]], "Interpolated": boxes[~boxes["drawn"]]}
    layers = [scene.create_box_layer(name, *LAYER_STYLES[name], rows[name]) for name in rows]
    error = None if truth is None else compute_box_error(boxes, truth, frame_count)
    return Targets(np.unique(labels["frame"].to_numpy(int)), layers, error, boxes=boxes)


def simulate_box_label(
    labels: pd.DataFrame, truth: pd.DataFrame | None, frame_count: int, frame: int
) -> pd.DataFrame:
    """Return the rows of a new label at `frame`: the true boxes, or else the interpolated ones."""
    boxes = interpolate_boxes(labels, frame_count)
    rows = boxes = boxes[boxes["frame"] == frame].drop(columns="drawn")
    if truth is not None:
        # The truth may use other track ids, so each box joins the track that it overlaps.
        rows = truth[(truth["frame"] == frame) & truth["x1"].notna()]
        iou = compute_box_iou(rows[BOX_COLUMNS].to_numpy()[:, None], boxes[BOX_COLUMNS].to_numpy())
        is_same_class = np.equal.outer(*(t["label"].fillna("").to_numpy() for t in (rows, boxes)))
        ids = {i: boxes["track"].iloc[j] for i, j in find_optimal_pairs(iou + 1e-3 * is_same_class)}
        rows = rows.assign(track=[ids.get(i, f"new {t}") for i, t in enumerate(rows["track"])])
        absent_tracks = boxes[~boxes["track"].isin(rows["track"])].drop(columns=BOX_COLUMNS)
        rows = pd.concat([rows, absent_tracks])
    rows = rows if len(rows) else pd.DataFrame({"frame": [frame]})
    return rows.reindex(columns=labels.columns).astype(labels.dtypes)


def compute_weighted_error(error: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted mean of `error` over the frames where it is not NaN."""
    weights = np.where(np.isnan(error), 0, weights)
    return np.nansum(error * weights) / weights.sum() if weights.any() else np.nan


def compute_loss_confidence(confidence: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weights of `weight="confidence"`, which fall back on the Gaussian `weights`."""
    return compute_confidence_weights(np.arange(len(weights)), confidence, weights)


def build_mgw_scene(targets: Targets, frame_count: int, sigma: float, stride: int) -> Scene:
    labeled, error = targets.labeled_frames, targets.error
    weights = mgw_weights(frame_count, labeled, sigma, stride)
    radius = int(min(frame_count, 4 * sigma * stride + 1))
    gaussian = mgw_weights(2 * radius + 1, [radius], sigma, stride)
    ticks = scene.create_ticks("Labelled frames", "orange", labeled)
    maximum = create_series("Weight (the max)", "blue", "line", weights)
    gaussians = create_series("Each label's Gaussian", "orange", "bumps", gaussian, labeled)
    lanes = [create_lane("labels", ticks) | {"editable": True, "hint": "Click to add or remove"}]
    lanes.append(create_lane("weight", maximum, gaussians))
    weights_by_name = {"Weight": weights}
    if targets.confidence is not None:
        weights_by_name["Confidence"] = compute_loss_confidence(targets.confidence, weights)
        series = create_series("SAM 2's confidence", "green", "line", weights_by_name["Confidence"])
        lanes[-1]["series"].insert(1, series)
    if error is not None:
        raw = create_series("Error (1 − IoU)", "red", "line", error)
        weighted = create_series("Error × weight", "purple", "area", error * weights)
        lanes += [create_lane("error", raw, weighted, y_range=(0, np.nanmax(error, initial=0.1)))]
    edges = np.unique(np.clip([0, *labeled, *(labeled + 1), frame_count], 0, frame_count)).tolist()
    labeled_set = set(labeled.tolist())
    cards = [
        _build_card(a, b, a in labeled_set, weights_by_name, error) for a, b in pairwise(edges)
    ]
    marks = [scene.create_mark(frame) for frame in labeled if frame < frame_count]
    return Scene(lanes, marks, targets.layers, cards, list(targets.badges))


def _build_card(
    start: int,
    stop: int,
    is_labeled: bool,
    weights: dict[str, np.ndarray],
    error: np.ndarray | None,
) -> Card:
    """Describe the frames from `start` up to `stop`: one labeled frame, or unlabeled ones."""
    is_range = stop > start + 1
    title = f"Frames {start:,} to {stop - 1:,}" if is_range else f"Frame {start:,}"
    subtitle, suffix = f"{format_count(stop - start, 'frame')} without a label", ", mean" * is_range
    card = scene.create_card(title=title, subtitle=subtitle, until=stop - 1, text=_EXPLANATION)
    card["bars"] = [
        create_bar(name + suffix, values[start:stop].mean(), color)
        for (name, values), color in zip(weights.items(), ("blue", "green"), strict=False)
    ]
    if error is not None and not np.isnan(error := error[start:stop]).all():
        card["bars"].append(create_bar(f"Error{suffix}", np.nanmean(error), "red", "1 − IoU"))
        largest = f"{np.nanmax(error):.2f} at frame {start + np.nanargmax(error):,}"
        card["facts"] = [("Largest error", largest)] * is_range
    if is_labeled:
        card["subtitle"] = "Its label counts in full"
        card["badge"] = Badge(text="Labelled", color="orange")
    return card
