"""The log of this server's writes. It makes each request idempotent, and is the undo stack of every annotator."""

import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
from cachetools import FIFOCache

from siftlake.dashboards.services.cached_reader import CachedReader
from siftlake.dashboards.services.dataset_view import DatasetView
from siftlake.dashboards.writes.actions import ACTIONS
from siftlake.dashboards.writes.schema import WriteRequest, WriteResult
from siftlake.dashboards.writes.undo import undo_run
from siftlake.errors import SiftlakeError
from siftlake.lake.snapshot import resolve_dataset

# An entry's size is its number of ids plus ENTRY_OVERHEAD. The oldest entries are evicted first.
MAX_LOG_SIZE = 3_000_000
ENTRY_OVERHEAD = 300
MAX_LISTED_WRITES = 50
MAX_LISTED_SAMPLES = 100


@dataclass(frozen=True)
class LogEntry:
    request: WriteRequest  # without its boxes and mask
    result: WriteResult


class WriteLog:
    """A thread-safe record of recent requests and their results, by request id."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries = FIFOCache[str, LogEntry](
            MAX_LOG_SIZE,
            lambda entry: min(MAX_LOG_SIZE, len(entry.request.samples) + len(entry.request.objects) + ENTRY_OVERHEAD),
        )

    def add_entry(self, request: WriteRequest, result: WriteResult) -> None:
        with self._lock:
            self._entries[request.request_id] = LogEntry(
                msgspec.structs.replace(request, boxes=None, mask=None), result
            )

    def find_result(self, request_id: str) -> WriteResult | None:
        with self._lock:
            entry = self._entries.get(request_id)
        return entry.result if entry else None

    def list_entries(self) -> list[LogEntry]:
        """Return the entries that stored something, oldest first."""
        with self._lock:
            return [entry for entry in self._entries.values() if entry.result.run]


@cache
def _get_write_log(lake_address: str) -> WriteLog:
    return WriteLog()


def clear_write_log() -> None:
    """Forget every write. The summaries name samples and their labels."""
    _get_write_log.cache_clear()


def apply_write(reader: CachedReader, request: WriteRequest) -> WriteResult:
    """Apply `request` and return what it changed. If its id was applied before, return the earlier result instead."""
    log = _get_write_log(reader.lake.address)
    request = msgspec.structs.replace(request, annotator=request.annotator.strip())
    if request.action != "undo" and not request.annotator:
        raise SiftlakeError("Enter your name first: it is stored with every change.")
    # The lock makes the check for conflicts and the write atomic, also between servers. Queueing is slow and cannot
    # conflict, so it has a lock of its own.
    with reader.lake.lock("dashboard queue" if request.action == "queue" else "dashboard write"):
        if result := log.find_result(request.request_id):
            return result
        if request.action == "undo":
            summaries = (entry.result.summary for entry in log.list_entries() if entry.result.run == request.run)
            result = undo_run(reader, request.run, next(summaries, None))
        else:
            dataset = resolve_dataset(reader.refresh(), request.dataset)
            result = ACTIONS[request.action](DatasetView(reader, dataset, request.label_set), request)
        reader.refresh()
        result.request_id = request.request_id
        result.message = f"{result.summary} {result.message.strip()}".strip() or "Nothing was changed."
        result.version = reader.get_version()
        log.add_entry(request, result)
        return result


def has_later_write(reader: CachedReader, annotator: str, version: int) -> bool:
    """Return whether `annotator` has stored anything through this server after `version` of the lake."""
    entries = _get_write_log(reader.lake.address).list_entries()
    return any(entry.request.annotator == annotator and entry.result.version > version for entry in entries)


def list_recent_writes(view: DatasetView, annotator: str) -> list[dict[str, Any]]:
    """Return the top of the undo stack of `annotator` in `view`, oldest first, in the form that `writes.js` keeps."""
    scope = view.dataset, view.label_set, annotator
    entries = [
        entry
        for entry in _get_write_log(view.reader.lake.address).list_entries()
        if (entry.request.dataset, entry.request.label_set, entry.request.annotator) == scope
        and entry.request.action != "undo"
    ]
    undone_ids = view.read_snapshot(lambda snapshot: {run.id for run in snapshot.runs if run.status == "undone"})
    return [
        {
            "id": entry.request.request_id,
            "status": "undone" if entry.result.run in undone_ids else "saved",
            "request": {
                "samples": entry.request.samples[:MAX_LISTED_SAMPLES],
                **{name: getattr(entry.request, name) for name in ("action", "label", "new_name", "kind", "issues")},
            },
            "result": {name: getattr(entry.result, name) for name in ("run", "summary", "message", "version")},
        }
        for entry in entries[-MAX_LISTED_WRITES:]
    ]
