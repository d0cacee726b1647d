"""Atomic file writes, and array caches on disk."""

import errno
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray


def get_cache_directory() -> Path:
    """Return the user's cache directory: SIFTLAKE_CACHE if it is set, else the platform's default."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("SIFTLAKE_CACHE") or user_cache_path("siftlake"))


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that is flushed to disk and renamed to `path` if the block succeeds."""
    new_directories = list(takewhile(lambda directory: not directory.exists(), path.parents))
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
        for directory in (path.parent, *(created.parent for created in new_directories)):
            sync_path(directory)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_path(path: Path) -> None:
    """Flush a file, or a directory's entries, to disk where the platform and the file system support that."""
    with suppress(FileNotFoundError, PermissionError):  # deleted by a compaction; a directory on Windows
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EBADF, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write `arrays` to the cache file `path`. A cache is optional, so a full or read-only disk is ignored."""
    with suppress(OSError), write_atomically(path) as file:
        np.savez(file, **arrays)


def load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Return the arrays in the cache file `path`, or an empty dict if it is missing or corrupt."""
    try:
        with path.open("rb") as file:
            return dict(np.load(file))
    except (OSError, ValueError, EOFError, BadZipFile):
        return {}
