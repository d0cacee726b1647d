"""Finds the objects of an image that resemble a few examples, with no trained detector.

The cells of the image's embedding that are most similar to an example are prompted one at a time. Each result covers
its cells, so an object is usually prompted once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from siftlake.arrays import Floats, Mask, normalise_vectors
from siftlake.prompting.examples import Example, compare_objects, describe_objects, rank_candidates
from siftlake.prompting.schema import Candidate, Click, ImageEncoding, Prompt
from siftlake.prompting.segmenter import Segmenter
from siftlake.ssl.object_pooling import Box, Footprint

MAX_SEED_COUNT = 40
MIN_COSINE = 0.62  # of a seed's neighbourhood or a first mask, to an example
SMALL_OBJECT_PENALTY = 0.05  # on the cosine of a neighbourhood for half an example's size
MAX_DISTANCE = 3  # of a first mask's geometry, from an example's
# Relative to an example's size.
SMOOTHING_SIGMA = 0.15
SEED_SPACING = 0.25
MAX_OVERLAP = 0.5  # of the smaller of two objects
# A logistic model of being correct, from the cosine, the geometric distance, SAM 2's score and a constant.
CONFIDENCE_WEIGHTS = np.array([11, -0.6, 2.2, -9.5])
MIN_CONFIDENCE = 0.1


class Match(NamedTuple):
    candidate: Candidate
    example: Example  # the most similar one
    confidence: float

    @property
    def box(self) -> Box:
        """The candidate's box, with the margin that the example's annotator left."""
        corners = np.reshape(self.candidate.footprint.box, (2, 2))
        corners = corners.mean(axis=0) + (corners - corners.mean(axis=0)) * self.example.box_scale
        x1, y1, x2, y2 = corners.clip(0, self.candidate.image_size).ravel().tolist()
        return x1, y1, x2, y2


def find_similar_objects(
    segmenter: Segmenter, encoding: ImageEncoding, examples: Sequence[Example], known_objects: Sequence[Footprint] = ()
) -> list[Match]:
    """Return the objects in the whole image's `encoding` that are not among `known_objects`, most confident first."""
    rows, columns, _ = encoding.feature_maps[-1].shape
    cell_size = np.divide(encoding.image_size, (columns, rows))
    sizes = np.exp([example.descriptor.geometry[0] for example in examples]) * np.sqrt(rows * columns)  # in cells
    cosines, small_cosines = (_compute_cosine_maps(encoding.feature_maps[-1], examples, sizes / n) for n in (1, 2))
    cosines = np.maximum(cosines, small_cosines - SMALL_OBJECT_PENALTY)
    seed_scores = cosines.max(axis=2)
    known_masks = [_draw_footprint(footprint, encoding) for footprint in known_objects]
    for mask in known_masks:
        _cover_cells(seed_scores, mask)
    matches = []
    for _ in range(MAX_SEED_COUNT):
        row, column = divmod(int(seed_scores.argmax()), columns)
        if seed_scores[row, column] < MIN_COSINE:
            break
        index = cosines[row, column].argmax()
        seed = Click(*((column + 0.5, row + 0.5) * cell_size))
        if match := _prompt_seed(segmenter, encoding, seed, examples[index], examples):
            matches.append(match)
            _cover_cells(seed_scores, match.candidate.cells)
        radius = max(1, int(SEED_SPACING * sizes[index]))
        seed_scores[max(row - radius, 0) : row + radius + 1, max(column - radius, 0) : column + radius + 1] = -1
    return _suppress_overlaps([match for match in matches if match.confidence >= MIN_CONFIDENCE], known_masks)


def _compute_cosine_maps(embedding: Floats, examples: Sequence[Example], sizes: Floats) -> Floats:
    """Return the (rows, columns, examples) cosines between each example and a neighbourhood that suits its size."""
    vectors = np.stack([example.descriptor.vector for example in examples])
    sigmas = 2 ** np.round(np.log2(SMOOTHING_SIGMA * sizes))  # rounded, so that examples share a smoothed embedding
    cosines = np.empty((*embedding.shape[:2], len(examples)), np.float32)
    for sigma in np.unique(sigmas):
        smoothed = normalise_vectors(gaussian_filter(embedding, sigma, axes=(0, 1)))
        cosines[..., sigmas == sigma] = smoothed @ vectors[sigmas == sigma].T
    return cosines


def _prompt_seed(
    segmenter: Segmenter, encoding: ImageEncoding, seed: Click, nearest: Example, examples: Sequence[Example]
) -> Match | None:
    """Prompt with `seed` alone, and within a box like that of `nearest`, which separates touching objects.

    The best mask is often ragged, so its box is then the prompt for the result.
    """
    log_size, log_aspect = nearest.descriptor.geometry
    sides = np.exp(log_size + np.array([log_aspect, -log_aspect]) / 2) * np.sqrt(np.prod(encoding.image_size))
    box = tuple(np.clip([seed[:2] - sides / 2, seed[:2] + sides / 2], 0, encoding.image_size).ravel().tolist())
    results = segmenter.decode(encoding, [Prompt((seed,)), Prompt((seed,), box)])
    candidates = rank_candidates([candidate for result in results for candidate in result], encoding, examples)
    if not candidates:
        return None
    _, cosine, distance = _find_nearest_example(candidates[0], encoding, examples)
    if cosine < MIN_COSINE or distance > MAX_DISTANCE:
        return None
    candidate = segmenter.decode(encoding, [Prompt(box=candidates[0].footprint.box)])[0][0]
    if not candidate.cells.any():
        return None
    example, cosine, distance = _find_nearest_example(candidate, encoding, examples)
    return Match(candidate, example, float(expit(CONFIDENCE_WEIGHTS @ (cosine, distance, candidate.score, 1))))


def _find_nearest_example(
    candidate: Candidate, encoding: ImageEncoding, examples: Sequence[Example]
) -> tuple[Example, float, float]:
    """Return the example that is most similar to `candidate`, with its cosine and geometric distance."""
    similarities = compare_objects(describe_objects(encoding, [candidate.footprint]), examples)
    index = int(similarities.log_kernel.argmax())
    return examples[index], float(similarities.cosines[0, index]), float(similarities.distances[0, index])


def _draw_footprint(footprint: Footprint, encoding: ImageEncoding) -> Mask:
    """Return `footprint` at the resolution of a candidate's cells."""
    rows, columns, _ = encoding.feature_maps[0].shape
    corners = np.reshape(footprint.box, (2, 2)) / encoding.image_size * (columns, rows)
    x1, y1 = np.floor(corners[0]).clip(0, (columns - 1, rows - 1)).astype(int)
    x2, y2 = np.ceil(corners[1]).clip((x1 + 1, y1 + 1), (columns, rows)).astype(int)
    mask = np.zeros((rows, columns), bool)
    pixels = np.ones((1, 1), np.uint8) if footprint.pixels is None else footprint.pixels.astype(np.uint8)
    mask[y1:y2, x1:x2] = cv2.resize(pixels, (x2 - x1, y2 - y1))
    return mask


def _cover_cells(seed_scores: Floats, mask: Mask) -> None:
    """Exclude the cells of `seed_scores` of which the finer `mask` covers at least a third."""
    coverage = cv2.resize(mask.astype(np.float32), seed_scores.shape[::-1], interpolation=cv2.INTER_AREA)
    seed_scores[coverage >= 1 / 3] = -1


def _suppress_overlaps(matches: list[Match], known_masks: list[Mask]) -> list[Match]:
    masks, distinct_matches = list(known_masks), []
    for match in sorted(matches, key=lambda match: -match.confidence):
        cells = match.candidate.cells
        area = np.count_nonzero(cells)
        if all(np.count_nonzero(cells & mask) <= MAX_OVERLAP * min(area, np.count_nonzero(mask)) for mask in masks):
            masks.append(cells)
            distinct_matches.append(match)
    return distinct_matches
