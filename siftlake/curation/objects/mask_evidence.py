"""Describes how a mask agrees with a segmenter, as features for `error_scores`.

There are two sorts of candidate: the mask's own connected regions, which may have the wrong class, and the connected
areas in which the segmenter predicts one other class, which may be a wrong boundary or a missing region.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from siftlake.arrays import Floats, Ints, Mask, Pixels

MIN_CANDIDATE_PIXELS = 12

type ClassMap = NDArray[np.integer[Any]]  # (side, side) class indices


class MaskCandidates(NamedTuple):
    component_map: ClassMap  # (side, side)
    components: Ints  # each candidate's value in `component_map`
    labels: Ints  # the class that most of it is annotated as
    suggested_labels: Ints
    features: Floats

    def get_pixels(self, row: int) -> Mask:
        return np.asarray(self.component_map == self.components[row])


def label_components(values: ClassMap) -> ClassMap:
    """Number the 4-connected areas of equal `values` from 0, in one pass for all values.

    The pixels are the nodes of a grid with twice the resolution, in which the links between equal neighbours are set.
    """
    height, width = values.shape
    grid = np.zeros((2 * height - 1, 2 * width - 1), np.uint8)
    grid[::2, ::2] = 1
    grid[1::2, ::2] = values[1:] == values[:-1]
    grid[::2, 1::2] = values[:, 1:] == values[:, :-1]
    return np.asarray(cv2.connectedComponents(grid, connectivity=4)[1][::2, ::2] - 1)


class MaskComparison:
    """Compares any masks of one image with its class `probabilities`, (side, side, classes)."""

    def __init__(self, probabilities: Floats, rgb: Pixels | None) -> None:
        height, width, self._class_count = probabilities.shape
        self._probabilities = probabilities.reshape(-1, self._class_count)
        self._predicted = probabilities.argmax(axis=2)
        self._heights = np.repeat(np.linspace(0, 1, height), width)
        indices = np.arange(height * width).reshape(height, width)
        # Each pair of adjacent pixels.
        self._first = np.concatenate([indices[1:].ravel(), indices[:, 1:].ravel()])
        self._second = np.concatenate([indices[:-1].ravel(), indices[:, :-1].ravel()])
        self._gradients = np.zeros(height * width, np.float32)
        if rgb is not None:
            pixels = cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)
            contrast = cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
            log_contrast = np.log(contrast.reshape(-1, 3) @ np.ones(3, np.float32) + 8)
            self._gradients = log_contrast - log_contrast.mean()

    def find_regions(self, mask: ClassMap) -> MaskCandidates:
        """Return the connected regions of `mask`."""
        return self._describe_components(mask, label_components(mask), is_region=True)

    def find_disagreements(self, mask: ClassMap) -> MaskCandidates:
        """Return the connected areas in which one class is predicted and `mask` has others."""
        component_map = label_components(np.where(self._predicted == mask, -1, self._predicted))
        return self._describe_components(mask, component_map, is_region=False)

    def _describe_components(self, mask: ClassMap, component_map: ClassMap, is_region: bool) -> MaskCandidates:
        classes, indices, class_count = mask.ravel(), component_map.ravel().astype(np.int64), self._class_count
        areas = np.bincount(indices)
        is_disputed = classes != self._predicted.ravel()
        disputed_areas = np.bincount(indices, is_disputed)
        components = np.flatnonzero((areas >= MIN_CANDIDATE_PIXELS) & (is_region | (disputed_areas > 0)))
        count = len(components)
        row_by_component = np.full(len(areas), count)  # the other components share one extra row
        row_by_component[components] = np.arange(count)
        rows, areas, disputed_areas = row_by_component[indices], areas[components], disputed_areas[components]

        def average_pixels(values: NDArray[Any]) -> Floats:
            return np.asarray(np.bincount(rows, values, count + 1)[:count] / areas)

        membership = csc_array((np.ones(len(rows), np.float32), rows, np.arange(len(rows) + 1)), (count + 1, len(rows)))
        mean_probabilities = (membership @ self._probabilities)[:count] / areas[:, None]
        pair_counts = np.bincount(rows * class_count + classes, None, (count + 1) * class_count)
        class_areas = pair_counts.reshape(-1, class_count)
        labels = class_areas[:count].argmax(axis=1)
        is_label = labels[:, None] == np.arange(class_count)
        suggested_labels = np.where(class_areas[:count] > 0, -1, mean_probabilities).argmax(axis=1)
        is_suggested = suggested_labels[:, None] == np.arange(class_count)
        own_probabilities = self._probabilities[np.arange(len(classes)), classes]
        image_areas = class_areas.sum(axis=0)
        features = [
            np.log(areas),
            np.log(average_pixels(own_probabilities) + 2e-3),
            average_pixels(np.log(own_probabilities + 2e-3)),
            np.log(1.002 - mean_probabilities[is_suggested]),
            3 * disputed_areas / areas,
            3 * average_pixels(self._heights),
            3 * average_pixels(self._gradients),
            np.log((is_disputed.sum() - disputed_areas + 20) / len(classes)),
            np.log(image_areas[labels] / areas),
            np.log(image_areas[suggested_labels] / areas + 0.05),
            3 * class_areas[:count][is_label] / areas,
            *self._describe_boundaries(classes, rows, suggested_labels, areas),
            is_label,
            is_suggested,
        ]
        return MaskCandidates(
            component_map, components, labels, suggested_labels, np.column_stack(features).astype(np.float32)
        )

    def _describe_boundaries(self, classes: ClassMap, rows: Ints, suggested_labels: Ints, areas: Ints) -> list[Floats]:
        """Return each candidate's thickness, and the length and contrast of its boundary with its suggested class.

        A boundary that was drawn in the wrong place has no contrast, and the candidate's remaining boundary has.
        """
        count = len(areas)
        is_boundary = rows[self._first] != rows[self._second]
        first, second = self._first[is_boundary], self._second[is_boundary]
        inside, outside = np.concatenate([first, second]), np.concatenate([second, first])
        is_shared = classes[outside] == np.append(suggested_labels, -1)[rows[inside]]
        bins = 2 * rows[inside] + is_shared
        lengths = np.bincount(bins, None, 2 * count + 2).reshape(-1, 2)[:count]
        contrast_sums = np.bincount(bins, self._gradients[inside] + self._gradients[outside], 2 * count + 2)
        contrasts = contrast_sums.reshape(-1, 2)[:count] / (lengths + 3)
        perimeters = lengths.sum(axis=1) + 1
        return [np.log(areas / perimeters), 3 * lengths[:, 1] / perimeters, np.log1p(lengths[:, 1]), contrasts]
