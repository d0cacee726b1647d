"""A bulk action changes exactly the samples that are selected and shown, once, and reports what it changed."""

import re

import pytest
from playwright.sync_api import expect

import siftlake
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.embedding_map import load_embedding_map
from siftlake.lake.store import Lake
from tests.support.basics import query_rows, query_value
from tests.support.browser import wait_until
from tests.support.clustered_lake import CLASS_NAMES
from tests.support.explore_page import (
    apply_condition,
    draw_left_lasso,
    expect_summary,
    get_button,
    list_tile_ids,
    open_label_form,
    select_tiles,
)

MARKUP_LABEL = "<img src=//x.test onerror=alert(1)> ![a](//x.test/a)"


def load_labels(dashboard, label_set):
    return dict(query_rows(dashboard.lake, f"SELECT sample_id, label FROM labels WHERE label_set = '{label_set}'"))


def label_images(dashboard, label_set, numbers, label, **options):
    labels = {f"{number:03}.png": label for number in numbers}
    siftlake.annotate(dashboard.lake, "bob", labels=labels, dataset="images", label_set=label_set, **options)


def test_a_double_click_writes_one_run_that_reports_outranked_samples_and_is_undone(dashboard, open_page):
    label_images(dashboard, "double", range(2), "reviewed", review=True)
    reviews = load_labels(dashboard, "double")
    page = open_page("explore", "double")
    apply_condition(page, "path < '024'")
    expect_summary(page, "24 of 150 samples")
    expect(get_button(page, "Label")).to_be_disabled()
    get_button(page, "Select all 24").click()
    open_label_form(page, MARKUP_LABEL, 24).dblclick()

    expect(page.locator(".write-problem")).to_contain_text(f"Labelled 22 samples {MARKUP_LABEL}. 2 ")
    expect(page.locator(".results .tile .chip").last).to_have_text(MARKUP_LABEL)
    expect_summary(page, "24 of 150 samples")
    query = "SELECT count(DISTINCT run) FROM label_history WHERE label_set = 'double' AND annotator = 'ann'"
    assert query_value(dashboard.lake, query) == 1
    assert list(load_labels(dashboard, "double").values()).count(MARKUP_LABEL) == 22

    page.get_by_role("button", name="Undo").click()
    expect(page.locator(".results .tile .chip")).to_have_count(2)
    assert load_labels(dashboard, "double") == reviews


def test_relabelling_the_filtered_class_leaves_an_empty_result_and_no_armed_action(dashboard, open_page):
    label_images(dashboard, "relabel", range(5), "old")
    page = open_page("explore", "relabel")
    page.get_by_label("label: old").check()
    get_button(page, "Select all 5").click()
    open_label_form(page, "new", 5).click()

    expect_summary(page, "0 of 150 samples")
    expect(page.get_by_label("label: old")).to_be_checked()
    expect(page.locator(".bulk-form form")).to_have_count(0)
    expect(get_button(page, "Label")).to_be_disabled()
    assert list(load_labels(dashboard, "relabel").values()) == ["new"] * 5


def test_a_mistyped_condition_and_sorting_keep_the_lasso_and_the_selection(dashboard, open_page):
    page = open_page("explore", "lasso")
    reader = CachedReader(Lake.open(dashboard.lake))
    points = load_embedding_map(reader, "images").sort("x")
    cluster_size = points["x"].diff().arg_max()
    draw_left_lasso(page, 0.02 + 0.96 * points["x"][cluster_size - 1 : cluster_size + 1].mean())
    expect_summary(page, f"{cluster_size} of 150 samples")
    assert set(list_tile_ids(page)) == set(points["id"][:cluster_size])
    selected_ids = select_tiles(page, 0, 2, 3)
    expect(open_label_form(page, "kept", 3)).to_be_visible()

    apply_condition(page, "widht > 0")
    expect(page.locator(".notice")).to_contain_text("there is no column 'widht'")
    expect_summary(page, "3 selected but not shown")
    expect(page.locator(".bulk-form form")).to_have_count(0)
    expect(get_button(page, "Label")).to_be_disabled()

    apply_condition(page, "width > 0")
    expect_summary(page, f"{cluster_size} of 150 samples, 3 selected")
    first_id = list_tile_ids(page)[0]
    page.get_by_label("Sort by", exact=True).select_option("path")
    get_button(page, "Ascending").click()
    expect(page.locator(".results .tile").last).to_have_attribute("data-id", first_id)
    open_label_form(page, "kept", 3).click()
    assert set(wait_until(lambda: load_labels(dashboard, "lasso"))) == selected_ids


def test_an_action_omits_selected_samples_that_a_filter_hides(dashboard, open_page):
    page = open_page("explore", "hidden")
    shown_ids = select_tiles(page, 0)
    select_tiles(page, 8, 9)
    apply_condition(page, "path < '005'")
    expect_summary(page, "5 of 150 samples, 1 selected, 2 selected but not shown")
    open_label_form(page, "shown", 1).click()
    expect_summary(page, "5 of 150 samples, 2 selected but not shown")
    assert set(load_labels(dashboard, "hidden")) == shown_ids
    get_button(page, "Show selected").click()
    expect_summary(page, "2 of 150 samples, 2 selected")


def test_a_selection_does_not_gain_the_samples_that_another_person_labels(dashboard, open_page):
    label_images(dashboard, "shared", range(3), "old")
    page = open_page("explore", "shared")
    page.get_by_label("label: old").check()
    get_button(page, "Select all 3").click()
    submit_button = open_label_form(page, "new", 3)
    label_images(dashboard, "shared", range(3, 10), "old")
    submit_button.click()
    expect_summary(page, "7 of 150 samples")
    assert sorted(load_labels(dashboard, "shared").values()) == ["new"] * 3 + ["old"] * 7


@pytest.mark.long
def test_sql_results_and_neighbours_take_bulk_actions(dashboard, open_page):
    page = open_page("sql", "galleries")
    page.locator("textarea").fill("SELECT id FROM samples ORDER BY path LIMIT 120")
    get_button(page, "Run").click()
    get_button(page, "Select all 120").click()
    open_label_form(page, "from sql", 120).click()
    expect(page.locator(".write-message")).to_contain_text("Labelled 120 samples from sql")
    expect(page.locator(".results .tile .chip").first).to_have_text("from sql")

    page.locator(".results .tile").first.click()
    neighbours = page.get_by_role("dialog").locator(".results")
    neighbour_ids = select_tiles(page.get_by_role("dialog"), 1, 2)
    open_label_form(neighbours, "neighbour", 2).click()
    expect(neighbours.locator(".chip", has_text=re.compile("^neighbour$"))).to_have_count(2)
    labels = load_labels(dashboard, "galleries")
    assert {sample_id for sample_id, label in labels.items() if label == "neighbour"} == neighbour_ids


@pytest.mark.long
def test_a_confusion_cell_takes_bulk_actions_and_opens_in_explore(dashboard, open_page):
    for index, name in enumerate(CLASS_NAMES):
        label_images(dashboard, "confusion", range(index, 150, 3), name)
    siftlake.train(dashboard.lake, minutes=0, dataset="images", label_set="confusion")
    page = open_page("models", "confusion")
    page.get_by_role("tab", name="Confusion").click()
    page.get_by_title("ant, predicted as ant").click()
    moved_ids = select_tiles(page, 0)
    cell_size = len(list_tile_ids(page))
    open_label_form(page, "bee", 1).click()
    expect(page.get_by_title("bee, predicted as ant")).to_have_text("1")
    expect_summary(page, f"{cell_size - 1} samples")
    assert not moved_ids & set(list_tile_ids(page))

    get_button(page, "Open in Explore").click()
    expect_summary(page, f"{cell_size - 1} of 150 samples")
    expect(page.locator(".condition")).to_contain_text("Labelled ant, predicted as ant")
    select_tiles(page, 0)
    get_button(page, "Exclude").click()
    get_button(page, "Exclude 1 sample").click()
    expect(page.get_by_label("split: excluded")).to_be_visible()
    page.keyboard.press("u")
    expect(page.get_by_label("split: excluded")).to_have_count(0)
    page.go_back()
    expect(page.get_by_role("tab", name="Confusion")).to_be_visible()


def test_tiles_are_reached_selected_and_opened_by_keyboard(open_page):
    page = open_page("explore", "keyboard")
    expect_summary(page, "150 of 150 samples")
    tile_ids = list_tile_ids(page)
    get_button(page, "Select all 150").focus()
    for key in ("Tab", "ArrowRight", "Space", "ArrowRight", "Shift+ArrowRight"):
        page.keyboard.press(key)
    selected_tiles = page.get_by_role("option", selected=True).and_(page.locator(".tile"))
    assert selected_tiles.evaluate_all("(tiles) => tiles.map((tile) => tile.dataset.id)") == tile_ids[1:4]
    page.keyboard.press("Control+a")
    expect_summary(page, "150 of 150 samples, 150 selected")
    page.keyboard.press("End")
    expect(page.locator(".results .tile")).to_have_count(150)
    page.keyboard.press("Escape")
    expect_summary(page, "150 of 150 samples")
    page.keyboard.press("Enter")
    get_button(page.get_by_role("dialog"), "Open in Explore").click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect_summary(page, "20 of 150 samples")
