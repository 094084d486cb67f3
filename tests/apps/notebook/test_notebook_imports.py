"""Notebooks import only documented names, so a copied cell does not depend on internals."""

import ast
import importlib
import inspect
import re

import nbformat
import pytest

import vidinterp as vi
from vidinterp.utils.files import get_resource_directory

NOTEBOOK_PATHS = sorted(get_resource_directory("notebooks").glob("*.ipynb"))
DOCUMENTED_MODULE = re.compile(
    r"vidinterp(\.apps\.notebook(\.\w+)?|\.stats|[\w.]+(\.plots|_plot)"
    r"|\.labeling\.studies\.label_quality"
    r"|\.finterp\.(prefixes|pricing|metrics)|\.labeling\.(mgw|mgw_loss|apu|entropy|strategies))?"
)


def is_documented(module_name, name):
    if not DOCUMENTED_MODULE.fullmatch(module_name):
        return False
    module = importlib.import_module(module_name)
    if name not in getattr(module, "__all__", ()):
        return False
    value = getattr(module, name)
    return not callable(value) or bool(inspect.getdoc(value))


def find_undocumented_names(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(aliases):
                names += [alias.name for alias in aliases if alias.name.startswith("vidinterp.")]
            case ast.ImportFrom(module, aliases) if module.partition(".")[0] == "vidinterp":
                names += [
                    f"{module}.{a.name}" for a in aliases if not is_documented(module, a.name)
                ]
            case ast.Attribute(ast.Name("vi"), name) if name not in vi.__all__:
                names.append(f"vi.{name}")
    return names


@pytest.mark.parametrize(
    "source",
    [
        "import vidinterp.finterp.pairing",
        "from vidinterp import stats",
        "from vidinterp.finterp.analysis import analyze",
        "from vidinterp.finterp.metrics import compute_curves",
        "vi.finterp",
    ],
)
def test_find_undocumented_names_reports_internal_name(source):
    assert len(find_undocumented_names(source)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_notebook_imports_only_documented_names(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [name for cell in cells for name in find_undocumented_names(cell.source)] == []
