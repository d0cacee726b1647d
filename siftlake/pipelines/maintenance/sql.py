"""`sql`: run one read-only query on the lake's views."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from siftlake.commands.definition import define_command
from siftlake.commands.maintenance import SqlOptions
from siftlake.errors import check_minimum
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot, resolve_dataset
from siftlake.lake.store import Lake, LakeLike
from siftlake.pipelines.datasets.user_sql import execute_user_sql

INTERRUPT_RETRY_SECONDS = 0.1


def _validate_options(options: SqlOptions) -> None:
    check_minimum("--limit", options.limit or 0, 0)


@define_command(SqlOptions, _validate_options)
def sql(lake: LakeLike, options: SqlOptions) -> pl.DataFrame:
    """Run one SELECT statement, and return its rows as a Polars data frame.

    The views cover every data set unless `dataset` is given. With `as_of`, they show the lake as it was just after that
    run. The query returns at most `limit` rows, and is interrupted after `seconds`.
    """
    lake = Lake.open(lake)
    runs = read_runs(lake, options.as_of)
    snapshot = Snapshot(lake, runs, options.dataset and resolve_dataset(runs, options.dataset))
    with interrupt_after_timeout(snapshot, options.seconds):
        return execute_user_sql(snapshot, options.query, options.limit)


@contextmanager
def interrupt_after_timeout(snapshot: Snapshot, timeout_seconds: float | None) -> Iterator[None]:
    """Interrupt the queries of `snapshot` once the block has run for `timeout_seconds`; never if that is None."""
    finished = threading.Event()
    connection = snapshot.connection  # opened lazily, so a first use by two threads at once would open two

    def interrupt_until_finished() -> None:
        # DuckDB ignores an interrupt that arrives between two statements, so it is repeated.
        delay_seconds = timeout_seconds
        while not finished.wait(delay_seconds):
            connection.interrupt()
            delay_seconds = INTERRUPT_RETRY_SECONDS

    watchdog = threading.Thread(target=interrupt_until_finished, daemon=True)
    watchdog.start()
    try:
        yield
    finally:
        finished.set()
        watchdog.join()  # otherwise the thread could close the connection during interpreter shutdown
