"""A paired test of whether one encoder's embeddings separate the classes better than another's."""

from dataclasses import dataclass

import numpy as np

from siftlake.arrays import Floats, Ints, Mask, compute_balanced_weights, predict_knn
from siftlake.training.metrics.base import compute_paired_interval
from siftlake.training.trainers.linear_probe import fit_probe

FEW_SHOT_LABELS_PER_CLASS = 5
FEW_SHOT_TRIAL_COUNT = 20


@dataclass(frozen=True)
class Accuracies:
    """Class-balanced accuracies on the holdout samples."""

    knn: float  # of a kNN classifier
    linear: float  # of a linear probe on all training labels
    few_label: float  # of a linear probe on five labels per class, averaged over random subsets


@dataclass(frozen=True)
class EncoderComparison:
    """The accuracies of two encoders on the same holdout samples."""

    samples: int  # the number of holdout samples
    before: Accuracies  # of the baseline encoder
    after: Accuracies  # of the candidate encoder
    gain: float  # the mean increase of the three accuracies
    low: float  # the lower bound of the gain's 95% interval
    high: float  # its upper bound
    won: bool  # whether the gain is significant and no accuracy is significantly lower


def compare_encoders(
    baseline_vectors: Floats, candidate_vectors: Floats, labels: Ints, groups: Ints, is_holdout: Mask, seed: int
) -> EncoderComparison:
    """Compare two (n, dim) embeddings of the same samples. Every class must have a sample outside `is_holdout`."""
    weights = compute_balanced_weights(labels[is_holdout])
    _, holdout_groups = np.unique(groups[is_holdout], return_inverse=True)
    before = compute_correctness(baseline_vectors, labels, groups, is_holdout, seed) * weights
    after = compute_correctness(candidate_vectors, labels, groups, is_holdout, seed) * weights
    low, high = compute_paired_interval(before.mean(axis=0), after.mean(axis=0), holdout_groups)
    upper_bounds = [compute_paired_interval(*pair, holdout_groups)[1] for pair in zip(before, after, strict=True)]
    return EncoderComparison(
        samples=int(is_holdout.sum()),
        before=Accuracies(*before.mean(axis=1).tolist()),
        after=Accuracies(*after.mean(axis=1).tolist()),
        gain=float((after - before).mean()),
        low=low,
        high=high,
        won=low > 0 and min(upper_bounds) >= 0,
    )


def compute_correctness(vectors: Floats, labels: Ints, groups: Ints, is_holdout: Mask, seed: int) -> Floats:
    """Return (3, holdout samples): how often kNN, a linear probe and few-shot probes classify each one correctly."""
    rng = np.random.default_rng(seed)
    train_indices = np.flatnonzero(~is_holdout)

    def evaluate_probe(indices: Ints) -> Mask:
        probe = fit_probe(vectors[indices], labels[indices], groups[indices], seed)
        return np.asarray(probe.predict_probabilities(vectors[is_holdout]).argmax(axis=1) == labels[is_holdout])

    def sample_few_shot_indices() -> Ints:
        indices_by_class = (train_indices[labels[train_indices] == class_index] for class_index in set(labels))
        return np.concatenate([rng.permutation(indices)[:FEW_SHOT_LABELS_PER_CLASS] for indices in indices_by_class])

    knn = predict_knn(vectors[train_indices], labels[train_indices], vectors[is_holdout]) == labels[is_holdout]
    linear = evaluate_probe(train_indices)
    few_shot = np.mean([evaluate_probe(sample_few_shot_indices()) for _ in range(FEW_SHOT_TRIAL_COUNT)], axis=0)
    return np.array([knn, linear, few_shot], np.float32)
