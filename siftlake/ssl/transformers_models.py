"""Loading a transformers model as an image encoder. Code that comes with a model is never run."""

import hashlib
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from siftlake.errors import SiftlakeError, get_first_line
from siftlake.ssl.dinov2_conversion import convert_dinov2
from siftlake.ssl.spec import EncoderSpec
from siftlake.ssl.timm_models import MAX_VIT_SIZE, hash_weights


class ImageTower(nn.Module):
    """The image half of an image-text model such as CLIP or SigLIP, which embeds into their shared space."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision_model = model.vision_model
        self.projection = getattr(model, "visual_projection", nn.Identity())

    def forward(self, pixels: Tensor) -> Any:
        return self.projection(self.vision_model(pixel_values=pixels).pooler_output)


class PooledVisionModel(nn.Module):
    """Returns the class token of `model` if it has one, and otherwise the mean of its last features.

    transformers' own pooler is not used, because many checkpoints have no weights for it.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.has_class_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())
        if any(True for _ in getattr(getattr(model, "pooler", None), "parameters", tuple)()):
            model.pooler = None

    def forward(self, pixels: Tensor) -> Any:
        features = self.model(pixel_values=pixels).last_hidden_state
        if features.ndim == 4:
            return features.mean(dim=(2, 3))
        return features[:, 0] if self.has_class_token else features.mean(dim=1)


def load_pretrained(class_name: str, name: str, **options: Any) -> Any:
    """Call `from_pretrained` of the transformers class `class_name`, silently and without remote code."""
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    return getattr(transformers, class_name).from_pretrained(name, trust_remote_code=False, **options)


def load_transformers_model(name: str) -> tuple[nn.Module, EncoderSpec]:
    """Return a module from normalised pixels to (n, dim) features for a hub name or directory, and its spec."""
    try:
        model, loading_info = load_pretrained("AutoModel", name, dtype=torch.float32, output_loading_info=True)
        if missing_names := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
            raise ValueError(f"its checkpoint lacks the weights {missing_names[0]!r}")
        encoder, spec = wrap_vision_model(model, load_pretrained("AutoImageProcessor", name))
        pixels = torch.rand(1, 3, spec.size, spec.size, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            features = encoder(pixels)
    except Exception as error:  # the hub client, the file readers and transformers raise different exception types
        has_own_code = "trust_remote_code" in str(error)
        cause = "it needs its own code, which Siftlake never runs" if has_own_code else get_first_line(error)
        raise SiftlakeError(
            f"Could not load the weights of encoder {name!r}: {cause.partition('. ')[0]}. "
            "Pass a transformers image model, or load it yourself and pass a function from Python."
        ) from error
    return convert_dinov2(model, pixels, features) or encoder, spec


def wrap_vision_model(model: Any, processor: Any) -> tuple[nn.Module, EncoderSpec]:
    """Return the image encoder within `model`, and the spec that follows from its image `processor`."""
    is_image_text_model = hasattr(model, "vision_model") and hasattr(model, "text_model")
    encoder = (ImageTower(model) if is_image_text_model else PooledVisionModel(model)).eval()
    is_normalised = getattr(processor, "do_normalize", True)
    mean = tuple(processor.image_mean) if is_normalised else (0.0,) * 3
    std = tuple(processor.image_std) if is_normalised else (1.0,) * 3
    preprocessing = (_get_input_size(processor), mean, std, Image.Resampling(processor.resample).name)
    model_type, digest = model.config.model_type, hash_weights(encoder)
    if model_type != "siglip":  # lakes store SigLIP's embeddings under the hash of its weights alone
        digest = hashlib.sha256(repr((digest, preprocessing)).encode()).hexdigest()
    return encoder, EncoderSpec(f"{model_type}-{preprocessing[0]}px-{digest[:8]}", *preprocessing)


def _get_input_size(processor: Any) -> int:
    size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
    return int(size.get("height") or size.get("shortest_edge") or MAX_VIT_SIZE)
