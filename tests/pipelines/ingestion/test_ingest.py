import os
import shutil

import pytest

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import (
    create_class_directories,
    create_image,
    encode_image,
    get_labels_by_path,
    query_rows,
    query_value,
    read_all_files,
    write_file,
)


def get_ids_by_path(lake):
    return dict(query_rows(lake, "SELECT path, id FROM samples"))


def test_subdirectories_are_labels_only_on_request(small_lake, photos):
    assert len(set(get_ids_by_path(small_lake).values())) == 12
    assert get_labels_by_path(small_lake) == {}
    result = siftlake.ingest(small_lake, photos, labels="folders")
    assert (result.added, result.labels.added, result.labels.classes) == (0, 12, ["blue", "green", "red"])


def test_repeated_ingest_adds_nothing_and_records_no_run(lake, photos):
    siftlake.ingest(lake, photos, labels="folders")
    before = read_all_files(lake)
    repeated = siftlake.ingest(lake, photos, labels="folders")
    assert (repeated.run, repeated.added, repeated.already_there) == (None, 0, 12)
    assert read_all_files(lake) == before


def test_moved_and_renamed_directory_is_recognised(small_lake, photos, tmp_path):
    before = get_ids_by_path(small_lake)
    moved = photos.rename(tmp_path / "archive")
    assert len(siftlake.check(small_lake).faults) == 12
    result = siftlake.ingest(small_lake, moved)
    assert (result.dataset, result.added, result.moved) == ("photos", 0, 12)
    assert get_ids_by_path(small_lake) == before
    assert siftlake.check(small_lake).ok


def test_copy_of_the_directory_does_not_relocate_samples(small_lake, photos, tmp_path):
    assert siftlake.ingest(small_lake, shutil.copytree(photos, tmp_path / "usb"), dataset="photos").added == 0
    shutil.rmtree(tmp_path / "usb")
    assert siftlake.check(small_lake).ok


def test_subdirectory_then_its_parent_give_one_sample_per_file(lake, photos):
    siftlake.ingest(lake, photos / "red", dataset="all")
    assert siftlake.ingest(lake, photos, dataset="all", labels="folders").added == 8
    assert sorted(get_labels_by_path(lake).values()) == sorted(["red", "green", "blue"] * 4)


def test_file_moved_to_another_class_directory_is_relabelled(lake, photos):
    siftlake.ingest(lake, photos, labels="folders")
    sample = get_ids_by_path(lake)["red/000.png"]
    (photos / "red/000.png").rename(photos / "blue/was red.png")
    assert siftlake.ingest(lake, photos, labels="folders").added == 0
    assert (get_ids_by_path(lake)["blue/was red.png"], get_labels_by_path(lake)["blue/was red.png"]) == (sample, "blue")


def test_labels_follow_content_when_two_files_swap_names(small_lake, photos, tmp_path):
    siftlake.label(small_lake, write_file(tmp_path / "t.csv", "file,label\nred/000.png,cat\nred/001.png,dog\n"))
    first, second = photos / "red/000.png", photos / "red/001.png"
    first_bytes = first.read_bytes()
    write_file(first, second.read_bytes())
    write_file(second, first_bytes)
    result = siftlake.ingest(small_lake, photos)
    assert (result.added, result.overwritten) == (0, 0)
    assert get_labels_by_path(small_lake) == {"red/000.png": "dog", "red/001.png": "cat"}


def test_edited_file_is_a_new_sample_without_the_old_label(lake, tmp_path):
    file = write_file(tmp_path / "photos/a.bmp", encode_image(create_image(1), "BMP"))
    siftlake.ingest(lake, file.parent, labels=write_file(tmp_path / "t.csv", "file,label\na.bmp,cat\n"))
    old_id, stat = get_ids_by_path(lake)["a.bmp"], file.stat()
    write_file(file, encode_image(create_image(2), "BMP"))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert [fault.problem for fault in siftlake.check(lake).faults] == ["changed since it was ingested"]
    result = siftlake.ingest(lake, file.parent)
    assert (result.added, result.overwritten) == (1, 1)
    assert get_labels_by_path(lake) == {}
    assert query_rows(lake, "SELECT sample_id, label FROM label_history") == [(old_id, "cat")]
    write_file(file, encode_image(create_image(1), "BMP"))
    siftlake.ingest(lake, file.parent)
    assert (get_ids_by_path(lake), get_labels_by_path(lake)) == ({"a.bmp": old_id}, {"a.bmp": "cat"})


def test_deleted_file_is_removed_only_by_prune_and_restored_with_its_label(lake, photos):
    siftlake.ingest(lake, photos, labels="folders")
    original_bytes = (photos / "red/000.png").read_bytes()
    (photos / "red/000.png").unlink()
    assert (siftlake.ingest(lake, photos).missing, len(get_ids_by_path(lake))) == (1, 12)
    siftlake.ingest(lake, photos, prune=True)
    assert len(get_ids_by_path(lake)) == 11
    assert siftlake.check(lake).ok
    write_file(photos / "red/000.png", original_bytes)
    siftlake.ingest(lake, photos)
    assert get_labels_by_path(lake)["red/000.png"] == "red"


def test_invalid_files_are_rejected_individually_until_fixed(lake, photos):
    write_file(photos / "cut.png", encode_image(create_image(7))[:300])
    write_file(photos / "empty.jpg", b"")
    write_file(photos / os.fsdecode(b"caf\xe9.png"), create_image(8))
    write_file(
        photos / "pages.tif", encode_image(create_image(9), "TIFF", save_all=True, append_images=[create_image(10)] * 2)
    )
    result = siftlake.ingest(lake, photos)
    assert (result.added, result.rejected, result.pages_left_out) == (13, 3, 2)
    assert query_value(lake, "SELECT reason FROM rejects WHERE uri LIKE '%empty.jpg'") == "empty file"
    assert siftlake.ingest(lake, photos).run is None
    write_file(photos / "cut.png", create_image(7))
    (photos / "empty.jpg").unlink()
    assert siftlake.ingest(lake, photos).added == 1
    assert query_value(lake, "SELECT count(*) FROM rejects") == 1


def test_special_characters_in_names_and_a_lake_inside_the_source(tmp_path):
    names = ['a\'b/"q" 50%.png', "=1+1/[x] *.JPG", "猫/é%20.png", "<b>/a;b.png"]
    for seed, name in enumerate(names):
        write_file(tmp_path / name, create_image(seed))
    for added in (4, 0):
        assert siftlake.ingest(tmp_path / "lake", tmp_path, labels="folders", dataset="it's", copy=True).added == added
    assert get_labels_by_path(tmp_path / "lake", dataset="it's") == {name: name.split("/")[0] for name in names}


def test_split_directories_declare_splits(lake, tmp_path):
    create_class_directories(tmp_path / "set/train", 2)
    create_class_directories(tmp_path / "set/valid", 1, start=2)
    siftlake.ingest(lake, tmp_path / "set", labels="folders", domain="toys")
    query = (
        "SELECT split, domain, count(*), count(DISTINCT label) FROM samples JOIN labels ON id = sample_id GROUP BY ALL"
    )
    assert sorted(query_rows(lake, query)) == [("train", "toys", 6, 3), ("val", "toys", 3, 3)]


def test_lake_holds_several_datasets(small_lake, tmp_path):
    siftlake.ingest(small_lake, create_class_directories(tmp_path / "other", 1, start=9))
    assert query_value(small_lake, "SELECT count(*) FROM samples", dataset="other") == 3
    with pytest.raises(SiftlakeError, match="one of 'other', 'photos'"):
        siftlake.audit(small_lake)
    with pytest.raises(SiftlakeError, match="no data set 'x'"):
        siftlake.audit(small_lake, dataset="x")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("nowhere", {}, "does not exist"),
        ("empty", {}, "No images"),
        ("junk", {}, "not an image"),
        ("photos", {"fps": 0}, "above 0"),
        ("photos", {"labels": "missing.json"}, "no file or directory"),
        ("photos/red", {"labels": "folders"}, "subdirectory for each class"),
        ("photos", {"labels": "missing.csv"}, "no label table"),
        ("photos", {"column": "kind"}, "--labels FILE"),
    ],
)
def test_invalid_input_creates_no_lake(lake, photos, tmp_path, source, options, message):
    (tmp_path / "empty").mkdir()
    write_file(tmp_path / "junk/a.jpg", "text")
    with pytest.raises(SiftlakeError, match=message):
        siftlake.ingest(lake, tmp_path / source, **options)
    assert not [*lake.glob("*.json"), *lake.glob("tables")]
