"""What every notebook uses: finding its inputs, and displaying and saving its results."""

__lazy_modules__ = ["vidinterp.plotting.matplotlib_style", "vidinterp.plotting.plotly_renderer"]

import base64
import html
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from IPython.display import display

from vidinterp.data.tables import read_table, write_table
from vidinterp.errors import InputError
from vidinterp.plotting.matplotlib_style import export_figure
from vidinterp.plotting.plotly_renderer import Plot
from vidinterp.plotting.tables import FormattedTable, format_cells, render_html, render_latex
from vidinterp.utils.files import PathLike, atomic_write, get_resource_directory, resolve_path
from vidinterp.utils.formatting import format_estimate_columns, get_short_names, shorten_paths
from vidinterp.utils.validation import check_choice, create_value_error

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Page", "find", "published", "shorten_paths"]

_SCREEN_DPI = 140  # Printed text of 8 points is then as large as the page's.
_TEXT_COLUMNS = {"area", "budgets", "dataset", "hierarchy", "label", "method", "model"}
_TEXT_COLUMNS |= {"pretraining", "split", "strategy"}


def find(folders: PathLike | Sequence[PathLike]) -> dict[str, Path]:
    """Return absolute paths, each under the shortest ending that is unique.

    Args:
        folders: One path or several. A missing one raises `InputError`.
    """
    paths = []
    for directory in folders if isinstance(folders, list | tuple) else [folders]:
        path = _parse_path(directory)
        is_demo = path.parts[:1] == ("demo",)
        # Jupyter starts in notebooks/, and the demo writes to the root of the checkout.
        path = ".." / path if is_demo and not path.exists() else path
        if not path.exists():
            hint = "Run `vidinterp demo` first, or set another." if is_demo else "Check the path."
            raise InputError(f"There is no {directory}. {hint}")
        paths.append(path.resolve())
    return get_short_names(paths)


def published(name: str) -> pd.DataFrame:
    """Return one of the papers' tables. Wherever its numbers are shown, mark them as the paper's.

    Args:
        name: A file in `data_manifests/published`, without `.csv`.
    """
    table = read_table(get_resource_directory("data_manifests") / "published" / f"{name}.csv")
    numeric = [column for column in table if column not in _TEXT_COLUMNS]
    return read_table(table, numeric=numeric).reset_index(drop=True)


class Page:
    """Displays a notebook's results, and marks them for the report.

    Args:
        out: A directory in whose `figures/` and `tables/` the results are also saved.
        paper_rows: Whether the LaTeX tables include the papers' own rows and columns. The page
            and the CSV files always do.
    """

    def __init__(self, out: PathLike | None = None, paper_rows: bool = False) -> None:
        self.paper_rows = check_choice(paper_rows, "paper_rows", [True, False])
        self.out = None if out is None else _parse_path(out)

    def figure(self, name: str, figure: "Plot | Figure", caption: str) -> None:
        """Display a figure, and save it as PDF and PNG.

        Args:
            name: The file name, without an extension.
            figure: A figure from vidinterp, or a matplotlib figure.
            caption: The text below the figure. The figure's own `caption` follows it.
        """
        rendered = figure.render_for_print() if isinstance(figure, Plot) else figure
        export = cache(partial(export_figure, rendered))
        files = {f"figures/{_check_file_name(name)}.{kind}": kind for kind in ("png", "pdf")}
        if self.out:
            for file, kind in files.items():
                _write_bytes(self.out / file, export(kind))
        # The SVG is for viewers without scripts. JupyterLab would prefer a PNG to plotly.
        if isinstance(figure, Plot):
            bundle = figure.to_mime_bundle() | {"image/svg+xml": export("svg").decode()}
            caption = " ".join(filter(None, [caption, figure.caption]))
        else:
            bundle = {"image/png": base64.b64encode(export("png")).decode()}
        _display("figure", bundle, caption, files, round(rendered.get_figwidth() * _SCREEN_DPI))

    def table(
        self,
        name: str,
        table: pd.DataFrame | FormattedTable,
        caption: str,
        percent: Iterable[str] = (),
    ) -> None:
        """Display a table, and save it as CSV and LaTeX. The CSV keeps the unformatted values.

        Args:
            name: The file name, without an extension.
            table: Its index is omitted. `NAME`, `NAME_low` and `NAME_high` become one column.
            caption: The text below the table.
            percent: Columns of fractions to format as percentages.
        """
        csv, tex = (f"tables/{_check_file_name(name)}.{kind}" for kind in ("csv", "tex"))
        numbers, text = table if isinstance(table, FormattedTable) else (table, table)
        cells = format_cells(format_estimate_columns(text), percent)
        if self.out:
            write_table(numbers, self.out / csv)
            printed = cells if self.paper_rows else _drop_paper_results(cells)
            _write_bytes(self.out / tex, render_latex(printed, caption).encode())
        bundle = _create_bundle(render_html(cells), cells.to_string(index=False))
        _display("table", bundle, caption, [csv, tex])

    def note(self, text: str) -> None:
        """Display a highlighted note.

        Args:
            text: Plain text, such as the reason why these inputs give no figure.
        """
        _display("note", _create_bundle(f"<p><b>Note.</b> {html.escape(text)}</p>", text), text, [])


def get_page_outputs(cell: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return what an executed cell passed to its `Page`: `kind, text, files, width, data`."""
    outputs = [out for out in cell.get("outputs", []) if "vidinterp" in out.get("metadata", {})]
    return [{**output["metadata"]["vidinterp"], "data": output["data"]} for output in outputs]


def _drop_paper_results(cells: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows whose `Source` is a paper, and the columns that quote a paper."""
    cells = cells.loc[:, ~cells.columns.str.startswith("Paper's ")]
    if "Source" not in cells:
        return cells
    cells = cells[~cells["Source"].str.startswith("the paper")]
    return cells.drop(columns="Source") if (cells["Source"] == "ours").all() else cells


def _write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def _check_file_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise create_value_error(name, "name", "a file name of letters, digits and hyphens")
    return name


def _parse_path(value: object) -> Path:
    if not isinstance(value, str | Path):
        raise InputError(f"{value!r} is not a path. In papermill, -r keeps a name like 00123 text.")
    return resolve_path(value)


def _display(kind: str, bundle: dict, text: str, files: Iterable[str], width: int = 0) -> None:
    metadata = {"vidinterp": {"kind": kind, "text": text, "files": list(files), "width": width}}
    metadata |= {"image/png": {"width": width}} if width else {}
    display(bundle, raw=True, metadata=metadata)
    if kind != "note":
        display(_create_bundle(f"<p><i>{html.escape(text)}</i></p>", text), raw=True)


def _create_bundle(markup: str, plain: str) -> dict[str, str]:
    # The classes keep MathJax from interpreting dollar signs in a name.
    wrapped = f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
    return {"text/html": wrapped, "text/plain": plain}
