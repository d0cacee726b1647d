"""A detector's errors by class, by cause and by object size, and its precision-recall curves."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from siftlake.lake.snapshot import Snapshot
from siftlake.pipelines.models.evaluator import Evaluation
from siftlake.pipelines.models.matches import compute_matches
from siftlake.training.metrics.detection import rank_boxes
from siftlake.training.metrics.instance import drop_masks
from siftlake.training.runtime import Array

CAUSES = ("class", "localisation", "duplicate", "background", "miss")
MAX_SIDES_BY_SIZE = {"small": 32, "medium": 96, "large": np.inf}  # COCO's ranges, as the square root of the area

_IS_TRUE_POSITIVE, _IS_FALSE_POSITIVE, _IS_FALSE_NEGATIVE = (
    pl.col("outcome") == outcome for outcome in ("true_positive", "false_positive", "false_negative")
)


@dataclass(frozen=True)
class CauseErrors:
    """The errors of one cause. A box with a wrong class or position usually leaves its object unmatched too."""

    cause: str  # class, localisation, duplicate, background or miss
    false_positives: int  # predicted boxes that match no object
    false_negatives: int  # objects that no predicted box matches


@dataclass(frozen=True)
class SizeErrors:
    """The outcomes in one range of box area. A false positive has its own size, and the others their object's."""

    size: str  # small (under 32 x 32 pixels), medium (under 96 x 96) or large
    true_positives: int  # objects that were found
    false_positives: int  # predicted boxes that match no object
    false_negatives: int  # objects that no predicted box matches
    precision: float | None  # None without predicted boxes
    recall: float | None  # None without objects


@dataclass(frozen=True)
class DetectionErrors:
    """The error analysis of a detector at a box IoU of 0.5."""

    threshold: float  # the confidence from which boxes count, in everything but `precision_curves`
    classes: list[str]  # the classes that occur or are predicted
    confusion: list[list[int]]  # true class by predicted class; the last row is no object, the last column no box
    by_cause: list[CauseErrors]  # the errors of each cause
    by_size: list[SizeErrors]  # the outcomes for each object size
    precision_curves: dict[str, list[float]]  # each true class's interpolated precision at recall 0, 0.01, ..., 1


def analyse_detection_errors(snapshot: Snapshot, evaluation: Evaluation) -> DetectionErrors:
    """Return the error analysis of a detector's `evaluation`."""
    config, records = evaluation.evaluator.config, drop_masks(evaluation.records)
    matches = compute_matches(snapshot, evaluation)
    confusion = _count_confusions(matches, len(config.classes))
    is_present = np.append((confusion.any(axis=0) | confusion.any(axis=1))[:-1], True)
    error_counts = _IS_FALSE_POSITIVE.sum().alias("false_positives"), _IS_FALSE_NEGATIVE.sum().alias("false_negatives")
    return DetectionErrors(
        threshold=config.threshold,
        classes=[label for label, include in zip(config.classes, is_present, strict=False) if include],
        confusion=confusion[is_present][:, is_present].tolist(),
        by_cause=[CauseErrors(cause, *matches.filter(cause=cause).select(error_counts).row(0)) for cause in CAUSES],
        by_size=_count_by_size(matches, np.concatenate([record.target for record in records])),
        precision_curves={
            label: ranking.compute_precision_curve(np.ones(len(records))).round(4).tolist()
            for label, ranking in zip(config.classes, rank_boxes(records, config), strict=True)
            if len(ranking.target_image_indices)
        },
    )


def _count_confusions(matches: pl.DataFrame, class_count: int) -> Array:
    """Each object is in one cell of its class's row, and each predicted box in one cell of its class's column."""
    has_box = _IS_TRUE_POSITIVE | (pl.col("cause") == "class")
    cells = matches.filter(~_IS_FALSE_POSITIVE).select(
        "label", column=pl.when(has_box).then("predicted_label").otherwise(class_count)
    )
    confusion = np.zeros((class_count + 1, class_count + 1), np.int64)
    np.add.at(confusion, (cells["label"].to_numpy(), cells["column"].to_numpy()), 1)
    predicted_labels = matches.filter(~_IS_FALSE_NEGATIVE)["predicted_label"].to_numpy()
    confusion[-1, :-1] = np.bincount(predicted_labels, minlength=class_count) - confusion.sum(axis=0)[:-1]
    return confusion


def _count_by_size(matches: pl.DataFrame, targets: Array) -> list[SizeErrors]:
    """`targets` are the ground-truth boxes of all images, which the `object_id` of `matches` indexes."""
    target_areas = pl.Series((targets[:, 2:4] - targets[:, :2]).prod(axis=1), dtype=pl.Float64)
    own_area = (pl.col("x2") - pl.col("x1")) * (pl.col("y2") - pl.col("y1"))
    object_area = pl.lit(target_areas).gather(pl.col("object_id").cast(pl.Int64))
    areas = matches.select(pl.when(_IS_FALSE_POSITIVE).then(own_area).otherwise(object_area)).to_series()
    size_indices = np.searchsorted(np.square(list(MAX_SIDES_BY_SIZE.values())), areas.to_numpy(), "right")
    rows = []
    for index, size in enumerate(MAX_SIDES_BY_SIZE):
        outcomes = matches["outcome"].filter(size_indices == index)
        found_count, extra_count, missed_count = (
            int((outcomes == outcome).sum()) for outcome in ("true_positive", "false_positive", "false_negative")
        )
        precision, recall = (
            found_count / total if total else None for total in (found_count + extra_count, found_count + missed_count)
        )
        rows.append(SizeErrors(size, found_count, extra_count, missed_count, precision, recall))
    return rows
