import numpy as np
import pytest

from siftlake.training.trainers.linear_probe import fit_probe
from tests.support.basics import create_clustered_vectors


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize("labels_per_class", [1, 60])
def test_probe_separates_clusters(class_count, labels_per_class):
    vectors, labels = create_clustered_vectors(600, class_count)
    train_count = class_count * labels_per_class
    probe = fit_probe(vectors[:train_count], labels[:train_count], np.arange(train_count), 0)
    assert (probe.predict_probabilities(vectors).argmax(axis=1) == labels).mean() > 0.98
