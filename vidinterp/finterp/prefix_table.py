"""The prefixes table: parsing, validation, and access as [videos, steps] arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from vidinterp.data.class_lists import normalize_class_name
from vidinterp.data.columns import parse_boolean_column, validate_rows
from vidinterp.data.tables import TableSource, get_source_name, read_table
from vidinterp.errors import InputError
from vidinterp.finterp.hierarchy import Hierarchy, check_hierarchy_applies, read_hierarchy
from vidinterp.finterp.label_ranks import add_label_ranks
from vidinterp.finterp.metrics import Metric
from vidinterp.finterp.pricing import DEFAULT_COST, GRADIENT_FREE_COST
from vidinterp.finterp.splits import list_splits
from vidinterp.runs.base import Run
from vidinterp.runs.run import ScanRun, open_scan
from vidinterp.runs.training_marks import UNASSIGNED_SPLIT
from vidinterp.utils.files import resolve_path

PREDICTION_COLUMNS = ("video", "x", "predicted", "p_predicted")  # These need no label.
_PRICING_COLUMNS = (*PREDICTION_COLUMNS, "label", "p_label", "entropy")
_PROBABILITY_COLUMNS = ["p_label", "p_predicted"]
_GRADIENT_COLUMNS = ["grad_norm", "grad_norm_predicted"]
_TOLERANCE = 1e-6


@dataclass(frozen=True, repr=False, eq=False)
class PrefixTable:
    """A validated prefixes table, in which every video has a row for each x.

    Attributes:
        rows: The rows, by video and then by x.
        x: The observed fraction of the video, [steps], increasing to 1.
        run: The scan that the rows come from, if any.
        path: The scan's directory or the table's file, if any.
        hierarchy: The table `label, group`, if a hierarchy applies.
        notes: Which videos were left out, and other caveats about the metrics.
        cost: The name of what the optimal instants minimize. Before pricing, it is the default.
    """

    rows: pd.DataFrame
    x: np.ndarray
    run: ScanRun | None = None
    path: Path | None = None
    hierarchy: pd.DataFrame | None = None
    notes: tuple[str, ...] = ()
    cost: str = DEFAULT_COST

    @property
    def video_count(self) -> int:
        """The number of videos."""
        return len(self.rows) // len(self.x)

    @property
    def final_rows(self) -> pd.DataFrame:
        """Each video's row at x = 1."""
        return self.rows.iloc[len(self.x) - 1 :: len(self.x)].reset_index(drop=True)

    @property
    def split(self) -> str | None:
        """The videos' split, if they all have the same one."""
        splits = list_splits(self.final_rows)
        return splits[0] if len(splits) == 1 else None

    @property
    def is_agreement(self) -> bool:
        """Whether no video has a label, so that `label` is the prediction at x = 1."""
        return not self.rows["labelled"].any()

    @property
    def has_gradients(self) -> bool:
        """Whether `grad_norm` has values. Without them, the default `cost` is "time_only"."""
        return bool(self.rows["grad_norm"].notna().any())

    @property
    def has_label_ranks(self) -> bool:
        """Whether every row has a `label_rank`, which top-5 accuracy needs."""
        return "label_rank" in self.rows and bool(self.rows["label_rank"].notna().all())

    def add_cost_column(self, results: pd.DataFrame) -> pd.DataFrame:
        """Return `results` with the column `cost`, unless the cost is the full price."""
        return results if self.cost == DEFAULT_COST else results.assign(cost=self.cost)

    def get_array(self, column: str) -> np.ndarray:
        """Return `column` as an array [videos, steps].

        Args:
            column: A column of the prefixes table.
        """
        return self.rows[column].to_numpy().reshape(-1, len(self.x))

    def replace_rows(self, rows: pd.DataFrame) -> Self:
        """Return a copy with `rows`, which must hold whole videos in order."""
        return replace(self, rows=rows.reset_index(drop=True))

    def drop_unlabeled(self) -> Self:
        """Return the videos that the metrics count: those with a label, or all if none has one."""
        is_counted = self.rows["labelled"] | self.is_agreement
        return self if is_counted.all() else self.replace_rows(self.rows[is_counted])


class RunMetrics(dict[str, Metric]):
    """A dict of one run's metrics, for the plotting and tabulating functions.

    Args:
        table: The videos that the metrics were computed on.
        **metrics: Each is a `Metric`, an `Estimate` or a plain array.
    """

    def __init__(self, table: PrefixTable, **metrics: Metric) -> None:
        super().__init__(metrics)
        self.table = table

    def estimate(self, name: str) -> np.ndarray:
        """Return the metric `name` and its bounds, [3] or [3, steps]. An array has NaN bounds."""
        metric = self[name]
        values = np.array(metric.estimate() if isinstance(metric, Metric) else metric, float)
        has_bounds = isinstance(metric, Metric | tuple)
        return values if has_bounds else np.array([values, values * np.nan, values * np.nan])


class Predictions(NamedTuple):
    """The input of a stopping rule, in which a video may end at any step."""

    videos: pd.Index
    classes: pd.Index
    predicted: np.ndarray  # [videos, steps]: an index into `classes`, or -1 if not yet observed.
    p: np.ndarray  # [videos, steps]: the predicted class's probability, or NaN.


def read_prefix_table(
    source: Run | TableSource,
    hierarchy: Hierarchy | None = None,
    required: Sequence[str] = _PRICING_COLUMNS,
) -> PrefixTable:
    """Parse a scan or a table. Videos keep the order of their first rows."""
    source, run = open_prefixes(source)
    is_priced = required == _PRICING_COLUMNS
    source = add_label_ranks(run) if run and is_priced else source
    rows, name = _read_rows(source, required), get_source_name(source)
    if is_priced:
        rows = rows.assign(**{column: np.nan for column in _GRADIENT_COLUMNS if column not in rows})
        for column in _GRADIENT_COLUMNS[: 1 if hierarchy is None else 2]:
            problem = f"{column} is {{}}, but must be finite in every row, or empty in every row."
            is_invalid = ~np.isfinite(rows[column]) & rows[column].notna().any()
            validate_rows(is_invalid, name, problem, rows[column])
    x = np.sort(rows["x"].round(6).unique())
    if x[-1] != 1:
        raise InputError(f"{name} stops at x = {x[-1]:g}. Add each video's row at x = 1.")
    order = _locate_rows(rows, name, x).ravel()
    rows = rows.iloc[order] if (np.diff(order) < 0).any() else rows
    rows["labelled"] = parse_boolean_column(rows, "labelled", name)
    if "trained_on" in rows:  # An empty cell, as in concatenated tables, means false.
        is_trained_on = parse_boolean_column(rows, "trained_on", name)
        rows["trained_on"] = is_trained_on & rows["trained_on"].notna()
    for column in rows.columns.intersection(["label", "split", "labelled", "trained_on"]):
        ids = encode_names(rows[column]).reshape(-1, len(x))
        differs = pd.Series((ids != ids[:, :1]).ravel(), rows.index)
        problem = f"{column} differs from other rows of video {{}}."
        validate_rows(differs, name, problem, rows["video"])
    if "split" in rows:
        rows["split"] = rows["split"].fillna(UNASSIGNED_SPLIT)

    classes = run.classes if run and run.has_logits else None  # A table has only some of them.
    groups = None if hierarchy is None else read_hierarchy(hierarchy, classes)
    if groups is not None and classes is None:
        check_hierarchy_applies(groups, [*rows["label"].unique(), *rows["predicted"].unique()])
    path = run.path.resolve() if run else source.resolve() if isinstance(source, Path) else None
    x = rows["x"].to_numpy()[: len(x)]
    table = PrefixTable(rows.reset_index(drop=True), x, run, path, groups)
    return (
        table if not is_priced or table.has_gradients else replace(table, cost=GRADIENT_FREE_COST)
    )


def open_prefixes(source: Run | TableSource) -> tuple[TableSource, ScanRun | None]:
    """Return a table or its file with None, or a scan's table with the scan."""
    if isinstance(source, str | Path) and resolve_path(source).is_file():
        return resolve_path(source), None
    if isinstance(source, pd.DataFrame):
        return source, None
    run = open_scan(source)
    if run.prefixes.empty:
        raise InputError(f"{run.path} has no results. Scan again, and see why videos are skipped.")
    return run.prefixes, run


def read_predictions(source: Any, x: np.ndarray, classes: list[str] | None) -> Predictions:
    """Read a prefixes table, or logits."""
    if not isinstance(source, pd.DataFrame | Path):
        return _convert_logits(source, len(x), classes)
    rows, name = _read_rows(source, PREDICTION_COLUMNS), get_source_name(source)
    if classes:
        is_unknown = ~rows["predicted"].isin(classes)
        validate_rows(is_unknown, name, "{} is none of this rule's classes.", rows["predicted"])
    indices = _locate_rows(rows, name, x, allow_partial=True)
    class_indices, class_names = pd.factorize(rows["predicted"])
    predicted = np.where(indices < 0, -1, class_indices[indices])
    p = np.where(indices < 0, np.nan, rows["p_predicted"].to_numpy()[indices])
    return Predictions(pd.Index(rows["video"].iloc[indices[:, 0]]), class_names, predicted, p)


def _convert_logits(logits: Any, max_steps: int, classes: list[str] | None) -> Predictions:
    """Number the videos from 0, and also the classes if `classes` is None."""
    expected = f"logits [videos, up to {max_steps} steps, {len(classes or ()) or 'any'} classes]"
    logits = logits.detach().cpu().double() if hasattr(logits, "detach") else logits
    try:
        z = np.asarray(logits, float)
        z = z[None] if z.ndim == 2 else z
        video_count, steps, class_count = z.shape
    except (TypeError, ValueError):
        raise InputError(f"Pass a scan, a prefixes table, {expected}, or one video's.") from None
    if steps > max_steps or (classes and class_count != len(classes)):
        raise InputError(f"This rule takes {expected}, got {list(z.shape)}.")
    predicted, p = np.full((video_count, max_steps), -1), np.full((video_count, max_steps), np.nan)
    predicted[:, :steps], p[:, :steps] = z.argmax(axis=2), softmax(z, axis=2).max(axis=2)
    if np.isnan(p[:, :steps]).any():
        raise InputError("The logits contain NaN or infinity. Pass only the observed prefixes.")
    if z.size and z.min() >= 0 and np.allclose(z.sum(axis=2), 1, atol=1e-3):
        raise InputError("These are probabilities, not logits. Pass their logarithm.")
    class_names = pd.Index(classes or range(class_count))
    return Predictions(pd.RangeIndex(video_count), class_names, predicted, p)


def _read_rows(source: TableSource, required: Sequence[str]) -> pd.DataFrame:
    """Read the rows in their original order, and check the range of each number."""
    name, numeric = get_source_name(source), ["x", "entropy", *_PROBABILITY_COLUMNS]
    numeric += [*_GRADIENT_COLUMNS, "label_rank"]
    rows = read_table(source, required, numeric, ["last_frame"], {"labelled": ["labeled"]})
    if rows.empty:
        raise InputError(f"{name} has no rows. Pass at least one prefix.")
    for column in rows.columns.intersection(numeric):
        values = rows[column]
        is_invalid, expected = values < 0, "non-negative"
        if column == "x":
            is_invalid, expected = (values <= 0) | (values > 1 + _TOLERANCE), "a fraction in (0, 1]"
        elif column == "label_rank":
            is_invalid, expected = values < 1, "a rank that counts from 1"
        elif column in _PROBABILITY_COLUMNS:
            is_invalid, expected = is_invalid | (values > 1 + _TOLERANCE), "a probability in [0, 1]"
        validate_rows(is_invalid, name, f"{column} is {{}}, but must be {expected}.", values)
    return rows


def _locate_rows(
    rows: pd.DataFrame, name: str, x: np.ndarray, allow_partial: bool = False
) -> np.ndarray:
    """Return each prefix's row index, [videos, steps]. With `allow_partial`, trailing -1s occur."""
    video_index, videos = pd.factorize(rows["video"])
    x_index, distinct_x = pd.factorize(rows["x"])
    # A spreadsheet may have saved a third as 0.333.
    step = pd.Index(x).get_indexer(distinct_x, "nearest", tolerance=1e-3)[x_index]
    problem = f"x is {{}}, which is none of the {len(x)} steps expected."
    validate_rows(pd.Series(step < 0, rows.index), name, problem, rows["x"])
    indices = np.full((len(videos), len(x)), -1)
    indices[video_index, step] = np.arange(len(rows))
    present = indices >= 0
    if present.sum() < len(rows):
        is_duplicate = pd.Series(video_index * len(x) + step, rows.index).duplicated()
        problem = "video {} has this x already. Delete one row."
        validate_rows(is_duplicate, name, problem, rows["video"])
    if len(gaps := np.argwhere(present[:, :-1] < present[:, 1:] if allow_partial else ~present)):
        raise InputError(
            f"{name}: video {videos[gaps[0, 0]]!r} has no row for x = {x[gaps[0, 1]]:g}. "
            "Every video needs the same steps: add the row, or remove the video."
        )
    return indices


def encode_names(names: pd.Series) -> np.ndarray:
    """Return an integer for each of `names`, equal for different spellings of one name."""
    indices, distinct = pd.factorize(names, use_na_sentinel=False)
    keys = pd.Series([normalize_class_name(str(name)) for name in distinct])
    return pd.factorize(keys)[0][indices]


def is_same_class(first: pd.Series, second: pd.Series) -> np.ndarray:
    """Compare two columns of class names, ignoring their spelling."""
    return np.equal(*encode_names(pd.concat([first, second])).reshape(2, -1))
