"""The inputs and outputs of the training loop: the module interface, the schedule and the training state."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from siftlake.arrays import Ints
from siftlake.engine.devices import get_constant


@dataclass(frozen=True)
class Schedule:
    """The length of a training run. The learning rate anneals over `epochs` or `seconds`, whichever ends first."""

    epochs: float  # may be infinite if `seconds` is not
    batch_size: int  # per device
    seconds: float = math.inf
    seed: int = 0
    validation_count: int = 10
    patience: float = math.inf  # early stopping: the number of consecutive validations without improvement
    # The horizon of the weights' moving average, as a fraction of the steps. Validation and the result use the average.
    averaging_fraction: float = 0.0
    score_tolerance: float = 0.0  # later weights are preferred unless their score is lower than the best by more

    def __post_init__(self) -> None:
        if math.isinf(self.epochs) and math.isinf(self.seconds):
            raise ValueError("A schedule needs a finite value for `epochs` or `seconds`.")


@dataclass(frozen=True)
class ValidationResult:
    metrics: dict[str, float]  # added to the learning curve
    score: float | None = None  # if set, training ends with the weights that had the highest score
    failure: str | None = None  # if set, training stops for this reason


@dataclass
class TrainingState:
    """The progress of a training run. It is saved in checkpoints."""

    steps: int = 0
    epochs: float = 0.0
    seconds: float = 0.0
    validation_seconds: float = 0.0  # the part of `seconds` that was spent on validation
    setup_seconds: float = 0.0  # the part of `seconds` before the first step
    checkpoint_seconds: float = 0.0  # the part of `seconds` that was spent writing checkpoints
    captured_steps: int = 0  # the part of `steps` that replayed a CUDA graph
    schedule_fraction: float = 0.0  # from 0 to 1
    curve: list[dict[str, float]] = field(default_factory=list)  # one row per validation
    best_score: float | None = None  # the highest validation score
    selected_score: float | None = None  # that of the weights with which training ends
    validations_since_best: int = 0
    failure: str | None = None
    is_finished: bool = False
    resumed: bool = False

    @property
    def step_seconds(self) -> float:
        """The part of `seconds` that was spent on gradient steps."""
        return self.seconds - self.setup_seconds - self.validation_seconds - self.checkpoint_seconds


class TrainableModule(nn.Module):
    """A network with its training data.

    `forward(batch, schedule_fraction)` returns the loss of a batch from `load_batch`. `schedule_fraction` is the
    completed part of the schedule, from 0 to 1, as a 0-d tensor on the device. Non-persistent buffers can hold the
    data set: they move with the module, and are neither checkpointed nor broadcast.
    """

    row_count: int  # training samples per epoch
    # True declares that a CUDA graph can replay the step: a batch has only tensors, of fixed shapes, and within a phase
    # `forward` and `before_step` always launch the same operations, and neither read nor copy values through the host.
    has_static_step: bool = False

    def upload_data(self, device: torch.device) -> None:
        """A hook for filling buffers with the data set. Each training process calls it before its first batch."""

    def enter_phase(self, schedule_fraction: float) -> Hashable:
        """Set the attributes that `forward` branches on, before each step. A changed result causes a new capture."""
        return None

    def load_batch(self, indices: Ints, rng: np.random.Generator) -> tuple[Any, ...]:
        """Load the samples at `indices`, on a worker thread. Tensors are moved to the device, and arrays are not."""
        raise NotImplementedError

    def get_learning_rates(self) -> list[tuple[nn.Parameter, float]]:
        """Return each trainable parameter with its peak learning rate."""
        raise NotImplementedError

    def run_validation(self, state: TrainingState, mean_loss: float) -> ValidationResult:
        """Evaluate the current weights. `mean_loss` is the mean training loss since the previous validation."""
        raise NotImplementedError

    def before_step(self, schedule_fraction: Tensor) -> None:
        """A hook that runs after the backward pass and before the optimiser step."""


def normalise_images(images: Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    """Standardise the channels of (n, 3, height, width) `images` from 0 to 1. The result is in channels-last layout."""
    channel_means = get_constant(tuple(mean), images.device).view(1, 3, 1, 1)
    channel_stds = get_constant(tuple(std), images.device).view(1, 3, 1, 1)
    return ((images - channel_means) / channel_stds).contiguous(memory_format=torch.channels_last)


def convert_to_float_images(pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Convert uint8 (n, height, width, channels) `pixels` to floats of (n, channels, height, width) from 0 to 1."""
    return pixels.permute(0, 3, 1, 2).contiguous().to(dtype) / 255
