"""Prediction through a cached OpenVINO graph."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

import siftlake
from siftlake import SiftlakeError
from siftlake.lake.store import Lake
from siftlake.pipelines.models import graph_store, network_model
from siftlake.pipelines.models.network_model import NetworkModel
from siftlake.training.inference.graph_conversion import convert_network
from siftlake.training.networks.factory import create_network
from siftlake.training.runtime import ModelConfig
from tests.support.learnable_sets import create_scene, write_segmentation_set

CONFIGS = {
    "classify": ModelConfig.create_square("classify", ["a", "b"], 32),
    "segment": ModelConfig("segment", ["a", "b", "c"], (64, 96), (64, 64)),
    "detect": ModelConfig("detect", ["a", "b"], (64, 96), (64, 64)),
}
IMAGE_SIZE = 128, 192


@pytest.fixture(autouse=True)
def _convert_for_three_scenes(monkeypatch):
    monkeypatch.setattr(network_model, "MIN_PIXELS_FOR_CONVERSION", 3 * 64 * 96)


def create_model(lake, encoder, task, seed=0):
    torch.manual_seed(seed)
    network = create_network(task, str(encoder), "light")
    network.configure(CONFIGS[task])
    torch.nn.init.normal_(list(network.head.parameters())[-2], std=0.3)
    model = NetworkModel(
        lake=Lake.open(lake),
        id="model",
        dataset=None,
        label_set="default",
        architecture="light",
        encoder=str(encoder),
        config=CONFIGS[task],
        training_hashes=pl.Series([]),
        device="cpu",
        unsaved_network=network,
    )
    return model.save_weights(lake.parent / f"staging-{seed}")


def predict_scenes(model, image_count):
    """Return the predictions of a new copy of `model`, and whether it loaded the PyTorch network."""
    model = replace(model)
    images = ((index, model.config.resize_image(create_scene(index)[0]), IMAGE_SIZE) for index in range(image_count))
    keys, predictions = zip(*model.predict_canvases(images), strict=True)
    assert keys == tuple(range(image_count))
    return predictions, "network" in vars(model)


def assert_same_predictions(actual_predictions, expected_predictions):
    for actual, expected in zip(actual_predictions, expected_predictions, strict=True):
        assert actual.labels.size and np.mean(actual.labels == expected.labels) > 0.999
        np.testing.assert_allclose(actual.confidences, expected.confidences, atol=1e-4)
        if expected.boxes is not None:
            np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)


def list_graph_files(lake):
    return list(lake.glob("cache/network-*"))


@pytest.fixture(autouse=True)
def _predict_in_fp32(monkeypatch):
    """The expected values are PyTorch's in fp32, on a CPU with bf16 too."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)


@pytest.mark.parametrize(
    ("task", "encoder"), [("classify", "tiny_cnn"), ("segment", "tiny_cnn"), ("detect", "tiny_vit")]
)
def test_graph_is_built_for_many_images_and_predicts_like_pytorch(small_lake, request, task, encoder):
    model = create_model(small_lake, request.getfixturevalue(encoder), task)
    expected, _ = predict_scenes(model, 2)
    assert not list_graph_files(small_lake)

    assert_same_predictions(predict_scenes(model, 20)[0][:2], expected)
    cached_predictions, is_network_loaded = predict_scenes(model, 2)
    assert_same_predictions(cached_predictions, expected)
    assert not is_network_loaded


def test_invalid_cache_files_are_not_used(small_lake, tiny_cnn, monkeypatch):
    model, other_model = (create_model(small_lake, tiny_cnn, "segment", seed) for seed in range(2))
    expected, _ = predict_scenes(model, 3)
    (path,) = list_graph_files(small_lake)
    content = path.read_bytes()

    path.with_name(f"network-{other_model.weights_directory.removeprefix('models/')}.npz").write_bytes(content)
    assert predict_scenes(other_model, 1)[1]

    with monkeypatch.context() as patch:
        patch.setattr(graph_store, "VERSION", "0.0")
        assert predict_scenes(model, 1)[1]

    middle = len(content) // 2
    for damaged_content in (content[:middle], content[:middle] + b"damaged" + content[middle + 7 :]):
        path.write_bytes(damaged_content)
        assert predict_scenes(model, 1)[1]
    assert_same_predictions(predict_scenes(model, 3)[0], expected)
    assert not predict_scenes(model, 1)[1]

    (small_lake / model.weights_directory / "head.safetensors").write_bytes(b"")
    with pytest.raises(SiftlakeError, match="changed since it was written"):
        predict_scenes(model, 1)


class TracingSensitiveNetwork(torch.nn.Conv2d):
    def forward(self, images):
        return (images.float() / 255 + 0.01 * torch.compiler.is_exporting(),)


class NumpyNetwork(torch.nn.Conv2d):
    def forward(self, images):
        return (torch.from_numpy(np.sqrt(images.float().numpy())),)


@pytest.mark.parametrize("network_class", [TracingSensitiveNetwork, NumpyNetwork])
def test_network_without_an_equivalent_graph_is_not_converted(network_class, capfd):
    assert convert_network(network_class(1, 1, 1), create_scene(1)[0]) is None
    assert not capfd.readouterr().err


def test_train_leaves_a_graph_that_predicts_without_pytorch(lake, tmp_path, tiny_cnn):
    source = write_segmentation_set(tmp_path / "set", 30)
    siftlake.ingest(lake, source)
    siftlake.train(lake, encoder=tiny_cnn, size=96, epochs=1, device="cpu")
    code = "import sys; sys.modules['torch'] = None; import siftlake;"
    code += "print(siftlake.predict(sys.argv[1], sys.argv[2], out=sys.argv[3], device='cpu').images)"
    command = [sys.executable, "-c", code, lake, source / "images", tmp_path / "out"]
    assert int(subprocess.check_output(command)) == len(list(tmp_path.glob("out/masks/**/*.png"))) == 30
