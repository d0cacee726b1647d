"""The graph for CPUs without VNNI. It computes the same function on those with VNNI, so these tests run on both."""

import platform

import numpy as np
import pytest
import timm
import torch

from siftlake.arrays import normalise_vectors
from siftlake.cache_files import load_arrays, save_arrays
from siftlake.ssl import encoders
from siftlake.ssl.spec import EncoderSpec

pytest.importorskip("openvino")
if platform.machine().lower() not in ("x86_64", "amd64"):
    pytest.skip("needs an x86 CPU", allow_module_level=True)

from siftlake.ssl.graph_nodes import create_floats
from siftlake.ssl.openvino_runtime import ops, runtime
from siftlake.ssl.token_merging import merge_tokens
from siftlake.ssl.vit_avx2_graph import Avx2GraphBuilder, approximate_gelu
from siftlake.ssl.vit_quantisation import MAX_PAIR_SUM, quantise_to_int8
from siftlake.ssl.vit_weights import fold_weights

SPEC = EncoderSpec("test", 32, (0.4, 0.5, 0.6), (0.2, 0.25, 0.3), "bicubic")


def compile_graph(model):
    return runtime.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def run_graph(build_outputs, array):
    parameter = ops.parameter(array.shape, np.float32)
    return compile_graph(runtime.Model(list(build_outputs(parameter)), [parameter]))([array]).to_tuple()


@pytest.mark.parametrize(
    "arguments", [{"depth": 4, "init_values": 0.5}, {"depth": 3, "reg_tokens": 4, "qkv_bias": False}, {"depth": 1}]
)
def test_int8_graph_matches_timm(arguments):
    torch.manual_seed(0)
    model = timm.create_model(
        "vit_tiny_patch16_224", img_size=32, patch_size=4, embed_dim=96, num_classes=0, **arguments
    )
    images = np.random.default_rng(0).integers(0, 256, (6, 4, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    images[0], images[1] = 0, 255
    with torch.no_grad():
        for parameter in model.eval().parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.03)
        batch = torch.tensor((images / 255 - SPEC.mean) / SPEC.std).float().permute(0, 3, 1, 2)
        expected = normalise_vectors(model(batch).numpy())
    weights = fold_weights(model, SPEC)
    weights |= quantise_to_int8(model, SPEC, weights, limits_pairs=True)
    levels = weights["0.fc1.paired_levels"].astype(int)
    assert np.abs(levels[:, ::2] + levels[:, 1::2]).max() < 1.1 * MAX_PAIR_SUM  # error feedback adds a few levels
    for merges_tokens in (False, True):
        graph = compile_graph(Avx2GraphBuilder(weights, merges_tokens).build_model(SPEC.size))
        vectors = normalise_vectors([graph([image])[0].ravel() for image in images])
        assert (vectors * expected).sum(axis=1).min() > 0.999
    assert (expected @ expected.T).min() < 0.9


def test_gelu_approximation_is_accurate():
    x = torch.cat([torch.linspace(-8, 8, 1000), torch.tensor([-1e6, 1e6])])
    (actual,) = run_graph(lambda node: [approximate_gelu(node)], x.numpy())
    assert np.abs(actual - torch.nn.functional.gelu(x).numpy()).max() < 6e-4


def test_merging_averages_similar_tokens_and_keeps_an_unattended_outlier():
    rng = np.random.default_rng(0)
    class_token, first, second, outlier = rng.standard_normal((4, 64), np.float32)
    tokens = np.stack([class_token, first, first, second, outlier, first, second])[None]
    tokens += 0.01 * rng.standard_normal(tokens.shape, np.float32)
    attention = [[0.3, 0.2, 0.15, 0.14, 0.001, 0.11, 0.099]]
    merged, log_counts = run_graph(lambda x: merge_tokens(x, x, create_floats(attention), 1, 3)[:2], tokens)
    expected = [tokens[0, indices].mean(axis=0) for indices in ([0], [1, 2, 5], [3, 6], [4])]
    assert np.allclose(merged[0], expected, atol=1e-5)
    assert np.allclose(np.exp(log_counts.ravel()), [1, 3, 2, 1])


def test_merging_identical_tokens_preserves_their_total_count():
    tokens = np.tile(np.arange(8, dtype=np.float32), (1, 7, 1))
    merged, log_counts = run_graph(
        lambda x: merge_tokens(x, x, create_floats(np.full((1, 7), 1 / 7)), 1, 3)[:2], tokens
    )
    assert np.allclose(merged, tokens[:, :4], atol=1e-5)
    assert np.exp(log_counts).sum() == pytest.approx(7)


def test_weights_cached_for_the_other_kind_of_cpu_are_quantised_again(tiny_vit, tmp_path, monkeypatch):
    monkeypatch.setenv("SIFTLAKE_CACHE", str(tmp_path / "first"))
    key = encoders.load_encoder(str(tiny_vit), "cpu").spec.key
    (path,) = (tmp_path / "first").rglob("vit-*.npz")
    weights = load_arrays(path)
    swapped_names = {"levels": "paired_levels", "paired_levels": "levels"}
    other_weights = {
        ".".join(swapped_names.get(part, part) for part in name.split(".")): weights[name] for name in weights
    }
    save_arrays(tmp_path / "second" / path.relative_to(tmp_path / "first"), other_weights)
    monkeypatch.setenv("SIFTLAKE_CACHE", str(tmp_path / "second"))
    engine = encoders.load_encoder(str(tiny_vit), "cpu")
    assert engine.spec.key == key
    assert engine.weights.keys() == weights.keys() - {"spec"}
