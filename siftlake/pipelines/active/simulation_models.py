"""The models that `simulate` refits in every round: a linear probe, or a head for boxes or masks."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from siftlake.active.context import ModelPredictions, compute_margin_uncertainty
from siftlake.active.simulation import FitFunction, FitResult
from siftlake.arrays import Mask
from siftlake.index.neighbour_projection import PoolStructure, is_structure_useful
from siftlake.lake.writing import Run
from siftlake.pipelines.active.tag_predictions import predict_pool_tags
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.tag_loading import build_tag_targets, list_tag_names
from siftlake.pipelines.training.head_retraining import create_head_retrainer
from siftlake.pipelines.training.training_data import TrainingData
from siftlake.progress import Progress
from siftlake.training.metrics.classification import compute_macro_f1
from siftlake.training.metrics.tagging import compute_map

# Takes the mask of the holdout rows, the structure of the other rows, and a seed.
type FitFunctionFactory = Callable[[Mask, PoolStructure | None, int], FitFunction]


def create_probe_factory(pool: EmbeddingPool) -> FitFunctionFactory:
    """Return a factory of functions to fit the probes of `select` and `train` on `pool`, and to score the latter."""
    from siftlake.training.trainers.default_probe import fit_default_probe
    from siftlake.training.trainers.linear_probe import fit_probe

    labels = encode_categories(pool.samples["label"])
    groups = encode_categories(pool.samples["group_id"])
    class_names = pool.samples["label"].unique().sort()

    def create_fit_function(is_holdout: Mask, structure: PoolStructure | None, seed: int) -> FitFunction:
        def fit_model(is_labelled: Mask) -> FitResult:
            seen_classes, train_labels, class_counts = np.unique(
                labels[is_labelled], return_inverse=True, return_counts=True
            )
            vectors, train_groups = pool.vectors[is_labelled], groups[is_labelled]
            useful_structure = structure if is_structure_useful(len(vectors), int((~is_holdout).sum())) else None
            predictions = None
            if len(seen_classes) > 1:
                projection = useful_structure.select_projection(vectors, train_labels) if useful_structure else None
                selection_probe = fit_probe(vectors, train_labels, train_groups, seed, projection)
                probabilities = selection_probe.predict_probabilities(pool.vectors)
                uncertainty = compute_margin_uncertainty(probabilities)
                predictions = ModelPredictions(uncertainty, class_names[seen_classes].to_list(), probabilities)
            is_synthetic = np.zeros(len(vectors), bool)
            probe = fit_default_probe(vectors, train_labels, train_groups, is_synthetic, seed, useful_structure)
            predicted_labels = seen_classes[probe.predict_probabilities(pool.vectors[is_holdout]).argmax(axis=1)]
            score = compute_macro_f1(labels[is_holdout], predicted_labels)
            return FitResult(score, class_counts.tolist(), predictions)

        return fit_model

    return create_fit_function


def create_tag_probe_factory(pool: EmbeddingPool) -> FitFunctionFactory:
    """Return a factory of functions that fit a probe on the tags of rows of `pool`, and score it by mAP.

    `pool` has the columns of `attach_tags`.
    """
    classes = list_tag_names(pool.samples["tags"])
    targets = build_tag_targets(pool.samples, classes)

    def create_fit_function(is_holdout: Mask, structure: PoolStructure | None, seed: int) -> FitFunction:
        def fit_model(is_labelled: Mask) -> FitResult:
            samples = pool.samples.with_columns(trainable=pl.Series(is_labelled))
            predictions, tag_counts = predict_pool_tags(replace(pool, samples=samples), seed)
            probabilities = np.zeros((int(is_holdout.sum()), len(classes)), np.float32)
            if predictions and predictions.probabilities is not None:
                columns = [classes.index(name) for name in predictions.classes]
                probabilities[:, columns] = predictions.probabilities[is_holdout]
            return FitResult(compute_map(targets[is_holdout], probabilities), tag_counts, predictions)

        return fit_model

    return create_fit_function


def create_head_factory(
    run: Run, data: TrainingData, pool: EmbeddingPool, device: str, checkpoint_directory: Path, progress: Progress
) -> tuple[EmbeddingPool, FitFunctionFactory]:
    """Return the rows of `pool` whose images are readable, and a factory of functions that train a head on them."""
    retrainer = create_head_retrainer(run, data, pool.samples, device, checkpoint_directory, progress)
    readable_pool = pool.filter(np.isin(np.arange(len(pool.samples)), retrainer.dataset.images.source_indices))

    def create_fit_function(is_holdout: Mask, structure: PoolStructure | None, seed: int) -> FitFunction:
        def fit_model(is_labelled: Mask) -> FitResult:
            score = retrainer.train_and_evaluate(np.flatnonzero(is_labelled), np.flatnonzero(is_holdout), seed)
            uncertainty = np.ones(len(is_labelled), np.float32)
            predictions = ModelPredictions(uncertainty, data.classes, extract_regions=retrainer.extract_region_features)
            return FitResult(score, (), predictions)

        return fit_model

    return readable_pool, create_fit_function
