"""Running commands in the test's process."""

from typer.testing import CliRunner

from vidinterp.apps.cli.main import app


def run_command(*arguments):
    """Run `vidinterp ARGUMENTS` and return its stdout. Exceptions propagate."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
