"""The checks of boxes that need no detector: duplicates, degenerate boxes, and wrong classes by their embeddings."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from siftlake.arrays import Ints
from siftlake.errors import NotEnoughLabelsError
from siftlake.lake.queries import get_active_encoder
from siftlake.lake.schema import BOX_COLUMNS
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.curation.label_quality import LabelScoreCache, assess_votes
from siftlake.pipelines.curation.object_issue_store import IOU_SQL
from siftlake.pipelines.datasets.object_vectors import iterate_object_vectors
from siftlake.tasks import DETECT

MIN_DUPLICATE_IOU = 0.85
MIN_OUTLINE_DUPLICATE_IOU = 0.97  # if the outlines differ: two objects that cross can have almost the same box
# In pixels. A box is degenerate if its shorter side or its longer side is at most this, unless its class is as small.
MAX_DEGENERATE_SIDES = 1, 2
MIN_TYPICAL_SIDE_RATIO = 4


@dataclass(frozen=True)
class BoxClassAssessment:
    issues: pl.DataFrame
    checked_ids: pl.Series  # the `object_id` of each box whose class could be checked
    notes: list[str]


def load_boxes(snapshot: Snapshot, samples: pl.DataFrame, label_set: str) -> pl.DataFrame:
    """Return the valid boxes of the `id` of `samples`."""
    query = """
        SELECT object_id, sample_id, object_index, label, x1, y1, x2, y2, coalesce(iscrowd, false) AS iscrowd,
               if(outline IS NULL, NULL, hash(outline)) AS outline_hash
        FROM _objects SEMI JOIN selected ON id = sample_id WHERE label_set = ? AND fault IS NULL"""
    return snapshot.query_frame(query, label_set, selected=samples.select("id"))


def find_geometry_issues(snapshot: Snapshot, boxes: pl.DataFrame) -> pl.DataFrame:
    """Return the degenerate `boxes` as spurious, and each box that repeats an earlier one of its class."""
    query = f"""
        WITH sized AS (
            SELECT *, least(x2 - x1, y2 - y1) AS shorter_side, greatest(x2 - x1, y2 - y1) AS longer_side FROM checked
        ), flagged AS (
            SELECT object_id, 'spurious_box' AS kind, 1::DOUBLE AS score FROM sized
            JOIN (
                SELECT label, if(count(*) > 2, median(shorter_side), 'inf') AS typical_side FROM sized GROUP BY 1
            ) USING (label)
            WHERE (shorter_side <= {MAX_DEGENERATE_SIDES[0]} OR longer_side <= {MAX_DEGENERATE_SIDES[1]})
              AND typical_side >= {MIN_TYPICAL_SIDE_RATIO} * shorter_side
            UNION ALL SELECT a.object_id, 'duplicate_box', max({IOU_SQL})
            FROM checked a JOIN checked b USING (sample_id, label, iscrowd)
            WHERE b.object_index < a.object_index AND a.x1 < b.x2 AND b.x1 < a.x2 AND {IOU_SQL} >=
                if(a.outline_hash <> b.outline_hash, {MIN_OUTLINE_DUPLICATE_IOU}, {MIN_DUPLICATE_IOU})
            GROUP BY 1
        )
        SELECT *, '{DETECT}' AS task FROM flagged JOIN checked USING (object_id) ORDER BY kind DESC, object_id"""
    return snapshot.query_frame(query, checked=boxes)


def assess_box_classes(
    snapshot: Snapshot, samples: pl.DataFrame, boxes: pl.DataFrame, label_set: str, seed: int
) -> BoxClassAssessment | None:
    """Run the label check on the embeddings of `boxes`. Return None unless two classes can be checked."""
    encoder = get_active_encoder(snapshot)
    if encoder is None:
        return None
    query = """
        SELECT object_id AS id, region_hash FROM _hashed_objects
        SEMI JOIN (FROM _object_vectors WHERE encoder = ?) USING (region_hash) WHERE task = ? AND label_set = ?"""
    objects = (
        snapshot.query_frame(query, encoder.key, DETECT, label_set)
        .join(boxes.filter(~pl.col("iscrowd")).select("sample_id", "label", id="object_id"), on="id")
        .join(samples.select("split", "reviewed", sample_id="id", group_id="fold_group"), on="sample_id")
        .sort("sample_id", "id")
        .with_row_index("row")
    )

    def load_vectors(rows: Ints) -> NDArray[np.float16]:
        vectors = np.empty((len(rows), encoder.dim), np.float16)
        requested = objects[rows].select("region_hash").with_row_index("row")
        for batch, batch_vectors in iterate_object_vectors(snapshot, encoder.key, requested):
            if batch_vectors.shape[1] != vectors.shape[1]:  # a feature map may be narrower than the image's vector
                vectors = np.empty((len(rows), batch_vectors.shape[1]), np.float16)
            vectors[batch["row"].to_numpy()] = batch_vectors
        return vectors

    votes = objects.select(
        "row", "label", "group_id", annotator=pl.lit(None, pl.String), fitted=pl.col("split").ne_missing("test")
    )
    cache = LabelScoreCache.create(snapshot, label_set, encoder.key, objects["region_hash"], "object_vectors")
    try:
        assessment = assess_votes(votes, objects, load_vectors, seed, cache)
    except NotEnoughLabelsError:
        return None
    suspects = assessment.build_issues().filter(kind="label")
    issues = boxes.join(suspects.select("score", object_id="sample_id", suggested_label="suggestion"), on="object_id")
    issues = issues.with_columns(
        pl.col(BOX_COLUMNS).name.prefix("suggested_"), task=pl.lit(DETECT), kind=pl.lit("wrong_class")
    )
    notes = [note.replace("The labels of", "The classes of the boxes of") for note in assessment.notes]
    return BoxClassAssessment(issues.sort("object_id"), assessment.samples.filter("is_checked")["sample_id"], notes)
