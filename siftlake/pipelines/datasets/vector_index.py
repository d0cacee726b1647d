"""The FAISS index of an encoder's vectors in a lake, and the SQL functions that search it."""

import hashlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from siftlake.errors import SiftlakeError, check_minimum
from siftlake.lake.queries import look_up_rows
from siftlake.lake.snapshot import Snapshot, find_referenced_tables
from siftlake.lake.views.fragments import URI_SQL

if TYPE_CHECKING:
    from siftlake.arrays import Floats, Mask
    from siftlake.index.keyed_index import KeyedIndex

INDEX_CACHE_KEY = "vector index"
SAMPLES_QUERY = f"""
    SELECT id AS sample_id, content_hash, dataset, path, {URI_SQL} AS uri FROM _embedded_samples WHERE encoder = ?"""


def iterate_vector_batches(
    snapshot: Snapshot, encoder_key: str, rows: pl.DataFrame
) -> Iterator[tuple[pl.DataFrame, "Floats"]]:
    """Yield batches of the `rows` whose `content_hash` has a vector, in arbitrary order.

    Each batch comes with its vectors, of shape (len(batch), dimensions).
    """
    query = """
        SELECT requested.*, file_index, file_row_number FROM requested JOIN _unique_vectors USING (content_hash)
        WHERE encoder = ?"""
    positions = snapshot.query_frame(query, encoder_key, requested=rows)
    for batch in snapshot.gather_column("vectors", "vector", positions):
        yield batch.drop("vector"), batch["vector"].list.to_array(len(batch["vector"][0])).to_numpy()


class LakeIndex:
    """A nearest-neighbour index of the snapshot's samples that have a vector from the encoder `encoder_key`.

    The index files are a cache: they are built if missing, and extended with the vectors of new runs. Vectors in them
    that are not in the snapshot, such as those of an undone run or another data set, are left out of every result.
    If `candidate_ids` is given, only those samples are found.
    """

    def __init__(self, snapshot: Snapshot, encoder_key: str, candidate_ids: pl.Series | None = None) -> None:
        self._snapshot = snapshot
        self._encoder_key = encoder_key
        self._candidate_ids = candidate_ids
        count_query = "SELECT count(*) FROM _embedded_samples WHERE encoder = ?"
        self.sample_count: int = snapshot.query_cached(count_query, encoder_key).item()  # regardless of candidates
        if not self.sample_count:
            raise SiftlakeError(
                f"None of these samples has a vector from {encoder_key}. Run `siftlake embed` with that encoder."
            )
        self._index = snapshot.get_cached(INDEX_CACHE_KEY, ["vectors"], self._load_index, variant=encoder_key)

    def get_vector(self, content_hash: str) -> "Floats":
        """Return the vector of an image that the encoder has embedded, in any data set."""
        vector = self._retry_if_damaged(lambda: self._index.get_vector(content_hash))
        if vector is None:
            raise SiftlakeError(f"The index {self._cache_path} lacks the image {content_hash}. Delete the file.")
        return vector

    def find_nearest(self, vector: "Floats", count: int, excluded_id: str | None = None) -> pl.DataFrame:
        """Return the `count` samples nearest to `vector`, other than `excluded_id`.

        The columns are `rank` (from 1), `similarity`, `sample_id`, `dataset`, `path` and `uri`.
        """

        def search_index(image_count: int, is_masked: bool) -> pl.DataFrame:
            hashes, similarities = self._retry_if_damaged(
                lambda: self._index.find_nearest(vector, image_count, self._get_mask() if is_masked else None)
            )
            samples = self._look_up_samples(hashes.alias("content_hash")).sort("path")
            matches = pl.DataFrame({"content_hash": hashes, "similarity": similarities})
            matches = matches.join(samples, on="content_hash", maintain_order="left_right")
            return matches.filter(pl.col("sample_id").ne_missing(excluded_id)).head(count)

        # A mask takes a pass over all samples, so a search of most of the index first tries to do without one.
        matches = None
        if self._candidate_ids is None and 2 * count < self.sample_count > len(self._index.keys) / 2:
            matches = search_index(2 * count + 1, is_masked=False)
        if matches is None or len(matches) < count:
            matches = search_index(count + 1, is_masked=True)
        rank = pl.int_range(1, pl.len() + 1).alias("rank")
        return matches.select(rank, "similarity", "sample_id", "dataset", "path", "uri")

    @property
    def _cache_path(self) -> Path:
        digest = hashlib.sha256(self._encoder_key.encode()).hexdigest()[:16]
        return self._snapshot.lake.root / "cache" / f"index-{digest}.npz"

    @cached_property
    def _candidates(self) -> pl.DataFrame | None:
        ids = self._candidate_ids
        if ids is None:
            return None
        return look_up_rows(self._snapshot, SAMPLES_QUERY, ids.alias("sample_id"), self._encoder_key)

    def _look_up_samples(self, hashes: pl.Series) -> pl.DataFrame:
        if self._candidates is None:
            return look_up_rows(self._snapshot, SAMPLES_QUERY, hashes, self._encoder_key)
        return self._candidates.filter(pl.col("content_hash").is_in(hashes.implode()))

    def _get_mask(self) -> "Mask":
        """Return which rows of the index are the image of a sample that may be found."""

        def compute_mask() -> "Mask":
            samples = self._candidates
            if samples is None:
                samples = self._snapshot.query_cached(SAMPLES_QUERY, self._encoder_key)
            return self._index.keys.is_in(samples["content_hash"].implode()).to_numpy()

        variant = weakref.ref(self._index), self._candidate_ids is not None and weakref.ref(self)
        return self._snapshot.get_cached("vector mask", find_referenced_tables(SAMPLES_QUERY), compute_mask, variant)

    def _load_index(self) -> "KeyedIndex":
        from siftlake.index.keyed_index import KeyedIndex

        snapshot = self._snapshot
        run_ids = {f"{run_id}/{row_count}": run_id for _, run_id, row_count in snapshot.list_writes("vectors")}

        def list_hashes(source_ids: Sequence[str]) -> pl.Series:
            sources = pl.DataFrame({"run": [run_ids[source_id] for source_id in source_ids]})
            query = "SELECT content_hash FROM _stored_vectors SEMI JOIN sources USING (run) WHERE encoder = ?"
            return snapshot.query_frame(query, self._encoder_key, sources=sources)["content_hash"].unique().sort()

        def fetch_vectors(hashes: pl.Series) -> Iterator[tuple[pl.Series, "Floats"]]:
            for rows, vectors in iterate_vector_batches(snapshot, self._encoder_key, hashes.to_frame("content_hash")):
                yield rows["content_hash"], vectors

        return KeyedIndex.load_sources(list(run_ids), list_hashes, fetch_vectors, self._cache_path)

    def _retry_if_damaged[T](self, read_index: Callable[[], T]) -> T:
        from siftlake.index.list_file import DamagedIndexError

        try:
            return read_index()
        except DamagedIndexError:
            self._snapshot.lake.cache.results.put(INDEX_CACHE_KEY, None)
            self._index = self._snapshot.get_cached(INDEX_CACHE_KEY, ["vectors"], self._load_index, self._encoder_key)
            return read_index()


def get_embedding_key(snapshot: Snapshot, sample_id: str) -> tuple[str, str]:
    """Return the encoder key and content hash that identify the sample's vector from its data set's active encoder."""
    query = "SELECT id, encoder, content_hash FROM _embedded_samples SEMI JOIN encoders USING (dataset, encoder)"
    rows = look_up_rows(snapshot, query, pl.Series("id", [sample_id]))
    if rows.is_empty():
        raise SiftlakeError(f"No sample with the id {sample_id!r} has a vector. Check the id, or run `siftlake embed`.")
    _, encoder_key, content_hash = rows.row(0)
    return encoder_key, content_hash


def create_neighbour_finder(
    snapshot: Snapshot, candidate_ids: pl.Series | None = None
) -> Callable[[str, int], pl.DataFrame]:
    """Return a function from a sample id and a count to that sample's nearest neighbours, as in `find_nearest`.

    If `candidate_ids` is given, only those samples are returned.
    """

    @cache
    def load_index(encoder_key: str) -> LakeIndex:
        return LakeIndex(snapshot, encoder_key, candidate_ids)

    def find_neighbours(sample_id: str, count: int) -> pl.DataFrame:
        encoder_key, content_hash = get_embedding_key(snapshot, sample_id)
        index = load_index(encoder_key)
        return index.find_nearest(index.get_vector(content_hash), count, excluded_id=sample_id)

    return find_neighbours


def register_vector_functions(snapshot: Snapshot) -> None:
    """Define `cosine(a, b)`, `neighbours(sample_id, k)` and `object_neighbours(object_id, k)` for user SQL."""
    # The connection of `snapshot` is busy with the query that calls the function, so searches use a second one.
    get_search_snapshot = cache(partial(Snapshot, snapshot.lake, snapshot.runs, snapshot.dataset))

    def list_neighbours(sample_id: str, count: int) -> list[dict[str, Any]]:
        check_minimum("The number of neighbours", count, 1)
        neighbours = create_neighbour_finder(get_search_snapshot())(sample_id, count)
        return neighbours.select("sample_id", "similarity", "rank").to_dicts()

    def list_object_neighbours(object_id: str, count: int) -> list[dict[str, Any]]:
        from siftlake.pipelines.datasets.object_index import create_object_neighbour_finder  # defers NumPy

        check_minimum("The number of neighbours", count, 1)
        neighbours = create_object_neighbour_finder(get_search_snapshot())(object_id, count)
        return neighbours.select("object_id", "sample_id", "similarity", "rank").to_dicts()

    return_type = "STRUCT(object_id VARCHAR, sample_id VARCHAR, similarity FLOAT, rank BIGINT)[]"
    snapshot.add_function("_object_neighbours", list_object_neighbours, ["VARCHAR", "BIGINT"], return_type)
    return_type = "STRUCT(sample_id VARCHAR, similarity FLOAT, rank BIGINT)[]"
    snapshot.add_function("_neighbours", list_neighbours, ["VARCHAR", "BIGINT"], return_type)
    snapshot.connection.execute("""
        CREATE OR REPLACE MACRO cosine(a, b) AS list_cosine_similarity(a::FLOAT[], b::FLOAT[]);
        CREATE OR REPLACE MACRO neighbours(sample, k) AS TABLE SELECT unnest(_neighbours(sample, k), recursive := true);
        CREATE OR REPLACE MACRO object_neighbours(query_id, k) AS TABLE
            SELECT unnest(_object_neighbours(query_id, k), recursive := true);
    """)
