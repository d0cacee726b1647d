"""The feature maps of a frozen encoder, computed once for a fixed set of views.

A row of a cache contains one view's maps in channels-last order, as bfloat16 values that are reinterpreted as int16.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from siftlake.arrays import Ints
from siftlake.engine.augmentation import AugmentationPreset, jitter_colours
from siftlake.engine.devices import enter_inference_mode
from siftlake.engine.memmap_array import MemmapArray
from siftlake.engine.trainable_module import convert_to_float_images
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.data.view_loader import ViewLoader
from siftlake.training.data.views import Views, concatenate_views, create_tile_views
from siftlake.training.networks.base import Network, get_inference_batch_size
from siftlake.training.runtime import Array

COLOUR_JITTER = AugmentationPreset(min_crop_area=1, brightness_contrast=0.2, saturation=0.2)


class FeatureCache(NamedTuple):
    """The cached maps of training views and of validation tiles."""

    views: Views
    view_maps: MemmapArray  # for the first of `views`
    val_maps: MemmapArray | None


def list_cached_views(loader: ViewLoader, count: int) -> Views:
    """Return `count` views: every tile, and then random views, which differ between repetitions of a row."""
    dataset, rng = loader.dataset, np.random.default_rng(0)
    row_count = len(loader.row_images)
    repetitions = (loader.sample_views(rng.permutation(row_count), rng) for _ in range(math.ceil(count / row_count)))
    views = concatenate_views([create_tile_views(dataset.config, len(dataset.images)), *repetitions])
    return views.select_rows(slice(count))


def balance_cached_views(loader: ViewLoader, cache: FeatureCache) -> Ints:
    """Return the indices of the cached views, repeated so that images are about as frequent as `loader` makes them."""
    images = cache.views.image_indices[: len(cache.view_maps), 0]
    weights = np.bincount(loader.row_images)[images] / np.bincount(images)[images]
    return np.arange(len(images)).repeat((weights / np.median(weights)).round().clip(min=1).astype(int))


def compute_view_maps(network: Network, loader: ViewLoader, views: Views) -> Iterator[tuple[int, Array]]:
    """Yield the index and the packed maps of each of `views`. `loader` must be on the device of `network`."""
    device, batch_size = loader.class_frequencies.device, get_inference_batch_size(network, loader.dataset.config)

    def iterate_batches() -> Iterator[Tensor]:
        for start in range(0, len(views.splits), batch_size):
            batch = loader.load_views(views.select_rows(slice(start, start + batch_size)))
            images, _ = loader.render_views([tensor.to(device) for tensor in batch])
            yield jitter_colours(images, COLOUR_JITTER) if start >= loader.dataset.tile_count else images

    return enumerate(_pack_feature_maps(network, iterate_batches()))


def compute_tile_maps(network: Network, dataset: ResizedImageDataset) -> Iterator[tuple[int, Array]]:
    """Yield the index and the packed maps of each tile of `dataset`."""
    batches = batched(dataset.iterate_tiles(), get_inference_batch_size(network, dataset.config))
    images = (convert_to_float_images(torch.from_numpy(np.stack(tiles))) for tiles in batches)
    return enumerate(_pack_feature_maps(network, images))


def unpack_feature_maps(network: Network, packed_rows: Tensor) -> list[Tensor]:
    """Restore the (n, channels, height, width) feature maps from n rows of a cache."""
    shapes: Any = network.feature_map_shapes
    flat_maps = torch.split(packed_rows.view(torch.bfloat16), [math.prod(shape) for shape in shapes], dim=1)
    return [
        flat_map.float().view(-1, height, width, channels).permute(0, 3, 1, 2)
        for flat_map, (channels, height, width) in zip(flat_maps, shapes, strict=True)
    ]


def _pack_feature_maps(network: Network, batches: Iterable[Tensor]) -> Iterator[Array]:
    for images in batches:
        with enter_inference_mode(network) as device:
            feature_maps = network.extract_feature_maps(images.to(device))
            packed = torch.cat([feature_map.permute(0, 2, 3, 1).flatten(1) for feature_map in feature_maps], dim=1)
        yield from packed.bfloat16().view(torch.int16).cpu().numpy()
