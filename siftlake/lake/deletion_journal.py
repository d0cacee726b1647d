"""The journal that makes a deletion atomic.

`delete` first writes the new data files of every table, which no log refers to yet. Writing the journal commits it.
Every later step is idempotent, so after a kill the next writer repeats them all. The journal holds only file names.
"""

import gc
import time
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import msgspec
from deltalake.transaction import AddAction, RemoveAction

from siftlake.errors import SiftlakeError
from siftlake.lake.commit_log import DELETED_ROWS_PROPERTY, CommitLog
from siftlake.lake.deletion_rules import ENTRY_RULES, EntryRule, list_entries
from siftlake.lake.leases import list_lease_files, wait_for_lease_files
from siftlake.lake.schema import TABLES
from siftlake.lake.storage import READER_LEASE
from siftlake.lake.store import Lake
from siftlake.progress import Progress

JOURNAL_NAME = "tables/_deletion.json"
READER_TIMEOUT_SECONDS = 30
VERSIONED_DIRECTORIES = [name for name, rule in ENTRY_RULES.items() if rule != EntryRule.KEEP]


@dataclass(frozen=True)
class DataFile:
    name: str  # in the table's directory
    size_bytes: int
    row_count: int


@dataclass(frozen=True)
class TableChange:
    table: str
    removed_names: list[str]
    added_files: list[DataFile]
    deleted_row_count: int  # by this and all earlier deletions


@dataclass(frozen=True)
class Journal:
    """An empty journal only keeps writers out while a deletion is being prepared."""

    changes: list[TableChange] = field(default_factory=list)  # in the order of their commits
    stored_files: list[str] = field(default_factory=list)  # lake-relative paths to delete


def read_journal(lake: Lake) -> Journal | None:
    """Return the journal of the deletion that is running or was interrupted, if there is one."""
    content = lake.storage.read_file(JOURNAL_NAME)
    if content is None:
        return None
    try:
        journal = msgspec.json.decode(content, type=Journal)
    except msgspec.DecodeError as error:
        raise SiftlakeError(f"{lake.get_uri(JOURNAL_NAME)} is damaged. Restore it from a copy of the lake.") from error
    stored_directories = list_entries(EntryRule.DELETE_UNREFERENCED)
    paths = map(PurePosixPath, journal.stored_files)
    if any(".." in path.parts or path.parts[0] not in stored_directories for path in paths) or any(
        change.table not in TABLES for change in journal.changes
    ):
        raise SiftlakeError(f"{lake.get_uri(JOURNAL_NAME)} names files outside the lake, so it is not applied.")
    return journal


def write_journal(lake: Lake, journal: Journal) -> None:
    with lake.translate_errors("write to"):
        lake.storage.check_lock_ownership()
        lake.storage.write_file(JOURNAL_NAME, msgspec.json.encode(journal))


def apply_journal(lake: Lake, journal: Journal, progress: Progress) -> list[str]:
    """Perform the deletion in `journal`, and delete the journal. The caller must hold the lock of `delete`.

    Return a warning for each copy of deleted data that may be left.
    """
    storage = lake.storage
    with lake.translate_errors("write to"):
        if not journal.changes:
            storage.delete_file(JOURNAL_NAME)
            return []
        for index, change in enumerate(journal.changes):
            progress("Committing the rewritten tables", index, len(journal.changes))
            _commit_change(lake, change)
        warnings = _release_readers(lake, progress)
        progress("Deleting files", 0, 0)
        changed_tables = {change.table for change in journal.changes}
        for table in TABLES:
            _delete_obsolete_table_files(lake, table, truncates_log=table in changed_tables)
        storage.delete_files(journal.stored_files)
        storage.delete_derived_files()
        # Old versions are deleted twice: so that a kill cannot skip them, and then for those of the journal itself.
        storage.delete_old_versions(VERSIONED_DIRECTORIES)
        lake.announce_deletion()
        storage.delete_file(JOURNAL_NAME)
        return warnings + storage.delete_old_versions(VERSIONED_DIRECTORIES)


def _commit_change(lake: Lake, change: TableChange) -> None:
    """Replace the table's files in one commit, and write a checkpoint that makes all earlier commits redundant."""
    lake.storage.check_lock_ownership()
    log = CommitLog(lake.storage, change.table)
    delta = lake.load_table(change.table)
    live_names = set(delta.get_add_actions()["path"].to_pylist())
    now = int(time.time() * 1000)
    actions: list[AddAction | RemoveAction] = [
        *(RemoveAction(name, True, now) for name in change.removed_names if name in live_names),
        *(
            AddAction(file.name, file.size_bytes, {}, now, True, f'{{"numRecords": {file.row_count}}}')
            for file in change.added_files
            if file.name not in live_names
        ),
    ]
    if actions:
        # The property comes first, so that the table never appears to have lost rows.
        properties = {DELETED_ROWS_PROPERTY: str(change.deleted_row_count)}
        delta.alter.set_table_properties(properties, raise_if_not_exists=False)
        delta.create_write_transaction(actions, "append", delta.schema())
        delta = lake.load_table(change.table)
    log.acknowledge(delta)
    log.write_checkpoint(delta)


def _release_readers(lake: Lake, progress: Progress) -> list[str]:
    """Tell the readers that may have listed the replaced files, and wait for them. Return a warning on a timeout."""
    progress("Waiting for readers", 0, 0)
    leases = [path for kind in (READER_LEASE, "log") for path in list_lease_files(lake.storage.locks_directory, kind)]
    lake.announce_deletion()
    if leases:
        gc.collect()  # releases the leases of this process's unreachable snapshots
    if wait_for_lease_files(leases, READER_TIMEOUT_SECONDS):
        return []
    return [
        f"Another process was still reading the lake after {READER_TIMEOUT_SECONDS} s. It may fail, and it may write "
        f"deleted data to {lake.root / 'cache'} or {lake.get_uri('reports')}. Delete both once it has ended."
    ]


def _delete_obsolete_table_files(lake: Lake, table: str, truncates_log: bool) -> None:
    """Delete every file of `table` but its live data files and its log: replaced, uncommitted and temporary ones.

    With `truncates_log`, only the last commit is kept, because the statistics of the others quote deleted rows.
    """
    names = [*lake.storage.list_files(f"tables/{table}"), *lake.storage.list_files(f"tables/_commits/{table}")]
    if not names:
        return
    live_names = {f"tables/{table}/{name}" for name in lake.list_table_file_names(table)}
    first_version = lake.load_table(table).version() if truncates_log else 0
    log = CommitLog(lake.storage, table)
    # In ascending order, so that the log has no gap after a kill.
    for name in sorted(set(names) - live_names):
        if not log.is_log_file(name, first_version):
            lake.storage.delete_file(name)
    lake.storage.sync_files(sorted({name.rpartition("/")[0] for name in names}))
