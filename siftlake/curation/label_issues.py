"""Estimates each labelled sample's true class from its embeddings, its labels and a model of the label noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import expit, log_softmax, softmax
from threadpoolctl import threadpool_limits

from siftlake.arrays import FOLD_COUNT, Floats, Ints, Mask, assign_grouped_folds
from siftlake.curation.label_evidence import (
    blend_scores,
    build_group_evidence,
    build_score_evidence,
    build_similarity_evidence,
    count_group_labels,
)
from siftlake.curation.model_errors import compute_off_diagonal_medians, separate_model_errors
from siftlake.curation.noise_model import (
    MAX_FULL_MATRIX_CLASSES,
    Evidence,
    Reals,
    Votes,
    calibrate_evidence,
    compute_label_log_likelihood,
    compute_pooled_log_likelihood,
)
from siftlake.curation.noise_prior import estimate_empirical_prior, estimate_initial_prior, normalise_off_diagonal
from siftlake.curation.out_of_fold import OutOfFoldRidge, fit_kernel_features, subsample_training_rows

REFIT_COUNT = 2
# A small set gets more folds, so that each model is fitted on nearly all of its labels.
SMALL_SET_FOLD_COUNT = 20
MAX_SMALL_SET_SIZE = 5000
MIN_GROUPED_FRACTION = 0.03  # of the samples; fewer cannot show how far a group's labels agree
MIN_GROUP_ERROR_SHARE = 0.02  # of the wrong labels
CLASS_TRUST_EXPONENT = 3  # see `_compute_log_trust`
# The temperature of the votes is at most 1 + MAX_TEMPERING; see `_estimate_vote_temperature`.
MAX_TEMPERING = 0.6
TEMPERING_RATE = 2.0
HUMAN_NOISE_PRIOR_LOGIT = -2.0
# A network's predictions are used if they cover this many trainable samples.
MIN_PREDICTED_COUNT = 50
MIN_PREDICTED_PROBABILITY = 0.01
PREDICTION_WEIGHT_STD = 0.3
# A network that confirms this fraction of the labels that are this likely to be wrong was probably trained on them.
MAX_CONFIRMED_SUSPECT_FRACTION = 0.35
CONFIDENT_SUSPECT_PROBABILITY = 0.8
MIN_TRUSTED_RECALL = 0.85
# A class is checked only if the model confirms this fraction of its labels, in this many groups.
MIN_CONFIRMED_FRACTION = 0.2
MIN_CONFIRMED_GROUPS = 2


@dataclass(frozen=True)
class LabelPosteriors:
    probabilities: Floats  # (n, classes): the posterior of the true class; each row sums to 1
    is_weak: Mask  # per class: the model often confuses it with another
    is_unrecognised: Mask  # per class: the model cannot recognise it, so its labels are accepted unchecked
    uses_predictions: bool  # whether a network's predictions were part of the evidence


class NoiseFit(NamedTuple):
    log_probabilities: Floats  # (n, classes): of the true class, before the sample's own votes
    confusion: Reals  # (true class, label)
    log_posteriors: Floats  # (n, classes): after the votes
    counts: Reals  # (true class, label): the expected number of trainable votes
    prior: Reals  # the pseudocounts for the next fit

    def estimate_uniform_rate(self) -> float:
        """Return the part of the noise rate that is spread evenly over the other classes."""
        error_rates = compute_off_diagonal_medians(self.confusion)
        return float((len(error_rates) - 1) * np.average(error_rates, weights=self.counts.sum(axis=1)))


class NoisyLabels:
    """The votes of a set of samples, and the inference of their true classes from given evidence."""

    def __init__(self, votes: Votes, groups: Ints, is_trainable: Mask) -> None:
        self.votes, self.is_trainable = votes, is_trainable
        self.vote_counts = votes.compute_counts()
        self.vote_fractions = self.vote_counts / self.vote_counts.sum(axis=1, keepdims=True)
        self.labels = self.vote_counts.argmax(axis=1)
        self.label_cells = np.arange(len(self.labels)), self.labels
        self.groups = groups
        self.has_group = np.bincount(groups, is_trainable)[groups] > is_trainable

    @cached_property
    def group_counts(self) -> Floats:
        return count_group_labels(self.vote_fractions, self.groups, self.is_trainable)

    def fit_noise(self, sources: Sequence[Evidence], prior: Reals) -> NoiseFit:
        """Calibrate `sources` jointly with a confusion matrix that has the pseudocounts `prior`."""
        fit = self.apply_votes(*calibrate_evidence(sources, self.vote_counts, prior, self.is_trainable))
        separated = separate_model_errors(fit.log_probabilities, fit.confusion)
        return self.apply_votes(*separated)._replace(prior=fit.prior)  # the next calibration fits both kinds of error

    def apply_votes(self, log_probabilities: Floats, confusion: Reals) -> NoiseFit:
        log_likelihood = compute_pooled_log_likelihood(self.vote_counts, confusion)
        log_posteriors = log_softmax(log_probabilities + log_likelihood, axis=1)
        trainable_votes = csr_array(self.vote_counts[self.is_trainable])
        counts = (trainable_votes.T @ np.exp(log_posteriors[self.is_trainable])).T.astype(np.float64)
        return NoiseFit(log_probabilities, confusion, log_posteriors, counts, estimate_empirical_prior(counts))

    def fit_hypotheses(self, scores: Floats, priors: Sequence[Reals]) -> list[NoiseFit]:
        """Return the fit to the regression's `scores` and, if there are groups, a second with each group's labels."""
        evidence = build_score_evidence(scores)
        sources = [evidence, build_similarity_evidence(evidence)]
        fits = [self.fit_noise(sources, priors[0])]
        if self.has_group[self.is_trainable].mean() >= MIN_GROUPED_FRACTION:
            fits.append(self.fit_noise([*sources, build_group_evidence(self.group_counts)], priors[-1]))
        return fits

    def _merge_posteriors(self, fits: Sequence[NoiseFit], log_posteriors: Sequence[Floats]) -> Floats:
        """Merge the `log_posteriors` of the results of `fit_hypotheses`.

        The second fit assumes independent errors, so it accepts a group that is mislabelled as a whole. The noise that
        only the first fit finds is attributed to such groups, and added to the odds of the labels that a group shares.
        """
        is_compared = self.has_group & self.is_trainable
        total_rate, independent_rate = (
            1 - np.exp(fit.log_posteriors[self.label_cells][is_compared]).mean() for fit in fits
        )
        group_error_share = max(1 - independent_rate / (total_rate + 1e-9), MIN_GROUP_ERROR_SHARE)
        support = self.group_counts[self.label_cells] / self.group_counts.sum(axis=1).clip(1)
        log_trust = self._compute_log_trust(fits[0])
        group_logits, independent_logits = (values - values[self.label_cells][:, None] for values in log_posteriors)
        with np.errstate(divide="ignore"):
            group_logits += (np.log(group_error_share * support) + log_trust[self.labels])[:, None] + log_trust
        group_logits[self.label_cells] = -np.inf
        return np.asarray(softmax(np.logaddexp(group_logits, independent_logits), axis=1))

    def _compute_log_trust(self, fit: NoiseFit) -> Floats:
        """Return the log weight, per class, of a prediction that contradicts a whole group.

        A model errs on whole groups too, so the weight falls with the fraction of the class's labels that it confirms.
        """
        is_confirmed = self.is_trainable & (fit.log_probabilities.argmax(axis=1) == self.labels)
        fractions = self.vote_fractions[is_confirmed].sum(axis=0) / self.vote_fractions[self.is_trainable].sum(axis=0)
        with np.errstate(divide="ignore"):
            return np.asarray(CLASS_TRUST_EXPONENT * np.log(fractions * (fractions >= MIN_CONFIRMED_FRACTION)))

    def compute_final_posteriors(self, fits: Sequence[NoiseFit]) -> Floats:
        """Return the posteriors under the results of `fit_hypotheses`, with a confusion matrix per annotator."""
        log_posteriors = []
        for fit in fits:
            log_likelihood = compute_label_log_likelihood(
                fit.log_probabilities, self.votes, fit.prior, fit.confusion, self.is_trainable
            )
            temperature = _estimate_vote_temperature(fit, self.is_trainable)
            log_posteriors.append(log_softmax(fit.log_probabilities + log_likelihood / temperature, axis=1))
        return self._merge_posteriors(fits, log_posteriors) if len(fits) > 1 else np.exp(log_posteriors[0])

    def can_use_predictions(self, predictions: Floats, fit: NoiseFit) -> bool:
        """Return whether `predictions` are numerous enough to be weighted, and do not repeat the suspect labels."""
        is_used = predictions.any(axis=1) & self.is_trainable
        is_suspect = np.exp(fit.log_posteriors[self.label_cells]) < 1 - CONFIDENT_SUSPECT_PROBABILITY
        is_confirmed = (predictions.argmax(axis=1) == self.labels)[is_used & is_suspect]
        has_memorised_labels = is_confirmed.sum() > MAX_CONFIRMED_SUSPECT_FRACTION * len(is_confirmed)
        return bool(is_used.sum() >= MIN_PREDICTED_COUNT and not has_memorised_labels)

    def add_predictions(self, predictions: Floats, fit: NoiseFit) -> NoiseFit:
        """Return `fit` with a network's `predictions` as a second expert on the rows that have one."""
        rows = np.flatnonzero(predictions.any(axis=1))
        sources = [
            Evidence(fit.log_probabilities[rows], 1, PREDICTION_WEIGHT_STD),
            Evidence(np.log(predictions[rows] + MIN_PREDICTED_PROBABILITY), 0, PREDICTION_WEIGHT_STD),
        ]
        log_probabilities = fit.log_probabilities.copy()
        prior = fit.prior + fit.counts
        log_probabilities[rows] = calibrate_evidence(sources, self.vote_counts[rows], prior, self.is_trainable[rows])[0]
        return self.apply_votes(log_probabilities, fit.confusion)


def estimate_label_posteriors(
    vectors: NDArray[Any],
    votes: Votes,
    groups: Ints,
    is_trainable: Mask,
    seed: int,
    other_vectors: Sequence[NDArray[Any]] = (),
    predictions: Floats | None = None,
) -> LabelPosteriors:
    """Return the posterior of each sample's true class, from `vectors`, (n, dim), and `votes`.

    Cross-validation keeps each of `groups`, (n,), in one fold. Samples outside `is_trainable` are scored but never
    fitted. Every sample must have a vote, and every class a trainable one. `other_vectors` are the samples' embeddings
    by other encoders. `predictions`, (n, classes), are a network's probabilities for the samples that it was not
    trained on, and zero for the others.
    """
    samples = NoisyLabels(votes, groups, is_trainable)
    labels = samples.labels
    is_small = len(labels) <= MAX_SMALL_SET_SIZE and votes.shape[1] <= MAX_FULL_MATRIX_CLASSES
    strata = np.where(is_trainable, labels, -1)
    folds = assign_grouped_folds(strata, groups, seed, SMALL_SET_FOLD_COUNT if is_small else FOLD_COUNT)
    is_fitted = subsample_training_rows(labels, is_trainable, seed)
    ridges = [OutOfFoldRidge(fit_kernel_features(array, seed), folds, is_fitted) for array in (vectors, *other_vectors)]

    def predict_scores(targets: Floats) -> Floats:
        return blend_scores([ridge.predict(targets) for ridge in ridges], samples.vote_fractions, is_fitted)

    with threadpool_limits(1, "blas"):  # the remaining matrices are small, and NumPy's and SciPy's pools contend
        scores = predict_scores(samples.vote_fractions)
        fits = samples.fit_hypotheses(scores, [estimate_initial_prior(labels[is_trainable], scores[is_trainable])])
        for _ in range(REFIT_COUNT):
            scores = predict_scores(np.exp(fits[-1].log_posteriors))
            fits = samples.fit_hypotheses(scores, [fit.prior for fit in fits])
        uses_predictions = False
        if predictions is not None and (uses_predictions := samples.can_use_predictions(predictions, fits[-1])):
            fits = [samples.add_predictions(predictions, fit) for fit in fits]
        posteriors = samples.compute_final_posteriors(fits)
    recall = _estimate_recall(np.exp(fits[-1].log_probabilities[is_trainable]))
    is_unrecognised = _find_unconfirmed_classes(
        posteriors[is_trainable], labels[is_trainable], groups[is_trainable], fits[-1].estimate_uniform_rate()
    )
    is_unrecognised |= recall < MIN_CONFIRMED_FRACTION
    posteriors[is_unrecognised[labels]] = samples.vote_fractions[is_unrecognised[labels]]
    return LabelPosteriors(posteriors, recall < MIN_TRUSTED_RECALL, is_unrecognised, uses_predictions)


def _estimate_vote_temperature(fit: NoiseFit, is_trainable: Mask) -> float:
    """Return the divisor of the votes' log likelihood: above 1 if the wrong labels look like people's mistakes.

    People err most on the images that the model also finds hard, and a confusion matrix takes those errors for the
    model's uncertainty. Such noise has two signs: it favours the classes that the model confuses, unlike random
    labels, and it also reaches all other classes, unlike a swap between two.
    """
    probabilities = np.exp(fit.log_probabilities[is_trainable])
    class_count = probabilities.shape[1]
    is_error = ~np.eye(class_count, dtype=bool)
    model_confusion = normalise_off_diagonal(probabilities.T @ probabilities)
    log_likelihood_ratio = fit.counts[is_error] @ np.log((class_count - 1) * model_confusion[is_error])
    uncertainty = 1 - probabilities.max(axis=1).mean()
    tempering = min(MAX_TEMPERING, TEMPERING_RATE * fit.estimate_uniform_rate() / (uncertainty + 1e-6))
    return float(1 + tempering * expit(log_likelihood_ratio + HUMAN_NOISE_PRIOR_LOGIT))


def _estimate_recall(probabilities: Floats) -> Floats:
    """Return each class's expected recall under the model's own `probabilities`."""
    true_positives = np.bincount(probabilities.argmax(axis=1), probabilities.max(axis=1), probabilities.shape[1])
    return np.asarray(true_positives / (probabilities.sum(axis=0) + 1e-9))


def _find_unconfirmed_classes(posteriors: Floats, labels: Ints, groups: Ints, uniform_rate: float) -> Mask:
    """The labels that noise at `uniform_rate` adds to a class, which can outnumber a rare one's own, do not count."""
    class_count = posteriors.shape[1]
    is_confirmed = posteriors.argmax(axis=1) == labels
    label_counts = np.bincount(labels, minlength=class_count)
    class_sizes = label_counts - uniform_rate * (len(labels) - label_counts) / (class_count - 1)
    confirmed_counts = np.bincount(labels[is_confirmed], minlength=class_count)
    confirmed_pairs = np.unique(np.column_stack([labels, groups])[is_confirmed], axis=0)
    group_counts = np.bincount(confirmed_pairs[:, 0], minlength=class_count)
    return np.asarray((confirmed_counts < MIN_CONFIRMED_FRACTION * class_sizes) | (group_counts < MIN_CONFIRMED_GROUPS))
