"""Pages that lead on: the history, announcements of jobs and data sets, and the first ingest."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import siftlake
from tests.support.basics import create_class_directories, query_value, write_file
from tests.support.browser import serve_dashboard
from tests.support.explore_page import expect_summary, get_button


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory, chromium):
    """A lake of its own, since these tests add and remove data sets. `first` has 12 images and a rejected file."""
    root = tmp_path_factory.mktemp("navigation")
    write_file(create_class_directories(root / "first", 4) / "red" / "broken.png", b"not an image")
    ingest_run = siftlake.ingest(root / "lake", root / "first").run
    with serve_dashboard(root / "lake") as url:
        yield SimpleNamespace(lake=root / "lake", url=url, browser=chromium, ingest_run=ingest_run, root=root)


def test_the_history_says_what_a_run_did_and_stays_after_the_only_ingest_is_undone(dashboard, open_page):
    page = open_page("models", dataset="first")
    page.get_by_role("tab", name="History").click()
    row = page.locator(f".st-key-run_{dashboard.ingest_run}")
    expect(row).to_contain_text(f"Ingested 12 new images from {dashboard.root / 'first'}. Rejected 1 file")
    get_button(row, "Undo").click()
    expect(page.get_by_text("This lake is empty")).to_be_visible()
    page.reload()
    get_button(row, "Redo").click()
    expect(page.get_by_role("link", name="Explore")).to_be_visible()
    assert query_value(dashboard.lake, "SELECT count(*) FROM samples") == 12


def test_class_subdirectories_and_rejects_are_announced_and_one_click_imports_the_labels(dashboard, open_page):
    page = open_page("overview", dataset="first")
    expect(page.get_by_text("Rejected files: 1")).to_be_visible()
    get_button(page, "Use them as labels").click()
    expect(page.locator(".st-key-notifications")).to_contain_text("Ingested 0 new images")
    expect(get_button(page, "Use them as labels")).to_have_count(0)
    assert query_value(dashboard.lake, "SELECT count(DISTINCT label) FROM labels") == 3


def test_a_finished_export_is_announced(dashboard, open_page):
    page = open_page("explore", dataset="first")
    get_button(page, "Select all 12").click()
    get_button(page, "Export").click()
    page.get_by_label("New directory on the server").fill(str(dashboard.root / "exported"))
    get_button(page, "Export 12 samples").click()
    expect(page.locator(".st-key-notifications")).to_contain_text(str(dashboard.root / "exported"))
    assert len(list((dashboard.root / "exported").rglob("*.png"))) == 12


def test_a_new_data_set_is_announced_and_back_returns_from_it(dashboard, open_page):
    page = open_page("sql", dataset="first")
    expect(get_button(page, "Run")).to_be_visible()
    siftlake.ingest(dashboard.lake, create_class_directories(dashboard.root / "second", 2))
    page.get_by_role("link", name="Explore").click()
    expect_summary(page, "12 of 12 samples")
    get_button(page, "Open second").click()
    expect_summary(page, "6 of 6 samples")
    page.go_back()
    expect_summary(page, "12 of 12 samples")
    page.get_by_role("combobox", name="Data set").click()
    page.get_by_role("option", name="second").click()
    expect_summary(page, "6 of 6 samples")
    page.go_back()
    expect_summary(page, "12 of 12 samples")
    page.go_back()
    expect(get_button(page, "Run")).to_be_visible()
    expect(page.get_by_label("Your name")).to_have_value("ann")
