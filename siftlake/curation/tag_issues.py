"""Estimates the probability that each tag of each sample is wrongly present or wrongly absent.

Out-of-fold scores give each tag's probability before its own label is seen. An annotator then omits a true tag, or adds
a false one, at rates that are fitted for each tag.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from threadpoolctl import threadpool_limits

from siftlake.arrays import Floats, Mask, get_evenly_spaced_indices
from siftlake.curation.noise_model import Reals

MAX_CALIBRATION_CELLS = 1_000_000  # samples times tags
BLOCK_SIZE = 2**20  # the cells whose temporaries are in memory at a time
# Gaussian priors on the slope, the intercept, and the logits of the omission rate and of the rate of false tags: the
# mean and the standard deviation of the value that all tags share, and the deviation of one tag from that.
PRIOR_MEANS = np.array([10.0, -1.0, -4.0, -4.5])
SHARED_STDS = np.array([4.0, 3.0, 1.5, 1.5])
TAG_STDS = np.array([2.0, 1.5, 0.7, 0.7])
PREVALENCE_WEIGHT = 0.5  # of a tag's log odds in the prior of its rate of false tags
MIN_SEPARATION = 1.0  # of a checked tag's mean scores where it is present and absent, in standard deviations


class TagErrors(NamedTuple):
    probabilities: Floats  # (n, tags): that the given state of the tag is wrong; 0 for an unrecognised tag
    is_unrecognised: Mask  # per tag: the embeddings do not predict it, so it is not checked


class NoiseModel(NamedTuple):
    """Each array has one value per tag."""

    slopes: Reals
    intercepts: Reals
    omission_logits: Reals
    false_tag_logits: Reals

    def compute_posteriors(self, scores: Floats, is_given: Mask) -> tuple[Reals, Reals, Reals]:
        """Return the probability that each tag is truly present, before and after `is_given`, and its likelihood."""
        priors = expit(self.slopes * scores + self.intercepts)
        omission_rates, false_tag_rates = expit(self.omission_logits), expit(self.false_tag_logits)
        if_present = priors * np.where(is_given, 1 - omission_rates, omission_rates)
        likelihoods = if_present + (1 - priors) * np.where(is_given, false_tag_rates, 1 - false_tag_rates)
        return priors, if_present / likelihoods, likelihoods


def estimate_tag_errors(logits: Floats, is_given: Mask, is_trainable: Mask) -> TagErrors:
    """Check the (n, tags) tags `is_given` against a model's out-of-fold `logits`, which are overwritten.

    Samples outside `is_trainable` are scored but never fitted.
    """
    trainable_rows = np.flatnonzero(is_trainable)
    absent, present, deviations = np.array(
        [_compute_moments(logits[trainable_rows, tag], is_given[trainable_rows, tag]) for tag in range(len(logits.T))]
    ).T
    # Means of -0.5 where a tag is absent and 0.5 where it is present let the tags share a slope.
    logits -= (absent + present) / 2
    logits /= np.maximum(present - absent, 0.05)
    rows = trainable_rows[get_evenly_spaced_indices(len(trainable_rows), MAX_CALIBRATION_CELLS // len(logits.T))]
    with threadpool_limits(1, "blas"):
        model = _fit_noise_model(logits[rows], is_given[rows])
    is_mostly_noise = np.maximum(model.omission_logits, model.false_tag_logits) > 0
    is_unrecognised = (present - absent <= MIN_SEPARATION * deviations) | is_mostly_noise
    block_rows = max(1, BLOCK_SIZE // len(logits.T))
    for start in range(0, len(logits), block_rows):
        block = slice(start, start + block_rows)
        posteriors = model.compute_posteriors(logits[block], is_given[block])[1]
        logits[block] = np.abs(posteriors - is_given[block]) * ~is_unrecognised
    return TagErrors(logits, is_unrecognised)


def _compute_moments(scores: Floats, is_given: Mask) -> tuple[float, float, float]:
    """Return one tag's mean score where it is absent and where it is present, and the pooled standard deviation."""
    absent, present = (float(scores[mask].sum() / max(1, int(mask.sum()))) for mask in (~is_given, is_given))
    return absent, present, float((scores - np.where(is_given, present, absent)).std())


def _fit_noise_model(scores: Floats, is_given: Mask) -> NoiseModel:
    """Return the model with the highest posterior probability, given (n, tags) `scores` and labels."""
    stds = np.column_stack([SHARED_STDS, TAG_STDS[:, None].repeat(scores.shape[1], axis=1)])
    # The parameters are in units of their approximate posterior deviation, which preconditions L-BFGS.
    positive_counts = is_given.sum(axis=0)
    information = np.array([[0.01], [0.1], [0.03], [0.03]]) * np.append(positive_counts.sum(), positive_counts)
    scales = 1 / np.sqrt(stds**-2 + information)
    means = PRIOR_MEANS[:, None].repeat(scores.shape[1], axis=1)
    means[-1] += PREVALENCE_WEIGHT * np.log((positive_counts + 0.5) / (len(scores) - positive_counts + 0.5))

    def unpack_parameters(parameters: Reals) -> tuple[NoiseModel, Reals]:
        offsets = parameters.reshape(stds.shape) * scales
        return NoiseModel(*(means + offsets[:, :1] + offsets[:, 1:])), offsets

    def compute_loss_and_gradient(parameters: Reals) -> tuple[float, Reals]:
        model, offsets = unpack_parameters(parameters)
        priors, posteriors, likelihoods = model.compute_posteriors(scores, is_given)
        cell_gradients = (
            (posteriors - priors) * scores,
            posteriors - priors,
            posteriors * (~is_given - expit(model.omission_logits)),
            (1 - posteriors) * (is_given - expit(model.false_tag_logits)),
        )
        tag_gradients = np.array([gradient.sum(axis=0) for gradient in cell_gradients])
        gradients = np.column_stack([tag_gradients.sum(axis=1), tag_gradients]) - offsets / stds**2
        return ((offsets / stds) ** 2).sum() / 2 - np.log(likelihoods).sum(), -(gradients * scales).ravel()

    options = {"maxiter": 60, "ftol": 1e-6}
    solution = minimize(compute_loss_and_gradient, np.zeros(stds.size), jac=True, method="L-BFGS-B", options=options)
    return unpack_parameters(solution.x)[0]
