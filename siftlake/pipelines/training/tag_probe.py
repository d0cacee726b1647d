"""Fitting a linear probe on the training tags of an embedding pool."""

from typing import TYPE_CHECKING

import polars as pl

from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.embedding_pool import EmbeddingPool
from siftlake.pipelines.datasets.tag_loading import build_tag_targets

if TYPE_CHECKING:
    from siftlake.training.trainers.tag_probe import TagProbe

# Matches the rows of `attach_tags` whose tags may be trained on.
TRAINING_TAGS = pl.col("trainable") & pl.col("tags").is_not_null()


def fit_pool_tag_probe(pool: EmbeddingPool, classes: list[str], seed: int) -> "TagProbe":
    """Fit a probe of `classes` on the samples of `pool` that match TRAINING_TAGS."""
    from siftlake.training.trainers.tag_probe import fit_tag_probe

    training_pool = pool.filter(pool.compute_mask(TRAINING_TAGS))
    samples = training_pool.samples
    groups = encode_categories(samples["group_id"])
    return fit_tag_probe(training_pool.vectors, build_tag_targets(samples, classes), groups, seed)
