"""Tombstones: one-way fingerprints of deleted files, which keep `ingest` from adding the files again."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import polars as pl

from siftlake.lake.views.fragments import select_latest
from siftlake.lake.writing import Run

ALL_DATASETS = ""  # the scope of a tombstone for content that no sample of the lake has any more
ACTIVE_QUERY = f"SELECT fingerprint FROM {select_latest('deletions', 'fingerprint')} WHERE NOT restored"


def compute_fingerprint(scope: str, key: str) -> int:
    """Hash `key`, a content hash or an id, for the data set `scope`."""
    return int.from_bytes(hashlib.sha256(f"{scope}\0{key}".encode()).digest()[:8], signed=True)


def build_tombstone_rows(scope: str, keys: Iterable[str]) -> pl.DataFrame:
    fingerprints = pl.Series("fingerprint", (compute_fingerprint(scope, key) for key in keys), pl.Int64)
    return fingerprints.to_frame().with_columns(restored=False)


def get_video_copy_key(video_id: str) -> str:
    """Return the key of the tombstone for the stored copy of a video from which some frames were deleted."""
    return f"copy of {video_id}"


@dataclass(frozen=True)
class Tombstones:
    """The lake's tombstones during one ingest into `dataset`. With `restores`, they are lifted and not enforced."""

    dataset: str = ""
    fingerprints: frozenset[int] = frozenset()
    restores: bool = False
    _lifted: set[int] = field(default_factory=set)

    @classmethod
    def load(cls, run: Run, restores: bool) -> Self:
        has_tombstones = any("deletions" in record.outputs for record in run.history)
        fingerprints = run.get_snapshot().query_frame(ACTIVE_QUERY)["fingerprint"] if has_tombstones else ()
        return cls(str(run.record.dataset), frozenset(fingerprints), restores)

    def blocks_content(self, *keys: str | None) -> bool:
        """Return whether one of `keys` is of content that has left the lake, so that no copy of it may be stored."""
        return not self.restores and bool(self._find_matches([ALL_DATASETS], keys))

    def blocks_addition(self, *keys: str | None) -> bool:
        """Return whether a file or frame with `keys` must stay out of the data set. Call it only before adding one."""
        matches = self._find_matches([ALL_DATASETS, self.dataset], keys)
        if self.restores:
            self._lifted.update(matches)
        return bool(matches) and not self.restores

    def write_lifted(self, run: Run) -> None:
        """Record the tombstones that this ingest has lifted."""
        rows = pl.DataFrame({"fingerprint": sorted(self._lifted)}, {"fingerprint": pl.Int64})
        run.write("deletions", rows.with_columns(restored=True))

    def _find_matches(self, scopes: list[str], keys: Iterable[str | None]) -> frozenset[int]:
        if not self.fingerprints:
            return self.fingerprints
        return self.fingerprints & {compute_fingerprint(scope, key) for key in keys if key for scope in scopes}
