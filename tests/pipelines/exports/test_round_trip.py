"""Exporting and ingesting again preserves every label that the format supports, and each loss is reported."""

import csv
import json
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

import siftlake
from tests.support.annotations import (
    IMAGE_SIZE,
    create_striped_mask,
    get_class_names,
    get_masks,
    get_pixel_classes,
    write_coco_file,
)
from tests.support.basics import create_image, query_rows, write_file

CLASS_NAMES = ["=1+1", "<b>", "../x", "a'b", "007", "NA", "train", "unlabelled", "50%2F", 'é "猫", 2']
IMAGE_NAMES = ["a.png", "a.jpg", "A b/[x] 50%.png", "it's/é猫.png", "day2/a.png", "-rf.png"]
CLASS_FORMATS = ("folders", "csv", "cvat", "label-studio", "parquet")
MIXED_SPLITS = ("train", "val", "test") * 2
CLASS_LISTS = st.lists(st.sampled_from(CLASS_NAMES), min_size=2, max_size=5, unique=True)
# An example takes seconds, so there are few of them and a failure is not shrunk.
ROUND_TRIP_SETTINGS = settings(max_examples=2, phases=[Phase.explicit, Phase.generate])


def repeat_per_image(strategy):
    return st.tuples(*[strategy] * len(IMAGE_NAMES))


SPLIT_ASSIGNMENTS = repeat_per_image(st.sampled_from(["train", "val", "test"]))


def write_source_images(source, splits):
    """Write each of IMAGE_NAMES under the directory of its split, and return their relative paths."""
    paths = [f"{split}/{name}" for split, name in zip(splits, IMAGE_NAMES, strict=True)]
    for seed, path in enumerate(paths):
        write_file(source / path, create_image(seed))
    return paths


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def export_and_ingest(lake, format_name, **ingest_options):
    """Return the result of exporting `lake`, and a new lake that has ingested the export."""
    output_directory = lake.with_name(format_name)
    new_lake = lake.with_name(f"lake-{format_name}")
    export_result = siftlake.export(lake, output_directory, format=format_name)
    ingest_result = siftlake.ingest(new_lake, output_directory, **ingest_options)
    assert not ingest_result.rejected, format_name
    assert not (ingest_result.annotations and ingest_result.annotations.problems), format_name
    return export_result, new_lake


@pytest.mark.long
@ROUND_TRIP_SETTINGS
@example(labels=(*CLASS_NAMES[:5], ""), splits=MIXED_SPLITS, format_names=CLASS_FORMATS)
@example(labels=(*CLASS_NAMES[5:], ""), splits=("test",) * 6, format_names=CLASS_FORMATS)
@given(
    labels=repeat_per_image(st.sampled_from([*CLASS_NAMES, ""])).filter(any),
    splits=SPLIT_ASSIGNMENTS,
    format_names=st.tuples(st.sampled_from(CLASS_FORMATS)),
)
def test_class_labels_round_trip(tmp_path_factory, labels, splits, format_names):
    root = tmp_path_factory.mktemp("round_trip")
    lake, source = root / "lake", root / "source"
    paths = write_source_images(source, splits)
    label_table = write_csv(root / "labels.csv", [("file", "label"), *zip(paths, labels, strict=True)])
    siftlake.ingest(lake, source, labels=label_table)
    query = "SELECT content_hash, label, split FROM samples LEFT JOIN labels ON id = sample_id ORDER BY ALL"
    expected_rows = query_rows(lake, query)
    assert sorted(label or "" for _, label, _ in expected_rows) == sorted(labels)
    label_sources = {"folders": "folders", "csv": root / "csv/labels.csv"}
    for format_name in format_names:
        result, new_lake = export_and_ingest(lake, format_name, labels=label_sources.get(format_name))
        assert (query_rows(new_lake, query), result.lost) == (expected_rows, {}), format_name


class CocoObject(NamedTuple):
    class_index: int
    fields: dict[str, Any]  # of a COCO annotation
    features: set[str]  # those of its features that not every format preserves


class StoredObject(NamedTuple):
    split: str
    label: str
    box: list[float]
    outline: Any
    iscrowd: bool
    attributes: dict[str, str]


@st.composite
def draw_coco_object(draw):
    x, y, width, height = (draw(st.integers(1, max_value * 100)) / 100 for max_value in (50, 30, 45, 40))
    geometry_type = draw(st.sampled_from(["box", "box", "polygon", "multipolygon", "rle"]))
    if geometry_type == "box":
        fields = {"bbox": [x, y, width, height]}
    elif geometry_type == "rle":
        pixels = np.zeros(IMAGE_SIZE[::-1], np.uint8, order="F")
        pixels[int(y) : int(y) + 9, int(x) : int(x) + 9] = 1
        pixels[int(y) + 3, int(x) + 3] = 0  # a hole
        fields = {"segmentation": {"size": IMAGE_SIZE[::-1], "counts": coco_mask.encode(pixels)["counts"].decode()}}
    else:
        triangle = [round(value, 2) for value in (x, y, x + width + 1, y, x, y + height + 1)]
        fields = {"segmentation": [triangle] if geometry_type == "polygon" else [triangle, [0, 0, 9, 0, 0, 9]]}
    features = {geometry_type} - {"box"}
    for name, value in (("iscrowd", 1), ("attributes", {"difficult": "1", "make": "<a&b>"})):
        if draw(st.integers(0, 4)) == 4:
            fields[name] = value
            features.add(name)
    return CocoObject(draw(st.integers(0, 4)), fields, features)


PRESERVED_FEATURES = {
    "coco": {"polygon", "multipolygon", "rle", "iscrowd", "attributes"},
    "parquet": {"polygon", "multipolygon", "rle", "iscrowd", "attributes"},
    "cvat": {"polygon", "multipolygon", "rle", "attributes"},
    "label-studio": {"polygon", "rle"},
    "voc": {"attributes"},
    "yolo": set(),
    "yolo-seg": {"polygon"},
}
# A feature -> a word that the report of its loss must contain.
LOSS_KEYWORDS = {
    "polygon": "polygon",
    "multipolygon": "outlines",
    "rle": "RLE",
    "iscrowd": "iscrowd",
    "attributes": "attributes",
}
EXAMPLE_OBJECTS = [
    CocoObject(
        0, {"bbox": [3.9, 0.01, 21.33, 71.99], "attributes": {"difficult": "1", "make": "<a&b>"}}, {"attributes"}
    ),
    CocoObject(1, {"segmentation": [[1.5, 1, 20, 1, 1, 30.25]]}, {"polygon"}),
    CocoObject(2, {"segmentation": [[1, 1, 20, 1, 1, 30], [40, 40, 60, 40, 60, 60]]}, {"multipolygon"}),
    CocoObject(3, {"segmentation": {"size": [72, 96], "counts": "jf0d0bP6"}, "iscrowd": 1}, {"rle", "iscrowd"}),
]


def load_stored_objects(lake):
    """Return each image's objects by content hash, in their stored order, which an SQL join would not preserve."""
    samples = {
        sample_id: fields for sample_id, *fields in query_rows(lake, "SELECT id, content_hash, split FROM samples")
    }
    query = """
        SELECT sample_id, label, [round(x1, 3), round(y1, 3), round(x2, 3), round(y2, 3)], outline, iscrowd, attributes
        FROM boxes"""
    objects_by_hash = {}
    for sample_id, label, box, outline, iscrowd, attributes in query_rows(lake, query):
        content_hash, split = samples[sample_id]
        stored_object = StoredObject(split, label, box, json.loads(outline or "null"), iscrowd, json.loads(attributes))
        objects_by_hash.setdefault(content_hash, []).append(stored_object)
    return objects_by_hash


def assert_same_boxes(actual_objects, expected_objects, format_name):
    for content_hash, objects in expected_objects.items():
        for expected, actual in zip(objects, actual_objects[content_hash], strict=True):
            assert (actual.split, actual.label) == (expected.split, expected.label), format_name
            is_multipolygon = isinstance(expected.outline, list) and len(expected.outline) > 1
            if not (is_multipolygon and format_name == "label-studio"):  # which rasterises it
                assert actual.box == expected.box, format_name


@ROUND_TRIP_SETTINGS
@example(
    class_names=CLASS_NAMES[:5],
    object_lists=(EXAMPLE_OBJECTS, [], None, EXAMPLE_OBJECTS[:1], None, []),
    splits=MIXED_SPLITS,
    format_names=tuple(PRESERVED_FEATURES),
)
@given(
    class_names=CLASS_LISTS,
    object_lists=repeat_per_image(st.none() | st.lists(draw_coco_object(), max_size=3)).filter(any),
    splits=SPLIT_ASSIGNMENTS,
    format_names=st.tuples(st.sampled_from(list(PRESERVED_FEATURES))),
)
def test_boxes_and_outlines_round_trip(tmp_path_factory, class_names, object_lists, splits, format_names):
    root = tmp_path_factory.mktemp("round_trip")
    lake, source = root / "lake", root / "source"
    paths = write_source_images(source, splits)
    objects_by_path = {path: objects for path, objects in zip(paths, object_lists, strict=True) if objects is not None}
    annotations = [
        (image_index, 1 + class_index % len(class_names), fields)
        for image_index, objects in enumerate(objects_by_path.values())
        for class_index, fields, _ in objects
    ]
    write_coco_file(source / "a.json", annotations, list(objects_by_path), class_names)
    assert siftlake.ingest(lake, source).annotations.boxes == len(annotations)
    expected_objects = load_stored_objects(lake)
    used_features = {feature for objects in objects_by_path.values() for entry in objects for feature in entry.features}
    empty_query = "SELECT content_hash FROM annotations JOIN samples ON id = sample_id WHERE objects = [] ORDER BY 1"
    expected_empty_images = query_rows(lake, empty_query)
    for format_name in format_names:
        result, new_lake = export_and_ingest(lake, format_name)
        actual_objects = load_stored_objects(new_lake)
        losses = " ".join(description for description in result.lost if "unlabelled" not in description)
        assert query_rows(new_lake, empty_query) == expected_empty_images, format_name
        assert format_name == "label-studio" or get_class_names(new_lake) == class_names, format_name
        lost_features = used_features - PRESERVED_FEATURES[format_name]
        assert all(LOSS_KEYWORDS[feature] in losses for feature in lost_features), (format_name, losses)
        assert (actual_objects == expected_objects) == (not losses), (format_name, losses)
        assert losses or not lost_features
        assert_same_boxes(actual_objects, expected_objects, format_name)


def load_masks_by_hash(lake):
    """Return each image's stored pixel values and the class of each pixel, as two dicts by content hash."""
    hashes = dict(query_rows(lake, "SELECT path, content_hash FROM samples"))
    masks = {hashes[path]: mask for path, mask in get_masks(lake).items()}
    pixel_values = {content_hash: values.tolist() for content_hash, (values, _) in masks.items()}
    return pixel_values, {content_hash: get_pixel_classes(mask) for content_hash, mask in masks.items()}


@pytest.mark.long
@ROUND_TRIP_SETTINGS
@example(
    class_names=CLASS_NAMES[5:],
    stripe_lists=([1, 2], None, [0, 5, 3], [4], None, [0, 1]),
    splits=MIXED_SPLITS,
    value_step=300,
)
@given(
    class_names=CLASS_LISTS,
    stripe_lists=repeat_per_image(st.none() | st.lists(st.integers(0, 5), min_size=1, max_size=4)).filter(any),
    splits=SPLIT_ASSIGNMENTS,
    value_step=st.sampled_from([1, 40, 300]),
)
def test_masks_round_trip(tmp_path_factory, class_names, stripe_lists, splits, value_step):
    root = tmp_path_factory.mktemp("round_trip")
    lake, source = root / "lake", root / "source"
    paths = write_source_images(source, splits)
    class_names = ["void", *class_names]
    for path, class_indices in zip(paths, stripe_lists, strict=True):
        if class_indices:
            values = [index % len(class_names) * value_step for index in class_indices]
            write_file(source / "masks" / f"{path}.png", Image.fromarray(create_striped_mask(*values, dtype=np.uint16)))
    class_rows = [(index * value_step, name) for index, name in enumerate(class_names)]
    write_csv(source / "classes.csv", [("value", "name"), *class_rows])
    assert siftlake.ingest(lake, source).annotations.masks == sum(map(bool, stripe_lists))
    expected_values, expected_classes = load_masks_by_hash(lake)
    for format_name in ("masks", "parquet"):
        result, new_lake = export_and_ingest(lake, format_name)
        assert load_masks_by_hash(new_lake) == (expected_values, expected_classes)
        assert get_class_names(new_lake, "segment") == class_names
        assert all("unlabelled" in description for description in result.lost)
    for format_name, file_name in (("cvat", "annotations.xml"), ("label-studio", "tasks.json")):
        result = siftlake.export(lake, root / format_name, format=format_name)
        assert "one region for each class" in " ".join(result.lost)
        counts = siftlake.label(lake, root / format_name / file_name, annotator=format_name).annotations
        _, actual_classes = load_masks_by_hash(lake)
        assert (counts.masks, actual_classes) == (len(expected_classes), expected_classes)
