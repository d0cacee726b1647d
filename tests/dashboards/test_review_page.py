"""Decisions on the Review page, and their undo."""

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import siftlake
from tests.support.basics import query_rows, write_file
from tests.support.browser import press_after_viewing
from tests.support.clustered_lake import CLASS_NAMES, import_labels, list_images_in_split


def get_current_path(page):
    return page.locator(".review-canvas img").get_attribute("alt")


def wait_for_message(page, text):
    expect(page.locator(".reviewer aside .write-message")).to_contain_text(text)


@pytest.mark.long
def test_undo_reverts_the_last_decision_wherever_it_was_made(dashboard, open_page):
    lake, scope = dashboard.lake, {"dataset": "images", "label_set": "review"}
    wrong_numbers = list_images_in_split(lake, "train")[:3]
    import_labels(lake, {number: number + (number in wrong_numbers) for number in range(150)}, "review.csv", **scope)
    siftlake.audit(lake, **scope)

    def query_reviews():
        query = "SELECT path, label FROM labels JOIN samples ON id = sample_id WHERE label_set = 'review'"
        return dict(query_rows(lake, f"{query} AND source = 'review'"))

    page = open_page("review", "review")
    rows = page.locator(".issues section")
    expect(rows).to_have_count(3)
    page.keyboard.press("ArrowDown")
    accepted_path = get_current_path(page)
    accepted = {accepted_path: CLASS_NAMES[int(accepted_path[:3]) % 3]}
    page.keyboard.press("a")
    wait_for_message(page, f"Labelled {accepted_path}")

    corrected_path = get_current_path(page)
    page.keyboard.press("o")
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("combobox", name="Class").fill("owl")
    page.keyboard.press("Enter")
    dialog.get_by_test_id("stButton").get_by_role("button", name="Save").click()
    expect(rows).to_have_count(1)
    expect(page.locator(".st-key-notifications")).to_contain_text(f"Labelled {corrected_path} owl.")
    assert query_reviews() == accepted | {corrected_path: "owl"}
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
    page.keyboard.press("u")
    wait_for_message(page, f"Undone: Labelled {corrected_path} owl.")
    expect(page.locator(".issues .active")).to_contain_text(corrected_path)
    expect(page.get_by_text("Undo that")).to_have_count(0)
    assert query_reviews() == accepted

    # A class key resolves an issue, and the last issue of a kind can be undone too.
    chosen_index = (int(corrected_path[:3]) + 2) % 3
    press_after_viewing(page, str(chosen_index + 1))
    expect(rows).to_have_count(1)
    dismissed_path = get_current_path(page)
    press_after_viewing(page, "d")
    wait_for_message(page, f"Dismissed the label issue of {dismissed_path}.")
    expect(rows).to_have_count(0)
    assert query_reviews() == accepted | {corrected_path: CLASS_NAMES[chosen_index]}
    for path in (dismissed_path, corrected_path, accepted_path):
        page.keyboard.press("u")
        expect(page.locator(".issues .active")).to_contain_text(path)
    assert query_reviews() == {}


def test_one_decision_resolves_all_the_copies_of_an_image(dashboard, open_page, tmp_path):
    lake = dashboard.lake
    for seed, paths in enumerate((["cat/a.png", "dog/a.png"], ["cat/b.png"], ["dog/c.png"])):
        for path in paths:
            write_file(
                tmp_path / path, Image.fromarray(np.random.default_rng(900 + seed).integers(0, 256, (32, 32), np.uint8))
            )
    siftlake.ingest(lake, tmp_path, dataset="review_copies", labels="folders")
    siftlake.audit(lake, dataset="review_copies")

    def query_copies():
        query = """
            SELECT label, split = 'excluded' FROM samples JOIN labels ON id = sample_id
            WHERE dataset = 'review_copies' AND path LIKE '%/a.png' ORDER BY path"""
        return [(label, bool(is_excluded)) for label, is_excluded in query_rows(lake, query)]

    ann_page, bob_page = (open_page("review", dataset="review_copies", annotator=name) for name in ("ann", "bob"))
    for page, path in ((ann_page, "dog/a.png"), (bob_page, "cat/a.png")):
        expect(page.locator(".issues section")).to_have_count(1)
        page.get_by_role("button", name=path).click()
    ann_page.keyboard.press("a")
    ann_page.keyboard.press("a")
    wait_for_message(ann_page, "dog.")
    bob_page.keyboard.press("a")
    expect(bob_page.locator(".write-problem")).to_contain_text("no longer open")
    assert query_copies() == [("dog", False), ("dog", False)]

    ann_page.keyboard.press("u")
    wait_for_message(ann_page, "Undone")
    expect(ann_page.locator(".issues section")).to_have_count(1)
    ann_page.get_by_role("button", name="duplicate 1").click()
    expect(ann_page.get_by_text("Their labels differ.")).to_be_visible()
    assert get_current_path(ann_page) == "cat/a.png"
    ann_page.keyboard.press("ArrowRight")
    ann_page.keyboard.press("a")
    wait_for_message(ann_page, "Excluded cat/a.png.")
    assert query_copies() == [("cat", True), ("dog", False)]
