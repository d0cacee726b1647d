"""A lake: a marker file, one Delta table for each entry of the schema, and stored files."""

import copy
import hashlib
import io
import json
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import polars as pl
from deltalake import ColumnProperties, CommitProperties, DeltaTable, WriterProperties, write_deltalake
from deltalake.exceptions import DeltaError

from siftlake import s3
from siftlake.errors import SiftlakeError
from siftlake.lake.cache import LakeCache, get_lake_cache
from siftlake.lake.commit_log import CommitLog
from siftlake.lake.deletion_rules import ENTRY_RULES
from siftlake.lake.dry_run import Overlay
from siftlake.lake.leases import Lease, wait_for_leases
from siftlake.lake.s3_storage import S3Storage
from siftlake.lake.schema import FORMAT_VERSION, TABLES, conform_rows
from siftlake.lake.storage import LocalStorage
from siftlake.media.files import open_file, resolve_location
from siftlake.progress import Progress, ignore_progress

MARKER_FILE_NAME = "siftlake.json"
# deltalake cannot address a path with the first four; DuckDB expands the last two.
FORBIDDEN_PATH_CHARACTERS = "[]|^*?"

MAX_SMALL_FILES = 32
COMMITS_PER_CHECKPOINT = 8  # every read replays the commits since the last checkpoint
RETAINED_CHECKPOINTS = 16
TARGET_FILE_BYTES = 16 * 2**20
REPLACED_FILE_RETENTION_HOURS = 24  # a reader may still be using the files that a compaction replaced
BINARY_COLUMN_PROPERTIES = ColumnProperties(dictionary_enabled=False, statistics_enabled="NONE")
WRITER_PROPERTIES = WriterProperties(
    compression="SNAPPY",
    max_row_group_size=8192,
    column_properties={"jpeg": BINARY_COLUMN_PROPERTIES, "sketch": BINARY_COLUMN_PROPERTIES},
)


class _Marker(NamedTuple):
    format_version: int
    deletion_token: str | None


class Lake:
    """Stores and lists rows and files. `views` defines what the rows mean, and `runs` which of them are visible."""

    def __init__(self, location: str | Path) -> None:
        """`location` is an absolute path or an S3 URL. Use `open` to validate a user's."""
        self.storage = S3Storage(str(location)) if s3.is_url(location) else LocalStorage(Path(location))
        self.root = self.storage.root  # a local directory; for a lake on S3, this machine's mirror
        self.address = self.storage.address
        self._cache_prefix = os.path.join(self.root, "cache", "")
        self.overlay: Overlay | None = None  # receives the rows of a dry run

    @classmethod
    def open(cls, path: "LakeLike", *, allow_missing: bool = False) -> "Lake":
        """Return the lake at `path`, after checking its format version.

        With `allow_missing`, a lake that does not exist reads as empty, and the first write creates it.
        """
        lake = path if isinstance(path, Lake) else cls(resolve_location(path))
        if set(str(lake.root)) & set(FORBIDDEN_PATH_CHARACTERS):
            raise SiftlakeError(
                f"A lake's path cannot contain any of {FORBIDDEN_PATH_CHARACTERS}, but {lake.address} does. "
                "Pass another --lake; the images can stay where they are."
            )
        marker = lake._read_marker()
        if marker is None:
            if not allow_missing:
                raise SiftlakeError(
                    f"There is no lake at {lake.address}. Pass --lake, or create one with `siftlake ingest`."
                )
            if lake.root.is_file() or any(map(_is_unrelated_entry, lake.storage.list_root_entries())):
                raise SiftlakeError(
                    f"{lake.address} contains other files and is not a lake. Pass a new or empty directory as --lake."
                )
            lake.storage.check_new_location()
        elif marker.deletion_token:
            lake.discard_deleted_data(marker.deletion_token)
        return lake

    @property
    def cache(self) -> LakeCache:
        return get_lake_cache(self.address)

    @property
    def tables_directory(self) -> Path:
        return self.root / "tables"

    def for_dry_run(self) -> Self:
        """Return a copy whose appended rows are visible only through it, and are discarded with it."""
        lake = copy.copy(self)
        lake.overlay = Overlay()
        return lake

    def lock(
        self, name: str, progress: Progress = ignore_progress, timeout_seconds: float = -1
    ) -> AbstractContextManager[None]:
        """Hold the lock `name`, which excludes other processes and threads and is released if its owner dies.

        Raise LockTimeoutError after `timeout_seconds`; a negative value waits indefinitely.
        """
        return self.storage.lock(name, progress, timeout_seconds)

    def acquire_lease(self) -> Lease:
        """Return a lease. Until it is released, no file that `list_table_files` returns afterwards is deleted."""
        return self.storage.acquire_reader_lease()

    def translate_errors(self, action: str) -> AbstractContextManager[None]:
        """Convert I/O errors in the block to a SiftlakeError that begins "Could not `action` the lake"."""
        return self.storage.translate_errors(action)

    def get_uri(self, name: str) -> str:
        """Return the absolute path or URL of the lake-relative path `name`."""
        return self.storage.get_uri(name)

    def fetch_file(self, name: str) -> Path:
        """Return a local path for the stored file or directory `name`, downloading it if necessary."""
        return self.storage.fetch_file(name)

    def store_file(self, name: str | Path, data: bytes) -> Path:
        """Write `data` atomically to the lake-relative path `name`, and return its local path."""
        return self.storage.store_file(name, data)

    def store_content(self, name: str, data: bytes | str | Path) -> str:
        """Store bytes, or a copy of a file, under the content-addressed `name` unless it exists. Return `name`.

        A file in the lake's cache is hard-linked where that is possible, so that it takes no more space.
        """
        if self.storage.file_exists(name):
            return name
        is_linkable = isinstance(data, str) and self.is_cached_file(data) and not isinstance(self.storage, S3Storage)
        if not (is_linkable and self.storage.link_file(name, str(data))):
            stream = io.BytesIO(data) if isinstance(data, bytes) else open_file(str(data))
            with stream, self.translate_errors("write to"):
                self.storage.write_stream(name, stream)
        return name

    def is_cached_file(self, path: str) -> bool:
        """Return whether the absolute `path` is in the lake's `cache` directory, which may be deleted at any time."""
        return path.startswith(self._cache_prefix)

    def store_mask(self, png: bytes) -> str:
        """Store an encoded mask, and return its lake-relative path."""
        return self.store_content(get_content_path("masks", hashlib.sha256(png).hexdigest(), ".png"), png)

    def get_size_bytes(self) -> int:
        """Return the total size of the tables."""
        return self.storage.get_directory_size("tables")

    def list_table_files(self, table: str, min_row_count: int = 0) -> list[str]:
        """Return local paths of the current Parquet files of `table`, downloading them if necessary.

        Raise DamagedLogError if they have fewer than `min_row_count` rows.
        """
        paths = self.storage.fetch_table_files(table, self.list_table_file_names(table, min_row_count))
        return paths + self.overlay.list_files(table) if self.overlay else paths

    def list_table_file_names(self, table: str, min_row_count: int = 0) -> list[str]:
        """Return the names of the current Parquet files of `table`. Only its log is read."""
        if self.overlay:
            min_row_count -= self.overlay.row_counts[table]
        read_names = partial(self._read_table_file_names, table, min_row_count)
        stamps = self.storage.read_file_stamps([f"tables/{table}/_delta_log", f"tables/_commits/{table}"])
        if stamps is None:
            return read_names()
        return list(self.cache.state.get_or_compute(("file names", table), (stamps, min_row_count), read_names))

    def _read_table_file_names(self, table: str, min_row_count: int) -> list[str]:
        with self.translate_errors(f"read table {table} of"):
            log = CommitLog(self.storage, table)
            if not self.storage.table_exists(table):
                log.verify_table(None, min_row_count)
                return []
            with self._acquire_log_lease(table):
                delta = self._load_verified_table(table, log, min_row_count)
                file_names = list(delta.get_add_actions()["path"].to_pylist())
        if any(Path(name).name != name for name in file_names):
            raise SiftlakeError(f"The table {table} of {self.address} names files outside itself, so it is not read.")
        return file_names

    def verify_logs(self, min_row_counts: Mapping[str, int]) -> None:
        """Raise DamagedLogError if any table has lost a recent commit. Only a table without backups is loaded."""
        if isinstance(self.storage, S3Storage):
            return  # this would take a request for each table, so a table is verified only when it is used
        with self.translate_errors("read"):
            for table in TABLES:
                log = CommitLog(self.storage, table)
                min_row_count = min_row_counts.get(table, 0)
                log_state = log.verify_files(), min_row_count
                cache_key = "verified log", table
                if min_row_count and not log.has_backups and self.cache.state.get(cache_key) != log_state:
                    self.list_table_file_names(table, min_row_count)
                    self.cache.state.put(cache_key, log_state)

    def append(self, table: str, rows: pl.DataFrame) -> None:
        """Append `rows` to `table` in one atomic, durable commit."""
        self.storage.check_lock_ownership()
        rows = conform_rows(table, rows)
        if self.overlay:
            self.overlay.append(table, rows)
            return
        with self.translate_errors("write to"):
            if not self.storage.table_exists(table) and self._try_create_table(table, rows):
                return
            with self._acquire_log_lease(table):
                log = CommitLog(self.storage, table)
                delta = self._load_verified_table(table, log)
                write_deltalake(
                    delta,
                    rows,
                    mode="append",
                    writer_properties=WRITER_PROPERTIES,
                    commit_properties=CommitProperties(max_commit_retries=1000),
                )
                log.acknowledge(delta)
        if delta.version() % COMMITS_PER_CHECKPOINT == 0:
            # A failure is ignored: the rows are durable, and a later append tries again.
            with suppress(SiftlakeError), self.translate_errors("compact"):
                self._checkpoint_and_compact(table, delta, log)

    def compact(self, table: str, timeout_seconds: float = -1) -> None:
        """Merge the small files of `table`, and delete files replaced over REPLACED_FILE_RETENTION_HOURS ago."""
        if not self.storage.table_exists(table):
            return
        with self.lock(f"compact {table}", timeout_seconds=timeout_seconds), self.translate_errors("compact"):
            log = CommitLog(self.storage, table)
            delta = self._load_verified_table(table, log)
            delta.optimize.compact(
                target_size=TARGET_FILE_BYTES, max_concurrent_tasks=1, writer_properties=WRITER_PROPERTIES
            )
            log.acknowledge(delta)
            delta.vacuum(REPLACED_FILE_RETENTION_HOURS, dry_run=False, enforce_retention_duration=False, full=True)
            CommitLog(self.storage, table).acknowledge(delta)
            self._truncate_log(table)

    def reclaim(self, tables: list[str]) -> bool:
        """Delete the files of `tables` that compaction has replaced. Return False if a reader may still need some."""
        if isinstance(self.storage, S3Storage):
            # Readers on other machines cannot be detected, so only this machine's mirror is pruned.
            for table in tables:
                live_file_names = set(self.list_table_file_names(table))
                self.storage.prune_mirror(table, live_file_names, 3600 * REPLACED_FILE_RETENTION_HOURS)
            return False
        with self.translate_errors("compact"):
            replaced_paths = [
                self.tables_directory / table / Path(name).name
                for table in filter(self.storage.table_exists, tables)
                for name in self.load_table(table).vacuum(0, dry_run=True, enforce_retention_duration=False)
            ]
            return self.storage.delete_replaced_files(replaced_paths)

    def load_table(self, table: str) -> DeltaTable:
        """Load the log of `table` without verifying it."""
        return DeltaTable(
            self.storage.get_delta_uri(f"tables/{table}"), storage_options=self.storage.get_delta_options()
        )

    def announce_deletion(self) -> None:
        """Make every process, on any machine, discard what it has cached from the lake when it next opens it."""
        token = secrets.token_hex(8)
        self.storage.write_file(MARKER_FILE_NAME, json.dumps({"format": FORMAT_VERSION, "deletion": token}).encode())
        self.discard_deleted_data(token)

    def read_deletion_token(self) -> str | None:
        """Return a value that changes with each call of `announce_deletion`, or None if there has been none."""
        marker = self._read_marker()
        return marker.deletion_token if marker else None

    def discard_deleted_data(self, deletion_token: str) -> None:
        """Clear this process's cache and this machine's mirror, unless that was done for `deletion_token`."""
        if self.cache.state.get("deletion") != deletion_token:
            get_lake_cache.cache_clear()
            self.cache.state.put("deletion", deletion_token)
        self.storage.purge_mirror(deletion_token)

    def _read_marker(self) -> _Marker | None:
        """Return the content of the marker file, or None if there is none."""
        content = self.storage.read_file(MARKER_FILE_NAME)
        if content is None:
            return None
        try:
            fields = json.loads(content)
            version = int(fields["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise SiftlakeError(
                f"{self.get_uri(MARKER_FILE_NAME)} is damaged. Restore it from a copy of the lake."
            ) from error
        if version > FORMAT_VERSION:
            raise SiftlakeError(
                f"The lake at {self.address} has format {version}, and this Siftlake reads up to {FORMAT_VERSION}. "
                "Upgrade Siftlake."
            )
        return _Marker(version, fields.get("deletion"))

    def _acquire_log_lease(self, table: str) -> Lease:
        return Lease(self.storage.locks_directory, f"log-{table}")

    def _checkpoint_and_compact(self, table: str, delta: DeltaTable, log: CommitLog) -> None:
        with self._acquire_log_lease(table):
            log.write_checkpoint(delta)
        file_sizes = delta.get_add_actions()["size_bytes"].to_pylist()
        if sum(size < TARGET_FILE_BYTES / 2 for size in file_sizes) > MAX_SMALL_FILES:
            self.compact(table, timeout_seconds=0)

    def _truncate_log(self, table: str) -> None:
        """Delete the log entries before the last RETAINED_CHECKPOINTS checkpoints, since every read lists the log.

        This requires that no writer is active: one that has stalled could commit under a deleted version number.
        """
        if isinstance(self.storage, S3Storage):
            return  # writers on other machines cannot be detected, so Delta's own retention of 30 days applies
        entries = sorted((self.tables_directory / table / "_delta_log").glob("[0-9]*"))
        checkpoints = [entry.name[:20] for entry in entries if entry.name.endswith(".checkpoint.parquet")]
        if len(checkpoints) > RETAINED_CHECKPOINTS and wait_for_leases(self.storage.locks_directory, f"log-{table}"):
            for entry in entries:
                if entry.name < checkpoints[-RETAINED_CHECKPOINTS]:
                    entry.unlink()

    def _load_verified_table(self, table: str, log: CommitLog, min_row_count: int = 0) -> DeltaTable:
        """Load `table`. Raise DamagedLogError unless it contains everything that was committed to it."""
        try:
            delta = self.load_table(table)
            log.verify_table(delta, min_row_count)
        except (OSError, DeltaError):
            log.verify_files(read_checkpoint=True)
            raise
        return delta

    def _try_create_table(self, table: str, rows: pl.DataFrame) -> bool:
        """Create `table` with `rows`. Return False if another writer has created it first.

        Creating a table also upgrades an older lake to FORMAT_VERSION.
        """
        with self.lock("create"):
            marker = self._read_marker()
            if marker is None or marker.format_version < FORMAT_VERSION:
                self.store_file(MARKER_FILE_NAME, json.dumps({"format": FORMAT_VERSION}).encode())
            if self.storage.table_exists(table):
                return False
            log = CommitLog(self.storage, table)
            log.verify_table(None)
            write_deltalake(
                self.storage.get_delta_uri(f"tables/{table}"),
                rows,
                mode="append",
                writer_properties=WRITER_PROPERTIES,
                storage_options=self.storage.get_delta_options(),
            )
            log.acknowledge(self.load_table(table))
            return True


LakeLike = Lake | str | os.PathLike[str]


def make_safe_file_name(text: str) -> str:
    """Return a portable file name for `text`. A hash is appended if `text` is altered, so names do not collide."""
    safe_name = re.sub(r"[^a-z0-9_-]", "_", text.lower())[:60]
    return safe_name if safe_name == text else f"{safe_name}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def get_content_path(directory: str, content_hash: str, suffix: str) -> str:
    """Return the lake-relative path of a content-addressed file in `directory`."""
    return f"{directory}/{content_hash[:2]}/{content_hash}{suffix.lower()}"


def _is_unrelated_entry(name: str) -> bool:
    return name not in ENTRY_RULES and name != "lost+found" and not name.startswith(".")
