"""Resolution of the spellings of new labels against the classes that a label set already has."""

from collections.abc import Collection

import polars as pl

from siftlake.formats.tables.class_spelling import SpellingReport, resolve_spellings
from siftlake.lake.snapshot import Snapshot


def load_known_classes(snapshot: Snapshot, label_set: str) -> dict[str, str]:
    """Map every class name that `label_set` has stored or mapped to its name after the class map."""
    query = """
        SELECT label, coalesce(names[label], label) FROM (
            SELECT label_set, label FROM _labels SEMI JOIN _located ON id = sample_id
            UNION SELECT label_set, label FROM _class_lists WHERE _in_scope(dataset)
            UNION SELECT label_set, unnest([label, becomes]) FROM _renames
        ) LEFT JOIN _name_maps USING (label_set) WHERE label_set = ?"""
    return dict(snapshot.query_frame(query, label_set).iter_rows())


def resolve_class_names(
    snapshot: Snapshot, rows: pl.DataFrame, scope_column: str, declared: Collection[tuple[str | None, str]] = ()
) -> tuple[pl.DataFrame, SpellingReport]:
    """Apply `resolve_spellings` to the `label` column of each `label_set` in `rows`, preserving the row order.

    `scope_column` holds each label's scope, such as its annotator. `declared` lists (scope, class name) pairs.
    """
    parts = []
    report = SpellingReport()
    for (label_set,), part in rows.with_row_index("row_index").group_by("label_set", maintain_order=True):
        known_classes = load_known_classes(snapshot, str(label_set))
        labels, part_report = resolve_spellings(part["label"], part[scope_column], known_classes, declared=declared)
        parts.append(part.with_columns(label=labels))
        report += part_report
    return pl.concat(parts).sort("row_index").drop("row_index") if parts else rows, report
