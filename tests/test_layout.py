"""Structural rules that import-linter cannot express."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import vidinterp as vi

PACKAGE_DIRECTORY = Path(vi.__file__).parent


def parse_modules():
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        yield path.relative_to(PACKAGE_DIRECTORY), ast.parse(path.read_text("utf-8"))


def list_imports(tree):
    """Yield (module, name) for each import. `name` is None for `import module`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)


@pytest.mark.slow
def test_library_code_calls_no_public_function():
    """Public functions parse their input, so only the applications call them."""
    formulas = {"compute_prefix_indices", "mgw_loss", "mgw_weights"}
    public_names = set(vi.__all__) - {"InputError", "Video", *formulas}
    calls = [
        (str(path), node.func.id)
        for path, tree in parse_modules()
        for node in ast.walk(tree)
        if path.parts[0] != "apps" and isinstance(node, ast.Call)
        if isinstance(node.func, ast.Name) and node.func.id in {*public_names, "locals"}
    ]
    assert calls == []


@pytest.mark.slow
def test_lazy_modules_name_only_imported_modules():
    """Python ignores a misspelled entry, and imports the module eagerly."""
    unused = {}
    for path, tree in parse_modules():
        for node in tree.body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__lazy_modules__":
                imported = {module for module, _ in list_imports(tree)}
                unused[str(path)] = set(ast.literal_eval(node.value)) - imported
    assert unused == {path: set() for path in ["__init__.py", *unused]}


@pytest.mark.slow
def test_reading_results_does_not_import_torch():
    names = "open_run analyze read_manifest Video read_tracks select mgw_weights explore"
    names += " compare calibrate_stopping scene_or_motion read_masks evaluate_masks"
    code = (
        "import sys, vidinterp, vidinterp.apps.cli.main; assert 'pandas' not in sys.modules;"
        f"[getattr(vidinterp, name) for name in {names.split()}]; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
