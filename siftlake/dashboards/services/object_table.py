"""A data set's boxes and mask regions as the dashboard shows them: one wide table, and a preview of each object."""

from collections.abc import Sequence

import polars as pl

from siftlake.dashboards.services.dataset_view import DatasetView, SamplePreview
from siftlake.lake.schema import BOX_COLUMNS
from siftlake.lake.snapshot import find_referenced_tables

OBJECTS_QUERY = """
    SELECT object_id AS id, sample_id, label, task, x1, y1, x2, y2, source, annotator
    FROM _all_objects WHERE label_set = ? ORDER BY task, object_index, y1, x1, object_id"""
OBJECT_ISSUES_QUERY = """
    SELECT object_id AS id, list(DISTINCT kind ORDER BY kind) AS issues, max(score) AS issue_score FROM _unresolved
    WHERE label_set = ? AND object_id IS NOT NULL GROUP BY 1"""
OUTLINES_QUERY = """
    SELECT object_id, outline FROM _all_objects
    WHERE label_set = $1 AND sample_id IN $2 AND object_id IN $3 AND outline IS NOT NULL"""
UNEMBEDDED_QUERY = """
    SELECT (SELECT count(*) FROM _hashed_objects ANTI JOIN (FROM _object_vectors JOIN encoders USING (encoder))
            USING (dataset, region_hash) WHERE label_set = $1) AS objects,
           (SELECT count(*) FROM _every_annotation ANTI JOIN _regions USING (mask)
            WHERE current AND task = 'segment' AND label_set = $1) AS masks"""
MATCH_COLUMN_PATTERN = "^(outcome|cause|prediction|confidence)(_b)?$"  # see `error_columns.add_object_outcomes`
# The columns of the sample table that describe annotations. An object inherits all the others from its sample.
ANNOTATION_COLUMNS = ("label", "source", "annotator", "drawn", "prediction", "confidence", "doubt", "issues")
PREVIEW_COLUMNS = (
    "id",
    "sample_id",
    "path",
    "content_hash",
    "width",
    "height",
    "label",
    "source",
    "split",
    "synthetic",
    "issues",
)


def load_object_table(view: DatasetView) -> pl.DataFrame:
    """Return one row per current box and mask region, with the columns of its sample, in the order of the samples."""

    def join_columns() -> pl.DataFrame:
        issues = view.query_frame(OBJECT_ISSUES_QUERY)
        return view.query_frame(OBJECTS_QUERY).join(issues, on="id", how="left", maintain_order="left")

    objects = view.get_cached("objects", find_referenced_tables(f"{OBJECTS_QUERY} {OBJECT_ISSUES_QUERY}"), join_columns)
    return view.get_recent("object table", lambda: add_sample_columns(view, objects))


def add_sample_columns(view: DatasetView, boxes: pl.DataFrame) -> pl.DataFrame:
    """Return `boxes`, which have a `sample_id`, with their sizes and their samples' columns, in the samples' order."""
    width, height = pl.col("x2") - pl.col("x1"), pl.col("y2") - pl.col("y1")
    boxes = boxes.with_columns(
        box_size=(width * height).sqrt(), box_width=width, box_height=height, aspect_ratio=width / height
    )
    samples = view.load_table().select(
        pl.col("id").alias("sample_id"), pl.selectors.by_name(list_inherited_columns(view))
    )
    return boxes.join(samples, on="sample_id", maintain_order="right_left")


def list_inherited_columns(view: DatasetView) -> list[str]:
    """Return the columns that an object has from its sample."""
    return [name for name in view.load_table().columns if name not in ("id", *ANNOTATION_COLUMNS)]


def count_unembedded(view: DatasetView) -> dict[str, int]:
    """Return the number of `objects` without a vector, and of `masks` whose regions are not objects yet."""
    return view.query_frame(UNEMBEDDED_QUERY).row(0, named=True)


def load_object_previews(view: DatasetView, table: pl.DataFrame, object_ids: Sequence[str]) -> list[SamplePreview]:
    """Return a preview of each of `object_ids` that is in `table`, in order. `crop_shapes` has the object's shape."""
    requested = pl.DataFrame({"id": list(object_ids)}, {"id": pl.String})
    rows = requested.join(table, on="id", maintain_order="left")
    if rows.is_empty():
        return []
    parameters = view.label_set, rows["sample_id"].unique().to_list(), rows["id"].to_list()
    outlines = dict(view.read_snapshot(lambda snapshot: snapshot.query_frame(OUTLINES_QUERY, *parameters)).iter_rows())
    shapes = rows.select("label", *BOX_COLUMNS).to_dicts()
    return [
        preview | {"crop_shapes": [shape | {"outline": outlines.get(preview["id"])}]}
        for preview, shape in zip(rows.select(*PREVIEW_COLUMNS, MATCH_COLUMN_PATTERN).to_dicts(), shapes, strict=True)
    ]
