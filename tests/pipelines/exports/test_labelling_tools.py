"""Round trips of the queue through Label Studio and CVAT, and imports of the files that those tools write."""

import json
import shutil
from xml.etree import ElementTree
from zipfile import ZipFile

import pytest

import siftlake
from tests.support.annotations import get_boxes, get_class_names, get_object_counts, write_images
from tests.support.basics import create_class_directories, get_labels_by_path, query_rows, query_value, write_file


@pytest.fixture(scope="module")
def _queued_lake_template(tmp_path_factory, tiny_vit):
    root = tmp_path_factory.mktemp("template")
    create_class_directories(root / "photos", 4)
    table = write_file(
        root / "t.csv", "file,label\nred/000.png,red\nred/001.png,red\nblue/000.png,blue\nblue/001.png,blue"
    )
    assert siftlake.run(root / "lake", root / "photos", labels=table, n=4, encoder=tiny_vit).train
    return root / "lake"


@pytest.fixture
def queued_lake(_queued_lake_template, lake):
    """A lake with a model, and four samples in its queue."""
    return shutil.copytree(_queued_lake_template, lake)


def query_new_labels(lake):
    return query_rows(
        lake,
        "SELECT sample_id, label, source, annotator FROM label_history WHERE run LIKE 'label%' ORDER BY created_at",
    )


def build_choice(label, control="label"):
    return {"type": "choices", "from_name": control, "to_name": "image", "value": {"choices": [label]}}


def test_label_studio_gets_predictions_and_only_submitted_annotations_are_imported(queued_lake, tmp_path):
    result = siftlake.export(queued_lake, tmp_path / "out", format="label-studio", queue=True)
    tasks = json.loads((tmp_path / "out/tasks.json").read_text())
    ids = [task["data"]["sample_id"] for task in tasks]
    assert (result.suggestions, ids) == (
        4,
        [sample_id for (sample_id,) in query_rows(queued_lake, "SELECT sample_id FROM queue")],
    )
    assert all(
        "annotations" not in task and task["predictions"][0]["model_version"].startswith("train-") for task in tasks
    )
    assert not siftlake.label(queued_lake, tmp_path / "out/tasks.json").labels.added
    typed_class = {"type": "textarea", "from_name": "new_class", "value": {"text": ["green"]}}
    submission = {"completed_by": {"id": 1, "email": "ann@example.org"}, "lead_time": 2.5}
    tasks[0]["annotations"] = [
        submission | {"result": [build_choice("red")]},
        {"completed_by": 2, "result": [build_choice("blue")]},
    ]
    tasks[1] = {
        "data": {"image": f"/data/upload/3/0a1b2c3d-{ids[1]}.png"},
        "annotations": [submission | {"result": [build_choice("red"), typed_class]}],
    }
    tasks[2]["annotations"] = [submission | {"result": [build_choice("red")], "was_cancelled": True}]
    tasks[3]["annotations"] = [{"completed_by": 1, "parent_prediction": 9, "result": [build_choice("red")]}]
    assert (
        siftlake.label(queued_lake, write_file(tmp_path / "export.json", json.dumps(tasks))).annotations.suggestions
        == 1
    )
    assert query_new_labels(queued_lake) == [
        (ids[0], "red", "person", "ann@example.org"),
        (ids[0], "blue", "person", "2"),
        (ids[1], "green", "person", "ann@example.org"),
    ]
    assert query_value(queued_lake, "SELECT count(*) FROM queue") == 2


def test_cvat_suggestions_are_imported_only_if_edited_or_accepted(queued_lake, tmp_path):
    siftlake.export(queued_lake, tmp_path / "out", format="cvat", queue=True)
    root = ElementTree.parse(tmp_path / "out/annotations.xml").getroot()
    tags = root.findall("image/tag")
    ids = [image.get("name").removesuffix(".png") for image in root.iter("image")]
    assert [tag.get("source") for tag in tags] == ["auto"] * 4
    attributes_by_label = {
        label["name"]: label["attributes"] for label in json.loads((tmp_path / "out/labels.json").read_text())
    }
    assert [attribute["name"] for attribute in attributes_by_label[tags[0].get("label")]] == [
        entry.get("name") for entry in tags[0]
    ]
    for tag in tags:
        tag.set("source", "file")  # as CVAT marks whatever was uploaded
    tags[0].find("attribute[@name='accepted']").text = "true"
    tags[1].set("label", "green")
    with ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("annotations.xml", ElementTree.tostring(root))
        archive.writestr("../escape.txt", "x")
    assert siftlake.label(queued_lake, tmp_path / "export.zip", annotator="bo").annotations.suggestions == 2
    assert query_new_labels(queued_lake) == [
        (ids[0], tags[0].get("label"), "person", "bo"),
        (ids[1], "green", "person", "bo"),
    ]
    assert (
        siftlake.label(queued_lake, tmp_path / "export.zip", annotator="bo", accept_suggestions=True).labels.added == 2
    )
    assert not [*tmp_path.parent.glob("escape.txt"), *tmp_path.rglob("escape.txt")]


@pytest.mark.parametrize(("format_name", "file_name"), [("cvat", "annotations.xml"), ("label-studio", "tasks.json")])
def test_importing_an_old_export_does_not_revert_a_correction(queued_lake, tmp_path, format_name, file_name):
    siftlake.export(queued_lake, tmp_path / "out", format=format_name, where="label IS NOT NULL")
    siftlake.label(queued_lake, write_file(tmp_path / "fix.csv", "file,label\nred/000.png,blue"))
    counts = siftlake.label(queued_lake, tmp_path / "out" / file_name).labels
    assert (counts.added, counts.outranked, get_labels_by_path(queued_lake)["red/000.png"]) == (0, 1, "blue")


def test_label_studio_regions_and_multiple_controls_are_imported(lake, tmp_path):
    def build_region(region_type, region_id, **value):
        return {"id": region_id, "type": region_type, "original_width": 192, "original_height": 144, "value": value}

    results = [
        build_region("rectanglelabels", "a", x=25, y=50, width=50, height=25, rectanglelabels=["plain"]),
        build_region("rectanglelabels", "b", x=50, y=0, width=25, height=50, rotation=90, rectanglelabels=["turned"]),
        build_region("ellipse", "c", x=50, y=50, radiusX=25, radiusY=25),
        build_region("labels", "c", labels=["round"]),
        build_region("keypointlabels", "d", x=1, y=1, keypointlabels=["eye"]),
        build_choice("yes", "broken") | {"id": "a"},
        build_choice("bath", "type"),
        build_choice("front", "face"),
    ]
    tasks = [
        {"data": {"img": "s3://bucket/a%20b.png"}, "annotations": [{"completed_by": 1, "result": results}]},
        {"data": {"image": "/data/upload/1/0a1b2c3d-c.png"}, "annotations": [{"completed_by": 1, "result": []}]},
        {"data": {"image": "/data/local-files/?d=set/d.png"}, "annotations": []},
    ]
    write_file(write_images(tmp_path / "set", "a b.png", "c.png", "d.png") / "export.json", json.dumps(tasks))
    assert siftlake.ingest(lake, tmp_path / "set").annotations.left_out == {"keypointlabels results": 1}
    assert get_boxes(lake) == {
        "a b.png": [("plain", 24, 36, 72, 54), ("round", 24, 18, 72, 54), ("turned", 12, 0, 48, 24)]
    }
    assert get_object_counts(lake) == {"a b.png": 3, "c.png": 0, "d.png": None}
    assert query_rows(lake, "SELECT label_set, label FROM labels ORDER BY 1") == [("face", "front"), ("type", "bath")]
    assert query_value(lake, "SELECT max(attributes->>'broken') FROM boxes") == "yes"


def test_cvat_shapes_are_imported(lake, tmp_path):
    shapes = {
        "a.png": '<box label="turned" xtl="30" ytl="20" xbr="50" ybr="30" rotation="90"/>'
        '<mask label="mask" rle="1, 2, 3" left="10" top="20" width="3" height="2"/>'
        '<box label="auto" source="auto" occluded="1" xtl="1" ytl="1" xbr="2" ybr="2"/>',
        "b.png": '<polyline label="line" points="1,1;2,2"/>',
        "c.png": '<box label="auto" source="auto" xtl="1" ytl="1" xbr="2" ybr="2"/>',
        "d.png": "",
    }
    body = "".join(
        f'<image name="{name}" width="96" height="72">{elements}</image>' for name, elements in shapes.items()
    )
    meta = "<meta><task><labels><label><name>unused</name></label></labels></task></meta>"
    write_file(write_images(tmp_path / "set", *shapes) / "a.xml", f"<annotations>{meta}{body}</annotations>")
    counts = siftlake.ingest(lake, tmp_path / "set").annotations
    assert get_boxes(lake) == {"a.png": [("auto", 1, 1, 2, 2), ("mask", 11, 20, 13, 21), ("turned", 35, 15, 45, 35)]}
    assert list(get_object_counts(lake).values()).count(None) == 3
    assert (counts.suggestions, counts.left_out, get_class_names(lake)[0]) == (1, {"polyline shapes": 1}, "unused")


def test_a_real_cvat_export_matches_its_coco_export(tmp_path, real_data):
    write_images(tmp_path / "set", *(f"OIG ({number}).jpg" for number in range(1, 13)), size=(173, 173))
    query = (
        "SELECT sample_id, label, round(COLUMNS('^[xy]'), 6) FROM boxes WHERE label IN ('Car', 'Person') ORDER BY ALL"
    )
    boxes_per_file = []
    for name in ("cvat_boxes.xml", "cvat_boxes_as_coco.json"):
        siftlake.ingest(tmp_path / name, tmp_path / "set", labels=real_data / "exports" / name)
        boxes_per_file.append(query_rows(tmp_path / name, query))
    assert (len(boxes_per_file[0]), boxes_per_file[0]) == (100, boxes_per_file[1])
