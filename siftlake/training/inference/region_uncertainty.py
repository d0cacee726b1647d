"""The location and uncertainty of each object or region in a prediction, for region-level active learning."""

from typing import NamedTuple

import numpy as np

from siftlake.training.runtime import Array, Prediction, Size

MAX_REGIONS_PER_TILE = 24
MIN_OBJECT_CONFIDENCE = 0.1  # a box below it is treated as background
REGION_GRID_SIDE = 3  # a mask region is the pixels of one class in one cell of this grid
MIN_REGION_AREA = 0.002  # as a fraction of a tile


class RegionLocations(NamedTuple):
    class_indices: Array
    uncertainties: Array  # from 0 to 1
    cell_weights: Array  # (n, height, width): proportional to each region's area in each cell of a feature map


def compute_binary_uncertainty(confidences: Array) -> Array:
    """Return the uncertainty of binary `confidences`: 1 at a confidence of 0.5, and 0 at 0 and 1."""
    return np.asarray(4 * confidences * (1 - confidences))


def compute_tag_uncertainty(probabilities: Array) -> Array:
    """Return the probability that any tag of (..., tags) `probabilities` is not in its more probable state."""
    return np.asarray(1 - np.maximum(probabilities, 1 - probabilities).prod(axis=-1))


def locate_objects(prediction: Prediction, tile_size: Size, map_size: Size) -> RegionLocations:
    """Locate the most uncertain boxes of a tile's `prediction` on a feature map of `map_size`."""
    prediction = prediction.filter_by_confidence(MIN_OBJECT_CONFIDENCE)
    uncertainties = compute_binary_uncertainty(prediction.confidences)
    selected = np.argsort(-uncertainties, kind="stable")[:MAX_REGIONS_PER_TILE]
    xyxy = np.asarray(prediction.boxes)[selected] * np.tile(np.divide(map_size, tile_size)[::-1], 2)
    column_overlaps = _compute_cell_overlaps(xyxy[:, 0], xyxy[:, 2], map_size[1])
    row_overlaps = _compute_cell_overlaps(xyxy[:, 1], xyxy[:, 3], map_size[0])
    cell_weights = row_overlaps[:, :, None] * column_overlaps[:, None, :]
    return RegionLocations(prediction.labels[selected], uncertainties[selected], cell_weights)


def locate_mask_regions(prediction: Prediction, tile_size: Size, map_size: Size) -> RegionLocations:
    """Locate the largest and most uncertain mask regions of a tile's `prediction` on a feature map of `map_size`."""
    grid_cell_count = REGION_GRID_SIDE**2
    grid_cells = _assign_pixels_to_cells(tile_size, (REGION_GRID_SIDE, REGION_GRID_SIDE))
    pixel_keys = prediction.labels.ravel() * np.int64(grid_cell_count) + grid_cells
    region_keys, pixel_regions = np.unique(pixel_keys, return_inverse=True)
    areas = np.bincount(pixel_regions)
    uncertainties = np.minimum(2 * np.bincount(pixel_regions, 1 - prediction.confidences.ravel()) / areas, 1)
    candidates = np.flatnonzero(areas >= MIN_REGION_AREA * len(pixel_regions))
    priorities = uncertainties[candidates] * np.sqrt(areas[candidates])
    selected = candidates[np.argsort(-priorities, kind="stable")[:MAX_REGIONS_PER_TILE]]
    map_cell_count = map_size[0] * map_size[1]
    pair_indices = pixel_regions * map_cell_count + _assign_pixels_to_cells(tile_size, map_size)
    pixel_counts = np.bincount(pair_indices, minlength=len(region_keys) * map_cell_count).reshape(-1, *map_size)
    return RegionLocations(region_keys[selected] // grid_cell_count, uncertainties[selected], pixel_counts[selected])


def _compute_cell_overlaps(starts: Array, ends: Array, cell_count: int) -> Array:
    """Return (n, cell_count): the length of each interval that lies in each unit cell."""
    cells = np.arange(cell_count)
    return np.asarray((ends[:, None] - cells).clip(0, 1) - (starts[:, None] - cells).clip(0, 1))


def _assign_pixels_to_cells(tile_size: Size, grid_size: Size) -> Array:
    """Return the row-major index of the grid cell of each pixel, flattened."""
    y, x = np.ogrid[: tile_size[0], : tile_size[1]]
    return np.asarray(y * grid_size[0] // tile_size[0] * grid_size[1] + x * grid_size[1] // tile_size[1]).ravel()
