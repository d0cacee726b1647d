"""The ids that images had in the COCO files from which their boxes were imported."""

import polars as pl

from siftlake.lake.snapshot import Snapshot


def load_coco_image_ids(snapshot: Snapshot, label_set: str) -> pl.DataFrame:
    """Return `id` (the sample's), `file` and `image_id` (as text) for the latest import of each file and sample."""
    query = """
        SELECT sample_id AS id, origin AS file,
               arg_max(regexp_replace(native->>'id', '^(\\d+)\\.0$', '\\1'), seq) AS image_id
        FROM _annotations SEMI JOIN _present ON id = sample_id
        WHERE label_set = ? AND native IS NOT NULL GROUP BY ALL HAVING image_id IS NOT NULL"""
    return snapshot.query_frame(query, label_set)


def sort_by_coco_image_id(snapshot: Snapshot, samples: pl.DataFrame, label_set: str) -> pl.DataFrame:
    """Return `samples` in the order in which pycocotools breaks ties between equal confidences: by image id."""
    image_ids = load_coco_image_ids(snapshot, label_set).sort("file").unique("id", keep="first").drop("file")
    samples = samples.join(image_ids, on="id", how="left", maintain_order="left")
    numeric_id = pl.col("image_id").cast(pl.Int64, strict=False)
    return samples.sort(numeric_id, "image_id", nulls_last=True, maintain_order=True).drop("image_id")
