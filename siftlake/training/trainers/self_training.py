"""Self-training: a probe is refitted on its own predictions for the unlabelled samples, smoothed over their graph.

The result is still a linear model, so it predicts new images without the graph.
"""

import numpy as np

from siftlake.arrays import Floats, Ints, Mask, predict_linear_probabilities
from siftlake.index.neighbour_projection import PoolStructure
from siftlake.training.trainers.linear_probe import (
    INVERSE_PENALTIES,
    LinearProbe,
    ProbeHyperparameters,
    fit_with_hyperparameters,
)
from siftlake.training.trainers.long_tail import compute_sample_weights

TEACHER_LOGIT_SCALE = 3  # a probe on few labels is underconfident
PROPAGATION_STEPS = 4
NEIGHBOUR_WEIGHT = 0.5  # of the neighbours' mean in each step; the rest is the sample's own prediction
SINKHORN_STEPS = 5
LABEL_WEIGHT = 0.5  # of all labels together, relative to all pseudo-labels
INVERSE_PENALTY_FACTOR = 4  # of the student, relative to the teacher


def fit_self_trained_probe(vectors: Floats, labels: Ints, is_synthetic: Mask, structure: PoolStructure) -> LinearProbe:
    """Fit a teacher on the `labels` of (n, dim) `vectors`, and return a student that also fits its pseudo-labels.

    `labels` is numbered from 0 without gaps. The pseudo-labels are for `structure.vectors`.
    """
    label_weights = compute_sample_weights(labels, is_synthetic)
    class_count, inverse_penalty = int(labels.max()) + 1, INVERSE_PENALTIES[0] * float(label_weights.mean())
    projection = structure.select_projection(vectors[~is_synthetic], labels[~is_synthetic])
    teacher = fit_with_hyperparameters(
        ProbeHyperparameters(inverse_penalty, projection), vectors, labels, class_count, label_weights
    )
    probabilities = predict_linear_probabilities(TEACHER_LOGIT_SCALE * teacher.weights, structure.vectors)
    probabilities = _propagate_probabilities(probabilities, structure)
    confidences = probabilities.max(axis=1)
    label_weights *= LABEL_WEIGHT * confidences.sum() / label_weights.sum()
    all_labels = np.concatenate([labels, probabilities.argmax(axis=1)])
    if projection is structure.projections.neighbour:  # thousands of pseudo-labels need less of the graph's help
        projection = structure.projections.blended
    return fit_with_hyperparameters(
        ProbeHyperparameters(INVERSE_PENALTY_FACTOR * inverse_penalty * len(labels) / len(all_labels), projection),
        np.concatenate([vectors, structure.vectors]),
        all_labels,
        class_count,
        np.concatenate([label_weights, confidences]),
    )


def _propagate_probabilities(probabilities: Floats, structure: PoolStructure) -> Floats:
    """Smooth (samples, classes) `probabilities` over the graph and sharpen them, preserving each class's total.

    Without that constraint the large classes would absorb the small ones. A uniform prior would instead be wrong for
    an imbalanced pool.
    """
    smoothed = probabilities
    for _ in range(PROPAGATION_STEPS):
        smoothed = NEIGHBOUR_WEIGHT * (structure.transitions @ smoothed) + (1 - NEIGHBOUR_WEIGHT) * probabilities
    sharpened = np.square(smoothed) + np.float32(1e-9)
    class_totals = probabilities.sum(axis=0)
    for _ in range(SINKHORN_STEPS):
        sharpened /= sharpened.sum(axis=1, keepdims=True)
        sharpened *= (class_totals + 1e-6) / sharpened.sum(axis=0)
    return np.asarray(sharpened / sharpened.sum(axis=1, keepdims=True))
