"""Random boxes that resemble a data set's own, and simulated annotation errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from siftlake.arrays import Floats, Ints
from siftlake.curation.objects.box_geometry import (
    apply_offsets,
    compute_overlaps,
    compute_paired_iou,
    create_boxes,
    get_sizes,
)
from siftlake.curation.objects.schema import AnnotatedImage

SIMULATED_KINDS = ("misplaced_box", "spurious_box", "wrong_class")
MIN_LOG_SIZE_DEVIATION = 0.15
SHIFT_RANGE = 0.25, 0.9  # as a fraction of the box's size
RESIZED_FRACTION = 0.3  # of the misplaced boxes; the others are only shifted
MAX_MISPLACED_IOU = 0.55  # with the original; above it the box is imprecise, not wrong
MAX_SPURIOUS_IOU = 0.3  # with any annotated box


class QueryBoxes(NamedTuple):
    """Boxes to judge within an annotation."""

    boxes_xyxy: Floats
    labels: Ints
    replaced_indices: Ints  # the row of the annotation that each stands for, or -1 if it is added
    kinds: Ints  # 0 for an annotated box, else 1 + the error's index in SIMULATED_KINDS


@dataclass(frozen=True)
class BoxStatistics:
    """The sizes and classes of a data set's boxes, without crowd boxes. There must be at least one."""

    sizes: Floats  # (n, 2)
    labels: Ints
    class_counts: Ints
    mean_log_sizes: Floats  # (classes, 2)
    log_size_deviations: Floats  # (classes, 2)
    max_per_image: int

    @classmethod
    def from_images(cls, images: Sequence[AnnotatedImage], class_count: int) -> "BoxStatistics":
        targets = [image.target[image.target[:, 5] == 0] for image in images]
        boxes = np.concatenate(targets)
        sizes, labels = get_sizes(boxes), boxes[:, 4].astype(np.int64)
        class_counts = np.bincount(labels, minlength=class_count)

        def average_by_class(values: Floats) -> Floats:
            sums = np.column_stack([np.bincount(labels, column, class_count) for column in values.T])
            return np.asarray(sums / class_counts.clip(1)[:, None], np.float32)

        means = average_by_class(np.log(sizes))
        deviations = np.sqrt(average_by_class((np.log(sizes) - means[labels]) ** 2)).clip(MIN_LOG_SIZE_DEVIATION)
        return cls(sizes, labels, class_counts, means, deviations, max(map(len, targets)))

    def sample_boxes(self, count: int, rng: np.random.Generator) -> tuple[Floats, Ints]:
        """Return boxes at uniform positions, and their classes. A third have a size that is unusual for the class."""
        indices = rng.integers(len(self.labels), size=count)
        deviations = np.where(rng.random((count, 1)) < 1 / 3, 0.6, 0.1)
        sizes = np.minimum(self.sizes[indices] * np.exp(deviations * rng.standard_normal((count, 2))), 1)
        return create_boxes(sizes / 2 + rng.random((count, 2)) * (1 - sizes), sizes), self.labels[indices]


def simulate_box_errors(
    target: Floats, statistics: BoxStatistics, errors_per_box: float, spurious_count: int, rng: np.random.Generator
) -> QueryBoxes:
    """Return errors of each of SIMULATED_KINDS for one image's `target`. Each is independent of the others."""
    object_indices = np.flatnonzero(target[:, 5] == 0)
    indices = np.repeat(object_indices, rng.poisson(errors_per_box, len(object_indices)))
    originals, labels = target[indices, :4], target[indices, 4].astype(np.int64)

    angles = rng.uniform(0, 2 * np.pi, len(indices))
    shifts = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(*SHIFT_RANGE, (len(indices), 1))
    is_resized = rng.random((len(indices), 1)) < RESIZED_FRACTION
    log_scales = is_resized * rng.normal(0, 0.6, (len(indices), 2))
    moved = apply_offsets(originals, np.hstack([shifts * np.where(is_resized, 0.4, 1), log_scales]))
    is_misplaced = compute_paired_iou(originals, moved) < MAX_MISPLACED_IOU

    added, added_labels = statistics.sample_boxes(spurious_count, rng)
    is_spurious = compute_overlaps(added, target)[0].max(axis=1, initial=0) < MAX_SPURIOUS_IOU

    present_classes = np.flatnonzero(statistics.class_counts)
    class_steps = rng.integers(1, max(2, len(present_classes)), len(indices))
    other_labels = present_classes[(np.searchsorted(present_classes, labels) + class_steps) % len(present_classes)]

    errors = [
        (moved, labels, indices, is_misplaced),
        (added, added_labels, np.full(spurious_count, -1), is_spurious),
        (originals, other_labels, indices, other_labels != labels),
    ]
    parts = [
        (*(array[is_valid] for array in arrays), np.full(is_valid.sum(), kind))
        for kind, (*arrays, is_valid) in enumerate(errors, 1)
    ]
    return QueryBoxes(*map(np.concatenate, zip(*parts, strict=True)))
