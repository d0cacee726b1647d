"""Which column of a table names the samples, and whether its rows are classes, boxes, masks or metadata."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from siftlake import SiftlakeError
from siftlake.formats.paths.name_matcher import NameMatcher
from siftlake.formats.tables import reader
from siftlake.formats.tables.geometry_table import GeometryTable
from siftlake.formats.tables.label_table import read_label_table
from siftlake.formats.tables.reader import FrameTable
from siftlake.formats.tables.sample_table import read_sample_table
from tests.support.basics import write_file

PATHS = ["0.jpg", "1.jpg", "2.jpg", "my photo.jpg", "train/a.jpg", "test/a.jpg", "test/b.jpg"]
WIDTH, HEIGHT = 64, 48
IMAGE_SIZES = pl.DataFrame({"sample_id": PATHS}).with_columns(sample_id="id:" + pl.first(), width=WIDTH, height=HEIGHT)


@pytest.fixture
def read_table(tmp_path):
    samples = pl.DataFrame({"path": PATHS}).with_columns(id="id:" + pl.first(), origin=f"{tmp_path}/data/" + pl.first())
    matcher = NameMatcher(samples)

    def read(content, name="t.csv"):
        if not isinstance(content, str | bytes):
            return read_sample_table(FrameTable.from_frame(content), matcher)
        path = write_file(tmp_path / name, content)
        return read_sample_table(path, matcher, locations=[str(path)])

    return read


def get_labels(table):
    rows = read_label_table(table, None).rows
    return {sample_id.removeprefix("id:"): label for sample_id, label in rows.select("sample_id", "label").rows()}


def read_items(table):
    return GeometryTable.from_table(table, None).read_annotations(IMAGE_SIZES, []).items


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "id,img_name,label\n0,1.jpg,x\n1,0.jpg,y\n"),
        ("t.csv", "id,Bild,label\n0,1.jpg,x\n1,0.jpg,y\n"),
        ("t.csv", "id,image_id,label\n0,1,x\n1,0,y\n"),
        ("t.csv", ",id,label\n0,1,x\n1,0,y\n"),
        ("t.csv", "id,fold,label\n1,0,x\n0,0,y\n"),
        ("t.csv", "nearest,file,label\n0.jpg,1.jpg,x\n1.jpg,0.jpg,y\n"),
        ("t.csv", "image,species,patient_id\n1.jpg,x,7\n0.jpg,y,8\n"),
        ("t.csv", "image,x,y,site\n1.jpg,1.0,0.0,north\n0.jpg,0.0,1.0,south\n"),
        ("t.csv", "image,labels\n1.jpg,['x']\n0.jpg,['y']\n"),
        ("t.txt", "# exported list\n1.jpg x\n0.jpg   y\n"),
        ("t.txt", "id file label\n0 1.jpg x\n1 0.jpg y\n"),
        ("t.txt", "1 x\n0 y\n"),
        ("t.jsonl", '{"file_name": "1.jpg", "label": "x"}\n\n{"label": "y", "file_name": "0.jpg", "n": [1]}\n'),
    ],
)
def test_each_layout_gives_the_same_labels(read_table, name, content):
    assert get_labels(read_table(content, name)) == {"1.jpg": "x", "0.jpg": "y"}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.txt", "my photo.jpg tench, Tinca\n0.jpg hot dog\n", {"my photo.jpg": "tench, Tinca", "0.jpg": "hot dog"}),
        ("t.txt", "1.jpg 0\n0.jpg 1\n", {"1.jpg": "0", "0.jpg": "1"}),
        ("t.csv", "file,0,1\n1.jpg,1,0\n0.jpg,0,1\n2.jpg,0,0\n", {"1.jpg": "0", "0.jpg": "1", "2.jpg": None}),
        ("t.csv", "file,labels\n0,dog\n1,hot dog\n", {"0.jpg": "dog", "1.jpg": "hot dog"}),
        ("t.csv", "file,split,label\na.jpg,test,x\na.jpg,training,y\n", {"test/a.jpg": "x", "train/a.jpg": "y"}),
        ("train_labels.csv", "file,label\na.jpg,x\n", {"train/a.jpg": "x"}),
        ("data/train/labels.csv", "file,label\na,x\nb.jpg,y\n", {"train/a.jpg": "x"}),
        ("t.csv", "file,caption\n0.jpg,a red fox\n", {"0.jpg": None}),
        ("t.csv", "file;label\n0.jpg;défaut\n1.jpg;rayé\n".encode("cp1252"), {"0.jpg": "défaut", "1.jpg": "rayé"}),
        ("t.csv", "文件,类别\n0.jpg,裂缝\n1.jpg,划痕\n".encode("gbk"), {"0.jpg": "裂缝", "1.jpg": "划痕"}),
    ],
)
def test_labels_are_read(read_table, name, content, expected):
    assert get_labels(read_table(content, name)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image_a,image_b,label\n0.jpg,1.jpg,x\n", "'image_a' and 'image_b' name different samples"),
        ("id,Nummer,label\n0,1,x\n1,0,y\n", "name different samples"),
        ("id,file,label\n0,p.jpg,x\n1,q.jpg,y\n", "only the numbers in 'id'"),
        ("file,fold,label\np.jpg,2,x\nq.jpg,2,y\n", "only the numbers in 'fold'"),
        ("p.jpg,1\nq.jpg,0\n", "only the numbers in 'column 2'"),
        ("file,photographer\n0.jpg,Ada\n", "no label column. Pass --column with one of 'photographer'"),
        ("0.jpg 10,20,30,40,0 5,5,9,9,1\n", "list of numbers"),
        ('image,label\n0.jpg,"[{""x"": 1}]"\n', "is a structure"),
        (f"file,label\n0.jpg,{'x' * 1001}\n", "row 2: a class's name is longer than 1,000 characters"),
    ],
)
def test_an_ambiguous_table_is_refused(read_table, content, message):
    with pytest.raises(SiftlakeError, match=message):
        get_labels(read_table(content))


def test_data_frames_are_read_like_files(read_table):
    columns = {"file": ["1.jpg", "0.jpg", "2.jpg"], "label": [3, 4, None]}
    mixed_frame = pd.DataFrame({"file": columns["file"], "label": [3, "4", np.nan], 7: [[1], None, {"a": 1}]})
    frames = [pl.DataFrame(columns), pl.LazyFrame(columns), pd.DataFrame(columns).set_index("file"), mixed_frame]
    for frame in frames:
        assert get_labels(read_table(frame)) == {"1.jpg": "3", "0.jpg": "4", "2.jpg": None}
    with pytest.raises(SiftlakeError, match="data frame, not a dict"):
        read_table(columns)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\n0.jpg,64,48,fox,32,12,48,24\n1.jpg,64,48,,,,,\n"),
        ("t.csv", "id,x,y,width,height,target\n0,32,12,16,12,fox\n1,,,,,none\n"),
        ("t.csv", "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\nfox,32,12,16,12,0.jpg\n,,,,,1.jpg\n"),
        ("t.csv", "image;name;cx;cy;w;h\n0.jpg;fox;40,0;18,0;16;12\n1.jpg\n"),
        ("t.csv", 'image_id,bbox,class\n0,"[32.0, 12.0, 16.0, 12.0]",fox\n1,[],\n'),
        ("t.csv", "image_id,bbox,class\n0,32 12 48 24,fox\n1,,\n"),
        ("t.csv", "file,x1,y1,x2,y2,x3,y3,x4,y4,label\n0.jpg,32,18,40,12,48,18,40,24,fox\n1.jpg\n"),
        (
            "t.jsonl",
            '{"file_name": "0.jpg", "objects": {"bbox": [[32, 12, 16, 12]], "categories": ["fox"]}}\n'
            '{"file_name": "1.jpg", "objects": {"bbox": [], "categories": []}}',
        ),
    ],
)
def test_each_box_notation_gives_the_same_boxes(read_table, name, content):
    items = read_items(read_table(content, name))
    boxes = {item.sample_id: [(s.label, s.x1, s.y1, s.x2, s.y2) for s in item.shapes] for item in items}
    assert boxes == {"id:0.jpg": [("fox", 32, 12, 48, 24)], "id:1.jpg": []}


def test_normalised_boxes_and_other_columns(read_table):
    content = "ImageID,XMin,XMax,YMin,YMax,patient_id,IsGroupOf\n0,0.5,0.75,0.25,0.5,p1,0\n0,0,0.1,0,0.1,p1,1\n"
    (item,) = read_items(read_table(content))
    shape = item.shapes[0]
    assert (item.is_relative, shape.label, shape.x2, shape.y1) == (True, "object", 0.75, 0.25)
    assert (json.loads(item.meta), json.loads(shape.attributes)) == ({"patient_id": "p1"}, {"IsGroupOf": "0"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,bbox\n0.jpg,4 4 26 16\n", "`bbox_xywh` or `bbox_xyxy`"),
        ("file,x,y,w,h\n0.jpg,0.5,0.5,0.2,0.2\n", "x_center"),
        ("file,cx,cy,w,h,angle\n0.jpg,9,9,4,4,0.5\n", "rotated boxes"),
        ("file,label,x,y,w,h\n0.jpg,a,500,0,64,48\n1.jpg,b,564,0,64,48\n", "cropped from"),
        ('file,x1,y1,x2,y2\n0.jpg,4,4,"1,044",9\n', "decimal mark or a thousands separator"),
        ("file,rle\n0.jpg,5 3\n", "`rle_column_major` or `rle_row_major`"),
        ("file,EncodedPixels\n0.jpg,500 3 45 3\n", "do not ascend"),
        ("file,EncodedPixels\n0.jpg,5 3 9\n", "row 2: '5 3 9' is not a run-length mask"),
    ],
)
def test_ambiguous_geometry_is_refused(read_table, content, message):
    with pytest.raises(SiftlakeError, match=message):
        read_items(read_table(content))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("header", ["ImageId,ClassId,EncodedPixels", "id,class,segmentation", "ImageId_ClassId,rle"])
def test_run_length_masks_are_decoded_in_either_pixel_order(read_table, order, header):
    expected = np.zeros((HEIGHT, WIDTH), int)
    expected[3:9, 10:30], expected[20:40, 40:47] = 1, 2
    lines = [header]
    separator = "_" if "_" in header else ","
    for value in (1, 2):
        edges = np.flatnonzero(np.diff((expected == value).ravel(order), prepend=False, append=False)) + 1
        edges[1::2] -= edges[0::2]
        lines += [f"0.jpg{separator}{value},{' '.join(map(str, edges))}", f"1.jpg{separator}{value},"]
    first, second = read_items(read_table("\n".join(lines)))
    assert first.mask.legend == {0: "background", 1: "1", 2: "2"}
    assert (first.mask.load() == expected).all()
    assert not second.mask.load().any()


def test_a_table_past_a_limit_is_refused(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(reader.MAX_TABLE_BYTES + 1)
    write_file(tmp_path / "wide.csv", "," * reader.MAX_COLUMN_COUNT)
    pl.select(pl.repeat(0, reader.MAX_ROW_COUNT + 1)).write_parquet(tmp_path / "long.parquet")
    with xlsxwriter.Workbook(tmp_path / "sparse.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "file")
        sheet.write(1_000_000, 16_000, "stray")
    for name, message in {
        "large.csv": "MiB",
        "wide.csv": "columns",
        "long.parquet": "rows",
        "sparse.xlsx": "cells",
    }.items():
        with pytest.raises(SiftlakeError, match=message):
            reader.read_sheets(tmp_path / name)
