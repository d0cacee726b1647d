"""The selection strategies, by name."""

import numpy as np

from siftlake.active.context import CandidateSet, Pick, SelectionContext, Strategy
from siftlake.active.strategies import baselines
from siftlake.active.strategies.rare_class import select_rare_classes
from siftlake.active.strategies.uncertainty_herding import select_by_herding

STRATEGIES: dict[str, Strategy] = {
    "herding": select_by_herding,
    "rare": select_rare_classes,
    "margin": baselines.select_by_margin,
    "entropy": baselines.select_by_entropy,
    "k-center": baselines.select_k_center,
    "typiclust": baselines.select_typiclust,
    "badge": baselines.select_badge,
    "random": baselines.select_random,
}


def select_batch(strategy: Strategy, context: SelectionContext, count: int, seed: int) -> list[Pick]:
    """Return `count` picks by `strategy`, best first; fewer only if no more rows are eligible."""
    rng = np.random.default_rng(seed)
    picks: list[Pick] = []
    # A second pass is needed only if duplicates or scene quotas exhaust the candidates of the first.
    while len(picks) < count and (eligible := CandidateSet(context, count - len(picks))).mask.any():
        picks += strategy(context, eligible, count - len(picks), rng)
        context = context.mark_covered(picks)
    return picks
