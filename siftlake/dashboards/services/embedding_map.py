"""A two-dimensional projection of the embeddings of a data set's samples or objects."""

import hashlib

import numpy as np
import polars as pl

from siftlake import defaults
from siftlake.cache_files import load_arrays, save_arrays
from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import make_safe_file_name
from siftlake.pipelines.datasets.embedding_pool import load_pool
from siftlake.pipelines.datasets.object_vectors import OBJECT_VECTOR_TABLES

EMBEDDING_TABLES = ("samples", "locations", "encoders", "vectors")
EMBEDDED_SAMPLES_QUERY = """
    SELECT id, content_hash, encoder FROM _present JOIN encoders USING (dataset)
    SEMI JOIN _vectors USING (content_hash, encoder) ORDER BY id"""


def load_embedding_map(reader: CachedReader, dataset: str) -> pl.DataFrame:
    """Return `id`, and `x` and `y` in [0, 1], for each embedded sample.

    The projection takes several seconds, so it is cached in memory and on disk.
    """
    return reader.get_cached("embedding map", dataset, EMBEDDING_TABLES, lambda: _project_samples(reader, dataset))


def load_object_embedding_map(reader: CachedReader, dataset: str) -> pl.DataFrame:
    """Return the same columns as `load_embedding_map` for each embedded object."""
    from siftlake.pipelines.datasets.object_map import load_object_map

    def project_objects() -> pl.DataFrame:
        return load_object_map(Snapshot(reader.lake, reader.refresh(), dataset))

    return reader.get_cached("object map", dataset, OBJECT_VECTOR_TABLES, project_objects)


def _project_samples(reader: CachedReader, dataset: str) -> pl.DataFrame:
    from siftlake.curation.projection_2d import MIN_POINTS, project_with_landmarks

    snapshot = Snapshot(reader.lake, reader.refresh(), dataset)  # not the shared one, which would block other threads
    samples = snapshot.query_frame(EMBEDDED_SAMPLES_QUERY)
    if len(samples) < MIN_POINTS:
        return pl.DataFrame(schema={"id": pl.String, "x": pl.Float32, "y": pl.Float32})
    digest = hashlib.sha256((samples["encoder"][0] + samples["id"].str.join().item()).encode()).hexdigest()
    cache_path = reader.lake.root / "cache" / f"map-{make_safe_file_name(dataset)}.npz"
    with reader.lake.lock(f"map of {dataset}"):
        arrays = load_arrays(cache_path)
        if str(arrays.get("digest")) != digest:
            pool = load_pool(snapshot, samples)
            assert pool
            arrays = {"digest": np.array(digest), "points": project_with_landmarks(pool.vectors, defaults.SEED)}
            save_arrays(cache_path, arrays)
    return samples.select("id", x=arrays["points"][:, 0], y=arrays["points"][:, 1])


def find_points_in_polygon(points: pl.DataFrame, vertices: list[tuple[float, float]]) -> pl.Series:
    """Return the ids of the `points` inside the polygon with these (x, y) `vertices`, by the even-odd rule."""
    x, y = points["x"].to_numpy(), points["y"].to_numpy()
    is_inside = np.zeros(len(points), bool)
    for (x1, y1), (x2, y2) in zip(vertices, [*vertices[1:], *vertices[:1]], strict=True):
        if y1 != y2:
            is_inside ^= ((y1 > y) != (y2 > y)) & (x < x1 + (y - y1) * (x2 - x1) / (y2 - y1))
    return points["id"].filter(is_inside)
