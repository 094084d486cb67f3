"""The picks of a round that remain to be labeled, updated one video at a time.

Selecting again from every frame would take seconds on a large run. A label changes the scores of
only its own video, so only that video's picks are computed again.
"""

from itertools import islice, takewhile

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vidinterp.annotations.labels import remove_frames
from vidinterp.labeling.apu import iterate_apu_picks
from vidinterp.labeling.selection import FrameSelector
from vidinterp.labeling.strategies import STRATEGIES, CandidatePool, VideoCandidates

_RESERVE_COUNT = 256  # APU picks beyond the budget, to replace those whose scores fall
_DISTANCE_STRATEGIES = ("apu_local", "equidistant")  # A label moves the other picks of its video.


class PickQueue:
    """Starts from `initial_picks`. Each frame that is labeled afterwards uses up one of them."""

    def __init__(
        self, selector: FrameSelector, initial_picks: pd.DataFrame, strategy: str, lam: float
    ) -> None:
        self._videos, self._strategy, self._lam = selector.videos, strategy, lam
        self._video_indices = {video.name: index for index, video in enumerate(self._videos)}
        self._initial_picks = self._order = initial_picks.reset_index(drop=True)
        self.picks = _assign_ranks(self._order)

    def update_video(self, video_id: str, frames: pd.DataFrame, labeled_frames: np.ndarray) -> None:
        """Apply a video's current `labeled_frames` (ascending). `frames` has its term U as `u`."""
        picks = self._initial_picks[self._initial_picks["video"] == video_id]
        new_frames = self._find_new_frames(video_id, labeled_frames)
        remaining = picks[~np.isin(picks["frame"], labeled_frames)]
        if self._strategy in STRATEGIES:  # Saved picks are a fixed list.
            remaining = remaining[: max(0, len(picks) - len(new_frames))]
        if self._strategy in _DISTANCE_STRATEGIES and len(np.setdiff1d(new_frames, picks["frame"])):
            video = _create_candidates(video_id, frames, labeled_frames)
            pool = CandidatePool([video], self._lam, np.random.default_rng(0), None)
            new_picks = list(STRATEGIES[self._strategy](pool, len(remaining)))
            new_frames = video.frames[[pick.candidate_index for pick in new_picks]]
            scores = [pick.score for pick in new_picks]
            distances = _compute_distances(new_frames, labeled_frames)
            remaining = _create_picks(frames, new_frames, scores, distances).set_axis(
                remaining.index
            )
        self._order = pd.concat([self._order[self._order["video"] != video_id], remaining])
        self.picks = _assign_ranks(self._order.sort_index())

    def find_unpicked_videos(self, frames: pd.DataFrame) -> set[str]:
        """Return the videos of the rows of `frames` that are not initial picks."""
        return set(remove_frames(frames, self._initial_picks)["video"])

    def remove_labeled_picks(self, labels: pd.DataFrame) -> None:
        """Remove the picks that were labeled before the queue was created."""
        self._order = remove_frames(self._order, labels)
        self.picks = _assign_ranks(self._order)

    @property
    def budget(self) -> int:
        """The number of frames that remain to be labeled."""
        return len(self.picks)

    @property
    def is_exhausted(self) -> bool:
        """Whether `picks` lacks frames that only a new selection can find."""
        return False

    def _find_new_frames(self, video_id: str, labeled_frames: np.ndarray) -> np.ndarray:
        initial_frames = self._videos[self._video_indices[video_id]].labeled_frames
        return np.setdiff1d(labeled_frames, initial_frames)


class ApuQueue(PickQueue):
    """Keeps `picks` equal to APU's selection for the current labels and the remaining budget.

    `_order` holds every pick whose sort key is at most `_last_key`, in APU's order.
    """

    def __init__(self, selector: FrameSelector, budget: int, lam: float) -> None:
        candidate_count = sum(len(video.frames) for video in selector.videos)
        self._max_count = min(budget + _RESERVE_COUNT, candidate_count)
        super().__init__(selector, selector.select_frames(self._max_count, "apu", lam), "apu", lam)
        self._initial_budget, self._new_counts = budget, dict[str, int]()
        indices = [self._video_indices[video_id] for video_id in self._order["video"].tolist()]
        self._order = self._order.assign(video_index=np.array(indices, int))
        self._last_key: tuple = (np.inf,)
        if self._max_count < candidate_count:
            self._last_key = tuple(keys[-1] for keys in self._get_sort_keys())
        self.picks = self.picks[:budget]

    def update_video(self, video_id: str, frames: pd.DataFrame, labeled_frames: np.ndarray) -> None:
        self._new_counts[video_id] = len(self._find_new_frames(video_id, labeled_frames))
        video = _create_candidates(video_id, frames, labeled_frames)
        video_index = self._video_indices[video_id]
        order = iterate_apu_picks(video.frames, video.u, labeled_frames, self._lam)
        keys = ((-score, -d, video_index, video.frames[index]) for score, d, index in order)
        kept = takewhile(lambda key: key <= self._last_key, islice(keys, self._initial_budget))
        scores, distances, _, new_frames = np.reshape(list(kept), (-1, 4)).T
        picks = _create_picks(frames, new_frames.astype(int), -scores, -distances)
        others = self._order[self._order["video_index"].to_numpy() != video_index]
        self._order = pd.concat([others, picks.assign(video_index=video_index)], ignore_index=True)
        self._order = self._order.iloc[np.lexsort(self._get_sort_keys()[::-1])]
        self.picks = _assign_ranks(self._order[: self.budget].drop(columns="video_index"))

    @property
    def budget(self) -> int:
        return max(0, self._initial_budget - sum(self._new_counts.values()))

    @property
    def is_exhausted(self) -> bool:
        return len(self.picks) < self.budget and self._last_key[0] < np.inf

    def _get_sort_keys(self) -> list[np.ndarray]:
        names = ("score", "distance", "video_index", "frame")
        scores, distances, *indices = (self._order[name].to_numpy() for name in names)
        return [-scores, -distances, *indices]


def _create_candidates(
    video_id: str, frames: pd.DataFrame, labeled_frames: np.ndarray
) -> VideoCandidates:
    u = frames["u"].to_numpy()
    unlabeled = np.setdiff1d(np.arange(len(u)), labeled_frames)
    return VideoCandidates(video_id, len(u), labeled_frames, unlabeled, u[unlabeled], u.mean())


def _compute_distances(picked_frames: np.ndarray, labeled_frames: np.ndarray) -> list[float]:
    """Return each pick's distance to the nearest label or earlier pick."""
    frames = np.append(labeled_frames, picked_frames).astype(float)
    indices = range(len(labeled_frames), len(frames))
    return [abs(frames[:index] - frames[index]).min(initial=np.inf) for index in indices]


def _create_picks(
    frames: pd.DataFrame, picked_frames: np.ndarray, scores: ArrayLike, distances: ArrayLike
) -> pd.DataFrame:
    """Return the rows of a picks table for `picked_frames` of one video's `frames`."""
    video_ids, uncertainty = (frames[c].array[picked_frames] for c in ("video", "uncertainty"))
    columns = {"rank": 0, "video": video_ids, "frame": picked_frames}
    columns |= {"score": np.array(scores, float), "uncertainty": np.array(uncertainty, float)}
    return pd.DataFrame(columns | {"distance": np.array(distances, float)})


def _assign_ranks(picks: pd.DataFrame) -> pd.DataFrame:
    return picks.assign(rank=np.arange(1, len(picks) + 1)).reset_index(drop=True)
