import numpy as np
import pandas as pd
import pytest

from tests.helpers.prefix_tables import create_random_prefixes
from vidinterp import InputError, analyze
from vidinterp.apps.notebook import Page
from vidinterp.apps.notebook.scans import tabulate_metrics
from vidinterp.plotting.chart import Chart
from vidinterp.plotting.panels import BarPanel
from vidinterp.plotting.plotly_renderer import create_plot


@pytest.fixture
def displayed(monkeypatch):
    bundles = []
    monkeypatch.setattr("vidinterp.apps.notebook.display", lambda data, **_: bundles.append(data))
    return bundles


@pytest.mark.parametrize("paper_rows", [False, True])
def test_latex_table_has_paper_results_only_on_request(tmp_path, displayed, paper_rows):
    table = {"Source": ["ours", "the paper's mAP, J-HMDB"], "Run": ["mine", "theirs"]}
    Page(tmp_path, paper_rows).table("t", pd.DataFrame(table | {"Paper's f-AP": 1}), "Caption")
    latex, csv = ((tmp_path / "tables" / name).read_text() for name in ("t.tex", "t.csv"))
    assert "mine" in latex
    for text in ("theirs", "f-AP", "Source"):
        assert (text in latex) == paper_rows
        assert text in csv
        assert text in displayed[0]["text/html"]


def test_page_raises_when_paper_rows_is_text():
    with pytest.raises(InputError, match=r"paper_rows .*'false'"):
        Page(paper_rows="false")


def test_table_has_bounds_of_listed_metrics_only(tmp_path, displayed):
    results = {"run": analyze(create_random_prefixes()).metrics_by_split[None]}
    Page(tmp_path).table("t", tabulate_metrics(results, ["mean_optimal_x"]), "Caption")
    assert "low" not in (tmp_path / "tables" / "t.tex").read_text()
    columns = pd.read_csv(tmp_path / "tables" / "t.csv").filter(regex="_(low|high)$").columns
    assert list(columns) == ["Mean optimal instant_low", "Mean optimal instant_high"]


def test_figure_caption_includes_notes_that_print_omits(displayed):
    Page().figure(
        "f", create_plot(Chart(["a"], [BarPanel("", "", [np.ones(1)])], "Note.")), "Mine."
    )
    assert displayed[1]["text/plain"] == "Mine. Note."
