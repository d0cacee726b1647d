"""The columns that one or two chosen models add to Explore's tables, so that errors can be filtered and sorted."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.services.model_predictions import ModelInfo, load_mask_legend
from siftlake.dashboards.services.object_table import add_sample_columns
from siftlake.errors import InvalidImageError, SiftlakeError
from siftlake.formats.annotations.schema import VOID_NAMES
from siftlake.lake.schema import BOX_COLUMNS
from siftlake.lake.snapshot import Snapshot, find_referenced_tables
from siftlake.media.mask import MaskValues
from siftlake.parallel import map_in_threads
from siftlake.pipelines.datasets.annotation_loading import load_mask
from siftlake.pipelines.models.matches import load_matches
from siftlake.tasks import CLASSIFY, DETECT, SEGMENT, TAG

MODEL_SUFFIXES = ("", "_b")  # of the first and the second model's columns
MAX_COMPARED_MASKS = 5000  # both files of each pair are decoded while the page waits
MATCH_TABLES = find_referenced_tables("FROM matches")
JUDGED_SAMPLES_QUERY = """
    SELECT sample_id AS id FROM _full_outputs
    SEMI JOIN (FROM _annotated WHERE usable AND task = 'detect' AND label_set = $1) USING (sample_id)
    WHERE model = $2"""
# These replace the columns of the current model in the sample table.
PREDICTIONS_QUERY = """
    SELECT sample_id AS id, arg_max(label, confidence) AS prediction, max(confidence) AS confidence, max(doubt) AS doubt
    FROM all_predictions WHERE label_set = $1 AND model = $2 GROUP BY 1"""
LABEL_ERRORS_QUERY = """
    SELECT sample_id AS id, (p.label <> l.label)::INTEGER AS errors
    FROM all_predictions p JOIN _class_labels l USING (sample_id, label_set)
    WHERE label_set = $1 AND model = $2 AND l.source <> 'model' """
TAG_ERRORS_QUERY = """
    SELECT sample_id AS id, len(predicted) + len(tags) - 2 * len(list_intersect(predicted, tags)) AS errors
    FROM (
        SELECT sample_id, label_set, list_distinct(list(label)) AS predicted FROM all_predictions
        WHERE label_set = $1 AND model = $2 GROUP BY ALL
    ) JOIN _tag_sets USING (sample_id, label_set)"""
MASK_PAIRS_QUERY = """
    SELECT sample_id, uri, legend, _in_lake(mask) FROM masks JOIN _full_outputs USING (sample_id)
    WHERE label_set = $1 AND model = $2"""


def add_sample_errors(view: DatasetView, table: pl.DataFrame, models: Sequence[ModelInfo]) -> pl.DataFrame:
    """Return the sample `table` with each model's `errors` and other columns. Two models also give `error_change`.

    `errors` counts the wrong class, or the wrong and missed boxes or tags, or is the percentage of wrong pixels. It is
    null for a sample that lacks the ground truth or the prediction.
    """
    for model, suffix in zip(models, MODEL_SUFFIXES, strict=False):
        table = _join_model_columns(table, view.query_frame(PREDICTIONS_QUERY, model.id), suffix)
        table = _join_model_columns(table, ERROR_LOADERS[model.task](view, model), suffix)
    if "errors" in table.columns and "errors_b" in table.columns:
        table = table.with_columns(error_change=pl.col("errors_b") - pl.col("errors"))
    return table


def add_object_outcomes(view: DatasetView, table: pl.DataFrame, models: Sequence[ModelInfo]) -> pl.DataFrame:
    """Return the object `table` with each detector's `outcome` and other columns, and a row per false positive.

    A false positive has its predicted class as `label`, the `source` model, and an `id` that names no object.
    """
    if any(model.task != DETECT for model in models):
        raise SiftlakeError("Objects are matched with the boxes of a detector. Show images for another model.")
    for model, suffix in zip(models, MODEL_SUFFIXES, strict=False):
        is_false_positive = pl.col("outcome") == "false_positive"
        matches = _load_all_matches(view, model).with_columns(
            id=pl.when(is_false_positive)
            .then(pl.format(f"{{}}-{{}}{suffix}", "sample_id", "box_index"))
            .otherwise("object_id"),
            prediction="predicted_label",
        )
        false_positives = matches.filter(is_false_positive).select(
            "id", "sample_id", *BOX_COLUMNS, label="prediction", task=pl.lit(DETECT), source=pl.lit("model")
        )
        table = pl.concat([table, add_sample_columns(view, false_positives)], how="diagonal_relaxed")
        columns = matches.select("id", "outcome", "cause", "prediction", "confidence", "iou")
        table = _join_model_columns(table, columns, suffix)
    return table


def _join_model_columns(table: pl.DataFrame, columns: pl.DataFrame, suffix: str) -> pl.DataFrame:
    columns = columns.select("id", pl.exclude("id").name.suffix(suffix))
    return table.with_columns(table.select("id").join(columns, on="id", how="left", maintain_order="left").drop("id"))


def _read_cached(view: DatasetView, model: ModelInfo, read: Callable[[Snapshot], pl.DataFrame]) -> pl.DataFrame:
    """Return `read(snapshot)`, cached for `model` until a prediction or an annotation changes."""
    version = view.reader.get_table_versions(view.dataset, MATCH_TABLES)
    return view.reader.get_recent((model, view.dataset), version, lambda: view.read_snapshot(read))


def _load_all_matches(view: DatasetView, model: ModelInfo) -> pl.DataFrame:
    sample_ids = view.query_frame(JUDGED_SAMPLES_QUERY, model.id)["id"]

    def read_matches(snapshot: Snapshot) -> pl.DataFrame:
        return load_matches(snapshot, model.id, sample_ids, model.threshold).sort("sample_id", "box_index")

    return _read_cached(view, model, read_matches)


def _count_box_errors(view: DatasetView, model: ModelInfo) -> pl.DataFrame:
    outcome = pl.col("outcome")
    matches = view.query_frame(JUDGED_SAMPLES_QUERY, model.id).join(
        _load_all_matches(view, model), left_on="id", right_on="sample_id", how="left"
    )
    return matches.group_by("id").agg(
        errors=(outcome != "true_positive").sum().cast(pl.Int64),
        false_positives=(outcome == "false_positive").sum(),
        misses=(outcome == "false_negative").sum(),
        causes=pl.col("cause").drop_nulls().unique().sort(),
    )


def _measure_mask_errors(view: DatasetView, model: ModelInfo) -> pl.DataFrame:
    def read_errors(snapshot: Snapshot) -> pl.DataFrame:
        pairs = snapshot.query_frame(MASK_PAIRS_QUERY, view.label_set, model.id)
        if len(pairs) > MAX_COMPARED_MASKS:
            return pl.DataFrame(schema={"id": pl.String})
        predicted_legend = load_mask_legend(snapshot, model.id, view.label_set)

        def measure_pair(pair: tuple[str, str, list[dict[str, int | str]], str]) -> tuple[str, float | None]:
            sample_id, true_uri, legend, predicted_uri = pair
            true_legend = {int(entry["value"]): str(entry["label"]) for entry in legend}
            with suppress(InvalidImageError):
                return sample_id, _compute_wrong_percentage(true_uri, true_legend, predicted_uri, predicted_legend)
            return sample_id, None

        rows = list(map_in_threads(measure_pair, pairs.iter_rows()))
        return pl.DataFrame(rows, {"id": pl.String, "errors": pl.Float64}, orient="row")

    return _read_cached(view, model, read_errors)


def _compute_wrong_percentage(
    true_uri: str, true_legend: dict[int, str], predicted_uri: str, predicted_legend: dict[int, str]
) -> float:
    """Return the percentage of the pixels that are not void in the ground truth and are predicted as another class."""
    class_indices = {
        label: index for index, label in enumerate(true_legend.values()) if label.lower() not in VOID_NAMES
    }

    def load_class_indices(uri: str, legend: dict[int, str]) -> MaskValues:
        lookup = np.full(max(legend) + 1, -1, np.int32)
        lookup[list(legend)] = [class_indices.get(label, -1) for label in legend.values()]
        return lookup.take(load_mask(uri))

    expected, predicted = load_class_indices(true_uri, true_legend), load_class_indices(predicted_uri, predicted_legend)
    is_labelled = expected >= 0
    wrong_count = int(np.count_nonzero(is_labelled & (expected != predicted)))
    return 100 * wrong_count / max(1, int(np.count_nonzero(is_labelled)))


ERROR_LOADERS: dict[str, Callable[[DatasetView, ModelInfo], pl.DataFrame]] = {
    CLASSIFY: lambda view, model: view.query_frame(LABEL_ERRORS_QUERY, model.id),
    TAG: lambda view, model: view.query_frame(TAG_ERRORS_QUERY, model.id),
    DETECT: _count_box_errors,
    SEGMENT: _measure_mask_errors,
}
