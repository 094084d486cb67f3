"""How well X-CLIP's maps find an action, and how far sampled Shapley values are from their limit.

    python benchmarks/attribution.py VIDEOS

VIDEOS holds labelled Kinetics-400 clips. The first clip of each class that X-CLIP is sure of is
used. For the maps, the central halves of two clips are set side by side, and each class is
explained in turn: its map should lie on its own half.
"""

import sys
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import vidinterp as vi
from vidinterp.data.class_matching import match_labels
from vidinterp.finterp.attribution.explanation import bind_score, score_clips
from vidinterp.finterp.attribution.frame_importance import compute_frame_importance
from vidinterp.finterp.attribution.saliency import compute_saliency
from vidinterp.finterp.prefixes import compute_prefix_indices
from vidinterp.models.classifiers.clip_evaluator import ClipEvaluator
from vidinterp.models.classifiers.clips import read_clips
from vidinterp.video.reader import open_video

MANY_ROUNDS = 200  # Cheap, since 8 frames have only 256 subsets and each is run once.


def find_confident_clips(model, videos) -> Iterator[tuple[torch.Tensor, np.ndarray, int]]:
    done = set()
    for row in videos.assign(label=match_labels(videos, model.class_list)).to_dict("records"):
        if row["label"] in done:
            continue
        video, label = open_video(row), model.classes.index(row["label"])
        frames = compute_prefix_indices(len(video), 1, model.frames)
        clip = read_clips(video, frames, model)[0][None]
        if model.module(clip).softmax(1)[0, label] > 0.8:
            done.add(row["label"])
            yield clip, frames[0], label


def report_maps(module, clips) -> None:
    shares, pairs = [], len(clips) // 2
    for (left, _, first), (right, _, second) in zip(clips[:pairs], clips[pairs:], strict=False):
        both = torch.cat([left[..., 56:168], right[..., 56:168]], -1)
        for side, label in enumerate((first, second)):
            maps, _ = compute_saliency(module, partial(score_clips, module, label), both)
            halves = maps[..., :3].sum(), maps[..., 4:].sum()  # The middle column is of both.
            shares.append(halves[side] / sum(halves))
    print(f"Share of a map on its own half     {np.mean(shares):.0%}")
    print(f"Maps mostly on their own half      {sum(s > 0.5 for s in shares)} of {len(shares)}")


def report_shapley(module, clip, frames, label) -> None:
    known, score_new = {}, bind_score(ClipEvaluator(module, clip), clip, label)

    def score(indices):
        keys = list(map(tuple, indices.tolist()))
        if new := [key for key in keys if key not in known]:
            known.update(zip(new, score_new(np.array(new)), strict=True))
        return torch.stack([known[key] for key in keys])

    started = time.process_time()
    compute_frame_importance(score, frames, 1, seed=0)
    print(f"One round, {len(known)} passes               {time.process_time() - started:.0f} CPU s")
    settled = compute_frame_importance(score, frames, MANY_ROUNDS, seed=99)[1]
    print(f"Spread of the frames' values       {settled.std():.2f} log-odds")
    for rounds in (1, 4):
        draws = np.array([compute_frame_importance(score, frames, rounds, s)[1] for s in range(10)])
        error = np.sqrt(np.mean((draws - settled) ** 2))
        print(f"RMS error with rounds={rounds}            {error:.2f} log-odds")


def main(source: str) -> None:
    model = vi.load_model("xclip")
    module = model.module.requires_grad_(False)
    clips = list(find_confident_clips(model, vi.read_manifest(source)))
    report_maps(module, clips)
    report_shapley(module, *clips[0])


if __name__ == "__main__":
    main(sys.argv[1])
