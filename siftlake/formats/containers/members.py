"""The members of a container, and the error that reading one raises."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from siftlake import s3
from siftlake.errors import SiftlakeError, get_first_line

MAX_MEMBERS = 2_000_000


class ContainerError(SiftlakeError):
    """A container or one of its members cannot be read. The message is the reason."""


class ContainerLimitError(ContainerError):
    """A container exceeds a limit, so none of it is used."""


class ContainerAccessError(SiftlakeError):
    """A container's file cannot be accessed, which may be temporary. The message is the reason."""


class Member(NamedTuple):
    """One file in a container. `open` is valid only until the next member is requested."""

    name: str  # as stored, so it may be absolute or contain `..`
    size: int  # in bytes, unpacked
    open: Callable[[], IO[bytes]]
    link_target: str | None = None  # for a link, the name of its target, relative to the container's root


class BoundedReader(io.BufferedReader):
    """Refuses a read of more than `max_bytes`. Libraries load `subject` in one read, whatever its declared size."""

    def __init__(self, file: Any, max_bytes: int, subject: str) -> None:
        super().__init__(file)
        self._max_bytes = max_bytes
        self._subject = subject

    def read(self, size: int | None = -1) -> bytes:
        if size and size > self._max_bytes:
            raise ContainerLimitError(f"{self._subject} is larger than {self._max_bytes >> 20:,} MiB")
        return super().read(size)


@contextmanager
def translate_reader_errors() -> Iterator[None]:
    """Convert any exception of a container library in the block to ContainerError."""
    try:
        yield
    except s3.ArchivedObjectError as error:
        raise ContainerAccessError(f"cannot be read: {error.strerror}") from error
    except SiftlakeError:
        raise
    except PermissionError as error:
        raise ContainerAccessError(f"cannot be read: {error.strerror}") from error
    except Exception as error:  # the decompressors report damaged bytes through a dozen exception types
        raise ContainerError(f"damaged or truncated: {get_first_line(error)}") from error
