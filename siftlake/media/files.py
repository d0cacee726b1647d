"""Reading and hashing of files on disk or in S3. Every failure is raised as InvalidImageError."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from siftlake import s3
from siftlake.errors import InvalidImageError
from siftlake.media.limits import FILE_BYTES_BUDGET, MAX_FILE_BYTES

MAX_UNRESERVED_OBJECT_BYTES = 2**25  # a larger object on S3 is requested again, once memory is reserved for it
CHANGED_REASON = "changed since it was ingested"


def resolve_location(location: str | os.PathLike[str]) -> str:
    """Return `location` as an absolute path or a validated S3 URL."""
    return s3.validate_url(str(location)) if s3.is_url(location) else str(Path(location).expanduser().resolve())


def read_and_hash_file(path: str) -> tuple[bytes, str]:
    """Return the file's bytes and their content hash (SHA-256)."""
    with _translate_os_errors():
        if s3.is_url(path):
            data = s3.read_object(path, MAX_UNRESERVED_OBJECT_BYTES)
            if data is None and (info := s3.get_object_info(path)) and _reserve_file_bytes(info.size):
                data = s3.read_object(path, MAX_FILE_BYTES)
        else:
            with open(path, "rb", buffering=0) as file:
                data = file.readall() if _reserve_file_bytes(os.fstat(file.fileno()).st_size) else None
    if data is None:
        raise InvalidImageError(f"file larger than {MAX_FILE_BYTES >> 30} GiB")
    return data, hashlib.sha256(data).hexdigest()


def hash_file(path: str) -> str:
    """Return the content hash of a file of any size, without loading it into memory."""
    with _translate_os_errors(), open_file(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_original(path: str, content_hash: str) -> bytes:
    """Return the file's bytes. Raise InvalidImageError if their hash is not `content_hash`."""
    data, actual_hash = read_and_hash_file(path)
    if actual_hash != content_hash:
        raise InvalidImageError(CHANGED_REASON)
    return data


def find_file_fault(path: str, content_hash: str) -> str | None:
    """Return the reason why the file is unreadable or does not have `content_hash`, or None if it is intact."""
    try:
        return None if hash_file(path) == content_hash else CHANGED_REASON
    except InvalidImageError as error:
        return str(error)


def open_file(path: str) -> Any:
    """Open a local path or an S3 URL for binary reading."""
    with _translate_os_errors():
        return s3.open_object(path) if s3.is_url(path) else open(path, "rb", buffering=0)


def _reserve_file_bytes(byte_count: int) -> bool:
    """Reserve memory for a file of `byte_count` bytes. Return False if it exceeds MAX_FILE_BYTES."""
    if byte_count > MAX_FILE_BYTES:
        return False
    FILE_BYTES_BUDGET.reserve(byte_count, is_outermost=True)
    return True


@contextmanager
def _translate_os_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InvalidImageError("missing") from None
    except OSError as error:
        raise InvalidImageError(f"cannot be read: {error.strerror}") from error
