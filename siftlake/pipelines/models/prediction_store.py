"""Writing a model's predictions to the lake's `outputs` table."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
import polars as pl

from siftlake.cluster import Cluster
from siftlake.lake.schema import TABLES
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.writing import Run
from siftlake.media.mask import encode_mask, get_class_colour
from siftlake.parallel import map_in_threads
from siftlake.pipelines.models.base import Model
from siftlake.progress import Progress, track_progress
from siftlake.tasks import TASK_SPECS
from siftlake.training.runtime import ModelConfig, Prediction
from siftlake.training.tasks import TASK_ALGORITHMS

BOX_COLUMNS = ("x1", "y1", "x2", "y2")
MASK_WRITER_THREAD_COUNT = 8  # they wait for fsync or for S3, so the core count is irrelevant

MIN_STORED_CONFIDENCE = 0.1  # of a trained model's boxes, unless its threshold is lower
BOX_DECIMALS = 2
IMPORTED_BOX_DECIMALS = 9  # enough to leave every IoU, and so the mAP, as it is in the file
DETAIL_COLUMNS = ("outlines", "probabilities")

type _OutputRow = tuple[Any, ...]


def find_unpredicted_samples(snapshot: Snapshot, model_id: str, samples: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `samples` that have no stored prediction from `model_id`."""
    predicted = snapshot.query_frame("SELECT sample_id AS id FROM _model_outputs WHERE model = ?", model_id)
    return samples.join(predicted, on="id", how="anti", maintain_order="left")


def build_prediction_rows(
    config: ModelConfig, prediction: Prediction, decimals: int = BOX_DECIMALS
) -> list[dict[str, Any]]:
    """Return one row for a class label, one per tag or box above its threshold, or one for a mask's largest class."""
    if TASK_SPECS[config.task].has_mask:
        largest_class = np.bincount(prediction.labels[::4, ::4].ravel()).argmax()
        confidence = float(prediction.confidences.mean())  # NaN for an imported mask file
        return [{"label": config.classes[largest_class], "confidence": None if np.isnan(confidence) else confidence}]
    prediction = prediction.filter_by_confidence(config.threshold)
    labels, confidences = prediction.labels.tolist(), prediction.confidences.tolist()
    boxes = [()] * len(labels) if prediction.boxes is None else prediction.boxes.round(decimals).tolist()
    outlines = prediction.outlines or [None] * len(labels)
    return [
        {"label": config.classes[label], "confidence": confidence, "outline": outline}
        | dict(zip(BOX_COLUMNS, box, strict=False))
        for label, confidence, box, outline in zip(labels, confidences, boxes, outlines, strict=True)
    ]


def encode_predicted_mask(config: ModelConfig, prediction: Prediction) -> bytes:
    """Return a PNG whose values are indices into `config.classes`, with a palette for viewing."""
    palette = {index: get_class_colour(index) for index in range(len(config.classes))}
    return encode_mask(prediction.labels, palette)


def predict_and_store(
    run: Run,
    model: Model,
    samples: pl.DataFrame,
    skipped: dict[str, str],
    progress: Progress,
    cluster: Cluster | None = None,
) -> None:
    """Predict `samples` with `model` and store the predictions. Unreadable samples are added to `skipped`."""
    store_predictions(
        run, model, samples, model.predict_samples(run.get_snapshot(), samples, skipped, cluster), progress
    )


def store_predictions(
    run: Run, model: Model, samples: pl.DataFrame, predictions: Iterable[tuple[int, Prediction]], progress: Progress
) -> None:
    """Write each `(row of samples, prediction)` of `predictions` to the lake, committing in batches.

    An imported model cannot predict again, so all its boxes, outlines and probabilities are stored.
    """
    min_confidence = min(model.config.threshold, MIN_STORED_CONFIDENCE) if model.has_weights else 0
    config = replace(model.config, threshold=min_confidence)
    decimals = BOX_DECIMALS if model.has_weights else IMPORTED_BOX_DECIMALS
    task_spec = TASK_SPECS[config.task]
    sample_ids = samples["id"].to_list()

    def build_output_row(item: tuple[int, Prediction]) -> _OutputRow:
        row, prediction = item
        mask = encode_predicted_mask(config, prediction) if task_spec.has_mask else None
        uncertainty = TASK_ALGORITHMS[config.task].compute_uncertainty(prediction)
        entries = build_prediction_rows(config, prediction, decimals)
        probabilities = None if model.has_weights else prediction.probabilities
        outlines = prediction.filter_by_confidence(config.threshold).outlines
        details = outlines, None if probabilities is None else probabilities.tolist()
        return model.id, sample_ids[row], uncertainty, entries, *details, mask

    def store_mask(output_row: _OutputRow) -> _OutputRow:
        return *output_row[:-1], run.lake.store_mask(output_row[-1])

    column_types = TABLES["outputs"] | TABLES["output_details"]
    schema = {name: column_types[name] for name in ("model", "sample_id", "doubt", "said", *DETAIL_COLUMNS, "mask")}
    output_rows: Iterable[_OutputRow] = map(
        build_output_row, track_progress(predictions, "Predicting", len(samples), progress)
    )
    if task_spec.has_mask:
        output_rows = map_in_threads(store_mask, output_rows, max_threads=MASK_WRITER_THREAD_COUNT)
    for batch in batched(output_rows, task_spec.predictions_per_commit):
        rows = pl.DataFrame(list(batch), schema, orient="row").with_columns(pl.col("doubt").fill_nan(None))
        run.write("outputs", rows)
        run.write("output_details", rows.filter(pl.any_horizontal(pl.col(DETAIL_COLUMNS).is_not_null())))
