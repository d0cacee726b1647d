"""File operations and locks for a lake on S3-compatible storage."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

from siftlake import s3
from siftlake.errors import SiftlakeError
from siftlake.lake.deletion_rules import EntryRule, list_entries
from siftlake.lake.leases import WAIT_TIMEOUT_SECONDS
from siftlake.lake.s3_lock import POLL_INTERVAL_SECONDS, S3Lock
from siftlake.lake.sheet_filter import filter_sheet, find_sample_ids
from siftlake.lake.storage import WRITER_LEASE, LocalStorage, get_lock_file_name
from siftlake.parallel import map_in_threads
from siftlake.progress import Progress, ignore_progress

DOWNLOAD_THREADS = 8
PURGE_RECORD_NAME = "locks/last-deletion"  # in the mirror


class S3Storage(LocalStorage):
    """The objects of one lake. `root` is a local mirror of the files that this machine has read."""

    def __init__(self, url: str) -> None:
        super().__init__(s3.get_mirror_path(url))
        self.address = url
        self._acquired_locks: list[S3Lock] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the URL: another machine has its own mirror and holds none of the locks."""
        return S3Storage, (self.address,)

    def get_delta_options(self) -> dict[str, str]:
        return s3.get_delta_options(self.address)

    def get_delta_uri(self, name: str) -> str:
        return s3.escape_url(self.get_uri(name))

    def check_new_location(self) -> None:
        """Require conditional writes, without which concurrent commits would overwrite each other."""
        probe_url = self.get_uri(f"locks/probe-{os.getpid()}-{uuid.uuid4().hex}")
        try:
            s3.write_object(probe_url, b"1", IfNoneMatch="*")
            is_supported = not (
                s3.write_object(probe_url, b"2", IfNoneMatch="*") or s3.write_object(probe_url, b"3", IfMatch='"0"')
            )
        except s3.StorageError as error:
            if error.status != HTTPStatus.NOT_IMPLEMENTED:
                raise
            is_supported = False
        s3.call_api("delete_object", probe_url)
        if not is_supported:
            raise SiftlakeError(
                f"The server of {self.address} has no conditional writes (If-None-Match and If-Match), without which "
                "concurrent writers could overwrite each other's commits. Upgrade it, or keep the lake on a disk."
            )

    def file_exists(self, name: str) -> bool:
        return s3.get_object_info(self.get_uri(name)) is not None

    def table_exists(self, table: str) -> bool:
        return any(s3.list_objects(self.get_uri(f"tables/{table}/_delta_log/0"), page_size=1))

    def list_root_entries(self) -> list[str]:
        prefix = self.get_uri("")
        return [info.url.removeprefix(prefix).partition("/")[0] for info in s3.list_objects(prefix)]

    def list_directory(self, name: str) -> list[str]:
        return [info.url.rpartition("/")[2] for info in s3.list_objects(self.get_uri(f"{name}/"))]

    def list_files(self, name: str) -> list[str]:
        return [info.url.removeprefix(self.get_uri("")) for info in s3.list_objects(self.get_uri(f"{name}/"))]

    def read_file_stamps(self, directories: list[str]) -> None:
        return None

    def get_directory_size(self, name: str) -> int:
        return sum(info.size for info in s3.list_objects(self.get_uri(f"{name}/")))

    def read_file(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return s3.read_object(self.get_uri(name))
        return None

    def fetch_file(self, name: str) -> Path:
        with self.translate_errors("read"):
            list(map_in_threads(s3.sync_object, s3.list_objects(self.get_uri(name)), max_threads=DOWNLOAD_THREADS))
        return self.root / name

    def fetch_table_files(self, table: str, file_names: list[str]) -> list[str]:
        """Download the files that the mirror lacks. Data files are immutable, so each is downloaded once."""
        names = [f"tables/{table}/{file_name}" for file_name in file_names]
        with self.translate_errors(f"read table {table} of"):
            missing_urls = [self.get_uri(name) for name in names if not (self.root / name).exists()]
            list(map_in_threads(s3.download_object, missing_urls, max_threads=DOWNLOAD_THREADS))
        return [str(self.root / name) for name in names]

    def write_file(self, name: str, data: bytes) -> None:
        s3.write_object(self.get_uri(name), data)

    def write_stream(self, name: str, stream: BinaryIO) -> None:
        s3.upload_object(self.get_uri(name), stream)

    def store_file(self, name: str | Path, data: bytes) -> Path:
        self.write_file((self.root / name).relative_to(self.root).as_posix(), data)
        return super().store_file(name, data)

    def delete_file(self, name: str) -> None:
        s3.call_api("delete_object", self.get_uri(name))

    def delete_files(self, names: list[str]) -> None:
        list(map_in_threads(self.delete_file, names, max_threads=DOWNLOAD_THREADS))

    def delete_derived_files(self) -> None:
        """Delete the derived objects. `purge_mirror` deletes the local ones."""
        self.delete_files([name for entry in list_entries(EntryRule.DELETE_ALL) for name in self.list_files(entry)])

    def delete_old_versions(self, names: list[str]) -> list[str]:
        """Delete the noncurrent versions that a versioned bucket keeps. Return a warning if the server refuses."""
        try:
            for name in names:
                s3.delete_noncurrent_versions(self.get_uri(f"{name}/"))
        except s3.StorageError as error:
            if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_IMPLEMENTED):
                raise
            return [
                f"The server refused to list or delete old object versions (HTTP {error.status}). If the bucket is "
                f"versioned, delete the noncurrent versions under {self.get_uri('')}, which hold the deleted data."
            ]
        return []

    def purge_mirror(self, deletion_token: str) -> None:
        """Delete the mirror's caches and its copies of deleted objects, and filter its sheets by those on S3."""
        mirror = LocalStorage(self.root)
        if mirror.read_file(PURGE_RECORD_NAME) == deletion_token.encode():
            return
        with mirror.lock("purge of the mirror"), self.translate_errors("read"):
            if mirror.read_file(PURGE_RECORD_NAME) == deletion_token.encode():
                return
            mirror.delete_derived_files()
            for entry in list_entries(EntryRule.REWRITE_TABLES, EntryRule.DELETE_UNREFERENCED):
                if mirrored_names := set(mirror.list_files(entry)):
                    for name in mirrored_names - set(self.list_files(entry)):
                        if not self._is_being_written(name):
                            mirror.delete_file(name)
            for entry in list_entries(EntryRule.FILTER_SHEETS):
                self._filter_mirrored_sheets(mirror, entry)
            mirror.write_file(PURGE_RECORD_NAME, deletion_token.encode())

    @contextmanager
    def hold_writer_lease(self) -> Iterator[None]:
        """Hold a lock with a unique name, which a deletion on any machine can find."""
        lease = self._create_lease(f"{WRITER_LEASE}-{uuid.uuid4().hex}")
        self.locks_directory.mkdir(parents=True, exist_ok=True)
        with super().hold_writer_lease():
            try:
                with self._hold_s3_lock(lease, ignore_progress, -1):
                    yield
            finally:
                with suppress(SiftlakeError):  # it expires
                    lease.delete()

    def wait_for_writers(self) -> bool:
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        if not super().wait_for_writers():
            return False
        for info in list(s3.list_objects(self.get_uri(f"locks/{WRITER_LEASE}-"))):
            lease = self._create_lease(info.url.rpartition("/")[2])
            while lease.is_held():
                if time.monotonic() > deadline:
                    return False
                time.sleep(POLL_INTERVAL_SECONDS)
            lease.delete()
        return True

    def sync_files(self, names: list[str]) -> None:
        """Do nothing: an object is durable once the server has acknowledged it."""

    def prune_mirror(self, table: str, live_file_names: set[str], min_age_seconds: float) -> None:
        """Delete the mirrored data files of `table` that are not live and are older than `min_age_seconds`."""
        for path in (self.root / "tables" / table).glob("*.parquet"):
            if path.name not in live_file_names and time.time() - path.stat().st_mtime > min_age_seconds:
                path.unlink(missing_ok=True)

    def check_lock_ownership(self) -> None:
        for s3_lock in list(self._acquired_locks):
            s3_lock.check_ownership()

    @contextmanager
    def lock(self, name: str, progress: Progress = ignore_progress, timeout_seconds: float = -1) -> Iterator[None]:
        """Hold the local file lock and then the S3 lock, so that only one process per machine polls the server."""
        file_name = get_lock_file_name(name)
        with super().lock(name, progress, timeout_seconds):
            s3_lock = S3Lock(self.get_uri(f"locks/{file_name}"), self.locks_directory / file_name, name)
            with self._hold_s3_lock(s3_lock, progress, timeout_seconds):
                yield

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        try:
            with super().translate_errors(action):
                yield
        except SiftlakeError as error:
            raise type(error)(s3.redact_credentials(str(error))) from None

    @contextmanager
    def _hold_s3_lock(self, s3_lock: S3Lock, progress: Progress, timeout_seconds: float) -> Iterator[None]:
        with s3_lock.acquire(progress, timeout_seconds):
            self._acquired_locks.append(s3_lock)
            try:
                yield
            finally:
                self._acquired_locks.remove(s3_lock)

    def _create_lease(self, name: str) -> S3Lock:
        return S3Lock(self.get_uri(f"locks/{name}"), self.locks_directory / f"s3-{name}", "delete")

    def _is_being_written(self, name: str) -> bool:
        """Return whether `name` is the temporary file of a download that is still in progress."""
        with suppress(FileNotFoundError):
            return name.endswith(".part") and time.time() - (self.root / name).stat().st_mtime < WAIT_TIMEOUT_SECONDS
        return False

    def _filter_mirrored_sheets(self, mirror: LocalStorage, directory: str) -> None:
        """Remove the samples that no sheet on S3 has any more. A mirrored sheet may have been filled in."""
        if not (names := mirror.list_files(directory)):
            return
        sheets = (self.read_file(name) or b"" for name in self.list_files(directory))
        remaining_ids = set().union(*map(find_sample_ids, sheets))
        for name in names:
            data = mirror.read_file(name) or b""
            filtered = filter_sheet(data, lambda sample_id: sample_id not in remaining_ids, {})
            if filtered is None:
                mirror.delete_file(name)
            elif filtered != data:
                mirror.write_file(name, filtered)
