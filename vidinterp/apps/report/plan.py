"""Selecting the notebooks of a report, and the parameter values of each."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from natsort import natsorted
from pydantic import TypeAdapter, ValidationError

from vidinterp.data.text_files import read_text
from vidinterp.errors import InputError
from vidinterp.utils.files import get_resource_directory, resolve_path
from vidinterp.utils.log import logger
from vidinterp.utils.validation import check_choice, create_value_error

# The notebook parameter that lists the directories of each kind of run, and of each kind of study.
INPUT_PARAMETERS = {
    "scan": "runs",
    "uncertainty": "rounds",
    "boxes": "studies",
    "masks": "mask_studies",
}
_OPTION_PARAMETERS = ("out", "videos", "labels", "picks", "truth", "hierarchy")
_NEW_SCAN_PARAMETERS = ("model", "classes", "steps")  # They apply only together with scan_to.


@dataclass(frozen=True)
class Notebook:
    file_name: str
    is_bundled: bool
    node: nbformat.NotebookNode
    defaults: dict[str, Any]  # Every parameter that its parameters cell declares.
    arguments: dict[str, Any]  # The values that replace defaults.


def plan_notebooks(
    names: Sequence[str],
    inputs: dict[str, Any],
    overrides: dict[str, str],
    parameters: dict[str, Any],
) -> list[Notebook]:
    """Load the notebooks in `names`, or else the bundled ones that read any of `inputs`.

    Each gets those of `inputs`, the files in `overrides` and the user's `parameters` that it
    declares.
    """
    values = inputs | overrides
    bundled_paths = natsorted(get_resource_directory("notebooks").glob("*.ipynb"), key=str)
    paths = dict.fromkeys(path for name in names for path in _find_notebooks(name, bundled_paths))
    notebooks: list[Notebook] = []
    for path in paths or bundled_paths:
        node, defaults = _read_notebook(path)
        input_names = [name for name in INPUT_PARAMETERS.values() if name in defaults]
        if input_names and not any(inputs[name] for name in input_names):
            if names:
                raise InputError(f"{path.name} reads {' or '.join(input_names)}, and got none.")
            continue
        min_run_count = node.metadata.get("vidinterp", {}).get("min_runs", 0)
        if not names and len(inputs["runs"]) < min_run_count:
            continue
        if any(path.name == other.file_name for other in notebooks):
            raise InputError(f"Two notebooks are named {path.name}. Rename one.")
        arguments = {name: value for name, value in values.items() if name in defaults}
        for name in parameters.keys() & defaults.keys():
            qualified_name = f"{path.name}: {name}"
            arguments[name] = _convert_value(parameters[name], qualified_name, defaults[name])
        notebooks.append(Notebook(path.name, path in bundled_paths, node, defaults, arguments))

    _check_parameter_names(parameters, notebooks, reserved={*values, *_OPTION_PARAMETERS})
    for name in overrides:
        if not any(name in notebook.defaults for notebook in notebooks):
            logger.info(f"--{name} is ignored, because no notebook of this report reads it.")
    return notebooks


def _check_parameter_names(
    parameters: dict[str, Any], notebooks: list[Notebook], reserved: set[str]
) -> None:
    """Raise InputError for a parameter that is reserved, undeclared, or would have no effect."""
    declared = sorted({name for notebook in notebooks for name in notebook.defaults} - reserved)
    file_names = ", ".join(notebook.file_name for notebook in notebooks)
    for name in parameters:
        if name in reserved:
            option = f"--{name}" if name in _OPTION_PARAMETERS else "an argument or configuration"
            raise InputError(f"The report sets the parameter {name} itself. Pass it as {option}.")
        if not declared:
            raise InputError(f"Cannot set {name!r}: no parameter is declared in {file_names}.")
        check_choice(name, f"A parameter of {file_names}", declared)
        readers = [notebook for notebook in notebooks if name in notebook.defaults]
        needs_scan_to = all("scan_to" in notebook.defaults for notebook in readers)
        if name in _NEW_SCAN_PARAMETERS and needs_scan_to and "scan_to" not in parameters:
            raise InputError(
                f"The parameter {name} describes a new scan, and cannot change a finished one. "
                "Run `vidinterp scan`, or pass a configuration with a [[scan]]."
            )


def _find_notebooks(name: str, bundled_paths: list[Path]) -> list[Path]:
    """Return the file `name`, or else the bundled notebooks whose file name contains `name`."""
    if (path := resolve_path(name)).is_file():
        return [path]
    if matches := [path for path in bundled_paths if name and name in path.name]:
        return matches
    choices = ", ".join(path.stem for path in bundled_paths)
    raise create_value_error(name, "--notebook", f"a file, or part of one of {choices}")


def _read_notebook(path: Path) -> tuple[nbformat.NotebookNode, dict[str, Any]]:
    """Return the notebook in `path`, and the default of each of its parameters."""
    text = read_text(path)
    try:
        node = nbformat.reads(text, as_version=4)
    except (ValueError, AttributeError, RecursionError, nbformat.ValidationError):
        raise InputError(f"{path} is not a notebook. Pass an .ipynb file.") from None
    # Parameters injected by an earlier execution would override the defaults.
    node.cells = [cell for cell in node.cells if not is_injected_cell(cell)]
    defaults = {}
    for number, cell in enumerate(node.cells, 1):
        if "parameters" not in cell.metadata.setdefault("tags", []):
            continue
        try:
            statements: list[Any] = ast.parse(cell.source).body
            for statement in statements:
                (target,) = getattr(statement, "targets", None) or [statement.target]
                defaults[target.id] = ast.literal_eval(statement.value)
        except (SyntaxError, ValueError, AttributeError, MemoryError, RecursionError):
            # A value derived in this cell would be computed from the defaults, not the arguments.
            raise InputError(
                f"{path.name}, cell {number}: a parameters cell may hold only literal assignments, "
                "such as name = 1. Move the rest to the next cell."
            ) from None
    return node, defaults


def is_injected_cell(cell: nbformat.NotebookNode) -> bool:
    """Return whether papermill added `cell` to set the parameters."""
    return "injected-parameters" in cell.metadata.get("tags", [])


def _convert_value(value: Any, name: str, default: Any) -> Any:
    """Convert `value` to the type of `default`. A default of None leaves it unchanged."""
    if default is None:
        return value
    value_type: Any = type(default)
    if value_type is list:
        value_type = list[type(default[0]) if default else Any]  # type: ignore[misc]
        value = value if isinstance(value, list) else [value]
    try:
        return TypeAdapter(value_type).validate_python(value)
    except ValidationError:
        raise create_value_error(value, name, f"of the same type as {default!r}") from None
