"""A generative model of noisy labels.

The image determines a distribution over the true class, and each annotator samples a label from that class's row of a
confusion matrix. All confusion matrices here are indexed (true class, label).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import log_softmax, logit, softmax

from siftlake.arrays import Floats, Ints, Mask, get_evenly_spaced_indices

type Reals = NDArray[np.floating[Any]]

POOLED_PSEUDOCOUNT = 5  # in each row of an annotator's matrix, distributed as in the pooled matrix
ANNOTATOR_PSEUDOCOUNT = 25  # in an annotator's error rate for one class, at the annotator's overall error rate
# The calibration uses the larger of these two row counts.
CALIBRATION_ROWS = 10_000
CALIBRATION_ROWS_PER_CLASS = 10
# With more classes most cells hold no label or one, and a fitted cell would explain any model error as label noise.
MAX_FULL_MATRIX_CLASSES = 32
BLOCK_SIZE = 2**17  # logits per block, which fit in the CPU cache
MIN_LOGIT = -60  # relative to the row's maximum; below it, float32 values are subnormal and slow
MAX_CELLS = 10_000_000  # in all annotators' matrices; above it, the annotators share one matrix
EM_ITERATIONS = 10


@dataclass(frozen=True)
class Votes:
    """Each array has one entry per label that an annotator gave to a sample."""

    rows: Ints
    annotators: Ints
    labels: Ints
    shape: tuple[int, int]  # (samples, classes)

    def compute_counts(self) -> Floats:
        """Return the number of votes for each sample and class, (samples, classes)."""
        ones = np.ones(len(self.rows), np.float32)
        return np.asarray(csr_array((ones, (self.rows, self.labels)), self.shape).toarray())


class Evidence(NamedTuple):
    """Scores for the true class, independent of a sample's own votes, and a normal prior on their weight."""

    scores: Floats  # (n, classes)
    weight_mode: float
    weight_std: float


def calibrate_evidence(
    sources: Sequence[Evidence], vote_counts: Floats, prior: Reals, is_trainable: Mask
) -> tuple[Floats, Reals]:
    """Return the log probabilities of each sample's true class before its own votes, and the pooled confusion matrix.

    `vote_counts` is (n, classes). A weight for each of `sources`, a bias per class and the matrix are fitted jointly,
    by the likelihood of the trainable samples' votes. Above MAX_FULL_MATRIX_CLASSES only the diagonal of the matrix is
    fitted, and the other cells of a row keep the proportions of the pseudocounts in `prior`.
    """
    source_count, class_count = len(sources), vote_counts.shape[1]
    weight_modes, weight_stds = np.array([source[1:] for source in sources]).T
    rows = np.flatnonzero(is_trainable)
    rows = rows[get_evenly_spaced_indices(len(rows), max(CALIBRATION_ROWS, CALIBRATION_ROWS_PER_CLASS * class_count))]
    train_evidence = np.stack([source.scores[rows] for source in sources])
    train_votes = csr_array(vote_counts[rows])
    class_sizes = train_votes.sum(axis=0)
    log_prior = np.log(prior)
    is_free = np.eye(class_count, dtype=bool) | (class_count <= MAX_FULL_MATRIX_CLASSES)
    # Each parameter is scaled by the number of labels that inform it, which preconditions L-BFGS.
    cell_sizes = prior + np.diag(class_sizes) / 10
    if not is_free.all():
        cell_sizes = np.diag(cell_sizes.sum(axis=1) - prior.diagonal())
    weight_sizes = len(rows) / 100 + 1 / weight_stds**2
    scale = 1 / np.sqrt(np.concatenate([weight_sizes, class_sizes / 4 + 1, cell_sizes[is_free] + 1]))

    def unpack_parameters(parameters: Reals) -> tuple[Reals, Reals, Reals]:
        weights, bias, free_cells = np.split(parameters * scale, [source_count, source_count + class_count])
        confusion_logits = log_prior.copy()
        confusion_logits[is_free] = free_cells
        return weights, bias, log_softmax(confusion_logits, axis=1)

    def compute_loss_and_gradient(parameters: Reals) -> tuple[float, Reals]:
        weights, bias, log_confusion = unpack_parameters(parameters)
        log_likelihood, weight_gradient, bias_gradient, cell_counts = _compute_likelihood(
            train_evidence, train_votes, weights, bias, log_confusion
        )
        cell_counts += prior
        log_posterior = (
            log_likelihood
            + (prior * log_confusion).sum()
            - (((weights - weight_modes) / weight_stds) ** 2).sum() / 2
            - bias @ bias / 8
        )
        gradients = [
            weight_gradient - (weights - weight_modes) / weight_stds**2,
            bias_gradient - bias / 4,
            (cell_counts - cell_counts.sum(axis=1, keepdims=True) * np.exp(log_confusion))[is_free],
        ]
        return -log_posterior, -np.concatenate(gradients) * scale

    # No warm start from the previous refit: its solution can be a local optimum of its noisier evidence.
    initial_parameters = np.concatenate([weight_modes, np.zeros(class_count), log_prior[is_free]]) / scale
    solution = minimize(
        compute_loss_and_gradient,
        initial_parameters,
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 60, "ftol": 1e-6},
    )
    weights, bias, log_confusion = unpack_parameters(solution.x)
    weighted_scores = (float(weight) * source.scores for weight, source in zip(weights, sources, strict=True))
    logits = sum(weighted_scores, bias.astype(np.float32))
    return log_softmax(logits, axis=1), np.exp(log_confusion)


def _compute_likelihood(
    evidence: Floats, vote_counts: csr_array, weights: Reals, bias: Reals, log_confusion: Reals
) -> tuple[float, Reals, Reals, Reals]:
    """Return the votes' log likelihood, its gradients for `weights` and `bias`, and the expected confusion counts."""
    label_logits, weights, bias = (
        np.ascontiguousarray(array, np.float32) for array in (log_confusion.T, weights, bias)
    )
    log_likelihood = 0.0
    weight_gradient, bias_gradient = np.zeros(len(weights)), np.zeros(len(bias))
    posteriors = vote_counts @ label_logits
    block_rows = max(1, BLOCK_SIZE // len(bias))
    for start in range(0, len(posteriors), block_rows):
        block_evidence = evidence[:, start : start + block_rows]
        block_posteriors = posteriors[start : start + block_rows]
        logits = np.einsum("k,knc->nc", weights, block_evidence) + bias
        block_posteriors += logits
        log_likelihood += _apply_softmax(block_posteriors) - _apply_softmax(logits)
        logit_gradient = np.subtract(block_posteriors, logits, out=logits)
        weight_gradient += np.einsum("knc,nc->kn", block_evidence, logit_gradient).sum(axis=1, dtype=np.float64)
        bias_gradient += logit_gradient.sum(axis=0)
    return log_likelihood, weight_gradient, bias_gradient, (vote_counts.T @ posteriors).T.astype(np.float64)


def _apply_softmax(logits: Floats) -> float:
    """Replace each row of `logits` with its softmax, and return the sum of the rows' log normalisers."""
    maxima = logits.max(axis=1, keepdims=True)
    logits -= maxima
    totals = np.exp(np.maximum(logits, MIN_LOGIT, out=logits), out=logits).sum(axis=1, keepdims=True)
    logits /= totals
    return float((np.log(totals, dtype=np.float64) + maxima).sum())


def compute_pooled_log_likelihood(vote_counts: Floats, confusion: Reals) -> Floats:
    """Return the log likelihood of `vote_counts` under each true class, (n, classes), for annotators that are alike."""
    return np.asarray(csr_array(vote_counts) @ np.log(confusion).T.astype(np.float32))


def compute_label_log_likelihood(
    log_probabilities: Floats, votes: Votes, prior: Reals, pooled_confusion: Reals, is_trainable: Mask
) -> Floats:
    """Return the log likelihood of each sample's votes under each true class, (n, classes).

    Each annotator's confusion matrix is estimated by Dawid and Skene's EM algorithm, starting from `pooled_confusion`,
    with the model's `log_probabilities`, (n, classes), as the class prior of each sample.
    """
    row_count, class_count = votes.shape
    if not votes.annotators.any():
        return compute_pooled_log_likelihood(votes.compute_counts(), pooled_confusion)
    if class_count > MAX_FULL_MATRIX_CLASSES:
        return _compute_likelihood_from_error_rates(log_probabilities, votes, pooled_confusion, is_trainable)
    annotator_count = _count_modelled_annotators(votes, class_count**2)
    columns = votes.annotators % annotator_count * class_count + votes.labels
    vote_matrix = csr_array(
        (np.ones(len(columns), np.float32), (votes.rows, columns)), shape=(row_count, annotator_count * class_count)
    )
    train_votes = vote_matrix[is_trainable].T.tocsr()

    def compute_log_likelihood(confusions: Reals) -> Floats:
        log_confusions = np.log(confusions).transpose(0, 2, 1).reshape(-1, class_count)
        return np.asarray(vote_matrix @ log_confusions.astype(np.float32))

    confusions = np.repeat(pooled_confusion[None], annotator_count, axis=0)
    for _ in range(EM_ITERATIONS):
        counts = train_votes @ softmax(log_probabilities + compute_log_likelihood(confusions), axis=1)[is_trainable]
        counts = counts.reshape(annotator_count, class_count, class_count).transpose(0, 2, 1)
        pooled_counts = counts.sum(axis=0) + prior
        counts = counts + POOLED_PSEUDOCOUNT * pooled_counts / pooled_counts.sum(axis=1, keepdims=True)
        confusions = counts / counts.sum(axis=2, keepdims=True)
    return compute_log_likelihood(confusions)


def _count_modelled_annotators(votes: Votes, cells_per_annotator: int) -> int:
    annotator_count = int(votes.annotators.max()) + 1
    return annotator_count if annotator_count * cells_per_annotator <= MAX_CELLS else 1


def _compute_likelihood_from_error_rates(
    log_probabilities: Floats, votes: Votes, pooled_confusion: Reals, is_trainable: Mask
) -> Floats:
    """Do the work of `compute_label_log_likelihood` for many classes, with an error rate per annotator and class.

    The wrong labels of a class are distributed as in `pooled_confusion`.
    """
    row_count, class_count = votes.shape
    annotator_count = _count_modelled_annotators(votes, class_count)
    annotators = votes.annotators % annotator_count
    ones = np.ones(len(votes.rows), np.float32)
    annotator_matrix = csr_array((ones, (votes.rows, annotators)), (row_count, annotator_count))
    pooled_rates = (1 - pooled_confusion.diagonal()).clip(1e-6)
    log_error_distribution = np.log(pooled_confusion / pooled_rates[:, None]).astype(np.float32)
    np.fill_diagonal(log_error_distribution, 0)
    error_log_likelihood = csr_array((ones, (votes.rows, votes.labels)), votes.shape) @ log_error_distribution.T

    def compute_log_likelihood(error_rates: Reals) -> Floats:
        log_likelihood = error_log_likelihood + annotator_matrix @ np.log(error_rates).astype(np.float32)
        np.add.at(log_likelihood, (votes.rows, votes.labels), -logit(error_rates[annotators, votes.labels]))
        return np.asarray(log_likelihood)

    error_rates = np.tile(pooled_rates, (annotator_count, 1))
    for _ in range(EM_ITERATIONS):
        posteriors = log_probabilities + compute_log_likelihood(error_rates)
        _apply_softmax(posteriors)
        posteriors[~is_trainable] = 0
        totals = annotator_matrix.T @ posteriors
        errors = totals.astype(np.float64)
        np.subtract.at(errors, (annotators, votes.labels), posteriors[votes.rows, votes.labels])
        overall_errors = errors.sum(axis=1) + POOLED_PSEUDOCOUNT * pooled_rates.mean()
        overall_rates = overall_errors / (totals.sum(axis=1) + POOLED_PSEUDOCOUNT)
        error_rates = (errors + ANNOTATOR_PSEUDOCOUNT * overall_rates[:, None]) / (totals + ANNOTATOR_PSEUDOCOUNT)
        error_rates = error_rates.clip(1e-6, 1 - 1e-6)
    return compute_log_likelihood(error_rates)
