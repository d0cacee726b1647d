"""The editor's SAM 2 tools. Their routes run in this process, which saves the server from importing PyTorch."""

import json
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.testclient import TestClient

import siftlake
from siftlake.dashboards.assist_routes import create_assist_routes
from siftlake.dashboards.services.assistance import Assistant
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.formats.annotations.geometry import create_rectangle
from siftlake.lake.store import Lake
from siftlake.prompting import regions
from tests.support.basics import query_rows
from tests.support.browser import wait_until
from tests.support.editor import open_queue


@pytest.fixture(autouse=True)
def _use_small_inputs(monkeypatch):
    monkeypatch.setattr(regions, "INPUT_SIZES", [(64, 64)])


def create_client(lake, checkpoint):
    return TestClient(Starlette(routes=create_assist_routes(CachedReader(Lake.open(lake)), checkpoint, "cpu")))


def serve_assistance(editor, checkpoint, **answers):
    """Forward the page's requests to the routes, and record their bodies by action.

    A random model's masks are noise, so a successful answer is replaced by that in `answers`.
    """
    client, bodies = create_client(editor.lake, checkpoint), SimpleNamespace(prepare=[], outline=[], similar=[])

    def handle_route(route):
        url = urlsplit(route.request.url)
        action = url.path.rpartition("/")[2]
        response = client.post(f"{url.path}?{url.query}", content=route.request.post_data)
        getattr(bodies, action).append(route.request.post_data_json)
        body = answers.get(action) if response.is_success else response.json()
        route.fulfill(status=response.status_code, body=json.dumps(body))

    editor.page.route("**/lake/assist/*", handle_route)
    return bodies


def create_shape(*box, **fields):
    corners = dict(zip(("x1", "y1", "x2", "y2"), box, strict=True))
    return {**corners, "outline": json.dumps([create_rectangle(*box)]), **fields}


def test_clicks_are_cycled_undone_and_stored_and_similar_objects_follow_in_the_queue(dashboard, open_page, tiny_sam):
    editor = open_queue(dashboard, open_page, "assisted_boxes", "detect", ["hole", "dent"])
    page, candidates = editor.page, [create_shape(2, 2, 8, 8), create_shape(2, 2, 12, 12)]
    confidences = {14: 0.9, 20: 0.8, 26: 0.45}
    proposals = [create_shape(x, 20, x + 4, 24, label="dent", confidence=value) for x, value in confidences.items()]
    bodies = serve_assistance(editor, tiny_sam, outline={"candidates": candidates, "label": "hole"}, similar=proposals)
    editor.press("a")
    frame_box = editor.get_frame_box()
    editor.click((5, 5))
    expect(page.get_by_role("button", name="Next candidate")).to_be_visible()
    assert editor.get_frame_box() == frame_box
    editor.press("a")
    editor.click((10, 10), (20, 10))  # inside and outside
    editor.press("Enter")
    expect(page.locator(".object-rows .chip")).to_have_text(["dent"])  # the class that was chosen by hand
    assert [point[2] for point in bodies.outline[-1]["points"]] == [True, False, True]
    assert bodies.outline[1]["previous"] == candidates[1]["outline"]
    assert len(bodies.prepare[0]) == 8
    editor.press("Control+z", "Control+z", "Control+z", "Enter")
    editor.drag((2, 2), (8, 8))
    editor.press("Enter")
    expect(page.locator(".object-rows .chip")).to_have_text(["dent", "hole"])  # the suggested class

    editor.press("d")
    expect(page.get_by_role("button", name="Accept 2")).to_be_visible()
    editor.press("Enter", "Control+z", "]")
    page.keyboard.down("Shift")
    editor.click((22, 22))
    page.keyboard.up("Shift")
    editor.click((28, 22))
    assert editor.load_boxes(editor.save()) == [("dent", 2, 2, 12, 12), ("dent", 26, 20, 30, 24), ("hole", 2, 2, 8, 8)]

    page.get_by_role("button", name="Accept 3").click()
    path = editor.save()
    assert editor.load_outlines(path) == [proposal["outline"] for proposal in proposals]


def test_an_outline_is_painted_into_a_mask(dashboard, open_page, tiny_sam):
    editor = open_queue(dashboard, open_page, "assisted_masks", "segment", ["rust"])
    serve_assistance(editor, tiny_sam, outline={"candidates": [create_shape(2, 4, 8, 10)], "label": None})
    editor.press("a")
    editor.click((5, 5))
    editor.press("Enter")
    expect(editor.page.locator(".object-rows .chip")).to_have_text(["background", "rust"])
    rows, columns = np.nonzero(editor.load_mask(editor.save()) == "rust")
    assert (columns.min(), rows.min(), len(rows)) == (2, 4, 36)


def test_without_weights_one_message_says_why_and_the_manual_tools_work(dashboard, open_page, tmp_path):
    editor = open_queue(dashboard, open_page, "assisted_offline", "detect", ["dent"])
    bodies = serve_assistance(editor, str(tmp_path))
    editor.press("a")
    expect(editor.page.locator(".toast")).to_contain_text("Only the manual tools are available. Could not load")
    editor.press("v")
    editor.drag((4, 4), (12, 12))
    assert editor.load_boxes(editor.save()) == [("dent", 4, 4, 12, 12)]
    assert len(bodies.prepare) == 1


def test_examples_come_from_training_images_and_follow_a_renamed_class(labelled_splits, tiny_sam):
    lake, reader = labelled_splits, CachedReader(Lake.open(labelled_splits))
    assistant = Assistant(reader, tiny_sam, "cpu")

    def list_example_classes():
        reader.refresh()
        view = DatasetView(reader, "photos", "default")
        assistant.prepare_queue(view, "detect", "ann", [])
        return [example.label for example in wait_until(lambda: assistant.get_examples(view, "detect"))]

    assert list_example_classes() == ["train"]
    siftlake.classes(lake, rename=["train=dent"])
    assert list_example_classes() == ["dent"]


def test_routes_answer_with_shapes_or_with_the_reason(labelled_splits, tiny_sam):
    client = create_client(labelled_splits, tiny_sam)
    ((content_hash,),) = query_rows(labelled_splits, "SELECT min(content_hash) FROM samples")

    def post(action, label_set="default", **fields):
        parameters = {"dataset": "photos", "label_set": label_set, "task": "detect"}
        return client.post(
            f"/lake/assist/{action}", params=parameters, json={"content_hash": content_hash} | fields
        ).json()

    boxes = [create_shape(1, 1, 40, 40, label="dent")]
    answer = post("outline", points=[[20, 20, True]], boxes=boxes, label="dent")
    assert answer["label"] == "dent"
    assert all(0 <= shape["x1"] < shape["x2"] <= 96 for shape in answer["candidates"])
    assert post("outline", box=[5, 5, 50, 50], boxes=boxes, label="new")["label"] is None
    assert {shape["label"] for shape in post("similar")} == {"train"}
    assert "no example" in post("similar", label_set="other")["error"]
    assert "needs points or a box" in post("outline")["error"]
    assert "no such image" in post("outline", points=[[1, 1, True]], content_hash="00")["error"]


@pytest.fixture
def labelled_splits(small_lake):
    """A lake in which one image of train and one of test have a box, whose class is the name of the split."""
    siftlake.split(small_lake)
    paths = query_rows(small_lake, "SELECT split, min(path) FROM samples WHERE split <> 'val' GROUP BY 1")
    assert len(paths) == 2
    siftlake.annotate(
        small_lake, "ann", boxes={path: [create_shape(0, 0, 96, 72, label=split)] for split, path in paths}
    )
    return small_lake
