"""Tables of boxes, masks and metadata, data frames, and the commands that `ingest` suggests."""

import json
import shlex

import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from siftlake.cli.formatting import SummaryContext
from siftlake.cli.summaries.imports import format_ingest
from siftlake.formats.paths.escaping import MAX_CLASS_NAME_LENGTH
from tests.support.basics import create_image, get_labels_by_path, query_rows, query_value, write_file


@pytest.fixture
def source(tmp_path):
    """Four images of 96 x 72 pixels, whose names repeat across the splits."""
    for seed, path in enumerate(["train/a.png", "train/b.png", "test/a.png", "test/b.png"]):
        write_file(tmp_path / "my set" / path, create_image(seed))
    return tmp_path / "my set"


def test_metadata_files_are_imported_for_their_own_directory(lake, source):
    write_file(source / "train/metadata.jsonl", '{"file_name": "a.png", "label": "fox"}\n')
    write_file(source / "test/metadata.csv", "file_name,photographer\na.png,Ada\n")
    write_file(source / "_classes.csv", "filename,label\ntrain/b.png,10 20 30 40\n")
    result = siftlake.ingest(lake, source)
    assert (get_labels_by_path(lake), result.other_files) == ({"train/a.png": "fox"}, 0)
    assert json.loads(query_value(lake, "SELECT meta FROM samples WHERE path = 'test/a.png'")) == {
        "photographer": "Ada"
    }
    assert "list of numbers" in query_value(lake, "SELECT reason FROM rejects")
    assert siftlake.label(lake, source / "train/metadata.jsonl").labels.added == 0


def test_box_tables_are_found_in_each_split_and_predictions_are_not_imported(lake, source, tmp_path):
    header = "filename,width,height,class,xmin,ymin,xmax,ymax"
    write_file(source / "train/_annotations.csv", f"{header}\na.png,96,72,fox,4,4,30,20\na.png,96,72,owl,9,9,9,9\n")
    write_file(source / "test/_annotations.csv", f"{header}\na.png,96,72,owl,1,2,3,4\nb.png,50,50,owl,1,2,3,4\n")
    with pytest.raises(SiftlakeError, match="boxes or masks"):
        siftlake.ingest(lake, source, crop="0.5")
    counts = siftlake.ingest(lake, source).annotations
    assert (counts.boxes, counts.flagged, len(counts.problems)) == (2, 1, 1)
    predictions = write_file(tmp_path / "p.csv", f"{header},conf\ntrain/b.png,96,72,fox,4,4,30,20,0.93\n")
    assert siftlake.label(lake, predictions).annotations.suggestions == 1
    query = "SELECT path, label, x1, y2 FROM boxes JOIN samples ON id = sample_id ORDER BY path"
    assert query_rows(lake, query) == [("test/a.png", "owl", 1, 4), ("train/a.png", "fox", 4, 20)]


def test_run_length_masks_keep_the_pixel_values_of_earlier_ones(lake, source, tmp_path):
    first = write_file(tmp_path / "train.csv", "ImageId,class,EncodedPixels\na.png,scratch,75 2 147 2\n")
    second = write_file(tmp_path / "test.csv", "ImageId,class,EncodedPixels\na.png,dent,1 1\nb.png,dent,6912 2\n")
    siftlake.ingest(lake, source, labels=first)
    assert "do not fit" in siftlake.label(lake, second).annotations.problems[0].reason
    uris = dict(query_rows(lake, "SELECT path, masks.uri FROM masks JOIN samples ON id = sample_id"))
    masks = {path: np.asarray(Image.open(uri)) for path, uri in uris.items()}
    assert np.argwhere(masks["train/a.png"] == 1).tolist() == [[2, 1], [2, 2], [3, 1], [3, 2]]
    assert np.argwhere(masks["test/a.png"] == 2).tolist() == [[0, 0]]


def test_data_frames_label_samples_once(lake, source):
    columns = {"path": ["train/a.png", "test/a.png"], "label": ["fox", "x" * MAX_CLASS_NAME_LENGTH]}
    assert siftlake.ingest(lake, source, labels=pd.DataFrame(columns)).labels.added == 2
    assert siftlake.label(lake, pl.DataFrame(columns)).labels.added == 0
    assert siftlake.label(lake, pl.DataFrame(columns).with_columns(label=pl.lit("owl"))).labels.added == 2
    assert set(get_labels_by_path(lake).values()) == {"owl"}


def test_the_summary_gives_the_commands_that_import_unused_labels(lake, tmp_path):
    source = tmp_path / "my set"
    for seed, path in enumerate(["images/cat/a.png", "images/dog/b.png"]):
        write_file(source / path, create_image(seed))
    write_file(source / "meta/train.csv", "img,label\na.png,cat\n")
    write_file(source / "weather.csv", "img,weather\na.png,rain\n")
    write_file(source / "prices.csv", "item,label\nsoap,cheap\n")
    lines = list(format_ingest(siftlake.ingest(lake, source), SummaryContext("lake", None, "default")))
    assert [shlex.split(line.partition(": ")[2])[1:-2] for line in lines if line.startswith("  If ")] == [
        ["label", f"{source}/weather.csv", "--column", "weather"],
        ["label", f"{source}/meta/train.csv"],
        ["ingest", str(source), "--labels", "folders"],
    ]
