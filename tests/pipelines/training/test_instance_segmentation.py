"""An instance segmenter through `train`, `evaluate`, `predict`, `export`, `audit` and `select`."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from siftlake.formats.annotations import geometry
from siftlake.training import runtime
from tests.support.basics import query_rows, write_file
from tests.support.coco_results import run_pycocotools
from tests.support.learnable_sets import create_scene, write_detection_set

IMAGE_COUNT = 40
PREDICTED_OBJECTS = "predicted_boxes JOIN samples ON id = sample_id"


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory, tiny_vit):
    """A third of the training objects have only a box."""
    root = tmp_path_factory.mktemp("instances")
    path = write_detection_set(root / "set", IMAGE_COUNT) / "train/_annotations.coco.json"
    coco = json.loads(path.read_text())
    for annotation in coco["annotations"][::3]:
        del annotation["segmentation"]
    write_file(path, json.dumps(coco))
    write_file(root / "set/train/101.png", Image.fromarray(create_scene(101)[0]))
    siftlake.ingest(root / "lake", root / "set")
    siftlake.embed(root / "lake", encoder=tiny_vit, precision="fp32")
    return root, siftlake.train(root / "lake", task="instance", size=96, epochs=16, batch=4, flips=True)


def test_mask_map_equals_pycocotools(segmenter):
    root, result = segmenter
    assert "14 of 42 training objects have no outline" in " ".join(result.notes)
    query = f"SELECT path, label, confidence, outline::VARCHAR FROM {PREDICTED_OBJECTS} WHERE split = 'test'"
    results = [
        {"image_id": int(path[-7:-4]), "category_id": result.classes.index(label), "score": confidence}
        | {"segmentation": json.loads(outline)}
        for path, label, confidence, outline in query_rows(root / "lake", query)
    ]
    truth = json.loads((root / "set/test/_annotations.coco.json").read_text()) | {"info": {}}
    truth["annotations"] = [entry | {"id": entry["id"] + 1, "area": 1, "iscrowd": 0} for entry in truth["annotations"]]
    score = siftlake.evaluate(root / "lake").score
    assert [score.map50_95, score.map50] == pytest.approx(run_pycocotools(truth, results, "segm").stats[:2], abs=1e-9)
    assert score.map50 > 0.9
    assert score.map50_95 != score.box_map50_95


@pytest.mark.long
def test_export_predicts_the_same_masks_on_a_resized_image(segmenter, tmp_path):
    lake, pixels = segmenter[0] / "lake", create_scene(301)[0].repeat(3, axis=0).repeat(2, axis=1)
    rows = siftlake.predict(lake, write_file(tmp_path / "large.png", Image.fromarray(pixels))).predictions
    siftlake.export(lake, tmp_path / "out", format="onnx")
    outline_lists = [row.outline for row in rows], runtime.load(tmp_path / "out")(pixels).outlines
    masks, exported_masks = (
        np.dstack([geometry.rasterise_outline(geometry.parse_outline(text), 192, 192) for text in outlines])
        for outlines in outline_lists
    )
    assert sorted(row.label for row in rows) == ["blue", "red"]
    assert (masks == exported_masks).mean() > 0.999
    assert (masks.any(axis=2) == (np.ptp(pixels, axis=2) > 200)).mean() > 0.95


def test_audit_flags_a_wrong_outline_and_select_queues_objects(segmenter, lake, tmp_path):
    shutil.copytree(segmenter[0] / "lake", lake)
    query = f"SELECT path, label, x1, y1, x2, y2 FROM {PREDICTED_OBJECTS} WHERE split = 'val' ORDER BY confidence DESC"
    path, label, x1, y1, x2, y2 = query_rows(lake, query)[0]
    coco = json.loads((segmenter[0] / "set/val/_annotations.coco.json").read_text())
    for entry in coco["annotations"]:
        if (entry["image_id"], segmenter[1].classes[entry["category_id"]]) == (int(path[-7:-4]), label):
            entry["segmentation"] = [[x1, y1, x2, y1, x2, y1 + (y2 - y1) / 4]]
    siftlake.label(lake, write_file(tmp_path / "a.json", json.dumps(coco)), review=True)
    siftlake.audit(lake)
    query = "SELECT path, suggestion FROM issues JOIN samples ON id = sample_id WHERE kind = 'model_disagrees'"
    ((flagged_path, suggestion),) = query_rows(lake, query)
    assert (flagged_path, suggestion.startswith(f"the outline of {label}")) == (path, True)
    selection = siftlake.select(lake, 3, task="instance")
    assert (selection.task, [pick.path for pick in selection.picks]) == ("detect", ["train/101.png"])


def test_training_needs_outlines_and_keeps_its_task_by_default(segmenter):
    lake = segmenter[0] / "lake"
    assert siftlake.outlook(lake).figure == "mask mAP at 0.5"
    assert siftlake.train(lake, size=96, epochs=16, batch=4, flips=True).model == segmenter[1].model
    with pytest.raises(SiftlakeError, match="needs outlines on at least 4 training images"):
        siftlake.train(lake, task="instance", where="path < 'train/006' OR path LIKE '%/008.png'")


def test_torch_dataset_marks_objects_without_an_outline(segmenter):
    data = siftlake.torch_dataset(segmenter[0] / "lake", where="path = 'train/003.png'", task="instance")
    _, target = data[0]
    assert target["has_outline"].tolist() == [False, True]
    assert target["masks"].sum(dim=(1, 2)).tolist() == [(x2 - x1) ** 2 for _, x1, _, x2, _ in create_scene(3)[1]]
