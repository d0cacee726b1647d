"""The on-disk view cache returns what the views compute, whatever happens to the lake or to the cache."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import siftlake
from siftlake.lake import snapshot as snapshot_module
from siftlake.lake import view_cache, writing
from siftlake.lake.runs import read_runs
from siftlake.lake.snapshot import Snapshot, collect_definitions
from siftlake.lake.store import Lake
from siftlake.lake.view_cache import CACHED_VIEWS
from siftlake.lake.writing import RunOutcome, begin_run
from tests.support.basics import query_rows, query_value
from tests.support.clustered_lake import add_images

LABELS_QUERY = "SELECT sample_id, label FROM _class_labels ORDER BY ALL"


@pytest.fixture(autouse=True)
def _cache_every_lake(monkeypatch):
    monkeypatch.setattr(snapshot_module, "VIEW_CACHE_ROW_COUNT", 0)


def open_snapshot(path, dataset=None, as_of=None):
    lake = Lake.open(path)
    return Snapshot(lake, read_runs(lake, as_of), dataset)


def assert_cache_is_exact(path, names=CACHED_VIEWS, **scope):
    cached, computed = open_snapshot(path, **scope), open_snapshot(path, **scope)
    computed.uses_view_cache = False
    for name in names:
        rows, expected = (snapshot.query_frame(f"FROM {name} ORDER BY ALL") for snapshot in (cached, computed))
        assert (rows.schema, rows.rows()) == (expected.schema, expected.rows()), name


def list_view_files(path, name):
    return set(path.glob(f"cache/views/{name}-*/*.parquet"))


def write_rows(path, **tables):
    with begin_run(Lake.open(path), "test", "images", {}, ()) as run:
        for table, row in tables.items():
            run.write(table, pl.DataFrame([row]))
        return run.finish(RunOutcome()).run


def test_cached_views_read_only_visible_rows():
    for name in CACHED_VIEWS:
        for view, definition in collect_definitions(name).items():
            assert re.findall(r"_stored_\w+", definition) in ([], [f"_stored{view}"])


def test_small_changes_and_their_undos_keep_the_base_file(labelled_lake, tmp_path):
    lake = labelled_lake
    fill, parent, other = siftlake.sql(lake, "SELECT id FROM samples WHERE split = 'train' LIMIT 3")["id"]
    open_snapshot(lake).update_view_cache(["samples", "splits"])
    base_files = list_view_files(lake, "samples") | list_view_files(lake, "_class_labels")
    assert len(base_files) == 2

    first_run = write_rows(
        lake,
        fills={"sample_id": fill, "sources": [parent]},
        meta={"sample_id": other, "patch": '{"site": 1}'},
        issues={"sample_id": other, "kind": "label", "label_set": "default", "status": "open"},
        verdicts={"sample_id": other, "kind": "label", "label_set": "default", "action": "withhold"},
    )
    assert_cache_is_exact(lake, ["samples", "_class_labels"])
    siftlake.annotate(lake, "ann", labels={parent: "new class"})
    skip_run = siftlake.skip(lake, [parent], unusable=True).run
    assert query_value(lake, f"SELECT split FROM samples WHERE id = '{fill}'") == "excluded"
    assert query_value(lake, f"SELECT withheld FROM labels WHERE sample_id = '{fill}'")
    siftlake.undo(lake, skip_run)
    (tmp_path / "images").mkdir()
    add_images(lake, tmp_path / "images", 3, start=240, dataset="images")
    assert_cache_is_exact(lake)
    assert_cache_is_exact(lake, ["samples", "_class_labels"], as_of=first_run)
    assert base_files < list_view_files(lake, "samples") | list_view_files(lake, "_class_labels")
    assert len(list_view_files(lake, "samples")) == 2


def test_a_change_to_every_sample_rebuilds_the_view(labelled_lake):
    assert_cache_is_exact(labelled_lake, ["_class_labels"])
    renaming = {"dataset": "images", "label_set": "default", "label": "ant", "becomes": "bee"}
    run_id = write_rows(labelled_lake, class_maps=renaming)
    assert query_value(labelled_lake, "SELECT count(*) FROM labels WHERE label = 'bee'") == 160
    siftlake.undo(labelled_lake, run_id)
    assert query_value(labelled_lake, "SELECT count(*) FROM labels WHERE label = 'bee'") == 80
    assert len(list_view_files(labelled_lake, "_class_labels")) == 1


def test_a_large_write_rebuilds_the_cache_itself(lake, photos, monkeypatch):
    monkeypatch.setattr(writing, "LARGE_WRITE_ROW_COUNT", 5)
    siftlake.ingest(lake, photos)
    files = list_view_files(lake, "samples")
    assert query_value(lake, "SELECT count(*) FROM samples") == 12
    assert list_view_files(lake, "samples") == files != set()


def test_data_sets_have_their_own_rows(small_lake, photos):
    assert query_value(small_lake, "SELECT count(*) FROM samples", dataset="photos") == 12
    siftlake.ingest(small_lake, photos / "red", dataset="red")
    counts = [query_value(small_lake, "SELECT count(*) FROM samples", dataset=name) for name in ("photos", "red", None)]
    assert counts == [12, 4, 16]


def test_unfinished_runs_and_dry_runs_are_not_saved(labelled_lake):
    expected = query_rows(labelled_lake, LABELS_QUERY)
    files = list_view_files(labelled_lake, "_class_labels")
    row = {"sample_id": expected[0][0], "label_set": "default", "label": "other", "source": "review"}
    for lake in (Lake.open(labelled_lake), Lake.open(labelled_lake).for_dry_run()):
        with begin_run(lake, "test", "images", {}, ()) as run:
            run.write("labels", pl.DataFrame([row]))
            assert run.get_snapshot().query_frame(LABELS_QUERY).row(0) == (row["sample_id"], "other")
    assert query_rows(labelled_lake, LABELS_QUERY) == expected
    assert list_view_files(labelled_lake, "_class_labels") == files


def test_an_open_snapshot_keeps_its_files_while_others_replace_them(labelled_lake, monkeypatch):
    monkeypatch.setattr(view_cache, "MAX_DELTA_ROW_COUNT", 0)
    snapshot = open_snapshot(labelled_lake)
    expected = snapshot.query_frame(LABELS_QUERY)

    def relabel_sample(sample_id):
        write_rows(
            labelled_lake, labels={"sample_id": sample_id, "label_set": "default", "label": "x", "source": "review"}
        )
        return dict(query_rows(labelled_lake, LABELS_QUERY))[sample_id]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(relabel_sample, expected["sample_id"][:3])) == ["x"] * 3
    assert snapshot.query_frame(LABELS_QUERY).equals(expected)


@pytest.mark.parametrize("fault", ["zeroed file", "deleted file", "truncated manifest", "restored tables", "no space"])
def test_a_faulty_cache_does_not_change_results(labelled_lake, tmp_path, fault):
    lake = labelled_lake
    expected = query_rows(lake, LABELS_QUERY)
    (path,) = list_view_files(lake, "_class_labels")
    if fault == "zeroed file":
        path.write_bytes(path.read_bytes()[:100] + bytes(64) + path.read_bytes()[164:])
    elif fault == "deleted file":
        path.unlink()
    elif fault == "truncated manifest":
        path.with_name("manifest.json").write_text('{"signature": ')
    elif fault == "restored tables":
        shutil.copytree(lake / "tables", tmp_path / "backup")
        siftlake.annotate(lake, "ann", labels={expected[0][0]: "other"})
        assert query_rows(lake, LABELS_QUERY) != expected
        shutil.rmtree(lake / "tables")
        shutil.copytree(tmp_path / "backup", lake / "tables")
    else:
        shutil.rmtree(lake / "cache")
        (lake / "cache").touch()  # no directory can be created in it, even by root
    assert query_rows(lake, LABELS_QUERY) == expected


def test_a_moved_lake_has_its_own_uris(lake, photos, tmp_path):
    siftlake.ingest(lake, photos, copy=True)
    assert query_value(lake, "SELECT min(uri) FROM samples").startswith(str(lake))
    moved = lake.rename(tmp_path / "moved")
    assert query_value(moved, "SELECT min(uri) FROM samples").startswith(str(moved))


def test_a_cache_from_before_a_deletion_is_not_used(small_lake, tmp_path):
    assert query_value(small_lake, "SELECT count(*) FROM samples") == 12
    shutil.copytree(small_lake / "cache", tmp_path / "cache")
    siftlake.delete(small_lake, where="path LIKE 'red/%'", yes=True)
    shutil.copytree(tmp_path / "cache", small_lake / "cache", dirs_exist_ok=True)
    assert query_value(small_lake, "SELECT count(*) FROM samples") == 8


def test_the_file_of_a_killed_writer_is_ignored_and_later_deleted(small_lake, photos):
    assert query_value(small_lake, "SELECT count(*) FROM samples") == 12
    (path,) = list_view_files(small_lake, "samples")
    partial_path = path.with_stem("0" * 32)
    partial_path.write_bytes(path.read_bytes()[:100])
    siftlake.skip(small_lake, ["red/000.png"], unusable=True)
    assert query_value(small_lake, "SELECT count(*) FROM samples WHERE split = 'excluded'") == 1
    assert not partial_path.exists()
