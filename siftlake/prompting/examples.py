"""Ranking of candidate masks, and suggestion of a class, by their similarity to a data set's finished objects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from siftlake.arrays import Floats
from siftlake.prompting.schema import Candidate, Click, ImageEncoding
from siftlake.ssl.object_pooling import Footprint, pool_features

# The deviations in log size and log aspect ratio that are usual between two objects of one kind.
GEOMETRY_DEVIATIONS = np.array([0.4, 0.6], np.float32)
COSINE_WEIGHT = 10
MIN_DENSITY = 1e-3  # below it, a candidate resembles no example, and SAM 2's own scores decide
DENSITY_WEIGHT = 0.5
STABILITY_WEIGHT = 0.5
# Without examples. SAM 2 scores a part above its object, and a mask that spans the image is usually the background.
AREA_WEIGHT = 0.4
MAX_REWARDED_AREA = 0.1  # as a fraction of the image
BACKGROUND_PENALTY = 0.5
MIN_BACKGROUND_SPAN = 0.9  # the area of its box, as a fraction of the image


class LabelledObject(NamedTuple):
    label: str
    footprint: Footprint


class Descriptor(NamedTuple):
    """The appearance and the geometry of one object."""

    vector: Floats  # the unit mean of SAM 2's embedding over the object
    geometry: Floats  # the logs of its box's size, relative to its image's, and of the box's aspect ratio


@dataclass(frozen=True)
class Example:
    label: str
    descriptor: Descriptor
    box_scale: float = 1  # the size of its annotated box, relative to that of the object in it


class Similarities(NamedTuple):
    """Both arrays are (objects, examples)."""

    cosines: Floats
    distances: Floats  # in GEOMETRY_DEVIATIONS

    @property
    def log_kernel(self) -> Floats:
        """0 for identical objects, and negative otherwise."""
        return np.asarray(COSINE_WEIGHT * (self.cosines - 1) - self.distances**2 / 2, np.float32)


def describe_objects(encoding: ImageEncoding, footprints: Sequence[Footprint]) -> list[Descriptor]:
    """Return the descriptor of each of `footprints`. `encoding` must be that of the whole image."""
    if not footprints:
        return []
    vectors = pool_features(encoding.feature_maps[-1], encoding.region, footprints)
    corners = np.array([footprint.box for footprint in footprints], np.float32)
    log_widths, log_heights = np.log(np.maximum(corners[:, 2:] - corners[:, :2], 1)).T
    log_sizes = (log_widths + log_heights - np.log(np.prod(encoding.image_size))) / 2
    return list(map(Descriptor, vectors, np.column_stack([log_sizes, log_widths - log_heights])))


def compare_objects(descriptors: Sequence[Descriptor], examples: Sequence[Example]) -> Similarities:
    vectors, geometry = map(np.stack, zip(*descriptors, strict=True))
    example_vectors, example_geometry = map(np.stack, zip(*(example.descriptor for example in examples), strict=True))
    distances = np.linalg.norm((geometry[:, None] - example_geometry) / GEOMETRY_DEVIATIONS, axis=2)
    return Similarities(vectors @ example_vectors.T, distances)


def rank_candidates(
    candidates: Sequence[Candidate], encoding: ImageEncoding, examples: Sequence[Example], clicks: Sequence[Click] = ()
) -> list[Candidate]:
    """Return the `candidates` that are not empty, best first. `encoding` must be that of the whole image.

    A candidate that contradicts fewer `clicks` is better. Then SAM 2's scores count, and the density of `examples`.
    If there are none, a whole object is preferred to its parts.
    """
    candidates = [candidate for candidate in candidates if candidate.cells.any()]
    scores = np.array([candidate.score + STABILITY_WEIGHT * candidate.stability for candidate in candidates])
    if candidates and examples:
        descriptors = describe_objects(encoding, [candidate.footprint for candidate in candidates])
        densities = np.exp(compare_objects(descriptors, examples).log_kernel).mean(axis=1)
        scores += DENSITY_WEIGHT * np.log(densities + MIN_DENSITY)
    else:
        scores += [_compute_object_prior(candidate) for candidate in candidates]
    error_counts = [
        sum(candidate.contains(x, y) != is_positive for x, y, is_positive in clicks) for candidate in candidates
    ]
    return [candidates[index] for index in np.lexsort((-scores, np.array(error_counts)))]


def suggest_label(candidate: Candidate, encoding: ImageEncoding, examples: Sequence[Example]) -> str:
    """Return the class of the one of `examples` that looks most like `candidate`."""
    cosines = compare_objects(describe_objects(encoding, [candidate.footprint]), examples).cosines
    return examples[int(cosines.argmax())].label


def _compute_object_prior(candidate: Candidate) -> float:
    (x1, y1, x2, y2), pixels = candidate.footprint
    span = (x2 - x1) * (y2 - y1) / math.prod(candidate.image_size)
    area = span * (1 if pixels is None else float(pixels.mean()))
    return AREA_WEIGHT * math.log(min(area, MAX_REWARDED_AREA)) - BACKGROUND_PENALTY * (span > MIN_BACKGROUND_SPAN)
