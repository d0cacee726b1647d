"""A distributed lock: an S3 object that its owner rewrites periodically, and that expires when the rewrites stop."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple

from siftlake import s3
from siftlake.errors import LockTimeoutError, SiftlakeError
from siftlake.progress import Progress

EXPIRY_SECONDS = 60
RENEWAL_INTERVAL_SECONDS = 10
POLL_INTERVAL_SECONDS = 0.2
RELEASED = "free"  # the content of a lock object without an owner


class LockState(NamedTuple):
    content: str  # RELEASED, or the owner's id and a random token
    etag: str
    age_seconds: float  # by the server's clock

    @property
    def owner_id(self) -> str:
        return self.content.partition(" ")[0]


class S3Lock:
    """The lock object at `url`.

    The caller must hold the file lock at `local_lock_path`. An owner id recorded beside that file therefore belongs to
    a dead process, and its lock is taken over without waiting for it to expire.
    """

    def __init__(self, url: str, local_lock_path: Path, name: str) -> None:
        self._url = url
        self._name = name
        self._owner_id = uuid.uuid4().hex
        self._owner_id_path = local_lock_path.with_suffix(".holder")
        self._etag = ""
        self._renewed_at = 0.0
        self._mutex = threading.Lock()

    @contextmanager
    def acquire(self, progress: Progress, timeout_seconds: float) -> Iterator[None]:
        """Hold and renew the lock in the block. Raise LockTimeoutError after `timeout_seconds`, unless negative."""
        started_at = time.monotonic()
        dead_owner_id = self._owner_id_path.read_text() if self._owner_id_path.exists() else ""
        while not self._try_acquire(dead_owner_id):
            if 0 <= timeout_seconds <= time.monotonic() - started_at:
                raise LockTimeoutError(f"Another {self._name} is in progress.")
            progress(f"Waiting for another {self._name}", 0, 0)
            time.sleep(POLL_INTERVAL_SECONDS)
        released = threading.Event()
        threading.Thread(target=self._renew_until, args=(released,), daemon=True).start()
        try:
            yield
        finally:
            released.set()
            with self._mutex, suppress(SiftlakeError):  # if this write fails, the lock expires
                self._write_as_owner(RELEASED, IfMatch=self._etag)

    def check_ownership(self) -> None:
        """Renew the lock if renewal is due. Raise SiftlakeError if another process has taken it over."""
        with self._mutex:
            is_renewal_due = time.monotonic() - self._renewed_at >= RENEWAL_INTERVAL_SECONDS
            if is_renewal_due and not self._write_owner_id(IfMatch=self._etag):
                raise SiftlakeError(
                    f"Another {self._name} took over while the server was unreachable. Run the same command again."
                )

    def is_held(self) -> bool:
        """Return whether a process has acquired the lock and is still renewing it."""
        state = self._read_state()
        return state is not None and state.owner_id != RELEASED and state.age_seconds < EXPIRY_SECONDS

    def delete(self) -> None:
        """Delete the lock object and its local record. Only a lock whose name is never used again may be deleted."""
        self._owner_id_path.unlink(missing_ok=True)
        s3.call_api("delete_object", self._url)

    def _try_acquire(self, dead_owner_id: str) -> bool:
        state = self._read_state()
        if (
            state
            and state.owner_id not in (RELEASED, dead_owner_id, self._owner_id)
            and state.age_seconds < EXPIRY_SECONDS
        ):
            return False
        self._owner_id_path.write_text(self._owner_id)
        return self._write_owner_id(IfMatch=state.etag) if state else self._write_owner_id(IfNoneMatch="*")

    def _read_state(self) -> LockState | None:
        with suppress(FileNotFoundError):
            return s3.fetch_object(self._url, _parse_state)
        return None

    def _write_owner_id(self, **condition: str) -> bool:
        """Rewrite the lock object with a new ETag. Return False if another process has written it."""
        started_at = time.monotonic()
        etag = self._write_as_owner(f"{self._owner_id} {uuid.uuid4().hex}", **condition)
        if etag:
            self._etag = etag
            self._renewed_at = started_at
        return bool(etag)

    def _write_as_owner(self, content: str, **condition: str) -> str | None:
        """Write `content` if `condition` holds or the lock is this owner's, and return the new ETag.

        A write whose response was lost has changed the ETag too, so a failed `condition` does not prove a takeover.
        """
        while not (etag := s3.write_object(self._url, content.encode(), **condition)):
            state = self._read_state()
            if not state or state.owner_id != self._owner_id or state.etag == condition.get("IfMatch"):
                return None
            if state.content == content:  # botocore repeated this very write
                return state.etag
            condition = {"IfMatch": state.etag}
        return etag

    def _renew_until(self, released: threading.Event) -> None:
        while not released.wait(RENEWAL_INTERVAL_SECONDS):
            with suppress(SiftlakeError):
                self.check_ownership()


def _parse_state(response: Any) -> LockState:
    server_time = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
    content = response["Body"].read().decode("latin-1")
    return LockState(content, response["ETag"], (server_time - response["LastModified"]).total_seconds())
