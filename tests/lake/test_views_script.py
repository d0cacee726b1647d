"""`views.sql` gives plain DuckDB the same rows as `siftlake sql`."""

import json
import random
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import duckdb
import polars as pl
import pytest

import siftlake
from siftlake.lake.store import Lake
from siftlake.lake.views_script import SCRIPT_VIEWS
from siftlake.lake.writing import RunOutcome, begin_run
from tests.support.annotations import create_striped_mask
from tests.support.basics import get_labels_by_path, query_value

OFFLINE_CONFIG = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
READER_PROGRAM = f"""
import sys, duckdb
lake, views = sys.argv[1], sys.argv[2:]
connection = duckdb.connect(config={OFFLINE_CONFIG})
connection.execute("SET TimeZone = 'UTC'; SET VARIABLE lake = ?", [lake])
connection.execute(open(lake + "/views.sql").read())
for view in views:
    print(connection.sql(f"FROM {{view}} ORDER BY ALL").pl().write_json())
assert not {{"siftlake", "deltalake"}} & sys.modules.keys()
"""


def connect_to_lake(lake):
    connection = duckdb.connect(config=OFFLINE_CONFIG)
    connection.execute("SET TimeZone = 'UTC'; SET VARIABLE lake = ?", [str(lake)])
    return connection.execute((lake / "views.sql").read_text())


def load_expected_rows(lake, view):
    return json.loads(siftlake.sql(lake, f"FROM {view} ORDER BY ALL").write_json())


def test_a_process_without_siftlake_reads_the_current_rows_of_a_moved_lake(labelled_lake, tmp_path):
    box = {"label": "ant", "x1": 1, "y1": 2, "x2": 10, "y2": 20}
    siftlake.annotate(labelled_lake, "ann", boxes={"000.png": [box], "001.png": [box]})
    siftlake.undo(labelled_lake, siftlake.annotate(labelled_lake, "ann", boxes={"000.png": []}).run)
    siftlake.annotate(labelled_lake, "ann", masks={"002.png": (create_striped_mask(0, 1, size=(32, 32)), ["a", "b"])})
    siftlake.classes(labelled_lake, rename={"ant": "wasp"})
    siftlake.skip(labelled_lake, ["003.png"], unusable=True)
    sample_id = query_value(labelled_lake, "SELECT min(id) FROM samples")
    with begin_run(Lake.open(labelled_lake), "label", "images", {}, (), resumable=True) as run:  # never finished
        run.write("labels", pl.DataFrame([{"sample_id": sample_id, "label_set": "unfinished", "label": "a"}]))
    lake = shutil.move(labelled_lake, tmp_path / "it's a=b 100%")

    command = [sys.executable, "-c", READER_PROGRAM, lake, *SCRIPT_VIEWS]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    rows = dict(zip(SCRIPT_VIEWS, map(json.loads, lines), strict=True))
    assert rows == {view: load_expected_rows(lake, view) for view in SCRIPT_VIEWS}
    assert [len(rows[view]) for view in ("samples", "labels", "boxes", "masks", "embeddings")] == [240, 240, 2, 1, 240]
    assert {row["split"] for row in rows["samples"]} == {"train", "val", "test", "excluded"}


def test_random_undos_checkpoints_and_compaction_give_the_same_labels(small_lake):
    generator = random.Random(0)
    script = (small_lake / "views.sql").read_bytes()
    lake, sample_ids = Lake.open(small_lake), siftlake.sql(small_lake, "SELECT id FROM samples ORDER BY id")["id"]
    for step in range(20):
        run_ids = [run.id for run in siftlake.history(small_lake).runs[1:] if run.status == "done"]
        if step % 2:
            siftlake.undo(small_lake, generator.choice(run_ids[-4:]))
        else:
            with begin_run(lake, "label", "photos", {}, ()) as run:
                row = {"sample_id": sample_ids[generator.randrange(4)], "label_set": "default", "label": str(step)}
                run.write("labels", pl.DataFrame([row | {"source": "import"}]))
                run.finish(RunOutcome())
        if step == 18:
            lake.compact("labels")  # the replaced files stay on disk
        if step % 10 == 9:
            rows = connect_to_lake(small_lake).sql("SELECT path, label FROM labels JOIN samples ON id = sample_id")
            assert sorted(rows.fetchall()) == sorted(get_labels_by_path(small_lake).items())
    assert list((small_lake / "tables/labels/_delta_log").glob("*.checkpoint.parquet"))
    assert (small_lake / "views.sql").read_bytes() == script


def test_deleted_samples_are_not_read(small_lake):
    siftlake.delete(small_lake, where="path <> 'red/000.png'", yes=True)
    assert connect_to_lake(small_lake).sql("SELECT path FROM samples").fetchall() == [("red/000.png",)]


def test_compact_adds_the_script_to_a_released_lake(lake, tmp_path):
    with tarfile.open(Path(__file__).parent / "released/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    siftlake.compact(lake)
    rows = connect_to_lake(lake).sql("FROM labels ORDER BY ALL").pl()
    assert json.loads(rows.write_json()) == load_expected_rows(lake, "labels") != []
    with pytest.raises(duckdb.Error, match="First run SET VARIABLE lake"):
        duckdb.connect(config=OFFLINE_CONFIG).execute((lake / "views.sql").read_text())
