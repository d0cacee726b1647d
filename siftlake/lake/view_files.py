"""The files of one cached view: immutable Parquet files, and a manifest that names the current ones.

A process holds a lease on each file that it reads or writes. A file is deleted once the manifest no longer names it
and it has no lease, which also removes what a killed process has left.
"""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from siftlake.cache_files import sync_path, write_atomically
from siftlake.lake.leases import Lease, wait_for_leases

FILE_NAME = re.compile(r"[0-9a-f]{32}\.parquet")

# For each stored table, the index in the history, the id and the row count of every visible run that wrote to it.
type TableWrites = dict[str, list[tuple[int, str, int]]]


class Manifest(NamedTuple):
    signature: str  # of everything but `writes` that the rows depend on
    writes: TableWrites
    paths: list[Path]  # the base file, and the delta file if there is one


class ViewFiles:
    """The cache directory of one view. Every file that it returns is leased for as long as this object lives."""

    def __init__(self, directory: Path, locks_directory: Path) -> None:
        self._directory = directory
        self._manifest_path = directory / "manifest.json"
        self._locks_directory = locks_directory
        self._leases: dict[Path, Lease] = {}

    def open_manifest(self, signature: str) -> Manifest | None:
        """Return the manifest if it has `signature`, and none of its files has been modified or deleted."""
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            content = self._manifest_path.read_bytes()
            stored = json.loads(content)
            if stored["signature"] != signature or not all(map(FILE_NAME.fullmatch, stored["files"])):
                return None
            paths = [self._acquire_lease(self._directory / name) for name in stored["files"]]
            if self._manifest_path.read_bytes() != content:  # the leases may have come too late
                return self.open_manifest(signature)
            if paths and list(map(_read_file_stamp, paths)) == list(stored["files"].values()):
                writes = {table: list(map(tuple, entries)) for table, entries in stored["writes"].items()}
                return Manifest(signature, writes, paths)
        return None

    @contextmanager
    def create_file(self) -> Iterator[Path]:
        """Yield an unused path for a Parquet file, which is deleted if the block fails."""
        self._directory.mkdir(parents=True, exist_ok=True)
        path = self._acquire_lease(self._directory / f"{uuid.uuid4().hex}.parquet")
        try:
            yield path
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    def publish(self, manifest: Manifest) -> None:
        """Make `manifest` the current one, and delete the files that are no longer needed."""
        for path in manifest.paths:
            sync_path(path)
        files = {path.name: _read_file_stamp(path) for path in manifest.paths}
        content = json.dumps({"signature": manifest.signature, "files": files, "writes": manifest.writes})
        for path in self._leases.keys() - set(manifest.paths):
            self._leases.pop(path).release()
        with FileLock(self._locks_directory / f"manifest-{self._directory.name}"):
            with write_atomically(self._manifest_path) as file:
                file.write(content.encode())
            for path in set(self._directory.glob("*.parquet")) - set(manifest.paths):
                if wait_for_leases(self._locks_directory, _get_lease_kind(path), timeout_seconds=0):
                    path.unlink(missing_ok=True)

    def _acquire_lease(self, path: Path) -> Path:
        self._leases[path] = Lease(self._locks_directory, _get_lease_kind(path))
        return path


def _get_lease_kind(path: Path) -> str:
    return f"view-{path.stem}"


def _read_file_stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
