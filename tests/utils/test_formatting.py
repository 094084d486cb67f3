import math
from pathlib import Path

import pytest

from vidinterp.utils.formatting import format_estimate, format_percent, get_short_names


@pytest.mark.parametrize(
    ("fraction", "options", "expected"),
    [
        (0.125, {}, "12.5%"),
        (0.3, {"trim": True}, "30%"),
        (1, {"decimals": 0, "trim": True}, "100%"),
        (0.005, {"decimals": 8, "trim": True}, "0.5%"),
        (-0.0001, {"signed": True, "unit": ""}, "+0.0"),
        (math.nan, {}, "–"),
        (None, {}, "–"),
    ],
)
def test_format_percent_applies_options(fraction, options, expected):
    assert format_percent(fraction, **options) == expected


def test_format_estimate_omits_missing_parts():
    assert format_estimate(0.87, 0.79, 0.922) == "87.0% (79.0 to 92.2)"
    assert format_estimate(0.04, -0.015, 0.095, is_difference=True) == "+4.0 (-1.5 to +9.5)"
    assert format_estimate(0.87) == "87.0%"
    assert format_estimate(math.nan, 0, 1) == "–"


def test_get_short_names_keeps_shortest_unique_suffix():
    paths = map(Path, ["/r/a/run", "/r/b/run", "/r/b/other", "/r/a/run"])
    assert list(get_short_names(paths)) == ["a/run", "b/run", "other"]
