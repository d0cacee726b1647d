"""Finds wrong regions of masks from the evidence of one segmenter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from siftlake.arrays import Floats, Mask
from siftlake.curation.objects.error_scores import SUSPECT_PROBABILITY, Calibration, ErrorClassifier
from siftlake.curation.objects.mask_evidence import ClassMap, MaskCandidates, MaskComparison
from siftlake.curation.objects.mask_simulation import simulate_mask_error
from siftlake.curation.objects.schema import AnnotatedImage, Finding
from siftlake.parallel import map_in_threads

SIMULATED_COUNT = 3000
MAX_ERRORS_PER_IMAGE = 10
OBJECTS_PER_IMAGE = 5  # a mask counts as this many objects for the prior on the error rate
MIN_REGION_IOU = 0.8  # of an error with a region, if that is to be the candidate that shows it
MIN_ERROR_COVERAGE = 0.5  # of an area of disagreement by an error, for the same
MAX_SHARED_FRACTION = 0.3  # of a finding's pixels with the earlier findings of its image


class MaskEvidence(NamedTuple):
    fold: int
    candidates: tuple[MaskCandidates, MaskCandidates]  # the regions, and the areas of disagreement
    simulated: list[tuple[int, Floats]]  # for each simulated error with a candidate: its sort and its features


@dataclass(frozen=True)
class MaskCheck:
    scorers: list[tuple[ErrorClassifier, Calibration] | None]  # for each sort of candidate; None if there are none

    @classmethod
    def fit(
        cls, images: Sequence[AnnotatedImage], segment: Callable[[AnnotatedImage], Floats], is_filler: Mask, seed: int
    ) -> tuple["MaskCheck", list[MaskEvidence]]:
        """Calibrate on `images`, and return their evidence too.

        `segment` returns an image's class probabilities. `is_filler` marks background and void.
        """
        error_count = min(math.ceil(SIMULATED_COUNT / len(images)), MAX_ERRORS_PER_IMAGE)

        def collect_evidence(index: int) -> MaskEvidence:
            rng = np.random.default_rng([seed, index, 1])
            wrong_masks = [simulate_mask_error(images[index].target, is_filler, rng) for _ in range(error_count)]
            return cls.collect_evidence(images[index], segment(images[index]), wrong_masks)

        evidence = list(map_in_threads(collect_evidence, range(len(images)), chunk_size=8))
        return cls([_fit_scorer(evidence, sort, error_count * len(images), seed) for sort in (0, 1)]), evidence

    def get_sensitivities(self) -> dict[str, float]:
        return {"wrong_mask": sum(scorer[1].sensitivity for scorer in self.scorers if scorer)}

    @staticmethod
    def collect_evidence(
        image: AnnotatedImage, probabilities: Floats, wrong_masks: Sequence[ClassMap] = ()
    ) -> MaskEvidence:
        comparison, mask = MaskComparison(probabilities, image.rgb), image.target
        simulated = (_find_simulated_candidate(comparison, wrong, wrong != mask) for wrong in wrong_masks)
        candidates = comparison.find_regions(mask), comparison.find_disagreements(mask)
        return MaskEvidence(image.fold, candidates, list(filter(None, simulated)))

    def find_errors(self, evidence: MaskEvidence, min_score: float = SUSPECT_PROBABILITY) -> list[Finding]:
        """Return findings that do not overlap much. A whole region comes first, as its correction is exact."""
        findings: list[Finding] = []
        is_taken = np.zeros(evidence.candidates[0].component_map.shape, bool)
        for sort, (candidates, scorer) in enumerate(zip(evidence.candidates, self.scorers, strict=True)):
            if scorer is None:
                continue
            scores = scorer[1].get_probabilities(scorer[0].compute_logits(candidates.features, evidence.fold)[:, 0])
            for row in np.flatnonzero((scores > min_score) & (candidates.labels != candidates.suggested_labels)):
                pixels = candidates.get_pixels(int(row))
                if is_taken[pixels].mean() <= MAX_SHARED_FRACTION:
                    labels = int(candidates.labels[row]), int(candidates.suggested_labels[row])
                    region = pixels & ~is_taken
                    findings.append(
                        Finding("wrong_mask", float(scores[row]), *labels, region=region, is_whole_region=sort == 0)
                    )
                    is_taken |= pixels
        return findings


def _find_simulated_candidate(
    comparison: MaskComparison, wrong_mask: ClassMap, is_changed: Mask
) -> tuple[int, Floats] | None:
    """Return the sort and the features of the candidate that shows the changed pixels, if one does."""

    def measure_overlaps(candidates: MaskCandidates) -> tuple[Floats, Floats]:
        indices = candidates.component_map.ravel()
        overlaps = np.bincount(indices, is_changed.ravel())[candidates.components].astype(np.float32)
        return overlaps, np.exp(candidates.features[:, 0])

    if not is_changed.any():
        return None
    if np.ptp(wrong_mask[is_changed]) == 0:
        regions = comparison.find_regions(wrong_mask)
        overlaps, areas = measure_overlaps(regions)
        if len(rows := np.flatnonzero(overlaps / (areas + is_changed.sum() - overlaps) >= MIN_REGION_IOU)):
            return 0, regions.features[rows[0]]
    disagreements = comparison.find_disagreements(wrong_mask)
    overlaps, areas = measure_overlaps(disagreements)
    overlaps *= overlaps >= MIN_ERROR_COVERAGE * areas
    return (1, disagreements.features[overlaps.argmax()]) if overlaps.any() else None


def _fit_scorer(
    evidence: Sequence[MaskEvidence], sort: int, trial_count: int, seed: int
) -> tuple[ErrorClassifier, Calibration] | None:
    simulated = [(entry.fold, row) for entry in evidence for row_sort, row in entry.simulated if row_sort == sort]
    if not simulated:
        return None
    observed = [entry.candidates[sort].features for entry in evidence]
    observed_folds = np.repeat([entry.fold for entry in evidence], list(map(len, observed)))
    features = np.vstack([*observed, *(row for _, row in simulated)])
    folds = np.concatenate([observed_folds, [fold for fold, _ in simulated]])
    kinds = (np.arange(len(folds)) >= len(observed_folds)).astype(np.int64)
    classifier = ErrorClassifier.fit_trimmed(features, kinds, folds, seed)
    logits = classifier.compute_logits(features, folds)[:, 0]
    simulated_per_object = len(simulated) / (OBJECTS_PER_IMAGE * len(evidence))
    return classifier, Calibration.fit(logits[kinds == 0], logits[kinds == 1], simulated_per_object, trial_count)
