"""Repeated training of a new head on different subsets of one data set, from cached feature maps."""

from pathlib import Path

from siftlake.arrays import Ints, RegionFeatures
from siftlake.defaults import LOSS
from siftlake.engine.devices import DeviceConfig, use_seed
from siftlake.engine.memmap_array import load_or_write_rows
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module
from siftlake.progress import Progress, track_progress
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.data.view_loader import ViewLoader
from siftlake.training.data.views import create_tile_views
from siftlake.training.networks.base import Network
from siftlake.training.trainers.feature_cache import FeatureCache, compute_tile_maps
from siftlake.training.trainers.fine_tuning_module import FineTuningModule
from siftlake.training.trainers.region_features import extract_region_features

STEPS_PER_RUN = 160  # optimiser steps per training run
BATCH_SIZE = 4


class HeadRetrainer:
    """Caches the feature maps of `dataset` in `directory`. Each image must be one tile, and is not augmented."""

    def __init__(
        self,
        network: Network,
        dataset: ResizedImageDataset,
        device_config: DeviceConfig,
        directory: Path,
        progress: Progress,
    ) -> None:
        self.network = network
        self.dataset = dataset
        self.device_config = device_config
        self.checkpoint_path = directory / "head.pt"
        rows = compute_tile_maps(network, dataset)
        rows = track_progress(rows, "Caching feature maps", dataset.tile_count, progress)
        self.feature_cache = load_or_write_rows(directory / "maps.raw", rows)

    def train_and_evaluate(self, train_indices: Ints, holdout_indices: Ints, seed: int) -> float:
        """Reinitialise the head, train it in place on `train_indices`, and score it on `holdout_indices`.

        The result is the task's selection metric.
        """
        with use_seed(seed):
            self.network.configure(self.dataset.config)
        config = self.dataset.config
        maps = self.feature_cache.select_rows(train_indices), self.feature_cache.select_rows(holdout_indices)
        cache = FeatureCache(create_tile_views(config, len(train_indices)), *maps)
        loader = ViewLoader(self.dataset.select_images(train_indices), config.tile)
        module = FineTuningModule(self.network, loader, self.dataset.select_images(holdout_indices), LOSS, cache)
        steps_per_epoch = max(1, module.row_count // BATCH_SIZE)
        schedule = Schedule(STEPS_PER_RUN / steps_per_epoch, BATCH_SIZE, seed=seed, validation_count=1)
        self.checkpoint_path.unlink(missing_ok=True)
        return fit_module(module, schedule, self.device_config, self.checkpoint_path, "").best_score or 0

    def extract_region_features(self, indices: Ints) -> RegionFeatures:
        """Return the regions that the current head predicts. Their `image_index` is a position in `indices`."""
        tiles = (
            (position, self.dataset.images[index], self.feature_cache[index]) for position, index in enumerate(indices)
        )
        return extract_region_features(self.network, self.dataset.config, tiles)
