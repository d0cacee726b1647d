"""Mutual exclusion between a deletion and all other writers, which do not exclude one another.

A writer acquires a lease and then checks that there is no deletion journal. A deletion writes the journal and then
checks that there is no lease. So at least one of them sees the other.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from siftlake.lake.deletion_journal import JOURNAL_NAME, Journal, apply_journal, read_journal, write_journal
from siftlake.lake.deletion_rules import DELETE_VERB
from siftlake.lake.leases import Lease
from siftlake.lake.storage import WRITER_LEASE
from siftlake.lake.store import Lake
from siftlake.progress import Progress, ignore_progress


@contextmanager
def hold_write_access(lake: Lake, progress: Progress = ignore_progress) -> Iterator[None]:
    """Keep deletions out during the block. A running one is awaited first, and an interrupted one is finished."""
    while True:
        with lake.storage.hold_writer_lease():
            if not lake.storage.file_exists(JOURNAL_NAME):
                if token := lake.read_deletion_token():
                    lake.discard_deleted_data(token)
                yield
                return
        finish_interrupted_deletion(lake, progress)


@contextmanager
def hold_exclusive_access(lake: Lake, progress: Progress) -> Iterator[None]:
    """Keep all writers out during the block, which may write a deletion journal and apply it.

    New writers are admitted while a long run is awaited, so that a training run does not hold up annotators.
    """
    while True:
        while not lake.storage.wait_for_writers():
            progress("Waiting for other commands to finish writing", 0, 0)
        with lake.lock(DELETE_VERB, progress):
            if journal := read_journal(lake):
                apply_journal(lake, journal, progress)
            try:
                write_journal(lake, Journal())
                if lake.storage.wait_for_writers():
                    yield
                    return
            finally:
                if read_journal(lake) == Journal():
                    apply_journal(lake, Journal(), progress)


@contextmanager
def pause_deletions(lake: Lake, progress: Progress) -> Iterator[set[str]]:
    """Keep this machine's deletions out without writing to the lake. Yield the tables of an interrupted deletion."""
    with Lease(lake.storage.locks_directory, WRITER_LEASE):
        if not lake.storage.file_exists(JOURNAL_NAME):
            yield set()
            return
    with lake.lock(DELETE_VERB, progress):
        yield {change.table for change in (read_journal(lake) or Journal()).changes}


def finish_interrupted_deletion(lake: Lake, progress: Progress) -> list[str] | None:
    """Wait for a running deletion, and finish an interrupted one. Return the warnings of the latter, or else None."""
    with lake.lock(DELETE_VERB, progress):
        journal = read_journal(lake)
        warnings = apply_journal(lake, journal, progress) if journal else []
        return warnings if journal and journal.changes else None
