"""A report's directory, and its index.html, which needs no script, network or other file."""

import base64
import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import mistune
from latex2mathml.converter import convert
from nbformat import NotebookNode

from vidinterp.apps.notebook import get_page_outputs
from vidinterp.errors import InputError
from vidinterp.utils.files import PARTIAL_PREFIX
from vidinterp.utils.formatting import format_count
from vidinterp.utils.job_directory import JobDirectory

_MEDIA_TYPES = {
    ".png": "image/png",
    ".pdf": "application/pdf",
    ".csv": "text/csv",
    ".tex": "application/x-tex",
}


def check_report_directory(path: Path, input_directories: list[Path]) -> None:
    """Raise InputError if a report in `path` could replace an input or a user's file."""
    directory = JobDirectory(path, "report")
    for input_directory in input_directories:
        if input_directory.is_relative_to(path.resolve()) and not directory.header_path.exists():
            name = input_directory.name
            raise InputError(f"{path} contains the input {name}. Use another --out.")
    _list_report_files(directory)


@contextmanager
def stage_report(path: Path, header: dict[str, Any]) -> Iterator[Path]:
    """Yield an empty directory. If the block succeeds, its files replace the report in `path`."""
    directory, staging_path = JobDirectory(path, "report"), path / f"{PARTIAL_PREFIX}report"
    with directory.lock():
        shutil.rmtree(staging_path, ignore_errors=True)
        staging_path.mkdir()
        try:
            yield staging_path
            digests = {name: _hash_file(staging_path / name) for name in _list_files(staging_path)}
            old_names = _list_report_files(directory)
            for name in digests:
                if name not in old_names and (path / name).exists():
                    raise InputError(f"{path / name} was not written by the report. Move it away.")
            header_name, header = directory.header_path.name, header | {"files": digests}
            (staging_path / header_name).write_text(json.dumps(header, indent=1, default=str))
            # In this order, report.json lists every report file even if the process is killed.
            for name in old_names:
                (path / name).unlink()
            for name in (header_name, *digests):
                (path / name).parent.mkdir(exist_ok=True, parents=True)
                (staging_path / name).replace(path / name)
        finally:
            shutil.rmtree(staging_path)


def _list_report_files(directory: JobDirectory) -> list[str]:
    """List the files of an earlier report. Raise InputError if one was modified."""
    header = directory.try_read_header("files", "versions", "made")
    digests = header["files"] if header and isinstance(header["files"], dict) else {}
    directory.check_ownership(is_owned=bool(digests))
    # The names come from a listing, so that a name in report.json cannot leave the directory.
    names = [name for name in _list_files(directory.path) if name in digests]
    for name in names:
        if _hash_file(directory.path / name) != digests[name]:
            problem = f"{directory.path / name} has been edited since the report was made."
            raise InputError(f"{problem} Move or delete it, or use another --out.")
    return names


def _list_files(directory: Path) -> list[str]:
    paths = filter(Path.is_file, sorted(directory.rglob("*")))
    return [path.relative_to(directory).as_posix() for path in paths]


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def write_page(executed: dict[str, NotebookNode], header: dict[str, Any], directory: Path) -> None:
    template = Path(__file__).with_name("report.html.j2").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        header,
        chapters=[_render_chapter(name, node) for name, node in executed.items()],
        contents=summarize_contents(executed),
        create_data_url=lambda file: _create_data_url(directory / file),
    )
    (directory / "index.html").write_text(page, encoding="utf-8")


def _create_data_url(path: Path) -> str:
    """Embed a file, so that its link still works when index.html is sent alone."""
    content = base64.b64encode(path.read_bytes()).decode()
    return f"data:{_MEDIA_TYPES[path.suffix]};base64,{content}"


def summarize_contents(executed: dict[str, NotebookNode]) -> str:
    """Return a text such as '3 figures and 1 table from 2 notebooks'."""
    cells = [cell for node in executed.values() for cell in node.cells]
    kinds = [result["kind"] for cell in cells for result in get_page_outputs(cell)]
    figures, tables = (format_count(kinds.count(kind), kind) for kind in ("figure", "table"))
    return f"{figures} and {tables} from {format_count(len(executed), 'notebook')}"


def _render_chapter(name: str, node: NotebookNode) -> dict[str, Any]:
    markdown = mistune.create_markdown(escape=True, plugins=["math", "table"])
    renderer: Any = markdown.renderer
    renderer.register("inline_math", lambda _, latex: convert(latex))
    formula = '<div class="formula">{}</div>'
    renderer.register("block_math", lambda _, tex: formula.format(convert(tex, display="block")))
    title, blocks = name, []
    for cell in node.cells:
        if cell.cell_type != "markdown":
            blocks += get_page_outputs(cell)
        elif "notebook-only" not in cell.metadata.tags:
            text = cell.source
            if not blocks and text.startswith("# "):
                title, _, text = text[2:].partition("\n")
            # mistune recognizes block math only if each $$ is on a separate line.
            blocks.append({"kind": "prose", "html": markdown(text.replace("$$", "\n$$\n"))})
    return {"name": name, "title": title, "blocks": blocks}
