"""No drawing is lost: not to a save, a change of page, a reload or a failed request."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.editor import open_queue

WRITE_URL = "**/lake/write"


def test_saving_closes_an_open_outline_and_edits_to_a_finished_image_survive(dashboard, open_page):
    editor = open_queue(dashboard, open_page, "editor_drafts", "detect", ["dent"])
    page, path = editor.page, editor.get_path()
    editor.press("o")
    editor.click((4, 4), (12, 4))
    page.get_by_role("button", name="Save and go on").click()
    expect(page.locator(".toast")).to_contain_text("needs three points")
    editor.click((12, 12))
    assert editor.save() == path
    (outline,) = editor.load_outlines(path)
    assert np.round(json.loads(outline)).tolist() == [[4, 4, 12, 4, 12, 12]]

    editor.press("v", "ArrowLeft")
    editor.expect_path(path)
    editor.drag((20, 20), (28, 28))
    editor.expect_save_state("1 unsaved draft")
    page.get_by_role("link", name="SQL").click()
    expect(page.locator(".labeller")).to_have_count(0)
    page.go_back()
    editor.expect_save_state("1 unsaved draft")
    page.reload()
    editor.expect_save_state("1 unsaved draft")
    page.locator(".draft").get_by_role("button", name="Open").click()
    editor.expect_path(path)
    editor.save()
    assert editor.load_boxes(path) == [("dent", 4, 4, 12, 12), ("dent", 20, 20, 28, 28)]
    assert page.evaluate("Object.keys(localStorage).filter((key) => key.startsWith('siftlake-draft'))") == []


@pytest.mark.long
def test_every_failed_save_is_named_and_a_failed_undo_is_retried(dashboard, open_page):
    editor = open_queue(dashboard, open_page, "editor_failures", "detect", ["dent"])
    page, paths = editor.page, []
    page.route(WRITE_URL, lambda route: route.abort())
    for index in range(3):
        paths.append(editor.get_path())
        editor.drag((2, 2), (10 + index, 10))
        editor.press("Enter")
        expect(page.locator(".write-problem")).to_have_count(index + 1)
    expect(page.locator(".write-problem")).to_contain_text(paths)
    assert editor.get_path() not in paths  # a failure does not replace the current image
    expect(page.locator(".status")).to_have_text("8 left, 0 done.")

    page.unroute(WRITE_URL)
    for remaining_count in (2, 1, 0):
        page.get_by_role("button", name="Retry").first.click()
        expect(page.locator(".write-problem")).to_have_count(remaining_count)
    editor.expect_save_state()
    assert editor.load_boxes(paths[2]) == [("dent", 2, 2, 12, 10)]

    page.route(WRITE_URL, lambda route: route.abort())
    editor.press("u")
    expect(page.locator(".write-problem")).to_contain_text("Not undone")
    assert editor.list_annotated_paths() == paths
    page.unroute(WRITE_URL)
    editor.press("u")
    editor.expect_save_state("1 unsaved draft")
    assert editor.list_annotated_paths() == paths[:2]
    assert (editor.get_path(), editor.list_objects()) == (paths[2], ["dent"])
    page.get_by_role("button", name="Discard").click()
    editor.expect_save_state()
    assert editor.list_objects() == []
