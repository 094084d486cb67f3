import inspect

import pytest
import typer

import vidinterp as vi
from vidinterp.apps.cli.main import app

# The public function that each command calls with options of the same names.
FUNCTIONS = {
    "finetune": "finetune",
    "scan": "scan",
    "metrics": "analyze",
    "compare": "compare",
    "train": "train_detector",
    "uncertainty": "uncertainty",
    "select": "select",
    "study": "study",
}


@pytest.mark.slow
@pytest.mark.parametrize(("command", "function"), FUNCTIONS.items())
def test_option_defaults_equal_function_defaults(command, function):
    options = {p.name: p.default for p in typer.main.get_command(app).commands[command].params}
    expected = {
        name: parameter.default
        for name, parameter in inspect.signature(getattr(vi, function)).parameters.items()
        if name == "cost" or (name in options and parameter.default not in (None, parameter.empty))
    }
    assert expected
    assert {name: options[name] for name in expected} == expected
