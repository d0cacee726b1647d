"""Class keys and colours in the labeller, and its batches."""

import re

import pytest
from playwright.sync_api import expect

import siftlake
from tests.support.basics import query_rows
from tests.support.browser import add_class, press_after_viewing
from tests.support.clustered_lake import CLASS_NAMES, import_labels

MARKUP_LABEL = "<img src=//x.test onerror=alert(1)> ![a](//x.test/a)"


def get_current_path(page):
    return page.locator(".stage img").get_attribute("alt")


def list_class_buttons(page):
    """Return the key, the name and the colour of each class."""
    script = "(buttons) => buttons.map(({ children }) => [...children].map((e) => e.innerText + e.style.cssText))"
    return page.locator(".class-list button").evaluate_all(script)


@pytest.mark.long
def test_keys_and_colours_survive_a_reload_and_the_second_batch_has_suggestions(dashboard, open_page):
    lake, scope = dashboard.lake, {"dataset": "images", "label_set": "keys"}
    siftlake.select(lake, 40, **scope)  # as `run` does, before any label exists
    siftlake.select(lake, 8, annotator="ann", top_up=True, **scope)
    page = open_page("label", "keys")
    expect(page.locator(".status")).to_contain_text("8 left")
    added_classes = [MARKUP_LABEL]
    add_class(page, MARKUP_LABEL)
    page.keyboard.press("u")
    expected_labels = {}
    for _ in range(8):
        path = get_current_path(page)
        name = expected_labels[path] = CLASS_NAMES[int(path[:3]) % 3]
        if name in added_classes:
            page.keyboard.press(str(added_classes.index(name) + 1))
        else:
            add_class(page, name)
            added_classes.append(name)
    expect(page.get_by_role("button", name="Accept")).to_be_visible()
    query = "SELECT path, label FROM labels JOIN samples ON id = sample_id WHERE label_set = 'keys'"
    assert dict(query_rows(lake, query)) == expected_labels
    path = get_current_path(page)
    press_after_viewing(page, "Enter")
    expect(page.locator(".write-message")).to_contain_text(f"Labelled {path}")

    page.get_by_role("button", name="Edit classes").click()
    page.get_by_label("Key of ant").select_option("shift+3")
    expect(page.locator(".class-editor .write-message")).to_have_text("Changed the key of ant.")
    page.get_by_label("Colour of ant").fill("#123456")
    expect(page.locator(".class-editor .write-message")).to_have_text("Changed the colour of ant.")
    page.keyboard.press("Escape")
    buttons = list_class_buttons(page)
    assert ["⇧3", "ant--colour: #123456;"] in buttons
    page.reload()
    expect(page.locator(".class-list button")).to_have_count(len(buttons))
    assert list_class_buttons(page) == buttons
    path = get_current_path(page)
    page.keyboard.press("Shift+Digit3")
    expect(page.locator(".write-message")).to_have_text(f"Labelled {path} ant.")


def test_images_with_class_labels_get_a_batch_for_boxes(dashboard, open_page):
    scope = {"dataset": "images", "label_set": "labelled"}
    import_labels(dashboard.lake, {number: number for number in range(150)}, "labelled.csv", **scope)
    page = open_page("label", "labelled")
    page.get_by_text("Boxes", exact=True).click()
    expect(page).to_have_url(re.compile("task=detect"))
    page.get_by_role("button", name="Get a batch").click()
    expect(page.locator(".status", has_text="20 left")).to_be_visible()  # the previous task's editor may still exist
