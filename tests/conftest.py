import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=50, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

DATA = Path(os.environ.get("VIDINTERP_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def data():
    """The directory of real videos, annotations and reference values."""
    if not DATA.is_dir():
        pytest.skip("no real test data: set VIDINTERP_TEST_DATA")
    return DATA


@pytest.fixture(scope="session", autouse=True)
def _isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VIDINTERP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def sam2_checkpoint(tmp_path_factory):
    """The directory of a tiny SAM 2 checkpoint with random weights."""
    from tests.helpers.sam2 import write_tiny_checkpoint  # noqa: PLC0415 (it imports torch)

    return write_tiny_checkpoint(tmp_path_factory.mktemp("sam2"))


@pytest.hookimpl(tryfirst=True)  # before -m deselects tests
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("browser")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    strict = os.environ.get("VIDINTERP_NO_SKIPS") and not item.get_closest_marker("gpu")
    if strict and report.skipped:
        report.outcome = "failed"
        report.longrepr = f"skipped while VIDINTERP_NO_SKIPS is set: {report.longrepr}"
    return report
