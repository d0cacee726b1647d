import siftlake
from tests.support.basics import create_image, get_labels_by_path, query_rows, query_value, write_file


def write_table(lake, name, *lines, header="file,label"):
    return write_file(lake.parent / name, "\n".join([header, *lines]))


def test_partial_table_changes_only_its_samples_and_is_idempotent(lake, photos):
    siftlake.ingest(lake, photos, labels="folders")
    fixes = write_table(lake, "fix.csv", "red/000.png,Blue ", "red/001.png,", "nowhere.png,red", "002.png,red")
    counts = siftlake.label(lake, fixes).labels
    assert (counts.added, counts.blank, counts.skipped) == (1, 1, 2)
    assert [get_labels_by_path(lake)[f"red/00{n}.png"] for n in range(3)] == ["blue", "red", "red"]
    assert siftlake.label(lake, fixes).run is None
    assert siftlake.label(lake, fixes.rename(fixes.with_name("copy.csv"))).run is None
    assert query_value(lake, "SELECT count(*) FROM label_history") == 13


def test_spellings_of_one_class_are_merged_and_unusual_names_are_preserved(small_lake):
    names = ["cat", "Cat ", "cat", "007", "7", "NA", "=1+1", "a'b"]
    paths = [f"{colour}/00{n}.png" for colour in ("red", "blue") for n in range(4)]
    result = siftlake.label(
        small_lake, write_table(small_lake, "t.csv", *map(",".join, zip(paths, names, strict=True)))
    )
    assert result.labels.classes == ["007", "7", "=1+1", "NA", "a'b", "cat"]


def test_old_sources_never_override_a_later_correction(lake, photos):
    siftlake.ingest(lake, photos, labels="folders")
    siftlake.label(lake, write_table(lake, "nightly.csv", "red/000.png,cat"))
    siftlake.label(lake, write_table(lake, "fix.csv", "red/000.png,dog"))
    siftlake.ingest(lake, photos, labels="folders")
    counts = siftlake.label(lake, write_table(lake, "nightly.csv", "red/000.png,cat", "red/001.png,cat")).labels
    assert (counts.added, counts.outranked) == (1, 1)
    assert get_labels_by_path(lake)["red/000.png"] == "dog"


def test_edited_table_is_applied_and_a_backup_of_its_old_version_is_not(small_lake):
    for name, label, site in (("t.csv", "cat", "a"), ("t.csv", "dog", "b"), ("backup.csv", "cat", "a")):
        siftlake.label(
            small_lake, write_table(small_lake, name, f"red/000.png,{label},{site}", header="file,label,site")
        )
    assert query_rows(small_lake, "SELECT label, meta->>'site' FROM labels JOIN samples ON id = sample_id") == [
        ("dog", "b")
    ]


def test_same_table_labels_samples_that_are_added_later(small_lake, photos):
    labels = write_table(small_lake, "t.csv", "red/000.png,cat", "late.png,dog")
    siftlake.label(small_lake, labels)
    write_file(photos / "late.png", create_image(99))
    assert siftlake.ingest(small_lake, photos, labels=labels).labels.added == 1
    assert get_labels_by_path(small_lake) == {"red/000.png": "cat", "late.png": "dog"}


def test_other_columns_become_metadata_and_a_split_column_is_applied(small_lake):
    first = write_table(
        small_lake, "a.csv", "red/000.png,cat,north,TEST", "red/001.png,,it's,", header="file,kind,site,split"
    )
    siftlake.label(small_lake, first, column="kind")
    siftlake.label(small_lake, write_table(small_lake, "b.csv", "red/000.png,cat,007", header="file,label,camera"))
    query = "SELECT meta->>'site', meta->>'camera', split FROM samples WHERE meta <> '{}' ORDER BY path"
    assert query_rows(small_lake, query) == [("north", "007", "test"), ("it's", None, None)]


def test_annotators_and_label_sets_are_stored_separately(small_lake):
    votes = write_table(small_lake, "t.csv", "red/000.png,cat,dog,cat", header="file,ann,bo,cy")
    for name in ("ann", "cy", "bo"):
        siftlake.label(small_lake, votes, column=name, annotator=name)
    siftlake.label(small_lake, votes, column="bo", label_set="other")
    assert query_rows(small_lake, "SELECT label_set, label, source FROM labels ORDER BY 1") == [
        ("default", "cat", "person"),
        ("other", "dog", "import"),
    ]
