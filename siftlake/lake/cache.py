"""The in-memory cache of everything that a process derives from a lake."""

import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, cast

from cachetools import LRUCache

MAX_STATE_ENTRIES = 256  # more than the number of distinct keys, so none is evicted
MAX_RESULTS = 64
MAX_THUMBNAILS = 10_000
MAX_ENCODINGS = 8
MAX_PROMPTING_ENTRIES = 256


class VersionedCache:
    """A thread-safe LRU cache with one value per key. A value is valid only for the version it was stored with.

    Versions are compared with `==` and need not be hashable. A new version replaces the old one, so outdated values
    never accumulate.
    """

    def __init__(self, max_entries: int) -> None:
        self._entries: LRUCache[Hashable, tuple[object, Any]] = LRUCache(max_entries)
        self._lock = threading.Lock()

    def get(self, key: Hashable, version: object = None) -> Any:
        """Return the value stored under `key` with an equal `version`, or None."""
        with self._lock:
            entry = self._entries.get(key)
        return entry[1] if entry and entry[0] == version else None

    def put(self, key: Hashable, value: object, version: object = None) -> None:
        """Store `value` under `key`, evicting the least recently used entry if the cache is full."""
        with self._lock:
            self._entries[key] = version, value

    def get_or_compute[T](self, key: Hashable, version: object, compute: Callable[[], T]) -> T:
        """Return the value stored under `key` with an equal `version`; otherwise store and return `compute()`."""
        with self._lock:
            entry = self._entries.get(key)
            if entry and entry[0] == version:
                return cast(T, entry[1])
            self._entries.pop(key, None)
        del entry  # free the outdated value first: it may be as large as the new one
        value = compute()
        self.put(key, value, version)
        return value


class LakeCache:
    """One lake's cache. The partitions are bounded separately, so many small entries cannot evict an expensive one."""

    def __init__(self) -> None:
        # A fixed set of keys: run records, verified logs, materialised views and the last embedding pool.
        self.state = VersionedCache(MAX_STATE_ENTRIES)
        # Query results and objects computed from them, such as the vector index.
        self.results = VersionedCache(MAX_RESULTS)
        # JPEG bytes by content hash.
        self.thumbnails = VersionedCache(MAX_THUMBNAILS)
        # SAM 2's image encodings, of up to 13 MB each.
        self.encodings = VersionedCache(MAX_ENCODINGS)
        # The editor's examples and latest candidate masks.
        self.prompting = VersionedCache(MAX_PROMPTING_ENTRIES)


@lru_cache(maxsize=1)
def get_lake_cache(address: str) -> LakeCache:
    """Return the cache that all `Lake` objects for `address` share.

    Every command opens its lake again, so the cache must outlive those objects. To bound memory, a process retains
    only the cache of the lake that it used last.
    """
    return LakeCache()
