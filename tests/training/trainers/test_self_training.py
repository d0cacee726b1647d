import numpy as np
import pytest

from siftlake.arrays import normalise_vectors
from siftlake.training.metrics.classification import compute_macro_f1
from siftlake.training.trainers.linear_probe import fit_probe
from tests.support.basics import create_clustered_vectors

pytest.importorskip("faiss")
from siftlake.index.neighbour_projection import fit_pool_structure
from siftlake.training.trainers.self_training import fit_self_trained_probe


def predict_labels(probe, vectors):
    return probe.predict_probabilities(vectors).argmax(axis=1)


def test_projection_and_self_training_each_improve_few_shot_accuracy_on_new_samples():
    vectors, labels = create_clustered_vectors(2000, 5, dim=128, noise=3)
    structure, rows = fit_pool_structure(vectors, np.arange(1000)), np.arange(10)
    probes = [
        fit_probe(vectors[rows], labels[rows], rows, 0),
        fit_probe(vectors[rows], labels[rows], rows, 0, structure.select_projection(vectors[rows], labels[rows])),
        fit_self_trained_probe(vectors[rows], labels[rows], np.zeros(10, bool), structure),
    ]
    plain, projected, self_trained = ((predict_labels(probe, vectors) == labels)[1000:].mean() for probe in probes)
    assert plain + 0.1 < projected < self_trained


def test_labels_select_whitening_when_neighbours_share_only_a_background():
    rng = np.random.default_rng(0)
    backgrounds = create_clustered_vectors(600, classes=30, noise=0.1)[0]
    labels = rng.integers(0, 2, 600)
    vectors = normalise_vectors(np.column_stack([backgrounds, 0.1 * (labels + 0.2 * rng.normal(size=600))]))
    structure = fit_pool_structure(vectors, np.arange(600))
    assert structure.select_projection(vectors[:100], labels[:100]) is structure.projections.whitening


@pytest.mark.parametrize("seed", range(3))
def test_self_training_retains_the_rare_class_of_an_imbalanced_pool(seed):
    vectors, labels = create_clustered_vectors(2400, 3, noise=1.2, seed=seed)
    pool_rows = np.flatnonzero((labels > 0) | (np.arange(2400) < 30))[:800]  # 10 samples of class 0
    probe = fit_self_trained_probe(
        vectors[:15], labels[:15], np.zeros(15, bool), fit_pool_structure(vectors, pool_rows)
    )
    assert compute_macro_f1(labels[1500:], predict_labels(probe, vectors[1500:])) > 0.9
