"""The accuracy of reduced-precision embeddings, compared with fp32."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Row, Workspace, load_samples_and_vectors
from siftlake.arrays import FOLD_COUNT, Floats, Ints, assign_grouped_folds
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.training.trainers.linear_probe import fit_with_hyperparameters, select_hyperparameters

CLASSIFICATION_SETS = ("flowers", "cifar10n", "sonar", "magnetic_tile")
OTHER_SETS = ("camvid/images", "msrc/images", "bccd/JPEGImages", "steel_yolo/train", "chess_coco/test")
SEEDS = 5


def measure_fidelity(workspace: Workspace) -> Iterator[Row]:
    for name in (*CLASSIFICATION_SETS, *OTHER_SETS):
        (samples, fast_vectors), (_, fp32_vectors) = (
            load_samples_and_vectors(workspace.get_embedded_lake(name, precision)) for precision in ("auto", "fp32")
        )
        cosines = (fast_vectors * fp32_vectors).sum(axis=1)
        yield Row(f"`{name}`, cosine to fp32", f"worst {cosines.min():.4f}, mean {cosines.mean():.4f}")
        if name in CLASSIFICATION_SETS:
            labels, groups = encode_categories(samples["label"]), encode_categories(samples["group_id"])
            accuracies = (
                np.mean([_predict_out_of_fold(vectors, labels, groups, seed) == labels for seed in range(SEEDS)])
                for vectors in (fast_vectors, fp32_vectors)
            )
            yield Row(f"`{name}`, probe accuracy against fp32", *(f"{accuracy:.2%}" for accuracy in accuracies))


def _predict_out_of_fold(vectors: Floats, labels: Ints, groups: Ints, seed: int) -> Ints:
    folds, predictions = assign_grouped_folds(labels, groups, seed), np.empty_like(labels)
    hyperparameters = select_hyperparameters(vectors, labels, groups, seed)
    for holdout_mask in (folds == fold_index for fold_index in range(FOLD_COUNT)):
        probe = fit_with_hyperparameters(
            hyperparameters, vectors[~holdout_mask], labels[~holdout_mask], labels.max() + 1
        )
        predictions[holdout_mask] = (probe.predict_probabilities(vectors[holdout_mask]) * np.bincount(labels)).argmax(
            axis=1
        )
    return predictions
