import numpy as np
import pytest

from siftlake.training.metrics.detection import compute_sample_metrics, compute_score, find_best_threshold
from siftlake.training.runtime import ModelConfig, Prediction

CONFIG = ModelConfig.create_square("detect", ["a", "b", "c"], 8)


def create_record(target_rows, predicted_rows):
    """Rows are x1, y1, x2, y2 and class, followed by iscrowd for a target or the confidence for a prediction."""
    predicted = np.array(predicted_rows, float).reshape(-1, 6)
    prediction = Prediction(predicted[:, 4].astype(int), predicted[:, 5], boxes=predicted[:, :4])
    return compute_sample_metrics(np.array(target_rows, float).reshape(-1, 6), prediction, CONFIG)


def test_score_matches_worked_example():
    box, crowd = [0, 0, 10, 10, 0, 0], [20, 20, 90, 90, 0, 1]
    records = [
        create_record([box], [[0, 0, 10, 10, 0, 0.9]]),
        create_record([], [[0, 0, 10, 10, 0, 0.8]]),
        create_record([box, crowd], [[0, 0, 10, 10, 0, 0.3], [30, 30, 40, 40, 0, 0.99]]),
    ]
    score = compute_score(records, np.arange(3), CONFIG, 0)
    assert (score.precision, score.recall) == (0.5, 0.5)
    assert [score.map50, score.map50_95] == pytest.approx([(51 + 50 * 2 / 3) / 101] * 2)
    assert score.low < score.map50 < score.high
    assert find_best_threshold(records, CONFIG) < 0.3


def test_image_without_predictions_scores_zero():
    assert compute_score([create_record([], [])], np.arange(1), CONFIG, 0).map50 == 0
    assert compute_score([create_record([[0, 0, 5, 5, 1, 0]], [])], np.arange(1), CONFIG, 0).recall == 0
