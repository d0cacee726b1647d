import numpy as np
import pytest

from siftlake.active.simulation import compute_labels_to_match


def test_labels_to_match_interpolates_the_baseline_and_is_capped_at_its_last_budget():
    scores, baseline_scores = np.array([0.5, 0.6, 0.7, 0.99]), np.array([0.5, 0.7, 0.65, 0.8])
    assert compute_labels_to_match(scores, [10, 40, 80, 160], baseline_scores) == pytest.approx([10, 20, 40, 160])
