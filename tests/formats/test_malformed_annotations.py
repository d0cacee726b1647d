"""Any annotation file yields labels or one error message, quickly, and without resolving external references."""

import os
import random
import re
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

import siftlake
from siftlake import SiftlakeError
from siftlake.formats import annotation_directory
from siftlake.formats.annotation_file import read_annotation_file
from siftlake.formats.annotations import documents
from siftlake.formats.annotations.coordinates import CoordinateTransform, SizeMismatchError, transform_shapes
from siftlake.formats.annotations.schema import ClassInfo, ExportSelection
from siftlake.formats.export_formats import FORMATS, assign_export_paths, count_export_losses
from siftlake.formats.paths.annotation_matcher import AnnotationMatcher
from siftlake.formats.paths.listing import list_files
from tests.support.annotations import IMAGE_SIZE, get_boxes, write_coco_file, write_images
from tests.support.basics import write_file

VALUE_PATTERN = re.compile(rb'(?<=[:=,\[])"[^"]*"(?!:)|[-\d.]+|(?<=>)[^<\s]+')
STRUCTURE_PATTERN = re.compile(rb"\[[^\[\]]*\]|\{[^{}]*\}|<[^<>]*>|\w+")
EDGE_CASE_VALUES = [
    *b'-1 0 1e999 NaN null true [] {} [[]] [[1]] [null] "" "x" "\\ud800" "\\u0000" "../../x" <a/> </ & \xff'.split(),
    *(b"9" * 30, b'"' + b"9" * 30 + b'"', b'"-1"', b'"nan"', b'"1e308"', b"1e308"),
    *(b'{"size":[9,9],"counts":"o"}', b"", b"\n"),
]
MUTATED_FILES = [
    ("coco", "annotations/instances_default.json"),
    ("yolo", "labels/train/a.txt"),
    ("yolo-seg", "labels/train/a.txt"),
    ("yolo", "data.yaml"),
    ("voc", "Annotations/a.xml"),
    ("masks", "classes.csv"),
    ("cvat", "annotations.xml"),
    ("label-studio", "tasks.json"),
]


@pytest.fixture(scope="module")
def annotated_lake(tmp_path_factory):
    root = tmp_path_factory.mktemp("annotated_lake")
    shapes = [
        {"bbox": [1, 1, 20, 30], "segmentation": [[1, 1, 21, 1, 1, 31]], "attributes": {"occluded": "1", "a": "b"}},
        {"segmentation": {"size": [72, 96], "counts": [730, 20, 6162]}},
    ]
    names = ["a.png", "b.png"]
    write_coco_file(
        write_images(root / "set", *names) / "a.json",
        [(0, 1, shapes[0]), (0, 2, shapes[1]), (1, 1, [1, 1, 5, 5])],
        names,
    )
    siftlake.ingest(root / "lake", root / "set", labels=write_file(root / "t.csv", "file,label\na.png,cat"))
    return root / "lake"


def mutate_content(content, rng):
    """Replace one token with an edge case. It is usually a value, so that the syntax stays valid."""
    pattern = rng.choice([VALUE_PATTERN, VALUE_PATTERN, STRUCTURE_PATTERN])
    match = rng.choice(list(pattern.finditer(content)))
    return content[: match.start()] + rng.choice(EDGE_CASE_VALUES) + content[match.end() :]


def write_every_object_format(parsed, output_directory):
    """Check that every writer accepts the shapes that a reader has accepted."""
    items = []
    for item in (item for item in parsed.items if item.shapes):
        try:
            transform = CoordinateTransform.from_sizes(
                (item.width, item.height), IMAGE_SIZE, lambda: 6, item.is_relative
            )
        except SizeMismatchError:
            continue
        transform_shapes(item, transform)
        item.shapes = [shape for shape in item.shapes if not shape.fault]
        assert all(0 <= shape.x1 < shape.x2 <= 96 and 0 <= shape.y1 < shape.y2 <= 72 for shape in item.shapes)
        item.width, item.height = IMAGE_SIZE
        item.sample_id = f"s{len(items)}"
        item.label = None
        items.append(item)
    classes = [ClassInfo("detect", label) for label in {shape.label for item in items for shape in item.shapes}]
    for format_name in ("coco", "yolo-seg", "voc", "cvat", "label-studio"):
        for item in items:
            item.name = "a.png"
        count_export_losses(items, FORMATS[format_name])
        assign_export_paths(items, FORMATS[format_name])
        FORMATS[format_name].write(ExportSelection(items, classes, ["detect"]), output_directory)


@pytest.mark.parametrize(("format_name", "file_name"), MUTATED_FILES)
def test_a_mutated_file_is_read_or_rejected_without_a_crash(annotated_lake, tmp_path, format_name, file_name):
    root = tmp_path / "set"
    siftlake.export(annotated_lake, root, format=format_name)
    listing = list_files(root, "marker")
    original_content = (root / file_name).read_bytes()
    rng = random.Random(0)
    outcomes = set()
    for _ in range(int(os.environ.get("SIFTLAKE_FUZZ", 150))):
        (root / file_name).write_bytes(mutate_content(original_content, rng))
        for parsed in annotation_directory.find_annotations(root, listing):
            AnnotationMatcher(listing.files.with_columns(id="origin")).match(parsed.items)
            write_every_object_format(parsed, tmp_path / "written")
            outcomes.add((bool(parsed.unreadable_files), any(item.shapes or item.mask for item in parsed.items)))
    assert any(is_rejected for is_rejected, _ in outcomes)
    assert (False, True) in outcomes


NESTED_ENTITIES = "".join(f'<!ENTITY a{level} "{f"&a{level - 1};" * 10}">' for level in range(1, 10))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", "<annotations>" + "<a>" * 300 + "</a>" * 300 + "</annotations>", "deeper than 256"),
        (
            "a.xml",
            f'<!DOCTYPE x [<!ENTITY a0 "ha">{NESTED_ENTITIES}]><annotations><image name="&a9;"/></annotations>',
            "entit",
        ),
        (
            "a.xml",
            '<!DOCTYPE x [<!ENTITY e SYSTEM "secret.txt">]><annotation><object><name>&e;</name></object></annotation>',
            "entities",
        ),
        ("a.json", '{"images":' + "[" * 200_000, "nested too deeply"),
        ("a.json", '{"images": [{"file_name": "a.png"}]}', "missing required field `id`"),
        ("a.json", '[{"image": "a.png", "label": []}]', "not JSON-MIN"),
        ("a.json", '{"images": [{"id": 1, "file_na', "Unterminated string"),
        ("a.zip", "text", "not a zip"),
        ("a.pdf", "text", "in no format"),
    ],
    ids=range(9),
)
def test_the_error_for_a_malformed_file_states_the_cause(tmp_path, name, content, message):
    with pytest.raises(SiftlakeError, match=message):
        read_annotation_file(write_file(tmp_path / name, content))


@pytest.mark.parametrize("name", ["a.json", "a.xml"])
def test_an_oversized_file_is_rejected_before_it_is_read(tmp_path, name):
    os.truncate(write_file(tmp_path / name, "<annotation>"), 2**40)
    with pytest.raises(SiftlakeError, match="larger than the limit"):
        read_annotation_file(tmp_path / name)


def test_the_size_limit_applies_to_the_uncompressed_size_of_a_zip(tmp_path, monkeypatch):
    monkeypatch.setitem(documents.MAX_BYTES_BY_SUFFIX, ".xml", 2**20)
    with ZipFile(tmp_path / "a.zip", "w", ZIP_DEFLATED) as archive:
        archive.writestr("annotations.xml", " " * 2**21)
    with pytest.raises(SiftlakeError, match="limit of 1 MiB"):
        read_annotation_file(tmp_path / "a.zip")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_paths_and_urls_in_a_file_are_never_opened(lake, tmp_path, encoding):
    write_images(tmp_path, "outside.png", "set/a.png")
    names = ["../outside.png", str(tmp_path / "outside.png"), "http://localhost:1/b.png", "a.png"]
    file = write_coco_file(tmp_path / "set/a.json", [(index, 1, [1, 1, 5, 5]) for index in range(4)], names)
    write_file(file, file.read_text().encode(encoding))
    result = siftlake.ingest(lake, tmp_path / "set")
    assert (result.added, len(result.annotations.problems), list(get_boxes(lake))) == (1, 3, ["a.png"])
