"""Which samples a detector ran on, when its file leaves out the images in which it detected nothing.

Ignoring those images would drop their objects from the recall, and so inflate the mAP.
"""

import polars as pl

from siftlake.lake.snapshot import Snapshot


def find_implied_empty_ids(
    snapshot: Snapshot, model_id: str, named_ids: list[str], samples: pl.DataFrame, label_set: str, is_explicit: bool
) -> list[str]:
    """Return the ids of the `samples` (`id` and `split`) that are not in `named_ids`, and count as predicted empty.

    With `is_explicit`, the model ran on all of `samples`. Otherwise it ran on each part of the data set in which it
    detected something, where a part is the annotated or the unannotated samples of one split.
    """
    is_named = pl.col("id").is_in(pl.Series(named_ids, dtype=pl.String).implode())
    if not is_explicit:
        query = "SELECT sample_id FROM _annotated WHERE task = 'detect' AND label_set = ?"
        is_annotated = pl.col("id").is_in(snapshot.query_frame(query, label_set)["sample_id"].implode())
        samples = samples.filter(~pl.col("synthetic"))
        samples = samples.with_columns(is_annotated=is_annotated).filter(is_named.any().over("split", "is_annotated"))
    query = "SELECT sample_id AS id FROM _full_outputs WHERE model = ? AND said <> []"
    earlier = snapshot.query_frame(query, model_id)
    # A file that shares no image with the earlier ones is a further part of the output, and not a new version.
    if earlier.filter(is_named).is_empty():
        samples = samples.join(earlier, on="id", how="anti", maintain_order="left")
    return samples.filter(~is_named)["id"].to_list()
