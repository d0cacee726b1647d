"""Combining zero-shot class scores with a linear probe, as far as the labels so far confirm those scores."""

import numpy as np
from scipy.special import log_softmax, softmax

from siftlake.arrays import Floats, Ints

WEIGHTS = np.linspace(0, 1, 21, dtype=np.float32)  # the candidate factors on the zero-shot logits


def fit_zero_shot_weight(logits: Floats, labels: Ints) -> float:
    """Return the factor from 0 to 1 on (n, classes) `logits` that makes `labels` most likely; 1 without labels.

    The scores were not fitted on the labels, so this is a held-out estimate. Uninformative scores get about 0.
    """
    if not len(labels):
        return 1.0
    likelihoods = [log_softmax(weight * logits, axis=1)[np.arange(len(labels)), labels].sum() for weight in WEIGHTS]
    return float(WEIGHTS[np.argmax(likelihoods)])


def combine_with_probe(weighted_logits: Floats, probe_probabilities: Floats, probe_classes: Ints) -> Floats:
    """Return the (n, classes) product of both experts. The probe knows only the classes at `probe_classes`.

    A class that the probe has not seen is as likely to it as its average class.
    """
    log_ratios = np.zeros_like(weighted_logits)
    log_ratios[:, probe_classes] = np.log(probe_probabilities * len(probe_classes) + 1e-6)
    return np.asarray(softmax(weighted_logits + log_ratios, axis=1), np.float32)
