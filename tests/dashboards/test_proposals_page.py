"""Proposals are accepted in bulk on their page, or one by one in the editor."""

from playwright.sync_api import expect

from siftlake.formats.annotations.schema import Shape
from siftlake.lake.store import Lake
from siftlake.lake.writing import RunOutcome, begin_run
from siftlake.pipelines.proposals.store import Proposal, ProposalWriter
from tests.support.basics import query_rows
from tests.support.editor import Editor

LABEL_SET = "proposed"


def test_train_is_accepted_in_bulk_and_val_only_in_the_editor(dashboard, open_page):
    query = "SELECT min(id) FROM samples WHERE split IN ('train', 'val') GROUP BY split"
    shapes = [Shape("cell", 4, 4, 20, 20, "[[4,4,20,4,20,20]]", attributes='{"track_id":"7"}')]
    proposals = [
        Proposal(sample_id, 0.9, shapes) for (sample_id,) in query_rows(dashboard.lake, query, dataset="images")
    ]
    with begin_run(Lake.open(dashboard.lake), "propose", "images", {"source": "frames"}, ()) as run:
        writer = ProposalWriter(run, LABEL_SET, "detect", "frames", "a tracker")
        writer.add_proposals(proposals, "inputs")
        writer.commit()
        run.finish(RunOutcome())

    page = open_page("proposals", LABEL_SET)
    expect(page.locator(".proposal path.outline")).to_have_count(2)
    page.get_by_role("button", name="Accept all 1").click()
    expect(page.locator(".proposal")).to_have_count(1)
    page.locator(".proposal").click()
    editor = Editor(page, dashboard.lake, LABEL_SET)
    expect(page.locator(".caption")).to_contain_text("saving accepts it")
    editor.wait_until_seen()
    editor.save()
    rows = editor.query(
        """
        SELECT split, a.source, origin, track_id, status FROM (FROM annotations WHERE {label_set}) a
        JOIN boxes USING (sample_id, label_set) JOIN proposals USING (sample_id, label_set)
        JOIN samples ON id = sample_id ORDER BY split"""
    )
    assert rows == [
        ("train", "model", run.record.id, "7", "accepted"),
        ("val", "person", run.record.id, "7", "accepted"),
    ]
