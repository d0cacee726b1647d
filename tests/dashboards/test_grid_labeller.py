"""The grid labeller stores labels only for the ticked tiles on the screen, and never over another person's."""

import pytest
from playwright.sync_api import expect

import siftlake
from tests.support.basics import query_rows
from tests.support.browser import add_class, press_after_viewing


@pytest.fixture
def open_grid(dashboard, open_page):
    def open_annotator_grid(label_set, annotator, **context_options):
        siftlake.select(
            dashboard.lake, 4, annotator=annotator, dataset="images", label_set=label_set, strategy="random"
        )
        page = open_page("label", label_set, annotator, query={"task": "classify", "grid": "true"}, **context_options)
        return page, wait_for_grid(page)

    return open_annotator_grid


def wait_for_grid(page):
    """Return the sample ids of the tiles, once the grid accepts input."""
    tiles = page.locator(".grid-tiles[aria-busy=false] .tile")
    expect(tiles.first).to_be_visible()
    return tiles.evaluate_all("(tiles) => tiles.map((tile) => tile.dataset.id)")


def query_labels(lake, label_set):
    return dict(query_rows(lake, f"SELECT sample_id, label FROM labels WHERE label_set = '{label_set}'"))


def test_a_second_grid_never_relabels_the_first(dashboard, open_grid):
    page, first_ids = open_grid("grid", "ann", viewport={"width": 820, "height": 1180})
    tiles = page.locator(".grid-tiles .tile")
    expect(tiles.last).to_be_in_viewport(ratio=1)
    add_class(page, "ant")
    tiles.first.click()
    press_after_viewing(page, "Enter")
    page.keyboard.press("Enter")
    expect(page.locator(".write-message")).to_have_text("Labelled 47 samples ant.")
    first_labels = dict.fromkeys(first_ids[1:], "ant")
    assert query_labels(dashboard.lake, "grid") == first_labels

    second_ids = wait_for_grid(page)
    assert set(second_ids) & set(first_ids) == {first_ids[0]}
    add_class(page, "bee")
    for key in ("a", "ArrowRight", "Space", "ArrowRight", "Space"):
        page.keyboard.press(key)
    press_after_viewing(page, "Enter")
    expect(page.locator(".write-message")).to_have_text("Labelled 2 samples bee.")
    assert query_labels(dashboard.lake, "grid") == first_labels | dict.fromkeys(second_ids[:2], "bee")

    page.keyboard.press("u")
    expect(page.locator(".write-message")).to_have_text("Undone: Labelled 2 samples bee.")
    expect(page.get_by_role("button", name="Label 2 as bee")).to_be_enabled()
    assert query_labels(dashboard.lake, "grid") == first_labels

    # The server stores this write, but its response is lost.
    page.route("**/lake/write", lambda route: (route.fetch(), route.abort()), times=1)
    press_after_viewing(page, "Enter")
    expect(page.locator(".write-problem")).to_contain_text("2 samples was not saved")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".write-message")).to_have_text("Labelled 2 samples bee.")
    query = "SELECT count(*) FROM label_history WHERE label_set = 'grid' AND label = 'bee'"
    assert query_rows(dashboard.lake, query) == [(2,)]


@pytest.mark.long
def test_two_people_share_no_tile_and_are_told_of_a_conflict(dashboard, open_grid):
    label_set = "two people"
    bob_page, bob_ids = open_grid(label_set, "bob")
    ann_page, ann_ids = open_grid(label_set, "ann")
    assert set(ann_ids[1:]).isdisjoint(bob_ids)

    # Bob also labels three of Ann's tiles, as he could on the Explore page.
    contested_ids = ann_ids[1:4]
    siftlake.annotate(
        dashboard.lake, "bob", labels=dict.fromkeys(contested_ids, "cow"), dataset="images", label_set=label_set
    )
    add_class(bob_page, "bee")
    press_after_viewing(bob_page, "Enter")
    expect(bob_page.locator(".write-message")).to_have_text("Labelled 48 samples bee.")
    add_class(ann_page, "ant")
    press_after_viewing(ann_page, "Enter")
    expect(ann_page.locator(".write-problem")).to_contain_text("samples were not changed: changed by bob")
    expected = dict.fromkeys(ann_ids, "ant") | dict.fromkeys(bob_ids, "bee") | dict.fromkeys(contested_ids, "cow")
    assert query_labels(dashboard.lake, label_set) == expected

    ann_page.get_by_role("button", name="Overrule").click()
    expect(ann_page.locator(".write-message")).to_contain_text("samples ant.")
    assert query_labels(dashboard.lake, label_set) == expected | dict.fromkeys(ann_ids, "ant")
