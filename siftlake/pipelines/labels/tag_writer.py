"""Writing of tags. A sample's tags are one annotation, which replaces its earlier ones as a whole."""

from collections.abc import Collection
from dataclasses import replace

import polars as pl

from siftlake.formats.annotations.schema import ClassInfo
from siftlake.formats.annotations.tag_rules import TagRules
from siftlake.formats.tables.class_spelling import SpellingReport
from siftlake.lake.schema import TABLES
from siftlake.lake.snapshot import Snapshot, quote_literal
from siftlake.lake.views.tags import STORED_TAGS_SQL, rename_tags
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.annotation_loading import declare_classes, load_class_map, load_classes
from siftlake.pipelines.datasets.dataset_scope import has_tags
from siftlake.pipelines.datasets.tag_loading import list_tag_names
from siftlake.pipelines.labels.class_names import resolve_class_names
from siftlake.pipelines.labels.deduplication import OriginAliases, flag_new_annotations
from siftlake.pipelines.labels.label_writer import LabelCounts
from siftlake.pipelines.labels.provenance import LabelProvenance
from siftlake.tasks import CLASSIFY, TAG

STORED_ROWS_SQL = f"(SELECT *, {STORED_TAGS_SQL} AS tags FROM _annotations WHERE task = '{TAG}')"


def load_tag_rules(snapshot: Snapshot, rules: TagRules, label_set: str) -> TagRules:
    """Return `rules` with the tags and class labels of `label_set`, under their current and earlier names."""
    classes, class_map = load_classes(snapshot, label_set), load_class_map(snapshot, label_set)

    def list_names(task: str) -> frozenset[str]:
        names = {entry.label for entry in classes if entry.task == task}
        return frozenset(map(str.casefold, [*names, *(old for old, new in class_map.items() if new in names)]))

    return replace(rules, known_tags=list_names(TAG), known_labels=list_names(CLASSIFY))


def import_tags(
    run: Run,
    rows: pl.DataFrame,
    provenance: LabelProvenance,
    *,
    columns: list[str] | None = None,
    declared: Collection[tuple[str | None, str]] = (),
    aliases: OriginAliases | None = None,
) -> LabelCounts:
    """Append the tags in `rows` that are new according to `flag_new_annotations`.

    `rows` has `sample_id`, `annotator`, `tags` and `is_unseen`; rows where that is false are counted but never written.
    If `columns` lists the only tags that the source covers, each sample keeps its other tags. `declared` is as in
    `resolve_spellings`. `aliases` is set for an annotation file, which may be an export of stored tags.
    """
    snapshot = run.get_snapshot()
    rows = provenance.add_to_rows(rows.drop_nulls("tags")).with_row_index("position").with_columns(task=pl.lit(TAG))
    column_row = pl.DataFrame(
        {"label_set": [provenance.label_set], "tags": [columns or []]}, rows.select("label_set", "tags").schema
    )
    rows, spellings = _resolve_spellings(snapshot, pl.concat([rows, column_row], how="diagonal"), declared)
    rows, covered_tags = rows.head(-1), rows["tags"][-1].to_list() if columns else None

    def query_fingerprints(table: str) -> str:
        return _build_fingerprint_query(table, covered_tags)

    incoming = snapshot.query_frame(f"{query_fingerprints('tag_rows')} ORDER BY position", tag_rows=rows)
    is_new = flag_new_annotations(
        snapshot,
        query_fingerprints(STORED_ROWS_SQL),
        incoming,
        may_be_export=aliases is not None,
        aliases=aliases or {},
    )
    new_rows = rows.filter("is_unseen", is_new)
    has_earlier_tags = has_tags(snapshot, provenance.label_set)
    if covered_tags and len(new_rows):
        declare_classes(run, [ClassInfo(TAG, tag) for tag in covered_tags], provenance.label_set)
    write_tags(
        run, _keep_other_tags(snapshot, new_rows, covered_tags) if covered_tags and has_earlier_tags else new_rows
    )
    outranked_query = f"""
        SELECT count(*) FROM incoming JOIN ({query_fingerprints("_given_tags")}) stored USING (sample_id, label_set)
        WHERE incoming.fingerprint <> stored.fingerprint"""
    return LabelCounts(
        added=int(new_rows["tags"].list.len().sum()),
        unchanged=len(rows) - len(new_rows),
        outranked=run.get_snapshot().query_frame(outranked_query, incoming=incoming.drop("tags")).item(),
        classes=list_tag_names(rows["tags"]),
        spellings=spellings,
        tagged=int((new_rows["tags"].list.len() > 0).sum()),
        without_tags=int((new_rows["tags"].list.len() == 0).sum()),
    )


def write_tags(run: Run, rows: pl.DataFrame) -> None:
    """Append `rows`, which have `sample_id`, `tags` and the columns of LabelProvenance, and declare their tags."""
    for (label_set,), part in rows.group_by("label_set", maintain_order=True):
        declare_classes(run, [ClassInfo(TAG, tag) for tag in list_tag_names(part["tags"])], str(label_set))
    entry = pl.struct(value=pl.lit(None, pl.Int64), label=pl.element())
    legend = pl.col("tags").list.eval(entry).cast(TABLES["annotations"]["legend"])
    run.write("annotations", rows.with_columns(task=pl.lit(TAG), usable=True, legend=legend), in_order=True)


def _resolve_spellings(
    snapshot: Snapshot, rows: pl.DataFrame, declared: Collection[tuple[str | None, str]]
) -> tuple[pl.DataFrame, SpellingReport]:
    entries = rows.select("label_set", "annotator", label="tags").with_row_index("tag_row")
    entries, spellings = resolve_class_names(
        snapshot, entries.explode("label", empty_as_null=True), "annotator", declared
    )
    names = pl.col("label").filter(pl.col("label") != "").unique(maintain_order=True)
    return rows.with_columns(tags=entries.group_by("tag_row", maintain_order=True).agg(names)["label"]), spellings


def _keep_other_tags(snapshot: Snapshot, rows: pl.DataFrame, covered_tags: list[str]) -> pl.DataFrame:
    """Return `rows` with the current tags of their samples that are not among `covered_tags`."""
    query = f"""
        SELECT tag_rows.* REPLACE (tag_rows.tags || list_filter(
            coalesce(stored.tags, []), lambda tag: NOT list_contains({rename_tags("$1::VARCHAR[]")}, tag)) AS tags)
        FROM tag_rows LEFT JOIN _given_tags stored USING (sample_id, label_set)
        LEFT JOIN _name_maps USING (label_set) ORDER BY position"""
    return snapshot.query_frame(query, covered_tags, tag_rows=rows)


def _build_fingerprint_query(table: str, covered_tags: list[str] | None) -> str:
    """Return a query for the rows of `table` with the `fingerprint` of their renamed `covered_tags`."""
    tags = rename_tags("tags")
    if covered_tags is not None:
        covered_list = rename_tags(f"[{', '.join(map(quote_literal, covered_tags))}]")
        tags = f"list_sort(list_intersect({tags}, {covered_list}))"
    return f"""
        SELECT source_rows.*, [hash({tags})] AS fingerprint
        FROM {table} source_rows LEFT JOIN _name_maps USING (label_set)"""
