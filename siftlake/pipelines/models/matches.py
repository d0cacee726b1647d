"""Box matches that the `matches` view does not have: at another confidence, or of predictions that are not stored."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from siftlake.lake.snapshot import Snapshot
from siftlake.lake.views.matches import build_box_match_query
from siftlake.pipelines.models.evaluator import Evaluation
from siftlake.pipelines.models.prediction_store import BOX_COLUMNS
from siftlake.training.runtime import Array

_IS_REQUESTED = "model = $1 AND sample_id IN (SELECT sample_id FROM matched_samples)"
_STORED_MATCHES = build_box_match_query(
    f"(FROM _judged_boxes WHERE {_IS_REQUESTED} AND confidence >= $2)", f"(FROM _expected_boxes WHERE {_IS_REQUESTED})"
)


def load_matches(
    snapshot: Snapshot, model_id: str, sample_ids: Sequence[str] | pl.Series, min_confidence: float = 0.0
) -> pl.DataFrame:
    """Return a detector's rows of `matches` for `sample_ids`, with `min_confidence` in place of its threshold."""
    samples = pl.DataFrame({"sample_id": sample_ids}, {"sample_id": pl.String})
    return snapshot.query_frame(_STORED_MATCHES, model_id, min_confidence, matched_samples=samples)


def compute_matches(snapshot: Snapshot, evaluation: Evaluation) -> pl.DataFrame:
    """Return the matches of a detector's `evaluation`, in which labels are class indices and sample ids are rows."""
    records = evaluation.records
    predictions = [record.prediction.filter_by_confidence(evaluation.evaluator.config.threshold) for record in records]
    predicted = _stack_boxes(
        [np.column_stack([entry.boxes, entry.labels, entry.confidences]) for entry in predictions], "confidence"
    )
    ground_truth = _stack_boxes([record.target for record in records], "iscrowd")
    return snapshot.query_frame(
        build_box_match_query("evaluated_boxes", "target_boxes"),
        evaluated_boxes=predicted,
        target_boxes=ground_truth.with_columns(
            pl.col("iscrowd") > 0, object_id=pl.col("box_index").cast(pl.String).str.zfill(10)
        ),
    )


def _stack_boxes(boxes_by_image: list[Array], last_column: str) -> pl.DataFrame:
    """Each image has rows of x1, y1, x2, y2, class index and `last_column`."""
    table = pl.DataFrame(
        np.concatenate(boxes_by_image, dtype=float), [*BOX_COLUMNS, "label", last_column], orient="row"
    )
    image_indices = np.repeat(np.arange(len(boxes_by_image)), list(map(len, boxes_by_image)))
    return table.with_row_index("box_index").with_columns(
        pl.col("label").cast(pl.Int64), sample_id=pl.Series(image_indices), model=0, label_set=0
    )
