"""Region proposals by agglomerative merging of superpixels."""

import cv2
import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from siftlake.arrays import Floats, Ints, Pixels, normalise_vectors

SUPERPIXEL_COUNT = 600  # approximate, per image
COLOUR_SCALE = 240  # the Lab distance that is equivalent to a cosine distance of 1


def compute_superpixels(rgb: Pixels) -> Ints:
    """Return the (height, width) superpixel index of each pixel, from a watershed with a regular grid of markers."""
    step = max(2, round(np.sqrt(rgb.shape[0] * rgb.shape[1] / SUPERPIXEL_COUNT)))
    padded = np.pad(cv2.GaussianBlur(rgb, (3, 3), 0), ((1, 1), (1, 1), (0, 0)), mode="edge")
    markers = np.zeros(padded.shape[:2], np.int32)
    grid = markers[1 + step // 2 : -1 : step, 1 + step // 2 : -1 : step]
    grid[:] = np.arange(1, grid.size + 1).reshape(grid.shape)
    basins = cv2.watershed(padded, markers)[1:-1, 1:-1].astype(np.float32)
    while (is_boundary := basins < 1).any():  # assign boundary pixels to an adjacent basin
        basins[is_boundary] = cv2.dilate(basins, np.ones((3, 3), np.uint8))[is_boundary]
    return np.unique(basins, return_inverse=True)[1].reshape(basins.shape)


def build_region_hierarchy(
    superpixels: Ints, rgb: Pixels, features: Floats, thresholds: tuple[float, ...]
) -> list[Ints]:
    """Return the region index of each superpixel at each of the ascending `thresholds`.

    `features` is (superpixels, dim). Adjacent regions merge, mutual nearest neighbours first, until no pair is closer
    than the threshold.
    """
    edges = _find_adjacent_pairs(superpixels, len(features))
    areas = np.bincount(superpixels.ravel())
    lab = cv2.cvtColor(rgb, cv2.COLOR_RGB2LAB).reshape(-1, 3)
    colour_sums = np.column_stack([np.bincount(superpixels.ravel(), channel) for channel in lab.T]) / COLOUR_SCALE
    region_sums = np.column_stack([areas, colour_sums, normalise_vectors(features) * areas[:, None]]).astype(np.float32)
    region_indices = np.arange(len(features))
    levels = []
    for threshold in thresholds:
        while (new_indices := _merge_nearest_regions(edges, region_sums, threshold)) is not None:
            region_sums = build_membership_matrix(new_indices) @ region_sums
            region_indices = new_indices[region_indices]
            edges = new_indices[edges]
            edges = edges[:, edges[0] != edges[1]]
        levels.append(region_indices)
    return levels


def build_membership_matrix(region_indices: Ints) -> csr_array:
    """Return the sparse (regions, members) indicator matrix of `region_indices`, which has one entry per member."""
    member_count = len(region_indices)
    return coo_array((np.ones(member_count, np.float32), (region_indices, np.arange(member_count)))).tocsr()


def _find_adjacent_pairs(superpixels: Ints, superpixel_count: int) -> Ints:
    """Return the (2, pairs) indices of the distinct pairs of superpixels that touch."""
    vertical_pairs = [superpixels[:-1].ravel(), superpixels[1:].ravel()]
    horizontal_pairs = [superpixels[:, :-1].ravel(), superpixels[:, 1:].ravel()]
    pairs = np.concatenate([vertical_pairs, horizontal_pairs], axis=1)
    pairs = np.sort(pairs[:, pairs[0] != pairs[1]], axis=0)
    return np.array(np.divmod(np.unique(pairs[0] * superpixel_count + pairs[1]), superpixel_count))


def _merge_nearest_regions(edges: Ints, region_sums: Floats, threshold: float) -> Ints | None:
    """Return each region's new index after one round of merging, or None if no pair is closer than `threshold`.

    The columns of `region_sums` are the area, three colour sums and the feature sums.
    """
    colours = region_sums[:, 1:4] / region_sums[:, :1]
    features = normalise_vectors(region_sums[:, 4:])
    first, second = edges
    distances = 1 - np.einsum("nd,nd->n", features[first], features[second])
    distances += np.linalg.norm(colours[first] - colours[second], axis=1)
    min_distances = np.full(len(region_sums), np.inf)
    np.minimum.at(min_distances, edges.ravel(), np.tile(distances, 2))
    is_merged = (distances <= min_distances[edges].min(axis=0)) & (distances < threshold)
    if not is_merged.any():
        return None
    graph = coo_array((np.ones(is_merged.sum()), tuple(edges[:, is_merged])), shape=(len(region_sums),) * 2)
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)
