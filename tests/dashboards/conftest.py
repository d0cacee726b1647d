"""One lake, server and browser for all the browser tests. Each test writes to its own label set."""

import os
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import siftlake
from tests.support.browser import CHROMIUM, build_page_url, launch_chromium, serve_dashboard
from tests.support.clustered_lake import add_images, import_labels, list_images_in_split

TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="session")
def chromium():
    if not (CHROMIUM or os.environ.get("CI")):
        pytest.skip("Chromium is not on the PATH")
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def dashboard(tmp_path_factory, chromium):
    """The data set `images`: 150 clustered images, labelled in the label set `default` with two errors, and audited."""
    root = tmp_path_factory.mktemp("dashboard")
    lake = root / "lake"
    add_images(lake, root / "images", 150)
    siftlake.split(lake)
    mislabelled_numbers = list_images_in_split(lake, "train")[:2]
    import_labels(lake, {number: number + (number in mislabelled_numbers) for number in range(150)})
    siftlake.audit(lake)
    with serve_dashboard(lake) as url:
        yield SimpleNamespace(lake=lake, url=url, browser=chromium, mislabelled_numbers=mislabelled_numbers)


@pytest.fixture
def open_page(dashboard):
    """Yield a function that opens a page in a new browser context, as another person would.

    Fail if a page throws, shows a traceback, or requests another host.
    """
    pages, page_errors = [], []

    def open_new_page(url_path, label_set="default", annotator="ann", dataset="images", query=None, **context_options):
        page = dashboard.browser.new_page(**{"viewport": {"width": 1300, "height": 800}, **context_options})
        pages.append(page)
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: page_errors.append(error.stack))
        page.on("console", lambda message: "Content Security" in message.text and page_errors.append(message.text))
        parameters = {"annotator": annotator, "dataset": dataset, "label_set": label_set, **(query or {})}
        page.goto(build_page_url(dashboard.url, url_path, **parameters))
        return page

    yield open_new_page
    traceback_count = sum(page.get_by_test_id("stException").count() for page in pages)
    for page in pages:
        page.context.close()
    assert (traceback_count, page_errors) == (0, [])
