import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import jaccard_score

from siftlake.training.metrics.segmentation import compute_sample_metrics, compute_score
from siftlake.training.runtime import ModelConfig, Prediction

CONFIG = ModelConfig.create_square("segment", ["a", "b", "c"], 8)


@given(st.integers(0, 10**6))
def test_miou_matches_scikit_learn_on_labelled_pixels(seed):
    rng = np.random.default_rng(seed)
    targets, predicted = rng.integers(-1, 3, (4, 8, 8)), rng.integers(0, 3, (4, 8, 8))
    records = [
        compute_sample_metrics(target, Prediction(labels, np.ones(labels.shape)), CONFIG)
        for target, labels in zip(targets, predicted, strict=True)
    ]
    expected = jaccard_score(targets[targets >= 0], predicted[targets >= 0], average="macro")
    assert compute_score(records, np.arange(4), CONFIG, 0).miou == pytest.approx(expected)
