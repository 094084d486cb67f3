import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REPOSITORY = Path(__file__).parents[1]
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text("utf-8"))["project"]


def read_lock_lines():
    lines = (REPOSITORY / "constraints.lock").read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


def test_lock_file_holds_only_versions():
    assert [line for line in read_lock_lines() if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []


def test_lock_file_satisfies_every_requirement():
    pins = (line.split("==") for line in read_lock_lines())
    versions = {canonicalize_name(name): version for name, version in pins}
    for text in [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["dev"]]:
        requirement = Requirement(text)
        if requirement.marker is None or requirement.marker.evaluate():
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier, text


def test_python_version_is_consistent():
    version = (REPOSITORY / ".python-version").read_text().strip()
    assert PROJECT["requires-python"] == f">={version}"
    assert f"- python={version}\n" in (REPOSITORY / "environment.yml").read_text()


def test_make_install_rejects_older_python_in_one_line(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.lock"):
        shutil.copy(REPOSITORY / name, tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")
    command = ["make", "install", f"PYTHON={sys.executable}"]
    environment = {"PATH": os.environ["PATH"]}  # without the variables of an enclosing make
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode != 0
    assert "Python 3.99" in line
    assert not (tmp_path / ".venv").exists()
