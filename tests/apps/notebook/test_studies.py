from types import SimpleNamespace

from tests.helpers.study_tables import create_random_results
from vidinterp.apps.notebook.studies import find_contrasts


def test_find_contrasts_notes_studies_without_contrast():
    notes = []
    tables = {"a": create_random_results({}), "b": create_random_results({"lam": [0, 1]})}
    assert list(find_contrasts(tables, SimpleNamespace(note=notes.append), "lam")) == ["b"]
    (note,) = notes
    assert "in a:" in note
