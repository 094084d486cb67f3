import ast
import inspect
import re
import shlex
import tomllib
from functools import cache
from importlib import import_module
from pathlib import Path
from urllib.parse import unquote, urlsplit

import mistune
import pytest
import typer
from bs4 import BeautifulSoup

import vidinterp as vi
from vidinterp.apps.cli.main import app
from vidinterp.apps.report import config
from vidinterp.labeling.studies.grid import read_grid

REPOSITORY = Path(__file__).parents[1]
PAGES = sorted(
    [
        *REPOSITORY.glob("*.md"),
        *REPOSITORY.glob("docs/**/*.md"),
        *REPOSITORY.glob("data_manifests/*.md"),
    ]
)
COMMANDS = typer.main.get_command(app).commands

parametrize_pages = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: page.relative_to(REPOSITORY).as_posix()
)


@cache
def render_page(page):
    return BeautifulSoup(mistune.html(page.read_text("utf-8")), "html.parser")


def list_anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = render_page(page).select("h1, h2, h3, h4, h5, h6")
    return {re.sub(r"[^\w -]", "", heading.text.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@parametrize_pages
def test_every_relative_link_and_anchor_resolves(page):
    broken = []
    for tag in render_page(page).select("a[href], img[src]"):
        url = urlsplit(tag.get("href") or tag["src"])
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (
            url.fragment and unquote(url.fragment) not in list_anchors(target)
        ):
            broken.append(url.geturl())
    assert broken == []


def list_examples(page, language):
    """Return the page's code blocks in `language`."""
    return [code.text for code in render_page(page).select(f"pre > code.language-{language}")]


def parse_commands(script):
    """Parse each line that runs vidinterp, perhaps under torchrun or srun, and run none."""
    for line in script.replace("\\\n", " ").splitlines():
        if "vidinterp" in (words := shlex.split(line, comments=True)):
            name, *arguments = words[words.index("vidinterp") + 1 :]
            COMMANDS[name].make_context(name, arguments)


@pytest.mark.slow
@parametrize_pages
def test_every_block_names_its_language(page):
    """The tests below would skip a block without one."""
    blocks = render_page(page).select("pre > code")
    languages = {code.get("class", [code.text])[0].removeprefix("language-") for code in blocks}
    assert languages <= {"sh", "python", "toml", "csv", "text", "pycon"}


@parametrize_pages
def test_every_command_parses(page):
    parse_commands("".join(list_examples(page, "sh")))


@pytest.mark.parametrize("name", ["finterp", "sparse-labeling"])
def test_commands_in_configuration_comments_parse(name):
    text = (REPOSITORY / f"data_manifests/{name}.toml").read_text("utf-8")
    lines = re.findall(r"^# +(vidinterp .*)", text, re.MULTILINE)
    assert lines
    parse_commands("\n".join(lines))


@parametrize_pages
def test_every_option_and_name_in_the_text_exists(page):
    spans = [code.text for code in render_page(page).select(":not(pre) > code")]
    assert set(re.findall(r"\bvi\.(\w+)", " ".join(spans))) <= set(vi.__all__)
    parameters = [parameter for command in COMMANDS.values() for parameter in command.params]
    options = {name for p in parameters for name in (*p.opts, *p.secondary_opts)}
    if page.name != "performance.md":  # It names the benchmarks' options too.
        command_text = " ".join(span for span in spans if span.startswith(("--", "vidinterp ")))
        assert set(re.findall(r"--[\w-]+", command_text)) <= {*options, "--help"}


@parametrize_pages
def test_every_python_call_fits_its_signature(page):
    for node in ast.walk(ast.parse("".join(list_examples(page, "python")))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("vidinterp"):
            assert {alias.name for alias in node.names} <= set(dir(import_module(node.module)))
        if isinstance(node, ast.Call) and re.fullmatch(r"vi\.\w+", ast.unparse(node.func)):
            named = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            inspect.signature(getattr(vi, node.func.attr)).bind(*node.args, **named)


@parametrize_pages
def test_every_grid_and_configuration_has_known_keys(page):
    for content in map(tomllib.loads, list_examples(page, "toml")):
        if "grid" in content:
            assert read_grid(content.pop("grid"))
        assert content.keys() <= config.ReportConfig.model_fields.keys()
        for name, kind in {"scan": config.ScanBlock, "study": config.StudyBlock}.items():
            assert all(block.keys() <= kind.model_fields.keys() for block in content.get(name, []))
