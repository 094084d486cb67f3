"""Programs written for release 0.1.0 keep working.

For a deliberate break, give the upgrade step in CHANGELOG.md and edit that line of interface.json.
"""

import json
from pathlib import Path
from typing import Annotated

import pytest
import typer

from tests.helpers.public_interface import (
    describe_command,
    describe_function,
    describe_interface,
    find_breaking_changes,
)
from vidinterp.apps.cli.main import app

SNAPSHOT = Path(__file__).parent / "fixtures" / "format_1" / "interface.json"


def test_public_interface_is_backward_compatible():
    assert find_breaking_changes(json.loads(SNAPSHOT.read_text()), describe_interface(app)) == []


@pytest.mark.parametrize(
    ("function", "is_breaking"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a, b=1, new=0, *, c=2, other=0: None, False),
        (lambda a, b=1, c=2: None, False),
        (lambda a, b=1: None, True),
        (lambda renamed, b=1, *, c=2: None, True),
        (lambda a, new=0, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, /, b=1, *, c=2: None, True),
        (lambda a, b=3, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, b=1, *, c=2, new: None, True),
    ],
)
def test_find_breaking_changes_classifies_signature_changes(function, is_breaking):
    old = {"f": describe_function(lambda a, b=1, *, c=2: None)}
    assert bool(find_breaking_changes(old, {"f": describe_function(function)})) == is_breaking


def test_find_breaking_changes_classifies_command_changes():
    def describe(**functions):
        interface = {}
        for name, function in functions.items():
            app = typer.Typer(add_completion=False)
            app.command()(function)
            interface[name] = describe_command(typer.main.get_command(app))
        return interface

    def original(a: str, b: str, seed: int = 0): ...
    def extended(a: str, b: str, new: bool = False, seed: int = 0): ...
    def reordered(b: str, a: str, seed: int = 0): ...
    def renamed(a: str, b: str, seed: Annotated[int, typer.Option("--rng")] = 0): ...
    def other_default(a: str, b: str, seed: int = 1): ...

    old = describe(run=original)
    assert find_breaking_changes(old, describe(run=extended, added=original)) == []
    assert find_breaking_changes(old, describe(start=original))
    for function in (reordered, renamed, other_default):
        assert find_breaking_changes(old, describe(run=function))
