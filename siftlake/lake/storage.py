"""File operations and locks for a lake on a local or mounted file system."""

import gc
import hashlib
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from deltalake.exceptions import DeltaError
from filelock import FileLock, Timeout

from siftlake.cache_files import sync_path, write_atomically
from siftlake.errors import LockTimeoutError, SiftlakeError, get_first_line
from siftlake.lake.deletion_rules import EntryRule, list_entries
from siftlake.lake.leases import Lease, wait_for_leases
from siftlake.progress import Progress, ignore_progress

DISK_FULL_MESSAGES = ("No space left", "quota exceeded", "File too large")
READER_LEASE = "reader"
WRITER_LEASE = "writer"


class LocalStorage:
    """The files of one lake. Every `name` is a POSIX path relative to the lake."""

    def __init__(self, root: Path) -> None:
        self.root = root  # a directory on this machine
        self.address = str(root)  # the path or URL that users pass as --lake

    @property
    def locks_directory(self) -> Path:
        return self.root / "locks"

    def get_uri(self, name: str) -> str:
        return f"{self.address}/{name}"

    def get_delta_options(self) -> dict[str, str]:
        """Return the `storage_options` for deltalake."""
        return {}

    def get_delta_uri(self, name: str) -> str:
        """Return the location of `name` as deltalake parses it."""
        return self.get_uri(name)

    def check_new_location(self) -> None:
        """Raise SiftlakeError if a new lake could not be written safely here."""

    def file_exists(self, name: str) -> bool:
        return (self.root / name).exists()

    def table_exists(self, table: str) -> bool:
        with suppress(FileNotFoundError), os.scandir(self.root / "tables" / table / "_delta_log") as entries:
            return any(entry.name.endswith(".json") for entry in entries)
        return False

    def list_root_entries(self) -> list[str]:
        return [entry.name for entry in self.root.glob("*")]

    def list_directory(self, name: str) -> list[str]:
        """Return the file names in the directory `name`, or an empty list if it does not exist."""
        with suppress(FileNotFoundError):
            return [entry.name for entry in os.scandir(self.root / name)]
        return []

    def list_files(self, name: str) -> list[str]:
        """Return the lake-relative paths of all files under the directory `name`, including hidden ones."""
        return [
            f"{relative_directory}/{file_name}"
            for directory, _, file_names in (self.root / name).walk()
            for relative_directory in [directory.relative_to(self.root).as_posix()]
            for file_name in file_names
        ]

    def read_file_stamps(self, directories: list[str]) -> set[tuple[str, int, int]] | None:
        """Return a value that changes with any file in `directories`, or None if that cannot be determined quickly."""
        with suppress(OSError):
            entries = [entry for name in directories for entry in os.scandir(self.root / name)]
            return {(entry.path, entry.stat().st_size, entry.stat().st_mtime_ns) for entry in entries}
        return None

    def get_directory_size(self, name: str) -> int:
        """Return the total size in bytes of the files under the directory `name`."""
        total_bytes = 0
        for path in (self.root / name).rglob("*.*"):
            with suppress(FileNotFoundError):
                total_bytes += path.stat().st_size
        return total_bytes

    def read_file(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it does not exist."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return (self.root / name).read_bytes()
        return None

    def fetch_file(self, name: str) -> Path:
        """Return a local, up-to-date path for the file or directory `name`."""
        return self.root / name

    def fetch_table_files(self, table: str, file_names: list[str]) -> list[str]:
        """Return local paths for the data files `file_names` of `table`."""
        return [str(self.root / "tables" / table / file_name) for file_name in file_names]

    def write_file(self, name: str, data: bytes) -> None:
        self.write_stream(name, io.BytesIO(data))

    def write_stream(self, name: str, stream: BinaryIO) -> None:
        with write_atomically(self.root / name) as file:
            shutil.copyfileobj(stream, file)

    def link_file(self, name: str, path: str) -> bool:
        """Make the file `name` a durable hard link to the local file `path`. Return False if that is not possible."""
        link = self.root / name
        try:
            sync_path(Path(path))
            is_new_directory = not link.parent.exists()
            link.parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(path)
            for directory in link.parents[: 3 if is_new_directory else 1]:
                sync_path(directory)
        except OSError:
            return False
        return True

    def store_file(self, name: str | Path, data: bytes) -> Path:
        """Write `data` to the file `name` atomically, and return its local path."""
        with self.translate_errors("write to"), write_atomically(self.root / name) as file:
            file.write(data)
        return self.root / name

    def delete_file(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def delete_files(self, names: list[str]) -> None:
        """Delete the files `names` durably, with the directories that become empty."""
        for name in names:
            (self.root / name).unlink(missing_ok=True)
        for directory in sorted({self.root / name.rpartition("/")[0] for name in names}, reverse=True):
            sync_path(directory)
            with suppress(OSError):
                directory.rmdir()

    def delete_derived_files(self) -> None:
        """Delete the caches, reports and spill directories, except the directories of running background jobs."""
        running_job_prefixes = tuple(
            f"cache/jobs/{name}/"
            for name in LocalStorage(self.root).list_directory("cache/jobs")
            if self._is_job_running(name)
        )
        for name in [*list_entries(EntryRule.DELETE_ALL), *(path.name for path in self.root.glob(".spill-*"))]:
            for directory, _, file_names in (self.root / name).walk(top_down=False):
                if f"{directory.relative_to(self.root).as_posix()}/".startswith(running_job_prefixes):
                    continue
                for file_name in file_names:
                    (directory / file_name).unlink(missing_ok=True)
                with suppress(OSError):
                    directory.rmdir()

    def delete_old_versions(self, names: list[str]) -> list[str]:
        """Delete the earlier versions of the files under `names`, and return warnings. A disk keeps no versions."""
        return []

    def purge_mirror(self, deletion_token: str) -> None:
        """Remove deleted data from this machine's copy of the lake, once for each `deletion_token`. A disk has none."""

    def sync_files(self, names: list[str]) -> None:
        """Flush the files and directories `names` to disk."""
        for name in names:
            sync_path(self.root / name)

    def acquire_reader_lease(self) -> Lease:
        return Lease(self.locks_directory, READER_LEASE)

    def hold_writer_lease(self) -> AbstractContextManager[None]:
        return Lease(self.locks_directory, WRITER_LEASE)

    def wait_for_writers(self) -> bool:
        """Return whether all existing writer leases are released within a few seconds."""
        return wait_for_leases(self.locks_directory, WRITER_LEASE)

    def delete_replaced_files(self, paths: list[Path]) -> bool:
        """Delete `paths` and leftover spill directories unless a reader is active. Return whether `paths` are gone."""
        spill_directories = list(self.root.glob(".spill-*"))  # left by queries that were killed
        gc.collect()  # releases the leases of this process's unreachable snapshots
        if not wait_for_leases(self.locks_directory, READER_LEASE):
            return not any(path.exists() for path in paths)
        for path in paths:
            path.unlink(missing_ok=True)
        for directory in spill_directories:
            shutil.rmtree(directory, ignore_errors=True)
        return True

    def check_lock_ownership(self) -> None:
        """Raise SiftlakeError if a lock acquired through this object has expired. File locks never do."""

    @contextmanager
    def lock(self, name: str, progress: Progress = ignore_progress, timeout_seconds: float = -1) -> Iterator[None]:
        """Hold the file lock `name`, which the operating system releases if the process dies."""
        file_lock = FileLock(self.locks_directory / get_lock_file_name(name))
        with self.translate_errors("write to"):
            try:
                file_lock.acquire(timeout=0)
            except Timeout:
                progress(f"Waiting for another {name}", 0, 0)
                try:
                    file_lock.acquire(timeout=timeout_seconds)
                except Timeout:
                    raise LockTimeoutError(f"Another {name} is in progress.") from None
        try:
            yield
        finally:
            file_lock.release()

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Convert I/O and Delta errors to a SiftlakeError that begins "Could not `action` the lake"."""
        try:
            yield
        except (OSError, DeltaError) as error:
            is_disk_full = any(message in str(error) for message in DISK_FULL_MESSAGES)
            cause = "the disk is full" if is_disk_full else get_first_line(error)
            remedy = "Free some space" if is_disk_full else "Fix the cause"
            raise SiftlakeError(
                f"Could not {action} the lake at {self.address}: {cause}. {remedy} and run the same command again."
            ) from error

    def _is_job_running(self, job_name: str) -> bool:
        with suppress(LockTimeoutError), LocalStorage(self.root).lock(get_job_lock_name(job_name), timeout_seconds=0):
            return False
        return True


def get_job_lock_name(job_name: str) -> str:
    """Return the name of the lock that the process of the background job in `cache/jobs/job_name` holds."""
    return f"job {job_name}"


def get_lock_file_name(lock_name: str) -> str:
    return hashlib.sha256(lock_name.encode()).hexdigest()[:16]
