"""Colors and markers that both renderers use."""

import colorsys

# The Okabe-Ito palette, which is safe for color blindness, without yellow and with gray for black.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1f2933", "#616e7c", "#e4e7eb"
DASHED_BRIGHTNESS = 0.45  # of a dashed curve's color, relative to that of its solid curve
_MARKERS = (("circle", "o"), ("square", "s"), ("diamond", "D"), ("triangle-up", "^"), ("x", "X"))
_GOLDEN_RATIO = 1.618034  # Its multiples spread hues evenly, however many there are.


def get_color(style_index: int, brightness: float = 1) -> str:
    """Return a color of `PALETTE`, or beyond its end a generated color that does not repeat."""
    if style_index < len(PALETTE):
        rgb = [channel / 255 for channel in bytes.fromhex(PALETTE[style_index][1:])]
    else:
        rgb = [*colorsys.hsv_to_rgb((style_index * _GOLDEN_RATIO + 0.45) % 1, 0.7, 0.7)]
    return "#" + bytes(round(255 * channel * brightness) for channel in rgb).hex()


def get_marker(style_index: int) -> tuple[str, str]:
    """Return the plotly and matplotlib names of a marker, which identifies a series in print."""
    return _MARKERS[style_index % len(_MARKERS)]
