"""The SQL page, jobs and the access token in Chromium."""

import pytest
from playwright.sync_api import expect

from siftlake.commands.registry import COMMANDS
from siftlake.dashboards.pages.job_form import FORM_OPTIONS
from tests.support.basics import write_file
from tests.support.browser import wait_until
from tests.support.clustered_lake import (
    list_images_in_split,
)


def test_sql_shows_thumbnails_and_cannot_write(dashboard, open_page, tmp_path):
    page = open_page("sql")
    expect(page.locator(".gallery .tile")).to_have_count(48)
    for query, expected_text in (
        (f"COPY samples TO '{tmp_path}/x.csv'", "read-only"),
        (f"FROM '{write_file(tmp_path / 'a.csv', 'a')}'", "outside the lake"),
    ):
        page.locator("textarea").fill(query)
        page.get_by_role("button", name="Run").click()
        expect(page.get_by_role("alert")).to_contain_text(expected_text)
    assert not (tmp_path / "x.csv").exists()


@pytest.mark.long
def test_a_job_outlives_a_reload_and_its_confusion_matrix_opens_images(dashboard, open_page):
    page = open_page("models")
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.reload()
    expect(page.get_by_text("Trained a linear probe")).to_be_visible()
    page.get_by_role("tab", name="Confusion").click()
    page.locator(".matrix button[title='ant, predicted as ant']").click()
    expect(page.locator(".gallery .tile")).to_have_count(
        sum(number % 3 == 0 for number in list_images_in_split(dashboard.lake, "val"))
    )
    for tab, expected_text in (("Models", "Val and test"), ("Gates", "not been checked"), ("History", "Undo")):
        page.get_by_role("tab", name=tab).click()
        expect(page.get_by_text(expected_text).first).to_be_visible()
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_text("too early to tell")).to_be_visible()


def test_the_token_leaves_the_address_bar_and_a_reload_needs_none(dashboard, open_page):
    page = open_page("explore")
    page.wait_for_url(lambda url: "token" not in url)
    page.reload()
    thumbnail = page.locator(".gallery .tile img").first
    wait_until(lambda: thumbnail.evaluate("(image) => image.naturalWidth"))
    with dashboard.browser.new_context() as other_context:
        assert other_context.new_page().goto(page.url).status == 401


@pytest.mark.long
def test_the_job_form_has_inputs_for_every_command(open_page):
    page = open_page("models")
    expect(page.get_by_label("Minutes")).to_have_value("10")
    for command, option_names in list(FORM_OPTIONS.items())[1:]:
        page.get_by_role("combobox", name="Job").fill(command)
        page.get_by_role("option", name=command, exact=True).click()
        expect(page.get_by_text(COMMANDS[command].summary)).to_be_visible()
        for name in option_names:
            expect(page.get_by_test_id("stWidgetLabel").get_by_text(name.capitalize(), exact=True)).to_be_visible()
