"""The parts of an export that concern tags: those that `clean` withholds, and those that a model suggests."""

from siftlake.formats.annotations.schema import ImageAnnotation, Suggestion
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS


def omit_withheld_tags(items: list[ImageAnnotation]) -> set[str]:
    """Make the `items` with a suspect tag unlabelled, as no format marks one tag as unknown, and return their ids."""
    withheld_items = [item for item in items if item.suspect_tags]
    for item in withheld_items:
        item.tags = None
    return {str(item.sample_id) for item in withheld_items}


def attach_suggested_tags(snapshot: Snapshot, items: list[ImageAnnotation], label_set: str) -> None:
    """Set `suggested_tags` on each unlabelled item, except in val and test, whose labels a suggestion would bias."""
    query = """
        SELECT sample_id, label, max(confidence), model FROM predictions
        SEMI JOIN (FROM _classes WHERE live AND task = 'tag') USING (label_set, label, task)
        ANTI JOIN (FROM _current_splits WHERE split IN ?) USING (sample_id)
        WHERE label_set = ? GROUP BY ALL ORDER BY ALL"""
    predictions = snapshot.query_frame(query, list(HOLDOUT_SPLITS), label_set).rows_by_key("sample_id")
    for item in items:
        if item.tags is None:
            item.suggested_tags = tuple(Suggestion(*fields) for fields in predictions.get(item.sample_id, ()))
