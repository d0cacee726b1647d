"""`delete` under a kill, and beside writers and readers. SIFTLAKE_KILLS sets the number of kill points."""

import gc
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import polars as pl
from deltalake import DeltaTable

import siftlake
from siftlake.lake import leases
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.storage import LocalStorage
from siftlake.lake.store import Lake
from siftlake.lake.writing import RunOutcome, begin_run
from tests.support.basics import query_value
from tests.support.browser import wait_until
from tests.support.private_lake import CONDITION, PRIVATE_PATHS, collect_markers, find_markers

KILL_POINT_COUNT = int(os.environ.get("SIFTLAKE_KILLS", "2"))
COUNT_QUERY = "SELECT count(*) FROM samples LEFT JOIN embeddings ON id = sample_id"


def test_after_a_kill_the_lake_is_intact_and_the_deletion_is_finished(private_lake, tmp_path, monkeypatch):
    """The lake is copied before each write, which is the state that a kill at that moment leaves."""
    markers = collect_markers(private_lake)
    states = []

    def copy_lake_before(function):
        def copy_and_call(*arguments, **keywords):
            copy_function = os.link  # every file is replaced, and never changed in place
            states.append(
                shutil.copytree(
                    private_lake,
                    tmp_path / f"state-{len(states)}",
                    copy_function=copy_function,
                    ignore=shutil.ignore_patterns("locks"),
                )
            )
            return function(*arguments, **keywords)

        return copy_and_call

    with monkeypatch.context() as patch:
        for owner, name in (
            (LocalStorage, "write_file"),
            (LocalStorage, "delete_file"),
            (DeltaTable, "create_write_transaction"),
            (DeltaTable, "create_checkpoint"),
        ):
            patch.setattr(owner, name, copy_lake_before(getattr(owner, name)))
        siftlake.delete(private_lake, where=CONDITION, yes=True)

    outcomes = set()
    for index, lake in enumerate(states[2 :: math.ceil(len(states) / KILL_POINT_COUNT)]):
        report = siftlake.check(lake)
        assert report.ok, report.faults
        assert query_value(lake, COUNT_QUERY) in (30, 32)
        outcomes.add(report.unfinished_deletion)
        if report.unfinished_deletion and index % 2 == 0:
            siftlake.skip(lake, ["public/000.png"])
        else:
            result = siftlake.delete(lake, where=CONDITION, yes=True)
            assert (result.samples, result.resumed) == (2, report.unfinished_deletion)
        assert find_markers(lake, markers) == set()
        assert query_value(lake, COUNT_QUERY) == 30
        assert siftlake.check(lake).ok
    assert outcomes == {False, True}


def test_it_waits_for_a_running_writer_and_a_reader_and_admits_other_writers(private_lake, monkeypatch):
    monkeypatch.setattr(leases, "WAIT_TIMEOUT_SECONDS", 0.1)
    lake = Lake.open(private_lake)
    markers = collect_markers(lake)
    deleted_id = query_value(lake, f"SELECT id FROM samples WHERE path = '{PRIVATE_PATHS[0]}'")
    steps = set()
    with ThreadPoolExecutor() as executor:
        with begin_run(lake, "label", "images", {}, ()) as run:
            options = {"where": CONDITION, "yes": True, "progress": lambda step, *_: steps.add(step)}
            deletion = executor.submit(siftlake.delete, lake, **options)
            wait_until(lambda: "Waiting for other commands to finish writing" in steps)
            siftlake.annotate(lake, "ann", labels={"public/000.png": "wasp"})
            run.write("meta", pl.DataFrame({"sample_id": [deleted_id], "patch": '{"late": "quartz"}'}))
            run.finish(RunOutcome())
            runs = read_runs(lake)
            reader = Snapshot(lake, runs)
            assert reader.query_value("SELECT count(*) FROM _samples") == 32
        wait_until(lambda: "Waiting for readers" in steps)
        writer = executor.submit(siftlake.annotate, lake, "ann", labels={"public/001.png": "wasp"})
        assert query_value(lake, COUNT_QUERY) == 30
        assert reader.query_value("SELECT count(DISTINCT content_hash) FROM _samples") == 32
        assert reader.query_value("SELECT count(*) FROM _vectors") == 30  # first opened after the commit
        assert not (deletion.done() or writer.done())
        del reader
        assert deletion.result().ok
        writer.result()
    assert query_value(lake, "SELECT count(*) FROM labels WHERE label = 'wasp'") == 2
    assert find_markers(private_lake, markers) == set()
    assert siftlake.check(lake).ok


def test_an_idle_process_holds_no_lease_after_a_command(lake, photos):
    gc.disable()
    try:
        siftlake.ingest(lake, photos)
        assert leases.list_lease_files(lake / "locks", "reader") == []
    finally:
        gc.enable()
