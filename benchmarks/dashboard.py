"""The dashboard in headless Chromium, which shares the two cores with the server."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, Page

import siftlake
from benchmarks.harness import Row, Workspace
from benchmarks.scale import create_large_lake
from tests.support.browser import build_page_url, drag_pointer, launch_chromium, serve_dashboard

FIRST_LOAD_COUNT = 3
BATCH_SIZE = 20
PAUSE_SECONDS = 1  # between two steps
# The first two rows of the grid are decoded, and the first tile is not marked as stale.
PHOTOS_LOADED_SCRIPT = """() => {
    const host = [...document.querySelectorAll('*')].find((node) => node.shadowRoot?.querySelector('.results .tile'));
    const tiles = [...(host?.shadowRoot.querySelectorAll('.tile') ?? [])].slice(0, 12);
    return tiles.length && !tiles[0].stale && tiles.every((tile) => tile.querySelector('img').naturalWidth);
}"""
WAIT_FOR_TEXT_SCRIPT = """async (node, text) => {
    while (!node.textContent.includes(text)) await new Promise((resolve) => setTimeout(resolve, 10));
}"""

type Step = Callable[[], object]


def _time_steps(*steps: Step) -> float:
    started = time.perf_counter()
    for step in steps:
        step()
    return time.perf_counter() - started


def _time_grid_update(page: Page, step: Step) -> float:
    """Return the seconds from the start of `step` until the grid shows its new images."""
    page.locator(".results .tile").evaluate_all("(tiles) => tiles.forEach((tile) => (tile.stale = true))")
    seconds = _time_steps(step, lambda: page.wait_for_function(PHOTOS_LOADED_SCRIPT, polling=20))
    page.locator(".map .chip").first.wait_for()
    time.sleep(PAUSE_SECONDS)
    return seconds


def _format_row(description: str, times: list[float]) -> Row:
    return Row(description, f"{median(times):.2f} s, at worst {max(times):.2f} s")


def _measure_filters(page: Page) -> Iterator[Row]:
    def apply_condition(condition: str) -> float:
        page.get_by_label("SQL condition").fill(condition)
        return _time_grid_update(page, partial(page.keyboard.press, "Enter"))

    def measure_steps(description: str, steps: list[Step]) -> Row:
        times = [_time_grid_update(page, step) for step in steps]
        _time_grid_update(page, page.get_by_role("button", name="Clear filters").click)
        return _format_row(description, times)

    conditions = [f"label = '{label}' AND brightness > 0.3" for label in "357"] + ["issues IS NULL", "source IS NULL"]
    yield _format_row("a filter in SQL", list(map(apply_condition, conditions)))
    apply_condition("")
    yield measure_steps("a filter on a class", [page.get_by_label(f"label: {label}").click for label in "86421"])
    yield measure_steps(
        "a filter on a range", [partial(page.get_by_label("brightness minimum slider").press, "PageUp")] * 5
    )
    lassos = [((0.02, 0.02), (right, 0.02), (0.02, 0.9)) for right in (0.6, 0.75, 0.9)]
    plot = page.locator(".map .plot")
    yield measure_steps("a lasso, drawing it included", [partial(drag_pointer, page, plot, *lasso) for lasso in lassos])
    sort_by_similarity = page.locator(".results .tile .similar").nth(7).click
    yield _format_row(
        "the first sort by similarity, which builds the index", [_time_grid_update(page, sort_by_similarity)]
    )
    yield measure_steps("a later sort by similarity", [sort_by_similarity] * 5)


def _measure_batch(page: Page) -> Iterator[Row]:
    page.get_by_role("link", name="Label").click()
    page.get_by_role("button", name="Get a batch").click()
    labeller = page.locator(".labeller")
    page.locator(".labeller[aria-busy=false] .stage img").wait_for()
    time.sleep(1)

    def time_label(*expected_texts: str) -> float:
        waits = [partial(labeller.evaluate, WAIT_FOR_TEXT_SCRIPT, text) for text in expected_texts]
        seconds = _time_steps(partial(page.keyboard.press, "1"), *waits)
        time.sleep(0.5)  # a faster second press is ignored as a double press
        return seconds

    yield _format_row("a label saved", [time_label(f" {count} done", "All saved") for count in range(1, BATCH_SIZE)])
    yield Row("from a batch's last label to the next batch", f"{time_label(f'{BATCH_SIZE} left'):.1f} s")


def create_labelled_lake(workspace: Workspace) -> Path:
    """Return a lake of 100,000 samples, of which 5,000 have a label."""
    lake, true_labels = create_large_lake(workspace)
    true_labels.sample(5000, seed=0).write_csv(lake.parent / "labels.csv")
    siftlake.label(lake, lake.parent / "labels.csv")
    return lake


def _measure_first_load(browser: Browser, url: str) -> Row:
    """Leave the Explore page open as the only page of `browser`."""
    time.sleep(5)  # the time that a person takes to open the address
    times = []
    for _ in range(FIRST_LOAD_COUNT):
        for context in browser.contexts:
            context.close()
        page = browser.new_page(viewport={"width": 1440, "height": 860})  # with an empty cache
        page.set_default_timeout(120_000)
        address = build_page_url(url, "explore", annotator="ann")
        times.append(_time_grid_update(page, partial(page.goto, address, wait_until="commit")))
    return _format_row("first photos, in a new browser", times)


def measure_latency(workspace: Workspace) -> Iterator[Row]:
    with serve_dashboard(create_labelled_lake(workspace)) as url, launch_chromium() as browser:
        yield _measure_first_load(browser, url)
        page = browser.contexts[0].pages[0]
        yield from _measure_filters(page)
        yield from _measure_batch(page)
