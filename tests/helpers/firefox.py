"""Driving the system's Firefox over Marionette. Playwright needs its own build of Firefox."""

import base64
import io
import shutil
from contextlib import contextmanager

import numpy as np
from marionette_driver import By, Wait
from marionette_driver.errors import NoSuchElementException, StaleElementException
from marionette_driver.marionette import Marionette
from PIL import Image

from tests.helpers.browser import TIMEOUT_MS
from tests.helpers.numbered_videos import read_frame_number


def find_firefox():
    return shutil.which("firefox-esr") or shutil.which("firefox")


class FirefoxPage:
    """A tab. Methods take CSS selectors, and wait for their elements."""

    def __init__(self, driver, download_directory):
        self.driver, self.download_directory = driver, download_directory

    def wait_until(self, condition):
        ignored = NoSuchElementException, StaleElementException
        wait = Wait(self.driver, TIMEOUT_MS / 1000, ignored_exceptions=ignored)
        return wait.until(lambda _: condition())

    def find_element(self, selector):
        return self.wait_until(lambda: self.driver.find_element(By.CSS_SELECTOR, selector))

    def wait_for_text(self, selector, text):
        self.wait_until(lambda: text in self.find_element(selector).text)

    def click_text(self, text):
        path = f"//*[self::a or self::button][normalize-space()='{text}' or b='{text}']"
        self.wait_until(lambda: self.driver.find_element(By.XPATH, path)).click()

    def press_keys(self, *keys):
        self.driver.actions.sequence("key", "keyboard").send_keys(keys).perform()

    def drag_pointer(self, selector, start, end):
        """Drag between two points, given as fractions of the element's size."""
        box = self.find_element(selector).rect
        start, end = (
            (round(box["x"] + x * box["width"]), round(box["y"] + y * box["height"]))
            for x, y in (start, end)
        )
        mouse = self.driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.pointer_move(*start).pointer_down().pointer_move(*end).pointer_up().perform()

    def read_painted_number(self, frame):
        """Wait until the player shows `frame`, and return the number encoded in its pixels."""
        canvas = self.find_element(f'.vi-frame[data-frame="{frame}"]')
        data_url = self.driver.execute_script("return arguments[0].toDataURL()", [canvas])
        image = Image.open(io.BytesIO(base64.b64decode(data_url.split(",")[1])))
        return read_frame_number(np.array(image.convert("RGB")))

    def wait_for_download(self, name):
        path = self.download_directory / name
        self.wait_until(lambda: path.exists() and path.stat().st_size)
        return path


@contextmanager
def launch_firefox(directory):
    """Yield a `FirefoxPage`, with its profile, log and downloads in `directory`."""
    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(directory),
        "browser.download.alwaysOpenPanel": False,
    }
    options = {"workspace": str(directory), "gecko_log": str(directory), "prefs": preferences}
    driver = Marionette(port=0, app="fxdesktop", bin=find_firefox(), headless=True, **options)
    try:
        driver.start_session()
        driver.set_window_rect(width=1366, height=768)
        yield FirefoxPage(driver, directory)
    finally:
        driver.cleanup()
