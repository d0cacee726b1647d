"""Choosing the input size of `pretrain`, and whether its time budget allows training the network."""

from collections.abc import Sequence
from dataclasses import dataclass

MIN_USEFUL_EPOCHS = 10
MAX_EPOCH_IMAGES = 10_000  # a larger data set does not need more steps to be useful
TRAINING_COST = 2.5  # of one view's step, in forward passes
MAX_ADAPTER_FRACTION = 0.6  # of the remaining time
MAX_ANCHOR_COUNT = 4000  # the images that an adapter is fitted on; the time for their graph grows cubically
POOLING_IMAGE_COUNT = 128  # those whose feature maps give the pooling's statistics
AUGMENTED_IMAGE_COUNT = 500  # those that are described a second time, after augmentation
MIN_SELECTION_LABELS = 20  # to choose an adapter's inputs, and between the trained and the initial network
ADAPTER_SETUP_SECONDS = 20  # for fitting the head and comparing the encoders


@dataclass(frozen=True)
class PretrainingPlan:
    size: int  # the side of the network's input, in pixels
    trains_network: bool
    adapter_seconds: float  # the time to reserve after training
    missing_seconds: float  # the additional time that MIN_USEFUL_EPOCHS need; 0 if they fit


def count_adapter_passes(image_count: int) -> int:
    """Return the number of the network's forward passes in fitting one adapter on `image_count` images."""
    return sum(min(image_count, limit) for limit in (MAX_ANCHOR_COUNT, POOLING_IMAGE_COUNT, AUGMENTED_IMAGE_COUNT))


@dataclass(frozen=True)
class PretrainingPlanner:
    seconds: float  # the remaining budget; may be infinite
    seconds_per_pixel: float  # of a forward pass on one device
    views_per_epoch: float  # for each device, in views of the full size
    adapter_pass_count: int  # the result of `count_adapter_passes`; 0 without an adapter
    embedding_seconds: float = 0  # the time that the base encoder needs after training

    def plan_training(self, sizes: Sequence[int]) -> PretrainingPlan:
        """Train at the largest of the ascending `sizes` at which MIN_USEFUL_EPOCHS fit, or else at the smallest."""
        plans = [self._create_plan(size, trains_network=True) for size in sizes]
        return next((plan for plan in reversed(plans) if not plan.missing_seconds), plans[0])

    def plan_adaptation(self, sizes: Sequence[int]) -> PretrainingPlan:
        """Take the largest of the ascending `sizes` that the adapter can afford, and train only if time remains."""
        max_seconds = MAX_ADAPTER_FRACTION * self.seconds
        size = max((size for size in sizes if self._estimate_pass_seconds(size) <= max_seconds), default=sizes[0])
        return self._create_plan(size, trains_network=not self._create_plan(size, True).missing_seconds)

    def _estimate_pass_seconds(self, size: int) -> float:
        return self.adapter_pass_count * self.seconds_per_pixel * size**2

    def _create_plan(self, size: int, trains_network: bool) -> PretrainingPlan:
        # After training, one adapter is fitted with the trained weights and another with the initial ones.
        adapter_seconds = 2 * self._estimate_pass_seconds(size) + ADAPTER_SETUP_SECONDS * bool(self.adapter_pass_count)
        adapter_seconds += self.embedding_seconds
        epoch_seconds = TRAINING_COST * self.views_per_epoch * self.seconds_per_pixel * size**2
        missing_seconds = max(0.0, MIN_USEFUL_EPOCHS * epoch_seconds + adapter_seconds - self.seconds)
        return PretrainingPlan(size, trains_network, adapter_seconds, missing_seconds)
