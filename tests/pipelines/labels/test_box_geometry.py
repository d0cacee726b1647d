"""Rotated boxes, normalised coordinates, EXIF frames, LabelMe and COCO panoptic."""

import base64
import json
import math

import numpy as np
import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from siftlake.formats.annotation_file import read_annotation_file
from siftlake.formats.annotations import documents
from siftlake.formats.annotations.rotation import RotatedBox, find_rotated_box
from tests.support.annotations import (
    get_boxes,
    get_masks,
    get_object_counts,
    write_coco_file,
    write_images,
    write_voc_file,
)
from tests.support.basics import create_image, encode_image, get_labels_by_path, query_rows, query_value, write_file

# The box from (28, 30) to (68, 40), rotated clockwise by 30 degrees.
CORNERS = [33.1795, 20.6699, 67.8205, 40.6699, 62.8205, 49.3301, 28.1795, 29.3301]
VOC_BOX = "<bndbox><xmin>28</xmin><ymin>30</ymin><xmax>68</xmax><ymax>40</ymax></bndbox>"


def write_voc_object(path, body):
    write_file(path, f"<annotation><object><name>cat</name>{body}</object></annotation>")


def write_labelme_file(path, shapes, **fields):
    header = {"version": "5.5.0", "flags": {}, "imagePath": "..\\x\\stale.png", "imageWidth": 96, "imageHeight": 72}
    return write_file(path, json.dumps(header | {"shapes": shapes} | fields))


def get_outlines(lake):
    query = "SELECT path, outline FROM boxes JOIN samples ON id = sample_id"
    return {path: json.loads(outline) for path, outline in query_rows(lake, query)}


@pytest.fixture(scope="module")
def rotated_lake(tmp_path_factory):
    root = tmp_path_factory.mktemp("rotated")
    coco_fields = {
        "attribute": {"bbox": [28, 30, 40, 10], "attributes": {"rotation": 30}},
        "field": {"bbox": [28, 30, 40, 10], "rotation": 30, "segmentation": [[28, 30, 68, 30, 68, 40, 28, 40]]},
        "detectron": {"bbox": [48, 35, 40, 10, -30], "bbox_mode": 4},
        "outline": {"bbox": [28, 30, 40, 10, 0.52], "segmentation": [CORNERS]},
        "fractions": {"bbox": [28 / 96, 30 / 72, 40 / 96, 10 / 72], "attributes": {"rotation": 30}},
    }
    source = write_images(root / "set", *(f"{name}.png" for name in (*coco_fields, "voc", "ro", "labelme", "yolo")))
    for name, fields in coco_fields.items():
        write_coco_file(source / f"{name}.json", [(0, 1, fields)], [f"{name}.png"], ["cat"])
    attributes = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"
    write_voc_object(source / "voc.xml", VOC_BOX + attributes)
    parameters = f"<cx>48</cx><cy>35</cy><w>40</w><h>10</h><angle>{math.pi / 6}</angle>"
    write_voc_object(source / "ro.xml", f"<robndbox>{parameters}</robndbox>")
    points = np.reshape(CORNERS, (4, 2))
    write_labelme_file(source / "labelme.json", [{"label": "cat", "points": points.tolist(), "shape_type": "rotation"}])
    write_file(source / "yolo.txt", "0 " + " ".join(f"{value:.6f}" for value in (points[::-1] / (96, 72)).ravel()))
    write_file(source / "classes.txt", "cat")
    siftlake.ingest(root / "lake", source)
    return root / "lake"


def test_every_notation_of_a_rotated_box_gives_the_same_corners(rotated_lake):
    assert list(get_outlines(rotated_lake).values()) == [[CORNERS]] * 9


@pytest.mark.parametrize(
    ("format_name", "notation"),
    [
        ("cvat", 'rotation="30.0"'),
        ("label-studio", '"rotation":30.0'),
        ("voc", "<robndbox>"),
        ("yolo-obb", "task: obb"),
    ],
)
def test_a_rotated_box_is_exported_with_its_rotation(rotated_lake, lake, tmp_path, format_name, notation):
    result = siftlake.export(rotated_lake, out := tmp_path / "out", format=format_name)
    files = [path for suffix in ("xml", "json", "yaml") for path in out.rglob(f"*.{suffix}")]
    assert (result.lost, any(notation in path.read_text() for path in files)) == ({}, True)
    siftlake.ingest(lake, out)
    assert list(get_outlines(lake).values()) == [[CORNERS]] * 9


def test_the_parameters_of_a_rotated_box_are_recovered_exactly():
    for x, y, width, height, degrees in np.random.default_rng(0).uniform(5, 359, (500, 5)).tolist():
        box = RotatedBox.from_centre(x, y, width, height, degrees).round_parameters()
        assert find_rotated_box([box.compute_corners()]) == box


def test_normalised_coordinates_are_scaled(lake, tmp_path):
    root = write_images(tmp_path / "set", "a.png", "b.png", "c.png", "d.png", "e.png")
    fractions = [0.25, 0.25, 0.5, 0.5]
    write_coco_file(root / "a.json", [(0, 1, {"bbox": fractions, "area": 0.25})], size=(48, 36))
    write_coco_file(
        root / "b.json", [(0, 1, {"bbox": fractions, "segmentation": [[24, 18, 72, 18, 72, 54]]})], ["b.png"]
    )
    write_voc_file(root / "c.xml", [("cat", 0.25, 0.25, 0.75, 0.75)])
    write_coco_file(root / "d.json", [(0, 1, fractions), (0, 1, [24, 18, 48, 36])], ["d.png"])
    write_coco_file(root / "e.json", [(0, 1, [0.8, 0.8, 0.4, 0.4])], ["e.png"])
    assert list(siftlake.ingest(lake, root).annotations.interpreted.values()) == [3]
    box = ("cat", 24, 18, 72, 54)
    assert get_boxes(lake) == {
        "a.png": [box],
        "b.png": [box],
        "c.png": [box],
        "d.png": [("cat", 0.25, 0.25, 0.75, 0.75), box],
    }
    assert "centres or corners" in query_value(lake, "SELECT reason FROM rejects")


def test_boxes_that_fit_only_the_upright_image_are_not_rotated(lake, tmp_path):
    root = tmp_path / "set"
    exif = Image.Exif()
    exif[0x0112] = 6
    for seed, name in enumerate("abcd"):
        write_file(root / f"{name}.jpg", encode_image(create_image(seed), "JPEG", exif=exif))
    small_box = [10, 10, 20, 30]
    write_coco_file(root / "one.json", [(0, 1, [10, 70, 20, 20]), (1, 1, small_box)], ["a.jpg", "b.jpg"])
    write_coco_file(root / "two.json", [(0, 1, small_box)], ["c.jpg"], info={"contributor": "Label Studio"})
    write_coco_file(root / "three.json", [(0, 1, small_box)], ["d.jpg"])
    assert siftlake.ingest(lake, root).annotations.turned == 1
    boxes = [boxes[0][1:] for boxes in get_boxes(lake).values()]
    assert boxes == [(10, 70, 30, 90), (10, 10, 30, 40), (10, 10, 30, 40), (32, 10, 62, 30)]


def test_labelme_shapes_and_flags_are_read(lake, tmp_path):
    root = write_images(tmp_path / "set", "a.png", "empty.png", "flag.png", "points.png")
    patch = base64.b64encode(encode_image(Image.new("L", (4, 3), 1))).decode()
    point = {"label": "tip", "points": [[1, 1]], "shape_type": "point"}
    shapes = [
        {"label": "box", "points": [[30, 20], [5, 5]], "shape_type": "rectangle"},
        {"label": "circle", "points": [[40, 40], [43, 44]], "shape_type": "circle"},
        {"label": "mask", "points": [[94, 10], [97, 12]], "shape_type": "mask", "mask": patch},
        {"label": "parts", "points": [[1, 1], [9, 1], [9, 9]], "group_id": 0},
        {"label": "parts", "points": [[21, 21], [29, 21], [29, 29]], "group_id": 0},
        {"label": "_background_", "points": [[1, 1], [9, 1], [9, 9]]},
    ]
    file = write_labelme_file(root / "a.json", [*shapes, point])
    write_labelme_file(root / "empty.json", [])
    write_labelme_file(root / "flag.json", [], flags={"day": False, "night": True})
    write_labelme_file(root / "points.json", [point])
    assert siftlake.ingest(lake, root).annotations.left_out == {"_background_ shapes": 1, "point shapes": 2}
    expected_boxes = [
        ("box", 5, 5, 30, 20),
        ("circle", 35, 35, 45, 45),
        ("mask", 94, 10, 96, 13),
        ("parts", 1, 1, 29, 29),
    ]
    assert (get_boxes(lake), get_labels_by_path(lake)) == ({"a.png": expected_boxes}, {"flag.png": "night"})
    assert get_object_counts(lake) == {"a.png": 4, "empty.png": 0, "flag.png": None, "points.png": None}
    assert siftlake.label(lake, file).annotations.unchanged == 1


@pytest.mark.parametrize(("png_directory", "has_instance_file"), [("annotations/panoptic_val", True), ("pngs", False)])
def test_coco_panoptic_gives_a_mask_and_the_things(lake, tmp_path, png_directory, has_instance_file):
    root = write_images(tmp_path / "set", "val/1.jpg")
    colours = np.zeros((72, 96, 3), np.uint8)
    colours[:10], colours[20:30, 5:15], colours[20:30, 15:40] = (1, 0, 0), (10, 20, 3), (0, 1, 0)
    write_file(root / png_directory / "1.png", Image.fromarray(colours))
    segments = [{"id": 1, "category_id": 9}, {"id": 201738, "category_id": 1}, {"id": 256, "category_id": 1}]
    content = {
        "images": [{"id": 1, "file_name": "1.jpg"}],
        "annotations": [{"image_id": 1, "file_name": "1.png", "segments_info": segments}],
        "categories": [{"id": 1, "name": "cat", "isthing": 1}, {"id": 9, "name": "sky", "isthing": 0}],
    }
    write_file(root / "annotations/panoptic_val.json", json.dumps(content))
    expected_boxes = [("cat", 5, 20, 15, 30), ("cat", 15, 20, 40, 30)]
    if has_instance_file:
        write_coco_file(root / "annotations/instances_val.json", [(0, 1, [1, 1, 5, 5])], ["1.jpg"])
        expected_boxes = [("cat", 1, 1, 6, 6)]
    result = siftlake.ingest(lake, root)
    values, legend = get_masks(lake)["val/1.jpg"]
    assert (result.added, result.annotations.problems, get_boxes(lake)) == (1, [], {"val/1.jpg": expected_boxes})
    assert [legend[values[row, 10]] for row in (0, 15, 25)] == ["sky", "void", "cat"]


def test_a_json_file_with_too_many_objects_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_JSON_OBJECT_COUNT", 5)
    with pytest.raises(SiftlakeError, match="limit of 5 JSON objects"):
        read_annotation_file(write_coco_file(tmp_path / "a.json", [(0, 1, [1, 1, 5, 5])] * 3))
