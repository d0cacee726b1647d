"""Pretraining a backbone on a lake's images: resolving the automatic settings, decoding the images, and fitting."""

import copy
import hashlib
import math
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from siftlake.arrays import Pixels, get_evenly_spaced_indices
from siftlake.budget import TimeBudget, load_or_compute_json
from siftlake.devices import resolve_device
from siftlake.engine.memmap_array import load_or_write_rows
from siftlake.media.image import decode_image
from siftlake.pipelines.datasets.dataset_scope import encode_categories
from siftlake.pipelines.datasets.image_loading import create_unreadable_error, decode_samples
from siftlake.pipelines.pretraining.encoder_comparison import IS_VAL, select_comparison_samples
from siftlake.pipelines.training.linear_probe import TRAINING_LABEL
from siftlake.progress import Progress, track_progress
from siftlake.training.planning.pretraining_plan import (
    MAX_EPOCH_IMAGES,
    MIN_SELECTION_LABELS,
    PretrainingPlan,
    PretrainingPlanner,
    count_adapter_passes,
)

if TYPE_CHECKING:
    from siftlake.engine.augmentation import AugmentationPreset
    from siftlake.ssl.backbone import Backbone
    from siftlake.ssl.pretraining import KnnMonitorData
    from siftlake.training.data.labelled_patches import LabelledPatches

MAX_EPOCHS = 400
BATCH_SIZES = {"cpu": 64, "cuda": 256}
# The input size is at most the smallest of these that is at least the median image's side.
INPUT_SIZES = {"cpu": (64, 96, 128, 192), "cuda": (64, 96, 128, 192, 224)}
MIN_ADAPTER_SIZE = 96  # smaller images are enlarged if time allows, for more cells in the feature maps
PREVIEW_IMAGE_COUNT = 128  # decoded to choose the augmentation preset
MIN_DECODED_IMAGES = 128  # decoded even if that exceeds the time limit
MAX_CACHE_SCALE = 1.5  # cached images are up to this much larger than a view, to leave room for random crops
DECODING_TIME_FRACTION = 0.25  # images that are not decoded by then could not have been trained on either
PHOTO_FROZEN_FRACTION = 0.5  # of the layers: pretrained ones already suit photos, and short training only degrades them
MAX_MONITOR_LABELS = 400  # per split, for the kNN accuracy during training


@dataclass(frozen=True)
class PretrainingConfig:
    """The options of `pretrain` that affect training. The fields are stored as the run's `settings`."""

    method: str
    backbone: str
    scratch: bool
    preset: str
    size: int | None
    batch: int | None
    learning_rate: float | None
    minutes: float | None
    epochs: int | None
    device: str
    devices: int
    base_encoder: str | None = None  # the encoder that is adapted; None if the backbone alone becomes the encoder
    always_trains: bool = True  # if False, the backbone is trained only if the time budget makes that useful

    def create_backbone(self, source: str, seed: int) -> "Backbone":
        """Return the backbone at `source`; with `scratch`, its weights are initialised randomly from `seed`."""
        from siftlake.engine.devices import DeviceConfig, use_seed
        from siftlake.ssl.backbone import Backbone

        DeviceConfig(resolve_device(self.device), self.devices)  # fails early if the devices are not available
        with use_seed(seed):
            return Backbone(source, self.scratch)


@dataclass(frozen=True)
class PretrainingSummary:
    """The settings that training resolved, and how it went."""

    method: str  # the self-supervised method
    preset: str  # the augmentation preset
    size: int  # the side of the input, in pixels
    images: int  # the number of training images
    not_reached: int  # images that were not decoded within the time budget
    skipped: dict[str, str]  # the reason for each file that could not be read
    epochs: float  # completed passes over the images; 0 if the backbone was not trained
    images_per_second: float  # training throughput, excluding validation and checkpoints
    resumed: bool  # whether training continued from a checkpoint
    curve: list[dict[str, float]]  # the metrics over time, from before training; empty without training
    failure: str | None  # why training failed; None if it succeeded
    flip_decision: str | None = None  # which flips were used and why; None if the preset's were used untested
    required_minutes: int | None = None  # the budget for a useful number of epochs, if the actual one was shorter


@dataclass(frozen=True)
class PretrainingSetup:
    """The settings that are resolved from the images and the time budget."""

    augmentation: "AugmentationPreset"
    is_grey: bool  # whether one channel of each image is enough
    plan: PretrainingPlan
    summary: PretrainingSummary  # that of a run without training


def set_up_pretraining(
    config: PretrainingConfig,
    backbone: "Backbone",
    images: pl.DataFrame,
    checkpoint_directory: Path,
    budget: TimeBudget,
    patch_sets: Iterable["LabelledPatches"] = (),
    embedding_seconds: float = 0,
) -> PretrainingSetup:
    """Choose the augmentation and the plan for `images`, which have `uris`, and set the input size of `backbone`.

    `patch_sets` has the labelled patches of each data set, which can rule out flips of an automatic preset.
    `embedding_seconds` is the time that a base encoder needs after training.
    """
    from siftlake.engine.augmentation_presets import PRESETS, choose_preset, is_grey
    from siftlake.pipelines.training.flip_policy import apply_flip_decision, decide_pretraining_flips
    from siftlake.training.data.flip_decision import describe_flips

    skipped: dict[str, str] = {}
    previews = _decode_previews(images, skipped)
    is_automatic = config.preset == "auto"
    preset = choose_preset(previews) if is_automatic else config.preset
    flip_decision = load_or_compute_json(
        checkpoint_directory / "flips.json",
        lambda: decide_pretraining_flips(PRESETS[preset], patch_sets if is_automatic else (), backbone, budget),
    )
    stored_plan = load_or_compute_json(
        checkpoint_directory / "plan.json",
        lambda: asdict(_create_plan(config, backbone, images, preset, budget, embedding_seconds)),
    )
    plan = PretrainingPlan(**stored_plan)
    backbone.set_shape(plan.size, plan.size)
    summary = PretrainingSummary(
        method=config.method,
        preset=preset,
        size=backbone.spec.size,
        images=len(images),
        not_reached=0,
        skipped=skipped,
        epochs=0.0,
        images_per_second=0.0,
        resumed=False,
        curve=[],
        failure=None,
        flip_decision=describe_flips(flip_decision) if flip_decision else None,
        required_minutes=math.ceil((budget.seconds + plan.missing_seconds) / 60) if plan.missing_seconds else None,
    )
    augmentation = apply_flip_decision(PRESETS[preset], flip_decision)
    return PretrainingSetup(augmentation, preset == "sensor" and is_grey(previews), plan, summary)


def pretrain_backbone(
    config: PretrainingConfig,
    backbone: "Backbone",
    setup: PretrainingSetup,
    images: pl.DataFrame,
    monitor_samples: pl.DataFrame,
    checkpoint_directory: Path,
    budget: TimeBudget,
    seed: int,
    progress: Progress,
) -> PretrainingSummary:
    """Train `backbone` in place on `images`, which are in random order and have `uris`.

    The labels of `monitor_samples`, which have `trainable`, give the kNN accuracy during training.
    """
    from siftlake.engine.devices import DeviceConfig, translate_memory_errors, use_seed
    from siftlake.engine.trainable_module import Schedule
    from siftlake.engine.trainer import fit_module
    from siftlake.ssl.pretraining import HEAD_WARMUP_FRACTION, MONITORED_IMAGE_COUNT, PretrainingModule

    device_config = DeviceConfig(resolve_device(config.device), config.devices)
    progress = _add_budget_warning(progress, setup.summary.required_minutes)
    backbone.freeze(PHOTO_FROZEN_FRACTION if setup.summary.preset == "photo" and not config.scratch else 0)
    spec, skipped = backbone.spec, dict(setup.summary.skipped)

    cache_spec = replace(spec, size=int(np.clip(_get_median_side(images), spec.size, MAX_CACHE_SCALE * spec.size)))
    channels = slice(1, 2) if setup.is_grey else slice(None)
    decoded = decode_samples(images, lambda data: cache_spec.prepare(data)[..., channels], skipped)
    decoded = track_progress(decoded, "Decoding images", len(images), progress)
    decoded = budget.iterate_within(DECODING_TIME_FRACTION, decoded, MIN_DECODED_IMAGES)
    cached_images = load_or_write_rows(checkpoint_directory / "images.raw", decoded)

    with use_seed(seed), translate_memory_errors():
        learning_rate = config.learning_rate or backbone.get_default_learning_rate()
        monitor_data = _load_monitor_data(monitor_samples, backbone, checkpoint_directory, seed)
        head_warmup_fraction = HEAD_WARMUP_FRACTION * (3 if backbone.has_frozen_batch_norm else 1)
        module = PretrainingModule(
            backbone,
            config.method,
            cached_images,
            setup.augmentation,
            learning_rate,
            monitor_data,
            head_warmup_fraction,
        )
        module.to(device_config.device)
        start_time = time.monotonic()
        initial_metrics = module.compute_embedding_metrics()
    measured_count = min(MONITORED_IMAGE_COUNT, len(cached_images)) + (len(monitor_data.images) if monitor_data else 0)
    seconds_per_image = (time.monotonic() - start_time) / measured_count
    # With labels, the encoder may be activated after training, and must then embed every sample.
    reserved_seconds = 3 + seconds_per_image * len(monitor_samples) if monitor_data else 1

    batch_size = config.batch or BATCH_SIZES[device_config.device] // (2 if backbone.has_frozen_batch_norm else 1)
    training_seconds = budget.get_remaining_seconds(reserved_seconds + setup.plan.adapter_seconds, min_fraction=1 / 3)
    schedule = Schedule(config.epochs or MAX_EPOCHS, batch_size, training_seconds, seed)
    state = fit_module(module, schedule, device_config, checkpoint_directory / "checkpoint.pt", "Pretraining", progress)
    return replace(
        setup.summary,
        images=len(cached_images),
        not_reached=len(images) - cached_images.source_indices[-1] - 1,
        skipped=skipped,
        epochs=state.epochs,
        images_per_second=state.epochs * len(cached_images) / state.step_seconds,
        resumed=state.resumed,
        curve=[{"epoch": 0.0} | initial_metrics, *state.curve],
        failure=state.failure,
    )


def _create_plan(
    config: PretrainingConfig,
    backbone: "Backbone",
    images: pl.DataFrame,
    preset: str,
    budget: TimeBudget,
    embedding_seconds: float,
) -> PretrainingPlan:
    """Measure the throughput of `backbone`, and fit its input size and its training to `budget`."""
    from siftlake.ssl.methods import METHODS
    from siftlake.training.planning.throughput import measure_embedding_seconds

    device = resolve_device(config.device)
    sizes = INPUT_SIZES[device]
    min_side = max(_get_median_side(images), MIN_ADAPTER_SIZE if config.base_encoder else 0)
    max_size = config.size or next((size for size in sizes if size >= min_side), sizes[-1])
    # Pretrained weights lose more on small photos than additional epochs recover.
    has_fixed_size = config.size or (preset == "photo" and config.always_trains and not config.scratch)
    sizes = (max_size,) if has_fixed_size else tuple(size for size in sizes if size <= max_size)
    measured_backbone = copy.deepcopy(backbone).to(device)  # `set_shape` resamples a ViT's position embeddings
    measured_backbone.set_shape(max_size, max_size)
    view_area = sum(crop.view_count * crop.relative_size**2 for crop in METHODS[config.method].get_crop_configs(0))
    planner = PretrainingPlanner(
        seconds=budget.get_remaining_seconds(0, min_fraction=1 / 3),
        seconds_per_pixel=measure_embedding_seconds(measured_backbone) / max_size**2,
        views_per_epoch=view_area * min(len(images), MAX_EPOCH_IMAGES) / config.devices,
        adapter_pass_count=count_adapter_passes(len(images)) if config.base_encoder else 0,
        embedding_seconds=embedding_seconds,
    )
    if config.always_trains:
        return planner.plan_training(sizes)
    plan = planner.plan_adaptation(sizes)
    # Training can degrade the descriptors, which only labels reveal. On photos the adapter rarely uses the network.
    can_benefit = preset != "photo" and len(images.filter(TRAINING_LABEL)) >= MIN_SELECTION_LABELS
    return plan if can_benefit else replace(plan, trains_network=False, missing_seconds=0)


def _add_budget_warning(progress: Progress, required_minutes: int | None) -> Progress:
    """Return `progress` with a warning in each step's name, so that it stays visible while a short run trains."""
    if required_minutes is None:
        return progress
    warning = f"too little time: useful training needs --minutes {required_minutes}"
    return lambda step, done, total: progress(f"{step} ({warning})", done, total)


def _get_median_side(images: pl.DataFrame) -> float:
    return float(np.sqrt(np.median(images["pixels"])))


def _decode_previews(images: pl.DataFrame, skipped: dict[str, str]) -> list[Pixels]:
    subset = images[get_evenly_spaced_indices(len(images), PREVIEW_IMAGE_COUNT)]
    previews = [
        rgb for _, rgb in decode_samples(subset, lambda data: decode_image(data, min_shorter_side=64).rgb, skipped)
    ]
    if not previews:
        raise create_unreadable_error("No image could be read", skipped)
    return previews


def _load_monitor_data(
    samples: pl.DataFrame, backbone: "Backbone", cache_directory: Path, seed: int
) -> "KnnMonitorData | None":
    """Decode the labelled images for the kNN accuracy. Return None unless both train and val have some."""
    from siftlake.ssl.pretraining import KnnMonitorData

    samples = samples.filter(select_comparison_samples(samples, seed, MAX_MONITOR_LABELS))
    # The file name depends on the samples, because labels may be added before an interrupted run resumes.
    digest = hashlib.sha256(" ".join(samples["id"]).encode()).hexdigest()[:16]
    decoded = decode_samples(samples, backbone.spec.prepare, {})
    images = load_or_write_rows(cache_directory / f"labelled-{digest}.raw", decoded)
    samples = samples[images.source_indices]
    is_val = samples.select(IS_VAL).to_series().to_numpy()
    if is_val.all() or not is_val.any():
        return None
    return KnnMonitorData(images, encode_categories(samples["label"]), is_val)
