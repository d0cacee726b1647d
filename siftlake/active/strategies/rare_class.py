"""A strategy that searches for more samples of rare or named classes."""

from collections.abc import Sequence

import numpy as np

from siftlake.active.context import CandidateSet, Pick, SelectionContext
from siftlake.active.kernel_coverage import apply_kernel, estimate_kernel_width
from siftlake.active.strategies.uncertainty_herding import select_by_herding

CANDIDATES_PER_PICK = 20
MIN_CANDIDATE_COUNT = 1000


def select_rare_classes(
    context: SelectionContext,
    eligible: CandidateSet,
    count: int,
    rng: np.random.Generator,
    target_classes: Sequence[int] = (),
) -> list[Pick]:
    """Select the most probable samples of whichever target class has the fewest labels and picks.

    `target_classes` are indices of `context.predictions.classes`; by default all. Each pick lowers the score of similar
    rows, so that one cluster of false positives cannot fill the batch.
    """
    predictions = context.predictions
    if not predictions or predictions.probabilities is None:
        return select_by_herding(context, eligible, count, rng)
    class_indices = np.array(target_classes or range(len(predictions.classes)))
    class_counts = np.array(context.class_counts, np.float32)[class_indices]
    rows = np.flatnonzero(eligible.mask)
    probabilities = predictions.probabilities[np.ix_(rows, class_indices)]
    shortlist_size = max(MIN_CANDIDATE_COUNT, CANDIDATES_PER_PICK * count)
    shortlist = np.argsort(-(probabilities @ class_counts**-2), kind="stable")[:shortlist_size]
    rows, probabilities = rows[shortlist], probabilities[shortlist]
    vectors = context.vectors[rows]
    width = estimate_kernel_width(vectors, len(rows), rng)
    novelty = np.ones(len(rows), np.float32)
    picks: list[Pick] = []
    while len(picks) < count and eligible.mask[rows].any():
        index = np.where(eligible.mask[rows], probabilities @ class_counts**-2 * novelty, -1).argmax()
        target = (probabilities[index] * class_counts**-2).argmax()
        class_name = predictions.classes[class_indices[target]]
        reason = f"could be {class_name} ({probabilities[index, target]:.0%}), which is sought"
        picks.append(Pick(int(rows[index]), reason))
        eligible.mark_selected(rows[index])
        class_counts += probabilities[index] / 2
        novelty = np.minimum(novelty, 1 - apply_kernel(vectors @ vectors[index], width) / 2)
    return picks
