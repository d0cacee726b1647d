"""Selection of the mixing ratio: the fraction of the available synthetic samples to train on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from siftlake.arrays import FOLD_COUNT, Floats, Ints, Mask, assign_grouped_folds

MIXING_RATIOS = (0.0, 0.1, 0.25, 0.5, 1.0)
MIN_GAIN_PROBABILITY = 0.9  # that a gain also holds on other samples
CROSS_VALIDATION_REPEATS = 2


@dataclass(frozen=True)
class MixingRatioScore:
    """The held-out score of a model that was trained with one fraction of the synthetic samples."""

    share: float  # the fraction of the synthetic samples
    synthetic: int  # the number of synthetic samples
    score: float  # the task's selection metric, on real samples
    gain: float  # over training without synthetic samples
    low: float  # lower end of the gain's 95% interval
    high: float  # upper end of the gain's 95% interval
    chance: float  # the probability that the gain is positive

    @property
    def has_significant_loss(self) -> bool:
        return self.gain < 0 and self.chance <= 1 - MIN_GAIN_PROBABILITY


def compute_inclusion_thresholds(classes: Ints) -> Floats:
    """Return the smallest mixing ratio that includes each sample, given the (n,) `classes` of the samples.

    Every ratio is thus stratified: it includes the first samples of each class.
    """
    thresholds = np.empty(len(classes), np.float32)
    for class_index in np.unique(classes):
        in_class = classes == class_index
        thresholds[in_class] = (np.arange(in_class.sum()) + 0.5) / in_class.sum()
    return thresholds


def generate_folds(
    labels: Ints, groups: Ints, train_only: Mask, source_rows: Sequence[Ints], seed: int
) -> Iterator[tuple[Mask, Mask]]:
    """Yield two masks per fold: the held-out real rows, and the synthetic samples with no source among those.

    `labels`, `groups` and `train_only` describe the real rows. No group with a `train_only` row is ever held out.
    `source_rows` has, for each synthetic sample, the real rows that it was generated from.
    """
    synthetic_count = len(source_rows)
    synthetic_indices = np.repeat(np.arange(synthetic_count), list(map(len, source_rows)))
    flat_source_rows = np.concatenate([np.empty(0, int), *source_rows])
    in_train_only_group = np.isin(groups, groups[train_only])
    for repeat in range(CROSS_VALIDATION_REPEATS):
        row_folds = assign_grouped_folds(labels, groups, seed + repeat)
        for fold in range(FOLD_COUNT):
            is_held_out = (row_folds == fold) & ~in_train_only_group
            held_out_source_counts = np.bincount(synthetic_indices, is_held_out[flat_source_rows], synthetic_count)
            yield is_held_out, held_out_source_counts == 0


@dataclass(frozen=True)
class HeldOutPredictions:
    rows: Ints  # (m,); a row occurs once for each fold that scored it
    predictions: list[Ints]  # (m,) for each of MIXING_RATIOS
    weights: Floats  # (m,); they sum to 1 over the occurrences of a row


def cross_validate_ratios(
    folds: Iterable[tuple[Mask, Mask]],
    val_count: int,
    thresholds: Floats,
    fit_and_predict: Callable[[Ints, Ints], Ints],
) -> HeldOutPredictions | None:
    """Predict the held-out rows and the val rows of each fold, once per mixing ratio. None if there are no such rows.

    Rows are numbered in this order: the real training rows of `generate_folds`, `val_count` val rows, and the
    synthetic rows, whose inclusion `thresholds` are given. `fit_and_predict(train_rows, test_rows)` returns classes.
    """
    test_rows_by_fold: list[Ints] = []
    predictions_by_ratio: list[list[Ints]] = [[] for _ in MIXING_RATIOS]
    for is_held_out, is_eligible in folds:
        if is_held_out.all():
            continue
        real_count = len(is_held_out) + val_count
        test_rows = np.concatenate([np.flatnonzero(is_held_out), np.arange(len(is_held_out), real_count)])
        test_rows_by_fold.append(test_rows)
        for ratio, predictions in zip(MIXING_RATIOS, predictions_by_ratio, strict=True):
            synthetic_rows = real_count + np.flatnonzero(is_eligible & (thresholds <= ratio))
            train_rows = np.concatenate([np.flatnonzero(~is_held_out), synthetic_rows])
            predictions.append(fit_and_predict(train_rows, test_rows))
    rows = np.concatenate([np.empty(0, int), *test_rows_by_fold])
    if not len(rows):
        return None
    weights = (1 / np.bincount(rows)[rows]).astype(np.float32)
    return HeldOutPredictions(rows, list(map(np.concatenate, predictions_by_ratio)), weights)


def sample_mean_gains(scores: Floats, draw_count: int) -> Floats:
    """Return (ratios, draw_count) draws of each ratio's mean gain over ratio 0, from (ratios, seeds) `scores`.

    The draws follow Student's t distribution of the gains, which are paired by seed.
    """
    seed_count = scores.shape[1]
    gains = scores - scores[0]
    standard_errors = gains.std(axis=1, ddof=1, keepdims=True) / np.sqrt(seed_count)
    t_values = np.random.default_rng(0).standard_t(seed_count - 1, draw_count)
    return np.asarray(gains.mean(axis=1, keepdims=True) + standard_errors * t_values)


def summarise_ratios(scores: Sequence[float], score_draws: Floats, thresholds: Floats) -> list[MixingRatioScore]:
    """Return a row for each of MIXING_RATIOS.

    `score_draws` is (ratios, draws), from the sampling distribution of `scores` and paired by column. `thresholds`
    are the inclusion thresholds of the synthetic samples.
    """
    summaries = []
    for ratio, score, gain_draws in zip(MIXING_RATIOS, scores, score_draws - score_draws[0], strict=True):
        low, high = np.quantile(gain_draws, [0.025, 0.975]).tolist()
        synthetic_count = int((thresholds <= ratio).sum())
        gain_probability = float((gain_draws > 0).mean())
        summaries.append(
            MixingRatioScore(ratio, synthetic_count, score, score - scores[0], low, high, gain_probability)
        )
    return summaries


def select_best_ratio(ratio_scores: Sequence[MixingRatioScore], expects_gain: bool = False) -> float:
    """Return the mixing ratio with the largest significant gain, or 0 if no gain is significant.

    With `expects_gain`, from other evidence, return 1 unless that ratio has a significant loss.
    """
    if expects_gain and not (ratio_scores and ratio_scores[-1].has_significant_loss):
        return 1
    significant = (row for row in ratio_scores if row.chance >= MIN_GAIN_PROBABILITY and row.gain > 0)
    return max(((row.gain, row.share) for row in significant), default=(0, 0))[1]
