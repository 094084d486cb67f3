"""The clips that a classifier is fine-tuned on."""

from collections.abc import Callable
from functools import lru_cache, partial
from math import ceil

import numpy as np
import pandas as pd
from torch import Tensor

from vidinterp.errors import InputError
from vidinterp.models.classifiers.base import Classifier
from vidinterp.models.classifiers.clips import read_clips
from vidinterp.models.classifiers.training_videos import Segment, identify_segment
from vidinterp.runs.records import ManifestRow
from vidinterp.training.distributed import gather_items, map_readable_videos
from vidinterp.utils.concurrency import capture_input_error
from vidinterp.utils.log import logger
from vidinterp.utils.resources import get_worker_info
from vidinterp.video.fingerprint import compute_video_fingerprint
from vidinterp.video.reader import open_video

_MAX_CONSECUTIVE_FAILURES = 20


def compute_clip_indices(frame_count: int, clip_length: int, offsets: np.ndarray) -> np.ndarray:
    """Return frame indices [offsets, T]: floor((u + j)·N/T) for each offset u in [0, 1)."""
    return ((offsets[:, None] + np.arange(clip_length)) * frame_count // clip_length).astype(int)


class FinetuningDataset:
    """The readable `videos`, whose column `target` is a class index.

    Attributes:
        rows: The manifest rows, each with the `fingerprint` and `segment` of its video.
        skipped_ids: The videos that cannot be read.
    """

    def __init__(self, videos: pd.DataFrame, model: Classifier, batch: int, seed: int) -> None:
        self.model, self.worker_batch_size = model, ceil(batch / get_worker_info().world_size)
        self.rows, self.skipped_ids = videos.to_dict("records"), set[str]()
        self._get_permutation = lru_cache(4)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(self.rows))
        )
        identities = self.filter_videos(_identify_video, "Opening")
        for row in self.rows:
            row["fingerprint"], row["segment"] = identities[row["video"]]

    def filter_videos[T](self, read: Callable[[ManifestRow], T], title: str) -> dict[str, T]:
        """Return `read(row)` by video id, computed across the workers. Drop the rows that fail."""
        rank, world_size, _ = get_worker_info()
        shard = {row["video"]: row for row in self.rows[rank::world_size]}
        results = dict(gather_items(map_readable_videos(read, shard, title).items()))
        self.skipped_ids |= {row["video"] for row in self.rows} - results.keys()
        self.rows = [row for row in self.rows if row["video"] in results]
        if len({row["target"] for row in self.rows}) < 2:
            raise InputError("Fine-tuning needs readable, labeled videos of two classes or more.")
        return results

    def get_batch_rows(self, step: int) -> list[ManifestRow]:
        """Return this worker's rows at `step`. Each epoch is a new permutation of the rows."""
        rank, world_size, _ = get_worker_info()
        start = (step * world_size + rank) * self.worker_batch_size
        positions = (divmod(start + i, len(self.rows)) for i in range(self.worker_batch_size))
        return [self.rows[self._get_permutation(epoch)[index]] for epoch, index in positions]

    def load_clips(self, row: ManifestRow, offsets: np.ndarray) -> list[Tensor]:
        video = open_video(row)
        frame_indices = compute_clip_indices(len(video), self.model.frames, offsets)
        return read_clips(video, frame_indices, self.model)

    def sample_example(self, row: ManifestRow, rng: np.random.Generator) -> tuple[Tensor, int]:
        """Return a clip [3, T, H, W] and its class. A random video replaces a damaged one."""
        for _ in range(_MAX_CONSECUTIVE_FAILURES):
            result = capture_input_error(partial(self.load_clips, offsets=rng.random(1)), row)
            if not isinstance(result, InputError):
                return result[0], row["target"]
            if row["video"] not in self.skipped_ids:
                self.skipped_ids.add(row["video"])
                logger.warning(f"Skipping {result}")
            row = self.rows[rng.integers(len(self.rows))]
        raise InputError("The videos can no longer be read. Restore them, and rerun to resume.")


def _identify_video(row: ManifestRow) -> tuple[str, Segment]:
    video = open_video(row)
    return compute_video_fingerprint(video), identify_segment(video)
