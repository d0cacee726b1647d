"""Kernel widths, similarities and the greedy search of the strategies that maximise coverage."""

import heapq
from collections.abc import Callable, Iterator

import numpy as np

from siftlake.arrays import Floats, get_evenly_spaced_indices

MIN_UNCERTAINTY = 0.02  # so that a region where the model is confident, perhaps wrongly, is eventually covered
KERNEL_WIDTH_FACTOR = 2.0  # times the median distance to the nearest label


def estimate_kernel_width(
    vectors: Floats, centre_count: int, rng: np.random.Generator, factor: float = KERNEL_WIDTH_FACTOR
) -> float:
    """Return a kernel width from the median cosine distance of `vectors` to the nearest of `centre_count` random ones.

    Like the minimum distance between labelled samples, it shrinks as labels are added. Unlike that, it does not
    collapse when two near-duplicates are labelled.
    """
    centre_rows, other_rows = np.split(rng.permutation(len(vectors)), [min(centre_count, len(vectors) // 2)])
    query_rows = other_rows[get_evenly_spaced_indices(len(other_rows), 512)]
    distances = 1 - compute_max_similarity(vectors[query_rows], vectors[centre_rows])
    return factor * max(float(np.median(distances)), 1e-3)


def apply_kernel(similarity: Floats, width: float) -> Floats:
    """Convert cosine similarities to the values, from 0 to 1, of a Gaussian kernel of `width`."""
    return np.exp((similarity - 1) / width)


def compute_max_similarity(vectors: Floats, references: Floats) -> Floats:
    """Return the highest cosine similarity of each of `vectors` to any of `references`, or -1 if there are none."""
    max_similarity = np.full(len(vectors), -1, np.float32)
    block_size = max(1, 2**24 // len(vectors))
    for start in range(0, len(references), block_size):
        np.maximum(max_similarity, (vectors @ references[start : start + block_size].T).max(axis=1), out=max_similarity)
    return max_similarity


def iterate_lazy_greedy(
    initial_gains: Floats, compute_gain: Callable[[int], float], is_eligible: Callable[[int], bool]
) -> Iterator[int]:
    """Repeatedly yield the eligible index with the highest gain.

    Gains must not increase between iterations, so that a stale gain is an upper bound.
    """
    heap = sorted(zip((-initial_gains).tolist(), range(len(initial_gains)), strict=True))
    while heap:
        _, index = heapq.heappop(heap)
        if not is_eligible(index):
            continue
        updated_entry = (-compute_gain(index), index)
        if heap and updated_entry > heap[0]:
            heapq.heappush(heap, updated_entry)
        else:
            yield index
