import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from siftlake.synthetic.mixing_ratios import (
    CROSS_VALIDATION_REPEATS,
    MixingRatioScore,
    generate_folds,
    select_best_ratio,
)


@given(st.integers(0, 99))
def test_no_fold_trains_on_a_fill_of_a_held_out_sample(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(25, size=40)
    train_only = rng.random(40) < 0.1
    source_rows = [rng.integers(40, size=rng.integers(3)) for _ in range(30)]
    folds = list(generate_folds(groups % 3, groups, train_only, source_rows, seed))
    for is_held_out, is_eligible in folds:
        assert is_eligible.tolist() == [not is_held_out[rows].any() for rows in source_rows]
        assert not set(groups[is_held_out]) & set(groups[~is_held_out | train_only])
    held_out_counts = sum(is_held_out for is_held_out, _ in folds)
    assert (held_out_counts == CROSS_VALIDATION_REPEATS * ~np.isin(groups, groups[train_only])).all()


@pytest.mark.parametrize(
    ("gain", "chance", "expected_ratios"),
    [(0.02, 0.95, (1, 1)), (0, 0, (0, 1)), (-0.01, 0.3, (0, 1)), (-0.02, 0.05, (0, 0))],
)
def test_fills_with_other_evidence_are_used_unless_they_cause_a_significant_loss(gain, chance, expected_ratios):
    scores = [MixingRatioScore(0, 0, 0.5, 0, 0, 0, 0), MixingRatioScore(1, 9, 0.5 + gain, gain, -1, 1, chance)]
    assert (select_best_ratio(scores), select_best_ratio(scores, expects_gain=True)) == expected_ratios
