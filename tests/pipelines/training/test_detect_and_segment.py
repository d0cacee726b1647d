"""Detectors and segmenters: training, export, and the use of their predictions by other commands."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from siftlake.engine import training_loop
from siftlake.training.planning import input_size
from siftlake.training.runtime import compute_box_iou
from siftlake.training.trainers import head_retraining
from tests.support.basics import query_rows, query_value, run_cli, write_file
from tests.support.learnable_sets import (
    create_mask,
    create_scene,
    get_split,
    write_detection_set,
    write_segmentation_set,
)
from tests.support.videos import write_video

IMAGE_COUNT = 60
PREDICTIONS = "predictions JOIN samples ON id = sample_id"
DISAGREEMENTS = "issues JOIN samples ON id = sample_id WHERE kind = 'model_disagrees'"
FAST_OPTIONS = {"size": 96, "epochs": 12, "batch": 4}


def create_lake(root, write_dataset, encoder):
    """Return an embedded lake with the data set from `write_dataset`, plus six unlabelled images."""
    write_dataset(root / "set", IMAGE_COUNT)
    image_directory = root / "set" / ("images/train" if write_dataset is write_segmentation_set else "train")
    for index in range(100, 106):
        write_file(image_directory / f"{index}.png", Image.fromarray(create_scene(index)[0]))
    siftlake.ingest(root / "lake", root / "set")
    siftlake.embed(root / "lake", encoder=encoder, precision="fp32")
    return root / "lake"


@pytest.fixture(scope="module")
def detector(tmp_path_factory, tiny_vit):
    lake = create_lake(tmp_path_factory.mktemp("boxes"), write_detection_set, tiny_vit)
    return lake, siftlake.train(lake, **FAST_OPTIONS)


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory, tiny_cnn):
    lake = create_lake(tmp_path_factory.mktemp("masks"), write_segmentation_set, tiny_cnn)
    return lake, siftlake.train(lake, **FAST_OPTIONS)


def run_exported_model(lake, output_directory, image):
    """Export the model, and return its script's output for `image` in a process without Siftlake or PyTorch."""
    siftlake.export(lake, output_directory, format="onnx")
    code = "import runpy, sys; sys.modules.update(siftlake=None, torch=None);"
    code += "runpy.run_path('predict.py', run_name='__main__')"
    return json.loads(subprocess.check_output([sys.executable, "-c", code, image], cwd=output_directory))


def get_corners(labelled_boxes):
    return np.array([box[1:] for box in labelled_boxes])


def test_detector_trains_on_empty_images_but_not_unlabelled_ones(detector):
    lake, result = detector
    assert (result.task, result.classes) == ("detect", ["red", "blue"])
    assert result.trained_on == sum(get_split(index) == "train" for index in range(IMAGE_COUNT))
    assert result.scores["test"].map50 > 0.9
    query = f"SELECT label, x1, y1, x2, y2 FROM {PREDICTIONS} WHERE path = 'train/{{}}.png' ORDER BY x1"
    assert query_rows(lake, query.format(104)) == [(None,) * 5]
    predicted_boxes = query_rows(lake, query.format(101))
    true_boxes = create_scene(101)[1]
    assert [box[0] for box in predicted_boxes] == ["red", "blue"]
    assert compute_box_iou(get_corners(predicted_boxes), get_corners(true_boxes)).diagonal().min() > 0.5


def test_exported_detector_predicts_same_boxes_on_resized_image(detector, tmp_path):
    image = write_file(tmp_path / "large.png", Image.fromarray(create_scene(301)[0]).resize((288, 192)))
    boxes = siftlake.predict(detector[0], image).predictions
    exported = run_exported_model(detector[0], tmp_path / "out", image)
    assert sorted(box.label for box in boxes) == sorted(exported["labels"]) == ["blue", "red"]
    corners = np.array([[box.x1, box.y1, box.x2, box.y2] for box in boxes])
    assert compute_box_iou(corners, np.array(exported["boxes"])).max(axis=1).min() > 0.9
    assert compute_box_iou(corners, 3 * get_corners(create_scene(301)[1])).max(axis=1).min() > 0.5


def test_audit_and_select_use_detector_predictions(detector, lake, tmp_path):
    shutil.copytree(detector[0], lake)
    path = query_value(
        lake,
        f"SELECT path FROM {PREDICTIONS} WHERE split = 'val' ORDER BY confidence DESC NULLS LAST LIMIT 1",
    )
    empty_annotations = {
        "images": [{"id": 1, "file_name": path}],
        "categories": [{"id": 0, "name": "red"}],
        "annotations": [],
    }
    siftlake.label(lake, write_file(tmp_path / "a.json", json.dumps(empty_annotations)), review=True)
    assert siftlake.audit(lake).issues["model_disagrees"] == 1
    assert "has no box" in query_value(
        lake,
        f"SELECT suggestion FROM {DISAGREEMENTS} AND path = '{path}'",
    )
    assert re.match("the model is unsure of (red|blue)|shows what", siftlake.select(lake, 1).picks[0].reason)


@pytest.mark.long
@pytest.mark.parametrize("fixture_name", ["detector", "segmenter"])
def test_undertrained_model_does_not_replace_better_incumbent(request, lake, fixture_name):
    template, incumbent = request.getfixturevalue(fixture_name)
    shutil.copytree(template, lake)
    result = siftlake.train(lake, size=32, epochs=1, batch=64, flips=False)
    comparison = result.contest
    assert (result.current, result.current_model, comparison.model) == (False, incumbent.model, incumbent.model)
    assert comparison.samples == incumbent.scores["val"].samples
    assert comparison.theirs == pytest.approx(incumbent.scores["val"].selection_metric, abs=1e-3)
    assert comparison.ours == pytest.approx(result.scores["val"].selection_metric, abs=1e-3)
    assert comparison.high < 0
    assert query_rows(lake, "SELECT DISTINCT model FROM predictions") == [(incumbent.model,)]


@pytest.mark.long
def test_simulate_and_outlook_support_masks(segmenter, lake, monkeypatch):
    monkeypatch.setattr(head_retraining, "STEPS_PER_RUN", 8)
    result = siftlake.simulate(shutil.copytree(segmenter[0], lake), 8, seeds=1)
    assert (result.figure, result.strategies["herding"].labels) == ("mIoU", [2, 4, 8])
    assert min(result.strategies["herding"].scores) > 0.1
    assert [point.score for point in siftlake.outlook(lake).curve] == [segmenter[1].scores["val"].miou]


def test_segmenter_ignores_void_and_matches_its_export(segmenter, tmp_path):
    lake, result = segmenter
    assert (result.task, result.classes) == ("segment", ["floor", "red", "blue"])
    assert result.scores["test"].miou > 0.8
    image, mask_path = query_rows(
        lake, "SELECT uri, mask FROM predictions JOIN samples ON id = sample_id WHERE path LIKE '%/101.png'"
    )[0]
    mask = np.asarray(Image.open(mask_path))
    assert (mask == create_mask(101))[4:].mean() > 0.95
    exported = run_exported_model(lake, tmp_path / "out", image)
    assert (mask == Image.open(tmp_path / "out" / exported["mask"])).mean() > 0.99
    evaluation = siftlake.evaluate(lake, by="folder")
    assert evaluation.score.miou == pytest.approx(result.scores["test"].miou)
    assert list(evaluation.slices) == ["images/test"]
    assert siftlake.check(lake).ok


@pytest.mark.long
def test_segmenter_trains_on_outlines_without_masks(detector, lake):
    shutil.copytree(detector[0], lake)
    result = siftlake.train(lake, task="segment", **FAST_OPTIONS | {"epochs": 6})
    assert sorted(result.classes) == ["background", "blue", "red"]
    assert result.scores["test"].miou > 0.7
    with pytest.raises(SiftlakeError, match="Pass --task"):
        siftlake.evaluate(lake)


def test_audit_flags_wrong_mask(segmenter, lake, tmp_path):
    shutil.copytree(segmenter[0], lake)
    write_file(
        tmp_path / "fix/masks/val/001.png",
        Image.fromarray(np.where(create_mask(1) == 0, 2, create_mask(1)).astype(np.uint8)),
    )
    shutil.copy(segmenter[0].parent / "set/classes.csv", tmp_path / "fix")
    siftlake.label(lake, tmp_path / "fix", review=True)
    siftlake.audit(lake)
    issues = query_rows(lake, f"SELECT path, suggestion FROM {DISAGREEMENTS}")
    assert issues == [("images/val/001.png", "mostly floor where the mask has blue")]


@pytest.mark.long
def test_predict_writes_mask_for_each_sampled_video_frame(segmenter, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", 20)
    with pytest.raises(SiftlakeError, match="--out"):
        siftlake.predict(segmenter[0], clip)
    process = run_cli("predict", clip, "--fps", 2, "--out", tmp_path / "out", "--lake", segmenter[0], "--json")
    frames = json.loads(process.stdout)["predictions"]
    assert [row["time_s"] for row in frames[:3]] == pytest.approx([0, 0.5, 1])
    assert all((tmp_path / "out" / row["mask"]).exists() for row in frames)


@pytest.mark.long
def test_tiled_deeplab_with_background_class_resumes_after_interruption(segmenter, lake, monkeypatch):
    def interrupt(step, completed, total):
        if step == "Fitting every layer" and completed > 50:
            raise KeyboardInterrupt

    shutil.copytree(segmenter[0], lake)
    monkeypatch.setattr(input_size, "MAX_TILE_SIDE", 64)
    monkeypatch.setattr(training_loop, "CHECKPOINT_SECONDS", 0.5)
    options = {"architecture": "deeplabv3", "background": True, "size": 96, "epochs": 2, "loss": "focal"}
    with pytest.raises(KeyboardInterrupt):
        siftlake.train(lake, **options, progress=interrupt)
    result = siftlake.train(lake, **options)
    config = json.loads(query_value(lake, f"SELECT card FROM models WHERE id = '{result.model}'"))
    assert config["tile"][1] < config["canvas"][1]
    assert result.stages[0].resumed
    assert [row["label"] for row in result.scores["val"].classes] == ["floor", "red", "blue", "background"]


@pytest.mark.long
def test_transformers_detector_trains_in_two_processes_and_exports(detector, lake, tmp_path):
    import transformers

    dimensions = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.YolosConfig(**dimensions, image_size=[64, 96], num_detection_tokens=5, num_labels=7)
    transformers.YolosForObjectDetection(config).save_pretrained(tmp_path / "yolos")
    transformers.YolosImageProcessor().save_pretrained(tmp_path / "yolos")
    shutil.copytree(detector[0], lake)
    result = siftlake.train(
        lake, architecture=str(tmp_path / "yolos"), size=96, epochs=6, batch=4, devices=2, where="split <> 'val'"
    )
    curve = result.stages[0].curve
    assert curve[-1]["loss"] < curve[0]["loss"]
    shutil.rmtree(tmp_path / "yolos")
    assert siftlake.export(lake, tmp_path / "out", format="onnx", model=result.model).difference < 1e-3
    with pytest.raises(SiftlakeError, match="Could not load the detector"):
        siftlake.train(lake, architecture=str(tmp_path))
