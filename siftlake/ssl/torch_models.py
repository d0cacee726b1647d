"""Loading any encoder that is a PyTorch module."""

from pathlib import Path
from typing import Any

from siftlake.errors import SiftlakeError
from siftlake.ssl.adapted_engine import AdaptedModel, create_adapted_spec
from siftlake.ssl.adapter import Adapter
from siftlake.ssl.encoder_kinds import detect_encoder_kind, read_adapter_config
from siftlake.ssl.spec import EncoderSpec
from siftlake.ssl.timm_models import load_timm
from siftlake.ssl.transformers_models import load_transformers_model


def load_torch_model(name: str) -> tuple[Any, EncoderSpec]:
    """Return the encoder `name` as a module from normalised pixels to (n, dim) features, and its spec."""
    if config := read_adapter_config(name):
        adapter, (base_model, base_spec) = Adapter.load(Path(name), config), load_torch_model(config.base_encoder)
        return AdaptedModel(base_model, base_spec, adapter).eval(), create_adapted_spec(adapter, base_spec)
    kind = detect_encoder_kind(name)
    if kind == "onnx":
        raise SiftlakeError(
            f"The encoder {name!r} is an ONNX file, which cannot be exported again. Train with --encoder."
        )
    return load_transformers_model(name) if kind == "transformers" else load_timm(name)
