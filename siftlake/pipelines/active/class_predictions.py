"""The class probabilities behind a round's picks and suggestions: a new probe's, with any zero-shot model's."""

import numpy as np
import polars as pl
from scipy.special import log_softmax, softmax

from siftlake import defaults
from siftlake.active.zero_shot import combine_with_probe, fit_zero_shot_weight
from siftlake.arrays import Floats
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.vector_index import iterate_vector_batches
from siftlake.pipelines.labels.class_names import load_known_classes
from siftlake.pipelines.models.loading import find_model
from siftlake.pipelines.models.probe_model import ProbeModel
from siftlake.pipelines.training.linear_probe import TRAINING_LABEL, fit_pool_probe
from siftlake.tasks import CLASSIFY

MAX_ZERO_SHOT_LABELS_PER_CLASS = 20  # with more, the probe decides alone


def predict_pool_classes(
    snapshot: Snapshot, pool: EmbeddingPool, label_set: str, seed: int
) -> tuple[list[str], Floats] | None:
    """Return the sorted classes and their probabilities for each row of `pool`, or None if nothing can predict them."""
    labels = pool.samples.filter(TRAINING_LABEL)["label"]
    probe_classes, probabilities = labels.unique().sort().to_list(), None
    if len(probe_classes) > 1:
        probabilities = fit_pool_probe(pool, seed)[0].predict_probabilities(pool.vectors)
    model = _find_zero_shot_model(snapshot, label_set)
    if not model or len(labels) > MAX_ZERO_SHOT_LABELS_PER_CLASS * len(model.config.classes):
        return None if probabilities is None else (probe_classes, probabilities)

    current_names = load_known_classes(snapshot, label_set)
    model_classes = [current_names.get(name, name) for name in model.config.classes]
    classes = sorted({*model_classes, *probe_classes})
    logits = _compute_zero_shot_logits(
        snapshot, pool, model, [classes.index(name) for name in model_classes], len(classes)
    )
    label_indices = labels.replace_strict(classes, range(len(classes)), return_dtype=pl.Int64).to_numpy()
    logits *= fit_zero_shot_weight(logits[pool.compute_mask(TRAINING_LABEL)], label_indices)
    if len(classes) < 2:
        return None
    if probabilities is None:
        return classes, softmax(logits, axis=1)
    return classes, combine_with_probe(logits, probabilities, np.searchsorted(classes, probe_classes))


def _find_zero_shot_model(snapshot: Snapshot, label_set: str) -> ProbeModel | None:
    query = """
        SELECT arg_max(id, seq) FROM models JOIN _runs USING (id)
        WHERE verb = 'propose' AND task = ? AND label_set = ?"""
    model_id = snapshot.query_value(query, CLASSIFY, label_set)
    model = model_id and find_model(snapshot, model_id, CLASSIFY, label_set, defaults.DEVICE)
    return model if isinstance(model, ProbeModel) else None


def _compute_zero_shot_logits(
    snapshot: Snapshot, pool: EmbeddingPool, model: ProbeModel, class_indices: list[int], class_count: int
) -> Floats:
    """Return (samples, class_count) log ratios to a uniform distribution, with 0 where `model` has no opinion.

    `class_indices` has the column of each of the model's classes. Merged classes get the highest of their scores.
    """
    logits = np.zeros((len(pool.samples), class_count), np.float32)
    rows = pool.samples.select("content_hash").with_row_index("row")
    for batch, vectors in iterate_vector_batches(snapshot, model.encoder, rows):
        ratios = log_softmax(vectors @ model.weights[:, :-1].T, axis=1) + np.log(len(class_indices))
        merged = np.full((class_count, len(batch)), -np.inf, np.float32)
        np.maximum.at(merged, class_indices, ratios.T)
        logits[batch["row"].to_numpy()] = np.nan_to_num(merged.T, neginf=0)
    return logits
