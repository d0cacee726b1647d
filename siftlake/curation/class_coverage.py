"""Moves whole groups between splits, so that no split lacks a class that has enough samples."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import csr_array

from siftlake.arrays import Ints, Mask

SPLIT_NAMES = ("train", "val", "test")  # a split's code is its index here
TRAIN = 0


def cover_classes(
    counts: csr_array,
    other_counts: csr_array,
    splits: Ints,
    fractions: Mapping[int, float],
    is_movable: Mapping[int, Mask],
    seed: int,
) -> Ints:
    """Return the new split code of each group. `counts` is (groups, classes), in samples.

    `fractions` and `is_movable` are keyed by the destination's code. A split that lacks a class gets its fraction of
    that class, if that exceeds half a sample. No move takes a class's last sample from val or test, or leaves train
    with under half of a class.

    `other_counts` is like `counts`, for the classes of the other label sets. They cause no move, and no move takes
    their last sample from train.
    """
    splits = splits.copy()
    by_class = counts.tocsc()
    rng = np.random.default_rng(seed)
    totals = np.stack([counts[splits == code].sum(axis=0) for code in range(len(SPLIT_NAMES))])
    other_train_totals = other_counts[splits == TRAIN].sum(axis=0)
    class_sizes, group_sizes = totals.sum(axis=0), counts.sum(axis=1)
    for destination, fraction in fractions.items():
        targets = fraction * class_sizes
        for label in np.flatnonzero((totals[destination] == 0) & (targets > 0.5)).tolist():
            groups = rng.permutation(by_class.indices[by_class.indptr[label] : by_class.indptr[label + 1]])
            groups = groups[is_movable[destination][groups] & (splits[groups] != destination)]
            is_oversized = group_sizes[groups] > max(1, targets[label])
            for group in groups[np.lexsort((is_oversized, splits[groups]))].tolist():
                labels, moved_counts = _get_row(counts, group)
                source = splits[group]
                current_count = totals[destination, label]
                if current_count and current_count + moved_counts[labels == label][0] / 2 >= targets[label]:
                    break
                min_remaining = class_sizes[labels] / 2 if source == TRAIN else int(destination != TRAIN)
                if (totals[source, labels] - moved_counts < min_remaining).any():
                    continue
                other_labels, other_moved_counts = _get_row(other_counts, group)
                if source == TRAIN:
                    if (other_train_totals[other_labels] <= other_moved_counts).any():
                        continue
                    other_train_totals[other_labels] -= other_moved_counts
                elif destination == TRAIN:
                    other_train_totals[other_labels] += other_moved_counts
                totals[source, labels] -= moved_counts
                totals[destination, labels] += moved_counts
                splits[group] = destination
    return splits


def _get_row(matrix: csr_array, row: int) -> tuple[Ints, Ints]:
    """Return the column indices and the values of the nonzero entries in `row`."""
    entries = slice(matrix.indptr[row], matrix.indptr[row + 1])
    return matrix.indices[entries], matrix.data[entries]
