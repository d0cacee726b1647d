"""A large index reads its lists from a file on demand, and is extended without rewriting that file."""

import numpy as np
import polars as pl
import pytest

import siftlake
from siftlake.index import keyed_index, vector_index
from siftlake.index.keyed_index import KeyedIndex
from siftlake.lake import snapshot
from siftlake.lake.cache import get_lake_cache
from tests.support.basics import create_clustered_vectors, query_rows

VECTORS, _ = create_clustered_vectors(1200, classes=20, noise=0.7)


@pytest.fixture(autouse=True)
def _lower_limits(monkeypatch):
    monkeypatch.setattr(vector_index, "EXACT_LIMIT", 100)
    monkeypatch.setattr(keyed_index, "MAX_RECENT_ROW_COUNT", 150)
    monkeypatch.setattr(snapshot, "VIEW_CACHE_ROW_COUNT", 0)


def load_index(path, source_count, listed_sources):
    """Source `n` has the rows from 100 * n."""

    def list_keys(source_ids):
        listed_sources.extend(source_ids)
        return pl.Series([str(100 * int(source) + row) for source in source_ids for row in range(100)])

    def fetch_vectors(keys):
        yield keys, VECTORS[keys.cast(int).to_numpy()]

    return KeyedIndex.load_sources(list(map(str, range(source_count))), list_keys, fetch_vectors, path)


def test_new_sources_are_appended_and_later_merged_into_the_list_file(tmp_path):
    path, list_path = tmp_path / "index.npz", tmp_path / "index.lists"
    first_index = load_index(path, 8, [])
    first_content = list_path.read_bytes()
    for source_count, expected_sources, is_merged in ((8, [], False), (9, ["8"], False), (10, ["9"], True)):
        listed_sources = []
        load_index(path, source_count, listed_sources)
        index = load_index(path, source_count, listed_sources)
        assert (listed_sources, list_path.read_bytes() != first_content) == (expected_sources, is_merged)
        for row in (3, 100 * source_count - 1):
            assert index.get_vector(str(row)) == pytest.approx(VECTORS[row], abs=1e-3)
            expected_rows = np.argsort(-VECTORS[: 100 * source_count] @ VECTORS[row])[:3]
            assert index.find_nearest(VECTORS[row], 3)[0].cast(int).to_list() == expected_rows.tolist()
    assert first_index.find_nearest(VECTORS[5], 1)[0].to_list() == ["5"]  # its file has been replaced


def test_search_agrees_with_sql_after_a_list_is_damaged(labelled_lake):
    lake = labelled_lake
    sample_id = query_rows(lake, "SELECT min(id) FROM samples")[0][0]

    def assert_search_is_exact(where="true"):
        get_lake_cache.cache_clear()
        expected = query_rows(
            lake,
            f"""
            SELECT id FROM samples JOIN embeddings b ON id = b.sample_id, embeddings a
            WHERE a.sample_id = '{sample_id}' AND id <> a.sample_id AND {where}
            ORDER BY cosine(a.vector, b.vector) DESC LIMIT 5""",
        )
        matches = siftlake.search(lake, sample_id, n=5, where=None if where == "true" else where).matches
        assert [(match.sample_id,) for match in matches] == expected

    assert_search_is_exact()
    (path,) = lake.glob("cache/*.lists")
    path.write_bytes(path.read_bytes()[:3000] + bytes(3000) + path.read_bytes()[6000:])
    assert_search_is_exact()
    assert_search_is_exact("split = 'val'")
