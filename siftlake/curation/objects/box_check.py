"""Finds missing, misplaced, spurious and misclassified boxes from the evidence of one detector."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from siftlake.arrays import Floats, Ints, Mask
from siftlake.curation.objects.box_evidence import BoxEvidence, ImageEvidence, collect_box_evidence
from siftlake.curation.objects.box_geometry import compute_overlaps, compute_paired_iou
from siftlake.curation.objects.box_head import BoxScorer
from siftlake.curation.objects.box_simulation import SIMULATED_KINDS, BoxStatistics, simulate_box_errors
from siftlake.curation.objects.error_scores import SUSPECT_PROBABILITY, Calibration, ErrorClassifier
from siftlake.curation.objects.schema import AnnotatedImage, Detections, Finding
from siftlake.parallel import map_in_threads

SIMULATED_COUNT = 4000  # of each kind
MAX_ERRORS_PER_BOX = 8
MIN_TYPICAL_BOX_COUNT = 20
# Times the cube of the fraction of annotated boxes that the detector misses: the prior floors of `error_scores`.
BOX_FLOOR, MISSING_FLOOR = 0.02, 0.8
MAX_CORRECTION_IOU = 0.7  # of a misplaced box with its suggested position
MIN_SAME_OBJECT_COVERAGE = 0.4  # of the smaller of two suggested boxes
# A head supports a box's class if its probability exceeds the minimum, and this quantile for simulated wrong classes.
MIN_SUPPORTING_PROBABILITY, SUPPORTING_QUANTILE = 0.1, 0.9

type DetectorOutput = tuple[Detections, BoxScorer | None]


@dataclass(frozen=True)
class BoxCheck:
    statistics: BoxStatistics
    box_classifier: ErrorClassifier
    missing_classifier: ErrorClassifier | None  # None if the detector finds nothing
    calibrations: dict[str, Calibration]  # by kind
    typical_confidences: Floats  # by class: a detection that reaches it looks like the annotated objects
    supporting_probability: float  # a box's class is unsupported if the head gives it less

    @classmethod
    def fit(
        cls,
        images: Sequence[AnnotatedImage],
        detect: Callable[[AnnotatedImage], DetectorOutput],
        class_count: int,
        seed: int,
    ) -> tuple["BoxCheck", list[ImageEvidence]]:
        """Calibrate on `images`, and return their evidence too."""
        statistics = BoxStatistics.from_images(images, class_count)
        object_count = len(statistics.labels)
        errors_per_box = min(SIMULATED_COUNT / object_count, MAX_ERRORS_PER_BOX)
        spurious_count = math.ceil(errors_per_box * object_count / len(images))

        def collect_evidence(index: int) -> ImageEvidence:
            rng = np.random.default_rng([seed, index, 1])
            errors = simulate_box_errors(images[index].target, statistics, errors_per_box, spurious_count, rng)
            return collect_box_evidence(images[index], statistics, *detect(images[index]), errors)

        evidence = list(map_in_threads(collect_evidence, range(len(images)), chunk_size=8))
        return cls.from_evidence(evidence, statistics, seed), evidence

    @classmethod
    def from_evidence(cls, evidence: Sequence[ImageEvidence], statistics: BoxStatistics, seed: int) -> "BoxCheck":
        object_count = len(statistics.labels)
        weakness = (1 - sum(entry.detected_count for entry in evidence) / object_count) ** 3
        box_classifier, calibrations = _fit_box_errors(evidence, object_count, BOX_FLOOR * weakness, seed)
        missing_classifier, calibrations["missing_box"] = _fit_missing_boxes(
            evidence, object_count, MISSING_FLOOR * weakness, seed
        )
        typical_confidences = _compute_typical_confidences(evidence, statistics.class_counts)
        supporting_probability = _compute_supporting_probability(evidence)
        return cls(
            statistics, box_classifier, missing_classifier, calibrations, typical_confidences, supporting_probability
        )

    def get_sensitivities(self) -> dict[str, float]:
        return {kind: calibration.sensitivity for kind, calibration in self.calibrations.items()}

    def collect_evidence(self, image: AnnotatedImage, output: DetectorOutput) -> ImageEvidence:
        return collect_box_evidence(image, self.statistics, *output, None)

    def find_errors(self, evidence: ImageEvidence, min_score: float = SUSPECT_PROBABILITY) -> list[Finding]:
        """Return at most one error for each annotated box, and the missing boxes.

        A confident detection without a box has the kind `omitted_box` if similar detections often have none.
        Findings of the kind `unsupported_class` are no errors: they are evidence for another check of the classes.
        """
        findings = list(self._find_wrong_boxes(evidence, min_score))
        moved_xyxy = [finding.suggested_xyxy for finding in findings if finding.suggested_xyxy is not None]
        findings += self._find_missing_boxes(evidence, np.reshape(moved_xyxy, (-1, 4)), min_score)
        return [*findings, *self._find_unsupported_classes(evidence.boxes)]

    def _find_unsupported_classes(self, evidence: BoxEvidence) -> Iterator[Finding]:
        if evidence.class_probabilities is None:
            return
        queries = evidence.queries
        scores = self.supporting_probability / (self.supporting_probability + evidence.class_probabilities)
        for row in np.flatnonzero((queries.kinds == 0) & (scores > SUSPECT_PROBABILITY)):
            label, box_index = int(queries.labels[row]), int(queries.replaced_indices[row])
            yield Finding("unsupported_class", float(scores[row]), label, None, box_index)

    def _find_wrong_boxes(self, evidence: ImageEvidence, min_score: float) -> Iterator[Finding]:
        queries, features, suggested_xyxy, suggested_labels, _ = evidence.boxes
        count = int((queries.kinds == 0).sum())
        logits = self.box_classifier.compute_logits(features[:count], evidence.fold)
        logits = np.where(_find_corrections(evidence.boxes)[:count], logits, -np.inf)
        scores = [self.calibrations[kind].get_probabilities(logits[:, k]) for k, kind in enumerate(SIMULATED_KINDS)]
        best_kinds = logits.argmax(axis=1)
        best_scores = np.choose(best_kinds, scores)
        for row in np.flatnonzero(best_scores > min_score):
            kind = SIMULATED_KINDS[best_kinds[row]]
            label = int(queries.labels[row])
            yield Finding(
                kind,
                float(best_scores[row]),
                label,
                {"misplaced_box": label, "wrong_class": int(suggested_labels[row])}.get(kind),
                box_index=int(queries.replaced_indices[row]),
                suggested_xyxy=suggested_xyxy[row] if kind == "misplaced_box" else None,
            )

    def _find_missing_boxes(self, evidence: ImageEvidence, moved_xyxy: Floats, min_score: float) -> Iterator[Finding]:
        if self.missing_classifier is None:
            return
        (boxes, labels, confidences), features, is_simulated = evidence.missing
        logits = self.missing_classifier.compute_logits(features, evidence.fold)[:, 0]
        scores = self.calibrations["missing_box"].get_probabilities(logits)
        suggested_xyxy = moved_xyxy
        for row in sorted(np.flatnonzero(is_simulated == 0), key=lambda row: -logits[row]):
            kind, score, label = "missing_box", scores[row], int(labels[row])
            if score <= min_score and confidences[row] >= self.typical_confidences[label]:
                kind, score = "omitted_box", confidences[row]
            if score > min_score and not _is_suggested(boxes[row, None], suggested_xyxy):
                suggested_xyxy = np.vstack([suggested_xyxy, boxes[row]])
                yield Finding(kind, float(score), None, label, suggested_xyxy=boxes[row])


def _is_suggested(box: Floats, suggested_xyxy: Floats) -> bool:
    """Return whether `box`, (1, 4), shows the same object as one of the boxes that are already suggested."""
    coverages = np.maximum(compute_overlaps(box, suggested_xyxy)[1], compute_overlaps(suggested_xyxy, box)[1].T)
    return bool((coverages >= MIN_SAME_OBJECT_COVERAGE).any())


def _fit_box_errors(
    evidence: Sequence[ImageEvidence], object_count: int, floor: float, seed: int
) -> tuple[ErrorClassifier, dict[str, Calibration]]:
    """Each box counts only for the kind that explains it best, so that one error does not raise two rates."""
    features = np.concatenate([entry.boxes.features for entry in evidence])
    kinds = np.concatenate([entry.boxes.queries.kinds for entry in evidence])
    has_correction = np.concatenate([_find_corrections(entry.boxes) for entry in evidence])
    folds = np.repeat([entry.fold for entry in evidence], [len(entry.boxes.features) for entry in evidence])
    classifier = ErrorClassifier.fit(features, kinds, folds, len(SIMULATED_KINDS), seed)
    logits = np.where(has_correction, classifier.compute_logits(features, folds), -np.inf)
    calibrations = {}
    for index, kind in enumerate(SIMULATED_KINDS):
        is_best, is_simulated = logits.argmax(axis=1) == index, kinds == index + 1
        observed, simulated = logits[is_best & (kinds == 0), index], logits[is_best & is_simulated, index]
        trial_count = int(is_simulated.sum())
        calibrations[kind] = Calibration.fit(observed, simulated, trial_count / object_count, trial_count, floor)
    return classifier, calibrations


def _find_corrections(evidence: BoxEvidence) -> Mask:
    """Return whether each query box has a correction for each of SIMULATED_KINDS. A box can always be removed."""
    can_move = compute_paired_iou(evidence.queries.boxes_xyxy, evidence.suggested_xyxy) < MAX_CORRECTION_IOU
    return np.column_stack([can_move, np.ones_like(can_move), evidence.suggested_labels != evidence.queries.labels])


def _fit_missing_boxes(
    evidence: Sequence[ImageEvidence], object_count: int, floor: float, seed: int
) -> tuple[ErrorClassifier | None, Calibration]:
    """Every annotated box has been dropped once, so there is one simulated error for each object."""
    features = np.concatenate([entry.missing.features for entry in evidence])
    kinds = np.concatenate([entry.missing.is_simulated for entry in evidence])
    folds = np.repeat([entry.fold for entry in evidence], [len(entry.missing.features) for entry in evidence])
    classifier = ErrorClassifier.fit(features, kinds, folds, 1, seed) if len(features) else None
    logits = classifier.compute_logits(features, folds)[:, 0] if classifier else np.zeros(0, np.float32)
    return classifier, Calibration.fit(logits[kinds == 0], logits[kinds == 1], 1, object_count, floor)


def _compute_supporting_probability(evidence: Sequence[ImageEvidence]) -> float:
    """A weak head gives wrong classes high probabilities too, so its support needs a higher one."""
    kind = SIMULATED_KINDS.index("wrong_class") + 1
    simulated = [
        probability
        for boxes in (entry.boxes for entry in evidence)
        if boxes.class_probabilities is not None
        for probability in boxes.class_probabilities[boxes.queries.kinds == kind]
    ]
    return max(MIN_SUPPORTING_PROBABILITY, float(np.quantile(simulated or [1], SUPPORTING_QUANTILE)))


def _compute_typical_confidences(evidence: Sequence[ImageEvidence], class_counts: Ints) -> Floats:
    """Return the median confidence on each class's annotated boxes, which is infinite if it is unreliable."""
    _, labels, confidences = map(np.concatenate, zip(*(entry.missing.detections for entry in evidence), strict=True))
    is_annotated = np.concatenate([entry.missing.is_simulated for entry in evidence]) > 0
    medians = np.full(len(class_counts), np.inf, np.float32)
    for label in np.flatnonzero(class_counts >= MIN_TYPICAL_BOX_COUNT):
        detected = confidences[is_annotated & (labels == label)]
        medians[label] = np.median(np.pad(detected, (0, max(0, class_counts[label] - len(detected)))))
    return np.where(medians > SUSPECT_PROBABILITY, medians, np.inf)
