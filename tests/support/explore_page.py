"""Steps on the Explore page and on galleries."""

from playwright.sync_api import expect

from tests.support.browser import drag_pointer


def expect_summary(page, text):
    expect(page.locator(".result-summary")).to_have_text(text)
    expect(page.locator(".results")).to_have_attribute("aria-busy", "false")


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def list_tile_ids(page):
    return page.locator(".results .tile").evaluate_all("(tiles) => tiles.map((tile) => tile.dataset.id)")


def select_tiles(page, *indices):
    """Toggle the tiles at `indices`, and return their ids."""
    for index in indices:
        page.locator(".results .tile .checkbox").nth(index).click()
    tile_ids = list_tile_ids(page)
    return {tile_ids[index] for index in indices}


def apply_condition(page, condition):
    page.get_by_label("SQL condition").fill(condition)
    page.keyboard.press("Enter")


def open_label_form(page, label, sample_count):
    """Return the form's submit button, which must name `sample_count`."""
    get_button(page, "Label").click()
    page.locator(".bulk-form").get_by_label("Class").fill(label)
    return get_button(page, f"Label {sample_count} sample{'' if sample_count == 1 else 's'}")


def draw_left_lasso(page, right_edge):
    """Enclose the map from its left side to the fraction `right_edge` of its width."""
    expect(page.locator(".map .chip")).not_to_have_count(0)
    corners = (0.005, 0.005), (right_edge, 0.005), (right_edge, 0.995), (0.005, 0.995)
    drag_pointer(page, page.locator(".map .plot"), *corners)
