"""The quality of filled boxes against the number of labels. No detector is trained."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vidinterp.annotations.labels import BoxLabels
from vidinterp.data.columns import is_in
from vidinterp.labeling.apu import DEFAULT_LAMBDA
from vidinterp.labeling.interpolation.box_flow import propagate_label_sets
from vidinterp.labeling.interpolation.filling import fill_boxes
from vidinterp.labeling.interpolation.linear import compute_box_error
from vidinterp.labeling.mgw import DEFAULT_SIGMA
from vidinterp.labeling.selection import FrameSelector, create_frame_table
from vidinterp.models.sam2.tracker import Tracker
from vidinterp.stats import compute_t_margin
from vidinterp.utils.concurrency import map_concurrently
from vidinterp.video.reader import open_video

__all__ = ["summarize_label_quality"]

_ARM_COLUMNS = ["strategy", "method", "labels"]


@dataclass(frozen=True, eq=False)
class LabelQualitySimulation:
    """Labeling rounds in which the dense `truth` replaces the annotator."""

    videos: pd.DataFrame  # manifest rows, with each video's number of `frames`
    truth: pd.DataFrame
    tracker: Tracker | None = None  # for "sam2" and "propagation"
    uncertainty: pd.DataFrame | None = None  # a detector's `video, frame, uncertainty`, for "apu"

    def run_rounds(self, strategy: str, round_count: int) -> Iterator[BoxLabels]:
        """Yield the labels after each round, which adds as many frames as there are videos.

        The first round labels each video's middle frame, whatever the `strategy`. Besides the
        strategies of `select`, it can be "propagation": APU on `estimate_tracking_error`.
        """
        labels, picks = None, None
        for index in range(round_count):
            new_picks = self.select_frames(strategy if index else "equidistant", labels, index)
            picks = pd.concat([picks, new_picks])
            yield (labels := BoxLabels(self.truth).select_frames(picks))

    def compute_ious(self, label_sets: Sequence[BoxLabels], method: str) -> list[pd.Series]:
        """Return for each set of labels each video's mean IoU of filled and true boxes."""
        return [self._score_boxes(boxes) for boxes in self._fill_boxes(label_sets, method)]

    def compare_arms(
        self, strategies: Sequence[str], methods: Sequence[str], round_count: int
    ) -> pd.DataFrame:
        """Return `strategy, method, labels, video, iou`. `labels` is the mean number per video."""
        rounds = {
            (strategy, number): labels
            for strategy in strategies
            for number, labels in enumerate(self.run_rounds(strategy, round_count), 1)
        }
        by_method = {method: self.compute_ious([*rounds.values()], method) for method in methods}
        ious = {
            (strategy, method, number): by_method[method][index]
            for index, (strategy, number) in enumerate(rounds)
            for method in methods
        }
        return pd.concat(ious, names=_ARM_COLUMNS).reset_index()

    def select_frames(self, strategy: str, labels: BoxLabels | None, seed: int) -> pd.DataFrame:
        """Return one round's picks."""
        if strategy == "propagation" and labels:
            frames, strategy = self.estimate_tracking_error(labels), "apu"
        elif strategy == "apu" and self.uncertainty is not None:
            frames = self.uncertainty[is_in(self.uncertainty["video"], self.videos["video"])]
        else:
            frames = create_frame_table(self.videos["video"], self.videos["frames"])
        selector = FrameSelector(frames, labels.table if labels else None, None)
        return selector.select_frames(len(self.videos), strategy, DEFAULT_LAMBDA, seed)

    def estimate_tracking_error(self, labels: BoxLabels) -> pd.DataFrame:
        """Return the frames, with 1 minus their objects' lowest confidence as `uncertainty`."""
        boxes = fill_boxes(labels.table, self.videos, "sam2", DEFAULT_SIGMA, self.tracker)
        confidence = boxes.groupby(["video", "frame"], as_index=False)["confidence"].min()
        frames = create_frame_table(self.videos["video"], self.videos["frames"])
        frames = frames.merge(confidence, how="left")
        return frames.assign(uncertainty=1 - frames["confidence"].fillna(1))

    def _fill_boxes(self, label_sets: Sequence[BoxLabels], method: str) -> Iterator[pd.DataFrame]:
        if method != "flow":
            options = self.videos, method, DEFAULT_SIGMA, self.tracker
            return (fill_boxes(labels.table, *options) for labels in label_sets)

        def fill_video(row: dict[Any, Any]) -> list[pd.DataFrame]:
            tracks = [labels.select_videos([row["video"]]).table for labels in label_sets]
            tables = propagate_label_sets(tracks, open_video(row))
            return [table.assign(video=row["video"]) for table in tables]

        by_video = map_concurrently(fill_video, self.videos.to_dict("records"), "Filling boxes")
        return (pd.concat(tables) for tables in zip(*by_video, strict=True))

    def _score_boxes(self, boxes: pd.DataFrame) -> pd.Series:
        boxes, ious = boxes.dropna(subset="x1"), {}
        for video, frame_count in zip(self.videos["video"], self.videos["frames"], strict=True):
            filled, true = (table[table["video"] == video] for table in (boxes, self.truth))
            ious[video] = 1 - np.nanmean(compute_box_error(filled, true, frame_count))
        return pd.Series(ious, name="iou").rename_axis("video")


def summarize_label_quality(ious: pd.DataFrame, **baseline: Any) -> pd.DataFrame:
    """Average each arm's IoU over videos, and its paired gain over a baseline arm.

    Args:
        ious: `strategy, method, labels, video, iou`, from `compare_label_quality`.
        **baseline: Values such as `strategy="equidistant"`. The other columns are matched.

    Returns:
        A row per arm, with `videos`, and `iou` and `gain` with the bounds of Student's 95% interval
        in `_low` and `_high`. The baseline has no gain.
    """
    is_baseline = (ious[list(baseline)] == pd.Series(baseline)).all(axis=1)
    baseline_ious = ious[is_baseline].drop(columns=list(baseline)).rename(columns={"iou": "base"})
    pairs = ious.assign(is_baseline=is_baseline).merge(baseline_ious, how="left")
    pairs["gain"] = (pairs["iou"] - pairs["base"]).mask(pairs["is_baseline"])
    groups = pairs.groupby(_ARM_COLUMNS, sort=False)
    table = groups.size().to_frame("videos")
    for name, minimum in (("iou", 0), ("gain", -1)):
        mean, margin = groups[name].mean(), compute_t_margin(groups[name].sem(), table["videos"])
        table[name] = mean
        table[f"{name}_low"] = (mean - margin).clip(lower=minimum)
        table[f"{name}_high"] = (mean + margin).clip(upper=1)
    return table.reset_index()
