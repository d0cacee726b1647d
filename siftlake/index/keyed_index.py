"""A vector index with a string key for each row.

It is cached as plain arrays, because FAISS's own deserialiser does not validate its input. A large index has two files:
a `ListFile` with most rows, of which a search reads a few lists, and a small one with the rows added since.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from siftlake.arrays import Floats, Ints, Mask, get_evenly_spaced_indices
from siftlake.cache_files import load_arrays, save_arrays
from siftlake.index.list_file import DamagedIndexError, ListFile, write_list_file
from siftlake.index.vector_index import (
    InvertedList,
    VectorIndex,
    get_training_size,
    group_indices,
    has_enough_lists,
    train_centroids,
)

MAX_RECENT_ROW_COUNT = 20_000  # in an index that is not exact, more than this are moved to the list file

type VectorBatches = Iterator[tuple[pl.Series, Floats]]  # keys, and their vectors


class IndexArrays(NamedTuple):
    """The rows of an index that are not in its list file. The field names are the stored array names."""

    keys: NDArray[np.bytes_]
    vectors: NDArray[Any]  # float16, or float32 in an exact index
    lists: Ints  # each row's nearest centroid
    centres: Floats  # the centroids; empty in an exact index
    sources: Sequence[str] = ()  # the ids of the sources whose keys are all in the index
    list_file_id: str = ""  # of the list file that has the earlier rows

    @classmethod
    def create_empty(cls, centroids: Floats, sources: Sequence[str] = (), list_file_id: str = "") -> "IndexArrays":
        return cls(np.empty(0, np.bytes_), centroids[:0], np.empty(0, np.int64), centroids, sources, list_file_id)

    def append_batches(self, batches: VectorBatches, max_count: int) -> "IndexArrays":
        """Return a copy extended by `batches`, which hold at most `max_count` vectors in total."""
        is_exact = not len(self.centres)
        keys = [self.keys]
        offset = len(self.keys)
        vectors = np.empty((offset + max_count, self.centres.shape[1]), np.float32 if is_exact else np.float16)
        vectors[:offset] = self.vectors
        list_ids = np.append(self.lists, np.zeros(max_count, np.int64))
        for batch_keys, batch_vectors in batches:
            rows = slice(offset, offset + len(batch_keys))
            keys.append(batch_keys.to_numpy().astype(np.bytes_))
            vectors[rows] = batch_vectors
            list_ids[rows] = 0 if is_exact else (batch_vectors @ self.centres.T).argmax(axis=1)
            offset = rows.stop
        return self._replace(keys=np.concatenate(keys), vectors=vectors[:offset], lists=list_ids[:offset])


class KeyedIndex:
    def __init__(self, recent: IndexArrays, list_file: ListFile | None = None) -> None:
        self._recent = recent
        self._list_file = list_file
        self._first_recent_row = len(list_file) if list_file else 0
        recent_keys = _decode_keys(recent.keys)
        self.keys = pl.concat([list_file.keys.alias(""), recent_keys]) if list_file else recent_keys
        rows_by_list = group_indices(recent.lists, max(1, len(recent.centres)))
        self._read_list = partial(_read_list, recent, rows_by_list, list_file)

    @classmethod
    def load_or_build(
        cls, keys: pl.Series, fetch_vectors: Callable[[pl.Series], VectorBatches], cache_path: Path
    ) -> "KeyedIndex":
        """Return an index that contains at least `keys`, and update the cache at `cache_path`.

        `fetch_vectors` is called only with the keys that the cache lacks, unless the index must be rebuilt.
        """
        index = cls._load(cache_path)
        with suppress(DamagedIndexError):
            if index and (extended_index := index._extend(keys, (), fetch_vectors, cache_path)):
                return extended_index
        return cls._build(keys, (), fetch_vectors, cache_path)

    @classmethod
    def load_sources(
        cls,
        source_ids: Sequence[str],
        list_keys: Callable[[Sequence[str]], pl.Series],
        fetch_vectors: Callable[[pl.Series], VectorBatches],
        cache_path: Path,
    ) -> "KeyedIndex":
        """Like `load_or_build`, for the keys of immutable sources, which `list_keys` returns for some `source_ids`.

        The cache records its sources, so only the keys of new ones are listed and compared.
        """
        if index := cls._load(cache_path):
            new_ids = sorted(set(source_ids) - set(index._recent.sources))
            if not new_ids:
                return index
            with suppress(DamagedIndexError):
                if extended_index := index._extend(list_keys(new_ids), new_ids, fetch_vectors, cache_path):
                    return extended_index
        return cls._build(list_keys(source_ids), source_ids, fetch_vectors, cache_path)

    @cached_property
    def index(self) -> VectorIndex:
        return VectorIndex(len(self.keys), self._recent.centres, self._read_list)

    def get_vector(self, key: str) -> Floats | None:
        if (row := self.keys.index_of(key)) is None:
            return None
        if self._list_file and row < self._first_recent_row:
            return self._list_file.read_vector(row).astype(np.float32)
        return np.array(self._recent.vectors[row - self._first_recent_row], np.float32)

    def find_nearest(self, vector: Floats, max_count: int, allowed: Mask | None = None) -> tuple[pl.Series, Floats]:
        """Return the keys and cosine similarities of up to `max_count` `allowed` rows, nearest to `vector` first."""
        neighbours = self.index.search(vector[None], min(max_count, len(self.keys)), allowed)
        is_valid = neighbours.rows[0] >= 0
        return self.keys[neighbours.rows[0][is_valid]], neighbours.similarity[0][is_valid]

    @classmethod
    def _load(cls, cache_path: Path) -> "KeyedIndex | None":
        recent = _load_recent_rows(cache_path)
        with suppress(DamagedIndexError):
            list_file = ListFile(_get_list_file_path(cache_path))
            if not (recent and recent.list_file_id == list_file.id):  # the list file was replaced first
                recent = IndexArrays.create_empty(list_file.centroids, list_file.source_ids, list_file.id)
            return cls(recent, list_file) if recent.centres.shape == list_file.centroids.shape else None
        return cls(recent) if recent and len(recent.keys) and not recent.list_file_id else None

    @classmethod
    def _build(
        cls, keys: pl.Series, source_ids: Sequence[str], fetch_vectors: Callable[[pl.Series], VectorBatches], path: Path
    ) -> "KeyedIndex":
        training_keys = keys[get_evenly_spaced_indices(len(keys), get_training_size(len(keys)))]
        centroids = train_centroids(np.concatenate([batch for _, batch in fetch_vectors(training_keys)]), len(keys))
        with suppress(OSError):
            _get_list_file_path(path).unlink()
        recent = IndexArrays.create_empty(centroids, source_ids).append_batches(fetch_vectors(keys), len(keys))
        return cls(recent)._save(path)

    def _extend(
        self,
        keys: pl.Series,
        source_ids: Sequence[str],
        fetch_vectors: Callable[[pl.Series], VectorBatches],
        cache_path: Path,
    ) -> "KeyedIndex | None":
        """Return an index that also has `keys`, or None if that needs more inverted lists."""
        known_keys = self.keys.filter(self.keys.is_in(keys.implode())) if 2 * len(keys) < len(self.keys) else self.keys
        missing_keys = keys.filter(~keys.is_in(known_keys.implode()))
        if not has_enough_lists(len(self._recent.centres), len(self.keys) + len(missing_keys)):
            return None
        recent = self._recent._replace(sources=[*self._recent.sources, *source_ids])
        if len(missing_keys):
            recent = recent.append_batches(fetch_vectors(missing_keys), len(missing_keys))
        index = KeyedIndex(recent, self._list_file)
        return index._save(cache_path) if len(missing_keys) or source_ids or self._needs_list_file else index

    @property
    def _needs_list_file(self) -> bool:
        return len(self._recent.centres) > 0 and len(self._recent.keys) > MAX_RECENT_ROW_COUNT

    def _save(self, cache_path: Path) -> "KeyedIndex":
        """Write the cache files, and return an equal index. A full or read-only disk is ignored."""
        recent = self._recent
        if not self._needs_list_file:
            save_arrays(cache_path, recent._asdict() | {"sources": np.array(recent.sources, np.str_)})
            return self
        with suppress(OSError):
            write_list_file(_get_list_file_path(cache_path), self.keys, recent.sources, recent.centres, self._read_list)
            cache_path.unlink(missing_ok=True)
            if (saved_index := self._load(cache_path)) and saved_index.keys.equals(self.keys):
                return saved_index  # which does not hold the vectors in memory
        return self


def _read_list(recent: IndexArrays, rows_by_list: list[Ints], list_file: ListFile | None, list_id: int) -> InvertedList:
    rows, vectors = rows_by_list[list_id], recent.vectors[rows_by_list[list_id]]
    if not list_file:
        return rows, vectors
    stored_rows, stored_vectors = list_file.read_list(list_id)
    return np.append(stored_rows, len(list_file) + rows), np.concatenate([stored_vectors, vectors], dtype=np.float16)


def _get_list_file_path(cache_path: Path) -> Path:
    return cache_path.with_suffix(".lists")


def _load_recent_rows(cache_path: Path) -> IndexArrays | None:
    """Return None if the file is missing, or if the types, shapes or list ids of its arrays are inconsistent."""
    with suppress(TypeError, ValueError):
        stored: dict[str, Any] = load_arrays(cache_path)
        arrays = IndexArrays(**stored)
        row_count, dim = arrays.vectors.shape
        list_count, centroid_dim = arrays.centres.shape
        has_valid_types = "".join(np.asarray(array).dtype.kind for array in arrays[:4]) == "Sfif"
        has_valid_shapes = arrays.keys.shape == arrays.lists.shape == (row_count,) and centroid_dim == dim
        if has_valid_types and has_valid_shapes and np.isin(arrays.lists, np.arange(max(1, list_count))).all():
            return arrays._replace(sources=list(map(str, arrays.sources)), list_file_id=str(arrays.list_file_id))
    return None


def _decode_keys(keys: NDArray[np.bytes_]) -> pl.Series:
    return pl.Series(keys, dtype=pl.Binary).cast(pl.String, strict=False)
