"""Multinomial and one-vs-rest logistic regression that converge in few iterations at any class count."""

from collections.abc import Callable
from functools import partial

import numpy as np

from siftlake.arrays import Floats, Ints, TagTargets, compute_balanced_weights, get_evenly_spaced_indices
from siftlake.lbfgs import minimize_lbfgs

TOLERANCE = 2e-3
MAX_ITERATIONS = 200
BLOCK_SIZE = 2**20  # the number of logits in memory at a time
MIN_LOGIT = -30  # relative to the row's maximum; below it, float32 products are subnormal and slow
COVARIANCE_ROWS = 10_000
CURVATURE = 0.2  # a typical p(1 - p) during the fit; it affects only the speed of convergence

# Takes the (outputs, rows) logits of a slice of the rows. Returns their loss and its gradient with respect to them.
type LogitLoss = Callable[[Floats, slice], tuple[float, Floats]]


def fit_logistic(
    features: Floats, labels: Ints, inverse_penalty: float, sample_weights: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return the (classes, dim) coefficients and the intercepts of a fit to centred (n, dim) `features`.

    They minimise `inverse_penalty` * class-balanced log loss + |coefficients|² / 2. `labels` is numbered from 0 without
    gaps. `sample_weights`, (n,), are the relative weights of the samples within each class.
    """
    class_count = int(labels.max()) + 1
    loss_weights = compute_balanced_weights(labels, sample_weights) * np.float32(inverse_penalty)
    compute_loss = partial(_compute_softmax_loss, labels=labels, loss_weights=loss_weights)
    class_curvature = CURVATURE * inverse_penalty * len(labels) / class_count
    return _minimise_loss(compute_loss, features, class_curvature, np.zeros(class_count, np.float32))


def fit_binary_logistic(features: Floats, targets: TagTargets, inverse_penalty: float) -> tuple[Floats, Floats]:
    """Return the (outputs, dim) coefficients and the intercepts of independent fits to centred (n, dim) `features`.

    `targets` is (n, outputs), and its unknown values are ignored. The fit minimises
    `inverse_penalty` * log loss + |coefficients|² / 2.
    """
    rates = ((targets > 0).sum(axis=0) + 0.5) / ((targets >= 0).sum(axis=0) + 1)
    compute_loss = partial(_compute_binary_loss, targets=targets, inverse_penalty=inverse_penalty)
    curvature = CURVATURE * inverse_penalty * len(targets) * float((rates * (1 - rates)).mean())
    return _minimise_loss(compute_loss, features, curvature, np.log(rates / (1 - rates)).astype(np.float32))


def _minimise_loss(
    compute_loss: LogitLoss, features: Floats, class_curvature: float, initial_intercepts: Floats
) -> tuple[Floats, Floats]:
    class_count = len(initial_intercepts)
    preconditioner = _compute_preconditioner(features, class_curvature)
    intercept_scale = class_curvature**-0.5

    def unpack_parameters(parameters: Floats) -> tuple[Floats, Floats]:
        coefficients = parameters[class_count:].reshape(class_count, -1) @ preconditioner
        return coefficients, initial_intercepts + parameters[:class_count] * intercept_scale

    def compute_objective(parameters: Floats) -> tuple[float, Floats]:
        loss, gradient, intercept_gradient = _compute_penalised_loss(
            compute_loss, features, *unpack_parameters(parameters)
        )
        return loss, np.append(intercept_gradient * intercept_scale, gradient @ preconditioner.T)

    start = np.zeros(class_count * (1 + len(preconditioner)), np.float32)
    return unpack_parameters(minimize_lbfgs(compute_objective, start, TOLERANCE, MAX_ITERATIONS))


def _compute_preconditioner(features: Floats, class_curvature: float) -> Floats:
    """Return a (rank, dim) basis of the coefficients in which the Hessian is close to the identity.

    With fewer samples than dimensions it spans only the samples, as the solution does.
    """
    if len(features) < features.shape[1]:
        eigenvalues, eigenvectors = np.linalg.eigh((features @ features.T).astype(np.float64))
        nonzero = eigenvalues > 1e-6 * eigenvalues[-1]
        axes = (eigenvectors[:, nonzero] / np.sqrt(eigenvalues[nonzero])).T @ features
        variances = eigenvalues[nonzero] / len(features)
    else:
        sample = features[get_evenly_spaced_indices(len(features), COVARIANCE_ROWS)]
        variances, eigenvectors = np.linalg.eigh(sample.T @ sample / len(sample))
        axes = eigenvectors.T
    return np.asarray(axes / np.sqrt(1 + class_curvature * variances.clip(0))[:, None], np.float32)


def _compute_penalised_loss(
    compute_loss: LogitLoss, features: Floats, coefficients: Floats, intercepts: Floats
) -> tuple[float, Floats, Floats]:
    """Return the penalised loss, and its gradients with respect to `coefficients` and `intercepts`."""
    loss = float(np.vdot(coefficients, coefficients)) / 2
    gradient, intercept_gradient = coefficients.copy(), np.zeros_like(intercepts)
    block_rows = max(1, BLOCK_SIZE // len(intercepts))
    for start in range(0, len(features), block_rows):
        block = slice(start, start + block_rows)
        logits = coefficients @ features[block].T
        logits += intercepts[:, None]
        block_loss, residuals = compute_loss(logits, block)
        loss += block_loss
        gradient += residuals @ features[block]
        intercept_gradient += residuals.sum(axis=1)
    return loss, gradient, intercept_gradient


def _compute_softmax_loss(logits: Floats, block: slice, labels: Ints, loss_weights: Floats) -> tuple[float, Floats]:
    """The LogitLoss of class `labels`. It overwrites `logits`."""
    weights = loss_weights[block]
    label_cells = labels[block], np.arange(len(weights))
    logits -= logits.max(axis=0)
    label_logits = logits[label_cells]
    residuals = np.exp(np.maximum(logits, MIN_LOGIT, out=logits), out=logits)
    totals = residuals.sum(axis=0)
    residuals *= weights / totals
    residuals[label_cells] -= weights
    return float((weights * (np.log(totals) - label_logits)).sum(dtype=np.float64)), residuals


def _compute_binary_loss(
    logits: Floats, block: slice, targets: TagTargets, inverse_penalty: float
) -> tuple[float, Floats]:
    """The LogitLoss of independent binary `targets`."""
    block_targets = np.ascontiguousarray(targets[block].T)
    signs = (block_targets > 0) * np.float32(2) - 1
    weights = (block_targets >= 0) * np.float32(inverse_penalty)
    error_ratios = np.exp(-(signs * logits).clip(MIN_LOGIT, -MIN_LOGIT))  # P(wrong value) / P(true value)
    loss = float((weights * np.log1p(error_ratios)).sum(dtype=np.float64))
    return loss, -signs * weights * error_ratios / (1 + error_ratios)
