"""An export of a past version, or of a model's data, is unaffected by later changes."""

import shutil
import tarfile
from pathlib import Path

import polars as pl
import pytest

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import create_class_directories, query_rows, query_value
from tests.support.clustered_lake import import_labels, list_images_in_split


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def export_rows(lake, directory, **options):
    """Return the sorted (id, label, split) of an export."""
    siftlake.export(lake, directory, format="parquet", images=False, **options)
    return sorted(pl.read_parquet(directory / "samples.parquet").select("sample_id", "label", "split").rows())


def test_as_of_repeats_the_export_of_that_time_after_the_files_have_moved(lake, tmp_path):
    photos = create_class_directories(tmp_path / "photos", 4)
    siftlake.ingest(lake, photos, labels="folders")
    box = {"label": "cat", "x1": 1, "y1": 2, "x2": 30, "y2": 40}
    paths = [path for (path,) in query_rows(lake, "SELECT path FROM samples")]
    run_id = siftlake.annotate(lake, "ann", boxes={path: [box] for path in paths}).run
    formats = "yolo", "csv"  # yolo assigns splits of its own, in a dry run
    for format_name in formats:
        siftlake.export(lake, tmp_path / "expected" / format_name, format=format_name)

    siftlake.annotate(lake, "ann", boxes={"red/000.png": []})
    siftlake.classes(lake, rename={"cat": "dog", "red": "pink"})
    moved = shutil.move(create_class_directories(photos, 2, start=4), tmp_path / "moved")
    siftlake.ingest(lake, moved, dataset="photos", labels="none")
    siftlake.split(lake, val=0.3, test=0.3)
    siftlake.undo(lake, run_id)
    for format_name in formats:
        result = siftlake.export(lake, tmp_path / "actual" / format_name, format=format_name, as_of=run_id)
        assert (result.samples, result.skipped) == (12, {})
    expected, actual = (read_directory(tmp_path / name) for name in ("expected", "actual"))
    assert actual == {name: content.replace(b"/expected/", b"/actual/") for name, content in expected.items()}

    siftlake.subset(lake, "save", "later", where="label = 'red'")
    assert siftlake.export(lake, tmp_path / "subset", format="csv", as_of=run_id, subset="later").samples == 4


def test_a_model_has_the_samples_and_labels_that_its_run_read(labelled_lake, tmp_path):
    lake = labelled_lake
    train_numbers = list_images_in_split(lake, "train")
    expected_rows = query_rows(lake, "SELECT id, label, split FROM samples JOIN labels ON id = sample_id")
    concurrent_runs = []

    def relabel_during_training(step, *_):
        if step == "Fitting a linear probe" and not concurrent_runs:
            concurrent_runs.append(import_labels(lake, {number: number + 1 for number in train_numbers}, "new.csv"))

    # A second evaluation of this condition would select other samples.
    model = siftlake.train(lake, where="random() < 0.7", minutes=0, progress=relabel_during_training)
    siftlake.skip(lake, where="path < '100'", unusable=True)
    siftlake.split(lake, val=0.3)
    rows = export_rows(lake, tmp_path / "all", model=model.model)
    assert concurrent_runs
    assert set(rows) < set(expected_rows)
    split_counts = {name: [row[2] for row in rows].count(name) for name in ("train", "val", "test")}
    assert split_counts == {"train": model.trained_on} | {name: score.samples for name, score in model.scores.items()}
    train_rows = export_rows(lake, tmp_path / "train", model=model.model, where="split = 'train'")
    assert train_rows == [row for row in rows if row[2] == "train"]

    invalid_options = [
        ({"model": concurrent_runs[0].run}, "has no training data"),
        ({"model": model.model, "as_of": model.model}, "does not go with --as-of"),
        ({"model": model.model, "label_set": "other"}, "was trained on the label set 'default'"),
        ({"as_of": "train-0"}, "no finished run"),
    ]
    for options, message in invalid_options:
        with pytest.raises(SiftlakeError, match=message):
            export_rows(lake, tmp_path / "invalid", **options)


@pytest.mark.parametrize("version", [2, 4])
def test_a_model_of_a_released_format_has_its_training_samples(lake, tmp_path, version):
    with tarfile.open(Path(__file__).parents[2] / f"lake/released/format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    model_id = query_value(lake, "SELECT min(id) FROM models")
    trained_on = query_value(lake, f"SELECT (outcome->>'trained_on')::INTEGER FROM runs WHERE id = '{model_id}'")
    assert len(export_rows(lake, tmp_path / "out", model=model_id, where="split = 'train'")) == trained_on
