"""The labeller acts only on input that was meant for the image on the screen."""

import pytest
from playwright.sync_api import expect

from tests.support.editor import open_queue

DOUBLE_PRESS_SCRIPT = """async (key) => {
    const press = () => document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
    press();
    await new Promise((resolve) => setTimeout(resolve, 100));
    press();
}"""


def test_enter_belongs_to_the_focused_control_and_a_double_press_acts_once(dashboard, open_page):
    editor = open_queue(dashboard, open_page, "editor_focus", "detect", ["dent"])
    page, first_path = editor.page, editor.get_path()
    editor.drag((4, 4), (12, 12))
    for control in (
        page.get_by_role("link", name="Label"),
        page.get_by_label("Your name"),
        page.get_by_label("Find or add a class"),
        page.get_by_role("button", name="Zoom in"),
    ):
        fitted_width = editor.get_frame_box()["width"]
        control.focus()
        editor.press("Enter")
        editor.expect_path(first_path)
    assert editor.get_frame_box()["width"] > fitted_width
    editor.expect_save_state("1 unsaved draft")

    page.get_by_label("Your name").focus()
    editor.click((20, 20))  # takes the focus back
    page.evaluate(DOUBLE_PRESS_SCRIPT, "Enter")
    editor.expect_save_state()
    expect(page.locator(".status")).to_have_text("7 left, 1 done.")
    assert editor.list_annotated_paths() == [first_path]
    page.evaluate(DOUBLE_PRESS_SCRIPT, "x")
    expect(page.locator(".status")).to_have_text("6 left, 2 done.")

    empty_path = editor.get_path()
    editor.wait_until_seen()
    editor.press("Enter")
    editor.expect_save_state()
    assert (editor.list_annotated_paths(), editor.load_boxes(empty_path)) == ([first_path, empty_path], [])


def test_a_class_key_relabels_only_a_clicked_box_and_other_buttons_only_pan(dashboard, open_page):
    editor = open_queue(dashboard, open_page, "editor_buttons", "detect", ["dent", "hole", "rust"])
    editor.press("1")
    editor.drag((2, 2), (8, 8))
    editor.press("2")  # after drawing
    editor.drag((12, 2), (18, 8))
    editor.click((15, 5))
    editor.drag((15, 5), (16, 5))
    editor.press("1")  # after moving
    editor.drag((22, 2), (28, 8))
    editor.click((25, 5))
    editor.press("3", "2")  # the first key relabels, and the second is for the next box
    editor.drag((2, 20), (8, 26))
    assert editor.list_objects() == ["dent", "hole", "rust", "hole"]

    for button in ("right", "middle"):
        left = editor.get_frame_box()["x"]
        editor.drag((14, 14), (16, 18), button=button)
        assert editor.get_frame_box()["x"] > left
    editor.page.keyboard.down("Space")
    editor.drag((20, 20), (16, 14))
    editor.page.keyboard.up("Space")
    assert editor.load_boxes(editor.save()) == [
        ("dent", 2, 2, 8, 8),
        ("hole", 2, 20, 8, 26),
        ("hole", 13, 2, 19, 8),
        ("rust", 22, 2, 28, 8),
    ]


@pytest.mark.long
def test_class_keys_and_colours_survive_a_reload_and_a_finished_label_is_corrected(dashboard, open_page):
    names = [f"class {letter}" for letter in "zyxwvutsrqp"]  # more than ten, in reverse alphabetical order
    editor = open_queue(dashboard, open_page, "editor_keys", "classify")
    page, first_path = editor.page, editor.get_path()
    page.get_by_role("button", name="Edit classes").click()
    for name in names:
        page.get_by_label("New class").fill(name)
        editor.press("Enter")
    editor.press("Escape")
    editor.expect_save_state()

    def read_class_list():
        buttons = page.locator(".class-list button")
        expect(buttons).to_have_count(len(names))
        return buttons.evaluate_all("(nodes) => nodes.map((node) => [node.textContent, node.lastChild.style.cssText])")

    class_list = read_class_list()
    editor.press("Shift+Digit1")
    editor.expect_save_state()
    with page.expect_response("**/lake/editor/finished?*"):
        page.reload()
    assert read_class_list() == class_list
    page.get_by_role("button", name="Previous image").click()
    editor.expect_path(first_path)
    expect(page.locator(".caption")).to_contain_text(f"labelled {names[10]}")
    editor.press("2")
    editor.expect_save_state()
    query = "SELECT path, label, source <> 'review' FROM labels JOIN samples ON id = sample_id WHERE {label_set}"
    assert editor.query(query) == [(first_path, names[1], True)]
