"""Training a network by a plan, for a number of seconds or epochs."""

import math
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from siftlake.budget import TimeBudget, load_or_compute_json
from siftlake.engine.devices import DeviceConfig
from siftlake.engine.memmap_array import load_or_write_rows
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module
from siftlake.errors import SiftlakeError
from siftlake.progress import Progress, track_progress
from siftlake.training.data.dataset import ResizedImageDataset
from siftlake.training.data.view_loader import ViewLoader
from siftlake.training.networks.base import Network
from siftlake.training.planning.plan import TrainingPlan
from siftlake.training.trainers.feature_cache import (
    FeatureCache,
    compute_tile_maps,
    compute_view_maps,
    list_cached_views,
)
from siftlake.training.trainers.fine_tuning_module import FineTuningModule
from siftlake.training.trainers.stage_result import StageResult

MAX_CACHED_VIEWS_PER_TILE = 12
MIN_CACHED_VIEWS = 16
CACHING_TIME_FRACTION = 0.45
MAX_CACHE_BYTES = 16 * 2**30
VALIDATION_TIME_FRACTION = 0.04  # of the training time, for all validations together
VALIDATION_COUNT_RANGE = (1, 10)
HEAD_COST = 0.3  # of a prediction from cached maps, relative to one from pixels
AVERAGING_FRACTION = 0.1
# The annealed weights are usually the best, so an earlier validation must beat them by more than this to be kept.
SCORE_TOLERANCE = 0.02


@dataclass(frozen=True, kw_only=True)
class FineTuningConfig:
    device_config: DeviceConfig
    loss_name: str
    seed: int
    epochs: int | None = None  # None for no limit
    module_class: type[FineTuningModule] = FineTuningModule


class FineTuner:
    """Trains `network`, which is configured for `plan`, in place. An interrupted `fit` resumes from `directory`."""

    def __init__(
        self,
        network: Network,
        plan: TrainingPlan,
        train_dataset: ResizedImageDataset,
        config: FineTuningConfig,
        directory: Path,
        progress: Progress,
    ) -> None:
        self.network = network
        self.plan = plan
        self.loader = ViewLoader(train_dataset, plan.view, plan.jitter)
        self.config = config
        self.directory = directory
        self.progress = progress
        self.cache: FeatureCache | None = None  # of the latest `fit`

    def fit(
        self, stage_key: str, seconds: float, val_dataset: ResizedImageDataset | None, seconds_per_image: float
    ) -> StageResult:
        """Run one annealed schedule from the current weights. `stage_key` distinguishes the files of each call.

        `seconds_per_image` is the duration of a prediction, and limits the number of validations.
        """
        budget, config = TimeBudget(seconds / 60), self.config
        self.cache, caching_seconds = None, 0.0
        validation_seconds = seconds_per_image * len(val_dataset.images) if val_dataset else 0
        if self.plan.frozen:
            self.cache, caching_seconds = self._cache_feature_maps(stage_key, budget, val_dataset)
            validation_seconds *= HEAD_COST
        module = config.module_class(self.network, self.loader, val_dataset, config.loss_name, self.cache)
        module_epoch_ratio = self.loader.views_per_epoch / module.row_count
        affordable_count = VALIDATION_TIME_FRACTION * seconds / max(validation_seconds, 1e-9)
        measurements = [
            budget.get_remaining_seconds(0, min_fraction=0.2),
            int(np.clip(affordable_count, *VALIDATION_COUNT_RANGE)),
            caching_seconds,
        ]
        seconds, validation_count, caching_seconds = load_or_compute_json(
            self.directory / f"{stage_key}.json", measurements
        )
        schedule = Schedule(
            epochs=(config.epochs or math.inf) * module_epoch_ratio,
            batch_size=self.plan.batch,
            seconds=seconds,
            seed=config.seed,
            validation_count=validation_count,
            averaging_fraction=AVERAGING_FRACTION,
            score_tolerance=SCORE_TOLERANCE,
        )
        name = "the head" if self.plan.frozen else "every layer"
        checkpoint_path = self.directory / f"{stage_key}.pt"
        state = fit_module(module, schedule, config.device_config, checkpoint_path, f"Fitting {name}", self.progress)
        if state.failure:
            raise SiftlakeError(f"Training failed: {state.failure}. Try a larger --batch, or another --encoder.")
        curve = [row | {"epoch": round(row["epoch"] / module_epoch_ratio, 2)} for row in state.curve]
        training_seconds = caching_seconds + state.step_seconds
        return StageResult(
            name, state.selected_score, True, state.epochs / module_epoch_ratio, training_seconds, state.resumed, curve
        )

    def _cache_feature_maps(
        self, stage_key: str, budget: TimeBudget, val_dataset: ResizedImageDataset | None
    ) -> tuple[FeatureCache, float]:
        """Cache all validation tiles, and as many training views as time and disk space allow, with their duration."""
        val_maps = None
        if val_dataset:
            val_rows = compute_tile_maps(self.network, val_dataset)
            val_maps = load_or_write_rows(self.directory / "val-maps.raw", val_rows)
        start_time, dataset = time.monotonic(), self.loader.dataset
        self.loader.to(self.config.device_config.device)
        views_per_tile = min(MAX_CACHED_VIEWS_PER_TILE, self.config.epochs or MAX_CACHED_VIEWS_PER_TILE)
        views = list_cached_views(self.loader, views_per_tile * dataset.tile_count)
        _, first_row = next(compute_view_maps(self.network, self.loader, views.select_rows(slice(1))))
        max_count = min(MAX_CACHE_BYTES, shutil.disk_usage(self.directory).free // 4) // first_row.nbytes
        cached_views = views.select_rows(slice(max(2, max_count)))
        rows = compute_view_maps(self.network, self.loader, cached_views)
        rows = track_progress(rows, "Caching feature maps", len(cached_views.splits), self.progress)
        rows = budget.iterate_within(CACHING_TIME_FRACTION, rows, MIN_CACHED_VIEWS)
        view_maps = load_or_write_rows(self.directory / f"{stage_key}-maps.raw", rows)
        return FeatureCache(views, view_maps, val_maps), time.monotonic() - start_time
