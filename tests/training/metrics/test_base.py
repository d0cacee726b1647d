import numpy as np
import pytest
from scipy.stats import binomtest

from siftlake.training.metrics.base import compute_bootstrap_interval, compute_paired_interval, compute_wilson_interval


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 3), (8, 10), (1000, 1000)])
def test_wilson_interval_matches_scipy(success_count, trial_count):
    expected = tuple(binomtest(success_count, trial_count).proportion_ci(method="wilson"))
    assert compute_wilson_interval(success_count / trial_count, trial_count) == pytest.approx(expected, abs=1e-4)


def test_paired_interval_widens_with_fewer_groups():
    correct_before, correct_after = np.arange(400) >= 80, np.arange(400) >= 40
    interval = compute_paired_interval(correct_before, correct_after, np.arange(400))
    assert interval == pytest.approx((0.07, 0.13), abs=0.002)
    assert compute_paired_interval(correct_before, correct_after, np.arange(400) // 40)[0] < 0


def test_bootstrap_interval_covers_true_mean_of_grouped_samples():
    rng = np.random.default_rng(0)
    groups = np.arange(80) // 10
    covered_count = 0
    for _ in range(200):
        values = rng.uniform(0.2, 0.8, 8)[groups]
        low, high = compute_bootstrap_interval(
            lambda weights, values=values: np.average(values, weights=weights), groups
        )
        covered_count += low < 0.5 < high
    assert 180 <= covered_count < 200
