"""The Explore page's filters, and the address that restores them."""

import io
from urllib.parse import urlsplit

import polars as pl
import pytest
from playwright.sync_api import expect

import siftlake
from tests.support.basics import query_value
from tests.support.browser import build_page_url
from tests.support.explore_page import apply_condition, expect_summary, get_button, list_tile_ids, select_tiles


def test_counts_follow_the_other_filters_and_a_slider_at_its_end_drops_nothing(open_page):
    page = open_page("explore", "facets")
    expect_summary(page, "150 of 150 samples")
    page.get_by_label("Filter by").select_option("synthetic")
    apply_condition(page, "path < '030'")
    expect(page.locator(".facet[data-column=synthetic] output")).to_have_text("30 / 150")
    get_button(page, "Clear filters").click()

    for bound, inward_key, end_key in (("minimum", "PageUp", "Home"), ("maximum", "PageDown", "End")):
        expect_summary(page, "150 of 150 samples")
        slider = page.get_by_label(f"brightness {bound} slider")
        slider.press(inward_key)
        expect(page.locator(".result-summary")).not_to_have_text("150 of 150 samples")
        slider.press(end_key)
    expect_summary(page, "150 of 150 samples")
    expect(page.locator(".condition")).to_have_count(0)


def test_samples_are_sorted_by_similarity_and_back_returns_to_the_previous_order(dashboard, open_page):
    page = open_page("explore")
    expect_summary(page, "150 of 150 samples")
    path_order = list_tile_ids(page)
    page.locator(".results .tile .similar").nth(4).click()
    expect(page.locator(".condition")).to_contain_text("Similar to 004.png")
    matches = siftlake.search(dashboard.lake, path_order[4], n=20, dataset="images").matches
    assert list_tile_ids(page)[:21] == [path_order[4], *(match.sample_id for match in matches)]

    page.get_by_label("similarity minimum", exact=True).fill(str(matches[9].similarity - 1e-5))
    page.keyboard.press("Enter")
    expect_summary(page, "11 of 150 samples")
    page.go_back()
    page.go_back()
    expect(page.locator(".results .tile").first).to_have_attribute("data-id", path_order[0])
    expect(page.locator(".condition")).to_have_count(0)


@pytest.mark.long
def test_filters_and_selection_survive_a_page_change_and_open_in_another_browser(dashboard, open_page):
    page = open_page("explore", "address")
    apply_condition(page, "path < '060' AND path <> '#&=%'")
    get_button(page, "Select all 60").click()
    select_tiles(page, 0)
    expected_summary = "60 of 150 samples, 59 selected"
    expect_summary(page, expected_summary)
    page.wait_for_url(lambda url: "selected=" in url)

    page.get_by_role("link", name="SQL").click()
    page.locator("textarea").fill("SELECT 1 AS remembered")
    get_button(page, "Run").click()
    expect(page.get_by_text("1 rows")).to_be_visible()
    page.get_by_role("link", name="Explore").click()
    expect_summary(page, expected_summary)
    fragment = urlsplit(page.url).fragment
    page.get_by_role("link", name="SQL").click()
    expect(page.locator("textarea")).to_have_value("SELECT 1 AS remembered")

    other_page = open_page("lake/static/style.css")
    address = build_page_url(dashboard.url, "explore", dataset="images", label_set="address")
    other_page.goto(f"{address}#{fragment}")
    expect_summary(other_page, expected_summary)
    other_page.get_by_label("Your name").fill("bob")
    other_page.keyboard.press("Enter")
    other_page.wait_for_url(lambda url: "annotator=bob" in url and url.endswith(fragment))

    other_page.goto(other_page.url.partition("#")[0] + "#filters=%7B%22label")
    expect(other_page.locator(".notice")).to_contain_text("damaged")
    assert list_tile_ids(other_page) == []


def test_each_label_set_shows_only_the_filters_that_apply_and_back_returns(open_page):
    page = open_page("explore")
    page.get_by_label("label: ant").check()
    expect(page.locator(".condition")).to_have_count(1)
    expect(page.locator(".result-summary")).not_to_have_text("150 of 150 samples")
    filtered_summary = page.locator(".result-summary").inner_text()

    page.get_by_role("combobox", name="Label set").fill("other set")
    page.keyboard.press("Enter")
    expect_summary(page, "150 of 150 samples")
    expect(page.locator(".condition, .facets :checked:not(option)")).to_have_count(0)

    page.go_back()
    expect_summary(page, filtered_summary)
    expect(page.get_by_label("label: ant")).to_be_checked()
    page.go_back()
    expect_summary(page, "150 of 150 samples")
    assert "label_set=default" in page.url


def test_a_query_with_vectors_is_downloaded_as_csv(dashboard, open_page):
    page = open_page("sql")
    page.locator("textarea").fill("SELECT sample_id, vector, 'a'::BLOB AS bytes FROM embeddings LIMIT 3")
    get_button(page, "Run").click()
    expect(page.get_by_text("3 rows")).to_be_visible()
    with page.expect_download() as download:
        get_button(page, "CSV").click()
    rows = pl.read_csv(io.BytesIO(download.value.path().read_bytes()))
    dimension = query_value(dashboard.lake, "SELECT dim FROM encoders WHERE dataset = 'images'")
    assert rows["vector"].str.json_decode(pl.List(pl.Float32)).list.len().to_list() == [dimension] * 3


def test_a_tablet_in_dark_mode_gets_a_dark_page_that_fits_its_screen(open_page):
    page = open_page("explore", viewport={"width": 768, "height": 1024}, has_touch=True, color_scheme="dark")
    expect_summary(page, "150 of 150 samples")
    background = page.get_by_test_id("stApp").evaluate("(element) => getComputedStyle(element).backgroundColor")
    assert max(map(int, background.removeprefix("rgb(").removesuffix(")").split(","))) < 64
    grid = page.locator(".grid-scroller").bounding_box()
    assert grid["width"] > 500
    assert (grid["x"] + grid["width"] <= 768, grid["y"] + grid["height"] <= 1024) == (True, True)
    page.locator(".results .tile .checkbox").first.tap()
    expect_summary(page, "150 of 150 samples, 1 selected")
