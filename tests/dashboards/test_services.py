import siftlake
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.issue_review import load_review_page
from siftlake.dashboards.services.overview import compute_overview
from siftlake.dashboards.writes.log import apply_write
from siftlake.dashboards.writes.schema import WriteRequest
from siftlake.lake.store import Lake
from tests.support.basics import write_file


def test_a_view_follows_the_lake_and_never_excludes_both_copies(small_lake, photos, tiny_vit):
    reader = CachedReader(Lake.open(small_lake))
    reader.refresh()
    view = DatasetView(reader, "photos", "default")
    assert compute_overview(view).next_step == "embed"

    write_file(photos / "copy.png", (photos / "red/000.png").read_bytes())
    siftlake.ingest(small_lake, photos)
    siftlake.embed(small_lake, encoder=tiny_vit)
    siftlake.audit(small_lake)
    reader.refresh()
    overview = compute_overview(view)
    assert (overview.sample_count, overview.next_step) == (13, "label")
    (item,) = load_review_page(view, "duplicate", 12)["items"]
    assert {sample["path"] for sample in item["candidates"]} == {"copy.png", "red/000.png"}

    def exclude_copy(request_id):
        scope = {"dataset": "photos", "label_set": "default", "annotator": "ann", "version": reader.get_version()}
        fields = {"action": "accept", "kind": "duplicate", "issues": item["issues"], "samples": [item["id"]]}
        return apply_write(reader, WriteRequest(request_id=request_id, **scope, **fields))

    run_id = siftlake.skip(small_lake, [item["other_id"]], unusable=True).run
    reader.refresh()
    result = exclude_copy("first")
    assert result.run is None
    assert "no longer open" in result.message
    siftlake.undo(small_lake, run_id)
    exclude_copy("second")
    assert view.load_table().filter(split="excluded")["id"].to_list() == [item["id"]]
