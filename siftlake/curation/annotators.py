"""Consensus labels and annotator quality, from the votes of several annotators."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from siftlake.arrays import Floats, Ints
from siftlake.curation.noise_model import Reals, Votes


@dataclass(frozen=True)
class Consensus:
    """Each array has one entry per sample."""

    label: Ints  # the most probable of the classes that received a vote
    confidence: Floats  # the probability that it is the true class
    agreement: Floats  # the fraction of the sample's annotators who voted for it
    annotator_count: Ints


def compute_consensus(posteriors: Floats, votes: Votes) -> Consensus:
    """Return each sample's consensus, given the `posteriors` of its true class, (samples, classes)."""
    vote_counts = votes.compute_counts()
    rows = np.arange(len(posteriors))
    labels = np.where(vote_counts > 0, posteriors, -1).argmax(axis=1)
    totals = vote_counts.sum(axis=1)
    return Consensus(labels, posteriors[rows, labels], vote_counts[rows, labels] / totals, totals.astype(np.int64))


class AnnotatorQuality(NamedTuple):
    """Each array has one entry per annotator."""

    label_count: Ints
    quality: Reals  # the expected fraction of correct labels
    agreement: Reals  # the fraction of other annotators' votes on the same samples that agree; NaN if there are none


def estimate_annotator_quality(posteriors: Floats, votes: Votes) -> AnnotatorQuality:
    """Return each annotator's statistics, given the `posteriors` of the true classes, (samples, classes)."""
    vote_counts = votes.compute_counts()
    label_counts = np.bincount(votes.annotators)
    correct_counts = np.bincount(votes.annotators, posteriors[votes.rows, votes.labels])
    agreeing_counts = np.bincount(votes.annotators, vote_counts[votes.rows, votes.labels] - 1)
    other_counts = np.bincount(votes.annotators, vote_counts.sum(axis=1)[votes.rows] - 1)
    with np.errstate(invalid="ignore"):
        return AnnotatorQuality(label_counts, correct_counts / label_counts, agreeing_counts / other_counts)
