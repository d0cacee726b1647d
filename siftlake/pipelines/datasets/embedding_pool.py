"""Loading the embeddings of a set of samples into memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from siftlake.arrays import Floats, Mask
from siftlake.lake.queries import create_missing_embeddings_error, get_active_encoder
from siftlake.lake.runs import get_table_versions
from siftlake.lake.snapshot import BATCH_ROW_COUNT, Snapshot
from siftlake.pipelines.datasets.vector_index import iterate_vector_batches

if TYPE_CHECKING:
    from siftlake.index.neighbour_projection import PoolStructure

# The last pool with a size in this range is cached, so that successive selection rounds read its vectors once.
CACHED_POOL_BYTES = range(2**24, 2**29)


@dataclass(frozen=True)
class EmbeddingPool:
    """Samples that have an embedding from one encoder, aligned row by row with those embeddings."""

    samples: pl.DataFrame  # usually with the columns of `load_samples`
    vectors: Floats  # (samples, dimensions)
    encoder: str  # the encoder's key

    def compute_mask(self, condition: pl.Expr) -> Mask:
        """Evaluate `condition` on `samples`. Null counts as false."""
        return self.samples.select(condition.fill_null(False)).to_series().to_numpy()

    @cached_property
    def structure(self) -> "PoolStructure | None":
        """The structure of the real, `trainable` samples of a training pool."""
        from siftlake.index.neighbour_projection import fit_pool_structure

        is_real_training_sample = self.compute_mask(pl.col("trainable") & ~pl.col("synthetic"))
        return fit_pool_structure(self.vectors, np.flatnonzero(is_real_training_sample))

    def get_structure(self, label_count: int) -> "PoolStructure | None":
        """Return `structure` if it helps a linear probe that is fitted on `label_count` labels."""
        from siftlake.index.neighbour_projection import is_structure_useful

        return self.structure if is_structure_useful(label_count, int(self.samples["trainable"].sum())) else None

    def select_samples(self, samples: pl.DataFrame) -> "EmbeddingPool":
        """Return the pool of `samples`, all of which must be in this pool, with their order and columns."""
        indices = samples.select("id").join(self.samples.select("id").with_row_index(), on="id", maintain_order="left")
        return EmbeddingPool(samples, self.vectors[indices["index"].to_numpy()], self.encoder)

    def iterate_batches(self, samples: pl.DataFrame) -> Iterator[tuple[pl.DataFrame, Floats]]:
        """Yield batches of the rows of `samples` whose `id` is in the pool, with their vectors."""
        indexed_samples = samples.join(self.samples.select("id").with_row_index(), on="id")
        for batch in indexed_samples.iter_slices(BATCH_ROW_COUNT):
            yield batch.drop("index"), self.vectors[batch["index"].to_numpy()]

    def filter(self, mask: Mask) -> "EmbeddingPool":
        """Return the pool of the samples for which `mask` is true."""
        return self if mask.all() else EmbeddingPool(self.samples.filter(mask), self.vectors[mask], self.encoder)


def load_pool(snapshot: Snapshot, samples: pl.DataFrame, encoder: str | None = None) -> EmbeddingPool | None:
    """Return the pool of the `samples` that have an embedding, or None if none has one.

    `samples` needs a `content_hash` column. `encoder` is an encoder's key, by default that of the active encoder.
    """
    key_and_dimension = _find_encoder(snapshot, encoder)
    if key_and_dimension is None:
        return None
    encoder_key, dimension = key_and_dimension
    hashes = samples["content_hash"]
    version = encoder_key, get_table_versions(snapshot.runs, None, ["vectors"])
    cached = snapshot.lake.cache.state.get("pool", version)
    if cached:
        cached_hashes, cached_vectors = cached
        if cached_hashes.equals(hashes):
            return EmbeddingPool(samples, cached_vectors, encoder_key)
    vectors = np.empty((len(samples), dimension), np.float32)
    has_vector = np.zeros(len(samples), bool)
    requested = samples.select("content_hash").with_row_index("row")
    for batch, batch_vectors in iterate_vector_batches(snapshot, encoder_key, requested):
        rows = batch["row"].to_numpy()
        vectors[rows] = batch_vectors
        has_vector[rows] = True
    if has_vector.all() and vectors.nbytes in CACHED_POOL_BYTES:
        vectors.flags.writeable = False
        snapshot.lake.cache.state.put("pool", (hashes, vectors), version)
    return EmbeddingPool(samples, vectors, encoder_key).filter(has_vector) if has_vector.any() else None


def require_pool(snapshot: Snapshot, samples: pl.DataFrame) -> EmbeddingPool:
    """Return `load_pool` for the active encoder. Raise SiftlakeError if none of `samples` has an embedding."""
    pool = load_pool(snapshot, samples)
    if pool is None:
        raise create_missing_embeddings_error(snapshot)
    return pool


def _find_encoder(snapshot: Snapshot, encoder_key: str | None) -> tuple[str, int] | None:
    """Return the key and vector dimension of `encoder_key` or of the active encoder; None if it has no vectors."""
    if not encoder_key:
        encoder = get_active_encoder(snapshot)
        return (encoder.key, encoder.dim) if encoder else None
    dimensions = snapshot.query_frame("SELECT len(vector) FROM _vectors WHERE encoder = ? LIMIT 1", encoder_key)
    return None if dimensions.is_empty() else (encoder_key, dimensions.item())
