"""Statistics over a study's seeds, from its `results`, `by_class` or `by_area`."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from vidinterp.errors import InputError
from vidinterp.labeling.studies.grid import PARAMETERS, Setting, get_parameter_name, read_grid
from vidinterp.stats import compute_t_margin
from vidinterp.utils.formatting import format_percent
from vidinterp.utils.validation import check_choice


class Contrast(NamedTuple):
    """The rows of settings that differ in only one parameter."""

    rows: pd.DataFrame
    parameter: str
    values: list[Any]  # The first is the baseline.
    fixed: dict[str, Any]  # the other parameters


def compute_means(table: pd.DataFrame, measures: str | Sequence[str]) -> pd.DataFrame:
    """Return `measure, mean, margin, seeds` by setting, budget, and class or area."""
    keys, measures = _get_group_columns(table), _parse_measures(table, measures)
    groups = table.melt(keys, measures, "measure").groupby([*keys, "measure"], sort=False)
    means = groups["value"].agg(mean="mean", margin="sem", seeds="count").reset_index()
    return means.assign(margin=compute_t_margin(means["margin"], means["seeds"]))


def compute_differences(
    table: pd.DataFrame, measures: str | Sequence[str], **baseline: Any
) -> pd.DataFrame:
    """Average each row minus the row that has the `baseline` values and is otherwise equal."""
    if not baseline or len(settings := read_grid(baseline, "baseline")) > 1:
        raise InputError('Pass one baseline, such as strategy="random" or sigma=0.')
    baseline = {name: getattr(settings[0], name) for name in map(get_parameter_name, baseline)}
    is_baseline = (table[list(baseline)] == pd.Series(baseline)).all(axis=1)
    if not is_baseline.any():
        raise InputError(f"The study has no setting with {baseline}. Use another baseline.")
    columns = [*_get_group_columns(table), "seed"]
    keys = [name for name in columns if get_parameter_name(name) not in baseline]
    if (table.loc[is_baseline, "budget"] == 1).all():
        keys.remove("budget")  # Full supervision is a baseline for every budget.
    measures = _parse_measures(table, measures)
    baseline_rows = table.loc[is_baseline, [*keys, *measures]]
    pairs = table[~is_baseline].merge(baseline_rows, on=keys, suffixes=("", "_baseline"))
    differences = {name: pairs[name] - pairs[f"{name}_baseline"] for name in measures}
    return compute_means(pairs.assign(**differences), measures)


def format_means(means: Iterable, margins: Iterable, *, signed: bool = False) -> list[str]:
    """Format each mean and margin in percentage points, as in "72.4 ± 0.6"."""
    return [
        format_percent(mean, signed=signed, unit="")
        + ("" if pd.isna(margin) else f" ± {format_percent(margin, unit='')}")
        for mean, margin in zip(means, margins, strict=True)
    ]


def find_contrast(
    table: pd.DataFrame, parameter: str, values: Collection[Any] | None = None
) -> Contrast | None:
    """Return the contrast that covers the most `values` of `parameter`, if one covers two.

    Ties go to the contrast with the most default parameters, and then the most rounds.
    """
    defaults = Setting()._asdict()
    if parameter == "carry":
        parameter, values = "method", ["flow" if v else "linear" for v in values or (False, True)]
    if values is None:
        values = sorted(table[parameter].unique(), key=lambda v: (v != defaults[parameter], v))
    others = [name for name in PARAMETERS if name != parameter]
    contrasts = []
    for key, rows in table[table[parameter].isin(values)].groupby(others, sort=False):
        covered = [value for value in values if value in set(rows[parameter].unique())]
        contrasts.append(Contrast(rows, parameter, covered, dict(zip(others, key, strict=True))))

    def compute_priority(contrast: Contrast) -> tuple[int, ...]:
        default_count = sum(contrast.fixed[n] == defaults[n] for n in others if n != "budgets")
        return len(contrast.values), default_count, contrast.rows["round"].max()

    return max((c for c in contrasts if len(c.values) > 1), key=compute_priority, default=None)


def _get_group_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in (*PARAMETERS, "carry", "budget", "label", "area") if name in table]


def _parse_measures(table: pd.DataFrame, measures: str | Sequence[str]) -> list[str]:
    names = [measures] if isinstance(measures, str) else measures
    choices = table.columns.difference([*_get_group_columns(table), "seed", "round"], sort=False)
    return [check_choice(name, "measure", choices) for name in names]
