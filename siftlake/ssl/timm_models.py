"""Loading a timm model by name or from a directory."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import timm
import torch

from siftlake.errors import SiftlakeError, get_first_line
from siftlake.ssl.encoder_kinds import detect_encoder_kind
from siftlake.ssl.spec import EncoderSpec

MAX_VIT_SIZE = 224  # a ViT that was trained on larger inputs runs at this size, with resampled position embeddings
SIFTLAKE_MODEL_DESCRIPTION = "Trained by Siftlake"  # marks a model that always runs at its saved input size


def load_timm(name: str) -> tuple[Any, EncoderSpec]:
    """Return the pretrained model `name` without its classifier, in fp32 on the CPU, and its spec."""
    model = create_timm_model(name)
    config = model.pretrained_cfg
    weights_hash = hash_weights(model)
    size = get_default_input_size(model)
    if isinstance(model, timm.models.VisionTransformer) and size != config["input_size"][-1]:
        model.set_input_size(img_size=(size, size))
    preprocessing = (size, tuple(config["mean"]), tuple(config["std"]), config["interpolation"])
    # Stored embeddings are found by this key, so the hashed representation must never change.
    digest = hashlib.sha256(repr((weights_hash, preprocessing)).encode()).hexdigest()[:8]
    return model, EncoderSpec(f"{config['architecture']}-{size}px-{digest}", *preprocessing)


def create_timm_model(name: str, pretrained: bool = True, **arguments: Any) -> Any:
    """Create the model `name` in eval mode, without its classifier. `arguments` go to `timm.create_model`."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if detect_encoder_kind(name) != "timm":
        raise SiftlakeError(
            f"The encoder {name!r} can embed images, but only a timm model can be fine-tuned or exported as one. "
            "Pass a timm model such as 'resnet18.a1_in1k'."
        )
    source = _resolve_timm_source(name)
    try:
        model = timm.create_model(source, pretrained=pretrained, **arguments).eval()
    except Exception as error:  # the hub client, the file readers and timm raise different exception types
        cause = "it is not a timm model" if isinstance(error, KeyError) else get_first_line(error).partition(". ")[0]
        raise SiftlakeError(
            f"Could not load the weights of encoder {name!r}: {cause}. "
            "Check the name and the network connection, or pass a directory with config.json and model.safetensors."
        ) from error
    model.reset_classifier(0)
    return model


def get_default_input_size(model: Any) -> int:
    """Return the input height and width at which the timm `model` runs by default."""
    size = int(model.pretrained_cfg["input_size"][-1])
    is_third_party_vit = (
        isinstance(model, timm.models.VisionTransformer)
        and model.pretrained_cfg.get("description") != SIFTLAKE_MODEL_DESCRIPTION
    )
    return min(size, MAX_VIT_SIZE) if is_third_party_vit else size


def _resolve_timm_source(name: str) -> str:
    if Path(name).is_dir():
        return f"local-dir:{name}"
    if "/" in name:
        return name if name.startswith("hf-hub:") else f"hf-hub:{name}"
    if not timm.is_model(name):
        raise SiftlakeError(
            f"Unknown encoder {name!r}. Pass a timm model name such as 'resnet18.a1_in1k', "
            "a pretrain run, a transformers model, a model's directory, an .onnx file, "
            "or a .parquet or .npz file of vectors."
        )
    return name


def hash_weights(model: torch.nn.Module) -> str:
    """Return the SHA-256 hex digest of the tensors in the state dict of `model`."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()
