import numpy as np
import pytest
import torch

from siftlake.arrays import normalise_vectors
from siftlake.index import torch_search

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


def create_clustered_vectors(count):
    rng = np.random.default_rng(0)
    return normalise_vectors(2 * rng.normal(size=(20, 16))[np.arange(count) % 20] + rng.normal(size=(count, 16)))


def search_vectors(vectors, device, list_count, k, probe_count):
    unit_vectors = torch_search.upload_unit_vectors(vectors, device)
    centroids = torch_search.train_centroids(unit_vectors, list_count, 8)
    return [tensor.cpu().numpy() for tensor in torch_search.search_all_pairs(unit_vectors, centroids, k, probe_count)]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_search_of_all_lists_is_exact_with_duplicates_and_half_precision(device, monkeypatch):
    monkeypatch.setattr(torch_search, "BLOCK_SIZE", 2000)
    vectors = (3 * create_clustered_vectors(400)).astype(np.float16)
    vectors[:200] = vectors[0]  # leaves some lists empty
    rows, similarity = search_vectors(vectors, device, list_count=30, k=6, probe_count=30)
    expected = normalise_vectors(vectors) @ normalise_vectors(vectors).T
    np.testing.assert_allclose(similarity, -np.sort(-expected)[:, :6], atol=1e-5)
    np.testing.assert_allclose(similarity, np.take_along_axis(expected, rows, 1), atol=1e-5)
    assert all(len(set(neighbours)) == 6 for neighbours in rows)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_missing_neighbour_has_row_and_similarity_minus_one(device):
    rows, similarity = search_vectors(np.eye(4, dtype=np.float32), device, list_count=4, k=2, probe_count=1)
    assert rows.tolist() == [[row, -1] for row in range(4)]
    assert similarity.tolist() == [[1, -1]] * 4


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_default_probe_count_finds_nearly_all_exact_neighbours(device):
    pytest.importorskip("faiss")
    from siftlake.index import graph

    vectors = create_clustered_vectors(3000)
    actual, expected = graph._search_with_torch(vectors, 10, device), graph._search_with_faiss(vectors, 10)
    assert actual.rows.dtype == expected.rows.dtype
    assert np.mean(actual.rows == expected.rows) > 0.98
