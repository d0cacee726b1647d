"""Which library loads the encoder with a given name."""

import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from siftlake.errors import SiftlakeError

type EncoderKind = Literal["timm", "transformers", "onnx"]

ADAPTER_CONFIG_FILE = "adapter.json"


@dataclass(frozen=True)
class AdapterConfig:
    """Marks a timm directory as an adapted encoder. The fields are the keys of ADAPTER_CONFIG_FILE."""

    base_encoder: str  # the name by which the base encoder loads
    base_key: str  # its key when the adapter was fitted
    inputs: list[str]  # the names of the inputs that the adapter uses, in order


def read_adapter_config(name: str) -> AdapterConfig | None:
    """Return the configuration of the adapter in the directory `name`, or None for any other encoder."""
    path = Path(name, ADAPTER_CONFIG_FILE)
    if not os.path.isfile(path):
        return None
    config = AdapterConfig(**json.loads(path.read_bytes()))
    if os.path.isabs(config.base_encoder) and not os.path.isdir(config.base_encoder):
        raise SiftlakeError(
            f"The adapted encoder in {name!r} needs its base encoder, and the directory {config.base_encoder!r} is "
            "missing. Copy it there, or choose another encoder with `siftlake embed --encoder`."
        )
    return config


def detect_encoder_kind(name: str) -> EncoderKind:
    """Return the kind of the file, directory, hub repository or timm model `name`.

    A name whose configuration cannot be read counts as timm's, whose loader reports the cause.
    """
    if name.lower().endswith(".onnx"):
        return "onnx"
    config_path = Path(name, "config.json") if Path(name).is_dir() else _download_config(name)
    try:
        config = json.loads(config_path.read_bytes()) if config_path else {}
        return "transformers" if "model_type" in config and "architecture" not in config else "timm"
    except (OSError, ValueError, TypeError):
        return "timm"


@cache
def _download_config(name: str) -> Path | None:
    if "/" not in name or name.startswith(("timm/", "hf-hub:")):
        return None
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception:  # the hub client and its HTTP library raise many exception types
        return None
