"""The editor's tools store exactly what was drawn."""

import json

import numpy as np
import pycocotools.mask
from playwright.sync_api import expect

import siftlake
from tests.support.editor import IMAGE_SIDE, Editor, open_queue


def test_boxes_are_resized_nudged_copied_hidden_locked_and_undone(dashboard, open_page):
    editor = open_queue(dashboard, open_page, "editor_boxes", "detect", ["dent"])
    page = editor.page
    editor.drag((12, 12), (4, 4))
    editor.drag((20, 20), (26, 26))
    editor.click((23, 23))
    editor.press("Delete", "Control+z", "Control+Shift+z")
    assert editor.list_objects() == ["dent"]
    editor.click((8, 8))
    editor.drag((12, 6), (16, 9))  # the right edge, which ignores vertical motion
    editor.drag((4, 4), (2, 3))  # a corner
    editor.press("ArrowDown", "ArrowDown", "Control+z", "Shift+ArrowRight", "ArrowUp", "Control+c")

    for toggle_name in ("Lock dent", "Hide dent"):
        page.get_by_role("button", name=toggle_name).click()
        editor.click((18, 6))
        editor.press("Delete")
        assert editor.list_objects() == ["dent"]
        page.get_by_role("button", name=toggle_name).click()
    page.get_by_role("button", name="Hide all").click()
    assert editor.load_boxes(editor.save()) == [("dent", 12, 2, 26, 11)]

    editor.press("Control+v", "Shift+ArrowRight")  # stops at the edge of the image
    assert editor.load_boxes(editor.save()) == [("dent", 18, 2, 32, 11)]


def test_polygons_are_edited_and_an_rle_outline_moves_with_its_box(dashboard, open_page):
    pixels = np.zeros((IMAGE_SIDE, IMAGE_SIDE), np.uint8, order="F")
    pixels[18:28, 18:28] = np.random.default_rng(0).integers(0, 2, (10, 10))
    rle = pycocotools.mask.encode(pixels)
    rle_outline = json.dumps({"size": rle["size"], "counts": rle["counts"].decode()})
    boxes = [
        {"label": "dent", "outline": "[[2,2,14,2,14,14,2,14]]", "attributes": '{"pose":"left"}'},
        {"label": "hole", "x1": 18, "y1": 18, "x2": 28, "y2": 28, "outline": rle_outline},
    ]
    siftlake.annotate(dashboard.lake, "bob", boxes={"007.png": boxes}, dataset="images", label_set="editor_polygons")
    sample_id = siftlake.sql(dashboard.lake, "SELECT id FROM samples WHERE path = '007.png'", dataset="images").item()
    page = open_page("label", "editor_polygons", query={"task": "detect", "sample": sample_id})
    editor = Editor(page, dashboard.lake, "editor_polygons")
    editor.expect_path("007.png")
    editor.click((8, 8))
    editor.drag((14, 14), (16, 15))  # a vertex
    editor.drag((8, 2), (8, 5))  # an edge's midpoint adds a vertex
    page.mouse.dblclick(*editor.to_screen_points((2, 14))[0])
    editor.click((23, 23))
    editor.press("ArrowRight", "ArrowRight", "ArrowUp")
    editor.save()

    polygon, moved_rle = map(json.loads, editor.load_outlines("007.png"))
    assert np.round(polygon).tolist() == [[2, 2, 8, 5, 14, 2, 16, 15]]
    assert editor.load_boxes("007.png") == [("dent", 2, 2, 16, 15), ("hole", 20, 17, 30, 27)]
    moved_pixels = pycocotools.mask.decode(pycocotools.mask.frPyObjects(moved_rle, IMAGE_SIDE, IMAGE_SIDE))
    assert (moved_pixels == np.roll(pixels, (-1, 2), (0, 1))).all()
    assert editor.query("SELECT attributes->>'pose' FROM boxes WHERE {label_set} AND label = 'dent'") == [("left",)]


def test_a_mask_is_painted_behind_other_classes_and_its_draft_survives_a_reload(dashboard, open_page):
    editor = open_queue(dashboard, open_page, "editor_masks", "segment", ["rust"])
    page = editor.page
    editor.press("]", "]", "]", "]", "'")
    expect(page.get_by_label("Brush size")).to_have_value("30")
    expect(page.locator(".stage .mask")).to_have_css("opacity", "0.6")
    editor.drag((3, 3.5), (29, 3.5))
    editor.drag((3, 10), (29, 10))
    editor.press("Control+z")
    editor.drag((3, 20), (29, 20), button="right")
    editor.press("f")
    editor.add_classes("paint")
    editor.press("p", "o")
    editor.click((8, 1), (16, 1), (16, 12), (8, 12))
    editor.press("Enter", "p")

    page.get_by_role("button", name="Lock paint").click()
    editor.press("e")
    editor.drag((12, 0), (12, 14))
    editor.press("o")
    editor.click((20, 20), (28, 20), (28, 24), (24, 28))
    editor.drag((24, 28), (20, 24))  # a vertex of the open outline
    editor.expect_save_state("1 unsaved draft")
    page.reload()
    editor.wait_until_ready()

    names = editor.load_mask(editor.save())
    assert (names[3, 3:9] == "rust").all()
    assert (names[3, 15:29] == "rust").all()
    assert names[3, 12] == "background"
    assert (names[6:12, 8:16] == "paint").all()
    assert (names[20:24, 20:28] == "paint").all()
    assert (names[6:] != "background").sum() == 6 * 8 + 4 * 8
