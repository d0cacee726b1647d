"""After `delete`, no file of the lake holds the samples' data, and everything else is as it was."""

import shutil
import tarfile
from pathlib import Path

import polars as pl
import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.cli.summaries import format_summary
from siftlake.lake import deletion_journal
from siftlake.lake.deletion_rules import ENTRY_RULES, TABLE_RULES
from siftlake.lake.schema import FORMAT_VERSION, TABLES
from siftlake.lake.store import Lake, get_content_path
from siftlake.lake.writing import RunOutcome, begin_run
from siftlake.media.measurements import measure_image
from siftlake.pipelines.datasets.write_buffer import WriteBuffer
from tests.support.annotations import create_striped_mask
from tests.support.basics import (
    create_image,
    encode_image,
    query_rows,
    query_value,
    read_all_files,
    write_file,
)
from tests.support.private_lake import (
    CONDITION,
    PRIVATE_CLASS,
    PRIVATE_PATHS,
    PRIVATE_WORDS,
    collect_markers,
    find_markers,
)
from tests.support.videos import write_video

PUBLIC_STATE = """
    SELECT s.id, path, content_hash, split, meta, l.label, vector, b.label, b.x1 FROM samples s
    LEFT JOIN labels l ON l.sample_id = s.id LEFT JOIN embeddings e ON e.sample_id = s.id
    LEFT JOIN boxes b ON b.sample_id = s.id WHERE path LIKE 'public/%' ORDER BY ALL"""
CLASS_IDS = "SELECT label_set, task, class_id, label FROM classes ORDER BY ALL"


def get_sample_id(lake, path):
    return query_value(lake, f"SELECT id FROM samples WHERE path = '{path}'")


def add_generated_sample(lake, source_id, seed):
    """Store an image as `fill` does, and return its id and its bytes."""
    data, sample_id, content_hash = encode_image(create_image(seed)), f"s{seed:019}", f"{seed:064}"
    with begin_run(Lake.open(lake), "fill", "images", {"label_set": "default"}, ()) as run:
        path = run.lake.store_content(get_content_path("originals", content_hash, ".png"), data)
        run.write("fills", pl.DataFrame({"sample_id": [sample_id], "label": "bee", "sources": [[source_id]]}))
        run.write("fill_verdicts", pl.DataFrame({"sample_id": [sample_id], "status": "unused"}))
        buffer = WriteBuffer(run, None, synthetic=True)
        buffer.add("locations", {"sample_id": sample_id, "path": f"fills/{seed}.png", "copy": path, "gone": False})
        buffer.add_sample(measure_image(data), id=sample_id, content_hash=content_hash)
        buffer.commit()
        run.finish(RunOutcome())
    return sample_id, data


def test_no_file_holds_the_samples_and_the_others_are_unchanged(private_lake, private_root):
    lake = private_lake
    front_id = get_sample_id(lake, PRIVATE_PATHS[0])
    mask = create_striped_mask(0, 1, 0, 1)
    siftlake.annotate(lake, "ann", masks={front_id: (mask, ["background", "scar_zq"])}, label_set="masks")
    siftlake.undo(lake, siftlake.annotate(lake, "ann", labels={front_id: "quartz rash"}).run)
    siftlake.split(lake, by="person", val=0.2, test=0.2)
    siftlake.subset(lake, "save", "without her", where="(meta->>'person') NOT ILIKE '%quartz%'")
    siftlake.subset(lake, "save", "Quartz", where="(meta->>'record')::INT = 904417238", frozen=True)
    siftlake.label(lake, pl.DataFrame({"file": PRIVATE_PATHS, "split": "train"}))
    model = siftlake.train(lake, task="classify", minutes=0).run
    siftlake.predict(lake)
    siftlake.evaluate(lake)
    siftlake.search(lake, image=front_id)
    siftlake.select(lake, 1, where="path LIKE 'quartz/%'")
    siftlake.report(lake)
    siftlake.compact(lake)
    generated_id, generated_image = add_generated_sample(lake, front_id, 500)
    _, second_generation_image = add_generated_sample(lake, generated_id, 501)
    _, unrelated_image = add_generated_sample(lake, get_sample_id(lake, "public/000.png"), 502)
    markers = collect_markers(lake) | {"generated": generated_image, "generated twice": second_generation_image}
    for leftover in ("cache/fits/0/images.npy", "originals/00/.0.part", ".spill-0/0.tmp", "tables/meta/0.parquet#1"):
        write_file(lake / leftover, generated_image)
    found_before = find_markers(lake, markers)
    assert {name for _, name in found_before} == {*markers, *PRIVATE_WORDS}
    assert {file.split("/")[0] for file, _ in found_before} >= {"tables", "originals", "masks", "cache", "batches"}
    state, class_ids, tables = query_rows(lake, PUBLIC_STATE), query_rows(lake, CLASS_IDS), read_all_files(lake)

    preview = siftlake.delete(lake, where=CONDITION)
    assert (preview.deleted, preview.run, preview.samples, preview.generated) == (False, None, 4, 2)
    assert preview.paths[:2] == PRIVATE_PATHS
    assert preview.classes == [PRIVATE_CLASS, "quartz rash", "scar_zq"]
    assert [(entry.id, entry.images, entry.deleted) for entry in preview.models] == [(model, 1, False)]
    assert all(text in format_summary("delete", preview, {"lake": None}) for text in (model, "--yes", PRIVATE_PATHS[0]))
    assert read_all_files(lake) == tables

    result = siftlake.delete(lake, where=CONDITION, yes=True)
    assert (result.deleted, result.ok, result.rows, result.models) == (True, True, preview.rows, preview.models)
    assert find_markers(lake, markers) == set()
    assert find_markers(lake, {"unrelated": unrelated_image}, ())
    assert {entry.name for entry in lake.iterdir()} <= set(ENTRY_RULES)
    assert all((private_root / "images" / path).exists() for path in PRIVATE_PATHS)
    assert query_rows(lake, PUBLIC_STATE) == state
    for before, after in zip(class_ids, query_rows(lake, CLASS_IDS), strict=True):
        assert after == before or (before[3] in preview.classes and after[:3] == before[:3])
    assert query_value(lake, "SELECT count(*) FROM subset('without her')") == 30
    assert query_value(lake, "SELECT count(*) FROM samples", as_of=model) == 30
    assert siftlake.evaluate(lake, model=model)
    siftlake.compact(lake)
    assert siftlake.check(lake).ok
    with pytest.raises(SiftlakeError, match="permanent"):
        siftlake.undo(lake, result.run)


def test_every_declared_column_is_cleared(private_lake):
    """Each table gets a row of the deleted sample, and a row of another one that quotes its path and its class."""
    lake = private_lake
    deleted_id, other_id = (get_sample_id(lake, path) for path in (PRIVATE_PATHS[0], "public/001.png"))
    markers = collect_markers(lake)

    def build_value(table, column, text):
        name, _, field_name = column.partition(".")
        return {name: [{field_name: text} if field_name else text] if TABLES[table][name] == pl.List else text}

    with begin_run(Lake.open(lake), "label", "images", {}, ()) as run:
        for table, rule in TABLE_RULES.items():
            if rule.outlives_dataset or rule.identifiers or rule.hashes:  # the fixture has real rows for those
                continue
            texts = dict.fromkeys(rule.classes, PRIVATE_CLASS) | dict.fromkeys(
                rule.free_text, f"see {PRIVATE_PATHS[0]}"
            )
            texts |= dict.fromkeys(rule.conditions, CONDITION)
            for owner_id in (deleted_id, other_id):
                columns = texts | dict.fromkeys(rule.owners, owner_id)
                if rule.shared_key:
                    columns[rule.shared_key] = markers[f"hash of {deleted_id}"].decode()
                row = {name: value for item in columns.items() for name, value in build_value(table, *item).items()}
                run.write(table, pl.DataFrame([row], TABLES[table]) if row else pl.DataFrame())
        run.finish(RunOutcome())
    siftlake.delete(lake, where=f"id = '{deleted_id}' OR path = '{PRIVATE_PATHS[1]}'", yes=True)
    assert find_markers(lake, markers) == set()
    assert siftlake.check(lake).ok


def test_sheets_keep_other_answers_and_a_slow_reader_is_reported(private_lake, monkeypatch):
    deleted_id, other_id = (get_sample_id(private_lake, path) for path in (PRIVATE_PATHS[0], "public/001.png"))
    header, retained_row = (
        b"\xef\xbb\xbfsample_id;path;label\r\n",
        f"{other_id};public/001.png;caf\xe9\r\n".encode("latin-1"),
    )
    sheet = write_file(
        private_lake / "batches/a.csv", header + f'{deleted_id};"two\nquartz";\r\n'.encode() + retained_row
    )
    utf16_sheet = write_file(private_lake / "batches/b.csv", f"{other_id}\n{deleted_id}\n".encode("utf-16"))
    monkeypatch.setattr(deletion_journal, "READER_TIMEOUT_SECONDS", 0.1)
    with Lake.open(private_lake).acquire_lease():
        result = siftlake.delete(private_lake, where=CONDITION, keep_classes=True, yes=True)
    assert (result.deleted, result.ok) == (True, False)
    assert "still reading" in result.warnings[0]
    assert (sheet.read_bytes(), utf16_sheet.exists()) == (header + retained_row, False)
    assert result.classes == []
    assert query_value(private_lake, f"SELECT class_id FROM classes WHERE label = '{PRIVATE_CLASS}'") == 0


def test_pruned_and_undone_samples_are_found(lake, tmp_path):
    source = tmp_path / "images"
    for seed, name in enumerate(("a.png", "b.png", "quartz-1.png")):
        write_file(source / name, create_image(seed))
    write_file(source / "quartz-broken.png", "no image")
    siftlake.ingest(lake, source, copy=True)
    markers = collect_markers(lake, "path LIKE 'quartz%'")
    (source / "quartz-1.png").unlink()
    (source / "b.png").unlink()
    siftlake.ingest(lake, source, prune=True)
    write_file(source / "quartz-2.png", create_image(9))
    undone_run = siftlake.ingest(lake, source, copy=True).run
    markers |= collect_markers(lake, "path LIKE 'quartz%'")
    undo_run = siftlake.undo(lake, undone_run).run
    result = siftlake.delete(lake, where="path LIKE 'quartz%'", yes=True)
    assert (result.samples, result.hidden) == (2, 2)
    assert find_markers(lake, markers) == set()
    siftlake.undo(lake, undo_run)
    assert query_rows(lake, "SELECT path FROM samples") == [("a.png",)]
    assert len(list((lake / "originals").rglob("*.png"))) == 2  # the pruned b.png can still be restored
    assert siftlake.check(lake).ok


def test_deleting_a_dataset_keeps_what_another_one_shares_or_uses(private_lake, private_root, tmp_path):
    lake = private_lake
    unused_model = siftlake.train(lake, task="classify", minutes=0, where="path NOT LIKE '%5.png'").run
    used_model = siftlake.train(lake, task="classify", minutes=0, where="path LIKE 'public/%'", force=True).run
    markers = collect_markers(lake, "path NOT LIKE 'public/00%'")
    for path in (private_root / "images/public").glob("00*"):
        write_file(tmp_path / "other" / "public" / path.name, path.read_bytes())
    siftlake.ingest(lake, tmp_path / "other", copy=True, labels="none")
    siftlake.embed(lake, dataset="other", encoder=private_root / "vectors.npz")
    siftlake.predict(lake, dataset="other", model=used_model)
    query = "SELECT sample_id, vector, label FROM embeddings JOIN all_predictions USING (sample_id) ORDER BY 1"
    state = query_rows(lake, query, dataset="other")
    with pytest.raises(SiftlakeError, match="several data sets"):
        siftlake.delete(lake, where="true", yes=True)

    result = siftlake.delete(lake, dataset="images", yes=True)
    assert (result.samples, result.duplicates) == (32, {"other": 10})
    assert {entry.id: entry.deleted for entry in result.models} == {unused_model: True, used_model: False}
    assert find_markers(lake, markers, (*PRIVATE_WORDS, '"images"', "/images", "labels.csv")) == set()
    assert len(state) == 10
    assert query_rows(lake, query) == state
    assert siftlake.check(lake).ok
    assert siftlake.predict(lake, model=used_model).classes == ["bee", "cow"]
    with pytest.raises(SiftlakeError, match="--restore-deleted"):
        siftlake.ingest(lake, private_root / "images/quartz")
    assert siftlake.delete(lake, dataset="other", yes=True).samples == 10
    assert {run.verb for run in siftlake.history(lake).runs} == {"delete"}
    assert not [path for path in (lake / "originals").rglob("*") if path.is_file()]


def test_ingest_skips_deleted_files_until_they_are_restored(lake, tmp_path):
    source = tmp_path / "images"
    for seed, name in ((0, "a.png"), (1, "quartz.png"), (0, "qz_side.png")):
        write_file(source / name, create_image(seed))

    def ingest_source(**options):
        location = shutil.make_archive(source, "zip", source)
        return siftlake.ingest(lake, location, copy=True, labels=tmp_path / "t.csv", **options)

    write_file(tmp_path / "t.csv", "file,label\na.png,x\nquartz.png,x\n")
    ingest_source()
    markers = collect_markers(lake, "path = 'quartz.png'")
    assert siftlake.delete(lake, where="path LIKE 'q%'", yes=True).duplicates == {"images": 1}
    write_file(source / "resaved.png", encode_image(create_image(1), compress_level=0))
    write_file(source / "new.png", create_image(2))
    result = ingest_source()
    assert (result.added, result.deleted, result.already_there) == (1, 3, 1)
    assert "`delete` removed them: 3" in format_summary("ingest", result, {"lake": None})
    assert find_markers(lake, markers) == set()
    assert len(list((lake / "originals").rglob("*.png"))) == 2
    assert siftlake.check(lake).ok
    (source / "resaved.png").unlink()
    restoration = ingest_source(restore_deleted=True)
    assert (restoration.added, ingest_source().deleted) == (2, 0)


def test_a_video_loses_its_copy_with_a_frame_and_its_record_with_all(lake, tmp_path):
    source = tmp_path / "videos"
    files = {
        name: write_video(source / name, count).read_bytes() for name, count in (("a.mp4", 30), ("quartz.mp4", 20))
    }
    siftlake.ingest(lake, source, copy=True, fps=1)
    condition = "(video = 'quartz.mp4' OR frame = 20)"
    deleted_frame = {"frame": Path(query_value(lake, "SELECT uri FROM samples WHERE frame = 20")).read_bytes()}
    result = siftlake.delete(lake, where=condition, yes=True)
    assert (result.samples, result.videos, result.video_copies) == (3, 1, 1)
    assert siftlake.ingest(lake, source, copy=True, fps=2).deleted == 2
    assert find_markers(lake, files | deleted_frame) == set()
    frames_query = "SELECT list(frame ORDER BY frame) FROM samples WHERE video = 'a.mp4'"
    assert list(query_value(lake, frames_query)) == [0, 5, 10, 15, 25]
    assert siftlake.check(lake).ok
    assert siftlake.ingest(lake, source, restore_deleted=True).added == 5


@pytest.mark.long
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION))
def test_a_released_lake_is_purged(lake, tmp_path, version):
    with tarfile.open(Path(__file__).parents[2] / "lake/released" / f"format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    condition = "path = 'green/000.png'"
    markers = collect_markers(lake, condition)
    query = f"SELECT id, split, label FROM samples LEFT JOIN labels ON id = sample_id WHERE NOT {condition} ORDER BY 1"
    state, class_ids = query_rows(lake, query), query_rows(lake, CLASS_IDS)
    siftlake.delete(lake, where=condition, keep_classes=True, yes=True)
    assert find_markers(lake, markers, ["green/000.png"]) == set()
    assert (query_rows(lake, query), query_rows(lake, CLASS_IDS)) == (state, class_ids)
    assert siftlake.check(lake).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass --where"),
        ({"dataset": "images", "where": ""}, "Bad SQL"),
        ({"dataset": "images", "subset": "unknown"}, "no subset"),
        ({"dataset": "imags"}, "no data set"),
        ({"where": "path = 'nothing'"}, "No sample"),
    ],
)
def test_a_mistake_deletes_nothing(private_lake, options, message):
    tables = read_all_files(private_lake)
    with pytest.raises(SiftlakeError, match=message):
        siftlake.delete(private_lake, yes=True, **options)
    assert read_all_files(private_lake) == tables
