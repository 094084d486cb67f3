"""Resolving the videos, labels, picks, ground truth and hierarchy that are shown with a run."""

__lazy_modules__ = [
    "vidinterp.annotations.label_store",
    "vidinterp.annotations.labels",
    "vidinterp.annotations.video_resolver",
    "vidinterp.finterp.hierarchy",
]

from collections.abc import Container
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from vidinterp.annotations.label_store import LabelStore
from vidinterp.annotations.labels import FrameLabels, MaskLabels, read_labels, wrap_labels
from vidinterp.annotations.video_resolver import NoMatchingVideosError
from vidinterp.data.columns import is_in
from vidinterp.data.manifest import parse_manifest, relocate_videos
from vidinterp.data.tables import TableSource, get_source_name, read_table
from vidinterp.errors import InputError
from vidinterp.finterp.hierarchy import check_hierarchy_applies, read_hierarchy
from vidinterp.runs.base import Run
from vidinterp.runs.run import ScanRun, load_run, try_open_run
from vidinterp.utils.files import PathLike, resolve_path
from vidinterp.utils.log import logger

# The environment variable in which the server passes run directories and input paths to a page.
SERVE_VARIABLE = "VIDINTERP_SERVE"
SCAN_ANNOTATION_MESSAGE = "annotate needs an uncertainty run or a manifest, but got a scan."


class RunInputs:
    """The inputs of a run or of a parsed manifest. Each is read on first use.

    The keyword arguments `videos`, `labels`, `picks`, `truth` and `hierarchy` override what the run
    stores. A file that names none of the run's videos raises InputError. With `skip_unmatched` it
    is ignored instead, so that one set of files can serve several runs. `annotate` is the file in
    which edits are saved, and `annotation_path` its absolute path.
    """

    def __init__(
        self,
        source: Run | pd.DataFrame,
        *,
        skip_unmatched: bool = False,
        annotate: PathLike | None = None,
        **overrides: Any,
    ) -> None:
        self.annotation_path = None if annotate is None else resolve_path(annotate).absolute()
        self.run = source if isinstance(source, Run) else None
        self.overrides = {name: value for name, value in overrides.items() if value is not None}
        self._manifest = source.videos if isinstance(source, Run) else source
        self._skip_unmatched = skip_unmatched
        self._override_tables: dict[str, pd.DataFrame | None] = {}

    @cached_property
    def videos(self) -> pd.DataFrame:
        """The manifest, with the current paths."""
        try:
            if "videos" in self.overrides:
                return relocate_videos(self._manifest, self.overrides["videos"])
        except InputError:
            if not self._skip_unmatched:
                raise
        return self._manifest

    @cached_property
    def labels(self) -> pd.DataFrame | None:
        return self._resolve_table("labels")

    @cached_property
    def truth(self) -> pd.DataFrame | None:
        return self._resolve_table("truth")

    @cached_property
    def matching_truth(self) -> pd.DataFrame | None:
        """`truth`, unless exactly one of `truth` and `labels` is a masks table."""
        types = [type(wrap_labels(t)) for t in (self.labels, self.truth) if t is not None]
        if MaskLabels not in types or len(set(types)) == 1:
            return self.truth
        if self.is_overridden("truth") and types[0] is not FrameLabels:
            raise InputError("labels and truth must both be masks, or both be tracks of boxes.")
        return None

    @cached_property
    def picks(self) -> pd.DataFrame | None:
        """Stored picks apply only to the labels that they were selected for."""
        if self.is_overridden("labels") and not self.is_overridden("picks"):
            return None
        return self._resolve_table("picks")

    @cached_property
    def picks_labels(self) -> pd.DataFrame | None:
        """The labels that `picks` were selected for."""
        if self.is_overridden("labels") or self.is_overridden("picks"):
            return self.labels
        stored = self._load_stored("picks_labels")
        return self.labels if stored is None else stored

    @cached_property
    def hierarchy(self) -> pd.DataFrame | None:
        source = self.overrides.get("hierarchy", self._load_stored("hierarchy"))
        # A prefixes table has only the classes that occur in it.
        run = self.run
        classes = run.classes if isinstance(run, ScanRun) and run.has_logits else None
        try:
            table = None if source is None else read_hierarchy(source, classes)
            if table is not None and isinstance(run, ScanRun) and not run.has_logits:
                check_hierarchy_applies(table, run.classes)
        except InputError:  # Other classes can also look like misspellings or invalid indices.
            if not self._skip_unmatched or self.overrides.pop("hierarchy", None) is None:
                raise
            return self.hierarchy  # The stored one, if any.
        return table

    def is_overridden(self, name: str) -> bool:
        """Return whether "labels", "picks" or "truth" was passed, and applies to this run."""
        if name not in self._override_tables and name in self.overrides:
            self._override_tables[name] = self._read_override(name, self.overrides[name])
        return self._override_tables.get(name) is not None

    def _resolve_table(self, name: str) -> pd.DataFrame | None:
        return self._override_tables[name] if self.is_overridden(name) else self._load_stored(name)

    def _load_stored(self, name: str) -> pd.DataFrame | None:
        return self.run.load_table(name) if self.run else None

    def _read_override(self, name: str, source: TableSource) -> pd.DataFrame | None:
        if name == "picks":
            picks = _read_picks(source)
            has_match = is_in(picks["video"], self.videos["video"]).any()
            return picks if has_match or not self._skip_unmatched else None
        try:
            # This opens no video, and accepts a file that covers more videos than the run.
            table = read_labels(source, self.videos, dense=name == "truth").table
            if table.empty and not (isinstance(source, pd.DataFrame) and source.empty):
                raise NoMatchingVideosError(
                    f"{get_source_name(source)} has no row for any of these videos. "
                    f"Their ids look like {self.videos['video'].iloc[0]!r}."
                )
        except NoMatchingVideosError:
            if self._skip_unmatched:
                return None
            raise
        return table


def open_served_source(path: Path, option_names: Container[str]) -> Run | pd.DataFrame:
    """Open a run, or else a manifest if one of `option_names` gives it a dashboard."""
    if "annotate" not in option_names and "labels" not in option_names:
        return load_run(path)
    return try_open_run(path) or parse_manifest(path)


def validate_input_paths(source_paths: list[Path], **paths: Path | None) -> dict[str, str]:
    """Check the overrides in `paths` before any page opens, and return them as absolute paths."""
    files = {name: resolve_path(path) for name, path in paths.items() if path}
    sources = [open_served_source(resolve_path(path), files) for path in source_paths]
    manifests = [source.videos if isinstance(source, Run) else source for source in sources]
    for name, path in files.items():
        if name != "annotate" and not path.exists():
            raise InputError(f"--{name}: there is no {path}. Check the path.")
    if "videos" in files and manifests:
        relocate_videos(pd.concat(manifests, ignore_index=True), files["videos"])
    if "annotate" in files:
        editable = [s for s in sources if not isinstance(s, ScanRun)]
        if not editable:
            raise InputError(SCAN_ANNOTATION_MESSAGE)
        source = editable[0]
        LabelStore(files["annotate"], source.videos if isinstance(source, Run) else source)
    if "picks" in files:
        _read_picks(files["picks"])
    if "hierarchy" in files:
        _check_hierarchy(files["hierarchy"], sources)
    return {name: str(path.absolute()) for name, path in files.items()}


def _check_hierarchy(path: Path, sources: list[Run | pd.DataFrame]) -> None:
    """Raise if the hierarchy is invalid, or applies to none of the scans in `sources`."""
    read_hierarchy(path)
    scans = [source for source in sources if isinstance(source, ScanRun)]
    errors = []
    for scan in scans:
        try:
            _ = RunInputs(scan, hierarchy=path).hierarchy
        except InputError as error:
            errors.append((scan.path, error))
    if errors and len(errors) == len(scans):
        raise errors[0][1]
    for scan_path, cause in errors:
        logger.warning(f"--hierarchy does not apply to {scan_path}. {cause}")


def _read_picks(source: TableSource) -> pd.DataFrame:
    return read_table(source, ["video", "frame"], numeric=["score"], integer=["frame", "rank"])
