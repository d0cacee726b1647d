"""The numerical behaviour of each task: metrics, augmentation, and uncertainty.

The facts that need no numerical library are in `siftlake.tasks`. A target, the ground truth of one image, is:

- classify: a class index;
- tag: a (classes,) array with 1 for a present tag, 0 for an absent one, and -1 for one that `clean` withholds;
- segment: a (height, width) array of class indices, with -1 for void;
- detect: a (boxes, 6) array of x1, y1, x2, y2, class index and iscrowd;
- instance: an `InstanceTarget`.

A record holds the metrics of one prediction against its target, including an `error` from 0 to 1.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from siftlake.arrays import Ints
from siftlake.tasks import CLASSIFY, DETECT, INSTANCE, SEGMENT, TAG
from siftlake.training.inference.region_uncertainty import (
    RegionLocations,
    compute_binary_uncertainty,
    compute_tag_uncertainty,
    locate_mask_regions,
    locate_objects,
)
from siftlake.training.metrics import classification, detection, instance, segmentation, subset_metrics, tagging
from siftlake.training.metrics.base import Score
from siftlake.training.metrics.paired_comparison import Metric
from siftlake.training.runtime import Array, ModelConfig, Prediction, Size

MAX_SAMPLED_MASK_SIDE = 100  # the pixels per side from which class frequencies are estimated
UNCERTAIN_BOX_COUNT = 5  # an image's uncertainty is the mean over this many boxes


@dataclass(frozen=True)
class ViewPolicy:
    """The distribution of a task's random training views."""

    scale_jitter: float  # the maximum absolute logarithm of the image pixels per view pixel
    mosaic_probability: float = 0.0
    anchor_probability: float = 0.0  # that a crop is placed on an object, rather than on a random point


@dataclass(frozen=True, kw_only=True)
class TaskAlgorithms:
    """The functions and defaults that training, evaluation and selection need for one task."""

    # (target, prediction, config) -> record
    compute_sample_metrics: Callable[[Any, Prediction, ModelConfig], Any]
    # (records, their groups, config, index of the majority class) -> all metrics, with intervals
    compute_score: Callable[[Sequence[Any], Ints, ModelConfig, int], Score]
    score_type: type[Score]  # what `compute_score` returns
    # (records, config) -> the selection metric as a function of a subset of the records
    build_selection_metric: Callable[[Sequence[Any], ModelConfig], Metric]
    # target -> its class indices, each as often as it occurs, and their (y, x) positions if the task is spatial
    locate_targets: Callable[[Any], tuple[Array, Array]]
    # prediction -> uncertainty from 0 to 1
    compute_uncertainty: Callable[[Prediction], float]
    # (prediction, tile size, grid size) -> the objects or regions of a tile; None if the task is not spatial
    locate_regions: Callable[[Prediction, Size, Size], RegionLocations] | None
    view_policy: ViewPolicy
    # (a probe's records, a network's records, their groups) -> that the network is better; None without a probe
    estimate_gain_probability: Callable[[Sequence[Any], Sequence[Any], Ints], float] | None = None

    def compute_selection_metric(self, records: Sequence[Any], config: ModelConfig) -> float:
        """Return the `selection_metric` of the score of `records`, without the bootstrap that `compute_score` runs."""
        return self.build_selection_metric(records, config).compute(np.ones(len(records), bool))


def _locate_mask_pixels(mask: Array) -> tuple[Array, Array]:
    step = math.ceil(max(mask.shape) / MAX_SAMPLED_MASK_SIDE)
    sampled = mask[step // 2 :: step, step // 2 :: step]
    return sampled[sampled >= 0], np.argwhere(sampled >= 0) * step + step // 2


def _locate_box_centres(boxes: Array) -> tuple[Array, Array]:
    objects = boxes[boxes[:, 5] == 0]
    return objects[:, 4].astype(np.int64), (objects[:, [1, 0]] + objects[:, [3, 2]]) / 2


def _compute_margin_uncertainty(prediction: Prediction) -> float:
    second_highest, highest = np.sort(np.asarray(prediction.probabilities))[-2:]
    return float(1 - (highest - second_highest))


def _compute_pixel_uncertainty(prediction: Prediction) -> float:
    return float(1 - prediction.confidences.mean())


def _compute_box_uncertainty(prediction: Prediction) -> float:
    """Return the mean uncertainty of the most uncertain boxes. Missing boxes count as certain."""
    return float(
        np.sort(compute_binary_uncertainty(prediction.confidences))[-UNCERTAIN_BOX_COUNT:].sum() / UNCERTAIN_BOX_COUNT
    )


TASK_ALGORITHMS = {
    CLASSIFY: TaskAlgorithms(
        compute_sample_metrics=classification.compute_sample_metrics,
        compute_score=classification.compute_score,
        score_type=classification.ClassificationScore,
        build_selection_metric=subset_metrics.build_macro_f1_metric,
        locate_targets=lambda label: (np.extract(np.asarray(label) >= 0, label), np.empty((0, 2))),
        compute_uncertainty=_compute_margin_uncertainty,
        locate_regions=None,
        view_policy=ViewPolicy(scale_jitter=0.12),
        estimate_gain_probability=classification.estimate_gain_probability,
    ),
    TAG: TaskAlgorithms(
        compute_sample_metrics=tagging.compute_sample_metrics,
        compute_score=tagging.compute_score,
        score_type=tagging.TaggingScore,
        build_selection_metric=tagging.build_map_metric,
        locate_targets=lambda target: (np.flatnonzero(target > 0), np.empty((0, 2))),
        compute_uncertainty=lambda prediction: float(compute_tag_uncertainty(np.asarray(prediction.probabilities))),
        locate_regions=None,
        view_policy=ViewPolicy(scale_jitter=0.08),  # a tighter crop could cut off the object that a tag refers to
        estimate_gain_probability=tagging.estimate_gain_probability,
    ),
    SEGMENT: TaskAlgorithms(
        compute_sample_metrics=segmentation.compute_sample_metrics,
        compute_score=segmentation.compute_score,
        score_type=segmentation.SegmentationScore,
        build_selection_metric=subset_metrics.build_miou_metric,
        locate_targets=_locate_mask_pixels,
        compute_uncertainty=_compute_pixel_uncertainty,
        locate_regions=locate_mask_regions,
        view_policy=ViewPolicy(scale_jitter=0.35, mosaic_probability=0.5, anchor_probability=0.5),
    ),
    DETECT: TaskAlgorithms(
        compute_sample_metrics=detection.compute_sample_metrics,
        compute_score=detection.compute_score,
        score_type=detection.DetectionScore,
        build_selection_metric=subset_metrics.build_map_metric,
        locate_targets=_locate_box_centres,
        compute_uncertainty=_compute_box_uncertainty,
        locate_regions=locate_objects,
        view_policy=ViewPolicy(scale_jitter=0.3, mosaic_probability=0.6, anchor_probability=0.8),
    ),
}
TASK_ALGORITHMS[INSTANCE] = replace(
    TASK_ALGORITHMS[DETECT],
    compute_sample_metrics=instance.compute_sample_metrics,
    compute_score=instance.compute_score,
    score_type=instance.InstanceScore,
    locate_targets=lambda target: _locate_box_centres(target.boxes),
)
