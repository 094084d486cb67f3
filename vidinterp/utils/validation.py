"""Checks of parameter values, with one error message template.

Each check takes the value and the parameter's name, and raises InputError for an invalid value.
"""

__lazy_modules__ = ["psutil"]

import math
from collections.abc import Iterable
from decimal import Decimal
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Literal

import psutil

from vidinterp.errors import InputError

type Inclusive = Literal["both", "left", "right", "neither"]
# Upper limits by parameter name. They are checked before memory or time is spent.
MAX_VALUES = {
    "batch": 65_536,
    "epochs": 100_000,
    "frames": 4096,
    "lr": 1000,
    "rounds": 10_000,
    "seed": 2**63 - 1,
    "seeds": 1000,
    "size": 4096,
    "steps": 100_000_000,
    "stride": 10_000,
    "timeout": 1_000_000,
}
_FLOAT32_RGB_BYTES = 12
_MAX_LISTED = 20


def create_value_error(value: object, name: str, expected: str, hint: str = "") -> InputError:
    return InputError(f"{name} must be {expected}, got {value!r}. {hint}".rstrip())


def check_choice[T](value: T, name: str, choices: Iterable[object]) -> T:
    """Return `value` if it is one of `choices`. The error suggests the closest choice."""
    if value in (choices := list(choices)):
        return value
    matches = get_close_matches(str(value), map(str, choices), n=1)
    hint = f"Did you mean {matches[0]!r}?" if matches else ""
    listed = ", ".join(map(repr, choices[:_MAX_LISTED])) + ", ..." * (len(choices) > _MAX_LISTED)
    raise create_value_error(value, name, f"one of {listed}", hint)


def check_range(
    value: float, name: str, low: float, high: float = math.inf, *, inclusive: Inclusive = "both"
) -> float:
    """Return `value` if it is a number from `low` to `high`. NaN is in no range."""
    left = "[" if inclusive in ("both", "left") else "("
    right = "]" if inclusive in ("both", "right") else ")"
    if isinstance(value, Real) and (
        low < value < high or (value, left) == (low, "[") or (value, right) == (high, "]")
    ):
        return value
    raise create_value_error(value, name, f"a number in {left}{low:g}, {high:g}{right}")


def check_limit(value: float, name: str) -> None:
    """Check `value` against `MAX_VALUES[name]`, if that entry exists."""
    if name in MAX_VALUES and value > MAX_VALUES[name]:
        # Decimal formats integers that are too long for both str() and float().
        number = Decimal(int(value) if isinstance(value, Integral) else float(value))
        raise InputError(f"{name}={number:.20g} is over the limit of {MAX_VALUES[name]:,}.")


def check_positive_integer(value: object, name: str) -> int:
    """Return `value` as an int if it is an integer from 1 to its limit."""
    if not isinstance(value, Integral) or int(value) < 1:
        raise create_value_error(value, name, "a positive integer")
    check_limit(int(value), name)
    return int(value)


def check_seed(seed: object) -> int:
    """Return `seed` as an int if both torch and Parquet can represent it."""
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise create_value_error(seed, "seed", "a non-negative integer")
    check_limit(int(seed), "seed")
    return int(seed)


def check_learning_rate(lr: float | None) -> None:
    """Check that `lr` is a positive number, or None, which selects the default."""
    if lr is not None:
        check_limit(check_range(lr, "lr", 0, inclusive="right"), "lr")


def check_clip_memory(frame_count: int, size: tuple[int, int], batch: int = 1) -> None:
    """Check that `batch` float32 clips of `size` (height, width) fit in this machine's RAM."""
    height, width = size
    required_bytes = batch * frame_count * height * width * _FLOAT32_RGB_BYTES
    if required_bytes > (total_bytes := psutil.virtual_memory().total):
        raise InputError(
            f"batch={batch}, frames={frame_count} and size={height}×{width} need "
            f"{required_bytes / 1e9:,.0f} GB for the input alone, and this machine has "
            f"{total_bytes / 1e9:,.0f} GB of memory. Lower one of them."
        )
