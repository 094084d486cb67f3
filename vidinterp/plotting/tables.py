"""Formatting tables as rounded text, HTML and LaTeX."""

import re
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

import pandas as pd

_MISSING = "–"
_NUMERIC_CELL = re.compile(rf"[-+]?[0-9][0-9,.]*(e[-+][0-9]+)?%?( [±(].*)?|{_MISSING}")
LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    # A row that starts with [ or * would be read as an option of the rule or line break before it.
    | {character: "{" + character + "}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # Unescaped, !` is a ligature, and " is an accent under babel.
    | {"`": r"\textasciigrave{}", '"': r'{\string"}'}
    | {"σ": r"$\sigma$", "λ": r"$\lambda$", "τ": r"$\tau$", "±": r"$\pm$", "×": r"$\times$"}
    | {"−": "$-$", "≥": r"$\geq$", "≤": r"$\leq$", "∞": r"$\infty$"}
    | dict.fromkeys(map(chr, [*range(32), *range(127, 160)]), " ")
)


class FormattedTable(NamedTuple):
    """A table in two forms: `numbers` for the CSV file, and `text` for display."""

    numbers: pd.DataFrame  # unrounded, and in fractions
    text: pd.DataFrame


def format_cells(table: pd.DataFrame, percent: Iterable[str] = ()) -> pd.DataFrame:
    """Convert `table` to text, with the fractions in the columns `percent` as percentages."""
    percent_columns = set(percent)
    text = {
        str(name): [_format_cell(value, name in percent_columns) for value in column]
        for name, column in table.items()
    }
    return pd.DataFrame(text, dtype="str")


def render_html(cells: pd.DataFrame) -> str:
    """Render the result of `format_cells` as an HTML table."""

    def render_row(tag: str, texts: Iterable[str]) -> str:
        pairs = zip(alignments, map(escape, texts), strict=True)
        return "".join(f'<{tag} style="text-align:{side}">{text}</{tag}>' for side, text in pairs)

    alignments = _get_alignments(cells)
    body = "".join(f"<tr>{render_row('td', texts)}</tr>" for texts in cells.to_numpy())
    head = f"<thead><tr>{render_row('th', cells.columns)}</tr></thead>"
    return f"<table>{head}<tbody>{body}</tbody></table>"


def render_latex(cells: pd.DataFrame, caption: str) -> str:
    """Render the result of `format_cells` as a `tabular`, with `caption` as a comment above it."""

    def render_row(texts: Iterable[str]) -> str:
        escaped = (text.translate(LATEX_ESCAPES) for text in texts)
        # Two hyphens in a video's id must not become a dash.
        return " & ".join(re.sub("-(?=-)", "-{}", text) for text in escaped) + r" \\"

    column_spec = "".join(alignment[0] for alignment in _get_alignments(cells))
    lines = [f"% {caption.translate(LATEX_ESCAPES)}", r"% Needs \usepackage{booktabs}."]
    lines += [rf"\begin{{tabular}}{{{column_spec}}}", r"\toprule", render_row(cells.columns)]
    lines += [r"\midrule", *map(render_row, cells.to_numpy()), r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(lines)


def _format_cell(value: object, is_percent: bool) -> str:
    if pd.isna(value):
        return _MISSING
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if not pd.api.types.is_number(value):
        return str(value)
    if is_percent:
        return f"{value:.1%}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"  # type: ignore[arg-type]


def _get_alignments(cells: pd.DataFrame) -> list[str]:
    """Return "right" for each numeric column, and "left" for the others."""
    return ["right" if all(map(_NUMERIC_CELL.fullmatch, c)) else "left" for _, c in cells.items()]
