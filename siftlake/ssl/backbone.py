"""A timm model prepared for training: variable input size, layer-wise freezing, and saving with its preprocessing."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import timm
from timm.models import group_parameters, save_for_hf
from torch import Tensor, nn

from siftlake.errors import SiftlakeError
from siftlake.ssl.spec import EncoderSpec
from siftlake.ssl.timm_models import SIFTLAKE_MODEL_DESCRIPTION, create_timm_model, get_default_input_size

FEATURE_MAP_COUNT = 4
# Peak learning rates of the last layer. Pretrained weights need the lower rate unless batch normalisation is training.
BATCH_NORM_LEARNING_RATE = 1e-3
NO_BATCH_NORM_LEARNING_RATE = 1e-4
SCRATCH_LEARNING_RATE = 1e-3
FIRST_LAYER_RATE_FACTOR = 0.1  # the first layer's learning rate relative to the last's, for pretrained weights


class Backbone(nn.Module):
    """The timm model `name` without its classifier. With `scratch`, its weights are randomly initialised."""

    def __init__(self, name: str, scratch: bool = False) -> None:
        super().__init__()
        self.model: Any = create_timm_model(name, not scratch)
        self._supports_dynamic_size = hasattr(self.model, "dynamic_img_size")
        if self._supports_dynamic_size and not self.model.dynamic_img_size:
            self.model = create_timm_model(name, not scratch, dynamic_img_size=True)
        config = self.model.pretrained_cfg
        self.name = name
        self.scratch = scratch
        self.default_size = get_default_input_size(self.model)
        self.feature_dim: int = getattr(self.model, "head_hidden_size", self.model.num_features)
        self.has_fixed_size = bool(config.get("fixed_input_size")) and not self._supports_dynamic_size
        patch_size = getattr(getattr(self.model, "patch_embed", None), "patch_size", (16,))
        self.stride: int = patch_size[0] if self._supports_dynamic_size else 16
        self.spec = EncoderSpec("", self.default_size, tuple(config["mean"]), tuple(config["std"]), "bicubic")
        self.shape = self.default_size, self.default_size  # input height and width
        self.has_attention = any("attn" in name for name, _ in self.model.named_modules())
        self.skips_last_stage = False
        self.has_frozen_batch_norm = False  # if True, the model stays in eval mode, so batch norm statistics are frozen

    def round_input_side(self, pixels: float) -> int:
        """Return the supported input height or width that is closest to `pixels`."""
        return self.default_size if self.has_fixed_size else self.stride * max(2, round(pixels / self.stride))

    def set_shape(self, height: float, width: float) -> None:
        """Set the input shape to the closest supported one. A ViT's position embeddings are resampled in place."""
        self.shape = self.round_input_side(height), self.round_input_side(width)
        self.spec = replace(self.spec, size=max(self.shape))
        if self._supports_dynamic_size and hasattr(self.model, "set_input_size"):
            self.model.set_input_size(img_size=self.shape)

    def skip_last_stage(self) -> None:
        """Make `extract_feature_maps` pool in place of a ResNet's last stage. Other models are unchanged.

        That stage has three quarters of the weights, and the receptive field before it is already over 200 pixels.
        """
        if isinstance(self.model, timm.models.ResNet):
            self.skips_last_stage = True
            self.model.layer4.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.model(images)
        return features

    def extract_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return (n, channels, height, width) feature maps, shallowest first. A ViT's class token is last, as 1 x 1."""
        if not hasattr(self.model, "forward_intermediates"):
            raise SiftlakeError(f"timm provides no feature maps for encoder {self.name!r}. Pass another --encoder.")
        options = {"norm": True, "intermediates_only": True}
        if self.skips_last_stage:
            maps = self.model.forward_intermediates(images, indices=[1, 2, 3], stop_early=True, **options)
            return [*maps, nn.functional.avg_pool2d(maps[-1], 2, ceil_mode=True)]
        if not isinstance(self.model, timm.models.VisionTransformer) or not self.model.num_prefix_tokens:
            return list(self.model.forward_intermediates(images, **options))[-FEATURE_MAP_COUNT:]
        block_count = len(self.model.blocks)
        indices = sorted({max(0, block_count * (i + 1) // FEATURE_MAP_COUNT - 1) for i in range(FEATURE_MAP_COUNT)})
        outputs = self.model.forward_intermediates(images, indices=indices, return_prefix_tokens=True, **options)
        _, last_prefix_tokens = outputs[-1]
        return [*(patch_map for patch_map, _ in outputs), last_prefix_tokens[:, 0, :, None, None]]

    def freeze(self, fraction: float) -> None:
        """Freeze the first `fraction` of the layers, and unfreeze the others."""
        layers = self._group_parameters_by_layer()
        for depth, parameters in enumerate(layers):
            for parameter in parameters:
                parameter.requires_grad_(depth >= fraction * len(layers))
        self.has_frozen_batch_norm = self.has_frozen_batch_norm or fraction > 0

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.has_frozen_batch_norm)

    def get_default_learning_rate(self) -> float:
        """Return the peak learning rate of the last layer."""
        if self.scratch:
            return SCRATCH_LEARNING_RATE
        trains_batch_norm = not self.has_attention and not self.has_frozen_batch_norm
        return BATCH_NORM_LEARNING_RATE if trains_batch_norm else NO_BATCH_NORM_LEARNING_RATE

    def get_learning_rates(
        self, last_layer_rate: float, first_layer_factor: float = FIRST_LAYER_RATE_FACTOR
    ) -> list[tuple[nn.Parameter, float]]:
        """Return each trainable parameter with its learning rate, which decays towards the more general first layer."""
        layers = self._group_parameters_by_layer()
        first_layer_factor = 1.0 if self.scratch else first_layer_factor
        return [
            (parameter, last_layer_rate * first_layer_factor ** (1 - depth / len(layers)))
            for depth, parameters in enumerate(layers, 1)
            for parameter in parameters
            if parameter.requires_grad
        ]

    def save(self, directory: Path) -> None:
        """Write a `directory` that timm loads as `local-dir:`, with Siftlake's preprocessing as its transform."""
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.data = tensor.data.cpu().contiguous()
        self.model.pretrained_cfg["description"] = SIFTLAKE_MODEL_DESCRIPTION
        data_config = {
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "interpolation": self.spec.interpolation,
            "input_size": (3, *self.shape),
        }
        save_for_hf(self.model, directory, data_config=data_config, safe_serialization=True)

    def _group_parameters_by_layer(self) -> list[list[nn.Parameter]]:
        names_by_depth = group_parameters(self.model, self.model.group_matcher(coarse=False))
        layers = [names_by_depth[depth] for depth in sorted(names_by_depth)]
        if self.skips_last_stage:
            layers = [names for names in layers if not names[0].startswith("layer4.")]
        return [[self.model.get_parameter(name) for name in names] for names in layers]
