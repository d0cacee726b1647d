"""The input and output types of a selection strategy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from siftlake.arrays import Floats, Ints, Mask, RegionFeatures
from siftlake.index.neighbour_projection import PoolStructure

# Near-duplicates can chain through a whole slow video. In a duplicate group larger than this, only rows with a cosine
# similarity of at least MIN_CHAIN_SIMILARITY count as duplicates of each other.
MAX_DUPLICATE_GROUP_SIZE = 50
MIN_CHAIN_SIMILARITY = 0.95
SHORTLIST_SIZE_PER_PICK = 12
MIN_SHORTLIST_SIZE = 4000
MAX_COMPARISONS = 10**9  # pairs of a shortlisted row and a labelled row


class Pick(NamedTuple):
    row: int
    reason: str


@dataclass(frozen=True)
class ModelPredictions:
    """The models' output for each row of a SelectionContext."""

    uncertainty: Floats  # (n,), from 0 (confident) to 1
    classes: list[str] = field(default_factory=list)
    probabilities: Floats | None = None  # (n, classes), from a classifier
    extract_regions: Callable[[Ints], RegionFeatures] | None = None  # takes rows; from a detector or segmenter
    thresholds: Floats | None = None  # (classes,), if the classes are tags, whose `probabilities` are independent

    def describe_prediction(self, row: int) -> str:
        """Return the prediction for `row` as a clause of a pick's reason."""
        if self.probabilities is None:
            return f"the model is {self.uncertainty[row]:.0%} unsure of it"
        probabilities = self.probabilities[row]
        if self.thresholds is not None:
            index = int(np.abs(probabilities - 0.5).argmin())
            return f"may have the tag {self.classes[index]} ({probabilities[index]:.0%})"
        return "could be " + " or ".join(
            f"{self.classes[index]} ({probabilities[index]:.0%})"
            for index in np.argsort(-probabilities)[:2].tolist()
            if probabilities[index] >= probabilities.max() / 5
        )


def compute_margin_uncertainty(probabilities: Floats) -> Floats:
    """Return 1 minus the difference of the two highest values in each row of `probabilities`, (n, classes)."""
    partitioned = np.partition(probabilities, -2, axis=1)
    return np.asarray(1 - (partitioned[:, -1] - partitioned[:, -2]), np.float32)


@dataclass(frozen=True)
class SelectionContext:
    """The state of the pool that a strategy selects from. Each array has one row per sample."""

    vectors: Floats  # (n, dim), of unit length
    covered: Mask  # labelled, or queued for labelling
    candidates: Mask  # may be picked
    duplicate_groups: Ints  # rows with the same id are duplicates of one image
    scenes: Ints | None = None  # rows with the same id are one scene of a video
    structure: PoolStructure | None = None
    class_counts: Sequence[int] = ()  # the label count of each class, in the order of `predictions.classes`
    predictions: ModelPredictions | None = None  # None until there is a model

    def mark_covered(self, picks: Sequence[Pick]) -> "SelectionContext":
        """Return a copy in which the rows of `picks` are covered."""
        covered = self.covered.copy()
        covered[[pick.row for pick in picks]] = True
        return replace(self, covered=covered)


class CandidateSet:
    """Tracks in `mask` the candidates that are neither covered nor a duplicate of a covered or picked row.

    A scene is removed once it has contributed its equal part of `batch_size` picks.
    """

    def __init__(self, context: SelectionContext, batch_size: int = 1) -> None:
        self._context = context
        groups = context.duplicate_groups
        self._group_sizes = np.bincount(groups)
        is_in_small_group = self._group_sizes[groups] <= MAX_DUPLICATE_GROUP_SIZE
        self.mask = context.candidates & ~context.covered
        self.mask &= ~np.isin(groups, groups[context.covered & is_in_small_group])
        for row in np.flatnonzero(context.covered & ~is_in_small_group).tolist():
            self._remove_duplicates(row)
        if context.scenes is not None:
            has_candidates = np.bincount(context.scenes, self.mask) > 0
            scene_quota = math.ceil(batch_size / max(1, int(has_candidates.sum())))
            self._scene_quotas = np.full(len(has_candidates), scene_quota)

    def mark_selected(self, row: int) -> None:
        """Remove `row` and its duplicates, and its scene if that has reached its quota."""
        self._remove_duplicates(row)
        if (scenes := self._context.scenes) is not None:
            self._scene_quotas[scenes[row]] -= 1
            if not self._scene_quotas[scenes[row]]:
                self.mask &= scenes != scenes[row]

    def select_in_order(self, rows: Ints, count: int) -> list[int]:
        """Select and return the first `count` of `rows` that are still eligible when they are reached."""
        selected_rows: list[int] = []
        for row in map(int, rows):
            if len(selected_rows) == count:
                break
            if self.mask[row]:
                selected_rows.append(row)
                self.mark_selected(row)
        return selected_rows

    def sample_shortlist(
        self, count: int, rng: np.random.Generator, weights: Floats | None = None
    ) -> tuple[Ints, Floats]:
        """Sample enough eligible rows to select `count` from, with probabilities that grow with `weights`, (n,).

        Returns the rows and their inverse inclusion probabilities: how many eligible rows each one represents.
        """
        rows = np.flatnonzero(self.mask)
        label_count = int(self._context.covered.sum())
        size_for_labels = min(2 * label_count, MAX_COMPARISONS // max(1, label_count))
        size = max(MIN_SHORTLIST_SIZE, SHORTLIST_SIZE_PER_PICK * count, size_for_labels)
        if len(rows) <= size:
            return rows, np.ones(len(rows), np.float32)
        row_weights = np.ones(len(rows)) if weights is None else weights[rows]
        keys = rng.random(len(rows)) / row_weights  # priority sampling (Duffield, Lund and Thorup)
        order = np.argpartition(keys, size)
        sampled_indices = np.sort(order[:size])
        inclusion_probabilities = row_weights[sampled_indices] * keys[order[size]]
        return rows[sampled_indices], np.maximum(1 / inclusion_probabilities, 1).astype(np.float32)

    def _remove_duplicates(self, row: int) -> None:
        groups, vectors = self._context.duplicate_groups, self._context.vectors
        self.mask[row] = False
        group_size = self._group_sizes[groups[row]]
        if group_size > 1:
            duplicates = np.flatnonzero((groups == groups[row]) & self.mask)
            if group_size > MAX_DUPLICATE_GROUP_SIZE:
                duplicates = duplicates[vectors[duplicates] @ vectors[row] >= MIN_CHAIN_SIMILARITY]
            self.mask[duplicates] = False


class Strategy(Protocol):
    def __call__(
        self, context: SelectionContext, eligible: CandidateSet, count: int, rng: np.random.Generator
    ) -> list[Pick]:
        """Return from 1 to `count` picks, best first, and mark each in `eligible`, which is not empty."""
