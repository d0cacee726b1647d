"""Describes how an image's boxes agree with a detector, as features for `error_scores`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from siftlake.arrays import Floats, Ints
from siftlake.curation.objects.box_geometry import compute_overlaps, compute_paired_iou, get_centres, get_sizes
from siftlake.curation.objects.box_head import BoxScorer
from siftlake.curation.objects.box_simulation import BoxStatistics, QueryBoxes
from siftlake.curation.objects.schema import AnnotatedImage, Detections

MATCH_IOU = 0.5
MAX_MISSING_IOU = 0.35  # of a detection with every annotated box, if it is to be a missing object
MAX_CROWD_COVERAGE = 0.5
MIN_PARTNER_AFFINITY = 0.1
EDGE_MARGIN = 0.01
# Stands for "no detection", so that every maximum over the detections exists.
NULL_DETECTION = Detections(np.array([[9, 9, 10, 10]], np.float32), np.zeros(1, np.int64), np.zeros(1, np.float32))


class BoxEvidence(NamedTuple):
    """One row for each query box: the annotated boxes first, then the simulated errors."""

    queries: QueryBoxes
    features: Floats
    suggested_xyxy: Floats  # where the box belongs if it is misplaced
    suggested_labels: Ints  # its class if that is wrong
    class_probabilities: Floats | None = None  # a head's, of each box's own class if it shows an object


class MissingEvidence(NamedTuple):
    """One row for each detection without an annotated box, and for each that dropping one box would leave so."""

    detections: Detections
    features: Floats
    is_simulated: Ints


class ImageEvidence(NamedTuple):
    fold: int
    boxes: BoxEvidence
    missing: MissingEvidence
    detected_count: int  # the annotated boxes that a detection matches


def collect_box_evidence(
    image: AnnotatedImage,
    statistics: BoxStatistics,
    detections: Detections,
    scorer: BoxScorer | None,
    errors: QueryBoxes | None,
) -> ImageEvidence:
    """Return the evidence on the annotated boxes of `image`, on the simulated `errors`, and on missing boxes."""
    target = image.target
    indices = np.flatnonzero(target[:, 5] == 0)
    queries = QueryBoxes(target[indices, :4], target[indices, 4].astype(np.int64), indices, np.zeros_like(indices))
    if errors is not None:
        queries = QueryBoxes._make(_concatenate_fields(queries, errors))
    detections = Detections._make(_concatenate_fields(NULL_DETECTION, detections))
    matches = _Matches.compute(detections, target)
    evidence = _compare_with_detections(queries, detections, matches)
    geometry = _describe_geometry(queries, target, statistics)
    evidence = evidence._replace(features=np.hstack([evidence.features, geometry]))
    missing = _describe_unmatched(detections, matches, target, statistics)
    if scorer:
        evidence = _add_head_scores(evidence, scorer)
        objectness = _describe_objectness(scorer, missing.detections.boxes_xyxy)
        missing = missing._replace(features=np.hstack([missing.features, objectness]))
    is_detected = np.isin(indices, matches.box_indices[matches.best_iou >= MATCH_IOU])
    return ImageEvidence(image.fold, evidence, missing, int(is_detected.sum()))


def _concatenate_fields(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [np.concatenate(arrays) for arrays in zip(first, second, strict=True)]


class _Matches(NamedTuple):
    """For each detection, the annotated box that overlaps it most, and the IoU with that box and with the next."""

    box_indices: Ints  # -1 if none overlaps it
    best_iou: Floats
    second_iou: Floats

    @classmethod
    def compute(cls, detections: Detections, target: Floats) -> "_Matches":
        iou, coverage = compute_overlaps(detections.boxes_xyxy, target)
        iou = np.where(target[:, 5] > 0, coverage > MAX_CROWD_COVERAGE, iou)
        iou = np.pad(iou, ((0, 0), (2, 0)))
        second_iou, best_iou = np.sort(iou, axis=1)[:, -2:].T
        return cls(np.maximum(iou.argmax(axis=1) - 2, -1), best_iou, second_iou)


def _compute_logit(probabilities: Floats) -> Floats:
    clipped = probabilities.clip(2e-3, 1 - 2e-3)
    return np.asarray(np.log(clipped / (1 - clipped)))


def _compare_with_detections(queries: QueryBoxes, detections: Detections, matches: _Matches) -> BoxEvidence:
    """A query's partner is the nearby detection of its size that no other annotated box explains."""
    boxes, rows = queries.boxes_xyxy, np.arange(len(queries.labels))
    iou = compute_overlaps(boxes, detections.boxes_xyxy)[0]
    is_same_class = queries.labels[:, None] == detections.labels
    support = detections.confidences * np.interp(iou, (0.3, 0.7), (0, 1))
    other_iou = np.where(queries.replaced_indices[:, None] == matches.box_indices, matches.second_iou, matches.best_iou)
    sizes, detected_sizes = get_sizes(boxes)[:, None], get_sizes(detections.boxes_xyxy)
    shifts = (get_centres(boxes)[:, None] - get_centres(detections.boxes_xyxy)) / np.maximum(sizes, detected_sizes)
    distances, size_errors = np.linalg.norm(shifts, axis=2), np.linalg.norm(np.log(sizes / detected_sizes), axis=2)
    affinity = detections.confidences * (other_iou < MATCH_IOU) * np.where(is_same_class, 1, 0.4)
    affinity = affinity * np.exp(-np.minimum(2 * distances**2 + size_errors**2, 30))
    partners = affinity.argmax(axis=1)
    features = [
        (support * is_same_class).max(axis=1),
        (support * ~is_same_class).max(axis=1),
        (iou * (detections.confidences > 0.2)).max(axis=1),
        affinity.max(axis=1),
        _compute_logit(detections.confidences[partners]),
        *(values[rows, partners].clip(0, 2) for values in (iou, distances, size_errors, is_same_class, other_iou)),
    ]
    has_partner = affinity.max(axis=1, keepdims=True) > MIN_PARTNER_AFFINITY
    return BoxEvidence(
        queries,
        np.stack(features, axis=1, dtype=np.float32) * np.float32(3),
        np.where(has_partner, detections.boxes_xyxy[partners], boxes),
        np.where(features[1] > 0, detections.labels[(support * ~is_same_class).argmax(axis=1)], queries.labels),
    )


def _describe_objectness(scorer: BoxScorer, boxes: Floats) -> Floats:
    return _compute_logit(scorer.pooler.measure_objectness(boxes))


def _add_head_scores(evidence: BoxEvidence, scorer: BoxScorer) -> BoxEvidence:
    """Add the head's scores of each query box, and of that box after the head has refined it."""
    boxes, labels = evidence.queries.boxes_xyxy, evidence.queries.labels
    probabilities, refined_once = scorer.score_boxes(boxes)
    refined_probabilities, refined = scorer.score_boxes(refined_once)
    is_own_class = labels[:, None] == np.arange(probabilities.shape[1] - 1)
    features = [3 * compute_paired_iou(boxes, refined_once), 3 * compute_paired_iou(boxes, refined)]
    for values in (probabilities[:, :-1], refined_probabilities[:, :-1]):
        own, total = values[is_own_class], values.sum(axis=1)
        features += [_compute_logit(total), _compute_logit(own / np.maximum(total, 1e-12))]
    own_probabilities = probabilities[:, :-1][is_own_class]
    features.append(3 * own_probabilities)
    is_unmoved = (evidence.suggested_xyxy == boxes).all(axis=1, keepdims=True)
    return evidence._replace(
        features=np.column_stack([evidence.features, *features, _describe_objectness(scorer, boxes)]),
        suggested_xyxy=np.where(is_unmoved, refined, evidence.suggested_xyxy),
        suggested_labels=np.where(is_own_class, -1, probabilities[:, :-1]).argmax(axis=1),
        class_probabilities=own_probabilities / np.maximum(probabilities[:, :-1].sum(axis=1), 1e-12),
    )


def _describe_geometry(queries: QueryBoxes, target: Floats, statistics: BoxStatistics) -> Floats:
    """Return each query's class and size, and its relation to the image's edges and to the other annotated boxes."""
    boxes, labels = queries.boxes_xyxy, queries.labels
    is_other = queries.replaced_indices[:, None] != np.arange(len(target))
    overlaps = [(values * is_other).max(axis=1, initial=0) for values in compute_overlaps(boxes, target)]
    is_same_class = labels[:, None] == target[:, 4]
    log_counts = [np.log1p((is_other & is_counted).sum(axis=1)) for is_counted in (is_same_class, ~is_same_class)]
    log_sizes = np.log(get_sizes(boxes))
    size_scores = (log_sizes - statistics.mean_log_sizes[labels]) / statistics.log_size_deviations[labels]
    touches_edge = (boxes[:, :2].min(axis=1) < EDGE_MARGIN) | (boxes[:, 2:].max(axis=1) > 1 - EDGE_MARGIN)
    is_class = labels[:, None] == np.arange(len(statistics.class_counts))
    columns = [*overlaps, *log_counts, size_scores.clip(-6, 6), touches_edge, np.log1p(statistics.class_counts[labels])]
    return np.column_stack([*columns, is_class]).astype(np.float32)


def _describe_unmatched(
    detections: Detections, matches: _Matches, target: Floats, statistics: BoxStatistics
) -> MissingEvidence:
    is_unmatched = (matches.best_iou < MAX_MISSING_IOU) & (detections.confidences > 0)
    is_crowd = np.append(target[:, 5] > 0, True)[matches.box_indices]
    is_droppable = (matches.best_iou >= MAX_MISSING_IOU) & (matches.second_iou < MAX_MISSING_IOU) & ~is_crowd
    by_confidence = np.argsort(-detections.confidences, kind="stable")
    droppable = by_confidence[is_droppable[by_confidence]]
    simulated = droppable[np.unique(matches.box_indices[droppable], return_index=True)[1]]
    rows = np.concatenate([np.flatnonzero(is_unmatched), simulated])
    candidates = Detections(*(array[rows] for array in detections))
    is_simulated = (~is_unmatched[rows]).astype(np.int64)
    queries = QueryBoxes(*candidates[:2], np.where(is_simulated, matches.box_indices[rows], -1), is_simulated)
    # An image with many other confident, unmatched detections is one that the detector or the annotator finds hard.
    squares = np.square(detections.confidences) * is_unmatched
    features = [
        _compute_logit(candidates.confidences),
        3 * candidates.confidences,
        np.log1p(np.maximum(squares.sum() - squares[rows], 0)),
        _describe_geometry(queries, target, statistics),
    ]
    return MissingEvidence(candidates, np.column_stack(features).astype(np.float32), is_simulated)
