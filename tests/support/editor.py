"""A driver for the one-image labeller, on the 32 x 32 images of the `dashboard` fixture."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import Page, expect

import siftlake
from tests.support.basics import query_rows

IMAGE_SIDE = 32
REPEAT_INTERVAL_MS = 500  # as in dom.js
NEXT_FRAME_SCRIPT = "() => new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))"


@dataclass
class Editor:
    page: Page
    lake: Path
    label_set: str

    def get_path(self):
        return self.page.locator(".stage img").get_attribute("alt")

    def expect_path(self, path):
        expect(self.page.locator(".stage img")).to_have_attribute("alt", path)
        self.wait_until_ready()

    def wait_until_ready(self):
        expect(self.page.locator(".labeller[aria-busy=false] .stage img")).to_have_js_property("complete", True)

    def wait_until_seen(self):
        """Wait until a repeated Enter no longer counts as a double press."""
        self.wait_until_ready()
        self.page.wait_for_timeout(REPEAT_INTERVAL_MS + 50)

    def expect_save_state(self, text="All saved"):
        expect(self.page.locator(".save-state")).to_have_text(text)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def add_classes(self, *names):
        for name in names:
            self.press("n")
            self.page.keyboard.type(name)
            self.press("Enter")

    def get_frame_box(self):
        """Return the image's bounding box on the screen, once pending changes are drawn."""
        self.page.evaluate(NEXT_FRAME_SCRIPT)
        return self.page.locator(".stage .frame").bounding_box()

    def to_screen_points(self, *points):
        box = self.get_frame_box()
        scale = box["width"] / IMAGE_SIDE
        return [(box["x"] + x * scale, box["y"] + y * scale) for x, y in points]

    def drag(self, *points, button="left"):
        """Drag through `points`, in image pixels. One point is a click."""
        first, *rest = self.to_screen_points(*points)
        self.page.mouse.move(*first)
        self.page.mouse.down(button=button)
        for point in rest:
            self.page.mouse.move(*point)
        self.page.mouse.up(button=button)

    def click(self, *points):
        for point in self.to_screen_points(*points):
            self.page.mouse.click(*point)

    def save(self):
        """Save the current image with the button, wait for the result, and return its path."""
        path = self.get_path()
        self.page.get_by_role("button", name="Save and go on").click()
        self.expect_save_state()
        return path

    def list_objects(self):
        """Return the class of each row of the object list."""
        return self.page.locator(".object-rows .chip").all_text_contents()

    def query(self, query):
        return query_rows(self.lake, query.format(label_set=f"label_set = '{self.label_set}'"), dataset="images")

    def load_boxes(self, path):
        """Return the stored (label, x1, y1, x2, y2) of the image, rounded to whole pixels and sorted."""
        columns = "label, round(x1), round(y1), round(x2), round(y2)"
        return sorted(self.query(f"SELECT {columns} FROM boxes {_filter_by_path(path)}"))

    def load_outlines(self, path):
        return [row[0] for row in self.query(f"SELECT outline FROM boxes {_filter_by_path(path)} ORDER BY x1")]

    def load_mask(self, path):
        """Return the stored class name of each pixel."""
        ((uri, legend),) = self.query(f"SELECT masks.uri, legend FROM masks {_filter_by_path(path)}")
        return np.vectorize({entry["value"]: entry["label"] for entry in legend}.get, otypes=[object])(Image.open(uri))

    def list_annotated_paths(self):
        query = "SELECT path FROM annotations JOIN samples ON id = sample_id WHERE {label_set} ORDER BY created_at"
        return [row[0] for row in self.query(query)]


def _filter_by_path(path):
    return f"JOIN samples ON id = sample_id WHERE {{label_set}} AND path = '{path}'"


def open_queue(dashboard, open_page, label_set, task, class_names=(), **page_options):
    """Queue eight samples for `task` in the new `label_set`, and return the Editor that shows the first."""
    scope = {"dataset": "images", "label_set": label_set}
    siftlake.select(dashboard.lake, n=8, annotator="ann", task=task, strategy="random", **scope)
    editor = Editor(open_page("label", label_set, query={"task": task}, **page_options), dashboard.lake, label_set)
    editor.wait_until_ready()
    editor.add_classes(*class_names)
    editor.expect_save_state()
    return editor
