"""One pass over a data set's targets: how frequent each class is, where its objects are, and how to rebalance it."""

from typing import NamedTuple

import numpy as np

from siftlake.arrays import Floats
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.tasks import TASK_ALGORITHMS

ANCHOR_COUNT = 32  # per image
MAX_REPEAT_FACTOR = 8


class TargetStatistics(NamedTuple):
    class_frequencies: Floats  # (classes,): the distribution over labels, pixels or boxes, after the repetition
    anchors: Floats  # (images, ANCHOR_COUNT, 2): the y and x of objects, or NaN. An image's classes are equally likely.
    repeat_factors: Floats  # (images,): how often to sample each image, with a minimum of 1


def compute_target_statistics(dataset: ResizedImageDataset) -> TargetStatistics:
    """Images are repeated by the inverse square root of their rarest class's frequency (arXiv 1908.03195).

    Synthetic images are neither counted nor repeated, which weights them below the real images of a rare class.
    """
    locate_targets = TASK_ALGORITHMS[dataset.config.task].locate_targets
    image_count, class_count = len(dataset.images), len(dataset.config.classes)
    rng = np.random.default_rng(0)
    anchors = np.full((image_count, ANCHOR_COUNT, 2), np.nan, np.float32)
    occurrences = []  # rows of image index, class index and count
    for image_index in range(image_count):
        class_indices, points = locate_targets(dataset.targets[image_index])
        classes, inverse, counts = np.unique(class_indices, return_inverse=True, return_counts=True)
        occurrences.append(np.column_stack([np.full(len(classes), image_index), classes, counts]))
        if len(points):
            anchors[image_index] = rng.choice(points, ANCHOR_COUNT, p=1 / (counts[inverse] * len(classes)))
    image_indices, classes, counts = np.concatenate(occurrences).astype(np.int64).T
    is_real = np.full(len(classes), True) if dataset.is_synthetic is None else ~dataset.is_synthetic[image_indices]
    image_counts = np.bincount(classes[is_real], minlength=class_count)
    repeat_factors = np.ones(image_count, np.float32)
    class_factors = np.sqrt(image_counts.max() / image_counts[classes[is_real]]).clip(max=MAX_REPEAT_FACTOR)
    np.maximum.at(repeat_factors, image_indices[is_real], class_factors.round())
    class_counts = 1 + np.bincount(classes, counts * repeat_factors[image_indices], class_count)
    return TargetStatistics((class_counts / class_counts.sum()).astype(np.float32), anchors, repeat_factors)
