"""Marking the correct and the optimal prefixes, under a named cost or the user's function."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vidinterp.errors import InputError
from vidinterp.finterp.hierarchy import map_classes_to_groups
from vidinterp.finterp.metrics import mark_optimal_instant
from vidinterp.finterp.prefix_table import PrefixTable, is_same_class
from vidinterp.finterp.pricing import COSTS, GRADIENT_FREE_COST, compute_log_price
from vidinterp.utils.validation import create_value_error

type CostFunction = Callable[[pd.DataFrame], ArrayLike]
type Cost = str | CostFunction

_NO_GRADIENTS_NOTE = "Gradient norms are missing, so the optimal instants use the cost time_only."


def price_prefixes(table: PrefixTable, cost: Cost | None = None) -> PrefixTable:
    """Add the columns `correct`, `log_price` and `optimal`. The default `cost` is the table's."""
    table, rows = resolve_cost(table, cost), table.rows
    correct, grad_norm = is_same_class(rows["label"], rows["predicted"]), rows["grad_norm"]
    if table.hierarchy is not None:
        indices, classes = pd.factorize(pd.concat([rows["label"], rows["predicted"]]))
        groups = classes.map(map_classes_to_groups(classes, table.hierarchy))
        label_group, predicted_group = pd.factorize(groups)[0][indices].reshape(2, -1)  # -1: none
        correct_by_group = ~correct & (label_group == predicted_group) & (label_group >= 0)
        grad_norm = grad_norm.mask(correct_by_group, (grad_norm + rows["grad_norm_predicted"]) / 2)
        correct = correct | correct_by_group
    rows = rows.assign(correct=correct)
    if callable(cost):
        values = _call_cost_function(cost, rows)
    else:
        entropy, p_label = table.get_array("entropy"), table.get_array("p_label")
        grad_norms = grad_norm.to_numpy().reshape(entropy.shape)
        values = compute_log_price(table.x, grad_norms, entropy, p_label, table.cost).ravel()
    optimal = mark_optimal_instant(values.reshape(-1, len(table.x))).ravel()
    return replace(table, rows=rows.assign(log_price=values, optimal=optimal))


def resolve_cost(table: PrefixTable, cost: Cost | None) -> PrefixTable:
    """Return `table` with the name of a valid `cost`, and a note if it stands in for the price."""
    cost = table.cost if cost is None else cost
    name = _get_function_name(cost) if callable(cost) else _check_cost_name(cost, table)
    notes = [_NO_GRADIENTS_NOTE] if name == table.cost == GRADIENT_FREE_COST else []
    return replace(table, cost=name, notes=(*table.notes, *notes))


def find_missing_gradients(table: PrefixTable) -> str | None:
    """Return a column that the costs with G need under the table's hierarchy, if it is empty."""
    columns = ["grad_norm"] if table.hierarchy is None else ["grad_norm", "grad_norm_predicted"]
    return next((column for column in columns if table.rows[column].isna().any()), None)


def _check_cost_name(cost: str, table: PrefixTable) -> str:
    if not isinstance(cost, str) or cost not in COSTS:
        expected = f"one of {', '.join(map(repr, COSTS))}, or a function"
        raise create_value_error(cost, "cost", expected)
    if cost != GRADIENT_FREE_COST and (column := find_missing_gradients(table)):
        reason = " with a hierarchy" * (column != "grad_norm")
        raise InputError(
            f"cost={cost!r}{reason} needs the column {column!r}, which {table.path or 'the table'} "
            f"lacks. Pass cost={GRADIENT_FREE_COST!r} (--cost), or scan with gradients."
        )
    return cost


def _get_function_name(function: CostFunction) -> str:
    """Return "custom" for an anonymous function, or one that has a built-in cost's name."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() and name not in COSTS else "custom"


def _call_cost_function(function: CostFunction, rows: pd.DataFrame) -> np.ndarray:
    """Return the cost of each of `rows`. A Series is aligned by its index, if that is theirs."""
    argument = rows.copy(deep=False)
    result = function(argument)
    if isinstance(result, pd.Series) and result.index.sort_values().equals(rows.index):
        result = result.sort_index()
    elif not argument.index.equals(rows.index):
        raise InputError(
            "cost must not reorder or drop rows in place. Work on a copy of the table."
        )
    expected = f"cost must return one number for each of the {len(rows):,} rows"
    try:
        values = np.asarray(result).astype(float, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(f"{expected}, got a {type(result).__name__} of other values.") from None
    if values.shape != (len(rows),):
        raise InputError(f"{expected}, got the shape {list(values.shape)}.")
    if (is_missing := np.isnan(values)).any():
        video, x = rows[["video", "x"]].iloc[is_missing.argmax()]
        hint = "There are no gradient norms." if rows["grad_norm"].isna().all() else ""
        raise InputError(
            f"{expected}, got NaN for {video!r} at x = {x:g}. "
            f"{hint or 'Return infinity for a prefix that must not be optimal.'}"
        )
    return values
