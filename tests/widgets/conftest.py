from types import SimpleNamespace

import pytest

from tests.helpers.browser import find_chromium, launch_chromium, open_page
from tests.helpers.small_runs import (
    add_attribution,
    create_scan_run,
    create_uncertainty_run,
    write_videos,
)


@pytest.fixture(scope="package")
def runs(tmp_path_factory):
    """A scan and an uncertainty run of four videos, of which gone.mp4 has since been deleted."""
    directory = tmp_path_factory.mktemp("runs")
    videos = write_videos(directory / "videos")
    scan, uncertainty = (
        create_scan_run(directory / "scan", videos),
        create_uncertainty_run(directory / "uncertainty", videos),
    )
    add_attribution(scan, "markup.mp4")
    (directory / "videos" / "gone.mp4").unlink()
    hierarchy = directory / "hierarchy.csv"
    hierarchy.write_text("label,group\nwalk,moving\nrun,moving\n")
    return SimpleNamespace(
        directory=directory, videos=videos, scan=scan, uncertainty=uncertainty, hierarchy=hierarchy
    )


# Playwright keeps an event loop running, which must not outlive a module and affect other tests.
@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        pytest.skip("no Chromium on the PATH")
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that fails its test for a console error, a dialog or a request to the network."""
    with open_page(browser) as page:
        yield page
        assert page.errors == []
