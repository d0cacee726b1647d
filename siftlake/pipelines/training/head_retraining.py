"""Setting up a `HeadRetrainer`, which retrains a network's head quickly on different subsets of some samples."""

from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from siftlake import defaults
from siftlake.budget import TimeBudget
from siftlake.devices import resolve_device
from siftlake.lake.writing import Run
from siftlake.pipelines.datasets.weight_store import resolve_encoder_source
from siftlake.pipelines.training.config import get_trainable_encoder
from siftlake.pipelines.training.training_data import TrainingData
from siftlake.progress import Progress

if TYPE_CHECKING:
    from siftlake.training.trainers.head_retraining import HeadRetrainer

MAX_CANVAS_SIDE = 308  # pixels


def create_head_retrainer(
    run: Run, data: TrainingData, samples: pl.DataFrame, device: str, cache_directory: Path, progress: Progress
) -> "HeadRetrainer":
    """Decode `samples` into `cache_directory`, and return a retrainer for the default head on the active encoder."""
    from siftlake.engine.devices import DeviceConfig
    from siftlake.pipelines.training.datasets import SplitData
    from siftlake.training.networks.factory import create_network
    from siftlake.training.runtime import ModelConfig
    from siftlake.training.trainers.head_retraining import HeadRetrainer

    snapshot = run.get_snapshot()
    device_config = DeviceConfig(resolve_device(device))
    encoder_source = resolve_encoder_source(run.lake, get_trainable_encoder(snapshot))
    network = create_network(data.task, encoder_source, defaults.ARCHITECTURE).to(device_config.device)
    median_shape = samples.select(pl.col("height", "width").median()).row(0)
    scale = min(1, MAX_CANVAS_SIDE / max(median_shape))
    height, width = (network.round_input_side(scale * side) for side in median_shape)
    config = ModelConfig(data.task, data.classes, (height, width), (height, width))
    network.configure(config)
    split = SplitData(snapshot, data, samples, "labelled")
    dataset = split.build_dataset(config, cache_directory, TimeBudget(None), progress)
    return HeadRetrainer(network, dataset, device_config, cache_directory, progress)
