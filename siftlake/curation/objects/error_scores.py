"""Turns any evidence about an annotation into the probability of an error, by positive-unlabelled learning.

Errors are simulated in the data set's own annotations, and a classifier learns to tell them from the observed ones.
The observed ones are a mixture, so at the classifier's logit s their density over that of the simulated errors is

    rate + floor + exp(b - a * s).

`rate` is the number of real errors per annotated object, and its share is the probability of an error. The other terms
are from correct annotations; `floor` is from those on which the model fails so badly that they look like errors. The
data determine only `rate + floor`, and their priors divide it, so a weak model gives low scores, not false flags.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logsumexp, softmax

from siftlake.arrays import FOLD_COUNT, Floats, Ints
from siftlake.curation.noise_model import Reals
from siftlake.curation.objects.perceptron import FoldPerceptrons, Schedule, TrainingRows, fit_perceptrons

SUSPECT_PROBABILITY = 0.5
SCHEDULE = Schedule(
    32, epochs=12, min_steps=200, max_steps=600, learning_rate=0.01, weight_decay=0.1, min_deviation=0.3
)
TRIMMING_QUANTILE = 0.12  # of the simulated errors' logits; observed rows above it are left out of the second fit
MAX_TRIMMED_FRACTION = 0.05  # of the observed rows
MIN_SIMULATED_COUNT = 10
BIN_COUNT = 48
# The fit covers the highest logits: at least this fraction of the simulated ones, and this many observed ones.
FITTED_FRACTION = 0.85
MIN_FITTED_OBSERVED_COUNT = 80
# The ranges of log(rate + floor), log(a), and b at the lowest fitted logit. The priors are normal in these logarithms.
PARAMETER_RANGES = np.array([np.log([1e-4, 1]), np.log([0.25, 4]), [-12, 8]])
MEDIAN_RATE = 0.01
LOG_RATE_DEVIATION = 1.5
LOG_FLOOR_DEVIATION = 1
LOG_SLOPE_DEVIATION = 0.4
MIN_FLOOR = 2e-5
RATE_SHARES = expit(np.linspace(-10, 12, 45))  # of rate + floor
GRID_SIZE = 20
GRID_REFINEMENTS = 3
REFERENCE_RATE = 0.02  # the error rate at which the sensitivity is stated


@dataclass(frozen=True)
class Calibration:
    """The probability of one kind of error as a function of the logit."""

    logits: Floats  # ascending
    probabilities: Floats
    rate: float  # the estimated number of errors per annotated object
    sensitivity: float  # the fraction of errors that would be flagged if their rate were REFERENCE_RATE

    @classmethod
    def fit(
        cls,
        observed: Floats,
        simulated: Floats,
        simulated_per_object: float,
        trial_count: int,
        floor: float = MIN_FLOOR,
    ) -> "Calibration":
        """Fit to out-of-fold logits. `simulated` has those of `trial_count` errors that left any evidence.

        `floor` is the median of the floor's prior.
        """
        if len(simulated) < MIN_SIMULATED_COUNT:
            return cls(np.zeros(1, np.float32), np.zeros(1, np.float32), 0, 0)
        low = min([np.quantile(simulated, 1 - FITTED_FRACTION), *np.sort(observed)[-MIN_FITTED_OBSERVED_COUNT:][:1]])
        high = np.quantile(simulated, 0.98) + 1e-3
        observed_counts, simulated_counts = (
            np.histogram(np.minimum(logits, high), BIN_COUNT, (float(low), float(high)))[0]
            for logits in (observed, simulated)
        )
        distances = (np.arange(BIN_COUNT) + 0.5) * (high - low) / BIN_COUNT
        floor = max(floor, MIN_FLOOR)
        parameters, weights = _fit_posterior(observed_counts, simulated_counts, distances, simulated_per_object, floor)
        totals, slopes = np.exp(parameters[:, :2]).T[..., None]
        rates = totals * _divide_totals(totals, floor)[1][:, None]
        logits = np.linspace(low - 8, high + 2, 200)
        densities = totals + np.exp(parameters[:, 2:] - slopes * (logits - low))
        reference = np.interp(simulated, logits, weights @ (REFERENCE_RATE / (densities - rates + REFERENCE_RATE)))
        sensitivity = float((reference > SUSPECT_PROBABILITY).sum() / trial_count)
        return cls(logits, weights @ (rates / densities), float(weights @ rates[:, 0]), sensitivity)

    def get_probabilities(self, logits: Floats) -> Floats:
        return np.asarray(np.interp(logits, self.logits, self.probabilities), np.float32)


def _divide_totals(totals: Floats, floor: float) -> tuple[Floats, Floats]:
    """Return the log prior density of each value of rate + floor in `totals`, (n, 1), and the rate's expected share."""
    distinct_totals, indices = np.unique(totals.ravel(), return_inverse=True)
    rate_scores = np.log(distinct_totals[:, None] * RATE_SHARES / MEDIAN_RATE) / LOG_RATE_DEVIATION
    floor_scores = np.log(distinct_totals[:, None] * (1 - RATE_SHARES) / floor) / LOG_FLOOR_DEVIATION
    log_densities = -(rate_scores**2 + floor_scores**2) / 2
    return logsumexp(log_densities, axis=1)[indices], (softmax(log_densities, axis=1) @ RATE_SHARES)[indices]


def _fit_posterior(
    observed_counts: Ints, simulated_counts: Ints, distances: Reals, simulated_per_object: float, floor: float
) -> tuple[Floats, Floats]:
    """Return plausible parameters, (n, 3), and their posterior weights, from a grid that shrinks around them."""
    ranges = PARAMETER_RANGES
    for _ in range(GRID_REFINEMENTS):
        grid = np.stack(np.meshgrid(*np.linspace(ranges[:, 0], ranges[:, 1], GRID_SIZE).T), axis=3).reshape(-1, 3)
        log_totals, log_slopes, intercepts = grid.T[..., None]
        odds = (np.exp(log_totals) + np.exp(intercepts - np.exp(log_slopes) * distances)) / simulated_per_object
        log_posteriors = np.log(odds) @ observed_counts - np.log1p(odds) @ (observed_counts + simulated_counts)
        log_posteriors += _divide_totals(np.exp(log_totals), floor)[0] - (grid[:, 1] / LOG_SLOPE_DEVIATION) ** 2 / 2
        is_plausible = log_posteriors > log_posteriors.max() - 7
        margins = 2 * np.ptp(ranges, axis=1) / GRID_SIZE
        ranges = np.column_stack([grid[is_plausible].min(axis=0) - margins, grid[is_plausible].max(axis=0) + margins])
    return grid[is_plausible], softmax(log_posteriors[is_plausible])


@dataclass(frozen=True)
class ErrorClassifier:
    """Tells simulated errors of several kinds from observed annotations, with one model for each fold."""

    models: FoldPerceptrons

    @classmethod
    def fit(cls, features: Floats, kinds: Ints, folds: Ints, kind_count: int, seed: int) -> "ErrorClassifier":
        """`kinds` is 0 for an observed row, and from 1 to `kind_count` for a simulated error."""
        targets = np.eye(kind_count + 1, dtype=np.float32)[kinds][:, None]
        return cls(fit_perceptrons(TrainingRows.for_classes(features, targets, folds), FOLD_COUNT, SCHEDULE, seed))

    @classmethod
    def fit_trimmed(cls, features: Floats, kinds: Ints, folds: Ints, seed: int) -> "ErrorClassifier":
        """Fit to one kind of error, then again without the observed rows that look like errors.

        Real errors among the observed rows would otherwise teach the classifier that their like is normal.
        """
        logits = cls.fit(features, kinds, folds, 1, seed).compute_logits(features, folds)[:, 0]
        cutoff = float(np.quantile(logits[kinds > 0], TRIMMING_QUANTILE))
        if not kinds.all():
            cutoff = max(cutoff, float(np.quantile(logits[kinds == 0], 1 - MAX_TRIMMED_FRACTION)))
        is_kept = (kinds > 0) | (logits <= cutoff)
        return cls.fit(features[is_kept], kinds[is_kept], folds[is_kept], 1, seed)

    def compute_logits(self, features: Floats, folds: Ints | int) -> Floats:
        """Return the out-of-fold log odds of each kind of error against an observed row, (n, kinds)."""
        logits = np.empty((len(features), self.models.logit_shape[1]), np.float32)
        for fold in np.unique(folds):
            rows = np.broadcast_to(folds == fold, len(features))
            logits[rows] = self.models.predict(features[rows], fold)[0][:, 0]
        return logits[:, 1:] - logits[:, :1]
