"""Measures the effect of cleaning boxes or masks on a light head, against uncleaned holdout annotations."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from siftlake.curation.objects.box_head import BoxHead
from siftlake.curation.objects.mask_head import MaskHead
from siftlake.curation.objects.schema import AnnotatedImage
from siftlake.formats.annotations.schema import VOID_NAMES
from siftlake.lake.queries import get_active_encoder
from siftlake.lake.snapshot import Snapshot
from siftlake.parallel import map_in_threads
from siftlake.pipelines.curation.box_ground_truth import choose_image_side
from siftlake.pipelines.curation.cleaning_effect import ObjectCleaningEffect
from siftlake.pipelines.curation.mask_ground_truth import MASK_SIDE
from siftlake.pipelines.curation.object_disagreement import has_enough_images
from siftlake.pipelines.curation.object_images import HeadInputLoader, select_fitted_rows
from siftlake.pipelines.datasets.dataset_scope import HOLDOUT_SPLITS, encode_categories
from siftlake.pipelines.datasets.feature_maps import FeatureMapsUnavailableError
from siftlake.pipelines.datasets.object_corrections import apply_verdicts
from siftlake.pipelines.models.targets import Targets
from siftlake.tasks import DETECT, SEGMENT, TASK_SPECS
from siftlake.training.metrics.paired_comparison import compute_difference_interval
from siftlake.training.runtime import ModelConfig, Prediction
from siftlake.training.tasks import TASK_ALGORITHMS

TARGET_SIZES = {DETECT: (1, 1), SEGMENT: (MASK_SIDE, MASK_SIDE)}
TRAINING_FOLD, PREDICTED_FOLD = 1, 0  # the only model has index 0, and is trained on the other folds


def measure_object_effect(
    snapshot: Snapshot, samples: pl.DataFrame, task: str, verdicts: pl.DataFrame, label_set: str, seed: int
) -> list[ObjectCleaningEffect]:
    """Compare heads that are trained before and after `verdicts`. `samples` are those of an ObjectAssessment.

    Returns nothing if no training image would change, or if there are too few images or no feature maps.
    """
    verdicts = verdicts.filter(pl.col("action") != "queue", task=task)
    is_train = pl.col("split").eq_missing("train")
    is_unexposed = ~is_train.any().over("fold_group")
    subsets = [
        samples[select_fitted_rows(samples, condition, seed)]
        for condition in (is_train, *(pl.col("split").eq_missing(split) & is_unexposed for split in HOLDOUT_SPLITS))
    ]
    samples, train_count = pl.concat(subsets).with_columns(fold=PREDICTED_FOLD), len(subsets[0])
    is_changed = subsets[0]["id"].is_in(verdicts["sample_id"].implode()).any()
    if not (
        is_changed and has_enough_images(subsets[0]) and len(samples) > train_count and get_active_encoder(snapshot)
    ):
        return []
    names = samples["classes"].explode(empty_as_null=False).unique().sort()
    classes = [name for name in names if task == DETECT or name.lower() not in VOID_NAMES]
    original, cleaned = (Targets.load(snapshot, samples, task, label_set, classes, background=False) for _ in range(2))
    apply_verdicts(cleaned.annotations, verdicts)
    size = TARGET_SIZES[task]
    targets = [original.get_target(row, size) for row in range(len(samples))]
    image_side = choose_image_side(np.concatenate(targets)) if task == DETECT else MASK_SIDE
    loader = HeadInputLoader(snapshot, samples, image_side, targets.__getitem__)
    try:
        train_images = {
            row: image._replace(fold=TRAINING_FOLD) for row, image in loader.iterate_images(range(train_count))
        }
        if not has_enough_images(samples[list(train_images)]):
            return []
        cleaned_images = [image._replace(target=cleaned.get_target(row, size)) for row, image in train_images.items()]
        predictors = [
            PREDICTOR_FACTORIES[task](images, len(classes), seed)
            for images in ([*train_images.values()], cleaned_images)
        ]
        config = ModelConfig(task, classes, size, size)

        def score_image(indexed_image: tuple[int, AnnotatedImage]) -> tuple[int, list[Any]]:
            row, image = indexed_image
            compute_metrics = TASK_ALGORITHMS[task].compute_sample_metrics
            return row, [compute_metrics(image.target, predict(image), config) for predict in predictors]

        records = dict(map_in_threads(score_image, loader.iterate_images(range(train_count, len(samples))), 4))
    except FeatureMapsUnavailableError:
        return []
    scored = samples.with_row_index("row")[list(records)]
    return [
        _compare_records(rows, [records[row] for row in rows["row"]], config)
        for rows in scored.partition_by("split", maintain_order=True)
    ]


def _compare_records(samples: pl.DataFrame, record_pairs: list[list[Any]], config: ModelConfig) -> ObjectCleaningEffect:
    build_metric = TASK_ALGORITHMS[config.task].build_selection_metric
    before, after = (build_metric(records, config) for records in zip(*record_pairs, strict=True))
    is_included = np.ones(len(samples), bool)
    return ObjectCleaningEffect(
        config.task,
        samples["split"][0],
        TASK_SPECS[config.task].selection_metric_name,
        len(samples),
        before.compute(is_included),
        after.compute(is_included),
        *compute_difference_interval(before, after, encode_categories(samples["fold_group"])),
    )


def _fit_detector(
    images: Sequence[AnnotatedImage], class_count: int, seed: int
) -> Callable[[AnnotatedImage], Prediction]:
    head = BoxHead.fit(images, class_count, 1, seed)

    def predict(image: AnnotatedImage) -> Prediction:
        boxes, labels, confidences = head.predict(image)[0]
        return Prediction(labels, confidences, boxes=boxes)

    return predict


def _fit_segmenter(
    images: Sequence[AnnotatedImage], class_count: int, seed: int
) -> Callable[[AnnotatedImage], Prediction]:
    head = MaskHead.fit(images, class_count, 1, seed)
    return lambda image: Prediction(head.predict(image).argmax(axis=2), np.empty(0))


PREDICTOR_FACTORIES = {DETECT: _fit_detector, SEGMENT: _fit_segmenter}
