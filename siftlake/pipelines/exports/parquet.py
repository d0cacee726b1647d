"""The tables of a Parquet export, which `formats.codecs.parquet` reads."""

from pathlib import Path

import polars as pl

from siftlake.formats.annotations.documents import write_file
from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.formats.codecs.parquet import CLASSES_FILE, LABELS_FILE, SAMPLES_FILE
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.views.tags import STORED_TAGS_SQL
from siftlake.media.files import read_original

TABLE_QUERIES = {
    SAMPLES_FILE: """
        SELECT sample_id, file, label, tags, s.* EXCLUDE (id, uri, run) REPLACE (meta::VARCHAR AS meta)
        FROM selected JOIN samples s ON id = sample_id ORDER BY position""",
    # Each annotator's latest label and annotation, oldest first.
    LABELS_FILE: f"""
        WITH latest_labels AS (
            SELECT sample_id, label_set, source, annotator, label, seq, written_at
            FROM _votes WHERE source <> 'model'
            UNION ALL BY NAME
            SELECT sample_id, label_set, source, annotator, objects, mask, if(task = 'tag', NULL, legend) AS legend,
                   native, if(task = 'tag', {STORED_TAGS_SQL}, NULL) AS tags, seq, written_at
            FROM _renamed_annotations WHERE current OR source IS DISTINCT FROM 'model'
            QUALIFY row_number() OVER (
                PARTITION BY sample_id, label_set, task, annotator, source = 'review', source = 'model'
                ORDER BY usable DESC, seq DESC, written_at DESC) = 1
        )
        SELECT * EXCLUDE (seq, written_at), written_at AS created_at
        FROM latest_labels SEMI JOIN selected USING (sample_id)
        ORDER BY seq, written_at, sample_id""",
    CLASSES_FILE: (
        "SELECT label_set, task, class_id, label, value, colour, native FROM _classes WHERE live ORDER BY ALL"
    ),
}


def write_tables(
    snapshot: Snapshot,
    items: list[ImageAnnotation],
    output_directory: Path,
    label_set: str,
    withheld_ids: set[str],
    withheld_tag_ids: set[str],
) -> None:
    """Write the sample, label, class and embedding tables of `items`, and their masks, to `output_directory`.

    In `label_set`, the class labels of `withheld_ids` and the tags of `withheld_tag_ids` are omitted, because an import
    would make them current again.
    """
    schema = pl.Schema(
        {"sample_id": pl.String(), "file": pl.String(), "label": pl.String(), "tags": pl.List(pl.String)}
    )
    rows = [(item.sample_id, item.name, item.label, item.tags) for item in items]
    selected = pl.DataFrame(rows, schema, orient="row").with_row_index("position")
    tables = {file_name: snapshot.query_frame(query, selected=selected) for file_name, query in TABLE_QUERIES.items()}
    for column, sample_ids in (("label", withheld_ids), ("tags", withheld_tag_ids)):
        is_withheld = pl.col("sample_id").is_in(sample_ids) & (pl.col("label_set") == label_set)
        tables[LABELS_FILE] = tables[LABELS_FILE].remove(is_withheld & pl.col(column).is_not_null())
    embeddings = snapshot.query_frame("FROM embeddings SEMI JOIN selected USING (sample_id)", selected=selected)
    if not embeddings.is_empty():
        tables["embeddings.parquet"] = embeddings
    for file_name, table in tables.items():
        table.write_parquet(output_directory / file_name)
    for mask_path in tables[LABELS_FILE]["mask"].drop_nulls().unique():
        mask_bytes = read_original(snapshot.lake.get_uri(mask_path), Path(mask_path).stem)
        write_file(output_directory / mask_path, mask_bytes)
