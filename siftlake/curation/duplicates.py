"""Finds near-duplicates, and the more loosely related images that should share a split.

No fixed cosine threshold works: two different solar cells can score 0.99, and two exposures of one tile 0.85. So a
pair's distance is compared with the background distance of both images, that to their BACKGROUND_RANK-th neighbour,
in fine detail or in the embeddings. A sketch is an image's small greyscale thumbnail.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, gaussian_filter1d
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from siftlake.arrays import Floats, Ints, Mask, Pixels, normalise_vectors
from siftlake.index.vector_index import Neighbours
from siftlake.parallel import map_in_threads

BACKGROUND_RANK = 8  # this neighbour is assumed to be a similar but different image
DEFAULT_BACKGROUND_DISTANCE = 0.2  # where there are fewer neighbours than that
DETAIL_RATIO = 0.3  # of the background distance; finds copies that are resized, re-encoded or exposed differently
VECTOR_RATIO = 0.15  # of the background distance; finds copies that are cropped, shifted or flipped
MIN_LAYOUT_CORRELATION = 0.6
# These two absolute thresholds together find large sets of copies, whose background neighbours are copies too.
DUPLICATE_DETAIL_SIMILARITY = 0.99
DUPLICATE_VECTOR_SIMILARITY = 0.97
# Either of these makes two images related.
MAX_RELATED_GAP = 2.0
MIN_RELATED_DETAIL_SIMILARITY = 0.65
LOCAL_DIFFERENCE_SIGMA = 0.7  # sketch pixels
MIN_LOCAL_DIFFERENCE = 25  # grey levels
MIN_LOCAL_DIFFERENCE_RATIO = 8  # times the median difference
SAME_IMAGE_GAP = 0.25  # below it, different labels are a conflict
BLOCK_SIZE = 1024  # sketches
CACHE_BLOCK_SIZE = 16  # rows whose gathered neighbours fit in the CPU cache


@dataclass(frozen=True)
class SimilarityLinks:
    """Pairs of rows, the closest first."""

    first: Ints
    second: Ints
    gap: Floats  # the normalised distance: under 1 for near-duplicates, and otherwise the images are only related

    def filter(self, mask: Mask) -> "SimilarityLinks":
        return SimilarityLinks(self.first[mask], self.second[mask], self.gap[mask])

    def get_duplicates(self) -> "SimilarityLinks":
        return self.filter(self.gap < 1)

    def add_related_links(self, links: "SimilarityLinks") -> "SimilarityLinks":
        """Return these links with `links`, which count as the closest of the related images but not as duplicates."""
        first, second = np.concatenate([self.first, links.first]), np.concatenate([self.second, links.second])
        gaps = np.concatenate([self.gap, np.ones_like(links.gap)])
        order = np.argsort(gaps, kind="stable")
        return SimilarityLinks(first[order], second[order], gaps[order])

    def add_group_links(self, groups: Ints) -> "SimilarityLinks":
        """Return these links, preceded by links with a gap of 0 from the first row of each group to its other rows."""
        _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
        other_rows = np.flatnonzero(first_rows[group_indices] != np.arange(len(groups)))
        return SimilarityLinks(
            np.concatenate([first_rows[group_indices[other_rows]], self.first]),
            np.concatenate([other_rows, self.second]),
            np.concatenate([np.zeros(len(other_rows), np.float32), self.gap]),
        )

    def find_components(self, row_count: int) -> Ints:
        """Return the id of each row's connected component, (row_count,)."""
        edges = coo_array((np.ones(len(self.gap), bool), (self.first, self.second)), shape=(row_count, row_count))
        return np.asarray(connected_components(edges, directed=False)[1], dtype=np.int64)


def compute_detail_vectors(sketches: Pixels) -> NDArray[np.int8]:
    """Return high-pass filtered `sketches`, (n, side, side), as vectors that are invariant to exposure and contrast."""
    side = sketches.shape[1]
    narrow_blur, wide_blur = (gaussian_filter1d(np.eye(side, dtype=np.float32), sigma, axis=0) for sigma in (1.0, 1.5))
    output = np.empty((len(sketches), (side - 2) ** 2), np.int8)
    for start in range(0, len(sketches), BLOCK_SIZE):
        grey = sketches[start : start + BLOCK_SIZE].astype(np.float32)
        grey -= grey.mean(axis=(1, 2), keepdims=True)
        detail = grey - narrow_blur @ grey @ narrow_blur.T
        local_contrast = np.sqrt(wide_blur @ (detail * detail) @ wide_blur.T)
        detail = (detail / (local_contrast + 1))[:, 1:-1, 1:-1].reshape(len(grey), -1)
        detail -= detail.mean(axis=1, keepdims=True)
        output[start : start + BLOCK_SIZE] = (
            detail * (127 / (np.abs(detail).max(axis=1, keepdims=True) + 1e-9))
        ).round()
    return output


def orient_sketches(sketches: Pixels) -> Pixels:
    """Flip and transpose each of `sketches` so that mirrored and rotated copies get the same orientation.

    The centre of brightness ends up below and to the right of the middle, and further down than right.
    """
    positions = np.linspace(-1, 1, sketches.shape[1], dtype=np.float32)
    y, x = ((sketches.sum(axis=axis, dtype=np.float32) @ positions)[:, None, None] for axis in (2, 1))
    sketches = np.where(y < 0, sketches[:, ::-1], sketches)
    sketches = np.where(x < 0, sketches[:, :, ::-1], sketches)
    return np.where(np.abs(x) > np.abs(y), sketches.mT, sketches)


def compute_detail_similarity(graph: Neighbours, detail_vectors: NDArray[np.int8]) -> Floats:
    """Return the cosine similarity of `detail_vectors` along each edge of `graph`, (n, k); -1 for a missing edge."""
    similarity = np.empty(graph.rows.shape, np.float32)
    norms = np.empty(len(detail_vectors), np.float32)

    def compute_dot_products(start: int) -> None:
        block = slice(start, start + CACHE_BLOCK_SIZE)
        vectors = detail_vectors[block].astype(np.float32)
        similarity[block] = (detail_vectors[graph.rows[block]].astype(np.float32) @ vectors[..., None])[..., 0]
        norms[block] = np.sqrt(np.einsum("nd,nd->n", vectors, vectors)) + 1e-9

    deque(map_in_threads(compute_dot_products, range(0, len(detail_vectors), CACHE_BLOCK_SIZE), chunk_size=64), 0)
    similarity /= norms[:, None]
    similarity /= norms[graph.rows]
    similarity[graph.rows < 0] = -1
    return similarity


def find_links(graph: Neighbours, sketches: Pixels, detail_similarity: Floats) -> SimilarityLinks:
    """Return the edges of `graph`, whose rows are distinct images, that join near-duplicates or related images.

    `sketches` is (n, side, side), and `detail_similarity` is the result of `compute_detail_similarity`.
    """
    gap = _compute_distance_ratios(detail_similarity, graph.rows) / DETAIL_RATIO
    is_duplicate = (detail_similarity >= DUPLICATE_DETAIL_SIMILARITY) & (
        graph.similarity >= DUPLICATE_VECTOR_SIMILARITY
    )
    gap[is_duplicate] = np.minimum(gap[is_duplicate], 0.99)
    gap += _evaluate_edges(_has_local_difference, gap < 1, graph, sketches)
    vector_gap = _compute_distance_ratios(graph.similarity, graph.rows) / VECTOR_RATIO
    uses_vector_gap = _evaluate_edges(_has_same_layout, vector_gap < np.minimum(gap, MAX_RELATED_GAP), graph, sketches)
    gap = np.where(uses_vector_gap, vector_gap, gap)
    is_related = (gap < MAX_RELATED_GAP) | (detail_similarity >= MIN_RELATED_DETAIL_SIMILARITY)
    rows, ranks = np.nonzero(is_related & (graph.rows >= 0))
    pairs = np.sort(np.column_stack([rows, graph.rows[rows, ranks]]), axis=1)
    pairs, edge_indices = np.unique(pairs, axis=0, return_index=True)
    pair_gaps = gap[rows, ranks][edge_indices]
    order = np.argsort(pair_gaps, kind="stable")
    return SimilarityLinks(pairs[order, 0], pairs[order, 1], pair_gaps[order])


def _evaluate_edges(
    predicate: Callable[[Pixels, Pixels], Mask], edge_mask: Mask, graph: Neighbours, sketches: Pixels
) -> Mask:
    """Return `predicate` of the two sketches for each edge in `edge_mask`, (n, k), and False for the other edges."""
    results = np.zeros_like(edge_mask)
    edges = np.argwhere(edge_mask)
    for start in range(0, len(edges), BLOCK_SIZE):
        rows, ranks = edges[start : start + BLOCK_SIZE].T
        results[rows, ranks] = predicate(sketches[rows], sketches[graph.rows[rows, ranks]])
    return results


def _has_same_layout(first: Pixels, second: Pixels) -> Mask:
    """Return whether the 8x8 brightness maps correlate, up to a flip or a rotation by a multiple of 90 degrees.

    Close vectors alone prove nothing: an encoder may map a whole small class to one point.
    """
    first_layout, second_layout = _compute_layout(first), _compute_layout(second)
    correlations = [
        (first_layout * np.rot90(layout, quarter_turns, axes=(1, 2))).sum(axis=(1, 2))
        for layout in (second_layout, second_layout[:, ::-1])
        for quarter_turns in range(4)
    ]
    return np.asarray(np.max(correlations, axis=0) >= MIN_LAYOUT_CORRELATION)


def _compute_layout(sketches: Pixels) -> Floats:
    cell_size = sketches.shape[1] // 8
    means = sketches.reshape(-1, 8, cell_size, 8, cell_size).mean(axis=(2, 4)).reshape(-1, 64)
    return normalise_vectors(means - means.mean(axis=1, keepdims=True)).reshape(-1, 8, 8)


def _has_local_difference(first: Pixels, second: Pixels) -> Mask:
    """Return whether, with exposure normalised, one region differs far more than the rest, as a defect does."""
    centred = [grey - grey.mean(axis=(1, 2), keepdims=True, dtype=np.float32) for grey in (first, second)]
    stds = [grey.std(axis=(1, 2), keepdims=True) + 1e-3 for grey in centred]
    difference = (centred[0] / stds[0] - centred[1] / stds[1]) * np.minimum(*stds)
    difference = np.abs(gaussian_filter(difference, LOCAL_DIFFERENCE_SIGMA, axes=(1, 2))[:, 1:-1, 1:-1])
    threshold = np.maximum(MIN_LOCAL_DIFFERENCE, MIN_LOCAL_DIFFERENCE_RATIO * np.median(difference, axis=(1, 2)))
    return np.asarray(difference.max(axis=(1, 2)) > threshold)


def _compute_distance_ratios(similarity: Floats, neighbours: Ints) -> Floats:
    """Return each edge's distance divided by the smaller background distance of its two images."""
    distance = np.maximum(1 - similarity, 0)
    if distance.shape[1] < BACKGROUND_RANK:
        return np.asarray(distance / DEFAULT_BACKGROUND_DISTANCE)
    background = np.sort(distance, axis=1)[:, BACKGROUND_RANK - 1]
    return np.asarray((distance + 1e-5) / (np.minimum(background[:, None], background[neighbours]) + 1e-5))
