"""A test of a generation method on the common classes, which have enough real images to measure its effect.

An episode cuts one common class down to a few images, and scores a classifier on the rest of that class. Episodes
share no source image, so their paired gains are close to independent.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from siftlake.arrays import Floats, Ints, assign_grouped_folds
from siftlake.synthetic.mixing_ratios import sample_mean_gains

EPISODE_COUNT = 16
MIN_EPISODE_COUNT = 6
MAX_SOURCES_PER_EPISODE = 3
MIN_SCORED_IMAGES = 15  # of the class that an episode cuts
TRAINING_FOLD_COUNT = 3  # the other classes' remaining folds are scored
MIN_GAIN_PROBABILITY = 0.8
DRAW_COUNT = 4000


class Episode(NamedTuple):
    """Indices of real samples. No group has both a training row and a test row."""

    source_rows: Ints  # all that remains for training of the cut class
    train_rows: Ints  # includes `source_rows`
    test_rows: Ints


@dataclass(frozen=True)
class TrialScore:
    """The effect of one generation method on common classes that were cut down to a few real images."""

    method: str  # the generation method
    generated: int  # the number of images that it generated for the trial
    score: float  # the mean F1 of a cut class with those images
    gain: float  # over the same classifier without them
    low: float  # lower end of the gain's 95% interval
    high: float  # upper end of the gain's 95% interval
    chance: float  # the probability that the gain is positive


def plan_episodes(labels: Ints, groups: Ints, rare_class_size: int, seed: int) -> list[Episode]:
    """Return episodes that take the classes in turn, or none if the (n,) `labels` allow too few."""
    rng = np.random.default_rng(seed)
    source_count = min(rare_class_size, MAX_SOURCES_PER_EPISODE)
    source_sets_by_class = []
    for label in rng.permutation(np.unique(labels)):
        rows = rng.permutation(np.flatnonzero(labels == label))
        source_sets_by_class.append(rows[: len(rows) - len(rows) % source_count].reshape(-1, source_count))
    episodes: list[Episode] = []
    for source_rows in chain.from_iterable(zip_longest(*source_sets_by_class)):
        if source_rows is None or len(episodes) == EPISODE_COUNT:
            continue
        is_cut_class = labels == labels[source_rows[0]]
        is_training = assign_grouped_folds(labels, groups, seed + len(episodes)) < TRAINING_FOLD_COUNT
        train_rows = np.concatenate([source_rows, np.flatnonzero(is_training & ~is_cut_class)])
        is_test = ~np.isin(groups, groups[train_rows])
        if (is_test & is_cut_class).sum() >= MIN_SCORED_IMAGES and (is_test & ~is_cut_class).any():
            episodes.append(Episode(source_rows, train_rows, np.flatnonzero(is_test)))
    return episodes if len(episodes) >= MIN_EPISODE_COUNT else []


def score_episodes(episodes: Sequence[Episode], labels: Ints, predict: Callable[[Episode], Ints]) -> Floats:
    """Return the F1 of each episode's cut class. `predict` returns the classes of an episode's test rows.

    Each class is weighted by the square root of its training size, between balanced test data and test data with the
    training imbalance. A method that only enlarges the cut class's region therefore gains nothing.
    """
    scores = []
    for episode in episodes:
        test_labels = labels[episode.test_rows]
        train_counts = np.bincount(labels[episode.train_rows], minlength=labels.max() + 1)
        weights = np.sqrt(train_counts[test_labels]) / np.bincount(test_labels)[test_labels]
        cut_label = labels[episode.source_rows[0]]
        is_actual, is_predicted = test_labels == cut_label, predict(episode) == cut_label
        scores.append(2 * (weights @ (is_actual & is_predicted)) / (weights @ is_actual + weights @ is_predicted))
    return np.array(scores, np.float32)


def summarise_trial(method: str, generated_count: int, scores: Floats, baseline_scores: Floats) -> TrialScore:
    """Compare the episodes' `scores` with their `baseline_scores`, which were taken without generated images."""
    gain_draws = sample_mean_gains(np.stack([baseline_scores, scores]), DRAW_COUNT)[1]
    low, high = np.quantile(gain_draws, [0.025, 0.975]).tolist()
    gain = float((scores - baseline_scores).mean())
    return TrialScore(method, generated_count, float(scores.mean()), gain, low, high, float((gain_draws > 0).mean()))


def select_method(trial_scores: Sequence[TrialScore]) -> str | None:
    """Return the method with the largest probable gain, or None if no gain is probable."""
    probable_scores = [score for score in trial_scores if score.chance >= MIN_GAIN_PROBABILITY]
    return max(probable_scores, key=lambda score: score.gain).method if probable_scores else None
