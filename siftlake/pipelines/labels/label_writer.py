"""Writing of imported class labels, declared splits and metadata. Rows that change nothing are not written."""

from dataclasses import dataclass, field

import polars as pl

from siftlake.formats.tables.class_spelling import SpellingReport
from siftlake.formats.tables.label_table import RowProblem
from siftlake.lake.writing import TRUNCATED_IN_RECORD, Run
from siftlake.pipelines.labels.deduplication import OriginAliases, flag_new_annotations
from siftlake.pipelines.labels.provenance import LabelProvenance
from siftlake.tasks import CLASSIFY


@dataclass(frozen=True)
class LabelCounts:
    """The outcome of importing class labels or tags."""

    added: int = 0  # labels that were stored; each tag is one
    unchanged: int = 0  # class labels, and samples' sets of tags, that were imported before
    outranked: int = 0  # labels, added or unchanged, that a review or a later label overrides
    blank: int = 0  # rows without a label
    classes: list[str] = field(default_factory=list)  # the classes of the imported labels
    column: str | None = None  # the table column that held the labels
    one_hot_columns: list[str] = field(default_factory=list)  # or the table columns that were the classes
    metadata_columns: list[str] = field(default_factory=list)  # the table columns that were stored as metadata
    skipped: int = 0  # table rows that could not be imported
    problems: list[RowProblem] = field(default_factory=list, metadata=TRUNCATED_IN_RECORD)  # the skipped rows
    unsampled: int = 0  # rows about video frames that are not samples
    suggestions: int = 0  # table rows with a confidence score, which were not imported
    spellings: SpellingReport = field(default_factory=SpellingReport)  # similar class names, merged or kept distinct
    tagged: int = 0  # samples that received tags
    without_tags: int = 0  # samples that were confirmed to have no tags
    separator: str | None = None  # at which table cells were split into tags


def write_labels(
    run: Run,
    rows: pl.DataFrame,
    provenance: LabelProvenance,
    *,
    may_be_export: bool = False,
    aliases: OriginAliases | None = None,
) -> LabelCounts:
    """Append the labels in `rows` that are new according to `flag_new_annotations`.

    `rows` has `sample_id`, a `label` whose spelling is resolved, and `is_unseen`. Rows where that is false are counted
    but never written.
    """
    snapshot = run.get_snapshot()
    labelled_rows = provenance.add_to_rows(rows.drop_nulls("label")).with_row_index("position")
    incoming_query = f"{_build_fingerprint_query('labelled_rows')} ORDER BY position"
    incoming = snapshot.query_frame(incoming_query, labelled_rows=labelled_rows)
    stored_query = _build_fingerprint_query("_labels")
    is_new = flag_new_annotations(snapshot, stored_query, incoming, may_be_export=may_be_export, aliases=aliases or {})
    new_rows = incoming.filter("is_unseen", is_new)
    run.write("labels", new_rows, in_order=True)
    outranked = run.get_snapshot().query_frame(
        """
        SELECT count(*) FROM incoming JOIN _voted USING (sample_id, label_set)
        WHERE [hash(_voted.label)] <> fingerprint""",
        incoming=incoming,
    )
    return LabelCounts(
        added=len(new_rows),
        unchanged=len(incoming) - len(new_rows),
        outranked=outranked.item(),
        blank=len(rows) - len(incoming),
        classes=incoming["label"].unique().sort().to_list(),
    )


def declare_splits(run: Run, rows: pl.DataFrame) -> None:
    """Record each `sample_id`'s `split` as declared by the user's files, unless no sample's split would change."""
    first_splits = rows.select("sample_id", "split").drop_nulls().unique("sample_id", keep="first", maintain_order=True)
    if first_splits.is_empty():
        return
    changed_rows = run.get_snapshot().query_frame(
        """
        WITH declared_rows AS (
            SELECT sample_id, if(synthetic AND split <> 'train', 'excluded', split) AS split, true AS declared
            FROM incoming JOIN _located ON id = sample_id
        )
        SELECT * FROM declared_rows ANTI JOIN _current_splits USING (sample_id, split, declared)
        WHERE EXISTS (FROM declared_rows ANTI JOIN _current_splits USING (sample_id, split))""",
        incoming=first_splits,
    )
    run.write("splits", changed_rows)


def write_metadata(run: Run, rows: pl.DataFrame) -> None:
    """Append each `sample_id`'s `meta`, a JSON object, unless the sample's metadata already contains it."""
    changed_rows = run.get_snapshot().query_frame(
        """
        SELECT sample_id, incoming.meta AS patch FROM incoming LEFT JOIN _merged_meta stored USING (sample_id)
        WHERE stored.meta IS NULL OR NOT json_contains(stored.meta, incoming.meta)""",
        incoming=rows.select("sample_id", "meta").drop_nulls(),
    )
    run.write("meta", changed_rows)


def _build_fingerprint_query(table: str) -> str:
    """Return a query for the rows of `table` with `task`, and the `fingerprint` of the label after the class map."""
    return f"""
        SELECT label_rows.*, '{CLASSIFY}' AS task, [hash(coalesce(names[label], label))] AS fingerprint
        FROM {table} label_rows LEFT JOIN _name_maps USING (label_set)"""
