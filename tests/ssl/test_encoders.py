import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch

from siftlake import SiftlakeError
from siftlake.ssl.encoders import create_engine, load_encoder
from siftlake.ssl.precision import select_precision
from siftlake.ssl.spec import EncoderSpec
from tests.support.basics import create_image, encode_image

SPEC = EncoderSpec("test", 32, (0.4, 0.5, 0.6), (0.2, 0.25, 0.3), "bicubic")
IMAGES = [SPEC.prepare(encode_image(create_image(seed, colour))) for seed in range(10) for colour in ("red", "blue")]


def create_vit(**arguments):
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=8, depth=3, num_classes=0, **arguments)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.03)
    return model.eval()


def embed_with_timm(model, images, spec=SPEC):
    batch = (np.stack(images) / 255 - spec.mean) / spec.std
    with torch.no_grad():
        return torch.nn.functional.normalize(model(torch.tensor(batch).float().permute(0, 3, 1, 2))).numpy()


def embed_images(engine, images, precision):
    return np.stack(list(engine.embed(images, precision)))


@pytest.mark.parametrize(
    ("arguments", "engine_name"),
    [
        ({}, "VitEngine"),
        ({"init_values": 0.5}, "VitEngine"),
        ({"reg_tokens": 4, "no_embed_class": True, "qkv_bias": False}, "VitEngine"),
        ({"act_layer": "relu"}, "TorchEngine"),
        ({"qk_norm": True}, "TorchEngine"),
        ({"pre_norm": True}, "TorchEngine"),
        ({"norm_layer": "rmsnorm"}, "TorchEngine"),
        ({"global_pool": "avg"}, "TorchEngine"),
    ],
)
def test_every_precision_matches_timm(arguments, engine_name):
    model = create_vit(**arguments)
    expected = embed_with_timm(model, IMAGES)
    engine = create_engine(model, SPEC, "cpu")
    assert type(engine).__name__ == engine_name  # by name, so that this file can be imported without OpenVINO
    assert np.abs(embed_images(engine, IMAGES, "fp32") - expected).max() < 1e-4
    precision, _ = select_precision(engine, IMAGES[:8], "auto")
    assert (embed_images(engine, IMAGES, precision) * expected).sum(axis=1).min() > 0.98


def test_embedding_is_independent_of_batch():
    engine = create_engine(create_vit(), SPEC, "cpu")
    for precision in engine.precisions:
        alone, batched = (
            embed_images(engine, IMAGES[:1], precision)[0],
            embed_images(engine, IMAGES[::-1], precision)[-1],
        )
        assert np.array_equal(alone, batched)


def test_inaccurate_int8_is_not_selected():
    model = create_vit()
    with torch.no_grad():  # an unused outlier activation has no effect in float, but saturates the int8 range
        for block in model.blocks:
            block.mlp.fc1.bias[0], block.mlp.fc2.weight[:, 0] = 3000, 0
    expected = embed_with_timm(model, IMAGES)
    engine = create_engine(model, SPEC, "cpu")
    if "int8" not in engine.fast_precisions:
        pytest.skip("this CPU has no int8 path")
    assert (embed_images(engine, IMAGES, "int8") * expected).sum(axis=1).min() < 0.98
    precision, _ = select_precision(engine, IMAGES, "auto")
    assert not precision.startswith("int8")
    assert (embed_images(engine, IMAGES, precision) * expected).sum(axis=1).min() > 0.99


def test_key_depends_on_weights_and_not_on_directory(save_model):
    key, same_weights_key, other_key = (
        load_encoder(str(save_model("test_resnet", seed)), "cpu").spec.key for seed in (0, 0, 1)
    )
    assert key == same_weights_key != other_key


def test_cached_vit_loads_without_torch_or_telemetry(tiny_vit):
    load_encoder(str(tiny_vit), "cpu")
    code = f"""
import sys
from siftlake.ssl.encoders import load_encoder
load_encoder({str(tiny_vit)!r}, "cpu")
print(sorted({{"torch", "openvino", "openvino_telemetry"}} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "['openvino']"


def test_cpu_without_vnni_gets_its_own_int8_weights_from_a_shared_cache(tiny_vit):
    load_encoder(str(tiny_vit), "cpu")
    code = f"""
from siftlake.ssl.encoders import load_encoder
engine = load_encoder({str(tiny_vit)!r}, "cpu")
print(engine.fast_precisions, engine.has_int8_weights())"""
    avx2_environment = os.environ | {"OV_CPU_MAX_ISA": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    output = subprocess.check_output([sys.executable, "-c", code], text=True, env=avx2_environment)
    assert output.strip() == "('int8-merged', 'int8') True"


@pytest.mark.parametrize(
    ("name", "device", "message"),
    [
        ("dino", "cpu", "Unknown encoder"),
        ("resnet18.nope", "cpu", "Could not load"),
        ("resnet18", "tpu", "Unknown device"),
    ],
)
def test_invalid_encoder_or_device_raises(name, device, message):
    with pytest.raises(SiftlakeError, match=message):
        load_encoder(name, device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_matches_cpu():
    model, images = create_vit(), IMAGES * 15
    expected = embed_with_timm(model, images)
    engine = create_engine(model, SPEC, "cuda")
    precision, _ = select_precision(engine, IMAGES, "auto")
    assert precision == "fp16"
    assert (embed_images(engine, images, precision) * expected).sum(axis=1).min() > 0.999


def test_dinov2_matches_timm_at_selected_precision(default_encoder):
    spec = default_encoder.spec
    images = [
        spec.prepare(encode_image(create_image(seed).convert(mode))) for seed in range(4) for mode in ("RGB", "L")
    ]
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval()
    precision, _ = select_precision(default_encoder, images, "auto")
    images += [np.full_like(images[0], colour) for colour in (128, (255, 0, 0))]  # unlike any checked image
    assert (embed_images(default_encoder, images, precision) * embed_with_timm(model, images, spec)).sum(
        axis=1
    ).min() > 0.98
