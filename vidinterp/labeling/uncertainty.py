"""Each frame's uncertainty, from a detector's Monte Carlo dropout passes or from its boxes."""

# Scoring a detections table needs no torch.
__lazy_modules__ = [
    "torch",
    "torch.nn.functional",
    "vidinterp.models.detectors.base",
    "vidinterp.models.detectors.encoders",
    "vidinterp.models.detectors.light",
    "vidinterp.models.detectors.mc_dropout",
    "vidinterp.models.detectors.segmenter",
    "vidinterp.models.torch_utils",
]

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from vidinterp.annotations.detections import parse_detections
from vidinterp.annotations.formats.sources import TracksSource
from vidinterp.annotations.labels import MaskLabels
from vidinterp.annotations.mask_directories import MaskPaths
from vidinterp.annotations.video_resolver import share_video_metadata
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.splits import select_split_videos
from vidinterp.data.tables import TableSource
from vidinterp.errors import InputError, ModelError
from vidinterp.labeling.apu import DEFAULT_TAU
from vidinterp.labeling.box_uncertainty import store_detections
from vidinterp.labeling.entropy import compute_entropy_scores
from vidinterp.labeling.evaluation.mask_prediction import read_reference_masks
from vidinterp.models.detectors.base import Detector, require_detector
from vidinterp.models.detectors.encoders import DinoEncoder
from vidinterp.models.detectors.light import remove_auxiliary_heads
from vidinterp.models.detectors.mc_dropout import PASS_COUNT, DropoutMasks, MonteCarloDropout
from vidinterp.models.detectors.segmenter import LogitSampler, Segmenter
from vidinterp.models.torch_utils import resolve_device
from vidinterp.runs.job import execute_job
from vidinterp.runs.model_outputs import ModelCheck
from vidinterp.runs.records import ManifestRow, Record, RecordStore
from vidinterp.runs.run import UncertaintyRun
from vidinterp.utils.files import PathLike, compute_short_hash, resolve_path
from vidinterp.utils.log import logger
from vidinterp.utils.validation import check_range
from vidinterp.video.fingerprint import compute_content_digest
from vidinterp.video.reader import Video, open_video

_MAP_SHORT_SIDE = 32
_MAP_TOLERANCE = 4  # of 255: another device rounds the encoder's features differently


def uncertainty(
    detector: Detector | TableSource,
    videos: TableSource,
    out: PathLike,
    *,
    labels: TracksSource | None = None,
    split: str | None = None,
    tau: float = DEFAULT_TAU,
    seed: int = 0,
    device: str | torch.device | None = None,
    prune: bool = False,
    coco: PathLike | None = None,
) -> UncertaintyRun:
    """Compute each frame's uncertainty, by Monte Carlo dropout or from boxes. A rerun resumes.

    Ten passes give each pixel's mean probability p (for a segmenter, of its most probable object).
    A frame's uncertainty is the mean of −ln p over the pixels with p > `tau`, or NaN without any.
    From detections, it is the largest binary entropy of a box's best class score, or NaN.

    Args:
        detector: A detector or segmenter with a dropout layer. It is not modified. Or detections,
            in any form that `read_detections` accepts.
        videos: A manifest, in any form that `read_manifest` accepts.
        out: The run directory.
        labels: The masks that a segmenter follows, by default those it was trained on. A video
            without a mask gets NaN on every frame.
        split: The split to process. The default is "train", or all videos if there are no splits.
        tau: The probability threshold τ, at least 0 and less than 1.
        seed: With a video's content, determines its dropout masks.
        device: Where to run. The default is the detector's device.
        prune: Whether to delete the results of videos that `videos` no longer lists.
        coco: The COCO annotation file that defines the ids of a COCO results file.

    Returns:
        The run. Its `frames` table has the columns `video`, `frame` and `uncertainty`, and
        `entropy` (that strategy's score) or, from detections, `seen`.

    Raises:
        InputError: If the dropout passes are identical, a segmenter has no mask to follow, or
            `out` holds a run with other settings.

    Example:
        >>> uncertainty_run = vi.uncertainty(detector, "manifest.csv", "runs/round-1")
        >>> picks = vi.select(uncertainty_run, "labels.csv", "5%")
    """
    check_range(tau, "tau", 0, 1, inclusive="left")
    manifest, masks, directory = parse_manifest(videos), None, resolve_path(out)
    rows = select_split_videos(manifest, split, "train")
    if isinstance(detector, pd.DataFrame | str | os.PathLike):
        if labels is not None:
            raise InputError("Only a segmenter follows labels. Omit them for detections.")
        with share_video_metadata():
            table = parse_detections(detector, manifest, coco)
            return store_detections(table, manifest, rows, directory, prune)
    detector = require_detector(detector)
    if detector.follows_masks:
        masks = read_reference_masks(detector, labels, manifest, rows)
    elif labels is not None:
        raise InputError(f"Only a segmenter follows labels. Omit them for {detector.name}.")
    device = resolve_device(device or detector.device)
    return compute_uncertainty(detector, manifest, rows, directory, tau, seed, device, masks, prune)


def compute_uncertainty(
    detector: Detector,
    manifest: pd.DataFrame,
    selected_videos: pd.DataFrame,
    output_directory: Path,
    tau: float,
    seed: int,
    device: torch.device,
    reference_masks: MaskLabels | None = None,
    prune: bool = False,
) -> UncertaintyRun:
    """Process the `selected_videos` of the parsed `manifest`, as `uncertainty` does."""
    mask_paths = reference_masks.get_mask_paths() if reference_masks else {}
    estimator = _UncertaintyEstimator(detector, device, tau, seed, mask_paths)
    if reference_masks is not None:  # A stored result is valid only for the same masks.
        digests = MaskLabels(reference_masks.compute_content_table()).get_mask_paths()
        hashes = [compute_short_hash(digests.get(video_id)) for video_id in manifest["video"]]
        manifest = manifest.assign(mask_digest=hashes)
    stores_entropy = _has_entropy_scores(output_directory)

    def compute_record(row: ManifestRow, items: Iterator[Any]) -> Record:
        record = estimator.compute_record(row, items)
        if not stores_entropy:
            return record
        scores = compute_entropy_scores(record.arrays["maps"])
        return Record({**record.rows, "entropy": scores}, record.arrays)

    with estimator.detector.limit_threads():
        execute_job(
            output_directory,
            "uncertainty",
            {**detector.settings, "passes": PASS_COUNT, "tau": float(tau), "seed": int(seed)},
            manifest,
            estimator.load_clips,
            compute_record,
            info={"model": detector.name, "training": detector.get_target_settings()},
            subset=selected_videos,
            prune=prune,
            model_check=ModelCheck(estimator.trace.sample_outputs(), estimator.reproduces_record),
        )
    run = UncertaintyRun(output_directory)
    if (labels := reference_masks.table if reference_masks else detector.labels) is not None:
        run.save_tables(labels=labels)
    return run


def compute_frame_uncertainty(probabilities: Tensor, tau: float) -> Tensor:
    """Return the mean of −ln p where p > `tau`, as float64 [n] or NaN, for maps [n, h, w]."""
    return -probabilities.double().where(probabilities > tau, torch.nan).log().nanmean((1, 2))


def compute_video_seed(seed: int, video: Video) -> int:
    """Derive a seed from the content of `video`, since a run reuses results for renamed files."""
    digest = compute_content_digest(video.path)
    return int(compute_short_hash(int(seed), digest, video.offset, len(video)), 16)


def _has_entropy_scores(run_directory: Path) -> bool:
    """Return False for a run of version 0.1.0: all records of a run must have the same columns."""
    records = RecordStore(run_directory / "records")
    for name in records.list_names():
        with suppress(InputError):
            return "entropy" in (records.read(name)["rows"].dtype.names or ())
    return True


class _UncertaintyEstimator:
    """The callbacks of `execute_job`, over a copy of `detector` on `device`."""

    def __init__(
        self, detector: Detector, device: torch.device, tau: float, seed: int, masks: MaskPaths
    ) -> None:
        self.trace, self.tau, self.seed, self._mask_paths = detector.trace(device), tau, seed, masks
        self.detector = remove_auxiliary_heads(detector.copy_to_device(device))
        # By clip length, on which the shape of a dropout mask may depend.
        self._dropouts: dict[int, MonteCarloDropout] = {}

    def load_clips(self, row: ManifestRow) -> Iterator[Any]:
        """Yield the video with a list of its first clip, and then the remaining clips."""
        video = open_video(row)
        clips: Iterator[Any] = self.detector.iter_windows(video)
        if isinstance(self.detector, Segmenter):
            clips = self.detector.iter_clips(video, self._mask_paths.get(row["video"], {}))
        yield video, list(islice(clips, 1))  # Only one item is prefetched, so it includes a clip.
        yield from clips

    def compute_record(self, row: ManifestRow, items: Iterator[Any]) -> Record:
        video, first_clips = next(items)
        scale = _MAP_SHORT_SIDE / min(video.height, video.width)
        shape = (round(video.height * scale), round(video.width * scale))
        values, maps = np.full(len(video), np.nan), np.zeros((len(video), *shape), np.uint8)
        sample_logits = partial(self._sample_logits, {}, compute_video_seed(self.seed, video))
        iter_mean_maps = torch.no_grad()(self._iter_mean_maps)
        for frames, mean in iter_mean_maps(chain(first_clips, items), sample_logits):
            if mean.isnan().any():
                raise ModelError(f"The detector returns NaN on {video.path}. Check its weights.")
            values[frames] = compute_frame_uncertainty(mean, self.tau).cpu().numpy()
            resized = F.interpolate(mean[None], shape, mode="bilinear", antialias=True)[0]
            maps[frames] = (resized * 255).round().byte().cpu().numpy()
        return Record({"frame": np.arange(len(video)), "uncertainty": values}, {"maps": maps})

    def reproduces_record(self, row: ManifestRow, record: Mapping[str, np.ndarray]) -> bool:
        """Return whether the detector computes the stored maps of the first clip of `row`."""
        if isinstance(self.detector.encoder, DinoEncoder):  # Built in, and varies by device.
            return True
        maps = self.compute_record(row, islice(self.load_clips(row), 1)).arrays["maps"]
        is_computed = maps.any((1, 2))
        is_computed[0] |= not self.detector.follows_masks  # A segmenter starts at its first mask.
        if not is_computed.any():
            raise InputError(f"{row['path']} has no foreground to compare.")
        difference = np.abs(maps[is_computed].astype(int) - record["maps"][is_computed])
        return bool(difference.max(initial=0) <= _MAP_TOLERANCE)

    def _iter_mean_maps(
        self, clips: Iterable[Any], sample_logits: LogitSampler
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield frame indices and their probabilities [t, h, w], averaged over the passes."""
        if isinstance(self.detector, Segmenter):
            results = self.detector.follow_objects(clips, sample_logits)
            yield from ((frames, maps.amax(0)) for frames, _, maps in results if len(maps))
            return
        start = 0
        for features, frame_order in clips:
            mean = sample_logits(features, None).sigmoid().mean(0).flatten(0, 1)[frame_order]
            yield list(range(start, start + len(mean))), mean
            start += len(mean)

    def _sample_logits(
        self, masks: dict[int, DropoutMasks], seed: int, features: Tensor, state: object
    ) -> Tensor:
        """Run the passes on one batch. `masks` caches one video's dropout masks by clip length."""
        if (length := features.shape[1]) not in self._dropouts:
            self._dropouts[length] = self._plan_dropout(features)
        dropout = self._dropouts[length]
        masks[length] = masks.get(length) or dropout.draw_masks(seed)
        return dropout.sample_logits(self.detector.prepare_inputs(features), masks[length], state)

    def _plan_dropout(self, features: Tensor) -> MonteCarloDropout:
        if is_first := not self._dropouts:  # A rerun with nothing to compute skips the validation.
            self.trace.validate(gradients=False)
            self.trace.release()
        dropout = MonteCarloDropout(self.detector, features)
        if is_first and dropout.sample_logits == dropout.run_reference:
            logger.info(
                f"Running {PASS_COUNT} full passes: they cannot share the part of "
                f"{self.detector.name} before its dropout {dropout.layer_names[dropout.layer]!r}."
            )
        return dropout
