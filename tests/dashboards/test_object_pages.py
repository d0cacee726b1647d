"""The grid of objects, predictions over the ground truth, and the review of boxes, in a browser."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import siftlake
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.pipelines.datasets.object_map import load_object_map
from tests.support.browser import press_after_viewing, serve_dashboard
from tests.support.detection_lake import (
    DATASET,
    add_box_issues,
    add_detection_dataset,
    query_boxes,
    write_predictions,
)
from tests.support.explore_page import draw_left_lasso, expect_summary, get_button, select_tiles

CAT, DOG = ("cat", 4, 4, 34, 34), ("dog", 50, 30, 90, 66)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("detection")


@pytest.fixture(scope="module")
def dashboard(directory, chromium, tiny_cnn):
    """A lake and a server for this module. Every test leaves the boxes as they were."""
    lake = directory / "lake"
    add_detection_dataset(lake, directory, tiny_cnn)
    siftlake.import_predictions(lake, write_predictions(directory, "first"), model="first", dataset=DATASET)
    with serve_dashboard(lake) as url:
        yield SimpleNamespace(lake=lake, url=url, browser=chromium)


def list_labels_in_left_half_of_map(lake):
    opened_lake = Lake.open(lake)
    points = load_object_map(Snapshot(opened_lake, read_runs(opened_lake), DATASET))
    objects = siftlake.sql(lake, "SELECT object_id AS id, label FROM all_objects").join(points, on="id")
    return sorted(objects.filter(objects["x"] < 0.5)["label"])


def test_crops_are_filtered_searched_and_relabelled(dashboard, directory, open_page):
    page = open_page("explore", dataset=DATASET)
    page.get_by_label("drawn: dog").check()
    get_button(page, "Objects").click()
    expect_summary(page, "6 of 12 objects")
    expect(page.locator(".results .tile img").first).to_have_js_property("naturalWidth", 54)
    get_button(page, "Clear filters").click()
    expect_summary(page, "12 of 12 objects")
    draw_left_lasso(page, 0.5)
    enclosed_labels = list_labels_in_left_half_of_map(dashboard.lake)
    expect_summary(page, f"{len(enclosed_labels)} of 12 objects")
    assert sorted(page.locator(".results .tile > .chip").all_inner_texts()) == enclosed_labels
    get_button(page, "Clear filters").click()
    expect_summary(page, "12 of 12 objects")

    page.locator(".results .tile .similar").nth(3).click()
    expect(page.locator(".results .tile > .chip")).to_have_text(["dog"] * 6 + ["cat"] * 6)
    select_tiles(page, 0)
    get_button(page, "Label").click()
    page.locator(".bulk-form").get_by_label("Class").fill("fox")
    get_button(page, "Label 1 object").click()
    expect(page.locator(".write-message")).to_have_text("Labelled 1 object in 1 image fox.")
    expect(page.locator(".results .tile > .chip").first).to_have_text("fox")
    assert query_boxes(dashboard.lake, "1.png") == [CAT, ("fox", *DOG[1:])]
    get_button(page, "U Undo").click()
    expect(page.locator(".results .tile > .chip").first).to_have_text("dog")


@pytest.mark.long
def test_an_imported_model_is_compared_with_another_at_any_confidence(directory, open_page):
    page = open_page("models", dataset=DATASET)
    page.get_by_role("tab", name="Models").click()
    page.get_by_label("File or directory on the server").fill(str(write_predictions(directory, "second")))
    page.get_by_label("Name of the model").fill("second")
    get_button(page, "Import").click()
    expect(page.locator(".st-key-notifications")).to_contain_text("second")
    page.get_by_role("tab", name="Compare").click()
    get_button(page, "Compare").click()
    expect(page.frame_locator("iframe").locator("h1")).to_contain_text("second")

    page.goto(page.get_by_role("link", name="Show in Explore").evaluate("(link) => link.href"))
    first_pane, second_pane = (page.locator(".tile .outcomes").nth(index) for index in range(2))
    page.get_by_label("Model confidence", exact=True).fill("0.5")
    page.get_by_label("Second model confidence").fill("0.5")
    expect(first_pane).to_have_text("A1 TP1 FP1 missed")
    expect(second_pane).to_have_text("B1 TP0 FP1 missed")
    expect(page.locator(".tile .outcomes").nth(12)).to_have_text("A1 predicted, not annotated")
    page.get_by_label("Model confidence", exact=True).fill("0.8")
    expect(first_pane).to_have_text("A1 TP0 FP1 missed")
    expect_summary(page, "7 of 7 samples")

    page.locator(".results .tile").first.click()
    viewer = page.locator(".viewer")
    expect(viewer.locator(".pane-header")).to_have_text(["A: first1 TP0 FP1 missed", "B: second1 TP0 FP1 missed"])
    viewer.get_by_label("Model confidence", exact=True).fill("0.7")
    expect(viewer.locator(".object-row", has_text="A: false positive 70%")).to_have_count(1)
    viewer.get_by_label("Zoom in").first.click()
    frames = viewer.locator(".stage .frame")
    page.wait_for_timeout(100)  # for the next animation frame
    assert frames.nth(0).get_attribute("style") == frames.nth(1).get_attribute("style")


def test_one_key_accepts_a_suggested_box_and_keeps_the_other_issues_of_its_image(dashboard, directory, open_page):
    add_box_issues(dashboard.lake)
    page = open_page("review", dataset=DATASET)
    rows, message = page.locator(".issues section"), page.locator(".reviewer aside .write-message")
    get_button(page, "missing box 2").click()
    expect(rows).to_have_count(2)
    press_after_viewing(page, "a")
    expect(message).to_have_text("Added a cat box to 0.png.")
    expect(rows).to_have_count(1)
    press_after_viewing(page, "2")
    expect(message).to_have_text("Added a dog box to 0.png.")
    get_button(page, "misplaced box 1").click()
    expect(rows).to_have_count(1)
    press_after_viewing(page, "a")
    expect(message).to_have_text("Moved a cat box in 0.png.")
    expected_boxes = [("cat", 4, 44, 24, 64), ("cat", 6, 6, 36, 36), DOG, ("dog", 60, 2, 80, 22)]
    assert query_boxes(dashboard.lake, "0.png") == expected_boxes

    for summary, row_count in (("Moved a cat box", 1), ("Added a dog box", 1), ("Added a cat box", 2)):
        page.keyboard.press("u")
        expect(message).to_contain_text(f"Undone: {summary}")
        expect(rows).to_have_count(row_count)
    assert query_boxes(dashboard.lake, "0.png") == [CAT, DOG]
