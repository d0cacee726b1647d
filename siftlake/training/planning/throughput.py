"""Measuring how fast a network runs on its device."""

import time
from collections.abc import Callable

import numpy as np
import torch

from siftlake.engine.devices import enter_inference_mode
from siftlake.ssl.backbone import Backbone
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.networks.base import Network, get_inference_batch_size, run_tiled_inference
from siftlake.training.planning.plan import REFERENCE_SIDE, DataProfile, EncoderProfile, ImageSize
from siftlake.training.runtime import ModelConfig

TILE_COUNTS = {"cpu": 4, "cuda": 128}
REPETITION_COUNT = 2  # the first one includes the device's warm-up


def profile_encoder(name: str, network: Network, data: DataProfile) -> EncoderProfile:
    """Configure `network` for the task of `data`, and measure its throughput. It cannot be trained afterwards."""
    side = network.round_input_side(REFERENCE_SIDE)
    config = ModelConfig.create_square(data.task, data.classes, side)
    network.configure(config)
    tiles = [np.zeros((side, side, 3), np.uint8)] * TILE_COUNTS[next(network.parameters()).device.type]
    seconds = _measure_seconds(lambda: list(run_tiled_inference(network, config, tiles)))
    return EncoderProfile(
        name=name,
        seconds_per_pixel=seconds / len(tiles) / side**2,
        is_transformer=network.is_transformer,
        default_side=network.default_input_size,
        round_input_side=network.round_input_side,
        supports_feature_cache=network.supports_feature_cache,
        supports_any_size=network.supports_any_size,
    )


def measure_prediction_seconds(network: Network, dataset: ResizedImageDataset, image_size: ImageSize) -> float:
    """Return the time to predict one image of `dataset` whose original has `image_size`, with post-processing."""
    config, original_size = dataset.config, (round(image_size[0]), round(image_size[1]))
    tile_count = min(get_inference_batch_size(network, config), TILE_COUNTS[next(network.parameters()).device.type])
    images = dataset.images[: max(1, tile_count // len(config.get_tile_corners()))]

    def predict_images() -> None:
        for outputs in run_tiled_inference(network, config, images):
            config.decode_outputs(outputs, original_size)

    return _measure_seconds(predict_images) / len(images)


def measure_embedding_seconds(backbone: Backbone) -> float:
    """Return the time of a forward pass of `backbone` for one image."""
    with enter_inference_mode(backbone) as device:
        images = torch.zeros(TILE_COUNTS[device.type], 3, *backbone.shape, device=device)
        return _measure_seconds(lambda: backbone(images).cpu()) / len(images)


def _measure_seconds(function: Callable[[], object]) -> float:
    """Return the shortest duration of several calls of `function`."""
    durations = []
    for _ in range(REPETITION_COUNT):
        start_time = time.monotonic()
        function()
        durations.append(time.monotonic() - start_time)
    return min(durations)
