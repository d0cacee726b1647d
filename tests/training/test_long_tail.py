import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from siftlake.training.trainers.linear_probe import fit_probe
from siftlake.training.trainers.long_tail import (
    SYNTHETIC_WEIGHT,
    compute_sample_weights,
    fit_long_tail_probe,
    is_long_tailed,
)

DIMENSION = 48


def sample_classes(class_sizes, seed):
    """Return Gaussian classes that share a covariance with a few large variances."""
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    means = np.random.default_rng(0).normal(0, 0.5, (len(class_sizes), DIMENSION))
    noise = np.random.default_rng(seed).normal(size=(len(labels), DIMENSION)) * np.geomspace(4, 0.5, DIMENSION)
    return (means[labels] + noise).astype(np.float32), labels


def test_the_long_tail_probe_outperforms_class_weights():
    vectors, labels = sample_classes([300, 60, 12, 3], seed=1)
    test_vectors, test_labels = sample_classes([200] * 4, seed=2)
    baseline = fit_probe(vectors, labels, np.arange(len(labels)), 0)
    probe = fit_long_tail_probe(vectors, labels, np.zeros(len(labels), bool), class_count=5)
    baseline_predictions, predictions = (
        model.predict_probabilities(test_vectors).argmax(axis=1) for model in (baseline, probe)
    )
    assert (predictions == test_labels).mean() > (baseline_predictions == test_labels).mean() + 0.04
    assert predictions.max() == 3


def test_identical_vectors_give_finite_weights():
    labels = np.repeat([0, 1], [100, 1])
    probe = fit_long_tail_probe(np.ones((101, 4), np.float32), labels, np.zeros(101, bool), class_count=2)
    assert np.isfinite(probe.weights).all()


@pytest.mark.parametrize(
    ("class_sizes", "expected"), [([100, 20], True), ([100, 21], False), ([50, 2], False), ([5000, 200], False)]
)
def test_a_long_tail_is_skewed_and_has_a_small_class(class_sizes, expected):
    assert is_long_tailed(np.repeat([0, 1], class_sizes)) == expected


@given(st.integers(0, 99))
def test_synthetic_samples_never_outweigh_the_real_ones_of_their_class(seed):
    rng = np.random.default_rng(seed)
    labels, is_synthetic = rng.integers(4, size=60), rng.random(60) < rng.random()
    weights = compute_sample_weights(labels, is_synthetic)
    assert (weights[~is_synthetic] == 1).all()
    assert ((weights[is_synthetic] > 0) & (weights[is_synthetic] <= SYNTHETIC_WEIGHT)).all()
    real_totals, synthetic_totals = (np.bincount(labels, weights * mask) for mask in (~is_synthetic, is_synthetic))
    assert (synthetic_totals <= real_totals + 1e-5)[real_totals > 0].all()
