"""Predicting and scoring a data set of resized images, from its pixels or from its cached feature maps."""

from collections.abc import Iterator
from itertools import batched
from typing import Any

import numpy as np
import torch

from siftlake.engine.devices import enter_inference_mode
from siftlake.engine.memmap_array import MemmapArray
from siftlake.engine.trainable_module import convert_to_float_images
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.networks.base import (
    Network,
    get_inference_batch_size,
    group_outputs_by_image,
    run_tiled_inference,
    unbatch_outputs,
)
from siftlake.training.runtime import Array, Prediction
from siftlake.training.tasks import TASK_ALGORITHMS
from siftlake.training.trainers.feature_cache import unpack_feature_maps


def predict_dataset(
    network: Network, dataset: ResizedImageDataset, tile_maps: MemmapArray | None
) -> Iterator[Prediction]:
    """Yield the prediction for each resized image. `tile_maps` are the cached feature maps of the tiles."""
    config = dataset.config
    if tile_maps:
        image_outputs = group_outputs_by_image(_run_on_cache(network, dataset, tile_maps), config)
    else:
        images = (dataset.images[index] for index in range(len(dataset.images)))
        image_outputs = run_tiled_inference(network, config, images)
    return (config.decode_outputs(outputs, config.canvas) for outputs in image_outputs)


def compute_records(network: Network, dataset: ResizedImageDataset, tile_maps: MemmapArray | None) -> list[Any]:
    """Return the task's evaluation record for each prediction of `predict_dataset`."""
    compute_sample_metrics = TASK_ALGORITHMS[dataset.config.task].compute_sample_metrics
    return [
        compute_sample_metrics(dataset.targets[index], prediction, dataset.config)
        for index, prediction in enumerate(predict_dataset(network, dataset, tile_maps))
    ]


def _run_on_cache(
    network: Network, dataset: ResizedImageDataset, tile_maps: MemmapArray
) -> Iterator[tuple[Array, ...]]:
    for batch in batched(enumerate(dataset.iterate_tiles()), get_inference_batch_size(network, dataset.config)):
        tile_indices, tiles = zip(*batch, strict=True)
        with enter_inference_mode(network) as device:
            images = convert_to_float_images(torch.from_numpy(np.stack(tiles)).to(device))
            packed_maps = torch.from_numpy(tile_maps[list(tile_indices)]).to(device)
            outputs = network.compute_outputs(images, unpack_feature_maps(network, packed_maps))
        yield from unbatch_outputs(outputs)
