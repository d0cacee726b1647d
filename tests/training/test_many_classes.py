"""The probe, the scores and the label check at class counts up to 1,000."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score

from siftlake.arrays import compute_balanced_weights, normalise_vectors
from siftlake.curation.annotators import compute_consensus, estimate_annotator_quality
from siftlake.curation.label_issues import estimate_label_posteriors
from siftlake.curation.noise_model import Votes
from siftlake.training.metrics.base import compute_bootstrap_interval
from siftlake.training.metrics.classification import compute_curve_areas, compute_macro_f1, resample_macro_f1
from siftlake.training.trainers.linear_probe import fit_probe
from siftlake.training.trainers.logistic_regression import fit_logistic
from tests.support.basics import create_clustered_vectors


def corrupt_labels(labels, error_rate, seed):
    rng, class_count = np.random.default_rng(seed), labels.max() + 1
    return (labels + (rng.random(len(labels)) < error_rate) * rng.integers(1, class_count, len(labels))) % class_count


@pytest.mark.parametrize(("class_count", "labels_per_class"), [(2, 3), (250, 1), (250, 6), (1000, 2)])
@pytest.mark.parametrize("common_component", [0, 3])
def test_probe_is_as_accurate_as_nearest_neighbour(class_count, labels_per_class, common_component):
    train_count = class_count * labels_per_class
    vectors, labels = create_clustered_vectors(train_count + 1000, class_count, dim=64, noise=0.8)
    vectors = normalise_vectors(vectors + common_component * normalise_vectors(np.ones(64)))
    train_vectors, test_vectors = np.split(vectors, [train_count])
    train_labels, test_labels = np.split(labels, [train_count])
    probe = fit_probe(train_vectors, train_labels, np.arange(train_count), 0)
    probe_accuracy = (probe.predict_probabilities(test_vectors).argmax(axis=1) == test_labels).mean()
    neighbour_accuracy = (train_labels[(test_vectors @ train_vectors.T).argmax(axis=1)] == test_labels).mean()
    assert neighbour_accuracy > 0.8
    assert probe_accuracy >= neighbour_accuracy - 0.02


@pytest.mark.parametrize("row_count", [20, 300])
def test_solver_matches_scikit_learn_on_imbalanced_classes(row_count):
    vectors, labels = create_clustered_vectors(row_count, classes=7, noise=1.5)
    vectors, labels = vectors - vectors.mean(axis=0), labels.clip(max=3)
    reference = LogisticRegression(tol=1e-8, max_iter=1000).fit(vectors, labels, 10 * compute_balanced_weights(labels))
    coefficients, intercepts = fit_logistic(vectors, labels, 10)
    assert vectors @ coefficients.T + intercepts == pytest.approx(reference.decision_function(vectors), abs=0.15)


@pytest.mark.parametrize("row_count", [4, 100])
def test_identical_vectors_give_uniform_probabilities(row_count):
    vectors, row_indices = np.ones((row_count, 16), np.float32) / 4, np.arange(row_count)
    assert fit_probe(vectors, row_indices % 4, row_indices, 0).predict_probabilities(vectors) == pytest.approx(
        0.25, abs=0.01
    )


@pytest.mark.parametrize("seed", range(5))
def test_curve_areas_match_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    is_positive = rng.random(60) < 0.3
    scores = (rng.random(60) + 0.3 * is_positive).round(1).astype(np.float32)
    expected = roc_auc_score(is_positive, scores), average_precision_score(is_positive, scores)
    assert compute_curve_areas(is_positive, scores) == pytest.approx(expected)


@pytest.mark.parametrize("samples_per_class", [1, 3])
def test_macro_f1_interval_matches_the_sampling_variation(samples_per_class):
    targets = np.arange(1000 * samples_per_class) % 1000
    predictions = [corrupt_labels(targets, 0.15, seed) for seed in range(200)]
    expected_width = np.ptp(
        np.quantile([compute_macro_f1(targets, predicted) for predicted in predictions], [0.025, 0.975])
    )
    low, high = compute_bootstrap_interval(
        lambda weights: resample_macro_f1(targets, predictions[0], weights), np.arange(len(targets))
    )
    assert low < compute_macro_f1(targets, predictions[0]) < high
    assert high - low == pytest.approx(expected_width, rel=0.3)


@pytest.mark.parametrize("error_rate", [0, 0.1])
def test_label_errors_are_found_among_many_classes(error_rate):
    vectors, targets = create_clustered_vectors(1600, classes=200, dim=64, noise=0.8)
    labels, rows = corrupt_labels(targets, error_rate, 1), np.arange(1600)
    posteriors = estimate_label_posteriors(vectors, Votes(rows, 0 * rows, labels, (1600, 200)), rows, rows >= 0, 0)
    error_probabilities = 1 - posteriors.probabilities[rows, labels]
    assert ((error_probabilities > 0.5) != (labels != targets)).mean() < 0.01
    assert error_probabilities.mean() == pytest.approx((labels != targets).mean(), abs=0.01)


def test_annotator_quality_is_estimated_among_many_classes():
    vectors, targets = create_clustered_vectors(900, classes=60, noise=1.5)
    labels = np.concatenate([corrupt_labels(targets, rate, seed) for seed, rate in enumerate((0.1, 0.3, 0.6))])
    votes = Votes(np.arange(2700) % 900, np.arange(2700) // 900, labels, (900, 60))
    posteriors = estimate_label_posteriors(vectors, votes, np.arange(900), np.ones(900, bool), 0)
    majority_error = (votes.compute_counts().argmax(axis=1) != targets).mean()
    assert (compute_consensus(posteriors.probabilities, votes).label != targets).mean() < majority_error / 2
    assert estimate_annotator_quality(posteriors.probabilities, votes).quality == pytest.approx(
        [0.9, 0.7, 0.4], abs=0.05
    )
