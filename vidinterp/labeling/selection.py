"""Selection of the frames to label next."""

__lazy_modules__ = ["vidinterp.annotations.detections", "vidinterp.labeling.box_uncertainty"]

import re
from bisect import bisect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vidinterp.annotations.detections import parse_detections
from vidinterp.annotations.formats.sources import TracksSource
from vidinterp.annotations.formats.table import (
    has_column,
    is_table,
    read_column_keys,
    read_frame_table,
)
from vidinterp.annotations.labels import read_labels
from vidinterp.data.columns import parse_boolean_column, validate_rows
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.splits import select_split_videos
from vidinterp.data.tables import TableSource, get_source_name
from vidinterp.errors import InputError
from vidinterp.labeling import strategies
from vidinterp.labeling.apu import DEFAULT_LAMBDA, compute_uncertainty_term
from vidinterp.labeling.box_uncertainty import score_detections
from vidinterp.labeling.mgw import compute_label_distance
from vidinterp.labeling.strategies import MODEL_FREE_STRATEGIES, MapReader, Pick, VideoCandidates
from vidinterp.runs.base import Run
from vidinterp.runs.run import UncertaintyRun, try_open_run
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger
from vidinterp.utils.validation import check_range, check_seed, create_value_error
from vidinterp.video.reader import count_frames

type Strategy = str | Callable[[pd.DataFrame], ArrayLike]


def select(
    run_or_frames: Run | TableSource,
    labels: TracksSource | None,
    budget: int | str,
    strategy: Strategy = "apu",
    *,
    lam: float = DEFAULT_LAMBDA,
    seed: int = 0,
    split: str | None = None,
) -> pd.DataFrame:
    """Select the unlabeled frames to label next.

    Args:
        run_or_frames: A run of `uncertainty` or `detect`, a detections table, or a table of
            `video, frame, uncertainty` from any model. For "random", "equidistant" and a function,
            a manifest is enough.
        labels: Tracks, masks, or any table with `video` and `frame`. With None, a run uses the
            labels that its detector was trained on.
        budget: The number of new frames, or a rounded percentage of all frames, such as "5%".
        strategy: "apu", "apu_local", "uncertainty", "entropy", "random", "equidistant" or "videos".
            Or a function that takes the frames table, with APU's `u` and the `distance` to the
            nearest label, and returns one score per row. The highest are picked, and NaN last.
        lam: APU's weight on uncertainty, from 0 to 1.
        seed: The seed for "random", and for ties in "equidistant".
        split: The split to select from: "train" by default, or "all". Others have no effect.

    Returns:
        `rank, video, frame, score, uncertainty, distance`, in selection order. `uncertainty` is
        unscaled. `distance` is in frames to the nearest label or earlier pick, or infinite.

    Raises:
        InputError: If an argument is invalid, or `strategy` needs data that the input lacks.

    Example:
        >>> first = vi.select("manifest.csv", None, 80, "equidistant")
        >>> picks = vi.select("runs/round1", "labels.csv", budget="5%")
    """
    strategy = strategy if callable(strategy) else strategies.parse_strategy(strategy)
    seed = check_seed(seed)
    check_range(lam, "lam", 0, 1)
    frames, videos, run = _read_source(run_or_frames, strategy, split)
    if labels is None and run is not None:
        labels = run.load_table("labels")
    label_table = None if labels is None else read_labels(labels, videos).table
    selector = FrameSelector(frames, label_table, run.read_quantized_maps if run else None)
    return selector.select_frames(budget, strategy, lam, seed)


class FrameSelector:
    """Parsed tables of frames and labels, indexed once for any number of selections."""

    def __init__(
        self, frames: pd.DataFrame, labels: pd.DataFrame | None, read_maps: MapReader | None
    ) -> None:
        self.frames = frames.assign(u=compute_uncertainty_term(frames, labels))
        labels = frames.iloc[:0] if labels is None else labels
        self.videos, self._row_indices = _find_candidates(self.frames, labels)
        self._read_maps = None if "seen" in frames else read_maps  # A run of boxes has no maps.

    def select_frames(
        self, budget: int | str, strategy: Strategy, lam: float, seed: int = 0
    ) -> pd.DataFrame:
        """Return the picks, as `select` does."""
        requested = parse_budget(budget, len(self.frames))
        pick_count = min(requested, sum(map(len, self._row_indices)))
        if pick_count < requested:
            budget_text = format_count(requested, "frame")
            logger.info(f"The budget is {budget_text}, but only {pick_count:,} are unlabeled.")
        picks = list(self._run_strategy(strategy, pick_count, lam, seed)) if pick_count else []
        indices = [self._row_indices[video_index].item(index) for video_index, index, _ in picks]
        rows = self.frames.iloc[indices].reset_index(drop=True)
        return pd.DataFrame({"rank": rows.index + 1}).assign(
            video=rows["video"],
            frame=rows["frame"],
            score=np.array([pick.score for pick in picks], float),
            uncertainty=rows["uncertainty"].astype(float),
            distance=np.array(_compute_pick_distances(picks, self.videos), float),
        )

    def _run_strategy(
        self, strategy: Strategy, pick_count: int, lam: float, seed: int
    ) -> Iterable[Pick]:
        if callable(strategy):
            scores = self._call_scoring_function(strategy)
            return strategies.select_by_scores([scores[i] for i in self._row_indices], pick_count)
        stored = None
        if strategy == "entropy" and self._read_maps and "entropy" in self.frames:
            scores = self.frames["entropy"].to_numpy()
            stored = [scores[indices] for indices in self._row_indices]
        rng = np.random.default_rng(seed)
        pool = strategies.CandidatePool(self.videos, lam, rng, self._read_maps, stored)
        return strategies.STRATEGIES[strategy](pool, pick_count)

    def _call_scoring_function(self, function: Callable[[pd.DataFrame], Any]) -> np.ndarray:
        distances = np.zeros(len(self.frames))
        for video, indices in zip(self.videos, self._row_indices, strict=True):
            distances[indices] = compute_label_distance(video.frames, video.labeled_frames)
        frames = self.frames.reset_index(drop=True).assign(distance=distances)
        scores = function(frames.copy(deep=False))
        if isinstance(scores, pd.Series) and scores.index.sort_values().equals(frames.index):
            scores = scores.sort_index()  # The function may have sorted the rows.
        with suppress(TypeError, ValueError):
            if (scores := np.asarray(scores, float)).shape == (len(frames),):
                return scores
        raise InputError(
            f"strategy must return one number for each of the {len(frames):,} rows of its table, "
            f"got {type(scores).__name__} of shape {getattr(scores, 'shape', ())}."
        )


def parse_budget(budget: int | str, frame_count: int) -> int:
    """Return `budget` as a number of frames. A percentage is of `frame_count`."""
    text = str(budget).strip()
    if match := re.fullmatch(r"(\d+(?:[.,]\d*)?|[.,]\d+)\s*%", text):
        if (percent := float(match[1].replace(",", "."))) <= 100:
            return max(int(frame_count * percent / 100 + 0.5), int(percent > 0))
    elif match := re.fullmatch(r"(\d{1,18})(\.0)?", text):
        return int(match[1])
    expected = "a number of frames, such as 200, or a percentage up to 100, such as '5%'"
    raise create_value_error(budget, "budget", expected)


def create_frame_table(video_ids: pd.Series, frame_counts: ArrayLike) -> pd.DataFrame:
    """Return `video, frame, uncertainty` for every frame, with NaN as the uncertainty."""
    table = pd.DataFrame({"video": video_ids.array.repeat(frame_counts)})
    return table.assign(frame=table.groupby("video").cumcount(), uncertainty=np.nan)


def is_frame_table(source: TableSource) -> bool:
    """Return whether `source` lists frames, unlike a manifest."""
    return is_table(source) and not read_column_keys(source).isdisjoint({"frame", "uncertainty"})


def is_detections_table(source: TableSource) -> bool:
    """Return whether the frame table `source` has scored boxes in place of an uncertainty."""
    has_score = read_column_keys(source) & {"score", "uncertainty"} == {"score"}
    return has_score and has_column(source, "x1")


def _read_source(
    source: Run | TableSource, strategy: Strategy, split: str | None
) -> tuple[pd.DataFrame, pd.DataFrame, UncertaintyRun | None]:
    """Return the frames of `split`, the videos that labels may name, and the run if any."""
    source = try_open_run(source) or source
    if isinstance(source, UncertaintyRun):
        if source.frames.empty:
            raise InputError(f"{source.path} has no finished video. Run `uncertainty` again.")
        return select_split_videos(source.frames, split, "train"), source.videos, source
    if isinstance(source, Run):
        raise InputError(f"{source.path} is a scan. Pass an uncertainty run as run_or_frames.")
    if is_frame_table(source):
        frames = _read_frames(source, strategy)
        videos = pd.DataFrame(dict.fromkeys(["video", "path"], frames["video"].unique()))
        return select_split_videos(frames, split, "train"), videos, None
    videos = parse_manifest(source)
    if not callable(strategy) and strategy not in MODEL_FREE_STRATEGIES:
        raise InputError(
            f"strategy={strategy!r} needs an uncertainty run, or a table of video, frame and "
            f"uncertainty. With a manifest, use {' or '.join(MODEL_FREE_STRATEGIES)}."
        )
    selected = select_split_videos(videos, split, "train")
    return create_frame_table(selected["video"], count_frames(selected)), videos, None


def _read_frames(source: TableSource, strategy: Strategy) -> pd.DataFrame:
    if is_detections_table(source):
        return score_detections(parse_detections(source, None))
    name, table = get_source_name(source), read_frame_table(source, numeric=["uncertainty"])
    if table.empty:
        raise InputError(f"{name} lists no frames.")
    if "uncertainty" not in table:
        if not callable(strategy) and strategy not in MODEL_FREE_STRATEGIES:
            raise InputError(f"{name} has no column 'uncertainty', which {strategy!r} needs.")
        table["uncertainty"] = np.nan
    if "seen" in table:
        table["seen"] = parse_boolean_column(table, "seen", name)
    validate_rows(table["frame"] < 0, name, "frame must be 0 or more, got {}.", table["frame"])
    validate_rows(np.isinf(table["uncertainty"]), name, "uncertainty must be finite or empty.")
    if table.duplicated(["video", "frame"]).any():
        table = table.drop_duplicates(["video", "frame", "uncertainty"])
        problem = "this frame is listed above with another uncertainty. Keep one of the rows."
        validate_rows(table.duplicated(["video", "frame"]), name, problem)
    return table


def _find_candidates(
    frames: pd.DataFrame, labels: pd.DataFrame
) -> tuple[list[VideoCandidates], list[np.ndarray]]:
    """Return each video's unlabeled frames, and their row indices in `frames`."""
    u, frame_indices = frames["u"].to_numpy(), frames["frame"].to_numpy()
    video_indices, names = pd.factorize(frames["video"])
    labels = labels[["frame"]].assign(video=names.get_indexer(labels["video"]))
    labels = labels[labels["video"] >= 0].drop_duplicates().sort_values(["video", "frame"])
    # One integer key for each (video, frame). Frames are ranked, so that it cannot overflow.
    ranks, distinct_frames = pd.factorize(frame_indices, sort=True)
    keys = video_indices * len(distinct_frames) + ranks
    label_ranks = pd.Index(distinct_frames).get_indexer(labels["frame"])
    label_keys = labels["video"].to_numpy() * len(distinct_frames) + label_ranks
    order = np.argsort(keys, kind="stable")
    order = order[~np.isin(keys[order], label_keys[label_ranks >= 0])]

    boundaries = np.arange(1, len(names))
    rows = np.split(order, np.searchsorted(video_indices[order], boundaries))
    labeled = np.split(labels["frame"].to_numpy(), np.searchsorted(labels["video"], boundaries))
    counts = np.bincount(video_indices).tolist()
    means = np.bincount(video_indices, u) / counts
    return [
        VideoCandidates(name, counts[v], labeled[v], frame_indices[rows[v]], u[rows[v]], means[v])
        for v, name in enumerate(names.tolist())
    ], rows


def _compute_pick_distances(picks: list[Pick], videos: list[VideoCandidates]) -> list[float]:
    """Return each pick's distance to the nearest label or earlier pick."""
    bounds_by_video = [[-np.inf, *video.labeled_frames.tolist(), np.inf] for video in videos]
    distances = []
    for video_index, index, _ in picks:
        frame, bounds = videos[video_index].frames.item(index), bounds_by_video[video_index]
        upper = bisect(bounds, frame)
        distances.append(min(frame - bounds[upper - 1], bounds[upper] - frame))
        bounds.insert(upper, frame)
    return distances
