"""Dirichlet priors on the confusion matrix of the labels, as pseudocounts indexed (true class, label)."""

import warnings

import numpy as np
from scipy.special import gammaln

from siftlake.arrays import Floats, Ints, get_evenly_spaced_indices
from siftlake.curation.noise_model import MAX_FULL_MATRIX_CLASSES, Reals

CORRECT_PSEUDOCOUNT = 25  # on the diagonal of the initial prior
ERROR_PSEUDOCOUNT = 1  # in the rest of each of its rows
POOLED_ERROR_PSEUDOCOUNT = 3  # in the noise rate of all classes together
CONCENTRATIONS = np.geomspace(10, 10_000, 12)  # the candidates for the sum of a row's pseudocounts
MAX_LIKELIHOOD_CLASSES = 64  # the rows on which the concentration is chosen


def estimate_initial_prior(labels: Ints, scores: Floats) -> Reals:
    """Return a weak prior from `labels`, (n,), and out-of-fold `scores`, (n, classes).

    The off-diagonal counts follow the confident joint of cleanlab's confident learning.
    """
    from cleanlab.count import compute_confident_joint

    probabilities = scores.clip(1e-6, None).astype(np.float64)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about small classes, which the caller reports
        joint = compute_confident_joint(labels, probabilities, calibrate=False)
    errors = ERROR_PSEUDOCOUNT * normalise_off_diagonal(joint.T + 1.0)
    return np.asarray(CORRECT_PSEUDOCOUNT * np.eye(len(joint)) + errors)


def estimate_empirical_prior(counts: Reals) -> Reals:
    """Return the prior under which the expected confusion `counts` are most likely (empirical Bayes).

    Its mean is uniform noise at the pooled rate. Its concentration is high unless the counts show otherwise, which
    keeps a few confident mistakes of the model from being fitted as noise between two classes.
    """
    identity = np.eye(len(counts))
    rate = (counts.sum() - counts.trace() + POOLED_ERROR_PSEUDOCOUNT) / (counts.sum() + CORRECT_PSEUDOCOUNT)
    mean = (1 - rate) * identity + rate * normalise_off_diagonal(np.ones_like(counts))
    rows = get_evenly_spaced_indices(len(counts), MAX_LIKELIHOOD_CLASSES)
    concentration = max(
        CONCENTRATIONS, key=lambda total: _compute_marginal_likelihood(counts[rows], total * mean[rows])
    )
    prior = concentration * mean
    if len(counts) > MAX_FULL_MATRIX_CLASSES:  # the calibration then keeps the proportions of the off-diagonal cells
        prior = prior * identity + concentration * rate * normalise_off_diagonal(prior + counts)
    return np.asarray(prior)


def normalise_off_diagonal(matrix: Reals) -> Reals:
    """Return the square `matrix` with a zero diagonal, and each row scaled to a sum of 1."""
    off_diagonal = (matrix + 1e-12) * (1 - np.eye(len(matrix)))
    return np.asarray(off_diagonal / off_diagonal.sum(axis=1, keepdims=True))


def _compute_marginal_likelihood(counts: Reals, prior: Reals) -> float:
    """Return the Dirichlet-multinomial log likelihood of the rows of `counts`, up to a constant."""
    row_terms = gammaln(prior.sum(axis=1)) - gammaln((prior + counts).sum(axis=1))
    return float(row_terms.sum() + (gammaln(prior + counts) - gammaln(prior)).sum())
