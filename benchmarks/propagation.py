"""Measure SAM 2's propagated labels against dense truth, and its time per frame.

DATA is a directory with manifest.csv and tracks.csv, and for `masks` also Annotations.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import cv2
import numpy as np
import pandas as pd
import typer
from scipy import stats

import vidinterp as vi
from tests.helpers.sam2 import run_transformers_loop
from vidinterp.annotations.boxes import BOX_COLUMNS, compute_box_iou
from vidinterp.annotations.mask_png import load_mask
from vidinterp.labeling.propagation.sweeps import find_mask_box
from vidinterp.models.sam2.checkpoint import resolve_checkpoint
from vidinterp.models.sam2.tracker import VideoTracker, load_tracker
from vidinterp.video.reader import count_frames, open_video

app = typer.Typer()


def select_videos(data: Path, part: str = "all") -> pd.DataFrame:
    """Return the videos to measure. Settings were chosen on those whose `part` is "choosing"."""
    videos = vi.read_manifest(data / "manifest.csv").sort_values("video")
    if "split" in videos:  # J-HMDB: one video of some classes
        classes, firsts = sorted(set(videos["label"])), videos.drop_duplicates(["label", "split"])
        choosing = firsts[(firsts["split"] == "train") & firsts["label"].isin(classes[1::4])]
        held_out = firsts[(firsts["split"] == "test") & firsts["label"].isin(classes[::2])]
    else:
        choosing, held_out = videos[::2], videos[1::2]
    videos = pd.concat([choosing.assign(part="choosing"), held_out.assign(part="held-out")])
    return videos if part == "all" else videos[videos["part"] == part]


def select_labels(truth: pd.DataFrame, videos: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return the rows of `truth` on `count` equidistant frames of each video."""
    frames = [
        (video, int((index + 0.5) * frame_count / count))
        for video, frame_count in zip(videos["video"], count_frames(videos), strict=True)
        for index in range(count)
    ]
    return truth.merge(pd.DataFrame(frames, columns=["video", "frame"]))


def print_scores(scores: pd.DataFrame, videos: pd.DataFrame) -> None:
    """Print each video's mean `score` by `method` and `labels`, and the means of each part."""
    table = 100 * scores.pivot_table("score", "video", ["labels", "method"])
    print(table.round(1).to_string())
    for part, ids in [*videos.groupby("part")["video"], ("all", videos["video"])]:
        pooled = (
            100 * scores[scores["video"].isin(ids)].groupby(["labels", "method"])["score"].mean()
        )
        for count in table.columns.unique("labels"):
            rows = table.loc[ids, count]
            means = (f"{m} {rows[m].mean():.1f} (frames {pooled[count, m]:.1f})" for m in rows)
            test = stats.ttest_rel(rows["sam2"], rows["flow"])
            low, high = test.confidence_interval()
            print(f"{part}, {count}: {', '.join(means)}; sam2 - flow {low:.1f} to {high:.1f}")


def print_confidence(scores: pd.DataFrame, videos: pd.DataFrame) -> None:
    """Print how well `confidence` and MGW's `weight` predict the `score` of propagated frames."""
    scores = scores[(scores["method"] == "sam2") & ~scores["drawn"]].merge(
        videos[["video", "part"]]
    )
    for (part, count), rows in scores.groupby(["part", "labels"]):
        is_good = rows["score"] >= 0.75
        bad_count = (~is_good).sum()
        for signal in rows.columns.intersection(["confidence", "weight"]):
            pairs = rows.groupby("video")[[signal, "score"]].corr("spearman")["score"]
            within, overall = pairs[:, signal], stats.spearmanr(rows[signal], rows["score"])[0]
            ranks = stats.mannwhitneyu(rows[signal][is_good], rows[signal][~is_good]).statistic
            print(
                f"{part}, {count}, {signal}: Spearman {overall:.2f}, within videos "
                f"{within.mean():.2f} ± {within.sem():.2f}, AUROC for an IoU under 0.75 "
                f"{ranks / is_good.sum() / bad_count:.2f} ({bad_count} of {len(rows)})"
            )
    bins = pd.cut(scores["confidence"], [0, 0.6, 0.7, 0.8, 0.9, 1], include_lowest=True)
    print(scores.groupby(["part", bins])["score"].agg(["size", "mean"]).round(3))


@app.command("boxes")
def measure_boxes(data: Path, part: str = "all", size: int | None = None) -> None:
    """Print the box IoU on all frames, from 1 and 3 boxes a video. `size` is SAM 2's."""
    videos, tables = select_videos(data, part), []
    truth = vi.read_tracks(data / "tracks.csv")
    truth = truth[truth["video"].isin(videos["video"])]
    for count in (1, 3):
        for method in ("linear", "flow", "sam2"):
            labels = select_labels(truth, videos, count)
            options = {"size": size} if method == "sam2" else {}
            # With a wide Gaussian, the weights rank the frames without underflowing.
            filled = vi.fill_tracks(labels, videos, method, sigma=10, **options)
            filled = truth[["video", "frame", "track"]].merge(filled, how="left")
            iou = compute_box_iou(filled[BOX_COLUMNS], truth[BOX_COLUMNS])
            tables.append(filled.assign(score=iou, method=method, labels=count))
    print_scores(pd.concat(tables), videos)
    print_confidence(pd.concat(tables), videos)


@app.command("masks")
def measure_masks(data: Path, part: str = "all") -> None:
    """Print J on all frames, from one mask or one box a video."""
    videos, tables = select_videos(data, part), []
    truth, boxes = vi.read_masks(data / "Annotations", videos), vi.read_tracks(data / "tracks.csv")
    for name, source in {"flow": truth, "sam2": truth, "sam2 from a box": boxes}.items():
        labels = select_labels(source, videos, 1)
        with TemporaryDirectory() as directory:
            filled = vi.fill_masks(labels, videos, directory, name.split()[0])
            filled = filled.merge(truth, on=["video", "frame"], suffixes=("", "_true"))
            scores = [
                compute_mask_iou(load_mask(row.mask) > 0, load_mask(row.mask_true) > 0)
                for row in filled.itertuples()
            ]
        is_drawn = filled["frame"] == filled["video"].map(labels.set_index("video")["frame"])
        tables.append(filled.assign(score=scores, drawn=is_drawn, method=name, labels=1))
    print_scores(pd.concat(tables), videos)
    print_confidence(pd.concat(tables), videos)


def compute_mask_iou(first: np.ndarray, second: np.ndarray) -> float:
    return (first & second).sum() / union if (union := (first | second).sum()) else 1.0


@app.command("speed")
def measure_speed(data: Path, names: list[str], frame_count: int = 12, device: str = "cpu") -> None:
    """Time both loops from the middle box of the videos `names`, with an empty cache."""
    videos, truth, rows = select_videos(data), vi.read_tracks(data / "tracks.csv"), []
    tracker, full_size = load_tracker(device=device), resolve_checkpoint(None, 1024)
    clock = time.process_time if device == "cpu" else time.perf_counter
    for name in names:
        row = videos[videos["video"].str.contains(name)].iloc[0]
        video = open_video(row)
        frames, size = range(len(video) // 2, len(video))[:frame_count], (video.width, video.height)
        boxes = truth[truth["video"] == row["video"]][BOX_COLUMNS].to_numpy()
        with TemporaryDirectory() as cache, patch.dict("os.environ", VIDINTERP_CACHE=cache):
            steps = VideoTracker(tracker, video).follow_object(boxes[frames[0]], frames)
            loops = {
                "vidinterp": (step.logits for step in steps),
                "transformers": run_transformers_loop(
                    full_size, video.frames(frames), boxes[frames[0]], device=device
                ),
            }
            # The loops alternate, so that both see the same load on the machine.
            for frame in frames:
                mask = load_mask(data / "Annotations" / name / f"{frame:05d}.png") > 0
                for loop_name, loop in loops.items():
                    start, logits = clock(), next(loop)
                    seconds = clock() - start
                    box_iou = compute_box_iou(
                        find_mask_box(logits) * np.tile(size, 2), boxes[frame]
                    )
                    j = compute_mask_iou(cv2.resize(logits, size) > 0, mask)
                    if frame > frames[0]:  # The first frame includes loading the weights.
                        rows.append((loop_name, name, seconds, float(box_iou), j))
    table = pd.DataFrame(rows, columns=["loop", "video", "seconds", "box IoU", "J"])
    print(table.groupby(["video", "loop"]).mean().round(3))
    print(table.groupby("loop").mean(numeric_only=True).round(3))


if __name__ == "__main__":
    app()
