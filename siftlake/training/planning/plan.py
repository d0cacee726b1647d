"""What the planner knows about the data and the encoders, and what it decides."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from siftlake.tasks import TASK_SPECS
from siftlake.training.runtime import ModelConfig, Size

REFERENCE_SIDE = 224  # of the tiles on which throughput is measured
MAX_SHALLOW_VIEW_SIDE = 224
ATTENTION_PARITY_PIXELS = 450_000  # the tile area at which a small ViT's attention costs as much as its other layers

type ImageSize = tuple[float, float]  # height, width


@dataclass(frozen=True, kw_only=True)
class DataProfile:
    task: str
    classes: list[str]
    train_count: int
    holdout_count: int  # the val and test images, which are predicted after training
    typical_size: ImageSize
    is_colour: bool  # greyscale suggests a sensor whose images are unlike photographs
    box_sides: Sequence[float]  # the square root of each box's area, as a fraction of its image's

    @property
    def needs_texture(self) -> bool:
        """Whether the task is to locate things in greyscale images, where features from photographs help least."""
        return TASK_SPECS[self.task].is_spatial and not self.is_colour


@dataclass(frozen=True, kw_only=True)
class EncoderProfile:
    name: str
    seconds_per_pixel: float  # of a forward pass of the whole network, on tiles of REFERENCE_SIDE
    is_transformer: bool
    default_side: int  # of a square input
    round_input_side: Callable[[float], int]
    supports_feature_cache: bool
    supports_any_size: bool

    def estimate_tile_seconds(self, tile: Size) -> float:
        """Return the duration of a forward pass on one input of the size `tile`."""
        pixel_count = math.prod(tile)
        attention_factor = (ATTENTION_PARITY_PIXELS + pixel_count) / (ATTENTION_PARITY_PIXELS + REFERENCE_SIDE**2)
        return self.seconds_per_pixel * pixel_count * (attention_factor if self.is_transformer else 1)

    def estimate_image_seconds(self, config: ModelConfig) -> float:
        """Return the duration of a forward pass on all tiles of one image."""
        return self.estimate_tile_seconds(config.tile) * len(config.get_tile_corners())


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """How a network is trained. `train` chooses it from the data, the time budget and the measured throughput."""

    encoder: str  # the name of the initial weights
    frozen: bool  # True if only the head is trained, on cached feature maps; False if every layer is
    canvas: Size  # the height and width to which images are resized
    tile: Size  # the network's input at inference
    view: Size  # the network's input in training
    batch: int  # views per step and device
    jitter: float  # the strength of the scale jitter, from 0 to 1; a short run converges sooner with little
    retrains_encoder: (
        bool  # whether a CNN trains at higher rates and with new batch norm statistics, for unusual images
    )
    min_seconds: float  # the estimated time below which it would learn nothing

    @property
    def needs_last_stage(self) -> bool:
        """Whether the training views are larger than the receptive field of a CNN without its last stage."""
        return self.frozen or max(self.view) > MAX_SHALLOW_VIEW_SIDE

    def create_model_config(self, data: DataProfile) -> ModelConfig:
        return ModelConfig(data.task, data.classes, self.canvas, self.tile)

    def describe(self) -> str:
        """Return the plan as a phrase for summaries."""
        mode = "frozen, with a head on its cached feature maps" if self.frozen else "trained end to end"
        height, width = self.canvas
        crops = "" if self.view == self.canvas else f", in crops of {self.view[1]} x {self.view[0]}"
        return f"{self.encoder}, {mode}, at {width} x {height} px{crops}"
