"""Score mask interpolation against dense truth: python benchmarks/masks.py VIDEOS ANNOTATIONS."""

from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import typer

import vidinterp as vi
from vidinterp.annotations.mask_png import list_object_ids, load_mask, resize_mask
from vidinterp.annotations.masks import read_masks
from vidinterp.labeling.evaluation.mask_metrics import compute_j_and_f
from vidinterp.labeling.interpolation.mask_flow import blend_masks, interpolate_masks
from vidinterp.video.reader import open_video


def get_cpu_seconds():
    """Return the CPU seconds of this process and its decoder processes."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def copy_nearest(video, labels, size):
    for frame in range(len(video)):
        yield frame, labels[min(labels, key=lambda drawn: abs(drawn - frame))]


def blend_without_flow(video, labels, size):
    for frame in range(len(video)):
        a = max(drawn for drawn in labels if drawn <= frame)
        b = min((drawn for drawn in labels if drawn >= frame), default=a)
        yield frame, blend_masks(labels[a], labels[b], (frame - a) / max(b - a, 1))


def blend_along_flow(video, labels, size):
    return interpolate_masks(video, labels, size=size)


def main(videos: Path, annotations: Path, every: int = 10, width: int = 0, limit: int = 1000):
    """Label every tenth frame and score the others. --width interpolates at a smaller size."""
    manifest = vi.read_manifest(videos)[:limit]
    masks, rows = read_masks(annotations, manifest), []
    for row in manifest.to_dict("records"):
        video = open_video(row)
        video.frames([0])  # so that starting a decoder is not timed
        video_size = video.width, video.height
        size = (width, round(width * video.height / video.width)) if width else video_size
        truth = [load_mask(file) for file in masks["mask"][masks["video"] == row["video"]]]
        labels = {t: truth[t] for t in range(0, len(truth), every)}
        for method in (copy_nearest, blend_without_flow, blend_along_flow):
            start = get_cpu_seconds()
            filled = list(method(video, labels, size))
            ms = 1000 * (get_cpu_seconds() - start) / len(filled)
            scores = [
                compute_j_and_f(resize_mask(mask, video_size) == object_id, truth[t] == object_id)
                for t, mask in filled
                for object_id in list_object_ids(truth[0])
                if t not in labels
            ]
            rows.append((method.__name__, row["video"], len(scores), *np.mean(scores, axis=0), ms))
    table = pd.DataFrame(rows, columns=["method", "video", "scored", "J", "F", "CPU ms per frame"])
    if len(manifest) <= 10:
        print(table.round(3).to_string(index=False))
    for method, group in table.groupby("method", sort=False):
        j, f, ms = np.average(group.iloc[:, 3:], axis=0, weights=group["scored"])
        print(
            f"{method}: J {j:.3f} (s.d. of videos {group['J'].std():.3f}), F {f:.3f}, {ms:.1f} ms"
        )


if __name__ == "__main__":
    typer.run(main)
