"""Feature maps from each engine, their quantisation, and pooling them over objects."""

import copy
import platform

import numpy as np
import pytest
import timm
import torch

from siftlake.arrays import normalise_vectors
from siftlake.ssl.feature_maps import QuantisedFeatureMap, has_feature_maps
from siftlake.ssl.object_pooling import Footprint, compute_crop_weights, crop_footprint, get_crop_window, pool_features
from siftlake.ssl.spec import EncoderSpec
from siftlake.ssl.torch_engine import TorchEngine
from siftlake.ssl.vit_quantisation import quantise_to_int8
from siftlake.ssl.vit_weights import fold_weights

SPEC = EncoderSpec("test", 32, (0.4, 0.5, 0.6), (0.2, 0.25, 0.3), "bicubic")
IMAGES = list(np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), dtype=np.uint8))
CROPS = [image[:20, :20].copy() for image in IMAGES]


@pytest.fixture(scope="module")
def vit():
    torch.manual_seed(0)
    arguments = {"img_size": 32, "patch_size": 4, "embed_dim": 96, "depth": 4, "reg_tokens": 2, "num_classes": 0}
    model = timm.create_model("vit_tiny_patch16_224", **arguments).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.03)
        model.pos_embed += torch.randn_like(model.pos_embed) / 2
    return model


def compute_expected_maps(model, images):
    model = copy.deepcopy(model)
    model.set_input_size(img_size=images[0].shape[:2])
    batch = torch.tensor((np.stack(images) / 255 - SPEC.mean) / SPEC.std).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        return model.get_intermediate_layers(batch, [2], reshape=True, norm=True)[0].permute(0, 2, 3, 1).numpy()


def assert_outputs_match_timm(engine, model, precision, min_cosine):
    vectors, feature_maps = zip(*engine.compute_feature_maps(IMAGES, precision), strict=True)
    crop_maps = [feature_map for _, feature_map in engine.compute_feature_maps(CROPS, precision, are_crops=True)]
    np.testing.assert_allclose(vectors, list(engine.embed(IMAGES, precision)), atol=1e-6)
    assert engine.get_crop_size() == 20
    for actual, images in ((feature_maps, IMAGES), (crop_maps, CROPS)):
        cosines = (normalise_vectors(actual) * normalise_vectors(compute_expected_maps(model, images))).sum(axis=-1)
        assert cosines.min() > min_cosine


def test_torch_engine_returns_the_embedding_and_the_second_to_last_block(vit):
    assert_outputs_match_timm(TorchEngine(vit, SPEC, "cpu"), vit, "fp32", 0.99999)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_feature_maps_match_timm_in_a_captured_graph(vit):
    engine = TorchEngine(copy.deepcopy(vit), SPEC, "cuda")
    actual = [feature_map for _, feature_map in engine.compute_feature_maps(IMAGES * 100, "fp16")][-3:]
    expected = compute_expected_maps(vit, IMAGES)
    assert (normalise_vectors(actual) * normalise_vectors(expected)).sum(axis=-1).min() > 0.999


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs an x86 CPU")
@pytest.mark.parametrize(
    ("precision", "saturates", "min_cosine"),
    [("fp32", False, 0.99999), ("int8", True, 0.99), ("int8-merged", True, 0.9)],
)
def test_openvino_engine_returns_every_patch_token(vit, precision, saturates, min_cosine):
    pytest.importorskip("openvino")
    from siftlake.ssl.vit_engine import VitEngine

    engine = VitEngine(fold_weights(vit, SPEC), SPEC)
    engine.has_saturating_int8 = saturates
    if saturates:
        engine.weights |= quantise_to_int8(vit, SPEC, engine.weights, limits_pairs=True)
    assert_outputs_match_timm(engine, vit, precision, min_cosine)


def test_cnn_has_feature_maps_and_a_plain_module_has_none():
    engine = TorchEngine(timm.create_model("test_resnet", num_classes=0).eval(), SPEC, "cpu")
    vector, feature_map = next(engine.compute_feature_maps(IMAGES, "fp32"))
    np.testing.assert_allclose(vector, next(engine.embed(IMAGES, "fp32")), atol=1e-6)
    assert feature_map.shape[:2] == (2, 2)
    assert not has_feature_maps(TorchEngine(torch.nn.Flatten(), SPEC, "cpu"))


@pytest.mark.parametrize("channel_count", [7, 8])
def test_quantisation_error_is_at_most_half_a_step(channel_count):
    feature_map = np.random.default_rng(0).normal(size=(4, 5, channel_count)).astype(np.float32)
    feature_map[..., 0], feature_map[..., 1] = 3, 100 * feature_map[..., 1]
    quantised = QuantisedFeatureMap.quantise(feature_map)
    assert quantised.levels.nbytes == 4 * 5 * 4
    assert (np.abs(quantised.dequantise() - feature_map) <= np.ptp(feature_map, axis=(0, 1)) / 29.9 + 1e-6).all()


def test_pooling_uses_only_the_cells_that_a_box_or_outline_covers():
    one_hot_cells = np.eye(8, dtype=np.float32).reshape(2, 4, 8)  # cells of 25 x 30 pixels
    pixels = np.zeros((60, 100), bool)
    pixels[:30, :25] = pixels[30:, 75:] = True
    footprints = [
        Footprint((25, 30, 75, 60)),
        Footprint((99.5, 0, 100, 0.5)),
        crop_footprint((0, 0, 100, 60), pixels),
        crop_footprint((30, 0, 40, 10), pixels),  # an outline without pixels
    ]
    expected = np.zeros((4, 8))
    expected[0, [5, 6]] = expected[1, 3] = expected[2, [0, 7]] = expected[3, 1] = 1
    actual = pool_features(one_hot_cells, (0, 0, 100, 60), footprints)
    np.testing.assert_allclose(actual, normalise_vectors(expected), atol=1e-6)


def test_only_boxes_of_few_cells_need_a_crop():
    boxes = [(0, 0, 4, 4), (0, 0, 60, 45), (0, 0, 200, 200)]
    assert compute_crop_weights(boxes, (640, 480), (16, 16)).tolist() == [0.75, 0.375, 0]


def test_crop_window_contains_its_box_and_lies_in_the_image():
    rng = np.random.default_rng(0)
    for size in rng.integers(2, 200, (300, 2)):
        corners = np.sort(rng.random((2, 2)), axis=0) * size
        window = np.reshape(get_crop_window(tuple(corners.ravel()), tuple(size)), (2, 2))
        assert (np.diff([(0, 0), window[0], *corners, window[1], size], axis=0) > -1e-9).all()
