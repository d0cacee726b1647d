"""The paired interval of the difference between two models, for each task."""

import numpy as np
import pytest

from siftlake.training.metrics.paired_comparison import compute_difference_interval
from siftlake.training.runtime import ModelConfig, Prediction, create_class_prediction
from siftlake.training.tasks import TASK_ALGORITHMS


def predict_class(config, rng, index, is_correct):
    target = index % len(config.classes)
    predicted = (target + (0 if is_correct else rng.integers(1, len(config.classes)))) % len(config.classes)
    return target, create_class_prediction(np.eye(len(config.classes), dtype=np.float32)[predicted])


def predict_mask(config, rng, index, is_correct):
    target = (np.arange(64).reshape(8, 8) // 8 + index) % len(config.classes)
    predicted = target if is_correct else rng.integers(len(config.classes), size=target.shape)
    return target, Prediction(labels=predicted, confidences=np.ones(target.shape))


def predict_box(config, rng, index, is_correct):
    label = index % len(config.classes)
    boxes = np.array([[0, 0, 10, 10]]) + rng.uniform(0, 1) + (0 if is_correct else 20)
    prediction = Prediction(labels=np.array([label]), confidences=rng.uniform(0.5, 1, 1), boxes=boxes)
    return np.array([[0, 0, 10, 10, label, 0]], np.float32), prediction


PREDICTORS = {"classify": predict_class, "segment": predict_mask, "detect": predict_box}


def build_records(task, correct, seed=0, class_count=3):
    config = ModelConfig.create_square(task, list(map(str, range(class_count))), 32)
    rng = np.random.default_rng(seed)
    pairs = (PREDICTORS[task](config, rng, index, is_correct) for index, is_correct in enumerate(correct))
    return [TASK_ALGORITHMS[task].compute_sample_metrics(*pair, config) for pair in pairs], config


def compute_interval(task, correct_before, correct_after, groups, class_count=3):
    before, after = (
        TASK_ALGORITHMS[task].build_selection_metric(*build_records(task, correct, seed, class_count))
        for seed, correct in enumerate((correct_before, correct_after))
    )
    return compute_difference_interval(before, after, groups)


@pytest.mark.parametrize("task", PREDICTORS)
def test_subset_metric_equals_reported_score(task):
    records, config = build_records(task, np.random.default_rng(0).random(30) < 0.7)
    expected = TASK_ALGORITHMS[task].compute_score(records, np.arange(30), config, -1).selection_metric
    assert TASK_ALGORITHMS[task].build_selection_metric(records, config).compute(np.ones(30, bool)) == pytest.approx(
        expected, abs=0.005
    )


@pytest.mark.parametrize("task", PREDICTORS)
def test_only_a_consistent_difference_is_significant(task):
    assert compute_interval(task, [True] * 7, [False] + [True] * 6, np.arange(7))[1] > 0
    indices = np.arange(60)
    assert compute_interval(task, indices >= 0, indices % 2 == 0, indices)[1] < 0
    # The same number of errors, all within one of three groups.
    assert compute_interval(task, indices >= 0, indices >= 30, np.maximum(indices // 15 - 1, 0))[1] > 0
    assert compute_interval(task, indices >= 0, indices < 0, indices * 0) == (-1, 1)


@pytest.mark.parametrize(("sample_count", "class_count"), [(7, 3), (40, 4), (60, 60)])
def test_equally_good_models_rarely_differ(sample_count, class_count):
    rng, groups = np.random.default_rng(0), np.arange(sample_count)
    trials = (rng.random((2, sample_count)) < 0.7 for _ in range(100))
    assert sum(compute_interval("classify", *pair, groups, class_count)[1] < 0 for pair in trials) <= 6
