"""APU's terms at the time of each pick, as a chart of the run and as the scene of one video."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from vidinterp.annotations.labels import BoxLabels, Labels
from vidinterp.data.columns import is_in, validate_rows
from vidinterp.labeling.apu import DEFAULT_LAMBDA, compute_apu_score, compute_distance_term
from vidinterp.labeling.mgw import compute_label_distance
from vidinterp.widgets import scene
from vidinterp.widgets.frame_source import HeatmapOverlay, create_palette
from vidinterp.widgets.messages import Curve, Lane, State
from vidinterp.widgets.panels import create_curve
from vidinterp.widgets.scene import Scene, create_bar, create_lane, create_series, create_ticks

_MAX_CHART_POINTS = 120
# A translucent fill for the probability, and an opaque contour at 0.5.
_CONTOUR_PALETTE = create_palette(
    (0.05, 122, 31, 110, 0),
    (0.38, 200, 70, 70, 70),
    (0.45, 251, 216, 74, 235),
    (0.55, 251, 216, 74, 235),
    (0.62, 240, 130, 60, 75),
)
_UNSEEN_NOTE = "The detector did not see this frame, so U is 0."
_NO_ACTOR_NOTE = "The detector finds no actor here. U is 1 if the nearest labels hold one, else 0."


def validate_picks(picks: pd.DataFrame, source_name: str, frame_counts: pd.Series) -> pd.DataFrame:
    """Check `picks` against the `frame_counts` by video id, and rank them from 1."""
    video_ids, frames, hint = picks["video"], picks["frame"], "Pass the picks of this run."
    counts = video_ids.map(frame_counts).astype(float)
    validate_rows(counts.isna(), source_name, f"the run has no video {{}}. {hint}", video_ids)
    is_outside = (frames < 0) | (frames >= counts)
    validate_rows(is_outside, source_name, f"its video has no frame {{}}. {hint}", frames)
    if "rank" in picks:
        picks = picks.sort_values("rank", kind="stable")
    return picks.assign(rank=np.arange(1, len(picks) + 1)).reset_index(drop=True)


def compute_terms(picks: pd.DataFrame, frames: pd.DataFrame, labels: pd.DataFrame) -> pd.DataFrame:
    """Return evenly spaced `picks` with the terms `u` and `d` at the time of their selection."""
    ranks = np.linspace(1, len(picks), min(len(picks), _MAX_CHART_POINTS)).round().astype(int)
    sample = picks.iloc[ranks - 1].filter(["video", "frame", "rank", "score"])
    labeled = pd.concat([labels.assign(rank=0), picks])[["video", "frame", "rank"]]
    labeled, frames = (t[is_in(t["video"], sample["video"])] for t in (labeled, frames))
    pairs = sample.merge(labeled, on="video", suffixes=("", "_label")).query("rank_label < rank")
    distances = (pairs["frame"] - pairs["frame_label"]).abs().astype(float)
    nearest = distances.groupby(pairs["rank"]).min().reindex(ranks, fill_value=np.inf)
    sample = sample.merge(frames[["video", "frame", "u"]], "left")
    return sample.assign(d=compute_distance_term(nearest.to_numpy()))


def build_term_curves(terms: pd.DataFrame, lam: float, score_name: str) -> list[Curve]:
    """Return the curves of the score, U and D, from the result of `compute_terms`."""
    u, d = terms["u"], terms["d"]
    score = create_curve(score_name, "blue", compute_apu_score(u, d, lam))
    return [score, create_curve("U", "red", u), create_curve("D", "green", d)]


def infer_lambda(terms: pd.DataFrame) -> float | None:
    """Return the λ that reproduces the scores in the result of `compute_terms`, if there is one."""
    score, u, d = terms.reindex(columns=["score", "u", "d"]).to_numpy(float).T
    slope = u - d  # score = d + λ (u − d)
    fitted = float(slope @ (score - d) / (slope @ slope)) if slope.any() else DEFAULT_LAMBDA
    # Prefer the fewest digits that fit: a spreadsheet may have rounded the scores.
    for lam in (DEFAULT_LAMBDA, round(fitted, 2), round(fitted, 6)):
        if 0 <= lam <= 1 and np.allclose(compute_apu_score(u, d, lam), score, rtol=0, atol=1e-3):
            return abs(lam)
    return None


def create_prediction_overlay(maps: np.ndarray) -> HeatmapOverlay:
    """Convert the uint8 `maps` one frame at a time: an hour of them as floats takes 800 MB."""
    return HeatmapOverlay("Prediction, outlined at 0.5", lambda i: maps[i] / 255, _CONTOUR_PALETTE)


def build_detection_layers(boxes: pd.DataFrame) -> list[State]:
    """Return a layer for the detector's `boxes` that score below 0.5, and one for the others."""
    is_likely = boxes["score"] >= 0.5
    return [
        scene.create_box_layer("Detected, below 0.5", "blue", "dashed", boxes[~is_likely]),
        scene.create_box_layer("Detected", "blue", "solid", boxes[is_likely]),
    ]


def build_apu_scene(
    frames: pd.DataFrame,
    labels: Labels,
    picks: pd.DataFrame,
    rank: int,
    total: int,
    lam: float,
    strategy_title: str | None,
) -> Scene:
    """Show one video after the picks up to `rank` (0 for none), of `total` in all videos.

    `frames` has a row for each frame, with its `uncertainty` and its term U as `u`.
    `strategy_title` names the source of the picks' scores, unless they are APU's at `lam`.
    """
    u, labeled = frames["u"].to_numpy(), np.unique(labels.table["frame"].to_numpy(int))
    pick_frames, ranks = picks["frame"].to_numpy(int), picks["rank"].to_numpy()
    distance_before, distance_after = (
        compute_label_distance(np.arange(len(u)), np.append(labeled, pick_frames[is_selected]))
        for is_selected in (ranks < rank, ranks <= rank)
    )
    d_before, d_after = map(compute_distance_term, (distance_before, distance_after))
    score_name = get_score_name(strategy_title)
    score_series = [create_series(score_name, "blue", "area", compute_apu_score(u, d_after, lam))]
    term_series = [
        create_series("Uncertainty U", "red", "line", u),
        create_series("Distance D", "green", "line", d_after),
    ]
    marks = [scene.create_mark(frame) for frame in (*labeled, *pick_frames)]
    card = scene.create_card(title="No pick shown", subtitle="The curves use only the labels")

    for index in np.flatnonzero(ranks == rank):
        frame, score = pick_frames[index], compute_apu_score(u, d_before, lam)
        score_series.append(create_series("Before this pick", "grey", "dashed", score))
        term_series.append(create_series("", "grey", "dashed", d_before))
        marks.append(scene.create_mark(frame, f"Pick {rank:,}", "accent"))
        card["title"] = f"Pick {rank:,} of {total:,}"
        card["subtitle"] = f"Frame {frame:,}, as it was picked"
        note = _NO_ACTOR_NOTE if frames.iloc[frame].get("seen", True) else _UNSEEN_NOTE
        card["text"] = note if np.isnan(frames["uncertainty"].iloc[frame]) else ""
        # The table shows the pick's own score, which a spreadsheet may have rounded.
        own_score = picks["score"].iloc[index] if "score" in picks else np.nan
        card["bars"] = [
            create_bar("Score", own_score, "blue", strategy_title or f"{lam:g} U + {1 - lam:g} D"),
            create_bar("Uncertainty U", u[frame], "red"),
            create_bar("Distance D", d_before[frame], "green"),
        ]
        distance = distance_before[frame]
        card["facts"] = [
            ("Nearest label or pick", "none" if np.isinf(distance) else f"{distance:,.0f} away"),
            ("Picks in this video", f"{(ranks <= rank).sum():,} of {len(picks):,} taken"),
            ("Labelled frames", f"{len(labeled):,} of {len(u):,}"),
        ]

    lanes = [
        create_lane("score", *score_series),
        create_lane("terms", *term_series),
        create_lane("labels", create_ticks("Labelled", "orange", labeled)),
    ]
    layers = []
    if isinstance(labels, BoxLabels):
        layers.append(scene.create_box_layer("Drawn", "orange", "solid", labels.table))
    return Scene(lanes, marks, layers, [card], [])


def remove_uncertainty(apu_scene: Scene) -> None:
    """Remove what depends on a detector from the result of `build_apu_scene`."""
    [card] = apu_scene.cards
    card["bars"], card["text"] = [], ""
    apu_scene.lanes = apu_scene.lanes[2:]


def get_score_name(strategy_title: str | None) -> str:
    """Name the curve of APU's score, which is not the score of another strategy's picks."""
    return "APU's score" if strategy_title else "Score"


def build_strategy_lanes(
    picks_by_title: Mapping[str, pd.DataFrame | None], current_title: str, rank: int
) -> list[Lane]:
    """Return a lane for each strategy's picks in one video. None marks a pending selection."""
    lanes = []
    for title, picks in picks_by_title.items():
        if picks is None:
            lane = create_lane(title, create_ticks(title, "grey", [], "…")) | {"pending": True}
        elif title == current_title:
            ticks = create_ticks(title, "accent", picks["frame"][picks["rank"] <= rank], len(picks))
            lane = create_lane(title, ticks, create_ticks("", "faint", picks["frame"]))
            lane["current"] = True
        else:
            lane = create_lane(title, create_ticks(title, "grey", picks["frame"]))
        lanes.append(lane)
    return lanes
