"""The editor's SAM 2 tools: their speed, the clicks that an outline takes, and the search for similar objects."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import mean, median
from timeit import timeit
from typing import NamedTuple

import cv2
import numpy as np
import psutil
from playwright.sync_api import Browser

import siftlake
from benchmarks.harness import Row, Workspace, format_comparison
from benchmarks.simulated_clicks import (
    ClickResult,
    PlainSam,
    count_polygon_vertices,
    find_next_click,
    simulate_clicks,
)
from siftlake import defaults
from siftlake.arrays import Mask, Pixels, get_evenly_spaced_indices
from siftlake.formats.annotations.geometry import parse_outline, rasterise_outline
from siftlake.formats.annotations.schema import ImageAnnotation, Shape
from siftlake.lake.store import Lake
from siftlake.media.image import decode_image
from siftlake.pipelines.datasets.image_encodings import EncodingSource
from siftlake.pipelines.datasets.image_prompting import ImagePrompter, list_objects
from siftlake.prompting.examples import Example
from siftlake.prompting.schema import Candidate, Click, Prompt
from siftlake.training.runtime import compute_box_iou
from tests.support.browser import DOUBLE_PRESS_MS, build_page_url, launch_chromium, serve_dashboard, wait_until

CLICK_IMAGE_COUNT, EXAMPLE_IMAGE_COUNT, TIMED_IMAGE_COUNT = 25, 6, 4
SEARCH_IMAGE_COUNTS = {"bccd": 10, "pennfudan": 25}
EXAMPLES_PER_CLASS = 3
SHOWN_CONFIDENCE = 0.5  # the editor's default
# From the release of the pointer to the frame after the one that draws the outline.
CLICK_TIMER_SCRIPT = """(root) => root.addEventListener('pointerup', () => {
    const startTime = performance.now();
    window.clickSeconds = (async () => {
        while (!root.querySelector('.tool-commands button')) await new Promise(requestAnimationFrame);
        await new Promise(requestAnimationFrame);
        return (performance.now() - startTime) / 1000;
    })();
}, true)"""
OBJECTS_QUERY = """
    SELECT id, content_hash, uri, list({label: label, x1: x1, y1: y1, x2: x2, y2: y2, outline: outline::VARCHAR}
                                       ORDER BY x1, y1, x2, y2)
    FROM samples JOIN boxes ON id = sample_id GROUP BY id, content_hash, uri, path ORDER BY path"""


class Image(NamedTuple):
    id: str
    content_hash: str
    uri: str
    shapes: list[Shape]

    def load_pixels(self) -> Pixels:
        return decode_image(Path(self.uri).read_bytes()).rgb

    def list_masks(self) -> list[Mask]:
        size = self.load_pixels().shape[1::-1]
        return [rasterise_outline(parse_outline(shape.outline), *size) for shape in self.shapes]


class ImageSet:
    """A data set's images in path order. The constants were chosen on even positions, so only odd ones are scored."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.lake = workspace.scratch_directory / f"assistance-{name}"
        if not self.lake.exists():
            siftlake.ingest(self.lake, workspace.data_directory / name)
        rows = siftlake.sql(self.lake, OBJECTS_QUERY).iter_rows()
        self.images = [Image(*row, [Shape(**fields) for fields in objects]) for *row, objects in rows]
        self.source = EncodingSource(Lake.open(self.lake), defaults.SAM_CHECKPOINT, "cpu")

    def list_scored_images(self, count: int) -> list[Image]:
        return [self.images[2 * index + 1] for index in get_evenly_spaced_indices(len(self.images) // 2, count)]

    def open_image(self, image: Image) -> ImagePrompter:
        return ImagePrompter(self.source, image.content_hash, image.load_pixels)

    def describe_examples(self, image: Image) -> list[Example]:
        return self.open_image(image).describe_examples(list_objects(ImageAnnotation("", shapes=image.shapes)))

    def load_examples(self) -> list[Example]:
        return [
            example for image in self.images[::8][:EXAMPLE_IMAGE_COUNT] for example in self.describe_examples(image)
        ]


def time_encoding(encode: Callable[[Pixels], object], images: Sequence[Pixels]) -> list[float]:
    """Return the seconds for each of `images` after the first, which warms up."""
    return [timeit(partial(encode, pixels), number=1) for pixels in images][1:]


def measure_speed(workspace: Workspace) -> Iterator[Row]:
    image_set, plain = ImageSet(workspace, "pennfudan"), PlainSam()
    images = image_set.list_scored_images(CLICK_IMAGE_COUNT)[:TIMED_IMAGE_COUNT]
    plain_seconds = median(time_encoding(plain.encode, [image.load_pixels() for image in images]))
    for description, size in (("a 4:3 image", (640, 480)), ("a square image", (640, 640))):
        resized = [cv2.resize(image.load_pixels(), size) for image in images]
        seconds = median(time_encoding(image_set.source.segmenter.encode, resized))
        yield format_comparison(f"encoding {description}", seconds, "transformers", plain_seconds)
    with serve_dashboard(image_set.lake) as url, launch_chromium() as browser:
        times = [seconds for image in images for seconds in time_clicks(browser, url, image_set, image)]
    yield Row(
        f"a click's outline in the browser, {len(times)} clicks", f"{median(times):.3f} s, at worst {max(times):.3f} s"
    )


def time_clicks(browser: Browser, url: str, image_set: ImageSet, image: Image) -> list[float]:
    """Return the seconds of each click, once the server has encoded the image and read its examples."""
    page = browser.new_page(viewport={"width": 1440, "height": 860})
    page.goto(build_page_url(url, "label", annotator="ann", task="detect", sample=image.id))
    page.locator(".labeller[aria-busy=false] .stage img").wait_for()
    with page.expect_response("**/assist/prepare*", timeout=120_000):
        page.keyboard.press("a")
    (server,) = (child for child in psutil.Process().children() if "ui" in child.cmdline())
    wait_until(lambda: server.cpu_percent(interval=1) < 5)
    page.locator(".labeller").evaluate(CLICK_TIMER_SCRIPT)
    frame, times = page.locator(".stage .frame").bounding_box(), []
    for mask in image.list_masks() * 2:
        x, y, _ = np.multiply(find_next_click(np.zeros_like(mask), mask), frame["width"] / mask.shape[1])
        page.mouse.click(frame["x"] + x, frame["y"] + y)
        times.append(page.evaluate("window.clickSeconds"))
        page.keyboard.press("Escape")
        page.wait_for_timeout(DOUBLE_PRESS_MS)
    page.close()
    return times


def handle_clicks(
    prompter: ImagePrompter, examples: Sequence[Example], clicks: tuple[Click, ...], previous: Candidate | None
) -> tuple[Mask, Candidate]:
    """Return the pixels of the simplified outline that the editor shows first."""
    candidate = prompter.outline_object(Prompt(clicks), examples, previous)[0]
    return rasterise_outline(candidate.to_polygons(), *candidate.image_size), candidate


def count_plain_clicks(images: Sequence[Image]) -> list[ClickResult]:
    plain = PlainSam()
    handlers = ((image, plain.encode(image.load_pixels())) for image in images)
    return [simulate_clicks(handler, mask) for image, handler in handlers for mask in image.list_masks()]


def count_clicks(image_set: ImageSet, images: Sequence[Image], examples: Sequence[Example]) -> list[ClickResult]:
    handlers = ((image, partial(handle_clicks, image_set.open_image(image), examples)) for image in images)
    return [simulate_clicks(handler, mask) for image, handler in handlers for mask in image.list_masks()]


def format_clicks(results: Sequence[ClickResult]) -> str:
    click_count, first_iou, reached_fraction = np.mean(results, axis=0)
    return f"{click_count:.2f} clicks, {reached_fraction:.0%} reached; IoU {first_iou:.2f} after one"


def measure_clicks(workspace: Workspace) -> Iterator[Row]:
    image_set = ImageSet(workspace, "pennfudan")
    images = image_set.list_scored_images(CLICK_IMAGE_COUNT)
    plain_results = count_plain_clicks(images)
    for description, examples in (("no finished object", []), ("with examples", image_set.load_examples())):
        results = count_clicks(image_set, images, examples)
        savings = np.subtract(plain_results, results, dtype=float)[:, 0]
        margin = 1.96 * savings.std(ddof=1) / np.sqrt(len(savings))
        yield Row(
            f"clicks to IoU 0.85, {len(results)} objects, {description} ({len(examples)})",
            format_clicks(results),
            f"plain SAM 2: {format_clicks(plain_results)}",
            f"{savings.mean():.2f} ± {margin:.2f} fewer",
        )
    click_count = mean(result.click_count for result in results)
    vertex_count = mean(count_polygon_vertices(mask) for image in images for mask in image.list_masks())
    description = "the same, against a polygon of IoU 0.85"
    yield Row(
        description, f"{click_count:.2f} clicks", f"{vertex_count:.1f} vertices", f"{vertex_count / click_count:.1f}x"
    )


def count_correct_proposals(image_set: ImageSet, image: Image, examples: Sequence[Example]) -> tuple[int, int, int]:
    """Return the numbers of true positives at a box IoU of 0.5, of shown proposals, and of true objects."""
    matches = image_set.open_image(image).find_similar(examples)
    shown = [match for match in matches if match.confidence >= SHOWN_CONFIDENCE]
    boxes = np.array([(shape.x1, shape.y1, shape.x2, shape.y2) for shape in image.shapes])
    labels = np.array([shape.label for shape in image.shapes])
    is_found = np.zeros(len(boxes), bool)
    for match in shown:
        ious = compute_box_iou(np.array([match.box]), boxes)[0] * (labels == match.example.label) * ~is_found
        is_found[ious.argmax()] |= ious.max() >= defaults.MATCH_IOU
    return int(is_found.sum()), len(shown), len(boxes)


def measure_search(workspace: Workspace) -> Iterator[Row]:
    """Each scored image gets its own random examples, from the images that `load_examples` reads."""
    for name, image_count in SEARCH_IMAGE_COUNTS.items():
        image_set, rng = ImageSet(workspace, name), np.random.default_rng(0)
        images, pool = image_set.list_scored_images(image_count), image_set.load_examples()
        counts = [count_correct_proposals(image_set, image, draw_examples(pool, rng)) for image in images]
        correct_count, shown_count, true_count = np.sum(counts, axis=0)
        yield Row(
            f"find more, {name}, {true_count} objects, from {EXAMPLES_PER_CLASS} examples of each class",
            f"precision {correct_count / shown_count:.2f}, recall {correct_count / true_count:.2f}",
        )


def draw_examples(pool: Sequence[Example], rng: np.random.Generator) -> list[Example]:
    """Return at most EXAMPLES_PER_CLASS examples of each class."""
    shuffled = [pool[index] for index in rng.permutation(len(pool))]
    labels = sorted({example.label for example in pool})
    by_class = ([example for example in shuffled if example.label == label] for label in labels)
    return [example for examples in by_class for example in examples[:EXAMPLES_PER_CLASS]]
