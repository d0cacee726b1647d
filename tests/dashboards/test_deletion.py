"""Deletion from Explore, and by another process while the dashboard is running."""

from playwright.sync_api import expect

import siftlake
from tests.support.basics import query_rows, query_value
from tests.support.browser import build_page_url, serve_dashboard
from tests.support.explore_page import expect_summary, get_button, select_tiles


def test_deleted_samples_leave_a_running_dashboard(small_lake, chromium):
    hashes = dict(query_rows(small_lake, "SELECT id, content_hash FROM samples"))
    with serve_dashboard(small_lake) as url, chromium.new_page() as page:

        def get_statuses(sample_id):
            urls = (build_page_url(url, f"lake/{route}", hash=hashes[sample_id]) for route in ("thumbnail", "image"))
            return [page.request.get(image_url).status for image_url in urls]

        page.goto(build_page_url(url, "explore"))
        expect_summary(page, "12 of 12 samples")
        selected_ids = select_tiles(page, 0, 1)
        assert [get_statuses(sample_id) for sample_id in selected_ids] == [[200, 200]] * 2
        get_button(page, "Delete").click()
        expect(page.locator(".deletion-preview")).to_contain_text("This would permanently delete 2 samples")
        confirmation = page.get_by_label('Type "delete 2" to confirm')
        confirmation.fill("delete")
        get_button(page, "Delete 2 samples").click()
        expect(page.locator(".bulk-form input:invalid")).to_have_count(1)
        assert query_value(small_lake, "SELECT count(*) FROM samples") == 12
        confirmation.fill("delete 2")
        get_button(page, "Delete 2 samples").click()
        expect_summary(page, "10 of 10 samples")
        assert [get_statuses(sample_id) for sample_id in selected_ids] == [[404, 400]] * 2

        sample_id = min(hashes.keys() - selected_ids)
        assert get_statuses(sample_id) == [200, 200]
        assert siftlake.delete(small_lake, where=f"id = '{sample_id}'", yes=True).warnings == []
        assert get_statuses(sample_id) == [404, 400]
