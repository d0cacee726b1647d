"""Import of boxes and outlines in common layouts, through `ingest` and `label`."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as cocomask

import siftlake
from siftlake import SiftlakeError
from tests.support.annotations import (
    get_boxes,
    get_class_names,
    get_object_counts,
    write_coco_file,
    write_images,
    write_voc_file,
)
from tests.support.basics import create_image, encode_image, query_rows, query_value, read_all_files, write_file


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def get_splits(lake):
    return dict(query_rows(lake, "SELECT path, split FROM samples"))


def test_coco_round_trips_exactly(lake, root, tmp_path):
    ring = np.zeros((72, 96), np.uint8, order="F")
    ring[10:30, 10:40], ring[15:20, 15:20] = 1, 0
    rle_counts = cocomask.encode(ring)["counts"].decode()
    outlines = [
        [[10, 10, 40, 10, 40.25, 30], [1, 1, 5, 1, 5, 5]],
        {"size": [72, 96], "counts": rle_counts},
        {"size": [72, 96], "counts": [730, 20, 6162]},
        [],
    ]
    content = {
        "info": {"contributor": "someone"},
        "licenses": [{"id": 4, "name": "CC BY"}],
        "categories": [
            {"id": 90, "name": "zebra", "supercategory": "animal"},
            {"id": 0, "name": "cars"},
            {"id": 2**70, "name": "cars"},
            {"id": 7, "name": "unused"},
        ],
        "images": [
            {"id": 2**63 + 1, "file_name": "a.png", "width": 96, "height": 72, "license": 4},
            {"id": "b", "file_name": "b.png", "width": 96, "height": 72},
        ],
        "annotations": [
            {"id": 10**12 * index, "image_id": 2**63 + 1, "category_id": category, "bbox": [3.9, 10, 21.3, 14.21]}
            | {"area": 1.5, "segmentation": outline, "iscrowd": int(index == 2), "keypoints": [5, 5, 2]}
            for index, (category, outline) in enumerate(zip((90, 0, 2**70, 90), outlines, strict=True))
        ],
    }
    write_file(
        write_images(root, "val/a.png", "val/b.png", "val/c.png") / "annotations/instances_val.json",
        json.dumps(content),
    )
    assert siftlake.ingest(lake, root).annotations.formats == ["COCO"]
    assert get_class_names(lake) == ["zebra", "cars (0)", "cars", "unused"]
    assert get_object_counts(lake) == {"val/a.png": 4, "val/b.png": 0, "val/c.png": None}
    result = siftlake.export(lake, tmp_path / "out", format="coco")
    assert json.loads((tmp_path / "out/annotations/instances_val.json").read_text()) == content
    assert list(result.lost) == ["unlabelled samples were left out, since they would pass for background"]


def test_same_name_in_two_splits_is_two_samples_with_their_own_boxes(lake, root):
    write_images(root, "train2017/1.png", "val2017/1.png", "x/valid/2.png", "x/test/3.png")
    write_coco_file(root / "annotations/instances_train2017.json", [(0, 1, [1, 1, 5, 5])], ["1.png"])
    write_coco_file(root / "annotations/instances_val2017.json", [(0, 2, [2, 2, 5, 5])], ["1.png"])
    write_coco_file(root / "x/test/instances.json", [(0, 2, [3, 3, 5, 5])], ["2.png"])
    (problem,) = siftlake.ingest(lake, root).annotations.problems
    assert get_boxes(lake) == {"train2017/1.png": [("cat", 1, 1, 6, 6)], "val2017/1.png": [("dog", 2, 2, 7, 7)]}
    assert (problem.name, problem.reason) == ("2.png", "matches no sample")
    assert list(get_splits(lake).values()).count("val") == 2


def test_yolo_distinguishes_empty_from_unlabelled_and_resolves_foreign_paths(lake, root, tmp_path):
    write_images(root, "images/a/1.png", "images/a/2.png", "images/a/3.png", "images/b/1.png", "images/b/4.png")
    write_file(
        root / "data.yaml",
        "path: /x\ntrain: C:\\Users\\me\\set\\images\\a\nval: ../images/b\nnames: {0: no, 1: 007, 2: idle}",
    )
    write_file(root / "labels/a/1.txt", "\ufeff1 0.5 0.5 0.25 0.5\r\n\r\n0 0 0 0.5 0 0.5 0.25\r\n")
    write_file(root / "labels/a/2.txt", "")
    write_file(root / "labels/b/1.txt", "0 0,5 0,5 1 1")
    write_file(root / "labels/b/3.txt", "0 0.5 0.5 1 1")
    assert [problem.file for problem in siftlake.ingest(lake, root).annotations.problems] == ["labels/b/3.txt"]
    assert get_boxes(lake) == {
        "images/a/1.png": [("007", 36, 18, 60, 54), ("no", 0, 0, 48, 18)],
        "images/b/1.png": [("no", 0, 0, 96, 72)],
    }
    assert (get_object_counts(lake)["images/a/2.png"], get_object_counts(lake)["images/a/3.png"]) == (0, None)
    assert (get_splits(lake)["images/a/3.png"], get_splits(lake)["images/b/4.png"]) == ("train", "val")
    assert get_class_names(lake) == ["no", "007", "idle"]
    siftlake.export(lake, out := tmp_path / "out", format="yolo")
    assert sorted(path.name for path in out.rglob("*.png")) == ["1.png", "1.png", "2.png"]
    assert (out / "labels/train/a/2.txt").read_text() == ""


def test_yolo_sidecar_files_may_have_any_name(lake, root):
    write_file(write_images(root, "license_plate.png", "train.png") / "classes.txt", "plate\n")
    write_file(root / "LICENSE.txt", "CC BY")
    write_file(root / "license_plate.txt", "0 0.5 0.5 1 1")
    write_file(root / "train.txt", "")
    assert not siftlake.ingest(lake, root).annotations.problems
    assert (get_object_counts(lake), get_class_names(lake)) == ({"license_plate.png": 1, "train.png": 0}, ["plate"])


def test_captions_and_other_text_are_not_annotations(lake, root):
    write_file(write_images(root, "a.png", "b.png") / "a.txt", "2 cats on 1 mat")
    write_file(root / "b.txt", "")
    write_file(root / "b.json", '{"images": 2, "categories": ["x"]}')
    write_file(root / "b.xml", "<camera><lens/></camera>")
    result = siftlake.ingest(lake, root)
    assert (result.annotations, result.other_files, result.rejected) == (None, 4, 0)


def test_voc_reads_split_lists_and_flags_invalid_boxes_individually(lake, root, tmp_path):
    write_images(root, "JPEGImages/a.png", "JPEGImages/b.png", "JPEGImages/c.png")
    invalid_boxes = [
        ("zero", 5, 5, 5, 9),
        ("inverted", 9, 9, 2, 20),
        ("outside", 200, 1, 300, 9),
        ("text", "x", 1, 2, 3),
    ]
    write_voc_file(root / "Annotations/a.xml", [("cat", -2, 1, 97.5, 20), *invalid_boxes, ("Cat", 1, 2, 3, 4)])
    write_voc_file(root / "Annotations/b.xml", invalid_boxes[:1], size=(0, 0))
    write_voc_file(root / "Annotations/renamed.xml", [], filename="c.png")
    write_file(root / "ImageSets/Main/val.txt", "b\n")
    write_file(root / "ImageSets/Main/trainval.txt", "a\nb\n")
    counts = siftlake.ingest(lake, root).annotations
    assert (counts.boxes, counts.clipped, counts.flagged, counts.empty) == (2, 1, 5, 1)
    assert get_boxes(lake) == {"JPEGImages/a.png": [("Cat", 1, 2, 3, 4), ("cat", 0, 1, 96, 20)]}
    assert list(get_splits(lake).values()).count("val") == 1
    siftlake.audit(lake)
    flagged = [text for (text,) in query_rows(lake, "SELECT suggestion FROM issues WHERE kind = 'bad_box'")]
    assert (len(flagged), "inverted at 9, 9 to 2, 20: inverted" in flagged) == (5, True)
    result = siftlake.export(lake, tmp_path / "out", format="yolo")
    assert (result.samples, result.lost["flagged boxes were left out"]) == (2, 4)  # b is not background
    write_voc_file(root / "Annotations/b.xml", [("cat", 5, 5, 6, 9)])
    siftlake.ingest(lake, root)
    assert query_value(lake, "SELECT count(*) FROM issues WHERE kind = 'bad_box'") == 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_align_with_their_object_under_every_orientation(lake, root, tmp_path, orientation):
    stored = np.zeros((40, 64, 3), np.uint8)
    stored[8:16, 8:32] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    write_file(root / "a.jpg", encode_image(Image.fromarray(stored), "JPEG", exif=exif, quality=95))
    upright = ImageOps.exif_transpose(Image.open(root / "a.jpg")).convert("L").point(lambda level: 255 * (level > 127))
    object_mask = (
        Image.fromarray(stored[..., 0]) if orientation >= 5 else upright
    )  # only a transposed size reveals unrotated coordinates
    x1, y1, x2, y2 = object_mask.getbbox()
    rle = {
        "size": object_mask.size[::-1],
        "counts": cocomask.encode(np.asfortranarray(object_mask) // 255)["counts"].decode(),
    }
    shapes = [[x1, y1, x2 - x1, y2 - y1], {"segmentation": [[x1, y1, x2, y1, x2, y2]]}, {"segmentation": rle}]
    write_coco_file(root / "a.json", [(0, 1, shape) for shape in shapes], ["a.jpg"], size=object_mask.size)
    write_file(root / "a_mask.png", object_mask)
    assert siftlake.ingest(lake, root).annotations.turned == 2 * (orientation >= 5)
    assert get_boxes(lake) == {"a.jpg": [("cat", *upright.getbbox())] * 3}
    assert Image.open(query_value(lake, "SELECT uri FROM masks")).getbbox() == upright.getbbox()
    siftlake.export(lake, tmp_path / "out", format="voc")
    exported = Image.open(tmp_path / "out/JPEGImages/a.jpg")
    assert exported.convert("L").point(lambda level: level > 127).getbbox() == upright.getbbox()
    assert exported.getexif().get(0x0112, 1) == 1


def test_annotation_of_another_size_is_reported_and_not_rescaled(lake, root):
    write_coco_file(write_images(root, "a.png") / "a.json", [(0, 1, [1, 1, 5, 5])], size=(192, 144))
    (problem,) = siftlake.ingest(lake, root).annotations.problems
    assert (problem.reason, get_boxes(lake)) == ("it was made on 192 x 144 pixels, and the image has 96 x 72", {})


def test_invalid_file_is_rejected_individually_until_fixed(lake, root):
    write_voc_file(write_images(root, "a.png", "b.png") / "a.xml", [("cat", 1, 1, 5, 5)])
    write_file(root / "b.xml", "<annotation><object>")
    assert siftlake.ingest(lake, root).rejected == 1
    assert "Pascal VOC" in query_value(lake, "SELECT reason FROM rejects WHERE uri LIKE '%b.xml'")
    before = read_all_files(lake)
    with pytest.raises(SiftlakeError, match=r"b\.xml cannot be read as Pascal VOC"):
        siftlake.label(lake, root / "b.xml")
    assert read_all_files(lake) == before
    write_voc_file(root / "b.xml", [("cat", 1, 1, 5, 5)])
    assert siftlake.ingest(lake, root).annotations.boxes == 1
    assert not query_rows(lake, "FROM rejects")


def test_partial_file_changes_only_its_samples_and_old_files_never_revert_it(lake, root, tmp_path):
    names = ["a.png", "b.png"]
    old_file = write_coco_file(
        write_images(root, *names) / "all.json", [(0, 1, [1, 1, 5, 5]), (1, 1, [1, 1, 5, 5])], names
    )
    first = siftlake.ingest(lake, root)
    fix = write_coco_file(tmp_path / "fix.json", [(0, 1, [2, 2, 5, 5])], categories=["dog"])
    fixed = siftlake.label(lake, fix)
    expected = {"a.png": [("dog", 2, 2, 7, 7)], "b.png": [("cat", 1, 1, 6, 6)]}
    assert get_boxes(lake) == expected
    assert [siftlake.label(lake, fix).run, siftlake.ingest(lake, root).run] == [None, None]
    assert siftlake.label(lake, write_file(tmp_path / "copy.json", old_file.read_bytes())).annotations.boxes == 0
    write_file(root / "c.png", create_image(5))
    write_coco_file(old_file, [(number, 1, [1, 1, 5, 5]) for number in range(3)], [*names, "c.png"])
    assert (siftlake.ingest(lake, root).annotations.outranked, get_boxes(lake)["a.png"]) == (1, expected["a.png"])
    siftlake.undo(lake, fixed.run)
    assert get_boxes(lake)["a.png"] == expected["b.png"]
    assert not query_rows(lake, "FROM boxes WHERE label = 'dog'", as_of=first.run)


def test_annotators_and_label_sets_are_all_stored_and_a_review_takes_precedence(lake, root, tmp_path):
    siftlake.ingest(lake, write_images(root, "a.png"))
    for x, options in enumerate([{"annotator": "ann"}, {"review": True}, {"annotator": "bo"}, {"label_set": "parts"}]):
        siftlake.label(lake, write_coco_file(tmp_path / "a.json", [(0, 1, [x, 1, 5, 5])]), **options)
    assert query_rows(lake, "SELECT label_set, x1, source FROM boxes ORDER BY 1") == [
        ("default", 1, "review"),
        ("parts", 3, "import"),
    ]
    assert query_rows(lake, "SELECT annotator FROM annotations WHERE NOT current ORDER BY 1") == [("ann",), ("bo",)]


def test_conflicting_files_give_no_boxes_and_a_second_format_is_ignored(lake, root):
    names = ["a.png", "b.png"]
    write_coco_file(write_images(root, *names) / "one.json", [(0, 1, [1, 1, 5, 5]), (1, 1, [1, 1, 5, 5])], names)
    write_coco_file(root / "two.json", [(0, 2, [1, 1, 5, 5]), (1, 1, [1, 1, 5, 5])], names)
    write_file(root / "b.txt", "5 0.5 0.5 0.1 0.1")
    counts = siftlake.ingest(lake, root).annotations
    assert (list(get_boxes(lake)), get_class_names(lake), counts.formats) == (["b.png"], ["cat", "dog"], ["COCO"])
    assert counts.problems[0].reason == "one.json has a different annotation for its sample"


def test_labels_option_selects_or_ignores_annotations(lake, root, tmp_path):
    write_voc_file(write_images(root, "a.png", "b.png") / "a.xml", [("cat", 1, 1, 5, 5)])
    assert siftlake.ingest(lake, root, labels="none").annotations is None
    write_file(tmp_path / "elsewhere/labels/b.txt", "1 0.5 0.5 1 1")
    write_file(tmp_path / "elsewhere/data.yaml", "names: [cat, dog]")
    siftlake.ingest(lake, root, labels=tmp_path / "elsewhere/labels")
    assert get_boxes(lake) == {"b.png": [("dog", 0, 0, 96, 72)]}
    with pytest.raises(SiftlakeError, match="names no sample"):
        siftlake.label(lake, write_coco_file(tmp_path / "other.json", [], ["z.png"]))


@pytest.mark.long
def test_run_accepts_boxes_and_queues_only_unannotated_samples(lake, root, tiny_vit):
    names = [f"{number}.png" for number in range(8)]
    write_coco_file(write_images(root, *names) / "a.json", [(0, 1, [1, 1, 50, 50])], names[:5], categories=["<b>"])
    result = siftlake.run(lake, root, encoder=tiny_vit)
    assert sorted(pick.path for pick in result.select.picks) == names[5:]
    page = Path(result.report).read_text()
    assert ("&lt;b&gt;" in page, "<b>5</b>labelled" in page, 'width="50.0"' in page) == (True, True, True)
    siftlake.label(lake, write_coco_file(root.parent / "more.json", [], names[5:6]))
    assert query_value(lake, "SELECT count(*) FROM queue") == 2


@pytest.mark.parametrize(
    ("name", "count", "declared"),
    [
        ("bccd", 4886, {"train": 205, "val": 87, "test": 72}),
        ("steel_yolo", 124, {"train": 41, "val": 12}),
        ("chess_coco", 109, {"test": 8}),
        ("camvid", 701, {"train": 367, "val": 101, "test": 233}),
        ("msrc", 591, {}),
    ],
)
def test_each_real_dataset_is_ingested_with_one_command(lake, real_data, name, count, declared):
    result = siftlake.ingest(lake, real_data / name)
    counts = result.annotations
    assert (counts.boxes + counts.masks, result.splits, counts.problems) == (count, declared, [])
    assert result.added == counts.images + counts.masks


@pytest.mark.parametrize("format_name", ["coco", "yolo", "voc", "cvat", "label-studio", "parquet"])
def test_reimported_export_loses_no_detail(lake, root, tmp_path, format_name):
    detailed = {"segmentation": [[1.25, 1, 21, 1, 1, 31.5]], "attributes": {"make": "x"}, "iscrowd": 1}
    write_coco_file(write_images(root, "val/a.png") / "a.json", [(0, 1, detailed), (0, 2, [5, 5, 0, 0])], ["val/a.png"])
    siftlake.ingest(lake, root)
    siftlake.classes(lake, rename=["cat=pet"])
    siftlake.export(lake, tmp_path / "out", format=format_name)
    counts = siftlake.label(lake, tmp_path / "out").annotations
    assert (counts.unchanged, counts.outranked, query_value(lake, "SELECT count(*) FROM annotations")) == (1, 0, 1)
