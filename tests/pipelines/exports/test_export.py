import io
import json

import numpy as np
import polars as pl
import pytest
from PIL import Image
from pycocotools.coco import COCO

import siftlake
from siftlake import SiftlakeError
from siftlake.media.image import decode_image
from tests.support.annotations import create_striped_mask, write_coco_file, write_images
from tests.support.basics import create_image, encode_image, query_rows, read_all_files, write_file


@pytest.fixture
def class_lake(lake, photos):
    siftlake.ingest(lake, photos, labels="folders")
    return lake


def list_relative_paths(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


def test_a_selection_is_exported_byte_for_byte_without_modifying_the_lake(class_lake, photos, tmp_path):
    original_files = read_all_files(class_lake)
    siftlake.export(class_lake, tmp_path / "out", format="folders", where="label = 'red' AND path LIKE '%00_.png'")
    assert list_relative_paths(tmp_path / "out") == [f"red/00{index}.png" for index in range(4)]
    assert (tmp_path / "out/red/000.png").read_bytes() == (photos / "red/000.png").read_bytes()
    assert read_all_files(class_lake) == original_files


def test_parquet_preserves_annotators_and_label_sets_and_other_formats_report_the_loss(class_lake, tmp_path):
    label_table = write_file(
        tmp_path / "t.csv", "file,annotator,label,site\nred/000.png,ann,a,n\nred/000.png,bo,b,n\nred/001.png,bo,b,s"
    )
    siftlake.label(class_lake, label_table)
    siftlake.label(class_lake, label_table, label_set="face", review=True)
    for annotator in ("ann", "bo"):
        siftlake.label(
            class_lake,
            write_coco_file(tmp_path / "a.json", [(0, 1, [1, 1, len(annotator), 5])], ["red/000.png"]),
            annotator=annotator,
        )
    assert not siftlake.export(class_lake, tmp_path / "out", format="parquet").lost
    assert pl.read_parquet(tmp_path / "out/samples.parquet")["label"].to_list()[-4:] == ["b", "b", "red", "red"]
    siftlake.ingest(tmp_path / "reimported", tmp_path / "out")
    for view in ("label_history", "labels", "boxes", "annotations"):
        columns = "COLUMNS('^(content_hash|meta|label|label_set|source|annotator|x2|objects|current)$')"
        query = f"SELECT {columns} FROM {view} JOIN samples ON id = sample_id ORDER BY ALL"
        assert query_rows(tmp_path / "reimported", query) == query_rows(class_lake, query)
    assert siftlake.export(class_lake, tmp_path / "plain", format="folders").lost == {
        "samples lost their boxes": 1,
        "samples lost their meta": 2,
        "samples lost their labels in other label sets": 2,
        "samples with several annotators have only their current label": 2,
    }


def test_conversion_between_polygons_and_masks_matches_pycocotools(lake, tmp_path):
    triangle = {"segmentation": [[5.5, 5, 60, 10, 30, 50.2]]}
    file = write_coco_file(
        write_images(tmp_path / "set", "a.png", "b.png") / "a.json",
        [(0, 2, triangle), (1, 1, [1, 1, 5, 5])],
        ["a.png", "b.png"],
    )
    siftlake.ingest(lake, file.parent)
    result = siftlake.export(lake, tmp_path / "masks", format="masks")
    source_coco = COCO(file)
    expected = source_coco.annToMask(source_coco.anns[0])
    assert np.array_equal(Image.open(tmp_path / "masks/masks/a.png"), 2 * expected)
    assert (result.masks, result.lost["samples lost their boxes, as not all have an outline"]) == (1, 1)
    siftlake.ingest(tmp_path / "reimported", tmp_path / "masks")
    siftlake.export(tmp_path / "reimported", tmp_path / "coco", format="coco")
    exported_coco = COCO(tmp_path / "coco/annotations/instances_default.json")
    (annotation,) = exported_coco.anns.values()
    assert np.array_equal(exported_coco.annToMask(annotation), expected)
    assert (exported_coco.cats[annotation["category_id"]]["name"], annotation["area"]) == ("dog", expected.sum())


def test_a_labelling_tool_gets_a_png_with_the_pixels_that_training_uses(lake, tmp_path):
    tiff_bytes = encode_image(Image.fromarray(create_striped_mask(0, 2000, 4095, dtype=np.uint16)), "TIFF")
    write_file(tmp_path / "set/deep.tif", tiff_bytes)
    siftlake.ingest(lake, tmp_path / "set")
    siftlake.export(lake, tmp_path / "out", format="label-studio")
    (task,) = json.loads((tmp_path / "out/tasks.json").read_text())
    exported_image = Image.open(io.BytesIO((tmp_path / "out" / task["data"]["image"].partition("?d=")[2]).read_bytes()))
    assert (exported_image.format, np.array_equal(exported_image, decode_image(tiff_bytes).rgb)) == ("PNG", True)


def test_a_modified_original_is_skipped(class_lake, photos, tmp_path):
    write_file(photos / "red/000.png", create_image(77))
    result = siftlake.export(class_lake, tmp_path / "out", format="csv")
    assert result.skipped == {str(photos / "red/000.png"): "changed since it was ingested"}
    assert len(pl.read_csv(tmp_path / "out/labels.csv")) == result.samples == 11


def test_class_names_cannot_cause_path_traversal_or_formula_injection(lake, tmp_path):
    siftlake.ingest(lake, write_images(tmp_path / "set", "a.png", "b.png", "c.png", "d.png"))
    siftlake.label(
        lake, write_file(tmp_path / "t.csv", "file,label\na.png,../../x\nb.png,/etc\nc.png,..\nd.png,=cmd()")
    )
    output_directory = tmp_path / "deep/er/out"
    siftlake.export(lake, output_directory, format="folders")
    assert list_relative_paths(tmp_path / "deep") == [
        f"er/out/{name}" for name in list_relative_paths(output_directory)
    ]
    assert [name.count("/") for name in list_relative_paths(output_directory)] == [1] * 4
    siftlake.export(lake, tmp_path / "table", format="csv", images=False)
    assert list_relative_paths(tmp_path / "table") == ["labels.csv"]
    assert ",'=cmd()," in (tmp_path / "table/labels.csv").read_text()


def test_a_failed_export_leaves_no_directory(small_lake, tmp_path):
    siftlake.label(small_lake, write_file(tmp_path / "t.csv", f"file,label\nred/000.png,{'x' * 300}"))
    with pytest.raises(SiftlakeError, match="too long"):
        siftlake.export(small_lake, tmp_path / "out", format="folders")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("directory_name", "options", "message"),
    [
        ("photos", {"format": "csv"}, "never overwrites"),
        ("out", {"format": "tfrecord"}, "Choose one of 'folders'"),
        ("out", {"format": "yolo"}, "'yolo' stores boxes, and no selected sample has any"),
        ("out", {"format": "coco", "task": "classify"}, "cannot store class labels"),
        ("out", {"format": "cvat", "queue": True}, "siftlake select"),
        ("out", {"format": "csv", "where": "label = 'pink'"}, "No sample matches"),
        ("out", {"format": "csv", "label_set": "defualt"}, "no label set 'defualt'"),
    ],
)
def test_the_error_for_an_invalid_export_states_the_cause(class_lake, tmp_path, directory_name, options, message):
    with pytest.raises(SiftlakeError, match=message):
        siftlake.export(class_lake, tmp_path / directory_name, **options)
    assert not (tmp_path / "out").exists()
