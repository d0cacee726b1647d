"""Leases, which record the processes that may be using a table's files or its log. Each is a locked file."""

import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from siftlake.commands.resources import track_resource

WAIT_TIMEOUT_SECONDS = 2


class Lease:
    """A lease that lasts until its `with` block ends or it is garbage-collected.

    Acquire it before listing any file. On a read-only file system it has no effect.
    """

    def __init__(self, locks_directory: Path, kind: str) -> None:
        self._release: Callable[[], object] = lambda: None
        path = locks_directory / f"{kind}-{uuid.uuid4().hex}"
        with suppress(OSError):
            locks_directory.mkdir(exist_ok=True)
            lock = FileLock(path, thread_local=False)
            lock.acquire()
            self._release = weakref.finalize(self, _release_and_delete, lock, path)
            track_resource(self)

    def release(self) -> None:
        self._release()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._release()


def wait_for_leases(locks_directory: Path, kind: str, timeout_seconds: float | None = None) -> bool:
    """Return whether all existing leases of `kind` are released in time: by default, WAIT_TIMEOUT_SECONDS.

    Leases acquired later do not matter: their owners cannot have listed a file that was already replaced.
    """
    timeout_seconds = WAIT_TIMEOUT_SECONDS if timeout_seconds is None else timeout_seconds
    return wait_for_lease_files(list_lease_files(locks_directory, kind), timeout_seconds)


def list_lease_files(locks_directory: Path, kind: str) -> list[Path]:
    return list(locks_directory.glob(f"{kind}-*"))


def wait_for_lease_files(paths: list[Path], timeout_seconds: float) -> bool:
    """Return whether the leases with the files `paths` are all released within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    for path in paths:
        lock = FileLock(path)
        try:
            lock.acquire(timeout=max(0, deadline - time.monotonic()))
        except (Timeout, PermissionError):
            return False
        _release_and_delete(lock, path)
    return True


def _release_and_delete(lock: FileLock, path: Path) -> None:
    """Delete first: an owner that has just created the file and locks it next must notice that it is gone."""
    with suppress(OSError):
        path.unlink()
    with suppress(OSError):
        lock.release()
