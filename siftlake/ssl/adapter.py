"""The adapter of an adapted encoder: it combines a base encoder's outputs with a small network's descriptors."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from siftlake.arrays import Floats, Pixels
from siftlake.engine.devices import enter_inference_mode
from siftlake.engine.trainable_module import convert_to_float_images
from siftlake.ssl.backbone import Backbone
from siftlake.ssl.descriptors import DESCRIPTOR_NAMES, DescriptorExtractor, StagePooling, compute_base_inputs
from siftlake.ssl.encoder_kinds import ADAPTER_CONFIG_FILE, AdapterConfig

HEAD_FILE, POOLING_FILE = "adapter_head.safetensors", "adapter_pooling.safetensors"
BASE_POOLING_FILE = "adapter_base_pooling.safetensors"
ANCHOR_TEMPERATURE = 0.07  # of the softmax over cosine similarities to the anchors
BATCH_SIZES = {"cpu": 16, "cuda": 256}


class AdapterHead(nn.Module):
    """Maps (n, dim) concatenated inputs to unit vectors: projected features, followed by graph coordinates.

    The anchors are the features of the training images. An image's coordinates are the mean of those of the most
    similar anchors, so a new image need not be added to the neighbour graph.
    """

    centre: Tensor  # (dim,)
    projection: Tensor  # (dim, features)
    anchors: Tensor  # (anchors, features), of unit length
    coordinates: Tensor  # (anchors, coordinates)

    def __init__(self, centre: Tensor, projection: Tensor, anchors: Tensor, coordinates: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("projection", projection)
        self.register_buffer("anchors", anchors)
        self.register_buffer("coordinates", coordinates)

    def forward(self, inputs: Tensor) -> Tensor:
        features = normalize((inputs - self.centre) @ self.projection)
        coordinates = (features @ self.anchors.T / ANCHOR_TEMPERATURE).softmax(dim=1) @ self.coordinates
        return normalize(torch.cat([features, normalize(coordinates)], dim=1))


class Adapter(nn.Module):
    """Maps square (n, 3, side, side) images from 0 to 1, with the base encoder's outputs for them, to unit vectors."""

    def __init__(
        self, config: AdapterConfig, base_pooling: StagePooling, extractor: DescriptorExtractor, head: AdapterHead
    ) -> None:
        super().__init__()
        self.config = config
        self.base_pooling = base_pooling
        self.extractor = extractor
        self.head = head
        self.uses_network = not set(config.inputs).isdisjoint(DESCRIPTOR_NAMES)

    @classmethod
    def load(cls, directory: Path, config: AdapterConfig) -> Self:
        base_pooling = StagePooling.from_tensors(load_file(directory / BASE_POOLING_FILE))
        extractor = DescriptorExtractor.from_tensors(Backbone(str(directory)), load_file(directory / POOLING_FILE))
        return cls(config, base_pooling, extractor, AdapterHead(**load_file(directory / HEAD_FILE))).eval()

    def save(self, directory: Path) -> None:
        """Write the network as a timm `directory`, with the other parts of the adapter beside it."""
        self.extractor.backbone.save(directory)
        modules = {BASE_POOLING_FILE: self.base_pooling, POOLING_FILE: self.extractor.stages, HEAD_FILE: self.head}
        for name, module in modules.items():
            save_file({key: value.cpu().contiguous() for key, value in module.state_dict().items()}, directory / name)
        (directory / ADAPTER_CONFIG_FILE).write_text(json.dumps(asdict(self.config)))

    def forward(self, images: Tensor, base_vectors: Tensor, base_maps: Tensor) -> Tensor:
        descriptors = self.extractor(images) if self.uses_network else {}
        return self.combine_inputs(compute_base_inputs(self.base_pooling, base_vectors, base_maps) | descriptors)

    def combine_inputs(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the unit vectors of images whose `inputs` are already computed."""
        vectors: Tensor = self.head(torch.cat([inputs[name] for name in self.config.inputs], dim=1))
        return vectors

    def embed_batch(self, images: Sequence[Pixels], base_outputs: Sequence[tuple[Floats, Floats]]) -> Floats:
        """Return the (n, dim) unit vectors of `images`, given the base encoder's `compute_feature_maps` for them."""
        with enter_inference_mode(self, half=False) as device:
            pixels = torch.from_numpy(np.stack(images)).to(device)
            outputs: Tensor = self(convert_to_float_images(pixels), *stack_base_outputs(base_outputs, device))
        return outputs.cpu().numpy()


def stack_base_outputs(outputs: Sequence[tuple[Floats, Floats]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the vectors and the feature maps in some results of `compute_feature_maps`, as tensors on `device`."""
    vectors, feature_maps = (torch.from_numpy(np.stack(rows)).to(device) for rows in zip(*outputs, strict=True))
    return vectors, feature_maps
