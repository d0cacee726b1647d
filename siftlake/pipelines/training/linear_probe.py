"""Fitting a linear probe on the training labels of an embedding pool."""

from typing import TYPE_CHECKING

import polars as pl

from siftlake.arrays import Ints
from siftlake.errors import NotEnoughLabelsError
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool

if TYPE_CHECKING:
    from siftlake.training.trainers.linear_probe import LinearProbe

# Matches the samples whose class label may be trained on.
TRAINING_LABEL = pl.col("trainable") & pl.col("label").is_not_null() & ~pl.col("withheld")


def fit_pool_probe(pool: EmbeddingPool, seed: int) -> tuple["LinearProbe", pl.Series]:
    """Fit a probe on only the samples of `pool` that match TRAINING_LABEL. Return it with its sorted class names."""
    training, classes, labels, groups = _select_training_labels(pool)
    from siftlake.training.trainers.linear_probe import fit_probe

    structure = pool.get_structure(len(labels))
    projection = structure.select_projection(training.vectors, labels) if structure else None
    return fit_probe(training.vectors, labels, groups, seed, projection), classes


def fit_final_probe(pool: EmbeddingPool, seed: int) -> tuple["LinearProbe", pl.Series]:
    """Return the probe that `train` stores, which is self-trained or adjusted for a long tail, and its classes."""
    training, classes, labels, groups = _select_training_labels(pool)
    from siftlake.training.trainers.default_probe import fit_default_probe

    is_synthetic = training.samples["synthetic"].to_numpy()
    structure = pool.get_structure(int((~is_synthetic).sum()))
    return fit_default_probe(training.vectors, labels, groups, is_synthetic, seed, structure), classes


def _select_training_labels(pool: EmbeddingPool) -> tuple[EmbeddingPool, pl.Series, Ints, Ints]:
    """Return the rows of `pool` that match TRAINING_LABEL, their sorted classes, and their class and group indices."""
    training = pool.filter(pool.compute_mask(TRAINING_LABEL))
    samples, classes = training.samples, require_two_classes(training.samples)
    return training, classes, encode_categories(samples["label"]), encode_categories(samples["group_id"])


def require_two_classes(samples: pl.DataFrame) -> pl.Series:
    """Return the sorted distinct labels of `samples`. Raise NotEnoughLabelsError if there are fewer than two."""
    classes = samples["label"].drop_nulls().unique().sort()
    if len(classes) < 2:
        raise NotEnoughLabelsError(
            f"A classifier needs training labels in two classes, and there are {len(classes)}. "
            "Label a batch from `siftlake select`; boxes and masks do not count."
        )
    return classes
