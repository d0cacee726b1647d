"""An adapted encoder, which is a base encoder followed by an `Adapter`, as an engine and as one PyTorch module."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched, tee
from typing import Any, cast

import torch
from torch import Tensor, nn

from siftlake.arrays import Floats, Pixels
from siftlake.errors import SiftlakeError
from siftlake.ssl.adapter import BATCH_SIZES, Adapter
from siftlake.ssl.feature_maps import FeatureMapEngine
from siftlake.ssl.precision import Engine
from siftlake.ssl.spec import EncoderInput, EncoderSpec
from siftlake.ssl.timm_models import hash_weights
from siftlake.ssl.torch_feature_maps import FeatureMapModel


def create_adapted_spec(adapter: Adapter, base_spec: EncoderSpec) -> EncoderSpec:
    """Return `base_spec` with the key of the adapted encoder. `adapter` is on the CPU."""
    config = adapter.config
    if base_spec.key != config.base_key:
        raise SiftlakeError(
            f"The weights of the base encoder {config.base_encoder!r} have changed since it was adapted. "
            "Restore them, or run `siftlake pretrain` again."
        )
    identity = config.base_key, config.inputs, adapter.extractor.backbone.spec.size, hash_weights(adapter)
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
    return replace(base_spec, key=f"{base_spec.key.rpartition('-')[0]}-adapted-{digest}")


class AdaptedEngine:
    """A `FeatureMapEngine`. The precisions and the feature maps are those of `base`."""

    can_decode_jpegs = False  # the adapter needs the pixels too

    def __init__(self, base: Engine, adapter: Adapter, device: str) -> None:
        self.base = cast("FeatureMapEngine", base)
        self.spec = create_adapted_spec(adapter, base.spec)
        self.adapter = adapter.to(device)
        self.batch_size = BATCH_SIZES[device]
        self.precisions, self.fast_precisions = base.precisions, base.fast_precisions

    def embed(self, images: Iterable[EncoderInput], precision: str) -> Iterator[Floats]:
        return (vector for vector, _ in self.compute_feature_maps(images, precision))

    def get_crop_size(self) -> int:
        return self.base.get_crop_size()

    def compute_feature_maps(
        self, images: Iterable[EncoderInput], precision: str, *, are_crops: bool = False
    ) -> Iterator[tuple[Floats, Floats]]:
        if are_crops:  # only a crop's feature map is used
            yield from self.base.compute_feature_maps(images, precision, are_crops=True)
            return
        base_inputs, adapter_inputs = tee(cast("Iterable[Pixels]", images))
        pairs = zip(adapter_inputs, self.base.compute_feature_maps(base_inputs, precision), strict=True)
        for batch in batched(pairs, self.batch_size):
            pixels, base_outputs = zip(*batch, strict=True)
            feature_maps = (feature_map for _, feature_map in base_outputs)
            yield from zip(self.adapter.embed_batch(pixels, base_outputs), feature_maps, strict=True)


class AdaptedModel(nn.Module):
    """Maps pixels that are normalised as `base_spec` describes to the adapted encoder's unit vectors."""

    mean: Tensor
    std: Tensor

    def __init__(self, base_model: Any, base_spec: EncoderSpec, adapter: Adapter) -> None:
        super().__init__()
        self.base_model = FeatureMapModel(base_model, base_spec.size, torch.device("cpu"))
        self.adapter = adapter
        self.register_buffer("mean", torch.tensor(base_spec.mean).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(base_spec.std).view(1, 3, 1, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        embeddings, feature_maps = self.base_model.compute_outputs(inputs)
        vectors: Tensor = self.adapter(inputs * self.std + self.mean, nn.functional.normalize(embeddings), feature_maps)
        return vectors
