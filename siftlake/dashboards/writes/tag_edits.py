"""The tags that each sample has after a request sets, adds or removes some."""

import polars as pl

from siftlake.dashboards.writes.schema import WriteRequest
from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.annotation_loading import load_class_map
from siftlake.pipelines.labels.annotate import resolve_class_spellings

# Action -> an expression for the new tags, from the `stored` and the `requested` ones. They leave an unlabelled sample
# as it is, since storing one tag would also declare every other one absent.
TAG_EDITS = {
    "add_tags": pl.col("stored").list.set_union("requested"),
    "remove_tags": pl.col("stored").list.set_difference("requested"),
}
STORED_TAGS_QUERY = """
    SELECT sample_id, tags AS stored, coalesce(source = 'review', false) AS is_review,
           coalesce(source = 'clean' OR sample_id IN (SELECT sample_id FROM queue WHERE label_set = $1), false)
               AS needs_confirmation
    FROM requested LEFT JOIN (FROM _tag_sets WHERE label_set = $1) USING (sample_id)"""


def plan_tag_edit(snapshot: Snapshot, label_set: str, samples: pl.DataFrame, request: WriteRequest) -> pl.DataFrame:
    """Return each `sample_id` of `samples` with its new `tags`, the `effect`, and whether it `is_review` now.

    Setting the tags that a sample already has is a change if that is a review, or if the queue asks for them.
    """
    if request.tags is None:
        raise SiftlakeError(f"The action {request.action} needs `tags`.")
    class_map = load_class_map(snapshot, label_set)
    spellings = resolve_class_spellings(snapshot, request.tags, label_set).values()
    names = pl.Series([sorted({class_map.get(name, name) for name in spellings})], dtype=pl.List(pl.String))
    rows = snapshot.query_frame(STORED_TAGS_QUERY, label_set, requested=samples)
    rows = rows.with_columns(requested=names.new_from_index(0, len(rows)))
    rows = rows.with_columns(tags=TAG_EDITS.get(request.action, pl.col("requested")).list.sort())
    is_changed = pl.col("tags").ne_missing(pl.col("stored"))
    if request.action in TAG_EDITS:
        is_changed &= pl.col("stored").is_not_null()
    else:
        is_changed |= pl.col("needs_confirmation") | (~pl.col("is_review") & request.review)
    return rows.with_columns(effect=pl.when(is_changed).then(pl.lit("changed")).otherwise(pl.lit("unchanged")))
