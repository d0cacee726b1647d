"""Repeated reads of a lake from one long-lived process, while other processes write to it."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Literal
from weakref import WeakValueDictionary

import polars as pl

from siftlake.errors import InvalidImageError
from siftlake.lake.cache import VersionedCache
from siftlake.lake.runs import RunRecord, get_table_versions, read_runs
from siftlake.lake.snapshot import Snapshot, find_referenced_tables
from siftlake.lake.store import Lake
from siftlake.lake.views.fragments import URI_SQL
from siftlake.media.files import read_original

MAX_SNAPSHOT_AGE_SECONDS = 3600  # well within the day for which replaced files are retained
MAX_RECENT_RESULTS = 24

# Each has its own DuckDB connection, so that building the vector index does not delay the queries for the next image.
type ConnectionName = Literal["queries", "vector search"]


class CachedReader:
    """A thread-safe reader. A result stays in the lake's cache until a run changes a table that it depends on."""

    def __init__(self, lake: Lake) -> None:
        self.lake = lake
        self._state_lock = threading.Lock()  # never held during a query
        self._named_locks = WeakValueDictionary[Hashable, AbstractContextManager[bool]]()
        self._run_files: list[str] | None = None
        self._refresh_time = time.time()
        self._runs: list[RunRecord] = []
        self._snapshots: dict[tuple[str | None, ConnectionName], Snapshot] = {}
        self._recent_results = VersionedCache(MAX_RECENT_RESULTS)

    def refresh(self) -> list[RunRecord]:
        """Return the lake's runs. Until the next call, every read sees the lake as of these runs."""
        with self._state_lock:
            run_files = self.lake.list_table_files("runs")
            if run_files != self._run_files or time.time() - self._refresh_time > MAX_SNAPSHOT_AGE_SECONDS:
                self._runs = read_runs(self.lake)
                self._run_files = run_files
                self._snapshots = {}
                self._refresh_time = time.time()
            return self._runs

    def discard_snapshots(self) -> None:
        """Drop the snapshots and the recent results, and read the runs again."""
        with self._state_lock:
            self._run_files = None
            self._recent_results = VersionedCache(MAX_RECENT_RESULTS)
        self.refresh()

    def get_version(self) -> int:
        """Return the number of finished runs as of the last refresh."""
        return sum(run.finished_at is not None for run in self._runs)

    def read_snapshot[T](
        self, dataset: str | None, read: Callable[[Snapshot], T], connection: ConnectionName = "queries"
    ) -> T:
        """Return `read(snapshot)` for the shared snapshot of `dataset`. Other reads on `connection` wait for it.

        `read` must not call `get_cached` or `query_frame` of this reader, which take their locks in the opposite order.
        """
        key = dataset, connection
        with self._get_lock(key):
            with self._state_lock:
                if key not in self._snapshots:
                    self._snapshots[key] = Snapshot(self.lake, self._runs, dataset)
                snapshot = self._snapshots[key]
            return read(snapshot)

    def query_frame(self, dataset: str | None, query: str, *parameters: Hashable) -> pl.DataFrame:
        """Return the cached result of `query` over `dataset`, or over all data sets if that is None."""

        def run_query() -> pl.DataFrame:
            return self.read_snapshot(dataset, lambda snapshot: snapshot.query_frame(query, *parameters))

        return self.get_cached((query, parameters), dataset, find_referenced_tables(query), run_query)

    def get_cached[T](self, key: Hashable, dataset: str | None, tables: Iterable[str], compute: Callable[[], T]) -> T:
        """Return the cached result of `compute`, which must depend only on the rows of `dataset` in `tables`.

        Concurrent calls with the same `key` wait for one computation.
        """
        cache_key = "dashboard", key, dataset
        with self._get_lock(cache_key):
            return self.lake.cache.results.get_or_compute(cache_key, self.get_table_versions(dataset, tables), compute)

    def get_table_versions(self, dataset: str | None, tables: Iterable[str]) -> dict[str, str]:
        return get_table_versions(self._runs, dataset, tables)

    def get_recent[T](self, key: Hashable, version: object, compute: Callable[[], T]) -> T:
        """Return the cached result of a user's query, valid while `version` stays equal.

        These results have a cache of their own, so that a series of queries cannot evict the table or the index.
        """
        return self._recent_results.get_or_compute(key, version, compute)

    def load_original_uris(self) -> pl.DataFrame:
        """Return the `content_hash` and the `uri` of every sample of every data set."""
        return self.query_frame(None, f"SELECT content_hash, {URI_SQL} AS uri FROM _present")

    def decode_original[T](self, content_hash: str, decode: Callable[[bytes], T]) -> T:
        """Return `decode` of the first readable original with `content_hash`, or raise InvalidImageError."""
        cause = "there is no such image"
        for uri in self.load_original_uris().filter(content_hash=content_hash)["uri"]:
            try:
                return decode(read_original(uri, content_hash))
            except InvalidImageError as error:
                cause = str(error)
        raise InvalidImageError(cause)

    def load_thumbnails(self, content_hashes: Iterable[str]) -> dict[str, bytes]:
        """Return JPEG files by content hash, omitting unknown hashes. A batch costs little more than one hash."""
        cache = self.lake.cache.thumbnails
        thumbnails = {content_hash: cache.get(content_hash) for content_hash in content_hashes}
        if missing_hashes := [content_hash for content_hash, jpeg in thumbnails.items() if jpeg is None]:
            placeholders = ", ".join("?" * len(missing_hashes))  # an IN list lets the scan skip the other rows
            query = f"SELECT content_hash, jpeg FROM _stored_thumbnails WHERE content_hash IN ({placeholders})"
            rows = self.read_snapshot(None, lambda snapshot: snapshot.query_frame(query, *missing_hashes))
            for content_hash, jpeg in rows.iter_rows():
                thumbnails[content_hash] = jpeg
                cache.put(content_hash, jpeg)
        return {content_hash: jpeg for content_hash, jpeg in thumbnails.items() if jpeg}

    def _get_lock(self, name: Hashable) -> AbstractContextManager[bool]:
        with self._state_lock:
            return self._named_locks.setdefault(name, threading.RLock())
