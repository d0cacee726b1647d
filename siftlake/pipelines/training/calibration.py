"""Calibrating a trained network on val: a classifier's temperature, or the thresholds of tags or of a detector."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from siftlake.engine.memmap_array import MemmapArray
from siftlake.pipelines.training.datasets import LabelSetNetwork
from siftlake.tasks import CLASSIFY, DETECT, INSTANCE, TAG
from siftlake.training.metrics import classification, detection, tagging
from siftlake.training.networks.base import Network
from siftlake.training.runtime import ModelConfig
from siftlake.training.trainers.validation import compute_records


def calibrate_network(trained: LabelSetNetwork, val_maps: MemmapArray | None) -> ModelConfig:
    """Calibrate the network if its task has a calibrator, and return its final config.

    `val_maps` are the cached feature maps of the val tiles.
    """
    config = trained.train_dataset.config
    if not trained.val_dataset or config.task not in CALIBRATORS:
        return config
    records = compute_records(trained.network, trained.val_dataset, val_maps)
    return CALIBRATORS[config.task](trained.network, records, config)


def _calibrate_temperature(network: Network, records: list[Any], config: ModelConfig) -> ModelConfig:
    network.get_buffer("head.temperature").fill_(classification.fit_temperature(records, len(config.classes)))
    return config


def _calibrate_threshold(network: Network, records: list[Any], config: ModelConfig) -> ModelConfig:
    return replace(config, threshold=detection.find_best_threshold(records, config))


def _calibrate_tag_thresholds(network: Network, records: list[Any], config: ModelConfig) -> ModelConfig:
    targets, _, probabilities, _ = map(np.array, zip(*records, strict=True))
    return replace(config, thresholds=tagging.fit_thresholds(targets, probabilities))


CALIBRATORS: dict[str, Callable[[Network, list[Any], ModelConfig], ModelConfig]] = {
    CLASSIFY: _calibrate_temperature,
    TAG: _calibrate_tag_thresholds,
    DETECT: _calibrate_threshold,
    INSTANCE: _calibrate_threshold,
}
