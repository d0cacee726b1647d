"""Reduces the label posteriors to the scores that `audit` and `clean` report, per sample, annotator and class."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from siftlake.arrays import Floats, Ints, Mask
from siftlake.curation.annotators import compute_consensus, estimate_annotator_quality
from siftlake.curation.label_issues import estimate_label_posteriors
from siftlake.curation.noise_model import Reals, Votes


class LabelledSamples(NamedTuple):
    """The label check's input, apart from the vectors."""

    votes: Votes
    is_named_vote: Mask  # per vote: its annotator has a name
    labels: Ints  # per sample: the current label
    groups: Ints  # per sample
    is_trainable: Mask  # per sample
    predictions: Floats | None = None  # (samples, classes): a network's probabilities, or zero if it was trained on one

    def list_arrays(self) -> list[NDArray[Any]]:
        """Return every array, for hashing."""
        arrays = [self.votes.rows, self.votes.annotators, self.votes.labels, *self[1:]]
        return [array for array in arrays if array is not None]


class LabelScores(NamedTuple):
    # Per sample:
    error_probability: Floats  # of the current label
    top_class: Ints
    second_class: Ints
    consensus: Ints
    consensus_confidence: Floats
    consensus_agreement: Floats
    annotator_count: Ints
    has_named_vote: Mask  # a named annotator voted for the consensus
    # Per annotator:
    annotator_label_count: Ints
    annotator_quality: Reals
    annotator_agreement: Reals
    # Per class:
    is_weak: Mask
    is_unrecognised: Mask
    # A scalar: whether the `predictions` were part of the evidence.
    uses_predictions: Mask


def score_labels(
    vectors: NDArray[Any], samples: LabelledSamples, seed: int, other_vectors: Sequence[Floats] = ()
) -> LabelScores:
    """Run the label check on `samples`, whose embeddings are `vectors`, (n, dim), and each of `other_vectors`."""
    votes = samples.votes
    posteriors = estimate_label_posteriors(
        vectors, votes, samples.groups, samples.is_trainable, seed, other_vectors, samples.predictions
    )
    del vectors
    consensus = compute_consensus(posteriors.probabilities, votes)
    annotators = estimate_annotator_quality(posteriors.probabilities, votes)
    second_class, top_class = np.argpartition(posteriors.probabilities, -2, axis=1)[:, -2:].T.copy()
    is_named_consensus_vote = samples.is_named_vote & (votes.labels == consensus.label[votes.rows])
    return LabelScores(
        error_probability=1 - posteriors.probabilities[np.arange(len(samples.labels)), samples.labels],
        top_class=top_class,
        second_class=second_class,
        consensus=consensus.label,
        consensus_confidence=consensus.confidence,
        consensus_agreement=consensus.agreement,
        annotator_count=consensus.annotator_count,
        has_named_vote=np.bincount(votes.rows, is_named_consensus_vote) > 0,
        annotator_label_count=annotators.label_count,
        annotator_quality=annotators.quality,
        annotator_agreement=annotators.agreement,
        is_weak=posteriors.is_weak,
        is_unrecognised=posteriors.is_unrecognised,
        uses_predictions=np.array(posteriors.uses_predictions),
    )
