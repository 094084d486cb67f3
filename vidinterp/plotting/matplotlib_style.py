"""The style of printed figures: rcParams, fonts, literal text, and export."""

import io
from contextlib import suppress
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.text import Text

from vidinterp.plotting import style
from vidinterp.plotting.tables import LATEX_ESCAPES

_RC_PARAMS: dict[Any, Any] = {
    "font.size": 8,
    "figure.titlesize": "large",
    **dict.fromkeys(["axes.titlesize", "axes.labelsize"], "medium"),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 7),
    "axes.edgecolor": style.MUTED_COLOR,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": style.GRID_COLOR,
    "lines.linewidth": 1.1,
    "lines.markersize": 5,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "text.parse_math": False,  # Names may contain dollar signs.
    "text.usetex": False,
    "savefig.bbox": "standard",  # "tight" would change the width.
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3 fonts.
}
# The decorator for every function that builds or writes a figure in the package's own style.
apply_style = matplotlib.rc_context(_RC_PARAMS)


@apply_style
def export_figure(figure: Figure, file_format: str) -> bytes:
    """Return the content of `figure` as a file of `file_format`, such as "pdf"."""
    add_fallback_fonts(figure)
    figure.savefig(buffer := io.BytesIO(), format=file_format, dpi=300)
    # Layout is half the cost of drawing, and an export to another format can reuse this one.
    figure.set_layout_engine("none")
    return buffer.getvalue()


def escape_text(text: str) -> str:
    """Escape the characters that matplotlib would parse as LaTeX under the current rcParams."""
    if matplotlib.rcParams["text.usetex"]:
        return "\n".join(line.translate(LATEX_ESCAPES) for line in text.split("\n"))
    return text.replace("$", r"\$") if matplotlib.rcParams["text.parse_math"] else text


def add_fallback_fonts(artist: Artist) -> None:
    """Give each text in `artist` installed fonts for the characters that its own font lacks."""
    for text in artist.findobj(Text):
        if text.get_text().isascii():
            continue
        missing = {ord(character) for character in text.get_text() if character.isprintable()}
        missing -= _get_font_codepoints(font_manager.findfont(text.get_fontproperties()))
        for path in (
            [font_manager.findfont("DejaVu Sans"), *_list_system_fonts()] if missing else ()
        ):
            if missing and missing & _get_font_codepoints(path):
                missing -= _get_font_codepoints(path)
                font_manager.fontManager.addfont(path)  # It may be newer than the font cache.
                text.set_fontfamily(
                    [*text.get_fontfamily(), font_manager.get_font(path).family_name]
                )


@cache
def _list_system_fonts() -> list[str]:
    paths = font_manager.findSystemFonts()
    return sorted(paths, key=lambda path: ("Sans" not in path, "Regular" not in path, path))


@cache
def _get_font_codepoints(path: str) -> set[int]:
    """Return the characters of a font, or none for a damaged or bitmap font."""
    with suppress(OSError, RuntimeError):
        if (font := font_manager.get_font(path)).scalable:
            return set(font.get_charmap())
    return set()
