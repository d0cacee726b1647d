"""The FAISS index of the objects' embeddings in a lake."""

import copy
import hashlib
from collections.abc import Callable, Iterator
from functools import cache

import polars as pl

from siftlake.arrays import Floats
from siftlake.errors import SiftlakeError
from siftlake.index.list_file import DamagedIndexError
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.views.fragments import URI_SQL
from siftlake.pipelines.datasets.object_vectors import OBJECT_VECTOR_TABLES, iterate_object_vectors

INDEX_CACHE_KEY = "object index"
OBJECTS_QUERY = """
    SELECT object_id, region_hash, sample_id, label, x1, y1, x2, y2, label_set, dataset,
           region_hash IN (SELECT region_hash FROM _object_vectors WHERE encoder = ?) AS has_vector
    FROM _hashed_objects"""
OBJECT_KEY_QUERY = """
    SELECT encoder, region_hash FROM _hashed_objects JOIN encoders USING (dataset)
    SEMI JOIN _object_vectors USING (region_hash, encoder) WHERE object_id = ?"""


class ObjectIndex:
    """A nearest-neighbour index of the snapshot's objects that have a vector from the encoder `encoder_key`.

    As in `LakeIndex`, the index file is a cache, and vectors of objects that are not in the snapshot are masked out.
    """

    def __init__(self, snapshot: Snapshot, encoder_key: str) -> None:
        from siftlake.index.keyed_index import KeyedIndex

        objects = snapshot.query_frame(OBJECTS_QUERY, encoder_key)
        self.encoder_key = encoder_key
        self.unembedded_count = len(objects) - int(objects["has_vector"].sum())
        if objects.is_empty():
            raise SiftlakeError(
                "These samples have no objects. Add boxes or masks with `siftlake label`, then run `siftlake embed`."
            )
        if self.unembedded_count == len(objects):
            raise SiftlakeError(
                f"None of these objects has a vector from {encoder_key}. Run `siftlake embed` with that encoder; "
                "a file of image embeddings gives none."
            )

        def fetch_vectors(hashes: pl.Series) -> Iterator[tuple[pl.Series, Floats]]:
            for rows, vectors in iterate_object_vectors(snapshot, encoder_key, hashes.to_frame("region_hash")):
                yield rows["region_hash"], vectors

        # Both frames are sorted for binary search: a scan of a million strings takes longer than the FAISS search.
        objects = objects.filter("has_vector").drop("has_vector").sort("region_hash", "object_id").rechunk()
        self._hashes_by_id = objects.select("object_id", "region_hash").sort("object_id").rechunk()
        self._samples = snapshot.query_frame(
            f"SELECT id AS sample_id, path, {URI_SQL} AS uri FROM _present SEMI JOIN _annotated ON sample_id = id"
        )
        digest = hashlib.sha256(encoder_key.encode()).hexdigest()[:16]
        path = snapshot.lake.root / "cache" / f"object-index-{digest}.npz"
        self._index = KeyedIndex.load_or_build(objects["region_hash"].unique(maintain_order=True), fetch_vectors, path)
        self._set_searchable_objects(objects)

    @classmethod
    def load(cls, snapshot: Snapshot, encoder_key: str) -> "ObjectIndex":
        """Return the index, reusing the one in the lake's cache if its objects and vectors are unchanged."""
        return snapshot.get_cached(
            INDEX_CACHE_KEY, OBJECT_VECTOR_TABLES, lambda: cls(snapshot, encoder_key), variant=encoder_key
        )

    def get_vector(self, object_id: str) -> Floats | None:
        """Return the vector of the object, or None if the snapshot has no such object with a vector."""
        rows = _find_sorted_rows(self._hashes_by_id, pl.Series("object_id", [object_id]))
        return None if rows.is_empty() else self._index.get_vector(rows["region_hash"][0])

    def restrict_to(self, column: str, values: pl.Series | None) -> "ObjectIndex":
        """Return an index that finds only the objects with one of `values` in `column`; this one if that is None."""
        if values is None:
            return self
        restricted_index = copy.copy(self)
        restricted_index._set_searchable_objects(self._objects.filter(pl.col(column).is_in(values.implode())))
        return restricted_index

    def find_nearest(self, vector: Floats, count: int, excluded_id: str | None = None) -> pl.DataFrame:
        """Return the `count` objects nearest to `vector`, other than `excluded_id`.

        The columns are `rank` (from 1), `similarity`, `object_id`, `sample_id`, `label`, `x1`, `y1`, `x2`, `y2`,
        `label_set`, `dataset`, `path` and `uri`.
        """
        hashes, similarities = self._index.find_nearest(vector, count + 1, self._is_searchable)
        objects = _find_sorted_rows(self._objects, hashes.alias("region_hash"))
        matches = pl.DataFrame({"region_hash": hashes, "similarity": similarities})
        matches = matches.join(objects, on="region_hash", maintain_order="left_right").drop("region_hash")
        matches = matches.filter(pl.col("object_id").ne_missing(excluded_id)).head(count)
        samples = self._samples.filter(pl.col("sample_id").is_in(matches["sample_id"].implode()))
        matches = matches.join(samples, on="sample_id", maintain_order="left")
        return matches.select(pl.int_range(1, pl.len() + 1).alias("rank"), pl.all())

    def _set_searchable_objects(self, objects: pl.DataFrame) -> None:
        self._objects = objects.rechunk()
        self._is_searchable = self._index.keys.is_in(objects["region_hash"].implode()).to_numpy()


def find_nearest_objects(
    snapshot: Snapshot,
    query: tuple[str, Floats] | str,
    count: int,
    restrict_index: Callable[[ObjectIndex], ObjectIndex],
) -> tuple[ObjectIndex, pl.DataFrame]:
    """Return the index that was searched, and its `find_nearest` for an encoder's key and a vector, or an object id."""

    def search_index() -> tuple[ObjectIndex, pl.DataFrame]:
        if isinstance(query, str):
            index, vector = _resolve_object_id(snapshot, query)
            return index, restrict_index(index).find_nearest(vector, count, excluded_id=query)
        index = ObjectIndex.load(snapshot, query[0])
        return index, restrict_index(index).find_nearest(query[1], count)

    try:
        return search_index()
    except DamagedIndexError:
        snapshot.lake.cache.results.put(INDEX_CACHE_KEY, None)
        return search_index()


def create_object_neighbour_finder(
    snapshot: Snapshot, candidate_ids: pl.Series | None = None
) -> Callable[[str, int], pl.DataFrame]:
    """Return a function from an object id and a count to that object's nearest neighbours, as in `find_nearest`.

    If `candidate_ids` is given, only the objects with those ids are returned.
    """

    @cache
    def restrict_index(index: ObjectIndex) -> ObjectIndex:
        return index.restrict_to("object_id", candidate_ids)

    return lambda object_id, count: find_nearest_objects(snapshot, object_id, count, restrict_index)[1]


def _resolve_object_id(snapshot: Snapshot, object_id: str) -> tuple[ObjectIndex, Floats]:
    """Return the index of the snapshot's objects, and the vector of an object in any data set.

    Both are from the active encoder of the object's data set.
    """
    encoder_keys = snapshot.query_cached("SELECT DISTINCT encoder FROM encoders").to_series()
    if len(encoder_keys) == 1:
        index = ObjectIndex.load(snapshot, encoder_keys[0])
        if (vector := index.get_vector(object_id)) is not None:
            return index, vector
    lake_snapshot = Snapshot(snapshot.lake, snapshot.runs)
    key = lake_snapshot.query_frame(OBJECT_KEY_QUERY, object_id)
    if key.is_empty():
        if lake_snapshot.query_value("SELECT count(*) FROM _present WHERE id = ?", object_id):
            raise SiftlakeError(f"{object_id!r} is a sample's id. Take an object_id from the view `all_objects`.")
        raise SiftlakeError(
            f"No object with the id {object_id!r} has a vector. Check the id or path, or run `siftlake embed`."
        )
    _, vectors = next(iterate_object_vectors(lake_snapshot, key["encoder"][0], key.select("region_hash")))
    return ObjectIndex.load(snapshot, key["encoder"][0]), vectors[0]


def _find_sorted_rows(frame: pl.DataFrame, keys: pl.Series) -> pl.DataFrame:
    """Return the rows of `frame` that have one of `keys` in the column of the same name, by which it is sorted."""
    starts, stops = (frame[keys.name].search_sorted(keys, side=side) for side in ("left", "right"))
    return frame[[row for start, stop in zip(starts, stops, strict=True) for row in range(start, stop)]]
