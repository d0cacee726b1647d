"""Durability and integrity of a table's Delta log.

Delta reads an empty or missing commit file as a shorter history, without an error. So each acknowledged commit gets a
backup in `tables/_commits/TABLE/`, named `VERSION-ROW_COUNT.json`. The count includes the rows that `delete` has
removed, so the newest name is a lower bound on the table's version and row count, even if the backup's content is lost.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import polars as pl
from deltalake import DeltaTable

from siftlake.errors import SiftlakeError

BACKUP_COUNT = 16  # twice the number of commits between checkpoints
BACKUP_NAME = re.compile(r"(\d{20})-(\d+)\.json")
COMMIT_NAME = re.compile(r"(\d{20})\.json")
CHECKPOINT_NAME = re.compile(r"(\d{20})\.checkpoint\.parquet")
VERSIONED_NAME = re.compile(r"(\d{20}).*\.(json|parquet|crc)")  # temporary files have other suffixes
LAST_CHECKPOINT = "_last_checkpoint"
DELETED_ROWS_PROPERTY = "siftlake.deletedRows"
RESTORE_REMEDY = "Restore `tables/` from a copy of the lake"


class DamagedLogError(SiftlakeError):
    """A table's log does not hold what was committed to it."""


class Storage(Protocol):
    """The file operations that a commit log needs. Names are relative to the lake."""

    def get_uri(self, name: str) -> str: ...
    def list_directory(self, name: str) -> list[str]: ...
    def read_file(self, name: str) -> bytes | None: ...
    def write_file(self, name: str, data: bytes) -> None: ...
    def delete_file(self, name: str) -> None: ...
    def sync_files(self, names: list[str]) -> None: ...


@dataclass(frozen=True, order=True)
class Backup:
    """The backup of an acknowledged commit. The default stands for a table without any."""

    version: int = -1
    row_count: int = 0

    @property
    def file_name(self) -> str:
        return f"{self.version:020}-{self.row_count}.json"


class CommitLog:
    """Verifies and backs up the log of one table.

    Create it before loading the table, so that a concurrent commit cannot put the backups ahead of the table.
    """

    def __init__(self, storage: Storage, table: str) -> None:
        self._storage = storage
        self._table = table
        self._log_directory = f"tables/{table}/_delta_log"
        self._backup_directory = f"tables/_commits/{table}"
        matches = map(BACKUP_NAME.fullmatch, storage.list_directory(self._backup_directory))
        self._backups = sorted(Backup(int(match[1]), int(match[2])) for match in matches if match)
        self._acknowledged = max(self._backups, default=Backup())

    @property
    def has_backups(self) -> bool:
        """False for a table that only releases up to 0.4 have written."""
        return bool(self._backups)

    def verify_table(self, delta: DeltaTable | None, min_row_count: int = 0) -> None:
        """Raise DamagedLogError if `delta` lacks a commit or a row. None is a table without a log."""
        version, row_count = (delta.version(), count_rows(delta)) if delta else (-1, 0)
        expected_count = max(min_row_count, self._acknowledged.row_count)
        if version == self._acknowledged.version and row_count == expected_count:
            return
        self.verify_files()
        if version <= self._acknowledged.version or row_count < expected_count:
            raise self._build_error(
                f"{self._log_directory} lists {row_count:,} rows of {expected_count:,} committed. {RESTORE_REMEDY}."
            )

    def verify_files(self, read_checkpoint: bool = False) -> int:
        """Raise DamagedLogError for a damaged commit since the last checkpoint. Return the newest version."""
        commits, checkpoints = self._list_log()
        start = max(checkpoints, default=-1) + 1
        newest_version = max([*commits, self._acknowledged.version])
        faults = list(self._find_commit_faults(range(start, newest_version + 1)))
        if read_checkpoint:
            faults += self._find_checkpoint_faults(checkpoints[-1:])
        if faults:
            raise self._build_error(faults[0])
        return newest_version

    def find_faults(self) -> list[str]:
        """Describe every damaged commit and checkpoint, with its remedy."""
        commits, checkpoints = self._list_log()
        start = min([*commits, *checkpoints]) if checkpoints else 0
        versions = range(start, max([*commits, *checkpoints, self._acknowledged.version]) + 1)
        faults = [*self._find_commit_faults(versions), *self._find_checkpoint_faults(checkpoints)]
        if faults and checkpoints and min(self._list_log()[0], default=start) > start:
            return self.find_faults()  # a concurrent compaction deleted the oldest entries
        return [*faults, *self._find_pointer_faults()]

    def acknowledge(self, delta: DeltaTable) -> None:
        """Flush every commit up to `delta`'s version to disk, other writers' too, then back up the last one."""
        backup = Backup(delta.version(), count_rows(delta))
        if backup.version <= self._acknowledged.version:
            return
        names: list[str] = []
        content = None
        for version in range(max(self._acknowledged.version, backup.version - BACKUP_COUNT) + 1, backup.version + 1):
            name = self._get_commit_name(version)
            content = self._storage.read_file(name)
            actions = _parse_commit(content or b"") or ()
            names += [*(f"tables/{self._table}/{action['add']['path']}" for action in actions if "add" in action), name]
        directories = [f"tables/{self._table}", self._log_directory]
        if not self._backups:  # the table's directory may be new
            directories += ["tables", "."]
        self._storage.sync_files([*names, *directories])
        with suppress(OSError, SiftlakeError):  # the commit is durable, so it must not be reported as failed
            self._storage.write_file(f"{self._backup_directory}/{backup.file_name}", content or b"")
            for expired in self._backups[: 1 - BACKUP_COUNT]:
                self._storage.delete_file(f"{self._backup_directory}/{expired.file_name}")

    def write_checkpoint(self, delta: DeltaTable) -> None:
        """Create a checkpoint at `delta`'s version, and flush it to disk."""
        delta.create_checkpoint()
        names = [self._get_checkpoint_name(delta.version()), f"{self._log_directory}/{LAST_CHECKPOINT}"]
        self._storage.sync_files([*names, self._log_directory])

    def is_log_file(self, name: str, first_version: int) -> bool:
        """Return whether the lake path `name` is part of the log, or of its backups, from `first_version` on."""
        directory, _, file_name = name.rpartition("/")
        if directory not in (self._log_directory, self._backup_directory):
            return False
        match = VERSIONED_NAME.fullmatch(file_name)
        return int(match[1]) >= first_version if match else file_name == LAST_CHECKPOINT

    def _list_log(self) -> tuple[list[int], list[int]]:
        """Return the versions of the commits and of the checkpoints, ascending."""
        names = sorted(self._storage.list_directory(self._log_directory))
        commits, checkpoints = (
            [int(match[1]) for match in map(pattern.fullmatch, names) if match]
            for pattern in (COMMIT_NAME, CHECKPOINT_NAME)
        )
        return commits, checkpoints

    def _find_commit_faults(self, versions: range) -> Iterator[str]:
        for version in versions:
            name = self._get_commit_name(version)
            content = self._storage.read_file(name)
            if not _parse_commit(content or b""):
                yield f"{name} is {_describe_damage(content)}. {self._get_commit_remedy(version)}."

    def _get_commit_remedy(self, version: int) -> str:
        if not self._storage.list_directory(f"tables/{self._table}"):  # the data files are gone too
            return RESTORE_REMEDY
        for backup in self._backups:
            name = f"{self._backup_directory}/{backup.file_name}"
            if backup.version == version and _parse_commit(self._storage.read_file(name) or b""):
                return f"Replace it with a copy of its backup, {name}"
        if self._backups and version > self._acknowledged.version:
            return "No backup records it as acknowledged, so restore it from a copy, or delete it and any later commit"
        if later := [checkpoint for checkpoint in self._list_log()[1] if checkpoint > version]:
            return f"A checkpoint supersedes it, so delete the files of that directory numbered below {later[0]}"
        return RESTORE_REMEDY

    def _find_checkpoint_faults(self, versions: list[int]) -> Iterator[str]:
        for version in versions:
            name = self._get_checkpoint_name(version)
            content = self._storage.read_file(name)
            try:
                pl.read_parquet(io.BytesIO(content or b""))
            except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
                commits, checkpoints = self._list_log()
                is_redundant = 0 in commits or len(checkpoints) > 1
                remedy = f"Other log files hold the same commits, so delete it and {LAST_CHECKPOINT}"
                yield f"{name} is {_describe_damage(content)}. {remedy if is_redundant else RESTORE_REMEDY}."

    def _find_pointer_faults(self) -> Iterator[str]:
        name = f"{self._log_directory}/{LAST_CHECKPOINT}"
        content = self._storage.read_file(name)
        if content is None:
            return
        try:
            version = int(json.loads(content)["version"])
        except (ValueError, KeyError, TypeError):
            yield f"{name} is {_describe_damage(content)}. It is only a hint, so delete it."
        else:
            if version not in self._list_log()[1]:
                yield f"{self._get_checkpoint_name(version)} is missing. Delete {name}, which points to it."

    def _get_commit_name(self, version: int) -> str:
        return f"{self._log_directory}/{version:020}.json"

    def _get_checkpoint_name(self, version: int) -> str:
        return f"{self._log_directory}/{version:020}.checkpoint.parquet"

    def _build_error(self, fault: str) -> DamagedLogError:
        return DamagedLogError(f"The table {self._table} of {self._storage.get_uri('')[:-1]} is damaged: {fault}")


def count_rows(delta: DeltaTable) -> int:
    """Return the number of rows that were ever committed to `delta`, which never decreases."""
    return sum(filter(None, delta.get_add_actions()["num_records"].to_pylist())) + count_deleted_rows(delta)


def count_deleted_rows(delta: DeltaTable) -> int:
    return int(delta.metadata().configuration.get(DELETED_ROWS_PROPERTY, 0))


def _parse_commit(content: bytes) -> list[dict[str, Any]] | None:
    """Return the commit's actions, or None unless it is valid JSON and adds as many files as `commitInfo` counts."""
    with suppress(ValueError, TypeError, AttributeError, StopIteration):
        actions = [json.loads(line) for line in content.splitlines()]
        metrics = next(action["commitInfo"] for action in actions if "commitInfo" in action).get("operationMetrics", {})
        expected_count = int(metrics.get("num_added_files", metrics.get("numFilesAdded", 0)))
        return actions if sum("add" in action for action in actions) >= expected_count else None
    return None


def _describe_damage(content: bytes | None) -> str:
    if content is None:
        return "missing"
    return "truncated or corrupt" if content else "empty"
