"""`report`: its failures, output directory, configuration and page."""

import base64
import json
import shutil
import subprocess
import sys
import tomllib

import nbformat
import pandas as pd
import psutil
import pytest
import typer
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import vidinterp as vi
from tests.helpers.prefix_tables import create_random_prefixes, write_scan
from tests.helpers.scanning import write_dataset
from vidinterp.apps.cli.publishing import report_command
from vidinterp.apps.report.config import read_config
from vidinterp.apps.report.output import stage_report
from vidinterp.data.tables import read_table
from vidinterp.datasets import synthetic
from vidinterp.plotting import tables
from vidinterp.utils.files import get_resource_directory

pytestmark = pytest.mark.slow

SPECIAL_CHARACTERS = r"=1+1 <img src=x> $\oops{ 100% a_b & #1 ~^"
PARAMETERS = "runs = []\nname = 'a'\nnames = []\nnumber = 1.5\nflag = True\nout = None"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("runs") / "00123", create_random_prefixes()).path


def write_notebook(directory, *sources, parameters=PARAMETERS):
    cells = [
        new_markdown_cell("# Mine?"),
        new_code_cell(parameters, metadata={"tags": ["parameters"]}),
    ]
    nbformat.write(
        new_notebook(cells=[*cells, *map(new_code_cell, sources)]), directory / "my.ipynb"
    )
    return [str(directory / "my.ipynb")]


def read_files(directory):
    files = [file for file in directory.rglob("*") if file.is_file() and ".locks" not in file.parts]
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def write_report(out, **files):
    with stage_report(out, {"made": "", "versions": {}}) as staging_directory:
        for name, text in files.items():
            (staging_directory / name).write_text(text)


WIDGET_ERROR = "import ipywidgets\nwith ipywidgets.Output() as box:\n    1 / 0\nbox.clear_output()"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{}['key']", "KeyError: 'key'"),
        ("%no_such_magic 2", "UsageError.*no_such_magic"),
        (WIDGET_ERROR, "ZeroDivisionError"),
        ("import sys; sys.exit(0)", "SystemExit"),
        ("import os; os._exit(0)", "the kernel died"),
        ("import time; time.sleep(600)", "it took over 2 s"),
        ("if False: page.figure('a', None, '')", "its figure is missing"),
    ],
    ids=["exception", "magic", "widget", "exit", "crash", "timeout", "no figure"],
)
def test_cell_failure_names_cell_without_replacing_report(run, tmp_path, source, cause):
    write_report(out := tmp_path / "out", **{"index.html": "good"})
    before = read_files(out)
    notebook = write_notebook(tmp_path, "x = 1", source, "y = 2")
    with pytest.raises(vi.InputError, match=rf"^my\.ipynb, cell 4 \(.*\): {cause}"):
        report_command([run], out, notebook=notebook, timeout=2 if "sleep" in source else 60)
    assert read_files(out) == before


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("nunber=2", "my.ipynb must be .*got 'nunber'.*mean 'number'"),
        ("number=many", "my.ipynb: number must be .*got 'many'"),
        ("out=elsewhere", "parameter out .* --out"),
        ("number", "--set must be NAME=VALUE, got 'number'"),
    ],
)
def test_invalid_parameter_raises_before_any_work(run, tmp_path, assignment, message):
    with pytest.raises(vi.InputError, match=message):
        report_command(
            [run], tmp_path / "out", assignments=[assignment], notebook=write_notebook(tmp_path)
        )
    assert not (tmp_path / "out").exists()


def test_model_parameter_raises_for_finished_scans(run, tmp_path):
    with pytest.raises(vi.InputError, match="model describes a new scan"):
        report_command([run], tmp_path / "out", assignments=["model=x3d"])


def test_derived_value_in_parameters_cell_raises(run, tmp_path):
    notebook = write_notebook(tmp_path, parameters="a = 1\nb = 2 * a")
    with pytest.raises(vi.InputError, match=r"my\.ipynb, cell 2: a parameters cell may hold only"):
        report_command([run], tmp_path / "out", notebook=notebook)


def test_report_passes_text_unchanged_to_current_interpreter(run, tmp_path, monkeypatch):
    (tmp_path / "kernels/python3").mkdir(parents=True)
    spec = {"argv": ["false"], "display_name": "Another Python", "language": "python"}
    (tmp_path / "kernels/python3/kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    check = (
        f"import sys; assert sys.executable == {sys.executable!r}\n"
        "assert (name, number, flag) == ('00123', 2.0, False)\n"
        f"assert names == ['007', {SPECIAL_CHARACTERS!r}]\n"
        "assert runs[0].endswith('00123')"
    )
    values = ["name=00123", "names=007", f"names={SPECIAL_CHARACTERS}", "number=2", "flag=false"]
    command = [sys.executable, "-m", "vidinterp", "report", "00123", "--out", tmp_path / "{out}"]
    command += ["--notebook", *write_notebook(tmp_path, check), *(f"--set={v}" for v in values)]
    result = subprocess.run(command, cwd=run.parent, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"{tmp_path}/{{out}}/index.html\n"), (
        result.stderr
    )


def test_page_is_offline_with_escaped_names_and_no_paths(tmp_path):
    classes = (SPECIAL_CHARACTERS, "b")
    table = create_random_prefixes(classes=classes).assign(label=SPECIAL_CHARACTERS)
    table["video"] = f"{tmp_path}/" + table["video"]
    run = write_scan(tmp_path / "<b>$x$", table, classes)
    # An unfinished run's warning has its path.
    run.records.get_path(run.finished[table["video"].iloc[-1]]).unlink()
    out = tmp_path / "out"
    report_command([run.path], out, notebook=["scanning"], title="<i>Mine</i>")

    files = read_files(out)
    assert [name for name, data in files.items() if tmp_path.name.encode() in data] == []
    page = BeautifulSoup(files["index.html"], "html.parser")
    assert page.title.text == "<i>Mine</i>"
    assert f"whose label is {SPECIAL_CHARACTERS}." in page.text
    assert "<b>$x$ is unfinished" in page.text
    assert not page.select("script, b, i")
    assert [image["src"][:22] for image in page.select("img")] == ["data:image/png;base64,"]
    assert page.select("math[display=block] mfrac")
    assert "scan_to" not in page.text
    links = [a for a in page.select("a") if not a["href"].startswith("#")]
    embedded = {a["download"]: base64.b64decode(a["href"].partition(";base64,")[2]) for a in links}
    downloads = [name for name in files if name.endswith((".pdf", ".csv", ".tex"))]
    assert embedded == {name.partition("/")[2]: files[name] for name in downloads}
    assert files["figures/finterp-ingredients.pdf"].startswith(b"%PDF")
    assert SPECIAL_CHARACTERS in set(read_table(out / "tables/finterp-one-video.csv")["predicted"])
    assert b",=1+1" not in files["tables/finterp-one-video.csv"]
    record = json.loads(files["report.json"])
    assert record["versions"]["pandas"] == pd.__version__
    assert record["inputs"][0].items() >= {"videos": 11, "still to do": 1, "classes": 2}.items()


def test_user_notebook_gets_new_kernel_after_bundled_ones(run, tmp_path, monkeypatch):
    monkeypatch.setattr("vidinterp.apps.report.execution.get_cpu_count", lambda: 1)
    user_notebook = write_notebook(tmp_path, "import sys; assert 'vidinterp' not in sys.modules")
    before = psutil.Process().children()
    report_command(
        [run], tmp_path / "out", notebook=["stopping", "scene-or-motion", *user_notebook]
    )
    assert len(list(tmp_path.glob("out/notebooks/*"))) == 3
    assert set(psutil.Process().children()) <= set(before)


def test_latex_table_escapes_markup():
    table = pd.DataFrame(
        {"σ_1": [SPECIAL_CHARACTERS, "[a]--b\n"], "p": [0.125, None], "n": [12000, 3]}
    )
    lines = tables.render_latex(tables.format_cells(table, ["p"]), "two\nlines").splitlines()
    assert lines[0] == "% two lines"
    assert lines[2:] == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"$\sigma$\_1 & p & n \\",
        r"\midrule",
        r"=1+1 \textless{}img src=x\textgreater{} \$\textbackslash{}oops\{ 100\% a\_b \& \#1 "
        r"\textasciitilde{}\textasciicircum{} & 12.5\% & 12,000 \\",
        r"{[}a{]}-{}-b  & – & 3 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_stage_report_replaces_only_unmodified_report_files(tmp_path):
    write_report(tmp_path, kept="1", stale="1")
    (tmp_path / "notes").write_text("mine")
    write_report(tmp_path, kept="2")
    assert read_files(tmp_path).keys() == {"kept", "notes", "report.json"}
    with pytest.raises(vi.InputError, match="notes was not written by the report"):
        write_report(tmp_path, notes="ours")
    (tmp_path / "kept").write_text("edited")
    with pytest.raises(vi.InputError, match="kept has been edited"):
        write_report(tmp_path, kept="3")
    assert (read_files(tmp_path)["kept"], read_files(tmp_path)["notes"]) == (b"edited", b"mine")


@pytest.mark.parametrize("text", ['{"theirs": 1}', '{"files": {}}', "[" * 200_000], ids=len)
def test_report_rejects_foreign_directory(run, tmp_path, text):
    (tmp_path / "report.json").write_text(text)
    for out in (tmp_path, tmp_path / "report.json", run, run.parent):
        with pytest.raises(vi.InputError, match=r"not a report|contains the input"):
            report_command([run], out)
    assert [file.name for file in tmp_path.iterdir()] == ["report.json"]


SCAN = '[[scan]]\nvideos = "."\nout = "run"\n'
STUDY = '[[study]]\nvideos = "."\ntruth = "."\nout = "study"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('titel = "a"', "got 'titel'.*mean 'title'"),
        (f'{SCAN}[[scan]]\nvideo = "."\nout = "b"', r"\[\[scan\]\] 2: .*got 'video'"),
        ('[[scan]]\nvideos = "."', "out is missing"),
        (f'{SCAN}steps = "ten"', "steps is 'ten'"),
        (f'{SCAN}hierarchy = "gone.csv"', "hierarchy: there is no .*gone.csv"),
        (f"{SCAN}{STUDY}[[study.grid]]\nsigam = 1", "'sigam'"),
        (f'{SCAN}[parameters]\nspilt = "a"', "parameter .*got 'spilt'"),
        (f'{SCAN}finetune = {{ out = "m", epoch = 2 }}', "1: finetune: .* 'epoch'.*mean 'epochs'"),
        (f'{SCAN}model = "far.py:x3d"', "model: there is no .*far.py"),
        (SCAN + SCAN, "two blocks have out = .*run"),
        (f"{SCAN}frames = 1_000_000_000", "frames=1000000000 is over the limit"),
        (f"{STUDY}seeds = 2_000_000_000\n[[study.grid]]", "seeds=2000000000 is over the limit"),
        ("title = ", "not valid TOML"),
        ('title = "a"', "has no input"),
    ],
)
def test_invalid_configuration_raises_before_any_work(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(vi.InputError, match=message):
        report_command([tmp_path / "c.toml"], tmp_path / "out")
    assert [file.name for file in tmp_path.iterdir()] == ["c.toml"]


def test_configuration_scans_only_missing_videos(tmp_path):
    videos = vi.read_manifest(write_dataset(tmp_path, 4)).assign(
        split=["val", "train", "test", "train"]
    )
    videos.to_csv(tmp_path / "videos.csv", index=False)
    (tmp_path / "groups.csv").write_text("label,group\nrun,move\nwave,move\n")
    (tmp_path / "c.toml").write_text(
        '[[scan]]\nvideos = "videos.csv"\nout = "run"\nsteps = 2\n'
        'model = "tests.helpers.scanning:create_classifier"\n'
        'split = ["val", "train"]\nhierarchy = "groups.csv"\n[parameters]\nnames = ["00123"]'
    )
    check = "assert names == ['00123'] and open(hierarchies['run'][0]).read().startswith('label')"
    notebook = write_notebook(tmp_path, check, parameters="names = []\nhierarchies = {}")
    kept = shutil.move(videos["path"][3], tmp_path / "kept")
    with pytest.raises(typer.Exit) as status:
        report_command([tmp_path / "c.toml"], tmp_path / "out", notebook=notebook)
    assert status.value.exit_code == 1
    assert json.loads((tmp_path / "out/report.json").read_text())["inputs"][0]["skipped"] == 1

    modification_times = {file: file.stat().st_mtime_ns for file in tmp_path.glob("run/records/*")}
    shutil.move(kept, videos["path"][3])
    report_command([tmp_path / "c.toml"], tmp_path / "out", notebook=notebook)
    record = json.loads((tmp_path / "out/report.json").read_text())
    assert record["inputs"][0]["videos"] == {"val": 1, "train": 2}
    assert {file: file.stat().st_mtime_ns for file in modification_times} == modification_times


def test_configuration_runs_missing_study(tmp_path):
    synthetic.generate_dataset(tmp_path / "data", train=1, test=1)
    (tmp_path / "c.toml").write_text(
        '[[study]]\nvideos = "data/manifest.csv"\ntruth = "data/tracks.csv"\nout = "00123"\n'
        'seeds = 1\nencoder = "tiny"\nsteps = 2\nbatch = 2\nlr = 1\n'
        'grid = { strategy = "random", budgets = "5%" }'
    )
    notebook = write_notebook(
        tmp_path, "assert studies and not runs", parameters="runs=[]\nstudies=[]"
    )
    report_command([tmp_path / "c.toml"], tmp_path / "out", notebook=notebook)
    (study,) = json.loads((tmp_path / "out/report.json").read_text())["inputs"]
    assert study.items() >= {"name": "00123", "kind": "study", "rounds": 1, "steps": 2}.items()


@pytest.mark.parametrize("name", ["finterp", "sparse-labeling"])
def test_bundled_configurations_are_valid(tmp_path, name):
    path = (
        shutil.copytree(get_resource_directory("data_manifests"), tmp_path / "data_manifests")
        / f"{name}.toml"
    )
    content = tomllib.loads(path.read_text())
    blocks = content.get("scan", []) + content.get("study", [])
    for block in blocks:
        for key in block.keys() & {
            "videos",
            "truth",
            "categories",
            "classes",
            "weights",
            "hierarchy",
        }:
            for file in block[key] if isinstance(block[key], list) else [block[key]]:
                (path.parent / file).resolve().parent.mkdir(exist_ok=True)
                (path.parent / file).write_text("label,group\na,b\n")
    config = read_config(path)
    assert len(config.scan + config.study) == len(blocks) > 1
