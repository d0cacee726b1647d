"""The trainable module that fine-tunes a network: end to end, or only its head on cached feature maps."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from siftlake.arrays import Ints
from siftlake.engine.augmentation import jitter_colours
from siftlake.engine.device_data import upload_arrays
from siftlake.engine.trainable_module import TrainableModule, TrainingState, ValidationResult
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.data.view_loader import ViewLoader
from siftlake.training.networks.base import (
    Network,
)
from siftlake.training.tasks import TASK_ALGORITHMS
from siftlake.training.trainers.feature_cache import (
    COLOUR_JITTER,
    FeatureCache,
    balance_cached_views,
    unpack_feature_maps,
)
from siftlake.training.trainers.validation import compute_records


class FineTuningModule(TrainableModule):
    """Trains `network` on views from `loader`. With `cache`, the encoder is frozen and does not run."""

    resident_maps: Tensor | None

    def __init__(
        self,
        network: Network,
        loader: ViewLoader,
        val_dataset: ResizedImageDataset | None,
        loss_name: str,
        cache: FeatureCache | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.loader = loader
        self.val_dataset = val_dataset
        self.loss_name = loss_name
        self.cache = cache
        self.val_maps = cache.val_maps if cache else None
        self.model_config = loader.dataset.config
        self.row_views = balance_cached_views(loader, cache) if cache else None  # the cached view of each row
        self.row_count = len(loader.row_images if self.row_views is None else self.row_views)
        self.has_static_step = network.has_static_loss
        self.register_buffer("resident_maps", None, persistent=False)

    def upload_data(self, device: torch.device) -> None:
        self.loader.upload_data(device)
        if self.cache and (tensors := upload_arrays([self.cache.view_maps], device)):
            self.resident_maps = tensors[0]

    def get_learning_rates(self) -> list[tuple[nn.Parameter, float]]:
        return self.network.select_trainable_parameters(is_encoder_frozen=self.cache is not None)

    def load_batch(self, indices: Ints, rng: np.random.Generator) -> tuple[Any, ...]:
        if not self.cache or self.row_views is None:
            return tuple(self.loader.load_views(self.loader.sample_views(indices, rng)))
        indices = self.row_views[indices]
        maps_or_indices = self.cache.view_maps[indices] if self.resident_maps is None else indices
        return *self.loader.load_views(self.cache.views.select_rows(indices)), torch.from_numpy(maps_or_indices)

    def forward(self, batch: list[Tensor], schedule_fraction: Tensor) -> Tensor:
        feature_maps = None
        if self.cache:
            *batch, maps_or_indices = batch
            packed_maps = maps_or_indices if self.resident_maps is None else self.resident_maps[maps_or_indices]
            feature_maps = unpack_feature_maps(self.network, packed_maps)
        images, targets = self.loader.render_views(batch)
        if not self.cache:
            images = jitter_colours(images, COLOUR_JITTER)
        return self.network.compute_loss(images, feature_maps, targets, self.loader.class_frequencies, self.loss_name)

    def run_validation(self, state: TrainingState, mean_loss: float) -> ValidationResult:
        if not self.val_dataset:
            return ValidationResult({})
        records = compute_records(self.network, self.val_dataset, self.val_maps)
        score = TASK_ALGORITHMS[self.model_config.task].compute_selection_metric(records, self.model_config)
        return ValidationResult({"val": score}, score)
