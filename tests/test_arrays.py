import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from siftlake.arrays import KNN_NEIGHBOUR_COUNT, KNN_TEMPERATURE, assign_grouped_folds, normalise_vectors, predict_knn


def test_each_group_is_in_one_fold_and_each_class_in_all_folds():
    groups = np.arange(120) // 3
    folds = assign_grouped_folds(groups % 4, groups, 0)
    assert len(set(zip(groups, folds, strict=True))) == 40
    assert len(set(zip(groups % 4, folds, strict=True))) == 20


def test_knn_matches_scikit_learn():
    train_vectors, query_vectors = normalise_vectors(np.random.default_rng(0).normal(size=(2, 200, 16)))
    labels = np.arange(200) % 7
    reference = KNeighborsClassifier(
        KNN_NEIGHBOUR_COUNT, metric="cosine", weights=lambda distances: np.exp((1 - distances) / KNN_TEMPERATURE)
    )
    expected = reference.fit(train_vectors, labels).predict(query_vectors)
    assert np.array_equal(predict_knn(train_vectors, labels, query_vectors), expected)
