"""The trainable module for self-supervised pretraining, and the detection of representation collapse."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from siftlake.arrays import (
    Floats,
    Ints,
    Mask,
    compute_balanced_weights,
    get_evenly_spaced_indices,
    normalise_vectors,
    predict_knn,
)
from siftlake.engine.augmentation import AugmentationPreset, generate_views
from siftlake.engine.device_data import upload_arrays
from siftlake.engine.devices import enter_inference_mode
from siftlake.engine.memmap_array import MemmapArray
from siftlake.engine.trainable_module import (
    TrainableModule,
    TrainingState,
    ValidationResult,
    convert_to_float_images,
    normalise_images,
)
from siftlake.ssl.backbone import Backbone
from siftlake.ssl.methods import METHODS

HEAD_LEARNING_RATE = 2e-3
# Only the heads train during this fraction of the schedule: gradients through random heads degrade pretrained weights.
HEAD_WARMUP_FRACTION = 0.05
MONITORED_IMAGE_COUNT = 256  # the number of images on which the collapse indicators are measured
MONITOR_BATCH_SIZE = 64
MIN_SPREAD = 0.01
MIN_EFFECTIVE_DIMENSIONS = 1.5
MIN_PROTOTYPE_USE = 0.08
# Until both the steps and the fraction of the schedule have passed, a slow start is not reported as a collapse.
GRACE_PERIOD_STEPS, GRACE_PERIOD_FRACTION = 200, 0.3


@dataclass(frozen=True)
class KnnMonitorData:
    """Labelled images for monitoring kNN accuracy. The labels are never used for training."""

    images: MemmapArray  # at the encoder's input size
    labels: Ints
    is_holdout: Mask  # these images are classified, with the others as neighbours


class PretrainingModule(TrainableModule):
    """Trains `backbone` on augmented views of `images` with `method`, a key of `METHODS`."""

    has_static_step = True
    device_pixels: Tensor | None  # all of `images`, if they fit on a GPU

    def __init__(
        self,
        backbone: Backbone,
        method: str,
        images: MemmapArray,
        preset: AugmentationPreset,
        learning_rate: float,
        knn_monitor: KnnMonitorData | None = None,
        head_warmup_fraction: float = HEAD_WARMUP_FRACTION,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.method = METHODS[method](backbone, backbone.feature_dim, len(images))
        self.images = images
        self.preset = preset
        self.learning_rate = learning_rate
        self.knn_monitor = knn_monitor
        self.head_warmup_fraction = 0 if backbone.scratch else head_warmup_fraction
        self.row_count = len(images)
        self.global_batch_size = 1  # of the latest step, over all processes
        self.is_head_warmup = False
        self.register_buffer("device_pixels", None, persistent=False)

    def upload_data(self, device: torch.device) -> None:
        """Upload the images if they fit on a GPU. Otherwise batches are read from the file."""
        if device.type != "cpu" and (tensors := upload_arrays([self.images], device)):
            self.device_pixels = tensors[0]

    def load_batch(self, indices: Ints, rng: np.random.Generator) -> tuple[Tensor]:
        return (torch.from_numpy(self.images[indices] if self.device_pixels is None else indices),)

    def enter_phase(self, schedule_fraction: float) -> Hashable:
        self.is_head_warmup = schedule_fraction < self.head_warmup_fraction
        return self.is_head_warmup, self.method.enter_phase(schedule_fraction)

    def get_learning_rates(self) -> list[tuple[nn.Parameter, float]]:
        head_rates = [(weight, HEAD_LEARNING_RATE) for weight in self.method.parameters() if weight.requires_grad]
        return [*self.backbone.get_learning_rates(self.learning_rate), *head_rates]

    def forward(self, batch: list[Tensor], schedule_fraction: Tensor) -> Tensor:
        pixels = batch[0] if self.device_pixels is None else self.device_pixels[batch[0]]
        # On a GPU, fp16 halves the augmentation's memory traffic, and is still more precise than the 8-bit pixels.
        images = convert_to_float_images(pixels, torch.float32 if pixels.is_cpu else torch.float16)
        spec = self.backbone.spec
        process_count = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        self.global_batch_size = len(images) * process_count
        views = []
        for config in self.method.get_crop_configs(self.preset.min_crop_area):
            size = self.backbone.round_input_side(config.relative_size * spec.size)
            crops = generate_views(images, self.preset, size, config.area_range, config.view_count)
            views.append(normalise_images(crops, spec.mean, spec.std))
        encode = torch.no_grad()(self.backbone.forward) if self.is_head_warmup else self.backbone
        loss: Tensor = self.method(encode, views)
        return loss

    def before_step(self, schedule_fraction: Tensor) -> None:
        self.method.before_step(self.backbone, schedule_fraction)

    def run_validation(self, state: TrainingState, mean_loss: float) -> ValidationResult:
        metrics = {"chance": self.method.get_chance_loss(self.global_batch_size)}
        metrics |= self.method.collect_metrics() | self.compute_embedding_metrics()
        failure = detect_collapse(metrics | {"loss": mean_loss}, state.steps, state.schedule_fraction)
        return ValidationResult(metrics, failure=failure)

    def compute_embedding_metrics(self) -> dict[str, float]:
        """Measure the current embeddings.

        `spread` is their mean distance from the centroid, and `dimensions` the participation ratio of their variance.
        `knn` is the class-balanced kNN accuracy, if there is a kNN monitor.
        """
        vectors = self._embed_images(self.images, get_evenly_spaced_indices(self.row_count, MONITORED_IMAGE_COUNT))
        centred = np.nan_to_num(vectors - vectors.mean(axis=0))
        variances = np.linalg.svd(centred, compute_uv=False) ** 2 + 1e-20
        metrics = {
            "spread": float(np.linalg.norm(centred, axis=1).mean()),
            "dimensions": float(variances.sum() ** 2 / (variances.astype(np.float64) ** 2).sum()),
        }
        if self.knn_monitor:
            metrics["knn"] = self._compute_knn_accuracy(self.knn_monitor)
        return metrics

    def _compute_knn_accuracy(self, monitor: KnnMonitorData) -> float:
        vectors = self._embed_images(monitor.images, np.arange(len(monitor.images)))
        labels, is_holdout = monitor.labels, monitor.is_holdout
        is_correct = predict_knn(vectors[~is_holdout], labels[~is_holdout], vectors[is_holdout]) == labels[is_holdout]
        return float((is_correct * compute_balanced_weights(labels[is_holdout])).mean())

    def _embed_images(self, images: MemmapArray, indices: Ints) -> Floats:
        spec = self.backbone.spec
        features = []
        with enter_inference_mode(self) as device:
            for batch_indices in np.array_split(indices, math.ceil(len(indices) / MONITOR_BATCH_SIZE)):
                pixels = torch.from_numpy(images[batch_indices]).to(device)
                batch = convert_to_float_images(pixels).expand(-1, 3, -1, -1)
                batch = nn.functional.interpolate(batch, spec.size, mode="bilinear", antialias=True)
                features.append(self.backbone(normalise_images(batch, spec.mean, spec.std)).float().cpu())
        return normalise_vectors(torch.cat(features).numpy())


def detect_collapse(metrics: dict[str, float], step_count: int, schedule_fraction: float) -> str | None:
    """Return a description of the collapse that the validation `metrics` show, or None if they show none."""
    if metrics["spread"] < MIN_SPREAD:
        return f"all embeddings are nearly identical (spread {metrics['spread']:.4f})"
    if step_count < GRACE_PERIOD_STEPS or schedule_fraction < GRACE_PERIOD_FRACTION:
        return None
    if metrics["dimensions"] < MIN_EFFECTIVE_DIMENSIONS:
        return f"the embeddings are nearly collinear ({metrics['dimensions']:.1f} effective dimensions)"
    if metrics.get("prototype_use", 1) < MIN_PROTOTYPE_USE:
        return f"only {metrics['prototype_use']:.0%} of the prototypes are in use"
    loss, chance_loss = metrics["loss"], metrics["chance"]
    if loss > 0.98 * chance_loss:
        return f"after {step_count} steps the loss, {loss:.2f}, is no better than chance, {chance_loss:.2f}"
    return None
