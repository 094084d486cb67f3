import nbformat
import pytest

from vidinterp.utils.files import get_resource_directory


@pytest.fixture
def run_notebook(monkeypatch):
    """A function that executes a notebook in this process, and returns its outputs by name."""

    def execute_cells(pattern, **parameters):
        outputs, namespace = {"notes": []}, {}

        def record_output(_, name, result, caption, *__):
            outputs[name] = result
            outputs.setdefault("captions", []).append(caption)

        for method in ("figure", "table"):
            monkeypatch.setattr(f"vidinterp.apps.notebook.Page.{method}", record_output)
        monkeypatch.setattr("vidinterp.apps.notebook.Page.note", outputs["notes"].append)
        (path,) = get_resource_directory("notebooks").glob(f"*{pattern}*")
        for cell in nbformat.read(path, 4).cells:
            if cell.cell_type == "code":
                exec(cell.source, namespace)
                namespace |= parameters if "parameters" in cell.metadata.get("tags", []) else {}
        return outputs

    return execute_cells
