"""The results of `scan` and `uncertainty`, and the functions that open them."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from vidinterp.data.columns import is_in
from vidinterp.errors import InputError
from vidinterp.runs.base import TABLE_FILE, Run, RunDirectory
from vidinterp.runs.records import RecordStore, load_record_rows
from vidinterp.runs.training_marks import read_marks, separate_training_videos
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.formatting import format_count
from vidinterp.utils.log import logger

PROBE_NAMES = ("repeated", "shuffled")


class ScanRun(Run):
    """A classifier's logits and gradient norms for each prefix of each video."""

    norm_columns = ("grad_norm", "grad_norm_predicted")
    columns = (
        *("x", "last_frame", "label", "predicted", "p_label", "p_predicted", "entropy"),
        *(*norm_columns, "labelled", "precision"),
    )

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        # Whether the model was fine-tuned on each video. A video is absent if that is unknown.
        self.trained_on = read_marks(self.path, self.finished)
        self.videos = separate_training_videos(self.videos, self.trained_on)

    @classmethod
    def sort_columns(cls, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return `columns` in the order of the prefixes table, with any others last."""
        return {name: columns[name] for name in (*cls.columns, *columns) if name in columns}

    @property
    def is_imported(self) -> bool:
        """Whether the results were computed elsewhere, so that the model is unknown."""
        return self.settings.get("imported", False)

    @property
    def has_gradients(self) -> bool:
        """Whether the run has gradient norms. Without them, their columns are NaN."""
        return self.settings.get("gradients", True)

    @property
    def has_logits(self) -> bool:
        """False only for the run that stands for a prefixes table."""
        return self.settings.get("logits", True)

    @property
    def prefixes(self) -> pd.DataFrame:
        """One row per video and x. It has `trained_on` if the model was trained on any video."""
        table = self.table.copy(deep=False)
        if training_ids := {video for video, trained_on in self.trained_on.items() if trained_on}:
            table["trained_on"] = is_in(table["video"], training_ids)
        return table

    @property
    def probes(self) -> pd.DataFrame:
        """A table `video, repeated, shuffled` of the classes predicted with `probes=True`."""
        records = RecordStore(self.path / "probes" / "records")
        # Matching by input hash keeps the probes of a renamed video, and drops a changed one's.
        by_inputs = {name.inputs: name for name in records.list_names()}
        self.check_directory()
        names = {
            video: by_inputs[name.inputs]
            for video, name in self.finished.items()
            if name.inputs in by_inputs
        }
        rows = load_record_rows(self.path / "probes" / TABLE_FILE, records, names.values())
        predicted = {probe: pc.list_flatten(rows[probe]).to_pandas() for probe in rows.column_names}
        table = pd.DataFrame({"video": list(names), **predicted}, columns=["video", *PROBE_NAMES])
        return table.astype("str")

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the logits."""
        return self.settings["classes"]

    def logits(self, video: str) -> np.ndarray:
        """Load the logits of each prefix of a video.

        Args:
            video: The video's id.

        Returns:
            A float32 array [steps, classes].

        Raises:
            InputError: If the run has no result for `video`, or its record is damaged.
        """
        if not self.has_logits:
            raise InputError(f"{self.path.name} is a prefixes table, which has no logits.")
        return self.load_arrays(video)["logits"]

    def is_current(self, video: str, path: PathLike) -> bool:
        """An import does not hash its videos, so it accepts any file for a video that it has."""
        return video in self.finished if self.is_imported else super().is_current(video, path)


class UncertaintyRun(Run):
    """A detector's uncertainty and foreground map for each frame of each video."""

    columns = ("frame", "uncertainty")

    @property
    def frames(self) -> pd.DataFrame:
        """One row per video and frame."""
        return self.table.copy(deep=False)

    def maps(self, video: str) -> np.ndarray:
        """Load the mean foreground probability of each frame of a video.

        Args:
            video: The video's id.

        Returns:
            A float32 array [frames, height, width]. Each map covers the whole frame.

        Raises:
            InputError: If the run has no result for `video`, or its record is damaged.
        """
        return np.divide(self.read_quantized_maps(video), 255, dtype=np.float32)

    def read_quantized_maps(self, video: str) -> np.ndarray:
        """Read `maps(video)` as it is stored: uint8, with 255 for a probability of 1."""
        if self.settings.get("output") == "boxes":
            raise InputError(f"{self.path} holds boxes, not maps. Use vi.read_detections.")
        return self.load_arrays(video)["maps"]


def open_run(path: PathLike | ScanRun | UncertaintyRun) -> ScanRun | UncertaintyRun:
    """Open the results of `scan`, `uncertainty` or `detect`, without the videos or torch.

    Args:
        path: The job's `out` directory. An open run is returned unchanged.

    Returns:
        A `ScanRun` or an `UncertaintyRun`. An unfinished run opens with a warning.

    Raises:
        InputError: If `path` is not a run, is damaged, or has a later format.

    Example:
        >>> run = vi.open_run("runs/xclip")
        >>> run.prefixes.groupby("x")["p_label"].mean()
    """
    return path if isinstance(path, ScanRun | UncertaintyRun) else load_run(resolve_path(path))


def load_run(directory: Path) -> ScanRun | UncertaintyRun:
    """Open the run in `directory` as the class of its kind, and warn if it is unfinished."""
    kind = RunDirectory(directory).read_header()["kind"]
    if kind == "probes":
        raise InputError(f"{directory} holds only a scan's probes. Pass its parent directory.")
    if kind == "propagation":
        raise InputError(f"{directory} holds SAM 2's labels. Pass it as run to the same fill call.")
    run = ScanRun(directory) if kind == "scan" else UncertaintyRun(directory)
    if not run.records.directory.is_dir() and (run.path / TABLE_FILE).exists():
        raise InputError(
            f"{run.records.directory} is missing, although the run had results. Copy the whole run "
            "directory, or run the same job again to recompute them."
        )
    if run.pending_count:
        logger.warning(
            f"{directory} is unfinished, with {run.pending_count:,} of "
            f"{format_count(len(run.videos), 'video')} to do. Run the same job again to resume it."
        )
    return run


def try_open_run(source: object) -> ScanRun | UncertaintyRun | None:
    """Return the run that `source` is or names, or None for anything else, such as a table."""
    if isinstance(source, str | os.PathLike):
        directory = RunDirectory(resolve_path(source))
        return load_run(directory.path) if directory.header_path.is_file() else None
    return source if isinstance(source, ScanRun | UncertaintyRun) else None


def open_scan(source: object) -> ScanRun:
    """Return the scan that `source` is or names. Raise InputError for anything else."""
    run = load_run(resolve_path(source)) if isinstance(source, str | os.PathLike) else source
    if isinstance(run, UncertaintyRun):
        raise InputError(f"{run.path} is an uncertainty run. Finterp needs a run made by scan.")
    if not isinstance(run, ScanRun):
        raise InputError(f"run must be one scan or its directory, got {type(run).__name__}.")
    return run
