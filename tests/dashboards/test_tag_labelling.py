"""Tags in the labeller, in Explore and in Review."""

from playwright.sync_api import expect

import siftlake
from tests.support.clustered_lake import CLASS_NAMES, list_images_in_split
from tests.support.editor import open_queue
from tests.support.explore_page import expect_summary, get_button
from tests.support.tagged_lake import get_tags_by_path, import_tags


def test_keys_toggle_tags_and_explore_tells_no_tags_from_unlabelled(dashboard, open_page):
    def get_tags():
        return get_tags_by_path(dashboard.lake, "tagging", dataset="images")

    editor = open_queue(dashboard, open_page, "tagging", "tag")
    editor.add_classes("a", "b", "c")  # a new tag is also set on the image
    editor.expect_save_state("1 unsaved draft")
    editor.press("2")
    expect(editor.page.locator(".class-list button.active .chip")).to_have_text(["a", "c"])
    first_path = editor.save()
    editor.wait_until_seen()
    second_path = editor.get_path()
    editor.press("Enter")
    expect(editor.page.locator(".status")).to_contain_text("6 left")
    editor.expect_save_state()
    assert get_tags() == {first_path: ["a", "c"], second_path: []}

    page = open_page("explore", "tagging")
    page.locator(".choices").get_by_text("(no tags)").click()
    expect_summary(page, "1 of 150 samples")
    get_button(page, "Clear filters").click()
    expect_summary(page, "150 of 150 samples")
    page.get_by_role("button", name="Select all").click()
    get_button(page, "Tag").click()
    page.locator(".bulk-form").get_by_label("Tags").fill("b")
    get_button(page, "Tag 150 samples").click()
    expect(page.locator(".write-message").first).to_contain_text("Saved the tags of 2 samples")
    assert get_tags() == {first_path: ["a", "b", "c"], second_path: ["b"]}


def test_review_accepts_the_suggested_tags(dashboard, open_page):
    lake, scope = dashboard.lake, {"dataset": "images", "label_set": "tag_review"}
    number = list_images_in_split(lake, "train")[0]
    true_tags = {index: sorted(CLASS_NAMES[: index % 3 + 1]) for index in range(150)}
    wrong_tags = sorted(set(true_tags[number]) ^ {"bee"})
    import_tags(lake, true_tags | {number: wrong_tags}, **scope)
    assert siftlake.audit(lake, **scope).issues["wrong_tags"] == 1
    page = open_page("review", "tag_review")
    expect(page.locator(".decisions .primary")).to_contain_text("Add bee" if number % 3 else "Remove bee")
    page.keyboard.press("a")
    expect(page.locator(".reviewer aside .write-message")).to_contain_text(f"Saved the tags of {number:03}.png")
    assert get_tags_by_path(lake, "tag_review", dataset="images")[f"{number:03}.png"] == true_tags[number]
