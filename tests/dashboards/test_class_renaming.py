"""A class that is renamed in the class editor gets its new name in everything that the labeller has loaded."""

import pytest
from playwright.sync_api import expect

import siftlake
from tests.support.basics import query_rows
from tests.support.clustered_lake import import_labels
from tests.support.editor import Editor, open_queue


def rename_class(page, old_name, new_name):
    page.get_by_role("button", name="Edit classes").click()
    page.get_by_label(f"Name of {old_name}").fill(new_name)
    page.keyboard.press("Enter")
    expect(page.get_by_label(f"Name of {new_name}")).to_be_visible()
    page.get_by_role("button", name="Close").click()


def test_a_suggestion_follows_a_rename_and_its_undo(dashboard, open_page):
    scope = {"dataset": "images", "label_set": "renamed_labels"}
    import_labels(dashboard.lake, {number: number for number in range(60)}, label_set=scope["label_set"])
    siftlake.select(dashboard.lake, 1, annotator="ann", where="split = 'train'", **scope)
    query = "SELECT suggestion FROM queue WHERE label_set = 'renamed_labels'"
    ((suggestion,),) = query_rows(dashboard.lake, query, dataset="images")
    page = open_page("label", scope["label_set"])
    Editor(page, dashboard.lake, scope["label_set"]).wait_until_ready()
    rename_class(page, suggestion, "moth")
    expect(page.get_by_role("button", name="Accept moth")).to_be_visible()
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("button", name=f"Accept {suggestion}")).to_be_visible()


@pytest.mark.long
def test_a_draft_and_the_active_class_follow_a_rename(dashboard, open_page):
    editor = open_queue(dashboard, open_page, "renamed_boxes", "detect", ["scratch", "dent"])
    editor.drag((2, 2), (10, 10))
    rename_class(editor.page, "dent", "pit")
    editor.drag((20, 20), (28, 28))
    assert editor.list_objects() == ["pit", "pit"]
    assert editor.load_boxes(editor.save()) == [("pit", 2, 2, 10, 10), ("pit", 20, 20, 28, 28)]

    editor.page.get_by_role("link", name="Models and jobs").click()
    editor.page.get_by_role("tab", name="History").click()
    expect(editor.page.get_by_text("Renamed 'dent' to 'pit'")).to_be_visible()
