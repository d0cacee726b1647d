"""Planning a `train` run: profiling its data, and listing the plans that fit its time budget."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from siftlake import defaults
from siftlake.budget import TimeBudget, load_or_compute_json
from siftlake.errors import BudgetTooShortError
from siftlake.media.image import decode_image
from siftlake.pipelines.datasets.image_loading import decode_samples
from siftlake.pipelines.models.architectures import ARCHITECTURES, REGIONS
from siftlake.pipelines.training.config import TrainSettings
from siftlake.pipelines.training.datasets import SplitData
from siftlake.training.networks.base import Network
from siftlake.training.planning.plan import DataProfile, EncoderProfile, TrainingPlan
from siftlake.training.planning.planner import Planner
from siftlake.training.planning.throughput import profile_encoder

TRAINING_FRACTION = 0.85  # of the remaining budget; the rest is for decoding, validation and prediction
COLOUR_SAMPLE_COUNT = 12
MIN_COLOUR_DIFFERENCE = 3  # the mean range of a pixel's channels, of 255


def profile_data(split: SplitData, holdout_count: int) -> DataProfile:
    """Describe the training samples of `split`, which are in random order."""
    images = decode_samples(split.samples.head(COLOUR_SAMPLE_COUNT), partial(decode_image, min_shorter_side=64), {})
    colour_differences = [np.ptp(image.rgb[::4, ::4], axis=2).mean() for _, image in images]
    return DataProfile(
        task=split.task,
        classes=split.classes,
        train_count=len(split.samples),
        holdout_count=holdout_count,
        typical_size=split.samples.select(pl.col("height", "width").median()).row(0),
        is_colour=bool(colour_differences and np.median(colour_differences) >= MIN_COLOUR_DIFFERENCE),
        box_sides=split.compute_relative_box_sizes(),
    )


def load_or_create_plans(
    data: DataProfile,
    settings: TrainSettings,
    encoder: str,
    device: str,
    build_network: Callable[[str], Network],
    checkpoint_directory: Path,
    budget: TimeBudget,
) -> list[TrainingPlan]:
    """Return the candidate plans, the most promising first. A resumed run gets those of its first attempt.

    `encoder` is the requested or else the active one. Raises BudgetTooShortError if no plan fits `budget`.
    """

    def profile(name: str) -> EncoderProfile:
        return profile_encoder(name, build_network(name), data)

    def create_plans() -> list[TrainingPlan]:
        has_time_limit = math.isfinite(budget.seconds)
        seconds = budget.get_remaining_seconds(0, min_fraction=0.01) if has_time_limit else 60 * defaults.MINUTES
        planner = Planner(
            data=data,
            seconds=TRAINING_FRACTION * seconds * settings.devices,
            device=device,
            size=settings.size,
            batch=settings.batch,
            has_time_limit=has_time_limit,
        )
        if settings.architecture == REGIONS:
            return [planner.plan_frozen(profile(encoder))]
        is_fixed = settings.encoder or settings.architecture not in ARCHITECTURES
        encoders = [encoder] if is_fixed else [encoder, *defaults.LARGER_ENCODERS.get(encoder, ())]
        small_cnn = defaults.TEXTURE_CNN if data.needs_texture else defaults.SMALL_CNN
        plans = planner.list_plans(encoders, None if is_fixed else small_cnn, profile)
        _check_budget(min(plan.min_seconds for plan in plans), budget)
        return plans

    stored = load_or_compute_json(checkpoint_directory / "plans.json", lambda: msgspec.to_builtins(create_plans()))
    return msgspec.convert(stored, list[TrainingPlan])


def _check_budget(min_seconds: float, budget: TimeBudget) -> None:
    required_seconds = budget.get_elapsed_seconds() + min_seconds / TRAINING_FRACTION
    if required_seconds > budget.seconds:
        raise BudgetTooShortError(
            f"--minutes {budget.seconds / 60:g} is too short to train a network on this machine. "
            f"Pass at least --minutes {math.ceil(2 * required_seconds / 6) / 10:g}."
        )
