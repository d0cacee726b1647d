"""Wraps a timm model so that one forward pass returns both its embedding and its feature map."""

import copy
from typing import Any

import torch
from torch import Tensor

from siftlake.arrays import Floats, normalise_vectors
from siftlake.ssl.feature_maps import CROP_GRID_SIZE

MAX_EMBEDDING_ERROR = 1e-4  # between the model's own output and the wrapper's, relative to the largest element


class FeatureMapModel(torch.nn.Module):
    """Returns each image's embedding followed by its flattened feature map, so that a CUDA graph has one output."""

    def __init__(self, model: Any, size: int, device: torch.device) -> None:
        """Raise ValueError if the embedding would differ from that of `model` for inputs of `size` x `size`."""
        super().__init__()
        self.model, self.size = model, size
        pixels = torch.randn((1, 3, size, size), generator=torch.Generator().manual_seed(0)).to(device)
        with torch.no_grad():
            expected = model(pixels)
            embedding, feature_map = self.compute_outputs(pixels)
        if (embedding - expected).abs().max() > MAX_EMBEDDING_ERROR * expected.abs().max():
            raise ValueError("forward_intermediates and forward compute different embeddings")
        self.embedding_dim, self.map_shape = embedding.shape[1], tuple(feature_map.shape[1:])

    def forward(self, pixels: Tensor) -> Tensor:
        embedding, feature_map = self.compute_outputs(pixels)
        return torch.cat([embedding, feature_map.flatten(1)], dim=1)

    def split_output(self, output: Floats) -> tuple[Floats, Floats]:
        """Return the unit vector and the (rows, columns, channels) feature map in one row of the output."""
        return normalise_vectors(output[: self.embedding_dim]), output[self.embedding_dim :].reshape(self.map_shape)

    def compute_outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (n, dim) embeddings and the (n, rows, columns, channels) feature maps."""
        features, (feature_map,) = self.model.forward_intermediates(pixels, indices=[-2], norm=True, output_fmt="NCHW")
        return self.model.forward_head(features), feature_map.permute(0, 2, 3, 1)


def create_feature_map_models(model: Any, size: int, device: torch.device) -> tuple[FeatureMapModel, ...]:
    """Return wrappers of `model` for images of `size` and for crops, or () if it does not provide feature maps."""
    try:
        image_model = FeatureMapModel(model, size, device)
        crop_size = min(size, CROP_GRID_SIZE * (size // image_model.map_shape[0]))
        if hasattr(model, "set_input_size"):
            model = copy.deepcopy(model)
            model.set_input_size(img_size=(crop_size, crop_size))
        return image_model, FeatureMapModel(model.to(device).eval(), crop_size, device)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):  # depends on the architecture
        return ()
