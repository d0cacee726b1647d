"""Class names that differ only in case or notation: which are merged, and which stay distinct."""

from collections import Counter

import polars as pl
import pytest

import siftlake
from siftlake.formats.annotations.schema import ImageAnnotation
from siftlake.formats.export_formats import FORMATS, assign_export_paths
from siftlake.formats.paths.directory_layout import infer_directory_layout
from siftlake.formats.tables.class_spelling import SpellingMerge, resolve_spellings
from tests.support.annotations import get_boxes, write_coco_file, write_images
from tests.support.basics import get_labels_by_path, query_rows, run_cli, write_file

PATHS = [f"{colour}/00{number}.png" for colour in ("red", "green", "blue") for number in range(4)]


def write_table(directory, labels, name="labels.csv"):
    return write_file(directory / name, "\n".join(["file,label", *map(",".join, zip(PATHS, labels, strict=False))]))


@pytest.mark.parametrize(
    ("counts", "known", "expected"),
    [
        ({"cat": 1, "Cat ": 1}, [], {"cat": 2}),
        ({"cat": 100, "Cat": 6, "CAT": 2, "\uff43at": 1}, [], {"cat": 109}),
        ({"cat": 100, "Cat": 1}, ["Cat"], {"Cat": 101}),
        ({"Golden Retriever": 30}, ["golden retriever"], {"golden retriever": 30}),
        ({"OK": 30, "NG": 30}, ["ok", "ng"], {"ok": 30, "ng": 30}),
        ({"a": 20, "A": 1}, [], {"a": 21}),
        ({"mW": 1, "MW": 1, "m2": 1, "m²": 1}, [], {"mW": 1, "MW": 1, "m2": 1, "m²": 1}),
        ({"mW": 50, "MW": 3}, [], {"mW": 50, "MW": 3}),
        ({"5 mW laser": 1}, ["5 MW laser"], {"5 mW laser": 1}),
        ({"Polish": 3, "polish": 3}, [], {"Polish": 3, "polish": 3}),
        ({"Polish": 9, "polish": 9}, ["POLISH"], {"POLISH": 9, "Polish": 9}),
        ({"Polish": 1, "polish": 90}, ["Polish", "polish"], {"Polish": 1, "polish": 90}),
        ({"POLISH": 1}, ["Polish", "polish"], {"POLISH": 1}),
    ],
)
def test_spellings_are_resolved_by_frequency(counts, known, expected):
    labels = pl.Series(list(Counter(counts).elements()))
    resolved, report = resolve_spellings(labels, labels.clear(len(labels)), {name: name for name in known})
    assert Counter(resolved) == expected
    assert sum(merge.label_count for merge in report.merged) == (resolved != labels).sum()


def test_annotators_with_different_capitalisation_use_one_class():
    resolved, _ = resolve_spellings(pl.Series(["Cat", "cat"] * 9), pl.Series(["ann", "bo"] * 9), {})
    assert set(resolved) == {"cat"}


def test_table_keeps_consistent_spellings_distinct_and_reports_merges(small_lake, tmp_path):
    labels = ["mW", "MW", "m2", "m²"] * 2 + ["cat", "cat", "cat", "Cat "]
    output = run_cli("label", write_table(tmp_path, labels), "--lake", small_lake).stdout
    assert get_labels_by_path(small_lake) == dict(zip(PATHS, [*labels[:-1], "cat"], strict=True))
    assert "'Cat' into 'cat' (1 label)" in output
    assert "'MW', 'mW'" in output


def test_rows_that_give_one_sample_two_distinct_spellings_conflict(small_lake, tmp_path):
    table = write_file(
        tmp_path / "labels.csv", "file,label\nred/000.png,mW\nred/000.png,MW\nred/001.png,mW\nred/002.png,MW"
    )
    assert siftlake.label(small_lake, table).labels.skipped == 2


def test_sibling_directories_stay_distinct_through_later_commands(lake, tmp_path):
    expected = {f"{name}/{index}.png": name for index, name in enumerate(["A", "a", "Cat", "cat", "m2", "m²"])}
    siftlake.ingest(lake, write_images(tmp_path / "letters", *expected), labels="folders")
    assert get_labels_by_path(lake) == expected
    siftlake.label(lake, write_file(tmp_path / "fix.csv", "file,label\nA/0.png,a\na/1.png,A"))
    siftlake.annotate(lake, "ann", labels={"Cat/2.png": "cat", "cat/3.png": "Cat", "m2/4.png": "M2"})
    expected |= {"A/0.png": "a", "a/1.png": "A", "Cat/2.png": "cat", "cat/3.png": "Cat", "m2/4.png": "M2"}
    assert get_labels_by_path(lake) == expected
    assert siftlake.export(lake, tmp_path / "one", format="csv", where="label = 'a'").samples == 1
    for format_name, labels in {"folders": "folders", "cvat": None, "label-studio": None, "parquet": None}.items():
        siftlake.export(lake, exported := tmp_path / format_name, format=format_name)
        siftlake.ingest(copy := tmp_path / f"{format_name}-lake", exported, labels=labels)
        query = "SELECT content_hash, label FROM labels JOIN samples ON id = sample_id ORDER BY ALL"
        assert query_rows(copy, query) == query_rows(lake, query), format_name
    siftlake.classes(lake, rename=["Cat=cat"])
    siftlake.annotate(lake, "ann", labels={"m²/5.png": "CAT"}, review=True)
    assert get_labels_by_path(lake) == expected | {"cat/3.png": "cat", "m²/5.png": "cat"}


def test_directories_of_different_splits_are_not_siblings(lake, tmp_path):
    source = write_images(tmp_path / "pets", "train/cat/0.png", "train/cat/1.png", "test/Cat/2.png", "test/Cat/3.png")
    counts = siftlake.ingest(lake, source, labels="folders").labels
    assert (counts.classes, counts.spellings.merged) == (["cat"], [SpellingMerge("Cat", "cat", 2)])


def test_annotate_keeps_the_case_of_declared_box_classes(lake, tmp_path):
    write_coco_file(write_images(tmp_path / "set", "a.png") / "boxes.json", [], categories=["A", "a"])
    siftlake.ingest(lake, tmp_path / "set")
    boxes = [{"label": label, "x1": 1, "y1": 1, "x2": 9, "y2": 9} for label in "Aa"]
    siftlake.annotate(lake, "ann", boxes={"a.png": boxes})
    assert [box[0] for box in get_boxes(lake)["a.png"]] == ["A", "a"]


def test_class_directories_are_distinct_on_a_case_insensitive_file_system():
    labels = ["A", "a", "aB", "ab", "Test", "test", "Straße", "STRASSE", "a:B", "a:b", "Dog"]
    items = [ImageAnnotation("0.png", sample_id=str(index), label=label) for index, label in enumerate(labels)]
    assign_export_paths(items, FORMATS["folders"], case_sensitive=False)
    assert len({item.name.split("/")[0].casefold() for item in items}) == len(labels)
    assert infer_directory_layout(pl.Series([item.name for item in items]))["class_name"].to_list() == labels
    assert items[-1].name == "Dog/0.png"
