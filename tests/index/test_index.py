import numpy as np
import polars as pl
import pytest

from siftlake.index import vector_index
from siftlake.index.graph import build_neighbour_graph
from siftlake.index.keyed_index import KeyedIndex
from tests.support.basics import create_clustered_vectors

VECTORS, _ = create_clustered_vectors(6000, classes=60, noise=0.7)
KEYS = pl.Series([str(row) for row in range(len(VECTORS))])


def find_exact_neighbours(query, k, allowed=slice(None)):
    return np.arange(len(VECTORS))[allowed][np.argsort(-VECTORS[allowed] @ query)[:k]]


@pytest.fixture
def low_exact_limit(monkeypatch):
    monkeypatch.setattr(vector_index, "EXACT_LIMIT", 1000)


def load_index(count, cache_path, fetched_keys=None):
    def fetch_vectors(keys):
        if fetched_keys is not None:
            fetched_keys.extend(keys)
        yield keys, VECTORS[keys.cast(int).to_numpy()]

    return KeyedIndex.load_or_build(KEYS[:count], fetch_vectors, cache_path)


def measure_graph_recall():
    graph = build_neighbour_graph(VECTORS, 10)
    return np.mean(
        [len(set(graph.rows[row]) & set(find_exact_neighbours(VECTORS[row], 11)[1:])) / 10 for row in range(300)]
    )


def test_small_graph_is_exact():
    assert measure_graph_recall() == 1


def test_large_graph_has_high_recall(low_exact_limit):
    assert measure_graph_recall() > 0.9


def test_gpu_search_path_matches_the_list_by_list_search(low_exact_limit):
    centroids = vector_index.train_centroids(VECTORS, len(VECTORS))
    faiss_rows = vector_index.search_all_pairs(VECTORS, centroids, 6, 10).rows[:, 1:]
    assert (faiss_rows == build_neighbour_graph(VECTORS, 5).rows).mean() > 0.95


@pytest.mark.parametrize("count", [1, 2, 40])
def test_graph_excludes_self_even_among_duplicates(count):
    graph = build_neighbour_graph(VECTORS[[0] * count], 5)
    assert graph.rows.shape == (count, min(5, count - 1))
    assert not (graph.rows == np.arange(count)[:, None]).any()


def test_approximate_search_returns_k_results_under_a_selective_filter(low_exact_limit, tmp_path):
    index, allowed = load_index(6000, tmp_path / "index"), np.arange(6000) % 200 == 7
    assert not index.index.is_exact
    assert (
        index.find_nearest(VECTORS[0], 20, allowed)[0].cast(int).to_list()
        == find_exact_neighbours(VECTORS[0], 20, allowed).tolist()
    )


def test_cache_is_extended_and_rebuilt_when_too_small_or_corrupt(low_exact_limit, tmp_path):
    cache_path, fetched_keys = tmp_path / "index", []
    load_index(500, cache_path)
    assert load_index(600, cache_path, fetched_keys).index.is_exact
    assert fetched_keys == KEYS[500:600].to_list()
    assert not load_index(3000, cache_path).index.is_exact
    fetched_keys.clear()
    extended_index = load_index(3500, cache_path, fetched_keys)
    assert (fetched_keys, extended_index.get_vector("7")) == (
        KEYS[3000:3500].to_list(),
        pytest.approx(VECTORS[7], abs=1e-3),
    )
    assert extended_index.find_nearest(VECTORS[7], 1, np.ones(3500, bool))[0].to_list() == ["7"]
    cache_path.write_bytes(cache_path.read_bytes()[:1000])
    assert load_index(3000, cache_path).find_nearest(VECTORS[5], 1, np.ones(3000, bool))[0].to_list() == ["5"]
