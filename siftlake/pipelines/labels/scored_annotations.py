"""Protection of ground truth against replacement by annotations that carry confidence scores."""

from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.lake.snapshot import Snapshot


def drop_scored_replacements(
    snapshot: Snapshot, groups: list[list[ImageAnnotation]], label_set: str, earlier_run_ids: list[str]
) -> list[list[ImageAnnotation]]:
    """Return `groups` without the `has_scores` items whose sample has another annotation, stored or in `groups`.

    An annotation from one of `earlier_run_ids`, which imported an earlier version of the same file, can be replaced.
    """
    if not any(item.has_scores for items in groups for item in items):
        return groups

    def get_key(item: ImageAnnotation) -> tuple[str | None, str, bool, bool]:
        return item.sample_id, item.label_set or label_set, bool(item.label), item.tags is not None

    query = """
        SELECT sample_id, label_set, is_class_label, is_tag FROM (
            SELECT sample_id, label_set, false AS is_class_label, task = 'tag' AS is_tag, run
            FROM _annotated WHERE usable
            UNION ALL SELECT sample_id, label_set, true, false, run FROM _voted WHERE source <> 'model'
        ) WHERE NOT list_contains(?::VARCHAR[], run)"""
    annotated_keys = set(snapshot.query_frame(query, earlier_run_ids).iter_rows())
    # Items with a `source` are the history in a Parquet export, whose order determines the current annotation.
    unscored_items = (item for items in groups for item in items if not item.has_scores and item.source is None)
    annotated_keys |= {get_key(item) for item in unscored_items if item.is_annotated}
    return [[item for item in items if not (item.has_scores and get_key(item) in annotated_keys)] for items in groups]
