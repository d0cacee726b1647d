"""A two-dimensional projection of a data set's object embeddings."""

import hashlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from siftlake import defaults
from siftlake.arrays import Floats, Ints, get_evenly_spaced_indices
from siftlake.cache_files import load_arrays, save_arrays
from siftlake.curation.projection_2d import LANDMARK_COUNT, MIN_POINTS, interpolate_points, project_tsne
from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.datasets.object_vectors import iterate_object_vectors, load_object_vectors

MIN_FITTED_FRACTION = 0.8  # t-SNE runs again if fewer of the current objects existed when it last ran
EMBEDDED_OBJECTS_QUERY = """
    SELECT object_id AS id, region_hash, encoder FROM _hashed_objects JOIN encoders USING (dataset)
    SEMI JOIN _object_vectors USING (region_hash, encoder) ORDER BY region_hash, id"""


class Layout(NamedTuple):
    """The contents of a cache file. The field names are the stored array names."""

    keys: NDArray[np.bytes_]  # the region hash of each point
    points: Floats  # (n, 2), starting with the landmarks
    landmarks: Floats  # the vectors that went through t-SNE
    fitted_count: Ints  # a scalar: this many leading points existed when t-SNE ran

    def to_frame(self) -> pl.DataFrame:
        hashes = pl.Series(self.keys, dtype=pl.Binary).cast(pl.String)
        return pl.DataFrame({"region_hash": hashes, "x": self.points[:, 0], "y": self.points[:, 1]})


def load_object_map(snapshot: Snapshot) -> pl.DataFrame:
    """Return the object's `id`, and `x` and `y` in [0, 1], for each embedded object of the snapshot's data set.

    The points are cached on disk. A few new objects are added to the existing layout, so the others do not move.
    """
    objects = snapshot.query_frame(EMBEDDED_OBJECTS_QUERY)
    regions = objects.select("region_hash").unique(maintain_order=True)
    if len(regions) < MIN_POINTS:
        return pl.DataFrame(schema={"id": pl.String, "x": pl.Float32, "y": pl.Float32})
    encoder_key = objects["encoder"][0]
    digest = hashlib.sha256(repr((snapshot.dataset, encoder_key)).encode()).hexdigest()[:16]
    cache_path = snapshot.lake.root / "cache" / f"object-map-{digest}.npz"
    with snapshot.lake.lock(f"object map of {snapshot.dataset}"):
        cached_layout = _select_cached_layout(load_arrays(cache_path), regions)
        layout = _add_points(snapshot, encoder_key, cached_layout or _fit_layout(snapshot, regions), regions)
        if layout is not cached_layout:
            save_arrays(cache_path, layout._asdict())
    return objects.join(layout.to_frame(), on="region_hash", maintain_order="left").select("id", "x", "y")


def _select_cached_layout(arrays: dict[str, NDArray[np.generic]], regions: pl.DataFrame) -> Layout | None:
    """Return the layout in `arrays`, or None if there is none or too few of `regions` existed when it was fitted."""
    with suppress(TypeError):
        layout = Layout(**arrays)  # type: ignore[arg-type]
        fitted_regions = regions.join(layout.to_frame()[: int(layout.fitted_count)], on="region_hash", how="semi")
        if len(fitted_regions) >= MIN_FITTED_FRACTION * len(regions):
            return layout
    return None


def _fit_layout(snapshot: Snapshot, regions: pl.DataFrame) -> Layout:
    """Return a layout of only the landmarks among `regions`."""
    rows, landmarks = load_object_vectors(snapshot, regions[get_evenly_spaced_indices(len(regions), LANDMARK_COUNT)])
    return Layout(_encode_keys(rows), project_tsne(landmarks, defaults.SEED), landmarks, np.array(len(regions)))


def _add_points(snapshot: Snapshot, encoder_key: str, layout: Layout, regions: pl.DataFrame) -> Layout:
    """Return `layout` with a point for each of `regions`; the same object if it already has them all."""
    new_regions = regions.join(layout.to_frame(), on="region_hash", how="anti")
    if new_regions.is_empty():
        return layout
    keys, points = [layout.keys], [layout.points]
    for rows, vectors in iterate_object_vectors(snapshot, encoder_key, new_regions):
        points.append(interpolate_points(vectors, layout.landmarks, layout.points, seed=len(points)))
        keys.append(_encode_keys(rows))
    return layout._replace(keys=np.concatenate(keys), points=np.concatenate(points))


def _encode_keys(rows: pl.DataFrame) -> NDArray[np.bytes_]:
    return rows["region_hash"].to_numpy().astype(np.bytes_)
