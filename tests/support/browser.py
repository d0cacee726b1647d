"""A dashboard server in a subprocess, and headless Chromium to drive it."""

import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit

from playwright.sync_api import sync_playwright

from tests.support.basics import build_cli_command

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
DOUBLE_PRESS_MS = 550


@contextmanager
def serve_dashboard(lake, *arguments, **popen_options):
    """Yield the URL that `siftlake ui` prints, with its token. Fail if the server logs a traceback."""
    log_path = lake.parent / f"{lake.name}.log"
    with log_path.open("w") as log_file:
        command = build_cli_command("ui", "--lake", lake, "--port", 0, *arguments)
        process = subprocess.Popen(command, stderr=log_file, stdout=log_file, **popen_options)
    try:
        yield wait_until(lambda: process.poll() is None and re.search(r"http://\S+(?=\n)", log_path.read_text()))[0]
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(30)
    assert process.returncode == 0
    assert "Traceback" not in log_path.read_text(), log_path.read_text()


def build_page_url(url, page, **parameters):
    """Return the URL of `page`, with the token of `url`."""
    parts = urlsplit(url)
    return parts._replace(path=f"/{page}", query=f"{parts.query}&{urlencode(parameters)}").geturl()


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)


def wait_until(condition, timeout_seconds=90):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def drag_pointer(page, target, *points):
    """Drag through `points`, which are (x, y) fractions of the size of the locator `target`."""
    box = target.bounding_box()
    first, *rest = ((box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in points)
    page.mouse.move(*first)
    page.mouse.down()
    for point in rest:
        page.mouse.move(*point, steps=3)
    page.mouse.up()


def add_class(page, name):
    """Choose the class `name` in the class panel, adding it if it is new."""
    page.keyboard.press("n")
    page.keyboard.type(name)
    page.keyboard.press("Enter")


def press_after_viewing(page, key):
    """Press `key` late enough that the page does not take it for the second half of a double press."""
    page.wait_for_timeout(DOUBLE_PRESS_MS)
    page.keyboard.press(key)
