"""The probabilities of errors are calibrated at any error rate, and weak evidence raises no flags."""

import numpy as np
import pytest

from siftlake.curation.objects.error_scores import Calibration

OBJECT_COUNT = 40_000


def score_mixture(error_count, separation):
    """Return the calibration, probabilities and truth for normal evidence whose mean is `separation` for errors."""
    rng = np.random.default_rng(0)
    is_error = np.arange(OBJECT_COUNT) < error_count
    observed, simulated = rng.normal(separation * is_error), rng.normal(separation, size=OBJECT_COUNT)
    observed, simulated = (separation * values - separation**2 / 2 for values in (observed, simulated))
    calibration = Calibration.fit(observed, simulated, 1, OBJECT_COUNT)
    return calibration, calibration.get_probabilities(observed), is_error


@pytest.mark.parametrize("error_count", [800, 8000])
def test_scores_match_the_precision(error_count):
    calibration, probabilities, is_error = score_mixture(error_count, separation=3)
    is_flagged = probabilities > 0.5
    assert calibration.rate == pytest.approx(error_count / OBJECT_COUNT, rel=0.3)
    assert probabilities[is_flagged].mean() == pytest.approx(is_error[is_flagged].mean(), abs=0.04)


def test_weak_evidence_flags_nothing_and_has_a_low_sensitivity():
    calibration, probabilities, _ = score_mixture(0, separation=0.7)
    assert probabilities.max() < 0.5
    assert calibration.sensitivity < 0.1
