"""Loading an encoder by name with the fastest inference engine that this machine supports."""

import hashlib
import json
from dataclasses import astuple
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from siftlake.cache_files import get_cache_directory, load_arrays, save_arrays
from siftlake.devices import resolve_device
from siftlake.ssl.encoder_kinds import detect_encoder_kind, read_adapter_config
from siftlake.ssl.precision import Engine
from siftlake.ssl.spec import EncoderSpec

WEIGHT_CACHE_VERSION = 1  # increment it when the output of `fold_weights` or `quantise_to_int8` changes
MIN_EQUIVALENT_COSINE = 0.99999  # the minimum cosine between the outputs of timm and of the OpenVINO graph


def load_encoder(name: str, device: str) -> Engine:
    """Load the encoder `name`, a timm or transformers model or an ONNX file, on `device`: "auto", "cpu" or "cuda".

    On the CPU, a ViT whose converted weights are already cached loads without importing PyTorch.
    """
    return _load_engine(name, resolve_device(device), _get_cache_path(name))


@lru_cache(maxsize=1)
def _load_engine(name: str, device: str, cache_path: Path) -> Engine:
    if config := read_adapter_config(name):
        from siftlake.ssl.adapted_engine import AdaptedEngine
        from siftlake.ssl.adapter import Adapter

        return AdaptedEngine(load_encoder(config.base_encoder, device), Adapter.load(Path(name), config), device)
    if device == "cpu" and (weights := load_arrays(cache_path)):
        from siftlake.ssl.vit_engine import VitEngine

        engine = VitEngine(weights, EncoderSpec(*json.loads(str(weights["spec"]))))
        if engine.has_int8_weights():
            return engine
    if detect_encoder_kind(name) == "onnx":
        from siftlake.ssl.onnx_engine import OnnxEngine

        return OnnxEngine(Path(name))
    from siftlake.ssl.torch_models import load_torch_model

    model, spec = load_torch_model(name)
    return create_engine(model, spec, device, cache_path)


def create_engine(model: Any, spec: EncoderSpec, device: str, cache_path: Path | None = None) -> Engine:
    """Return an OpenVINO engine if `model` is a plain timm ViT on the CPU, and otherwise a PyTorch engine.

    The weights that are converted for OpenVINO are saved to `cache_path`, if that is set.
    """
    from siftlake.ssl.torch_engine import TorchEngine
    from siftlake.ssl.vit_weights import fold_weights, is_plain_vit

    torch_engine = TorchEngine(model, spec, device)
    if device != "cpu" or not is_plain_vit(model):
        return torch_engine
    from siftlake.ssl.vit_engine import VitEngine
    from siftlake.ssl.vit_quantisation import quantise_to_int8

    vit_engine = VitEngine(fold_weights(model, spec), spec)
    random_images = [np.random.default_rng(0).integers(0, 256, (spec.size, spec.size, 3), dtype=np.uint8)]
    cosine = next(vit_engine.embed(random_images, "fp32")) @ next(torch_engine.embed(random_images, "fp32"))
    if not cosine >= MIN_EQUIVALENT_COSINE:
        return torch_engine  # the model has a plain ViT's layers but computes another function, such as with ReLU
    vit_engine.weights |= quantise_to_int8(model, spec, vit_engine.weights, vit_engine.has_saturating_int8)
    if cache_path:
        save_arrays(cache_path, vit_engine.weights | {"spec": json.dumps(astuple(spec))})
    return vit_engine


def _get_cache_path(name: str) -> Path:
    path = Path(name)
    files = sorted(path.glob("*")) if path.is_dir() else [path] if path.is_file() else []
    file_metadata = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    digest = hashlib.sha256(repr((WEIGHT_CACHE_VERSION, name, file_metadata)).encode()).hexdigest()[:16]
    return get_cache_directory() / f"vit-{digest}.npz"
