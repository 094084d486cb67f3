"""Reading a study directory. docs/reference/storage-formats.md describes its layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from vidinterp.errors import InputError
from vidinterp.labeling.studies.grid import PARAMETERS, format_budget
from vidinterp.labeling.studies.statistics import compute_differences, compute_means, format_means
from vidinterp.utils.files import PathLike, compute_short_hash, resolve_path
from vidinterp.utils.formatting import format_count
from vidinterp.utils.job_directory import JobDirectory
from vidinterp.utils.log import logger
from vidinterp.utils.parquet import read_parquet

MEASURES_VERSION = 2  # In version 1, mAP ranks a detection only under its top class.
_BOX_MEASURES = ["mask_iou", "frame_map@0.5", "video_map@0.5"]  # The first is the default.
_MASK_MEASURES = ["overall", "j", "f"]


@dataclass(frozen=True)
class StudyDirectory(JobDirectory):
    """The paths in a study. Each key is a hash of the inputs of a selection or a training."""

    kind: str = "study"

    def get_table_path(self, name: Literal["rounds", "videos"]) -> Path:
        return self.path / f"{name}.parquet"

    def read_rounds(self, truth: str) -> pd.DataFrame | None:
        """Read the rounds with both `method` and `carry`. Earlier releases stored only `carry`."""
        if (rounds := read_parquet(self.get_table_path("rounds"))) is None:
            return None
        if "method" in rounds:
            rounds["carry"] = (rounds["method"] == "flow") & (truth == "boxes")
        else:
            is_flow = rounds["carry"] | (truth == "masks")
            rounds["method"] = is_flow.map({True: "flow", False: "linear"})
            rounds["weight"] = "gaussian"
        return rounds[list(dict.fromkeys([*PARAMETERS, "carry", *rounds.columns]))]

    def get_picks_path(self, key: str) -> Path:
        return self.path / "picks" / f"{key}.parquet"

    def get_model_directory(self, model_key: str) -> Path:
        return self.path / "models" / model_key

    def get_evaluation_path(self, model_key: str, version: int = MEASURES_VERSION) -> Path:
        suffix = "" if version == 1 else f"-{version}"
        return self.get_model_directory(model_key) / f"evaluation{suffix}.parquet"

    def list_outdated_models(self) -> list[str]:
        """Return the keys of the detectors that have only version 1 of the measures."""
        keys = sorted(path.parent.name for path in self.path.glob("models/*/evaluation.parquet"))
        return [key for key in keys if not self.get_evaluation_path(key).exists()]

    def get_measures_version(self) -> int:
        """Return the latest version of the measures that every evaluated detector has."""
        return 1 if self.list_outdated_models() else MEASURES_VERSION

    def get_run_directory(self, model_key: str, tau: float) -> Path:
        return self.path / "runs" / compute_short_hash(model_key, float(tau))


class Study:
    """The finished rounds of a study. Each table has the setting, `seed`, `round` and `budget`.

    `measures_version` is 1 if all rounds have the top-class mAP of release 0.1.0, and otherwise 2.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = resolve_path(path).absolute()
        self.directory = StudyDirectory(self.path)
        header = self.directory.read_header()
        self.settings: dict[str, Any] = header["settings"]
        self.info: dict[str, Any] = header["info"]
        self.truth: str = self.info["truth"]
        self.measures_version = self.directory.get_measures_version()
        self._main_measures = _BOX_MEASURES if self.truth == "boxes" else _MASK_MEASURES
        rounds = self.directory.read_rounds(self.truth)
        if rounds is None or rounds["model"].isna().all():
            raise InputError(f"{path} has no finished round. Run the same study again.")
        if self.measures_version == 1 and self.truth == "boxes":
            logger.info(
                f"{path} has the measures of release 0.1.0, in which mAP ranks a box only under "
                "its top class. Compare them with frame_map_top_class and video_map_top_class."
            )
        self.videos = _read_required_table(self.directory.get_table_path("videos"))
        self.pending = int(rounds["model"].isna().sum())
        self.rounds = rounds.dropna(subset="model", ignore_index=True).astype({"labels": int})

    @property
    def results(self) -> pd.DataFrame:
        """A row per round, with its number of `labels` and the measures of `evaluate`."""
        table = self._evaluations
        return table[table["label"].isna() & table["area"].isna()].drop(columns=["label", "area"])

    @property
    def by_class(self) -> pd.DataFrame:
        """The `results` for each `label`."""
        return self._evaluations.dropna(subset="label").drop(columns="area")

    @property
    def by_area(self) -> pd.DataFrame:
        """The `results` for each `area`."""
        return self._evaluations.dropna(subset="area").drop(columns="label")

    @cached_property
    def picks(self) -> pd.DataFrame:
        """The frames that each round added, with the columns of `select`."""
        return self._join_tables("picks", self.directory.get_picks_path)

    @property
    def summary(self) -> pd.DataFrame:
        """The formatted main measures, and each setting's paired gain over the first setting."""
        table, gain = self.means(), "iou_gain" if self.truth == "boxes" else "gain"
        for measure in self._main_measures:
            means = self.means(measure)
            table[measure] = format_means(means["mean"], means["margin"])
        gains = self.differences(**self.rounds.iloc[0][PARAMETERS].to_dict())
        gains[gain] = pd.array(format_means(gains["mean"], gains["margin"], signed=True), "str")
        table = table.merge(gains[[*PARAMETERS, "budget", gain]], how="left")
        constant_parameters = [name for name in PARAMETERS if table[name].nunique() == 1]
        if set(table["method"]) != {"linear", "flow"}:  # Only then does `carry` name the setting.
            constant_parameters.append("carry")
        table["budget"] = table["budget"].map(format_budget)
        return table.drop(columns=[*constant_parameters, "measure", "mean", "margin"])

    def means(self, measures: str | Sequence[str] = ()) -> pd.DataFrame:
        """Average the results of each setting and budget over seeds.

        Args:
            measures: Columns of `results`. The default is `mask_iou`, or `overall` for masks.

        Returns:
            `measure, mean, margin, seeds`, where `mean` ± `margin` is Student's 95% interval.
        """
        return compute_means(self.results, measures or self._main_measures[0])

    def differences(self, measures: str | Sequence[str] = (), **baseline: Any) -> pd.DataFrame:
        """Average each setting's difference from its baseline, paired by seed.

        Args:
            measures: As in `means`.
            **baseline: Values such as `strategy="random"`. The other parameters are matched.

        Returns:
            The columns of `means`.
        """
        return compute_differences(self.results, measures or self._main_measures[0], **baseline)

    @cached_property
    def _evaluations(self) -> pd.DataFrame:
        get_path = partial(self.directory.get_evaluation_path, version=self.measures_version)
        return self._join_tables("model", get_path)

    def _join_tables(self, column: str, get_path: Callable[[str], Path]) -> pd.DataFrame:
        """Join each round to the table that is stored under its key in `column`."""
        tables = {key: _read_required_table(get_path(key)) for key in self.rounds[column].unique()}
        rows = pd.concat(tables, names=[column]).reset_index(column)
        return self.rounds.merge(rows, on=column).drop(columns=["picks", "model"])

    def __repr__(self) -> str:
        settings = format_count(len(self.rounds.drop_duplicates(PARAMETERS)), "setting")
        seeds = format_count(self.rounds["seed"].nunique(), "seed")
        pending = f", {format_count(self.pending, 'round')} to do" if self.pending else ""
        return f"Study({str(self.path)!r}, {settings}, {seeds}{pending})"


def open_study(path: PathLike | Study) -> Study:
    """Open the results of a study. This needs neither the videos nor torch.

    Args:
        path: The `out` directory of `study`.

    Returns:
        The rounds that have finished.

    Raises:
        InputError: If `path` is not a study, is damaged, or has no finished round.

    Example:
        >>> vi.open_study("runs/study").differences("mask_iou", strategy="random")
    """
    if isinstance(path, Study):
        return path
    if (study := Study(path)).pending:
        count = format_count(study.pending, "round")
        logger.warning(f"{path} has {count} to do. Run the same study again to resume it.")
    return study


def _read_required_table(path: Path) -> pd.DataFrame:
    if (table := read_parquet(path)) is None:
        raise InputError(f"{path} is missing. Run the same study again to restore it.")
    return table
