"""Identification of a file with a recorded sample or video, by its content and location."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from siftlake.lake.snapshot import Snapshot

# `last_copy` is the last stored copy, which a pruned sample regains when its file returns.
IMAGE_QUERY = """
    SELECT id, content_hash, source, path, origin, last_copy, gone, pixel_hash, pixel_format, original_copy
    FROM _still_images LEFT JOIN (
        SELECT sample_id, arg_max(copy, (seq, written_at)) AS last_copy
        FROM _locations WHERE copy IS NOT NULL GROUP BY 1
    ) ON sample_id = id ORDER BY path"""
VIDEO_QUERY = "SELECT id, content_hash, source, path, origin, copy, gone FROM _video_files ORDER BY path"


class SampleRecord(NamedTuple):
    """A recorded image or video. The field names are table columns."""

    id: str
    content_hash: str
    source: str  # the ingested directory
    path: str  # relative to `source`
    origin: str  # the absolute path or URL
    copy: str | None  # the lake path of its stored copy
    gone: bool  # its file was overwritten or pruned
    pixel_hash: str | None = None  # None for a video, and for a sample from lake formats 1 to 4
    pixel_format: str | None = None  # set if `copy` is an 8-bit rendering on the data set's intensity scale
    original_copy: str | None = None


class SampleRegistry:
    """The recorded images or videos of one data set, indexed by content and location.

    A record that `match_by_content` or `match_resaved` returns is claimed: no other file can move or overwrite it.
    """

    def __init__(self, query: str, is_at_origin: Callable[[SampleRecord], bool]) -> None:
        """`query` selects the fields of SampleRecord. `is_at_origin` tests whether `origin` still has the content."""
        self.is_at_origin = cache(is_at_origin)
        self._query = query
        self._claimed_ids: set[str] = set()

    def load_records(self, snapshot: Snapshot) -> None:
        """Replace the records by those of `snapshot`, which must have all that the next files can match."""
        self._dataset = snapshot.dataset
        self._by_content_hash: dict[str, list[SampleRecord]] = defaultdict(list)
        self._ids_by_pixel_hash: dict[str | None, list[str]] = defaultdict(list)
        self._by_origin: dict[str, SampleRecord] = {}
        self._by_id: dict[str, SampleRecord] = {}
        for batch in snapshot.query_batches(self._query):
            for row in batch.iter_rows():
                record = SampleRecord(*row)
                self._by_content_hash[record.content_hash].append(record)
                self._by_id[record.id] = record
                if record.pixel_hash:
                    self._ids_by_pixel_hash[record.pixel_hash].append(record.id)
                if not record.gone:
                    self._by_origin[record.origin] = record

    def match_by_content(self, path: str, origin: str, content_hash: str) -> SampleRecord | None:
        """Claim a record with `content_hash`: preferably at `origin`, then at `path`, then one whose file moved."""
        candidates = self._by_content_hash.get(content_hash, ())
        unclaimed = (record for record in candidates if record.id not in self._claimed_ids)
        match = (
            next((record for record in candidates if record.origin == origin), None)
            or next((record for record in candidates if record.path == path), None)
            or next((record for record in unclaimed if not self.is_at_origin(record)), None)
        )
        if match:
            self._claimed_ids.add(match.id)
        return match

    def get_ids_by_pixel_hash(self, pixel_hash: str | None) -> list[str]:
        return self._ids_by_pixel_hash.get(pixel_hash, [])

    def match_resaved(
        self, path: str, origin: str, candidate_ids: list[str], verify: Callable[[SampleRecord], bool] = bool
    ) -> SampleRecord | None:
        """Claim one of `candidate_ids`, which have the file's pixels, if it passes `verify`.

        The record at `origin` is preferred. Any other qualifies only if its own file is missing.
        """
        previous = self._by_origin.get(origin)
        if previous and previous.id in candidate_ids and previous.id not in self._claimed_ids:
            candidate_ids = [previous.id]
        candidates = [self._by_id[record_id] for record_id in candidate_ids if record_id not in self._claimed_ids]
        candidates.sort(key=lambda record: (record.origin != origin, record.gone, record.path != path))
        for record in candidates:
            if (record.origin == origin or not self.is_at_origin(record)) and verify(record):
                self._claimed_ids.add(record.id)
                return record
        return None

    def find_overwritten(self, origin: str, content_hash: str) -> SampleRecord | None:
        """Return the unclaimed record at `origin`, if its content is not `content_hash`."""
        record = self._by_origin.get(origin)
        return record if record and record.content_hash != content_hash and record.id not in self._claimed_ids else None

    def create_id(self, path: str, content_hash: str) -> str:
        """Return a deterministic, unused id. It is rehashed if a sample that has since moved from `path` has it."""
        sample_id = compute_sample_id(f"{self._dataset}\0{path}\0{content_hash}")
        while sample_id in self._by_id:
            sample_id = compute_sample_id(sample_id)
        return sample_id


def compute_sample_id(key: str) -> str:
    """Hash `key` into an id. It starts with a letter, so that spreadsheets never parse it as a number like 12e3."""
    return "s" + hashlib.sha256(key.encode()).hexdigest()[:19]
