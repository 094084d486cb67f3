"""Can 4.5% of labels match APU and MGW at 9%? Prints the tables of docs/results/labeling.md.

DATA holds manifest.csv, with train and test splits, and tracks.csv, with a box on every frame. The
true boxes of the picked frames simulate the annotator. A rerun resumes from OUT.
"""

import argparse
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

import vidinterp as vi
from vidinterp.annotations.labels import BoxLabels
from vidinterp.data.tables import read_table, write_table
from vidinterp.labeling.interpolation.box_flow import propagate_boxes
from vidinterp.labeling.interpolation.linear import compute_box_error, interpolate_boxes
from vidinterp.labeling.selection import parse_budget

STEPS = 400


class Arm(NamedTuple):
    strategy: str
    budget: str
    carried: bool = False

    def __str__(self) -> str:
        return f"{self.strategy} {self.budget}" + " carried" * self.carried


APU_FULL, APU_HALF, EQUIDISTANT_HALF = (
    Arm("apu", "9%"),
    Arm("apu", "4.5%"),
    Arm("equidistant", "4.5%"),
)
TRAINED = [APU_FULL, APU_HALF, EQUIDISTANT_HALF, EQUIDISTANT_HALF._replace(carried=True)]
UNTRAINED = [APU_HALF._replace(carried=True), EQUIDISTANT_HALF._replace(budget="9%")]


class Trial:
    """One seed. All arms but equidistant share its first round: 3% of the frames, at random."""

    def __init__(self, data: Path, directory: Path, seed: int) -> None:
        self.videos, self.directory, self.seed = (
            vi.read_manifest(data / "manifest.csv"),
            directory,
            seed,
        )
        self.truth = vi.read_tracks(data / "tracks.csv", self.videos)
        self.get_first_labels, self.get_run = cache(self.get_first_labels), cache(self.get_run)

    def annotate_frames(self, picks: pd.DataFrame) -> pd.DataFrame:
        return BoxLabels(self.truth).select_frames(picks).table

    def train_detector(self, labels: pd.DataFrame, name: str, carried: bool = False):
        options = {"carry": carried, "steps": STEPS, "seed": self.seed}
        return vi.train_detector(self.videos, labels, self.directory / name, **options)

    def get_first_labels(self, split: str) -> pd.DataFrame:
        picks = vi.select(self.videos, None, "3%", "random", seed=self.seed, split=split)
        return self.annotate_frames(picks)

    def get_run(self, split: str):
        detector = self.train_detector(self.get_first_labels("train"), "first")
        return vi.uncertainty(
            detector, self.videos, self.directory / split, split=split, seed=self.seed
        )

    def select_labels(self, arm: Arm, split: str) -> pd.DataFrame:
        run, is_equidistant = self.get_run(split), arm.strategy == "equidistant"
        existing = self.get_first_labels(split).iloc[: 0 if is_equidistant else None]
        budget = parse_budget(arm.budget, len(run.frames)) - len(
            existing.groupby(["video", "frame"])
        )
        picks = vi.select(run, existing, budget, arm.strategy, seed=self.seed, split=split)
        return self.annotate_frames(pd.concat([existing, picks]))

    def compute_mask_iou(self, arm: Arm) -> pd.DataFrame:
        """Return the test videos' mask IoU for a detector trained on the arm's labels."""
        detector = self.train_detector(self.select_labels(arm, "train"), str(arm), arm.carried)
        iou = vi.evaluate(detector, self.videos, self.truth).summary["mask_iou"]
        return pd.DataFrame({"unit": [self.seed], "iou": iou})

    def compute_box_iou(self, arm: Arm) -> pd.DataFrame:
        """Return each test video's box IoU, when the arm's rounds are simulated on it."""
        labels, rows = self.select_labels(arm, "test"), []
        for row in self.videos[self.videos["split"] == "test"].itertuples():
            rows_of_video, true = (
                table[table["video"] == row.video] for table in (labels, self.truth)
            )
            video = vi.Video(row.path)
            boxes = (
                propagate_boxes(rows_of_video, video)
                if arm.carried
                else interpolate_boxes(rows_of_video, len(video))
            )
            rows.append((row.video, 1 - np.nanmean(compute_box_error(boxes, true, len(video)))))
        return pd.DataFrame(rows, columns=["unit", "iou"])

    def load_result(self, measure: str, arm: Arm) -> pd.DataFrame:
        file = self.directory / f"{measure} {arm}.csv"
        if not file.exists():
            write_table(getattr(self, f"compute_{measure}")(arm), file)
        return read_table(file, numeric=["iou"]).assign(arm=str(arm))


def format_interval(values: pd.Series, sign: str = "+") -> str:
    """Format the mean and Student's 95% margin, in points."""
    margin = values.sem() * stdtrit(len(values) - 1, 0.975)
    return f"{100 * values.mean():{sign}.2f} ± {100 * margin:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5, 6, 7])
    args = parser.parse_args()
    trials = [Trial(args.data, args.out / str(seed), seed) for seed in args.seeds]
    for measure, arms in {"mask_iou": TRAINED, "box_iou": TRAINED + UNTRAINED}.items():
        results = pd.concat(trial.load_result(measure, arm) for trial in trials for arm in arms)
        # The units are seeds for a detector, and videos (each averaged over seeds) for boxes.
        iou = results.pivot_table("iou", "unit", "arm", sort=False)
        table = {measure: iou.apply(format_interval, sign="")}
        for base in (APU_FULL, APU_HALF, EQUIDISTANT_HALF):
            table[f"less {base}"] = iou.sub(iou[str(base)], axis=0).apply(format_interval)
        print(pd.DataFrame(table).to_string(), end="\n\n")


if __name__ == "__main__":
    main()
