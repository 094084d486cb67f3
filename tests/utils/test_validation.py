import math

import numpy as np
import pytest

from vidinterp.errors import InputError
from vidinterp.utils.validation import check_choice, check_positive_integer, check_range


@pytest.mark.parametrize(
    ("inclusive", "expected"),
    [("both", [0, 0.5, 1]), ("left", [0, 0.5]), ("right", [0.5, 1]), ("neither", [0.5])],
)
def test_check_range_accepts_only_values_in_interval(inclusive, expected):
    for value in (-0.1, 0, np.float32(0.5), 1, 1.1, math.nan, "0.5", None):
        if value in expected:
            assert check_range(value, "lam", 0, 1, inclusive=inclusive) == value
        else:
            with pytest.raises(InputError, match=rf"lam must be .*0, 1.*, got {value!r}"):
                check_range(value, "lam", 0, 1, inclusive=inclusive)


def test_check_choice_suggests_closest_choice():
    assert check_choice("sgd", "optimizer", {"sgd": 1, "adamw": 2}) == "sgd"
    with pytest.raises(InputError, match=r"optimizer .*'sgd', 'adamw', got 'adam'.*'adamw'\?"):
        check_choice("adam", "optimizer", {"sgd": 1, "adamw": 2})
    with pytest.raises(InputError, match=r"got \[3\]\.$"):
        check_choice([3], "optimizer", {"sgd": 1})
    with pytest.raises(InputError, match=r"18, 19, \.\.\., got -1"):
        check_choice(-1, "label", range(700))


def test_check_positive_integer_returns_python_int():
    assert type(check_positive_integer(np.int64(3), "batch")) is int


@pytest.mark.parametrize("value", [0, -1, 2.0, "2", None, 65_537])
def test_check_positive_integer_raises_on_invalid_value(value):
    with pytest.raises(InputError, match=f"batch.*{value!r}"):
        check_positive_integer(value, "batch")
