"""The k-nearest-neighbour graph of a set of vectors."""

import math
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from siftlake.arrays import Floats, Ints, get_evenly_spaced_indices, normalise_vectors
from siftlake.devices import can_faiss_use_gpu, can_torch_use_gpu
from siftlake.index.vector_index import (
    KMEANS_ITERATIONS,
    Neighbours,
    get_list_count,
    get_training_size,
    group_indices,
    search_all_pairs,
    train_centroids,
)
from siftlake.parallel import get_core_count, map_in_threads

MIN_PROBES = 10  # inverted lists searched for each vector
MIN_TORCH_VECTORS = 200_000  # with fewer, the CPUs finish in about the time that loading PyTorch and CUDA takes
BLOCK_SIZE = 2**21  # similarities computed in one matrix product


def build_neighbour_graph(vectors: NDArray[Any], k: int) -> Neighbours:
    """Return the `min(k, n - 1)` nearest neighbours of each of `vectors` (n, dim), excluding the vector itself.

    float32 vectors must have unit length. Vectors of any other type are normalised block by block.
    """
    vector_count = len(vectors)
    k = min(k, vector_count - 1)
    graph = None
    if vector_count >= MIN_TORCH_VECTORS and can_torch_use_gpu():
        graph = _search_with_torch(vectors, k + 1, "cuda")
    if graph is None:
        graph = _search_with_faiss(vectors, k + 1)
    is_dropped = graph.rows == np.arange(vector_count)[:, None]
    is_dropped[~is_dropped.any(axis=1), -1] = True  # a vector with many duplicates may be absent from its own result
    shape = (vector_count, k)
    return Neighbours(graph.rows[~is_dropped].reshape(shape), graph.similarity[~is_dropped].reshape(shape))


def _search_with_torch(vectors: NDArray[Any], k: int, device: str) -> Neighbours | None:
    """Return the `k` nearest neighbours of every vector, itself included, or None if `device` runs out of memory."""
    import torch

    from siftlake.index import torch_search

    list_count = get_list_count(len(vectors))
    try:
        unit_vectors = torch_search.upload_unit_vectors(vectors, device)
        training_vectors = unit_vectors[_get_training_rows(len(vectors))]
        centroids = torch_search.train_centroids(training_vectors, list_count, KMEANS_ITERATIONS)
        probe_count = _get_probe_count(len(vectors), list_count, k)
        rows, similarity = torch_search.search_all_pairs(unit_vectors, centroids, k, probe_count)
    except torch.OutOfMemoryError:
        return None
    return Neighbours(rows.cpu().numpy(), similarity.cpu().numpy())


def _search_with_faiss(vectors: NDArray[Any], k: int) -> Neighbours:
    """Return the `k` nearest neighbours of every vector, itself included."""
    centroids = train_centroids(_get_unit_vectors(vectors, _get_training_rows(len(vectors))), len(vectors))
    list_count = len(centroids)
    probe_count = _get_probe_count(len(vectors), list_count, k)
    use_gpu = list_count > 0 and can_faiss_use_gpu()  # an exact search takes less time than initialising CUDA
    if use_gpu or not list_count:
        graph = search_all_pairs(_get_unit_vectors(vectors, slice(None)), centroids, k, probe_count, use_gpu)
    else:
        graph = _search_by_list(vectors, centroids, k, probe_count)
    return graph._replace(rows=graph.rows.astype(np.int32))  # halves the size of the caller's copies


def _get_training_rows(vector_count: int) -> Ints:
    return get_evenly_spaced_indices(vector_count, get_training_size(vector_count))


def _get_probe_count(vector_count: int, list_count: int, k: int) -> int:
    return min(list_count, max(MIN_PROBES, math.ceil(8 * k * list_count / vector_count)))


def _get_unit_vectors(vectors: NDArray[Any], rows: Ints | slice) -> Floats:
    return vectors[rows] if vectors.dtype == np.float32 else normalise_vectors(vectors[rows])


def _search_by_list(vectors: NDArray[Any], centroids: Floats, k: int, probe_count: int) -> Neighbours:
    """Run an IVF search with the loops exchanged: one matrix product compares a list with all queries that probe it.

    Unlike a FAISS index, this needs no second copy of `vectors`.
    """
    batch_size = max(1, BLOCK_SIZE // len(centroids))
    thread_count = get_core_count()
    results = faiss.ResultHeap(len(vectors), k, keep_max=True)

    def find_nearest_lists(start: int) -> Ints:
        batch = _get_unit_vectors(vectors, slice(start, start + batch_size))
        heap = faiss.ResultHeap(len(batch), probe_count, keep_max=True)
        heap.add_result_subset(np.arange(len(batch)), batch @ centroids.T, np.arange(len(centroids)))
        heap.finalize()
        return heap.I.astype(np.int32)  # type: ignore[no-any-return]

    def search_partition(partition: int) -> None:
        """Search for one range of queries, so that no two threads write to the same row of `results`."""
        faiss.omp_set_num_threads(1)
        start = len(vectors) * partition // thread_count
        stop = len(vectors) * (partition + 1) // thread_count
        probes_by_list = group_indices(probed_lists[start:stop].ravel(), len(centroids))
        for member_rows, probes in zip(rows_by_list, probes_by_list, strict=True):
            members = _get_unit_vectors(vectors, member_rows).T
            block_count = 1 + len(probes) * len(member_rows) // BLOCK_SIZE
            for query_rows in np.array_split(start + probes // probe_count, block_count):
                results.add_result_subset(query_rows, _get_unit_vectors(vectors, query_rows) @ members, member_rows)

    with threadpool_limits(1):
        probed_lists = np.concatenate(list(map_in_threads(find_nearest_lists, range(0, len(vectors), batch_size))))
        rows_by_list = group_indices(probed_lists[:, 0], len(centroids))
        list(map_in_threads(search_partition, range(thread_count)))
    results.finalize()
    return Neighbours(results.I, results.D.clip(-1, 1, out=results.D))
