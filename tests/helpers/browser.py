"""Driving the player in Chromium, and starting JupyterLab for it."""

import base64
import io
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.helpers.numbered_videos import read_frame_number

LAPTOP_VIEWPORT = {"width": 1366, "height": 768}
TIMEOUT_MS = 90_000
_LAB_PAGE_CONFIG = {
    "buildAvailable": False,
    "disabledExtensions": {"@jupyterlab/apputils-extension:announcements": True},
}


def find_chromium():
    return next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )


@contextmanager
def launch_chromium():
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        yield browser
        browser.close()


@contextmanager
def open_page(browser, **options):
    """Yield a page with `.errors`: its console errors, dialogs and requests to other machines."""
    with browser.new_context(**{"viewport": LAPTOP_VIEWPORT, **options}) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.errors = errors = []
        local_prefixes = ("http://127.0.0.1:", "file:", "blob:", "data:")
        page.on("console", lambda m: m.type == "error" and errors.append(f"{m.text} {m.location}"))
        page.on("pageerror", lambda error: errors.append(error.stack or str(error)))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.accept()))
        page.on("request", lambda r: r.url.startswith(local_prefixes) or errors.append(r.url))
        yield page


def read_canvas_pixels(page, selector=".vi-frame"):
    """Return a canvas as uint8 [height, width, 4]."""
    data_url = page.locator(selector).first.evaluate("canvas => canvas.toDataURL()")
    return np.array(
        Image.open(io.BytesIO(base64.b64decode(data_url.split(",")[1]))).convert("RGBA")
    )


def wait_for_frame(page, frame):
    expect(page.locator(".vi-frame")).to_have_attribute("data-frame", str(frame))


def read_painted_number(page, frame):
    """Wait until the player shows `frame`, and return the number encoded in its pixels."""
    wait_for_frame(page, frame)
    return read_frame_number(read_canvas_pixels(page)[..., :3])


def locate_frame(page, frame, frame_count, row=".vi-film"):
    """Return the screen position of `frame` in a timeline row that shows the whole video."""
    plot = page.locator(f"{row} .vi-plot")
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    return box["x"] + box["width"] * (frame + 0.5) / frame_count, box["y"] + box["height"] / 2


@contextmanager
def start_jupyterlab(directory, cells):
    """Serve a notebook of `cells`, isolated from the user's settings, and yield its URL."""
    directory, token = Path(directory), secrets.token_hex(16)
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(
        cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel
    )
    nbformat.write(notebook, directory / "player.ipynb")
    variables = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(directory / ".jupyter" / name) for name in variables}
    settings = Path(environment["JUPYTER_CONFIG_DIR"], "labconfig")
    settings.mkdir(parents=True)
    (settings / "page_config.json").write_text(json.dumps(_LAB_PAGE_CONFIG))
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += ["--port=0", f"--IdentityProvider.token={token}", "--log-level=ERROR"]
    command += [
        "--expose-app-in-browser",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
    ]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen(command, cwd=directory, env=environment) as process:
        try:
            yield f"{_wait_for_url(process, directory)}lab/tree/player.ipynb?token={token}"
        finally:
            process.terminate()
            process.wait(60)


def _wait_for_url(process, directory):
    while process.poll() is None:
        for file in directory.glob(".jupyter/JUPYTER_RUNTIME_DIR/jpserver-*.json"):
            if (text := file.read_text()).endswith("}"):
                return json.loads(text)["url"]
        time.sleep(0.1)
    raise RuntimeError("JupyterLab did not start: see its stderr")


def run_cell(page, index, wait=True):
    """Run a cell of the open notebook, and return it when it is done, or without `wait` at once."""
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )
    page.evaluate(
        """([index, wait]) => {
            jupyterapp.shell.currentWidget.content.activeCellIndex = index;
            const completion = jupyterapp.commands.execute("notebook:run-cell");
            return wait && completion;
        }""",
        [index, wait],
    )
    return page.locator(f'.jp-Cell[data-windowed-list-index="{index}"]')
