"""The inverted-file search of all pairs in PyTorch, for a GPU. It follows the CPU's search in `graph`."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

BLOCK_SIZE = 2**26  # values in one matrix product or upload


def upload_unit_vectors(vectors: NDArray[Any], device: str) -> Tensor:
    """Return `vectors` (n, dim) on `device`, in float32 with unit length."""
    unit_vectors = torch.empty(vectors.shape, device=device)
    block_length = BLOCK_SIZE // vectors.shape[1]
    for start in range(0, len(vectors), block_length):
        rows = slice(start, start + block_length)
        unit_vectors[rows] = normalize(torch.tensor(vectors[rows], device=device).float())
    return unit_vectors


def train_centroids(vectors: Tensor, list_count: int, iteration_count: int) -> Tensor:
    """Return the (list_count, dim) centroids of spherical k-means on the unit `vectors`."""
    centroids = vectors[torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))[:list_count]]
    for _ in range(iteration_count):
        list_ids = _find_nearest_lists(vectors, centroids, 1)[:, 0]
        # Starting from a small multiple keeps the centroid of an empty list. Unlike `index_add_`, it is deterministic.
        centroids = normalize((1e-3 * centroids).index_put_((list_ids,), vectors, accumulate=True))
    return centroids


def search_all_pairs(vectors: Tensor, centroids: Tensor, k: int, probe_count: int) -> tuple[Tensor, Tensor]:
    """Return the (n, k) rows and cosines of the nearest neighbours of the unit `vectors`, themselves included.

    Each vector is compared with the members of its `probe_count` nearest lists. A missing neighbour has -1 for both.
    """
    probed_lists = _find_nearest_lists(vectors, centroids, probe_count)
    rows_by_list = _group_rows_by_list(probed_lists[:, :1], len(centroids))
    queries_by_list = _group_rows_by_list(probed_lists, len(centroids))
    rows = torch.full((len(vectors), k), -1, dtype=torch.int32, device=vectors.device)
    similarity = torch.full((len(vectors), k), -torch.inf, device=vectors.device)
    for member_rows, all_query_rows in zip(rows_by_list, queries_by_list, strict=True):
        members, member_ids = vectors[member_rows].T, member_rows.int()
        for query_rows in torch.split(all_query_rows, max(1, BLOCK_SIZE // (k + len(member_rows)))):
            candidate_rows = torch.cat([rows[query_rows], member_ids.expand(len(query_rows), -1)], dim=1)
            nearest = torch.cat([similarity[query_rows], vectors[query_rows] @ members], dim=1).topk(k)
            similarity[query_rows], rows[query_rows] = nearest.values, candidate_rows.gather(1, nearest.indices)
    return rows, similarity.clamp_(-1, 1)


def _find_nearest_lists(vectors: Tensor, centroids: Tensor, count: int) -> Tensor:
    blocks = torch.split(vectors, max(1, BLOCK_SIZE // len(centroids)))
    return torch.cat([(block @ centroids.T).topk(count).indices for block in blocks])


def _group_rows_by_list(list_ids: Tensor, list_count: int) -> tuple[Tensor, ...]:
    """Return, for each list, the rows of `list_ids` (n, probes) in which it occurs."""
    rows = list_ids.flatten().argsort(stable=True) // list_ids.shape[1]
    return torch.split(rows, list_ids.flatten().bincount(minlength=list_count).tolist())
