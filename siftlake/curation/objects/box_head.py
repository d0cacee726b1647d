"""A light two-stage detector on frozen feature maps, with one model for each fold.

The first stage proposes a box from each cell of the map. The second scores and refines any box from features that are
pooled over it, so it can also judge the annotated boxes directly.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from siftlake.arrays import Floats, Mask
from siftlake.curation.objects.box_geometry import (
    apply_offsets,
    compute_overlaps,
    encode_offsets,
    get_centres,
    get_sizes,
    suppress_overlapping,
)
from siftlake.curation.objects.box_simulation import BoxStatistics
from siftlake.curation.objects.image_features import CellProjection, ImageFeatures, SummedAreaTable
from siftlake.curation.objects.perceptron import (
    FoldPerceptrons,
    Schedule,
    TrainingRows,
    compute_softmax,
    fit_perceptrons,
)
from siftlake.curation.objects.schema import AnnotatedImage, Detections
from siftlake.parallel import map_in_threads

CELL_SCHEDULE = Schedule(80, epochs=4, min_steps=200, max_steps=700, learning_rate=0.006, weight_decay=0.2, dropout=0.2)
BOX_SCHEDULE = Schedule(64, epochs=3, min_steps=150, max_steps=600, learning_rate=0.003, weight_decay=0.2, dropout=0.3)
CELL_ROW_COUNT = 60_000
BOX_ROW_COUNT = 50_000
MAX_BOX_ROWS_PER_IMAGE = 300
OFFSET_SCALE = 5  # brings the regression targets to the Huber loss's scale
CENTRE_DEVIATION = 0.2  # of the Gaussian around a box's centre, as a fraction of its side; at least half a cell
QUALITY_IOU_RANGE = 0.25, 0.8  # over which a box's target confidence rises from 0 to 1
MIN_REGRESSION_IOU = 0.15
MIN_PROPOSAL_COUNT = 24
MAX_PROPOSAL_COUNT = 200
PROPOSAL_NMS_IOU = 0.6
DETECTION_NMS_IOU = 0.4
MIN_VOTING_IOU = 0.55  # a detection's box is the weighted mean of the boxes that overlap it this much
MIN_CONFIDENCE = 0.1
REFINEMENT_COUNT = 2
GRID_COMPONENT_COUNT = 4
MEAN_COMPONENT_COUNT = 64


class BoxPooler:
    """The first stage's output for one image, and the second stage's features."""

    def __init__(self, features: ImageFeatures, cell_logits: Floats, cell_boxes: Floats) -> None:
        probabilities = compute_softmax(cell_logits).reshape(*features.grid_shape, 2, -1)
        objectness = 1 - probabilities[..., -1]  # near a centre, and inside a box
        self._cell_boxes, self._cell_confidences = cell_boxes, objectness[..., 0].ravel()
        self._pixel_table = features.pixel_table
        self._grid_table = SummedAreaTable(np.dstack([features.components[..., :GRID_COMPONENT_COUNT], objectness]))
        cell_values = np.dstack([features.components[..., :MEAN_COMPONENT_COUNT], probabilities[:, :, 1]])
        self._cell_values = cell_values.reshape(len(cell_boxes), -1)
        self._grid_shape = features.grid_shape

    def propose_boxes(self, max_count: int) -> tuple[Floats, Floats]:
        """Return the boxes and their confidences."""
        indices = suppress_overlapping(self._cell_boxes, self._cell_confidences + 1e-6, PROPOSAL_NMS_IOU)[:max_count]
        return self._cell_boxes[indices], self._cell_confidences[indices]

    def compute_box_features(self, boxes: Floats) -> Floats:
        pixels = self._pixel_table.pool_boxes(boxes, 8, margin=1 / 6)
        grid = self._grid_table.pool_boxes(boxes, 5, margin=1 / 3)
        edge_distances = np.minimum(np.hstack([boxes[:, :2], 1 - boxes[:, 2:]]), 0.02)
        parts = pixels[..., :-1], grid, self._average_cells(boxes), np.log(get_sizes(boxes)), edge_distances
        return np.hstack([part.reshape(len(boxes), math.prod(part.shape[1:])) for part in parts])

    def measure_objectness(self, boxes: Floats) -> Floats:
        """Return (n, 4): the first stage's mean probabilities of a centre and of an object, in and around each box."""
        inner, outer = (self._grid_table.pool_boxes(boxes, 1, margin)[:, 0, 0, -2:] for margin in (0, 0.5))
        return np.hstack([inner, (4 * outer - inner) / 3])

    def _average_cells(self, boxes: Floats) -> Floats:
        row_weights, column_weights = (
            np.diff(np.linspace(0, 1, count + 1, dtype=np.float32).clip(boxes[:, axis, None], boxes[:, axis + 2, None]))
            for axis, count in zip((1, 0), self._grid_shape, strict=True)
        )
        weights = (row_weights[:, :, None] * column_weights[:, None]).reshape(-1, len(self._cell_values))
        return np.asarray(weights @ self._cell_values / (weights.sum(axis=1, keepdims=True) + 1e-12))


@dataclass(frozen=True)
class BoxScorer:
    """Judges any boxes of one image."""

    pooler: BoxPooler
    models: FoldPerceptrons
    fold: int

    def score_boxes(self, boxes: Floats) -> tuple[Floats, Floats]:
        """Return the probabilities of the classes and, last, of the background, and the refined boxes."""
        logits, offsets = self.models.predict(self.pooler.compute_box_features(boxes), self.fold)
        return compute_softmax(logits[:, 0]), apply_offsets(boxes, np.asarray(offsets / OFFSET_SCALE))


@dataclass(frozen=True)
class _ProposalStage:
    projection: CellProjection
    statistics: BoxStatistics
    models: FoldPerceptrons

    def create_pooler(self, image: AnnotatedImage) -> BoxPooler:
        features = ImageFeatures(image, self.projection)
        logits, offsets = self.models.predict(features.compute_cell_features(), image.fold)
        anchors = _create_anchors(features, self.statistics)
        return BoxPooler(features, logits, apply_offsets(anchors, np.asarray(offsets / OFFSET_SCALE)))

    def get_proposal_count(self) -> int:
        return int(np.clip(2 * self.statistics.max_per_image, MIN_PROPOSAL_COUNT, MAX_PROPOSAL_COUNT))


@dataclass(frozen=True)
class BoxHead:
    proposal_stage: _ProposalStage
    models: FoldPerceptrons

    @classmethod
    def fit(cls, images: Sequence[AnnotatedImage], class_count: int, model_count: int, seed: int) -> "BoxHead":
        """Train `model_count` heads, each on the `images` of the other folds. At least one image must have a box."""
        projection, statistics = CellProjection.fit(images), BoxStatistics.from_images(images, class_count)

        def collect_rows(build: Callable[[AnnotatedImage, np.random.Generator], TrainingRows]) -> TrainingRows:
            def build_seeded(index: int) -> TrainingRows:
                return build(images[index], np.random.default_rng([seed, index]))

            return TrainingRows.concatenate(map_in_threads(build_seeded, range(len(images)), chunk_size=8))

        rows = collect_rows(partial(_build_cell_rows, projection, statistics, math.ceil(CELL_ROW_COUNT / len(images))))
        stage = _ProposalStage(projection, statistics, fit_perceptrons(rows, model_count, CELL_SCHEDULE, seed))
        rows = collect_rows(partial(_build_box_rows, stage, min(BOX_ROW_COUNT // len(images), MAX_BOX_ROWS_PER_IMAGE)))
        return cls(stage, fit_perceptrons(rows, model_count, BOX_SCHEDULE, seed))

    def predict(self, image: AnnotatedImage) -> tuple[Detections, BoxScorer]:
        """Return the detections of the model of `image.fold`, which do not depend on `image.target`, and its scorer."""
        scorer = BoxScorer(self.proposal_stage.create_pooler(image), self.models, image.fold)
        boxes, cell_confidences = scorer.pooler.propose_boxes(self.proposal_stage.get_proposal_count())
        for _ in range(REFINEMENT_COUNT):
            boxes = scorer.score_boxes(boxes)[1]
        probabilities = scorer.score_boxes(boxes)[0][:, :-1]
        confidences = np.sqrt(probabilities.max(axis=1) * cell_confidences)
        indices = suppress_overlapping(boxes, confidences, DETECTION_NMS_IOU)
        indices = indices[confidences[indices] >= MIN_CONFIDENCE]
        votes = np.square(confidences) * (compute_overlaps(boxes[indices], boxes)[0] >= MIN_VOTING_IOU)
        voted_boxes = votes @ boxes / votes.sum(axis=1, keepdims=True)
        return Detections(voted_boxes, probabilities[indices].argmax(axis=1), confidences[indices]), scorer


def _create_anchors(features: ImageFeatures, statistics: BoxStatistics) -> Floats:
    """Return a box of the data set's typical size on each cell."""
    half_size = np.exp(np.average(statistics.mean_log_sizes, axis=0, weights=statistics.class_counts)) / 2
    centres = features.get_cell_centres()
    return np.concatenate([centres - half_size, centres + half_size], axis=1, dtype=np.float32)


def _split_crowd(target: Floats) -> tuple[Floats, Floats]:
    """Return the objects, preceded by a box far outside the image so that there is one, and the crowd boxes."""
    return np.vstack([np.array([9, 9, 10, 10, 0, 0], np.float32), target[target[:, 5] == 0]]), target[target[:, 5] > 0]


def _create_class_targets(labels: Floats, confidences: Floats, weights: Mask, class_count: int) -> Floats:
    """Return (n, classes + 1): `confidences` for `labels` and the rest for the background, times `weights`."""
    targets = np.zeros((len(labels), class_count + 1), np.float32)
    targets[np.arange(len(labels)), labels.astype(np.int64)] = confidences * weights
    targets[:, -1] = (1 - confidences) * weights
    return targets


def _build_cell_rows(
    projection: CellProjection,
    statistics: BoxStatistics,
    row_count: int,
    image: AnnotatedImage,
    rng: np.random.Generator,
) -> TrainingRows:
    """Return up to `row_count` cells, with a softmax for being near a box's centre and one for being inside a box."""
    features = ImageFeatures(image, projection)
    objects, crowds = _split_crowd(image.target)
    centres, cell_size = features.get_cell_centres(), 1 / np.array(features.grid_shape[::-1], np.float32)
    deviations = np.maximum(CENTRE_DEVIATION * get_sizes(objects), cell_size / 2)
    distances = np.square((centres[:, None] - get_centres(objects)) / deviations).sum(axis=2)
    nearest, centreness = distances.argmin(axis=1), np.exp(-distances.min(axis=1).clip(max=40) / 2)
    cells = np.concatenate([centres - cell_size / 2, centres + cell_size / 2], axis=1, dtype=np.float32)
    coverages = compute_overlaps(cells, objects)[1]
    weights = (compute_overlaps(cells, crowds)[1].max(axis=1, initial=0) == 0) | (centreness > 0.5)
    class_count = len(statistics.class_counts)
    class_targets = [
        _create_class_targets(objects[nearest, 4], centreness, weights, class_count),
        _create_class_targets(objects[coverages.argmax(axis=1), 4], coverages.max(axis=1), weights, class_count),
    ]
    offsets = OFFSET_SCALE * encode_offsets(_create_anchors(features, statistics), objects[nearest])
    indices = np.argsort(rng.exponential(size=len(cells)) / (0.1 + centreness))[:row_count]
    return TrainingRows(
        features.compute_cell_features()[indices].astype(np.float16),
        np.stack(class_targets, axis=1)[indices],
        offsets[indices],
        (0.5 * centreness * (centreness > 0.1))[indices],
        np.full(len(indices), image.fold),
    )


def _build_box_rows(
    stage: _ProposalStage, row_count: int, image: AnnotatedImage, rng: np.random.Generator
) -> TrainingRows:
    """Return about `row_count` boxes: jittered annotations, the first stage's proposals, and random boxes."""
    pooler, statistics = stage.create_pooler(image), stage.statistics
    objects, crowds = _split_crowd(image.target)
    proposals = rng.permutation(pooler.propose_boxes(stage.get_proposal_count())[0])[: row_count // 3]
    samples = [proposals, statistics.sample_boxes(row_count // 8, rng)[0]]
    if len(objects) > 1:
        sampling_weights = statistics.class_counts[objects[1:, 4].astype(np.int64)] ** -0.5
        indices = 1 + rng.choice(
            len(sampling_weights), row_count - sum(map(len, samples)), p=sampling_weights / sampling_weights.sum()
        )
        jitter = rng.uniform(0, 0.45, (len(indices), 1)) * rng.standard_normal((len(indices), 4)) * (1, 1, 0.8, 0.8)
        samples.append(apply_offsets(objects[indices], jitter.astype(np.float32)))
    boxes = np.concatenate(samples)
    iou = compute_overlaps(boxes, objects)[0]
    matches, best_iou = objects[iou.argmax(axis=1)], iou.max(axis=1)
    weights = (compute_overlaps(boxes, crowds)[1].max(axis=1, initial=0) < 0.5) | (best_iou > 0.5)
    quality = np.interp(best_iou, QUALITY_IOU_RANGE, (0, 1)).astype(np.float32)
    return TrainingRows(
        pooler.compute_box_features(boxes).astype(np.float16),
        _create_class_targets(matches[:, 4], quality, weights, len(statistics.class_counts))[:, None],
        OFFSET_SCALE * encode_offsets(boxes, matches),
        np.asarray(0.5 * weights * (best_iou > MIN_REGRESSION_IOU), np.float32),
        np.full(len(boxes), image.fold),
    )
