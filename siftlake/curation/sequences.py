"""Detects file sequences that are frames of a recording, and cuts them into contiguous blocks."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Floats, Ints, Mask
from siftlake.curation.duplicates import SimilarityLinks

MIN_WIN_RATE = 0.7  # of the comparisons that the adjacent file wins or loses
MIN_POOLED_WIN_RATE = 0.6  # for one sequence, where all sequences together show an order
MIN_WIN_FRACTION = 0.15  # of all comparisons, including those where neither file is a neighbour
MIN_Z_SCORE = 3.0
BLOCKS_PER_CLASS = 10
MIN_UNLABELLED_BLOCK_LIMIT, MAX_BLOCK_SIZE = 16, 64
MANY_SEQUENCES = 30  # from which unlabelled sequences are assigned whole
MIN_RUN_LENGTH = 8  # fewer new frames than this join the earlier frame beside them
MAX_CHAINED_BLOCKS = 2
MAX_CHAIN_FRACTION = 0.1  # of all samples: a larger chain of blocks would fill a holdout split alone
SCENE_CUT_RATIO = 0.1  # of the median continuity


@dataclass(frozen=True)
class FileOrder:
    """One row per file, sorted by sequence and then in natural order."""

    images: Ints  # rows of the neighbour graph
    sequences: Ints  # ascending, from 0
    labels: Ints  # -1 for unlabelled
    is_next_number: Mask  # the name is that of the previous file, with its number incremented
    is_new: Mask


@dataclass(frozen=True)
class FrameBlocks:
    """Each array has one entry per row of a FileOrder."""

    leaders: Ints  # the row whose group each file joins; its own row for a file outside any block
    priorities: Floats  # 0 to 1, and the lowest are held out first; NaN where the assignment is random


def find_frame_blocks(order: FileOrder, neighbours: Ints, seed: int) -> FrameBlocks:
    """Group the new files of ordered sequences into blocks. `neighbours` is (images, k), the nearest first.

    Consecutively numbered files without a measurable order get only priorities, which keeps their held-out files
    contiguous at no cost to the group count.
    """
    row_count = len(order.images)
    rng = np.random.default_rng(seed)
    is_ordered, is_contiguous = _classify_sequences(order, neighbours)
    leaders, priorities = np.arange(row_count), np.full(row_count, np.nan, np.float32)
    continuity = _compute_continuity(order, neighbours) if is_ordered.any() else np.zeros(row_count)
    block_sizes = _compute_block_sizes(order, int(is_ordered.sum()))
    runs = 2 * order.sequences + order.is_new
    for start, stop in pairwise(np.flatnonzero(np.diff(runs, prepend=-1, append=-1)).tolist()):
        sequence = order.sequences[start]
        length = stop - start
        block_size = int(block_sizes[start])
        if not (order.is_new[start] and is_contiguous[sequence]):
            continue
        earlier_rows = [row for row in (start - 1, stop) if 0 <= row < row_count and order.sequences[row] == sequence]
        if is_ordered[sequence] and earlier_rows and length < MIN_RUN_LENGTH:
            leaders[start:stop] = earlier_rows[0]
            continue
        if is_ordered[sequence]:
            leaders[start:stop] = start + _cut_blocks(continuity[start:stop], block_size)
        if length > 2.5 * block_size:
            # A triangle wave puts test at its minima, with val between test and train. With seed 0, a short sequence
            # rises from its start, so that its test frames have only one boundary.
            period = 2 * BLOCKS_PER_CLASS * (block_size + 1)
            if seed or earlier_rows or length >= period:
                wave = np.arange(length) / min(length, period) + rng.random()
            else:
                wave = np.arange(length) / (2 * length)
            priorities[start:stop] = 1 - np.abs(2 * (wave % 1) - 1)
    return FrameBlocks(leaders, priorities)


def dissolve_chained_blocks(leaders: Ints, duplicates: SimilarityLinks) -> Ints:
    """Return `leaders` without the blocks that `duplicates` chain into a group too large to hold out.

    That happens when a sequence is recorded twice. Their files keep their priorities, and so stay contiguous.
    """
    rows = np.arange(len(leaders))
    components = duplicates.add_group_links(leaders).find_components(len(rows))
    largest_blocks = np.zeros(len(rows), np.int64)
    np.maximum.at(largest_blocks, components, np.bincount(leaders)[leaders])
    size_limits = np.clip(MAX_CHAIN_FRACTION * len(rows), largest_blocks, MAX_CHAINED_BLOCKS * largest_blocks)
    is_chained = np.bincount(components)[components] > size_limits[components]
    return np.where(is_chained, rows, leaders)


def _classify_sequences(order: FileOrder, neighbours: Ints) -> tuple[Mask, Mask]:
    """Return per sequence whether it is ordered in embedding space, and whether its held-out files are contiguous.

    Files that are only sorted by class also resemble the next file. But they resemble it no more than the file after
    that, nor more than a distant file with the same label.
    """
    rows, sequences, labels = np.arange(len(order.images)), order.sequences, order.labels

    def count_wins(others: Ints, is_valid: Mask) -> NDArray[np.float64]:
        """Return (3, sequences): how often the next file is nearer than `others`, farther, and compared."""
        other_ranks = _find_ranks(order.images, others, neighbours)
        outcomes = (next_ranks < other_ranks, next_ranks > other_ranks, True)
        return np.stack([np.bincount(sequences, is_valid & has_next & outcome) for outcome in outcomes])

    next_rows, second_rows = (np.minimum(rows + lag, len(rows) - 1) for lag in (1, 2))
    next_ranks = _find_ranks(order.images, next_rows, neighbours)
    has_next = (sequences[next_rows] == sequences) & (order.images[next_rows] != order.images)
    gradient = count_wins(second_rows, (sequences[second_rows] == sequences) & (second_rows != next_rows))
    within_class = count_wins(_find_distant_rows(labels), (labels >= 0) & (labels[next_rows] == labels))
    is_ordered = _is_significant(gradient) | _is_significant(within_class)
    is_sorted_by_class = _compute_z_scores(count_wins(_find_distant_rows(sequences), labels < 0)) >= MIN_Z_SCORE
    is_numbered = np.bincount(sequences, order.is_next_number) >= 0.8 * np.bincount(sequences)
    return is_ordered, is_ordered | (is_numbered & ~is_sorted_by_class)


def _find_ranks(images: Ints, others: Ints, neighbours: Ints) -> Ints:
    """Return the rank of the row `others[i]` among the k neighbours of row i, or k if it is not among them."""
    ranks, other_images = np.full(len(images), neighbours.shape[1]), images[others]
    for rank in range(neighbours.shape[1]):
        ranks[neighbours[images, rank] == other_images] = rank
    return ranks


def _find_distant_rows(keys: Ints) -> Ints:
    """Return for each row the row with the same key that is a fixed fraction of that key's rows later, cyclically."""
    by_key = np.argsort(keys, kind="stable")
    _, starts, counts = np.unique(keys[by_key], return_index=True, return_counts=True)
    start, count = starts.repeat(counts), counts.repeat(counts)
    distant_rows = np.empty(len(keys), np.int64)
    distant_rows[by_key] = by_key[start + (np.arange(len(keys)) - start + np.ceil(0.38 * count).astype(int)) % count]
    return distant_rows


def _compute_z_scores(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the z-scores of the sign test on the result of `count_wins`."""
    return np.asarray((counts[0] - counts[1]) / np.sqrt(np.maximum(counts[0] + counts[1], 1)))


def _is_significant(counts: NDArray[np.float64]) -> Mask:
    def has_win_rate(counts: NDArray[np.float64], min_rate: float) -> Mask:
        return np.asarray(counts[0] > np.maximum(min_rate * (counts[0] + counts[1]), MIN_WIN_FRACTION * counts[2]))

    pooled = counts.sum(axis=1)
    if has_win_rate(pooled, MIN_WIN_RATE) and _compute_z_scores(pooled) >= MIN_Z_SCORE:
        return has_win_rate(counts, MIN_POOLED_WIN_RATE)
    return has_win_rate(counts, MIN_WIN_RATE) & (_compute_z_scores(counts) >= MIN_Z_SCORE)


def _compute_continuity(order: FileOrder, neighbours: Ints) -> NDArray[np.float64]:
    """Return per row the weight of the neighbour pairs that a cut before it separates. Nearer pairs weigh more."""
    rows = np.arange(len(order.images))
    changes = np.zeros(len(rows) + 1)
    row_of_image = np.full(len(neighbours) + 1, -1)
    row_of_image[order.images] = rows
    for rank in range(neighbours.shape[1]):
        others = row_of_image[neighbours[order.images, rank]]
        is_close = (others >= 0) & (np.abs(others - rows) <= MAX_BLOCK_SIZE)
        for ends, sign in ((np.minimum(rows, others), 1), (np.maximum(rows, others), -1)):
            changes += sign * np.bincount(ends[is_close] + 1, minlength=len(changes)) / (rank + 1) ** 2
    return changes.cumsum()[:-1]


def _compute_block_sizes(order: FileOrder, ordered_sequence_count: int) -> Ints:
    """Return per row a tenth of the new files of its class, or of its sequence if that has several or no classes."""
    starts = np.flatnonzero(np.diff(order.sequences, prepend=-1))
    lowest, highest = (reduce.reduceat(order.labels, starts)[order.sequences] for reduce in (np.minimum, np.maximum))
    has_one_class = (lowest == highest) & (lowest >= 0)
    new_count = int(order.is_new.sum())
    class_sizes = np.bincount(order.labels + 1, order.is_new)[order.labels + 1]
    sequence_sizes = np.bincount(order.sequences, order.is_new)[order.sequences]
    # An unlabelled sequence can hold several classes, so its blocks are shorter and its held-out ranges more numerous.
    limit = np.clip(new_count // 100, MIN_UNLABELLED_BLOCK_LIMIT, MAX_BLOCK_SIZE)
    pool_sizes = new_count if ordered_sequence_count >= MANY_SEQUENCES else sequence_sizes
    unlabelled_sizes = np.minimum(pool_sizes / BLOCKS_PER_CLASS, limit)
    sizes = np.where(has_one_class, class_sizes / BLOCKS_PER_CLASS, unlabelled_sizes)
    return np.asarray(sizes.round().clip(2, MAX_BLOCK_SIZE), np.int64)


def _cut_blocks(continuity: NDArray[np.float64], block_size: int) -> Ints:
    """Return the first row of each row's block. A block extends to 2.5 times `block_size` to end at a scene cut."""
    row_count = len(continuity)
    starts = [0]
    is_scene_cut = np.append(continuity <= SCENE_CUT_RATIO * np.median(continuity), True)
    while (start := starts[-1]) < row_count:
        shortest, longest = start + block_size - block_size // 4, start + block_size + block_size // 4
        scene_cuts = np.flatnonzero(is_scene_cut[shortest : start + int(2.5 * block_size) + 1])
        if shortest >= row_count:
            starts.append(row_count)
        elif len(scene_cuts) and (start == 0 or is_scene_cut[start] or shortest + scene_cuts[0] <= longest):
            starts.append(shortest + int(scene_cuts[0]))
        else:
            starts.append(shortest + int(continuity[shortest : longest + 1].argmin()))
    return np.repeat(starts[:-1], np.diff(starts))
