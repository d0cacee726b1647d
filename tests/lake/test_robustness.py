"""Lakes that are read-only, have corrupt caches, come from an untrusted source, or are being compacted."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.lake import leases, store
from siftlake.lake.cache import get_lake_cache
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot
from siftlake.lake.store import Lake
from siftlake.lake.writing import RunOutcome, begin_run
from siftlake.pipelines.datasets.weight_store import store_weight_directory
from tests.support.basics import create_image, get_labels_by_path, query_rows, query_value, write_file
from tests.support.clustered_lake import import_labels

# Root ignores file permissions, so the process first drops its capabilities.
READ_ONLY_PROGRAM = """
import ctypes, os, sys
if os.geteuid() == 0:
    assert not ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
import siftlake
lake = sys.argv[1]
sample = siftlake.sql(lake, "SELECT min(id) FROM samples").item()
assert siftlake.check(lake).ok and siftlake.search(lake, sample).matches and siftlake.history(lake).runs
assert siftlake.export(lake, sys.argv[2], format="csv", images=False).samples == 240
siftlake.skip(lake, [sample])
"""


def test_a_read_only_lake_can_be_read_and_a_write_reports_the_cause(labelled_lake, tmp_path):
    shutil.rmtree(labelled_lake / "cache")
    for path in (labelled_lake, *labelled_lake.rglob("*")):
        path.chmod(0o555)
    process = subprocess.run(
        [sys.executable, "-c", READ_ONLY_PROGRAM, labelled_lake, tmp_path / "out"], capture_output=True, text=True
    )
    for path in (labelled_lake, *labelled_lake.rglob("*")):
        path.chmod(0o755)
    assert "SiftlakeError: Could not write to the lake" in process.stderr.splitlines()[-1]
    assert "Permission denied" in process.stderr.splitlines()[-1]


class Payload:
    """Creates the directory `path` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def corrupt_bytes(data, corruption):
    middle = len(data) // 2
    variants = {"empty": b"", "truncated": data[:middle], "zeroed": data[:middle] + bytes(64) + data[middle + 64 :]}
    return variants[corruption]


@pytest.mark.long
@pytest.mark.parametrize("corruption", ["empty", "truncated", "zeroed", "wrong_shape", "pickled"])
def test_a_corrupt_or_malicious_cache_does_not_change_results(labelled_lake, tmp_path, corruption):
    def compute_results():
        get_lake_cache.cache_clear()
        matches = siftlake.search(labelled_lake, query_value(labelled_lake, "SELECT min(id) FROM samples")).matches
        return matches, siftlake.clean(labelled_lake, dry_run=True).changes

    expected = compute_results()
    files = list((labelled_lake / "cache").glob("*.npz"))
    assert len(files) == 2
    for file in files:
        if corruption in ("wrong_shape", "pickled"):
            replacement = np.array([Payload(tmp_path / "ran") if corruption == "pickled" else 7])
            np.savez(file, **dict.fromkeys(np.load(file), replacement))
        else:
            file.write_bytes(corrupt_bytes(file.read_bytes(), corruption))
    assert compute_results() == expected
    assert not (tmp_path / "ran").exists()


def test_loading_an_untrusted_model_executes_no_code(small_lake, tmp_path, tiny_cnn):
    directory = shutil.copytree(tiny_cnn, tmp_path / "model/encoder", ignore=shutil.ignore_patterns("*.safetensors"))
    write_file(directory / "pytorch_model.bin", pickle.dumps(Payload(tmp_path / "ran"), 2))
    write_file(directory / "__init__.py", f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    lake = Lake.open(small_lake)
    model_config = '{"task": "classify", "classes": ["a", "b"], "canvas": [32, 32], "tile": [32, 32]}'
    for name, cause in (
        (store_weight_directory(lake, directory.parent), "Could not load"),
        (str(directory.parent), "not a model directory of the lake"),
    ):
        with begin_run(lake, "train", "photos", {}, ()) as run:
            row = {"dataset": "photos", "task": "classify", "label_set": "default", "architecture": "light"}
            for table in ("models", "model_cards"):
                run.write(table, pl.DataFrame([row | {"folder": name, "card": model_config}]))
            model = run.finish(RunOutcome()).run
        with pytest.raises(SiftlakeError, match=cause):
            siftlake.predict(lake, write_file(tmp_path / "a.png", create_image(0)), model=model)
    assert not (tmp_path / "ran").exists()


def test_a_table_cannot_name_a_file_outside_itself(small_lake):
    for log in small_lake.glob("tables/runs/_delta_log/*.json"):
        log.write_text(log.read_text().replace('"path":"', '"path":"../../../'))
    with pytest.raises(SiftlakeError, match="outside itself"):
        siftlake.history(small_lake)


def test_a_long_log_is_truncated_only_when_no_writer_is_active(small_lake, monkeypatch):
    monkeypatch.setattr(leases, "WAIT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(store, "COMMITS_PER_CHECKPOINT", 1)
    monkeypatch.setattr(store, "RETAINED_CHECKPOINTS", 2)
    lake = Lake.open(small_lake)
    first_commit = small_lake / f"tables/credits/_delta_log/{0:020}.json"
    with leases.Lease(small_lake / "locks", "log-credits"):
        for index in range(6):
            lake.append("credits", pl.DataFrame({"native": [str(index)]}))
        lake.compact("credits")
        assert first_commit.exists()
    lake.compact("credits")
    lake.append("credits", pl.DataFrame({"native": ["6"]}))
    assert not first_commit.exists()
    assert sorted(pl.read_parquet(lake.list_table_files("credits"))["native"]) == list("0123456")


def test_compact_frees_space_once_no_reader_is_active_and_preserves_history(labelled_lake, monkeypatch):
    monkeypatch.setattr(leases, "WAIT_TIMEOUT_SECONDS", 0)
    initial_labels = get_labels_by_path(labelled_lake)
    model = siftlake.train(labelled_lake, minutes=0).model
    runs = [import_labels(labelled_lake, {index: index + 1}, f"{index}.csv").run for index in range(4)]
    model_rows = query_rows(labelled_lake, "FROM models")
    lake = Lake.open(labelled_lake)
    reader = Snapshot(lake, read_runs(lake))
    assert reader.query_value("SELECT count(*) FROM _labels") == 244
    assert not siftlake.compact(labelled_lake).reclaimed
    assert reader.query_value("SELECT count(DISTINCT sample_id) FROM _labels") == 240
    del reader
    result = siftlake.compact(labelled_lake)
    assert (result.reclaimed, result.bytes_after < result.bytes_before) == (True, True)
    assert set(labelled_lake.glob("tables/labels/*.parquet")) == set(map(Path, lake.list_table_files("labels")))
    assert get_labels_by_path(labelled_lake, as_of=model) == initial_labels
    assert query_rows(labelled_lake, "FROM models") == model_rows
    for run in runs:
        siftlake.undo(labelled_lake, run)
    assert (get_labels_by_path(labelled_lake), siftlake.check(labelled_lake).ok) == (initial_labels, True)
