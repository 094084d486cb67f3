"""The selection strategies. Each maps a candidate pool and a budget to its picks, in order."""

__lazy_modules__ = ["vidinterp.labeling.entropy"]  # Importing OpenCV takes longer than a selection.

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from vidinterp.errors import InputError
from vidinterp.labeling.apu import compute_apu_picks, compute_apu_score, iterate_apu_picks
from vidinterp.labeling.entropy import compute_entropy_scores
from vidinterp.utils.concurrency import map_concurrently
from vidinterp.utils.validation import check_choice

_ENTROPY_GAP_FRAMES = 4
# `compute_apu_picks` may pass over a gap once for each pick in it, which is quadratic.
_MAX_VECTORIZED_GAP = 2048  # frames

type MapReader = Callable[[str], np.ndarray]  # video id -> mean predictions, uint8 [frames, h, w]
type _SortKey = tuple[float, float, int, int]  # -score, -d, video index, candidate index


class VideoCandidates(NamedTuple):
    """The frames of one video that can be picked."""

    name: str
    frame_count: int  # including the labeled frames
    labeled_frames: np.ndarray  # ascending
    frames: np.ndarray  # the unlabeled frames, ascending
    u: np.ndarray  # U for each of `frames`
    mean_u: float  # including the labeled frames


class CandidatePool(NamedTuple):
    videos: list[VideoCandidates]
    lam: float
    rng: np.random.Generator
    read_maps: MapReader | None
    entropy_scores: list[np.ndarray] | None = None  # for each video's `frames`, if they are stored


class Pick(NamedTuple):
    video_index: int  # into CandidatePool.videos
    candidate_index: int  # into VideoCandidates.frames
    score: float = np.nan


def select_by_apu(pool: CandidatePool, budget: int) -> Iterable[Pick]:
    """Repeatedly pick the frame with the highest APU score over all videos."""
    has_long_gap = [_has_long_gap(video) for video in pool.videos]
    vectorized = np.flatnonzero(np.logical_not(has_long_gap))
    videos = [pool.videos[video_index] for video_index in vectorized.tolist()]
    arrays = [(video.frames, video.u, video.labeled_frames) for video in videos]
    score, d, video_index, index = compute_apu_picks(arrays, pool.lam, budget)
    columns = -score, -d, vectorized[video_index], index
    keys = zip(*(column.tolist() for column in columns), strict=True)
    quotas = {v: budget for v, is_long in enumerate(has_long_gap) if is_long}
    return islice(_merge_apu_orders(pool, quotas, keys), budget)


def select_by_local_apu(pool: CandidatePool, budget: int) -> Iterable[Pick]:
    """Run APU within each video, up to that video's quota."""
    return _merge_apu_orders(pool, dict(enumerate(_allocate_budget(pool, budget))))


def select_by_uncertainty(pool: CandidatePool, budget: int) -> Iterable[Pick]:
    """Pick each video's most uncertain frames (Gal and Ghahramani 2016)."""
    picks = [
        Pick(video_index, index, pool.videos[video_index].u[index])
        for video_index, quota in enumerate(_allocate_budget(pool, budget))
        for index in np.argsort(-pool.videos[video_index].u, kind="stable")[:quota]
    ]
    return sorted(picks, key=lambda pick: -pick.score)


def select_by_entropy(pool: CandidatePool, budget: int) -> Iterable[Pick]:
    """Pick the frames whose prediction varies most between pixels (Aghdam et al. 2019)."""
    if (read_maps := pool.read_maps) is None:
        raise InputError(
            "strategy='entropy' needs the detector's maps, which tables and detections do not "
            "contain. Pass an uncertainty run of a detector with maps, or use another strategy."
        )
    scores = pool.entropy_scores or map_concurrently(
        lambda v: compute_entropy_scores(read_maps(v.name)[v.frames]), pool.videos, "Scoring maps"
    )
    video_indices, indices, order = _rank_candidates(scores)
    # A frame near a label or an earlier pick is deferred until no other frame remains.
    offsets = range(-_ENTROPY_GAP_FRAMES, _ENTROPY_GAP_FRAMES + 1)
    nearby = [set(np.add.outer(v.labeled_frames, offsets).ravel().tolist()) for v in pool.videos]
    frames = np.concatenate([video.frames for video in pool.videos])
    accepted, deferred = [], []
    columns = order.tolist(), video_indices[order].tolist(), frames[order].tolist()
    for row, video_index, frame in zip(*columns, strict=True):
        if frame in nearby[video_index]:
            deferred.append(row)
            continue
        nearby[video_index].update(range(frame + offsets.start, frame + offsets.stop))
        accepted.append(row)
        if len(accepted) == budget:
            break
    rows = (accepted + deferred)[:budget]
    pairs = zip(video_indices[rows].tolist(), indices[rows].tolist(), strict=True)
    return [Pick(video_index, index, scores[video_index][index]) for video_index, index in pairs]


def select_by_scores(scores: list[np.ndarray], budget: int) -> Iterable[Pick]:
    """Pick the highest `scores`, which are given for each video's candidates."""
    video_indices, indices, order = _rank_candidates(scores)
    pairs = np.column_stack([video_indices, indices])[order[:budget]].tolist()
    return [Pick(video_index, index, scores[video_index][index]) for video_index, index in pairs]


def select_random_frames(pool: CandidatePool, budget: int) -> Iterable[Pick]:
    """Sample each video's quota uniformly."""
    for video_index, quota in enumerate(_allocate_budget(pool, budget, cover_videos=True)):
        indices = pool.rng.choice(len(pool.videos[video_index].frames), quota, replace=False)
        yield from (Pick(video_index, index) for index in sorted(indices.tolist()))


def select_equidistant_frames(pool: CandidatePool, budget: int) -> Iterable[Pick]:
    """Space each video's quota evenly between its labels."""
    for video_index, quota in enumerate(_allocate_budget(pool, budget, cover_videos=True)):
        for index in _space_evenly(pool.videos[video_index], quota):
            yield Pick(video_index, index)


def select_whole_videos(pool: CandidatePool, budget: int) -> Iterable[Pick]:
    """Pick every frame of the videos with the highest mean U, until the budget is reached."""
    ranked = sorted(enumerate(pool.videos), key=lambda item: -item[1].mean_u)
    picks = (Pick(v, i, video.mean_u) for v, video in ranked for i in range(len(video.frames)))
    return islice(picks, budget)


# The keys are public, and are stored in studies.
STRATEGIES: dict[str, Callable[[CandidatePool, int], Iterable[Pick]]] = {
    "apu": select_by_apu,
    "apu_local": select_by_local_apu,
    "uncertainty": select_by_uncertainty,
    "entropy": select_by_entropy,
    "random": select_random_frames,
    "equidistant": select_equidistant_frames,
    "videos": select_whole_videos,
}
MODEL_FREE_STRATEGIES = ("random", "equidistant")


def parse_strategy(value: object) -> str:
    """Return the key of STRATEGIES that `value` names, ignoring case and hyphens."""
    return check_choice(str(value).strip().lower().replace("-", "_"), "strategy", STRATEGIES)


def _rank_candidates(scores: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each candidate's video index and candidate index, and their order by falling score."""
    video_indices = np.repeat(np.arange(len(scores)), list(map(len, scores)))
    indices = np.concatenate([np.arange(len(video_scores)) for video_scores in scores])
    return video_indices, indices, np.argsort(-np.concatenate(scores), kind="stable")


def _has_long_gap(video: VideoCandidates) -> bool:
    if len(video.frames) <= _MAX_VECTORIZED_GAP:
        return False
    gap_indices = video.labeled_frames.searchsorted(video.frames)
    return int(np.bincount(gap_indices).max()) > _MAX_VECTORIZED_GAP


def _merge_apu_orders(
    pool: CandidatePool, quotas: dict[int, int], other_keys: Iterable[_SortKey] = ()
) -> Iterator[Pick]:
    """Merge the first `quotas[v]` picks of each video `v` with the sorted `other_keys`."""

    # A video's picks do not depend on the others', so merging their orders gives the global one.
    def generate_keys(v: int, video: VideoCandidates) -> Iterator[_SortKey]:
        # An upper bound on its scores comes first, so a video that gets no pick is rarely scored.
        yield -float(compute_apu_score(video.u.max(initial=0), 1, pool.lam)), -np.inf, v, -1
        order = iterate_apu_picks(video.frames, video.u, video.labeled_frames, pool.lam)
        yield from ((-score, -d, v, index) for score, d, index in islice(order, quotas[v]))

    merged = heapq.merge(other_keys, *(generate_keys(v, pool.videos[v]) for v in quotas))
    return (Pick(v, index, -minus_score) for minus_score, _, v, index in merged if index >= 0)


def _allocate_budget(pool: CandidatePool, budget: int, *, cover_videos: bool = False) -> list[int]:
    """Return each video's quota: proportional to its length, by the largest remainder method.

    `cover_videos` first allocates one frame to each unlabeled video, and breaks ties at random:
    manifests are sorted by class, and their videos often have equal lengths.
    """
    lengths = np.array([video.frame_count for video in pool.videos])
    capacities = np.array([len(video.frames) for video in pool.videos])
    # There is one slot for each candidate frame, so that no quota exceeds its video's capacity.
    slot_videos = np.repeat(np.arange(len(lengths)), capacities)
    slot_ranks = np.arange(len(slot_videos)) - (np.cumsum(capacities) - capacities)[slot_videos]
    priorities = (budget * lengths[slot_videos] - slot_ranks * lengths.sum()).astype(float)
    tie_breakers = np.arange(len(lengths))
    if cover_videos:
        is_unlabeled = np.array([not len(video.labeled_frames) for video in pool.videos])
        priorities[(slot_ranks == 0) & is_unlabeled[slot_videos]] = np.inf
        tie_breakers = pool.rng.permutation(tie_breakers)
    allocated = np.lexsort((tie_breakers[slot_videos], -priorities))[:budget]
    return np.bincount(slot_videos[allocated], minlength=len(lengths)).tolist()


def _space_evenly(video: VideoCandidates, quota: int) -> Iterator[int]:
    """Yield indices into `video.frames`. Each pick goes to the gap with the widest spacing."""
    edges = [0, *np.searchsorted(video.frames, video.labeled_frames).tolist(), len(video.frames)]
    gaps = list(pairwise(edges))
    # Picks are one spacing from a label, and half a spacing from either end of the video.
    margins = list(pairwise([0.5, *[1.0] * len(video.labeled_frames), 0.5]))
    counts = [0] * len(gaps)

    def compute_spacing(gap: int) -> float:
        (start, stop), padding = gaps[gap], sum(margins[gap]) - 1
        interval_count = counts[gap] + padding
        return (stop - start + padding) / interval_count if interval_count else np.inf

    heap = sorted((-compute_spacing(gap), gap) for gap in range(len(gaps)))
    for _ in range(quota):
        gap = heap[0][1]
        counts[gap] += 1
        heapq.heapreplace(heap, (-compute_spacing(gap), gap))
    for gap, ((start, _), (margin, _)) in enumerate(zip(gaps, margins, strict=True)):
        for rank in range(counts[gap]):
            yield int(start - margin + (rank + margin) * compute_spacing(gap) + 0.5)
