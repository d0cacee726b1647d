"""Candidate plans for a time budget: end-to-end training, or a head on a frozen transformer.

End-to-end training adapts to any kind of image, but needs several epochs, so a small budget forces a small network. A
frozen transformer costs only one forward pass per view, and is hard to beat on few photographs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from siftlake.tasks import TASK_SPECS
from siftlake.training.planning.input_size import compute_side_range, create_model_config
from siftlake.training.planning.plan import DataProfile, EncoderProfile, TrainingPlan
from siftlake.training.runtime import ModelConfig, Size

STEP_COST = 3.5  # of a gradient step, relative to a forward pass
LARGER_ENCODER_COST = 3.5  # of the next larger transformer
# A CNN's resolution rises above the minimum once the budget exceeds this many epochs. Further time is shared equally
# between more pixels and more epochs.
BASE_EPOCHS = 8
# A transformer is trained end to end only if the budget covers both.
MIN_TRANSFORMER_EPOCHS, MIN_TRANSFORMER_STEPS = 20, 1000
# Fractions of the budget for a frozen encoder's single pass over the training images, and over the held-out ones.
PREFERRED_EXTRACTION_FRACTION, MAX_EXTRACTION_FRACTION, MAX_HOLDOUT_FRACTION = 0.2, 0.35, 0.12
MIN_STEPS = 20  # fewer cannot train a head
TARGET_STEPS = 2000  # a longer run gets larger batches
BATCH_RANGES = {"cpu": (2, 32), "cuda": (16, 128)}
MIN_CLASSIFICATION_BATCH = 8
MIN_BATCH_PIXELS = 150_000  # with fewer, a step's fixed cost dominates, and that does not use several cores
CROP_BATCHES = {"cpu": 8, "cuda": 16}  # a CNN's views are widened before its batches grow beyond this
MAX_BATCH_PIXELS = {"cpu": 1_000_000, "cuda": 3_300_000}
# On a CPU, a CNN trains on crops, because more and smaller steps converge sooner.
MIN_VIEW_SIDE, MASK_VIEW_SIDE = 96, 144
VIEW_TO_BOX_RATIO, LARGE_BOX_QUANTILE = 2.5, 0.9
SIDE_STEP = 0.9
JITTER_BY_LOG_EPOCHS = (math.log(5), math.log(100)), (0.15, 1)
FROZEN_JITTER = 0.6


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Plans for training on `data` for `seconds`. `size` and `batch` are the user's, if set."""

    data: DataProfile
    seconds: float
    device: str
    size: int | None = None
    batch: int | None = None
    has_time_limit: bool = True  # if False, `seconds` selects the encoder but does not reduce the resolution

    def list_plans(
        self, encoders: Sequence[str], fallback: str | None, profile: Callable[[str], EncoderProfile]
    ) -> list[TrainingPlan]:
        """Return the plans that are worth trying, the most promising first. `profile` measures an encoder.

        `encoders` are in order of increasing size. `fallback` is a small CNN, for when they are too slow.
        """
        encoder = profile(encoders[0])
        if not encoder.is_transformer or not encoder.supports_feature_cache:
            plan = self.plan_end_to_end(encoder)
            is_too_slow = fallback and self.estimate_epochs(encoder, plan.create_model_config(self.data)) < BASE_EPOCHS
            return [self.plan_end_to_end(profile(fallback)) if fallback and is_too_slow else plan]
        if self._can_fine_tune(encoder):
            for name in encoders[1:]:
                estimate = replace(encoder, seconds_per_pixel=LARGER_ENCODER_COST * encoder.seconds_per_pixel)
                if self._can_fine_tune(estimate):
                    encoder = replace(estimate, name=name)
            return [self.plan_end_to_end(encoder)]
        frozen_plan = self.plan_frozen(encoder)
        if not fallback:
            return [frozen_plan]
        config = frozen_plan.create_model_config(self.data)
        # A race would understate the frozen plan here, because extraction takes much of a short trial.
        if self.data.is_colour and TASK_SPECS[self.data.task].is_spatial and self._can_extract(encoder, config):
            return [frozen_plan]
        cnn_plan = self.plan_end_to_end(profile(fallback))
        return [cnn_plan, frozen_plan] if self._can_extract(encoder, config, MAX_EXTRACTION_FRACTION) else [cnn_plan]

    def plan_end_to_end(self, encoder: EncoderProfile) -> TrainingPlan:
        """Return the plan that trains every layer of `encoder`."""
        minimum, preferred = compute_side_range(self.data, encoder)
        side = preferred
        if self.has_time_limit and not self._can_fine_tune(encoder):
            epochs = self.estimate_epochs(encoder, create_model_config(self.data, encoder, minimum))
            side = float(np.clip(minimum * (epochs / BASE_EPOCHS) ** 0.25, minimum, preferred))
        config = create_model_config(self.data, encoder, self.size or side)
        view = self._choose_view_size(encoder, config)
        batch = self._choose_batch_size(view, self.seconds / (STEP_COST * encoder.estimate_tile_seconds(view)))
        return self._create_plan(encoder, config, view, batch, frozen=False)

    def plan_frozen(self, encoder: EncoderProfile) -> TrainingPlan:
        """Return the plan that trains a head on cached maps, at the highest resolution that leaves time for that."""
        minimum, side = compute_side_range(self.data, encoder)
        config = create_model_config(self.data, encoder, self.size or side)
        while self.has_time_limit and not self.size and side > minimum and not self._can_extract(encoder, config):
            side = max(minimum, SIDE_STEP * side)
            config = create_model_config(self.data, encoder, side)
        return self._create_plan(encoder, config, config.tile, self._choose_batch_size(config.tile, 0), frozen=True)

    def estimate_epochs(self, encoder: EncoderProfile, config: ModelConfig) -> float:
        """Return the number of end-to-end epochs within the budget."""
        return self.seconds / (STEP_COST * encoder.estimate_image_seconds(config) * self.data.train_count)

    def _can_fine_tune(self, encoder: EncoderProfile) -> bool:
        if not encoder.is_transformer:
            return False
        config = create_model_config(self.data, encoder, self.size or compute_side_range(self.data, encoder).preferred)
        step_seconds = STEP_COST * encoder.estimate_tile_seconds(config.tile) * self._choose_batch_size(config.tile, 0)
        has_enough_steps = self.seconds / step_seconds >= MIN_TRANSFORMER_STEPS
        return has_enough_steps and self.estimate_epochs(encoder, config) >= MIN_TRANSFORMER_EPOCHS

    def _can_extract(
        self, encoder: EncoderProfile, config: ModelConfig, fraction: float = PREFERRED_EXTRACTION_FRACTION
    ) -> bool:
        image_count = self.seconds / encoder.estimate_image_seconds(config)
        return (
            self.data.train_count <= fraction * image_count
            and self.data.holdout_count <= MAX_HOLDOUT_FRACTION * image_count
        )

    def _choose_view_size(self, encoder: EncoderProfile, config: ModelConfig) -> Size:
        task_spec = TASK_SPECS[self.data.task]
        if encoder.is_transformer or not encoder.supports_any_size or not task_spec.is_spatial:
            return config.tile
        side: float = MASK_VIEW_SIDE
        if not task_spec.has_mask:
            large_box_side = np.quantile(self.data.box_sides, LARGE_BOX_QUANTILE) * math.sqrt(math.prod(config.canvas))
            side = max(MIN_VIEW_SIDE, VIEW_TO_BOX_RATIO * float(large_box_side))
        pixels_per_step = self.seconds / (STEP_COST * encoder.seconds_per_pixel * TARGET_STEPS)
        side = encoder.round_input_side(max(side, math.sqrt(pixels_per_step / CROP_BATCHES[self.device])))
        return min(side, config.tile[0]), min(side, config.tile[1])

    def _choose_batch_size(self, view: Size, total_view_count: float) -> int:
        minimum, maximum = BATCH_RANGES[self.device]
        minimum = max(minimum, MIN_BATCH_PIXELS // math.prod(view))
        if not TASK_SPECS[self.data.task].is_spatial:
            minimum = max(minimum, MIN_CLASSIFICATION_BATCH)
        batch = min(
            max(minimum, total_view_count / TARGET_STEPS), maximum, MAX_BATCH_PIXELS[self.device] / math.prod(view)
        )
        return self.batch or 2 * max(1, int(batch / 2))

    def _create_plan(
        self, encoder: EncoderProfile, config: ModelConfig, view: Size, batch: int, frozen: bool
    ) -> TrainingPlan:
        epochs = self.estimate_epochs(encoder, config)
        view_seconds = encoder.estimate_tile_seconds(view) * (1 if frozen else STEP_COST)
        return TrainingPlan(
            encoder=encoder.name,
            frozen=frozen,
            canvas=config.canvas,
            tile=config.tile,
            view=view,
            batch=batch,
            jitter=FROZEN_JITTER if frozen else round(float(np.interp(math.log(epochs), *JITTER_BY_LOG_EPOCHS)), 2),
            retrains_encoder=self.data.needs_texture and not encoder.is_transformer,
            min_seconds=round(MIN_STEPS * min(batch, self.data.train_count) * view_seconds, 2),
        )
