"""Adaptive proximity-aware uncertainty (APU): prefer uncertain frames far from any label."""

import heapq
from bisect import bisect, insort
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vidinterp.annotations.labels import wrap_labels
from vidinterp.data.columns import is_in
from vidinterp.labeling.mgw import compute_label_distance

__all__ = ["compute_apu_score", "compute_distance_term", "compute_uncertainty_term"]

DEFAULT_LAMBDA = 0.5  # the weight on U
DEFAULT_TAU = 0.4  # pixels at or below this probability add nothing to the uncertainty
DISTANCE_SCALE = 8 / 3  # s, in frames
_BLOCK_SIZE = 256
_SATURATION_DISTANCE = 32  # frames; from here on D is exactly 1 in float64


def compute_uncertainty_term(frames: pd.DataFrame, labels: pd.DataFrame | None) -> np.ndarray:
    """Compute U: the uncertainty, scaled by its minimum and maximum over all of `frames`.

    Args:
        frames: A table of `video, frame, uncertainty`. NaN means that no actor was detected.
        labels: The labeled frames. Where the uncertainty is NaN, U is 1 if the nearest label on
            each side has an actor, which the detector must have missed, and 0 otherwise. It is 0
            where `frames` has a column `seen` that is false.

    Returns:
        U from 0 to 1, for each row of `frames`.
    """
    uncertainty = frames["uncertainty"].astype(float)
    low, high = uncertainty.min(), uncertainty.max()
    u = ((uncertainty - low) / (high - low)).fillna(0).to_numpy(copy=True)
    if labels is None or labels.empty or not uncertainty.hasnans:
        return u
    is_undetected = uncertainty.isna() & frames.get("seen", True)
    undetected = frames[["video", "frame"]].reset_index(drop=True)[is_undetected.to_numpy()]
    labels = labels[is_in(labels["video"], undetected["video"])]
    actors = labels[["video", "frame"]].assign(actor=wrap_labels(labels).has_actor().astype(float))
    actors = actors.groupby(["frame", "video"], as_index=False).max()
    undetected = undetected.sort_values("frame").astype(actors.dtypes[["video", "frame"]])
    before, after = (
        pd.merge_asof(undetected, actors, on="frame", by="video", direction=side)["actor"]
        for side in ("backward", "forward")
    )
    u[undetected.index] = np.fmin(before, after) == 1
    return u


def compute_distance_term(d: ArrayLike) -> np.ndarray:
    """Compute D = 1 - exp(-d² / 2s²), with s = 8/3 frames.

    Args:
        d: Each frame's distance in frames to the nearest label or earlier pick.

    Returns:
        D from 0 to 1, in the shape of `d`.
    """
    return 1 - np.exp(np.square(np.asarray(d)) / (-2 * DISTANCE_SCALE**2))


def compute_apu_score(u: np.ndarray, distance_term: np.ndarray | float, lam: float) -> np.ndarray:
    """Compute the score λU + (1 - λ)D.

    Args:
        u: U for each frame.
        distance_term: D for each frame.
        lam: λ, from 0 to 1.

    Returns:
        Scores from 0 to 1, in the shape of `u`.
    """
    return lam * u + (1 - lam) * distance_term


def iterate_apu_picks(
    frames: np.ndarray, u: np.ndarray, labeled_frames: np.ndarray, lam: float
) -> Iterator[tuple[float, float, int]]:
    """Yield (score, d, index) for one video's unlabeled `frames` (ascending), in APU's order.

    A pick can only lower the other frames' (score, d). So a heap holds the best frame of each block
    as an upper bound, and a block is rescored only when its bound reaches the top and is stale.
    The cost of a pick therefore does not depend on the video's length.
    """
    frames, u = frames.astype(float), u.astype(float)
    d = compute_label_distance(frames, labeled_frames)

    def find_block_best(start: int) -> tuple[float, float, int]:
        block = slice(start, start + _BLOCK_SIZE)
        score = compute_apu_score(u[block], compute_distance_term(d[block]), lam)
        offset = int(np.where(score == score[score.argmax()], d[block], -1).argmax())
        return -score.item(offset), -d.item(start + offset), start + offset

    heap = sorted(find_block_best(start) for start in range(0, len(frames), _BLOCK_SIZE))
    picked_frames = [-np.inf, np.inf]
    while heap:
        minus_score, minus_d, index = heap[0]
        frame = frames.item(index)
        upper = bisect(picked_frames, frame)
        left, right = picked_frames[upper - 1 : upper + 1]
        nearest = left if frame - left < right - frame else right
        if nearest == frame:  # A block's best frame is an earlier pick only if it has no other.
            heapq.heappop(heap)
            continue
        if abs(frame - nearest) >= -minus_d:
            yield -minus_score, -minus_d, index
            insort(picked_frames, frame)
            nearest, u[index] = frame, 0  # With d = 0 too, it ranks below every unlabeled frame.
        start = index - index % _BLOCK_SIZE
        block = slice(start, start + _BLOCK_SIZE)
        np.minimum(d[block], abs(frames[block] - nearest), out=d[block])
        heapq.heapreplace(heap, find_block_best(start))


def compute_apu_picks(
    videos: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]], lam: float, budget: int
) -> list[np.ndarray]:
    """Compute APU's first `budget` picks over many videos with array operations.

    A pick changes scores only within its gap between labels and earlier picks, and only lowers
    them. So each pass picks the best frame of every gap at once, and sorting all picks by the
    (score, d) at which they were made gives APU's order.

    `videos` holds each video's `(frames, u, labeled_frames)`. The result is four arrays: each
    pick's score, d, index into `videos` and index into that video's frames.
    """
    lengths = np.array([len(frames) for frames, _, _ in videos], int)
    if not lengths.sum():
        return [np.empty(0, int)] * 4
    frames, u = (np.concatenate([video[i] for video in videos], dtype=float) for i in (0, 1))
    # A gap's id is the index of its left bound in `bounds`.
    padded = [bound for *_, labeled in videos for bound in ([-np.inf], labeled, [np.inf])]
    bounds = np.concatenate(padded)
    gap = np.concatenate([labeled.searchsorted(frames) for frames, _, labeled in videos])
    gap += np.flatnonzero(bounds == -np.inf).repeat(lengths)
    d = np.minimum(frames - bounds[gap], bounds[gap + 1] - frames)

    distance_terms = compute_distance_term(np.arange(_SATURATION_DISTANCE + 1.0))
    rows = np.arange(len(frames))
    picks = np.empty((3, 0))  # -score, -d and row of the best picks so far
    while True:
        distance_term = distance_terms[d.clip(max=_SATURATION_DISTANCE).astype(int)]
        score = compute_apu_score(u, distance_term, lam)
        min_score = -picks[0].max() if picks.shape[1] == budget else -np.inf
        active = np.flatnonzero((d > 0) & (score >= min_score))
        if not len(active):
            break
        rows, frames, u, d, gap, score = (a[active] for a in (rows, frames, u, d, gap, score))
        starts = np.flatnonzero(np.diff(gap, prepend=-1))
        sizes = np.diff(starts, append=len(gap))
        tied_d = np.where(score == np.maximum.reduceat(score, starts).repeat(sizes), d, -1)
        ties = np.flatnonzero(tied_d == np.maximum.reduceat(tied_d, starts).repeat(sizes))
        best = ties[ties.searchsorted(starts)]
        picks = np.hstack([picks, [-score[best], -d[best], rows[best]]])
        if picks.shape[1] >= budget:
            picks = picks[:, np.lexsort(picks[::-1])[:budget]]
        offsets = frames - frames[best].repeat(sizes)
        d = np.minimum(d, abs(offsets))
        gap = 2 * np.arange(len(starts)).repeat(sizes) + (offsets > 0)

    picks = picks[:, np.lexsort(picks[::-1])]
    rows = picks[2].astype(int)
    ends = lengths.cumsum()
    video_indices = ends.searchsorted(rows, side="right")
    return [-picks[0], -picks[1], video_indices, rows - (ends - lengths)[video_indices]]
