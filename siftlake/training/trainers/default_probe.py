"""The choice of method for the probe that `train` stores, and that `outlook` and `simulate` score."""

from siftlake.arrays import Floats, Ints, Mask
from siftlake.index.neighbour_projection import PoolStructure
from siftlake.training.trainers.linear_probe import LinearProbe, fit_probe
from siftlake.training.trainers.long_tail import fit_long_tail_probe, is_long_tailed
from siftlake.training.trainers.self_training import fit_self_trained_probe


def fit_default_probe(
    vectors: Floats, labels: Ints, groups: Ints, is_synthetic: Mask, seed: int, structure: PoolStructure | None
) -> LinearProbe:
    """Fit a probe on (n, dim) `vectors`, whose `labels` are numbered from 0 without gaps.

    `structure` is that of the training pool if it is mostly unlabelled, and otherwise None.
    """
    if structure:
        return fit_self_trained_probe(vectors, labels, is_synthetic, structure)
    if is_synthetic.any() or is_long_tailed(labels):
        return fit_long_tail_probe(vectors, labels, is_synthetic, int(labels.max()) + 1)
    return fit_probe(vectors, labels, groups, seed)
