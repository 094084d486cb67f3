"""Computing logits and gradient norms for every prefix of every video."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from vidinterp.data.class_matching import match_labels
from vidinterp.data.columns import is_in
from vidinterp.data.manifest import parse_manifest
from vidinterp.data.splits import select_split_videos
from vidinterp.data.tables import TableSource
from vidinterp.errors import InputError
from vidinterp.finterp.forward_passes import ForwardEvaluator
from vidinterp.finterp.gradients.engine import PRECISIONS, GradientEngine, GradientNorms, Request
from vidinterp.finterp.model_check import bind_transform, create_model_check, sample_input
from vidinterp.finterp.prefix_columns import compute_prefix_columns
from vidinterp.finterp.prefixes import MAX_STEPS, compute_prefix_indices
from vidinterp.finterp.probes import add_probes
from vidinterp.finterp.training_overlap import mark_finished_videos, mark_video
from vidinterp.models.classifiers.base import Classifier, check_classifier
from vidinterp.models.classifiers.clips import assemble_clips, decode_chunks, read_clips
from vidinterp.models.precision import disable_tf32
from vidinterp.models.torch_utils import resolve_device, use_device
from vidinterp.runs.job import execute_job
from vidinterp.runs.records import ManifestRow, Record
from vidinterp.runs.run import ScanRun
from vidinterp.runs.shard import PendingRecord
from vidinterp.utils.concurrency import map_reads
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.resources import get_cpu_count, get_worker_info
from vidinterp.utils.validation import check_choice, check_positive_integer
from vidinterp.video.fingerprint import compute_stat_hash
from vidinterp.video.reader import open_video

_MAX_GPU_READERS = 32  # Each reader thread keeps a chunk of frames in pinned memory.

type _IndexedChunk = tuple[np.ndarray, torch.Tensor]  # frame indices [steps, T], decoded frames


def scan(
    model: Classifier,
    videos: TableSource,
    out: PathLike,
    steps: int = 10,
    *,
    split: str | None = None,
    limit: int | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    prune: bool = False,
    probes: bool = False,
    label_base: int | None = None,
    gradients: bool = True,
) -> ScanRun:
    """Compute the logits and gradient norms of each prefix of each video, and store them.

    Only new and changed videos are computed. An unreadable video is recorded in `run.failures`.

    Args:
        model: The result of `load_model` or `wrap`.
        videos: A manifest, or any other source that `read_manifest` accepts.
        out: The run's directory.
        steps: The number of prefixes of each video, from 1 to 200.
        split: Scan only this split. By default, all videos.
        limit: Scan only the first `limit` videos. Stored results of the others are kept.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one, and the CPU for
            a model that is a function.
        precision: "auto" for 16 bits if the device supports them and the self-check passes, or
            "float32".
        prune: Delete the results of videos that `videos` no longer lists.
        probes: Also classify each video's middle frame repeated, and its frames shuffled, for
            `scene_or_motion`.
        label_base: The number of the first class, 0 or 1, if the labels are numbers. It is
            required if no label is 0 and the paths do not name the classes.
        gradients: False runs only forward passes, in float32 batches, and stores NaN as the
            gradient norms. The model may then be any callable.

    Returns:
        The run in `out`.

    Raises:
        InputError: An argument, a label or the model is invalid, or `out` contains the results of
            another model or of other settings.

    Example:
        >>> run = vi.scan(vi.load_model("xclip"), "videos.csv", "runs/xclip")
        >>> vi.analyze(run).summary
    """
    check_classifier(model, "scan", allow_callables=True)
    if model.is_function and gradients:
        raise InputError(
            f"{model.name} is not a torch.nn.Module, so it has no gradient norms. "
            "Pass gradients=False (--no-gradients)."
        )
    if check_positive_integer(steps, "steps") > MAX_STEPS:
        raise InputError(f"steps={steps} is over the limit of {MAX_STEPS}.")
    check_choice(precision, "precision", PRECISIONS)
    if probes and model.frames == 1:
        raise InputError(f"{model.name} has frames=1, which cannot be shuffled. Omit --probes.")
    precision = precision if gradients else "float32"
    device = "cpu" if device is None and model.is_function else device
    directory, device, videos = resolve_path(out), resolve_device(device), parse_manifest(videos)
    hint = "To use the labels as the classes, pass --classes from-labels (or classes=)."
    hint = hint if model.open_vocabulary else ""
    labels = match_labels(videos, model.class_list, hint, label_base=label_base)
    videos = videos.assign(label=labels)
    subset = select_split_videos(videos, split, "all")
    subset = subset if limit is None else subset.head(check_positive_integer(limit, "limit"))

    with disable_tf32(), use_device(device):
        model = bind_transform(model, subset)
        scanner = _Scanner(model, videos, subset, directory, steps, precision, device, gradients)
        scanner.run_job(prune=prune)  # It frees its copies of the model before the probes start.
        mark_finished_videos(model, directory)
        run = ScanRun(directory)
        if probes:
            finished_videos = subset[is_in(subset["video"], run.finished.keys())]
            add_probes(model, run, videos, finished_videos, device)
    return run


@dataclass
class _Scanner:
    """Computes the missing records of `subset`, a selection of the manifest `videos`."""

    model: Classifier
    videos: pd.DataFrame
    subset: pd.DataFrame
    directory: Path
    steps: int
    precision: str
    device: torch.device
    gradients: bool

    def __post_init__(self) -> None:
        self._trace = self.model.trace(self.device, gradients=self.gradients)
        self._evaluator: ForwardEvaluator | None = None
        self._engine: GradientEngine | None = None

    def run_job(self, *, prune: bool) -> None:
        is_gpu = self.device.type == "cuda"
        device_name = torch.cuda.get_device_name(self.device) if is_gpu else "cpu"
        settings = create_scan_settings(self.model, self.steps, self.precision)
        try:
            execute_job(
                self.directory,
                "scan",
                settings if self.gradients else settings | {"gradients": False},
                self.videos,
                self._load_chunks,
                self._submit_video,
                info={"model": self.model.name, "device": device_name, "torch": torch.__version__},
                subset=self.subset,
                prune=prune,
                model_check=create_model_check(self.model, self._trace),
                reader_count=min(get_cpu_count(), _MAX_GPU_READERS) if is_gpu else None,
            )
        finally:
            if self._engine:
                self._engine.close()
            self._engine = self._evaluator = None
            self._trace.release()

    def _load_chunks(self, row: ManifestRow) -> Iterator[_IndexedChunk]:
        video = open_video(row)
        mark_video(self.model, self.directory, row, video)
        indices = compute_prefix_indices(len(video), self.steps, self.model.frames)
        # In a video with fewer frames than steps, several steps have the same prefix.
        for chunk in decode_chunks(video, np.unique(indices, axis=0), self.model, self.device):
            yield indices, chunk

    def _submit_video(
        self, row: ManifestRow, items: Iterator[_IndexedChunk]
    ) -> Record | PendingRecord:
        """Queue a video's clips in the engine, which may batch them with those of later videos."""
        indices, first_chunk = next(items)
        chunks = chain([first_chunk], (chunk for _, chunk in items))
        clips = assemble_clips(chunks, np.unique(indices, axis=0), self.model, self.device)
        classes = self.model.classes
        label = classes.index(row["label"]) if pd.notna(row["label"]) else None
        arrays = {"input_sample": sample_input(first_chunk[-1])} if self.model.transform else {}

        def finish_record(norms: GradientNorms) -> Record:
            is_finite = np.isfinite(norms.logits).all()
            if not is_finite or (self.gradients and norms.find_non_finite() is not None):
                raise InputError(f"{row['path']}: the model has non-finite logits or gradients.")
            record = create_record(norms, indices[:, -1], classes, label)
            return Record(record.rows, {**record.arrays, **arrays})

        # Both are created on demand, so that rerunning a finished scan costs one forward pass.
        if not self.gradients:
            self._evaluator = self._evaluator or ForwardEvaluator(self.model, self._trace)
            logits, missing = self._evaluator.compute_logits(clips), np.full(len(clips), np.nan)
            precisions = np.full(len(clips), self.precision)
            return finish_record(GradientNorms(logits, missing, missing, precisions))
        engine = self._engine = self._engine or self._create_engine(clips)
        if label is None:  # The prediction on the whole video substitutes for the label.
            request = Request(clips, lambda predictions: predictions[-1:] * len(predictions))
        else:
            request = Request(clips, [label] * len(clips))
        engine.submit(request)

        def wait_for_record() -> Record:
            if request.pending_count:
                engine.flush()
            return finish_record(request.get_norms())

        return PendingRecord(lambda: not request.pending_count, wait_for_record)

    def _create_engine(self, fallback_clips: torch.Tensor) -> GradientEngine:
        self._trace.validate()
        examples = chain(self._sample_clips(), cycle(fallback_clips))
        # The engine compiles the network only if this many clips repay the compilation.
        clip_count = self._count_pending_videos() * self.steps // get_worker_info().world_size
        module, name = self._trace.module, self.model.name
        return GradientEngine(module, name, examples, self.precision, clip_count)

    def _count_pending_videos(self) -> int:
        """Count the videos that have no record, or whose file was modified after their record."""
        records = ScanRun(self.directory).finished

        def is_pending(video: tuple[str, str]) -> bool:
            video_id, path = video
            with suppress(OSError):  # A missing file keeps its record.
                return video_id not in records or records[video_id].stamp != compute_stat_hash(path)
            return False

        videos = list(zip(self.subset["video"], self.subset["path"], strict=True))
        return sum(map_reads(is_pending, videos))

    def _sample_clips(self) -> Iterator[torch.Tensor]:
        """Yield prefixes of the manifest's first videos, for the engine's self-check.

        They depend only on the manifest, so every worker and rerun selects the same precision.
        """
        for row, step in zip(cycle(self.videos.head(12).to_dict("records")), (3, 0, 1, 2) * 3):
            with suppress(InputError):  # The job records the failure when it reaches this video.
                video = open_video(row)
                indices = compute_prefix_indices(len(video), 4, self.model.frames)[[step]]
                yield read_clips(video, indices, self.model)[0].to(self.device)


def create_scan_settings(model: Classifier, steps: int, precision: str) -> dict[str, Any]:
    """Return the settings that all records of one scan must have in common."""
    return model.compute_settings() | {"steps": int(steps), "precision": precision}


def create_record(
    norms: GradientNorms, last_frames: np.ndarray, classes: list[str], label: int | None
) -> Record:
    """Return a video's rows of the prefixes table. `norms` covers its distinct prefixes."""
    indices = np.unique(last_frames, return_inverse=True)[1]
    logits, labels = norms.logits[indices], np.array([-1 if label is None else label])
    columns = compute_prefix_columns(logits[None], labels, np.array(classes))
    rows = {name: values[0] for name, values in columns.items()} | {"last_frame": last_frames}
    rows |= {name: getattr(norms, name)[indices] for name in (*ScanRun.norm_columns, "precision")}
    return Record(ScanRun.sort_columns(rows), {"logits": logits})
