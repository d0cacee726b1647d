"""Reading the stored embeddings of objects."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from siftlake.arrays import Floats
from siftlake.lake.queries import require_active_encoder
from siftlake.lake.snapshot import Snapshot, find_referenced_tables

OBJECT_VECTOR_TABLES = tuple(sorted(find_referenced_tables("FROM object_embeddings")))


def iterate_object_vectors(
    snapshot: Snapshot, encoder_key: str, objects: pl.DataFrame
) -> Iterator[tuple[pl.DataFrame, Floats]]:
    """Yield batches of the `objects` whose `region_hash` has a vector, in arbitrary order, with their vectors."""
    query = """
        SELECT requested.*, file_index, file_row_number FROM requested JOIN _unique_object_vectors USING (region_hash)
        WHERE encoder = ?"""
    positions = snapshot.query_frame(query, encoder_key, requested=objects)
    for batch in snapshot.gather_column("object_vectors", "vector", positions):
        yield batch.drop("vector"), batch["vector"].list.to_array(len(batch["vector"][0])).to_numpy()


def load_object_vectors(snapshot: Snapshot, objects: pl.DataFrame) -> tuple[pl.DataFrame, Floats]:
    """Return the rows of `objects` that have a vector from the active encoder, in order, and their (n, dim) vectors.

    `objects` needs the column `region_hash` of the view `_hashed_objects`.
    """
    encoder_key = require_active_encoder(snapshot).key
    vectors = np.empty((len(objects), 0), np.float32)
    has_vector = np.zeros(len(objects), bool)
    requested = objects.select("region_hash").with_row_index("row")
    for batch, batch_vectors in iterate_object_vectors(snapshot, encoder_key, requested):
        if not vectors.size:
            vectors = np.empty((len(objects), batch_vectors.shape[1]), np.float32)
        rows = batch["row"].to_numpy()
        vectors[rows], has_vector[rows] = batch_vectors, True
    return (objects, vectors) if has_vector.all() else (objects.filter(has_vector), vectors[has_vector])
