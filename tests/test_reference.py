"""The public docstrings agree with the signatures, and the generated pages with both."""

import doctest
import inspect

import pytest
import typer
from docstring_parser import google

import vidinterp as vi
from docs import make_reference
from vidinterp.apps.cli.main import app

pytestmark = pytest.mark.slow


def list_parameter_names(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def test_reference_lists_every_public_name_once():
    assert sorted(" ".join(make_reference.SUBJECTS.values()).split()) == sorted(vi.__all__)


def test_docstrings_describe_every_parameter_in_order():
    documented, expected = {}, {}
    for _, objects in make_reference.list_sections():
        for name, value in objects:
            docstring = google.parse(inspect.getdoc(value))
            assert docstring.short_description, name
            if make_reference.is_called_by_users(value):
                entries = [entry for entry in docstring.params if entry.args[0] == "param"]
                documented[name] = [entry.arg_name.lstrip("*") for entry in entries]
                expected[name] = list_parameter_names(value)
    assert documented == expected


@pytest.mark.parametrize("name", sorted(set(vi.__all__) - {"InputError"}))
def test_public_docstring_has_result_errors_and_example(name):
    value = getattr(vi, name)
    docstring = google.parse(inspect.getdoc(value))
    has_result = inspect.isfunction(value) and value.__annotations__["return"] is not None
    assert bool(docstring.returns) == has_result
    assert docstring.raises
    examples = doctest.DocTestParser().get_examples(docstring.examples[0].description)
    source = "".join(example.source for example in examples)
    compile(source, name, "exec")
    assert f"vi.{name}" in source


def test_every_command_parameter_has_help():
    commands = typer.main.get_command(app).commands
    parameters = [(name, p) for name, command in commands.items() for p in command.params]
    assert [(name, parameter.name) for name, parameter in parameters if not parameter.help] == []


@pytest.mark.parametrize("file_name", make_reference.PAGES)
def test_generated_page_is_current(file_name):
    stored = (make_reference.REFERENCE_DIRECTORY / file_name).read_text("utf-8")
    assert stored == make_reference.PAGES[file_name](), "Run python docs/make_reference.py."
