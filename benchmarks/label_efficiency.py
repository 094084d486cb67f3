"""Label quality and detector accuracy against the number of labels: results/label-efficiency.md.

DATA holds davis_videos/ and jhmdb/, each with manifest.csv and with tracks.csv, which has a box on
every frame. The true boxes of the picked frames simulate the annotator. A rerun resumes from OUT.
"""

import argparse
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

import vidinterp as vi
from vidinterp.annotations.labels import BoxLabels
from vidinterp.data.tables import read_table, write_table
from vidinterp.labeling.apu import DEFAULT_LAMBDA, compute_apu_score, compute_distance_term
from vidinterp.labeling.interpolation.linear import compute_box_error
from vidinterp.labeling.studies.label_quality import (
    LabelQualitySimulation,
    summarize_label_quality,
)
from vidinterp.models.sam2.tracker import load_tracker
from vidinterp.video.reader import count_frames

STRATEGIES = ["equidistant", "propagation", "gaps", "random", "apu"]
# The second round of "equidistant" takes each video's earlier half, and this baseline the other.
LATER_HALF = "later half"
METHODS, ROUND_COUNT = ["linear", "flow", "sam2"], 3
TRACKER_SIZES = {"davis_videos": 512, "jhmdb": 256}
APU_TRAINING = {"steps": 100, "batch": 6}  # of the detector whose uncertainty APU uses
# The labels per video, or None for all frames, and the options of `train_detector`.
DETECTORS = {
    "1 linear": (1, {}),
    "1 sam2 confidence": (1, {"method": "sam2", "weight": "confidence"}),
    "3 linear": (3, {}),
    "1 sam2": (1, {"method": "sam2"}),
    "1 flow": (1, {"method": "flow"}),
    "all": (None, {}),
}
MAP_MEASURES = ["frame_map@0.5", "frame_map@0.75"]


class GapSimulation(LabelQualitySimulation):
    """Adds "gaps", for rounds in which `equidistant` gives each video one or two frames.

    A video keeps that quota. Its picks go to the gaps between its labels by APU's score, in which U
    is the uncertainty that a pick removes if that is proportional to the spacing.
    """

    def select_frames(self, strategy: str, labels: BoxLabels | None, seed: int) -> pd.DataFrame:
        if strategy != "gaps":
            return super().select_frames(strategy, labels, seed)
        quotas = super().select_frames("equidistant", labels, seed)["video"].value_counts()
        gaps = []  # video, total uncertainty, origin, length, and the margins in spacings
        for video, rows in self.estimate_tracking_error(labels).groupby("video"):
            labeled = labels.table.loc[labels.table["video"] == video, "frame"].unique()
            bounds = [(-0.5, 0.5), *((frame, 1) for frame in labeled), (len(rows) - 0.5, 0.5)]
            for (start, left), (stop, right) in pairwise(bounds):
                error = rows.loc[rows["frame"].between(start, stop), "uncertainty"].sum()
                gaps += [(video, error, start, stop - start, left, right, n) for n in (0, 1)]
        columns = ["video", "error", "start", "length", "left", "right", "count"]
        gaps = pd.DataFrame(gaps, columns=columns)
        intervals = gaps["left"] + gaps["right"] - 1
        before, after = (gaps["length"] / (intervals + gaps["count"] + n) for n in (0, 1))
        u = gaps["error"] * (before - after) * intervals / gaps["length"]
        gaps["score"] = compute_apu_score(u / u.max(), compute_distance_term(after), DEFAULT_LAMBDA)
        gaps = gaps.assign(spacing=after).sort_values("score", ascending=False, kind="stable")
        gaps = gaps[gaps.groupby("video").cumcount() < gaps["video"].map(quotas)]
        spacing = gaps.groupby(["video", "start"])["spacing"].transform("min")
        frames = gaps["start"] + (gaps["count"] + gaps["left"]) * spacing + 0.5
        return gaps[["video"]].assign(frame=frames.astype(int))


class Experiment:
    """The held-out videos of one dataset. All actors have one class, so only boxes are scored."""

    def __init__(
        self, data_directory: Path, name: str, output_directory: Path, is_whole: bool = False
    ) -> None:
        """With `is_whole`, DAVIS includes the sequences on which the settings were chosen."""
        self.name, self.directory = name, output_directory / name
        manifest = vi.read_manifest(data_directory / name / "manifest.csv")
        if name == "jhmdb":
            videos = manifest.query("split == 'train'").groupby("label").tail(1)
            self.test_videos = manifest.query("split == 'test'")[::3].assign(label="actor")
        else:
            videos = manifest if is_whole else manifest[1::2]
        self.videos = videos.assign(label="actor", frames=count_frames(videos))
        truth = vi.read_tracks(data_directory / name / "tracks.csv", manifest)
        self.truth = truth.assign(label="actor")

    def train_detector(self, name: str, seed: int, **training: int):
        label_count, options = DETECTORS[name]
        labels = BoxLabels(self.truth).select_videos(self.videos["video"])
        if label_count:
            *_, labels = self.create_simulation().run_rounds("equidistant", label_count)
        if options.get("method") == "sam2":
            options = options | {"tracker_size": TRACKER_SIZES[self.name]}
        directory = self.directory / f"detector {name} {seed}{' apu' if training else ''}"
        return vi.train_detector(
            self.videos, labels.table, directory, seed=seed, **training, **options
        )

    def create_simulation(self, uncertainty: pd.DataFrame | None = None) -> LabelQualitySimulation:
        tracker = load_tracker(size=TRACKER_SIZES[self.name])
        return GapSimulation(self.videos, self.truth, tracker, uncertainty)

    def score_labels(self, strategy: str) -> pd.DataFrame:
        """Return each video's IoU by method and round. APU uses the first round's detector."""
        if strategy == LATER_HALF:
            return self.score_later_half()
        uncertainty = None
        if strategy == "apu":
            detector = self.train_detector("1 linear", 0, **APU_TRAINING)
            uncertainty = vi.uncertainty(detector, self.videos, self.directory / "run").frames
        return self.create_simulation(uncertainty).compare_arms([strategy], METHODS, ROUND_COUNT)

    def score_later_half(self) -> pd.DataFrame:
        simulation = self.create_simulation()
        first, second, third = (labels.table for labels in simulation.run_rounds("equidistant", 3))
        picks = pd.concat([first, pd.concat([second, third]).drop_duplicates(keep=False)])
        [ious] = simulation.compute_ious([BoxLabels(self.truth).select_frames(picks)], "sam2")
        return ious.reset_index().assign(strategy=LATER_HALF, method="sam2", labels=2)

    def score_detector(self, name: str, seed: int) -> pd.DataFrame:
        """Return each test video's IoU and hits for the best box of each frame, and the AP."""
        detector, rows = self.train_detector(name, seed), []
        detections = vi.detect(detector, self.test_videos, self.directory / f"boxes {name} {seed}")
        best = (
            detections.dropna(subset="x1").sort_values("score").groupby(["video", "frame"]).tail(1)
        )
        for video, count in zip(
            self.test_videos["video"], count_frames(self.test_videos), strict=True
        ):
            boxes, truth = (table[table["video"] == video] for table in (best, self.truth))
            iou = 1 - compute_box_error(boxes, truth, count)[truth["frame"].unique()]
            rows.append((video, iou.mean(), np.mean(iou >= 0.5), np.mean(iou >= 0.75)))
        summary = vi.evaluate(detections, self.test_videos, self.truth).summary[MAP_MEASURES]
        table = pd.DataFrame(rows, columns=["video", "iou", "hits@0.5", "hits@0.75"])
        return table.assign(method=name, seed=seed, **summary)

    def load_result(self, function_name: str, *arguments: object) -> pd.DataFrame:
        path = self.directory / f"{' '.join(map(str, [function_name, *arguments]))}.csv"
        if not path.exists():
            write_table(getattr(self, function_name)(*arguments), path)
            print(f"{path}: {time.process_time():.0f} s of CPU time so far", flush=True)
        text_columns = {"video", "strategy", "method"}
        return read_table(
            path, numeric=[name for name in read_table(path) if name not in text_columns]
        )


def print_gains(title: str, ious: pd.DataFrame, **baseline: object) -> None:
    table = summarize_label_quality(ious, **baseline)
    numbers = table.filter(regex="^(iou|gain)")
    table = table.assign(**(100 * numbers).round(2))
    print(f"\n{title}, gain over {baseline}, %", table.to_string(index=False), sep="\n")


def compare_labels(experiments: list[Experiment], strategies: list[str]) -> None:
    tables = {
        experiment.name: pd.concat(experiment.load_result("score_labels", s) for s in strategies)
        for experiment in experiments
    }
    tables["all videos"] = pd.concat(tables.values())
    for name, ious in tables.items():
        print_gains(name, ious, strategy="equidistant")
        equidistant = ious.query("strategy == 'equidistant'")
        print_gains(name, equidistant, method="flow")
        for method in ("linear", "flow"):
            print_gains(name, equidistant, method=method, labels=ROUND_COUNT)
        later_rounds = ious.query("labels > 1 and strategy in @STRATEGIES")
        groups = later_rounds.groupby(["strategy", "method", "video"], as_index=False)
        print_gains(f"{name}, mean of the later rounds", groups.mean(), strategy="equidistant")


def compare_detectors(experiment: Experiment, seeds: list[int]) -> None:
    results = pd.concat(
        experiment.load_result("score_detector", name, seed) for seed in seeds for name in DETECTORS
    )
    print((100 * results.groupby(["method", "seed"])[MAP_MEASURES].first()).round(1).unstack())
    means = results.groupby(["method", "video"], as_index=False).mean()
    for measure in ("iou", "hits@0.5", "hits@0.75"):
        ious = means[["method", "video"]].assign(strategy="", labels=0, iou=means[measure])
        for baseline in ("1 linear", "3 linear"):
            print_gains(measure, ious, method=baseline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["labels", "detectors", "all-davis"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--datasets", nargs="+", choices=TRACKER_SIZES, default=[*TRACKER_SIZES])
    parser.add_argument("--strategies", nargs="+", default=[*STRATEGIES, LATER_HALF])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    if arguments.part == "detectors":
        compare_detectors(Experiment(arguments.data, "jhmdb", arguments.out), arguments.seeds)
    elif arguments.part == "all-davis":
        simulation = Experiment(
            arguments.data, "davis_videos", arguments.out, True
        ).create_simulation()
        ious = simulation.compare_arms(STRATEGIES[:2], ["sam2"], ROUND_COUNT)
        print_gains("all 14 sequences", ious, strategy="equidistant")
    else:
        experiments = [Experiment(arguments.data, n, arguments.out) for n in arguments.datasets]
        compare_labels(experiments, arguments.strategies)


if __name__ == "__main__":
    main()
