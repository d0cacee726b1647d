"""A light segmenter on frozen feature maps, with one model for each fold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Floats
from siftlake.curation.objects.image_features import SUBCELL_COUNT, CellProjection, ImageFeatures
from siftlake.curation.objects.perceptron import (
    FoldPerceptrons,
    Schedule,
    TrainingRows,
    compute_softmax,
    fit_perceptrons,
)
from siftlake.curation.objects.schema import AnnotatedImage
from siftlake.parallel import map_in_threads

SCHEDULE = Schedule(96, epochs=3, min_steps=150, max_steps=1200, learning_rate=0.006, weight_decay=0.2)
ROW_COUNT = 100_000
MAX_TARGET_VALUES = 50_000_000  # limits the rows if there are many classes
MAX_RESIZED_CHANNELS = 128  # OpenCV's limit


@dataclass(frozen=True)
class MaskHead:
    """Each cell predicts the classes of its SUBCELL_COUNT x SUBCELL_COUNT subcells."""

    projection: CellProjection
    models: FoldPerceptrons

    @classmethod
    def fit(cls, images: Sequence[AnnotatedImage], class_count: int, model_count: int, seed: int) -> "MaskHead":
        """Train `model_count` heads, each on the `images` of the other folds. Rare classes are sampled more often."""
        projection = CellProjection.fit(images)
        pixel_counts = sum(np.bincount(image.target[image.target >= 0], minlength=class_count) for image in images)
        class_weights = np.asarray((pixel_counts + 1.0) ** -0.5, np.float32)
        row_count = math.ceil(min(ROW_COUNT, MAX_TARGET_VALUES / (class_count * SUBCELL_COUNT**2)) / len(images))

        def build_rows(index: int) -> TrainingRows:
            image, rng = images[index], np.random.default_rng([seed, index])
            features = ImageFeatures(image, projection)
            fractions = _compute_class_fractions(image.target, features.grid_shape, class_count)
            sampling_weights = fractions.sum(axis=1) @ class_weights + 1e-12
            indices = np.argsort(rng.exponential(size=len(sampling_weights)) / sampling_weights)[:row_count]
            return TrainingRows.for_classes(
                features.compute_cell_features()[indices].astype(np.float16),
                fractions[indices].astype(np.float16),
                np.full(len(indices), image.fold),
            )

        rows = TrainingRows.concatenate(map_in_threads(build_rows, range(len(images)), chunk_size=8))
        return cls(projection, fit_perceptrons(rows, model_count, SCHEDULE, seed))

    def predict(self, image: AnnotatedImage) -> Floats:
        """Return class probabilities at the size of `image.target`, (side, side, classes), without using its values."""
        features = ImageFeatures(image, self.projection)
        probabilities = compute_softmax(self.models.predict(features.compute_cell_features(), image.fold)[0])
        row_count, column_count = features.grid_shape
        subcells = probabilities.reshape(row_count, column_count, SUBCELL_COUNT, SUBCELL_COUNT, -1).swapaxes(1, 2)
        subcells = subcells.reshape(row_count * SUBCELL_COUNT, column_count * SUBCELL_COUNT, -1)
        return _resize_channels(subcells, image.target.shape)


def convert_to_probabilities(mask: NDArray[np.int16], class_count: int) -> Floats:
    """Return soft class probabilities for a predicted `mask`, whose boundaries are uncertain. -1 is any class."""
    distributions = np.vstack([np.eye(class_count), np.full(class_count, 1 / class_count)]).astype(np.float32)
    return _resize_channels(distributions[mask[1::2, 1::2]], mask.shape)


def _resize_channels(values: Floats, shape: tuple[int, ...]) -> Floats:
    chunks = np.array_split(values, math.ceil(values.shape[2] / MAX_RESIZED_CHANNELS), axis=2)
    return np.dstack([cv2.resize(np.ascontiguousarray(chunk), shape[::-1]) for chunk in chunks])


def _compute_class_fractions(mask: NDArray[np.int16], grid_shape: tuple[int, int], class_count: int) -> Floats:
    """Return the fraction of each subcell that each class covers, (cells, subcells, classes)."""
    row_count, column_count = grid_shape
    ys, xs = (
        ((np.arange(side) + 0.5) * count * SUBCELL_COUNT / side).astype(np.int64)
        for side, count in zip(mask.shape, grid_shape, strict=True)
    )
    subcell_count = row_count * column_count * SUBCELL_COUNT**2
    subcell_indices = ys[:, None] * column_count * SUBCELL_COUNT + xs
    pair_counts = np.bincount(
        (subcell_indices * (class_count + 1) + mask + 1).ravel(), None, subcell_count * (class_count + 1)
    )
    counts: NDArray[Any] = pair_counts.reshape(row_count, SUBCELL_COUNT, column_count, SUBCELL_COUNT, -1).swapaxes(1, 2)
    counts = counts.reshape(row_count * column_count, SUBCELL_COUNT**2, -1).astype(np.float32)
    return np.asarray(counts[..., 1:] / np.maximum(counts.sum(axis=2, keepdims=True), 1))
