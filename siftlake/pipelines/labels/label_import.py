"""Import of class labels and tags from a label table, and of class labels from class directories."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from siftlake.formats.paths.listing import SPLITS
from siftlake.formats.tables.label_table import LabelTable
from siftlake.lake.queries import load_queued_ids
from siftlake.lake.writing import Run
from siftlake.pipelines.labels.class_names import resolve_class_names
from siftlake.pipelines.labels.import_counts import add_counts
from siftlake.pipelines.labels.import_history import FileImport
from siftlake.pipelines.labels.label_writer import LabelCounts, declare_splits, write_labels, write_metadata
from siftlake.pipelines.labels.provenance import LabelProvenance
from siftlake.pipelines.labels.tag_writer import import_tags

CLASS_DIRECTORIES = "folders"  # the value of --labels for class directories, and the `origin` of their labels


def import_label_table(
    run: Run, table: LabelTable, path: Path, provenance: LabelProvenance, *, queued_only: bool, accept_suggestions: bool
) -> LabelCounts:
    """Import the labels, metadata and splits of `table`, which was read from `path`.

    With `queued_only`, import only the labels of queued samples, even if the table was imported before.
    """
    snapshot = run.get_snapshot()
    if queued_only:
        is_queued = pl.col("sample_id").is_in(load_queued_ids(snapshot, provenance.label_set).implode())
        counts = _write_rows(run, table, table.rows.filter(is_queued).with_columns(is_unseen=True), provenance)
    else:
        file_import = FileImport(run, path, table.digest, provenance, accept_suggestions)
        rows = table.rows.with_columns(is_unseen=pl.col("sample_id").is_in(file_import.find_unseen_samples().implode()))
        counts = _write_rows(run, table, rows, provenance)
        if rows["is_unseen"].any():
            _write_metadata_and_splits(run, rows.filter("is_unseen"))
            file_import.write_record()
    return replace(
        counts,
        blank=counts.blank if table.columns else 0,
        column=table.columns[0] if len(table.columns) == 1 else None,
        one_hot_columns=table.columns if len(table.columns) > 1 else [],
        metadata_columns=table.metadata_columns,
        skipped=len(table.problems),
        problems=table.problems,
        unsampled=table.unsampled_count,
        suggestions=table.prediction_count,
        spellings=table.spellings + counts.spellings,
        separator=table.separator,
    )


def import_class_directories(run: Run, layout: pl.DataFrame, label_set: str) -> LabelCounts:
    """Label each `sample_id` of `layout` with its `class_name`. The directories of one `split` are distinct classes."""
    rows = layout.select("sample_id", "split", label="class_name", label_set=pl.lit(label_set), is_unseen=True)
    directories = rows.select("split", "label").drop_nulls("label").unique().rows()
    rows, spellings = resolve_class_names(run.get_snapshot(), rows, "split", directories)
    return replace(write_labels(run, rows, LabelProvenance(CLASS_DIRECTORIES, label_set)), spellings=spellings)


def _write_rows(run: Run, table: LabelTable, rows: pl.DataFrame, provenance: LabelProvenance) -> LabelCounts:
    """Write the class labels and the tags of `rows`, which are those of `table` with `is_unseen`."""
    counts = write_labels(run, rows.drop("tags"), provenance)
    if not rows["tags"].count():
        return counts
    declared_tags = [(None, tag) for tag in table.tag_columns or ()]
    tag_rows = rows.select("sample_id", "annotator", "tags", "is_unseen")
    tag_counts = import_tags(run, tag_rows, provenance, columns=table.tag_columns, declared=declared_tags)
    blank_count = len(rows.filter(pl.col("label").is_null(), pl.col("tags").is_null()))
    return replace(add_counts(counts, tag_counts) or counts, blank=blank_count)


def _write_metadata_and_splits(run: Run, rows: pl.DataFrame) -> None:
    rows = rows.filter(pl.col("meta") != "{}").unique("sample_id", keep="first", maintain_order=True)
    write_metadata(run, rows)
    split_name = pl.col("meta").str.extract(r'(?i)[{ ]"split": "(\w+)"').str.to_lowercase()
    split = split_name.replace_strict(SPLITS, default=None, return_dtype=pl.String)
    declare_splits(run, rows.with_columns(split=split))
