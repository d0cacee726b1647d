import numpy as np

from siftlake.synthetic.filtering import SyntheticImageFilter, compute_kid
from tests.support.basics import create_clustered_vectors


def test_filter_rejects_copies_drifted_images_and_outliers():
    embeddings, labels = create_clustered_vectors(200, classes=2)
    centroids = np.stack([embeddings[labels == label].mean(axis=0) for label in (0, 1)])
    image_filter = SyntheticImageFilter(embeddings[:100], np.arange(100), lambda batch: np.exp(5 * batch @ centroids.T))
    outlier = -embeddings[101] - 0.3 * embeddings[100]
    generated = np.stack([embeddings[100], embeddings[0], embeddings[101], outlier / np.linalg.norm(outlier)])
    assert image_filter.find_rejection_reasons(generated, embeddings[[0] * 4], 0) == [
        None,
        "copy",
        "drifted",
        "outlier",
    ]


def test_kid_is_near_zero_within_a_class_and_large_between_classes():
    embeddings, _ = create_clustered_vectors(200, classes=2)
    assert abs(compute_kid(embeddings[:100:2], embeddings[100::2])) < 0.1
    assert compute_kid(embeddings[::2], embeddings[1::2]) > 1
