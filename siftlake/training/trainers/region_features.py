"""Feature vectors of the objects or regions that a network predicts, pooled from its own feature maps."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched

import numpy as np
import torch

from siftlake.arrays import Pixels, RegionFeatures
from siftlake.engine.devices import enter_inference_mode
from siftlake.engine.trainable_module import convert_to_float_images
from siftlake.training.networks.base import Network, get_inference_batch_size, unbatch_outputs
from siftlake.training.networks.heads import get_deepest_spatial_map
from siftlake.training.runtime import Array, ModelConfig
from siftlake.training.tasks import TASK_ALGORITHMS
from siftlake.training.trainers.feature_cache import unpack_feature_maps

type Tile = tuple[int, Pixels, Array | None]  # image index, pixels, and packed feature maps if they are cached


def extract_region_features(network: Network, config: ModelConfig, tiles: Iterable[Tile]) -> RegionFeatures:
    """Return the most uncertain regions of each of `tiles`, which must not be empty."""
    tile_features = _iterate_tile_features(network, replace(config, canvas=config.tile), tiles)
    return RegionFeatures(*map(np.concatenate, zip(*tile_features, strict=True)))


def _iterate_tile_features(network: Network, config: ModelConfig, tiles: Iterable[Tile]) -> Iterator[RegionFeatures]:
    for batch in batched(tiles, get_inference_batch_size(network, config)):
        image_indices, pixels, packed_maps = zip(*batch, strict=True)
        with enter_inference_mode(network) as device:
            images = convert_to_float_images(torch.from_numpy(np.stack(pixels)).to(device))
            if packed_maps[0] is None:
                feature_maps = network.extract_feature_maps(images)
            else:
                feature_maps = unpack_feature_maps(network, torch.from_numpy(np.stack(packed_maps)).to(device))
            outputs = network.compute_outputs(images, feature_maps)
        tile_results = unbatch_outputs((get_deepest_spatial_map(feature_maps), *outputs))
        for image_index, (feature_map, *tile_outputs) in zip(image_indices, tile_results, strict=True):
            yield _pool_region_features(config, image_index, feature_map, tile_outputs)


def _pool_region_features(
    config: ModelConfig, image_index: int, feature_map: Array, outputs: list[Array]
) -> RegionFeatures:
    """Average one tile's (channels, height, width) `feature_map` over each region in its `outputs`."""
    locate_regions = TASK_ALGORITHMS[config.task].locate_regions
    assert locate_regions
    prediction = config.decode_outputs([output[None] for output in outputs], config.tile)
    class_indices, uncertainties, cell_weights = locate_regions(prediction, config.tile, feature_map.shape[1:])
    cell_weights = cell_weights / (cell_weights.sum(axis=(1, 2), keepdims=True) + 1e-9)
    vectors = np.tensordot(cell_weights, feature_map, ((1, 2), (1, 2)))
    image_indices = np.full(len(class_indices), image_index)
    return RegionFeatures(image_indices, class_indices, uncertainties.astype(np.float32), vectors.astype(np.float32))
