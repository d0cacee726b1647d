"""The probabilities of tags behind a round's picks and suggestions, from a newly fitted probe."""

from dataclasses import replace

import numpy as np
import polars as pl

from siftlake.active.context import ModelPredictions
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.tag_loading import encode_tags, format_tags, list_tag_names
from siftlake.pipelines.training.tag_probe import TRAINING_TAGS, fit_pool_tag_probe
from siftlake.training.inference.region_uncertainty import compute_tag_uncertainty


def predict_pool_tags(pool: EmbeddingPool, seed: int) -> tuple[ModelPredictions | None, list[int]]:
    """Return the predictions for each row of `pool`, which has the columns of `attach_tags`, and each tag's count.

    There are no predictions until two training samples have different tags.
    """
    training_tags = pool.samples.filter(TRAINING_TAGS)["tags"]
    if training_tags.n_unique() < 2:
        return None, []
    classes = list_tag_names(training_tags)
    probe = fit_pool_tag_probe(pool, classes, seed)
    probabilities = probe.predict_probabilities(pool.vectors)
    predictions = ModelPredictions(compute_tag_uncertainty(probabilities), classes, probabilities)
    predictions = replace(predictions, thresholds=np.array(probe.thresholds, np.float32))
    return predictions, encode_tags(training_tags, classes).sum(axis=0).tolist()


def suggest_tags(predictions: ModelPredictions, rows: list[int]) -> tuple[pl.Series, pl.Series]:
    """Return the suggestion for each of `rows`, as the text of `format_tags`, and the probability that it is exact."""
    assert predictions.probabilities is not None and predictions.thresholds is not None
    probabilities = predictions.probabilities[rows]
    is_predicted = probabilities >= predictions.thresholds
    names = np.array(predictions.classes, object)
    suggestions = pl.Series([format_tags(names[row]) for row in is_predicted], dtype=pl.String)
    return suggestions, pl.Series(np.where(is_predicted, probabilities, 1 - probabilities).prod(axis=1))
