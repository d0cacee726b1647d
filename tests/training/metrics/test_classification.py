import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from siftlake.training.metrics.classification import (
    bootstrap_macro_f1,
    compute_macro_f1,
    compute_sample_metrics,
    compute_score,
    fit_temperature,
)
from siftlake.training.runtime import ModelConfig, create_class_prediction

CONFIG = ModelConfig.create_square("classify", ["a", "b", "c"], 8)


def create_records(targets, probabilities):
    pairs = zip(targets, map(create_class_prediction, probabilities), strict=True)
    return [compute_sample_metrics(target, prediction, CONFIG) for target, prediction in pairs]


def test_score_matches_worked_example():
    records = create_records([0] * 8 + [1] * 2, np.tile([0.9, 0.1, 0], (10, 1)))
    score = compute_score(records, np.arange(10), CONFIG, 0)
    assert (score.accuracy, score.majority, score.confusion) == (0.8, 0.8, [[8, 0], [2, 0]])
    assert (score.low, score.high, score.macro_f1) == pytest.approx((0.490, 0.943, 0.444), abs=0.001)
    assert (score.mcc, score.calibration_error) == pytest.approx((0, 0.1))


@given(st.integers(0, 10**6))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    targets = rng.permutation(np.arange(30) % 3)
    probabilities = rng.dirichlet([1, 1, 1], 30)
    predicted = probabilities.argmax(axis=1)
    score = compute_score(create_records(targets, probabilities), np.arange(30), CONFIG, 0)
    assert score.macro_f1 == pytest.approx(metrics.f1_score(targets, predicted, average="macro"))
    assert score.mcc == pytest.approx(metrics.matthews_corrcoef(targets, predicted))
    assert score.auroc == pytest.approx(metrics.roc_auc_score(targets, probabilities, multi_class="ovr"))
    assert score.confusion == metrics.confusion_matrix(targets, predicted).tolist()
    assert score.macro_f1_low <= score.macro_f1 <= score.macro_f1_high


def test_temperature_corrects_overconfidence():
    rng = np.random.default_rng(0)
    calibrated = rng.dirichlet([0.5] * 3, 3000)
    targets = [rng.choice(3, p=row) for row in calibrated]
    overconfident = calibrated**2 / (calibrated**2).sum(axis=1, keepdims=True)
    assert fit_temperature(create_records(targets, overconfident), 3) == pytest.approx(2, rel=0.12)


def test_perfect_score_on_three_samples_has_wide_interval():
    score = compute_score(create_records([0, 1, 2], np.eye(3)), np.arange(3), CONFIG, 0)
    assert (score.macro_f1, score.macro_f1_high) == (1, 1)
    assert score.macro_f1_low == score.low < 0.5


@pytest.mark.parametrize(("corrected_count", "is_significant"), [(1, False), (4, True)])
def test_gain_needs_several_corrected_predictions(corrected_count, is_significant):
    targets = np.array([0] * 8 + [1] * 50)
    before, after = (np.where(np.arange(58) < error_count, 1, targets) for error_count in (4, 4 - corrected_count))
    scores, resampled = bootstrap_macro_f1(targets, [before, after], np.arange(58), np.ones(58))
    assert scores == [compute_macro_f1(targets, before), compute_macro_f1(targets, after)]
    assert ((resampled[1] > resampled[0]).mean() >= 0.9) == is_significant
