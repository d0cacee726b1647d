"""The in-memory cache: invalidation, bounds, and sharing between commands."""

import weakref

import numpy as np

import siftlake
from siftlake.lake.cache import VersionedCache
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake


def test_a_value_is_computed_again_only_when_its_version_changes():
    cache = VersionedCache(max_entries=2)
    assert cache.get_or_compute("key", {"table": 1}, lambda: None) is None
    assert cache.get_or_compute("key", {"table": 1}, lambda: "unused") is None
    assert cache.get_or_compute("key", {"table": 2}, lambda: "new") == "new"
    assert cache.get("key", {"table": 1}) is None


def test_the_least_recently_used_entry_is_evicted():
    cache = VersionedCache(max_entries=2)
    cache.put("a", 1)
    cache.put("b", 2)
    cache.get("a")
    cache.put("c", 3)
    assert [cache.get(key) for key in "abc"] == [1, None, 3]


def test_an_outdated_value_is_freed_before_its_replacement_is_computed():
    cache = VersionedCache(max_entries=2)
    outdated_reference = weakref.ref(cache.get_or_compute("key", 1, lambda: np.zeros(3)))
    assert cache.get_or_compute("key", 2, lambda: outdated_reference() is None)


def test_only_the_last_used_lake_retains_its_cache(tmp_path):
    first_lake = Lake(tmp_path / "first")
    cache_reference = weakref.ref(first_lake.cache)
    assert Lake(tmp_path / "first").cache is cache_reference()
    assert Lake(tmp_path / "second").cache is not None
    assert cache_reference() is None


def test_a_cached_query_is_invalidated_only_by_the_tables_that_it_reads(small_lake):
    def count_skips():
        lake = Lake.open(small_lake)
        return Snapshot(lake, read_runs(lake)).query_cached("SELECT count(*) FROM skips")

    initial_result = count_skips()
    siftlake.annotate(small_lake, "ann", labels={"red/000.png": "cat"})
    assert count_skips() is initial_result
    skip_run = siftlake.skip(small_lake, ["red/001.png"]).run
    assert count_skips().item() == 1
    siftlake.undo(small_lake, skip_run)
    assert count_skips().item() == 0
