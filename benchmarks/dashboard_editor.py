"""The one-image labeller in headless Chromium, which draws without a GPU and shares the cores with the server."""

import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np
from playwright.sync_api import Browser, Page

import siftlake
from benchmarks.dashboard import create_labelled_lake
from benchmarks.harness import Row, Workspace
from tests.support.browser import build_page_url, launch_chromium, serve_dashboard

OBJECT_COUNT = 500
FRAME_COUNT = 240
BATCH_SIZE = 20
SECONDS_PER_IMAGE = 0.6  # a fast annotator, who does not wait for the previous save
# From a key to the frame after the one in which the next original is painted and can be labelled.
NEXT_IMAGE_SCRIPT = """async (root, key) => {
    const getImage = () => root.querySelector('.stage img');
    const [previousPath, startTime] = [getImage().alt, performance.now()];
    document.body.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true}));
    do {
        await new Promise(requestAnimationFrame);
        if (performance.now() - startTime > 30000) throw Error(`The key ${key} brought no image.`);
    } while (getImage().alt === previousPath || !getImage().naturalWidth || root.ariaBusy === 'true');
    await new Promise(requestAnimationFrame);
    return (performance.now() - startTime) / 1000;
}"""
# Moves the pressed mouse along half a circle, one step in each frame, and returns the seconds between frames.
DRAG_SCRIPT = """async (stage, [x, y, frameCount]) => {
    const times = [];
    for (let frame = 0; frame <= frameCount; frame++) {
        times.push(await new Promise(requestAnimationFrame));
        const angle = (Math.PI * frame) / frameCount;
        const position = {clientX: x + 60 - 60 * Math.cos(angle), clientY: y + 60 * Math.sin(angle)};
        stage.dispatchEvent(new PointerEvent('pointermove', {pointerId: 1, pointerType: 'mouse', ...position}));
    }
    return times.slice(1).map((time, index) => (time - times[index]) / 1000);
}"""


def _open_page(browser: Browser, url: str, url_path: str, **parameters: str) -> Page:
    page = browser.new_page(viewport={"width": 1440, "height": 860})
    page.set_default_timeout(60_000)
    page.goto(build_page_url(url, url_path, annotator="ann", **parameters))
    return page


def _time_next_images(page: Page, description: str, key: str) -> Row:
    root = page.locator(".labeller[aria-busy=false], .viewer").last
    times = []
    for _ in range(BATCH_SIZE - 1):
        root.locator(".stage img").wait_for()
        time.sleep(SECONDS_PER_IMAGE)
        times.append(root.evaluate(NEXT_IMAGE_SCRIPT, key))
    return Row(description, f"{median(times):.3f} s, at worst {max(times):.3f} s")


def measure_next_image(workspace: Workspace) -> Iterator[Row]:
    lake = create_labelled_lake(workspace)
    siftlake.select(lake, n=BATCH_SIZE, annotator="ann", strategy="random")
    with serve_dashboard(lake) as url, launch_chromium() as browser:
        page = _open_page(browser, url, "label", task="classify")
        yield _time_next_images(page, "the next image after a label, 100,000 samples", "1")
        yield _time_next_images(page, "the previous, finished image, 100,000 samples", "PageUp")
        page.close()
        page = _open_page(browser, url, "explore")
        page.locator(".tile").first.click()
        yield _time_next_images(page, "the next result in the viewer, 100,000 samples", "PageDown")
        page.get_by_role("button", name="Draw boxes").click()
        page.locator(".labeller").wait_for()
        yield _time_next_images(page, "the next result after saving boxes, 100,000 samples", "Enter")


def _create_random_boxes(width: int, height: int) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    sides = rng.uniform(15, 60, (OBJECT_COUNT, 2))
    corners = rng.uniform(0, (width, height) - sides)
    return [
        {"label": f"class {index % 8}", "x1": x, "y1": y, "x2": x + box_width, "y2": y + box_height}
        for index, (x, y, box_width, box_height) in enumerate(np.hstack([corners, sides]).tolist())
    ]


def _time_drag(page: Page, description: str, x: float, y: float, button: Any = "left") -> Row:
    """Drag from the screen point (x, y)."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")

    def read_cpu_seconds() -> float:
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(float(metric["value"]) for metric in metrics if metric["name"] == "ThreadTime")

    page.mouse.move(x, y)
    page.mouse.down(button=button)
    cpu_start = read_cpu_seconds()
    intervals = page.locator(".stage").evaluate(DRAG_SCRIPT, [x, y, FRAME_COUNT])
    cpu_ms = 1000 * (read_cpu_seconds() - cpu_start) / FRAME_COUNT
    page.mouse.move(x + 120, y + 40)
    page.mouse.up(button=button)
    frame_rate = f"{FRAME_COUNT / sum(intervals):.1f} frames/s, {cpu_ms:.1f} ms of main-thread CPU a frame"
    return Row(f"{description}, {OBJECT_COUNT} objects", frame_rate)


def measure_dragging(workspace: Workspace) -> Iterator[Row]:
    lake = workspace.create_empty_directory() / "lake"
    siftlake.ingest(lake, workspace.data_directory / "bccd/JPEGImages/BloodImage_00000.jpg", labels="none")
    sample_id, width, height = siftlake.sql(lake, "SELECT id, width, height FROM samples").row(0)
    siftlake.annotate(lake, "ann", boxes={sample_id: _create_random_boxes(width, height)})
    with serve_dashboard(lake) as url, launch_chromium() as browser:
        page = _open_page(browser, url, "label", task="detect", sample=sample_id)
        page.get_by_text(f"Objects ({OBJECT_COUNT})").wait_for()
        time.sleep(1)
        frame = page.locator(".stage .frame").bounding_box()
        assert frame
        x, y = frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] / 2
        yield _time_drag(page, "drawing a box", x, y)
        page.locator(".object-rows .object-row").last.get_by_role("button").first.click()  # the new box
        yield _time_drag(page, "moving a box", x + 60, y + 20)
        page.get_by_text(f"Objects ({OBJECT_COUNT + 1})").wait_for()  # the second drag drew nothing
        yield _time_drag(page, "panning", x, y, "middle")
        assert page.locator(".stage .frame").bounding_box() != frame
