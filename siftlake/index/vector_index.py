"""Cosine search over unit vectors: exact up to EXACT_LIMIT vectors, and through an inverted file (IVF) above it."""

import math
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Floats, Ints, Mask

EXACT_LIMIT = 20_000
LIST_COUNT_FACTOR = 2  # inverted lists per square root of the vector count
TRAINING_VECTORS_PER_LIST = 40
KMEANS_ITERATIONS = 8
MIN_SEARCH_PROBES = 64

type InvertedList = tuple[Ints, NDArray[Any]]  # the rows (n,) of an index, and their vectors (n, dim)


class Neighbours(NamedTuple):
    """Arrays of shape (queries, k), nearest first. A missing neighbour has row -1 and similarity -1."""

    rows: Ints
    similarity: Floats


class VectorIndex:
    """A FAISS index of `vector_count` vectors, which `read_list` returns by inverted list.

    Without `centroids` the search is exact, and list 0 has all rows in order. With them, a list is read when a search
    first probes it, and the vectors are stored in half precision, which changes a cosine by about 0.0001.
    """

    def __init__(self, vector_count: int, centroids: Floats, read_list: Callable[[int], InvertedList]) -> None:
        self.is_exact = not len(centroids)
        self._index = _build_flat_index(read_list(0)[1]) if self.is_exact else _create_ivf_index(centroids)
        self._vector_count = vector_count
        self._read_list = read_list
        self._is_list_loaded = np.zeros(len(centroids), bool)
        self._lock = threading.Lock()

    def search(self, queries: Floats, k: int, allowed: Mask | None) -> Neighbours:
        """Return the `k` nearest neighbours of `queries` (m, dim) among the rows where `allowed` (n,) is true, or all.

        The number of probed lists grows with `k` and with the selectivity of `allowed`.
        """
        allowed = np.ones(self._vector_count, bool) if allowed is None else allowed
        bitmap = np.packbits(allowed, bitorder="little")
        selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
        if self.is_exact:
            return _create_neighbours(*self._index.search(queries, k, params=faiss.SearchParameters(sel=selector)))
        list_count = self._index.nlist
        allowed_count = max(1, int(np.count_nonzero(allowed)))
        probe_count = math.ceil(max(MIN_SEARCH_PROBES * self._vector_count, 8 * k * list_count) / allowed_count)
        parameters = faiss.SearchParametersIVF(sel=selector, nprobe=min(list_count, probe_count))
        list_ids = np.unique(self._index.quantizer.search(queries, parameters.nprobe)[1])
        with self._lock:
            for list_id in list_ids[~self._is_list_loaded[list_ids]].tolist():
                self._add_list(list_id, *self._read_list(list_id))
            return _create_neighbours(*self._index.search(queries, k, params=parameters))

    def _add_list(self, list_id: int, rows: Ints, vectors: NDArray[Any]) -> None:
        rows = np.ascontiguousarray(rows, np.int64)
        codes = np.ascontiguousarray(vectors, np.float16).view(np.uint8)
        self._index.invlists.add_entries(list_id, len(rows), faiss.swig_ptr(rows), faiss.swig_ptr(codes))
        self._index.ntotal += len(rows)
        self._is_list_loaded[list_id] = True


def search_all_pairs(vectors: Floats, centroids: Floats, k: int, probe_count: int, use_gpu: bool = False) -> Neighbours:
    """Return the `k` nearest neighbours of every vector, itself included, on all GPUs if `use_gpu`.

    The search is exact without `centroids`, and otherwise probes `probe_count` inverted lists.
    """
    index = faiss.IndexFlatIP(vectors.shape[1])
    if len(centroids):
        index.add(centroids)
        index = faiss.IndexIVFFlat(index, vectors.shape[1], len(centroids), faiss.METRIC_INNER_PRODUCT)
        index.nprobe = probe_count
    if use_gpu:
        index = faiss.index_cpu_to_gpu_multiple_py(_get_gpu_resources(), index)
    index.add(vectors)
    return _create_neighbours(*index.search(vectors, k))


def train_centroids(training_vectors: Floats, vector_count: int) -> Floats:
    """Return the centroids (lists, dim) of an index of `vector_count` vectors, or (0, dim) if it is to be exact."""
    if vector_count <= EXACT_LIMIT:
        return training_vectors[:0].copy()
    kmeans = faiss.Kmeans(
        training_vectors.shape[1],
        get_list_count(vector_count),
        niter=KMEANS_ITERATIONS,
        spherical=True,
        min_points_per_centroid=1,
        max_points_per_centroid=TRAINING_VECTORS_PER_LIST,
    )
    kmeans.train(training_vectors)
    return np.asarray(kmeans.centroids)


def has_enough_lists(list_count: int, vector_count: int) -> bool:
    """Return whether `list_count` lists (0 in an exact index) can hold `vector_count` vectors without a rebuild."""
    return get_list_count(vector_count) <= 2 * list_count if list_count else vector_count <= EXACT_LIMIT


def group_indices(group_ids: Ints, group_count: int) -> list[Ints]:
    """Return, for each id below `group_count`, the indices at which it occurs in `group_ids`."""
    boundaries = np.cumsum(np.bincount(group_ids, minlength=group_count))[:-1]
    return np.split(np.argsort(group_ids, kind="stable"), boundaries)


def get_list_count(vector_count: int) -> int:
    """Return the number of inverted lists in an index of `vector_count` vectors that is not exact."""
    return round(LIST_COUNT_FACTOR * math.sqrt(vector_count))


def get_training_size(vector_count: int) -> int:
    """Return the number of training vectors that `train_centroids` needs for an index of `vector_count` vectors."""
    return min(vector_count, get_list_count(vector_count) * TRAINING_VECTORS_PER_LIST)


def assign_clusters(vectors: Floats, max_clusters: int, seed: int) -> Ints:
    """Return the k-means cluster id (n,) of each of `vectors` (n, dim), with at most `max_clusters` clusters."""
    cluster_count = min(max_clusters, len(vectors))
    kmeans = faiss.Kmeans(vectors.shape[1], cluster_count, niter=10, seed=seed, min_points_per_centroid=1)
    kmeans.train(vectors)
    return np.asarray(kmeans.assign(vectors)[1], np.int64)


def _build_flat_index(vectors: NDArray[Any]) -> Any:
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    return index


def _create_ivf_index(centroids: Floats) -> Any:
    index = faiss.IndexIVFScalarQuantizer(
        _build_flat_index(centroids),
        centroids.shape[1],
        len(centroids),
        faiss.ScalarQuantizer.QT_fp16,
        faiss.METRIC_INNER_PRODUCT,
        False,  # by_residual
    )
    index.is_trained = True
    return index


@cache
def _get_gpu_resources() -> list[Any]:
    """Return FAISS's streams, handles and scratch memory for each GPU. They are slow to create, so they are kept."""
    return [faiss.StandardGpuResources() for _ in range(faiss.get_num_gpus())]


def _create_neighbours(similarity: Floats, rows: Ints) -> Neighbours:
    return Neighbours(rows, similarity.clip(-1, 1))
