"""A statistical test of whether labelled patches have an orientation that a flip would change.

A flip is a valid augmentation if, within each class, flipped patches are distributed like the originals. Under that
null hypothesis each patch is exchangeable with its flipped version. Either of two findings rejects it:

- The other patches of a class identify the original of such a pair consistently. This also covers a single class,
  whose flipped version may be background.
- A classifier fitted on originals misclassifies held-out patches once they are flipped. This also covers a small
  difference between classes in otherwise varied images.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from siftlake.arrays import Floats, Ints, Mask, Pixels, assign_grouped_folds
from siftlake.training.data.labelled_patches import LabelledPatches

MIN_ACCURACY = 0.85  # the fraction of patches whose votes favour the original; chance is 0.5
MIN_AGREEMENT = 0.85  # net votes over absolute votes; slight optical asymmetries stay below it, and chance is 0
SIGNIFICANCE_LEVEL = 0.005  # for the test of all classes together; divided among the tests of single classes
MIN_DEGREES_OF_FREEDOM = 10  # patch count minus class count; with fewer, no result can be significant
MIN_PERMUTATIONS, MAX_PERMUTATIONS = 2000, 50_000
MIN_GROUPS = 6  # in a class, for references to be limited to other groups and not only to other images
NEIGHBOUR_COUNT = 3
MIN_RECALL = 0.8  # of a classifier on the original patches
MIN_RECALL_LOSS = 0.4  # the fraction of that recall that a flip must remove
CONFUSION_SIGNIFICANCE_LEVEL = 0.001  # stricter, because cross-validated predictions are not independent
RIDGE_PENALTY = 0.1  # relative to the features' total variance
THUMBNAIL_SIDE = 8
GRADIENT_SIDE, GRADIENT_CELLS, GRADIENT_BINS = 32, 4, 8


@dataclass(frozen=True)
class Flip:
    transform_pixels: Callable[[Pixels], Pixels]  # of (n, height, width, 3)
    transform_positions: Callable[[Floats], Floats]  # of (..., 2): x and y from the centre


FLIPS = {
    "horizontal": Flip(lambda pixels: pixels[:, :, ::-1], lambda xy: xy * np.array([-1, 1], np.float32)),
    "vertical": Flip(lambda pixels: pixels[:, ::-1], lambda xy: xy * np.array([1, -1], np.float32)),
    "diagonal": Flip(lambda pixels: pixels.swapaxes(1, 2), lambda xy: xy[..., ::-1]),
}


@dataclass(frozen=True)
class Orientation:
    class_ids: list[int]  # the oriented classes; empty if the evidence holds only for all classes together


def has_enough_patches(patches: LabelledPatches) -> bool:
    """Return whether there are enough `patches` for any result to be significant."""
    return len(patches.class_ids) - len(np.unique(patches.class_ids)) >= MIN_DEGREES_OF_FREEDOM


def iterate_descriptors(patches: LabelledPatches, flip: Flip) -> Iterator[tuple[Floats, Floats]]:
    """Yield feature matrices of the patches and of their flipped versions, for features that need no encoder."""
    for pixels in (patches.pixels, np.array([_crop_foreground(patch) for patch in patches.pixels])):
        for compute_descriptor in (_compute_gradient_histograms, _compute_thumbnails):
            yield compute_descriptor(pixels), compute_descriptor(flip.transform_pixels(pixels))
    for positions in patches.positions.swapaxes(0, 1):
        yield positions, flip.transform_positions(positions)


def find_orientation(patches: LabelledPatches, original: Floats, flipped: Floats) -> Orientation | None:
    """Return the classes that a flip changes, or None if the flip is undetectable.

    `original` and `flipped` are the (n, features) descriptors of `patches` before and after the flip.
    """
    return _find_distribution_shift(patches, original, flipped) or _find_class_confusion(patches, original, flipped)


def _find_class_confusion(patches: LabelledPatches, original: Floats, flipped: Floats) -> Orientation | None:
    """McNemar's test on the cross-validated predictions of a ridge classifier, for originals and flipped patches."""
    from sklearn.linear_model import RidgeClassifier

    class_ids = patches.class_ids
    is_correct = np.zeros((2, len(original)), bool)
    folds = assign_grouped_folds(class_ids, _get_independent_ids(patches.group_ids, patches.image_ids), seed=0)
    for is_holdout in (folds == fold for fold in np.unique(folds)):
        if len(np.unique(class_ids[~is_holdout])) > 1:
            model = RidgeClassifier(alpha=RIDGE_PENALTY * original.var(axis=0).sum() + 1e-9, class_weight="balanced")
            model.fit(original[~is_holdout].astype(np.float64), class_ids[~is_holdout])
            for row, features in zip(is_correct, (original, flipped), strict=True):
                row[is_holdout] = model.predict(features[is_holdout]) == class_ids[is_holdout]
    present_class_ids = np.unique(class_ids).tolist()
    significance_level = CONFUSION_SIGNIFICANCE_LEVEL / len(present_class_ids)
    confused_class_ids = [
        class_id
        for class_id in present_class_ids
        if _has_recall_loss(is_correct[:, class_ids == class_id], significance_level)
    ]
    if confused_class_ids:
        return Orientation(confused_class_ids)
    return Orientation([]) if _has_recall_loss(is_correct, CONFUSION_SIGNIFICANCE_LEVEL) else None


def _has_recall_loss(is_correct: Mask, significance_level: float) -> bool:
    """`is_correct` is (2, n): for the originals, then for their flipped versions."""
    from scipy.special import bdtr

    before, after = is_correct
    if before.mean() < MIN_RECALL or after.mean() > (1 - MIN_RECALL_LOSS) * before.mean():
        return False
    return bool(bdtr((after & ~before).sum(), (after != before).sum(), 0.5) <= significance_level)


def _find_distribution_shift(patches: LabelledPatches, original: Floats, flipped: Floats) -> Orientation | None:
    class_rows = {
        int(class_id): np.flatnonzero(patches.class_ids == class_id) for class_id in np.unique(patches.class_ids)
    }
    class_rows = {class_id: rows for class_id, rows in class_rows.items() if len(rows) > 1}
    references = {
        class_id: _get_references(patches.group_ids[rows], patches.image_ids[rows])
        for class_id, rows in class_rows.items()
    }
    for compute_votes in (_compute_linear_votes, _compute_neighbour_votes) if class_rows else ():
        votes = {
            class_id: compute_votes(original[rows], flipped[rows], references[class_id])
            for class_id, rows in class_rows.items()
        }
        significance_level = SIGNIFICANCE_LEVEL / len(votes)
        oriented_class_ids = [
            class_id for class_id, matrix in votes.items() if _is_oriented([matrix], significance_level)
        ]
        if oriented_class_ids:
            return Orientation(oriented_class_ids)
        if _is_oriented(list(votes.values()), SIGNIFICANCE_LEVEL):
            return Orientation([])
    return None


def _get_references(group_ids: Ints, image_ids: Ints) -> Mask:
    """(n, n): whether patch j may vote on patch i. A near-duplicate would always vote for the original."""
    ids = _get_independent_ids(group_ids, image_ids)
    return np.asarray(ids[:, None] != ids)


def _get_independent_ids(group_ids: Ints, image_ids: Ints) -> Ints:
    """Group ids; image ids if there are too few groups; row indices if there is a single image."""
    for ids, min_count in ((group_ids, MIN_GROUPS), (image_ids, 2)):
        if len(np.unique(ids)) >= min_count:
            return ids
    return np.arange(len(image_ids))


def _compute_linear_votes(original: Floats, flipped: Floats, references: Mask) -> Floats:
    """(n, n): the cosine between the changes that the flip makes to patches i and j; positive favours the original."""
    changes = original - flipped
    changes /= np.linalg.norm(changes, axis=1, keepdims=True) + 1e-9
    return np.asarray(changes @ changes.T * references)


def _compute_neighbour_votes(original: Floats, flipped: Floats, references: Mask) -> Floats:
    """(n, n): positive if patch j is a nearest neighbour of patch i in the same orientation, negative if flipped.

    It detects classes with several poses, whose changes cancel in the linear votes.
    """
    from scipy.spatial.distance import cdist

    count = len(original)
    features = np.concatenate([original, flipped])
    distances = np.where(np.tile(references, (2, 2)), cdist(features, features, "sqeuclidean"), np.inf)
    radius = np.sort(distances, axis=1)[:, min(NEIGHBOUR_COUNT, max(1, count // 3)) - 1, None]
    # Ties are all neighbours, so a patch that equals its flipped version gets no net vote.
    is_neighbour = ((distances <= radius) & np.isfinite(distances)).reshape(2, count, 2, count)
    return np.asarray(np.einsum("aibj,ab->ij", is_neighbour, [[1.0, -1.0], [-1.0, 1.0]]), np.float32)


def _is_consistent(vote_matrices: list[Floats]) -> bool:
    totals = np.concatenate([votes.sum(axis=1) for votes in vote_matrices])
    absolute_total = sum(np.abs(votes).sum() for votes in vote_matrices)
    return bool((np.sign(totals).mean() + 1) / 2 >= MIN_ACCURACY and totals.sum() >= MIN_AGREEMENT * absolute_total)


def _is_oriented(vote_matrices: list[Floats], significance_level: float) -> bool:
    """Swapping patch i with its flipped version negates row i and column i of its class's vote matrix."""
    if not _is_consistent(vote_matrices):
        return False
    rng = np.random.default_rng(0)
    permutation_count = min(MAX_PERMUTATIONS, max(MIN_PERMUTATIONS, math.ceil(4 / significance_level)))
    excess = np.zeros(permutation_count)  # of each permutation's total vote over the observed one
    for votes in vote_matrices:
        signs = rng.choice(np.array([-1, 1], np.float32), (permutation_count, len(votes)))
        excess += ((signs @ votes) * signs).sum(axis=1) - votes.sum()
    return bool((excess >= -1e-3).mean() <= significance_level)


def _crop_foreground(patch: Pixels) -> Pixels:
    """The largest region that differs from the median colour, which aligns an object on a plain background."""
    difference = np.abs(cv2.GaussianBlur(patch, (5, 5), 0) - np.median(patch, axis=(0, 1))).mean(axis=2)
    is_foreground = difference >= difference.max() / 2
    stats = cv2.connectedComponentsWithStats(is_foreground.astype(np.uint8))[2][1:]
    left, top, width, height, _ = stats[stats[:, cv2.CC_STAT_AREA].argmax()]
    return np.asarray(cv2.resize(patch[top : top + height, left : left + width], (GRADIENT_SIDE, GRADIENT_SIDE)))


def _compute_thumbnails(pixels: Pixels) -> Floats:
    """Normalised brightness layout. Colour is dropped, as a lens's chromatic aberration would count as orientation."""
    values = _downsample(pixels, THUMBNAIL_SIDE).mean(axis=3)
    return _normalise_rows(values - values.mean(axis=(1, 2), keepdims=True))


def _compute_gradient_histograms(pixels: Pixels) -> Floats:
    """Unsigned edge directions on a coarse grid, which depend on neither colour nor polarity."""
    vertical, horizontal = np.gradient(_downsample(pixels, GRADIENT_SIDE).mean(axis=3), axis=(1, 2))
    magnitude, angle = np.hypot(horizontal, vertical), np.arctan2(vertical, horizontal)
    cell_shape = len(pixels), *(GRADIENT_CELLS, GRADIENT_SIDE // GRADIENT_CELLS) * 2
    histograms = [
        (magnitude * np.square(np.square(np.cos(angle - math.pi * index / GRADIENT_BINS))))
        .reshape(cell_shape)
        .sum(axis=(2, 4))
        for index in range(GRADIENT_BINS)
    ]
    return _normalise_rows(np.stack(histograms, axis=1))


def _downsample(pixels: Pixels, side: int) -> Floats:
    return np.array([cv2.resize(patch, (side, side), interpolation=cv2.INTER_AREA) for patch in pixels], np.float32)


def _normalise_rows(values: Floats) -> Floats:
    rows = values.reshape(len(values), -1)
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9), np.float32)
