"""One-hidden-layer perceptrons for all folds of a cross-validation, trained together in NumPy.

The folds share each minibatch, so their first layers are one matrix product, and PyTorch is never imported.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Floats, Ints

BATCH_SIZE = 256
WARMUP_STEPS = 20
DROPOUT_MASK_COUNT = 512
MOMENTUM_DECAY = 0.9
VARIANCE_DECAY = 0.99
STATISTICS_ROW_COUNT = 4096


class TrainingRows(NamedTuple):
    features: NDArray[Any]  # (n, dim)
    class_targets: NDArray[Any]  # (n, softmaxes, classes): distributions, each scaled by its weight in the loss
    offsets: Floats  # (n, k): regression targets for the Huber loss; k may be 0
    offset_weights: Floats  # (n,)
    folds: Ints  # (n,): the model with this index is not trained on the row

    @classmethod
    def for_classes(cls, features: NDArray[Any], class_targets: NDArray[Any], folds: Ints) -> "TrainingRows":
        """Return rows without regression targets."""
        row_count = len(features)
        return cls(
            features, class_targets, np.zeros((row_count, 0), np.float32), np.zeros(row_count, np.float32), folds
        )

    @classmethod
    def concatenate(cls, parts: Iterable["TrainingRows"]) -> "TrainingRows":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Schedule:
    hidden_units: int
    epochs: float
    min_steps: int
    max_steps: int
    learning_rate: float
    weight_decay: float
    dropout: float = 0  # the fraction of the features that each row loses in training
    min_deviation: float = 1e-3  # a feature is divided by at least this


@dataclass(frozen=True)
class FoldPerceptrons:
    """Each array's first axis is the fold."""

    hidden_weights: Floats  # (folds, dim, hidden units), for features that are not standardised
    hidden_biases: Floats
    output_weights: Floats  # (folds, hidden units, softmaxes * classes + offsets)
    output_biases: Floats
    logit_shape: tuple[int, ...]  # softmaxes, classes

    def predict(self, features: Floats, fold: int) -> tuple[Floats, Floats]:
        """Return logits (n, softmaxes, classes) and offsets (n, k), by the model that was not trained on `fold`.

        If every model was trained on it, the last one is used.
        """
        fold = min(fold, len(self.hidden_weights) - 1)
        hidden = np.maximum(features @ self.hidden_weights[fold] + self.hidden_biases[fold], 0)
        outputs = hidden @ self.output_weights[fold] + self.output_biases[fold]
        logit_count = math.prod(self.logit_shape)
        return outputs[:, :logit_count].reshape(len(features), *self.logit_shape), outputs[:, logit_count:]


def compute_softmax(logits: Floats) -> Floats:
    """Return the softmax over the last axis. Its sums are a matrix product, which is faster over a short axis."""
    values = np.exp(logits.clip(-30, 30))
    return np.asarray(values / (values @ np.ones(values.shape[-1], np.float32))[..., None])


def fit_perceptrons(rows: TrainingRows, model_count: int, schedule: Schedule, seed: int) -> FoldPerceptrons:
    """Train `model_count` models with AdamW and a learning rate that decays linearly."""
    rng = np.random.default_rng(seed)
    row_count, dim = rows.features.shape
    sample = rows.features[rng.integers(row_count, size=STATISTICS_ROW_COUNT)].astype(np.float32)
    mean, scale = sample.mean(axis=0), 1 / np.maximum(sample.std(axis=0), np.float32(schedule.min_deviation))
    unit_count = schedule.hidden_units
    output_count = rows.class_targets[0].size + rows.offsets.shape[1]
    parameters = [
        rng.standard_normal((dim, model_count * unit_count), np.float32) * np.float32(0.5 / math.sqrt(dim)),
        np.zeros(model_count * unit_count, np.float32),
        rng.standard_normal((model_count, unit_count, output_count), np.float32) * np.float32(0.3 / unit_count**0.5),
        np.zeros((model_count, 1, output_count), np.float32),
    ]
    parameters[3][..., : rows.class_targets[0].size] = _compute_prior_logits(rows.class_targets).ravel()
    moments = [(np.zeros_like(parameter), np.zeros_like(parameter)) for parameter in parameters]
    step_count = int(np.clip(schedule.epochs * row_count / BATCH_SIZE, schedule.min_steps, schedule.max_steps))
    order = np.resize(rng.permutation(row_count), (step_count, BATCH_SIZE))
    dropout_scales = scale / (1 - schedule.dropout) * (rng.random((DROPOUT_MASK_COUNT, dim)) >= schedule.dropout)
    for step, indices in enumerate(order, 1):
        batch = TrainingRows._make(array[indices] for array in rows)
        features = (batch.features - mean) * dropout_scales[rng.integers(len(dropout_scales), size=BATCH_SIZE)]
        gradients = _compute_gradients(parameters, batch._replace(features=features))
        rate = schedule.learning_rate * min(step / WARMUP_STEPS, 1 - (step - 1) / step_count)
        for parameter, gradient, (momentum, variance) in zip(parameters, gradients, moments, strict=True):
            parameter *= 1 - rate * schedule.weight_decay
            parameter -= _compute_adam_update(gradient, momentum, variance, rate, step)
    hidden_weights = parameters[0] * scale[:, None]
    return FoldPerceptrons(
        np.ascontiguousarray(hidden_weights.reshape(dim, model_count, unit_count).transpose(1, 0, 2)),
        (parameters[1] - mean @ hidden_weights).reshape(model_count, unit_count),
        parameters[2],
        parameters[3][:, 0],
        rows.class_targets.shape[1:],
    )


def _compute_prior_logits(class_targets: NDArray[Any]) -> Floats:
    log_counts = np.log(class_targets.sum(axis=0, dtype=np.float32) + 1)
    return np.asarray(log_counts - log_counts.mean(axis=1, keepdims=True))


def _compute_gradients(parameters: list[Floats], batch: TrainingRows) -> list[Floats]:
    hidden_weights, hidden_biases, output_weights, output_biases = parameters
    model_count, row_count = len(output_weights), len(batch.features)
    hidden = np.maximum(batch.features @ hidden_weights + hidden_biases, 0)
    hidden_by_model = hidden.reshape(row_count, model_count, -1).transpose(1, 0, 2)
    errors = hidden_by_model @ output_weights + output_biases  # the outputs, until they are overwritten
    targets = batch.class_targets.astype(np.float32)
    logit_count = targets[0].size
    probabilities = compute_softmax(errors[..., :logit_count].reshape(model_count, *targets.shape))
    class_errors = probabilities * targets.sum(axis=2, keepdims=True) - targets
    errors[..., :logit_count] = class_errors.reshape(model_count, row_count, -1)
    errors[..., logit_count:] = (errors[..., logit_count:] - batch.offsets).clip(-1, 1) * batch.offset_weights[:, None]
    errors *= (batch.folds != np.arange(model_count)[:, None])[..., None]
    hidden_errors = (errors @ output_weights.transpose(0, 2, 1)).transpose(1, 0, 2).reshape(row_count, -1)
    hidden_errors *= hidden > 0
    return [
        batch.features.T @ hidden_errors,
        hidden_errors.sum(axis=0),
        hidden_by_model.transpose(0, 2, 1) @ errors,
        errors.sum(axis=1, keepdims=True),
    ]


def _compute_adam_update(gradient: Floats, momentum: Floats, variance: Floats, rate: float, step: int) -> Floats:
    """Update the unnormalised sums `momentum` and `variance` in place, and overwrite `gradient` with the update."""
    momentum *= MOMENTUM_DECAY
    momentum += gradient
    variance *= VARIANCE_DECAY
    variance += np.square(gradient, out=gradient)
    momentum_scale = (1 - MOMENTUM_DECAY) / (1 - MOMENTUM_DECAY**step)
    variance_scale = (1 - VARIANCE_DECAY) / (1 - VARIANCE_DECAY**step)
    update = np.sqrt(variance, out=gradient)
    update += 1e-3
    np.divide(momentum, update, out=update)
    update *= rate * momentum_scale / math.sqrt(variance_scale)
    return np.asarray(update)
