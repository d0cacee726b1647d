"""Simulates the labelling loop on fully labelled data, and measures the labels that a strategy saves."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from siftlake.active.context import ModelPredictions, SelectionContext, Strategy
from siftlake.active.strategies import select_batch
from siftlake.arrays import Floats, Ints, Mask

BOOTSTRAP_COUNT = 200
HOLDOUT_FRACTION = 0.3


class FitResult(NamedTuple):
    score: float  # on the holdout samples
    class_counts: Sequence[int]
    predictions: ModelPredictions | None


type FitFunction = Callable[[Mask], FitResult]  # trains a model on the masked rows only


def compute_budgets(first_budget: float, last_budget: int, count: int) -> list[int]:
    """Return up to `count` distinct label counts, evenly spaced on a log scale and starting at 2 or more."""
    return sorted(set(np.geomspace(max(2, first_budget), last_budget, count).round().astype(int).tolist()))


def sample_holdout_mask(groups: Ints, seed: int) -> Mask:
    """Mask random whole `groups` that hold about HOLDOUT_FRACTION of the rows: at least one group, and never all."""
    order = np.random.default_rng(seed).permutation(groups.max() + 1)
    sizes = np.bincount(groups)[order]
    midpoints = np.cumsum(sizes) - sizes / 2
    group_count = np.clip(np.searchsorted(midpoints, HOLDOUT_FRACTION * len(groups)), 1, len(order) - 1)
    return np.isin(groups, order[:group_count])


def simulate_rounds(
    strategy: Strategy, context: SelectionContext, fit_model: FitFunction, budgets: Sequence[int], seed: int
) -> Iterator[tuple[float, Mask]]:
    """Label up to each of the cumulative `budgets` and refit; yield the score and the mask of labelled rows."""
    for round_index, budget in enumerate(budgets):
        picks = select_batch(strategy, context, budget - int(context.covered.sum()), seed + round_index)
        context = context.mark_covered(picks)
        score, class_counts, predictions = fit_model(context.covered)
        yield score, context.covered
        context = replace(context, class_counts=class_counts, predictions=predictions)


@dataclass(frozen=True)
class LearningCurves:
    """The simulations of one strategy, with one entry per seed."""

    budgets: list[int]
    final_budget: int  # the last budget that all strategies have
    scores: list[Sequence[float]] = field(default_factory=list)  # (seeds, budgets)
    labelled_masks: list[Mask] = field(default_factory=list)  # at `final_budget`

    def add_seed(self, rounds: Iterable[tuple[float, Mask]]) -> None:
        """Append the output of `simulate_rounds`."""
        scores, labelled_masks = zip(*rounds, strict=True)
        self.scores.append(scores)
        self.labelled_masks.append(labelled_masks[self.budgets.index(self.final_budget)])


@dataclass(frozen=True)
class LabelSavings:
    labels: list[int]  # the label count after each round
    scores: list[float]  # the mean score over seeds, per round
    errors: list[float]  # its standard error
    to_match: list[float]  # the labels that the baseline needs for each score, capped at its last budget
    ratio: float  # the geometric mean of `to_match` / `labels`
    low: float  # the lower end of its 95% interval, from resampling the seeds
    high: float  # the upper end
    rare: float  # the mean number of labels of rare classes at the final budget


def compute_label_savings(curves: LearningCurves, baseline: LearningCurves, is_rare: Mask) -> LabelSavings:
    """Compare `curves` with `baseline`, which has the same seeds. `is_rare` masks the rows of rare classes."""
    scores, baseline_scores = np.array(curves.scores), np.array(baseline.scores)

    def compute_baseline_labels(seed_indices: Ints) -> Floats:
        if curves is baseline:
            return np.array(curves.budgets, np.float32)
        return compute_labels_to_match(
            scores[seed_indices].mean(axis=0), baseline.budgets, baseline_scores[seed_indices].mean(axis=0)
        )

    def compute_ratio(seed_indices: Ints) -> float:
        return float(np.exp(np.log(compute_baseline_labels(seed_indices) / curves.budgets).mean()))

    all_seeds = np.arange(len(scores))
    resampled_seeds = np.random.default_rng(0).choice(all_seeds, (BOOTSTRAP_COUNT, len(all_seeds)))
    low, high = np.quantile(list(map(compute_ratio, resampled_seeds)), [0.025, 0.975]).tolist()
    return LabelSavings(
        labels=curves.budgets,
        scores=scores.mean(axis=0).tolist(),
        errors=(scores.std(axis=0) / np.sqrt(max(1, len(scores) - 1))).tolist(),
        to_match=compute_baseline_labels(all_seeds).tolist(),
        ratio=compute_ratio(all_seeds),
        low=low,
        high=high,
        rare=float((np.array(curves.labelled_masks) & is_rare).sum(axis=1).mean()),
    )


def compute_labels_to_match(scores: Floats, budgets: Sequence[int], baseline_scores: Floats) -> Floats:
    """Return the label count at which the curve of `baseline_scores` over `budgets` first reaches each of `scores`.

    The curve starts at a score of 0 for one label, and is interpolated on a log scale.
    """
    running_max = np.maximum.accumulate([0, *baseline_scores])
    log_budgets = np.log([1, *budgets])
    upper = np.searchsorted(running_max, scores).clip(1, len(running_max) - 1)
    lower = upper - 1
    increase = running_max[upper] - running_max[lower]
    flat_fraction = 1.0 * (scores > running_max[upper])
    fraction = np.divide(scores - running_max[lower], increase, out=flat_fraction, where=increase > 0).clip(0, 1)
    return np.asarray(np.exp(log_budgets[lower] + fraction * (log_budgets[upper] - log_budgets[lower])), np.float32)
