"""The types of the data that Python sends to the browser. The modules in js/ read these keys.

A `color` is a theme color name: accent, faint, blue, orange, green, red, purple or grey.
"""

from typing import Literal, NotRequired, TypedDict

type Numbers = list[float | None]  # JSON has no NaN
type SeriesStyle = Literal["line", "dashed", "area", "dots", "bars", "ticks", "bumps"]
type State = dict[str, object]  # a value that one function builds and only the browser reads


class Series(TypedDict, total=False):
    """Values along the timeline. "ticks" has no `y`; "bumps" centers the shape `y` at each `x`."""

    name: str
    color: str
    style: SeriesStyle
    x: list[int] | None  # frame indices; None for every frame
    y: Numbers
    text: list[str]  # the legend text of each value
    total: int | str  # the legend text of "ticks"
    shift: float  # the horizontal offset of "bars", in pixels


class Lane(TypedDict, total=False):
    """A row of the timeline, with its first series on top."""

    name: str
    series: list[Series]
    range: Numbers
    hint: str
    editable: bool  # A click calls the view's `toggle`.
    current: bool
    pending: bool


class Mark(TypedDict):
    """A frame that the navigation keys stop at. With a `name`, it is also a flag on the ruler."""

    frame: int
    name: str
    color: str


class Badge(TypedDict, total=False):
    text: str
    color: str
    pending: bool


class Bar(TypedDict):
    heading: NotRequired[str]  # a legend entry above the bar
    name: str
    value: float
    text: str
    color: str
    note: str


class Card(TypedDict, total=False):
    """The content of the panel beside the frame, up to the frame index `until`."""

    title: str
    subtitle: str
    bars: list[Bar]
    facts: list[tuple[str, str]]
    until: int | None
    badge: Badge | None
    text: str
    seen: list[int]  # the frame indices of the model's input


class Statistic(TypedDict, total=False):
    name: str
    text: str
    help: str
    ends: str  # the bounds of its interval
    places: Numbers  # in a forest plot: the value and bounds as fractions of the cell's width


class Curve(TypedDict, total=False):
    key: str  # A click on point i calls the view's `_on_point(key, i)`, unless this is empty.
    name: str
    color: str
    y: Numbers
    text: list[str]
    low: Numbers
    high: Numbers


class Summary(TypedDict, total=False):
    """The panel about the whole run, in display order."""

    verdict: str
    stats: list[Statistic]
    forest: State
    charts: list[State]
    hint: str
    keys: list[dict[str, str]]  # the `name` and `color` of each legend entry
    note: str
