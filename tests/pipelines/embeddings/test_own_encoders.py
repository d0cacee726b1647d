"""Encoders that are not timm models: transformers models, ONNX files and Python functions."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import siftlake
from siftlake import SiftlakeError
from siftlake.ssl.encoders import load_encoder
from siftlake.ssl.vit_engine import VitEngine
from tests.support.basics import query_rows, query_value, write_file

VIT_DIMENSIONS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
MODEL_BUILDERS = {
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VIT_DIMENSIONS, image_size=64)),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**VIT_DIMENSIONS, image_size=32, intermediate_size=64)
    ),
    "resnet": lambda: transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    ),
}


def load_uris_and_vectors(lake):
    uris, vectors = zip(
        *query_rows(lake, "SELECT uri, vector FROM samples JOIN embeddings ON id = sample_id"), strict=True
    )
    return uris, np.array(vectors)


def assert_same_directions(actual, expected):
    assert (actual * expected).sum(axis=1) == pytest.approx(np.linalg.norm(expected, axis=1), rel=1e-4)


@pytest.mark.parametrize("model_type", MODEL_BUILDERS)
def test_transformers_model_gives_its_own_features(small_lake, tmp_path, model_type):
    torch.manual_seed(0)
    model = MODEL_BUILDERS[model_type]().eval()
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    for component in (model, processor):
        component.save_pretrained(tmp_path / "model")
    result = siftlake.embed(small_lake, encoder=tmp_path / "model", device="cpu")
    uris, vectors = load_uris_and_vectors(small_lake)
    with torch.no_grad():
        features = model.base_model(**processor(list(map(Image.open, uris)), return_tensors="pt")).last_hidden_state
    assert_same_directions(vectors, (features.mean(dim=(2, 3)) if model_type == "resnet" else features[:, 0]).numpy())
    assert result.encoder.startswith(f"{model_type}-32px-")
    assert isinstance(load_encoder(str(tmp_path / "model"), "cpu"), VitEngine) == (model_type == "dinov2")
    assert siftlake.search(small_lake, uris[3]).matches[0].uri == uris[3]


def test_code_that_comes_with_a_model_is_not_run(small_lake, tmp_path):
    auto_map = {"AutoConfig": "payload.Config", "AutoModel": "payload.Model"}
    write_file(tmp_path / "model/config.json", json.dumps({"model_type": "custom", "auto_map": auto_map}))
    write_file(tmp_path / "model/payload.py", f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    with pytest.raises(SiftlakeError, match="needs its own code"):
        siftlake.embed(small_lake, encoder=tmp_path / "model")
    assert not (tmp_path / "ran").exists()


def write_channel_mean_graph(path, batch_size):
    from onnx import TensorProto, helper, save

    node = helper.make_node("GlobalAveragePool", ["images"], ["features"])
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, [batch_size, 3, 16, 16])
    features = helper.make_tensor_value_info("features", TensorProto.FLOAT, [batch_size, 3, 1, 1])
    graph = helper.make_graph([node], "mean", [images], [features])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


@pytest.mark.parametrize("batch_size", ["n", 5])
def test_onnx_file_is_normalised_as_its_processor_says(small_lake, tmp_path, batch_size):
    write_file(
        tmp_path / "preprocessor_config.json", json.dumps({"image_mean": [0.1] * 3, "image_std": [0.2, 0.3, 0.4]})
    )
    siftlake.embed(small_lake, encoder=write_channel_mean_graph(tmp_path / "model.onnx", batch_size))
    uris, vectors = load_uris_and_vectors(small_lake)
    means = np.array([np.mean(Image.open(uri).resize((16, 16)), axis=(0, 1)) for uri in uris]) / 255
    assert_same_directions(vectors, (means - 0.1) / [0.2, 0.3, 0.4])
    with pytest.raises(SiftlakeError, match="Could not load the encoder"):
        siftlake.embed(small_lake, encoder=write_file(tmp_path / "damaged.onnx", "text"))


def create_histogram_function(bin_count):
    def compute_histograms(images):
        return [np.histogram(image, bin_count, (0, 256))[0] for image in images]

    return compute_histograms


def test_function_is_identified_by_its_outputs(small_lake):
    first = siftlake.embed(small_lake, encoder=create_histogram_function(8))
    uris, vectors = load_uris_and_vectors(small_lake)
    assert_same_directions(vectors, np.array(create_histogram_function(8)(map(Image.open, uris))))
    repeated = siftlake.embed(small_lake, encoder=create_histogram_function(8))
    changed = siftlake.embed(small_lake, encoder=create_histogram_function(4))
    assert (first.embedded, repeated.embedded, changed.embedded) == (12, 0, 12)
    assert first.encoder == repeated.encoder != changed.encoder


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images: np.random.default_rng().random((len(images), 8)), "different vectors for the same image"),
        (lambda images: np.ones(8), r"shape \(2, dimensions\)"),
        (lambda images: torch.full((len(images), 8), torch.nan), "not finite"),
    ],
)
def test_invalid_function_stores_nothing(small_lake, function, message):
    with pytest.raises(SiftlakeError, match=message):
        siftlake.embed(small_lake, encoder=function)
    assert query_value(small_lake, "SELECT count(*) FROM encoders") == 0
