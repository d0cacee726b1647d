import numpy as np
import pytest

from siftlake.active.stopping_criteria import compute_error_bounds, compute_min_holdout_size, sample_expected_gain


def test_expected_gain_extrapolates_a_power_law_and_is_zero_for_a_falling_curve():
    label_counts = np.array([10, 20, 40, 80])
    rising_gains, falling_gains = (
        sample_expected_gain(label_counts, np.tile(curve, (200, 1)), 240)
        for curve in (1 - label_counts**-0.5, 1 - label_counts / 200)
    )
    assert 0 < np.median(rising_gains) < 80**-0.5 - 320**-0.5 < rising_gains.max()
    assert falling_gains == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("group_size", [1, 8])
def test_error_bounds_have_95_percent_coverage(group_size):
    """A prediction is wrong with probability 0.2 * (1 - confidence), and the members of a group are identical."""
    rng = np.random.default_rng(0)
    violation_count = 0
    for _ in range(300):
        confidences = rng.random(400 // group_size)
        is_wrong = rng.random(len(confidences)) < 0.2 * (1 - confidences)
        groups = np.arange(400) // group_size
        bounds = compute_error_bounds(rng.random(500), confidences[groups], is_wrong[groups], groups)
        violation_count += any(bound.error < 0.1 * (1 - bound.confidence) for bound in bounds)
        assert bounds[0].error < 0.5
    assert violation_count <= 15


def test_min_holdout_size_is_the_smallest_that_meets_the_error_rate():
    def compute_bound(count):
        return compute_error_bounds(np.ones(9), np.ones(count), np.zeros(count, bool), np.arange(count))[0].error

    min_size = compute_min_holdout_size(0.05)
    assert compute_bound(min_size) <= 0.05 < compute_bound(min_size - 1)
